//! An endpoint: an ordered stream of operations to a peer. It is a gate, a queue, its ordering
//! counts and its life.

use super::order::Order;
use super::pairing::{Handshake, Holders, opposite};
use super::peer::Outbound;
use crate::plan::{LanePlan, Whole, WholeOnDevice};
use crate::request::{EndpointId, PeerId, RequestId};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use ucs::list::{Links, List};
use ucs::slab::Slab;
use ucs::{Error, Result, error};
use uct::{Link, WorkerId};

/// What may be attempted at once. It is shut while anything must go first, which keeps order.
#[derive(Clone, Copy, Default)]
pub(super) struct Gate {
    /// Accesses to mappings and by devices.
    pub direct: bool,
    pub device: WholeOnDevice,
    pub put: Whole,
    pub message: Whole,
}

#[derive(Default)]
#[repr(u8)]
enum Life {
    #[default]
    Open,
    Failed(Error),
    /// It waits for its requests. A forced close may join a graceful one.
    Closing {
        closes: Vec<RequestId>,
        failure: Option<Error>,
    },
}

/// What queries tell about an endpoint. It outlasts the peer.
#[derive(Default)]
pub(crate) struct About {
    /// Unknown until a listener has answered.
    pub lane: Option<usize>,
    pub peer: Option<(WorkerId, u16)>,
    /// This side's and the peer's end of the connection to the listener.
    pub sockets: Option<Box<(SocketAddr, SocketAddr)>>,
    pub user_data: usize,
}

/// The worker's two lists of endpoints that have been used: since its last flush and its last fence.
#[derive(Clone, Copy)]
pub(super) enum Since {
    Flush,
    Fence,
}

/// A way out that leads nowhere until it is replaced.
struct Way(Rc<Outbound>);

impl Default for Way {
    fn default() -> Self {
        Self(Outbound::new((usize::MAX, Link(0))))
    }
}

#[derive(Default)]
pub(crate) struct Endpoint {
    gate: Gate,
    open_gate: Gate,
    /// As in the plan of its lane.
    native: bool,
    /// It names nothing until a listener has answered, and again once the peer is gone.
    peer: PeerId,
    out: Way,
    number: u32,
    life: Life,
    /// Requests in the order that they were made. Some may have ended meanwhile.
    queue: VecDeque<RequestId>,
    /// A request that must complete before the queue moves: a fence, or a device atomic's loop.
    barrier: Option<RequestId>,
    /// A fence that frames satisfy by their order, and that any other way must wait for.
    fence_open: bool,
    /// Whether its peer lists it, for a turn or until it may have one.
    pub(super) in_line: bool,
    /// Whether it is on each list of [`Since`].
    used: [bool; 2],
    pub order: Order,
    /// Its unfinished requests.
    pub(super) requests: List,
    pub(super) handshake: Handshake,
    pub(super) holders: Holders,
    pub about: About,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn gate(&self) -> &Gate {
        &self.gate
    }

    #[inline(always)]
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// Whether the devices of its lane reach registered memory.
    #[inline(always)]
    pub fn is_native(&self) -> bool {
        self.native
    }

    /// It counts only while the gate is open.
    #[inline(always)]
    pub(super) fn out(&self) -> &Outbound {
        &self.out.0
    }

    pub(super) fn number(&self) -> u32 {
        self.number
    }

    /// The number that frames give for the other end.
    #[inline(always)]
    pub fn opposite(&self) -> u32 {
        opposite(self.number)
    }

    #[inline]
    fn refresh(&mut self) {
        self.gate = match self.is_clear() && matches!(self.life, Life::Open) {
            true => self.open_gate,
            false => Gate::default(),
        };
        if self.fence_open {
            (self.gate.direct, self.gate.device) = Default::default();
        }
    }

    pub(super) fn bind(&mut self, peer: PeerId, out: &Rc<Outbound>, plan: &LanePlan) {
        self.out = Way(out.clone());
        (self.peer, self.native) = (peer, plan.native);
        // The other lanes have reached the peer by now, or have not handed out a link.
        self.order.untried = !plan.maps_memory();
        self.open_gate = Gate {
            direct: true,
            device: plan.whole_on_device(),
            put: plan.whole_put(),
            message: plan.whole_message(),
        };
        self.refresh();
    }

    /// Whether nothing stands before a new operation.
    #[inline(always)]
    pub(super) fn is_clear(&self) -> bool {
        self.queue.is_empty() && self.barrier.is_none()
    }

    /// The request whose turn it is, unless a barrier holds the queue back.
    #[inline]
    pub(super) fn first(&self) -> Option<RequestId> {
        self.queue
            .front()
            .copied()
            .filter(|_| self.barrier.is_none())
    }

    /// The request that a new one would follow.
    pub(super) fn last(&self) -> Option<RequestId> {
        self.queue.back().copied().or(self.barrier)
    }

    pub(super) fn push(&mut self, id: RequestId) {
        self.queue.push_back(id);
        self.refresh();
    }

    pub(super) fn pop(&mut self) {
        self.queue.pop_front();
        self.refresh();
    }

    /// Holds the queue back until `id` is [lifted](Endpoint::lift).
    pub(super) fn bar(&mut self, id: RequestId) {
        self.barrier = Some(id);
        self.refresh();
    }

