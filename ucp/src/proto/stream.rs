//! Streams: ordered bytes between the two ends of an endpoint. They travel against credit, and past
//! the receiver's cap as an envelope that receives pull from.

use super::credit::{self, OVERHEAD};
use super::rendezvous::{self, Envelope};
use super::send::{self, Class, Message};
use super::wire;
use crate::engine::control::Control;
use crate::engine::endpoint::{Endpoint, closed};
use crate::engine::outlet::{Outlet, Step, Tools};
use crate::engine::request::{Op, Request, Started, Waiter};
use crate::engine::state::State;
use crate::engine::{Engine, connect};
use crate::memory::buffer::{Arrived, Buffer, append};
use crate::{Operation, Protocol};
use std::collections::VecDeque;
use ucs::slab::Handle;
use ucs::{Error, ErrorKind, Result};
use uct::{Header, Incoming};

/// Less credit than this is topped up before a longer fragment is cut to fit it.
const LEAST_FRAGMENT: usize = 4 << 10;

enum Segment {
    Bytes {
        bytes: Vec<u8>,
        read: usize,
    },
    /// Its `len` is what has not been pulled.
    Envelope(Envelope),
}

impl Segment {
    fn footprint(&self) -> usize {
        OVERHEAD
            + if let Self::Bytes { bytes, .. } = self {
                bytes.capacity()
            } else {
                0
            }
    }
}

/// The receiving side of one stream.
#[derive(Default)]
pub(crate) struct Inbox {
    segments: VecDeque<Segment>,
    receives: VecDeque<Handle>,
    /// The receive that pulls from an envelope for [`take`], and the bytes that it fills.
    pulling: Option<(Handle, Vec<u8>)>,
}

impl Inbox {
    /// How many bytes a receive could take now, without waiting for the sender's next send.
    pub fn waiting(&self) -> usize {
        let len = |segment: &Segment| match segment {
            Segment::Bytes { bytes, read } => bytes.len() - read,
            Segment::Envelope(envelope) => envelope.len,
        };
        self.segments.iter().map(len).fold(0, usize::saturating_add)
    }
}

fn closed_by_peer() -> Error {
    wire::failure(wire::code(ErrorKind::PeerFailed))
}

pub(crate) fn send(engine: &mut Engine, id: Handle, buffer: Buffer) -> Result<Started> {
    let endpoint = engine.state.endpoints.usable(id)?;
    if endpoint.peer_closed {
        return Err(closed_by_peer());
    }
    let header = (wire::STREAM, endpoint.opposite());
    let flat = buffer.as_flat().filter(|data| !data.is_empty());
    match flat.and_then(|data| {
        send::immediate(
            engine,
            id,
            Operation::Stream,
            header,
            data.view(),
            data.len().saturating_add(OVERHEAD),
        )
    }) {
        Some(sent) => Ok(engine.left_as(sent, id, buffer.len())),
        None => send::begin(
            engine,
            id,
            Message {
                class: Class::Stream,
                word: 0,
                tail: Vec::new(),
            },
            buffer,
        ),
    }
}

pub(crate) fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    endpoint: &mut Endpoint,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    let (len, left) = (request.until, request.until - request.moved);
    let protocol = out.plan.message.pick(len);
    request.tally = Some((Operation::Stream, protocol));
    let (wanted, affordable) = (
        out.plan.frame_size(protocol, len).min(left),
        out.pair.credit.left.saturating_sub(OVERHEAD),
    );
    if left == 0 {
        return Ok(Step::Issued);
    } else if endpoint.peer_closed {
        return Err(closed_by_peer());
    } else if affordable < wanted.min(LEAST_FRAGMENT) && out.pair.credit.refused {
        request.tally = Some((Operation::Stream, Protocol::Rendezvous));
        let envelope = wire::encode([id.to_bits(), left as u64, 0, 0, 0]);
        return send::send_envelope(
            out,
            &Header::new(wire::STREAM_ENVELOPE, [endpoint.opposite()]),
            envelope.as_flattened(),
            request,
            true,
        );
    } else if affordable < wanted.min(LEAST_FRAGMENT) {
        credit::ask(out.pair, wanted.min(LEAST_FRAGMENT) + OVERHEAD);
        return Ok(Step::Stalled);
    }
    let most = if wanted <= affordable {
        wanted
    } else {
        affordable & !63
    };
    let body = request
        .buffer
        .read(request.moved, most, id.to_bits(), tools.scratch)?;
    let Some(sent) = out.data(
        protocol,
        &Header::new(wire::STREAM, [endpoint.opposite()]),
        body,
    )?
    else {
        return Ok(Step::NoRoom);
    };
    out.pair.credit.left -= sent + OVERHEAD;
    if !tools.sent(request, sent) {
        return Ok(Step::More);
    }
    out.hold_until_written(id, request);
    Ok(Step::Issued)
}

