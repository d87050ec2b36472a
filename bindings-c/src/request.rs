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
use std::sync::atomic::Ordering;
use ucp::raw::{Completion, Guard, Hook, Mailbox, RequestId};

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
#[repr(align(16))]
pub(crate) struct Request {
    pub(crate) mailbox: Mailbox,
    pub(crate) holder: Cell<Holder>,
    /// The first error of its parts.
    failure: Cell<Status>,
    /// How many operations of the core it waits for.
    parts: Cell<usize>,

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
            mailbox: Mailbox::default(),
            holder: holder.into(),
            failure: UCS_OK.into(),
            parts: 0.into(),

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
        // SAFETY: only statuses are stored. Acquire: pairs with the store in `end`.
        unsafe { std::mem::transmute(self.mailbox.status.load(Ordering::Acquire)) }
    }

    #[inline(always)]
    pub(crate) fn info(&self) -> ucp_tag_recv_info {
        ucp_tag_recv_info {
            sender_tag: self.mailbox.value.get(),
            length: self.mailbox.length.get(),
        }
    }

    /// Readies it for an operation.
    #[inline(always)]
    pub(crate) fn begin(&self, callback: Callback, user_data: *mut c_void) {
        self.mailbox
            .status
            .store(UCS_INPROGRESS as i8, Ordering::Relaxed);
        self.failure.set(UCS_OK);
        self.parts.set(0);
        self.callback.set(callback);
        self.user_data.set(user_data);
    }

    /// Makes it wait for an operation of the core, besides any others. None follows the `last`.
    #[inline(always)]
    pub(crate) fn follow(&self, guard: &Guard<'_>, id: RequestId, last: bool) {
        let hook =
            self.hook(last && !self.is_waiting() && !self.has_failed() && !self.cursor.is_open());
        self.mailbox.id.set((!self.is_waiting()).then_some(id));
        self.parts.set(self.parts.get() + 1);
        // SAFETY: as in the hook. The worker runs every hook before its pool goes.
        unsafe { guard.on_completion(id, hook) };
    }

    #[inline(always)]
    pub(crate) fn await_only(&self, id: Option<RequestId>) {
        self.mailbox.id.set(id);
        self.parts.set(1);
    }

    /// What ends one of its parts. If that is `alone` and has no callback, its success is only a
    /// store of the status, which the core can make itself.
    #[inline(always)]
    pub(crate) fn hook(&self, alone: bool) -> Hook {
        unsafe fn call(request: *mut (), completion: Completion) {
            // SAFETY: a request lasts until it has ended, and hooks run under the guard.
            let request = unsafe { &*request.cast::<Request>() };
            request.record(completion);
            request.parts.set(request.parts.get() - 1);
            if !request.is_waiting() {
                request.end();
            }
        }
        const { assert!(UCS_OK as i8 == 0) };
        let quiet = alone && matches!(self.callback.get(), Callback::None);
        Hook {
            call,
            argument: ptr::from_ref(self).cast_mut().cast(),
            mailbox: if quiet { &self.mailbox } else { ptr::null() },
        }
    }

    #[inline(always)]
    pub(crate) fn is_waiting(&self) -> bool {
        self.parts.get() > 0
    }

    /// Notes how an operation of the core ended.
    #[inline(always)]
    pub(crate) fn record(&self, completion: Completion) {
        self.mailbox.value.set(completion.value);
        self.mailbox.length.set(completion.length);
        if let Some(error) = completion.error {
            self.fail(self.cursor.refusal().unwrap_or_else(|| report(error)));
        }
    }

    pub(crate) fn fail(&self, status: Status) {
        if !self.has_failed() {
            self.failure.set(status);
        }
    }

    #[inline(always)]
    pub(crate) fn has_failed(&self) -> bool {
        self.failure.get() != UCS_OK
    }

    /// Stores its status and runs its callback.
    #[inline(always)]
    fn end(&self) {
        self.cursor.finish();
        if matches!(self.callback.get(), Callback::None) && self.holder.get() != Holder::Operation {
            self.mailbox
                .status
                .store(self.failure.get() as i8, Ordering::Release);
        } else {
            self.end_with_callback();
        }
    }

    #[inline(never)]
    pub(crate) fn end_with_callback(&self) {
        self.cursor.finish();
        // SAFETY: a request ends before its worker is freed.
        let worker = unsafe { &*self.worker.get() };
        let (callback, user_data, holder) =
            (self.callback.get(), self.user_data.get(), self.holder.get());
        let (handle, status, info) = (self.handle(), self.failure.get(), self.info());
        self.mailbox.status.store(status as i8, Ordering::Release);
        if !worker.is_ending() {
            // SAFETY: the caller gave the function for this.
            unsafe { callback.call(handle, status, info, user_data) };
        }
        if holder == Holder::Operation {
            worker.pool.give(self);
        }
    }

    /// Ends a request that will not be handed out, and returns its status.
    #[inline(always)]
    pub(crate) fn end_unseen(&self, worker: &Worker) -> Status {
        self.cursor.finish();
        let status = self.failure.get();
        if self.holder.get() == Holder::Borrower {
            worker.pool.give(self);
        } else {
            self.mailbox.status.store(status as i8, Ordering::Release);
        }
        status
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
        self.holder.set(Holder::Operation);
        if keep_callback && !matches!(self.callback.get(), Callback::None) {
            return;
        }
        self.callback.set(Callback::None);
        // If the core knows that nobody listens, a failed access shows in the next flush.
        guard.firm_up();
        let plain = !self.cursor.is_open() && guard.check_usable().is_ok();
        if let Some(id) = self.mailbox.id.get().filter(|&id| plain && guard.holds(id)) {
            guard.discard(id);
            self.parts.set(0);
            worker.pool.give(self);
        }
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
        let guard = worker.core.lock();
        guard.firm_up();
        if let Some(id) = request
            .mailbox
            .id
            .get()
            .filter(|_| request.status() == UCS_INPROGRESS)
        {
            // No dispatch: callers are not ready for the callbacks of other requests here.
            guard.cancel_now(id);
        }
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
        match worker.core.unshared() {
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
