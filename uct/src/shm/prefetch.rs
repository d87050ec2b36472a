//! Takes the lines that coming frames will fill from the peer's cache, before they are needed.
//!
//! In an exchange of requests and answers, most of a frame's time goes into that. The guess is that
//! the next message looks like the last one, and a wrong guess costs only idle time.

use super::link::{Links, State};
use super::pool::{COLLECT_EVERY, ChunkPool};
use super::ring::{LINE, SHORT, SLOT, SPILL_UP_TO, Sender, is_long};
use crate::Link;
use ucs::settings::Tricks;

/// How many slots ahead a stream fetches. Lines further on would be taken back by the receiver's prefetches.
const AHEAD: usize = 3;
/// So much is taken in one turn, which is all that an arriving frame may have to wait for.
const STEP: usize = 512;
/// More bodies than this with no answer between them are a stream, whose sender is never idle.
const MOST_BODIES: usize = 2;

#[derive(Default)]
pub struct Prefetch {
    /// The address of the last slot written, plus one if both its lines were; or zero if a frame has arrived since.
    last: usize,
    /// The link and length of the chunks that were sent since a frame last arrived.
    pattern: Option<(Link, usize)>,
    bodies: usize,
    /// How many bytes of their successors are yet to be taken.
    left: usize,
}

/// Takes the first line of the slot that is `ahead` of another from the receiver's cache, or `both`.
#[inline(always)]
fn take_slot(slot: usize, ahead: usize, both: bool) {
    // Past the last slot this meets padding, which costs less than wrapping would.
    let slot = std::ptr::without_provenance::<u8>(slot + ahead * SLOT);
    ucs::prefetch_for_write(slot);
    if both {
        ucs::prefetch_for_write(slot.wrapping_add(LINE));
    }
}

impl Prefetch {
    /// Whether the next frame is part of a stream.
    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        self.last != 0
    }

    /// Notes a frame of `len` bytes that is about to be written.
    #[inline(always)]
    pub fn on_frame(&mut self, ring: &Sender, len: usize, tricks: Tricks) {
        if tricks.contains(Tricks::PREFETCH_SLOTS) && self.is_streaming() {
            take_slot(ring.next_slot(), AHEAD, is_long(len));
        }
        self.last = ring.next_slot() + usize::from(is_long(len));
    }

    /// Notes a body that has been written. It is `first` unless its frame was part of a stream.
    #[inline(always)]
    pub fn on_body(
        &mut self,
        link: Link,
        ring: &Sender,
        (len, first): (usize, bool),
        tricks: Tricks,
    ) {
        let helps = len <= tricks.longest_prefetched();
        match len {
            ..=SHORT => {}
            ..=SPILL_UP_TO if helps => ring.prefetch_spill(len),
            _ => {
                let len = len.next_multiple_of(STEP);
                let same = self.pattern.replace((link, len)) == Some((link, len));
                self.bodies = match first {
                    true => 1,
                    _ if same => self.bodies + 1,
                    _ => MOST_BODIES + 1,
                };
                self.left = usize::from(helps && self.bodies <= MOST_BODIES) * self.bodies * len;
            }
        }
    }

    /// Says whether a frame is the first to arrive since one was sent. Then an answer is likely to follow.
    #[inline(always)]
    pub fn on_arrival(&mut self, tricks: Tricks) -> bool {
        if !self.is_streaming() {
            return false;
        }
        if tricks.contains(Tricks::PREFETCH_ANSWER) {
            take_slot(self.last, 1, self.last % 2 == 1);
        }
        self.forget_sending();
        true
    }

    #[inline(always)]
    pub fn forget_sending(&mut self) {
        self.last = 0;
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.left > 0
    }

    /// Uses an idle turn to take a few lines of the next chunks.
    #[inline(never)]
    pub fn work(&mut self, links: &mut Links, pool: &mut Option<ChunkPool>) {
        let Some((link, len)) = self.pattern else {
            return;
        };
        let done = self.bodies * len - self.left;
        self.left -= STEP;
        if let (Some(to), Some(pool)) = (links.get_mut(link), pool)
            && let (State::Open, Some(ring)) = (&to.state, &mut to.tx)
            && !to.distance.is_far()
            && to.our_pool == pool.generation
        {
            // Collecting changes which chunks come next. A damaged ring shows in the next send.
            let collects = done == 0 && to.loans.len() + self.bodies >= COLLECT_EVERY;
            if collects && ring.refresh().is_ok() {
                pool.collect(&mut to.loans, ring);
            }
            pool.claim(done / len, done % len..done % len + STEP);
        }
    }
}
