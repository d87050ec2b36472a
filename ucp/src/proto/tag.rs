//! The receiving side of tagged messages: posted receives, unexpected messages and probes.

use super::assembly::Place;
use super::credit::{self, OVERHEAD};
use super::rendezvous::{self, Envelope};
use super::{light, wire};
use crate::engine::Engine;
use crate::engine::control::Control;
use crate::engine::request::{Op, Request, Started, Waiter};
use crate::engine::state::State;
use crate::memory::buffer::Buffer;
use ucs::slab::Handle;
use ucs::{Result, View, error};

/// Names a message that a probe has claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(pub(crate) Handle);

impl MessageId {
    /// As a number, which is never all ones.
    pub fn to_bits(self) -> u64 {
        self.0.to_bits()
    }

    /// The id that gave `bits`. Any other number names no message.
    pub fn from_bits(bits: u64) -> Self {
        Self(Handle::from_bits(bits))
    }
}

/// A message that came before its receive.
pub(crate) enum Unexpected {
    /// `bytes` grows to `total`. `sync` is the sender's request, if it awaits the receive.
    Eager {
        pair: Handle,
        bytes: Vec<u8>,
        total: usize,
        sync: Option<u64>,
    },
    Envelope(Envelope),
}

impl Unexpected {
    pub fn bytes(&mut self) -> Option<&mut Vec<u8>> {
        match self {
            Self::Eager { bytes, .. } => Some(bytes),
            Self::Envelope(_) => None,
        }
    }

    pub fn total(&self) -> usize {
        match self {
            Self::Eager { total, .. } => *total,
            Self::Envelope(envelope) => envelope.len,
        }
    }

    fn footprint(&self) -> usize {
        OVERHEAD
            + if let Self::Eager { bytes, .. } = self {
                bytes.capacity()
            } else {
                0
            }
    }
}

#[inline(always)]
fn take_receive(state: &mut State, tag: u64) -> Option<Handle> {
    light::firm_up(state);
    state.tags.take_receive(tag)
}

fn keep(state: &mut State, tag: u64, message: Unexpected) -> Handle {
    state.budget.held += message.footprint();
    state.tags.store(tag, message)
}

fn take(state: &mut State, id: Handle) -> Option<(u64, Unexpected)> {
    let (tag, message) = state.tags.remove(id)?;
    state.budget.held -= message.footprint();
    Some((tag, message))
}

/// Forgets a message that will never be whole.
pub(crate) fn withdraw(state: &mut State, id: Handle) {
    take(state, id);
}

/// Forgets the message that the peer calls `token`, if it still waits for a receive.
pub(crate) fn revoke(state: &mut State, from: Handle, token: u64) {
    let named = state.tags.find_by(|_, message| match message {
        Unexpected::Eager { pair, sync, .. } => (*pair, *sync) == (from, Some(token)),
        Unexpected::Envelope(envelope) => (envelope.pair, envelope.token) == (from, token),
    });
    withdraw(state, named.unwrap_or(Handle::NONE));
}

/// The fast path of [`arrive`]: the oldest receive takes the message whole, and no credit is due.
/// It says whether it applied.
#[inline(always)]
pub(crate) fn arrive_expected(state: &mut State, pair: Handle, tag: u64, body: View<'_>) -> bool {
    let cost = body.len() + OVERHEAD;
    let credit = state.pairs.slots.get_mut(pair).map(|pair| &mut pair.credit);
    let (Some(credit), Some(id)) = (
        credit.filter(|credit| credit.has_plenty(cost)),
        state.tags.next_receive(tag),
    ) else {
        return false;
    };
    let fill = |request: &Request| request.buffer.store_whole(body);
    if !state.requests.succeed(id, (body.len(), tag), fill) {
        return false;
    }
    state.tags.pop_receive();
    credit.try_spend(cost)
}

/// The fast path of [`receive`]: no message waits, and nothing needs to grow.
#[inline(always)]
pub(crate) fn post(
    engine: &mut Engine,
    buffer: Buffer,
    tag: u64,
    mask: u64,
    waiter: impl FnOnce() -> Waiter,
) -> Option<Handle> {
    let state = &mut engine.state;
    if engine.lanes.is_empty()
        || !state.light.is_empty()
        || !state.tags.posts_quickly()
        || !state.requests.slots.has_spare()
    {
        return None;
    }
    let id = state.requests.slots.insert(Request::awaited_by(
        Op::Posted { tag, mask },
        buffer,
        waiter(),
    ));
    state.tags.post(tag, mask, id);
    Some(id)
}

