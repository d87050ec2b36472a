//! Streams: ordered bytes between the two ends of an endpoint.

mod inbox;
pub(crate) mod send;

use crate::memory::buffer::Buffer;
use crate::net::{Net, OVERHEAD, closed};
use crate::request::{EndpointId, Outcome, PeerId, Request, RequestId};
use crate::transfer::rendezvous::Envelope;
use crate::wire;
use foldhash::HashMap;
use inbox::Inbox;
use std::collections::BTreeSet;
use ucs::slab::Handle;
use ucs::{Error, ErrorKind, Result};
use uct::Incoming;

/// The reading sides of a worker's streams.
#[derive(Default)]
pub(crate) struct Streams {
    inboxes: HashMap<EndpointId, Inbox>,
    /// The endpoints that have unread bytes, by their bits.
    readable: BTreeSet<u64>,
}

fn closed_by_peer() -> Error {
    wire::failure(ErrorKind::PeerFailed)
}

impl Streams {
    /// Changes an endpoint's inbox, and then moves what it holds into its receives. If nothing more
    /// will come, those left over fail.
    fn change<T>(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        change: impl FnOnce(&mut Inbox, &mut Net) -> T,
    ) -> T {
        let inbox = self.inboxes.entry(id).or_default();
        let was_readable = inbox.unread() > 0;
        let value = change(inbox, net);
        inbox.advance(net);
        let readable = inbox.unread() > 0;
        if let Some(endpoint) = net.endpoints.get(id).filter(|_| !readable)
            && let Some(cause) = (endpoint.failure().cloned())
                .or_else(|| endpoint.is_closed_by_peer().then(closed_by_peer))
        {
            inbox.dry_up(net, &cause);
        }
        if readable != was_readable {
            net.set_unread(id, readable);
            match readable {
                true => self.readable.insert(id.0.to_bits()),
                false => self.readable.remove(&id.0.to_bits()),
            };
        }
        value
    }

    /// How many unread bytes the endpoint's stream has.
    pub fn unread(&self, id: EndpointId) -> usize {
        self.inboxes.get(&id).map_or(0, Inbox::unread)
    }

    /// The next endpoint after `after`, in a fixed order, that has unread bytes.
    pub fn next_readable(&self, after: Option<EndpointId>) -> Option<EndpointId> {
        let from = after.map_or(0, |id| id.0.to_bits().saturating_add(1));
        let &bits = self.readable.range(from..).next()?;
        Some(EndpointId(Handle::from_bits(bits)))
    }

    /// Whether anything has come or been asked for on the endpoint's stream.
    pub fn is_used(&self, id: EndpointId) -> bool {
        self.inboxes.contains_key(&id)
    }

    /// Receives at least one multiple of `unit` bytes. What has arrived can be read after a failure too.
    pub fn receive(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        into: Buffer,
        unit: usize,
    ) -> Result<RequestId> {
        self.change(net, id, |inbox, net| {
            inbox.rewind(net, true);
            // Taking the start of an element would make the receive wait for its end.
            let into = match inbox.unread() / unit * unit {
                0 => into,
                whole => into.limited(whole),
            };
            inbox.post(net, id, into, unit)
        })
    }

    /// The stream's next bytes without a copy, and the offset at which the unread ones start.
    pub fn take(&mut self, net: &mut Net, id: EndpointId) -> Result<Option<(Vec<u8>, usize)>> {
        net.endpoints.get(id).ok_or_else(closed)?;
        match self.is_used(id) {
            true => self.change(net, id, |inbox, net| inbox.take(net, id)),
            false => Ok(None),
        }
    }

    pub fn arrive(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        number: u32,
        body: &mut impl Incoming,
    ) -> Result<()> {
        let before = body.remaining();
        // Nothing but bytes, which the cap bounds, makes an endpoint.
        let reader = (before > 0).then(|| net.stream_reader(peer, number));
        match reader.flatten() {
            Some(id) => self.change(net, id, |inbox, net| inbox.store(net, body))?,
            None => body.discard(),
        }
        let left = body.remaining();
        net.charge(peer, before - left + if left == 0 { OVERHEAD } else { 0 })
            .map(drop)
    }

    pub fn arrive_envelope(&mut self, net: &mut Net, number: u32, envelope: Envelope) {
        let reader = (envelope.len > 0).then(|| net.stream_reader(envelope.peer, number));
        match reader.flatten() {
            Some(id) => self.change(net, id, |inbox, net| inbox.store_envelope(net, envelope)),
            None => inbox::refuse(net, &envelope),
        }
    }

    /// The receive of the endpoint `id` has got all that it pulled.
    pub fn pulled(&mut self, net: &mut Net, id: EndpointId, receive: RequestId) {
        self.change(net, id, |inbox, net| inbox.pulled(net, receive));
    }

    /// Ends a receive that is pulling with what it has. The rest comes to its inbox.
    pub fn leave_pull(&mut self, net: &mut Net, receive: RequestId) {
        let request = net.requests.active(receive);
        if let Some(&mut Request { endpoint, .. }) = request.filter(|it| inbox::is_pulling(it)) {
            self.change(net, endpoint, |inbox, net| inbox.leave_pull(net, receive));
        }
    }

    /// Takes back the bytes that a receive has stored in `from`.
    pub fn take_back(
        &mut self,
        net: &mut Net,
        id: EndpointId,
        (from, outcome): (Buffer, &Outcome),
    ) {
        if !self.is_used(id) {
            return;
        }
        match net.tools.pool.take(outcome.length) {
            Ok(mut bytes) => {
                from.append_to(outcome.length, &mut bytes);
                self.change(net, id, |inbox, net| {
                    inbox.take_back(net, outcome.value, bytes)
                });
                net.unreported = 1;
            }
            // The reader could not tell that bytes are missing.
            Err(cause) => {
                self.end(net, id, &cause);
                net.fail_endpoint(id, &cause);
            }
        }
    }

    /// The writer has closed its end.
    pub fn writer_closed(&mut self, net: &mut Net, id: EndpointId) {
        if self.is_used(id) {
            self.change(net, id, |_, _| ());
        }
    }

    /// Nobody will read the endpoint's stream any more.
    pub fn end(&mut self, net: &mut Net, id: EndpointId, cause: &Error) {
        if let Some(inbox) = self.inboxes.remove(&id) {
            self.readable.remove(&id.0.to_bits());
            inbox.end(net, cause);
        }
    }
}
