//! Which incoming rings a worker polls, and when it may stop.
//!
//! A ring is always polled, or announced on the bell, or both: it stays in the set for a grace
//! period after its sender was asked to announce. A worker that sleeps keeps all rings announced.

use super::GRACE;
use super::bell::{BITS, Bell};
use super::link::{Connection, Links, State};
use crate::Armed;
use std::time::{Duration, Instant};
use ucs::Error;

/// A ring is quiet after one whole period without a frame.
const PERIOD: Duration = Duration::from_millis(4);
/// So many rings cost less to poll than their senders would pay to announce.
pub const ALWAYS_POLLED: usize = 2;

pub struct Polled {
    pub links: Vec<u32>,
    pub bell: Bell,
    next_review: Instant,
    /// How many more reviews must pass without a sleep before the worker counts as spinning.
    sleepy: u8,
}

impl Polled {
    pub fn new(bell: Bell) -> Self {
        Self {
            links: Vec::new(),
            bell,
            next_review: Instant::now(),
            sleepy: 0,
        }
    }

    /// Polls the connection's ring, if it has one.
    pub fn add(&mut self, connection: &mut Connection) {
        if connection.rx.is_some() && !std::mem::replace(&mut connection.attention.listed, true) {
            self.links.push(connection.end.link);
        }
    }

    /// Polls the rings that have been announced, and shows their links to `rung`.
    #[cold]
    pub fn answer_bell(&mut self, links: &mut Links, mut rung: impl FnMut(&mut Connection)) {
        self.bell.answer(|bit| {
            for link in (bit as u32..links.bound()).step_by(BITS) {
                let Some(connection) = links.get(link) else {
                    continue;
                };
                rung(connection);
                if connection.rx.is_none() {
                    continue;
                }
                if !std::mem::replace(&mut connection.attention.listed, true) {
                    self.links.push(link);
                }
                if self.sleepy == 0 {
                    stop_announcements(connection);
                }
            }
        });
    }

    /// Lets quiet rings go and relieves the senders of busy ones. Returns a damaged ring.
    pub fn review(&mut self, links: &mut Links, now: Instant) -> Option<(u32, Error)> {
        if now < self.next_review {
            return None;
        }
        self.next_review = now + PERIOD;
        self.sleepy = self.sleepy.saturating_sub(1);
        let (mut kept, mut damaged) = (0, None);
        // The newest come last, and are the ones to keep.
        for &link in self.links.iter().rev() {
            let Some(connection) = links.get(link) else {
                continue;
            };
            let Some(ring) = &connection.rx else { continue };
            let before = std::mem::replace(&mut connection.attention.consumed, ring.consumed());
            if let Err(cause) = ring.check() {
                damaged = Some((link, cause));
            } else if before != ring.consumed() {
                if self.sleepy == 0 {
                    stop_announcements(connection);
                }
            } else if connection.attention.announced.is_none() && kept < ALWAYS_POLLED {
                kept += 1;
            } else {
                let_go(connection, now);
            }
        }
        self.forget_unlisted(links);
        damaged
    }

    /// Makes sure that any frame from now on wakes the worker.
    pub fn arm(&mut self, links: &mut Links, now: Instant) -> Armed {
        let is_ready = |connection: &mut Connection| {
            // A stalled ring may be waiting for its pool, and is tried again on a timer.
            !matches!(connection.state, State::Stalled(..))
                && connection.rx.as_ref().is_some_and(|ring| ring.is_ready())
        };
        if self.bell.has_rung()
            || self
                .links
                .iter()
                .any(|&link| links.get(link).is_some_and(is_ready))
        {
            return Armed::Busy;
        }
        self.sleepy = 3;
        for &link in &self.links {
            if let Some(connection) = links.get(link) {
                let_go(connection, now);
            }
        }
        self.forget_unlisted(links);
        match (self.bell.arm(), self.links.is_empty()) {
            (true, _) => Armed::Busy,
            (false, false) => Armed::For(GRACE),
            (false, true) => Armed::Idle,
        }
    }

    fn forget_unlisted(&mut self, links: &mut Links) {
        self.links
            .retain(|&link| links.get(link).is_some_and(|found| found.attention.listed));
    }
}

fn stop_announcements(connection: &mut Connection) {
    if let Some(ring) = &connection.rx
        && connection.attention.announced.take().is_some()
    {
        ring.ask_for_announcements(false);
    }
}

/// Takes the next step towards not polling a ring. `now` was read before this call.
fn let_go(connection: &mut Connection, now: Instant) {
    let (Some(ring), attention) = (&connection.rx, &mut connection.attention) else {
        return;
    };
    match attention.announced {
        None => {
            ring.ask_for_announcements(true);
            attention.announced = Some(Instant::now() + GRACE);
        }
        // A damaged ring stays for the next review to find.
        Some(sure) => attention.listed = now < sure || ring.is_ready() || ring.check().is_err(),
    }
}