/// The endpoint that keeps the stream `number`, unless this side has closed it.
fn reader(state: &mut State, pair: Handle, number: u32) -> Option<Handle> {
    if connect::is_claimable(state, pair, number) {
        return Some(connect::find_or_make(state, pair, number));
    }
    let id = connect::find(state, pair, number)?;
    state
        .endpoints
        .slots
        .get(id)
        .filter(|endpoint| (endpoint.owned || endpoint.users > 0) && !endpoint.closing)
        .map(|_| id)
}

fn inbox(state: &mut State, id: Handle) -> Option<&mut Inbox> {
    Some(
        state
            .endpoints
            .slots
            .get_mut(id)?
            .inbox
            .get_or_insert_default(),
    )
}

/// The receive whose turn it is, unless it is busy pulling.
fn next_receive(state: &mut State, id: Handle) -> Option<Handle> {
    let receives = &mut state.endpoints.slots.get_mut(id)?.inbox.as_mut()?.receives;
    loop {
        let &receive = receives.front()?;
        match state.requests.active(receive) {
            Some(request) => {
                return matches!(request.op, Op::StreamReceive { pulling: false, .. })
                    .then_some(receive);
            }
            None => receives.pop_front(),
        };
    }
}

/// Completes a receive that is full or, if `dry`, has something and ends on its unit.
fn conclude(state: &mut State, id: Handle, dry: bool) -> bool {
    let Some(request) = state.requests.active(id) else {
        return true;
    };
    let Op::StreamReceive { unit, .. } = request.op else {
        return true;
    };
    let done = request.moved >= request.buffer.len()
        || (dry && request.moved > 0 && request.moved.is_multiple_of(unit));
    if done {
        request.outcome.length = request.moved;
        state.release(id);
    }
    done
}

fn queue(state: &mut State, id: Handle, segment: Segment) {
    let footprint = segment.footprint();
    if let Some(inbox) = inbox(state, id) {
        inbox.segments.push_back(segment);
        state.budget.held += footprint;
    }
}

pub(crate) fn arrive(
    state: &mut State,
    pair: Handle,
    number: u32,
    body: &mut dyn Incoming,
) -> Result<()> {
    let before = body.remaining();
    match reader(state, pair, number) {
        Some(id) => store(state, id, body)?,
        None => body.discard(),
    }
    if credit::spend(
        state,
        pair,
        before - body.remaining() + if body.remaining() == 0 { OVERHEAD } else { 0 },
    )? {
        credit::grant(state, pair, None);
    }
    Ok(())
}

