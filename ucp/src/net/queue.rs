//! The queued form of sending. Each endpoint's requests go first in, first out; a peer's endpoints
//! and its control queue take turns; and only peers that can move are on the ready list.

use super::deferred::Deferred;
use super::peer::Peer;
use super::{Endpoint, Net, Outlet, Step, Tools, Turn, closed};
use crate::request::{EndpointId, Op, PeerId, Request, RequestId, Requests};
use crate::wire::{Ask, Frame};
use std::collections::VecDeque;
use ucs::{Error, Result, View, error};
use uct::Wide;

/// The most steps for one peer in one call, so that a long transfer starves nothing.
pub(crate) const BURST: usize = 64;

/// Why an endpoint steps out of line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wait {
    /// It needs this much credit.
    Credit(usize),
    /// It needs more allowance.
    Allowance,
    /// Another endpoint's message is under way in fragments.
    Fragments,
    /// The helper has left it to the owner.
    Owner,
}

/// What a step did for its peer's round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    Moved,
    NoRoom,
    /// Nothing moved, but the next endpoint may.
    Passed,
    /// There is nothing to move.
    Idle,
}

/// What is left to send of the answer to a get or a pull.
#[derive(Clone, Copy)]
pub(crate) struct Reply {
    pub token: u64,
    pub ask: Ask,
    pub left: usize,
}

impl Reply {
    #[inline(always)]
    pub fn new(token: u64, ask: Ask) -> Self {
        let left = ask.len;
        Self { token, ask, left }
    }
}

/// An entry of a peer's control queue, which no fence or credit holds back.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    /// A frame with no body.
    Frame(Frame),
    /// An atomic's old value.
    Value { token: u64, old: Wide, width: usize },
    /// The bytes that a get asked for.
    Get {
        region: u64,
        address: u64,
        reply: Reply,
    },
    /// The bytes of the blocks that the peer's request of this name asked for.
    Gather(u64),
    /// Nothing, until the device has ended its reads for this receive that was given up.
    Drain(RequestId),
    /// The bytes that a receiver pulled from this send.
    Pull(RequestId, Reply),
    /// The device's reads for this receive.
    Read(RequestId),
    /// The single-copy reads for this receive.
    Copy(RequestId),
    /// The shared file of this region.
    File(u64),
    /// More credit, if the budget has any.
    Refill,
}

/// What the step of a control entry came to. It may have changed the entry, which stays first
/// unless it is done.
pub(crate) enum Served {
    Stays(Flow),
    Done,
    /// The helper has left it to the owner.
    Deferred,
    /// It is done, and this request loses a hold.
    Releases(RequestId),
    /// This request has failed. The entry stays, to tell the peer or to find the request gone.
    Fails(RequestId, Error),
}

impl Served {
    /// For an entry that is one frame.
    #[inline(always)]
    pub fn once(sent: bool) -> Self {
        if sent {
            Self::Done
        } else {
            Self::Stays(Flow::NoRoom)
        }
    }
}

/// Who is to send next to one peer.
#[derive(Default)]
pub(super) struct Turns {
    /// Whether the peer is on the ready list.
    pub ready: bool,
    pub control: VecDeque<Control>,
    /// Whether the control queue had the last turn.
    control_went: bool,
    /// Whether it was another peer's link that had no room in this round, as for a device's atomic.
    full_elsewhere: bool,
    /// The endpoints that have something to send, and those that have stepped out of that line.
    line: VecDeque<EndpointId>,
    for_credit: VecDeque<EndpointId>,
    for_fragments: VecDeque<EndpointId>,
    for_allowance: VecDeque<EndpointId>,
    /// The request whose message is under way in fragments.
    pub fragmenting: Option<RequestId>,
}

impl Turns {
    pub fn awaits_allowance(&self) -> bool {
        !self.for_allowance.is_empty()
    }

    /// More allowance has come.
    pub fn allow(&mut self) {
        self.line.append(&mut self.for_allowance);
    }
}

