//! The calls that take what peers send: tagged messages, rendezvous data, streams and notifications.

use super::{
    Buffer, EndpointId, Envelope, Guard, MessageId, OperationId, Outcome, Precedence, Started,
};
use crate::proto::rma::Notification;
use crate::proto::tag::Label;
use crate::transfer::{landing, rendezvous};
use ucs::Result;

impl Guard<'_> {
    /// Receives the oldest message whose tag equals `tag` under `mask`.
    #[inline(always)]
    pub fn tag_receive(&self, tag: u64, mask: u64, into: Buffer) -> Started {
        self.begin(
            #[inline(always)]
            |core| core.tag_receive(tag, mask, into),
        )
    }

    /// [`Guard::tag_receive`] if no message waits and nothing has to grow, or nothing. It calls nothing.
    #[inline(always)]
    pub fn attempt_tag_receive(&self, tag: u64, mask: u64, into: Buffer) -> Option<OperationId> {
        let posted = self.visit(
            #[inline(always)]
            |core| core.tags.attempt_post(tag, mask, into),
        );
        posted?.map(OperationId::Receive)
    }

    /// The oldest waiting message that fits, with its tag and length. With `claim` only
    /// [`Guard::receive_claimed`] can take it from then on.
    #[inline(always)]
    pub fn tag_probe(&self, tag: u64, mask: u64, claim: bool) -> Option<(MessageId, u64, usize)> {
        let (id, label, len) = self.labelled_probe(tag, mask, claim)?;
        Some((id, label.tag, len))
    }

    #[inline(always)]
    pub(crate) fn labelled_probe(
        &self,
        tag: u64,
        mask: u64,
        claim: bool,
    ) -> Option<(MessageId, Label, usize)> {
        self.enter(
            #[inline(always)]
            |core| core.tags.probe(tag, mask, claim),
        )?
    }

    /// The precedence for a receive of `tag` under `mask` that is about to begin.
    #[inline(always)]
    pub(crate) fn precedence(&self, tag: u64, mask: u64) -> Precedence {
        (self.enter(|core| core.tags.precedence(tag, mask))).unwrap_or(Precedence::FIRST)
    }

    /// Gives back the tagged message that a receive has stored in its buffer, for the next.
    pub(crate) fn return_message(&self, stored: (Buffer, &Outcome), precedence: Precedence) {
        if stored.1.error.is_none() && !stored.0.has_callbacks() && self.check_usable().is_ok() {
            self.tell(|core| {
                let message = core.tags.take_back_whole(&mut core.net, stored, precedence);
                core.rematch(message);
            });
        }
    }

    /// The same for the bytes of a stream.
    pub(crate) fn return_bytes(&self, stored: (Buffer, &Outcome), endpoint: EndpointId) {
        if stored.1.length > 0 && !stored.0.has_callbacks() && self.check_usable().is_ok() {
            self.tell(|core| core.streams.take_back(&mut core.net, endpoint, stored));
        }
    }

    /// Receives a claimed message.
    #[inline(always)]
    pub fn receive_claimed(&self, message: MessageId, into: Buffer) -> Started {
        self.begin(
            #[inline(always)]
            |core| core.receive_message(message, into),
        )
    }

    /// Fetches the data of an active message's envelope, in its handler or later.
    pub fn am_receive(&self, envelope: &Envelope, into: Buffer) -> Started {
        self.request(|core| core.fetch(envelope, into, 0))
    }

    /// Stores bytes that are already here as a receive would, truncation included.
    pub fn store(&self, bytes: &[u8], into: Buffer) -> Started {
        self.begin(|core| {
            Started::Done(landing::store(
                into,
                bytes.into(),
                0,
                &mut core.net.tools.scratch,
            ))
        })
    }

    /// Lets the sender of an envelope complete without its data being fetched.
    pub fn am_decline(&self, envelope: &Envelope) {
        self.tell(|core| core.net.let_go(envelope.peer, envelope.offer));
    }

    /// Fails the sender of an envelope instead, with a status of the C ABI's.
    pub fn am_refuse(&self, envelope: &Envelope, status: i8) {
        self.tell(|core| rendezvous::refuse(&mut core.net, envelope, status));
    }

    /// Reads from the endpoint's stream, until the buffer is full or nothing more is there and a
    /// multiple of `unit` bytes has been read. A `unit` of the buffer's length waits for all.
    pub fn stream_receive(&self, endpoint: EndpointId, into: Buffer, unit: usize) -> Started {
        self.begin(|core| core.stream_receive(endpoint, into, unit))
    }

    /// The stream's next bytes without a copy, and the offset at which the unread ones start. Bytes
    /// that are still at the sender are asked for, and come in a later call.
    pub fn stream_take(&self, endpoint: EndpointId) -> Result<Option<(Vec<u8>, usize)>> {
        self.change(|core| core.streams.take(&mut core.net, endpoint))
    }

    /// How many unread bytes the stream has. Past the worker's cap some may still be at the sender,
    /// and a receive of those is pending for a round trip.
    pub fn stream_waiting(&self, endpoint: EndpointId) -> usize {
        self.enter(|core| core.streams.unread(endpoint))
            .unwrap_or(0)
    }

    /// The next endpoint after `after`, in a fixed order, that has unread stream data.
    pub fn next_readable(&self, after: Option<EndpointId>) -> Option<EndpointId> {
        self.enter(|core| core.streams.next_readable(after))?
    }

    /// The oldest notification, of all or from the peer and channel of one endpoint. Once that
    /// endpoint has failed and none is left, this is its error.
    pub fn notification(&self, from: Option<EndpointId>) -> Result<Option<Notification>> {
        self.ask(|core| {
            let taken = core.target.notification(&mut core.net, from);
            // No frame follows that would make anybody look at the peers that wait.
            if core.net.review_allowances(core.arrivals.backlog()) {
                core.settle();
            }
            if let (None, Some(endpoint)) = (taken, from) {
                core.net.endpoints.usable(endpoint)?;
                core.greet(endpoint);
            }
            Ok(taken)
        })
    }
}
