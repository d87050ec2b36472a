//! Flush and fence. A flush goes through its endpoint's queue behind what it covers, asks the peer
//! and the device where they have unconfirmed work, and completes on their word. A fence is a flush
//! that holds the queue back, and is skipped while frames or a device's queue keep the order.

use super::endpoint::Since;
use super::{Endpoint, Net, Step, Turn};
use crate::memory::buffer::Buffer;
use crate::request::{EndpointId, Flush, FlushKind, Op, PeerId, Request, RequestId, Started};
use crate::wire::Frame;
use std::sync::atomic::{Ordering, fence};
use ucs::{Error, Result, View};
use uct::Token;

/// The second word of the token of a device's flush.
pub(crate) const FLUSHED: u64 = u64::MAX - 1;

/// Stores into mappings have taken effect once other CPUs see them. Nothing weaker keeps a get from
/// a mapping behind a put into one, either.
#[inline(always)]
pub(super) fn drain_stores() {
    fence(Ordering::SeqCst);
}

impl Net {
    /// Whether its lane has written all that it was given.
    #[inline(always)]
    pub(super) fn is_written(&self, endpoint: &Endpoint) -> bool {
        (self.peers.get(endpoint.peer())).is_some_and(|peer| !peer.gathered)
    }

    /// Whether a flush of the endpoint has nothing to wait for.
    #[inline(always)]
    fn is_settled(&self, endpoint: &Endpoint) -> bool {
        !endpoint.order.has_device_work()
            && !endpoint.order.has_frames()
            && endpoint.is_clear()
            && self.is_written(endpoint)
    }

    /// Flushes an endpoint if that has nothing to wait for or to report, and says whether it has.
    #[inline(always)]
    pub fn attempt_flush(&self, id: EndpointId) -> bool {
        let settled = self.endpoints.get(id).is_some_and(|endpoint| {
            let order = &endpoint.order;
            endpoint.gate().direct
                && !order.has_fault()
                && self.is_settled(endpoint)
                && !order.untried
        });
        settled.then(drain_stores).is_some()
    }

    /// Begins a flush. If the endpoint has failed, that error stands for any access that it lost.
    pub fn flush(&mut self, id: EndpointId) -> Result<RequestId> {
        if let Some(failed) = self.endpoints.mut_if(id, |e| e.failure().is_some()) {
            failed.order.take_fault();
        }
        let untried = self.endpoints.usable(id)?.order.is_untried();
        self.submit_flush(
            id,
            if untried {
                FlushKind::First
            } else {
                FlushKind::Plain
            },
        )
    }

    fn submit_flush(&mut self, id: EndpointId, kind: FlushKind) -> Result<RequestId> {
        let op = Op::Flush(Flush {
            kind,
            ..Flush::default()
        });
        self.submit(id, || Request::new(op, Buffer::EMPTY), step)
    }

    fn is_busy(&self, id: EndpointId) -> bool {
        let endpoint = self.endpoints.get(id);
        endpoint.is_some_and(|endpoint| endpoint.failure().is_none() && !self.is_settled(endpoint))
    }

    /// A flush that nobody waits for, of an endpoint that is about to close or as a fence.
    pub(super) fn flush_unheard(&mut self, id: EndpointId, kind: FlushKind) -> Result<()> {
        if self.is_busy(id) {
            let flush = self.submit_flush(id, kind)?;
            if let Started::Done(outcome) = self.requests.started(flush) {
                // It has ended in the call, and so has taken the report of a lost access with it.
                outcome.error.inspect(|lost| self.lose_access(id, lost));
            }
        }
        Ok(())
    }

    /// Flushes every endpoint. One that has failed counts only if it lost an access.
    pub fn flush_all(&mut self) -> Result<RequestId> {
        drain_stores();
        let (group, mut index) = (self.group()?, 0);
        while let Some(id) = self.endpoints.used(Since::Flush, index) {
            let member = if self.is_busy(id) {
                index += 1;
                let flush = self.submit_flush(id, FlushKind::Plain);
                flush.map_or_else(Started::from, |flush| self.requests.started(flush))
            } else {
                self.endpoints.unmark(Since::Flush, index);
                let lost = self
                    .endpoints
                    .get_mut(id)
                    .and_then(|found| found.order.take_fault());
                lost.map_or(Started::DONE, Started::from)
            };
            self.join(group, member);
        }
        self.release(group);
        Ok(group)
    }

