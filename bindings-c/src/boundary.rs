//! What every call crosses: errors become statuses, and no panic reaches C.

use crate::abi::ucs_status_t::{self as Status, *};
use std::ffi::{c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use ucs::{Detail, Error, ErrorKind};

/// The result of a call's body.
pub(crate) type Result<T = (), E = Status> = std::result::Result<T, E>;

/// A status as a whole word. Beside a larger value in a result, one of a byte has that copied in
/// pieces, whose loads then wait for all earlier stores.
pub(crate) struct Refusal(isize);

impl From<Status> for Refusal {
    #[inline(always)]
    fn from(status: Status) -> Self {
        Self(status as isize)
    }
}

impl From<Refusal> for Status {
    #[inline(always)]
    fn from(Refusal(status): Refusal) -> Self {
        // SAFETY: it was made from a status.
        unsafe { std::mem::transmute(status as i8) }
    }
}

/// What a C function can return.
pub(crate) trait Returned {
    /// The value that stands for a failure.
    fn failure(status: Status) -> Self;
}

impl Returned for Status {
    #[inline(always)]
    fn failure(status: Status) -> Self {
        status
    }
}

impl Returned for *mut c_void {
    #[inline(always)]
    fn failure(status: Status) -> Self {
        std::ptr::without_provenance_mut(status as usize)
    }
}

impl Returned for isize {
    fn failure(status: Status) -> Self {
        status as isize
    }
}

/// These have no room for a status.
macro_rules! silent {
    ($($type:ty = $value:expr;)+) => {$(
        impl Returned for $type {
            #[inline(always)]
            fn failure(_: Status) -> Self {
                $value
            }
        }
    )+};
}

silent! {
    () = ();
    c_int = 0;
    c_uint = 0;
    crate::abi::ucp_tag_message_h = std::ptr::null_mut();
}

/// Runs the body of a C function. Catching costs nothing until something panics.
#[inline(always)]
pub(crate) fn enter<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(status)) => T::failure(status),
        Err(_) => T::failure(UCS_ERR_IO_ERROR),
    }
}

/// [`enter`] for a function that returns only a status.
#[inline(always)]
pub(crate) fn status(body: impl FnOnce() -> Result) -> Status {
    enter(|| body().map(|()| UCS_OK))
}

/// Refuses an argument. A status cannot say which, so the log does.
#[cold]
#[inline(never)]
pub(crate) fn invalid(why: &str) -> Status {
    tracing::error!("{why}");
    UCS_ERR_INVALID_PARAM
}

/// Refuses what needs a GPU or an offload engine.
#[cold]
#[inline(never)]
pub(crate) fn unsupported(what: &str) -> Status {
    tracing::warn!("rucx does not support {what}");
    UCS_ERR_UNSUPPORTED
}

/// The status for an error. Its message, which C cannot be given, is logged.
#[cold]
#[inline(never)]
pub(crate) fn report(error: Error) -> Status {
    if let Some(Detail::Refusal(number @ ..0)) = error.detail() {
        tracing::debug!("{error}");
        return crate::library::known_status(number).unwrap_or(UCS_ERR_REJECTED);
    }
    let status = match error.kind() {
        _ if error.detail() == Some(Detail::NobodyListens) => UCS_ERR_NOT_CONNECTED,
        ErrorKind::InvalidInput | ErrorKind::Misaligned => UCS_ERR_INVALID_PARAM,
        ErrorKind::Malformed | ErrorKind::StaleKey => UCS_ERR_INVALID_ADDR,
        ErrorKind::OutOfBounds => UCS_ERR_OUT_OF_RANGE,
        ErrorKind::PermissionDenied | ErrorKind::Rejected => UCS_ERR_REJECTED,
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::PeerFailed => UCS_ERR_CONNECTION_RESET,
        ErrorKind::Closed | ErrorKind::Canceled => UCS_ERR_CANCELED,
        ErrorKind::TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
        ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::Exhausted => UCS_ERR_NO_MEMORY,
        ErrorKind::NoDevice => UCS_ERR_NO_DEVICE,
        ErrorKind::Busy => UCS_ERR_BUSY,
        ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
        _ => UCS_ERR_IO_ERROR,
    };
    match status {
        // Correct programs meet these, and the status says all.
        UCS_ERR_CANCELED | UCS_ERR_MESSAGE_TRUNCATED | UCS_ERR_CONNECTION_RESET => {
            tracing::debug!("{error}")
        }
        _ => tracing::error!("{error}"),
    }
    status
}

/// Tries a fast path, and if that does not apply calls `general`, which catches its own panics.
/// Nothing follows that call, so it is a jump.
#[inline(always)]
pub(crate) fn fast_or(
    fast: impl FnOnce() -> Option<*mut c_void>,
    general: impl FnOnce() -> *mut c_void,
) -> *mut c_void {
    match catch_unwind(AssertUnwindSafe(fast)) {
        Ok(Some(result)) => result,
        Ok(None) => general(),
        Err(_) => Returned::failure(UCS_ERR_IO_ERROR),
    }
}

/// Has a call's arguments wait in memory while a lane is called. That is one store for each, where a
/// register would have to be saved, set and restored.
#[inline(always)]
pub(crate) fn in_memory<T>(arguments: &mut T) {
    // SAFETY: it is only a comment. The compiler must assume that it has kept the address.
    unsafe { std::arch::asm!("/* {} */", in(reg) arguments, options(nostack, preserves_flags)) };
}

/// Goes on with a fast path if a test `holds`. It stays a branch of its own: the compiler would
/// otherwise compute and combine several, in more instructions.
#[inline(always)]
pub(crate) fn only_if(holds: bool) -> Option<()> {
    // SAFETY: it is empty.
    holds.then(|| unsafe { std::arch::asm!("", options(nomem, nostack, preserves_flags)) })
}
