//! A shared receive queue and its buffers, posted through libibverbs or directly.
//!
//! It grows with the links that may fill it, so that up to its limit none of them finds it empty
//! while this worker computes.

use super::buffers::{BUFFER, BufferPool};
use super::mlx5::{Mlx5, ReceiveRing};
use super::objects::{Owned, status};
use super::sys::{self, Plain};
use super::{Fabric, events};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use ucs::{Result, ViewMut};

/// The most receives that one call of libibverbs posts.
const BATCH: usize = 32;

/// Requests for libibverbs, each of which leads to the one before it.
struct Chain {
    requests: *mut [(sys::ibv_recv_wr, sys::ibv_sge); BATCH],
    len: usize,
}

// SAFETY: it owns what it points to.
unsafe impl Send for Chain {}

impl Chain {
    fn new() -> Self {
        let empty = |_| (Plain::zeroed(), Plain::zeroed());
        let requests = Box::into_raw(Box::new(std::array::from_fn(empty)));
        let (chain, mut before) = (Self { requests, len: 0 }, std::ptr::null_mut());
        for at in 0..BATCH {
            // SAFETY: the requests are ours, and do not move.
            unsafe {
                let it = &raw mut (*chain.requests)[at];
                ((*it).0.next, (*it).0.sg_list, (*it).0.num_sge) = (before, &raw mut (*it).1, 1);
                before = &raw mut (*it).0;
            }
        }
        chain
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // SAFETY: they came from a box.
        drop(unsafe { Box::from_raw(self.requests) });
    }
}

pub(super) struct ReceiveQueue {
    /// Present on the direct path.
    ring: Option<ReceiveRing>,
    /// On the other, the receives that are posted together once there are `batch`.
    spent: Chain,
    batch: usize,
    pub queue: Owned<sys::ibv_srq>,
    buffers: BufferPool,
    /// The port's place in its fabric.
    port: usize,
    /// How many receives its links may take at once.
    claimed: u32,
    /// Why it cannot receive any more.
    pub failure: Option<io::Error>,
}

impl ReceiveQueue {
    /// A queue for at `most` so many receives. The rest is as for a completion queue.
    ///
    /// # Safety
    /// The domain is of that port of the fabric, and outlives the queue.
    pub unsafe fn new(
        (fabric, port, domain): (&Arc<Fabric>, usize, *mut sys::ibv_pd),
        most: u32,
        broken: &Arc<AtomicBool>,
        direct: Option<&Mlx5>,
    ) -> Result<Self> {
        // Strangers come to the first port, as a rule.
        let first = (most / if port == 0 { 16 } else { 128 }).max(4);
        let unposted = u32::from(direct.is_some());
        let buffers = BufferPool::new(fabric, port..port + 1, first + unposted, most + unposted)?;
        let mut wanted = sys::ibv_srq_init_attr::zeroed();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (most, 1);
        wanted.srq_context = events::flag(broken);
        let (action, name) = ("create a shared receive queue on", &fabric.ports[port].name);
        // SAFETY: the domain is live, the queue is new, and the ring is kept beside it.
        let (ring, queue) = unsafe {
            let create = || sys::ibv_create_srq(domain, &mut wanted);
            let queue = Owned::new(sys::ibv_destroy_srq, action, name, create)?;
            let ring = direct.map(|mlx5| ReceiveRing::new(mlx5, queue.raw(), most + unposted));
            (ring.transpose()?, queue)
        };
        let mut made = Self {
            ring,
            spent: Chain::new(),
            batch: BATCH,
            queue,
            buffers,
            port,
            claimed: 0,
            failure: None,
        };
        made.add(0..made.buffers.count());
        Ok(made)
    }

    fn add(&mut self, new: Range<u32>) {
        for buffer in new {
            let piece = self.buffers.get(buffer).piece(BUFFER, self.port);
            match &mut self.ring {
                // SAFETY: the pool makes no more buffers than the ring has entries, and outlives the queue.
                Some(ring) => unsafe { ring.add(buffer, piece) },
                // SAFETY: it is new.
                None => unsafe { self.recycle(buffer, false) },
            }
        }
        self.post_spent();
        self.publish();
        self.batch = BATCH.min(self.buffers.count() as usize / 4);
    }

    /// Adds to the receives that its links may take at once, or takes from them.
    pub fn claim(&mut self, receives: i32) {
        self.claimed = self.claimed.saturating_add_signed(receives);
        while self.buffers.can_grow() && self.buffers.count() < self.claimed + BATCH as u32 {
            let new = self.buffers.grow();
            self.add(new);
        }
    }

    #[inline(always)]
    pub fn buffer(&self, number: u32) -> ViewMut<'_> {
        self.buffers.get(number).bytes()
    }

    /// Gives a buffer back. [`Self::publish`] must follow. `direct` is whether it was made so.
    ///
    /// # Safety
    /// The device has completed that buffer's receive, and it has not been given back since.
    #[inline(always)]
    pub unsafe fn recycle(&mut self, buffer: u32, direct: bool) {
        if direct {
            // SAFETY: the caller's promise.
            return (self.ring.iter_mut()).for_each(|ring| unsafe { ring.append(buffer) });
        }
        // SAFETY: the requests are ours, and are posted before they are all in use.
        unsafe {
            let it = &raw mut (*self.spent.requests)[self.spent.len % BATCH];
            (*it).0.wr_id = buffer.into();
            (*it).1 = self.buffers.get(buffer).piece(BUFFER, self.port);
        }
        self.spent.len += 1;
        if self.spent.len >= self.batch {
            self.post_spent();
        }
    }

    /// Ends a series of [`Self::recycle`].
    #[inline(always)]
    pub fn publish(&mut self) {
        self.ring.iter_mut().for_each(ReceiveRing::publish);
    }

    #[inline(never)]
    fn post_spent(&mut self) {
        if let Some(last) = std::mem::take(&mut self.spent.len).checked_sub(1) {
            // SAFETY: the chain from there names buffers that are registered and outlive the queue.
            let code = unsafe {
                let last = &raw mut (*self.spent.requests)[last].0;
                sys::ibv_post_srq_recv(self.queue.raw(), last, &mut std::ptr::null_mut())
            };
            status(code).unwrap_or_else(|cause| self.failure = Some(cause));
        }
    }
}
