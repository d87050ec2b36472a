//! One queue pair's outstanding requests, and who waits for them.

use super::mlx5::SendRing;
use super::queues::{SILENT, Stock};
use super::{Aim, QueuePair, Work};
use crate::{Link, Token};
use std::collections::VecDeque;
use std::io;
use ucs::slab::Handle;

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
    Fetcher(Token, u16, bool),
    /// Flushes and fences, which want to know that the rail's earlier requests have taken effect.
    Confirmation,
}

/// A signalled request.
pub(super) struct Record {
    /// How many requests had been posted with it.
    end: u64,
    pub buffer: Option<u32>,
    pub waiter: Waiter,
}

/// Its counts are of all the requests that it has ever had.
pub(crate) struct SendQueue {
    pub pair: QueuePair,
    /// Present on the direct path.
    ring: Option<SendRing>,
    pub port: usize,
    /// The link whose requests it holds, and which of that link's rails it is.
    pub owner: Option<(Link, usize)>,
    /// Set by every completion.
    pub moved: bool,
    /// Whether the pair is in the error state.
    broken: bool,
    depth: u64,
    records: VecDeque<Record>,
    posted: u64,
    completed: u64,
    /// How many had been posted with the last one that succeeded, and with the last message.
    acknowledged: u64,
    last_message: u64,
    /// How many had been posted when it was last lent.
    lent_at: u64,
    /// Up to this count it has room, and a request needs no signal for the queue's sake.
    open_until: u64,
}

impl SendQueue {
    pub(super) fn new(
        (pair, ring): (QueuePair, Option<SendRing>),
        port: usize,
        owner: Option<(Link, usize)>,
        depth: u32,
    ) -> Self {
        Self {
            pair,
            ring,
            port,
            owner,
            moved: true,
            broken: false,
            depth: depth.into(),
            records: VecDeque::with_capacity(depth as usize),
            posted: 0,
            completed: 0,
            acknowledged: 0,
            last_message: 0,
            lent_at: 0,
            open_until: 0,
        }
    }

    /// Whether every signalled request has completed.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.records.is_empty()
    }

    /// How many signalled requests have not.
    pub(super) fn awaited(&self) -> usize {
        self.records.len()
    }

    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Notes that the pair is in the error state, and says whether that is news.
    pub(super) fn fail(&mut self) -> bool {
        self.open_until = 0;
        !std::mem::replace(&mut self.broken, true)
    }

    pub(super) fn takes(&self, slots: u32) -> bool {
        !self.broken && self.posted - self.completed + u64::from(slots) <= self.depth
    }

    /// How many had been posted with the last signalled request.
    fn signalled(&self) -> u64 {
        self.records.back().map_or(self.completed, |it| it.end)
    }

    /// Whether the last request has been left without a signal.
    pub(super) fn has_silent_tail(&self) -> bool {
        self.posted > self.signalled() && !self.broken
    }

    /// The count up to which requests may go without a signal: a quarter of the depth or 64 from
    /// the last signal, and short of the last slot.
    fn silent_until(&self) -> u64 {
        (self.signalled() + (self.depth / 4).clamp(1, 64)).min(self.completed + self.depth) - 1
    }

    /// Whether the next request must be signalled, whatever it is.
    pub(super) fn is_signal_due(&self) -> bool {
        self.posted >= self.silent_until()
    }

    /// Lets at `most` so many requests go without another look at its state. If `all_signalled`,
    /// only its room limits them.
    pub(super) fn open(&mut self, most: u32, all_signalled: bool) {
        let until = match all_signalled {
            _ if self.broken => 0,
            true => self.completed + self.depth,
            false => self.silent_until(),
        };
        self.open_until = until.min(self.posted + u64::from(most));
    }

    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.posted < self.open_until
    }

    /// How many requests have been posted since it was last lent.
    pub fn posted_since_lent(&self) -> u64 {
        self.posted - self.lent_at
    }

    /// Notes that the last request was a message.
    #[inline(always)]
    pub(super) fn note_message(&mut self) {
        self.last_message = self.posted;
    }

    /// Whether it has messages that the peer's device is not known to have taken.
    pub(super) fn has_undelivered(&self) -> bool {
        self.last_message > self.acknowledged
    }

    /// Whether the device may be using memory of the caller.
    pub fn borrows(&self) -> bool {
        (self.records.iter()).any(|it| matches!(it.waiter, Waiter::Borrower(_) | Waiter::Reader(_)))
    }

    /// On the direct path, whether the request that a completion calls `index` was not signalled.
    #[cold]
    pub(super) fn is_silent(&self, index: u16) -> Option<bool> {
        self.ring.as_ref().map(|ring| !ring.is_signalled(index))
    }

    /// Makes an idle queue ready for another link. If it was broken, its pair has passed through RESET.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.broken) {
            self.ring.iter_mut().for_each(SendRing::restart);
        }
        (self.owner, self.lent_at) = (None, self.posted);
        (self.last_message, self.open_until) = (0, 0);
    }

    /// Hands a request to the device, with the record of it if it is to be signalled. `handle` is
    /// the queue's own, and `direct` whether it has a ring.
    ///
    /// # Safety
    /// As [`QueuePair::post`].
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        (handle, direct): (Handle, bool),
        (work, to): (&Work<'_>, Option<&Aim>),
        signal: Option<(Option<u32>, Waiter)>,
    ) -> io::Result<()> {
        let signalled = signal.is_some();
        // SAFETY: the caller's promise.
        unsafe {
            if direct {
                (self.ring.as_mut().unwrap_unchecked()).post(work, to, signalled);
            } else {
                let id = handle.to_bits() | if signalled { 0 } else { SILENT };
                self.pair.post(work, to, (id, signalled))?;
            }
        }
        self.posted += 1;
        if let Some((buffer, waiter)) = signal {
            let end = self.posted;
            // SAFETY: it was made with room for a full queue, and the queue was not full.
            unsafe { std::hint::assert_unchecked(self.records.len() != self.records.capacity()) };
            self.records.push_back(Record {
                end,
                buffer,
                waiter,
            });
        }
        Ok(())
    }

    /// Ends the oldest signalled request and the silent ones before it, and gives back what they held.
    #[inline(always)]
    pub(super) fn complete(&mut self, succeeded: bool, stock: &mut Stock) -> Option<Record> {
        let record = self.records.pop_front()?;
        stock.credits += (record.end - self.completed) as u32;
        if let Some(buffer) = record.buffer {
            stock.free.push(buffer);
        }
        (self.completed, self.moved) = (record.end, true);
        if succeeded {
            self.acknowledged = record.end;
        }
        Some(record)
    }

    /// Destroys the pair, and then gives back all that its requests held.
    pub(super) fn destroy(self, stock: &mut Stock) {
        drop(self.pair);
        stock.credits += (self.posted - self.completed) as u32;
        (stock.free).extend(self.records.iter().filter_map(|record| record.buffer));
    }
}
