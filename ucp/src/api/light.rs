//! Light receives on borrowed buffers. Each has a mailbox, and a request only if it comes to need one.

use super::TagMatch;
use super::worker::Core;
use crate::raw::{Buffer, Guard, Mailbox, Started};
use std::cell::{Cell, OnceCell};
use std::time::Instant;
use ucs::error;

/// How many light receives one scope can have.
const MOST: usize = u64::BITS as usize;

pub(super) type Row = Box<[Mailbox; MOST]>;

/// Posts a light receive, and says whether it could.
///
/// # Safety
/// The buffer and the mailbox last until [`settle`] has given a value and any request has ended.
#[inline(always)]
unsafe fn post(guard: &Guard<'_>, which: TagMatch, into: Buffer, mailbox: &Mailbox) -> bool {
    // SAFETY: the caller's promise.
    into.as_flat().is_some_and(|into| unsafe {
        guard.post_light(which.tag, which.mask, into, mailbox.polled(), mailbox)
    })
}

/// Makes the engine let go of the mailbox. That fails only inside a pack or unpack callback.
fn settle(guard: &Guard<'_>, mailbox: &Mailbox) -> Option<Started> {
    mailbox.outcome().or_else(|| {
        guard.firm_up();
        mailbox.outcome()
    })
}

impl Core {
    /// Waits for the message, or until the receive has a request. Past the deadline it gets one.
    #[inline(always)]
    fn await_mailbox(&self, mailbox: &Mailbox, deadline: Option<Instant>) -> Option<Started> {
        match self.wait(deadline, |_| mailbox.outcome()) {
            Ok(started) => Some(started),
            Err(_) => settle(&self.raw.lock(), mailbox),
        }
    }

    /// A blocking receive, up to where it may need a request.
    #[inline(always)]
    pub fn receive(&self, which: TagMatch, into: Buffer, deadline: Option<Instant>) -> Started {
        /// Takes the mailbox and the buffer back if the wait unwinds.
        struct Withdraw<'a>(&'a Core, &'a Mailbox);
        impl Drop for Withdraw<'_> {
            fn drop(&mut self) {
                let started = settle(&self.0.raw.lock(), self.1);
                if let Some(Started::Pending(id)) = started {
                    self.0
                        .reclaim(id, &error!(Canceled, "the call was abandoned"), false);
                }
            }
        }
        let (mailbox, guard) = (Mailbox::default(), self.raw.lock());
        // SAFETY: both ways out settle it, and outside a pack callback, since posting fails in one.
        // Our caller ends the request.
        if !unsafe { post(&guard, which, into, &mailbox) } {
            return guard.tag_receive(which.tag, which.mask, into);
        }
        drop(guard);
        let withdraw = Withdraw(self, &mailbox);
        let started = self.await_mailbox(&mailbox, deadline);
        std::mem::forget(withdraw);
        started.unwrap_or_else(unsettled)
    }
}

#[cold]
fn unsettled() -> Started {
    error!(Busy, "a pack or unpack callback cannot wait for a receive").into()
}

/// The mailboxes of one scope, which must [empty](Mailboxes::empty) them before it ends.
#[derive(Default)]
pub(super) struct Mailboxes {
    row: OnceCell<Row>,
    /// A bit for each that is in use.
    used: Cell<u64>,
}

impl Mailboxes {
    #[inline(always)]
    fn get(&self, core: &Core, index: usize) -> &Mailbox {
        let fresh = || Box::new(std::array::from_fn(|_| Mailbox::default()));
        let row = self
            .row
            .get_or_init(|| core.spare_rows.lock().pop().unwrap_or_else(fresh));
        &row[index % MOST]
    }

    /// Posts a light receive if it can, and returns the number of its mailbox.
    ///
    /// # Safety
    /// The buffer lasts until the scope ends.
    #[inline(always)]
    pub unsafe fn post(
        &self,
        core: &Core,
        guard: &Guard<'_>,
        which: TagMatch,
        into: Buffer,
    ) -> Option<usize> {
        let index = self.used.get().trailing_ones() as usize;
        // SAFETY: the caller's promise. The mailbox is boxed, and stays in use until it is settled.
        let posted = index < MOST && unsafe { post(guard, which, into, self.get(core, index)) };
        posted.then(|| {
            self.used.set(self.used.get() | 1 << index);
            index
        })
    }

    /// What has become of a receive, if anything.
    #[inline(always)]
    pub fn outcome(&self, core: &Core, index: usize) -> Option<Started> {
        let _guard = core.raw.lock();
        self.get(core, index).outcome()
    }

    /// Frees the mailbox of a receive whose outcome the caller takes over.
    #[inline(always)]
    pub fn free(&self, index: usize) {
        self.used.set(self.used.get() & !(1 << index));
    }

    /// Waits as [`Core::receive`] does, and frees the mailbox.
    #[inline(never)]
    pub fn wait(&self, core: &Core, index: usize, deadline: Option<Instant>) -> Started {
        let started = core.await_mailbox(self.get(core, index), deadline);
        started
            .inspect(|_| self.free(index))
            .unwrap_or_else(unsettled)
    }

    /// Settles every receive, and hands on what became of each.
    pub fn empty(&self, core: &Core, keep: impl FnMut(Started)) {
        let Some(row) = self.row.get().filter(|_| self.used.get() != 0) else {
            return;
        };
        let (guard, used) = (core.raw.lock(), self.used.take());
        let in_use = row
            .iter()
            .enumerate()
            .filter(|(index, _)| used >> index & 1 != 0);
        // A scope that could post is not inside a pack callback, so each one settles.
        in_use
            .filter_map(|(_, mailbox)| settle(&guard, mailbox))
            .for_each(keep);
    }

    /// Keeps the emptied mailboxes for the next scope.
    #[inline]
    pub fn recycle(&mut self, core: &Core) {
        self.row
            .take()
            .into_iter()
            .for_each(|row| core.spare_rows.lock().push(row));
    }
}
