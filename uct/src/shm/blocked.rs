//! The links that have had no room, and how the lane learns that they have some.
//!
//! Each poll looks at the last few rings that filled, so a stream costs its receiver nothing. Any
//! other ring is parked: its receiver is asked to announce room on the bell, as a sender announces
//! frames. A full socket is left to the event set, and whatever else was lacking to a timer.

use super::link::{Connection, Links, State};
use super::{GRACE, RETRY};
use crate::links::{LinkSet, link_set};
use crate::room::RoomReports;
use crate::{Armed, Link, Sent, Sink};
use std::collections::VecDeque;
use std::time::Instant;
use ucs::Error;

/// The most rings that a poll looks at.
pub const WATCHED: usize = 4;

/// What an operation found no room in.
#[derive(derive_more::From)]
pub enum Lack {
    /// The ring, of whose frames this many were consumed.
    Ring(u32),
    Socket,
    /// Something whose end no event announces.
    Unannounced,
    /// Nothing will make room: the link has failed.
    #[from]
    Failure(Error),
}

pub struct Blocked {
    reports: RoomReports,
    /// The full rings that are not parked, oldest first.
    pub watched: VecDeque<Link>,
    /// Rings that were parked, and when their receivers are sure to know it.
    in_grace: VecDeque<(Instant, Link)>,
    /// The links to report on the timer.
    timed: LinkSet,
    next_tick: Instant,
    /// Whether a caller may retry for an unannounced lack, and must not sleep long.
    retries_blindly: bool,
}

impl Blocked {
    pub fn new() -> Self {
        Self {
            reports: RoomReports::new(),
            watched: VecDeque::with_capacity(WATCHED + 1),
            in_grace: VecDeque::with_capacity(WATCHED),
            timed: link_set(),
            next_tick: Instant::now(),
            retries_blindly: false,
        }
    }

    /// Notes why an operation gets the answer that this returns.
    #[cold]
    pub fn refuse(&mut self, links: &mut Links, link: Link, lack: Lack) -> Sent {
        let Some(connection) = links.get_mut(link) else {
            return Sent::Invalid;
        };
        match lack {
            Lack::Failure(cause) => links.end(link, cause),
            // Room for an earlier operation counts from where that one was refused.
            Lack::Ring(_) if connection.wants.ring.is_some() => {}
            Lack::Ring(seen) => {
                connection.wants.ring = Some(seen);
                self.watched.push_back(link);
                links.chores = true;
                self.park_all_but(WATCHED, links);
            }
            Lack::Socket
                if matches!(connection.state, State::Open) && connection.wire.main().is_some() =>
            {
                connection.wants.socket = true;
                if connection.watch().is_err() {
                    return self.refuse(links, link, Lack::Unannounced);
                }
            }
            _ => {
                self.timed.insert(link);
                self.retries_blindly = true;
            }
        }
        Sent::NoRoom
    }

    /// As [`Lane::await_room`](crate::Lane::await_room).
    pub fn await_room(&mut self, links: &mut Links, link: Link) -> bool {
        let known = links.get(link).is_some();
        if known {
            self.reports.promise(link);
        }
        known
    }

    /// Whether the next poll has something to do here.
    #[inline]
    pub fn needs_poll(&self) -> bool {
        !self.watched.is_empty() || self.reports.any_due()
    }

    /// Finds out whether a link has gained the room that it lacked.
    pub fn look_at(&mut self, links: &mut Links, link: Link) {
        let Some(connection) = links.get_mut(link) else {
            return;
        };
        let wants = &mut connection.wants;
        if let Some(ring) = &mut connection.tx
            && wants.ring.take_if(|seen| ring.has_moved(*seen)).is_some()
        {
            ring.stop_awaiting_room();
            self.watched.retain(|&other| other != link);
            self.reports.gain(link);
        }
        if wants.socket && (connection.wire.main()).is_none_or(|it| it.is_writable()) {
            wants.socket = false;
            // If this fails, the next look at the link finds that too.
            let _ = connection.watch();
            self.reports.gain(link);
        }
        links.chores |= self.reports.any_due();
    }

    /// Looks at the rings that are not parked, and returns how many links it reported.
    pub fn poll(&mut self, links: &mut Links, sink: &mut dyn Sink) -> usize {
        for position in (0..self.watched.len()).rev() {
            self.look_at(links, self.watched[position]);
        }
        self.reports.deliver(sink)
    }

    fn park_all_but(&mut self, kept: usize, links: &mut Links) {
        while self.watched.len() > kept
            && let Some(link) = self.watched.pop_front()
        {
            if let Some(connection) = links.get_mut(link)
                && let (Some(ring), Some(seen)) = (&mut connection.tx, connection.wants.ring)
            {
                match ring.await_room(seen) {
                    true => self.look_at(links, link),
                    false => self.in_grace.push_back((Instant::now() + GRACE, link)),
                }
            }
        }
    }

    /// Does what is due at `now`.
    pub fn tick(&mut self, links: &mut Links, now: Instant) {
        // Receivers may have just missed that these rings were parked.
        while let Some(&(_, link)) = self.in_grace.front().filter(|first| first.0 <= now) {
            self.in_grace.pop_front();
            self.look_at(links, link);
        }
        if now < self.next_tick {
            return;
        }
        self.next_tick = now + RETRY / 2;
        self.park_all_but(0, links);
        while let Some(link) = self.timed.pop() {
            if self.reports.is_promised(link) {
                self.reports.gain(link);
            }
        }
    }

    /// Makes sure that room wakes the worker, provided that its bell is armed next.
    pub fn arm(&mut self, links: &mut Links) -> Armed {
        self.park_all_but(0, links);
        let retries = std::mem::take(&mut self.retries_blindly) || !self.timed.is_empty();
        match (self.reports.keep_awake(), self.in_grace.is_empty(), retries) {
            (true, ..) => Armed::Busy,
            (_, false, _) => Armed::For(GRACE),
            (.., true) => Armed::For(RETRY),
            _ => Armed::Idle,
        }
    }

    /// Says nothing more of a link that has ended.
    pub fn forget(&mut self, connection: &mut Connection) {
        connection.wants = Default::default();
        self.watched.retain(|&link| link != connection.link());
        self.reports.forget(connection.link());
    }
}
