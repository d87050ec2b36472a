//! A lane's links: their credits, their flushes, and which of them need attention.

use super::Card;
use crate::links::{LinkSet, link_set};
use crate::room::RoomReports;
use crate::{Link, MAX_RAILS, Token};
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use ucs::Error;
use ucs::slab::Handle;

/// This end of a link. `R` is what its transport keeps.
pub(crate) struct Peer<R> {
    pub route: R,
    /// The send queue that it holds on each rail, if any.
    pub queues: [Handle; MAX_RAILS],
    pub rails: usize,
    /// Whether the layer above has let go of it, so that it lives on only to say goodbye.
    pub gone: bool,
    /// Set by every message from the peer.
    pub heard: bool,
    /// Set by every request that the peer's device acknowledges.
    pub acknowledged: bool,
    /// Why it is about to be reported down.
    pub(super) failure: Option<Error>,
    pub(super) beacon: (u64, [u32; MAX_RAILS]),
    /// How many frames and notifications it may send.
    pub(super) credits: u32,
    /// How many it has received and not yet given credit for.
    pub(super) owed: u32,
    /// The rails, one bit each, with puts that no flush has followed.
    pub(super) unflushed: u8,
    /// How many requests with a token are outstanding on each rail.
    pub(super) tokens: [u32; MAX_RAILS],
    /// Flushes in order, each with the rails that it still waits for.
    pub(super) flushes: VecDeque<(Token, u8)>,
    scheduled: bool,
    /// Whether an operation has found no room that only the peer can make.
    pub(super) awaits_peer: bool,
}

impl<R> Peer<R> {
    /// Takes in the peer's card, before anything is sent.
    pub fn learn(&mut self, card: &Card, rails: usize) {
        (self.rails, self.credits, self.beacon) =
            (rails, card.window.into(), (card.beacon, card.beacon_key));
    }

    /// Whether it is about to be reported down.
    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }
}

/// Hashes a sender's name on every message. Only peers that knew our secret get to add one.
#[derive(Default)]
pub(crate) struct Multiply(u64);

impl Hasher for Multiply {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        self.0 = (self.0 ^ word)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(26);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }
}

pub(crate) struct Links<R> {
    peers: Vec<Option<Peer<R>>>,
    /// The link of each sender: a signature, or else [`Links::sender_of`] a queue pair.
    pub senders: HashMap<u64, Link, BuildHasherDefault<Multiply>>,
    /// Links that may have failed.
    pub(super) failed: Vec<Link>,
    /// Links that may have something of the lane's own to send.
    pub(super) scheduled: VecDeque<Link>,
    /// Links that have found no room in what all links share: queues, completions and buffers.
    pub(super) refused: LinkSet,
    pub(super) room: RoomReports,
}

impl<R> Links<R> {
    pub(super) fn new() -> Self {
        Self {
            peers: Vec::new(),
            senders: HashMap::default(),
            failed: Vec::new(),
            scheduled: VecDeque::new(),
            refused: link_set(),
            room: RoomReports::new(),
        }
    }

    /// The sender's name for what arrives on a connected queue pair.
    #[inline]
    pub fn sender_of(rail: usize, pair: u32) -> u64 {
        (rail as u64) << 32 | u64::from(pair)
    }

    pub fn insert(&mut self, link: Link, route: R) -> &mut Peer<R> {
        let index = link.0 as usize;
        self.peers
            .resize_with(self.peers.len().max(index + 1), || None);
        self.peers[index].insert(Peer {
            route,
            queues: [Handle::NONE; MAX_RAILS],
            rails: 1,
            gone: false,
            heard: false,
            acknowledged: false,
            failure: None,
            beacon: Default::default(),
            credits: 0,
            owed: 0,
            unflushed: 0,
            tokens: [0; MAX_RAILS],
            flushes: VecDeque::new(),
            scheduled: false,
            awaits_peer: false,
        })
    }

    pub fn remove(&mut self, link: Link) -> Option<Peer<R>> {
        self.peers.get_mut(link.0 as usize)?.take()
    }

    #[inline(always)]
    pub fn get(&self, link: Link) -> Option<&Peer<R>> {
        self.peers.get(link.0 as usize)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, link: Link) -> Option<&mut Peer<R>> {
        self.peers.get_mut(link.0 as usize)?.as_mut()
    }

    /// Every index that a link may have.
    pub fn indices(&self) -> impl ExactSizeIterator<Item = Link> + use<R> {
        (0..self.peers.len() as u32).map(Link)
    }

    /// Has the link reported down, once what it has received is delivered. The first cause counts.
    #[cold]
    pub fn fail(&mut self, link: Link, cause: Error) {
        if let Some(peer) = self.get_mut(link).filter(|peer| !peer.has_failed()) {
            peer.failure = Some(cause);
            self.failed.push(link);
        }
    }

    /// Whether some link is waiting to be reported down.
    pub fn any_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Gives the link a turn to send at the end of every poll, until it has nothing left.
    pub fn schedule(&mut self, link: Link) {
        if self
            .get_mut(link)
            .is_some_and(|peer| !std::mem::replace(&mut peer.scheduled, true))
        {
            self.scheduled.push_back(link);
        }
    }

    /// Ends the turn of the first scheduled link, and returns it.
    pub(super) fn next_scheduled(&mut self) -> Option<Link> {
        let link = self.scheduled.pop_front()?;
        self.get_mut(link)?.scheduled = false;
        Some(link)
    }

    /// Notes that room has been made in what all links share.
    #[inline]
    pub fn relieve(&mut self) {
        while let Some(link) = self.refused.pop() {
            self.room.gain(link);
        }
    }

    /// Notes that the peer has become ready or has given credits.
    #[inline]
    pub fn relieve_by_peer(&mut self, link: Link) {
        if (self.get_mut(link)).is_some_and(|peer| std::mem::take(&mut peer.awaits_peer)) {
            self.room.gain(link);
        }
    }
}
