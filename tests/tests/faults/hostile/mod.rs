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

#[test]
fn a_peer_that_asks_for_blocks_and_reads_no_answer_is_dropped() {
    const GATHER: u8 = 37;
    let puppet = puppet::Puppet::new(script::PEER.worker());
    let worker = script::context(&puppet, "128M").worker().unwrap();
    let endpoint = worker.connect(&script::PEER).unwrap();
    puppet.wire().room = Some(0);
    let table = [0u64, 1].map(u64::to_le_bytes).concat().repeat(256);
    let dropped = (0..2000).position(|token| {
        let frame =
            puppet::Report::Frame(uct::Header::new(GATHER, [1, 0, 1, token]), table.clone());
        puppet.wire().reports.entry(0).or_default().push_back(frame);
        worker.progress();
        endpoint.check().is_err()
    });
    assert_eq!(dropped, Some((8 << 20) / (256 + 32 * 256)));
}
