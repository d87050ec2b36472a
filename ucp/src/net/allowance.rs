//! Bounds what credit does not cover: active messages, envelopes, notifications, and the questions
//! whose answers wait in a control queue.
//!
//! Each costs its sender part of an allowance, which the receiver tops up unasked, and withholds while it
//! keeps too much. A top-up queues behind the answers, so a peer that reads none gets none.

use super::peer::Peer;
use super::{Net, OVERHEAD};
use crate::request::PeerId;
use crate::wire::{self, Frame};
use ucs::Result;

/// What every peer starts with, and is topped up to once it has spent half.
pub(crate) const WINDOW: usize = 4 << 20;
/// The costs of a get or a fetching atomic; of an envelope or a reply endpoint; and of a notification.
pub(crate) const QUESTION: usize = OVERHEAD;
pub(crate) const ENVELOPE: usize = 2 * OVERHEAD;
pub(crate) const NOTIFICATION: usize = 64;
/// However small the cap, so much may be kept: under a small one every message is an envelope.
const LEAST_KEPT: usize = 32 << 20;
/// The answers that a peer may leave unread, beyond those that the cap and this side's requests explain.
const MOST_ANSWERS: usize = 1 << 20;

/// The cost of an active message. One of any size gets through.
#[inline(always)]
pub(crate) fn message_cost(len: usize) -> usize {
    len.min(WINDOW / 2 - OVERHEAD) + OVERHEAD
}

/// The cost of a get's table of `count` blocks.
pub(crate) fn table_cost(count: usize) -> usize {
    QUESTION + 32 * count
}

/// The receiver's account of one peer.
pub(super) struct Allowance {
    left: usize,
    /// What is kept of all that it has sent, until the user takes it.
    kept: usize,
    is_withheld: bool,
}

impl Default for Allowance {
    fn default() -> Self {
        Self {
            left: WINDOW,
            kept: 0,
            is_withheld: false,
        }
    }
}

/// The same of all peers.
#[derive(Default)]
pub(super) struct Allowances {
    kept: usize,
    withheld: Vec<PeerId>,
}

impl Net {
    /// [`Net::admit`], if no top-up is due afterwards.
    #[inline(always)]
    pub fn admit_plenty(&mut self, id: PeerId, cost: usize) -> Option<()> {
        let allowance = &mut self.peers.get_mut(id)?.allowance;
        allowance.left = (allowance.left.checked_sub(cost)).filter(|&left| left >= WINDOW / 2)?;
        Some(())
    }

    /// Charges a peer for what it has sent, while `backlog` bytes wait for their handlers to run.
    #[cold]
    pub fn admit(&mut self, id: PeerId, cost: usize, backlog: usize) -> Result<()> {
        let allowance = self.peers.get_mut(id).map(|peer| &mut peer.allowance);
        let Some(allowance) = allowance.filter(|allowance| allowance.left >= cost) else {
            return Err(wire::violation("more than its allowance"));
        };
        allowance.left -= cost;
        if !allowance.is_withheld {
            self.top_up(id, backlog);
        }
        Ok(())
    }

    /// A peer of which little is kept does not suffer for the others. Nor does a backlog count against one
    /// that holds this side back, since the handlers of both may be waiting to send.
    fn top_up(&mut self, id: PeerId, backlog: usize) {
        let Some(Peer {
            allowance, turns, ..
        }) = self.peers.get_mut(id)
        else {
            return;
        };
        let is_full = self.allowances.kept >= self.budget.cap().max(LEAST_KEPT);
        let is_behind = !self.budget.has_room_for(backlog) && !turns.awaits_allowance();
        allowance.is_withheld = is_behind || (is_full && allowance.kept >= WINDOW);
        if allowance.is_withheld {
            return self.allowances.withheld.push(id);
        }
        let amount = WINDOW - std::mem::replace(&mut allowance.left, WINDOW);
        self.peers.tell(id, Frame::Allow { amount });
    }

    /// Tops up the peers that had to wait, as far as there is room now, and says whether there was any such.
    #[inline]
    pub fn review_allowances(&mut self, backlog: usize) -> bool {
        let before = self.allowances.withheld.len();
        if before > 0 {
            for id in std::mem::take(&mut self.allowances.withheld) {
                self.top_up(id, backlog);
            }
        }
        self.allowances.withheld.len() < before
    }

    /// Notes that something of the peer's waits for the user.
    pub fn keep(&mut self, id: PeerId, bytes: usize) {
        self.allowances.kept += bytes;
        if let Some(peer) = self.peers.get_mut(id) {
            peer.allowance.kept += bytes;
        }
    }

    /// Undoes [`Net::keep`].
    pub fn hand_over(&mut self, id: PeerId, bytes: usize) {
        self.allowances.kept -= bytes;
        if let Some(peer) = self.peers.get_mut(id) {
            peer.allowance.kept -= bytes;
        }
    }

    pub fn allowed(&mut self, id: PeerId, amount: usize) {
        if let Some(peer) = self.peers.make_ready(id) {
            (peer.out.allowance).update(|left| left.saturating_add(amount));
            peer.turns.allow();
        }
    }

    /// Drops a peer whose link is full, if it keeps sending what is answered and costs it nothing.
    #[cold]
    pub(super) fn check_answers(&mut self, id: PeerId) {
        let explained = self.requests.count() + self.budget.cap() / OVERHEAD;
        if let Some(waiting) = self.peers.get_mut(id).map(|peer| &mut peer.turns.control)
            && waiting.len().saturating_sub(explained) > MOST_ANSWERS
        {
            let cause = wire::violation("a million requests without reading an answer");
            waiting.clear();
            self.peers.expel(id, cause);
        }
    }
}
