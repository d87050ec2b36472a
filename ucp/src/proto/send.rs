//! The sending side of tagged messages, active messages and streams: at once, in fragments, or as
//! an envelope.

use super::rendezvous::Envelope;
use super::{am, credit, stream, wire};
use crate::engine::endpoint::Endpoint;
use crate::engine::outlet::{self, Outlet, Step, Tools};
use crate::engine::request::{Op, Request, Started};
use crate::engine::{Engine, pending};
use crate::memory::buffer::Buffer;
use crate::{Operation, Protocol};
use ucs::slab::Handle;
use ucs::{Result, View};
use uct::{Header, Sent};

/// Whether a message waits for its receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// By its size and `UCX_RNDV_THRESH`.
    #[default]
    Auto,
    /// It travels at once.
    Eager,
    /// Only an envelope travels until the receiver asks for the data.
    Rendezvous,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Tag,
    /// It completes only once it has been received.
    SyncTag,
    Active(Delivery),
    Stream,
}

pub(crate) struct Message {
    pub class: Class,
    /// The tag, or an active message's label.
    pub word: u64,
    /// What follows the buffer's bytes: an active message's header, and before it any envelope.
    pub tail: Vec<u8>,
}

impl Message {
    pub fn is_stream(&self) -> bool {
        self.class == Class::Stream
    }
}

/// The fast path: one frame, as [`short`]. `cost` is in credit.
#[inline(always)]
pub(crate) fn immediate(
    engine: &mut Engine,
    id: Handle,
    operation: Operation,
    (kind, word): (u8, u64),
    body: View<'_>,
    cost: usize,
) -> Option<Sent> {
    let &Endpoint { gate, pair, .. } = engine.state.endpoints.slots.get(id)?;
    let sent = if body.len() < gate.short_below {
        short(engine, id, operation, (kind, word), body, cost)
    } else if body.len() < gate.send_below {
        let (mut out, tools, ..) = outlet::open(&mut engine.state, &mut engine.lanes, pair)?;
        let left = out.pair.credit.left.checked_sub(cost)?;
        let sent = out.copy(false, &Header::new(kind, [word]), body);
        if matches!(sent, Sent::Done | Sent::Later) {
            out.pair.credit.left = left;
            tools
                .counters
                .immediate(operation, Protocol::Bcopy, body.len());
        }
        sent
    } else {
        Sent::NoRoom
    };
    matches!(sent, Sent::Done | Sent::Later).then_some(sent)
}

/// The fastest path: a short frame. After [`Sent::Later`] the caller calls [`Engine::left_as`].
#[inline(always)]
pub(crate) fn short(
    engine: &mut Engine,
    id: Handle,
    operation: Operation,
    (kind, word): (u8, u64),
    body: View<'_>,
    cost: usize,
) -> Sent {
    let Engine { state, lanes, .. } = engine;
    let endpoint = state
        .endpoints
        .slots
        .get(id)
        .filter(|endpoint| body.len() < endpoint.gate.short_below);
    let Some(pair) = endpoint.and_then(|endpoint| state.pairs.slots.get_mut(endpoint.pair)) else {
        return Sent::NoRoom;
    };
    let Some(lane) = lanes
        .get_mut(pair.lane)
        .filter(|_| pair.credit.left >= cost)
    else {
        return Sent::NoRoom;
    };
    let sent = lane.send_word(pair.link, kind, word, body);
    pair.spoken = true;
    match sent {
        Sent::Done => {}
        Sent::Later => {
            state.pairs.gathering += usize::from(!std::mem::replace(&mut pair.gathered, true))
        }
        Sent::NoRoom | Sent::Invalid => return sent,
    }
    pair.credit.left -= cost;
    state
        .counters
        .immediate(operation, Protocol::Short, body.len());
    sent
}

#[inline(never)]
pub(crate) fn begin(
    engine: &mut Engine,
    endpoint: Handle,
    message: Message,
    buffer: Buffer,
) -> Result<Started> {
    if buffer.len() as u64 > wire::LENGTH {
        return Err(ucs::error!(
            InvalidInput,
            "the message has {} bytes; the most is {}",
            buffer.len(),
            wire::LENGTH
        ));
    }
    pending::submit(engine, endpoint, Request::new(Op::Send(message), buffer))
}

