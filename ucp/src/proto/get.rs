//! Get: a copy out of a mapping, a device's read, or one frame that the owner's worker answers in fragments.

use super::rma::{self, Route};
use super::{device, wire};
use crate::engine::control::{Control, Outcome};
use crate::engine::endpoint::Endpoint;
use crate::engine::outlet::{self, Outlet, Step, Tools};
use crate::engine::pending::{self, Flow};
use crate::engine::request::{Op, Request, RequestId, Stage, Started, Waiter};
use crate::engine::{Engine, state::State};
use crate::memory::{buffer::Buffer, key::Key};
use crate::{Operation, Protocol};
use std::sync::atomic::{Ordering, fence};
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{Result, View, ViewMut};
use uct::{Header, Sent};

/// The fast path out of a mapping: a bounds check and a copy. It says whether it applied.
#[inline(always)]
pub(crate) fn direct(
    state: &mut State,
    endpoint: Handle,
    into: ViewMut<'_>,
    key: &Key,
    address: u64,
) -> bool {
    if !state.endpoints.is_direct(endpoint) {
        return false;
    }
    let Some(from) = key.direct(address, into.len(), Rights::READ) else {
        return false;
    };
    if into.len() < state.mapped.zcopy_from {
        state
            .counters
            .immediate(Operation::Get, Protocol::Bcopy, into.copy_from(from.view()));
    } else {
        state.counters.immediate(
            Operation::Get,
            Protocol::Zcopy,
            into.stream_from(from.view()),
        );
    }
    // A get that has completed comes before the accesses that follow it.
    fence(Ordering::Acquire);
    true
}

/// The fast path in frames: asks at once, for an answer that is not zcopy.
#[inline(always)]
pub(crate) fn ask(
    engine: &mut Engine,
    owner: Handle,
    into: Buffer,
    key: &Key,
    address: u64,
    waiter: impl FnOnce() -> Waiter,
) -> Option<Handle> {
    let endpoint = engine.state.endpoints.slots.get(owner)?;
    let (open, pair, len) = (endpoint.gate.put_below > 8, endpoint.pair, into.len());
    let (mut out, tools, requests, endpoints) =
        outlet::open(&mut engine.state, &mut engine.lanes, pair)?;
    let framed = rma::is_framed(out.plan, key);
    let plain =
        (1..out.plan.message.zcopy_from).contains(&len) && key.allows(address, len, Rights::READ);
    let id = requests
        .slots
        .next_spare()
        .filter(|_| open && framed && plain && !engine.hasty)?;
    let header = Header::new(
        wire::GET,
        [key.description.region, address, len as u64, id.to_bits()],
    );
    if !matches!(
        out.copy(true, &header, View::EMPTY),
        Sent::Done | Sent::Later
    ) {
        return None;
    }
    requests.slots.insert_with(
        #[inline(always)]
        || Request {
            endpoint: owner,
            pair,
            started: true,
            issued: true,
            awaited: true,
            tally: Some((Operation::Get, Protocol::Bcopy)),
            ..Request::awaited_by(Op::Receiving, into, waiter())
        },
    );
    tools
        .counters
        .issued(Operation::Get, Protocol::Bcopy, len, false);
    let endpoint = endpoints.slots.get_mut(owner)?;
    (endpoint.live, endpoint.awaited) = (endpoint.live + 1, endpoint.awaited + 1);
    if !endpoint.touched {
        endpoints.touch(owner);
    }
    engine.rouse();
    Some(id)
}

/// The fast path for the answer to a get that is all in one frame. It says whether it applied.
#[inline(always)]
pub(crate) fn answered(state: &mut State, pair: Handle, token: u64, body: View<'_>) -> bool {
    let State {
        requests,
        endpoints,
        counters,
        ..
    } = state;
    requests.succeed(Handle::from_bits(token), (body.len(), 0), |request| {
        let is_get = request.tally == Some((Operation::Get, Protocol::Bcopy))
            && matches!(request.op, Op::Receiving);
        let whole =
            (request.pair, request.holds, request.moved, request.until) == (pair, 1, 0, body.len());
        let endpoint = endpoints
            .slots
            .get_mut(request.endpoint)
            .filter(|endpoint| endpoint.owned);
        let Some(endpoint) = endpoint.filter(|_| is_get && whole && request.stage == Stage::Active)
        else {
            return false;
        };
        let stored = request.buffer.store_whole(body);
        if stored {
            (endpoint.live, endpoint.awaited) = (endpoint.live - 1, endpoint.awaited - 1);
            counters.fragment(Operation::Get, Protocol::Bcopy);
        }
        stored
    })
}

