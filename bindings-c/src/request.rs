//! Requests: the state in front of the pointer that C holds, and the calls on that pointer.
//!
//! A request's status is stored last, and once. From then on the library reads nothing of it,
//! since its callback, or another thread, may free or reuse it.

use crate::abi::ucs_status_t::{self as Status, *};
use crate::abi::{ucp_request_attr_field::*, ucs_memory_type::*, *};
use crate::argument::{answer, given, not_null, required};
use crate::boundary::{Result, enter, invalid, report, status};
use crate::datatype::Cursor;
use crate::library::meaning;
use crate::text::copy_terminated;
use crate::worker::Worker;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use ucp::raw::{Completion, Guard, Notify, OperationId, Outcome};

/// The bytes that a request of the caller's needs in front of it, at any alignment.
pub(crate) const PREFIX: usize = size_of::<Request>() + align_of::<Request>();

/// A size that holds any description of a request.
pub(crate) const LONGEST_DESCRIPTION: usize = 128;

/// Who decides when a request's memory is reused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// The caller, whose memory it is.
    Caller,
    /// The pool: it is spare.
    Pool,
    /// The caller, who has it from the pool.
    Borrower,
    /// Its operation, whose end returns it to the pool.
    Operation,
    /// The context: its worker is gone.
    Context,
}

/// What to call when an operation ends. A null function is not called.
#[derive(Clone, Copy)]
pub(crate) enum Callback {
    None,
    Send(ucp_send_nbx_callback_t),
    Tag(ucp_tag_recv_nbx_callback_t),
    Length(ucp_stream_recv_nbx_callback_t),
    OldSend(ucp_send_callback_t),
    OldTag(ucp_tag_recv_callback_t),
    OldLength(ucp_stream_recv_callback_t),
}

impl Callback {
    /// # Safety
    /// The function is the caller's, for this request.
    #[inline(always)]
    unsafe fn call(
        self,
        request: *mut c_void,
        status: Status,
        mut info: ucp_tag_recv_info,
        user_data: *mut c_void,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Send(Some(call)) => call(request, status, user_data),
                Self::Tag(Some(call)) => call(request, status, &info, user_data),
                Self::Length(Some(call)) => call(request, status, info.length, user_data),
                Self::OldSend(Some(call)) => call(request, status),
                Self::OldTag(Some(call)) => call(request, status, &mut info),
                Self::OldLength(Some(call)) => call(request, status, info.length),
                _ => {}
            }
        }
    }
}

/// All but the status is used under the worker's guard, or after the request has ended.
#[repr(C, align(16))]
pub(crate) struct Request {
    /// It comes first, so that its address is the request's.
    cell: Completion,
    pub(crate) holder: Cell<Holder>,
    callback: Cell<Callback>,
    user_data: Cell<*mut c_void>,
    handle: Cell<*mut c_void>,
    worker: Cell<*const Worker>,
    pub(crate) next_spare: Cell<Option<NonNull<Request>>>,
    /// Where a generic datatype stands. The core points to it.
    pub(crate) cursor: Cursor,
}

impl Request {
    #[inline(always)]
    pub(crate) fn new(handle: *mut c_void, worker: &Worker, holder: Holder) -> Self {
        Self {
            cell: Completion::default(),
            holder: holder.into(),
            callback: Callback::None.into(),
            user_data: ptr::null_mut::<c_void>().into(),
            handle: handle.into(),
            worker: ptr::from_ref(worker).into(),
            next_spare: None.into(),
            cursor: Cursor::default(),
        }
    }

    /// Makes a request that has ended well in the caller's own memory.
    ///
    /// # Safety
    /// The caller offers [`PREFIX`] bytes in front of `handle` for `'a`.
    #[inline(always)]
    pub(crate) unsafe fn in_callers<'a>(handle: *mut c_void, worker: &Worker) -> &'a Self {
        let place = Self::place(handle);
        // SAFETY: the caller's promise; `place` is aligned and inside those bytes.
        unsafe {
            place.write(Self::new(handle, worker, Holder::Caller));
            &*place
        }
    }

    /// Where the state of the request `handle` lies.
    #[inline(always)]
    pub(crate) fn place(handle: *mut c_void) -> *mut Self {
        handle
            .map_addr(|end| end.wrapping_sub(size_of::<Self>()) & !(align_of::<Self>() - 1))
            .cast()
    }

    /// # Safety
    /// `request` is null, or a request that an operation has used and that lasts for `'a`.
    #[inline(always)]
    unsafe fn of<'a>(request: *mut c_void) -> Result<&'a Self> {
        not_null!(request);
        // SAFETY: the caller's promise.
        Ok(unsafe { &*Self::place(request) })
    }

