//! The table of a lane's links, and sets of them, so that no work grows with the links that need none.

use crate::{Link, WorkerId};
use foldhash::fast::FixedState;

/// Adding and removing a link take constant time. So does `pop`, unlike `drain` and `retain`.
pub type LinkSet = indexmap::IndexSet<Link, FixedState>;

/// An empty set, with room enough that a few busy links allocate nothing.
pub fn link_set() -> LinkSet {
    LinkSet::with_capacity_and_hasher(8, FixedState::default())
}

/// A peer and a channel.
pub type Key = (WorkerId, u32);

/// What a lane keeps for each link, by number and by key. Numbers are reused.
pub struct LinkTable<T> {
    slots: Vec<(Option<T>, Option<Key>)>,
    free: LinkSet,
    by_key: foldhash::HashMap<Key, Link>,
}

impl<T> Default for LinkTable<T> {
    fn default() -> Self {
        Self {
            slots: Vec::new(),
            free: LinkSet::default(),
            by_key: Default::default(),
        }
    }
}

impl<T> LinkTable<T> {
    #[inline(always)]
    pub fn get(&self, link: Link) -> Option<&T> {
        self.slots.get(link.0 as usize)?.0.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, link: Link) -> Option<&mut T> {
        self.slots.get_mut(link.0 as usize)?.0.as_mut()
    }

    pub fn find(&self, key: Key) -> Option<Link> {
        self.by_key.get(&key).copied()
    }

    /// Whether any link has a key.
    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    pub fn has_keys(&self) -> bool {
        !self.by_key.is_empty()
    }

    /// A number that is not in use.
    pub fn vacant(&self) -> Link {
        self.free.last().copied().unwrap_or(Link(self.bound()))
    }

    /// Adds a link under a number that is not in use, and under a key that no link has.
    pub fn insert(&mut self, link: Link, key: Option<Key>, value: T) -> &mut T {
        let index = link.0 as usize;
        if self.slots.len() <= index {
            self.slots.resize_with(index + 1, Default::default);
        }
        self.free.swap_remove(&link);
        self.by_key.extend(key.map(|key| (key, link)));
        self.slots[index].1 = key;
        self.slots[index].0.insert(value)
    }

    /// Lets a new link have this one's key, and returns the key if it still had it.
    pub fn release_key(&mut self, link: Link) -> Option<Key> {
        let key = self.slots.get_mut(link.0 as usize)?.1.take();
        key.inspect(|key| _ = self.by_key.remove(key))
    }

    pub fn remove(&mut self, link: Link) -> Option<T> {
        self.release_key(link);
        let value = self.slots.get_mut(link.0 as usize)?.0.take();
        value.inspect(|_| _ = self.free.insert(link))
    }

    /// One more than the highest number in use, at least.
    pub fn bound(&self) -> u32 {
        self.slots.len() as u32
    }

    /// Every number that a link may have.
    pub fn numbers(&self) -> impl Iterator<Item = Link> + use<T> {
        (0..self.bound()).map(Link)
    }

    /// The same from `start` on, and then those before it.
    pub fn numbers_from(&self, start: u32) -> impl Iterator<Item = Link> + use<T> {
        let start = start.min(self.bound());
        (start..self.bound()).chain(0..start).map(Link)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().filter_map(|slot| slot.0.as_mut())
    }
}
