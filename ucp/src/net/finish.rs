//! How a request ends: its last hold is released, or it is aborted, given up or cancelled.

use super::deferred::Deferred;
use super::{Endpoint, Net, Notice};
use crate::memory::buffer::Buffer;
use crate::plan::Operation;
use crate::request::{
    EndpointId, Listener, Offer, Op, OperationId, Outcome, PeerId, Request, RequestId, Stage,
    Started, canceled,
};
use crate::wire::Frame;
use std::time::Instant;
use ucs::{Error, Result, View};

impl Net {
    /// Releases one hold of an active request.
    #[inline(always)]
    pub fn release(&mut self, id: RequestId) {
        if let Some(request) = self.requests.active(id) {
            request.holds -= 1;
            if request.holds == 0 {
                self.finish(id);
            }
        }
    }

    /// [`Net::release`] for a piece of an access. After its last, a get that notifies takes one more step.
    pub fn release_piece(&mut self, id: RequestId) {
        match self.requests.active(id) {
            Some(&mut Request {
                op: Op::Blocks(ref batch),
                holds: 1,
                endpoint,
                ..
            }) if batch.operation == Operation::Get && batch.blocks.notify.is_some() => {
                self.repeat(endpoint, id)
            }
            _ => self.release(id),
        }
    }

    /// Gives a request's cell its outcome, and lets the request go on with nobody to hear of it.
    pub fn dismiss(&mut self, id: RequestId, outcome: Outcome) {
        if let Some(request) = self.requests.active(id)
            && let Listener::Cell(cell) = std::mem::replace(&mut request.listener, Listener::Nobody)
        {
            self.unreported = 1;
            // SAFETY: the request was given the cell, and has it no more.
            unsafe { self.notifier.complete(cell, outcome) };
        }
    }

    /// [`Net::finish`] for a request that owns nothing and holds nothing back, if only its cell has
    /// to hear of that. `last` gives the outcome's length and value, or may still decline. It calls nothing else.
    #[inline(always)]
    pub(super) fn attempt_finish(
        &mut self,
        id: RequestId,
        last: impl FnOnce(&Request, &mut Endpoint) -> Option<(usize, u64)>,
    ) -> Option<()> {
        let request = self.requests.active(id)?;
        let Listener::Cell(cell) = request.listener else {
            return None;
        };
        let endpoint = self.endpoints.slots.get_mut(request.endpoint.0);
        let endpoint =
            endpoint.filter(|endpoint| endpoint.holders.owned && !endpoint.is_closing())?;
        // SAFETY: a cell is valid until its status is published.
        let is_ready = self.notifier.is_ready_for(unsafe { cell.as_ref() });
        is_ready.then_some(())?;
        let (length, value) = last(request, endpoint)?;
        self.endpoints
            .request_links
            .unlink(&mut endpoint.requests, id.0);
        self.requests.forget(id);
        // SAFETY: the request was given the cell, and is gone.
        unsafe { self.notifier.succeed(cell, length, value) };
        Some(())
    }

    /// Takes the answer to a get that is all in one frame, if only its cell has to hear of that.
    #[inline(always)]
    pub fn attempt_answer(&mut self, peer: PeerId, token: u64, body: View<'_>) -> Option<()> {
        let (id, request) = self.requests.named(peer, token)?;
        let &mut Request {
            op: Op::Receiving,
            awaited: true,
            holds: 1,
            moved: 0,
            ..
        } = request
        else {
            return None;
        };
        let (operation, protocol) = request.tally.kind?;
        self.attempt_finish(
            id,
            #[inline(always)]
            |request, endpoint| {
                let into = request.buffer.as_flat();
                into.filter(|into| into.len() == body.len())?
                    .copy_from(body);
                endpoint.order.answered();
                Some((body.len(), 0))
            },
        )?;
        self.tools.counters.fragment(operation, protocol);
        Some(())
    }

