//! A worker's send queues, and what their requests hold: slots, completion credits, bounce buffers.
//!
//! A request is signalled if something waits for it, and otherwise only now and then; its
//! completion gives back the slots and credits of the silent ones before it. Silent requests never
//! hold more than half of a port's credits, so whoever finds no room has a completion to wait for.
//!
//! The last quarter of the credits and of the buffers is only for queues with nothing to wait for.
//! So a peer that has stopped receiving can keep just one request's share of it.

use super::buffers::BufferPool;
use super::port_queues::{Completion, PortQueues};
use super::sizes::Sizes;
use super::{Fabric, QueuePair, sys};
use crate::{Link, Token};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use ucs::Result;
use ucs::slab::{Handle, Slab};

/// A request's id is its queue's handle, with this bit if it is not signalled.
const SILENT: u64 = 1 << 31;
/// How long a halted queue may take to flush. The device alone does that.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// Who waits for a request.
#[derive(Clone, Copy)]
pub(super) enum Waiter {
    Nobody,
    /// Nobody but the lane, which wants to know that the request has completed.
    Lane,
    /// A put or a frame that uses the caller's memory.
    Borrower(Token),
    /// A get that does.
    Reader(Token),
    /// A get or atomic, with the length of its result in the bounce buffer and whether that is reversed.
    Fetcher(Token, u32, bool),
    /// Flushes and fences, which want to know that the rail's earlier requests have taken effect.
    Confirmation,
}

/// A signalled request.
pub(super) struct Record {
    /// How many requests complete with it.
    span: u32,
    pub buffer: Option<u32>,
    pub waiter: Waiter,
}

pub(crate) struct SendQueue {
    pub pair: QueuePair,
    pub port: usize,
    /// The link whose requests it holds, and which of that link's rails it is.
    pub owner: Option<(Link, usize)>,
    /// Set by every completion.
    pub moved: bool,
    depth: u32,
    /// One request in this many is signalled at the least.
    signal_period: u32,
    /// Whether the pair is in the error state.
    pub broken: bool,
    /// How many requests have been posted since it was last lent.
    pub posted: u32,
    records: VecDeque<Record>,
    /// Requests whose completion has not been seen.
    pub(super) outstanding: u32,
    /// How many of them follow the last signalled one.
    silent: u32,
    /// How many of them must complete before the last message has.
    pub(super) undelivered: u32,
}

impl SendQueue {
    /// Whether every signalled request has completed.
    pub fn is_idle(&self) -> bool {
        self.records.is_empty()
    }

    /// Whether the last request has been left without a signal.
    pub(super) fn has_silent_tail(&self) -> bool {
        self.silent > 0 && !self.broken
    }

    /// Whether the device may be using memory of the caller.
    pub fn borrows(&self) -> bool {
        (self.records.iter()).any(|it| matches!(it.waiter, Waiter::Borrower(_) | Waiter::Reader(_)))
    }

    /// Makes an idle queue, whose pair works, ready for another link.
    pub fn clear(&mut self) {
        (self.owner, self.broken, self.posted, self.undelivered) = (None, false, 0, 0);
    }
}

pub(crate) struct Queues {
    pub sends: Slab<SendQueue>,
    pub ports: Vec<PortQueues>,
    pub(super) bounces: BufferPool,
    pub(super) free: Vec<u32>,
    pub sizes: Sizes,
    /// Whether links share the queue pairs, which then signal every request.
    shared: bool,
}

