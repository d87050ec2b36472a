//! Makes peers and endpoints: chooses the lane, and pairs each endpoint with its other end.
//!
//! This side's nth endpoint to a peer pairs with the peer's nth to this side. One that a frame
//! names before this side has made it is made on arrival, and claimed later.

use super::allowance::ENVELOPE;
use super::release::Use;
use super::{Endpoint, Net};
use crate::address::Address;
use crate::plan::LanePlan;
use crate::process::warn_once;
use crate::request::{EndpointId, PeerId};
use crate::wire::{self, Frame};
use foldhash::HashMap;
use rangemap::RangeInclusiveSet;
use std::collections::VecDeque;
use ucs::{ErrorKind, Result, error};
use uct::Features;

/// In a number: the endpoint came through a listener. The client chose the low bits.
pub(crate) const LISTENED: u32 = 1 << 31;
/// In such a number: this is the server's end.
pub(crate) const SERVER: u32 = 1 << 30;
/// How many reply endpoints of a peer outlast their other ends, for handlers that answer late.
const RETIRED_KEPT: usize = 64;
/// The most gaps among the endpoints that a peer has closed. Each stands for one that it has open.
const MOST_GAPS: usize = 1 << 20;

/// The number of the other end of the endpoint `number`.
#[inline(always)]
pub(crate) fn opposite(number: u32) -> u32 {
    number ^ (number & LISTENED) >> 1
}

static_assertions::const_assert_eq!(LISTENED >> 1, SERVER);

/// What the two ends of an endpoint have told each other.
#[derive(Default)]
pub(super) struct Handshake {
    pub hello_sent: bool,
    pub close_sent: bool,
    pub close_heard: bool,
}

/// Who keeps an endpoint.
#[derive(Default)]
pub(super) struct Holders {
    /// This side made or claimed it, and will close it. Otherwise it was made on arrival.
    pub owned: bool,
    /// How many messages, notices and reply handles hold it.
    pub users: usize,
    /// A handler has been given it, and must hear of its end.
    pub exposed: bool,
    /// Its other end is gone, so that only its users want it.
    pub retired: bool,
    /// Its stream has data, which whoever claims it may read.
    pub unread: bool,
    /// The peer that made it by naming it, against whose allowance it counts.
    pub maker: Option<PeerId>,
}

/// The endpoints of one peer.
#[derive(Default)]
pub(super) struct Pairing {
    pub endpoints: HashMap<u32, EndpointId>,
    /// The number of the next endpoint that this side makes by address.
    next_number: u32,
    /// The endpoints that the peer closed before this side made theirs.
    closed_early: RangeInclusiveSet<u32>,
    /// Reply endpoints whose other end has closed, oldest first.
    retired: VecDeque<EndpointId>,
}

impl Pairing {
    /// How many endpoints this side has made by address.
    pub fn made(&self) -> u32 {
        self.next_number
    }

    /// Whether either side has made one.
    pub fn has_begun(&self) -> bool {
        self.next_number > 0 || !self.closed_early.is_empty()
    }

    /// Its numbering alone, from when this side had made at most so many.
    pub fn as_of(&self, made: u32) -> Self {
        Self {
            next_number: self.next_number.min(made),
            closed_early: self.closed_early.clone(),
            ..Self::default()
        }
    }

    /// Whether this side may yet make the endpoint `number` by address.
    pub fn is_claimable(&self, number: u32) -> bool {
        (self.next_number..LISTENED).contains(&number)
    }

    /// This side has no endpoint `number`, and the peer has closed its own.
    pub fn note_closed(&mut self, number: u32) {
        if self.is_claimable(number) {
            self.closed_early.insert(number..=number);
        }
    }
}

impl Net {
    /// The peer at `address`, on the best lane that `suits` and reaches it.
    ///
    /// No peer may be waiting for its tear-down: the lane would hand its link out again.
    pub fn reach(
        &mut self,
        address: &Address,
        channel: u32,
        suits: impl Fn(&LanePlan) -> bool,
    ) -> Result<PeerId> {
        self.check_open()?;
        let found = self.peers.find(address.worker(), channel);
        let id = found.map_or_else(|| self.link(address, channel, suits), Ok)?;
        if let Some(peer) = self.peers.get_mut(id) {
            peer.address.get_or_insert_with(|| address.clone());
        }
        Ok(id)
    }

