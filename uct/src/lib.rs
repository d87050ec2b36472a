//! The lanes of rucx: ways to move frames, and sometimes memory, between two workers.
//!
//! A [`Driver`] belongs to a context and opens one [`Lane`] per worker. A lane states what it can
//! do in its [`Caps`] and answers [`Sent::NoRoom`] when it is full. It never fragments, queues or
//! chooses: `ucp` does that.

mod accept;
mod board;
mod caps;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod dc;
mod driver;
mod fork;
mod frame;
mod identity;
mod inet;
mod lane;
mod links;
pub mod listen;
mod locked;
mod loopback;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod rc_verbs;
#[cfg_attr(
    not(any(feature = "verbs", feature = "verbs-dlopen")),
    path = "no_rdma.rs"
)]
mod rdma;
mod registry;
mod rma;
mod room;
mod shm;
mod tcp;
#[cfg(test)]
mod tests;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod verbs;

#[doc(hidden)]
pub use board::{Board, Neighbour, check_single_copy};
pub use caps::{Caps, Features, Limits};
#[cfg(all(fuzzing, any(feature = "verbs", feature = "verbs-dlopen")))]
pub use dc::fuzz::fuzz_rdma_messages;
pub use driver::{Device, Domain, Driver, Registration};
pub use frame::{Header, Incoming};
pub use identity::{Host, Identity, Secret, WorkerId};
pub use lane::{Armed, Lane, Link, Sent, Sink};
#[doc(hidden)]
pub use locked::{lock_memory, relieve_locked_memory_with};
#[doc(hidden)]
pub use registry::list_devices;
pub use registry::{Probe, probe};
pub use rma::{Atomic, MAX_RAILS, MemoryKey, Target, Token, Wide};
#[cfg(fuzzing)]
pub use shm::fuzz::{fuzz_ring, fuzz_shm_hello};
#[cfg(fuzzing)]
pub use tcp::fuzz::{fuzz_tcp_frames, fuzz_tcp_handshake};
