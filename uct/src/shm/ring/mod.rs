//! One direction of a link: a single-producer ring of slots, and a spill area for bodies.
//!
//! A slot is a control word, which is written last and holds the frame's sequence number, then the
//! header's words, then the body or where to find it. Neither end trusts the other: each shared
//! value is read once and checked before use.
//!
//! Each side has a flag by which it asks to be told of the other's next store. [`FENCED`] says why no
//! such request is missed.

mod receiver;
mod sender;

pub use receiver::{Receiver, Step};
pub use sender::Sender;

use super::FENCED;
use super::area::{Area, fence};
use super::pool::CHUNK;
use crate::Header;
use static_assertions::const_assert;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use ucs::codec::WIRE_VERSION;
use ucs::{Error, error};

/// Whether loom runs it, with the smallest sizes.
const MODEL: bool = cfg!(all(test, loom));
pub const LINE: usize = 64;
/// A short frame touches only the first line. With a second, a 64-byte body costs no further miss.
pub const SLOT: usize = 2 * LINE;
const PAGE: u32 = if MODEL { 64 } else { 4096 };
pub const SLOTS: u32 = if MODEL { 2 } else { 256 };
/// The receiver publishes its count at every multiple of this, and after each out-of-line body.
pub const CREDIT_EVERY: u32 = if MODEL { 1 } else { 64 };
/// It is all that a link has under way while stopped peers hold the pool. Small bodies keep to one
/// half if they can, so that the other is seldom resident.
pub const SPILL: usize = if MODEL { 2 * SLOT } else { 256 << 10 };
/// Larger bodies go in a chunk, if there is one.
pub const SPILL_UP_TO: usize = 2 << 10;
/// The largest body beside a header of one word.
pub const SHORT: usize = SLOT - 16;

// Each word has a pair of lines to itself, since CPUs fetch lines in pairs.
/// Written by the sender, once: [`SIGNATURE`].
pub const SIGNATURE_AT: usize = 0;
/// Written by the sender: while it waits to be told of room, the count of consumed frames that it
/// has seen, and above that a number that differs for each wait.
const NAPS_AT: usize = 2 * LINE;
/// Written by the receiver: not zero if the sender must announce each frame.
const ANNOUNCE_AT: usize = 4 * LINE;
/// Written by the receiver: the frames consumed, and above them the spill bytes consumed.
pub const CONSUMED_AT: usize = 6 * LINE;
const SLOTS_AT: usize = 8 * LINE;
const SPILL_AT: usize = (SLOTS_AT + SLOTS as usize * SLOT).next_multiple_of(PAGE as usize);
pub const RING_SIZE: usize = SPILL_AT + SPILL;
/// Within a slot: the position in the spill area, or the number of the chunk and above its
/// byte the generation of the pool.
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

/// The first word of a slot, and where that lies.
#[derive(Clone, Copy)]
pub struct Control(u64, usize);

pub const SPILLED: u8 = 0x10;
pub const POOLED: u8 = 0x20;

impl Control {
    /// `sequence` is how many frames the ring has carried, with this one. `form` is the number of
    /// header words, plus [`SPILLED`] or [`POOLED`] if the body is out of line.
    #[inline(always)]
    pub fn pack(sequence: u32, len: usize, kind: u8, form: u8) -> u64 {
        let rest = u32::from(kind) | u32::from(len as u16) << 8 | u32::from(form ^ 1) << 24;
        u64::from(sequence) | u64::from(rest) << 32
    }

    #[inline(always)]
    fn sequence(self) -> u32 {
        self.0 as u32
    }

    /// The kind, the form and the body's length.
    #[inline(always)]
    fn unpack(self) -> (u8, u8, usize) {
        let [.., kind, low, high, form] = self.0.to_le_bytes();
        (kind, form ^ 1, u16::from_le_bytes([low, high]).into())
    }

    /// The body's length, if the frame has one header word and lies in its slot. That form is zero.
    #[inline(always)]
    fn word_len(self) -> Option<usize> {
        Some((self.0 >> 40) as usize).filter(|&len| len <= SHORT)
    }
}

