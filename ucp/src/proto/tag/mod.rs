//! Tagged messages. A message meets the oldest receive that it fits, and a receive the oldest message.
//!
//! A posted receive has no request. It gets one only if its message comes in pieces or by rendezvous.

mod deposit;
mod posted;
mod returned;
pub(crate) mod send;
mod unexpected;

use crate::memory::buffer::{Buffer, append};
use crate::net::allowance::ENVELOPE;
use crate::net::{LaneLink, Net, OVERHEAD, shut_down};
use crate::request::{Completion, Listener, Outcome, PeerId, ReceiveId, RequestId, out_of_memory};
use crate::transfer::eager::Reassembly;
use crate::transfer::landing;
use crate::transfer::rendezvous::{self, Envelope};
use crate::wire::Frame;
use posted::{Posted, Receive};
use std::ptr::NonNull;
use ucs::slab::Handle;
use ucs::{Error, Result, View, error};
use uct::Incoming;
pub(crate) use unexpected::Label;
use unexpected::{Message, Unexpected};

/// Names a message that waits for its receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MessageId(Handle);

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

/// Where the fragments of a message go.
#[derive(Clone, Copy)]
enum Place {
    Receive(RequestId),
    Unexpected(Handle),
}

impl Place {
    /// Stores what has arrived of `body`.
    #[inline(always)]
    fn fill(self, net: &mut Net, unexpected: &mut Unexpected, body: &mut impl Incoming) {
        match self {
            Self::Receive(id) => {
                let full = net.requests.active(id).is_none_or(|request| {
                    landing::absorb(request, body, &mut net.tools);
                    request.moved == request.until
                });
                if full {
                    body.discard();
                }
            }
            Self::Unexpected(id) => match unexpected.bytes(id) {
                Some(bytes) => drop(append(bytes, body)),
                None => body.discard(),
            },
        }
    }
}

#[cold]
fn gone() -> Error {
    error!(
        PeerFailed,
        "the message is gone: its sender failed, or it has been received"
    )
}

/// What a receive has made of a message that waited.
pub(crate) enum Taken {
    Whole(Outcome),
    /// The rest of it is under way.
    Partly(RequestId),
    /// Its data is yet to be fetched. This is its tag too.
    Envelope(Envelope, u64),
}

#[derive(Default)]
pub(crate) struct Tags {
    posted: Posted,
    unexpected: Unexpected,
    fragments: Reassembly<Place>,
}

impl Receive {
    fn listener(&self) -> Listener {
        self.cell.map_or(Listener::Nobody, Listener::Cell)
    }

    #[inline(always)]
    fn complete(self, net: &mut Net, outcome: Outcome) {
        if let Some(cell) = self.cell {
            // SAFETY: the receive was given the cell, and has left the posted ones for good.
            unsafe { net.notifier.complete(cell, outcome) };
        }
    }

    /// Takes a whole message that the helper may not unpack, with a request to keep it.
    #[cold]
    fn stage(self, net: &mut Net, peer: PeerId, tag: u64, body: View<'_>) {
        let id = landing::expect(net, peer, self.buffer, (body.len(), tag), self.listener());
        landing::absorb_arrived(net, id, body);
        net.release(id);
    }

    fn fail(self, net: &mut Net, cause: Error) {
        net.unreported = 1;
        self.complete(net, cause.into());
    }
}

impl Tags {
    /// The oldest waiting message that fits.
    #[inline(always)]
    pub fn find(&mut self, tag: u64, mask: u64) -> Option<MessageId> {
        self.unexpected.find(tag, mask).map(MessageId)
    }

    /// The same, with its label and length. With `claim` nothing finds it from then on.
    #[inline(always)]
    pub fn probe(&mut self, tag: u64, mask: u64, claim: bool) -> Option<(MessageId, Label, usize)> {
        let id = self.unexpected.find(tag, mask)?;
        if claim {
            self.unexpected.claim(id);
        }
        self.unexpected
            .describe(id)
            .map(|(label, len)| (MessageId(id), label, len))
    }

    /// Posts a receive if no message waits at all, and nothing has to grow.
    #[inline(always)]
    pub fn attempt_post(&mut self, tag: u64, mask: u64, buffer: Buffer) -> Option<ReceiveId> {
        self.unexpected
            .is_empty()
            .then(|| self.posted.post(tag, mask, buffer))?
    }

