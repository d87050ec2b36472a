//! The one way in which a caller learns that an operation has ended: a cell that the operation writes.

use super::RequestId;
use std::cell::Cell;
use std::num::NonZeroI64;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI8, Ordering};
use ucs::slab::Handle;
use ucs::{Error, Result, error};
use uct::WorkerId;

/// How an operation ended.
// With the error between them, the two numbers are never copied as one vector. Such a load cannot
// be forwarded from the two stores that made it, and waits for every earlier store.
#[derive(Clone, Debug, Default)]
#[repr(C)]
pub struct Outcome {
    /// A message's whole length, even if it was truncated; or the bytes that a stream gave.
    pub length: usize,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// A received message's tag, where in their stream some bytes began, or the first word of an atomic's old value.
    pub value: u64,
    /// The worker that sent a tagged message.
    pub sender: u64,
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn success(length: usize, value: u64) -> Self {
        let error = None;
        Self {
            length,
            error,
            value,
            sender: 0,
        }
    }

    /// For a message of `length` bytes in a buffer of `room`.
    #[inline(always)]
    pub(crate) fn received(length: usize, value: u64, room: usize) -> Self {
        let error = (length > room).then(|| truncated(length, room));
        Self {
            error,
            ..Self::success(length, value)
        }
    }

    #[inline(always)]
    pub(crate) fn sent_by(self, sender: WorkerId) -> Self {
        let sender = sender.0;
        Self { sender, ..self }
    }

    /// Itself, or its error.
    #[inline(always)]
    pub fn into_result(mut self) -> Result<Self> {
        self.error.take().map_or(Ok(self), Err)
    }
}

impl From<Error> for Outcome {
    #[cold]
    fn from(error: Error) -> Self {
        Self {
            error: Some(error),
            ..Self::default()
        }
    }
}

#[cold]
fn truncated(total: usize, room: usize) -> Error {
    error!(
        Truncated,
        "the message has {total} bytes, but the receive has room for {room}"
    )
}

/// Names an operation that goes on. Once that has ended it names nothing.
#[derive(Clone, Copy, Debug)]
pub enum OperationId {
    /// One that has a request.
    Request(RequestId),
    /// A posted receive, which needs none until its message comes in pieces or by rendezvous.
    Receive(ReceiveId),
}

/// Names a posted receive of one worker, together with its cell.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveId(pub(crate) NonNull<()>);

/// What became of an operation in the call that began it.
#[derive(Debug)]
#[must_use]
pub enum Started {
    /// It has ended, well or not, and its buffer is free.
    Done(Outcome),
    /// It goes on. Unless it gets a cell before the worker's guard is dropped, nobody hears of its end.
    Pending(OperationId),
}

impl Started {
    /// An operation that has ended well, with nothing to report.
    pub const DONE: Self = Self::Done(Outcome {
        length: 0,
        error: None,
        value: 0,
        sender: 0,
    });

    /// Lets an operation that goes on do so with nobody to hear of its end. A failed access then shows
    /// in the next flush.
    #[inline(always)]
    pub fn detached(self) -> Result<()> {
        match self {
            Self::Done(outcome) => outcome.error.map_or(Ok(()), Err),
            Self::Pending(_) => Ok(()),
        }
    }
}

impl From<Error> for Started {
    #[inline(always)]
    fn from(error: Error) -> Self {
        Self::Done(error.into())
    }
}

/// Whom a cell's operation notifies of its end. Functions run outside the core, and it is they who
/// [publish](Completion::publish) the status, if anybody is to read it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(u8)]
pub enum Notify {
    /// Whoever looks at the status.
    #[default]
    Status,
    /// The same after a success. After a failure, this function.
    OnFailure(unsafe fn(NonNull<Completion>)),
    /// This function.
    Always(unsafe fn(NonNull<Completion>)),
    /// The status, and one of the worker's wakers.
    Waker(Handle),
}

/// Orders the messages that receives have given back: the least is the oldest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Precedence(pub NonZeroI64);

impl Precedence {
    /// Ahead of all that have been given back so far.
    pub const FIRST: Self = Self(NonZeroI64::MIN);
}

/// Where an operation writes its outcome. Until the status says that it has, the rest is used only
/// under the worker's guard. From then on the worker does not touch it.
#[derive(Default)]
pub struct Completion {
    status: AtomicI8,
    length: Cell<usize>,
    error: Cell<Option<Error>>,
    value: Cell<u64>,
    pub(crate) sender: Cell<u64>,
    /// Only a tagged receive of the safe API has one.
    pub(crate) precedence: Cell<Option<Precedence>>,
    notify: Cell<Notify>,
    operation: Cell<Option<OperationId>>,
}

impl Completion {
    /// The status while the operation goes on.
    pub const PENDING: i8 = 1;
    /// The status after a success.
    pub const SUCCEEDED: i8 = 0;
    const FAILED: i8 = -1;

    /// Readies it for the operation that is about to write it.
    #[inline(always)]
    pub(crate) fn expect(&self, operation: OperationId, notify: Notify) {
        self.status.store(Self::PENDING, Ordering::Relaxed);
        self.operation.set(Some(operation));
        self.notify.set(notify);
    }

    /// The operation that writes it, or did so last.
    #[inline(always)]
    pub(crate) fn operation(&self) -> &Cell<Option<OperationId>> {
        &self.operation
    }

    #[inline(always)]
    pub(crate) fn notify(&self) -> &Cell<Notify> {
        &self.notify
    }

