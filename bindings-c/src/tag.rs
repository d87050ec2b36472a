//! Tagged messages.

use crate::abi::ucs_status_t::*;
use crate::abi::*;
use crate::argument::{not_null, object};
use crate::boundary::{Result, enter, fast_or, in_memory};
use crate::operation::{Kind, Options, attempt, attempt_to_post, status_of};
use crate::request::Callback;
use std::ffi::{c_int, c_void};
use std::ptr;
use ucp::raw::{Guard, MessageId, SendMode, TagSend};

/// # Safety
/// For this and the two below: the handles are null or live, the buffer lasts until the operation
/// ends, and `options` are as `Options::run` demands.
#[inline(always)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: u64,
    sync: bool,
    options: &Options,
) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = object(ep)?;
        options.run(endpoint.worker(), |start| {
            let data = start.buffer(buffer, count)?;
            let mode = match sync {
                true => SendMode::Sync,
                false if options.is_eager(endpoint.worker(), &data) => SendMode::Eager,
                false => SendMode::Standard,
            };
            start.send(TagSend::new(endpoint.id, tag, data, mode))
        })
    }
}

#[inline(always)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: u64,
    mask: u64,
    options: &Options,
) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        options.run(
            object(worker)?,
            #[inline(always)]
            |start| {
                if options.now_or_never && start.guard.tag_probe(tag, mask, false).is_none() {
                    return Err(UCS_ERR_NO_RESOURCE.into());
                }
                Ok(start
                    .guard
                    .tag_receive(tag, mask, start.buffer(buffer, count)?))
            },
        )
    }
}

#[inline(always)]
unsafe fn receive_claimed(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    options: &Options,
) -> Result<ucs_status_ptr_t> {
    not_null!(message);
    let message = MessageId::from_bits(!message.addr() as u64);
    // SAFETY: the caller's promise.
    unsafe {
        options.run(
            object(worker)?,
            #[inline(always)]
            |start| {
                Ok(start
                    .guard
                    .receive_claimed(message, start.buffer(buffer, count)?))
            },
        )
    }
}

fn old_send(datatype: ucp_datatype_t, callback: ucp_send_callback_t) -> Options {
    Options {
        datatype,
        ..Options::bytes(callback)
    }
}

fn old_receive(datatype: ucp_datatype_t, callback: ucp_tag_recv_callback_t) -> Options {
    Options {
        always_request: true,
        ..Options::new(Kind::Tag, datatype, Callback::OldTag(callback))
    }
}

/// The arguments of `ucp_tag_send_nbx`.
type SendCall = (
    ucp_ep_h,
    *const c_void,
    usize,
    u64,
    *const ucp_request_param_t,
);

#[inline(never)]
unsafe extern "C" fn send_in_general(
    &(ep, buffer, count, tag, param): &SendCall,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Send)?;
        send(ep, buffer, count, tag, false, &options)
    })
}

/// Sends a tagged message. Those of one endpoint match in the order that they were sent. A large
/// one ends only once it has been received; with `UCP_OP_ATTR_FLAG_FAST_CMPL`, none below 256 KiB is large.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let mut call = (ep, buffer, count, tag, param);
    in_memory(&mut call);
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                let make =
                    |endpoint, data| Some(TagSend::new(endpoint, tag, data, SendMode::Standard));
                attempt((ep, buffer, count, param), make, || (call.0, call.4))
            },
            || send_in_general(&call),
        )
    }
}

/// As `ucp_tag_send_nbx`, but at any size it ends only once a receive has matched it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Send)?;
        send(ep, buffer, count, tag, true, &options)
    })
}

#[inline(never)]
unsafe extern "C" fn receive_in_general(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: u64,
    mask: u64,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Tag)?;
        receive(worker, buffer, count, tag, mask, &options)
    })
}

/// Receives the oldest message, from any peer, whose tag equals `tag` in the bits of `tag_mask`. One
/// that is longer than the buffer gives `UCS_ERR_MESSAGE_TRUNCATED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                let post = |guard: &Guard<'_>, into| guard.attempt_tag_receive(tag, tag_mask, into);
                attempt_to_post(worker.as_ref()?, (buffer, count, param), Kind::Tag, post)
            },
            || receive_in_general(worker, buffer, count, tag, tag_mask, param),
        )
    }
}

/// Finds the message that such a receive would match now, or returns null. With `remove`, only
/// `ucp_tag_msg_recv_nbx` can receive it from then on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    // SAFETY: the worker is live, and the caller offers the place.
    enter(|| unsafe {
        let found = object(worker)?
            .core
            .lock()
            .tag_probe(tag, tag_mask, remove != 0);
        let (message, sender_tag, length) = found.ok_or(UCS_ERR_NO_MESSAGE)?;
        if !info.is_null() {
            info.write(ucp_tag_recv_info { sender_tag, length });
        }
        // The handle is the id, inverted since no id is all ones, so it can never dangle.
        Ok(ptr::without_provenance_mut(!message.to_bits() as usize))
    })
}

/// Receives a message that a probe removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Tag)?;
        receive_claimed(worker, buffer, count, message, &options)
    })
}

/// Deprecated: `ucp_tag_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe { send(ep, buffer, count, tag, false, &old_send(datatype, cb)) })
}

/// Deprecated: `ucp_tag_send_nbx` with the caller's request, which `UCS_INPROGRESS` says to watch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    enter(|| {
        not_null!(req);
        let options = Options {
            request: req,
            fast_completion: true,
            ..old_send(datatype, None)
        };
        // SAFETY: the contract of an operation.
        unsafe { send(ep, buffer, count, tag, false, &options) }.map(status_of)
    })
}

/// Deprecated: `ucp_tag_send_sync_nbx`. It never returns null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    let options = Options {
        always_request: true,
        ..old_send(datatype, cb)
    };
    // SAFETY: the contract of an operation.
    enter(|| unsafe { send(ep, buffer, count, tag, true, &options) })
}

/// Deprecated: `ucp_tag_recv_nbx`. It never returns null, and the callback may run inside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let options = old_receive(datatype, cb);
    // SAFETY: the contract of an operation.
    enter(|| unsafe { receive(worker, buffer, count, tag, tag_mask, &options) })
}

/// Deprecated: `ucp_tag_recv_nbx` with the caller's request, which `UCS_OK` says to watch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> ucs_status_t {
    enter(|| {
        not_null!(req);
        let options = Options {
            request: req,
            ..old_receive(datatype, None)
        };
        // SAFETY: the contract of an operation.
        let result = unsafe { receive(worker, buffer, count, tag, tag_mask, &options) }?;
        Ok(if result == req {
            UCS_OK
        } else {
            status_of(result)
        })
    })
}

/// Deprecated: `ucp_tag_msg_recv_nbx`. It never returns null, and the callback may run inside it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe { receive_claimed(worker, buffer, count, message, &old_receive(datatype, cb)) })
}
