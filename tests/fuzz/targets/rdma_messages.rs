//! The frames, greetings and addresses of the RDMA lanes.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| uct::fuzz_rdma_messages(bytes));
