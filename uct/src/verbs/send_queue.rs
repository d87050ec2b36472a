//! One queue pair's outstanding requests, and who waits for them.

use super::buffers::Bounce;
use super::mlx5::SendRing;
use super::queues::{SILENT, Stock};
use super::{Aim, QueuePair, Work};
use crate::{Link, Token};
use std::io;
use ucs::slab::Handle;

/// Who waits for a request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Waiter {
    /// A get or an atomic, whose result is in the bounce buffer.
    Fetcher,
    #[default]
    Nobody,
    /// Nobody but the lane, which wants to know that the request has completed.
    Lane,
    /// A fetcher whose result has each word's bytes reversed.
    Reverser,
    /// A put or a frame that uses the caller's memory.
    Borrower,
    /// A get that does.
    Reader,
    /// Flushes and fences, which want to know that the rail's earlier requests have taken effect.
    Confirmation,
}

impl Waiter {
    #[inline(always)]
    fn fetches(self) -> bool {
        matches!(self, Self::Fetcher | Self::Reverser | Self::Reader)
    }
}

/// What the completion of a signalled request is to do.
#[derive(Clone, Copy, Default)]
pub(super) struct Record {
    pub waiter: Waiter,
    pub buffer: Option<Bounce>,
    /// These two count only for a waiter that has them: its token, and the length of its result.
    pub token: Token,
    pub len: u16,
}

impl Record {
    #[inline(always)]
    pub fn new(waiter: Waiter, token: Token) -> Self {
        Self {
            waiter,
            token,
            ..Self::default()
        }
    }
}

/// Its counts are of all the requests that it has ever had.
pub(crate) struct SendQueue {
    pub pair: QueuePair,
    /// Present on the direct path.
    ring: Option<SendRing>,
    pub port: usize,
    /// The link whose requests it holds, and which of that link's rails it is.
    pub owner: Option<(Link, usize)>,
    /// Whether the layer above has let go of that link, and so of its tokens.
    pub(super) abandoned: bool,
    /// Whether the pair is in the error state.
    broken: bool,
    depth: u32,
    /// A ring, of a power of two. Each has how many requests had been posted with its own.
    records: Box<[(Record, u64)]>,
    /// One less than their number.
    mask: u32,
    pending: std::ops::Range<u32>,
    posted: u64,
    completed: u64,
    /// Up to this count it has room and has paid its credits, and no request needs a signal for its sake.
    open_until: u64,
    /// How many had been posted with the last message, the last get or atomic, and the last borrower.
    last_message: u64,
    last_fetch: u64,
    last_borrower: u64,
    /// How many had completed when it was last lent, when it was last asked, and when one first failed.
    lent_at: u64,
    asked_at: u64,
    failed_at: u64,
}

