//! Checks and delivers a ring's frames, and gives their room back.

use super::*;
use crate::shm::area::fence;
use crate::shm::pool::{CHUNKS, PoolArea};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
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

/// The reading end.
pub struct Receiver {
    area: RingArea,
    pub(super) consumed: u32,
    pub(super) spill_consumed: u32,
    /// The sender's last nap that it was woken from.
    woken: u64,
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
        })
    }

    /// How many frames it has delivered, modulo 2³².
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    #[inline(always)]
    fn control(&self) -> Control {
        Control::unpack(self.area.word(slot_at(self.consumed)).load(Acquire))
    }

    /// Whether a frame is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.consumed.wrapping_add(1) == self.control().sequence
    }

    /// Finds a sequence number that would leave the ring looking empty for ever.
    pub fn check(&self) -> Result<()> {
        let (found, next) = (self.control().sequence, self.consumed.wrapping_add(1));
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

    /// [`Receiver::step`] for a frame of one word that lies in its slot. `None` if the next is another.
    #[inline(always)]
    pub fn step_word(&mut self, deliver: impl FnOnce(u8, u64, View<'_>) -> bool) -> Option<Step> {
        let (slot, next) = (slot_at(self.consumed), self.consumed.wrapping_add(1));
        let control = self.control();
        if control.sequence != next {
            return Some(Step::Empty);
        }
        if !control.is_word() {
            return None;
        }
        let more = deliver(
            control.kind,
            self.area.word(slot + 8).load(Relaxed),
            self.area.read(slot + 16, control.len.into()),
        );
        self.consumed = next;
        Some(self.delivered(next.is_multiple_of(CREDIT_EVERY), more))
    }

    /// Consumes the next frame if it is one for [`Receiver::step_word`] and earns no credit. The
    /// sender learns of that only in a later call.
    #[inline(always)]
    pub fn take_word(&mut self) -> Option<(u8, u64, View<'_>)> {
        let (slot, next, control) = (
            slot_at(self.consumed),
            self.consumed.wrapping_add(1),
            self.control(),
        );
        if control.sequence != next || !control.is_word() || next.is_multiple_of(CREDIT_EVERY) {
            return None;
        }
        self.consumed = next;
        Some((
            control.kind,
            self.area.word(slot + 8).load(Relaxed),
            self.area.read(slot + 16, control.len.into()),
        ))
    }

    /// Delivers the next frame, if there is one. `pool` is the sender's.
    #[inline(always)]
    pub fn step(
        &mut self,
        pool: &Option<PoolArea>,
        deliver: impl FnOnce(&Header, View<'_>) -> bool,
    ) -> Step {
        let (slot, control) = (slot_at(self.consumed), self.control());
        if control.sequence != self.consumed.wrapping_add(1) {
            return Step::Empty;
        }
        let (len, count) = (usize::from(control.len), usize::from(control.form));
        if count > Header::MAX_WORDS || 8 + 8 * count + len > LINE {
            return self.step_out_of_line(control, pool, deliver);
        }
        let more = deliver(
            &self.header(control.kind, control.form),
            self.area.read(slot + 8 + 8 * count, len),
        );
        self.consumed = control.sequence;
        self.delivered(self.consumed.is_multiple_of(CREDIT_EVERY), more)
    }

    #[inline(always)]
    fn header(&self, kind: u8, count: u8) -> Header {
        let word = |i: usize| {
            self.area
                .word(slot_at(self.consumed) + 8 + 8 * i)
                .load(Relaxed)
        };
        Header {
            words: [word(0), word(1), word(2), word(3)],
            kind,
            count,
        }
    }

    #[inline(never)]
    fn step_out_of_line(
        &mut self,
        control: Control,
        pool: &Option<PoolArea>,
        deliver: impl FnOnce(&Header, View<'_>) -> bool,
    ) -> Step {
        let place = self
            .area
            .word(slot_at(self.consumed) + PLACE_AT)
            .load(Relaxed) as usize;
        let (len, count) = (usize::from(control.len), control.form & 0xf);
        if len > CHUNK || usize::from(count) > Header::MAX_WORDS {
            return Step::Damaged;
        }
        let body = match (control.form - count, pool) {
            (SPILLED, _) if place.is_multiple_of(LINE) && place % SPILL + len <= SPILL => {
                self.spill_consumed = spill_end(place as u32, len);
                self.area.read(SPILL_AT + place % SPILL, len)
            }
            (POOLED, Some(pool)) if place < CHUNKS => pool.read(place * CHUNK, len),
            (POOLED, None) => return Step::NeedsPool,
            _ => return Step::Damaged,
        };
        let more = deliver(&self.header(control.kind, count), body);
        self.consumed = control.sequence;
        self.delivered(true, more)
    }

    #[inline(always)]
    fn delivered(&mut self, credits: bool, more: bool) -> Step {
        match credits && self.give_credit() == Step::Wake {
            true => Step::Wake,
            false if more => Step::Delivered,
            false => Step::Enough,
        }
    }

    #[inline]
    pub(super) fn give_credit(&mut self) -> Step {
        let word = u64::from(self.consumed) | u64::from(self.spill_consumed) << 32;
        self.area.word(CONSUMED_AT).store(word, Release);
        compiler_fence(SeqCst);
        if self.area.word(NAPS_AT).load(Relaxed) == 0 {
            return Step::Delivered;
        }
        fence(SeqCst);
        let naps = self.area.word(NAPS_AT).load(Relaxed);
        // A wait that began after the sender saw this credit is for the next one.
        if naps as u32 == self.consumed || std::mem::replace(&mut self.woken, naps) == naps {
            return Step::Delivered;
        }
        Step::Wake
    }
}
