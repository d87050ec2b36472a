//! Matches tags: a message with the oldest receive that it fits, a receive with the oldest message.
//!
//! Receives sit in a plain queue while matches are found near its front, and move to a hash index
//! when they are not. So an exact tag costs the same however many wait, and few cost no hashing.

use foldhash::HashMap;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::hash::Hash;
use ucs::slab::{Handle, Slab};

/// How far the plain queue is searched before it is indexed.
const NEAR: usize = 8;

#[derive(Clone, Copy)]
struct Ends {
    first: Handle,
    last: Handle,
}

const NO_ENDS: Ends = Ends {
    first: Handle::NONE,
    last: Handle::NONE,
};

/// Doubly linked lists through the handles of one slab, each handle in at most one.
#[derive(Default)]
struct Links(Vec<(Handle, Handle)>);

impl Links {
    fn push(&mut self, ends: &mut Ends, id: Handle) {
        if self.0.len() <= id.index() {
            self.0.resize(id.index() + 1, (Handle::NONE, Handle::NONE));
        }
        self.0[id.index()] = (ends.last, Handle::NONE);
        match self.0.get_mut(ends.last.index()) {
            Some((_, next)) => *next = id,
            None => ends.first = id,
        }
        ends.last = id;
    }

    fn unlink(&mut self, ends: &mut Ends, id: Handle) {
        let (before, after) = self.0[id.index()];
        *self
            .0
            .get_mut(before.index())
            .map_or(&mut ends.first, |(_, next)| next) = after;
        *self
            .0
            .get_mut(after.index())
            .map_or(&mut ends.last, |(previous, _)| previous) = before;
    }
}

/// A first-in, first-out list for each key.
#[derive(Default)]
struct Chains<K> {
    ends: HashMap<K, Ends>,
    links: Links,
}

impl<K: Hash + Eq> Chains<K> {
    fn push(&mut self, key: K, id: Handle) {
        self.links.push(self.ends.entry(key).or_insert(NO_ENDS), id);
    }

    fn first(&self, key: K) -> Option<Handle> {
        self.ends.get(&key).map(|ends| ends.first)
    }

