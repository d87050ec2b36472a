//! Flush and fence. A flush goes through the pending queue behind what it covers, asks the peer
//! and the device where they have unconfirmed work, and completes on their word. A fence is a flush
//! that holds the queue back, and is skipped while frames keep the order by themselves.

use super::{device, wire};
use crate::engine::endpoint::Endpoint;
use crate::engine::outlet::{Outlet, Step, taken};
use crate::engine::request::{Completion, Op, Request, Started, Waiter};
use crate::engine::state::State;
use crate::engine::{Engine, pending};
use crate::memory::buffer::Buffer;
use std::sync::atomic::{Ordering, fence};
use ucs::slab::Handle;
use ucs::{Result, View};
use uct::{Header, Sent, Token};

pub(crate) struct Flush {
    /// The worker's flush that this is part of.
    parent: Handle,
    fence: bool,
    pub unanswered: bool,
    /// The endpoint's `device_posts` that it covers.
    device_posts: u64,
}

impl Flush {
    fn request(parent: Handle, fence: bool) -> Request {
        Request::new(
            Op::Flush(Self {
                parent,
                fence,
                unanswered: false,
                device_posts: 0,
            }),
            Buffer::EMPTY,
        )
    }

    /// Settles its endpoint's books. A lost access is reported once, to somebody who listens.
    pub fn conclude(&self, endpoint: &mut Endpoint, outcome: &mut Completion, unheard: bool) {
        let unheard = unheard && self.parent == Handle::NONE;
        match &outcome.error {
            None => endpoint.device_flushed = endpoint.device_flushed.max(self.device_posts),
            Some(_) if endpoint.failure.is_none() => endpoint.unflushed |= self.unanswered,
            Some(cause) if unheard && self.unanswered => {
                endpoint.fault.get_or_insert(cause.clone());
            }
            Some(_) => {}
        }
        if !unheard && (outcome.error.is_none() || endpoint.failure.is_some()) {
            outcome.error = endpoint.fault.take().or(outcome.error.take());
        }
    }
}

pub(crate) fn report_to_parent(state: &mut State, flush: &Flush, id: Handle) {
    fence(Ordering::SeqCst);
    let error = state
        .requests
        .slots
        .get(id)
        .and_then(|request| request.outcome.error.clone());
    if let Some(parent) = state.requests.active(flush.parent) {
        parent.outcome.error = parent.outcome.error.take().or(error);
        state.release(flush.parent);
    }
}

/// Whether a flush of the endpoint has nothing to wait for.
#[inline]
fn is_idle(state: &State, endpoint: &Endpoint) -> bool {
    endpoint.is_settled()
        && state
            .pairs
            .slots
            .get(endpoint.pair)
            .is_some_and(|pair| !pair.gathered)
}

/// The fast path: whether a flush of the endpoint has nothing to wait for and nothing to report.
#[inline(always)]
pub(crate) fn at_once(state: &State, id: Handle) -> bool {
    fence(Ordering::SeqCst);
    state.endpoints.slots.get(id).is_some_and(|endpoint| {
        endpoint.gate.direct && endpoint.fault.is_none() && is_idle(state, endpoint)
    })
}

#[inline]
pub(crate) fn endpoint(engine: &mut Engine, id: Handle) -> Result<Started> {
    // Stores into mappings have taken effect once other CPUs see them.
    fence(Ordering::SeqCst);
    let state = &mut engine.state;
    let idle = state
        .endpoints
        .slots
        .get(id)
        .is_some_and(|endpoint| is_idle(state, endpoint));
    if let Some(endpoint) = state
        .endpoints
        .slots
        .get_mut(id)
        .filter(|endpoint| endpoint.failure.is_some())
    {
        endpoint.fault = None;
    }
    let endpoint = state.endpoints.usable(id)?;
    if idle {
        return endpoint.fault.take().map_or(Ok(Started::done(0, 0)), Err);
    }
    let started = pending::submit(engine, id, Flush::request(Handle::NONE, false));
    Ok(engine.pushed(started?))
}

/// Queues a flush that nobody waits for.
fn queue(engine: &mut Engine, endpoint: Handle, parent: Handle, fence: bool) {
    let request = Request {
        waiter: Waiter::Nobody,
        ..Flush::request(parent, fence)
    };
    let id = engine.state.adopt(endpoint, request);
    pending::enqueue(engine, endpoint, id);
}

