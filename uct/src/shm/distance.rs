//! Chooses how a sender writes chunks, by timing both ways now and then.
//!
//! Between CPUs that share a cache, plain stores are twice as fast as stores that bypass it. Between
//! CPUs that do not, they are half as fast. The scheduler may change which it is at any time.

use std::time::Instant;
use ucs::{View, ViewMut};

/// Shorter copies end in the store buffer, and cannot be timed.
const TIMED_FROM: usize = 8 << 10;
/// Of so many chunks, the last few are timed, each way by turns.
const PERIOD: u32 = 512;
const TRIALS: u32 = 8;

/// What one link has learnt.
#[derive(Default)]
pub struct Distance {
    far: bool,
    chunks: u32,
    /// The best nanoseconds per 64 KiB of this period's trials: plain, and bypassing.
    best: [u64; 2],
}

impl Distance {
    /// Whether chunks are written past the cache.
    pub fn is_far(&self) -> bool {
        self.far
    }

    /// Copies `body` into a chunk.
    #[inline]
    pub fn copy(&mut self, to: ViewMut<'_>, body: View<'_>) {
        let timed = body.len() >= TIMED_FROM;
        self.chunks += u32::from(timed);
        if !timed || self.chunks <= PERIOD - TRIALS {
            return copy(self.far, to, body);
        }
        let (bypass, start) = (self.chunks % 2 == 1, Instant::now());
        copy(bypass, to, body);
        let nanos = start.elapsed().as_nanos() as u64;
        self.note(bypass, nanos.saturating_mul(64 << 10) / body.len() as u64);
    }

    fn note(&mut self, bypass: bool, cost: u64) {
        let best = &mut self.best[usize::from(bypass)];
        *best = if *best == 0 { cost } else { cost.min(*best) };
        if self.chunks == PERIOD {
            // The receiver pays for bypassing too, so that must win clearly.
            let [plain, bypassing] = self.best;
            *self = Self::default();
            self.far = bypassing < plain - plain / 4;
        }
    }
}

fn copy(bypass: bool, to: ViewMut<'_>, body: View<'_>) {
    match bypass {
        true => to.copy_past_cache(body),
        false => to.copy_from(body),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_win_of_the_best_trials_bypasses_the_cache() {
        let mut distance = Distance::default();
        for (plain, bypassing, far) in [
            (12_000, 6000, true),
            (7000, 6000, false),
            (2500, 6000, false),
        ] {
            for trial in 1..=TRIALS {
                let (bypass, interrupted) = (trial % 2 == 1, if trial > 2 { 50_000 } else { 0 });
                distance.chunks = PERIOD - TRIALS + trial;
                distance.note(bypass, interrupted + if bypass { bypassing } else { plain });
            }
            assert_eq!((distance.far, distance.chunks), (far, 0));
        }
    }
}