    fn remove(&mut self, key: K, id: Handle) {
        if let Entry::Occupied(mut ends) = self.ends.entry(key) {
            self.links.unlink(ends.get_mut(), id);
            if ends.get().first == Handle::NONE {
                ends.remove();
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Posted {
    tag: u64,
    mask: u64,
    id: Handle,
}

/// Posted receives by mask and masked tag. All are older than those in the plain queue.
#[derive(Default)]
struct Index {
    chains: Chains<(u64, u64)>,
    /// Each mask in use, with how many receives have it.
    masks: Vec<(u64, usize)>,
    /// By request, when it was posted.
    order: Vec<u64>,
    clock: u64,
}

impl Index {
    fn insert(&mut self, Posted { tag, mask, id }: Posted) {
        self.chains.push((mask, tag & mask), id);
        self.order.resize(self.order.len().max(id.index() + 1), 0);
        self.clock += 1;
        self.order[id.index()] = self.clock;
        match self.masks.iter_mut().find(|(known, _)| *known == mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((mask, 1)),
        }
    }

    fn remove(&mut self, Posted { tag, mask, id }: Posted) {
        self.chains.remove((mask, tag & mask), id);
        self.masks.retain_mut(|(known, count)| {
            *count -= usize::from(*known == mask);
            *count > 0
        });
    }

    fn take(&mut self, tag: u64) -> Option<Handle> {
        let fitting = self.masks.iter().filter_map(|&(mask, _)| {
            Some(Posted {
                tag,
                mask,
                id: self.chains.first((mask, tag & mask))?,
            })
        });
        let oldest = fitting.min_by_key(|posted| self.order[posted.id.index()])?;
        self.remove(oldest);
        Some(oldest.id)
    }
}

struct Waiting<M> {
    tag: u64,
    claimed: bool,
    message: M,
}

/// The posted receives of a worker, and its messages of type `M` that have none yet.
pub(crate) struct Matcher<M> {
    recent: VecDeque<Posted>,
    index: Index,
    messages: Slab<Waiting<M>>,
    by_tag: Chains<u64>,
    arrivals: Ends,
    arrival_links: Links,
}

impl<M> Default for Matcher<M> {
    fn default() -> Self {
        Self {
            recent: VecDeque::new(),
            index: Index::default(),
            messages: Slab::default(),
            by_tag: Chains::default(),
            arrivals: NO_ENDS,
            arrival_links: Links::default(),
        }
    }
}

impl<M> Matcher<M> {
    #[inline(always)]
    pub fn post(&mut self, tag: u64, mask: u64, id: Handle) {
        self.recent.push_back(Posted { tag, mask, id });
    }

    /// Removes and returns the oldest receive that takes `tag`.
    #[inline(always)]
    pub fn take_receive(&mut self, tag: u64) -> Option<Handle> {
        self.next_receive(tag)
            .inspect(|_| self.pop_receive())
            .or_else(|| self.search_receives(tag))
    }

    /// The oldest receive of all, if it takes `tag`.
    #[inline(always)]
    pub fn next_receive(&self, tag: u64) -> Option<Handle> {
        let first = self.recent.front()?;
        ((first.tag ^ tag) & first.mask == 0 && self.index.masks.is_empty()).then_some(first.id)
    }

    /// Removes what [`Matcher::next_receive`] found.
    #[inline(always)]
    pub fn pop_receive(&mut self) {
        self.recent.pop_front();
    }

    #[inline(always)]
    pub fn has_receives(&self) -> bool {
        self.recent.len() | self.index.masks.len() != 0
    }

    /// Whether any unclaimed message waits.
    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        self.arrivals.first != Handle::NONE
    }

    /// Whether a new receive has no message to look through, and room in the queue.
    #[inline(always)]
    pub fn posts_quickly(&self) -> bool {
        !self.has_messages() && self.recent.len() != self.recent.capacity()
    }

    #[inline(never)]
    fn search_receives(&mut self, tag: u64) -> Option<Handle> {
        self.index
            .take(tag)
            .or_else(|| self.take_near(|posted| (posted.tag ^ tag) & posted.mask == 0))
            .or_else(|| {
                if self.recent.len() <= NEAR {
                    return None;
                }
                self.recent
                    .drain(..)
                    .for_each(|posted| self.index.insert(posted));
                self.index.take(tag)
            })
    }

    fn take_near(&mut self, which: impl Fn(&Posted) -> bool) -> Option<Handle> {
        let at = self.recent.iter().take(NEAR).position(which)?;
        self.recent.remove(at).map(|posted| posted.id)
    }

    /// Removes a receive that is posted.
    pub fn unpost(&mut self, tag: u64, mask: u64, id: Handle) {
        if self.take_near(|posted| posted.id == id).is_none() {
            self.recent
                .drain(..)
                .for_each(|posted| self.index.insert(posted));
            self.index.remove(Posted { tag, mask, id });
        }
    }

    pub fn store(&mut self, tag: u64, message: M) -> Handle {
        let id = self.messages.insert(Waiting {
            tag,
            claimed: false,
            message,
        });
        self.by_tag.push(tag, id);
        self.arrival_links.push(&mut self.arrivals, id);
        id
    }

    /// The oldest unclaimed message that fits. A wildcard looks through those that came before it.
    #[inline(always)]
    pub fn find(&self, tag: u64, mask: u64) -> Option<Handle> {
        if self.arrivals.first == Handle::NONE {
            None
        } else {
            self.search_messages(tag, mask)
        }
    }

    fn search_messages(&self, tag: u64, mask: u64) -> Option<Handle> {
        if mask == u64::MAX {
            return self.by_tag.first(tag);
        }
        self.find_by(|found, _| (found ^ tag) & mask == 0)
    }

    /// The oldest unclaimed message that `which` picks by its tag and itself.
    pub fn find_by(&self, which: impl Fn(u64, &M) -> bool) -> Option<Handle> {
        let mut id = self.arrivals.first;
        while !self.get(id).map(|(tag, message)| which(tag, message))? {
            id = self.arrival_links.0[id.index()].1;
        }
        Some(id)
    }

    /// Hides a message from [`Matcher::find`].
    pub fn claim(&mut self, id: Handle) {
        if let Some(waiting) = self.messages.get_mut(id).filter(|waiting| !waiting.claimed) {
            waiting.claimed = true;
            self.by_tag.remove(waiting.tag, id);
            self.arrival_links.unlink(&mut self.arrivals, id);
        }
    }

    pub fn get(&self, id: Handle) -> Option<(u64, &M)> {
        self.messages
            .get(id)
            .map(|waiting| (waiting.tag, &waiting.message))
    }

    pub fn get_mut(&mut self, id: Handle) -> Option<&mut M> {
        self.messages
            .get_mut(id)
            .map(|waiting| &mut waiting.message)
    }

    pub fn remove(&mut self, id: Handle) -> Option<(u64, M)> {
        self.claim(id);
        self.messages
            .remove(id)
            .map(|waiting| (waiting.tag, waiting.message))
    }
}
