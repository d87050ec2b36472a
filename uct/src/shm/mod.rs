//! The `shm` lane: frames between workers of one user on one host, through shared memory.
//!
//! A link has one [`ring`] for each direction that has been used. Unix sockets (its [`wire`]) pass
//! descriptors and wake a sleeper, and carry frames only until there is a ring. A sender makes its
//! own ring, so its frames need no help from the peer and outlive the sender.
//!
//! Whatever a peer writes to shared memory or to the socket ends at most its own link. A peer that
//! knows the secret is trusted in two ways: it can read and write the [`pool`] that carries large
//! frames to other peers, and it can delay their frames by clearing the [`bell`].
//!
//! [`lane`] implements the contract. [`setup`] opens links, [`reading`] reads their sockets, and
//! [`traffic`] moves their frames through [`outbound`] and [`inbound`].

mod address;
#[cfg_attr(all(test, loom), path = "tests/area.rs")]
mod area;
mod bell;
mod blocked;
mod distance;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod home;
mod inbound;
mod lane;
mod link;
mod listener;
mod message;
mod outbound;
mod pool;
mod prefetch;
mod process;
mod reading;
mod ring;
mod setup;
mod socket;
#[cfg(test)]
mod tests;
mod traffic;
mod wire;

use crate::{Device, Driver, Identity};
use std::sync::Arc;
use std::time::Duration;
use ucs::Settings;

/// Whether a real fence stands between a store to a ring and the load of the other side's flag. Then of
/// two sides that each store and load, one sees the other's store, in any memory model and with no clock.
///
/// x86 does without, since its fence would wait for each slot's cache line. There a store can be held
/// up only in its own CPU's store buffer, which is short, drains in order without waiting for any later
/// instruction, and is empty before its thread loses the CPU. So whoever sets a flag looks again after [`GRACE`].
const FENCED: bool = cfg!(any(loom, not(target_arch = "x86_64")));
/// Far more than a full store buffer takes to drain if every line of it misses.
const GRACE: Duration = Duration::from_millis(if FENCED { 0 } else { 1 });
/// How soon to try again when no event will announce that it is worth it.
const RETRY: Duration = Duration::from_millis(10);
/// How long a lack of descriptors or memory may hold a peer up before that peer gets an error.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn driver(settings: Settings) -> Arc<dyn Driver> {
    let shared = Arc::default();
    let open = move |owner: &Identity| {
        Ok(Box::new(lane::Shm::open(owner, &settings, Arc::clone(&shared))?) as _)
    };
    crate::driver::builtin("shm", vec![Device::new("memory", Vec::new())], None, open)
}
