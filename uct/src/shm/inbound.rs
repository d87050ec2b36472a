//! A worker's incoming rings: which of them it polls, and when it may stop.
//!
//! A ring is always polled, or announced on the bell, or both: it stays in the set for a grace
//! period after its sender was asked to announce. A worker that sleeps keeps all rings announced.

use super::GRACE;
use super::bell::{BITS, Bell, BellArea};
use super::ring::Receiver;
use crate::{Armed, Link};
use foldhash::fast::FixedState;
use indexmap::IndexMap;
use std::time::{Duration, Instant};
use ucs::memory::SharedFile;
use ucs::{Error, Result};

/// A ring is quiet after one whole period without a frame.
const PERIOD: Duration = Duration::from_millis(4);
/// So many rings cost less to poll than their senders would pay to announce.
pub const ALWAYS_POLLED: usize = 2;

pub struct Source {
    pub link: Link,
    pub ring: Receiver,
    /// If the sender announces its frames, from when on it is sure to.
    announced: Option<Instant>,
    /// How many frames had been consumed at the last review.
    reviewed: u32,
}

impl Source {
    fn stop_announcements(&mut self) {
        if self.announced.take().is_some() {
            self.ring.ask_for_announcements(false);
        }
    }

    /// Takes the next step towards not being polled, and says whether that was the last one.
    /// `now` was read before this call.
    fn let_go(&mut self, now: Instant) -> bool {
        let Some(sure) = self.announced else {
            self.ring.ask_for_announcements(true);
            self.announced = Some(Instant::now() + GRACE);
            return false;
        };
        // A damaged ring stays for the next review to find.
        now >= sure && self.ring.peek().is_none() && self.ring.check().is_ok()
    }
}

pub struct Inbound {
    pub polled: IndexMap<Link, Source, FixedState>,
    quiet: IndexMap<Link, Source, FixedState>,
    pub bell: Bell,
    next_review: Instant,
    /// How many more reviews must pass without a sleep before the worker counts as spinning.
    sleepy: u8,
}

impl Inbound {
    pub fn new(bell: &SharedFile) -> Result<Self> {
        Ok(Self {
            polled: IndexMap::default(),
            quiet: IndexMap::default(),
            bell: Bell::new(BellArea::map(bell)?),
            next_review: Instant::now(),
            sleepy: 0,
        })
    }

    pub fn attach(&mut self, link: Link, ring: Receiver) {
        let source = Source {
            link,
            ring,
            announced: None,
            reviewed: 0,
        };
        self.polled.insert(link, source);
        // A ring that goes quiet then allocates nothing.
        self.quiet.reserve(self.polled.len());
    }

    /// The link's ring, if it has one, which is polled from now on.
    pub fn ring(&mut self, link: Link) -> Option<&mut Receiver> {
        self.polled.extend(self.quiet.swap_remove_entry(&link));
        Some(&mut self.polled.get_mut(&link)?.ring)
    }

    pub fn has_ring(&self, link: Link) -> bool {
        self.polled.contains_key(&link) || self.quiet.contains_key(&link)
    }

    pub fn forget(&mut self, link: Link) {
        self.polled.swap_remove(&link);
        self.quiet.swap_remove(&link);
    }

    /// Polls the rings that have been announced, and shows `rung` each link below `bound` that may have rung.
    pub fn answer_bell(&mut self, bound: u32, mut rung: impl FnMut(Link)) {
        if !self.bell.has_rung() {
            return;
        }
        self.bell.answer(|bit| {
            for link in (bit as u32..bound).step_by(BITS).map(Link) {
                rung(link);
                self.polled.extend(self.quiet.swap_remove_entry(&link));
                if let (0, Some(source)) = (self.sleepy, self.polled.get_mut(&link)) {
                    source.stop_announcements();
                }
            }
        });
    }

    /// Lets quiet rings go and relieves the senders of busy ones. Returns a damaged ring.
    pub fn review(&mut self, now: Instant) -> Option<(Link, Error)> {
        if now < self.next_review {
            return None;
        }
        self.next_review = now + PERIOD;
        self.sleepy = self.sleepy.saturating_sub(1);
        let (mut kept, mut damaged) = (0, None);
        // The newest come last, and are the ones to keep.
        for position in (0..self.polled.len()).rev() {
            let (&link, source) = self.polled.get_index_mut(position)?;
            let before = std::mem::replace(&mut source.reviewed, source.ring.consumed());
            if let Err(cause) = source.ring.check() {
                damaged = Some((link, cause));
            } else if before != source.reviewed {
                if self.sleepy == 0 {
                    source.stop_announcements();
                }
            } else if source.announced.is_none() && kept < ALWAYS_POLLED {
                kept += 1;
            } else if source.let_go(now) {
                self.quiet.extend(self.polled.swap_remove_index(position));
            }
        }
        damaged
    }

    /// Relieves the senders of wake-ups, and those of polled rings of announcements.
    pub fn disarm(&mut self) {
        self.bell.disarm();
        self.sleepy = 0;
        self.polled
            .values_mut()
            .for_each(Source::stop_announcements);
    }

    /// Makes sure that any frame from now on wakes the worker. Those of a stalled link can wait.
    pub fn arm(&mut self, is_stalled: impl Fn(Link) -> bool) -> Armed {
        let is_ready =
            |(&link, it): (&Link, &Source)| it.ring.peek().is_some() && !is_stalled(link);
        if self.bell.has_rung() || self.polled.iter().any(is_ready) {
            return Armed::Busy;
        }
        self.sleepy = 3;
        let now = Instant::now();
        (self.quiet).extend(self.polled.extract_if(.., |_, source| source.let_go(now)));
        match (self.bell.arm(), self.polled.is_empty()) {
            (true, _) => Armed::Busy,
            (false, false) => Armed::For(GRACE),
            (false, true) => Armed::Idle,
        }
    }
}
