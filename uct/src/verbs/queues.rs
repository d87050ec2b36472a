//! A worker's send queues, and what their requests hold: slots, completion credits, bounce buffers.
//!
//! A request is signalled if something waits for it, and otherwise only now and then; its
//! completion gives back the slots and credits of the silent ones before it. Silent requests never
//! hold more than half of the credits, even with those that open queues have paid ahead. So
//! whoever finds no room has a completion to wait for.
//!
//! The last quarter of the credits and of the buffers is only for queues with nothing to wait for.
//! So a peer that has stopped receiving can keep just one request's share of it.

use super::buffers::{Bounce, BufferPool};
use super::completions::Completion;
use super::port_queues::PortQueues;
use super::send_queue::SendQueue;
use super::sizes::Sizes;
use super::{Fabric, QueuePair, sys};
use crate::Link;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::Result;
use ucs::slab::{Handle, Slab};

/// A request's id is its queue's handle, with this bit if it is not signalled.
pub(super) const SILENT: u64 = 1 << 31;
/// How long a halted queue may take to flush. The device alone does that.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// What an operation takes.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub slots: u32,
    pub bounce: bool,
    /// One of its link's credits for frames and notifications.
    pub credit: bool,
}

impl Needs {
    /// A get or an atomic whose result comes through a bounce buffer.
    pub const FETCH: Self = Self::new(true, false);

    /// One request.
    #[inline(always)]
    pub const fn new(bounce: bool, credit: bool) -> Self {
        Self {
            slots: 1,
            bounce,
            credit,
        }
    }
}

/// What all send queues draw on.
pub(super) struct Stock {
    /// How many more requests they may hold, and half of what that is at first.
    pub credits: u32,
    pub half: u32,
    bounces: BufferPool,
    pub free: Vec<Bounce>,
    /// A quarter of the buffers.
    reserve: usize,
}

impl Stock {
    /// Whether any queue may take a buffer.
    #[inline(always)]
    pub fn has_spare_buffer(&self) -> bool {
        self.free.len() > self.reserve
    }

    /// Takes back one of its buffers.
    #[inline(always)]
    pub fn give(&mut self, buffer: Bounce) {
        // There is room for all of them, but the compiler would prepare to make more.
        if self.free.len() != self.free.capacity() {
            self.free.push(buffer);
        }
    }

    fn add(&mut self, buffers: std::ops::Range<u32>) {
        self.reserve = (buffers.end as usize).div_ceil(4);
        self.free.reserve(buffers.end as usize);
        // SAFETY: the send queues, which alone borrow them, are dropped before the stock.
        (self.free).extend(buffers.map(|number| unsafe { self.bounces.lend(number) }));
    }
}

pub(crate) struct Queues {
    pub sends: Slab<SendQueue>,
    pub ports: Vec<PortQueues>,
    pub(super) stock: Stock,
    pub sizes: Sizes,
    /// Whether we work the rings ourselves.
    pub direct: bool,
}

impl Queues {
    pub(super) fn new(fabric: &Arc<Fabric>, sizes: Sizes, direct: bool) -> Result<Self> {
        let ports = (fabric.all()).map(|it| PortQueues::new(fabric, it, &sizes, direct));
        let first = (sizes.bounces / 64).max(2);
        let mut stock = Stock {
            credits: sizes.sends,
            half: sizes.sends / 2,
            bounces: BufferPool::new(fabric, fabric.all(), first, sizes.bounces)?,
            free: Vec::new(),
            reserve: 0,
        };
        stock.add(0..stock.bounces.count());
        Ok(Self {
            sends: Slab::default(),
            ports: ports.collect::<Result<_>>()?,
            stock,
            sizes,
            direct,
        })
    }

    /// Adds a queue pair on `port`, which `create` makes with the depth that it is given. That is
    /// the depth of [`Sizes`], or less if memory is short.
    pub fn add(
        &mut self,
        port: usize,
        owner: Option<(Link, usize)>,
        create: impl Fn(&PortQueues, u32) -> Result<QueuePair>,
    ) -> Result<Handle> {
        let queues = &mut self.ports[port];
        let create = |sizes: Sizes| crate::lock_memory(|| create(queues, sizes.depth));
        let (pair, Sizes { depth, .. }) = self.sizes.shrink_to_fit(create)?;
        // SAFETY: the send queue keeps both, beside its port.
        let (ring, number) = (unsafe { queues.ring_of(&pair, depth) }?, pair.number());
        let queue = SendQueue::new((pair, ring), port, owner, depth);
        let handle = self.sends.insert(queue);
        queues.pairs.insert(number.into(), handle);
        Ok(handle)
    }