    fn link(
        &mut self,
        address: &Address,
        channel: u32,
        suits: impl Fn(&LanePlan) -> bool,
    ) -> Result<PeerId> {
        let (peer, own) = (&address.identity, &self.address.identity);
        let rdma = self.plans.iter().filter(|plan| plan.native);
        let fastest_rdma = rdma.map(|plan| plan.caps.latency_ns).min();
        let leads_there = |plan: &LanePlan| {
            peer.id == own.id || !plan.caps.features.contains(Features::OWN_WORKER_ONLY)
        };
        let mut order: Vec<_> = self.plans.iter().enumerate().collect();
        order.retain(|(_, plan)| suits(plan) && leads_there(plan));
        let crowded = 1..=self.peers.count();
        order.sort_by_key(|(_, plan)| match fastest_rdma {
            Some(fastest) if crowded.contains(&plan.caps.preferred_from_peers) => {
                fastest.saturating_sub(1)
            }
            _ => plan.caps.latency_ns,
        });
        let (mut causes, mut missed_rdma) = (String::new(), false);
        for (lane, plan @ LanePlan { name, .. }) in order {
            let Some(lane_address) = address.lane(name) else {
                causes += &format!("; {name}: the peer does not have it");
                continue;
            };
            let cause = match self.lanes[lane].connect(peer, lane_address, channel) {
                Ok(link) => {
                    if missed_rdma && !plan.native {
                        warn_once!("RDMA does not reach a peer, so {name} is used{causes}");
                    }
                    return Ok(self.peers.link_up((lane, link), peer.id, channel));
                }
                Err(cause) => cause,
            };
            missed_rdma |= plan.native;
            if plan.maps_memory() && peer.host.boot == own.host.boot {
                if cause.kind() == ErrorKind::Exhausted {
                    return Err(cause);
                }
                warn_once!("a peer on this host is not reached through {name}: {cause}");
            }
            causes += &format!("; {name}: {cause}");
        }
        if causes.is_empty() {
            causes = format!(" under UCX_TLS={}", self.context.settings().lanes);
        }
        Err(error!(
            Unreachable,
            "no lane reaches worker {}{causes}", peer.id
        ))
    }

    /// Joins an endpoint to its peer, and lets its queue move unless the link has been offered.
    pub(super) fn bind(&mut self, id: EndpointId, peer_id: PeerId) {
        let (Some(endpoint), Some(peer)) =
            (self.endpoints.get_mut(id), self.peers.get_mut(peer_id))
        else {
            return;
        };
        let (plan, worker) = (&self.plans[peer.out.lane], peer.worker);
        peer.pairing.endpoints.insert(endpoint.number(), id);
        endpoint.about.lane = Some(peer.out.lane);
        endpoint.about.peer = Some((worker, peer.channel as u16));
        match peer.usage {
            Use::Offered { .. } => return,
            Use::Declining => {}
            _ => peer.usage = Use::Used,
        }
        endpoint.bind(peer_id, &peer.out, plan);
        (self.context.0.usage).note(peer.out.lane, plan, self.context.settings());
        let name = plan.name;
        ucs::log!(INFO, "an endpoint to worker {worker} uses the lane {name}");
        self.schedule(id);
    }

    /// The peer's endpoint of this number, if it has one. A frame may outrun a listener's answer.
    #[inline]
    pub fn find(&mut self, peer: PeerId, number: u32) -> Option<EndpointId> {
        if let Some(&id) = self.peers.get(peer)?.pairing.endpoints.get(&number) {
            return Some(id);
        }
        let id = self.endpoints.dialling.remove(&number)?;
        self.bind(id, peer);
        Some(id)
    }

    fn find_or_make(&mut self, peer: PeerId, number: u32) -> EndpointId {
        self.find(peer, number).unwrap_or_else(|| {
            // This side has closed such a one, and the peer answers no goodbye with its own.
            let holders = Holders {
                retired: number & LISTENED != 0,
                maker: Some(peer),
                ..Holders::default()
            };
            let id = self.endpoints.insert(number, holders);
            self.keep(peer, ENVELOPE);
            self.bind(id, peer);
            id
        })
    }

    fn is_claimable(&self, peer: PeerId, number: u32) -> bool {
        let peer = self.peers.get(peer);
        peer.is_some_and(|peer| peer.pairing.is_claimable(number))
    }

    /// The endpoint for a handler to answer on, held until [`Net::release_endpoint`].
    pub fn reply_endpoint(&mut self, peer: PeerId, number: u32) -> EndpointId {
        self.foresee_keep(peer);
        let id = self.find_or_make(peer, number);
        if let Some(Endpoint { holders, .. }) = self.endpoints.get_mut(id) {
            (holders.exposed, holders.users) = (true, holders.users + 1);
        }
        id
    }

    /// The endpoint that keeps what comes for the stream `number`, unless this side has closed it.
    pub fn stream_reader(&mut self, peer: PeerId, number: u32) -> Option<EndpointId> {
        self.foresee_keep(peer);
        // The writer waits to hear of a close.
        self.peers.get_mut(peer)?.out.spoken.set(true);
        if self.is_claimable(peer, number) {
            return Some(self.find_or_make(peer, number));
        }
        let id = self.find(peer, number)?;
        let endpoint = self.endpoints.get_if(id, |e| !e.is_closing())?;
        (endpoint.holders.owned || endpoint.holders.users > 0).then_some(id)
    }

