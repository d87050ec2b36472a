//! Bounds the memory that unreceived messages take.
//!
//! Tagged messages and stream data travel at once only against credit from their receiver, who
//! grants it while it is under its cap. A sender with too little asks; if it is refused, it sends
//! envelopes, which need none.

use super::wire;
use crate::engine::control::Control;
use crate::engine::pair::Pair;
use crate::engine::state::State;
use ucs::slab::Handle;
use ucs::{Result, error};

/// What every pair starts with, beyond the cap.
const INITIAL: usize = 128 << 10;
const WINDOW: std::ops::RangeInclusive<usize> = 32 << 10..=8 << 20;
/// What the bookkeeping of one waiting message is counted as.
pub(crate) const OVERHEAD: usize = 256;

const UNASKED: u64 = 0;
const ENOUGH: u64 = 1;
const REFUSED: u64 = 2;

/// Both directions of one pair.
pub(crate) struct Credit {
    /// What this side may still send.
    pub left: usize,
    /// What the peer may still send, and the level at which it gets more unasked.
    allowed: usize,
    refill_below: usize,
    /// What `allowed` was after the last grant.
    promised: usize,
    asked: bool,
    /// Holds until the pair's queues are empty; a later message asks anew.
    pub refused: bool,
    /// The endpoints that wait for an answer.
    pub stalled: Vec<Handle>,
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            left: INITIAL,
            allowed: INITIAL,
            refill_below: INITIAL * 3 / 4,
            promised: 0,
            asked: false,
            refused: false,
            stalled: Vec::new(),
        }
    }
}

impl Credit {
    /// Whether the peer may spend `cost` without a grant becoming due.
    #[inline(always)]
    pub fn has_plenty(&self, cost: usize) -> bool {
        self.allowed >= self.refill_below + cost
    }

    /// Charges the peer if it [has plenty](Credit::has_plenty), and says whether it has.
    #[inline(always)]
    pub fn try_spend(&mut self, cost: usize) -> bool {
        let plenty = self.has_plenty(cost);
        if plenty {
            self.allowed -= cost;
        }
        plenty
    }
}

/// A worker's cap, and what counts against it.
pub(crate) struct Budget {
    cap: usize,
    pub held: usize,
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

    pub fn forget(&mut self, credit: &Credit) {
        self.promised -= credit.promised;
    }

    /// Bounds what no credit covers: dropping its sender is better than dropping it silently.
    pub fn check_uncredited(&self, held: usize, what: &str) -> Result<()> {
        if held > self.cap.max(1 << 20) {
            return Err(error!(Exhausted, "{what} exceed UCX_MAX_UNEXPECTED"));
        }
        Ok(())
    }
}

/// Asks for `cost`, unless a question is under way.
pub(crate) fn ask(pair: &mut Pair, cost: usize) {
    if !std::mem::replace(&mut pair.credit.asked, true) {
        pair.control
            .push_back(Control::frame(wire::ASK, [cost as u64]));
    }
}

/// Charges the peer, and says whether [`grant`] is due once what it sent has been stored.
#[inline(always)]
pub(crate) fn spend(state: &mut State, pair: Handle, cost: usize) -> Result<bool> {
    let Some(Pair { credit, .. }) = state.pairs.slots.get_mut(pair) else {
        return Ok(false);
    };
    credit.allowed = credit
        .allowed
        .checked_sub(cost)
        .ok_or_else(|| wire::violation("more than its credit"))?;
    Ok(credit.allowed < credit.refill_below)
}

/// Tops the peer's credit up as far as the budget goes. `need` is what it asked for, if it did.
#[inline(never)]
pub(crate) fn grant(state: &mut State, id: Handle, need: Option<usize>) {
    let (budget, peers) = (&mut state.budget, state.pairs.slots.len().max(1));
    let Some(Pair { credit, .. }) = state.pairs.slots.get_mut(id) else {
        return;
    };
    // Small windows keep idle peers from holding the whole budget.
    let window = (budget.cap / 16 / peers).clamp(*WINDOW.start(), *WINDOW.end());
    budget.promised -= credit.promised;
    // A pooled vector may be twice as large as its message, so a promise counts double.
    let free = (budget.cap.saturating_sub(budget.held) / 2).saturating_sub(budget.promised);
    let goal = need
        .filter(|&need| need <= free)
        .unwrap_or(0)
        .max(window)
        .min(free)
        .max(credit.allowed);
    let amount = goal - credit.allowed;
    (credit.allowed, credit.promised, credit.refill_below) =
        (goal, goal.min(free), if amount > 0 { goal / 2 } else { 0 });
    budget.promised += credit.promised;
    let verdict = need.map_or(UNASKED, |need| if need <= goal { ENOUGH } else { REFUSED });
    if amount > 0 || need.is_some() {
        state
            .pairs
            .post(id, Control::frame(wire::GRANT, [amount as u64, verdict]));
    }
}

pub(crate) fn granted(state: &mut State, id: Handle, amount: usize, verdict: u64) {
    let Some(Pair { credit, .. }) = state.pairs.list(id) else {
        return;
    };
    credit.left = credit.left.saturating_add(amount);
    credit.refused = verdict == REFUSED;
    credit.asked &= verdict == UNASKED;
    while let Some(stalled) = state
        .pairs
        .slots
        .get_mut(id)
        .and_then(|pair| pair.credit.stalled.pop())
    {
        if let Some(endpoint) = state.endpoints.slots.get_mut(stalled) {
            endpoint.stalled = false;
        }
        state.schedule(stalled);
    }
}
