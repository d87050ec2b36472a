//! A lane's links: their credits, their flushes, and which of them need attention.

use super::directory::Directory;
use super::send_queue::SendQueue;
use crate::links::{Key, LinkSet, LinkTable, link_set};
use crate::room::RoomReports;
use crate::{Link, MAX_RAILS, Token};
use arrayvec::ArrayVec;
use derive_more::{Deref, DerefMut};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::mem::{replace, take};
use ucs::Error;
use ucs::slab::{Handle, Slab};

/// One of a link's ways to its peer. It keeps the order of its requests.
#[derive(Clone, Copy)]
pub(crate) struct Rail {
    /// The send queue that it holds, if any.
    pub queue: Handle,
    /// The same while the link may post there with no question to its transport, and otherwise none.
    pub(super) open: Handle,
    /// The index of our port and of the peer's.
    pub ends: (u8, u8),
    /// Whether it has had puts since the last confirmation was asked for.
    pub(super) unconfirmed: bool,
    /// How many confirmations it has asked for, and got.
    pub(super) asked: u64,
    pub(super) confirmed: u64,
}

impl Rail {
    pub(super) fn new(ends: (u8, u8)) -> Self {
        Self {
            queue: Handle::NONE,
            open: Handle::NONE,
            ends,
            unconfirmed: false,
            asked: 0,
            confirmed: 0,
        }
    }

    /// Gives up its send queue.
    pub fn release(&mut self) {
        (self.queue, self.open) = (Handle::NONE, Handle::NONE);
    }

    /// Whether a flush has to ask for a confirmation.
    pub(super) fn is_busy(&self, sends: &Slab<SendQueue>) -> bool {
        self.unconfirmed || sends.get(self.queue).is_some_and(SendQueue::has_tokens)
    }

    /// Whether all its requests have taken effect.
    pub(super) fn is_settled(&self, sends: &Slab<SendQueue>) -> bool {
        !self.is_busy(sends) && self.confirmed == self.asked
    }
}

/// A rail whose earlier requests must take effect before any other rail goes on.
#[derive(Clone, Copy)]
pub(super) struct Fence {
    pub rail: usize,
    /// The confirmation that will show it, once that has been asked for.
    pub until: Option<u64>,
}

/// This end of a link. `R` is what its transport keeps.
pub(crate) struct Peer<R> {
    pub route: R,
    /// None until the peer's address is known.
    pub rails: ArrayVec<Rail, MAX_RAILS>,
    /// How many of them the layer above may name.
    pub(super) striped: usize,
    /// The one that leads to the peer's first port, which performs the atomics. A link that has yet
    /// to learn its rails has no room on any.
    pub(super) atomic_rail: Option<u8>,
    /// The widths of the masked ones that it serves.
    pub(super) masked_widths: u8,
    /// Whether the layer above has let go of it, so that it lives on only to say goodbye.
    pub gone: bool,
    /// Set by every message from the peer.
    pub heard: bool,
    /// Why it is about to be reported down.
    pub(super) failure: Option<Error>,
    pub(super) beacon: (u64, [u32; MAX_RAILS]),
    /// How many frames and notifications it may send.
    pub(super) credits: u32,
    /// How many it has received and not yet given credit for.
    pub(super) owed: u16,
    /// Flushes in order, each with the confirmation that it waits for on every rail.
    pub(super) flushes: VecDeque<(Token, [u64; MAX_RAILS])>,
    pub(super) fence: Option<Fence>,
    scheduled: bool,
    /// Whether an operation has found no room that only the peer or the transport can make.
    pub(super) awaits_peer: bool,
}

impl<R> Peer<R> {
    /// The send queues that it holds.
    pub fn queues(&self) -> SmallVec<[Handle; MAX_RAILS]> {
        let all = self.rails.iter().map(|rail| rail.queue);
        all.filter(|&queue| queue != Handle::NONE).collect()
    }

    /// Has its next operation on each rail but one look at its state, and ask its transport.
    fn shut(&mut self, but: Option<usize>) {
        let rails = self.rails.iter_mut().enumerate();
        (rails.filter(|it| Some(it.0) != but)).for_each(|it| it.1.open = Handle::NONE);
    }

