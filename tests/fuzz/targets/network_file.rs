//! A job's list of hosts.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucp::job::fuzz_network_file(bytes));
