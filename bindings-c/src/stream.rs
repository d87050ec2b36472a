//! Streams.

use crate::abi::ucs_status_t::*;
use crate::abi::{ucp_stream_recv_flags::*, *};
use crate::argument::{has, not_null, object};
use crate::boundary::{Result, enter, report};
use crate::datatype::element_size;
use crate::endpoint::Endpoint;
use crate::loans::Loan;
use crate::operation::{Kind, Options};
use crate::request::Callback;
use std::ffi::{c_uint, c_void};
use std::{iter, ptr};
use ucp::raw::StreamSend;

/// # Safety
/// For this and the one below: the endpoint is null or live, the buffer lasts until the operation
/// ends, and `options` are as `Options::run` demands.
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    options: &Options,
) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = object(ep)?;
        options.run(endpoint.worker(), |start| {
            let data = start.buffer(buffer, count)?;
            start.send(StreamSend(endpoint.id, data))
        })
    }
}

unsafe fn receive(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    mut options: Options,
) -> Result<ucs_status_ptr_t> {
    options.info = length.cast();
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = object(ep)?;
        options.run(endpoint.worker(), |start| {
            let into = start.buffer(buffer, count)?;
            let unit = match has!(options.flags, UCP_STREAM_RECV_FLAG_WAITALL) {
                true => into.len(),
                false => element_size(options.datatype).unwrap_or(1),
            };
            if options.now_or_never && start.guard.stream_waiting(endpoint.id) < unit {
                return Err(UCS_ERR_NO_RESOURCE.into());
            }
            Ok(start.guard.stream_receive(endpoint.id, into, unit))
        })
    }
}

/// Writes to the stream that the peer reads from its end of this endpoint.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe { send(ep, buffer, count, &Options::read(param, Kind::Send)?) })
}

/// Deprecated: `ucp_stream_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    _flags: c_uint,
) -> ucs_status_ptr_t {
    let mut options = Options::bytes(cb);
    options.datatype = datatype;
    // SAFETY: the contract of an operation.
    enter(|| unsafe { send(ep, buffer, count, &options) })
}

/// Reads one or more whole elements from the stream. If it returns null, `length` has the bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Length)?;
        receive(ep, buffer, count, length, options)
    })
}

/// Deprecated: `ucp_stream_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_stream_recv_callback_t,
    length: *mut usize,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let mut options = Options::new(Kind::Length, datatype, Callback::OldLength(cb));
    options.flags = flags;
    // SAFETY: the contract of an operation.
    enter(|| unsafe { receive(ep, buffer, count, length, options) })
}

/// Lends the next bytes of the stream, until `ucp_stream_data_release`. Null means none for now.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_data_nb(
    ep: ucp_ep_h,
    length: *mut usize,
) -> ucs_status_ptr_t {
    // SAFETY: the endpoint is live, and the caller offers the place.
    enter(|| unsafe {
        not_null!(length);
        let endpoint = object(ep)?;
        let guard = endpoint.lock();
        let Some((mut bytes, read)) = guard.stream_take(endpoint.id).map_err(report)? else {
            return Ok(ptr::null_mut());
        };
        let data = bytes.as_mut_ptr().wrapping_add(read).cast();
        *length = bytes.len() - read;
        let loan = Loan {
            bytes,
            length: *length,
            envelope: None,
        };
        endpoint.worker().loans.keep(data, loan);
        Ok(data)
    })
}

/// Gives back what `ucp_stream_recv_data_nb` lent.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut c_void) {
    enter(|| {
        // SAFETY: the endpoint is live.
        let worker = unsafe { object(ep) }?.worker();
        worker.loans.release(&worker.core.lock(), data)
    })
}

/// Lists up to `max_eps` endpoints that have unread stream data, and returns how many, or a negative
/// status. If there are more, the next call goes on from there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    poll_eps: *mut ucp_stream_poll_ep_t,
    max_eps: usize,
    _flags: c_uint,
) -> libc::ssize_t {
    // SAFETY: the worker and its endpoints are live, and the caller offers that many entries.
    enter(|| unsafe {
        let worker = object(worker)?;
        if max_eps > 0 {
            not_null!(poll_eps);
        }
        let guard = worker.core.lock();
        let oldest = || guard.next_readable(None);
        let after = |id| guard.next_readable(id).or_else(oldest);
        let first = after(worker.polled.get());
        let round = iter::successors(first, |&id| {
            after(Some(id)).filter(|&next| Some(next) != first)
        });
        let mut count = 0;
        let handles = round.map(|id| Endpoint::find(&guard, id));
        for ep in handles.filter(|ep| !ep.is_null()).take(max_eps) {
            poll_eps.offset(count).write(ucp_stream_poll_ep {
                ep,
                user_data: (*ep).user_data.get(),
                flags: 0,
                reserved: [0; 16],
            });
            worker.polled.set(Some((*ep).id));
            count += 1;
        }
        Ok(count)
    })
}
