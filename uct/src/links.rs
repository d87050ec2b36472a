//! Sets of links, so that no work grows with the links that need none.

use crate::Link;
use foldhash::fast::FixedState;

/// Adding and removing a link take constant time. So does `pop`, unlike `drain` and `retain`.
pub type LinkSet = indexmap::IndexSet<Link, FixedState>;

/// An empty set, with room enough that a few busy links allocate nothing.
pub fn link_set() -> LinkSet {
    LinkSet::with_capacity_and_hasher(8, FixedState::default())
}