impl Net {
    /// Stores a request that belongs to `owner`. One that names a peer uses that instead of the endpoint's.
    #[inline(always)]
    pub fn adopt(&mut self, owner: EndpointId, make: impl FnOnce() -> Request) -> RequestId {
        let id = self.requests.insert(make);
        let Some(request) = self.requests.active(id) else {
            return id;
        };
        if let Some(peer) = self.peers.slots.get_mut(request.peer.0) {
            request.on_peer = true;
            self.peers.request_links.push(&mut peer.requests, id.0);
        }
        let mut nudges = !matches!(request.op, Op::StreamReceive { .. } | Op::Watching);
        if let Some(endpoint) = self.endpoints.slots.get_mut(owner.0) {
            // A peer behind a device has no board to look at.
            nudges &= !endpoint.is_native();
            request.endpoint = owner;
            if !request.on_peer {
                request.peer = endpoint.peer();
            }
            self.endpoints
                .request_links
                .push(&mut endpoint.requests, id.0);
            if !endpoint.is_marked_used() {
                self.endpoints.mark_used(owner);
            }
        }
        if nudges {
            let peer = request.peer;
            self.await_peer(peer, id);
        }
        id
    }

    /// Begins a request on an endpoint that has not failed. If nothing stands before it, its steps are taken now, and
    /// it joins the queue only if one of them finds no room.
    #[inline(always)]
    pub fn submit(
        &mut self,
        owner: EndpointId,
        make: impl FnOnce() -> Request,
        mut step: impl FnMut(&mut Turn<'_>) -> Result<Step>,
    ) -> Result<RequestId> {
        let endpoint = self.endpoints.get(owner).ok_or_else(closed)?;
        let first = endpoint.is_clear() && endpoint.peer() != PeerId::NONE;
        self.requests.reserve()?;
        let id = self.adopt(owner, make);
        for _ in 0..if first { BURST } else { 0 } {
            match self.step(owner, id, &mut step) {
                Step::More if !std::mem::take(&mut self.tools.long_step) => {}
                Step::Issued | Step::Barrier => return Ok(id),
                Step::More | Step::NoRoom | Step::Waits(_) => break,
            }
        }
        self.enqueue(owner, id);
        Ok(id)
    }

    #[inline(never)]
    pub(super) fn enqueue(&mut self, owner: EndpointId, id: RequestId) {
        if let (Some(endpoint), Some(request)) =
            (self.endpoints.get_mut(owner), self.requests.active(id))
        {
            request.tally.queued = true;
            endpoint.push(id);
        }
        self.schedule(owner);
    }

    /// Puts a barrier that has come back, as a device's loop does, at the head of its queue again.
    pub fn repeat(&mut self, owner: EndpointId, id: RequestId) {
        if let Some(endpoint) = self.endpoints.get_mut(owner) {
            endpoint.repeat(id);
        }
        self.schedule(owner);
    }

    /// Gives the endpoint its turns, if its queue can move.
    pub(super) fn schedule(&mut self, id: EndpointId) {
        if let Some(endpoint) = self.endpoints.mut_if(id, |e| e.first().is_some())
            && let Some(peer) = self.peers.make_ready(endpoint.peer())
            && !std::mem::replace(&mut endpoint.in_line, true)
        {
            peer.turns.line.push_back(id);
        }
    }

    #[inline(always)]
    fn turn(&mut self, owner: EndpointId, id: RequestId) -> Option<Turn<'_>> {
        let (request, endpoint) = (self.requests.active(id)?, self.endpoints.get_mut(owner)?);
        if !request.on_peer {
            request.peer = endpoint.peer();
        }
        let peer = self.peers.slots.get_mut(request.peer.0)?;
        let out = Outlet {
            lane: &mut **self.lanes.get_mut(peer.out.lane)?,
            plan: self.plans.get(peer.out.lane)?,
            gathering: &mut self.peers.gathering,
            peer,
        };
        let tools = &mut self.tools;
        Some(Turn {
            out,
            tools,
            endpoint,
            request,
            id,
        })
    }