    /// Orders the endpoint's later puts, gets and atomics behind its earlier ones.
    pub fn fence(&mut self, id: EndpointId) -> Result<()> {
        drain_stores();
        self.fence_queue(id)
    }

    fn fence_queue(&mut self, id: EndpointId) -> Result<()> {
        let endpoint = self.endpoints.usable(id)?;
        if endpoint.is_clear() && !endpoint.order.can_be_overtaken() {
            endpoint.set_fence_open(endpoint.order.has_frames());
            return Ok(());
        }
        match endpoint.last().and_then(|last| self.requests.active(last)) {
            Some(Request {
                op: Op::Flush(flush),
                ..
            }) if flush.kind.holds_back() => Ok(()),
            _ => self.flush_unheard(id, FlushKind::Fence),
        }
    }

    /// Fences the endpoints that have been used since the last time.
    pub fn fence_all(&mut self) -> Result<()> {
        drain_stores();
        while let Some(id) = self.endpoints.used(Since::Fence, 0) {
            // An endpoint that has failed or gone has nothing to order.
            if self.endpoints.usable(id).is_ok() {
                self.fence_queue(id)?;
            }
            self.endpoints.unmark(Since::Fence, 0);
        }
        Ok(())
    }

    /// Before an access that does not go in frames: makes an open fence a real one.
    #[inline]
    pub fn enforce_fence(&mut self, id: EndpointId) -> Result<()> {
        let endpoint = self.endpoints.get_mut(id);
        if endpoint.is_some_and(|endpoint| endpoint.is_fence_open()) {
            self.flush_unheard(id, FlushKind::Barrier)?;
            self.endpoints.usable(id)?.set_fence_open(false);
        }
        Ok(())
    }

    /// Before an access on another link, which a fence that was left to the endpoint's own does not hold.
    pub fn leave_link(&mut self, id: EndpointId) -> Result<()> {
        let endpoint = self.endpoints.usable(id)?;
        match endpoint.is_clear() && endpoint.order.on_device().is_none() {
            true => Ok(()),
            false => self.flush_unheard(id, FlushKind::Barrier),
        }
    }

    fn lose_access(&mut self, id: EndpointId, cause: &Error) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.order.lose(cause);
        }
        self.endpoints.mark_used(id);
    }

    /// The peer has refused an access of its endpoint `number`, which expected no answer.
    pub fn faulted(&mut self, peer: PeerId, number: u32, cause: &Error) {
        if let Some(id) = self.find(peer, number) {
            self.lose_access(id, cause);
        }
    }
}

pub(crate) fn step(turn: &mut Turn<'_>) -> Result<Step> {
    let Turn {
        out,
        endpoint,
        request,
        id,
        ..
    } = turn;
    let Op::Flush(mut flush) = request.op else {
        return Ok(Step::Issued);
    };
    // A device may take a frame for a peer that it has never reached.
    let must_ask =
        endpoint.order.has_frames() || (flush.kind == FlushKind::First && out.plan.native);
    if flush.kind == FlushKind::Fence && !endpoint.order.has_frames() && out.fence() {
        return Ok(Step::Issued);
    } else if !request.awaited && must_ask {
        if !out.control(Frame::Flush { token: id.token() }, View::EMPTY)? {
            return Ok(Step::NoRoom);
        }
        flush.unanswered = true;
        (request.op, request.started) = (Op::Flush(flush), true);
        endpoint.order.asked(request);
    } else if flush.kind == FlushKind::First && !request.awaited {
        // A link takes a frame only once it is open. Nobody awaits the answer.
        let token = RequestId::NONE.token();
        if !out.control(Frame::Flush { token }, View::EMPTY)? {
            return Ok(Step::NoRoom);
        }
        (flush.kind, endpoint.order.untried) = (FlushKind::Plain, false);
        request.op = Op::Flush(flush);
    }
    if endpoint.order.has_device_work() {
        let device_posts = endpoint.order.on_device().unwrap_or(0);
        let Some(later) = out.flush(Token(id.token(), FLUSHED))? else {
            return Ok(Step::NoRoom);
        };
        request.op = Op::Flush(Flush {
            device_posts,
            ..flush
        });
        request.holds += u32::from(later);
    }
    if flush.kind.holds_back() {
        return Ok(Step::Barrier);
    }
    out.hold_until_written(*id, request);
    Ok(Step::Issued)
}
