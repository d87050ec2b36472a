//! A pair: this worker and one channel of another. Its endpoints share its link, credit and queues.

use super::control::Control;
use crate::Address;
use crate::memory::key::Description;
use crate::proto::{assembly::Assembly, credit::Credit};
use foldhash::HashMap;
use smallvec::SmallVec;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{OnceLock, Weak};
use ucs::Error;
use ucs::memory::Mapping;
use ucs::slab::{Handle, Slab};
use uct::{Link, WorkerId};

pub(crate) struct Pair {
    /// The way out. Frames may also come in on the peer's own choice of lane, which `links` adds.
    pub lane: usize,
    pub link: Link,
    pub credit: Credit,
    /// Whether any frame has been sent, or the peer has said that it waits for one.
    pub spoken: bool,
    /// The region and endpoint of the last `PUT_AIM` that was sent, and of the last that arrived.
    pub aim: Option<[u64; 2]>,
    pub aimed: [u64; 2],
    pub links: SmallVec<[(usize, Link); 1]>,
    pub peer: WorkerId,
    pub channel: u32,
    /// Unknown while only the peer has connected.
    pub address: Option<Address>,

    /// Replies and control frames, which no fence or credit holds back.
    pub control: VecDeque<Control>,
    /// The endpoints that have something to send, in turn.
    pub waiting: VecDeque<Handle>,
    pub on_agenda: bool,
    /// Whether the control queue had the last turn.
    pub control_went: bool,
    /// Whether the lane holds frames that it has not written, and the requests that wait for that.
    pub gathered: bool,
    pub unwritten: Vec<Handle>,
    /// The request whose message is under way in fragments, and the peer's such message.
    pub fragmenting: Handle,
    pub assembly: Option<Assembly>,
    /// By token, the envelopes that the peer's device serves, each with the receive that reads it.
    pub served: HashMap<u64, Handle>,

    pub endpoints: HashMap<u32, Handle>,
    /// The number of the next endpoint that this side makes by address.
    pub next_number: u32,
    /// The endpoints that the peer closed before this side made theirs.
    pub closed_early: Numbers,
    /// Reply endpoints whose other end has closed, oldest first.
    pub retired: VecDeque<Handle>,
    /// Keys that wait for their region's file.
    pub wanted_files: Vec<(Description, Weak<OnceLock<Mapping>>)>,
}

/// A set of numbers, kept as ranges from their first to their last.
#[derive(Default)]
pub(crate) struct Numbers(BTreeMap<u32, u32>);

impl Numbers {
    pub fn insert(&mut self, number: u32) {
        let last = number
            .checked_add(1)
            .and_then(|next| self.0.remove(&next))
            .unwrap_or(number);
        match self.0.range_mut(..=number).next_back() {
            Some((_, end)) if end.saturating_add(1) >= number => *end = last.max(*end),
            _ => drop(self.0.insert(number, last)),
        }
    }

    pub fn contains(&self, number: u32) -> bool {
        self.0
            .range(..=number)
            .next_back()
            .is_some_and(|(_, &last)| number <= last)
    }
}

#[derive(Clone, Copy)]
struct Route {
    pair: Handle,
    /// The same, until the pair has broken the protocol.
    heard: Handle,
}

const NO_ROUTE: Route = Route {
    pair: Handle::NONE,
    heard: Handle::NONE,
};

/// Every pair of a worker, found by peer or by link.
pub(crate) struct Pairs {
    pub slots: Slab<Pair>,
    by_peer: HashMap<(WorkerId, u32), Handle>,
    /// By link, and within that by lane.
    routes: Vec<Route>,
    /// How many links each lane has.
    links: Vec<usize>,
    /// A bit for each lane that has a link.
    pub linked: u32,
    /// The pairs that have something to send.
    pub agenda: VecDeque<Handle>,
    /// The pairs that have failed and are yet to be buried.
    pub broken: Vec<(Handle, Error)>,
    /// How many pairs are `gathered`.
    pub gathering: usize,
}

impl Pairs {
    pub fn new(lanes: usize) -> Self {
        Self {
            slots: Slab::default(),
            by_peer: HashMap::default(),
            routes: Vec::new(),
            links: vec![0; lanes],
            linked: 0,
            agenda: VecDeque::new(),
            broken: Vec::new(),
            gathering: 0,
        }
    }

