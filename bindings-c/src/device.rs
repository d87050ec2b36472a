//! Calls from GPU kernels. Programs that never make one bind these all the same.

use crate::abi::ucs_status_t;
use crate::boundary::{status, unsupported};
use std::ffi::c_void;

fn refuse() -> ucs_status_t {
    status(|| Err(unsupported("calls from GPU kernels")))
}

/// Gives `UCS_ERR_UNSUPPORTED`: the list would be for a GPU kernel.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_local_mem_list_create(
    _params: *const c_void,
    _mem_list_h: *mut c_void,
) -> ucs_status_t {
    refuse()
}

/// The same, for a list of peers' memory.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_remote_mem_list_create(
    _params: *const c_void,
    _mem_list_h: *mut c_void,
) -> ucs_status_t {
    refuse()
}

/// Has no effect, since no list is ever made.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_device_mem_list_release(_mem_list_h: *mut c_void) {}
