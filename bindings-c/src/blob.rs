//! Addresses and packed keys, which C holds by a pointer alone.

use crate::abi::ucs_status_t::UCS_ERR_NO_MEMORY;
use crate::argument::array;
use crate::boundary::{Result, invalid, report};
use std::ffi::c_void;
use ucs::codec::HEAD_LEN;

/// A copy of `items` for the caller, from `malloc`, with their number.
pub(crate) fn lend<T: Copy>(items: &[T]) -> Result<(*mut c_void, usize)> {
    // SAFETY: the copy fills a new block of that size.
    unsafe {
        let copy = libc::malloc(size_of_val(items));
        if copy.is_null() {
            return Err(UCS_ERR_NO_MEMORY);
        }
        copy.cast::<T>().copy_from(items.as_ptr(), items.len());
        Ok((copy, items.len()))
    }
}

/// # Safety
/// `copy` is null, or came from [`lend`] and is not used again.
pub(crate) unsafe fn take_back(copy: *mut c_void) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(copy) }
}

/// The whole of a blob, whose head says how long it is.
///
/// # Safety
/// `start` is null or points to a blob, which may be damaged, that lasts for `'a`.
pub(crate) unsafe fn read<'a>(
    start: *const c_void,
    length: fn(&[u8; HEAD_LEN]) -> ucs::Result<usize>,
) -> Result<&'a [u8]> {
    // SAFETY: every blob has a head, and a length that passes the head's check is the true one.
    unsafe {
        let head = start.cast::<[u8; HEAD_LEN]>().as_ref();
        let head = head.ok_or_else(|| invalid("an address or key is null"))?;
        array(start.cast(), length(head).map_err(report)?)
    }
}
