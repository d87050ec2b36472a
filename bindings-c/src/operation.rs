//! What every operation shares: reading its parameters, and turning its start into null, an error
//! or a request.
//!
//! A call first makes an [`attempt`] if its parameters are plain, and otherwise, or if that is
//! declined, goes through [`Options::run`]. An access to 8 mapped bytes has a tier before both.

use crate::abi::ucs_status_t::{self as Status, *};
use crate::abi::{ucp_op_attr::*, *};
use crate::argument::{has, not_null};
use crate::boundary::{Refusal, Result, Returned, enter, invalid, report};
use crate::datatype::{self, BYTES, Direction};
use crate::endpoint::Endpoint;
use crate::region::check_host;
use crate::request::{Callback, Request};
use crate::worker::Worker;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use ucp::raw::{Attempt, Buffer, EndpointId, Guard, OnDevice, OperationId, Outgoing, Started};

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
    /// Whether a send should rather not wait for its receive.
    pub(crate) fast_completion: bool,
}

/// The callback and its argument.
///
/// # Safety
/// `param` has the fields that it names.
#[inline(always)]
unsafe fn callback(param: *const ucp_request_param_t, kind: Kind) -> (Callback, *mut c_void) {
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

/// The caller's own request.
const OWN_REQUEST: u32 = UCP_OP_ATTR_FIELD_REQUEST as u32;

/// What asks for no more than any operation has that returns a request.
pub(crate) const WITH_REQUEST: u32 = OWN_REQUEST | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32;

/// What makes an operation more than plain bytes that end at once or never begin.
pub(crate) const UNUSUAL: u32 = OWN_REQUEST
    | UCP_OP_ATTR_FIELD_DATATYPE as u32
    | UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32
    | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32
    | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32;

/// Whether `param` names nothing [`UNUSUAL`].
///
/// # Safety
/// For this and the two below: `param` is null or has the fields that it names.
#[inline(always)]
pub(crate) unsafe fn is_plain(param: *const ucp_request_param_t) -> bool {
    // SAFETY: the caller's promise.
    !param.is_null() && unsafe { (*param).op_attr_mask } & UNUSUAL == 0
}

/// The buffer of an operation that may be attempted: one range, with nothing else to see to but
/// what `param` names of `handled`. Its length is left to the attempt, which takes no absurd one.
///
/// # Safety
/// See [`is_plain`]. The buffer fits the datatype.
#[inline(always)]
pub(crate) unsafe fn flat(
    start: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
    handled: u32,
) -> Option<Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        let (mask, start) = (
            (*NonNull::new(param.cast_mut())?.as_ptr()).op_attr_mask,
            NonNull::new(start.cast_mut())?,
        );
        let length = match mask & UNUSUAL & !handled {
            0 => count,
            unusual if unusual == UCP_OP_ATTR_FIELD_DATATYPE as u32 => {
                datatype::contiguous_length((*param).datatype, count)?
            }
            _ => return None,
        };
        Some(Buffer::flat(start.as_ptr().cast(), length))
    }
}

/// What the C call returns for an attempt at what `make` makes of an endpoint and a buffer, unless
/// that is declined. `again` gives `ep` and `param` from wherever it is cheapest to keep them.
///
/// # Safety
/// The contract of an operation.
#[inline(always)]
pub(crate) unsafe fn attempt<T: Outgoing>(
    (ep, start, count, param): (ucp_ep_h, *const c_void, usize, *const ucp_request_param_t),
    make: impl FnOnce(EndpointId, Buffer) -> Option<T>,
    again: impl FnOnce() -> (ucp_ep_h, *const ucp_request_param_t),
) -> Option<ucs_status_ptr_t> {
    #[inline(never)]
    unsafe extern "C" fn gathered(
        ep: ucp_ep_h,
        param: *const ucp_request_param_t,
    ) -> ucs_status_ptr_t {
        // SAFETY: as for `attempt`.
        enter(|| unsafe {
            let (endpoint, options) = (&*ep, Options::read(param, Kind::Send)?);
            // Even with no request to be had, the lane has a copy that will leave.
            Ok(options
                .run(endpoint.worker(), |start| {
                    Ok(start.guard.gathered(endpoint.id))
                })
                .unwrap_or_default())
        })
    }
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = ep.as_ref()?;
        let data = if is_plain(param) {
            flat(start, count, param, 0)?
        } else {
            let data = flat(start, count, param, OWN_REQUEST)?;
            if let Some(handle) = named!(param.request, UCP_OP_ATTR_FIELD_REQUEST) {
                Request::in_callers(NonNull::new(handle)?.as_ptr(), endpoint.worker());
            }
            data
        };
        let (operation, guard) = (
            make(endpoint.id, data)?,
            endpoint.worker().core.lock_biased()?,
        );
        let attempt = guard.attempt(&operation);
        if matches!(attempt, Attempt::Done(_)) {
            return Some(ptr::null_mut());
        }
        let (ep, param) = again();
        (attempt == Attempt::Gathered).then(|| gathered(ep, param))
    }
}