    /// Ends a request that nothing uses any more, undoes what counted it, and tells its listener.
    pub fn finish(&mut self, id: RequestId) {
        let Some(request) = self.requests.unfinished(id) else {
            return;
        };
        if request.staged.is_some() {
            if self.tools.helping {
                request.stage = Stage::Draining;
                return self.deferred.push(Deferred::Request(id));
            }
            self.tools.unpack_staged(request);
        }
        if let (true, Some(board)) = (request.on_board, &self.tools.board) {
            board.revoke(id.token());
        }
        let (owner, peer, listener) = (request.endpoint, request.peer, request.listener);
        request.registration = None;
        if request.on_peer
            && let Some(peer) = self.peers.slots.get_mut(peer.0)
        {
            self.peers.request_links.unlink(&mut peer.requests, id.0);
        }
        let mut concerns_endpoint = false;
        if let Some(endpoint) = self.endpoints.slots.get_mut(owner.0) {
            self.endpoints
                .request_links
                .unlink(&mut endpoint.requests, id.0);
            let failed = endpoint.failure().is_some();
            endpoint.order.finish(request, failed);
            let may_go = endpoint.is_closing() || !endpoint.holders.owned;
            concerns_endpoint = endpoint.lift(id) || (may_go && endpoint.requests.is_empty());
        }
        let (mut read, mut parting) = (None, false);
        if !matches!(request.op, Op::Receiving | Op::Waiting) {
            match std::mem::replace(&mut request.op, Op::Waiting) {
                Op::Reading { offer, .. } => read = Some(offer),
                Op::Parting => parting = true,
                Op::Active { tail, .. } => self.tools.pool.give(tail),
                _ => {}
            }
        }
        if listener == Listener::Starter {
            request.stage = Stage::Finished;
        } else {
            let outcome = std::mem::take(&mut request.outcome);
            self.requests.forget(id);
            match listener {
                Listener::Cell(cell) => {
                    self.unreported = 1;
                    // SAFETY: the request was given the cell, and finishes only once.
                    unsafe { self.notifier.complete(cell, outcome) };
                }
                Listener::Group(group) => self.leave_group(group, outcome.error),
                Listener::Message(message) => {
                    self.notices
                        .push_back(Notice::Fetched(message, outcome.error.is_none()));
                }
                Listener::Starter | Listener::Nobody => {}
            }
        }
        if let Some(offer) = read {
            self.let_go(peer, offer);
        }
        if parting {
            self.part(owner);
        }
        if concerns_endpoint {
            self.schedule(owner);
            self.review(owner);
        }
    }

    /// Releases a request from waiting for the peer's word, once.
    pub fn acknowledged(&mut self, peer: PeerId, token: u64) {
        let Some((id, request)) = self.requests.named(peer, token) else {
            return;
        };
        match &mut request.op {
            Op::Flush(flush) if flush.unanswered => flush.unanswered = false,
            Op::Offered(Offer::Sync) => request.op = Op::Waiting,
            _ => return,
        }
        self.release(id);
    }

    /// Completes the peer's send `offer`: nothing more of it is wanted.
    pub fn let_go(&mut self, id: PeerId, offer: u64) {
        if let Some(peer) = self.peers.get_mut(id) {
            peer.served.remove(&offer);
        }
        self.peers.tell(id, Frame::nothing_more(offer));
    }

    /// Fails a request: at once, or as soon as no device uses its buffer.
    #[cold]
    pub fn abort(&mut self, id: RequestId, cause: Error) {
        let Some(request) = self.requests.active(id) else {
            return;
        };
        (request.outcome.error, request.stage) = (Some(cause), Stage::Draining);
        let (owner, peer, mut revoke) = (request.endpoint, request.peer, None);
        match request.op {
            Op::Offered(Offer::Sync | Offer::Message | Offer::SyncMessage) => {
                let (offer, asks) = (id.token(), false);
                self.peers.tell(peer, Frame::Revoke { offer, asks });
                // A receiver that has seen a later message must know not to read with the dead key.
                if request.registered().is_some() {
                    revoke = Some(Request::new(Op::Revoke(offer), Buffer::EMPTY));
                    // One that has yet to hear of this must not read what the buffer holds next.
                    self.tools.registrar.forget(&request.buffer);
                }
            }
            Op::StreamReceive { .. } => request.outcome.length = request.moved,
            _ if self
                .peers
                .get(peer)
                .is_some_and(|peer| peer.turns.fragmenting == Some(id)) =>
            {
                self.peers.tell(peer, Frame::Abort {});
            }
            _ => {}
        }
        if request.pinned == 0 {
            self.finish(id);
        } else {
            let deadline = Instant::now() + self.context.settings().peer_timeout;
            self.closes.draining.push_back((id, deadline));
        }
        if let (Some(revoke), Ok(_)) = (revoke, self.endpoints.usable(owner)) {
            let listener = Listener::Nobody;
            let revoke = self.adopt(owner, || Request { listener, ..revoke });
            self.enqueue(owner, revoke);
        }
        // What stood behind it may not need the room or the credit that it waited for.
        if let Some(endpoint) = self.endpoints.get_mut(owner) {
            endpoint.in_line &= endpoint.first() != Some(id);
        }
        self.schedule(owner);
    }

