//! How pairs and endpoints end: failure, closing, and giving up a request.
//!
//! Every path here ends each affected request once, and frees what the endpoint or pair held.

use super::control::Control;
use super::endpoint::{LISTENED, closed};
use super::receive::Receiver;
use super::request::{Op, Request, Stage, Started, Waiter};
use super::state::{Event, State};
use super::{Engine, connect};
use crate::memory::buffer::Buffer;
use crate::proto::{assembly, flush, stream, wire};
use ucs::slab::Handle;
use ucs::{Error, Result, error};

/// How many reply endpoints of a pair outlast their other ends, for handlers that answer late.
const RETIRED_KEPT: usize = 64;
/// How often a broken pair's other lanes are polled for what the peer sent before it left.
const LAST_POLLS: usize = 1024;

/// Ends the pairs that have failed, and returns how many.
#[cold]
pub(crate) fn bury(engine: &mut Engine) -> usize {
    let (Engine { state, lanes, .. }, mut buried) = (engine, 0);
    while let Some((id, cause)) = state.pairs.broken.pop() {
        let links = |state: &State| {
            state
                .pairs
                .slots
                .get(id)
                .map(|pair| pair.links.clone())
                .unwrap_or_default()
        };
        for (lane, _) in links(state) {
            (0..LAST_POLLS).find(|_| lanes[lane].poll(&mut Receiver { state, lane }) == 0);
        }
        for (lane, link) in links(state) {
            lanes[lane].disconnect(link);
            state.pairs.link_down(lane, link);
        }
        assembly::abort(state, id, &cause);
        let Some(pair) = state.pairs.slots.remove(id) else {
            continue;
        };
        tracing::debug!("worker {} is gone: {cause}", pair.peer);
        state.pairs.gathering -= usize::from(pair.gathered);
        state.budget.forget(&pair.credit);
        // The endpoints fail first, so that nothing below takes a lost access for a done one.
        pair.endpoints
            .values()
            .for_each(|&endpoint| mark_failed(state, endpoint, &cause));
        end_all(state, &cause, |request| request.pair == id);
        pair.endpoints
            .values()
            .for_each(|&endpoint| fail_endpoint(state, endpoint, &cause));
        buried += 1;
    }
    buried
}

/// Fails requests whose buffers no device uses any more.
pub(crate) fn end_all(state: &mut State, cause: &Error, which: impl Fn(&Request) -> bool) {
    for id in state.requests.select(which) {
        state.abort(id, cause.clone());
        if state
            .requests
            .slots
            .get(id)
            .is_some_and(|request| request.stage == Stage::Draining)
        {
            state.finish(id);
        }
    }
}

/// Refuses new operations, and books the error handler if this is the first failure.
fn mark_failed(state: &mut State, id: Handle, cause: &Error) {
    let Some(endpoint) = state
        .endpoints
        .slots
        .get_mut(id)
        .filter(|endpoint| endpoint.failure.is_none())
    else {
        return;
    };
    endpoint.failure = Some(cause.clone());
    if endpoint.unflushed || endpoint.device_posts != endpoint.device_flushed {
        endpoint.fault.get_or_insert(cause.clone());
    }
    endpoint.refresh();
    if !endpoint.closing {
        endpoint.announcing = true;
        state.events.push_back(Event::Failed(id));
    }
}

/// Fails an endpoint and all its requests. What its stream has received stays readable.
#[cold]
pub(crate) fn fail_endpoint(state: &mut State, id: Handle, cause: &Error) {
    mark_failed(state, id, cause);
    let Some(endpoint) = state.endpoints.slots.get_mut(id) else {
        return;
    };
    endpoint.queue.clear();
    if endpoint.pair == Handle::NONE {
        state.dialling.remove(&endpoint.number);
    }
    if endpoint.live > 0 {
        for request in state.requests.select(|request| request.endpoint == id) {
            state.abort(request, cause.clone());
        }
    }
    send_close(state, id);
}

/// Fails a request. If part of it has left and the peer cannot tell, its endpoint fails with it:
/// always for a stream, and for the others when `strict`.
#[cold]
pub(crate) fn give_up(state: &mut State, id: Handle, cause: Error, strict: bool) {
    let Some(request) = state.requests.active(id) else {
        return;
    };
    let stream = match &request.op {
        Op::Send(message) => message.is_stream(),
        &Op::Offered { stream }
        | &Op::StreamReceive {
            pulling: stream, ..
        } => stream,
        &Op::Close(endpoint) => {
            request.outcome.error = Some(cause.clone());
            return fail_endpoint(state, endpoint, &cause);
        }
        _ => false,
    };
    let harmless = matches!(
        request.op,
        Op::Flush(_) | Op::StreamReceive { pulling: false, .. }
    );
    let (endpoint, torn) = (
        request.endpoint,
        request.started && (stream || (strict && !harmless)),
    );
    state.abort(id, cause.clone());
    if torn {
        fail_endpoint(state, endpoint, &cause);
    }
}

