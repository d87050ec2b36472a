//! Checks and delivers a ring's frames, and gives their room back.

use super::*;
use crate::shm::pool::{CHUNKS, PoolArea};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ucs::{Result, View};

/// What came of looking at the next slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Empty,
    Delivered,
    /// A frame was delivered, and the sink would rather have no more for now.
    Enough,
    /// A frame was delivered, and the sender waits to hear that there is room.
    Wake,
    /// The next frame is in the sender's pool, which has not been attached.
    NeedsPool,
    /// The next frame's size or place is impossible.
    Damaged,
}

impl Step {
    pub fn has_delivered(self) -> bool {
        matches!(self, Self::Delivered | Self::Enough | Self::Wake)
    }
}

/// The reading end.
pub struct Receiver {
    area: RingArea,
    pub(super) consumed: u32,
    pub(super) spill_consumed: u32,
    /// The sender's last nap that it was woken from.
    woken: u64,
    /// The length of the last body that lay in a slot beside one word.
    last_len: usize,
}

impl Receiver {
    /// Attaches to a ring that a peer has started.
    pub fn new(area: RingArea) -> Result<Self> {
        if area.word(SIGNATURE_AT).load(Acquire) != SIGNATURE {
            return Err(damaged("its signature is wrong"));
        }
        Ok(Self {
            area,
            consumed: 0,
            spill_consumed: 0,
            woken: 0,
            last_len: 0,
        })
    }

    /// How many frames it has delivered, modulo 2³².
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    #[inline(always)]
    fn slot_after(&self, count: u32) -> (Control, bool) {
        let control = Control(self.area.word(slot_at(count)).load(Acquire), slot_at(count));
        (control, control.sequence() == count.wrapping_add(1))
    }

    /// The frame that is waiting, if one is.
    #[inline(always)]
    pub fn peek(&self) -> Option<Control> {
        let (control, is_new) = self.slot_after(self.consumed);
        is_new.then_some(control)
    }

    /// [`Receiver::peek`]. If the last frame had a second line, the next one's is fetched to come with its first.
    #[inline(always)]
    pub fn await_frame(&self) -> Option<Control> {
        let frame = self.peek();
        if frame.is_none() && is_long(self.last_len) {
            (self.area.read(slot_at(self.consumed) + LINE, LINE)).prefetch();
        }
        frame
    }

    /// Fetches the slot after a frame's, which then comes while that is delivered.
    #[inline(always)]
    pub fn prefetch_after(&self, frame: Control) {
        let slot = self.area.read(slot_at(self.consumed.wrapping_add(1)), SLOT);
        slot.take(LINE).prefetch();
        if is_long(frame.unpack().2) {
            slot.skip(LINE).prefetch();
        }
    }

    #[inline(always)]
    pub fn has_frame_after(&self, frame: Control) -> bool {
        self.slot_after(frame.sequence()).1
    }

    /// Finds a sequence number that would leave the ring looking empty for ever.
    pub fn check(&self) -> Result<()> {
        let found = self.slot_after(self.consumed).0.sequence();
        let next = self.consumed.wrapping_add(1);
        let unused = found == 0 && self.consumed < SLOTS;
        if found == next || found == next.wrapping_sub(SLOTS) || unused {
            return Ok(());
        }
        Err(damaged("a frame is out of sequence"))
    }

    /// Sets whether the sender must announce its frames. Turning that on needs the grace period.
    pub fn ask_for_announcements(&self, on: bool) {
        self.area.word(ANNOUNCE_AT).store(on.into(), Relaxed);
        fence(SeqCst);
    }

    /// Consumes the frame that was peeked at, if it has one word, lies in its slot and earns no credit.
    /// The sender learns of that only in a later call.
    #[inline(always)]
    pub fn take_word(&mut self, frame: Control) -> Option<(u8, u64, View<'_>)> {
        if frame.sequence().is_multiple_of(CREDIT_EVERY) {
            return None;
        }
        let len = frame.word_len()?;
        let slot = frame.1;
        (self.consumed, self.last_len) = (frame.sequence(), len);
        let (word, body) = (self.area.word(slot + 8), self.area.read(slot + 16, len));
        Some((frame.unpack().0, word.load(Relaxed), body))
    }

    /// Delivers the next frame, if there is one. `pool` finds the sender's of a generation.
    #[inline(always)]
    pub fn step<'a>(
        &mut self,
        pool: impl FnOnce(u64) -> Option<&'a PoolArea>,
        deliver: impl FnOnce(&Header, View<'_>) -> bool,
    ) -> Step {
        let (slot, Some(control)) = (slot_at(self.consumed), self.peek()) else {
            return Step::Empty;
        };
        let word = |at: usize| self.area.word(slot + at).load(Relaxed);
        let (kind, form, len) = control.unpack();
        let (form, count, start) = (form & 0xf0, form & 0xf, 8 + 8 * usize::from(form & 0xf));
        let body = match (form, word(PLACE_AT) as usize) {
            _ if usize::from(count) > Header::MAX_WORDS => return Step::Damaged,
            (0, _) if start + len <= SLOT => self.area.read(slot + start, len),
            _ if len > CHUNK => return Step::Damaged,
            (SPILLED, place) if place.is_multiple_of(LINE) && place % SPILL + len <= SPILL => {
                self.spill_consumed = spill_end(place as u32, len);
                self.area.read(spill_at(place as u32, len), len)
            }
            (POOLED, place) if usize::from(place as u8) < CHUNKS => match pool(place as u64 >> 8) {
                Some(pool) => pool.read(usize::from(place as u8) * CHUNK, len),
                None => return Step::NeedsPool,
            },
            _ => return Step::Damaged,
        };
        let words = [word(8), word(16), word(24), word(32)];
        let more = deliver(&Header { words, kind, count }, body);
        self.consumed = control.sequence();
        let credits = form != 0 || self.consumed.is_multiple_of(CREDIT_EVERY);
        match credits && self.give_credit() {
            true => Step::Wake,
            false if more => Step::Delivered,
            false => Step::Enough,
        }
    }

    /// Publishes how far it has come, and says whether the sender waits to hear of that.
    #[inline]
    pub(super) fn give_credit(&mut self) -> bool {
        let word = u64::from(self.consumed) | u64::from(self.spill_consumed) << 32;
        self.area.word(CONSUMED_AT).store(word, Release);
        before_flag();
        if self.area.word(NAPS_AT).load(Relaxed) == 0 {
            return false;
        }
        fence(SeqCst);
        let naps = self.area.word(NAPS_AT).load(Relaxed);
        // A wait that began after the sender saw this credit is for the next one.
        naps as u32 != self.consumed && std::mem::replace(&mut self.woken, naps) != naps
    }
}
