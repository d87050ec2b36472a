//! Bounds the memory that unreceived messages take.
//!
//! Tagged messages and stream data travel at once only against credit from their receiver, who
//! grants it while it is under its cap. A sender with too little asks; if it is refused, it sends
//! envelopes, which take [allowance](super::allowance) instead.

use super::peer::Peer;
use super::{Control, Net};
use crate::request::PeerId;
use crate::wire::{self, Frame, Verdict};
use ucs::Result;
use uct::WorkerId;

/// What every peer starts with, beyond the cap.
pub(super) const INITIAL: usize = 128 << 10;
const WINDOW: std::ops::RangeInclusive<usize> = 32 << 10..=8 << 20;
/// What the bookkeeping of one waiting message is counted as.
pub(crate) const OVERHEAD: usize = 256;

/// Both directions of one peer, but for what this side may still send.
pub(super) struct Credit {
    /// Whether it has asked for more, and awaits the answer.
    pub asked: bool,
    /// Whether the answer was no. That holds until the peer's queues are empty.
    pub refused: bool,
    /// What the peer may still send, and the level at which it gets more unasked.
    allowed: usize,
    refill_below: usize,
    /// How much of the budget the last grant set aside.
    promised: usize,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            asked: false,
            refused: false,
            allowed: INITIAL,
            refill_below: INITIAL * 3 / 4,
            promised: 0,
        }
    }
}

/// A worker's cap, and what counts against it.
pub(crate) struct Budget {
    cap: usize,
    held: usize,
    promised: usize,
}

impl Budget {
    pub fn new(cap: usize) -> Self {
        Self {
            cap,
            held: 0,
            promised: 0,
        }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    #[inline(always)]
    pub fn hold(&mut self, bytes: usize) {
        self.held += bytes;
    }

    #[inline(always)]
    pub fn free(&mut self, bytes: usize) {
        self.held -= bytes;
    }

    /// How many more bytes of messages may be asked for. A pooled vector may be twice as large as its
    /// message, so they count double.
    pub fn spare(&self) -> usize {
        (self.cap.saturating_sub(self.held) / 2).saturating_sub(self.promised)
    }

    pub(super) fn forget(&mut self, credit: &Credit) {
        self.promised -= credit.promised;
    }

    pub(super) fn cap(&self) -> usize {
        self.cap
    }

    /// Whether more may be taken, when `backlog` bytes wait for the user's code to run.
    pub fn has_room_for(&self, backlog: usize) -> bool {
        backlog < self.cap.max(1 << 20) / 4
    }
}

impl Net {
    /// [`Net::charge`], if no refill is due afterwards.
    #[inline(always)]
    pub fn charge_plenty(&mut self, id: PeerId, cost: usize) -> Option<WorkerId> {
        let Peer { credit, worker, .. } = self.peers.get_mut(id)?;
        credit.allowed = credit
            .allowed
            .checked_sub(cost)
            .filter(|&left| left >= credit.refill_below)?;
        Some(*worker)
    }

    /// Charges a peer for what it has sent, and says who that is.
    #[inline(always)]
    pub fn charge(&mut self, id: PeerId, cost: usize) -> Result<WorkerId> {
        self.charge_plenty(id, cost)
            .map_or_else(|| self.charge_and_refill(id, cost), Ok)
    }

    #[cold]
    fn charge_and_refill(&mut self, id: PeerId, cost: usize) -> Result<WorkerId> {
        let credit = self.peers.get_mut(id).map(|peer| &mut peer.credit);
        let Some(credit) = credit.filter(|credit| credit.allowed >= cost) else {
            return Err(wire::violation("more than its credit"));
        };
        (credit.allowed, credit.refill_below) = (credit.allowed - cost, 0);
        // The amount is worked out in its turn, when what the peer sent has been stored.
        self.peers.post(id, Control::Refill);
        Ok(self.peers.worker(id))
    }

    /// Tops the peer's credit up as far as the budget goes. `need` is what it asked for, if it did.
    pub fn grant(&mut self, id: PeerId, need: Option<usize>) {
        let (budget, peers) = (&mut self.budget, self.peers.count().max(1));
        let Some(credit) = self.peers.get_mut(id).map(|peer| &mut peer.credit) else {
            return;
        };
        // Small windows keep idle peers from holding the whole budget.
        let window = (budget.cap / 16 / peers).clamp(*WINDOW.start(), *WINDOW.end());
        budget.forget(credit);
        let free = budget.spare();
        let wanted = need.filter(|&need| need <= free).unwrap_or(0).max(window);
        let goal = wanted.min(free).max(credit.allowed);
        let amount = goal - credit.allowed;
        (credit.allowed, credit.promised) = (goal, goal.min(free));
        credit.refill_below = if amount > 0 { goal / 2 } else { 0 };
        budget.promised += credit.promised;
        let verdict = match need {
            None if amount == 0 => return,
            None => Verdict::Unasked,
            Some(need) if need <= goal => Verdict::Enough,
            Some(_) => Verdict::Refused,
        };
        self.peers.tell(id, Frame::Grant { amount, verdict });
    }

    /// Asks for `cost`, unless a question is under way.
    pub(super) fn ask(&mut self, id: PeerId, cost: usize) {
        if let Some(peer) = self.peers.get_mut(id)
            && !std::mem::replace(&mut peer.credit.asked, true)
        {
            self.peers.tell(id, Frame::WantCredit { cost });
        }
    }

    pub fn granted(&mut self, id: PeerId, amount: usize, verdict: Verdict) {
        if let Some(Peer { credit, out, .. }) = self.peers.make_ready(id) {
            out.credit.update(|left| left.saturating_add(amount));
            credit.refused = verdict == Verdict::Refused;
            credit.asked &= verdict == Verdict::Unasked;
        }
    }
}
