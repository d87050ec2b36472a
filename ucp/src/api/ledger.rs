//! The operations of a scope that go on. Dropping the ledger takes their buffers back.

use super::worker::Core;
use crate::Result;
use crate::raw::{Book, Outcome, Tracked};
use std::cell::{Cell, RefCell, RefMut};
use std::time::Instant;
use ucs::error;
use ucs::slab::Handle;

pub(super) struct Ledger<'a> {
    pub core: &'a Core,
    /// Unless one was given, it is fixed by the first wait.
    deadline: Cell<Option<Instant>>,
    /// There is none until an operation has gone on.
    book: RefCell<Option<Box<Book>>>,
}

/// An operation that has left the book. It is given up unless it is waited for to the end.
struct Awaited<'a>(&'a Core, Option<Tracked>);

impl Drop for Awaited<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(tracked) = self.1.take() {
            let (guard, cause) = (self.0.lock(), error!(Canceled, "the scope was left early"));
            guard.reclaim(tracked.cell(), &cause, false);
            drop(guard.redeem(tracked));
        }
    }
}

impl<'a> Ledger<'a> {
    #[inline(always)]
    pub fn new(core: &'a Core, deadline: Option<Instant>) -> Self {
        Self {
            core,
            deadline: deadline.into(),
            book: None.into(),
        }
    }

    #[inline(always)]
    fn book(&self) -> RefMut<'_, Book> {
        let open = || self.core.lock().open_book();
        RefMut::map(self.book.borrow_mut(), |book| {
            &mut **book.get_or_insert_with(open)
        })
    }

    #[inline(always)]
    fn take(&self, take: impl FnOnce(&mut Book) -> Option<Tracked>) -> Option<Tracked> {
        self.book.borrow_mut().as_deref_mut().and_then(take)
    }

    #[inline(always)]
    pub fn note_plain(&self, tracked: Tracked) {
        self.book().plain.push_back(tracked);
    }

    #[inline(always)]
    pub fn note_ticketed(&self, tracked: Tracked) -> Handle {
        self.book().ticketed.push(tracked)
    }

    pub fn has_ended(&self, id: Handle) -> bool {
        let has_ended = |tracked: &Tracked| tracked.cell().has_ended();
        self.book().ticketed.get(id).is_none_or(has_ended)
    }

    pub fn cancel(&self, id: Handle) {
        if let Some(tracked) = self.book().ticketed.get(id) {
            self.core.lock().cancel(tracked.cell());
        }
    }

    #[inline(always)]
    fn finish(&self, tracked: Tracked) -> Outcome {
        let ended = self.core.lock().redeem(tracked);
        ended.unwrap_or_else(|tracked| self.wait(tracked))
    }

    #[inline(never)]
    fn wait(&self, tracked: Tracked) -> Outcome {
        let deadline = self.deadline.get().or_else(|| self.core.deadline());
        self.deadline.set(deadline);
        let mut awaited = Awaited(self.core, None);
        let cell = awaited.1.insert(tracked).cell();
        self.core.raw.await_end(cell, deadline);
        let ended = awaited.1.take().map(|it| self.core.lock().redeem(it));
        ended.and_then(Result::ok).unwrap_or_default()
    }

    /// Waits for the operation of a ticket.
    #[inline(always)]
    pub fn redeem(&self, id: Handle) -> Outcome {
        let tracked = self.take(|book| book.ticketed.remove(id));
        tracked.map(|it| self.finish(it)).unwrap_or_default()
    }

    /// Waits for all that `next` gives, and returns the first error.
    #[inline(always)]
    fn wait_for(&self, next: impl Fn(&mut Book) -> Option<Tracked>) -> Result<()> {
        let mut first = None;
        while let Some(tracked) = self.take(&next) {
            first = first.or(self.finish(tracked).error);
        }
        first.map_or(Ok(()), Err)
    }

    #[inline]
    pub fn wait_for_plain(&self) -> Result<()> {
        self.wait_for(|book| book.plain.pop_front())
    }

    #[inline]
    pub fn wait_for_ticketed(&self) -> Result<()> {
        self.wait_for(|book| book.ticketed.pop())
    }
}

impl Drop for Ledger<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut book) = self.book.take() {
            // A panic in there has ended the worker, and with it all the others.
            while let left @ Some(_) = book.plain.pop_front().or_else(|| book.ticketed.pop()) {
                drop(Awaited(self.core, left));
            }
            self.core.lock().shelve(book);
        }
    }
}