    /// The pointer that C holds.
    #[inline(always)]
    pub(crate) fn handle(&self) -> *mut c_void {
        self.handle.get()
    }

    #[inline(always)]
    pub(crate) fn status(&self) -> Status {
        const {
            assert!(
                UCS_OK as i8 == Completion::SUCCEEDED
                    && UCS_INPROGRESS as i8 == Completion::PENDING
            )
        };
        // SAFETY: the core publishes only those two, since it leaves a failure to `notified`.
        unsafe { std::mem::transmute(self.cell.status()) }
    }

    #[inline(always)]
    pub(crate) fn info(&self) -> ucp_tag_recv_info {
        let (length, sender_tag) = self.cell.numbers();
        ucp_tag_recv_info { sender_tag, length }
    }

    /// Says what its end is to call, and with what.
    #[inline(always)]
    pub(crate) fn set_callback(&self, (callback, user_data): (Callback, *mut c_void)) {
        self.callback.set(callback);
        if !matches!(callback, Callback::None) {
            self.user_data.set(user_data);
        }
    }

    /// Readies it for an operation, which may use its cursor if it is `generic`, and returns its cell
    /// and whom that notifies. With nothing to call, a success is only a store of the status, which
    /// the core makes itself.
    ///
    /// Both are fit for [`Guard::attach`]: a request lasts until it has ended, and the worker notifies
    /// all before its pool goes.
    #[inline(always)]
    pub(crate) fn listen(
        &self,
        callback: (Callback, *mut c_void),
        generic: bool,
    ) -> (NonNull<Completion>, Notify) {
        self.set_callback(callback);
        let notify = match callback.0 {
            Callback::None if !generic => Notify::OnFailure(Self::notified),
            _ => Notify::Always(Self::notified),
        };
        (NonNull::from(self).cast(), notify)
    }

    /// Makes it stand for the operation that `guard` has just begun.
    #[inline(always)]
    pub(crate) fn follow(
        &self,
        guard: &Guard<'_>,
        id: OperationId,
        callback: (Callback, *mut c_void),
        generic: bool,
    ) {
        let (cell, notify) = self.listen(callback, generic);
        // SAFETY: as `listen` says.
        unsafe { guard.attach(id, cell, notify) };
    }

    /// # Safety
    /// The cell is a request's, whose operation has ended. The worker's guard is held.
    unsafe fn notified(cell: NonNull<Completion>) {
        // SAFETY: the caller's promise.
        let request = unsafe { cell.cast::<Self>().as_ref() };
        let status = request.conclude(request.cell.take());
        // SAFETY: as above.
        unsafe { Self::end(cell.cast(), status) };
    }

    /// Notes how its operation has ended, and returns the status for that.
    #[inline(always)]
    pub(crate) fn conclude(&self, mut outcome: Outcome) -> Status {
        let failure = outcome
            .error
            .take()
            .map(|error| self.cursor.refusal().unwrap_or_else(|| report(error)));
        self.cell.write(outcome);
        self.cursor.finish();
        failure.unwrap_or(UCS_OK)
    }

    /// Publishes its status and runs its callback.
    ///
    /// # Safety
    /// The request is live and [concluded](Request::conclude), and the worker's guard is held.
    #[inline(always)]
    pub(crate) unsafe fn end(request: NonNull<Self>, status: Status) {
        // SAFETY: the caller's promise. A request ends before its worker is freed, one of the
        // caller's own is not read once it has its status, and the caller gave the function for this.
        unsafe {
            let this = request.as_ref();
            let (worker, callback, holder) =
                (&*this.worker.get(), this.callback.get(), this.holder.get());
            let (handle, info, user_data) = (this.handle(), this.info(), this.user_data.get());
            Completion::publish(request.cast(), status as i8);
            if !worker.is_ending() {
                callback.call(handle, status, info, user_data);
            }
            if holder == Holder::Operation {
                worker.pool.give(request.as_ref());
            }
        }
    }

    /// Ends a request that will not be handed out.
    #[inline(always)]
    pub(crate) fn end_unseen(&self, worker: &Worker, status: Status) {
        match self.holder.get() {
            Holder::Borrower => worker.pool.give(self),
            // SAFETY: it is live, and has no operation.
            _ => unsafe { Completion::publish(NonNull::from(&self.cell), status as i8) },
        }
    }

    /// The worker, if the request is one that the caller borrowed from its pool.
    #[inline(always)]
    fn lender(&self) -> Option<&Worker> {
        // SAFETY: a worker that goes hands such requests to the context first.
        (self.holder.get() == Holder::Borrower).then(|| unsafe { &*self.worker.get() })
    }