impl Queues {
    pub(super) fn new(fabric: &Arc<Fabric>, sizes: Sizes, shared: bool) -> Result<Self> {
        let ports = fabric.all().map(|it| PortQueues::new(fabric, it, &sizes));
        let first = (sizes.bounces / 32).max(2);
        let bounces = BufferPool::new(fabric, fabric.all(), first, sizes.bounces)?;
        Ok(Self {
            sends: Slab::default(),
            ports: ports.collect::<Result<_>>()?,
            free: (0..bounces.count()).collect(),
            bounces,
            sizes,
            shared,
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
        let (pair, Sizes { depth, .. }) = self
            .sizes
            .shrink_to_fit(|sizes| crate::lock_memory(|| create(&self.ports[port], sizes.depth)))?;
        let signal_period = (depth / 4).clamp(1, if self.shared { 1 } else { 64 });
        Ok(self.sends.insert(SendQueue {
            pair,
            port,
            owner,
            moved: true,
            depth,
            signal_period,
            broken: false,
            posted: 0,
            // Enough for a queue full of short puts, so that they never allocate.
            records: VecDeque::with_capacity((depth / signal_period + 2) as usize),
            outstanding: 0,
            silent: 0,
            undelivered: 0,
        }))
    }

    /// Whether the queue takes `slots` more requests, one of them with a bounce buffer if `bounce`.
    #[inline(always)]
    pub(super) fn has_room(&mut self, queue: Handle, slots: u32, bounce: bool) -> bool {
        let is_low = |free: &Vec<_>, all: &BufferPool| free.len() * 4 <= all.count() as usize + 3;
        if bounce && is_low(&self.free, &self.bounces) && self.bounces.can_grow() {
            self.free.extend(self.bounces.grow());
        }
        self.sends.get(queue).is_some_and(|queue| {
            let (credits, idle) = (self.ports[queue.port].credits, queue.is_idle());
            !queue.broken
                && queue.outstanding + slots <= queue.depth
                && (slots + self.sizes.sends / 4 <= credits || idle && slots <= credits)
                && (!bounce || !is_low(&self.free, &self.bounces) || idle && !self.free.is_empty())
        })
    }

    /// Whether silent requests may be holding enough credits to make others signal more than they need.
    pub(super) fn are_credits_short(&self) -> bool {
        let enough = self.sizes.sends - self.sizes.sends / 4;
        self.ports.iter().any(|port| port.credits < enough)
    }

    /// Accounts for a request that [`Self::has_room`], and has `post` hand it to the device with
    /// its id and whether to signal it.
    #[inline(always)]
    pub(super) fn submit(
        &mut self,
        handle: Handle,
        buffer: Option<u32>,
        waiter: Waiter,
        post: impl FnOnce(&QueuePair, u64, bool) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        let queue = self.sends.get_mut(handle).expect("the caller saw room");
        let credits = &mut self.ports[queue.port].credits;
        let signalled = buffer.is_some()
            || !matches!(waiter, Waiter::Nobody)
            || queue.silent + 1 >= queue.signal_period
            || queue.outstanding + 1 == queue.depth
            || *credits * 2 <= self.sizes.sends;
        let id = handle.to_bits() | if signalled { 0 } else { SILENT };
        post(&queue.pair, id, signalled).inspect_err(|_| self.free.extend(buffer))?;
        *credits -= 1;
        queue.posted = queue.posted.saturating_add(1);
        queue.outstanding += 1;
        queue.silent += 1;
        if signalled {
            queue.records.push_back(Record {
                span: std::mem::take(&mut queue.silent),
                buffer,
                waiter,
            });
        }
        Ok(())
    }

    /// The queue that a send completion is for, and the request if it was signalled. Its buffer is
    /// free again, and keeps its bytes until the next operation.
    #[inline]
    pub(super) fn complete(&mut self, completion: &Completion) -> (Handle, Option<Record>) {
        let handle = Handle::from_bits(completion.id & !SILENT);
        let queue = (self.sends.get_mut(handle)).filter(|_| completion.id & SILENT == 0);
        let record = queue.and_then(|queue| {
            let record = queue.records.pop_front()?;
            queue.outstanding -= record.span;
            if completion.status == sys::ibv_wc_status::IBV_WC_SUCCESS {
                queue.undelivered = queue.undelivered.saturating_sub(record.span);
            }
            queue.moved = true;
            self.ports[queue.port].credits += record.span;
            self.free.extend(record.buffer);
            Some(record)
        });
        (handle, record)
    }

    /// Waits until the device has completed all signalled requests of the queue, well or not, and
    /// says whether it did so in time. The completions are left for the next poll.
    pub(super) fn wait_for(&mut self, handle: Handle, limit: Duration) -> bool {
        let Some(queue) = self.sends.get(handle) else {
            return true;
        };
        let (port, start) = (&mut self.ports[queue.port], Instant::now());
        loop {
            let late = start.elapsed() > limit;
            port.gather();
            let ours = port.polled.iter().filter(|it| it.id == handle.to_bits());
            let done = ours.count() >= queue.records.len();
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
        queue.broken = true;
        let halted = queue.pair.enter(sys::ibv_qp_state::IBV_QPS_ERR).is_ok();
        if !halted || queue.borrows() && !self.wait_for(handle, FLUSH_TIME) {
            self.destroy(handle);
        }
    }

    /// Destroys the queue pair, and takes back all that its requests held.
    pub fn destroy(&mut self, handle: Handle) {
        let Some(queue) = self.sends.remove(handle) else {
            return;
        };
        let port = &mut self.ports[queue.port];
        // Some devices drop the pair's completions with it, and receive buffers would be lost.
        port.gather();
        drop(queue.pair);
        // Others leave them, and they take entries until they are polled.
        port.gather();
        port.credits += queue.outstanding;
        self.free
            .extend(queue.records.iter().filter_map(|record| record.buffer));
    }
}
