//! Fills a ring's slots and spill area, and takes their lines from the receiver's cache in time.

use super::*;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use ucs::{Result, View, ViewMut};

/// The writing end.
pub struct Sender {
    area: RingArea,
    pub(super) sent: u32,
    /// The value of `sent` at which no slot is known to be free.
    pub(super) limit: u32,
    pub(super) consumed: u32,
    pub(super) spill_used: u32,
    pub(super) spill_consumed: u32,
    naps: u64,
}

impl Sender {
    /// Starts a ring in zeroed memory.
    pub fn new(area: RingArea) -> Self {
        area.word(SIGNATURE_AT).store(SIGNATURE, Release);
        Self {
            area,
            sent: 0,
            limit: SLOTS,
            consumed: 0,
            spill_used: 0,
            spill_consumed: 0,
            naps: 0,
        }
    }

    /// How many frames it has sent, modulo 2³².
    pub fn sent(&self) -> u32 {
        self.sent
    }

    /// How many of them were consumed at the last [`Sender::refresh`].
    pub fn consumed(&self) -> u32 {
        self.consumed
    }

    /// Whether the frame that followed `count` others was among them.
    #[inline]
    pub fn has_consumed(&self, count: u32) -> bool {
        self.sent.wrapping_sub(count) > self.sent.wrapping_sub(self.consumed)
    }

    /// Whether a slot is known to be free. Each `write` call needs one.
    #[inline(always)]
    pub fn has_slot(&self) -> bool {
        self.sent != self.limit
    }

    /// Makes [`Sender::has_slot`] false until the next refresh.
    pub fn forget_room(&mut self) {
        self.limit = self.sent;
    }

    /// Learns how far the receiver has come.
    pub fn refresh(&mut self) -> Result<()> {
        let word = self.area.word(CONSUMED_AT).load(Acquire);
        let (frames, bytes) = (word as u32, (word >> 32) as u32);
        let between = |old: u32, new: u32, end: u32| new.wrapping_sub(old) <= end.wrapping_sub(old);
        if !between(self.consumed, frames, self.sent)
            || !between(self.spill_consumed, bytes, self.spill_used)
        {
            return Err(damaged("the peer's count of consumed frames is impossible"));
        }
        (self.consumed, self.spill_consumed) = (frames, bytes);
        self.limit = frames.wrapping_add(SLOTS);
        Ok(())
    }

    /// Sends a body of at most [`inline_limit`] bytes.
    #[inline(always)]
    pub fn write_inline(&mut self, header: &Header, body: View<'_>) {
        let (slot, start) = (slot_at(self.sent), 8 + 8 * header.used().len());
        let (to, near) = (self.area.write(slot + start, body.len()), LINE - start);
        // The line that the receiver polls is written last, so that it is not taken back half-way.
        if body.len() > near {
            copy_line(to.skip(near), body.skip(near));
        }
        self.write_words(header);
        copy_line(to, body.take(near));
        self.publish(header, body.len(), 0);
    }

    /// [`Sender::write_inline`] for a header of one word and a body of at most 32 bytes.
    #[inline(always)]
    pub fn write_word(&mut self, kind: u8, word: u64, body: View<'_>) {
        let (slot, sequence) = (slot_at(self.sent), self.sent.wrapping_add(1));
        let (head, first) = (self.area.word(slot), self.area.word(slot + 8));
        first.store(word, Relaxed);
        self.sent = sequence;
        let control = Control::pack(sequence, body.len(), kind, 1);
        self.area.write(slot + 16, body.len()).copy_from(body);
        head.store(control, Release);
    }

    /// Sends a body through the spill area, and says whether that was known to have room.
    #[inline(always)]
    pub fn write_spilled(&mut self, header: &Header, body: View<'_>) -> bool {
        let left = SPILL - self.spill_used as usize % SPILL;
        let rewinds = left <= SPILL / 2 && self.may_rewind(left, body.len());
        let wraps = rewinds || body.len() > left;
        let skipped = if wraps { left } else { 0 };
        let start = self.spill_used.wrapping_add(skipped as u32);
        let end = spill_end(start, body.len());
        if end.wrapping_sub(self.spill_consumed) as usize > SPILL {
            return false;
        }
        (self.area.write(spill_at(start, body.len()), body.len())).copy_from(body);
        self.spill_used = end;
        self.write_place(header, body.len(), SPILLED, start.into());
        true
    }