    /// Posts a receive for which no message waits.
    #[inline(always)]
    pub fn post(&mut self, net: &Net, tag: u64, mask: u64, buffer: Buffer) -> Result<ReceiveId> {
        loop {
            if let Some(id) = self.posted.post(tag, mask, buffer) {
                return Ok(id);
            }
            net.check_open()?;
            self.posted.grow().ok_or_else(out_of_memory)?;
        }
    }

    pub fn posted_count(&self) -> usize {
        self.posted.count()
    }

    /// Changes the cell of a receive from `old` to `new`, and says whether that is still posted.
    ///
    /// # Safety
    /// For this and the next: this worker gave the id.
    #[inline(always)]
    pub unsafe fn listen(
        &mut self,
        id: ReceiveId,
        old: Option<NonNull<Completion>>,
        new: Option<NonNull<Completion>>,
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.posted.get(id, old) }
            .map(|receive| receive.cell = new)
            .is_some()
    }

    /// Fails the receive of `cell`, if it is still posted.
    pub unsafe fn fail(&mut self, net: &mut Net, id: ReceiveId, cell: &Completion, cause: Error) {
        // SAFETY: the caller's promise.
        if let Some(receive) = unsafe { self.posted.withdraw(id, cell.into()) } {
            receive.fail(net, cause);
        }
    }

    /// Fails every posted receive.
    pub fn fail_all(&mut self, net: &mut Net, cause: &Error) {
        self.posted
            .clear()
            .into_iter()
            .for_each(|receive| receive.fail(net, cause.clone()));
    }

    #[inline(always)]
    fn keep(&mut self, net: &mut Net, label: Label, make: impl FnOnce() -> Message) -> Handle {
        let (id, message) = self.unexpected.push(label, make);
        net.budget.hold(message.footprint());
        id
    }

    #[inline(always)]
    fn remove(&mut self, net: &mut Net, id: Handle) -> Option<(Label, Message)> {
        let (label, message) = self.unexpected.remove(id)?;
        net.budget.free(message.footprint());
        if let Message::Envelope(envelope) = &message {
            net.hand_over(envelope.peer, ENVELOPE);
        }
        Some((label, message))
    }

    /// Receives a message if it is all here.
    #[inline(always)]
    pub fn take_whole(&mut self, net: &mut Net, id: MessageId, into: Buffer) -> Option<Outcome> {
        let (Label { tag, sender }, bytes, sync) = self.unexpected.remove_whole(id.0)?;
        net.budget.free(OVERHEAD + bytes.capacity());
        let outcome = landing::store(into, bytes[..].into(), tag, &mut net.tools.scratch);
        net.tools.pool.give(bytes);
        if let Some((peer, token)) = sync {
            net.peers.tell(peer, Frame::Ack { token });
        }
        Some(outcome.sent_by(sender))
    }

    /// Receives any other.
    pub fn take(&mut self, net: &mut Net, id: MessageId, into: Buffer) -> Result<Taken> {
        let (label, message) = self.remove(net, id.0).ok_or_else(gone)?;
        match message {
            Message::Envelope(envelope) => Ok(Taken::Envelope(envelope, label.tag)),
            Message::Deposit(deposit) => deposit::take(net, *deposit, into, label),
            Message::Eager {
                peer, bytes, total, ..
            } => {
                let taken = self.take_over(net, peer, &bytes, into, (total, label.tag));
                net.tools.pool.give(bytes);
                taken
            }
        }
    }

    /// A message that is not whole is the one under way from its peer: any other was withdrawn.
    #[inline(never)]
    fn take_over(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        start: &[u8],
        into: Buffer,
        message: (usize, u64),
    ) -> Result<Taken> {
        net.check_open()?;
        let place = self.fragments.place(peer).ok_or_else(shut_down)?;
        let id = landing::expect(net, peer, into, message, Listener::Starter);
        *place = Place::Receive(id);
        landing::absorb_arrived(net, id, start.into());
        Ok(Taken::Partly(id))
    }

    /// [`Tags::arrive`] for a few bytes that meet one of the oldest receives, or nothing. It calls nothing.
    #[inline(always)]
    pub fn attempt_arrival(
        &mut self,
        net: &mut Net,
        link: LaneLink,
        tag: u64,
        body: View<'_>,
    ) -> Option<bool> {
        let found = self.posted.find_near(tag)?;
        let &Receive { buffer, cell } = found.receive();
        let (into, cell) = (
            buffer.as_flat().filter(|into| body.len() <= into.len())?,
            cell?,
        );
        // SAFETY: a cell is valid until its status is published.
        let ready = net.notifier.is_ready_for(unsafe { cell.as_ref() });
        ready.then_some(())?;
        let sender = net.charge_plenty(net.peers.heard_on(link), body.len() + OVERHEAD)?;
        let more = found.remove();
        into.take(body.len()).copy_from(body);
        // SAFETY: the receive was given the cell, and has left the posted ones for good.
        unsafe {
            cell.as_ref().sender.set(sender.0);
            net.notifier.succeed(cell, body.len(), tag);
        }
        Some(more)
    }

    /// A message that is all in one frame. Says `false` if it has met the last posted receive.
    #[inline(always)]
    pub fn arrive(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        tag: u64,
        body: View<'_>,
        sync: Option<u64>,
    ) -> Result<bool> {
        let sender = net.charge(peer, body.len() + OVERHEAD)?;
        let Some(receive) = self.posted.take(tag) else {
            return self.keep_whole(net, peer, Label { tag, sender }, body, sync);
        };
        if net.tools.must_defer(&receive.buffer) {
            receive.stage(net, peer, tag, body);
        } else {
            let outcome = landing::store(receive.buffer, body, tag, &mut net.tools.scratch);
            receive.complete(net, outcome.sent_by(sender));
        }
        if let Some(token) = sync {
            net.peers.tell(peer, Frame::Ack { token });
        }
        Ok(!self.posted.is_empty())
    }

    #[inline(never)]
    fn keep_whole(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        label: Label,
        body: View<'_>,
        sync: Option<u64>,
    ) -> Result<bool> {
        self.unexpected.reserve(sync.is_some())?;
        let (bytes, total) = (net.tools.pool.take(body.len())?, body.len());
        let id = self.keep(net, label, || Message::Eager {
            peer,
            bytes,
            total,
            sync,
        });
        if let Some(bytes) = self.unexpected.bytes(id) {
            body.append_to(bytes);
        }
        Ok(true)
    }

    /// The start of a message in fragments, unless this is a further piece of that frame.
    pub fn arrive_first(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        tag: u64,
        total: usize,
    ) -> Result<()> {
        if self.fragments.place(peer).is_some() {
            return Ok(());
        }
        let sender = net.charge(peer, total.saturating_add(OVERHEAD))?;
        let place = match self.posted.take(tag) {
            Some(receive) => Place::Receive(landing::expect(
                net,
                peer,
                receive.buffer,
                (total, tag),
                receive.listener(),
            )),
            None => {
                self.unexpected.reserve(false)?;
                let (bytes, sync) = (net.tools.pool.take(total)?, None);
                Place::Unexpected(self.keep(net, Label { tag, sender }, || Message::Eager {
                    peer,
                    bytes,
                    total,
                    sync,
                }))
            }
        };
        self.fragments.begin(peer, place, total);
        Ok(())
    }

    /// The next bytes of the message under way.
    pub fn arrive_more(
        &mut self,
        net: &mut Net,
        peer: PeerId,
        body: &mut impl Incoming,
    ) -> Result<()> {
        let unexpected = &mut self.unexpected;
        let whole =
            (self.fragments).feed(peer, body, |place, body| place.fill(net, unexpected, body))?;
        if let Some(Place::Receive(id)) = whole {
            net.release(id);
        }
        Ok(())
    }

    pub fn arrive_envelope(&mut self, net: &mut Net, tag: u64, envelope: Envelope) -> Result<()> {
        envelope.note(net);
        match self.posted.take(tag) {
            Some(receive) => drop(rendezvous::receive(
                net,
                &envelope,
                receive.buffer,
                tag,
                receive.listener(),
            )),
            None => {
                self.unexpected.reserve(true)?;
                net.keep(envelope.peer, ENVELOPE);
                let sender = net.peers.worker(envelope.peer);
                self.keep(net, Label { tag, sender }, || Message::Envelope(envelope));
            }
        }
        Ok(())
    }

    /// The message under way will not be finished. A receive that has matched it fails.
    pub fn abort(&mut self, net: &mut Net, peer: PeerId, cause: &Error) {
        match self.fragments.abort(peer) {
            Some(Place::Receive(id)) => net.abort(id, cause.clone()),
            Some(Place::Unexpected(id)) => drop(self.remove(net, id)),
            None => {}
        }
    }

    /// Forgets the message that the peer calls `offer`, if it still waits for a receive.
    pub fn revoke(&mut self, net: &mut Net, peer: PeerId, offer: u64) {
        if let Some(id) = self.unexpected.offered(peer, offer) {
            self.remove(net, id);
        }
    }
}