/// Cancels a request of which nothing has left or arrived. Any other goes on.
pub(crate) fn cancel(state: &mut State, id: Handle) {
    let Some(request) = state.requests.active(id) else {
        return;
    };
    match request.op {
        Op::StreamReceive { pulling: false, .. } if request.moved > 0 => {
            request.outcome.length = request.moved;
            state.finish(id);
        }
        Op::StreamReceive { pulling: false, .. } | Op::Posted { .. } => state.abort(id, canceled()),
        Op::Put { .. } | Op::Get { .. } | Op::Atomic { .. } | Op::Send(_) | Op::Flush(_)
            if !request.started =>
        {
            state.abort(id, canceled());
        }
        _ => {}
    }
}

/// Cancels a send whose envelope waits at its receiver, unless some of its data has left. If a
/// device serves the data only the receiver knows that, and the send ends on its word.
pub(crate) fn withdraw(state: &mut State, id: Handle) {
    let Some(request) = state.requests.active(id) else {
        return;
    };
    let enveloped = request
        .tally
        .is_some_and(|(_, protocol)| protocol == crate::Protocol::Rendezvous);
    let offered = matches!(request.op, Op::Offered { .. });
    if offered && request.registration.is_some() {
        let question = Control::frame(wire::REVOKE, [id.to_bits(), 1]);
        state.pairs.post(request.pair, question);
    } else if offered && (request.moved == 0 || !enveloped) {
        give_up(state, id, canceled(), false);
    }
}

fn canceled() -> Error {
    error!(Canceled, "the request was cancelled")
}

fn send_close(state: &mut State, id: Handle) {
    let Some(endpoint) = state.endpoints.slots.get_mut(id) else {
        return;
    };
    // A pair that never carried a frame is not connected just to say goodbye.
    let known = |pair: &super::pair::Pair| {
        pair.spoken || endpoint.inbox.is_some() || endpoint.number & LISTENED != 0
    };
    if !endpoint.close_sent && state.pairs.slots.get(endpoint.pair).is_some_and(known) {
        endpoint.close_sent = true;
        state.pairs.post(
            endpoint.pair,
            Control::frame(wire::CLOSE, [endpoint.opposite()]),
        );
    }
}

/// Closes an endpoint, after all its requests have ended and what it sent has left this host.
/// `force` ends them now, and waits for nothing but this side's device. It may follow a close that
/// is under way, which then ends too.
pub(crate) fn close(engine: &mut Engine, id: Handle, force: bool) -> Result<Started> {
    let endpoint = engine
        .state
        .endpoints
        .slots
        .get_mut(id)
        .filter(|endpoint| force || !endpoint.closing)
        .ok_or_else(closed)?;
    let failed = endpoint.failure.is_some();
    engine.state.requests.reserve()?;
    if !force && !failed {
        flush::in_background(engine, id, false);
    }
    let state = &mut engine.state;
    let Some(endpoint) = state.endpoints.slots.get_mut(id) else {
        return Ok(Started::done(0, 0));
    };
    let pair = endpoint.pair;
    endpoint.closing = true;
    endpoint.refresh();
    let cause = error!(Canceled, "the endpoint was closed");
    stream::end_receives(state, id, &cause);
    let mut request = Request::new(Op::Close(id), Buffer::EMPTY);
    request.outcome.value = force.into();
    if force {
        fail_endpoint(state, id, &cause);
    }
    let request = state.requests.slots.insert(request);
    if !try_close(engine, request) {
        engine.state.closing.push(request);
    }
    engine.answer(pair);
    Ok(engine.state.requests.started(request))
}

fn try_close(engine: &mut Engine, id: Handle) -> bool {
    let Engine { state, lanes, .. } = engine;
    let Some(request) = state.requests.active(id) else {
        return true;
    };
    let Op::Close(owner) = request.op else {
        return true;
    };
    if let Some(endpoint) = state.endpoints.slots.get_mut(owner) {
        let pair = state
            .pairs
            .slots
            .get(endpoint.pair)
            .filter(|_| endpoint.failure.is_none());
        if endpoint.live > 0 || pair.is_some_and(|pair| !lanes[pair.lane].is_delivered(pair.link)) {
            return false;
        }
        let forced = request.outcome.value != 0;
        let lost = endpoint.fault.take();
        let mut waiting = state.closing.iter().copied().filter(|_| forced);
        // An access that the force has lost is the concern of the graceful close before it.
        let closes_it = |request: &Request| matches!(request.op, Op::Close(its) if its == owner);
        let first = waiting.find(|&other| state.requests.slots.get(other).is_some_and(closes_it));
        if let Some(told) = state.requests.active(first.unwrap_or(id))
            && told.outcome.value == 0
        {
            told.outcome.error = told.outcome.error.take().or(lost);
        }
        send_close(state, owner);
        remove(state, owner);
    }
    state.release(id);
    true
}

