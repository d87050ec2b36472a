//! A completion queue, read through libibverbs or directly, and the channel on which it wakes a sleeper.

use super::directory::Directory;
use super::mlx5::{CompletionRing, Mlx5};
use super::objects::{Owned, set_nonblocking, status};
use super::queues::SILENT;
use super::send_queue::SendQueue;
use super::sys::{self, Plain, ibv_wc_opcode as Opcode, ibv_wc_status as Status};
use super::{Port, events};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use ucs::Result;
use ucs::slab::{Handle, Slab};

/// The most completions that a poll takes from one queue.
pub(super) const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Completion {
    /// The oldest signalled request of this queue has succeeded.
    Sent(Handle),
    /// With the request's id.
    SendFailed(u64, Status::Type),
    /// With its label and its length, and its place in the queue's entry if it is there instead of in its
    /// buffer. One that does not fit is spoilt.
    Message(Receive, u32, u32, Option<NonNull<u8>>),
    /// The value of a write with immediate.
    Notice(Receive, u32),
    /// A receive that has failed, or has succeeded with a kind of request that no rucx makes.
    Spoilt(Receive, Status::Type),
}

// SAFETY: what it points to belongs to its queue, with which it moves.
unsafe impl Send for Completion {}

impl Completion {
    /// If it is a receive of this pair, makes it that of none.
    pub fn disown(&mut self, pair: u32) {
        if let Self::Message(at, ..) | Self::Notice(at, _) | Self::Spoilt(at, _) = self
            && at.pair == pair
        {
            at.pair = u32::MAX;
        }
    }
}

/// The number of a receive buffer, and that of the queue pair that has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Receive {
    pub buffer: u32,
    pub pair: u32,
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

    /// On the direct path, whether there are any.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.ring.as_ref().is_some_and(CompletionRing::has_news)
    }

    /// Looks for completions unless some are yet to be taken, and says whether there are any.
    /// `direct` is whether it was made so.
    #[inline(always)]
    pub fn poll(&mut self, direct: bool) -> io::Result<bool> {
        if direct {
            return Ok(self.has_news());
        } else if self.unread.is_empty() {
            // SAFETY: the queue is live, and there is room for a batch.
            let count =
                unsafe { sys::ibv_poll_cq(self.queue.raw(), BATCH as _, self.batch.as_mut_ptr()) };
            self.unread = 0..usize::try_from(count).map_err(|_| io::ErrorKind::Other)?;
        }
        Ok(!self.unread.is_empty())
    }

    /// The next of those that a poll has found. A direct one names its send queue only by the pair.
    ///
    /// # Safety
    /// `direct` is whether it was made so.
    #[inline(always)]
    pub unsafe fn take(
        &mut self,
        direct: bool,
        (pairs, sends): (&mut Directory<Handle>, &Slab<SendQueue>),
    ) -> Option<Completion> {
        if direct {
            // SAFETY: the caller's promise.
            return unsafe { self.ring.as_mut().unwrap_unchecked() }.take(
                #[inline(always)]
                |pair, failed| {
                    let handle = pairs.get(pair.into()).unwrap_or(Handle::NONE);
                    let silent = failed.and_then(|index| sends.get(handle)?.is_silent(index));
                    handle.to_bits() | if silent == Some(true) { SILENT } else { 0 }
                },
            );
        }
        let entry = &self.batch[self.unread.next()? % BATCH];
        let (id, status, pair) = (entry.wr_id, entry.status, entry.qp_num);
        // A handle's upper half is never zero.
        let at = match (u32::try_from(id), status) {
            (Ok(buffer), Status::IBV_WC_SUCCESS) => Receive { buffer, pair },
            (Ok(buffer), _) => return Some(Completion::Spoilt(Receive { buffer, pair }, status)),
            (Err(_), Status::IBV_WC_SUCCESS) => {
                return Some(Completion::Sent(Handle::from_bits(id)));
            }
            (Err(_), _) => return Some(Completion::SendFailed(id, status)),
        };
        // SAFETY: both members of the union are numbers.
        let value = u32::from_le(unsafe { entry.imm_data_invalidated_rkey_union.imm_data });
        Some(match entry.opcode {
            _ if entry.wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0 => {
                Completion::Spoilt(at, status)
            }
            Opcode::IBV_WC_RECV => Completion::Message(at, value, entry.byte_len, None),
            _ => Completion::Notice(at, value),
        })
    }

    /// Ends a series of [`Self::take`], before anything that it has freed is posted again.
    #[inline(always)]
    pub fn publish(&self) {
        self.ring.iter().for_each(CompletionRing::publish);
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
