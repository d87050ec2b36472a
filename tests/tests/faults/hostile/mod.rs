//! A peer that has the secret, but follows no protocol.

mod puppet;
mod script;

use crate::heap::HEAP;
use rucx_tests::{Ranks, Rng};
use std::sync::atomic::Ordering::Relaxed;

fn play_all(scripts: impl Fn() -> Vec<Vec<u8>> + Sync) {
    // Printing a backtrace takes larger blocks than the heap would give.
    Ranks::new(1).env_all("RUST_BACKTRACE", "0").run(|_| {
        HEAP.largest.store(4 << 20, Relaxed);
        for script in scripts() {
            let outcome = std::panic::catch_unwind(|| script::play(&script));
            assert!(outcome.is_ok(), "with the script {script:?}");
        }
    });
}

#[test]
fn random_frames_end_at_most_their_own_pair() {
    let script = |seed| {
        let mut random = Rng::with_seed(seed);
        (0..random.usize(..600)).map(|_| random.u8(..)).collect()
    };
    play_all(|| (0..1000).map(script).collect());
}