    /// Whether a success is only a store of the status.
    #[inline(always)]
    fn succeeds_quietly(&self) -> bool {
        matches!(self.notify.get(), Notify::Status | Notify::OnFailure(_))
    }

    /// What was published last.
    #[inline(always)]
    pub fn status(&self) -> i8 {
        // Acquire: pairs with `publish`.
        self.status.load(Ordering::Acquire)
    }

    /// Whether the outcome is there, and the worker has let go of the cell.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.status() != Self::PENDING
    }

    /// Stores the status, after which another thread may free or reuse the cell.
    ///
    /// # Safety
    /// The cell is valid when the call begins, and no operation will write it any more.
    #[inline(always)]
    pub unsafe fn publish(cell: NonNull<Self>, status: i8) {
        // SAFETY: the cell is valid, and the only reference to it is to the word that is stored.
        unsafe { &(*cell.as_ptr()).status }.store(status, Ordering::Release);
    }

    /// Writes an outcome, but not the status. The cell holds no error before.
    #[inline(always)]
    pub fn write(&self, outcome: Outcome) {
        self.length.set(outcome.length);
        self.value.set(outcome.value);
        self.sender.set(outcome.sender);
        if outcome.error.is_some() {
            self.error.set(outcome.error);
        }
    }

    /// The length and the value that were written last.
    #[inline(always)]
    pub fn numbers(&self) -> (usize, u64) {
        (self.length.get(), self.value.get())
    }

    /// The outcome that was written last. Its error is there only once.
    #[inline(always)]
    pub fn take(&self) -> Outcome {
        let ((length, value), error) = (self.numbers(), self.error.take());
        Outcome {
            length,
            error,
            value,
            sender: self.sender.get(),
        }
    }
}

/// A notification to make once the core is no longer borrowed.
#[derive(Clone, Copy)]
pub(crate) enum Due {
    Call(NonNull<Completion>),
    Wake(Handle),
}

/// Writes cells, and queues the notifications that this makes due.
#[derive(Default)]
pub(crate) struct Notifier {
    /// The first `made` are no longer due. It is emptied when that is all.
    due: Vec<Due>,
    made: usize,
}

impl Notifier {
    /// # Safety
    /// The cell was given to an operation that has now ended, and is written this once.
    #[inline(always)]
    pub unsafe fn complete(&mut self, cell: NonNull<Completion>, outcome: Outcome) {
        // SAFETY: a cell stays valid until its status is published, which nothing here outlasts.
        unsafe {
            if outcome.error.is_none() && self.is_ready_for(cell.as_ref()) {
                cell.as_ref().sender.set(outcome.sender);
                return self.succeed(cell, outcome.length, outcome.value);
            }
            let failed = outcome.error.is_some();
            cell.as_ref().write(outcome);
            self.notify(cell, failed);
        }
    }

    /// Whether [`Notifier::succeed`] takes this cell.
    #[inline(always)]
    pub fn is_ready_for(&self, cell: &Completion) -> bool {
        cell.succeeds_quietly()
            || (matches!(cell.notify.get(), Notify::Always(_))
                && self.due.len() < self.due.capacity())
    }

    /// [`Notifier::complete`] for a success, in code that calls nothing. It leaves the sender as it is.
    ///
    /// # Safety
    /// As there, and it is [ready](Notifier::is_ready_for).
    #[inline(always)]
    pub unsafe fn succeed(&mut self, cell: NonNull<Completion>, length: usize, value: u64) {
        // SAFETY: as there.
        unsafe {
            cell.as_ref().length.set(length);
            cell.as_ref().value.set(value);
            if cell.as_ref().succeeds_quietly() {
                Completion::publish(cell, Completion::SUCCEEDED);
            } else if self.due.len() != self.due.capacity() {
                self.due.push(Due::Call(cell));
            }
        }
    }

    /// # Safety
    /// As [`Notifier::complete`], which has written the cell.
    #[inline(never)]
    unsafe fn notify(&mut self, cell: NonNull<Completion>, failed: bool) {
        // SAFETY: as there.
        unsafe {
            match cell.as_ref().notify.get() {
                Notify::Status => {}
                Notify::OnFailure(_) | Notify::Always(_) => {
                    return self.due.push(Due::Call(cell));
                }
                Notify::Waker(waker) => self.due.push(Due::Wake(waker)),
            }
            Completion::publish(
                cell,
                if failed {
                    Completion::FAILED
                } else {
                    Completion::SUCCEEDED
                },
            );
        }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.due.len() - self.made
    }

    /// Zero unless any is due.
    #[inline(always)]
    pub fn work(&self) -> usize {
        self.due.len()
    }

    #[inline(always)]
    pub fn next(&mut self) -> Option<Due> {
        let next = *self.due.get(self.made)?;
        self.made += 1;
        if self.made == self.due.len() {
            self.due.clear();
            self.made = 0;
        } else if self.made > 4096 && self.made > self.count() {
            self.due.drain(..std::mem::take(&mut self.made));
        }
        Some(next)
    }

    /// Takes the call for `cell` out of its turn, if it was not among the first `count`.
    pub fn take_since(&mut self, count: usize, cell: NonNull<Completion>) -> Option<Due> {
        let is_its = |due: &mut Due| matches!(due, &mut Due::Call(its) if its == cell);
        self.due.extract_if(self.made + count.., is_its).next()
    }
}
