//! Put: a copy into a mapping, a device's write, or frames that the owner's worker applies.

use super::rma::{self, Route};
use super::{device, wire};
use crate::engine::control::Control;
use crate::engine::endpoint::{Endpoint, opposite};
use crate::engine::outlet::{self, Outlet, Step, Tools};
use crate::engine::request::{Op, Request, Started};
use crate::engine::state::State;
use crate::engine::{Engine, connect, pending};
use crate::memory::{buffer::Buffer, key::Key};
use crate::{Operation, Protocol};
use std::sync::atomic::{Ordering, fence};
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{Error, ErrorKind, Result, View};
use uct::{Header, Incoming, Sent, Target};

/// The fast path into a mapping: a bounds check and a copy. It says whether it applied.
#[inline(always)]
pub(crate) fn direct(
    state: &mut State,
    endpoint: Handle,
    data: View<'_>,
    key: &Key,
    address: u64,
) -> bool {
    if !state.endpoints.is_direct(endpoint) {
        return false;
    }
    let Some(to) = key.direct(address, data.len(), Rights::WRITE) else {
        return false;
    };
    if data.len() < state.mapped.short_below {
        state
            .counters
            .immediate(Operation::Put, Protocol::Short, to.copy_from(data));
    } else {
        state.counters.immediate(
            Operation::Put,
            state.mapped.pick(data.len()),
            to.stream_from(data),
        );
    }
    true
}

/// The fastest path in frames: a short put that follows another to the same region, as
/// [`send::short`](super::send::short).
#[inline(always)]
pub(crate) fn again(
    Engine { state, lanes, .. }: &mut Engine,
    id: Handle,
    data: View<'_>,
    key: &Key,
    address: u64,
) -> Option<Sent> {
    let endpoint = state.endpoints.slots.get_mut(id)?;
    let pair = state.pairs.slots.get_mut(endpoint.pair)?;
    // A put that is still to be flushed has done the endpoint's bookkeeping.
    let same = endpoint.unflushed
        && endpoint.touched
        && pair.aim == Some([key.description.region, endpoint.opposite()]);
    if !same
        || data.len().wrapping_sub(1) >= endpoint.gate.put_below.saturating_sub(1)
        || !key.allows(address, data.len(), Rights::WRITE)
    {
        return None;
    }
    let sent = lanes
        .get_mut(pair.lane)?
        .send_word(pair.link, wire::PUT_AGAIN, address, data);
    match sent {
        Sent::Done => {}
        Sent::Later => {
            state.pairs.gathering += usize::from(!std::mem::replace(&mut pair.gathered, true))
        }
        Sent::NoRoom | Sent::Invalid => return None,
    }
    state
        .counters
        .immediate(Operation::Put, Protocol::Short, data.len());
    Some(sent)
}

/// The fast path for one frame or one short work request, as [`send::short`](super::send::short).
#[inline(always)]
pub(crate) fn short(
    engine: &mut Engine,
    id: Handle,
    data: View<'_>,
    key: &Key,
    address: u64,
) -> Option<Sent> {
    let endpoint = engine.state.endpoints.slots.get(id)?;
    let (gate, pair) = (endpoint.gate, endpoint.pair);
    let (mut out, tools, _, endpoints) = outlet::open(&mut engine.state, &mut engine.lanes, pair)?;
    let endpoint = endpoints.slots.get_mut(id)?;
    if data.is_empty()
        || (key.mapped.is_some() && out.plan.maps_memory())
        || !key.allows(address, data.len(), Rights::WRITE)
    {
        return None;
    }
    let mut protocol = Protocol::Short;
    let sent = match key.description.device.filter(|_| out.plan.native) {
        Some(key) if gate.direct && data.len() < out.plan.device.short_below => {
            let sent = out.lane.put_short(
                &Target {
                    link: out.pair.link,
                    rail: 0,
                    address,
                    key,
                },
                data,
                None,
            );
            endpoint.device_posts += u64::from(sent == Sent::Done);
            sent
        }
        None if data.len() < gate.put_below => {
            let aim @ [region, number] = [key.description.region, endpoint.opposite()];
            let sent = out.copy(
                true,
                &Header::new(wire::PUT_AIM, [region, address, number]),
                data,
            );
            if matches!(sent, Sent::Done | Sent::Later) {
                (out.pair.aim, endpoint.unflushed) = (Some(aim), true);
            }
            sent
        }
        None if gate.put_below > 0 && out.plan.is_one_bcopy_put(data.len()) => {
            protocol = Protocol::Bcopy;
            let words = [key.description.region, address, endpoint.opposite()];
            let sent = out.copy(false, &Header::new(wire::PUT, words), data);
            endpoint.unflushed |= sent != Sent::NoRoom;
            sent
        }
        _ => return None,
    };
    if matches!(sent, Sent::NoRoom | Sent::Invalid) {
        return None;
    }
    tools
        .counters
        .immediate(Operation::Put, protocol, data.len());
    if !endpoint.touched {
        endpoints.touch(id);
    }
    Some(sent)
}

