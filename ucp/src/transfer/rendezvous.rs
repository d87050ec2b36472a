//! Rendezvous: an envelope travels, and the data follows when the receiver has a place for it.
//! The receiver's device reads it where it can, or on one host the receiver itself; otherwise the
//! sender streams it in frames.
//!
//! A sender cannot see a device's read. So it asks before it cancels, and a receiver reads only
//! what has not been revoked: the bytes may have changed, and a dead key would end the link.

use super::{landing, single_copy};
use crate::memory::MAX_LENGTH;
use crate::memory::buffer::Buffer;
use crate::net::allowance::ENVELOPE;
use crate::net::{Control, Flow, Net, Outlet, Reply, Served, Step, Tools, Turn};
use crate::plan::Protocol;
use crate::request::{Listener, Offer, Op, Path, PeerId, Remote, Request, RequestId, Requests};
use crate::wire::{self, Ask, Frame};
use ucs::memory::Rights;
use ucs::{Detail, ErrorKind, Result, View, error};
use uct::{MAX_RAILS, MemoryKey};

/// Stands for data that is still at its sender.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    pub(crate) peer: PeerId,
    pub(crate) offer: u64,
    pub(crate) len: usize,
    /// Zero, unless the data may be read there: through the sender's device, or as its board offers.
    address: u64,
    on_board: bool,
    rails: [u32; MAX_RAILS],
}

/// Beside the length: the data is offered on the sender's board.
const ON_BOARD: u64 = 1 << 63;

impl Envelope {
    /// The sender's request, the length, the address and the device's key.
    pub(crate) const WIRE_LEN: usize = 40;

    /// One whose data can only be pulled.
    pub(crate) fn plain(peer: PeerId, offer: u64, len: usize) -> Self {
        Self {
            peer,
            offer,
            len,
            address: 0,
            on_board: false,
            rails: [0; MAX_RAILS],
        }
    }

    /// How many bytes wait.
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether a device may read it.
    pub(crate) fn is_served(&self) -> bool {
        self.address != 0 && !self.on_board
    }

    /// The envelope for what is left of a request. Only a message may be read.
    pub(crate) fn write(turn: &mut Turn<'_>, offer: Offer) -> [[u8; 8]; 5] {
        if offer != Offer::Stream
            && let Some(address) = single_copy::offer(turn)
        {
            let len = turn.request.buffer.len() as u64;
            return wire::encode([turn.id.token(), len | ON_BOARD, address, 0, 0]);
        }
        let Turn {
            out,
            tools,
            request,
            id,
            ..
        } = turn;
        if offer != Offer::Stream && request.registration.is_none() {
            request.registration = Some(tools.registrar.buffer(
                out.plan,
                &request.buffer,
                false,
                Rights::READ,
            ));
        }
        let served = request.registered().zip(request.buffer.as_flat());
        let place = served
            .map(|(registration, bytes)| (bytes.as_ptr().addr() as u64, registration.remote_key()));
        let (address, key) = place.unwrap_or_default();
        let (len, [a, b, c, d]) = (
            request.buffer.len() - request.moved,
            key.rails.map(u64::from),
        );
        // With the shift in the address, an envelope still fits a slot.
        let address = address.wrapping_add(key.shift);
        wire::encode([id.token(), len as u64, address, a | b << 32, c | d << 32])
    }

    pub(crate) fn read(peer: PeerId, body: View<'_>) -> Result<Self> {
        let [offer, len, address, low, high] = wire::decode(body);
        let (on_board, len, rails) = (
            len & ON_BOARD != 0,
            (len & !ON_BOARD) as usize,
            [low, low >> 32, high, high >> 32].map(|key| key as u32),
        );
        if body.len() != Self::WIRE_LEN || len > MAX_LENGTH {
            return Err(wire::violation("a damaged envelope"));
        }
        Ok(Self {
            peer,
            offer,
            len,
            address,
            on_board,
            rails,
        })
    }

