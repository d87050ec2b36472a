//! One direction of a link: a single-producer ring of 64-byte slots, and a spill area for bodies.
//!
//! A slot is a control word, which is written last and holds the frame's sequence number, then the
//! header's words, then the body or where to find it. Neither end trusts the other: each shared
//! value is read once and checked before use.
//!
//! A store followed by a load of the other side's flag needs a fence. Both flags are therefore
//! sticky, and fences start only once a flag is set. Whoever sets one must look again after
//! [`GRACE`](super::GRACE), since the other side may have just missed it.

use super::area::{Area, fence};
use super::pool::{CHUNK, CHUNKS, PoolArea};
use crate::Header;
use static_assertions::const_assert;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use ucs::codec::WIRE_VERSION;
use ucs::{Error, Result, View, error};

const LINE: usize = 64;
const PAGE: u32 = if cfg!(all(test, loom)) { 64 } else { 4096 };
pub const SLOTS: u32 = if cfg!(all(test, loom)) { 2 } else { 256 };
/// The receiver publishes its count at every multiple of this, and after each out-of-line body.
pub const CREDIT_EVERY: u32 = if cfg!(all(test, loom)) { 1 } else { 64 };
pub const SPILL: usize = if cfg!(all(test, loom)) {
    2 * LINE
} else {
    128 << 10
};
/// The largest body beside a header of one word.
pub const SHORT: usize = LINE - 16;
/// How many slots a stream takes from the receiver's cache at once.
const CLAIM: u32 = 16;

// Each word has a pair of lines to itself, since CPUs fetch lines in pairs.
/// Written by the sender, once: [`SIGNATURE`].
pub const SIGNATURE_AT: usize = 0;
/// Written by the sender: how often it has slept for lack of room.
const NAPS_AT: usize = 2 * LINE;
/// Written by the receiver: not zero if the sender must announce each frame.
const ANNOUNCE_AT: usize = 4 * LINE;
/// Written by the receiver: the frames consumed, and above them the spill bytes consumed.
pub const CONSUMED_AT: usize = 6 * LINE;
const SLOTS_AT: usize = 8 * LINE;
const SPILL_AT: usize = (SLOTS_AT + SLOTS as usize * LINE).next_multiple_of(PAGE as usize);
pub const RING_SIZE: usize = SPILL_AT + SPILL;
/// Within a slot: the position in the spill area, or the number of the chunk.
pub const PLACE_AT: usize = 8 + 8 * Header::MAX_WORDS;

const SIGNATURE: u64 = u64::from_le_bytes([b'r', b'u', b'c', b'x', b'r', b'n', b'g', WIRE_VERSION]);

// Counters wrap at 32 bits, so both sizes must divide that.
const_assert!(
    SLOTS.is_power_of_two() && SPILL.is_power_of_two() && SLOTS.is_multiple_of(CREDIT_EVERY)
);
// Wherever an empty spill area stands, the largest body fits before or after its end.
const_assert!(cfg!(loom) || SPILL >= 2 * CHUNK + PAGE as usize);
const_assert!(PLACE_AT + 8 <= LINE && CHUNK <= u16::MAX as usize);

pub type RingArea = Area<RING_SIZE>;

/// The first word of a slot.
#[derive(Clone, Copy)]
pub struct Control {
    /// How many frames the ring has carried, with this one.
    pub sequence: u32,
    pub len: u16,
    pub kind: u8,
    /// The number of header words, plus [`SPILLED`] or [`POOLED`] if the body is out of line.
    pub form: u8,
}

pub const SPILLED: u8 = 0x10;
pub const POOLED: u8 = 0x20;

impl Control {
    #[inline(always)]
    pub fn pack(self) -> u64 {
        u64::from(self.sequence)
            | u64::from(self.len) << 32
            | u64::from(self.kind) << 48
            | u64::from(self.form) << 56
    }

    /// Whether the frame has one header word, and lies in its slot.
    #[inline(always)]
    fn is_word(self) -> bool {
        self.form == 1 && usize::from(self.len) <= SHORT
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        Self {
            sequence: word as u32,
            len: (word >> 32) as u16,
            kind: (word >> 48) as u8,
            form: (word >> 56) as u8,
        }
    }
}

/// Where the frame that follows `count` others goes.
#[inline(always)]
pub fn slot_at(count: u32) -> usize {
    SLOTS_AT + (count % SLOTS) as usize * LINE
}

/// The largest body that shares a slot with `header`.
#[inline(always)]
pub fn inline_limit(header: &Header) -> usize {
    SHORT + 8 - 8 * header.used().len().max(1)
}