pub(crate) fn step(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    endpoint: &mut Endpoint,
    id: Handle,
    request: &mut Request,
) -> Result<Step> {
    let Op::Send(message) = &mut request.op else {
        return Ok(Step::Issued);
    };
    let (class, word, len) = (message.class, message.word, request.buffer.len());
    match class {
        Class::Stream => stream::step(out, tools, endpoint, id, request),
        Class::Active(delivery) => {
            if request.tally.is_none() {
                let large = delivery == Delivery::Auto && len >= out.plan.rendezvous_from;
                let protocol = if large || (delivery == Delivery::Rendezvous && len > 0) {
                    let envelope = Envelope::offer(
                        out,
                        tools,
                        id,
                        &request.buffer,
                        len,
                        &mut request.registration,
                    );
                    message
                        .tail
                        .splice(..0, envelope.as_flattened().iter().copied());
                    message.word |= am::RENDEZVOUS;
                    request.until = message.tail.len();
                    Protocol::Rendezvous
                } else {
                    request.until = len + message.tail.len();
                    out.plan.message.pick(request.until)
                };
                request.tally = Some((Operation::ActiveMessage, protocol));
            }
            eager(out, tools, id, request, 0)
        }
        Class::Tag | Class::SyncTag if request.started => eager(out, tools, id, request, 0),
        Class::Tag | Class::SyncTag => {
            let (cost, credit) = (len.saturating_add(credit::OVERHEAD), &out.pair.credit);
            let whole = len < out.plan.single_frame_below() && !request.buffer.has_callbacks();
            let chosen = request.tally == Some((Operation::Tag, Protocol::Rendezvous));
            if chosen
                || len >= out.plan.rendezvous_from
                || (class == Class::SyncTag && !whole)
                || (credit.left < cost && credit.refused)
            {
                request.tally = Some((Operation::Tag, Protocol::Rendezvous));
                let envelope = Envelope::offer(
                    out,
                    tools,
                    id,
                    &request.buffer,
                    len,
                    &mut request.registration,
                );
                return send_envelope(
                    out,
                    &Header::new(wire::TAG_ENVELOPE, [word]),
                    envelope.as_flattened(),
                    request,
                    false,
                );
            }
            if credit.left < cost {
                credit::ask(out.pair, cost);
                return Ok(Step::Stalled);
            }
            request.tally = Some((Operation::Tag, out.plan.message.pick(len)));
            eager(out, tools, id, request, cost)
        }
    }
}

/// Sends an envelope, and leaves the request waiting for its receiver.
pub(crate) fn send_envelope(
    out: &mut Outlet<'_>,
    header: &Header,
    envelope: &[u8],
    request: &mut Request,
    stream: bool,
) -> Result<Step> {
    if !out.control(header, envelope.into())? {
        return Ok(Step::NoRoom);
    }
    request.op = Op::Offered { stream };
    request.holds += 1;
    Ok(Step::Issued)
}

/// Sends the next frame of what travels at once: `until` bytes, of which the tail is the last.
fn eager(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    id: Handle,
    request: &mut Request,
    cost: usize,
) -> Result<Step> {
    let (Op::Send(message), Some((_, chosen))) = (&request.op, request.tally) else {
        return Ok(Step::Issued);
    };
    let (total, at) = (request.until, request.moved);
    let protocol = if chosen == Protocol::Rendezvous {
        Protocol::Bcopy
    } else {
        chosen
    };
    let (most, own) = (
        out.plan.frame_size(protocol, total),
        total - message.tail.len(),
    );
    let fits = total <= most && protocol != Protocol::Zcopy;
    let body = match request.buffer.as_flat() {
        _ if at >= own => View::from(&message.tail[at - own..]).take(most),
        Some(data) if fits && own < total => tools.scratch.join(data.view(), &message.tail),
        _ => request.buffer.read(at, most, id.to_bits(), tools.scratch)?,
    };
    let (whole, active) = (
        fits && body.len() == total,
        matches!(message.class, Class::Active(_)),
    );
    let header = match message.class {
        _ if request.started => Header::new(wire::MORE, []),
        Class::SyncTag => Header::new(wire::TAG_SYNC, [message.word, id.to_bits()]),
        _ if whole => Header::new(if active { wire::AM } else { wire::TAG }, [message.word]),
        _ if out.pair.fragmenting != Handle::NONE => return Ok(Step::Yield),
        _ => Header::new(
            if active {
                wire::AM_FIRST
            } else {
                wire::TAG_FIRST
            },
            [message.word, total as u64],
        ),
    };
    let offered = message.class == Class::SyncTag || chosen == Protocol::Rendezvous;
    let Some(sent) = out.data(protocol, &header, body)? else {
        return Ok(Step::NoRoom);
    };
    out.pair.credit.left -= cost;
    let last = tools.sent(request, sent);
    if !whole {
        out.pair.fragmenting = if last { Handle::NONE } else { id };
    }
    if !last {
        return Ok(Step::More);
    }
    if offered {
        if let Op::Send(message) = std::mem::replace(&mut request.op, Op::Offered { stream: false })
        {
            tools.pool.give(message.tail);
        }
        (request.moved, request.holds) = (0, request.holds + 1);
    } else {
        out.hold_until_written(id, request);
    }
    Ok(Step::Issued)
}
