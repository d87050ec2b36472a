//! The header and the slots of a shared-memory ring.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz_ring(bytes));
