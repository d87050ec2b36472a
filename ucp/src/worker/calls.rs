//! The calls from outside that concern more than one part of the core.

use super::Core;
use crate::memory::buffer::Buffer;
use crate::net::Notice;
use crate::proto::am::ActiveMessage;
use crate::proto::cm::ListenerId;
use crate::proto::tag::{MessageId, Taken};
use crate::request::{
    Completion, EndpointId, Listener, OperationId, Precedence, RequestId, Started, canceled,
};
use crate::transfer::rendezvous::{self, Envelope};
use std::ptr::NonNull;
use ucs::{Result, error};

/// What a notice means for the user's handlers.
pub(crate) enum Event {
    /// It holds the endpoint until that is released.
    Failed(EndpointId),
    Gone(EndpointId),
    Client(ListenerId),
    Message(ActiveMessage),
}

impl Core {
    /// Ends the call that made a request, and returns what became of that.
    #[inline(always)]
    pub(crate) fn started(&mut self, request: Result<RequestId>) -> Started {
        self.settle();
        request.map_or_else(Started::from, |id| self.net.requests.started(id))
    }

    /// Has an operation write its outcome to `cell`.
    ///
    /// # Safety
    /// This worker has just begun it.
    #[inline(always)]
    pub(crate) unsafe fn attach(&mut self, id: OperationId, cell: NonNull<Completion>) {
        match id {
            OperationId::Request(id) => _ = self.net.listen(id, Listener::Cell(cell)),
            // SAFETY: the caller's promise.
            OperationId::Receive(id) => _ = unsafe { self.tags.listen(id, None, Some(cell)) },
        }
    }

    /// Takes `cell` from its operation, and says whether that has yet to write it.
    ///
    /// # Safety
    /// For this and the next: the cell was attached to this worker's operation `id`.
    pub(crate) unsafe fn detach(&mut self, id: OperationId, cell: &Completion) -> bool {
        match id {
            OperationId::Request(id) => self.net.listen(id, Listener::Nobody),
            // SAFETY: the caller's promise.
            OperationId::Receive(id) => unsafe { self.tags.listen(id, Some(cell.into()), None) },
        }
    }

    pub(crate) unsafe fn cancel(&mut self, id: OperationId, cell: &Completion) {
        match id {
            OperationId::Request(id) => self.net.cancel(id),
            // SAFETY: the caller's promise.
            OperationId::Receive(id) => unsafe {
                self.tags.fail(&mut self.net, id, cell, canceled())
            },
        }
    }

    /// Receives the oldest message that fits, or posts a receive for the next.
    #[inline(always)]
    pub(crate) fn tag_receive(&mut self, tag: u64, mask: u64, into: Buffer) -> Started {
        if let Some(message) = self.tags.find(tag, mask) {
            return self.receive_message(message, into);
        }
        let posted = self.tags.post(&self.net, tag, mask, into);
        posted.map_or_else(Started::from, |id| {
            Started::Pending(OperationId::Receive(id))
        })
    }

    #[inline(always)]
    pub(crate) fn receive_message(&mut self, message: MessageId, into: Buffer) -> Started {
        let Some(outcome) = self.tags.take_whole(&mut self.net, message, into) else {
            return self.receive_rest(message, into);
        };
        self.settle();
        Started::Done(outcome)
    }

    #[inline(never)]
    fn receive_rest(&mut self, message: MessageId, into: Buffer) -> Started {
        let request = match self.tags.take(&mut self.net, message, into) {
            Ok(Taken::Whole(outcome)) => {
                self.settle();
                return Started::Done(outcome);
            }
            Ok(Taken::Partly(request)) => Ok(request),
            Ok(Taken::Envelope(envelope, tag)) => self.fetch(&envelope, into, tag),
            Err(cause) => Err(cause),
        };
        self.started(request)
    }