#[cold]
pub fn damaged(what: &str) -> Error {
    error!(Malformed, "the shared-memory ring is damaged: {what}")
}

/// The writing end.
pub struct Sender {
    area: RingArea,
    sent: u32,
    /// The value of `sent` at which no slot is known to be free.
    limit: u32,
    /// The value of `sent` at which the slots that were claimed run out.
    claimed: u32,
    consumed: u32,
    spill_used: u32,
    spill_consumed: u32,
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
            claimed: 0,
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
        let slot = self.write_words(header);
        let to = self
            .area
            .write(slot + 8 + 8 * header.used().len(), body.len());
        // Copies of up to 32 bytes need no call.
        to.copy_from(body.take(32));
        if body.len() > 32 {
            to.skip(32).copy_from(body.skip(32).take(16));
        }
        self.publish(header, body.len(), 0);
    }

    /// [`Sender::write_inline`] for a header of one word and a body of at most 32 bytes.
    #[inline(always)]
    pub fn write_word(&mut self, kind: u8, word: u64, body: View<'_>) {
        let (slot, sequence) = (slot_at(self.sent), self.sent.wrapping_add(1));
        let (head, first, rest) = (
            self.area.word(slot),
            self.area.word(slot + 8),
            self.area.write(slot + 16, 32),
        );
        self.sent = sequence;
        first.store(word, Relaxed);
        let len = rest.copy_from(body) as u16;
        head.store(
            Control {
                sequence,
                len,
                kind,
                form: 1,
            }
            .pack(),
            Release,
        );
    }

    /// Sends a body through the spill area, and says whether that was known to have room.
    pub fn write_spilled(&mut self, header: &Header, body: View<'_>) -> bool {
        let left = SPILL - self.spill_used as usize % SPILL;
        let skipped = if body.len() > left { left } else { 0 };
        let start = self.spill_used.wrapping_add(skipped as u32);
        let end = spill_end(start, body.len());
        if end.wrapping_sub(self.spill_consumed) as usize > SPILL {
            return false;
        }
        self.area
            .write(SPILL_AT + start as usize % SPILL, body.len())
            .copy_from(body);
        self.spill_used = end;
        self.write_place(header, body.len(), SPILLED, start);
        // A stream of small bodies would otherwise wait for each line in turn.
        let ahead = SPILL_AT + (end as usize + 4 * LINE) % SPILL;
        ucs::prefetch_for_write(std::ptr::from_ref(self.area.word(ahead)).cast());
        true
    }

    /// Sends a body that has been copied into a chunk of the pool.
    pub fn write_pooled(&mut self, header: &Header, len: usize, chunk: u8) {
        self.write_place(header, len, POOLED, chunk.into());
    }

    #[inline(always)]
    fn write_place(&mut self, header: &Header, len: usize, form: u8, place: u32) {
        let slot = self.write_words(header);
        self.area.word(slot + PLACE_AT).store(place.into(), Relaxed);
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
        let control = Control {
            sequence,
            len: len as u16,
            kind: header.kind,
            form: form | header.used().len() as u8,
        };
        self.area.word(slot).store(control.pack(), Release);
        self.sent = sequence;
    }

    /// Takes the coming slots from the receiver's cache, many at a time. This speeds up a stream, but
    /// would slow down a ping-pong.
    #[inline(always)]
    pub fn claim_ahead(&mut self) {
        if self.claimed.wrapping_sub(self.sent).wrapping_sub(1) >= CLAIM {
            self.claim();
        }
    }

    /// Stores that follow each other wait for their lines together, while those of whole frames lie
    /// too far apart for that. `prefetchw` is no help: AMD CPUs ignore it for a line that they share.
    #[inline(always)]
    fn claim(&mut self) {
        let count = self.limit.wrapping_sub(self.sent).min(CLAIM);
        for ahead in 1..count {
            self.area
                .word(slot_at(self.sent.wrapping_add(ahead)) + LINE - 8)
                .store(0, Relaxed);
        }
        self.claimed = self.sent.wrapping_add(count);
    }

    /// Takes the lines of `range` in the next spilled body, if they are known to be free. That body
    /// will start a page, where the receiver's prefetcher does not reach from the last one.
    pub fn claim_spill(&mut self, range: Range<usize>) {
        let start = self.spill_used.wrapping_add(PAGE - 1) & !(PAGE - 1);
        if start.wrapping_add(PAGE).wrapping_sub(self.spill_consumed) as usize <= SPILL {
            self.spill_used = start;
            claim_lines(&self.area, SPILL_AT + start as usize % SPILL, range);
        }
    }

    /// Starts to take the next slot from the receiver's cache, while its frame is being worked out.
    #[inline(always)]
    pub fn expect_frame(&self) {
        ucs::prefetch_for_write(std::ptr::from_ref(self.area.word(slot_at(self.sent))).cast());
    }

    /// Whether the receiver has to be told of the frame just written.
    #[inline(always)]
    pub fn must_announce(&self) -> bool {
        compiler_fence(SeqCst);
        self.area.word(ANNOUNCE_AT).load(Relaxed) != 0
    }

    /// Asks for a [`Step::Wake`] when room is next made, unless the count of consumed frames is
    /// already past `seen`. Says whether it is. The first call needs the grace period.
    pub fn await_room(&mut self, seen: u32) -> bool {
        self.naps += 1;
        self.area.word(NAPS_AT).store(self.naps, Relaxed);
        fence(SeqCst);
        self.area.word(CONSUMED_AT).load(Relaxed) as u32 != seen
    }
}

