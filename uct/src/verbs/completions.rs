//! A completion queue, read through libibverbs or directly, and the channel on which it wakes a sleeper.

use super::mlx5::{CompletionRing, Mlx5};
use super::objects::{Owned, set_nonblocking, status};
use super::sys::{self, Plain, ibv_wc_opcode as Opcode, ibv_wc_status as Status};
use super::{Port, events};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use ucs::Result;

/// The most completions that a poll takes from one queue.
pub(super) const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Completion {
    /// With the request's id, whose upper half is never zero.
    Sent(u64, Status::Type),
    /// With the number of the receive buffer, and that of our queue pair.
    Received(u32, u32, Arrival),
}

// SAFETY: what it points to belongs to its queue, with which it moves.
unsafe impl Send for Completion {}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrival {
    Message {
        label: u32,
        len: u32,
        /// The room in the queue's entry, if the message is there instead of in its buffer.
        held: Option<NonNull<[u8]>>,
    },
    /// The value of a write with immediate.
    Notice(u32),
    /// A kind of request that no rucx makes.
    Strange,
    Failed(Status::Type),
}

pub(super) struct CompletionQueue {
    /// Present on the direct path.
    ring: Option<CompletionRing>,
    /// On the other, the last batch and the part of it that is yet to be taken.
    batch: Box<[sys::ibv_wc; BATCH]>,
    unread: std::ops::Range<usize>,
    pub queue: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
}

impl CompletionQueue {
    /// The caller keeps `port` open for as long as the queue lives, and also `broken`, which
    /// whoever reads the port's events may set. With the port's library it is read directly.
    pub fn new(
        port: &Port,
        entries: u32,
        broken: &Arc<AtomicBool>,
        direct: Option<&Mlx5>,
    ) -> Result<Self> {
        let (action, name) = ("create a completion queue on", &port.name);
        // SAFETY: the context is open, each object is new, and the ring is kept beside its queue.
        let made = unsafe {
            let channel = Owned::new(sys::ibv_destroy_comp_channel, action, name, || {
                sys::ibv_create_comp_channel(port.context())
            })?;
            let (mut wanted, flag) = (sys::ibv_cq_init_attr_ex::zeroed(), events::flag(broken));
            (wanted.cqe, wanted.cq_context, wanted.channel) = (entries, flag, channel.raw());
            let queue = Owned::new(sys::ibv_destroy_cq, action, name, || match direct {
                Some(mlx5) => mlx5.create_queue(port, wanted, CompletionRing::ENTRY),
                None => sys::ibv_create_cq(port.context(), entries as _, flag, channel.raw(), 0),
            })?;
            Self {
                ring: (direct.map(|it| CompletionRing::new(it, queue.raw()))).transpose()?,
                batch: Box::new(std::array::from_fn(|_| Plain::zeroed())),
                unread: 0..0,
                queue,
                channel,
            }
        };
        set_nonblocking(made.descriptor()).map(|()| made)
    }

    /// Looks for completions unless some are yet to be taken, and says whether there are any.
    /// `direct`, here and below, is whether it was made so.
    #[inline(always)]
    pub fn poll(&mut self, direct: bool) -> io::Result<bool> {
        if direct {
            return Ok(self.ring.as_ref().is_some_and(CompletionRing::has_news));
        } else if self.unread.is_empty() {
            // SAFETY: the queue is live, and there is room for a batch.
            let count =
                unsafe { sys::ibv_poll_cq(self.queue.raw(), BATCH as _, self.batch.as_mut_ptr()) };
            self.unread = 0..usize::try_from(count).map_err(|_| io::ErrorKind::Other)?;
        }
        Ok(!self.unread.is_empty())
    }

    /// The next of those that a poll has found. `name` is as for [`CompletionRing::take`].
    #[inline(always)]
    pub fn take(
        &mut self,
        direct: bool,
        name: impl FnOnce(u32, Option<u16>) -> u64,
    ) -> Option<Completion> {
        if direct {
            return self.ring.as_mut()?.take(name);
        }
        let entry = &self.batch[self.unread.next()? % BATCH];
        let Ok(buffer) = u32::try_from(entry.wr_id) else {
            return Some(Completion::Sent(entry.wr_id, entry.status));
        };
        // SAFETY: both members of the union are numbers.
        let value = u32::from_le(unsafe { entry.imm_data_invalidated_rkey_union.imm_data });
        let has_value = entry.wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
        let arrival = match (entry.status, entry.opcode) {
            (Status::IBV_WC_SUCCESS, Opcode::IBV_WC_RECV) if has_value => Arrival::Message {
                label: value,
                len: entry.byte_len,
                held: None,
            },
            (Status::IBV_WC_SUCCESS, Opcode::IBV_WC_RECV_RDMA_WITH_IMM) => Arrival::Notice(value),
            (Status::IBV_WC_SUCCESS, _) => Arrival::Strange,
            (status, _) => Arrival::Failed(status),
        };
        Some(Completion::Received(buffer, entry.qp_num, arrival))
    }

    /// Readable after the first completion that follows [`Self::arm`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps its descriptor open while it lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    /// Asks for an event at the next completion.
    pub fn arm(&self) -> io::Result<()> {
        match &self.ring {
            Some(ring) => ring.arm(),
            // SAFETY: the queue is live.
            None => status(unsafe { sys::ibv_req_notify_cq(self.queue.raw(), 0) })?,
        }
        Ok(())
    }

    /// Takes and acknowledges the events, so that the descriptor is no longer readable.
    pub fn clear(&mut self) {
        let (mut queue, mut user) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the channel is live and does not block; an event names a live queue.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.raw(), &mut queue, &mut user) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
                (self.ring.iter_mut()).for_each(|ring| ring.events = ring.events.wrapping_add(1));
            }
        }
    }
}
