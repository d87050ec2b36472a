//! Rendezvous: an envelope travels, and the data follows when the receiver has a place for it.
//! The receiver's device reads it where it can; otherwise the sender streams it in frames.
//!
//! A sender cannot see a device's read. So it asks before it cancels, and a receiver reads only
//! what has not been revoked: the bytes may have changed, and a dead key would end the link.

use super::rma::{Remote, Route};
use super::{atomic, device, stream, tag, wire};
use crate::Protocol;
use crate::engine::Engine;
use crate::engine::control::{Control, Outcome};
use crate::engine::outlet::{Outlet, Tools};
use crate::engine::pending::Flow;
use crate::engine::request::{Op, Request, Requests};
use crate::engine::state::State;
use crate::memory::buffer::{Buffer, Scratch};
use std::sync::Arc;
use ucs::memory::Rights;
use ucs::slab::Handle;
use ucs::{ErrorKind, Result, View, error};
use uct::{Header, Incoming, MAX_RAILS, MemoryKey, Registration};

/// Stands for data that is still at its sender.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub(crate) pair: Handle,
    pub(crate) token: u64,
    pub(crate) len: usize,
    /// Zero, unless the sender's device serves the data there.
    address: u64,
    rails: [u32; MAX_RAILS],
}

impl Envelope {
    /// The sender's request, the length, the address and the device's key.
    pub(crate) const WIRE_LEN: usize = 40;

    /// How many bytes wait.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The envelope for a request's last `len` bytes, registered if they are all of it.
    pub(crate) fn offer(
        out: &Outlet<'_>,
        tools: &Tools<'_>,
        id: Handle,
        buffer: &Buffer,
        len: usize,
        registration: &mut Option<Arc<dyn Registration>>,
    ) -> [[u8; 8]; 5] {
        if registration.is_none() && len == buffer.len() {
            *registration = device::register(tools.context, out.plan, buffer, false, Rights::READ);
        }
        let served = registration.as_ref().zip(buffer.as_flat());
        let (address, key) = served
            .map(|(registration, bytes)| (bytes.as_ptr().addr() as u64, registration.remote_key()))
            .unwrap_or_default();
        // With the shift in the address, an envelope still fits a slot.
        let [a, b, c, d] = key.rails.map(u64::from);
        wire::encode([
            id.to_bits(),
            len as u64,
            address.wrapping_add(key.shift),
            a | b << 32,
            c | d << 32,
        ])
    }

    pub(crate) fn read(pair: Handle, body: View<'_>) -> Result<Self> {
        let [token, len, address, low, high] = wire::decode(body);
        if body.len() != Self::WIRE_LEN || len > wire::LENGTH {
            return Err(wire::violation("a damaged envelope"));
        }
        let rails = [low, low >> 32, high, high >> 32].map(|value| value as u32);
        Ok(Self {
            pair,
            token,
            len: len as usize,
            address,
            rails,
        })
    }
}

/// Notes an envelope that has just arrived.
pub(crate) fn arrived(state: &mut State, envelope: &Envelope) {
    if envelope.address != 0
        && let Some(pair) = state.pairs.slots.get_mut(envelope.pair)
    {
        pair.served.insert(envelope.token, Handle::NONE);
    }
}

/// Before a device reads an envelope that has waited: takes what has arrived, which may revoke it.
pub(crate) fn catch_up(engine: &mut Engine, envelope: &Envelope) {
    if envelope.address != 0 {
        engine.hear(envelope.pair);
    }
}

/// The sender has given its message up or, if it `asks`, would like to.
pub(crate) fn revoke(state: &mut State, id: Handle, token: u64, asks: bool) {
    let Some(pair) = state.pairs.slots.get_mut(id) else {
        return;
    };
    if asks && pair.served.get(&token) != Some(&Handle::NONE) {
        return;
    }
    if let Some(reader) = pair.served.remove(&token) {
        state.abort(reader, wire::failure(wire::code(ErrorKind::Canceled)));
    }
    tag::revoke(state, id, token);
    if asks {
        state
            .pairs
            .post(id, Control::fail(token, ErrorKind::Canceled));
    }
}

/// Completes the sender's request: nothing more of it is wanted.
pub(crate) fn let_go(state: &mut State, pair: Handle, token: u64) {
    if let Some(pair) = state.pairs.list(pair) {
        pair.served.remove(&token);
        pair.control
            .push_back(Control::frame(wire::PULL, [token, 0, wire::LAST]));
    }
}

/// Has a request pull the envelope's next `len` bytes, and with `last` let its sender go.
pub(crate) fn pull(state: &mut State, id: Handle, envelope: &Envelope, len: usize, last: bool) {
    let Some(request) = state.requests.active(id) else {
        return;
    };
    let Some(pair) = state.pairs.list(envelope.pair) else {
        return state.abort(
            id,
            error!(PeerFailed, "the sender has gone, and its message with it"),
        );
    };
    (request.pair, request.until, request.started) = (envelope.pair, request.moved + len, true);
    let zcopy = state.plans[pair.lane].reply_protocol(len) == Protocol::Zcopy
        && !request.buffer.has_callbacks();
    let flags = if zcopy { wire::ZCOPY } else { 0 } | if last { wire::LAST } else { 0 };
    pair.control.push_back(Control::frame(
        wire::PULL,
        [envelope.token, id.to_bits(), len as u64 | flags],
    ));
}