    /// Says whether the endpoint's stream has unread data.
    pub fn set_unread(&mut self, id: EndpointId, unread: bool) {
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.holders.unread = unread;
        }
    }

    /// The next endpoint to the worker at `address`.
    pub fn connect(&mut self, address: &Address, channel: u16) -> Result<EndpointId> {
        let peer = self.reach(address, channel.into(), |_| true)?;
        let pairing = self.peers.get_mut(peer).map(|peer| &mut peer.pairing);
        let Some(pairing) = pairing.filter(|pairing| pairing.next_number < LISTENED) else {
            return Err(error!(
                Exhausted,
                "this worker has made 2^31 endpoints to that peer"
            ));
        };
        let number = pairing.next_number;
        let closed = pairing.closed_early.contains(&number);
        pairing.next_number += 1;
        let id = self.find_or_make(peer, number);
        if let Some(endpoint) = self.endpoints.get_mut(id) {
            endpoint.holders.owned = true;
            endpoint.handshake.close_heard |= closed;
            if let Some(maker) = endpoint.holders.maker.take() {
                self.hand_over(maker, ENVELOPE);
            }
        }
        Ok(id)
    }

    /// An endpoint of a listener's kind. Without a peer, its operations wait for [`Net::answered`].
    pub fn listened(&mut self, number: u32, peer: Option<PeerId>) -> EndpointId {
        let holders = Holders {
            owned: true,
            ..Holders::default()
        };
        let id = self.endpoints.insert(number, holders);
        match peer {
            Some(peer) => self.bind(id, peer),
            None => drop(self.endpoints.dialling.insert(number, id)),
        }
        id
    }

    /// A listener has accepted the endpoint, which a frame may have bound already.
    pub fn answered(&mut self, id: EndpointId, peer: PeerId) {
        if let Some(number) = self.endpoints.get(id).map(|endpoint| endpoint.number())
            && self.endpoints.dialling.remove(&number).is_some()
        {
            self.bind(id, peer);
            let endpoint = opposite(number);
            self.peers.tell(peer, Frame::Hello { endpoint });
        }
    }

    /// Tells the peer that this side waits on an endpoint made by address, and says whether that is
    /// news. It opens the link, so the peer's death shows, and makes the peer say goodbye even if it
    /// has never sent anything.
    pub fn greet(&mut self, id: EndpointId) -> bool {
        let unsaid = |e: &Endpoint| e.number() & LISTENED == 0 && !e.handshake.hello_sent;
        let Some(own) = self.endpoints.mut_if(id, unsaid) else {
            return false;
        };
        own.handshake.hello_sent = true;
        let endpoint = own.opposite();
        self.peers.tell(own.peer(), Frame::Hello { endpoint });
        true
    }

    /// The other end of the endpoint `number` is there, and must hear when this one is gone.
    pub fn greeted(&mut self, peer: PeerId, number: u32) {
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.out.spoken.set(true);
        }
        let found = self.find(peer, number);
        let gone = match found.and_then(|id| self.endpoints.get(id)) {
            Some(endpoint) => endpoint.failure().is_some() && !endpoint.handshake.close_sent,
            None => number & SERVER == 0 && !self.is_claimable(peer, number),
        };
        if gone {
            let endpoint = opposite(number);
            self.peers.tell(peer, Frame::Close { endpoint });
        }
    }

    /// The other end of the endpoint `number` has been closed. Returns the endpoint if it goes on
    /// working, as all but the stream of one does that was made by address.
    pub fn closed_by_peer(&mut self, peer: PeerId, number: u32) -> Option<EndpointId> {
        let found = self.find(peer, number);
        let pairing = &mut self.peers.get_mut(peer)?.pairing;
        let Some(id) = found else {
            pairing.note_closed(number);
            if pairing.closed_early.len() > MOST_GAPS {
                let cause = wire::violation("word of a million open endpoints");
                self.peers.expel(peer, cause);
            }
            return None;
        };
        let endpoint = self.endpoints.mut_if(id, |e| !e.is_closed_by_peer())?;
        endpoint.handshake.close_heard = true;
        if number & LISTENED != 0 {
            endpoint.handshake.close_sent = true;
            self.fail_endpoint(id, &wire::failure(ErrorKind::PeerFailed));
            return None;
        }
        let mut oldest = Some(id);
        if endpoint.holders.exposed && !endpoint.holders.owned {
            pairing.retired.push_back(id);
            let too_many = pairing.retired.len() > RETIRED_KEPT;
            oldest = too_many.then(|| pairing.retired.pop_front()).flatten();
        }
        if let Some(oldest) = oldest
            && let Some(endpoint) = self.endpoints.get_mut(oldest)
        {
            endpoint.holders.retired = true;
            self.review(oldest);
        }
        Some(id)
    }
}