/// Flushes an endpoint that is about to close, or holds its queue back for a fence.
pub(crate) fn in_background(engine: &mut Engine, id: Handle, fence: bool) {
    let state = &engine.state;
    if state
        .endpoints
        .slots
        .get(id)
        .is_some_and(|endpoint| !is_idle(state, endpoint))
    {
        queue(engine, id, Handle::NONE, fence);
    }
}

/// Flushes every endpoint. One that has failed counts only if it lost an access.
pub(crate) fn worker(engine: &mut Engine) -> Result<Started> {
    fence(Ordering::SeqCst);
    engine.check_open()?;
    engine.state.requests.reserve()?;
    let parent = engine
        .state
        .requests
        .slots
        .insert(Request::new(Op::Waiting, Buffer::EMPTY));
    let mut index = 0;
    while let Some(&id) = engine.state.endpoints.touched.get(index) {
        let state = &mut engine.state;
        let busy = state
            .endpoints
            .slots
            .get(id)
            .is_some_and(|endpoint| endpoint.failure.is_none() && !is_idle(state, endpoint));
        let Some(whole) = state.requests.active(parent) else {
            break;
        };
        if busy {
            whole.holds += 1;
            queue(engine, id, parent, false);
            index += 1;
            continue;
        }
        if let Some(endpoint) = state.endpoints.slots.get_mut(id) {
            endpoint.touched = false;
            whole.outcome.error = whole.outcome.error.take().or(endpoint.fault.take());
        }
        state.endpoints.touched.swap_remove(index);
    }
    engine.state.release(parent);
    let started = engine.state.requests.started(parent);
    Ok(engine.pushed(started))
}

/// Orders the endpoint's later puts, gets and atomics behind its earlier ones.
pub(crate) fn fence_endpoint(engine: &mut Engine, id: Handle) -> Result<()> {
    // Nothing weaker keeps a get from a mapping behind a put into one.
    fence(Ordering::SeqCst);
    let endpoint = engine.state.endpoints.usable(id)?;
    let last = endpoint
        .queue
        .back()
        .copied()
        .unwrap_or(endpoint.blocked_on);
    if endpoint.is_clear()
        && endpoint.awaited == 0
        && endpoint.device_posts == endpoint.device_flushed
    {
        endpoint.fence_open = endpoint.unflushed;
        endpoint.refresh();
    } else if !matches!(
        engine.state.requests.active(last),
        Some(Request {
            op: Op::Flush(Flush { fence: true, .. }),
            ..
        })
    ) {
        queue(engine, id, Handle::NONE, true);
    }
    Ok(())
}

pub(crate) fn fence_worker(engine: &mut Engine) {
    fence(Ordering::SeqCst);
    for index in 0..engine.state.endpoints.touched.len() {
        // An endpoint that has failed or gone has nothing to order.
        if let Some(&id) = engine.state.endpoints.touched.get(index) {
            let _ = fence_endpoint(engine, id);
        }
    }
}

/// Before an access that does not go in frames: makes an open fence a real one.
#[inline]
pub(crate) fn enforce_fence(engine: &mut Engine, id: Handle) {
    if let Some(endpoint) = engine.state.endpoints.slots.get_mut(id)
        && std::mem::take(&mut endpoint.fence_open)
    {
        endpoint.refresh();
        in_background(engine, id, true);
    }
}

pub(crate) fn step(
    out: &mut Outlet<'_>,
    endpoint: &mut Endpoint,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    if !request.awaited && (endpoint.unflushed || endpoint.awaited > 0) {
        if !out.control(&Header::new(wire::FLUSH, [id.to_bits()]), View::EMPTY)? {
            return Ok(Step::NoRoom);
        }
        (endpoint.unflushed, request.started) = (false, true);
        endpoint.await_answer(request);
        if let Op::Flush(flush) = &mut request.op {
            flush.unanswered = true;
        }
    }
    let Op::Flush(flush) = &mut request.op else {
        return Ok(Step::Issued);
    };
    if endpoint.device_posts != endpoint.device_flushed {
        let sent = out
            .lane
            .flush(out.pair.link, Token(id.to_bits(), device::FLUSHED));
        if !taken(sent)? {
            return Ok(Step::NoRoom);
        }
        flush.device_posts = endpoint.device_posts;
        request.holds += u32::from(sent == Sent::Later);
    }
    if flush.fence {
        return Ok(Step::Barrier);
    }
    out.hold_until_written(id, request);
    Ok(Step::Issued)
}
