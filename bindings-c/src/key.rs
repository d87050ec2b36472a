//! `ucp_rkey_h`: a key to a peer's region. It refers to no endpoint or worker, so it may outlive both.

use crate::abi::ucs_status_t::*;
use crate::abi::*;
use crate::argument::{not_null, object};
use crate::blob;
use crate::boundary::{enter, invalid, report, status};
use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use ucp::raw;

/// An unpacked key, and until when its mapping is worth waiting for.
#[cfg_attr(unix, repr(C))]
pub struct Key(pub(crate) raw::Key, Option<Instant>);

/// How long after its unpacking `ucp_rkey_ptr` waits for the helper thread to map a key's region.
const FILE_WAIT: Duration = Duration::from_secs(1);

/// Reads a key that a peer packed, for accesses through `ep`. It never waits for the peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the endpoint is live, the buffer holds a key, and the caller offers the place.
    status(|| unsafe {
        not_null!(rkey_p);
        let endpoint = object(ep)?;
        let packed = blob::read(rkey_buffer, raw::key_len)?;
        let key = endpoint.lock().unpack(endpoint.id, packed);
        let (key, context) = (key.map_err(report)?, endpoint.worker().core.context());
        let may_come = key.awaits_mapping() && raw::check_helper(context).is_ok();
        let deadline = may_come.then(|| Instant::now() + FILE_WAIT);
        *rkey_p = Box::into_raw(Box::new(Key(key, deadline)));
        Ok(())
    })
}

/// Frees a key. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    enter(|| {
        // SAFETY: it came from `ucp_ep_rkey_unpack`, and the caller gives it up.
        drop((!rkey.is_null()).then(|| unsafe { Box::from_raw(rkey) }));
        Ok(())
    })
}

/// Gives a pointer in this process to the peer's `raddr`, valid as long as the key. A region that is
/// not mapped here gives `UCS_ERR_UNREACHABLE`. If its owner has to send it, that is awaited for up to a second.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: the key is live, and the caller offers the place.
    status(|| unsafe {
        not_null!(addr_p);
        let Key(key, deadline) = object(rkey)?;
        while key.awaits_mapping() && deadline.is_some_and(|it| Instant::now() < it) {
            std::thread::sleep(Duration::from_micros(100));
        }
        key.local_pointer(key.base()).ok_or(UCS_ERR_UNREACHABLE)?;
        *addr_p = key.local_pointer(raddr).ok_or(UCS_ERR_INVALID_ADDR)?.cast();
        Ok(())
    })
}

/// Orders two keys: `result` is below, at or above 0. Equal keys allow the same accesses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_compare(
    worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    let rank = |Key(key, _): &Key| (key.region(), key.base(), key.size(), key.rights().bits());
    // SAFETY: the keys are live, `params` has its mask, and the caller offers the place.
    status(|| unsafe {
        not_null!(worker, params, result);
        if (*params).field_mask != 0 {
            return Err(invalid("a comparison of keys takes no field"));
        }
        *result = rank(object(rkey1)?).cmp(&rank(object(rkey2)?)) as c_int;
        Ok(())
    })
}
