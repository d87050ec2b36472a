//! A worker's doorbell: one page, shared with its peers, on which they announce frames in rings
//! that it does not poll, and learn whether it sleeps.
//!
//! Peers only ever set bits, so one that is stopped or killed halfway holds up no other.

use super::area::{Area, fence};
use static_assertions::const_assert;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// One bit for each word of the bitmap that may have a bit set.
const SUMMARY_AT: usize = 0;
/// Zero while the owner is awake; otherwise a number that differs for each sleep.
const SLEEP_AT: usize = 128;
const BITMAP_AT: usize = 256;
/// Links whose numbers differ by a multiple of this share a bit.
pub const BITS: usize = 64 * 64;
const BELL_SIZE: usize = BITMAP_AT + BITS / 8;
// The worker's board has the rest of the file.
const_assert!(BELL_SIZE <= 4096);

pub type BellArea = Area<BELL_SIZE>;

/// The owner's side.
pub struct Bell {
    area: BellArea,
    sleeps: u64,
}

impl Bell {
    pub fn new(area: BellArea) -> Self {
        Self { area, sleeps: 0 }
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.area.word(SUMMARY_AT).load(Relaxed) != 0
    }

    /// Clears the bits that are set, and names each.
    pub fn answer(&self, mut each: impl FnMut(usize)) {
        for word in ones(self.area.word(SUMMARY_AT).swap(0, Acquire)) {
            let bits = self.area.word(BITMAP_AT + 8 * word).swap(0, Acquire);
            ones(bits).for_each(|bit| each(64 * word + bit));
        }
    }

    /// Asks peers for a wakeup from now on, and says whether the bell has rung already.
    pub fn arm(&mut self) -> bool {
        self.sleeps += 1;
        self.area.word(SLEEP_AT).store(self.sleeps, Relaxed);
        fence(SeqCst);
        self.has_rung()
    }

    pub fn disarm(&self) {
        self.area.word(SLEEP_AT).store(0, Relaxed);
    }
}

fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}

/// A peer's side, for one link.
pub struct Button {
    area: BellArea,
    bit: usize,
    /// The owner's last sleep that this link ended.
    woken: u64,
}

impl Button {
    /// The button of the link that the bell's owner numbers `link`.
    pub fn new(area: BellArea, link: u32) -> Self {
        let (bit, woken) = (link as usize % BITS, 0);
        Self { area, bit, woken }
    }

    /// Announces the frames written so far, and says whether the owner must be woken too.
    pub fn press(&mut self) -> bool {
        let (word, bit) = (self.bit / 64, self.bit % 64);
        let bits = self.area.word(BITMAP_AT + 8 * word);
        bits.fetch_or(1 << bit, Release);
        self.area.word(SUMMARY_AT).fetch_or(1 << word, Release);
        fence(SeqCst);
        let sleep = self.area.word(SLEEP_AT).load(Relaxed);
        sleep != 0 && std::mem::replace(&mut self.woken, sleep) != sleep
    }
}
