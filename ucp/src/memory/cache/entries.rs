//! The cached registrations, by their pages.
//!
//! Entries may overlap, but none contains another. So the order of their starts is that of their
//! ends too, and the last one to start by an address is the only one that need be tried.

use std::collections::BTreeMap;
use std::ops::Range;

struct Entry<T> {
    end: usize,
    /// Whether it has been found since the hand last passed.
    used: bool,
    value: T,
}

pub(super) struct Entries<T> {
    by_start: BTreeMap<usize, Entry<T>>,
    bytes: usize,
    /// Where the search for one to evict goes on.
    hand: usize,
}

impl<T> Entries<T> {
    pub fn new() -> Self {
        Self {
            by_start: BTreeMap::new(),
            bytes: 0,
            hand: 0,
        }
    }

    /// How many there are, and their bytes.
    pub fn size(&self) -> (usize, usize) {
        (self.by_start.len(), self.bytes)
    }

    /// One that holds all of `range`.
    #[inline]
    pub fn find(&mut self, range: &Range<usize>) -> Option<&T> {
        let (_, entry) = self.by_start.range_mut(..=range.start).next_back()?;
        (entry.end >= range.end).then(|| {
            entry.used = true;
            &entry.value
        })
    }

    fn remove(&mut self, start: usize) {
        self.bytes -= self.by_start.remove(&start).map_or(0, |it| it.end - start);
    }

    /// Adds one in place of those that it contains, unless one contains it.
    pub fn insert(&mut self, range: Range<usize>, value: T) {
        if self.find(&range).is_some() {
            return;
        }
        while let Some((&start, entry)) = self.by_start.range(range.start..).next()
            && entry.end <= range.end
        {
            self.remove(start);
        }
        self.bytes += range.len();
        let (end, used) = (range.end, true);
        self.by_start
            .insert(range.start, Entry { end, used, value });
    }

    /// Removes those that overlap `range`, and returns how many.
    pub fn remove_overlapping(&mut self, range: &Range<usize>) -> usize {
        let before = self.by_start.len();
        while let Some((&start, entry)) = self.by_start.range(..range.end).next_back()
            && entry.end > range.start
        {
            self.remove(start);
        }
        before - self.by_start.len()
    }

    /// Removes one that has not been used for a whole turn of the hand, if there are any at all.
    pub fn evict(&mut self) {
        while !self.by_start.is_empty() {
            let Some((&start, entry)) = self.by_start.range_mut(self.hand..).next() else {
                self.hand = 0;
                continue;
            };
            self.hand = start + 1;
            if !std::mem::take(&mut entry.used) {
                return self.remove(start);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_and_removes_what_a_plain_list_does() {
        let (mut dice, mut entries) = (fastrand::Rng::with_seed(14), Entries::new());
        let mut plain: Vec<Range<usize>> = Vec::new();
        let holds = |outer: &Range<usize>, inner: &Range<usize>| {
            outer.start <= inner.start && inner.end <= outer.end
        };
        for _ in 0..20_000 {
            let start = dice.usize(..60);
            let range = start..start + dice.usize(1..12);
            let known = plain.iter().any(|it| holds(it, &range));
            assert_eq!(
                entries.find(&range).map(|it| holds(it, &range)),
                known.then_some(true)
            );
            if dice.u8(..4) == 0 {
                entries.remove_overlapping(&range);
                plain.retain(|it| it.end <= range.start || range.end <= it.start);
            } else {
                entries.insert(range.clone(), range.clone());
                plain.retain(|it| known || !holds(&range, it));
                plain.extend((!known).then_some(range));
            }
            assert_eq!(
                entries.size(),
                (plain.len(), plain.iter().map(Range::len).sum())
            );
        }
    }

    #[test]
    fn one_that_is_in_use_outlasts_any_number_that_are_not() {
        let mut entries = Entries::new();
        (0..8).for_each(|at| entries.insert(at..at + 1, ()));
        for at in 8..100 {
            entries.evict();
            entries.insert(at..at + 1, ());
            assert!(entries.find(&(5..6)).is_some() && entries.size() == (8, 8));
        }
    }
}
