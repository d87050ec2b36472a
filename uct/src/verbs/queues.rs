//! A worker's send queues, and what their requests hold: slots, completion credits, bounce buffers.
//!
//! A request is signalled if something waits for it, and otherwise only now and then; its
//! completion gives back the slots and credits of the silent ones before it. Silent requests never
//! hold more than half of the credits, so whoever finds no room has a completion to wait for.
//!
//! The last quarter of the credits and of the buffers is only for queues with nothing to wait for.
//! So a peer that has stopped receiving can keep just one request's share of it.

use super::buffers::BufferPool;
use super::completions::{Arrival, Completion};
use super::port_queues::PortQueues;
use super::send_queue::{Record, SendQueue};
use super::sizes::Sizes;
use super::{Fabric, QueuePair, sys};
use crate::Link;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::slab::{Handle, Slab};
use ucs::{Result, View};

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
    /// One request.
    #[inline(always)]
    pub const fn new(bounce: bool, credit: bool) -> Self {
        let slots = 1;
        Self {
            slots,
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
    pub bounces: BufferPool,
    pub free: Vec<u32>,
    /// A quarter of the buffers.
    reserve: usize,
}

impl Stock {
    /// Whether one request may draw on it with no thought for other queues.
    #[inline(always)]
    pub fn is_plentiful(&self, needs: Needs) -> bool {
        self.credits > self.half && (!needs.bounce || self.free.len() > self.reserve)
    }

    fn add(&mut self, buffers: std::ops::Range<u32>) {
        self.reserve = (buffers.end as usize).div_ceil(4);
        self.free.extend(buffers);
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
        let first = (sizes.bounces / 32).max(2);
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
        // SAFETY: the send queue keeps both.
        let (ring, number) = (unsafe { queues.ring_of(&pair, depth) }?, pair.number());
        let queue = SendQueue::new((pair, ring), port, owner, depth);
        let handle = self.sends.insert(queue);
        queues.pairs.insert(number.into(), handle);
        Ok(handle)
    }

    /// Whether the queue takes an operation.
    pub(super) fn has_room(&mut self, queue: Handle, Needs { slots, bounce, .. }: Needs) -> bool {
        let stock = &mut self.stock;
        if bounce && stock.free.len() <= stock.reserve && stock.bounces.can_grow() {
            let new = stock.bounces.grow();
            stock.add(new);
        }
        self.sends.get(queue).is_some_and(|queue| {
            let (credits, free, idle) = (stock.credits, stock.free.len(), queue.is_idle());
            queue.takes(slots)
                && (slots + self.sizes.sends / 4 <= credits || idle && slots <= credits)
                && (!bounce || free > stock.reserve || idle && free > 0)
        })
    }

    /// Whether silent requests may be holding enough credits to make others signal more than they need.
    #[inline]
    pub(super) fn are_credits_short(&self) -> bool {
        self.stock.credits < self.sizes.sends - self.sizes.sends / 4
    }

    /// The next completion in the queue of a port that has been polled.
    #[inline(always)]
    pub(super) fn take(&mut self, port: usize, direct: bool) -> Option<Completion> {
        let PortQueues {
            completions, pairs, ..
        } = self.ports.get_mut(port)?;
        completions.take(
            direct,
            #[inline(always)]
            |pair, failed| {
                let handle = pairs.get(pair.into()).unwrap_or(Handle::NONE);
                let silent = failed.and_then(|it| self.sends.get(handle)?.is_silent(it));
                handle.to_bits() | if silent == Some(true) { SILENT } else { 0 }
            },
        )
    }

    /// Keeps all that the port's device has completed so far for the next poll.
    pub(super) fn gather(&mut self, index: usize) {
        for _ in 0..=self.ports[index].capacity {
            let more = self.ports[index].poll(self.direct);
            let Some(mut completion) = more.then(|| self.take(index, self.direct)).flatten() else {
                return;
            };
            let port = &mut self.ports[index];
            if let Completion::Received(buffer, _, Arrival::Message { held, .. }) = &mut completion
                && let Some(held) = held.take()
            {
                // SAFETY: the entry stays as it is until its receive is posted again.
                let held = unsafe { View::from_raw(held.as_ptr().cast(), held.len()) };
                port.receives.buffer(*buffer).copy_from(held);
            }
            port.polled.push_back(completion);
        }
    }

    pub(super) fn has_gathered(&self) -> bool {
        self.ports.iter().any(|port| !port.polled.is_empty())
    }

    /// The queue that a send completion is for, and the request if it was signalled. Its buffer is
    /// free again, and keeps its bytes until the next operation.
    #[inline(always)]
    pub(super) fn complete(
        &mut self,
        id: u64,
        succeeded: bool,
    ) -> Option<(&mut SendQueue, &Stock, Option<Record>)> {
        let queue = self.sends.get_mut(Handle::from_bits(id & !SILENT))?;
        let mut record = None;
        if id & SILENT == 0 {
            record = queue.complete(succeeded, &mut self.stock);
        }
        Some((queue, &self.stock, record))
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
            let is_ours =
                |it: &&_| matches!(it, Completion::Sent(id, _) if *id == handle.to_bits());
            let done = self.ports[port].polled.iter().filter(is_ours).count() >= awaited;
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
        queue.fail();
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
    }
}
