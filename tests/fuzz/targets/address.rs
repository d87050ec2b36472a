//! A worker's address, as it comes and with its checksums made right. The only lane is `self`, so
//! no address is ever dialled.
#![no_main]

use ucp::{Address, Context, Worker};
use ucs::codec::{Seal, seal};

const SEAL: Seal = Seal {
    tag: b'A',
    name: "address",
};

thread_local! {
    static WORKER: Worker = Context::builder().set("TLS", "self").build().unwrap().worker().unwrap();
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for bytes in [bytes, &seal(SEAL, bytes).unwrap_or_default()] {
        if let Ok(address) = Address::from_bytes(bytes) {
            let len = ucp::raw::address_len(bytes.first_chunk().unwrap()).unwrap();
            assert_eq!(address.as_bytes(), &bytes[..len]);
            assert!(WORKER.with(|worker| worker.connect(&address).is_err()));
        }
    }
});