    /// Shuts the queue, and says whether it takes an operation.
    pub(super) fn has_room(&mut self, queue: Handle, Needs { slots, bounce, .. }: Needs) -> bool {
        let stock = &mut self.stock;
        if bounce && !stock.has_spare_buffer() && stock.bounces.can_grow() {
            let new = stock.bounces.grow();
            stock.add(new);
        }
        self.sends.get_mut(queue).is_some_and(|queue| {
            queue.shut(stock);
            let (credits, free, idle) = (stock.credits, stock.free.len(), queue.is_idle());
            queue.takes(slots)
                && (slots + self.sizes.sends / 4 <= credits || idle && slots <= credits)
                && (!bounce || free > stock.reserve || idle && free > 0)
        })
    }

    /// Whether silent requests may be holding enough credits to make others signal more than they need.
    #[inline]
    pub(super) fn are_credits_short(&self) -> bool {
        self.stock.credits < self.sizes.sends - self.sizes.sends * 3 / 8
    }

    /// How many credits one queue may pay ahead, so that those in use pay about a quarter.
    pub(super) fn share(&self) -> u32 {
        self.sizes.sends / 4 / self.sends.len().max(1) as u32
    }

    /// Keeps all that the port's device has completed so far for the next poll.
    #[inline(never)]
    pub(super) fn gather(&mut self, index: usize) {
        let port = &mut self.ports[index];
        for _ in 0..=port.capacity {
            let (more, queues) = (port.poll(self.direct), (&mut port.pairs, &self.sends));
            // SAFETY: all ports were made so.
            let take = || unsafe { port.completions.take(self.direct, queues) };
            let Some(mut completion) = more.then(take).flatten() else {
                break;
            };
            if let Completion::Message(at, _, len, held) = &mut completion
                && let Some(held) = held.take()
            {
                // SAFETY: the entry stays as it is until it is given back below, and the buffer is larger.
                unsafe { (port.receives.room(at.buffer)).copy_from(held.as_ptr(), *len as usize) };
            }
            port.polled.push_back(completion);
        }
        port.completions.publish();
    }

    /// Makes an idle queue ready for another link. If it was broken, its pair has passed through RESET.
    pub fn clear(&mut self, handle: Handle) {
        if let Some(queue) = self.sends.get_mut(handle) {
            queue.clear(&mut self.stock);
        }
    }

    /// Waits until the device has completed all signalled requests of the queue, well or not, and
    /// says whether it did so in time. The completions are left for the next poll.
    pub(super) fn wait_for(&mut self, handle: Handle, limit: Duration) -> bool {
        let Some((port, awaited)) = (self.sends.get(handle)).map(|it| (it.port, it.awaited()))
        else {
            return true;
        };
        let start = Instant::now();
        loop {
            let late = start.elapsed() > limit;
            self.gather(port);
            let is_ours = |it: &&_| match **it {
                Completion::Sent(queue) => queue == handle,
                Completion::SendFailed(id, _) => id == handle.to_bits(),
                _ => false,
            };
            let done = self.ports[port].polled.iter().filter(is_ours).count() >= awaited as usize;
            if done || late {
                return done;
            }
            std::thread::yield_now();
        }
    }

    /// Makes the queue fail its requests, and returns once it uses none of the caller's memory.
    /// If the device does not confirm that, the queue is destroyed.
    pub fn halt(&mut self, handle: Handle) {
        let Some(queue) = self.sends.get_mut(handle) else {
            return;
        };
        queue.fail(&mut self.stock);
        let halted = queue.pair.enter(sys::ibv_qp_state::IBV_QPS_ERR).is_ok();
        if !halted || queue.borrows() && !self.wait_for(handle, FLUSH_TIME) {
            self.destroy(handle);
        }
    }

    /// Destroys the queue pair, and takes back all that its requests held.
    pub fn destroy(&mut self, handle: Handle) {
        let Some((port, number)) = (self.sends.get(handle)).map(|it| (it.port, it.pair.number()))
        else {
            return;
        };
        // Some devices drop the pair's completions with it, and receive buffers would be lost.
        self.gather(port);
        if let Some(queue) = self.sends.remove(handle) {
            queue.destroy(&mut self.stock);
        }
        // Others leave them. They take entries until they are polled, and the next pair may get its number.
        self.gather(port);
        self.ports[port].pairs.remove(number.into());
        (self.ports[port].polled.iter_mut()).for_each(|completion| completion.disown(number));
    }
}