    /// Holds its other rails back until this one's requests so far have taken effect.
    pub(super) fn fence_behind(&mut self, rail: usize) {
        self.fence = Some(Fence { rail, until: None });
        self.shut(Some(rail));
    }

    /// Marks it as gone, and returns whether it was so already and why it had failed.
    pub(super) fn leave(&mut self) -> (bool, Option<Error>) {
        self.shut(None);
        (replace(&mut self.gone, true), self.failure.take())
    }

    /// Takes the oldest flush, if all its confirmations have come.
    pub(super) fn next_flushed(&mut self) -> Option<Token> {
        let mut rails = self.rails.iter().zip(self.flushes.front()?.1);
        let confirmed = rails.all(|(rail, wanted)| rail.confirmed >= wanted);
        confirmed.then(|| Some(self.flushes.pop_front()?.0))?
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
    pub senders: Directory<Link>,
    /// Links that may have failed.
    pub(super) failed: Vec<Link>,
    /// Links that may have something of the lane's own to send.
    pub(super) scheduled: VecDeque<Link>,
    /// Whether one of them has yet to have its first try. The others wait for a completion.
    pub(super) has_news: bool,
    /// Links that have found no room in what all links share: queues, completions and buffers.
    pub(super) refused: LinkSet,
    pub(super) room: RoomReports,
    /// A peer that is owed this many credits gets them without waiting for a frame.
    pub(super) overdue: u16,
}

impl<R> Links<R> {
    pub(super) fn new(window: u16) -> Self {
        Self {
            table: LinkTable::default(),
            senders: Directory::new(Link(0)),
            failed: Vec::new(),
            scheduled: VecDeque::new(),
            has_news: false,
            refused: link_set(),
            room: RoomReports::new(),
            overdue: window.div_ceil(2),
        }
    }

    /// Adds a link under a number that is not in use.
    pub fn add(&mut self, link: Link, key: Option<Key>, route: R) -> &mut Peer<R> {
        let peer = Peer {
            route,
            rails: ArrayVec::new(),
            striped: 1,
            atomic_rail: Some(0),
            masked_widths: u8::MAX,
            gone: false,
            heard: false,
            failure: None,
            beacon: Default::default(),
            credits: 0,
            owed: 0,
            flushes: VecDeque::new(),
            fence: None,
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
            peer.shut(None);
            self.failed.push(link);
        }
    }

    /// Whether some link is waiting to be reported down.
    pub fn any_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Notes a message of the link, which returns `credits` and takes one of the peer's if `counted`.
    #[inline(always)]
    pub(super) fn hear(&mut self, link: Link, credits: u16, counted: bool) {
        let Some(peer) = self.table.get_mut(link) else {
            return;
        };
        (peer.heard, peer.owed) = (true, peer.owed.wrapping_add(counted.into()));
        let overdue = counted && peer.owed >= self.overdue;
        if credits > 0 {
            peer.credits = peer.credits.saturating_add(credits.into());
            if peer.awaits_peer {
                self.relieve_by_peer(link);
            }
        }
        if overdue {
            self.schedule(link);
        }
    }

    /// Whether a turn has more to do than to take completions.
    #[inline(always)]
    pub(super) fn need_attention(&self) -> bool {
        self.failed.len() | self.scheduled.len() != 0 || self.room.any_due()
    }

    /// Gives the link a turn to send at the end of every poll, until it has nothing left.
    #[inline(never)]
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
    #[inline(never)]
    pub fn relieve(&mut self) {
        while let Some(link) = self.refused.pop() {
            self.room.gain(link);
        }
    }

    /// Notes that the peer has given credits, or that the transport has a queue for the link.
    #[inline(never)]
    pub fn relieve_by_peer(&mut self, link: Link) {
        if (self.get_mut(link)).is_some_and(|peer| take(&mut peer.awaits_peer)) {
            self.room.gain(link);
        }
    }
}

/// The sender's name for what arrives on a connected queue pair.
#[inline]
pub(crate) fn sender_of(port: usize, pair: u32) -> u64 {
    (port as u64) << 32 | u64::from(pair)
}
