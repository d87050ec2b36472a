//! A lane's links: their credits, their flushes, and which of them need attention.

use super::LaneAddress;
use crate::links::{Key, LinkSet, LinkTable, link_set};
use crate::room::RoomReports;
use crate::{Link, MAX_RAILS, Token};
use derive_more::{Deref, DerefMut};
use foldhash::HashMap;
use std::collections::VecDeque;
use std::mem::{replace, take};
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
    /// Takes in the peer's address, before anything is sent.
    pub fn learn(&mut self, theirs: &LaneAddress, rails: usize) {
        (self.rails, self.credits) = (rails, theirs.window.into());
        self.beacon = (theirs.beacon, theirs.beacon_key);
    }

    /// Whether it is about to be reported down.
    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }
}

#[derive(Deref, DerefMut)]
pub(crate) struct Links<R> {
    #[deref]
    #[deref_mut]
    table: LinkTable<Peer<R>>,
    /// The link of each sender: a signature, or else [`sender_of`] a queue pair.
    pub senders: HashMap<u64, Link>,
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
            table: LinkTable::default(),
            senders: HashMap::default(),
            failed: Vec::new(),
            scheduled: VecDeque::new(),
            refused: link_set(),
            room: RoomReports::new(),
        }
    }

    /// Adds a link under a number that is not in use.
    pub fn add(&mut self, link: Link, key: Option<Key>, route: R) -> &mut Peer<R> {
        let peer = Peer {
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
        };
        self.table.insert(link, key, peer)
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
        if (self.get_mut(link)).is_some_and(|peer| !replace(&mut peer.scheduled, true)) {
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
        if (self.get_mut(link)).is_some_and(|peer| take(&mut peer.awaits_peer)) {
            self.room.gain(link);
        }
    }
}

/// The sender's name for what arrives on a connected queue pair.
#[inline]
pub(crate) fn sender_of(rail: usize, pair: u32) -> u64 {
    (rail as u64) << 32 | u64::from(pair)
}
