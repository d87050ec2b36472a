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
/// About how many nanoseconds more it takes the receiver to read 64 KiB from memory than from a shared cache.
const FROM_MEMORY: u64 = 3000;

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

    /// Whether the next chunk may be written by any code: it is neither to be timed nor to bypass the cache.
    pub fn is_plain(&self) -> bool {
        !self.far && self.chunks < PERIOD - TRIALS
    }

    /// Counts a chunk if it is long enough to be timed, and says whether it is.
    #[inline]
    pub fn count(&mut self, len: usize) -> bool {
        self.chunks += u32::from(len >= TIMED_FROM);
        len >= TIMED_FROM
    }

    /// Copies `body` into a chunk.
    #[inline]
    pub fn copy(&mut self, to: ViewMut<'_>, body: View<'_>) {
        if !self.count(body.len()) || self.chunks <= PERIOD - TRIALS {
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
            let [plain, bypassing] = self.best;
            *self = Self::default();
            self.far = bypassing + FROM_MEMORY < plain;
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
            (2500, 1200, false),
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
