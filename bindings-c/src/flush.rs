//! Flush and fence.

use crate::abi::*;
use crate::argument::object;
use crate::boundary::{Result, enter, fast_or, report, status};
use crate::operation::{Kind, Options, attempt_on_device, block_on, is_plain, mapped};
use std::ffi::c_uint;
use ucp::raw::Flush;

/// # Safety
/// The endpoint is null or live, and `options` are as `Options::run` demands.
#[inline(always)]
unsafe fn flush_endpoint(ep: ucp_ep_h, options: &Options) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = object(ep)?;
        options.run(endpoint.worker(), |start| {
            Ok(start.guard.start(Flush(endpoint.id)))
        })
    }
}

/// # Safety
/// The worker is null or live, and `options` are as `Options::run` demands.
unsafe fn flush_worker(worker: ucp_worker_h, options: &Options) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe { options.run(object(worker)?, |start| Ok(start.guard.flush_all())) }
}

/// The tiers for a flush that may have to wait.
#[inline(never)]
unsafe extern "C" fn flush_waiting(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            || {
                let endpoint = ep.as_ref().filter(|_| is_plain(param))?;
                attempt_on_device(endpoint.worker(), param, Flush(endpoint.id))
            },
            || enter(|| flush_endpoint(ep, &Options::read(param, Kind::Send)?)),
        )
    }
}

/// Ends when the endpoint's earlier puts, gets and atomics have taken effect. It gives the error of
/// any that the target refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            || {
                let endpoint = ep.as_ref().filter(|_| is_plain(param))?;
                mapped(endpoint, Flush(endpoint.id))
            },
            || flush_waiting(ep, param),
        )
    }
}

/// Deprecated: `ucp_ep_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush_nb(
    ep: ucp_ep_h,
    _flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe { flush_endpoint(ep, &Options::bytes(cb)) })
}

/// Deprecated: `ucp_ep_flush_nbx`, progressing until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_flush(ep: ucp_ep_h) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    status(|| unsafe { block_on(object(ep)?.worker(), |guard| guard.start(Flush((*ep).id))) })
}

/// Flushes every endpoint of the worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe { flush_worker(worker, &Options::read(param, Kind::Send)?) })
}

/// Deprecated: `ucp_worker_flush_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush_nb(
    worker: ucp_worker_h,
    _flags: c_uint,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe { flush_worker(worker, &Options::bytes(cb)) })
}

/// Deprecated: `ucp_worker_flush_nbx`, progressing until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_flush(worker: ucp_worker_h) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    status(|| block_on(unsafe { object(worker) }?, |guard| guard.flush_all()))
}

/// On each endpoint, later puts, gets and atomics take effect after the earlier ones. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_fence(worker: ucp_worker_h) -> ucs_status_t {
    status(|| {
        // SAFETY: the worker is live.
        let worker = unsafe { object(worker) }?;
        worker.core.lock().fence_all().map_err(report)
    })
}