/// The request for an operation that always has to wait, unless `post` declines it.
///
/// # Safety
/// The contract of an operation.
#[inline(always)]
pub(crate) unsafe fn attempt_to_post(
    worker: &Worker,
    (start, count, param): (*const c_void, usize, *const ucp_request_param_t),
    kind: Kind,
    post: impl FnOnce(&Guard<'_>, Buffer) -> Option<OperationId>,
) -> Option<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let into = flat(start, count, param, WITH_REQUEST)?;
        let guard = worker
            .core
            .lock_biased()
            .filter(|_| into.len() <= isize::MAX as usize)?;
        let own = named!(param.request, UCP_OP_ATTR_FIELD_REQUEST);
        let request = match own {
            Some(handle) => Request::in_callers(NonNull::new(handle)?.as_ptr(), worker),
            None => worker.pool.next_spare()?,
        };
        let id = post(&guard, into)?;
        if own.is_none() {
            worker.pool.lend(request);
        }
        request.follow(&guard, id, callback(param, kind), false);
        Some(request.handle())
    }
}

/// The request for an operation that a device takes at once, if it does. `param` names nothing
/// [`UNUSUAL`] that the operation has not seen to, but perhaps a request.
///
/// # Safety
/// The contract of an operation, with a `param`.
#[inline(always)]
pub(crate) unsafe fn attempt_on_device(
    worker: &Worker,
    param: *const ucp_request_param_t,
    operation: impl OnDevice,
) -> Option<ucs_status_ptr_t> {
    // SAFETY: the caller's promise, and what `listen` says.
    unsafe {
        let guard = worker.core.lock_biased()?;
        let request = match named!(param.request, UCP_OP_ATTR_FIELD_REQUEST) {
            Some(handle) => Request::in_callers(NonNull::new(handle)?.as_ptr(), worker),
            None => (worker.pool.next_spare()).inspect(|spare| worker.pool.lend(spare))?,
        };
        let listener = request.listen(callback(param, Kind::Send), false);
        if guard.attempt_on_device(operation, listener).is_none() {
            request.end_unseen(worker, UCS_OK);
            return None;
        }
        Some(request.handle())
    }
}

/// Null, if an operation could be done on a mapping.
#[inline(always)]
pub(crate) fn mapped(endpoint: &Endpoint, operation: impl Outgoing) -> Option<ucs_status_ptr_t> {
    let attempt = endpoint
        .worker()
        .core
        .lock_biased()?
        .attempt_mapped(&operation);
    (attempt != Attempt::Declined).then(ptr::null_mut)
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
    request: &'a Request,
    options: &'a Options,
}

impl Starting<'_> {
    /// The caller's buffer as the core takes it.
    ///
    /// # Safety
    /// The buffer fits the datatype, and lasts until the operation ends.
    #[inline(always)]
    pub(crate) unsafe fn buffer(
        &self,
        start: *const c_void,
        count: usize,
    ) -> Result<Buffer, Refusal> {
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
    pub(crate) fn send(&self, operation: impl Outgoing) -> Result<Started, Refusal> {
        match (self.options.now_or_never, self.options.fast_completion) {
            (false, false) => return Ok(self.guard.start(operation)),
            (false, true) => return Ok(self.guard.start(ucp::raw::Prompt(operation))),
            (true, _) => {}
        }
        let done = self.guard.start_now(operation).map_err(report)?;
        done.then_some(Started::DONE)
            .ok_or(UCS_ERR_NO_RESOURCE.into())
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
            fast_completion: false,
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
                fast_completion: has!((*param).op_attr_mask, UCP_OP_ATTR_FLAG_FAST_CMPL),
            })
        }
    }

    /// Whether a send of `data` is to travel at once, whatever its lane's threshold.
    #[inline(always)]
    pub(crate) fn is_eager(&self, worker: &Worker, data: &Buffer) -> bool {
        let settings = worker.core.context().settings();
        self.fast_completion
            && (settings.rndv_thresh.or(settings.rndv_thresh_for(true))).is_none()
            && data.len() < settings.rndv_send_nbr_thresh
    }

    /// Runs `start` with a request at hand, and returns what the C call does.
    ///
    /// # Safety
    /// The pointers of `self` are as the C API demands.
    #[inline(always)]
    pub(crate) unsafe fn run(
        &self,
        worker: &Worker,
        start: impl FnOnce(&Starting<'_>) -> Result<Started, Refusal>,
    ) -> Result<ucs_status_ptr_t> {
        let guard = worker.core.lock();
        let request = match self.request.is_null() {
            true => worker.pool.take(worker)?,
            // SAFETY: the caller offers `PREFIX` bytes in front of its request, until that ends.
            false => unsafe { Request::in_callers(self.request, worker) },
        };
        let (guard, options, handle) = (&guard, self, request.handle());
        let status = match start(&Starting {
            guard,
            request,
            options,
        }) {
            Ok(Started::Pending(id)) => {
                request.follow(
                    guard,
                    id,
                    (self.callback, self.user_data),
                    request.cursor.is_open(),
                );
                return Ok(handle);
            }
            // SAFETY: the request is concluded, and the rest is the caller's promise.
            Ok(Started::Done(outcome)) => unsafe {
                let status = request.conclude(outcome);
                // A receive that matched has ended, even if badly. A send that failed never began.
                if self.always_request && (self.kind != Kind::Send || status == UCS_OK) {
                    request.set_callback((self.callback, self.user_data));
                    Request::end(request.into(), status);
                    return Ok(handle);
                }
                tell(self.kind, self.info, request.info());
                status
            },
            Err(status) => {
                request.cursor.finish();
                status.into()
            }
        };
        request.end_unseen(worker, status);
        Ok(Returned::failure(status))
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

/// Begins an operation, and progresses until it has ended.
pub(crate) fn block_on(worker: &Worker, begin: impl FnOnce(&Guard<'_>) -> Started) -> Result {
    worker.core.run(|| None, begin).map(drop).map_err(report)
}
