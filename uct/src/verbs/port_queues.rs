//! A worker's queues on one port: a shared receive queue, and one completion queue for both ways.
//!
//! The completion queue has an entry for every receive buffer and every send credit, so it cannot
//! overflow even if all requests fail at once. The receive queue grows with the links that may fill
//! it, so that up to its limit none of them finds it empty while this worker computes.

use super::buffers::{BUFFER, BufferPool};
use super::objects::{CompletionQueue, Owned, status};
use super::sizes::Sizes;
use super::sys::{self, Plain, ibv_wc_opcode as Opcode};
use super::{Fabric, Port, events};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use ucs::{Error, Result, View, error};

/// How many completions are polled, and how many receives posted, by one call.
const BATCH: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Completion {
    /// The number of a receive buffer, or else the name of a send queue.
    pub id: u64,
    pub status: sys::ibv_wc_status::Type,
    pub pair: u32,
    pub len: u32,
    /// The value of a write with immediate.
    pub notice: Option<u32>,
}

pub(crate) struct PortQueues {
    receives: Owned<sys::ibv_srq>,
    pub(super) completions: CompletionQueue,
    buffers: BufferPool,
    /// Set by an event of either queue.
    broken: Arc<AtomicBool>,
    pub port: Arc<Port>,
    /// The port's place in its fabric.
    index: usize,
    /// Completions that have left the device's queue and await their turn.
    pub(super) polled: VecDeque<Completion>,
    /// How many more requests its send queues may hold.
    pub(super) credits: u32,
    /// How many receives its links may take at once.
    claimed: u32,
    /// Receives to post again, once there are a quarter of all or a batch.
    spent: Vec<u32>,
    capacity: usize,
    /// Why it cannot receive or complete any more.
    failure: Option<Error>,
}

impl PortQueues {
    pub(super) fn new(fabric: &Arc<Fabric>, index: usize, sizes: &Sizes) -> Result<Self> {
        let (port, broken) = (fabric.ports[index].clone(), Arc::default());
        // Strangers come to the first port, as a rule.
        let first = (sizes.receives / if index == 0 { 16 } else { 128 }).max(4);
        let buffers = BufferPool::new(fabric, index..index + 1, first, sizes.receives)?;
        let capacity = sizes.receives + sizes.sends;
        let completions = CompletionQueue::new(&port, capacity, &broken)?;
        let mut wanted = sys::ibv_srq_init_attr::zeroed();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (sizes.receives, 1);
        wanted.srq_context = events::flag(&broken);
        // SAFETY: the protection domain is live, and the queue is new.
        let receives = unsafe {
            let create = || sys::ibv_create_srq(port.domain(), &mut wanted);
            let action = "create a shared receive queue on";
            Owned::new(sys::ibv_destroy_srq, action, &port.name, create)?
        };
        let mut queues = Self {
            receives,
            completions,
            spent: (0..buffers.count()).collect(),
            buffers,
            broken,
            port,
            index,
            polled: VecDeque::with_capacity(BATCH),
            credits: sizes.sends,
            claimed: 0,
            capacity: capacity as usize,
            failure: None,
        };
        queues.refill();
        queues.failure.clone().map_or(Ok(queues), Err)
    }

    /// Adds to the receives that its links may take at once, or takes from them.
    pub(super) fn claim(&mut self, receives: i32) {
        self.claimed = self.claimed.saturating_add_signed(receives);
        while self.buffers.can_grow() && self.buffers.count() < self.claimed + BATCH as u32 {
            self.spent.extend(self.buffers.grow());
            self.refill();
        }
    }

    /// The completion queue and the shared receive queue, for making queue pairs.
    pub fn raw_queues(&self) -> (*mut sys::ibv_cq, *mut sys::ibv_srq) {
        (self.completions.queue.raw(), self.receives.raw())
    }

