//! A peer: one channel of another worker. Its endpoints share its link, credit and control queue.
//! It lasts until either worker ends, or its link is [freed](super::release).

use super::allowance::{Allowance, WINDOW};
use super::credit::{Credit, INITIAL};
use super::nudge::Awaited;
use super::pairing::Pairing;
use super::queue::{Control, Turns};
use super::release::{Releases, Use};
use crate::address::Address;
use crate::request::{EndpointId, PeerId, RequestId};
use crate::wire::Frame;
use foldhash::HashMap;
use smallvec::SmallVec;
use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use ucs::Error;
use ucs::list::{Links, List};
use ucs::slab::Slab;
use uct::{Link, WorkerId};

/// A link, and the index of its lane.
pub(crate) type LaneLink = (usize, Link);

/// The way out to a peer. Its endpoints share it, so that an attempt need not look the peer up.
pub(super) struct Outbound {
    pub lane: usize,
    pub link: Link,
    /// What this side may still send.
    pub credit: Cell<usize>,
    pub allowance: Cell<usize>,
    /// Whether any frame has been sent, or the peer is known to wait for one.
    pub spoken: Cell<bool>,
    /// Whether the peer was not polling when this side last looked. It counts as away at first.
    pub away: Cell<bool>,
}

impl Outbound {
    pub fn new((lane, link): LaneLink) -> Rc<Self> {
        let (credit, spoken) = (INITIAL.into(), false.into());
        Rc::new(Self {
            lane,
            link,
            credit,
            allowance: WINDOW.into(),
            spoken,
            away: true.into(),
        })
    }
}

pub(crate) struct Peer {
    pub(super) out: Rc<Outbound>,
    /// Frames may also come in on the peer's own choice of lane.
    links: SmallVec<[LaneLink; 1]>,
    pub worker: WorkerId,
    pub channel: u32,
    /// Unknown while only the peer has connected.
    pub address: Option<Address>,
    /// Whether the lane holds frames that it has not written, and the requests that wait for that.
    pub(super) gathered: bool,
    pub(super) unwritten: Vec<RequestId>,
    pub(super) credit: Credit,
    pub(super) allowance: Allowance,
    /// Whether it is still wanted, and whether it is listed for a look at that.
    pub(super) usage: Use,
    pub(super) lingering: bool,
    pub(super) turns: Turns,
    pub(super) pairing: Pairing,
    pub(super) awaited: Awaited,
    pub(super) last_pull: RequestId,
    /// The requests that none of its endpoints lists.
    pub(super) requests: List,
    /// The endpoints whose close waits for its link to deliver.
    pub(super) closing: Vec<EndpointId>,
    /// By token, the envelopes that its device serves, each with the receive that reads it.
    pub served: HashMap<u64, Option<RequestId>>,
}

impl Peer {
    /// Whether it has no endpoint, request or frame.
    pub(super) fn is_idle(&self) -> bool {
        let is_sending = self.gathered || !self.turns.control.is_empty();
        self.pairing.endpoints.is_empty() && self.requests.is_empty() && !is_sending
    }
}

/// A protocol's own state for each peer. It is asked only about peers that are there.
pub(crate) struct PerPeer<T>(Vec<T>);

impl<T> Default for PerPeer<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Default> PerPeer<T> {
    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&T> {
        self.0.get(peer.0.index())
    }

    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut T> {
        self.0.get_mut(peer.0.index())
    }

    #[inline]
    pub fn entry(&mut self, peer: PeerId) -> &mut T {
        if self.0.len() <= peer.0.index() {
            self.0.resize_with(peer.0.index() + 1, T::default);
        }
        &mut self.0[peer.0.index()]
    }

    /// Leaves the state of a new peer.
    pub fn take(&mut self, peer: PeerId) -> T {
        self.get_mut(peer).map(std::mem::take).unwrap_or_default()
    }
}

/// The peer of a link, and the same again until it has broken the protocol.
#[derive(Clone, Copy)]
struct LinkOwner {
    peer: PeerId,
    heard: PeerId,
}

const NO_OWNER: LinkOwner = LinkOwner {
    peer: PeerId::NONE,
    heard: PeerId::NONE,
};

/// Every peer of a worker, found by name or by link.
#[derive(Default)]
pub(crate) struct Peers {
    pub(super) slots: Slab<Peer>,
    by_name: HashMap<(WorkerId, u32), PeerId>,
    /// By link, and within that by lane.
    owners: Vec<LinkOwner>,
    /// How many links each lane has, and a bit for each that has any.
    link_counts: Vec<usize>,
    linked: u32,
    /// The peers that have something to send, and no reason to think that their lane is full.
    ready: VecDeque<PeerId>,
    /// The peers that have failed and are yet to be torn down.
    broken: Vec<(PeerId, Error)>,
    /// How many are `gathered`.
    pub(super) gathering: usize,
    /// The peer for which a control entry was queued last.
    last_posted: Option<PeerId>,
    pub(super) request_links: Links,
    pub(super) releases: Releases,
}

