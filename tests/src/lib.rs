//! The harness of rucx's tests: real processes, network namespaces, data patterns, waiting, and a
//! lane that tries its caller.

mod allocator;
mod network;
mod pattern;
mod ranks;
pub mod rdma;
#[cfg(doctest)]
mod rules;
mod sandbox;
mod suite;
mod tiny;
mod wait;

pub use allocator::{CountingAllocator, allocations};
pub use fastrand::Rng;
pub use network::{Namespace, Network};
pub use pattern::{GUARD, Guarded, assert_pattern, assert_same, fill, pattern};
pub use ranks::{Rank, Ranks};
pub use sandbox::forbid;
pub use suite::{Layout, transports};
pub use tiny::Tiny;
pub use wait::{PATIENCE, Patience, wait_for, wait_until};