    #[inline(always)]
    fn route(&self, lane: usize, link: Link) -> usize {
        link.0 as usize * self.links.len() + lane
    }

    pub fn find(&self, peer: WorkerId, channel: u32) -> Option<Handle> {
        self.by_peer.get(&(peer, channel)).copied()
    }

    /// Adds a link to its pair, which is made if this is its first.
    pub fn link_up(&mut self, lane: usize, link: Link, peer: WorkerId, channel: u32) -> Handle {
        let id = *self.by_peer.entry((peer, channel)).or_insert_with(|| {
            self.slots.insert(Pair {
                lane,
                link,
                credit: Credit::default(),
                spoken: false,
                aim: None,
                aimed: [0; 2],
                links: SmallVec::new(),
                peer,
                channel,
                address: None,
                control: VecDeque::new(),
                waiting: VecDeque::new(),
                on_agenda: false,
                control_went: false,
                gathered: false,
                unwritten: Vec::new(),
                fragmenting: Handle::NONE,
                assembly: None,
                served: HashMap::default(),
                endpoints: HashMap::default(),
                next_number: 0,
                closed_early: Numbers::default(),
                retired: VecDeque::new(),
                wanted_files: Vec::new(),
            })
        });
        if let Some(pair) = self.slots.get_mut(id) {
            pair.links.push((lane, link));
        }
        let index = self.route(lane, link);
        self.routes
            .resize(self.routes.len().max(index + 1), NO_ROUTE);
        self.routes[index] = Route {
            pair: id,
            heard: id,
        };
        self.links[lane] += 1;
        self.linked |= 1 << lane;
        id
    }

    /// Forgets a link, and returns its pair.
    pub fn link_down(&mut self, lane: usize, link: Link) -> Option<Handle> {
        let index = self.route(lane, link);
        let id = std::mem::replace(self.routes.get_mut(index)?, NO_ROUTE).pair;
        self.slots
            .get_mut(id)?
            .links
            .retain(|known| *known != (lane, link));
        self.links[lane] -= 1;
        if self.links[lane] == 0 {
            self.linked &= !(1 << lane);
        }
        Some(id)
    }

    /// The pair whose frames come on this link, or a handle that finds none.
    #[inline(always)]
    pub fn heard_on(&self, lane: usize, link: Link) -> Handle {
        self.routes
            .get(self.route(lane, link))
            .map_or(Handle::NONE, |route| route.heard)
    }

    /// Books the pair's burial. From now on its peer gets a new pair.
    #[cold]
    pub fn fail(&mut self, id: Handle, cause: Error) {
        let Some(pair) = self.slots.get(id) else {
            return;
        };
        if self.find(pair.peer, pair.channel) == Some(id) {
            self.by_peer.remove(&(pair.peer, pair.channel));
            self.broken.push((id, cause));
        }
    }

    /// As [`Pairs::fail`], and nothing more that it sends is read.
    #[cold]
    pub fn expel(&mut self, id: Handle, cause: Error) {
        tracing::warn!("dropping a peer: {cause}");
        for &(lane, link) in self.slots.get(id).map_or(&[][..], |pair| &pair.links) {
            let index = self.route(lane, link);
            self.routes[index].heard = Handle::NONE;
        }
        self.fail(id, cause);
    }

    /// Puts the pair on the agenda, and returns it.
    #[inline]
    pub fn list(&mut self, id: Handle) -> Option<&mut Pair> {
        let pair = self.slots.get_mut(id)?;
        if !std::mem::replace(&mut pair.on_agenda, true) {
            self.agenda.push_back(id);
        }
        Some(pair)
    }

    /// Queues a reply or control frame, unless the pair is gone.
    #[inline(always)]
    pub fn post(&mut self, id: Handle, control: Control) {
        if let Some(pair) = self.list(id) {
            pair.control.push_back(control);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Numbers;

    #[test]
    fn neighbouring_numbers_share_a_range() {
        let mut numbers = Numbers::default();
        [3, 1, 2, 2, 4, 9, u32::MAX]
            .into_iter()
            .for_each(|n| numbers.insert(n));
        assert_eq!(
            (0..11).filter(|&n| numbers.contains(n)).collect::<Vec<_>>(),
            [1, 2, 3, 4, 9]
        );
        assert_eq!(numbers.0.len(), 3);
    }
}