    #[inline(never)]
    fn let_go(&self, worker: &Worker, keep_callback: bool) {
        let guard = worker.core.lock();
        if self.status() != UCS_INPROGRESS {
            return worker.pool.give(self);
        }
        if !keep_callback {
            self.callback.set(Callback::None);
        }
        // If the core knows that nobody listens, a failed access shows in the next flush.
        if matches!(self.callback.get(), Callback::None)
            && !self.cursor.is_open()
            && guard.detach(&self.cell)
        {
            return worker.pool.give(self);
        }
        self.holder.set(Holder::Operation);
        // SAFETY: it has not ended, and the rest is as in `follow`.
        unsafe { guard.renotify(&self.cell, Notify::Always(Self::notified)) };
    }
}

/// `UCS_INPROGRESS`, or how the request ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> ucs_status_t {
    #[cold]
    #[inline(never)]
    extern "C" fn null() -> Status {
        enter(|| Err(invalid("the argument `request` is null")))
    }
    if request.is_null() {
        return null();
    }
    // SAFETY: the request is live.
    unsafe { &*Request::place(request) }.status()
}

/// Deprecated: `ucp_request_check_status`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: the same contract.
    (unsafe { ucp_request_check_status(request) } != UCS_INPROGRESS).into()
}

/// # Safety
/// The request is live, and `place` is null or the caller's.
unsafe fn test<T>(request: *mut c_void, place: *mut T, part: fn(ucp_tag_recv_info) -> T) -> Status {
    // SAFETY: the caller's promise.
    enter(|| unsafe {
        let request = Request::of(request)?;
        let status = request.status();
        if status != UCS_INPROGRESS && !place.is_null() {
            place.write(part(request.info()));
        }
        Ok(status)
    })
}

/// As `ucp_request_check_status`; if the tagged receive has ended, it fills `info` too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { test(request, info, |info| info) }
}

/// As `ucp_request_check_status`; if the stream receive has ended, it gives its length too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { test(request, length_p, |info| info.length) }
}

/// Deprecated: `ucp_tag_recv_request_test`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> ucs_status_t {
    // SAFETY: the same contract.
    unsafe { ucp_tag_recv_request_test(request, info) }
}

/// Reports facts about a request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> ucs_status_t {
    // SAFETY: the request is live, and `attr` has the fields and the buffer that it names.
    status(|| unsafe {
        not_null!(attr);
        let status = Request::of(request)?.status();
        if let Some(debug_string) = given!(attr.debug_string, UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = required!(
                attr.debug_string_size,
                UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE
            );
            not_null!(debug_string);
            let text = format!(
                "rucx request {request:p}: {}",
                meaning(status as i8).to_string_lossy()
            );
            copy_terminated(&text, std::slice::from_raw_parts_mut(debug_string, size));
        }
        answer!(attr.status, UCP_REQUEST_ATTR_FIELD_STATUS, status);
        answer!(
            attr.mem_type,
            UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
            UCS_MEMORY_TYPE_HOST
        );
        Ok(())
    })
}

/// Ends a request with `UCS_ERR_CANCELED`, and runs its callback, if nothing of it has left or
/// arrived. Any other goes on. It must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    enter(|| {
        // SAFETY: both are live.
        let (Some(worker), Ok(request)) = (unsafe { (worker.as_ref(), Request::of(request)) })
        else {
            return Ok(());
        };
        // No dispatch: callers are not ready for the callbacks of other requests here.
        worker.core.lock().cancel_now(&request.cell);
        Ok(())
    })
}

/// Gives a request back. If it has not ended, its operation goes on but its callback will not run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    #[inline(never)]
    extern "C" fn let_go(request: &Request, worker: &Worker) {
        enter(|| {
            request.let_go(worker, false);
            Ok(())
        })
    }
    // SAFETY: the request is live.
    let request = (!request.is_null()).then(|| unsafe { &*Request::place(request) });
    if let Some((request, worker)) = request.and_then(|request| Some((request, request.lender()?)))
    {
        match worker.core.lock_biased() {
            Some(_guard) if request.status() != UCS_INPROGRESS => worker.pool.give(request),
            _ => let_go(request, worker),
        }
    }
}

/// Deprecated: as `ucp_request_free`, but the callback still runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    enter(|| {
        // SAFETY: the request is live.
        let request = unsafe { Request::of(request) }?;
        request
            .lender()
            .inspect(|worker| request.let_go(worker, true));
        Ok(())
    })
}

/// Deprecated, and returns null, as in UCX. Allocate requests as `ucp_context_query` says.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_request_alloc(_worker: ucp_worker_h) -> *mut c_void {
    ptr::null_mut()
}
