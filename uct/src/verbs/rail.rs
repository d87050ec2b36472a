//! A worker's queues on one port: a shared receive queue, and one completion queue for both ways.
//!
//! The completion queue has an entry for every receive buffer and every send credit, so it cannot
//! overflow even if all requests fail at once.

use super::buffers::{BUFFER, Buffers};
use super::objects::{CompletionQueue, Owned, status};
use super::sizes::Sizes;
use super::sys::{self, Plain, ibv_wc_opcode as Opcode};
use super::{Fabric, Port};
use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use ucs::memory::Rights;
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

pub(crate) struct Rail {
    receives: Owned<sys::ibv_srq>,
    pub(super) completions: CompletionQueue,
    /// Only rail 0 carries frames. The receives of the others are for notifications, and empty.
    buffers: Option<Buffers>,
    pub port: Arc<Port>,
    /// Completions that have left the device's queue and await their turn.
    pub(super) polled: VecDeque<Completion>,
    /// How many more requests its send queues may hold.
    pub(super) credits: u32,
    /// Receives to post again, once there are `refill_at` of them.
    spent: Vec<u32>,
    refill_at: usize,
    capacity: usize,
    /// Why it cannot receive or complete any more.
    pub(super) failure: Option<Error>,
}

impl Rail {
    pub(super) fn new(fabric: &Fabric, index: usize, sizes: &Sizes) -> Result<Self> {
        let port = fabric.ports[index].clone();
        let buffers = || Buffers::new(fabric, sizes.receives, BUFFER, Rights::empty());
        let buffers = (index == 0).then(buffers).transpose()?;
        let capacity = sizes.receives + sizes.sends;
        let completions = CompletionQueue::new(&port, capacity)?;
        let mut wanted = sys::ibv_srq_init_attr::zeroed();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (sizes.receives, 1);
        // SAFETY: the protection domain is live, and the queue is new.
        let receives = unsafe {
            let raw = sys::ibv_create_srq(port.domain(), &mut wanted);
            let action = "create a shared receive queue on";
            Owned::new(raw, sys::ibv_destroy_srq, action, &port.name)?
        };
        let mut rail = Self {
            receives,
            completions,
            buffers,
            port,
            polled: VecDeque::with_capacity(BATCH),
            credits: sizes.sends,
            spent: (0..sizes.receives).collect(),
            refill_at: (sizes.receives as usize / 4).clamp(1, BATCH),
            capacity: capacity as usize,
            failure: None,
        };
        rail.refill();
        rail.failure.clone().map_or(Ok(rail), Err)
    }

    /// The completion queue and the shared receive queue, for making queue pairs.
    pub fn raw_queues(&self) -> (*mut sys::ibv_cq, *mut sys::ibv_srq) {
        (self.completions.queue.raw(), self.receives.raw())
    }

    /// Why it is beyond use, if it is.
    pub(super) fn fault(&self) -> Option<Error> {
        let dead = || error!(Io, "the RDMA device {} has failed", self.port.name);
        (self.failure.clone()).or_else(|| self.port.dead.load(Relaxed).then(dead))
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
        self.buffers.as_ref().map_or(View::EMPTY, |buffers| {
            buffers.get(buffer).view().take(len as usize)
        })
    }

    /// Gives a receive buffer back.
    #[inline]
    pub(super) fn recycle(&mut self, buffer: u32) {
        self.spent.push(buffer);
        if self.spent.len() >= self.refill_at {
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
                    if let Some(buffers) = &self.buffers {
                        let addr = buffers.get(buffer).as_ptr() as u64;
                        pieces.add(at).write(sys::ibv_sge {
                            addr,
                            length: BUFFER as u32,
                            lkey: buffers.key.rails[0],
                        });
                        ((*request).sg_list, (*request).num_sge) = (pieces.add(at), 1);
                    }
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
