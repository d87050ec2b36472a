//! The frames with which the ranks of a job find each other.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucp::job::fuzz_startup(bytes));
