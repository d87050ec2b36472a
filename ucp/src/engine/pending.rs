//! The pending queue: each endpoint's requests go first in, first out, and endpoints take turns.

use super::outlet::{self, Step};
use super::request::{Op, Request, Started};
use super::state::State;
use super::{Engine, control, lifecycle};
use crate::proto::{atomic, flush, get, put, send};
use ucs::slab::Handle;
use ucs::{Result, error};
use uct::Lane;

/// The most steps for one pair in one call, so that a long transfer starves nothing.
const BURST: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Moved,
    NoRoom,
    /// It could not move, but another endpoint may.
    Passed,
    /// It has nothing that could move.
    Idle,
}

/// Queues a request on its endpoint, and sends what can go now.
#[inline(always)]
pub(crate) fn submit(engine: &mut Engine, endpoint: Handle, request: Request) -> Result<Started> {
    engine.state.endpoints.usable(endpoint)?;
    if engine.hasty {
        // `Guard::at_once` reads the refusal from the flag, which spares it an error's allocation.
        engine.hasty = false;
        return Ok(Started::done(0, 0));
    }
    engine.state.requests.reserve()?;
    let id = engine.state.adopt(endpoint, request);
    enqueue(engine, endpoint, id);
    Ok(engine.state.requests.started(id))
}

pub(crate) fn enqueue(engine: &mut Engine, owner: Handle, id: Handle) {
    let Engine { state, lanes, .. } = engine;
    let Some(endpoint) = state.endpoints.slots.get_mut(owner) else {
        return;
    };
    let (first, pair) = (endpoint.queue.is_empty(), endpoint.pair);
    endpoint.queue.push_back(id);
    for _ in 0..if first { BURST } else { 0 } {
        if advance(state, lanes, owner) != Flow::Moved {
            break;
        }
    }
    if let Some(request) = state.requests.active(id) {
        request.queued = !request.issued;
    }
    state.endpoints.touch(owner);
    state.schedule(owner);
    if first {
        control::drain(state, lanes, pair);
    }
    engine.rouse();
}

/// Takes one step of the endpoint's first request.
fn advance(state: &mut State, lanes: &mut [Box<dyn Lane>], owner: Handle) -> Flow {
    let Some(endpoint) = state.endpoints.slots.get_mut(owner) else {
        return Flow::Idle;
    };
    if endpoint.blocked_on != Handle::NONE || endpoint.stalled || endpoint.pair == Handle::NONE {
        return Flow::Idle;
    }
    let (id, pair) = loop {
        let Some(&id) = endpoint.queue.front() else {
            return Flow::Idle;
        };
        if let Some(request) = state.requests.active(id) {
            if request.pair == Handle::NONE {
                request.pair = endpoint.pair;
            }
            break (id, request.pair);
        }
        endpoint.queue.pop_front();
    };
    match step(state, lanes, owner, id, pair)
        .unwrap_or_else(|| Err(error!(PeerFailed, "the peer has gone")))
    {
        Ok(Step::More) => Flow::Moved,
        Ok(Step::NoRoom) => Flow::NoRoom,
        Ok(Step::Yield) => Flow::Passed,
        Ok(Step::Stalled) => {
            state.pairs.list(pair);
            Flow::Idle
        }
        Ok(Step::Issued | Step::Barrier) => {
            state.release(id);
            Flow::Moved
        }
        Err(cause) => {
            lifecycle::give_up(state, id, cause, false);
            Flow::Moved
        }
    }
}

#[inline(always)]
fn step(
    state: &mut State,
    lanes: &mut [Box<dyn Lane>],
    owner: Handle,
    id: Handle,
    pair: Handle,
) -> Option<Result<Step>> {
    let (mut out, mut tools, requests, endpoints) = outlet::open(state, lanes, pair)?;
    let (request, endpoint) = (requests.active(id)?, endpoints.slots.get_mut(owner)?);
    let step = match request.op {
        Op::Put { .. } => put::step(&mut out, &mut tools, endpoint, id, request),
        Op::Get { .. } => get::step(&mut out, &mut tools, endpoint, id, request),
        Op::Atomic { .. } => atomic::step(&mut out, &mut tools, endpoint, id, request),
        Op::Flush(_) => flush::step(&mut out, endpoint, id, request),
        _ => send::step(&mut out, &mut tools, endpoint, id, request),
    };
    match step {
        Ok(Step::Issued | Step::Barrier) => {
            endpoint.queue.pop_front();
            if matches!(step, Ok(Step::Barrier)) {
                endpoint.blocked_on = id;
            }
            if let (false, Some((operation, protocol))) = (request.issued, request.tally) {
                tools
                    .counters
                    .issued(operation, protocol, request.outcome.length, request.queued);
            }
            (request.issued, request.started) = (true, true);
        }
        Ok(Step::Stalled) => {
            endpoint.stalled = true;
            out.pair.credit.stalled.push(owner);
        }
        _ => {}
    }
    Some(step)
}

/// Gives the pair's next endpoint its turn. One that finds no room keeps its place.
fn next_turn(state: &mut State, lanes: &mut [Box<dyn Lane>], id: Handle) -> Flow {
    let Some(owner) = state
        .pairs
        .slots
        .get_mut(id)
        .and_then(|pair| pair.waiting.pop_front())
    else {
        return Flow::Idle;
    };
    let flow = advance(state, lanes, owner);
    if let (Flow::NoRoom, Some(pair)) = (flow, state.pairs.slots.get_mut(id)) {
        pair.waiting.push_front(owner);
        return flow;
    }
    if let Some(endpoint) = state.endpoints.slots.get_mut(owner) {
        endpoint.in_turn = false;
    }
    state.schedule(owner);
    if flow == Flow::Idle {
        Flow::Passed
    } else {
        flow
    }
}

/// Sends for one pair, its control queue and its endpoints by turns, and returns how many steps that took.
fn run_pair(state: &mut State, lanes: &mut [Box<dyn Lane>], id: Handle) -> usize {
    let (mut moved, mut stuck) = (0, 0);
    let Some(pair) = state.pairs.slots.get(id) else {
        return 0;
    };
    let (mut control, mut went, mut passes) =
        (!pair.control_went, pair.control_went, pair.waiting.len());
    while stuck < 2 && moved < BURST {
        match if control {
            control::advance(state, lanes, id)
        } else {
            next_turn(state, lanes, id)
        } {
            Flow::Moved => (moved, stuck, went) = (moved + 1, 0, control),
            Flow::Passed if passes > 0 => (passes, stuck) = (passes - 1, 0),
            _ => stuck += 1,
        }
        control = !control;
    }
    if let Some(pair) = state.pairs.slots.get_mut(id) {
        pair.control_went = went;
        pair.on_agenda = !pair.control.is_empty() || !pair.waiting.is_empty();
        if pair.on_agenda {
            state.pairs.agenda.push_back(id);
        } else {
            pair.credit.refused = false;
        }
    }
    moved
}

/// Goes once through the pairs that have something to send.
pub(crate) fn run(state: &mut State, lanes: &mut [Box<dyn Lane>]) -> usize {
    let mut moved = 0;
    for _ in 0..state.pairs.agenda.len() {
        if let Some(id) = state.pairs.agenda.pop_front() {
            moved += run_pair(state, lanes, id);
        }
    }
    moved
}