    /// Notes that it has just arrived.
    pub(crate) fn note(&self, net: &mut Net) {
        if let Some(peer) = net.peers.get_mut(self.peer).filter(|_| self.is_served()) {
            peer.served.insert(self.offer, None);
        }
    }
}

/// Sends an envelope as the body of `frame`.
pub(crate) fn send(turn: &mut Turn<'_>, frame: Frame, offer: Offer) -> Result<Step> {
    let envelope = Envelope::write(turn, offer);
    if let Some(wait) = (turn.out).paid(ENVELOPE, frame, envelope.as_flattened().into())? {
        return Ok(wait);
    }
    turn.request.offer(offer);
    Ok(Step::Issued)
}

pub(crate) fn send_revocation(turn: &mut Turn<'_>, offer: u64) -> Result<Step> {
    let sent = turn
        .out
        .control(Frame::Revoke { offer, asks: false }, View::EMPTY)?;
    Ok(if sent { Step::Issued } else { Step::NoRoom })
}

/// The sender has given its message up or, if it `asks`, would like to. Says whether that stands.
pub(crate) fn revoke(net: &mut Net, id: PeerId, offer: u64, asks: bool) -> bool {
    let unread = |served: Option<&Option<RequestId>>| served == Some(&None);
    let Some(peer) = net
        .peers
        .get_mut(id)
        .filter(|peer| !asks || unread(peer.served.get(&offer)))
    else {
        return false;
    };
    if let Some(Some(reader)) = peer.served.remove(&offer) {
        net.abort(reader, wire::failure(ErrorKind::Canceled));
    }
    if asks {
        net.peers.tell(id, refusal(offer));
    }
    true
}

fn refusal(token: u64) -> Frame {
    Frame::Fail {
        token,
        cause: ErrorKind::Canceled,
    }
}

/// Fails the send of an envelope with a status of the C ABI's.
pub(crate) fn refuse(net: &mut Net, envelope: &Envelope, status: i8) {
    let (offer, status) = (envelope.offer, status as u32);
    if let Some(peer) = net.peers.get_mut(envelope.peer) {
        peer.served.remove(&offer);
    }
    net.peers
        .tell(envelope.peer, Frame::Refuse { offer, status });
}

/// The receiver has done that to the send `offer`.
pub(crate) fn refused(net: &mut Net, peer: PeerId, offer: u64, status: i8) {
    if let Some((id, _)) = (net.requests.named(peer, offer)).filter(|(_, it)| has_envelope(it)) {
        let cause = error!(
            Rejected,
            "the peer's handler has refused the message with status {status}"
        );
        net.give_up(id, cause.with(Some(Detail::Refusal(status))), false);
    }
}

/// Has a request pull the envelope's next `len` bytes, and with `last` let its sender go.
pub(crate) fn pull(net: &mut Net, id: RequestId, envelope: &Envelope, len: usize, last: bool) {
    let Some(protocol) = net
        .peer_plan(envelope.peer)
        .map(|plan| plan.reply_protocol(len))
    else {
        return net.abort(
            id,
            error!(PeerFailed, "the sender has gone, and its message with it"),
        );
    };
    if let Some(request) = net.requests.active(id) {
        (request.peer, request.until, request.started) = (envelope.peer, request.moved + len, true);
        let zcopy = protocol == Protocol::Zcopy && !request.buffer.has_callbacks();
        let (offer, ask) = (envelope.offer, Ask { len, zcopy, last });
        net.peers.tell(
            envelope.peer,
            Frame::Pull {
                offer,
                token: id.token(),
                ask,
            },
        );
        net.await_peer(envelope.peer, id);
    }
}

