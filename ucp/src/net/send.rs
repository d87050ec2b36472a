//! The attempt: sends an operation whole in the call that begins it, or does nothing. It looks at
//! the endpoint's gate once, and needs no request.

use super::peer::LaneLink;
use super::{Endpoint, Net};
use crate::memory::buffer::Buffer;
use crate::plan::{Operation, Protocol};
use crate::request::{EndpointId, Op, Request, RequestId};
use crate::wire::Frame;
use ucs::{Result, View};
use uct::{Header, Lane, Link, MemoryKey, Sent, Target};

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

    /// Sends `body` in one frame, for `cost` in credit.
    #[inline(always)]
    pub fn attempt(
        &mut self,
        id: EndpointId,
        operation: Operation,
        cost: usize,
        body: View<'_>,
        frame: impl FnOnce(&Endpoint) -> Frame,
    ) -> Attempt {
        let Some(gate) = self.endpoints.get(id).map(Endpoint::gate) else {
            return Attempt::Declined;
        };
        let whole = if operation == Operation::Put {
            &gate.put
        } else {
            &gate.message
        };
        match body.len() {
            len if len < whole.short_below => {
                self.send_whole(id, (operation, Protocol::Short), cost, body, frame)
            }
            len if len < whole.below => self.send_bcopy(id, operation, cost, body, frame),
            _ => Attempt::Declined,
        }
    }

    #[inline(never)]
    fn send_bcopy(
        &mut self,
        id: EndpointId,
        operation: Operation,
        cost: usize,
        body: View<'_>,
        frame: impl FnOnce(&Endpoint) -> Frame,
    ) -> Attempt {
        self.send_whole(id, (operation, Protocol::Bcopy), cost, body, frame)
    }

    #[inline(always)]
    fn send_whole(
        &mut self,
        id: EndpointId,
        (operation, protocol): (Operation, Protocol),
        cost: usize,
        body: View<'_>,
        frame: impl FnOnce(&Endpoint) -> Frame,
    ) -> Attempt {
        let Some(endpoint) = self.endpoints.slots.get_mut(id.0) else {
            return Attempt::Declined;
        };
        let peer = self.peers.slots.get_mut(endpoint.peer().0);
        let Some(peer) = peer.filter(|peer| peer.credit.left >= cost) else {
            return Attempt::Declined;
        };
        let Some(lane) = self.lanes.get_mut(peer.lane) else {
            return Attempt::Declined;
        };
        let short = protocol == Protocol::Short;
        let sent = send(&mut **lane, peer.link, short, frame(endpoint), body);
        match sent {
            Sent::Done => peer.spoken = true,
            Sent::Later => _ = peer.note(sent, &mut self.peers.gathering),
            Sent::NoRoom | Sent::Invalid => {
                peer.spoken = true;
                return Attempt::Declined;
            }
        }
        peer.credit.left -= cost;
        self.tools
            .counters
            .immediate(operation, protocol, body.len());
        if operation == Operation::Put {
            endpoint.order.sent_unconfirmed();
            if !endpoint.is_marked_used() {
                self.endpoints.mark_used(id);
            }
        }
        if sent == Sent::Done {
            Attempt::Done(0)
        } else {
            Attempt::Gathered
        }
    }

    /// Puts `data` inside one work request of a device. Returns whether it did.
    #[inline(always)]
    pub fn attempt_on_device(
        &mut self,
        id: EndpointId,
        data: View<'_>,
        address: u64,
        key: MemoryKey,
    ) -> Option<()> {
        let endpoint = self
            .endpoints
            .get_mut(id)
            .filter(|endpoint| endpoint.gate().direct)?;
        let peer = self.peers.get(endpoint.peer())?;
        let (link, rail) = (peer.link, 0);
        let to = Target {
            link,
            rail,
            address,
            key,
        };
        let fits = data.len() < self.plans.get(peer.lane)?.device.short_below;
        let lane = self.lanes.get_mut(peer.lane).filter(|_| fits)?;
        (lane.put_short(&to, data, None) == Sent::Done)
            .then(|| endpoint.order.posted_to_device())?;
        if !endpoint.is_marked_used() {
            self.endpoints.mark_used(id);
        }
        self.tools
            .counters
            .immediate(Operation::Put, Protocol::Short, data.len());
        Some(())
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
        let Some(peer) = peer.filter(|peer| (peer.lane, peer.link) == link && peer.gathered) else {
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
