//! What every operation shares: reading its parameters, and turning its start into null, an error
//! or a request.

use crate::abi::ucs_status_t::{self as Status, *};
use crate::abi::{ucp_op_attr::*, *};
use crate::argument::{has, not_null};
use crate::boundary::{Result, Returned, enter, invalid, report};
use crate::datatype::{self, BYTES, Direction};
use crate::endpoint::Endpoint;
use crate::region::check_host;
use crate::request::{Callback, PREFIX, Request};
use crate::worker::Worker;
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use ucp::raw::{Buffer, Guard, Hook, RequestId, Short, Started};

/// A field of a non-null `ucp_request_param_t`, if its mask has `$flag`.
macro_rules! named {
    ($param:ident.$($field:ident).+, $flag:expr) => {
        if $crate::argument::has!((*$param).op_attr_mask, $flag) { Some((*$param).$($field).+) } else { None }
    };
}
pub(crate) use named;

/// The kinds of operation, by what they report.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A status alone.
    Send,
    /// A tag and a length.
    Tag,
    /// A length.
    Length,
}

/// The parameters of one operation, from a `_nbx` call or a deprecated one.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) kind: Kind,
    pub(crate) flags: u32,
    pub(crate) datatype: ucp_datatype_t,
    pub(crate) callback: Callback,
    pub(crate) user_data: *mut c_void,
    /// The caller's own request, or null.
    pub(crate) request: *mut c_void,
    /// Where a receive that is done at once says what it got, or null.
    pub(crate) info: *mut c_void,
    pub(crate) always_request: bool,
    pub(crate) now_or_never: bool,
}

/// The callback and its argument.
///
/// # Safety
/// `param` has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn callback(
    param: *const ucp_request_param_t,
    kind: Kind,
) -> (Callback, *mut c_void) {
    // SAFETY: the caller's promise. The members of the union are all function pointers.
    unsafe {
        let Some(function) = named!(param.cb, UCP_OP_ATTR_FIELD_CALLBACK) else {
            return (Callback::None, ptr::null_mut());
        };
        let callback = match kind {
            Kind::Send => Callback::Send(function.send),
            Kind::Tag => Callback::Tag(function.recv),
            Kind::Length => Callback::Length(function.recv_stream),
        };
        (
            callback,
            named!(param.user_data, UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default(),
        )
    }
}

/// What no fast path does.
pub(crate) const GENERAL: u32 = UCP_OP_ATTR_FIELD_REQUEST as u32
    | UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32
    | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32
    | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32;

/// The bytes of a buffer, if it is one range and `param` asks for nothing that a fast path lacks.
///
/// # Safety
/// `param` is null or has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn plain_length(
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> Option<usize> {
    // SAFETY: the caller's promise.
    unsafe { length_despite(0, buffer, count, param) }
}

/// [`plain_length`] for a fast path that also sees to the parameters of `handled`.
///
/// # Safety
/// As [`plain_length`].
#[inline(always)]
pub(crate) unsafe fn length_despite(
    handled: u32,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> Option<usize> {
    if buffer.is_null() || param.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe {
        match (*param).op_attr_mask & (GENERAL & !handled | UCP_OP_ATTR_FIELD_DATATYPE as u32) {
            0 => (count <= isize::MAX as usize).then_some(count),
            mask if mask & GENERAL == 0 => datatype::contiguous_length((*param).datatype, count),
            _ => None,
        }
    }
}

/// Whether a buffer is at most `most` plain bytes, and `param` asks for nothing that a fast path lacks.
///
/// # Safety
/// As [`plain_length`].
#[inline(always)]
pub(crate) unsafe fn is_small(
    buffer: *const c_void,
    count: usize,
    most: usize,
    param: *const ucp_request_param_t,
) -> bool {
    // SAFETY: the caller's promise.
    (unsafe { is_plain(param) }) && count <= most && !buffer.is_null()
}

/// Whether `param` names no datatype, and asks for nothing that a fast path lacks.
///
/// # Safety
/// `param` is null or live.
#[inline(always)]
pub(crate) unsafe fn is_plain(param: *const ucp_request_param_t) -> bool {
    // SAFETY: the caller's promise.
    let mask = (!param.is_null()).then(|| unsafe { (*param).op_attr_mask });
    mask.is_some_and(|mask| mask & (GENERAL | UCP_OP_ATTR_FIELD_DATATYPE as u32) == 0)
}

/// What the C call returns for a short send, unless that was declined.
///
/// # Safety
/// The endpoint's worker is not shared, and `param` has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn sent_short(
    endpoint: &Endpoint,
    short: Short,
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    #[inline(never)]
    unsafe fn gathered(endpoint: &Endpoint, param: *const ucp_request_param_t) -> ucs_status_ptr_t {
        let (worker, guard) = (endpoint.worker(), endpoint.worker().core.lock());
        // SAFETY: the caller's promise.
        unsafe {
            settle(
                worker,
                &guard,
                guard.gathered(endpoint.id, 0),
                param,
                Kind::Send,
            )
        }
    }
    match short {
        Short::Sent => Some(ptr::null_mut()),
        // SAFETY: the caller's promise.
        Short::Gathered => Some(unsafe { gathered(endpoint, param) }),
        Short::Declined => None,
    }
}

/// Hands out the worker's next spare request, if `begin` starts an operation that ends through its hook.
///
/// # Safety
/// The caller holds the worker's guard, and `param` has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn hooked(
    worker: &Worker,
    param: *const ucp_request_param_t,
    kind: Kind,
    begin: impl FnOnce(Hook) -> Option<RequestId>,
) -> Option<ucs_status_ptr_t> {
    let request = worker.pool.next_spare()?;
    // SAFETY: the caller's promise.
    let (callback, user_data) = unsafe { callback(param, kind) };
    request.begin(callback, user_data);
    let id = begin(request.hook(true))?;
    request.await_only(Some(id));
    worker.pool.lend(request);
    Some(request.handle())
}