fn store(state: &mut State, id: Handle, body: &mut dyn Incoming) -> Result<()> {
    // A receive has its turn only when nothing is queued before it.
    while let Some(receive) = next_receive(state, id) {
        if let Some(request) = state.requests.active(receive) {
            request.until = request.buffer.len();
            rendezvous::absorb(request, body, &mut state.scratch);
        }
        if !conclude(state, receive, true) || body.remaining() == 0 {
            return Ok(());
        }
    }
    let spare = |segment: &Segment| matches!(segment, Segment::Bytes { bytes, .. } if bytes.capacity() - bytes.len() >= body.remaining());
    if !inbox(state, id)
        .and_then(|inbox| inbox.segments.back())
        .is_some_and(spare)
    {
        let bytes = state.pool.take(body.remaining())?;
        queue(state, id, Segment::Bytes { bytes, read: 0 });
    }
    if let Some(Segment::Bytes { bytes, .. }) =
        inbox(state, id).and_then(|inbox| inbox.segments.back_mut())
    {
        append(bytes, body);
    }
    state.readable.insert(id.to_bits());
    Ok(())
}

pub(crate) fn arrive_envelope(state: &mut State, number: u32, envelope: Envelope) {
    match reader(state, envelope.pair, number).filter(|_| envelope.len > 0) {
        Some(id) => {
            queue(state, id, Segment::Envelope(envelope));
            advance(state, id);
        }
        None => state.pairs.post(
            envelope.pair,
            Control::fail(envelope.token, ErrorKind::PeerFailed),
        ),
    }
}

/// Moves queued segments into the receives. If nothing more will come, those left over fail.
pub(crate) fn advance(state: &mut State, id: Handle) {
    while let Some(receive) = next_receive(state, id) {
        let segment = inbox(state, id).and_then(|inbox| inbox.segments.pop_front());
        let Some(request) = state.requests.active(receive) else {
            continue;
        };
        request.until = request.buffer.len();
        let Some(mut segment) = segment else {
            if conclude(state, receive, true) {
                continue;
            }
            break;
        };
        let left = match &mut segment {
            Segment::Bytes { bytes, read } => {
                let mut body = Arrived::new(bytes[*read..].into());
                rendezvous::absorb(request, &mut body, &mut state.scratch);
                *read = bytes.len() - body.remaining();
                conclude(state, receive, false);
                bytes.len() - *read
            }
            Segment::Envelope(envelope) => {
                let len = envelope.len.min(request.until - request.moved);
                if let Op::StreamReceive { pulling, .. } = &mut request.op {
                    *pulling = true;
                }
                envelope.len -= len;
                rendezvous::pull(state, receive, envelope, len, envelope.len == 0);
                envelope.len
            }
        };
        match inbox(state, id) {
            Some(inbox) if left > 0 => inbox.segments.push_front(segment),
            _ => retire(state, segment),
        }
    }
    let Some(endpoint) = state.endpoints.slots.get(id) else {
        return;
    };
    if endpoint
        .inbox
        .as_ref()
        .is_some_and(|inbox| !inbox.segments.is_empty())
    {
        state.readable.insert(id.to_bits());
        return;
    }
    state.readable.remove(&id.to_bits());
    if let Some(cause) = endpoint
        .failure
        .clone()
        .or_else(|| endpoint.peer_closed.then(closed_by_peer))
    {
        while let Some(receive) = next_receive(state, id) {
            state.abort(receive, cause.clone());
        }
    }
}

fn retire(state: &mut State, segment: Segment) {
    state.budget.held -= segment.footprint();
    if let Segment::Bytes { bytes, .. } = segment {
        state.pool.give(bytes);
    }
}

/// A receive has got all that it pulled.
pub(crate) fn pulled(state: &mut State, receive: Handle) {
    let Some(request) = state.requests.active(receive) else {
        return;
    };
    if let Op::StreamReceive { pulling, .. } = &mut request.op {
        *pulling = false;
    }
    let endpoint = request.endpoint;
    conclude(state, receive, false);
    if let Some(inbox) = inbox(state, endpoint)
        && let Some((_, bytes)) = inbox.pulling.take_if(|(id, _)| *id == receive)
    {
        let segment = Segment::Bytes { bytes, read: 0 };
        let footprint = segment.footprint();
        inbox.segments.push_front(segment);
        state.budget.held += footprint;
    }
    advance(state, endpoint);
}

