//! Data that a worker lends to the caller, who names it by its pointer: that of active messages,
//! their envelopes, and pieces of streams. What is not given back goes with the worker.

use crate::boundary::{Result, invalid};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::NonNull;
use ucp::raw::{Envelope, Guard};

/// What a lent pointer stands for.
pub(crate) struct Loan {
    /// The allocation that it points into; empty while the core still owns that.
    pub(crate) bytes: Vec<u8>,
    pub(crate) length: usize,
    /// If there is one, the pointer is only a name and the data is at its sender.
    pub(crate) envelope: Option<Envelope>,
}

/// The message in its handler. Most are not kept, and so never enter the table.
#[derive(Clone, Copy)]
struct Shown {
    data: NonNull<c_void>,
    length: usize,
    envelope: *const Envelope,
}

/// Used only under its worker's guard.
pub(crate) struct Loans {
    /// The address bits that must be zero in the data of an active message.
    pub(crate) alignment_mask: usize,
    shown: Cell<Option<Shown>>,
    kept: RefCell<HashMap<*mut c_void, Loan>>,
}

impl Loans {
    pub(crate) fn new(alignment: usize) -> Result<Self> {
        let alignment = alignment.max(1);
        if !alignment.is_power_of_two() {
            return Err(invalid("am_alignment must be a power of two"));
        }
        Ok(Self {
            alignment_mask: alignment - 1,
            shown: Cell::new(None),
            kept: RefCell::default(),
        })
    }

    /// Lends `data` during `handler`. Returns that one's result, unless it gave the data back.
    /// Handlers never run inside each other.
    #[inline(always)]
    pub(crate) fn show<T>(
        &self,
        data: *mut c_void,
        length: usize,
        envelope: Option<&Envelope>,
        handler: impl FnOnce() -> T,
    ) -> Option<T> {
        let envelope = envelope.map_or(std::ptr::null(), std::ptr::from_ref);
        self.shown.set(NonNull::new(data).map(|data| Shown {
            data,
            length,
            envelope,
        }));
        let result = handler();
        self.shown.take().map(|_| result)
    }

    /// Lends `data` until it is taken back.
    pub(crate) fn keep(&self, data: *mut c_void, loan: Loan) {
        self.kept.borrow_mut().insert(data, loan);
    }

    /// Ends the loan of `data`. The bytes stay valid until the loan is dropped or the handler returns.
    pub(crate) fn take_back(&self, data: *mut c_void) -> Result<Loan> {
        if let Some(shown) = self.shown.get().filter(|shown| shown.data.as_ptr() == data) {
            self.shown.set(None);
            return Ok(Loan {
                bytes: Vec::new(),
                length: shown.length,
                // SAFETY: `show` borrows the envelope for as long as it is in the cell.
                envelope: unsafe { shown.envelope.as_ref() }.copied(),
            });
        }
        let loan = self.kept.borrow_mut().remove(&data);
        loan.ok_or_else(|| invalid("this is no data that the worker has lent"))
    }

    /// Ends the loan of `data`, which nobody will read.
    pub(crate) fn release(&self, guard: &Guard<'_>, data: *mut c_void) -> Result {
        let loan = self.take_back(data)?;
        loan.envelope.inspect(|envelope| guard.am_decline(envelope));
        guard.recycle(loan.bytes);
        Ok(())
    }
}