/// What a fast path returns for a send that it began. The worker has a spare request.
///
/// # Safety
/// `param` has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn sent(
    worker: &Worker,
    started: Started,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    match started {
        Started::Done(completion) if completion.error.is_none() => ptr::null_mut(),
        // SAFETY: the caller's promise.
        started => unsafe { settle_send(worker, started, param) },
    }
}

/// As [`sent`], with a new request of the caller's own. A fast path never fails.
///
/// # Safety
/// As [`sent`].
#[inline(always)]
pub(crate) unsafe fn sent_in(
    request: &Request,
    guard: &Guard<'_>,
    started: Started,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let Started::Pending(id) = started else {
        return ptr::null_mut();
    };
    // SAFETY: the caller's promise.
    let (callback, user_data) = unsafe { callback(param, Kind::Send) };
    request.begin(callback, user_data);
    request.follow(guard, id, true);
    request.handle()
}

#[inline(never)]
unsafe fn settle_send(
    worker: &Worker,
    started: Started,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: as for `sent`.
    unsafe { settle(worker, &worker.core.lock(), started, param, Kind::Send) }
}

/// As [`sent`], for any kind of operation.
///
/// # Safety
/// `param` has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn settle(
    worker: &Worker,
    guard: &Guard<'_>,
    started: Started,
    param: *const ucp_request_param_t,
    kind: Kind,
) -> ucs_status_ptr_t {
    // SAFETY: the caller's promise.
    unsafe {
        match started {
            Started::Pending(id) => match worker.pool.take(worker) {
                Ok(request) => {
                    let (callback, user_data) = callback(param, kind);
                    request.begin(callback, user_data);
                    request.follow(guard, id, true);
                    request.handle()
                }
                Err(status) => Returned::failure(status),
            },
            Started::Done(completion) => {
                let info = ucp_tag_recv_info {
                    sender_tag: completion.value,
                    length: completion.length,
                };
                tell(
                    kind,
                    named!(param.recv_info.length, UCP_OP_ATTR_FIELD_RECV_INFO)
                        .unwrap_or_default()
                        .cast(),
                    info,
                );
                Returned::failure(completion.error.map_or(UCS_OK, report))
            }
        }
    }
}

/// # Safety
/// `place` is null, or the caller's for what this kind reports.
#[inline(always)]
unsafe fn tell(kind: Kind, place: *mut c_void, info: ucp_tag_recv_info) {
    // SAFETY: the caller's promise.
    unsafe {
        match kind {
            Kind::Tag if !place.is_null() => place.cast::<ucp_tag_recv_info>().write(info),
            Kind::Length if !place.is_null() => place.cast::<usize>().write(info.length),
            _ => {}
        }
    }
}

/// An operation while it starts.
pub(crate) struct Starting<'a> {
    pub(crate) guard: &'a Guard<'a>,
    pub(crate) request: &'a Request,
    options: &'a Options,
}

impl Starting<'_> {
    /// The caller's buffer as the core takes it.
    ///
    /// # Safety
    /// The buffer fits the datatype, and lasts until the operation ends.
    #[inline(always)]
    pub(crate) unsafe fn buffer(&self, start: *const c_void, count: usize) -> Result<Buffer> {
        let direction = if self.options.kind == Kind::Send {
            Direction::Pack
        } else {
            Direction::Unpack
        };
        // SAFETY: the caller's promise; the request, which holds the cursor, lasts as long.
        unsafe {
            datatype::buffer(
                self.options.datatype,
                start,
                count,
                direction,
                &self.request.cursor,
            )
        }
    }

    /// Begins a send or an access, unless it would wait and must not.
    #[inline(always)]
    pub(crate) fn send(&self, begin: impl FnOnce() -> Started) -> Result<Started> {
        if self.options.now_or_never {
            self.guard.at_once(begin).ok_or(UCS_ERR_NO_RESOURCE)
        } else {
            Ok(begin())
        }
    }

    /// Adds an operation of the core to what the request stands for.
    #[inline(always)]
    pub(crate) fn add(&self, started: Started) {
        self.add_part(started, false);
    }

    #[inline(always)]
    fn add_part(&self, started: Started, last: bool) {
        match started {
            Started::Done(completion) => self.request.record(completion),
            Started::Pending(id) => self.request.follow(self.guard, id, last),
        }
    }
}

