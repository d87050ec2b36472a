//! The way that a test's data took, as the counters show it.

use std::cmp::Reverse;
use ucp::Count;

/// The lane and protocols of a test.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    pub lane: String,
    /// The protocols that ran, the busiest first.
    pub used: Vec<(String, Count)>,
    /// The protocols of the test's operation, each with the size from which it is chosen.
    pub ranges: Vec<(String, usize)>,
}

impl Traffic {
    /// This, without what the counters showed `before`.
    pub fn since(self, before: &Self) -> Self {
        self.fold(before, u64::wrapping_sub)
    }

    /// This, with what another thread's counters show.
    pub fn merge(self, other: Self) -> Self {
        self.fold(&other, u64::wrapping_add)
    }

    fn fold(mut self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        for (protocol, theirs) in &other.used {
            let Some((_, ours)) = self.used.iter_mut().find(|it| it.0 == *protocol) else {
                self.used.push((protocol.clone(), *theirs));
                continue;
            };
            ours.operations = combine(ours.operations, theirs.operations);
            ours.bytes = combine(ours.bytes, theirs.bytes);
            ours.fragments = combine(ours.fragments, theirs.fragments);
            ours.queued = combine(ours.queued, theirs.queued);
        }
        self.used.retain(|usage| usage.1.operations > 0);
        self.used.sort_by_key(|usage| Reverse(usage.1.operations));
        self
    }

    /// The protocol that carried most operations; where nothing counts, the one chosen for `size`.
    pub fn protocol(&self, size: usize) -> &str {
        let chosen = self.ranges.iter().rfind(|range| range.1 <= size);
        let busiest = self.used.first().map(|usage| &usage.0[..]);
        busiest.unwrap_or(chosen.map_or("", |range| &range.0))
    }
}
