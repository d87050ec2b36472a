//! An endpoint: an ordered stream of operations to a peer, with its pending queue.

use super::request::Request;
use crate::LanePlan;
use crate::proto::stream::Inbox;
use std::collections::VecDeque;
use std::net::SocketAddr;
use ucs::slab::{Handle, Slab};
use ucs::{Error, Result, error};

/// Names an endpoint of one worker. After the endpoint's end it names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(pub(crate) Handle);

/// In a number: the endpoint came through a listener. The client chose the low bits.
pub(crate) const LISTENED: u32 = 1 << 31;
/// In such a number: this is the server's end.
pub(crate) const SERVER: u32 = 1 << 30;

/// The number of the other end of the endpoint `number`.
#[inline]
pub(crate) fn opposite(number: u32) -> u32 {
    if number & LISTENED == 0 {
        number
    } else {
        number ^ SERVER
    }
}

/// What may take the fast path: all zero while anything must go first, which keeps order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Gate {
    /// Accesses to mappings and by devices.
    pub direct: bool,
    /// Puts in one short frame.
    pub put_below: usize,
    /// Messages in one short frame, and in any one frame.
    pub short_below: usize,
    pub send_below: usize,
}

pub(crate) struct Endpoint {
    pub gate: Gate,
    open_gate: Gate,
    /// None until a listener has answered, and again after the pair's failure.
    pub pair: Handle,
    pub number: u32,

    /// Requests in the order that they were made. Some may have ended meanwhile.
    pub queue: VecDeque<Handle>,
    /// A request that must complete before the queue moves: a fence, or a device atomic's loop.
    pub blocked_on: Handle,
    /// Whether the queue waits for credit.
    pub stalled: bool,
    /// Whether it is in its pair's `waiting`.
    pub in_turn: bool,
    /// How many unfinished requests it has.
    pub live: usize,

    /// Whether puts or atomics have gone in frames since the last flush.
    pub unflushed: bool,
    /// How many gets, atomics and flushes await their answer in frames.
    pub awaited: usize,
    /// How many operations it has given to a device, and how many of those are known to be done.
    pub device_posts: u64,
    pub device_flushed: u64,
    /// A fence that frames satisfy by their order, and that any other way must wait for.
    pub fence_open: bool,
    /// Whether it is in the worker's list of those that a flush must look at.
    pub touched: bool,
    /// An access was lost; the next flush says so.
    pub fault: Option<Error>,

    pub failure: Option<Error>,
    /// Whether its error handler is yet to run.
    pub announcing: bool,
    pub closing: bool,
    pub greeted: bool,
    pub close_sent: bool,
    pub peer_closed: bool,
    /// Whether this side made it, rather than a frame's arrival.
    pub owned: bool,
    /// Whether it has served as a reply endpoint, how many hold it as such, and whether it is kept
    /// only for them.
    pub exposed: bool,
    pub users: usize,
    pub retired: bool,

    pub inbox: Option<Box<Inbox>>,
    pub lane: Option<usize>,
    pub peer: Option<uct::WorkerId>,
    pub channel: u16,
    /// This side's and the peer's end of the connection to the listener.
    pub sockets: Option<Box<(SocketAddr, SocketAddr)>>,
    pub user_data: usize,
}

impl Endpoint {
    pub fn new(number: u32) -> Self {
        Self {
            gate: Gate::default(),
            open_gate: Gate::default(),
            pair: Handle::NONE,
            number,
            queue: VecDeque::new(),
            blocked_on: Handle::NONE,
            stalled: false,
            in_turn: false,
            live: 0,
            unflushed: false,
            awaited: 0,
            device_posts: 0,
            device_flushed: 0,
            fence_open: false,
            touched: false,
            fault: None,
            failure: None,
            announcing: false,
            closing: false,
            greeted: false,
            close_sent: false,
            peer_closed: false,
            owned: false,
            exposed: false,
            users: 0,
            retired: false,
            inbox: None,
            lane: None,
            peer: None,
            channel: 0,
            sockets: None,
            user_data: 0,
        }
    }

    pub fn bind(&mut self, pair: Handle, plan: &LanePlan) {
        self.pair = pair;
        self.open_gate = Gate {
            direct: true,
            put_below: plan.framed_put.short_below,
            short_below: plan.message.short_below.min(plan.single_frame_below()),
            send_below: plan.single_frame_below(),
        };
        self.refresh();
    }

    /// Whether nothing stands before a new operation.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.queue.is_empty() && self.blocked_on == Handle::NONE
    }

    /// Whether all its accesses are known to have taken effect.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.is_clear()
            && !self.unflushed
            && self.awaited == 0
            && self.device_posts == self.device_flushed
    }

    #[inline]
    pub fn refresh(&mut self) {
        let open = self.is_clear() && self.failure.is_none() && !self.closing;
        self.gate = if open {
            Gate {
                direct: self.open_gate.direct && !self.fence_open,
                ..self.open_gate
            }
        } else {
            Gate::default()
        };
    }

    /// Has a request wait for its answer in frames, where a flush will wait behind it.
    #[inline]
    pub fn await_answer(&mut self, request: &mut Request) {
        self.awaited += 1;
        request.awaited = true;
        request.holds += 1;
    }

    /// The number that frames give for the other end.
    #[inline]
    pub fn opposite(&self) -> u64 {
        opposite(self.number).into()
    }
}

#[derive(Default)]
pub(crate) struct Endpoints {
    pub slots: Slab<Endpoint>,
    /// Those that may have something to flush, among handles of some that are gone.
    pub touched: Vec<Handle>,
}

#[cold]
pub(crate) fn closed() -> Error {
    error!(Closed, "the endpoint has been closed")
}

impl Endpoints {
    /// Whether the endpoint may touch a mapping now.
    #[inline(always)]
    pub fn is_direct(&self, id: Handle) -> bool {
        matches!(self.slots.get(id), Some(endpoint) if endpoint.gate.direct)
    }

    /// The endpoint, if it takes new operations.
    #[inline]
    pub fn usable(&mut self, id: Handle) -> Result<&mut Endpoint> {
        let endpoint = self
            .slots
            .get_mut(id)
            .filter(|endpoint| !endpoint.closing)
            .ok_or_else(closed)?;
        endpoint.failure.clone().map_or(Ok(endpoint), Err)
    }

    /// Has the worker's next flush or fence look at it.
    #[inline]
    pub fn touch(&mut self, id: Handle) {
        if self
            .slots
            .get_mut(id)
            .is_some_and(|endpoint| !std::mem::replace(&mut endpoint.touched, true))
        {
            if self.touched.len() > 2 * self.slots.len() {
                self.touched.retain(|&id| self.slots.get(id).is_some());
            }
            self.touched.push(id);
        }
    }
}