    /// Fails a request whose buffer no device uses any more.
    pub(super) fn end(&mut self, id: RequestId, cause: &Error) {
        self.abort(id, cause.clone());
        self.finish(id);
    }

    /// Fails a request. If part of it has left and the peer cannot tell, its endpoint fails with it:
    /// always for a stream, and for the others when `strict`. A close goes on by force.
    #[cold]
    pub fn give_up(&mut self, id: RequestId, cause: Error, strict: bool) {
        let Some(request) = self.requests.active(id) else {
            return;
        };
        if let Op::Close { endpoint, .. } = request.op {
            request.outcome.error = Some(cause.clone());
            return self.fail_endpoint(endpoint, &cause);
        }
        let harmless = matches!(request.op, Op::Flush(_) | Op::StreamReceive { .. });
        let torn = request.started && (request.is_stream() || (strict && !harmless));
        let owner = request.endpoint;
        self.abort(id, cause.clone());
        if torn {
            self.fail_endpoint(owner, &cause);
        }
    }

    /// Cancels a request of which nothing has left or arrived. A stream receive that has some bytes
    /// completes with them, and any other goes on.
    pub fn cancel(&mut self, id: RequestId) {
        let Some(request) = self.requests.active(id) else {
            return;
        };
        match request.op {
            Op::StreamReceive { pulling: false, .. } if request.moved > 0 => {
                request.outcome.length = request.moved;
                self.finish(id);
            }
            Op::StreamReceive { pulling: false, .. } => self.abort(id, canceled()),
            // Only a request that waits in an endpoint's queue has an endpoint and has not started.
            _ if request.endpoint != EndpointId::NONE && !request.started => {
                self.abort(id, canceled())
            }
            _ => {}
        }
    }

    /// Cancels a send that waits at its receiver, unless that has begun to take it. If a
    /// device serves the data only the receiver knows that, and the send ends on its word.
    pub fn withdraw(&mut self, id: RequestId) {
        let Some(request) = self.requests.active(id) else {
            return;
        };
        match request.op {
            Op::Offered(_) if request.registered().is_some() => {
                let question = Frame::Revoke {
                    offer: id.token(),
                    asks: true,
                };
                self.peers.tell(request.peer, question);
            }
            Op::Offered(_) if request.moved == 0 => {
                let board = self.tools.board.as_ref().filter(|_| request.on_board);
                if board.is_none_or(|board| board.withdraw(id.token())) {
                    self.give_up(id, canceled(), false);
                }
            }
            _ => {}
        }
    }

    /// A request that stands for those that [join](Net::join) it. It has one hold for its maker.
    pub fn group(&mut self) -> Result<RequestId> {
        self.check_open()?;
        self.requests.reserve()?;
        Ok(self
            .requests
            .insert(|| Request::new(Op::Waiting, Buffer::EMPTY)))
    }

    /// Makes an operation that has just begun part of a group, and says whether that has no error yet.
    pub fn join(&mut self, group: RequestId, member: Started) -> bool {
        if let Some(whole) = self.requests.active(group) {
            whole.holds += 1;
        }
        match member {
            Started::Pending(OperationId::Request(id))
                if self.listen(id, Listener::Group(group)) => {}
            Started::Pending(_) => self.leave_group(group, None),
            Started::Done(outcome) => self.leave_group(group, outcome.error),
        }
        self.requests
            .active(group)
            .is_some_and(|whole| whole.outcome.error.is_none())
    }

    fn leave_group(&mut self, group: RequestId, error: Option<Error>) {
        if let Some(whole) = self.requests.active(group) {
            whole.outcome.error = whole.outcome.error.take().or(error);
            self.release(group);
        }
    }

    /// Changes who hears of a request's end, and says whether that is still to come.
    #[inline(always)]
    pub fn listen(&mut self, id: RequestId, listener: Listener) -> bool {
        let request = self.requests.unfinished(id);
        request.map(|request| request.listener = listener).is_some()
    }
}