/// Receives a whole rendezvous, or as much as fits, and reports `value` with it. This is the one
/// choice of how to fetch.
pub(crate) fn receive(
    net: &mut Net,
    envelope: &Envelope,
    into: Buffer,
    value: u64,
    listener: Listener,
) -> RequestId {
    let &Envelope {
        peer,
        offer,
        len,
        address,
        on_board,
        rails,
    } = envelope;
    let id = landing::expect(net, peer, into, (len, value), listener);
    let (len, plan) = (len.min(into.len()), net.peer_plan(peer));
    let by_device = plan.is_some_and(|plan| plan.native) && !into.has_callbacks();
    let by_copy =
        on_board && plan.is_some() && net.tools.board.is_some() && into.as_flat().is_some();
    // One that has been revoked is pulled, which its sender refuses.
    let served = net.peers.get_mut(peer).filter(|_| envelope.is_served());
    let served = served.map(|peer| &mut peer.served);
    let reader =
        served.and_then(|served| (served.remove(&offer).is_some() && by_device).then_some(served));
    let (path, entry) = match reader {
        _ if len == 0 => {
            net.let_go(peer, offer);
            net.release(id);
            return id;
        }
        Some(served) => {
            served.insert(offer, Some(id));
            (
                Path::Device(MemoryKey { rails, shift: 0 }),
                Control::Read(id),
            )
        }
        None if by_copy => (Path::Frames, Control::Copy(id)),
        None => {
            pull(net, id, envelope, len, true);
            return id;
        }
    };
    if let Some(request) = net.requests.active(id) {
        let remote = Remote {
            region: 0,
            address,
            path,
        };
        request.op = Op::Reading { remote, offer };
    }
    net.peers.post(peer, entry);
    id
}

fn has_envelope(request: &Request) -> bool {
    matches!(request.op, Op::Offered(offer) if offer != Offer::Sync)
}

/// The receiver's request `token` asks for the next bytes of the send `offer`.
pub(crate) fn pulled(net: &mut Net, peer: PeerId, offer: u64, token: u64, ask: Ask) {
    match net
        .requests
        .named(peer, offer)
        .filter(|(_, request)| has_envelope(request))
    {
        Some((id, request)) if ask.len == 0 && ask.last => {
            request.op = Op::Waiting;
            net.release(id);
        }
        _ if ask.len == 0 => {}
        Some((id, _)) => net
            .peers
            .post(peer, Control::Pull(id, Reply::new(token, ask))),
        None => net.peers.tell(peer, refusal(token)),
    }
}

/// Sends the next frame of what was pulled from the send `id`.
pub(crate) fn serve(
    out: &mut Outlet<'_>,
    tools: &mut Tools,
    requests: &mut Requests,
    id: RequestId,
    reply: &mut Reply,
) -> Result<Served> {
    let has_them = |request: &&mut Request| {
        has_envelope(request) && reply.left <= request.buffer.len() - request.moved
    };
    let Some(request) = requests.active(id).filter(has_them) else {
        return out
            .control(refusal(reply.token), View::EMPTY)
            .map(Served::once);
    };
    if tools.must_defer(&request.buffer) {
        return Ok(Served::Deferred);
    }
    let (protocol, most) = out.plan.answer(reply.ask.zcopy, reply.ask.len);
    let (frame, most) = (Frame::Data { token: reply.token }, most.min(reply.left));
    let mut sent = out.packed(frame, (request, id), most, tools);
    if sent.is_none() {
        sent = match (request.buffer).read(request.moved, most, id.token(), &mut tools.scratch) {
            Ok(body) => out.data(protocol, frame, body)?,
            Err(cause) => return Ok(Served::Fails(id, cause)),
        };
    }
    let Some(sent) = sent else {
        return Ok(Served::Stays(Flow::NoRoom));
    };
    tools.moved(request, sent);
    reply.left -= sent;
    Ok(match reply.left {
        1.. => Served::Stays(Flow::Moved),
        0 if !reply.ask.last => Served::Done,
        0 => {
            request.op = Op::Waiting;
            out.hold_until_written(id, request);
            Served::Releases(id)
        }
    })
}