impl Options {
    /// For a deprecated call.
    #[inline(always)]
    pub(crate) fn new(kind: Kind, datatype: ucp_datatype_t, callback: Callback) -> Self {
        let null = ptr::null_mut();
        Self {
            kind,
            flags: 0,
            datatype,
            callback,
            user_data: null,
            request: null,
            info: null,
            always_request: false,
            now_or_never: false,
        }
    }

    /// For a deprecated call on bytes that reports a status alone.
    pub(crate) fn bytes(callback: ucp_send_callback_t) -> Self {
        Self::new(Kind::Send, BYTES, Callback::OldSend(callback))
    }

    /// # Safety
    /// `param` is null or has the fields that it names.
    #[inline(always)]
    pub(crate) unsafe fn read(param: *const ucp_request_param_t, kind: Kind) -> Result<Self> {
        not_null!(param);
        // SAFETY: the caller's promise. The members of the union are all pointers.
        unsafe {
            named!(param.memory_type, UCP_OP_ATTR_FIELD_MEMORY_TYPE).map_or(Ok(()), check_host)?;
            let request = named!(param.request, UCP_OP_ATTR_FIELD_REQUEST);
            if request.is_some_and(|request| request.is_null()) {
                return Err(invalid("UCP_OP_ATTR_FIELD_REQUEST names a null request"));
            }
            let (callback, user_data) = callback(param, kind);
            Ok(Self {
                kind,
                flags: named!(param.flags, UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0),
                datatype: named!(param.datatype, UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(BYTES),
                callback,
                user_data,
                request: request.unwrap_or_default(),
                info: named!(param.recv_info.length, UCP_OP_ATTR_FIELD_RECV_INFO)
                    .unwrap_or_default()
                    .cast(),
                always_request: has!((*param).op_attr_mask, UCP_OP_ATTR_FLAG_NO_IMM_CMPL),
                now_or_never: has!((*param).op_attr_mask, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL),
            })
        }
    }

    /// Runs `start` with a request at hand, and returns what the C call does.
    ///
    /// # Safety
    /// The pointers of `self` are as the C API demands.
    #[inline(always)]
    pub(crate) unsafe fn run(
        &self,
        worker: &Worker,
        start: impl FnOnce(&Starting<'_>) -> Result<Started>,
    ) -> Result<ucs_status_ptr_t> {
        let guard = worker.core.lock();
        let request = match self.request.is_null() {
            true => worker.pool.take(worker)?,
            // SAFETY: the caller offers `PREFIX` bytes in front of its request, until that ends.
            false => unsafe { Request::in_callers(self.request, worker) },
        };
        request.begin(self.callback, self.user_data);
        let (starting, handle) = (
            Starting {
                guard: &guard,
                request,
                options: self,
            },
            request.handle(),
        );
        let began = start(&starting)
            .map(|started| starting.add_part(started, true))
            .map_err(|status| request.fail(status))
            .is_ok();
        if request.is_waiting() {
            return Ok(handle);
        }
        // A receive that matched has ended, even if badly. A send that failed never began.
        if began && self.always_request && (self.kind != Kind::Send || !request.has_failed()) {
            request.end_with_callback();
            return Ok(handle);
        }
        if began {
            // SAFETY: the caller's promise.
            unsafe { tell(self.kind, self.info, request.info()) };
        }
        Ok(Returned::failure(request.end_unseen(worker)))
    }
}

/// The status that an operation's result stands for.
pub(crate) fn status_of(result: ucs_status_ptr_t) -> Status {
    let error = i8::try_from(result.addr() as isize)
        .ok()
        .filter(|&number| number <= 0);
    error
        .and_then(crate::library::known_status)
        .unwrap_or(UCS_INPROGRESS)
}

/// Starts an operation with the options that it is given, and progresses until it has ended.
pub(crate) fn block_on(
    worker: &Worker,
    start: impl FnOnce(Options) -> Result<ucs_status_ptr_t>,
) -> Result<Status> {
    let mut room = MaybeUninit::<[u8; PREFIX]>::uninit();
    let request = room.as_mut_ptr().wrapping_add(1).cast();
    let mut status = status_of(start(Options {
        request,
        ..Options::bytes(None)
    })?);
    while status == UCS_INPROGRESS {
        // The core points into this frame, so a panic must not leave it.
        if enter(|| Ok(worker.core.lock().progress() as c_uint)) == 0 {
            std::thread::yield_now();
        }
        // SAFETY: the operation made a request in `room`.
        status = unsafe { &*Request::place(request) }.status();
    }
    Ok(status)
}
