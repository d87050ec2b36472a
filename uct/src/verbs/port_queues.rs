//! A worker's queues on one port: a shared receive queue, and one completion queue for both ways.
//!
//! The completion queue has an entry for every receive buffer and every send credit, so it cannot
//! overflow even if all requests fail at once.

use super::completions::{Completion, CompletionQueue};
use super::directory::Directory;
use super::mlx5::{Mlx5, Register, SendRing};
use super::objects::ThreadDomain;
use super::receives::ReceiveQueue;
use super::sizes::Sizes;
use super::{Fabric, Port, QueuePair, sys};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use ucs::slab::Handle;
use ucs::{Error, Result, error};

/// The order of the fields is the order of teardown.
pub(crate) struct PortQueues {
    pub(super) receives: ReceiveQueue,
    pub(super) completions: CompletionQueue,
    /// With it the provider takes no lock to post, and the queue pairs have a doorbell of their own.
    thread_domain: Option<ThreadDomain>,
    /// Set by an event of either queue.
    broken: Arc<AtomicBool>,
    pub port: Arc<Port>,
    /// The library and the doorbell of the direct path.
    direct: Option<(&'static Mlx5, Register)>,
    /// The send queue of each pair's number, which is all that a direct completion names.
    pub(super) pairs: Directory<Handle>,
    /// Completions that have left the device's queue and await their turn.
    pub(super) polled: VecDeque<Completion>,
    pub(super) capacity: usize,
    /// Why it cannot complete any more.
    failure: Option<Error>,
}

impl PortQueues {
    pub(super) fn new(
        fabric: &Arc<Fabric>,
        index: usize,
        sizes: &Sizes,
        direct: bool,
    ) -> Result<Self> {
        let (port, broken) = (fabric.ports[index].clone(), Arc::default());
        let mlx5 = direct.then(|| Mlx5::for_port(&port)).transpose()?;
        let thread_domain = match ThreadDomain::new(&port) {
            // Its queue pairs would share a doorbell under a lock that is libmlx5's own.
            Err(cause) if direct => return Err(error!(Unsupported, "{cause}")),
            made => made.ok(),
        };
        let domain = (thread_domain.as_ref()).map_or(port.domain(), ThreadDomain::raw);
        let capacity = sizes.receives + sizes.sends;
        let queues = Self {
            // SAFETY: the port and its thread domain are dropped after the queue.
            receives: unsafe {
                ReceiveQueue::new((fabric, index, domain), sizes.receives, &broken, mlx5)
            }?,
            completions: CompletionQueue::new(&port, capacity, &broken, mlx5)?,
            thread_domain,
            broken,
            port,
            direct: mlx5.map(|mlx5| (mlx5, Register::default())),
            pairs: Directory::new(Handle::NONE),
            polled: VecDeque::new(),
            capacity: capacity as usize,
            failure: None,
        };
        queues.fault().map_or(Ok(queues), Err)
    }

    /// The protection domain, the completion queue and the shared receive queue, for making queue pairs.
    pub fn raw_queues(&self) -> (*mut sys::ibv_pd, *mut sys::ibv_cq, *mut sys::ibv_srq) {
        let domain = (self.thread_domain.as_ref()).map_or(self.port.domain(), ThreadDomain::raw);
        let (completions, receives) = (&self.completions.queue, &self.receives.queue);
        (domain, completions.raw(), receives.raw())
    }

    /// On the direct path, the ring of a new pair that was made with these queues.
    ///
    /// # Safety
    /// The pair outlives the ring's use, and the ring stays with these queues.
    pub(super) unsafe fn ring_of(&self, pair: &QueuePair, depth: u32) -> Result<Option<SendRing>> {
        // SAFETY: the caller's promise; the register is that of our thread domain.
        let ring =
            |(mlx5, register): &(&Mlx5, _)| unsafe { SendRing::new(mlx5, pair, depth, register) };
        self.direct.as_ref().map(ring).transpose()
    }

    /// Whether it has a [fault](Self::fault).
    #[inline(always)]
    pub(super) fn is_faulty(&self) -> bool {
        self.port.health.is_dead()
            || self.broken.load(Ordering::Relaxed)
            || self.failure.is_some()
            || self.receives.failure.is_some()
    }

    /// Why it is beyond use, if it is.
    pub(super) fn fault(&self) -> Option<Error> {
        let name = &self.port.name;
        let failed = |what| Some(error!(Io, "{what} {name} has failed"));
        match &self.receives.failure {
            _ if self.port.health.is_dead() => failed("the RDMA device"),
            _ if self.broken.load(Ordering::Relaxed) => failed("a queue of this worker on"),
            Some(cause) => Some(error!(Io, "cannot post receives on {name}: {cause}")),
            None => self.failure.clone(),
        }
    }

    /// Gives it up because the call that was to `action` failed.
    #[cold]
    pub(super) fn fail(&mut self, action: &str, cause: std::io::Error) {
        let action = format!("{action} on {}", self.port.name);
        self.failure = Some(Error::os(action, cause));
    }

    /// On the direct path, whether there are any completions to deliver.
    #[inline(always)]
    pub(super) fn has_news(&self) -> bool {
        !self.polled.is_empty() || self.completions.has_news()
    }

    /// Whether the device's queue has completions to take.
    #[inline(always)]
    pub(super) fn poll(&mut self, direct: bool) -> bool {
        self.completions.poll(direct).unwrap_or_else(|cause| {
            self.fail("poll for completions", cause);
            false
        })
    }
}