/// Takes the lines of `range` past `start` from other caches, by writing to them.
pub fn claim_lines<const SIZE: usize>(area: &Area<SIZE>, start: usize, range: Range<usize>) {
    for at in range.step_by(LINE) {
        area.word(start + at).store(0, Relaxed);
    }
}

/// Bodies start on cache lines.
fn spill_end(start: u32, len: usize) -> u32 {
    start.wrapping_add(len.next_multiple_of(LINE) as u32)
}

/// What came of looking at the next slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Empty,
    Delivered,
    /// A frame was delivered, and the sink would rather have no more for now.
    Enough,
    /// A frame was delivered, and the sender sleeps until it hears that there is room.
    Wake,
    /// The next frame is in the sender's pool, which has not been attached.
    NeedsPool,
    /// The next frame's size or place is impossible.
    Damaged,
}

/// The reading end.
pub struct Receiver {
    area: RingArea,
    consumed: u32,
    spill_consumed: u32,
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
        body.prefetch();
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
    fn give_credit(&mut self) -> Step {
        let word = u64::from(self.consumed) | u64::from(self.spill_consumed) << 32;
        self.area.word(CONSUMED_AT).store(word, Release);
        compiler_fence(SeqCst);
        if self.area.word(NAPS_AT).load(Relaxed) == 0 {
            return Step::Delivered;
        }
        fence(SeqCst);
        let naps = self.area.word(NAPS_AT).load(Relaxed);
        if std::mem::replace(&mut self.woken, naps) == naps {
            return Step::Delivered;
        }
        Step::Wake
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::pool::{Loans, Pool};
    use ucs::memory::SharedFile;

    #[test]
    fn counters_wrap_at_32_bits() {
        let file = SharedFile::create(c"test", RING_SIZE).unwrap();
        let mut tx = Sender::new(RingArea::map(&file).unwrap());
        let mut rx = Receiver::new(RingArea::map(&file).unwrap()).unwrap();
        let (mut pool, mut loans) = (Pool::new().unwrap(), Loans::new());
        let peer_pool = PoolArea::map(&pool.file).ok();
        let (frames, bytes) = (SLOTS.wrapping_neg(), (SPILL as u32).wrapping_neg());
        (tx.sent, tx.consumed, tx.limit, rx.consumed) = (frames, frames, 0, frames);
        (tx.spill_used, tx.spill_consumed, rx.spill_consumed) = (bytes, bytes, bytes);
        rx.give_credit();
        for round in 0..=u8::MAX {
            let (header, body) = (Header::new(round, []), [round; 1500]);
            tx.write_inline(&header, body[..8].into());
            assert!(tx.write_spilled(&header, body[..].into()));
            loans.push_back((
                tx.sent(),
                pool.lend(0, &mut Default::default(), body[..].into())
                    .unwrap(),
            ));
            tx.write_pooled(&header, body.len(), loans[0].1);
            for (len, held) in [(8, 1), (body.len(), 1), (body.len(), 0)] {
                rx.check().unwrap();
                let step = rx.step(&peer_pool, |_, got| {
                    assert_eq!(got.to_vec(), body[..len]);
                    true
                });
                tx.refresh().unwrap();
                pool.collect(&mut loans, &tx);
                assert_eq!(
                    (step, loans.len(), tx.has_slot()),
                    (Step::Delivered, held, true)
                );
            }
        }
    }
}