/// Takes the first segment, unless a receive has its turn. An envelope is pulled from instead, and
/// what comes is then the first segment.
pub(crate) fn take(engine: &mut Engine, id: Handle) -> Result<Option<(Vec<u8>, usize)>> {
    const LARGEST_PULL: usize = 256 << 10;
    let state = &mut engine.state;
    let endpoint = state.endpoints.slots.get_mut(id).ok_or_else(closed)?;
    let mut waits = |&receive: &Handle| state.requests.active(receive).is_some();
    let Some(queued) = endpoint
        .inbox
        .as_mut()
        .filter(|inbox| !inbox.receives.iter().any(&mut waits))
    else {
        return Ok(None);
    };
    if let Some(Segment::Envelope(envelope)) = queued.segments.front() {
        let len = envelope.len.min(LARGEST_PULL);
        let mut bytes = state.pool.take(len)?;
        bytes.resize(len, 0);
        // SAFETY: the inbox keeps the bytes until the receive has ended, as it does before its endpoint goes.
        let buffer = unsafe { Buffer::flat(bytes.as_mut_ptr(), len) };
        return match receive(engine, id, buffer, len)? {
            Started::Done(completion) => completion.into_result().map(|_| Some((bytes, 0))),
            Started::Pending(receive) => {
                engine.state.requests.attach(receive.0, Waiter::Nobody);
                if let Some(inbox) = inbox(&mut engine.state, id) {
                    inbox.pulling = Some((receive.0, bytes));
                }
                Ok(None)
            }
        };
    }
    let Some(segment) = queued.segments.pop_front() else {
        return Ok(None);
    };
    state.budget.held -= segment.footprint();
    advance(state, id);
    Ok(match segment {
        Segment::Bytes { bytes, read } => Some((bytes, read)),
        Segment::Envelope(_) => None,
    })
}

/// Receives at least one multiple of `unit` bytes. What has arrived can be read after a failure too.
pub(crate) fn receive(
    engine: &mut Engine,
    id: Handle,
    buffer: Buffer,
    unit: usize,
) -> Result<Started> {
    let state = &mut engine.state;
    let endpoint = state
        .endpoints
        .slots
        .get(id)
        .filter(|endpoint| !endpoint.closing)
        .ok_or_else(closed)?;
    let (pair, silent) = (endpoint.pair, endpoint.inbox.is_none());
    if buffer.is_empty() {
        return Ok(Started::done(0, 0));
    }
    state.requests.reserve()?;
    let receive = state.adopt(
        id,
        Request::new(
            Op::StreamReceive {
                unit: unit.max(1),
                pulling: false,
            },
            buffer,
        ),
    );
    if let Some(inbox) = inbox(state, id) {
        inbox.receives.push_back(receive);
    }
    advance(state, id);
    engine.answer(pair);
    if silent {
        connect::greet(engine, id);
    }
    Ok(engine.state.requests.started(receive))
}

/// Fails every receive of an endpoint that is closing.
pub(crate) fn end_receives(state: &mut State, id: Handle, cause: &Error) {
    let inbox = state
        .endpoints
        .slots
        .get_mut(id)
        .and_then(|endpoint| endpoint.inbox.as_mut());
    for receive in inbox
        .map(|inbox| std::mem::take(&mut inbox.receives))
        .unwrap_or_default()
    {
        state.abort(receive, cause.clone());
    }
    discard(state, id);
}

/// Drops what nobody will read, and fails the sends that wait for that.
pub(crate) fn discard(state: &mut State, id: Handle) {
    state.readable.remove(&id.to_bits());
    let inbox = state
        .endpoints
        .slots
        .get_mut(id)
        .and_then(|endpoint| endpoint.inbox.as_mut());
    for segment in inbox
        .map(|inbox| std::mem::take(&mut inbox.segments))
        .unwrap_or_default()
    {
        if let Segment::Envelope(envelope) = &segment {
            state.pairs.post(
                envelope.pair,
                Control::fail(envelope.token, ErrorKind::PeerFailed),
            );
        }
        retire(state, segment);
    }
}
