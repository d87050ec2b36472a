//! The messages on the socket of a shared-memory link.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz_shm_hello(bytes));