    /// Why it is beyond use, if it is.
    pub(super) fn fault(&self) -> Option<Error> {
        let failed = |what| Some(error!(Io, "{what} {} has failed", self.port.name));
        match () {
            _ if self.port.health.is_dead() => failed("the RDMA device"),
            _ if self.broken.load(Ordering::Relaxed) => failed("a queue of this worker on"),
            _ => self.failure.clone(),
        }
    }

    /// Gives it up because the call that was to `action` failed.
    #[cold]
    pub(super) fn fail(&mut self, action: &str, cause: std::io::Error) {
        let action = format!("{action} on {}", self.port.name);
        self.failure = Some(Error::os(action, cause));
    }

    /// Polls one batch, and says whether it was a full one.
    #[inline]
    pub(super) fn poll(&mut self) -> bool {
        let mut entries = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; BATCH];
        let start = entries.as_mut_ptr().cast();
        // SAFETY: the queue is live, and `entries` has room for a batch.
        let count = unsafe { sys::ibv_poll_cq(self.raw_queues().0, BATCH as _, start) };
        let Ok(count) = usize::try_from(count) else {
            self.fail("poll for completions", std::io::ErrorKind::Other.into());
            return false;
        };
        for entry in entries.iter().take(count).map(MaybeUninit::as_ptr) {
            // SAFETY: the device filled in the first three fields. The others are read only for a
            // receive that succeeded, and the immediate only if there is one.
            self.polled.push_back(unsafe {
                let (id, status) = ((*entry).wr_id, (*entry).status);
                let received = status == sys::ibv_wc_status::IBV_WC_SUCCESS && id >> 32 == 0;
                let notifies = received && (*entry).opcode == Opcode::IBV_WC_RECV_RDMA_WITH_IMM;
                let immediate = || u32::from_be((*entry).imm_data_invalidated_rkey_union.imm_data);
                Completion {
                    id,
                    status,
                    pair: (*entry).qp_num,
                    len: if received { (*entry).byte_len } else { 0 },
                    notice: notifies.then(immediate),
                }
            });
        }
        count == BATCH
    }

    /// Polls all that the device has completed so far.
    pub(super) fn gather(&mut self) {
        (0..=self.capacity / BATCH).all(|_| self.poll());
    }

    /// The message in a receive buffer.
    #[inline]
    pub(super) fn message(&self, buffer: u32, len: u32) -> View<'_> {
        self.buffers.get(buffer).0.view().take(len as usize)
    }

    /// Gives a receive buffer back.
    #[inline]
    pub(super) fn recycle(&mut self, buffer: u32) {
        self.spent.push(buffer);
        if self.spent.len() >= BATCH.min(self.buffers.count() as usize / 4) {
            self.refill();
        }
    }

    fn refill(&mut self) {
        let mut outcome = Ok(());
        for batch in self.spent.chunks(BATCH) {
            let mut pieces = [sys::ibv_sge::zeroed(); BATCH];
            let mut requests: [_; BATCH] = std::array::from_fn(|_| sys::ibv_recv_wr::zeroed());
            let (pieces, requests) = (pieces.as_mut_ptr(), requests.as_mut_ptr());
            // SAFETY: a batch fits both arrays. The buffers are registered and outlive the queue.
            let code = unsafe {
                for (at, &buffer) in batch.iter().enumerate() {
                    let request = requests.add(at);
                    (*request).wr_id = buffer.into();
                    let (bytes, key) = self.buffers.get(buffer);
                    pieces.add(at).write(sys::ibv_sge {
                        addr: bytes.as_ptr() as u64,
                        length: BUFFER as u32,
                        lkey: key.rails[self.index],
                    });
                    ((*request).sg_list, (*request).num_sge) = (pieces.add(at), 1);
                    if at + 1 < batch.len() {
                        (*request).next = request.add(1);
                    }
                }
                sys::ibv_post_srq_recv(self.receives.raw(), requests, &mut std::ptr::null_mut())
            };
            outcome = outcome.and(status(code));
        }
        self.spent.clear();
        outcome.unwrap_or_else(|cause| self.fail("post receives", cause));
    }
}
