//! The frames of `ucp`, from a peer that follows no protocol, into a busy worker.
#![no_main]

#[path = "../../tests/faults/any_request.rs"]
mod any_request;
#[path = "../../tests/faults/heap.rs"]
mod heap;
#[path = "../../tests/faults/hostile/puppet.rs"]
mod puppet;
#[path = "../../tests/faults/hostile/script.rs"]
mod script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    heap::HEAP
        .largest
        .store(4 << 20, std::sync::atomic::Ordering::Relaxed);
    script::play(bytes);
});
