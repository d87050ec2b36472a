//! All that arriving frames act on, and the ways in which a request ends.
//!
//! It holds no lane, so a lane can report into it while the lane is borrowed. Whatever a report
//! needs sent is queued on its pair.

use super::endpoint::Endpoints;
use super::pair::Pairs;
use super::request::{Op, Request, Requests, Stage, Waiter};
use super::{control::Control, lifecycle};
use crate::memory::{buffer::Scratch, pool::Pool, table::Access};
use crate::proto::{
    am, credit::Budget, flush, light::Light, matching::Matcher, rendezvous, rma::Notification, tag,
    wire,
};
use crate::select::Ranges;
use crate::{Context, Counters, LanePlan};
use foldhash::HashMap;
use std::collections::{BTreeSet, VecDeque};
use ucs::slab::Handle;
use ucs::{Error, ErrorKind};

/// Something for one of the user's handlers. These run in order, and never inside each other.
pub(crate) enum Event {
    Message(am::Arrival),
    Failed(Handle),
    Connection(Handle),
}

pub(crate) struct State {
    pub context: Context,
    pub plans: Vec<LanePlan>,
    pub mapped: Ranges,
    pub pairs: Pairs,
    pub endpoints: Endpoints,
    pub requests: Requests,
    pub tags: Matcher<tag::Unexpected>,
    pub light: Light,
    pub budget: Budget,
    pub smalls: am::Smalls,
    pub events: VecDeque<Event>,
    pub notifications: VecDeque<Notification>,
    /// The endpoints that have unread stream data.
    pub readable: BTreeSet<u64>,
    /// By number, the endpoints that wait for a listener's answer.
    pub dialling: HashMap<u32, Handle>,
    /// The requests that close an endpoint once it has drained.
    pub closing: Vec<Handle>,
    /// Endpoints that are gone, whose handlers are yet to be dropped.
    pub removed: Vec<Handle>,
    pub access: Access,
    pub counters: Counters,
    pub pool: Pool,
    pub scratch: Scratch,
}

impl State {
    pub fn new(context: Context, plans: Vec<LanePlan>) -> Self {
        Self {
            mapped: Ranges::mapped(context.settings()),
            pairs: Pairs::new(plans.len()),
            endpoints: Endpoints::default(),
            requests: Requests::default(),
            tags: Matcher::default(),
            light: Light::with_room(),
            budget: Budget::new(context.settings().max_unexpected),
            smalls: am::Smalls::with_room(),
            events: VecDeque::new(),
            notifications: VecDeque::new(),
            readable: BTreeSet::new(),
            dialling: HashMap::default(),
            closing: Vec::new(),
            removed: Vec::new(),
            access: context.0.regions.access(),
            counters: Counters::default(),
            pool: Pool::default(),
            scratch: Scratch::default(),
            plans,
            context,
        }
    }

    /// Stores a request that belongs to `endpoint`.
    #[inline(always)]
    pub fn adopt(&mut self, endpoint: Handle, mut request: Request) -> Handle {
        if let Some(owner) = self.endpoints.slots.get_mut(endpoint) {
            owner.live += 1;
            request.endpoint = endpoint;
            if request.pair == Handle::NONE {
                request.pair = owner.pair;
            }
        }
        self.requests.slots.insert(request)
    }

    /// Gives the endpoint its turns, if its queue can move.
    #[inline]
    pub fn schedule(&mut self, id: Handle) {
        let Some(endpoint) = self.endpoints.slots.get_mut(id) else {
            return;
        };
        endpoint.refresh();
        let ready =
            !endpoint.queue.is_empty() && endpoint.blocked_on == Handle::NONE && !endpoint.stalled;
        if ready
            && !endpoint.in_turn
            && let Some(pair) = self.pairs.list(endpoint.pair)
        {
            endpoint.in_turn = true;
            pair.waiting.push_back(id);
        }
    }

    /// Releases one hold of an active request.
    #[inline]
    pub fn release(&mut self, id: Handle) {
        if let Some(request) = self.requests.active(id) {
            request.holds -= 1;
            if request.holds == 0 {
                self.finish(id);
            }
        }
    }

    /// Fails a request: at once, or as soon as no device uses its buffer.
    #[cold]
    pub fn abort(&mut self, id: Handle, cause: Error) {
        let Some(request) = self.requests.active(id) else {
            return;
        };
        request.outcome.error = Some(cause);
        request.stage = Stage::Draining;
        match request.op {
            Op::Posted { tag, mask } => self.tags.unpost(tag, mask, id),
            Op::Offered { stream: false } => self.pairs.post(
                request.pair,
                Control::frame(wire::REVOKE, [id.to_bits(), 0]),
            ),
            Op::StreamReceive { .. } => request.outcome.length = request.moved,
            _ if self
                .pairs
                .slots
                .get(request.pair)
                .is_some_and(|pair| pair.fragmenting == id) =>
            {
                self.pairs.post(request.pair, Control::Abort);
            }
            _ => {}
        }
        if request.pinned == 0 {
            self.finish(id);
        }
    }

    /// Ends a request that nothing uses any more, and undoes what counted it.
    pub fn finish(&mut self, id: Handle) {
        let Some(request) = self
            .requests
            .slots
            .get_mut(id)
            .filter(|request| request.stage != Stage::Finished)
        else {
            return;
        };
        request.registration = None;
        let (owner, pair, awaited) = (request.endpoint, request.pair, request.awaited);
        let op = std::mem::replace(&mut request.op, Op::Waiting);
        let mut orphaned = false;
        if let Some(endpoint) = self.endpoints.slots.get_mut(owner) {
            endpoint.live -= 1;
            endpoint.awaited -= usize::from(awaited);
            orphaned = !endpoint.owned && endpoint.live == 0;
            if let Op::Flush(flush) = &op {
                flush.conclude(
                    endpoint,
                    &mut request.outcome,
                    matches!(request.waiter, Waiter::Nobody),
                );
            }
            let access =
                awaited || matches!(op, Op::Put { .. } | Op::Get { .. } | Op::Atomic { .. });
            if let (true, Waiter::Nobody, Some(lost)) =
                (access, &request.waiter, &request.outcome.error)
                && !matches!(op, Op::Flush(_))
                && lost.kind() != ErrorKind::Canceled
            {
                endpoint.fault.get_or_insert(lost.clone());
            }
            if endpoint.blocked_on == id {
                endpoint.blocked_on = Handle::NONE;
                self.schedule(owner);
            }
        }
        match op {
            Op::Flush(flush) => flush::report_to_parent(self, &flush, id),
            Op::Reading { token, .. } => rendezvous::let_go(self, pair, token),
            Op::Send(message) => self.pool.give(message.tail),
            _ => {}
        }
        self.requests.deliver(id);
        if orphaned {
            lifecycle::reap(self, owner);
        }
    }
}