/// Stands between a store to the ring and the load of the other side's flag.
#[inline(always)]
fn before_flag() {
    match FENCED {
        true => fence(SeqCst),
        false => compiler_fence(SeqCst),
    }
}

/// Where the frame that follows `count` others goes.
#[inline(always)]
pub fn slot_at(count: u32) -> usize {
    SLOTS_AT + (count % SLOTS) as usize * SLOT
}

/// The largest body that shares a slot with `header`.
#[inline(always)]
pub fn inline_limit(header: &Header) -> usize {
    SHORT + 8 - 8 * header.used().len().max(1)
}

/// Whether a body beside one word reaches into its slot's second line.
#[inline(always)]
pub fn is_long(len: usize) -> bool {
    (LINE - 15..=SHORT).contains(&len)
}

#[cold]
pub fn damaged(what: &str) -> Error {
    error!(Malformed, "the shared-memory ring is damaged: {what}")
}

/// Bodies start on cache lines.
fn spill_end(start: u32, len: usize) -> u32 {
    start.wrapping_add(len.next_multiple_of(LINE) as u32)
}

/// Where a spilled body lies. Each is below the last, since the receiver's CPU fetches the lines above
/// what it reads, and would take those of the next body from the sender.
#[inline(always)]
fn spill_at(start: u32, len: usize) -> usize {
    SPILL_AT + SPILL - start as usize % SPILL - len.next_multiple_of(LINE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shm::pool::{ChunkPool, Loans, PoolArea};
    use ucs::memory::SharedFile;

    #[test]
    fn small_bodies_that_are_read_keep_to_half_of_the_spill_area() {
        let file = SharedFile::create(c"test", RING_SIZE).unwrap();
        let mut tx = Sender::new(RingArea::map(&file).unwrap());
        let mut rx = Receiver::new(RingArea::map(&file).unwrap()).unwrap();
        for round in 0..=u8::MAX {
            assert!(tx.write_spilled(&Header::new(0, []), [round; SPILL_UP_TO][..].into()));
            assert!(tx.spill_used as usize % SPILL <= SPILL / 2);
            let is_whole = |_: &Header, got: ucs::View<'_>| got.to_vec() == [round; SPILL_UP_TO];
            assert_eq!(rx.step(|_| None, is_whole), Step::Delivered);
        }
    }

    #[test]
    fn counters_wrap_at_32_bits() {
        let file = SharedFile::create(c"test", RING_SIZE).unwrap();
        let mut tx = Sender::new(RingArea::map(&file).unwrap());
        let mut rx = Receiver::new(RingArea::map(&file).unwrap()).unwrap();
        let (mut pool, mut loans) = (
            ChunkPool::new(ucs::settings::Tricks::empty(), 1).unwrap(),
            Loans::new(),
        );
        let peer_pool = PoolArea::map(&pool.file).ok();
        let (frames, bytes) = (SLOTS.wrapping_neg(), (SPILL as u32).wrapping_neg());
        (tx.sent, tx.consumed, tx.limit, rx.consumed) = (frames, frames, 0, frames);
        (tx.spill_used, tx.spill_consumed, rx.spill_consumed) = (bytes, bytes, bytes);
        rx.give_credit();
        for round in 0..=u8::MAX {
            let (header, body) = (Header::new(round, []), [round; 1500]);
            tx.write_inline(&header, body[..8].into());
            assert!(tx.write_spilled(&header, body[..].into()));
            let chunk = pool.lend_copy(
                crate::Link(0),
                &mut Default::default(),
                body[..].into(),
                &[],
            );
            loans.push_back((tx.sent(), chunk.unwrap()));
            tx.write_pooled(&header, body.len(), 1, loans[0].1);
            for (len, held) in [(8, 1), (body.len(), 1), (body.len(), 0)] {
                rx.check().unwrap();
                let check = |_: &Header, got: ucs::View<'_>| {
                    assert_eq!(got.to_vec(), body[..len]);
                    true
                };
                let step = rx.step(|_| peer_pool.as_ref(), check);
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
