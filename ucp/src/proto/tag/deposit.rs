//! Takes the data of an envelope that no receive has matched, so that its sender can close.

use super::{Label, Message, Place, Tags, Taken, gone};
use crate::memory::buffer::Buffer;
use crate::net::{Net, allowance::ENVELOPE};
use crate::request::{EndpointId, Listener, Op, PeerId, Request, RequestId};
use crate::transfer::landing;
use crate::transfer::rendezvous::{self, Envelope};
use ucs::Result;
use uct::Incoming;

impl Tags {
    /// Asks for the data of the peer's `offer`, if that still waits here and fits under the cap.
    #[cold]
    pub fn deposit(&mut self, net: &mut Net, peer: PeerId, offer: u64) -> Option<()> {
        let id = self.unexpected.offered(peer, offer)?;
        let message = self.unexpected.get_mut(id)?;
        let &mut Message::Envelope(envelope) = message else {
            return None;
        };
        (1..=net.budget.spare())
            .contains(&envelope.len)
            .then_some(())?;
        net.requests.reserve().ok()?;
        let bytes = net.tools.pool.take(envelope.len).ok()?;
        let request = net.adopt(EndpointId::NONE, || Request {
            peer,
            listener: Listener::Nobody,
            ..Request::new(Op::Deposit(id), Buffer::EMPTY)
        });
        net.budget.free(message.footprint());
        net.hand_over(peer, ENVELOPE);
        *message = Message::Deposit(Box::new((envelope, bytes, request)));
        net.budget.hold(message.footprint());
        net.peers.get_mut(peer)?.served.remove(&offer);
        rendezvous::pull(net, request, &envelope, envelope.len, true);
        Some(())
    }

    /// Frees what has come of the deposits that a failed peer will not finish. Their envelopes stay.
    pub fn abandon_deposits(&mut self, net: &mut Net, peer: PeerId) {
        for id in net.requests_on(peer) {
            if let Some(&mut Request {
                op: Op::Deposit(message),
                ..
            }) = net.requests.active(id)
                && let Some(message) = self.unexpected.get_mut(message)
                && let Message::Deposit(deposit) = &*message
            {
                net.budget.free(message.footprint());
                *message = Message::Envelope(deposit.0);
                net.keep(peer, ENVELOPE);
                net.budget.hold(message.footprint());
            }
        }
    }

    /// The next bytes for such a request.
    #[cold]
    pub fn fill_deposit(
        &mut self,
        net: &mut Net,
        id: RequestId,
        body: &mut impl Incoming,
    ) -> Result<()> {
        let (before, request) = (body.remaining(), net.requests.active(id));
        let request = request.filter(|it| before <= it.until - it.moved);
        let place = match request.map(|it| (&it.op, it.listener)) {
            Some((_, Listener::Group(receive))) => Place::Receive(receive),
            Some((&Op::Deposit(message), _)) => Place::Unexpected(message),
            _ => return Err(landing::unasked()),
        };
        place.fill(net, &mut self.unexpected, body);
        if let Some(request) = net.requests.active(id) {
            request.moved += before - body.remaining();
            if request.moved == request.until {
                net.release(id);
            }
        }
        Ok(())
    }
}

/// Receives a deposit. If part of it is still to come, the receive ends with the request that fetches that.
#[cold]
pub(super) fn take(
    net: &mut Net,
    (envelope, bytes, request): (Envelope, Vec<u8>, RequestId),
    into: Buffer,
    Label { tag, sender }: Label,
) -> Result<Taken> {
    if bytes.len() == envelope.len {
        let outcome = landing::store(into, bytes[..].into(), tag, &mut net.tools.scratch);
        net.tools.pool.give(bytes);
        return Ok(Taken::Whole(outcome.sent_by(sender)));
    }
    net.requests.active(request).ok_or_else(gone)?;
    let receive = landing::expect(
        net,
        envelope.peer,
        into,
        (envelope.len, tag),
        Listener::Starter,
    );
    landing::absorb_arrived(net, receive, bytes[..].into());
    net.listen(request, Listener::Group(receive));
    if let Some(heir) = net.requests.active(receive) {
        heir.op = Op::Inheriting(request);
    }
    net.tools.pool.give(bytes);
    Ok(Taken::Partly(receive))
}
