//! The calls on an operation that goes on. Each names it by its cell.

use super::{Completion, Guard, Notify, OperationId, Outcome, Precedence};
use crate::request::{RequestId, canceled};
use crate::worker::Core;
use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::task::Waker;
use ucs::list::Queue;
use ucs::{Error, Result};

/// A cell on the heap, and what its operation's end is to free if nobody waits for that any more.
#[derive(Default)]
#[repr(C)]
struct Slot {
    cell: Completion,
    orphan: Cell<Option<Box<dyn Any>>>,
}

/// An operation with a cell of its own, for a caller that may move. Dropping it leaks the cell.
pub(crate) struct Tracked(NonNull<Slot>);

// SAFETY: the cell is used under its worker's guard until its status says that the worker has let
// go, and then only by whoever gives this up.
unsafe impl Send for Tracked {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tracked {}

impl Tracked {
    #[inline(always)]
    pub fn cell(&self) -> &Completion {
        // SAFETY: the slot is freed only by the calls that take `self`.
        unsafe { &self.0.as_ref().cell }
    }
}

/// The operations of a scope, each kind oldest first.
#[derive(Default)]
pub(crate) struct Book {
    pub plain: VecDeque<Tracked>,
    pub ticketed: Queue<Tracked>,
}

/// The slots that no operation uses, and the books of scopes that have ended.
#[derive(Default)]
#[expect(clippy::vec_box, reason = "a book changes hands with every scope")]
pub(super) struct Spares(RefCell<Vec<NonNull<Slot>>>, RefCell<Vec<Box<Book>>>);

impl Drop for Spares {
    fn drop(&mut self) {
        for slot in self.0.take() {
            // SAFETY: it came from a box, and is listed once.
            drop(unsafe { Box::from_raw(slot.as_ptr()) });
        }
    }
}

impl Guard<'_> {
    /// Has the operation that this guard has just begun write `cell`.
    ///
    /// # Safety
    /// Nothing has happened to the worker since. The cell is only ever named to this worker, holds no
    /// error, and stays valid until its status is published or it is
    /// [detached](Guard::detach). A function in `notify` is safe to call once with it, as late as the
    /// worker's drop.
    #[inline(always)]
    pub unsafe fn attach(&self, id: OperationId, cell: NonNull<Completion>, notify: Notify) {
        // SAFETY: the caller's promise.
        unsafe {
            self.visit(
                #[inline(always)]
                |core| core.attach(id, cell),
            );
            cell.as_ref().expect(id, notify);
        }
    }

    /// Runs `call` on the operation of a cell that has not ended.
    fn on(&self, cell: &Completion, call: impl FnOnce(&mut Core, OperationId)) {
        if let Some(id) = cell.operation().get().filter(|_| !cell.has_ended()) {
            self.tell(|core| call(core, id));
        }
    }

    /// Lets an operation run on without its cell, and says whether it could: not once that has been
    /// written. A failed access then shows in the next flush.
    pub fn detach(&self, cell: &Completion) -> bool {
        let mut detached = false;
        // SAFETY: here and below, `attach` has promised that the cell is this worker's.
        self.on(cell, |core, id| detached = unsafe { core.detach(id, cell) });
        detached
    }

    /// Changes whom the end of a cell's operation notifies.
    ///
    /// # Safety
    /// The cell has not ended, and `notify` is as for [`Guard::attach`].
    pub unsafe fn renotify(&self, cell: &Completion, notify: Notify) {
        if let Notify::Waker(old) = cell.notify().replace(notify) {
            let _old = self.worker.handlers.wakers.borrow_mut().remove(old);
        }
    }

    /// Ends with `Canceled` an operation of which nothing has left or arrived. Any other goes on, but
    /// a stream receive that has some bytes completes with them.
    pub fn cancel(&self, cell: &Completion) {
        // SAFETY: as in `detach`.
        self.on(cell, |core, id| unsafe { core.cancel(id, cell) });
    }

    /// [`Guard::cancel`]; if that ends the operation, its cell is notified now, and no other.
    pub fn cancel_now(&self, cell: &Completion) {
        let mut own = None;
        self.on(cell, |core, id| {
            let before = core.net.notifier.count();
            // SAFETY: as in `detach`.
            unsafe { core.cancel(id, cell) };
            own = core.net.notifier.take_since(before, cell.into());
        });
        own.into_iter().for_each(|due| self.notify_now(due));
    }

    /// [`Guard::cancel`], and `further` for a request that this has not ended.
    fn cancel_or(&self, cell: &Completion, further: impl FnOnce(&mut Core, RequestId)) {
        self.cancel(cell);
        self.on(cell, |core, id| {
            if let OperationId::Request(id) = id {
                further(core, id);
            }
        });
    }

