//! The attempt: sends an operation whole in the call that begins it, or does nothing. It looks at
//! the endpoint's gate once, and needs no request.

use super::allowance::{QUESTION, message_cost};
use super::peer::{LaneLink, Outbound};
use super::{Endpoint, Net, OVERHEAD};
use crate::memory::buffer::Buffer;
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Op, PeerId, Request, RequestId, Tally};
use crate::wire::Frame;
use std::cell::Cell;
use ucs::{Result, View};
use uct::{Header, Lane, Link, Sent};

/// What came of an attempt. It fits in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Attempt {
    /// The operation is complete, with this value.
    Done(u64),
    /// The lane has a copy, but has not written it.
    Gathered,
    /// Nothing has happened.
    Declined,
}

/// Sends a frame that fits `send.short` or `send.bcopy`, as `short` says.
#[inline(always)]
pub(super) fn send(
    lane: &mut dyn Lane,
    link: Link,
    short: bool,
    frame: Frame,
    body: View<'_>,
) -> Sent {
    match frame.header() {
        Header {
            count: 1,
            kind,
            words,
        } if short => lane.send_word(link, kind, words[0], body),
        header if short => lane.send_short(link, &header, body),
        header => lane.send_bcopy(link, &header, body),
    }
}

/// What a frame with `len` bytes is paid from, and how much.
#[inline(always)]
fn cost(out: &Outbound, operation: Operation, len: usize) -> (&Cell<usize>, usize) {
    match operation {
        Operation::Tag | Operation::Stream => (&out.credit, len + OVERHEAD),
        Operation::ActiveMessage => (&out.allowance, message_cost(len)),
        _ => (&out.credit, 0),
    }
}

impl From<Option<()>> for Attempt {
    #[inline(always)]
    fn from(done: Option<()>) -> Self {
        done.map_or(Self::Declined, |()| Self::Done(0))
    }
}

impl Net {
    /// Whether the endpoint may touch a mapping, or give work to a device, now.
    #[inline(always)]
    pub fn is_direct(&self, id: EndpointId) -> bool {
        matches!(self.endpoints.get(id), Some(endpoint) if endpoint.gate().direct)
    }

    /// Sends `body` in one frame. Unless the caller is `prompt`, it leaves what a device should read in place.
    #[inline(always)]
    pub fn attempt(
        &mut self,
        id: EndpointId,
        (operation, prompt): (Operation, bool),
        body: View<'_>,
        frame: impl FnOnce(&Endpoint) -> Frame,
    ) -> Attempt {
        let Some(gate) = self.endpoints.get(id).map(Endpoint::gate) else {
            return Attempt::Declined;
        };
        let whole = match operation {
            Operation::Put => &gate.put,
            _ => &gate.message,
        };
        match body.len() {
            len if len < whole.short_below => {
                self.send_whole(id, (operation, Protocol::Short), body, frame)
            }
            len if len < whole.lend_from || prompt && len < whole.below => {
                self.send_bcopy(id, operation, body, frame)
            }
            _ => Attempt::Declined,
        }
    }

    #[inline(never)]
    fn send_bcopy(
        &mut self,
        id: EndpointId,
        operation: Operation,
        body: View<'_>,
        frame: impl FnOnce(&Endpoint) -> Frame,
    ) -> Attempt {
        self.send_whole(id, (operation, Protocol::Bcopy), body, frame)
    }

    /// It books the frame first, so that nothing has to be kept across the lane's call.
    #[inline(always)]
    fn send_whole(
        &mut self,
        id: EndpointId,
        kind: (Operation, Protocol),
        body: View<'_>,
        frame: impl FnOnce(&Endpoint) -> Frame,
    ) -> Attempt {
        let Some(endpoint) = self.endpoints.get(id) else {
            return Attempt::Declined;
        };
        let out = endpoint.out();
        let (purse, cost) = cost(out, kind.0, body.len());
        let (Some(left), Some(lane)) =
            (purse.get().checked_sub(cost), self.lanes.get_mut(out.lane))
        else {
            return Attempt::Declined;
        };
        purse.set(left);
        out.spoken.set(true);
        self.tools.counters.immediate(kind.0, kind.1, body.len());
        self.attempted = (id, body.len());
        let short = kind.1 == Protocol::Short;
        match send(&mut **lane, out.link, short, frame(endpoint), body) {
            Sent::Done if kind.0 == Operation::Put => self.note_put(),
            Sent::Done => {}
            sent => return self.amend(kind, sent),
        }
        Attempt::Done(0)
    }

