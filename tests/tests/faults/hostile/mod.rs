//! A peer that has the secret, but follows no protocol. `RUCX_HOSTILE_SCRIPTS` sets how many
//! seeded scripts it plays.

mod puppet;
mod script;

use crate::heap::HEAP;
use crate::process::variable;
use rucx_tests::{PATIENCE, Ranks, Rng};
use std::sync::atomic::Ordering::Relaxed;

#[test]
fn random_frames_end_at_most_their_own_pair() {
    let count = variable("RUCX_HOSTILE_SCRIPTS", 1000);
    let ranks = Ranks::new(1).deadline(PATIENCE * (2 + count / 1000) as u32);
    // Printing a backtrace takes larger blocks than the heap would give.
    ranks.env_all("RUST_BACKTRACE", "0").run(|_| {
        HEAP.largest.store(4 << 20, Relaxed);
        for seed in 0..count {
            let mut random = Rng::with_seed(seed);
            let script: Vec<_> = (0..random.usize(..600)).map(|_| random.u8(..)).collect();
            let outcome = std::panic::catch_unwind(|| script::play(&script));
            assert!(outcome.is_ok(), "with the seed {seed}: {script:?}");
        }
    });
}
