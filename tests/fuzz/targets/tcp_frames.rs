//! A stream of TCP frames, whole and in pieces.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz_tcp_frames(bytes));
