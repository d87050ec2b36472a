//! Wakes the helper of a peer on this host that keeps a request waiting, and is not polling.
//!
//! It runs only on turns that found nothing, and reads a peer's board only once a request has
//! waited, so an exchange between two polling workers pays nothing.

use super::Net;
use crate::request::{PeerId, RequestId};
use std::collections::VecDeque;
use ucs::clock::{MICROSECOND, cycles, is_older};

/// A request counts as waiting after this long, and a peer that has not polled for as long as away.
pub(crate) const PATIENCE: u64 = 3 * MICROSECOND / 2;
const LONGEST_INTERVAL: u64 = 64 * PATIENCE;
/// The most peers that one turn looks at.
const BATCH: usize = 8;

/// What this side awaits of one peer.
#[derive(Default)]
pub(super) struct Awaited {
    listed: bool,
    latest: RequestId,
    /// A request that was there at the last look.
    watched: RequestId,
}

pub(super) struct Nudges {
    peers: VecDeque<PeerId>,
    /// In cycles. The interval grows while nothing new is awaited.
    next_look: u64,
    interval: u64,
}

impl Default for Nudges {
    fn default() -> Self {
        Self {
            peers: VecDeque::new(),
            next_look: u64::MAX,
            interval: 0,
        }
    }
}

impl Net {
    /// Notes that `request` may have to wait for the peer.
    #[inline(always)]
    pub fn await_peer(&mut self, id: PeerId, request: RequestId) {
        let Some(peer) = self.peers.get_mut(id) else {
            return;
        };
        peer.awaited.latest = request;
        if !std::mem::replace(&mut peer.awaited.listed, true) {
            self.nudges.peers.push_back(id);
        }
        if self.nudges.interval != PATIENCE {
            (self.nudges.next_look, self.nudges.interval) = (0, PATIENCE);
        }
    }

    /// When [`Net::nudge`] is due.
    #[inline(always)]
    pub fn nudge_at(&self) -> u64 {
        self.nudges.next_look
    }

    /// Looks at a few of the awaited peers.
    pub fn nudge(&mut self, now: u64) {
        let mut waits = true;
        for _ in 0..self.nudges.peers.len().min(BATCH) {
            waits &= self.look_at_next(now, false);
        }
        let nudges = &mut self.nudges;
        (nudges.next_look, nudges.interval) = match nudges.peers.len() {
            0 => (u64::MAX, 0),
            ..=BATCH if waits => (
                now + nudges.interval,
                LONGEST_INTERVAL.min(2 * nudges.interval),
            ),
            _ => (now + PATIENCE, PATIENCE),
        };
    }

    /// Looks at all of them for the last time, before a sleep.
    pub fn nudge_all(&mut self) {
        while !self.nudges.peers.is_empty() {
            self.look_at_next(cycles(), true);
        }
    }

    /// Says whether the peer has kept a request waiting since the last look.
    fn look_at_next(&mut self, now: u64, last: bool) -> bool {
        let id = self.nudges.peers.pop_front().unwrap_or_default();
        let Some(peer) = self.peers.slots.get_mut(id.0) else {
            return false;
        };
        let (awaited, out) = (&mut peer.awaited, &peer.out);
        let waits = self.requests.active(awaited.watched).is_some();
        if !waits {
            awaited.watched = awaited.latest;
        }
        awaited.listed = self.requests.active(awaited.watched).is_some();
        if awaited.listed && (waits || last) {
            let lane = &mut self.lanes[out.lane];
            let idle_at = lane.neighbour(out.link).map(|it| it.idle_at());
            out.away
                .set(idle_at.is_some_and(|at| is_older(at, PATIENCE, now)));
            // One that is making a single-copy read may leave when nobody looks any more.
            let wakes = out.away.get() || (last && idle_at.is_some_and(|at| at > now + PATIENCE));
            awaited.listed = idle_at.is_some() && !(wakes && lane.nudge(out.link)) && !last;
        }
        self.nudges.peers.extend(awaited.listed.then_some(id));
        waits
    }
}
