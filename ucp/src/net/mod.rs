//! What every protocol stands on: the lanes, the peers and endpoints that they lead to, the queues
//! in between, and the requests that wait in those.
//!
//! It never calls a protocol or the user. What the end of a request has to undo is data in that
//! request, and what the user must hear is queued. Whatever belongs to an endpoint or a peer hangs
//! on a list of its own, so ending one never looks at the rest.

pub(crate) mod allowance;
mod close;
mod credit;
mod deferred;
pub(crate) mod device;
mod endpoint;
mod finish;
pub(crate) mod flush;
mod nudge;
mod order;
mod outlet;
mod pairing;
mod peer;
mod queue;
mod release;
mod send;

pub(crate) use credit::{Budget, OVERHEAD};
pub(crate) use endpoint::{Endpoint, closed};
pub(crate) use nudge::PATIENCE;
pub(crate) use outlet::{Outlet, Step, Tools, Turn};
pub(crate) use pairing::{LISTENED, SERVER, opposite};
pub(crate) use peer::{LaneLink, PerPeer};
pub(crate) use queue::{BURST, Control, Flow, Reply, Served, Wait};
pub use send::Attempt;

use crate::address::Address;
use crate::context::Context;
use crate::plan::LanePlan;
use crate::request::{EndpointId, Notifier, PeerId, Requests};
use allowance::Allowances;
use close::Closes;
use deferred::Deferred;
use endpoint::Endpoints;
use nudge::Nudges;
use peer::Peers;
use std::collections::VecDeque;
use ucs::slab::Handle;
use ucs::{Error, Result, error};
use uct::Lane;

/// The lanes of a worker, in the order of its plans.
pub(crate) type Lanes = Box<[Box<dyn Lane>]>;

/// Something for one of the user's handlers, besides an active message.
pub(crate) enum Notice {
    /// The endpoint has failed. The notice holds it until [`Net::release_endpoint`].
    Failed(EndpointId),
    /// The endpoint is gone without having been closed, or before its listener has answered.
    Gone(EndpointId),
    /// A client waits at this listener.
    Client(u64),
    /// The fetching of this active message's data has ended, well or not.
    Fetched(Handle, bool),
}

pub(crate) struct Net {
    context: Context,
    address: Address,
    /// Empty while they are [lent](Net::lend_lanes), and once the worker has been shut down.
    lanes: Lanes,
    plans: Box<[LanePlan]>,
    pub peers: Peers,
    pub endpoints: Endpoints,
    pub requests: Requests,
    closes: Closes,
    nudges: Nudges,
    deferred: Vec<Deferred>,
    /// The endpoint and the length of the last attempt.
    attempted: (EndpointId, usize),
    pub budget: Budget,
    allowances: Allowances,
    pub tools: Tools,
    pub notifier: Notifier,
    pub notices: VecDeque<Notice>,
    /// One if a cell has been written since the last turn. The next one then counts that, or a
    /// caller who looked at its cell just before would sleep on.
    pub unreported: usize,
}

impl Net {
    pub fn new(context: &Context, address: Address, lanes: Lanes, plans: Box<[LanePlan]>) -> Self {
        let board = lanes.iter().find_map(|lane| lane.board());
        Self {
            context: context.clone(),
            address,
            budget: Budget::new(context.settings().max_unexpected),
            allowances: Allowances::default(),
            tools: Tools {
                registrar: context.0.registrar.clone(),
                counters: Default::default(),
                pool: Default::default(),
                scratch: Default::default(),
                board: board.filter(|_| context.settings().single_copy),
                helping: false,
                long_step: false,
                staged: 0,
            },
            peers: Peers::new(lanes.len()),
            endpoints: Endpoints::default(),
            requests: Requests::default(),
            closes: Closes::default(),
            nudges: Nudges::default(),
            deferred: Vec::new(),
            attempted: Default::default(),
            notifier: Notifier::default(),
            notices: VecDeque::new(),
            unreported: 0,
            lanes,
            plans,
        }
    }

    /// Hands the lanes out, so that they can report into the rest. Nothing is sent meanwhile.
    #[inline(always)]
    pub fn lend_lanes(&mut self) -> Lanes {
        std::mem::take(&mut self.lanes)
    }

    #[inline(always)]
    pub fn restore_lanes(&mut self, lanes: Lanes) {
        // What stands there is empty, and not worth the check that a drop would make.
        std::mem::forget(std::mem::replace(&mut self.lanes, lanes));
    }

    pub fn lanes(&mut self) -> &mut [Box<dyn Lane>] {
        &mut self.lanes
    }

    #[inline(always)]
    pub fn check_open(&self) -> Result<()> {
        (!self.lanes.is_empty()).then_some(()).ok_or_else(shut_down)
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// This worker's own.
    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn plans(&self) -> &[LanePlan] {
        &self.plans
    }

    /// The plan of the peer's lane, unless the peer is gone.
    #[inline]
    pub fn peer_plan(&self, id: PeerId) -> Option<&LanePlan> {
        self.plans.get(self.peers.get(id)?.out.lane)
    }

    /// The plan of the endpoint's lane, once it has one.
    #[inline]
    pub fn plan(&self, id: EndpointId) -> Option<&LanePlan> {
        self.plans.get(self.endpoints.get(id)?.about.lane?)
    }

    /// The devices that the endpoint's link uses, while it has one.
    pub fn devices(&self, id: EndpointId) -> Option<Vec<String>> {
        let out = &self.peers.get(self.endpoints.get(id)?.peer())?.out;
        Some(self.lanes.get(out.lane)?.devices(out.link))
    }

    /// Zero unless a turn has anything to do besides polling.
    #[inline(always)]
    pub fn work(&self) -> usize {
        self.peers.work() | self.closes.work()
    }
}

#[cold]
pub(crate) fn shut_down() -> Error {
    error!(Closed, "the worker has been dropped, or ended by a panic")
}