    /// Takes one step of a request. One that fails, or has ended meanwhile, counts as issued.
    #[inline(always)]
    fn step(
        &mut self,
        owner: EndpointId,
        id: RequestId,
        step: impl FnOnce(&mut Turn<'_>) -> Result<Step>,
    ) -> Step {
        let Some(mut turn) = self.turn(owner, id) else {
            self.lose_peer(id);
            return Step::Issued;
        };
        let (step, request) = (step(&mut turn), turn.request);
        match step {
            Ok(step @ (Step::Issued | Step::Barrier)) => {
                if step == Step::Barrier {
                    turn.endpoint.bar(id);
                }
                if let (Some((operation, protocol)), false) =
                    (request.tally.kind, request.tally.counted)
                {
                    let (len, queued) = (request.outcome.length, request.tally.queued);
                    turn.tools.counters.issued(operation, protocol, len, queued);
                }
                (request.tally.counted, request.started) = (true, true);
                request.holds -= 1;
                if request.holds == 0 {
                    self.finish(id);
                }
                step
            }
            Ok(step) => {
                if let Step::Waits(Wait::Credit(cost)) = step {
                    let peer = request.peer;
                    self.ask(peer, cost);
                }
                step
            }
            Err(cause) => {
                self.give_up(id, cause, false);
                Step::Issued
            }
        }
    }

    #[cold]
    fn lose_peer(&mut self, id: RequestId) {
        if self.requests.active(id).is_some() {
            self.give_up(id, error!(PeerFailed, "the peer has gone"), false);
        }
    }

    /// Whether the peer's round starts with its control queue.
    #[inline(always)]
    pub fn control_is_next(&self, id: PeerId) -> bool {
        self.peers
            .get(id)
            .is_some_and(|peer| !peer.turns.control_went)
    }

    /// Whether the peer has a control entry or, without `control`, an endpoint that waits.
    #[inline(always)]
    pub fn has_turn(&self, id: PeerId, control: bool) -> bool {
        self.peers
            .get(id)
            .is_some_and(|Peer { turns, .. }| match control {
                true => !turns.control.is_empty(),
                false => turns.line.len() | turns.for_credit.len() | turns.for_fragments.len() != 0,
            })
    }

    /// The peer's next endpoint. Those that stepped out of line return one at a time, so that a
    /// crowd of them costs nothing while it waits.
    #[inline(always)]
    fn next_in_line(&mut self, id: PeerId) -> Option<EndpointId> {
        let peer = self.peers.get_mut(id)?;
        let turns = &mut peer.turns;
        match () {
            _ if !turns.for_credit.is_empty() && !peer.credit.asked => turns.for_credit.pop_front(),
            _ if !turns.for_fragments.is_empty() && turns.fragmenting.is_none() => {
                turns.for_fragments.pop_front()
            }
            _ => turns.line.pop_front(),
        }
    }

    /// Gives the peer's next endpoint one step. One that finds no room keeps its place.
    #[inline(always)]
    pub fn step_endpoint(
        &mut self,
        peer: PeerId,
        step: impl FnOnce(&mut Turn<'_>) -> Result<Step>,
    ) -> Flow {
        let Some(owner) = self.next_in_line(peer) else {
            return Flow::Idle;
        };
        let first = self.endpoints.get(owner).and_then(Endpoint::first);
        let step = first.map(|id| self.step(owner, id, step));
        let (Some(endpoint), Some(peer)) =
            (self.endpoints.get_mut(owner), self.peers.get_mut(peer))
        else {
            return if step.is_some() {
                Flow::Moved
            } else {
                Flow::Passed
            };
        };
        let turns = &mut peer.turns;
        match step {
            None => endpoint.in_line = false,
            Some(Step::Waits(Wait::Credit(_))) => turns.for_credit.push_back(owner),
            Some(Step::Waits(Wait::Allowance)) => turns.for_allowance.push_back(owner),
            Some(Step::Waits(Wait::Fragments)) => turns.for_fragments.push_back(owner),
            Some(Step::Waits(Wait::Owner)) => {
                endpoint.in_line = false;
                self.deferred.push(Deferred::Endpoint(owner));
            }
            Some(Step::NoRoom) => {
                turns.line.push_front(owner);
                let request = first.and_then(|id| self.requests.active(id));
                turns.full_elsewhere |= request.is_some_and(|request| request.on_peer);
                return Flow::NoRoom;
            }
            Some(step) => {
                if step != Step::More {
                    endpoint.pop();
                }
                endpoint.in_line = endpoint.first().is_some();
                turns.line.extend(endpoint.in_line.then_some(owner));
                turns.control_went = false;
                return Flow::Moved;
            }
        }
        Flow::Passed
    }

    /// Takes one step of the peer's first control entry. `serve` sends those that belong to a protocol.
    #[inline(always)]
    pub fn step_control(
        &mut self,
        id: PeerId,
        serve: impl FnOnce(&mut Outlet<'_>, &mut Tools, &mut Requests, &mut Control) -> Result<Served>,
    ) -> Flow {
        let Some(peer) = self.peers.slots.get_mut(id.0) else {
            return Flow::Idle;
        };
        let (Some(mut entry), Some(lane)) = (
            peer.turns.control.front().copied(),
            self.lanes.get_mut(peer.out.lane),
        ) else {
            return Flow::Idle;
        };
        let (plan, gathering) = (&self.plans[peer.out.lane], &mut self.peers.gathering);
        let mut out = Outlet {
            lane: &mut **lane,
            plan,
            gathering,
            peer,
        };
        let served = match entry {
            Control::Frame(frame) => out.plain(frame).map(Served::once),
            Control::Refill => Ok(Served::Done),
            _ => serve(&mut out, &mut self.tools, &mut self.requests, &mut entry),
        };
        let turns = &mut out.peer.turns;
        match served {
            Ok(Served::Stays(flow)) => {
                turns.control[0] = entry;
                turns.control_went |= flow == Flow::Moved;
                return flow;
            }
            Ok(done @ (Served::Done | Served::Deferred | Served::Releases(_))) => {
                turns.control.pop_front();
                turns.control_went = true;
                match (done, entry) {
                    (Served::Releases(request), _) => self.release(request),
                    (Served::Deferred, _) => self.deferred.push(Deferred::Control(id, entry)),
                    (_, Control::Refill) => self.grant(id, None),
                    _ => {}
                }
            }
            Ok(Served::Fails(request, cause)) => self.give_up(request, cause, false),
            Err(cause) => {
                turns.control.clear();
                self.peers.expel(id, cause);
            }
        }
        Flow::Moved
    }

    /// Ends the round of a peer that was taken from the ready list. If its lane is `full`, it stays
    /// off that list until the lane says that there is room, where the lane can. It is `stuck`
    /// unless the round was cut short.
    #[inline]
    pub fn end_round(&mut self, id: PeerId, full: bool, stuck: bool) {
        let Some(peer) = self.peers.slots.get_mut(id.0) else {
            return;
        };
        let turns = &mut peer.turns;
        turns.ready = false;
        let lane = self.lanes.get_mut(peer.out.lane).filter(|_| full);
        let unannounced = std::mem::take(&mut turns.full_elsewhere);
        if !stuck || unannounced || lane.is_some_and(|lane| !lane.await_room(peer.out.link)) {
            self.peers.make_ready(id);
        } else if !full && turns.for_fragments.is_empty() {
            peer.credit.refused = false;
        }
        if full {
            self.check_answers(id);
        }
    }
}

impl Outlet<'_> {
    /// Sends a queued frame with no body.
    #[inline(never)]
    fn plain(&mut self, frame: Frame) -> Result<bool> {
        let sent = self.control(frame, View::EMPTY)?;
        if sent && frame == (Frame::Abort {}) {
            *self.fragmenting() = None;
        }
        Ok(sent)
    }
}