/// A count that no queue reaches.
const NEVER: u64 = u64::MAX;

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
            abandoned: false,
            broken: false,
            depth,
            records: vec![Default::default(); depth.next_power_of_two() as usize].into(),
            mask: depth.next_power_of_two() - 1,
            pending: 0..0,
            posted: 0,
            completed: 0,
            open_until: 0,
            last_message: 0,
            last_fetch: 0,
            last_borrower: 0,
            lent_at: 0,
            asked_at: NEVER,
            failed_at: NEVER,
        }
    }

    #[inline(always)]
    fn record(&self, number: u32) -> &(Record, u64) {
        // SAFETY: the mask keeps it among them.
        unsafe { (self.records).get_unchecked((number & self.mask) as usize) }
    }

    fn pending(&self) -> impl DoubleEndedIterator<Item = &(Record, u64)> {
        (0..self.awaited()).map(|at| self.record(self.pending.start.wrapping_add(at)))
    }

    /// Whether every signalled request has completed.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.pending.start == self.pending.end
    }

    /// How many signalled requests have not.
    pub(super) fn awaited(&self) -> u32 {
        self.pending.end.wrapping_sub(self.pending.start)
    }

    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Notes that the pair is in the error state, and says whether that is news.
    pub(super) fn fail(&mut self, stock: &mut Stock) -> bool {
        self.shut(stock);
        !std::mem::replace(&mut self.broken, true)
    }

    pub(super) fn takes(&self, slots: u32) -> bool {
        !self.broken && (self.posted - self.completed) as u32 + slots <= self.depth
    }

    /// How many had been posted with the last signalled request.
    fn signalled(&self) -> u64 {
        self.pending().next_back().map_or(self.completed, |it| it.1)
    }

    /// Whether the last request has been left without a signal.
    pub(super) fn has_silent_tail(&self) -> bool {
        self.posted > self.signalled() && !self.broken
    }

    /// The count up to which requests may go without a signal: a quarter of the depth or 64 from
    /// the last signal, and short of the last slot.
    fn silent_until(&self) -> u64 {
        let depth = u64::from(self.depth);
        (self.signalled() + (depth / 4).clamp(1, 64)).min(self.completed + depth) - 1
    }

    /// Pays for the next request of a queue that is shut, and says whether that must be signalled.
    pub(super) fn pay(&mut self, stock: &mut Stock) -> bool {
        (stock.credits, self.open_until) = (stock.credits - 1, self.posted + 1);
        self.posted >= self.silent_until() || stock.credits < stock.half
    }

    /// Lets at `most` so many requests of a queue that is shut go without another look at it. They
    /// take their credits now, and count as silent ones do.
    pub(super) fn open(&mut self, most: u32, stock: &mut Stock) {
        let room = self.silent_until().saturating_sub(self.posted) as u32;
        let count = room.min(most).min(stock.credits.saturating_sub(stock.half));
        if !self.broken {
            stock.credits -= count;
            self.open_until = self.posted + u64::from(count);
        }
    }

    /// Gives back the credits that it has paid and not used.
    pub(super) fn shut(&mut self, stock: &mut Stock) {
        stock.credits +=
            (std::mem::replace(&mut self.open_until, self.posted) - self.posted) as u32;
    }

    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.posted < self.open_until
    }

    /// How many requests have been posted since it was last lent.
    pub fn posted_since_lent(&self) -> u64 {
        self.posted - self.lent_at
    }

    /// How many requests are known to have succeeded.
    fn succeeded(&self) -> u64 {
        self.failed_at.min(self.completed)
    }

    /// Whether any has since it was last lent.
    pub fn has_succeeded(&self) -> bool {
        self.succeeded() > self.lent_at
    }

    /// Whether it has been lent or has completed anything since the last call.
    pub fn has_moved(&mut self) -> bool {
        std::mem::replace(&mut self.asked_at, self.completed) != self.completed
    }

    /// Notes that the next request is a message.
    #[inline(always)]
    pub(super) fn note_message(&mut self) {
        self.last_message = self.posted + 1;
    }

    /// Whether it has messages that the peer's device is not known to have taken.
    pub(super) fn has_undelivered(&self) -> bool {
        self.last_message > self.succeeded()
    }

    /// Whether a get or an atomic is not known to have succeeded.
    pub(super) fn has_fetches(&self) -> bool {
        self.last_fetch > self.succeeded()
    }

    /// Whether any request with a token is not.
    pub(super) fn has_tokens(&self) -> bool {
        self.last_fetch.max(self.last_borrower) > self.succeeded()
    }

    /// Whether the device may be using memory of the caller.
    pub fn borrows(&self) -> bool {
        (self.pending()).any(|it| matches!(it.0.waiter, Waiter::Borrower | Waiter::Reader))
    }

    /// On the direct path, whether the request that a completion calls `index` was not signalled.
    #[cold]
    pub(super) fn is_silent(&self, index: u16) -> Option<bool> {
        self.ring.as_ref().map(|ring| !ring.is_signalled(index))
    }

    /// Makes an idle queue ready for another link. If it was broken, its pair has passed through RESET.
    pub(super) fn clear(&mut self, stock: &mut Stock) {
        self.shut(stock);
        if std::mem::take(&mut self.broken) {
            self.ring.iter_mut().for_each(SendRing::restart);
        }
        (self.owner, self.abandoned, self.lent_at) = (None, false, self.posted);
        (self.last_message, self.last_fetch, self.last_borrower) = (0, 0, 0);
        (self.asked_at, self.failed_at) = (NEVER, NEVER);
    }

    /// Hands a request that has been paid for to the device, with its record if it is to be
    /// signalled. After an error the caller must [retract](Self::retract) it.
    ///
    /// # Safety
    /// As [`QueuePair::post`]. `handle` is the queue's own, and `direct` whether it has a ring.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        (handle, direct): (Handle, bool),
        (work, to): (&Work<'_>, Option<&Aim>),
        signal: Option<Record>,
    ) -> io::Result<()> {
        let (count, signalled) = (self.posted + 1, signal.is_some());
        self.posted = count;
        if let Some(record) = signal {
            let number = self.pending.end;
            self.pending.end = number.wrapping_add(1);
            let index = (number & self.mask) as usize;
            // SAFETY: the mask keeps it among them.
            let (place, end) = unsafe { self.records.get_unchecked_mut(index) };
            (place.waiter, place.buffer, *end) = (record.waiter, record.buffer, count);
            if record.waiter.fetches() {
                (place.token, place.len, self.last_fetch) = (record.token, record.len, count);
            } else if record.waiter == Waiter::Borrower {
                (place.token, self.last_borrower) = (record.token, count);
            }
        }
        // SAFETY: the caller's promise.
        unsafe {
            if !direct {
                let id = handle.to_bits() | if signalled { 0 } else { SILENT };
                return self.pair.post(work, to, (id, signalled));
            }
            (self.ring.as_mut().unwrap_unchecked()).post(work, to, signalled);
        }
        Ok(())
    }

    /// Takes back the last request, which the device has refused.
    pub(super) fn retract(&mut self, stock: &mut Stock) {
        let last = self.pending().next_back().copied();
        if let Some((record, _)) = last.filter(|it| it.1 == self.posted) {
            stock.free.extend(record.buffer);
            self.pending.end = self.pending.end.wrapping_sub(1);
        }
        self.posted -= 1;
    }

    /// Ends the oldest signalled request and the silent ones before it, and gives back what they
    /// held. Its buffer keeps its bytes until the next operation.
    #[inline(always)]
    pub(super) fn complete(&mut self, stock: &mut Stock) -> Option<&Record> {
        let number = Some(self.pending.start).filter(|_| !self.is_idle())?;
        // SAFETY: the mask keeps it among them.
        let (record, end) = unsafe { self.records.get_unchecked((number & self.mask) as usize) };
        stock.credits += (end - self.completed) as u32;
        (self.completed, self.pending.start) = (*end, number.wrapping_add(1));
        record.buffer.inspect(|&buffer| stock.give(buffer));
        Some(record)
    }

    /// A request has failed. Says whether the queue was not known to be broken.
    pub(super) fn complete_badly(&mut self, signalled: bool, stock: &mut Stock) -> bool {
        self.failed_at = self.succeeded();
        if signalled {
            self.complete(stock);
        }
        self.fail(stock)
    }

    /// Destroys the pair, and gives back all that its requests held.
    pub(super) fn destroy(self, stock: &mut Stock) {
        stock.credits += (self.open_until - self.completed) as u32;
        (stock.free).extend(self.pending().filter_map(|it| it.0.buffer));
    }
}
