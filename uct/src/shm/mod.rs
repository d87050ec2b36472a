//! The `shm` lane: frames between workers of one user on one host, through shared memory.
//!
//! A link is one Unix socket, and one [`ring`] for each direction that has been used. The socket
//! passes descriptors, wakes a sleeper and reports death; frames never touch it. A sender makes its
//! own ring, so its first frame needs no help from the peer and outlives the sender.
//!
//! Whatever a peer writes to shared memory or to the socket ends at most its own link. A peer that
//! knows the secret is trusted in two ways: it can read and write the [`pool`] that carries large
//! frames to other peers, and it can delay their frames by clearing the [`bell`].
//!
//! [`lane`] implements the contract. [`setup`] opens links and reads their sockets, and [`traffic`]
//! moves their frames through [`outbound`] and [`inbound`].

mod address;
#[cfg_attr(all(test, loom), path = "tests/area.rs")]
mod area;
mod bell;
mod blocked;
mod distance;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod inbound;
mod lane;
mod link;
mod listener;
mod message;
mod outbound;
mod pool;
mod prefetch;
mod process;
mod ring;
mod setup;
mod socket;
#[cfg(test)]
mod tests;
mod traffic;

use crate::{Device, Driver, Identity};
use std::sync::Arc;
use std::time::Duration;
use ucs::Settings;

/// How long a store may stay unseen by another CPU. Real ones take under a microsecond, and a
/// thread that loses its CPU has its stores completed first.
const GRACE: Duration = Duration::from_millis(1);
/// How soon to try again when no event will announce that it is worth it.
const RETRY: Duration = Duration::from_millis(10);
/// How long a lack of descriptors or memory may hold a peer up before that peer gets an error.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn driver(settings: Settings) -> Arc<dyn Driver> {
    let open = move |owner: &Identity| Ok(Box::new(lane::Shm::open(owner, &settings)?) as _);
    crate::driver::builtin("shm", vec![Device::new("memory", Vec::new())], None, open)
}
