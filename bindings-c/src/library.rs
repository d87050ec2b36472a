//! Calls that concern no object: the version, the text of a status, and memory events.

use crate::abi::ucs_status_t::*;
use crate::abi::{ucp_lib_attr_field::*, ucs_thread_mode::*, *};
use crate::argument::{answer, not_null};
use crate::boundary::status;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

/// The API's version, then ours.
pub(crate) const VERSION: &str = concat!("1.22.0-rucx-", env!("CARGO_PKG_VERSION"), "\0");

/// Reports the version of the API that the library implements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_version(
    major_version: *mut c_uint,
    minor_version: *mut c_uint,
    release_number: *mut c_uint,
) {
    let slots = [major_version, minor_version, release_number];
    for (slot, value) in slots.into_iter().zip([UCP_API_MAJOR, UCP_API_MINOR, 0]) {
        if !slot.is_null() {
            // SAFETY: the caller offers the place.
            unsafe { slot.write(value) };
        }
    }
}

/// The API's version and rucx's, such as `1.22.0-rucx-0.1.0`.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_get_version_string() -> *const c_char {
    VERSION.as_ptr().cast()
}

/// Reports facts about the library.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> ucs_status_t {
    // SAFETY: `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        answer! {
            attr.max_thread_level, UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL, UCS_THREAD_MODE_MULTI;
        }
        Ok(())
    })
}

/// Clients match these texts, so they are UCX's.
const MEANINGS: [(ucs_status_t, &CStr); 28] = [
    (UCS_OK, c"Success"),
    (UCS_INPROGRESS, c"Operation in progress"),
    (UCS_ERR_NO_MESSAGE, c"No pending message"),
    (
        UCS_ERR_NO_RESOURCE,
        c"No resources are available to initiate the operation",
    ),
    (UCS_ERR_IO_ERROR, c"Input/output error"),
    (UCS_ERR_NO_MEMORY, c"Out of memory"),
    (UCS_ERR_INVALID_PARAM, c"Invalid parameter"),
    (UCS_ERR_UNREACHABLE, c"Destination is unreachable"),
    (UCS_ERR_INVALID_ADDR, c"Address not valid"),
    (UCS_ERR_NOT_IMPLEMENTED, c"Function not implemented"),
    (UCS_ERR_MESSAGE_TRUNCATED, c"Message truncated"),
    (UCS_ERR_NO_PROGRESS, c"No progress"),
    (UCS_ERR_BUFFER_TOO_SMALL, c"Provided buffer is too small"),
    (UCS_ERR_NO_ELEM, c"No such element"),
    (
        UCS_ERR_SOME_CONNECTS_FAILED,
        c"Failed to connect some of the requested endpoints",
    ),
    (UCS_ERR_NO_DEVICE, c"No such device"),
    (UCS_ERR_BUSY, c"Device is busy"),
    (UCS_ERR_CANCELED, c"Request canceled"),
    (UCS_ERR_SHMEM_SEGMENT, c"Shared memory error"),
    (UCS_ERR_ALREADY_EXISTS, c"Element already exists"),
    (UCS_ERR_OUT_OF_RANGE, c"Index out of range"),
    (UCS_ERR_TIMED_OUT, c"Operation timed out"),
    (UCS_ERR_EXCEEDS_LIMIT, c"User-defined limit was reached"),
    (UCS_ERR_UNSUPPORTED, c"Unsupported operation"),
    (UCS_ERR_REJECTED, c"Operation rejected by remote peer"),
    (UCS_ERR_NOT_CONNECTED, c"Endpoint is not connected"),
    (UCS_ERR_CONNECTION_RESET, c"Connection reset by remote peer"),
    (UCS_ERR_ENDPOINT_TIMEOUT, c"Endpoint timeout"),
];

fn look_up(number: i8) -> Option<&'static (ucs_status_t, &'static CStr)> {
    MEANINGS.iter().find(|known| known.0 as i8 == number)
}

/// The status with this number, unless there is none.
pub(crate) fn known_status(number: i8) -> Option<ucs_status_t> {
    Some(look_up(number)?.0)
}

pub(crate) fn meaning(number: i8) -> &'static CStr {
    look_up(number).map_or(c"Unknown error", |known| known.1)
}

/// The number that C passed for a status.
#[inline(always)]
pub(crate) fn status_number(status: MaybeUninit<ucs_status_t>) -> i8 {
    // SAFETY: a status is one byte, and every such value comes from C, which set it.
    unsafe { status.as_ptr().cast::<i8>().read() }
}

/// With `UCM_EVENT_VM_UNMAPPED`, promises that `ucm_vm_munmap` will announce all memory before it loses
/// its pages. The promise lasts until the next context to be made has been cleaned up.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_set_external_event(events: c_int) {
    if events & ucm_event_type::UCM_EVENT_VM_UNMAPPED as c_int != 0 {
        ucp::raw::promise_unmaps(true);
    }
}

/// Takes that promise back.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_unset_external_event(events: c_int) {
    if events & ucm_event_type::UCM_EVENT_VM_UNMAPPED as c_int != 0 {
        ucp::raw::promise_unmaps(false);
    }
}

/// Succeeds: where rucx can get no memory events, it caches no registration.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_events(_events: c_int) -> ucs_status_t {
    UCS_OK
}

/// Succeeds: rucx takes the caller's word.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_external_events(_events: c_int) -> ucs_status_t {
    UCS_OK
}

/// Drops the cached registrations of this memory. It takes no lock and allocates nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ucm_vm_munmap(address: *mut c_void, length: usize) {
    ucp::raw::announce_unmap(address.addr(), length);
}
