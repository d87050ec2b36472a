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
use ucs::Result;

/// The most receives that wait to be posted by one call of libibverbs.
const BATCH: u32 = 32;

/// A buffer's request for libibverbs, and the piece that it points to.
struct Request(sys::ibv_recv_wr, sys::ibv_sge);

pub(super) struct ReceiveQueue {
    /// Present on the direct path.
    ring: Option<ReceiveRing>,
    /// On the other, a request for each buffer, with room for the most from the start. Those that are
    /// spent form a list, which is posted once it lacks no more.
    requests: Vec<Request>,
    spent: *mut sys::ibv_recv_wr,
    lacking: i32,
    pub queue: Owned<sys::ibv_srq>,
    buffers: BufferPool,
    /// The port's place in its fabric.
    port: usize,
    /// How many receives its links may take at once.
    claimed: u32,
    /// Why it cannot receive any more.
    pub failure: Option<io::Error>,
}

// SAFETY: it owns the requests that it points to.
unsafe impl Send for ReceiveQueue {}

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
            requests: Vec::with_capacity(if direct.is_some() { 0 } else { most as usize }),
            spent: std::ptr::null_mut(),
            lacking: 0,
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
                // SAFETY: the buffer is new, and its request is the last, which will not move.
                None => unsafe {
                    self.requests.push(Request(Plain::zeroed(), piece));
                    let it = self.requests.as_mut_ptr().add(buffer as usize);
                    ((*it).0.wr_id, (*it).0.sg_list, (*it).0.num_sge) =
                        (buffer.into(), &raw mut (*it).1, 1);
                    self.recycle(buffer, false);
                },
            }
        }
        self.lacking = 0;
        self.publish(self.ring.is_some());
    }

    /// Adds to the receives that its links may take at once, or takes from them.
    pub fn claim(&mut self, receives: i32) {
        self.claimed = self.claimed.saturating_add_signed(receives);
        while self.buffers.can_grow() && self.buffers.count() < self.claimed + BATCH {
            let new = self.buffers.grow();
            self.add(new);
        }
    }

    /// The start of a buffer.
    ///
    /// # Safety
    /// A completion has named it.
    #[inline(always)]
    pub unsafe fn room(&self, number: u32) -> *mut u8 {
        // SAFETY: the device knows only those that exist.
        unsafe { self.buffers.get_unchecked(number).bytes().as_ptr() }
    }

    /// Gives a buffer back. It keeps its bytes until [`Self::publish`], which must follow.
    ///
    /// # Safety
    /// The device has completed that buffer's receive, and it has not been given back since.
    /// `direct` is whether the queue was made so.
    #[inline(always)]
    pub unsafe fn recycle(&mut self, buffer: u32, direct: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if direct {
                return self.ring.as_mut().unwrap_unchecked().append(buffer);
            }
            let request = &raw mut (*self.requests.as_mut_ptr().add(buffer as usize)).0;
            (*request).next = std::mem::replace(&mut self.spent, request);
        }
        self.lacking -= 1;
    }

    /// Ends a series of [`Self::recycle`].
    #[inline(always)]
    pub fn publish(&mut self, direct: bool) {
        if direct {
            self.ring.iter_mut().for_each(ReceiveRing::publish);
        } else if self.lacking <= 0 {
            self.post_spent();
        }
    }

    #[inline(never)]
    fn post_spent(&mut self) {
        self.lacking = (self.buffers.count() / 4).clamp(1, BATCH) as i32;
        let (spent, mut refused) = (std::mem::take(&mut self.spent), std::ptr::null_mut());
        if !spent.is_null() {
            // SAFETY: the list names buffers that are registered and outlive the queue.
            let code = unsafe { sys::ibv_post_srq_recv(self.queue.raw(), spent, &mut refused) };
            status(code).unwrap_or_else(|cause| self.failure = Some(cause));
        }
    }
}