    /// Lets the queue move if `id` held it back, and says whether it did.
    #[inline(always)]
    pub(super) fn lift(&mut self, id: RequestId) -> bool {
        let lifted = self.barrier.take_if(|barrier| *barrier == id).is_some();
        if lifted {
            self.refresh();
        }
        lifted
    }

    /// Puts the barrier `id` back at the head of the queue.
    pub(super) fn repeat(&mut self, id: RequestId) {
        self.queue.push_front(id);
        self.lift(id);
    }

    #[inline(always)]
    pub(super) fn is_fence_open(&self) -> bool {
        self.fence_open
    }

    /// Opens or ends a fence that only frames may pass.
    pub fn set_fence_open(&mut self, open: bool) {
        self.fence_open = open;
        self.refresh();
    }

    #[inline(always)]
    pub fn failure(&self) -> Option<&Error> {
        match &self.life {
            Life::Open => None,
            Life::Failed(cause) => Some(cause),
            Life::Closing { failure, .. } => failure.as_ref(),
        }
    }

    #[inline(always)]
    pub fn is_closing(&self) -> bool {
        matches!(self.life, Life::Closing { .. })
    }

    /// Refuses new operations, and says whether this is its first failure.
    pub(super) fn fail(&mut self, cause: &Error) -> bool {
        match &mut self.life {
            Life::Open => self.life = Life::Failed(cause.clone()),
            Life::Closing {
                failure: failure @ None,
                ..
            } => *failure = Some(cause.clone()),
            _ => return false,
        }
        self.order.fail(cause);
        self.queue.clear();
        self.refresh();
        true
    }

    /// Refuses new operations, for the close `id`.
    pub(super) fn close(&mut self, id: RequestId) {
        let failure = self.failure().cloned();
        match &mut self.life {
            Life::Closing { closes, .. } => closes.push(id),
            life => {
                *life = Life::Closing {
                    closes: vec![id],
                    failure,
                }
            }
        }
        self.refresh();
    }

    /// The requests that wait for its close, oldest first.
    pub(super) fn closes(&self) -> &[RequestId] {
        match &self.life {
            Life::Closing { closes, .. } => closes,
            _ => &[],
        }
    }

    /// Whether the peer has closed the other end.
    pub fn is_closed_by_peer(&self) -> bool {
        self.handshake.close_heard
    }

    /// Whether the worker's next flush and its next fence will both look at it.
    #[inline(always)]
    pub(super) fn is_marked_used(&self) -> bool {
        self.used == [true; 2]
    }
}

#[derive(Default)]
pub(crate) struct Endpoints {
    pub(super) slots: Slab<Endpoint>,
    /// The lists of [`Since`], with some that are gone among them.
    used: [Vec<EndpointId>; 2],
    /// By number, those that wait for a listener's answer.
    pub(super) dialling: foldhash::HashMap<u32, EndpointId>,
    pub(super) request_links: Links,
}

#[cold]
pub(crate) fn closed() -> Error {
    error!(Closed, "the endpoint has been closed")
}

impl Endpoints {
    pub(super) fn insert(&mut self, number: u32, holders: Holders) -> EndpointId {
        let endpoint = Endpoint {
            number,
            holders,
            ..Endpoint::default()
        };
        EndpointId(self.slots.insert(endpoint))
    }

    #[inline(always)]
    pub fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.slots.get(id.0)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut Endpoint> {
        self.slots.get_mut(id.0)
    }

    /// The endpoint, if it passes `test`.
    #[inline(always)]
    pub fn get_if(&self, id: EndpointId, test: fn(&Endpoint) -> bool) -> Option<&Endpoint> {
        self.get(id).filter(|endpoint| test(endpoint))
    }

    #[inline(always)]
    pub fn mut_if(&mut self, id: EndpointId, test: fn(&Endpoint) -> bool) -> Option<&mut Endpoint> {
        self.get_mut(id).filter(|endpoint| test(endpoint))
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    /// The endpoint, unless it is being closed. It may have failed.
    #[inline]
    pub fn unclosed(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        self.mut_if(id, |e| !e.is_closing()).ok_or_else(closed)
    }

    /// The endpoint, if it takes new operations.
    #[inline]
    pub fn usable(&mut self, id: EndpointId) -> Result<&mut Endpoint> {
        let endpoint = self.unclosed(id)?;
        endpoint.failure().cloned().map_or(Ok(endpoint), Err)
    }

    /// Has the worker's next flush and fence look at it.
    #[cold]
    pub(super) fn mark_used(&mut self, id: EndpointId) {
        let Some(endpoint) = self.get_mut(id) else {
            return;
        };
        let listed = std::mem::replace(&mut endpoint.used, [true; 2]);
        for (list, _) in self
            .used
            .iter_mut()
            .zip(listed)
            .filter(|(_, listed)| !listed)
        {
            if list.len() > 2 * self.slots.len() {
                list.retain(|id| self.slots.get(id.0).is_some());
            }
            list.push(id);
        }
    }

    /// The endpoint at `index` of a list. It may be gone.
    pub(super) fn used(&self, since: Since, index: usize) -> Option<EndpointId> {
        self.used[since as usize].get(index).copied()
    }

    /// Takes that endpoint off its list, and moves the last one there.
    pub(super) fn unmark(&mut self, since: Since, index: usize) {
        let id = self.used[since as usize].swap_remove(index);
        if let Some(endpoint) = self.get_mut(id) {
            endpoint.used[since as usize] = false;
        }
    }
}