/// Begins a put. With `notify`, the target hears that value once all of it is visible.
#[inline(never)]
pub(crate) fn begin(
    engine: &mut Engine,
    endpoint: Handle,
    buffer: Buffer,
    key: &Key,
    address: u64,
    notify: Option<u32>,
) -> Result<Started> {
    if let (None, Some(data)) = (notify, buffer.as_flat())
        && let Some(sent) = again(engine, endpoint, data.view(), key, address)
            .or_else(|| short(engine, endpoint, data.view(), key, address))
    {
        return Ok(engine.left_as(sent, endpoint, data.len()));
    }
    rma::check_buffer(&buffer)?;
    let remote = rma::locate(engine, endpoint, key, Operation::Put, address, buffer.len())?;
    pending::submit(
        engine,
        endpoint,
        Request::new(Op::Put { remote, notify }, buffer),
    )
}

pub(crate) fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    endpoint: &mut Endpoint,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    let Op::Put { ref remote, notify } = request.op else {
        return Ok(Step::Issued);
    };
    let (len, region, address) = (request.until, remote.region, remote.address);
    if let Route::Device(_) = remote.route {
        let step = device::transfer(out, tools, id, request)?;
        endpoint.device_posts += u64::from(step != Step::NoRoom);
        return Ok(step);
    }
    if let Some(to) = remote.mapped(len).filter(|_| !request.started) {
        request.tally = Some((Operation::Put, out.plan.mapped.pick(len)));
        request.buffer.gather(0, to);
        tools.sent(request, len);
        // The notification must not be seen before the bytes.
        fence(Ordering::Release);
    } else if !request.started || request.moved < len {
        let protocol = out.plan.framed_put.pick(len);
        request.tally = Some((Operation::Put, protocol));
        if len > 0 {
            let body = request.buffer.read(
                request.moved,
                out.plan.frame_size(protocol, len),
                id.to_bits(),
                tools.scratch,
            )?;
            let header = Header::new(
                wire::PUT,
                [region, address + request.moved as u64, endpoint.opposite()],
            );
            let Some(sent) = out.data(protocol, &header, body)? else {
                return Ok(Step::NoRoom);
            };
            endpoint.unflushed = true;
            if !tools.sent(request, sent) {
                return Ok(Step::More);
            }
        }
    }
    if let Some(value) = notify {
        if !out.control(
            &Header::new(wire::NOTIFY, [region, value.into()]),
            View::EMPTY,
        )? {
            return Ok(Step::NoRoom);
        }
        endpoint.unflushed = true;
    }
    out.hold_until_written(id, request);
    Ok(Step::Issued)
}

/// Tells the initiator's endpoint of an access that failed, once for a run of them.
#[cold]
pub(crate) fn refuse(state: &mut State, pair: Handle, number: u64, kind: ErrorKind) {
    let words = [opposite(number as u32).into(), wire::code(kind)];
    let last = state
        .pairs
        .slots
        .get(pair)
        .and_then(|pair| pair.control.back());
    if !matches!(last, Some(Control::Frame(last)) if last.kind == wire::FAULT && last.used() == words)
    {
        state.pairs.post(pair, Control::frame(wire::FAULT, words));
    }
}

#[inline(never)]
pub(crate) fn arrive_again(state: &mut State, pair: Handle, address: u64, body: View<'_>) -> bool {
    if let Some([region, number]) = state.pairs.slots.get(pair).map(|pair| pair.aimed) {
        store(state, pair, [region, address, number], body);
    }
    true
}

#[inline(always)]
pub(crate) fn arrive(state: &mut State, pair: Handle, header: &Header, body: View<'_>) {
    let [region, address, number, _] = header.words;
    if header.kind == wire::PUT_AIM
        && let Some(pair) = state.pairs.slots.get_mut(pair)
    {
        pair.aimed = [region, number];
    }
    store(state, pair, [region, address, number], body);
}

#[inline(always)]
fn store(state: &mut State, pair: Handle, [region, address, number]: [u64; 3], body: View<'_>) {
    // A fence at the initiator relies on frames taking effect in order.
    fence(Ordering::Release);
    let entered = state.access.enter(
        &state.context.0.regions,
        region,
        address,
        body.len(),
        Rights::WRITE,
    );
    if let Err(kind) = entered.map(|entered| {
        entered.bytes.copy_from(body);
        entered.linger();
    }) {
        refuse(state, pair, number, kind);
    }
}

pub(crate) fn arrive_piece(
    state: &mut State,
    pair: Handle,
    header: &Header,
    body: &mut dyn Incoming,
) {
    let [region, address, number, _] = header.words;
    fence(Ordering::Release);
    let address = address.wrapping_add(body.offset() as u64);
    let entered = state.access.enter(
        &state.context.0.regions,
        region,
        address,
        body.remaining(),
        Rights::WRITE,
    );
    if let Err(kind) = entered.map(|entered| body.read(entered.bytes)) {
        body.discard();
        refuse(state, pair, number, kind);
    }
}

/// A put into a region that is gone has not arrived, and notifies nobody.
pub(crate) fn notified(state: &mut State, pair: Handle, region: u64, value: u32) -> Result<()> {
    if state.context.0.regions.contains(region) {
        rma::notify(state, pair, value)
    } else {
        Ok(())
    }
}

pub(crate) fn fault(state: &mut State, pair: Handle, number: u32, cause: Error) {
    let Some(id) = connect::find(state, pair, number) else {
        return;
    };
    if let Some(endpoint) = state.endpoints.slots.get_mut(id) {
        endpoint.fault.get_or_insert(cause);
    }
    state.endpoints.touch(id);
}