/// Finishes the closes that can, and returns how many.
#[inline]
pub(crate) fn sweep(engine: &mut Engine) -> usize {
    if engine.state.closing.is_empty() {
        return 0;
    }
    let mut closing = std::mem::take(&mut engine.state.closing);
    let before = closing.len();
    closing.retain(|&id| !try_close(engine, id));
    engine.state.closing = closing;
    before - engine.state.closing.len()
}

/// Whether a close waits only for something that no event announces.
pub(crate) fn awaits_delivery(state: &State) -> bool {
    let drained = |request: &Request| match request.op {
        Op::Close(id) => state
            .endpoints
            .slots
            .get(id)
            .is_some_and(|endpoint| endpoint.live == 0),
        _ => false,
    };
    state
        .closing
        .iter()
        .filter_map(|&id| state.requests.slots.get(id))
        .any(drained)
}

fn remove(state: &mut State, id: Handle) {
    stream::discard(state, id);
    let Some(endpoint) = state.endpoints.slots.remove(id) else {
        return;
    };
    state.removed.push(id);
    if let Some(pair) = state.pairs.slots.get_mut(endpoint.pair) {
        pair.endpoints.remove(&endpoint.number);
        if endpoint.peer_closed && (pair.next_number..LISTENED).contains(&endpoint.number) {
            pair.closed_early.insert(endpoint.number);
        }
    }
}

/// One holder of a reply endpoint lets go of it.
pub(crate) fn release(state: &mut State, id: Handle) {
    if let Some(endpoint) = state.endpoints.slots.get_mut(id) {
        endpoint.users = endpoint.users.saturating_sub(1);
        reap(state, id);
    }
}

/// Frees an endpoint that was made on arrival, if nobody can want it any more.
pub(crate) fn reap(state: &mut State, id: Handle) {
    let Some(endpoint) = state.endpoints.slots.get(id) else {
        return;
    };
    if endpoint.owned
        || endpoint.closing
        || endpoint.announcing
        || endpoint.users > 0
        || endpoint.live > 0
    {
        return;
    }
    let unread = state.readable.contains(&id.to_bits())
        && connect::is_claimable(state, endpoint.pair, endpoint.number);
    match &endpoint.failure {
        Some(_) => remove(state, id),
        None if !endpoint.retired || unread => {}
        // Whoever was given it as a reply endpoint hears of its end first.
        None if endpoint.exposed => mark_failed(
            state,
            id,
            &wire::failure(wire::code(ucs::ErrorKind::PeerFailed)),
        ),
        None => remove(state, id),
    }
}

/// The other end of the pair's endpoint `number` has been closed.
pub(crate) fn closed_by_peer(state: &mut State, pair_id: Handle, number: u32) {
    let (found, claimable) = (
        connect::find(state, pair_id, number),
        connect::is_claimable(state, pair_id, number),
    );
    let Some(pair) = state.pairs.slots.get_mut(pair_id) else {
        return;
    };
    let Some((id, endpoint)) = found.and_then(|id| Some((id, state.endpoints.slots.get_mut(id)?)))
    else {
        if claimable {
            pair.closed_early.insert(number);
        }
        return;
    };
    if std::mem::replace(&mut endpoint.peer_closed, true) {
        return;
    }
    let cause = wire::failure(wire::code(ucs::ErrorKind::PeerFailed));
    if number & LISTENED != 0 {
        endpoint.close_sent = true;
        return fail_endpoint(state, id, &cause);
    }
    // An endpoint made by address leads to the worker, so all but its stream goes on working.
    let mut oldest = Some(id);
    if endpoint.exposed && !endpoint.owned {
        pair.retired.push_back(id);
        oldest = if pair.retired.len() > RETIRED_KEPT {
            pair.retired.pop_front()
        } else {
            None
        };
    }
    stream::advance(state, id);
    if let Some((id, endpoint)) =
        oldest.and_then(|id| Some((id, state.endpoints.slots.get_mut(id)?)))
    {
        endpoint.retired = true;
        reap(state, id);
    }
}

/// Lets a request run on with nobody waiting for it.
pub(crate) fn detach(state: &mut State, started: Result<Started>) -> Result<Started> {
    match started? {
        Started::Pending(id) => {
            state.requests.attach(id.0, Waiter::Nobody);
            Ok(Started::done(0, 0))
        }
        done => Ok(done),
    }
}
