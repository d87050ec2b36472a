//! The `shm` lane: frames between workers of one user on one host, through shared memory.
//!
//! A link is one Unix socket, and one [`ring`] for each direction that has been used. The socket
//! passes descriptors, wakes a sleeper and reports death; frames never touch it. A sender makes its
//! own ring, so its first frame needs no help from the peer and outlives the sender.
//!
//! Whatever a peer writes to shared memory or to the socket ends at most its own link. A peer that
//! knows the secret is trusted in two ways: it can read and write the [`pool`] that carries large
//! frames to other peers, and it can delay their frames by clearing the [`bell`].

#[cfg_attr(all(test, loom), path = "tests/area.rs")]
mod area;
mod bell;
mod blocked;
mod control;
mod distance;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod lane;
mod link;
mod lobby;
mod message;
mod polled;
mod pool;
mod process;
mod ring;
mod send;
mod socket;
#[cfg(test)]
pub(crate) mod tests;
mod warm;

use crate::{Device, Driver, Identity, Lane};
use std::time::Duration;
use ucs::{Result, Settings};

/// How long a store may stay unseen by another CPU. Real ones take under a microsecond, and a
/// thread that loses its CPU has its stores completed first.
const GRACE: Duration = Duration::from_millis(1);
/// How soon to try again when no event will announce that it is worth it.
const RETRY: Duration = Duration::from_millis(10);
/// How long a lack of descriptors or memory may hold a peer up before that peer gets an error.
const PATIENCE: Duration = Duration::from_secs(2);

/// Opens `shm` lanes.
pub(crate) struct ShmDriver(pub Settings);

impl Driver for ShmDriver {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn devices(&self) -> Vec<Device> {
        vec![Device::new("memory", Vec::new())]
    }

    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>> {
        Ok(Box::new(lane::Shm::open(owner, &self.0)?))
    }
}