    /// [`Guard::cancel`], also for a send that waits for its receive, unless the receiver has begun
    /// to take it. If a device serves its data, it ends only when the receiver has answered.
    pub(crate) fn withdraw(&self, cell: &Completion) {
        self.cancel_or(cell, |core, id| core.net.withdraw(id));
    }

    /// Cancels a get, or the fetching of an active message's data, however far it has come. Its cell
    /// is written once no device uses its buffer.
    pub(crate) fn abort(&self, cell: &Completion) {
        self.cancel_or(cell, |core, id| core.net.abort(id, canceled()));
    }

    /// [`Guard::cancel`], also for a receive that is under way, if the next one can have what is left.
    /// It is tagged if its cell has a precedence.
    pub(crate) fn take_back(&self, cell: &Completion) {
        self.cancel_or(cell, |core, id| {
            core.leave_receive(id, cell.precedence.get())
        });
    }

    /// Ends an operation whose cell notifies no function: at once, or when this side's device has
    /// drained it. If part of it has left, its endpoint fails too: always with `strict`, and
    /// otherwise for a stream.
    #[cold]
    pub(crate) fn reclaim(&self, cell: &Completion, cause: &Error, strict: bool) {
        if cell.has_ended() {
            return;
        }
        self.take_back(cell);
        self.on(cell, |core, id| {
            if let OperationId::Request(id) = id {
                core.net.give_up(id, cause.clone(), strict);
            }
        });
        while !cell.has_ended() {
            if self.enter(|core| core.poll() + core.finish_turn()) == Some(0) {
                std::thread::yield_now();
            }
        }
        // Those turns may have brought what somebody else waits for.
        self.tell(|core| core.net.unreported = 1);
        let mut outcome = cell.take();
        let blame = |error: Error| {
            if error.kind() == ucs::ErrorKind::Canceled {
                cause.clone()
            } else {
                error
            }
        };
        outcome.error = outcome.error.map(blame);
        cell.write(outcome);
    }

    /// An empty book.
    #[inline]
    pub(crate) fn open_book(&self) -> Box<Book> {
        self.worker.cells.1.borrow_mut().pop().unwrap_or_default()
    }

    /// Keeps an empty book for the next scope.
    #[inline]
    pub(crate) fn shelve(&self, book: Box<Book>) {
        self.worker.cells.1.borrow_mut().push(book);
    }

    /// Gives the operation that this guard has just begun a cell of its own.
    #[inline(always)]
    pub(crate) fn track(&self, id: OperationId, precedence: Option<Precedence>) -> Tracked {
        let spare = self.worker.cells.0.borrow_mut().pop();
        let slot = spare.unwrap_or_else(|| Box::leak(Box::<Slot>::default()).into());
        // SAFETY: a spare slot's error has been taken, and only `redeem` and `abandon` let go of it.
        unsafe { self.attach(id, slot.cast(), Notify::Status) };
        let tracked = Tracked(slot);
        tracked.cell().precedence.set(precedence);
        tracked
    }

    /// The outcome of a tracked operation, if it has ended.
    #[inline(always)]
    pub(crate) fn redeem(&self, tracked: Tracked) -> Result<Outcome, Tracked> {
        if !tracked.cell().has_ended() {
            return Err(tracked);
        }
        let outcome = tracked.cell().take();
        self.worker.cells.0.borrow_mut().push(tracked.0);
        Ok(outcome)
    }

    /// Wakes `waker` when a tracked operation has ended, which it has not yet.
    pub(crate) fn wake_at_end(&self, tracked: &Tracked, waker: &Waker) {
        // Cloning runs the user's code, which may make progress.
        let waker = waker.clone();
        if tracked.cell().has_ended() {
            return waker.wake();
        }
        let id = self.worker.handlers.wakers.borrow_mut().push(waker);
        // SAFETY: the cell has not ended, and a waker needs no promise.
        unsafe { self.renotify(tracked.cell(), Notify::Waker(id)) };
    }

    /// Leaves `buffer` to a tracked operation, which frees it when it ends.
    ///
    /// # Safety
    /// The buffer may be dropped on any thread that uses the worker.
    #[cold]
    pub(crate) unsafe fn abandon(&self, tracked: Tracked, buffer: Box<dyn Any>) {
        unsafe fn free(cell: NonNull<Completion>) {
            // SAFETY: the cell starts a slot that came from a box, and that nobody else has any more.
            drop(unsafe { Box::from_raw(cell.cast::<Slot>().as_ptr()) });
        }
        if let Err(tracked) = self.redeem(tracked) {
            // SAFETY: the cell has not ended, and `free` matches its slot.
            unsafe {
                tracked.0.as_ref().orphan.set(Some(buffer));
                self.renotify(tracked.cell(), Notify::Always(free));
            }
        }
    }
}
