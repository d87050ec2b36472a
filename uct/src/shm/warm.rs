//! Uses idle turns to take the lines that the next answer will fill from the peer's cache.
//!
//! In an exchange of requests and answers, most of a body's time goes into that. The guess is that
//! the next message looks like the last one, and a wrong guess costs only idle time.

use super::lane::Shm;
use super::link::{Connection, State};
use super::send::{COLLECT_EVERY, SPILL_UP_TO};
use ucs::settings::Tricks;

/// So much is taken in one turn, which is all that an arriving frame may have to wait for.
const STEP: usize = 512;
/// More bodies than this with no answer between them are a stream, whose sender is never idle.
const MOST_BODIES: usize = 2;

/// The out-of-line bodies that were sent since a frame last arrived.
#[derive(Default)]
pub struct Warmth {
    longest: usize,
    link: u32,
    len: usize,
    bodies: usize,
    /// How many bytes of their successors' places are yet to be taken.
    pub left: usize,
}

impl Warmth {
    pub fn new(tricks: Tricks) -> Self {
        let longest = tricks.longest_prefetched();
        Self {
            longest,
            ..Self::default()
        }
    }

    /// Notes a body. `answers` says that it is the first frame since one arrived.
    #[inline]
    pub fn note(&mut self, link: u32, len: usize, answers: bool) {
        let len = len.next_multiple_of(STEP);
        let same = (self.link, self.len) == (link, len) && len > SPILL_UP_TO;
        self.bodies = match (answers, same) {
            (true, _) => 1,
            (false, true) => self.bodies + 1,
            (false, false) => MOST_BODIES + 1,
        };
        (self.link, self.len) = (link, len);
        self.left = if self.bodies > MOST_BODIES || len > self.longest {
            0
        } else {
            self.bodies * len
        };
    }
}

impl Shm {
    /// Takes the next few lines. There are some left.
    #[inline(never)]
    pub fn warm_up(&mut self) {
        let Warmth {
            link,
            len,
            bodies,
            left,
            ..
        } = self.warmth;
        self.warmth.left = left - STEP;
        let Some(Connection {
            tx: Some(ring),
            state: State::Open,
            loans,
            distance,
            ..
        }) = self.links.get(link)
        else {
            return;
        };
        let done = bodies * len - left;
        if len <= SPILL_UP_TO {
            ring.claim_spill(done..done + STEP);
        } else if let (Some(pool), false) = (&mut self.pool, distance.is_far()) {
            // Collecting changes which chunks come next. A damaged ring shows in the next send.
            if done == 0 && loans.len() + bodies >= COLLECT_EVERY && ring.refresh().is_ok() {
                pool.collect(loans, ring);
            }
            pool.claim(done / len, done % len..done % len + STEP);
        }
    }
}