    #[inline(always)]
    fn note_put(&mut self) {
        let (id, _) = self.attempted;
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.order.sent_unconfirmed();
            if !endpoint.is_marked_used() {
                self.endpoints.mark_used(id);
            }
        }
    }

    /// The lane has only gathered the frame that was attempted, or has not taken it.
    #[inline(never)]
    fn amend(&mut self, (operation, protocol): (Operation, Protocol), sent: Sent) -> Attempt {
        let (id, len) = self.attempted;
        let peer = self.endpoints.get(id).map_or(PeerId::NONE, Endpoint::peer);
        let Some(peer) = self.peers.slots.get_mut(peer.0) else {
            return Attempt::Declined;
        };
        if peer.note(sent, &mut self.peers.gathering) != Sent::Later {
            let (purse, cost) = cost(&peer.out, operation, len);
            purse.update(|left| left + cost);
            self.tools.counters.retract(operation, protocol, len);
            return Attempt::Declined;
        } else if operation == Operation::Put {
            self.note_put();
        }
        Attempt::Gathered
    }

    /// Whether the endpoint's peer was not polling when this side last looked.
    #[inline(always)]
    pub fn is_peer_away(&self, id: EndpointId) -> bool {
        matches!(self.endpoints.get(id), Some(endpoint) if endpoint.out().away.get())
    }

    /// Sends the frame of a get whose answer is not zcopy, and makes the request that awaits that.
    #[inline(always)]
    pub fn attempt_question(
        &mut self,
        id: EndpointId,
        into: Buffer,
        frame: impl FnOnce(u64) -> Frame,
    ) -> Option<RequestId> {
        let endpoint = self.endpoints.get_mut(id)?;
        let token = self.requests.next_spare()?.token();
        // A frame of four words takes as much room as a put of one.
        let (out, len) = (endpoint.out(), into.len());
        (endpoint.gate().put.short_below > 8 && len < self.plans.get(out.lane)?.message.zcopy_from)
            .then_some(())?;
        let left = out.allowance.get().checked_sub(QUESTION)?;
        out.spoken.set(true);
        let lane = &mut **self.lanes.get_mut(out.lane)?;
        match send(lane, out.link, true, frame(token), View::EMPTY) {
            Sent::Done => {}
            Sent::Later => {
                let peer = self.peers.slots.get_mut(endpoint.peer().0)?;
                _ = peer.note(Sent::Later, &mut self.peers.gathering);
            }
            Sent::NoRoom | Sent::Invalid => return None,
        }
        endpoint.out().allowance.set(left);
        self.tools
            .counters
            .issued(Operation::Get, Protocol::Bcopy, len, false);
        endpoint.order.expect_answer();
        let tally = Tally {
            kind: Some((Operation::Get, Protocol::Bcopy)),
            ..Tally::default()
        };
        Some(self.adopt(
            id,
            #[inline(always)]
            || Request {
                started: true,
                awaited: true,
                tally,
                ..Request::new(Op::Receiving, into)
            },
        ))
    }

    /// The request of an attempt that was [gathered](Attempt::Gathered). It ends once the lane has
    /// written that.
    pub fn await_writing(&mut self, owner: EndpointId) -> Result<RequestId> {
        let peer = self.endpoints.usable(owner)?.peer();
        let started = || Request {
            started: true,
            ..Request::new(Op::Waiting, Buffer::EMPTY)
        };
        let id = self.adopt(owner, started);
        match self.peers.get_mut(peer).filter(|peer| peer.gathered) {
            Some(peer) => peer.unwritten.push(id),
            None => self.release(id),
        }
        Ok(id)
    }

    /// The lane has written all that it had gathered for this link.
    pub fn written(&mut self, link: LaneLink) {
        let id = self.peers.heard_on(link);
        let peer = self.peers.get_mut(id);
        let Some(peer) =
            peer.filter(|peer| (peer.out.lane, peer.out.link) == link && peer.gathered)
        else {
            return;
        };
        peer.gathered = false;
        let mut waiting = std::mem::take(&mut peer.unwritten);
        self.peers.gathering -= 1;
        waiting.drain(..).for_each(|request| self.release(request));
        if let Some(peer) = self.peers.get_mut(id) {
            peer.unwritten = waiting;
        }
    }
}
