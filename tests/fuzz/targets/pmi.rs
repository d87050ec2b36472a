//! The replies of a PMI launcher.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ucp::job::fuzz_pmi(bytes));
