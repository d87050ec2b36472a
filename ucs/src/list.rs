//! First-in, first-out lists through the handles of a slab, from which any member leaves at once.

use crate::slab::{Handle, Slab};
use foldhash::HashMap;
use std::collections::hash_map::Entry;
use std::hash::Hash;

/// The ends of one list.
#[derive(Clone, Copy, Debug)]
pub struct List {
    first: Handle,
    last: Handle,
}

impl Default for List {
    fn default() -> Self {
        Self {
            first: Handle::NONE,
            last: Handle::NONE,
        }
    }
}

impl List {
    /// The oldest member.
    #[inline(always)]
    pub fn first(&self) -> Option<Handle> {
        Some(self.first).filter(|&first| first != Handle::NONE)
    }

    /// Whether it has no member.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == Handle::NONE
    }
}

/// The neighbours of each member, for any number of lists that share none.
#[derive(Debug, Default)]
pub struct Links(Vec<(Handle, Handle)>);

impl Links {
    /// Appends `id`, which is in none of the lists.
    #[inline(always)]
    pub fn push(&mut self, list: &mut List, id: Handle) {
        let (last, links) = (std::mem::replace(&mut list.last, id), &mut self.0[..]);
        match links.get_mut(last.index()) {
            Some((_, next)) => *next = id,
            None => list.first = id,
        }
        match links.get_mut(id.index()) {
            Some(own) => *own = (last, Handle::NONE),
            None => self.grow(id, last),
        }
    }

    /// Puts `id`, which is in none of the lists, behind the member `before`, or else first.
    #[doc(hidden)]
    pub fn insert(&mut self, list: &mut List, before: Option<Handle>, id: Handle) {
        let after = before.map_or(list.first, |before| self.after(before));
        let mut head = List {
            last: before.unwrap_or(Handle::NONE),
            ..*list
        };
        self.push(&mut head, id);
        (list.first, self.0[id.index()].1) = (head.first, after);
        match self.0.get_mut(after.index()) {
            Some((previous, _)) => *previous = id,
            None => list.last = id,
        }
    }

    #[cold]
    fn grow(&mut self, id: Handle, last: Handle) {
        self.0.resize(id.index(), (Handle::NONE, Handle::NONE));
        self.0.push((last, Handle::NONE));
    }

    /// Takes out `id`, which is in `list`.
    #[inline(always)]
    pub fn unlink(&mut self, list: &mut List, id: Handle) {
        let (before, after) = self.0[id.index()];
        match self.0.get_mut(before.index()) {
            Some((_, next)) => *next = after,
            None => list.first = after,
        }
        match self.0.get_mut(after.index()) {
            Some((previous, _)) => *previous = before,
            None => list.last = before,
        }
    }

    /// The member that follows `id`, or [`Handle::NONE`].
    #[inline(always)]
    pub fn after(&self, id: Handle) -> Handle {
        self.0
            .get(id.index())
            .map_or(Handle::NONE, |(_, next)| *next)
    }

    /// The members of `list`, oldest first.
    pub fn iter(&self, list: List) -> impl Iterator<Item = Handle> {
        let next = |id: &Handle| Some(self.after(*id)).filter(|&next| next != Handle::NONE);
        std::iter::successors(list.first(), next)
    }
}

/// A list for each key.
#[derive(Debug)]
pub struct Chains<K> {
    lists: HashMap<K, List>,
    links: Links,
}

impl<K> Default for Chains<K> {
    fn default() -> Self {
        Self {
            lists: HashMap::default(),
            links: Links::default(),
        }
    }
}

impl<K: Hash + Eq> Chains<K> {
    /// Appends `id`, which is in none of the lists.
    pub fn push(&mut self, key: K, id: Handle) {
        self.links.push(self.lists.entry(key).or_default(), id);
    }

    /// Empties every list.
    pub fn clear(&mut self) {
        self.lists = HashMap::default();
    }

    /// The oldest member under `key`.
    pub fn first(&self, key: K) -> Option<Handle> {
        self.lists.get(&key)?.first()
    }

    /// Takes out `id`, which is under `key`.
    pub fn unlink(&mut self, key: K, id: Handle) {
        if let Entry::Occupied(mut list) = self.lists.entry(key) {
            self.links.unlink(list.get_mut(), id);
            if list.get().is_empty() {
                list.remove();
            }
        }
    }
}

/// A slab whose values keep the order in which they came.
#[derive(Debug)]
pub struct Queue<T> {
    values: Slab<T>,
    order: List,
    links: Links,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            values: Slab::default(),
            order: List::default(),
            links: Links::default(),
        }
    }
}

impl<T> Queue<T> {
    /// Appends `value`.
    #[inline]
    pub fn push(&mut self, value: T) -> Handle {
        let id = self.values.insert(value);
        self.links.push(&mut self.order, id);
        id
    }

    /// The handle of the oldest value.
    #[inline(always)]
    pub fn first(&self) -> Option<Handle> {
        self.order.first()
    }

    /// The value, if it is still there.
    #[inline(always)]
    pub fn get(&self, id: Handle) -> Option<&T> {
        self.values.get(id)
    }

    /// Takes the value out, if it is still there.
    #[inline]
    pub fn remove(&mut self, id: Handle) -> Option<T> {
        let value = self.values.remove(id)?;
        self.links.unlink(&mut self.order, id);
        Some(value)
    }

    /// Takes the oldest value out.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.remove(self.order.first)
    }

    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.values.len()
    }

    /// Whether it holds no value.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}
