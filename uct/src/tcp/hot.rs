//! Decides which sockets a poll reads directly, and when it asks the event set about the others.
//!
//! Asking the set first would cost more than a microsecond a message, and even being in it slows
//! the sender. So the busiest links are hot: read on every turn, and out of the set while the
//! worker spins. With no traffic at all, a poll does nothing.

use crate::Link;
use std::time::{Duration, Instant};

/// The most hot links.
pub const SLOTS: usize = 2;
/// The turns between questions to the set, while it has had no news.
const TURNS_PER_QUESTION: u64 = 16;
/// The turns for which it is asked every time after it had some.
const EAGER_TURNS: u32 = 64;
/// The turns of spinning after which a hot link leaves the set.
const SPIN_TURNS: u32 = 256;
/// The empty turns after which a link gives way to another hot one.
const COOL_TURNS: u32 = 1024;
const DORMANT_AFTER: Duration = Duration::from_millis(30);

#[derive(Clone, Copy)]
struct Hot {
    link: Link,
    spun: u32,
    empty: u32,
}

/// What to do with a hot link's socket.
pub enum Advice {
    Stay,
    LeaveSet,
    /// It is hot no more.
    Rejoin,
}

#[derive(Default)]
pub struct HotSockets {
    slots: [Option<Hot>; SLOTS],
    eager: u32,
    /// Whether there was traffic since the clock was last read.
    traffic: bool,
    /// When traffic was last seen, unless that is long ago.
    last_traffic: Option<Instant>,
    /// Whether a sleeper may still count on the set.
    armed: bool,
}

impl HotSockets {
    /// Whether a poll should make system calls.
    #[inline]
    pub fn is_awake(&self) -> bool {
        self.traffic || self.last_traffic.is_some()
    }

    #[inline]
    pub fn link(&self, slot: usize) -> Option<Link> {
        self.slots[slot].map(|hot| hot.link)
    }

    /// Something was sent, so an answer may come soon.
    #[inline]
    pub fn expect(&mut self) {
        self.traffic = true;
    }

    /// The set had news of `link`.
    pub fn heard(&mut self, link: Link) {
        (self.traffic, self.armed) = (true, false);
        if self.slots.iter().flatten().any(|hot| hot.link == link) {
            return;
        }
        self.eager = EAGER_TURNS;
        if let Some(free) = self.slots.iter_mut().find(|slot| slot.is_none()) {
            let (spun, empty) = (0, 0);
            *free = Some(Hot { link, spun, empty });
        }
    }

    /// Counts a direct read of the link in `slot`.
    #[inline]
    pub fn read(&mut self, slot: usize, found: bool) -> Advice {
        let alone = self.slots.iter().flatten().count() == 1;
        let Some(hot) = &mut self.slots[slot] else {
            return Advice::Stay;
        };
        if found {
            (self.traffic, self.armed, hot.empty) = (true, false, 0);
        } else if hot.empty < COOL_TURNS {
            hot.empty += 1;
        } else if !alone {
            self.slots[slot] = None;
            return Advice::Rejoin;
        }
        if hot.spun < SPIN_TURNS && !self.armed {
            hot.spun += 1;
            if hot.spun == SPIN_TURNS {
                return Advice::LeaveSet;
            }
        }
        Advice::Stay
    }

    /// Whether the poll of this turn should ask the set.
    #[inline]
    pub fn asks_the_set(&mut self, polls: u64) -> bool {
        self.eager = self.eager.saturating_sub(1);
        self.eager > 0
            || polls.is_multiple_of(TURNS_PER_QUESTION)
            || self.slots.iter().all(Option::is_none)
    }

    pub fn forget(&mut self, link: Link) {
        for slot in &mut self.slots {
            slot.take_if(|hot| hot.link == link);
        }
    }

    /// Returns the hot links, which must be in the set while the worker sleeps.
    pub fn arm(&mut self) -> [Option<Link>; SLOTS] {
        self.armed = true;
        self.slots.iter_mut().flatten().for_each(|hot| hot.spun = 0);
        self.slots.map(|hot| Some(hot?.link))
    }

    /// Goes dormant if there has been no traffic for a while, and returns the links that cooled.
    pub fn tick(&mut self, now: Instant) -> [Option<Link>; SLOTS] {
        if std::mem::take(&mut self.traffic) {
            self.last_traffic = Some(now);
        }
        let is_long_ago = |last: &mut Instant| now >= *last + DORMANT_AFTER;
        match self.last_traffic.take_if(is_long_ago) {
            Some(_) => std::mem::take(&mut self.slots).map(|hot| Some(hot?.link)),
            None => [None; SLOTS],
        }
    }
}

#[test]
fn polls_go_dormant_without_traffic() {
    let (mut hot, start) = (HotSockets::default(), Instant::now());
    hot.heard(Link(3));
    assert!(hot.tick(start) == [None; 2] && hot.is_awake());
    let cooled = hot.tick(start + Duration::from_millis(50));
    assert!(cooled == [Some(Link(3)), None] && !hot.is_awake());
}
