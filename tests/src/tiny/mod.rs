//! A lane between the workers of one process that is as awkward as the contract allows: tiny limits,
//! "no room" and "later" at random, bodies in dribbles, late completions and rails that overtake
//! each other. It panics when its caller breaks the contract.

mod fabric;
mod lane;
mod memory;

use memory::Memory;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use ucs::Result;
use uct::{Caps, Device, Domain, Driver, Features, Identity, Lane, Limits};

/// The driver of the test lane. Use it only inside [`Ranks::run`](crate::Ranks::run).
#[derive(Debug)]
pub struct Tiny {
    seed: AtomicU64,
    memory: Option<Arc<Memory>>,
    forgiving: bool,
    latency_ns: u32,
}

impl Tiny {
    /// Like a socket: frames only, zcopy ones included.
    pub fn frames(seed: u64) -> Self {
        Self {
            seed: seed.into(),
            memory: None,
            forgiving: false,
            latency_ns: 1,
        }
    }

    /// Like an RDMA device: registered memory, two rails, atomics and notification.
    pub fn rdma(seed: u64) -> Self {
        Self::rdma_locking(seed, usize::MAX)
    }

    /// [`Tiny::rdma`] with at most `limit` bytes registered at once.
    pub fn rdma_locking(seed: u64, limit: usize) -> Self {
        Self {
            memory: Some(Arc::new(Memory::new(limit))),
            ..Self::frames(seed)
        }
    }

    /// Answers [`uct::Sent::Invalid`] where it would panic.
    pub fn forgiving(mut self) -> Self {
        self.forgiving = true;
        self
    }

    /// Loses to any other lane that reaches a peer.
    pub fn slowest(mut self) -> Self {
        self.latency_ns = u32::MAX;
        self
    }

    fn caps(&self) -> Caps {
        let limits = |short, bcopy, zcopy| Limits {
            short,
            bcopy,
            zcopy,
        };
        let mut caps = Caps::default();
        (caps.zcopy_from, caps.rendezvous_from, caps.latency_ns) = (100, 500, self.latency_ns);
        if self.memory.is_some() {
            caps.send = limits(8, 64, 0);
            caps.put = limits(8, 48, 200);
            caps.get = limits(0, 40, 160);
            (caps.features, caps.masked_widths) = (Features::ATOMICS, 8 | 16);
        } else {
            caps.send = limits(8, 64, 200);
        }
        caps
    }
}

impl Driver for Tiny {
    fn name(&self) -> &'static str {
        self.memory.as_ref().map_or("tiny", |_| "tiny_rdma")
    }

    fn devices(&self) -> Vec<Device> {
        vec![Device::new("memory", Vec::new())]
    }

    fn open(&self, owner: &Identity) -> Result<Box<dyn Lane>> {
        let seed = self.seed.fetch_add(1 << 32, Ordering::Relaxed);
        Ok(Box::new(lane::TinyLane::open(self, owner, seed)?))
    }

    fn domain(&self) -> Option<Arc<dyn Domain>> {
        Some(self.memory.clone()?)
    }
}
