//! The handshakes of the TCP lane and of listeners, and the lane's address.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz_tcp_handshake(bytes));
