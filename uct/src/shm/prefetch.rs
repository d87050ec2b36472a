//! Takes the lines that coming frames will fill from the peer's cache, before they are needed.
//!
//! In an exchange of requests and answers, most of a frame's time goes into that. The guess is that
//! the next message looks like the last one, and a wrong guess costs only idle time.

use super::link::{Links, State};
use super::pool::{COLLECT_EVERY, ChunkPool};
use super::ring::{SPILL_UP_TO, Sender};
use crate::Link;
use ucs::settings::Tricks;

/// So much is taken in one turn, which is all that an arriving frame may have to wait for.
const STEP: usize = 512;
/// More bodies than this with no answer between them are a stream, whose sender is never idle.
const MOST_BODIES: usize = 2;

/// What the worker did last.
#[derive(Clone, Copy, Default)]
enum Last {
    #[default]
    Received,
    Sent(Link),
    /// It has been idle since it sent, and this is the address of that link's next slot.
    Expects(usize),
    /// It has been idle since it sent, and has nothing to fetch.
    Waited,
}

#[derive(Default)]
pub struct Prefetch {
    last: Last,
    /// The link and length of the out-of-line bodies that were sent since a frame last arrived.
    pattern: Option<(Link, usize)>,
    bodies: usize,
    /// How many bytes of their successors' places are yet to be taken.
    left: usize,
}

impl Prefetch {
    /// Whether the next frame is part of a stream. Claiming slots would slow down a ping-pong.
    #[inline(always)]
    pub fn is_streaming(&self) -> bool {
        !matches!(self.last, Last::Received)
    }

    #[inline(always)]
    pub fn on_frame(&mut self, link: Link) {
        self.last = Last::Sent(link);
    }

    /// Notes an out-of-line body, before its frame is noted.
    #[inline(always)]
    pub fn on_body(&mut self, link: Link, ring: &Sender, len: usize, tricks: Tricks) {
        let len = len.next_multiple_of(STEP);
        let same = self.pattern.replace((link, len)) == Some((link, len));
        self.bodies = match self.last {
            Last::Received => 1,
            _ if same && len > SPILL_UP_TO => self.bodies + 1,
            _ => MOST_BODIES + 1,
        };
        let helps = len <= tricks.longest_prefetched();
        self.left = usize::from(helps && self.bodies <= MOST_BODIES) * self.bodies * len;
        if helps && len <= SPILL_UP_TO {
            ring.prefetch_spill();
        }
    }

    /// Notes a frame that is about to be delivered, and says whether it is the first since one was sent.
    /// If it was awaited, an answer is likely to follow.
    #[inline(always)]
    pub fn on_arrival(&mut self) -> bool {
        match self.last {
            Last::Received => return false,
            Last::Expects(slot) => ucs::prefetch_for_write(std::ptr::without_provenance(slot)),
            _ => {}
        }
        self.last = Last::Received;
        true
    }

    pub fn forget_sending(&mut self) {
        self.last = Last::Received;
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.left > 0 || matches!(self.last, Last::Sent(_))
    }

    /// Uses an idle turn: finds the slot of the next answer, and takes a few lines of its body.
    #[inline(never)]
    pub fn work(&mut self, links: &mut Links, pool: &mut Option<ChunkPool>, tricks: Tricks) {
        if let Last::Sent(link) = self.last {
            let to = links
                .get(link)
                .filter(|_| tricks.contains(Tricks::PREFETCH_ANSWER));
            let ring = to.and_then(|it| it.tx.as_ref());
            self.last = ring.map_or(Last::Waited, |it| Last::Expects(it.next_slot()));
        }
        let Some((link, len)) = self.pattern.filter(|_| self.left > 0) else {
            return;
        };
        let done = self.bodies * len - self.left;
        self.left -= STEP;
        let Some(to) = links
            .get_mut(link)
            .filter(|it| matches!(it.state, State::Open))
        else {
            return;
        };
        match (&mut to.tx, pool) {
            (Some(ring), _) if len <= SPILL_UP_TO => ring.claim_spill(done..done + STEP),
            (Some(ring), Some(pool)) if !to.distance.is_far() && to.our_pool == pool.generation => {
                // Collecting changes which chunks come next. A damaged ring shows in the next send.
                let collects = done == 0 && to.loans.len() + self.bodies >= COLLECT_EVERY;
                if collects && ring.refresh().is_ok() {
                    pool.collect(&mut to.loans, ring);
                }
                pool.claim(done / len, done % len..done % len + STEP);
            }
            _ => {}
        }
    }
}