#[inline(never)]
pub(crate) fn begin(
    engine: &mut Engine,
    endpoint: Handle,
    buffer: Buffer,
    key: &Key,
    address: u64,
) -> Result<Started> {
    rma::check_buffer(&buffer)?;
    if let Some(id) = ask(engine, endpoint, buffer, key, address, || Waiter::Poll) {
        return Ok(Started::Pending(RequestId(id)));
    }
    let remote = rma::locate(engine, endpoint, key, Operation::Get, address, buffer.len())?;
    pending::submit(engine, endpoint, Request::new(Op::Get { remote }, buffer))
}

pub(crate) fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    endpoint: &mut Endpoint,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    let (Op::Get { remote }, len) = (&request.op, request.until) else {
        return Ok(Step::Issued);
    };
    if let Route::Device(_) = remote.route {
        let step = device::transfer(out, tools, id, request)?;
        endpoint.device_posts += u64::from(step != Step::NoRoom);
        return Ok(step);
    }
    if let Some(from) = remote.mapped(len) {
        request.tally = Some((Operation::Get, out.plan.mapped.for_get().pick(len)));
        request.buffer.write(0, from.view(), tools.scratch)?;
        tools.sent(request, len);
        fence(Ordering::Acquire);
        return Ok(Step::Issued);
    }
    let protocol = out.plan.reply_protocol(len);
    request.tally = Some((Operation::Get, protocol));
    if len > 0 {
        let length = len as u64
            | if protocol == Protocol::Zcopy {
                wire::ZCOPY
            } else {
                0
            };
        if !out.control(
            &Header::new(
                wire::GET,
                [remote.region, remote.address, length, id.to_bits()],
            ),
            View::EMPTY,
        )? {
            return Ok(Step::NoRoom);
        }
        request.op = Op::Receiving;
        endpoint.await_answer(request);
    }
    Ok(Step::Issued)
}

/// What is left to send of the answer to a get.
#[derive(Clone, Copy)]
pub(crate) struct Reply {
    region: u64,
    address: u64,
    left: usize,
    total: usize,
    to: u64,
    zcopy: bool,
}

#[inline(always)]
pub(crate) fn arrive(state: &mut State, pair: Handle, header: &Header) {
    let [region, address, length, to] = header.words;
    let total = (length & wire::LENGTH) as usize;
    state.pairs.post(
        pair,
        Control::Reply(Reply {
            region,
            address,
            left: total,
            total,
            to,
            zcopy: length & wire::ZCOPY != 0,
        }),
    );
}

/// Sends the answer's next fragment. The region is looked up for each, since it may be unmapped between two.
#[inline(always)]
pub(crate) fn reply(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    mut reply: Reply,
) -> Result<Outcome> {
    let entered = match tools.access.enter(
        &tools.context.0.regions,
        reply.region,
        reply.address,
        reply.left,
        Rights::READ,
    ) {
        Ok(entered) => entered,
        Err(kind) => return Ok(Outcome::Stays(Control::fail(reply.to, kind), Flow::Moved)),
    };
    let (protocol, most) = out.plan.answer(reply.zcopy, reply.total);
    let Some(sent) = out.data(
        protocol,
        &Header::new(wire::DATA, [reply.to]),
        entered.bytes.view().take(most),
    )?
    else {
        return Ok(Outcome::Stays(Control::Reply(reply), Flow::NoRoom));
    };
    entered.linger();
    (reply.address, reply.left) = (reply.address + sent as u64, reply.left - sent);
    Ok(if reply.left == 0 {
        Outcome::Done
    } else {
        Outcome::Stays(Control::Reply(reply), Flow::Moved)
    })
}