    /// Whether a body is small, and has room after `left` bytes are skipped.
    #[cold]
    fn may_rewind(&mut self, left: usize, len: usize) -> bool {
        let end = spill_end(self.spill_used.wrapping_add(left as u32), len);
        len <= SPILL_UP_TO
            && self.refresh().is_ok()
            && end.wrapping_sub(self.spill_consumed) as usize <= SPILL
    }

    /// Fetches the lines that another spilled body of `len` bytes would fill.
    #[inline(always)]
    pub fn prefetch_spill(&self, len: usize) {
        let len = len.min(SPILL - self.spill_used as usize % SPILL);
        let to = self.area.write(spill_at(self.spill_used, len), len);
        (0..len)
            .step_by(LINE)
            .for_each(|at| ucs::prefetch_for_write(to.as_ptr().wrapping_add(at)));
    }

    /// Sends a body that has been copied into a chunk of the pool.
    pub fn write_pooled(&mut self, header: &Header, len: usize, generation: u32, chunk: u8) {
        let place = u64::from(generation) << 8 | u64::from(chunk);
        self.write_place(header, len, POOLED, place);
    }

    #[inline(always)]
    fn write_place(&mut self, header: &Header, len: usize, form: u8, place: u64) {
        let slot = self.write_words(header);
        self.area.word(slot + PLACE_AT).store(place, Relaxed);
        self.publish(header, len, form);
    }

    /// Writing unused words too is cheaper than counting.
    #[inline(always)]
    fn write_words(&self, header: &Header) -> usize {
        let slot = slot_at(self.sent);
        for (i, word) in header.words.into_iter().enumerate() {
            self.area.word(slot + 8 + 8 * i).store(word, Relaxed);
        }
        slot
    }

    #[inline(always)]
    fn publish(&mut self, header: &Header, len: usize, form: u8) {
        let (slot, sequence) = (slot_at(self.sent), self.sent.wrapping_add(1));
        let control = Control::pack(sequence, len, header.kind, form | header.used().len() as u8);
        self.area.word(slot).store(control, Release);
        self.sent = sequence;
    }

    /// The address of the next slot, for a prefetch.
    #[inline(always)]
    pub fn next_slot(&self) -> usize {
        std::ptr::from_ref(self.area.word(slot_at(self.sent))).addr()
    }

    /// Whether the receiver has to be told of the frame just written.
    #[inline(always)]
    pub fn must_announce(&self) -> bool {
        before_flag();
        self.area.word(ANNOUNCE_AT).load(Relaxed) != 0
    }

    /// Asks for a [`Step::Wake`] when room is next made, unless the count of consumed frames is
    /// already past `seen`. Says whether it is. If nothing was awaited, this needs the grace period.
    pub fn await_room(&mut self, seen: u32) -> bool {
        self.naps += 1;
        let nap = 1 << 63 | self.naps << 32 | u64::from(seen);
        self.area.word(NAPS_AT).store(nap, Relaxed);
        fence(SeqCst);
        self.has_moved(seen)
    }

    /// Whether the receiver's count of consumed frames is past `seen`.
    pub fn has_moved(&self, seen: u32) -> bool {
        self.area.word(CONSUMED_AT).load(Relaxed) as u32 != seen
    }

    /// Spares the receiver its fence with each credit.
    pub fn stop_awaiting_room(&mut self) {
        if self.area.word(NAPS_AT).load(Relaxed) != 0 {
            self.area.word(NAPS_AT).store(0, Relaxed);
        }
    }
}

/// Copies up to a line, with no call.
#[inline(always)]
fn copy_line(to: ViewMut<'_>, from: View<'_>) {
    to.copy_from(from.take(32));
    if from.len() > 32 {
        to.skip(32).copy_from(from.skip(32).take(32));
    }
}