impl Peers {
    pub(super) fn new(lanes: usize) -> Self {
        let link_counts = vec![0; lanes];
        Self {
            link_counts,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.slots.get(id.0)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.slots.get_mut(id.0)
    }

    /// Its worker, or zero once it is gone.
    #[inline(always)]
    pub fn worker(&self, id: PeerId) -> WorkerId {
        self.get(id).map_or(WorkerId(0), |peer| peer.worker)
    }

    pub fn count(&self) -> usize {
        self.slots.len()
    }

    pub fn find(&self, worker: WorkerId, channel: u32) -> Option<PeerId> {
        self.by_name.get(&(worker, channel)).copied()
    }

    #[inline(always)]
    fn place(&self, (lane, link): LaneLink) -> usize {
        link.0 as usize * self.link_counts.len() + lane
    }

    /// The peer whose frames come on this link.
    #[inline(always)]
    pub fn heard_on(&self, link: LaneLink) -> PeerId {
        self.owners
            .get(self.place(link))
            .map_or(PeerId::NONE, |owner| owner.heard)
    }

    /// A bit for each lane that has a link.
    #[inline(always)]
    pub fn linked(&self) -> u32 {
        self.linked
    }

    pub fn links(&self, id: PeerId) -> SmallVec<[LaneLink; 1]> {
        self.get(id)
            .map(|peer| peer.links.clone())
            .unwrap_or_default()
    }

    /// Adds a link to its peer, which is made if this is its first.
    pub fn link_up(&mut self, (lane, link): LaneLink, worker: WorkerId, channel: u32) -> PeerId {
        let make = || {
            PeerId(self.slots.insert(Peer {
                out: Outbound::new((lane, link)),
                links: SmallVec::new(),
                worker,
                channel,
                address: None,
                gathered: false,
                unwritten: Vec::new(),
                credit: Credit::default(),
                allowance: Allowance::default(),
                usage: Use::Quiet,
                lingering: false,
                turns: Turns::default(),
                pairing: self.releases.pairing((worker, channel)),
                awaited: Awaited::default(),
                last_pull: RequestId::NONE,
                requests: List::default(),
                closing: Vec::new(),
                served: HashMap::default(),
            }))
        };
        let peer = *self.by_name.entry((worker, channel)).or_insert_with(make);
        if let Some(peer) = self.get_mut(peer) {
            peer.links.push((lane, link));
        }
        let place = self.place((lane, link));
        self.owners
            .resize(self.owners.len().max(place + 1), NO_OWNER);
        self.owners[place] = LinkOwner { peer, heard: peer };
        self.link_counts[lane] += 1;
        self.linked |= 1 << lane;
        peer
    }

    /// Forgets a link, and returns its peer.
    pub fn link_down(&mut self, gone @ (lane, _): LaneLink) -> Option<PeerId> {
        let place = self.place(gone);
        let id = std::mem::replace(self.owners.get_mut(place)?, NO_OWNER).peer;
        self.get_mut(id)?.links.retain(|link| *link != gone);
        self.link_counts[lane] -= 1;
        if self.link_counts[lane] == 0 {
            self.linked &= !(1 << lane);
        }
        Some(id)
    }

    /// Books the peer's tear-down. From now on its name leads to a new peer.
    #[cold]
    pub fn fail(&mut self, id: PeerId, cause: Error) {
        if let Some(peer) = self.slots.get_mut(id.0)
            && self.by_name.get(&(peer.worker, peer.channel)) == Some(&id)
        {
            self.by_name.remove(&(peer.worker, peer.channel));
            self.releases.succeed(peer, &cause);
            self.broken.push((id, cause));
        }
    }

    /// [`Peers::dismiss`] for a fault, which is logged.
    #[cold]
    pub fn expel(&mut self, id: PeerId, cause: Error) {
        ucs::log!(WARN, "dropping a peer: {cause}");
        self.dismiss(id, cause);
    }

    /// As [`Peers::fail`], and nothing more that it sends is read.
    pub(super) fn dismiss(&mut self, id: PeerId, cause: Error) {
        // The call that is under way ends with its tear-down.
        self.last_posted = Some(id);
        for link in self.links(id) {
            let place = self.place(link);
            self.owners[place].heard = PeerId::NONE;
        }
        self.fail(id, cause);
    }

    #[inline(always)]
    pub fn next_broken(&mut self) -> Option<(PeerId, Error)> {
        self.broken.pop()
    }

    /// Puts the peer on the ready list, and returns it.
    #[inline]
    pub fn make_ready(&mut self, id: PeerId) -> Option<&mut Peer> {
        let peer = self.slots.get_mut(id.0)?;
        if !std::mem::replace(&mut peer.turns.ready, true) {
            self.ready.push_back(id);
        }
        Some(peer)
    }

    /// The ready list. Whoever takes a peer from it ends its round with
    /// [`Net::end_round`](super::Net::end_round).
    #[inline(always)]
    pub fn ready(&mut self) -> &mut VecDeque<PeerId> {
        &mut self.ready
    }

    /// Queues an answer or a control frame, unless the peer is gone.
    #[inline(always)]
    pub fn post(&mut self, id: PeerId, entry: Control) {
        if let Some(peer) = self.make_ready(id) {
            peer.turns.control.push_back(entry);
            self.last_posted = Some(id);
        }
    }

    /// Queues a control frame that has no body.
    pub fn tell(&mut self, id: PeerId, frame: Frame) {
        self.post(id, Control::Frame(frame));
    }

    /// [`Peers::tell`], unless the same frame is the last in the queue.
    pub fn tell_once(&mut self, id: PeerId, frame: Frame) {
        let last = self.get(id).and_then(|peer| peer.turns.control.back());
        if !matches!(last, Some(&Control::Frame(last)) if last == frame) {
            self.tell(id, frame);
        }
    }

    /// The peer that the call now ending has queued a control entry for, if it has.
    #[inline(always)]
    pub fn take_last_posted(&mut self) -> Option<PeerId> {
        self.last_posted.take()
    }

    /// How many have frames that their lane has not written.
    #[inline(always)]
    pub fn gathering(&self) -> usize {
        self.gathering
    }

    /// Zero unless one needs a turn.
    #[inline(always)]
    pub(super) fn work(&self) -> usize {
        self.ready.len() | self.broken.len() | self.gathering
    }
}