    /// Frees the buffer of a receive that is under way, and keeps the rest of its data for the next.
    /// A tagged one has a `precedence`.
    pub(crate) fn leave_receive(&mut self, id: RequestId, precedence: Option<Precedence>) {
        match precedence {
            Some(precedence) => {
                let message = self.tags.take_back(&mut self.net, id, precedence);
                self.rematch(message);
            }
            None => self.streams.leave_pull(&mut self.net, id),
        }
    }

    /// Hands a message that has been taken back to a receive that was posted meanwhile.
    pub(crate) fn rematch(&mut self, message: Option<MessageId>) {
        self.net.unreported = 1;
        let Some((message, (into, cell))) =
            message.and_then(|id| Some((id, self.tags.take_posted(id)?)))
        else {
            return;
        };
        // SAFETY: the receive was given the cell, and has left the posted ones for good.
        unsafe {
            match (self.receive_message(message, into), cell) {
                (Started::Done(outcome), Some(cell)) => self.net.notifier.complete(cell, outcome),
                (Started::Pending(id), Some(cell)) => {
                    self.attach(id, cell);
                    cell.as_ref().operation().set(Some(id));
                }
                (_, None) => {}
            }
        }
    }

    /// Receives the data of an envelope that has waited, and reports `value` with it.
    pub(crate) fn fetch(
        &mut self,
        envelope: &Envelope,
        into: Buffer,
        value: u64,
    ) -> Result<RequestId> {
        // Before a device reads, take what has arrived, which may revoke the envelope.
        if envelope.is_served() && self.poll_peer(envelope.peer) + self.tear_down() > 0 {
            self.net.unreported = 1;
        }
        self.net.requests.reserve()?;
        Ok(rendezvous::receive(
            &mut self.net,
            envelope,
            into,
            value,
            Listener::Starter,
        ))
    }

    /// Fetches the data of a rendezvous for a handler that takes only whole messages.
    pub(crate) fn fetch_whole(&mut self, message: ActiveMessage) {
        self.arrivals.fetches.add(&mut self.net, message);
    }

    pub(crate) fn stream_receive(&mut self, id: EndpointId, into: Buffer, unit: usize) -> Started {
        let silent = !self.streams.is_used(id);
        let request = match self.net.endpoints.unclosed(id) {
            Ok(_) if into.is_empty() => return Started::DONE,
            Ok(_) => self.streams.receive(&mut self.net, id, into, unit.max(1)),
            Err(cause) => return cause.into(),
        };
        self.settle();
        if silent {
            self.greet(id);
        }
        request.map_or_else(Started::from, |request| self.net.requests.started(request))
    }

    /// Lets the peer of an endpoint know, in the next turn, that this side waits on it.
    pub(crate) fn greet(&mut self, id: EndpointId) {
        if self.net.greet(id) {
            // A link that the peer has begun is taken before we dial.
            self.net.peers.take_last_posted();
            self.pacer.hurry();
            self.wake_sleeper();
        }
    }

    pub(crate) fn close(&mut self, id: EndpointId, force: bool) -> Result<RequestId> {
        let cause = error!(Canceled, "the endpoint was closed");
        let close = self.net.close(id, force.then_some(&cause))?;
        self.streams.end(&mut self.net, id, &cause);
        self.net.finish_closes(false);
        Ok(close)
    }

    /// Takes the oldest notice.
    pub(crate) fn next_event(&mut self) -> Option<Event> {
        match self.net.notices.pop_front()? {
            Notice::Failed(id) => {
                self.connections.abandon(id);
                Some(Event::Failed(id))
            }
            Notice::Gone(id) => {
                self.connections.abandon(id);
                self.streams.end(&mut self.net, id, &canceled());
                Some(Event::Gone(id))
            }
            Notice::Client(listener) => Some(Event::Client(ListenerId(listener))),
            Notice::Fetched(id, well) => (self.arrivals.fetches)
                .finish(&mut self.net, id, well)
                .map(Event::Message),
        }
    }
}