/// Has a receive take a whole rendezvous, or as much as fits.
pub(crate) fn receive(state: &mut State, id: Handle, envelope: &Envelope) {
    let Some(request) = state.requests.active(id) else {
        return;
    };
    let len = request.expect(envelope.len);
    // One that has been revoked is pulled, which its sender refuses.
    let reads = envelope.address != 0
        && state
            .pairs
            .slots
            .get_mut(envelope.pair)
            .is_some_and(|pair| {
                let able = state.plans[pair.lane].native && !request.buffer.has_callbacks();
                let reads = pair.served.remove(&envelope.token).is_some() && able;
                pair.served.extend(reads.then_some((envelope.token, id)));
                reads
            });
    if len == 0 {
        let_go(state, envelope.pair, envelope.token);
        state.release(id);
    } else if reads {
        let remote = Remote {
            region: 0,
            address: envelope.address,
            route: Route::Device(MemoryKey {
                rails: envelope.rails,
                shift: 0,
            }),
        };
        (request.op, request.pair) = (
            Op::Reading {
                remote,
                token: envelope.token,
            },
            envelope.pair,
        );
        state.pairs.post(envelope.pair, Control::Read(id));
    } else {
        pull(state, id, envelope, len, true);
    }
}

/// What is left to send for one pull.
#[derive(Clone, Copy)]
pub(crate) struct Serve {
    request: Handle,
    to: u64,
    left: usize,
    flags: u64,
}

pub(crate) fn pulled(state: &mut State, pair: Handle, [token, to, flags]: [u64; 3]) {
    let left = (flags & wire::LENGTH) as usize;
    let offered = state
        .requests
        .named(pair, token)
        .filter(|(_, request)| matches!(request.op, Op::Offered { .. }));
    match offered {
        Some((id, request)) if left == 0 && flags & wire::LAST != 0 => {
            request.op = Op::Waiting;
            state.release(id);
        }
        _ if left == 0 => {}
        Some((request, _)) => state.pairs.post(
            pair,
            Control::Serve(Serve {
                request,
                to,
                left,
                flags,
            }),
        ),
        None => state
            .pairs
            .post(pair, Control::fail(to, ErrorKind::Canceled)),
    }
}

pub(crate) fn serve(
    out: &mut Outlet<'_>,
    tools: &mut Tools<'_>,
    requests: &mut Requests,
    mut serve: Serve,
) -> Result<Outcome> {
    let id = serve.request;
    let has_them = |request: &&mut Request| {
        matches!(request.op, Op::Offered { .. })
            && serve.left <= request.buffer.len() - request.moved
    };
    let Some(request) = requests.active(id).filter(has_them) else {
        return Ok(Outcome::Stays(
            Control::fail(serve.to, ErrorKind::Canceled),
            Flow::Moved,
        ));
    };
    let (protocol, most) = out.plan.answer(
        serve.flags & wire::ZCOPY != 0,
        (serve.flags & wire::LENGTH) as usize,
    );
    let body = match request.buffer.read(
        request.moved,
        most.min(serve.left),
        id.to_bits(),
        tools.scratch,
    ) {
        Ok(body) => body,
        Err(cause) => return Ok(Outcome::Fails(id, cause)),
    };
    let Some(sent) = out.data(protocol, &Header::new(wire::DATA, [serve.to]), body)? else {
        return Ok(Outcome::Stays(Control::Serve(serve), Flow::NoRoom));
    };
    tools.sent(request, sent);
    serve.left -= sent;
    Ok(match serve.left {
        1.. => Outcome::Stays(Control::Serve(serve), Flow::Moved),
        0 if serve.flags & wire::LAST == 0 => Outcome::Done,
        0 => {
            request.op = Op::Waiting;
            out.hold_until_written(id, request);
            Outcome::Releases(id)
        }
    })
}

/// Stores what has arrived of `body` up to the request's `until`. After a failed unpack the bytes
/// are still counted, so that the request ends with its error.
#[inline]
pub(crate) fn absorb(request: &mut Request, body: &mut dyn Incoming, scratch: &mut Scratch) {
    let (before, room) = (body.remaining(), request.until - request.moved);
    if let Err(cause) = request.buffer.fill(request.moved, room, body, scratch) {
        request.outcome.error = Some(cause);
        request.buffer = Buffer::EMPTY;
    }
    if request.buffer.is_empty() {
        body.discard();
    }
    request.moved += (before - body.remaining()).min(room);
}

/// The next bytes for a get, an atomic or a pull.
pub(crate) fn data(
    state: &mut State,
    pair: Handle,
    token: u64,
    body: &mut dyn Incoming,
) -> Result<()> {
    let Some((id, request)) = state.requests.named(pair, token) else {
        body.discard();
        return Ok(());
    };
    let in_bounds = body.remaining() <= request.until.saturating_sub(request.moved);
    match request.op {
        Op::Receiving | Op::StreamReceive { pulling: true, .. } if in_bounds => {
            absorb(request, body, &mut state.scratch);
            if let (0, Some((operation, protocol))) = (body.remaining(), request.tally) {
                state.counters.fragment(operation, protocol);
            }
            match request.op {
                _ if request.moved < request.until => {}
                Op::Receiving => state.release(id),
                _ => stream::pulled(state, id),
            }
        }
        Op::Atomic { .. } if request.awaited => {
            let mut old = [0; 32];
            body.read((&mut old[..]).into());
            body.discard();
            atomic::answered(request, old[..].into());
            state.release(id);
        }
        _ => return Err(wire::violation("data that nobody asked for")),
    }
    Ok(())
}