/// A message that is all in one frame.
#[inline(always)]
pub(crate) fn arrive(
    state: &mut State,
    pair: Handle,
    tag: u64,
    body: View<'_>,
    sync: Option<u64>,
) -> Result<()> {
    if sync.is_none() && light::arrive::<true>(state, pair, tag, body) {
        return Ok(());
    }
    let refill = credit::spend(state, pair, body.len() + OVERHEAD)?;
    match take_receive(state, tag) {
        Some(id) => {
            if let Some(request) = state.requests.slots.get_mut(id) {
                request.outcome.value = tag;
                request.expect(body.len());
                if let Err(cause) = request.buffer.write(0, body, &mut state.scratch) {
                    request.outcome.error = Some(cause);
                }
            }
            state.requests.deliver(id);
            if let Some(token) = sync {
                state.pairs.post(pair, Control::frame(wire::ACK, [token]));
            }
        }
        None => keep_whole(state, pair, tag, body, sync)?,
    }
    if refill {
        credit::grant(state, pair, None);
    }
    Ok(())
}

#[inline(never)]
fn keep_whole(
    state: &mut State,
    pair: Handle,
    tag: u64,
    body: View<'_>,
    sync: Option<u64>,
) -> Result<()> {
    let mut bytes = state.pool.take(body.len())?;
    body.append_to(&mut bytes);
    keep(
        state,
        tag,
        Unexpected::Eager {
            pair,
            bytes,
            total: body.len(),
            sync,
        },
    );
    Ok(())
}

/// The start of a message in fragments. Returns where they go.
pub(crate) fn arrive_first(
    state: &mut State,
    pair: Handle,
    tag: u64,
    total: usize,
) -> Result<Place> {
    if let Some(id) = take_receive(state, tag) {
        if let Some(request) = state.requests.active(id) {
            request.outcome.value = tag;
            request.expect(total);
        }
        return Ok(Place::Receive(id));
    }
    let bytes = state.pool.take(total)?;
    Ok(Place::Unexpected(keep(
        state,
        tag,
        Unexpected::Eager {
            pair,
            bytes,
            total,
            sync: None,
        },
    )))
}

pub(crate) fn arrive_envelope(state: &mut State, tag: u64, envelope: Envelope) {
    rendezvous::arrived(state, &envelope);
    match take_receive(state, tag) {
        Some(id) => fetch(state, id, tag, &envelope),
        None => drop(keep(state, tag, Unexpected::Envelope(envelope))),
    }
}

fn fetch(state: &mut State, id: Handle, tag: u64, envelope: &Envelope) {
    if let Some(request) = state.requests.active(id) {
        request.outcome.value = tag;
    }
    rendezvous::receive(state, id, envelope);
}

#[inline(never)]
pub(crate) fn receive(engine: &mut Engine, buffer: Buffer, tag: u64, mask: u64) -> Result<Started> {
    if let Some(message) = engine.state.tags.find(tag, mask) {
        return receive_message(engine, message, buffer);
    }
    engine.check_open()?;
    let state = &mut engine.state;
    light::firm_up(state);
    state.requests.reserve()?;
    let id = state
        .requests
        .slots
        .insert(Request::new(Op::Posted { tag, mask }, buffer));
    state.tags.post(tag, mask, id);
    Ok(Started::Pending(crate::engine::request::RequestId(id)))
}

/// Receives a message that has arrived, or begun to.
#[inline(never)]
pub(crate) fn receive_message(
    engine: &mut Engine,
    message: Handle,
    buffer: Buffer,
) -> Result<Started> {
    let state = &mut engine.state;
    state.requests.reserve()?;
    let taken = take(state, message);
    let (tag, waiting) = taken.ok_or_else(|| {
        error!(
            PeerFailed,
            "the message is gone: its sender failed, or it has been received"
        )
    })?;
    let mut request = Request::new(Op::Receiving, buffer);
    let (pair, id) = match waiting {
        Unexpected::Envelope(envelope) => {
            let id = state.requests.slots.insert(request);
            rendezvous::catch_up(engine, &envelope);
            fetch(&mut engine.state, id, tag, &envelope);
            (envelope.pair, id)
        }
        Unexpected::Eager {
            pair,
            bytes,
            total,
            sync,
        } => {
            request.outcome.value = tag;
            request.moved = request.expect(total).min(bytes.len());
            if let Err(cause) = request
                .buffer
                .write(0, bytes[..].into(), &mut state.scratch)
            {
                (request.outcome.error, request.buffer) = (Some(cause), Buffer::EMPTY);
            }
            let whole = bytes.len() == total;
            state.pool.give(bytes);
            if let Some(token) = sync {
                state.pairs.post(pair, Control::frame(wire::ACK, [token]));
                engine.answer(pair);
            }
            if whole {
                return Ok(Started::Done(request.outcome));
            }
            let id = engine.state.requests.slots.insert(request);
            // A message that is not whole is the one under way: any other was withdrawn.
            if let Some(assembly) = engine
                .state
                .pairs
                .slots
                .get_mut(pair)
                .and_then(|pair| pair.assembly.as_mut())
            {
                assembly.place = Place::Receive(id);
            } else {
                engine.state.abort(
                    id,
                    error!(Closed, "the worker has ended with the message under way"),
                );
            }
            (pair, id)
        }
    };
    engine.answer(pair);
    Ok(engine.state.requests.started(id))
}
