//! Active messages.

use crate::abi::ucs_status_t::*;
use crate::abi::{ucp_am_handler_param_field::*, ucp_am_recv_attr::*, ucp_cb_param_flags::*};
use crate::abi::{ucp_op_attr::*, ucp_send_am_flags::*, *};
use crate::argument::{array, given, has, not_null, object, required};
use crate::boundary::{Result, enter, fast_or, invalid, report, status};
use crate::endpoint::Endpoint;
use crate::library::status_number;
use crate::loans::Loan;
use crate::operation::{Kind, Options, attempt, named};
use crate::worker::Worker;
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use ucp::Delivery;
use ucp::raw::{ActiveMessage, AmSend, MessageHandler};

/// Calls the caller's handler with a header, the data, its length and the details.
trait Call:
    Fn(&[u8], *mut c_void, usize, &ucp_am_recv_param) -> MaybeUninit<ucs_status_t> + 'static
{
}
impl<F: Fn(&[u8], *mut c_void, usize, &ucp_am_recv_param) -> MaybeUninit<ucs_status_t> + 'static>
    Call for F
{
}

/// Unless it has asked that it may keep the data of every message, as `persistent`, a handler sees
/// a few bytes where they lie.
fn handler(worker: &'static Worker, persistent: bool, call: impl Call) -> MessageHandler {
    let in_place = !persistent && worker.loans.alignment_mask < align_of::<ActiveMessage>();
    Box::new(move |message| {
        if !(in_place && message.is_inline() && message.is_bare()) {
            return handle(worker, message, &call);
        }
        let (length, reply_ep) = (message.data().len(), ptr::null_mut());
        call(
            &[],
            message.as_mut_ptr().cast(),
            length,
            &ucp_am_recv_param {
                recv_attr: 0,
                reply_ep,
            },
        );
    })
}

#[inline(never)]
fn handle(worker: &Worker, message: &mut ActiveMessage, call: &impl Call) {
    let (guard, envelope, mask) = (
        worker.core.lock(),
        message.envelope(),
        worker.loans.alignment_mask,
    );
    let length = envelope.map_or(message.data().len(), |envelope| envelope.size());
    let mut data = message.as_mut_ptr();
    let mut aligned = None;
    if envelope.is_none() && (message.is_inline() || data.addr() & mask != 0) {
        let Ok(bytes) = guard
            .spare_bytes(length.saturating_add(mask + 1))
            .map_err(report)
        else {
            return;
        };
        let bytes = aligned.insert(bytes);
        let padding = bytes.as_ptr().addr().wrapping_neg() & mask;
        bytes.resize(padding, 0);
        bytes.extend_from_slice(message.data());
        data = bytes.as_mut_ptr().wrapping_add(padding);
    }
    let kind = if envelope.is_some() {
        UCP_AM_RECV_ATTR_FLAG_RNDV
    } else {
        UCP_AM_RECV_ATTR_FLAG_DATA
    };
    let mut param = ucp_am_recv_param {
        recv_attr: kind as u64,
        reply_ep: ptr::null_mut(),
    };
    if let Some(id) = message.reply() {
        param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP as u64;
        param.reply_ep = Endpoint::handle(worker, &guard, id);
    }
    let data = data.cast();
    let result = worker.loans.show(data, length, envelope.as_ref(), || {
        call(message.header(), data, length, &param)
    });
    match (result.map(status_number), &envelope) {
        (Some(status), _) if status == UCS_INPROGRESS as i8 => {
            let bytes = aligned.take().unwrap_or_else(|| message.take_bytes());
            worker.loans.keep(
                data,
                Loan {
                    bytes,
                    length,
                    envelope,
                },
            );
        }
        (Some(status @ ..0), Some(envelope)) => guard.am_refuse(envelope, status),
        (Some(_), Some(envelope)) => guard.am_decline(envelope),
        _ => {}
    }
    aligned.into_iter().for_each(|bytes| guard.recycle(bytes));
}

fn message_id(id: c_uint) -> Result<u16> {
    u16::try_from(id).map_err(|_| invalid("the id of an active message must be below 65,536"))
}

/// Sets or removes the handler of an id. Messages that come before their handler wait for it, but once
/// one has been removed a rendezvous fails at its sender with `UCS_ERR_INVALID_PARAM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    // SAFETY: the worker outlives its handlers, `param` has the fields that it names, and the
    // caller's function gets the argument that came with it.
    status(|| unsafe {
        not_null!(param);
        let worker = object(worker)?;
        let id = message_id(required!(param.id, UCP_AM_HANDLER_PARAM_FIELD_ID))?;
        let flags = given!(param.flags, UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0);
        let arg = given!(param.arg, UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default();
        let handler = required!(param.cb, UCP_AM_HANDLER_PARAM_FIELD_CB).map(|cb| {
            handler(
                worker,
                has!(flags, ucp_am_cb_flags::UCP_AM_FLAG_PERSISTENT_DATA),
                move |header: &[u8], data, length, param: &ucp_am_recv_param| {
                    let start = if header.is_empty() {
                        ptr::null()
                    } else {
                        header.as_ptr()
                    };
                    cb(arg, start.cast(), header.len(), data, length, param)
                },
            )
        });
        let guard = worker.core.lock();
        if handler.is_none() {
            guard.refuse_unhandled(id, UCS_ERR_INVALID_PARAM as i8);
        }
        guard.set_message_handler(id, handler, true).map_err(report)
    })
}

/// Deprecated: `ucp_worker_set_am_recv_handler`. This handler gets the data of any message whole.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: ucp_worker_h,
    id: u16,
    cb: ucp_am_callback_t,
    arg: *mut c_void,
    _flags: u32,
) -> ucs_status_t {
    // SAFETY: the worker outlives its handlers, and the caller's function gets its own argument.
    status(|| unsafe {
        let worker = object(worker)?;
        let handler = cb.map(|cb| {
            handler(
                worker,
                true,
                move |_: &[u8], data, length, param: &ucp_am_recv_param| {
                    cb(
                        arg,
                        data,
                        length,
                        param.reply_ep,
                        UCP_CB_PARAM_FLAG_DATA as c_uint,
                    )
                },
            )
        });
        worker
            .core
            .lock()
            .set_message_handler(id, handler, false)
            .map_err(report)
    })
}

/// # Safety
/// The endpoint is null or live, the buffer lasts until the send ends, and `options` are as
/// `Options::run` demands.
#[inline(always)]
unsafe fn send(
    ep: ucp_ep_h,
    id: u16,
    header: &[u8],
    buffer: *const c_void,
    count: usize,
    options: &Options,
) -> Result<ucs_status_ptr_t> {
    let delivery = match (
        has!(options.flags, UCP_AM_SEND_FLAG_EAGER),
        has!(options.flags, UCP_AM_SEND_FLAG_RNDV),
    ) {
        (false, false) => Delivery::Auto,
        (true, false) => Delivery::Eager,
        (false, true) => Delivery::Rendezvous,
        (true, true) => {
            return Err(invalid(
                "an active message cannot be both eager and rendezvous",
            ));
        }
    };
    let reply = has!(options.flags, UCP_AM_SEND_FLAG_REPLY);
    // SAFETY: the caller's promise.
    unsafe {
        let endpoint = object(ep)?;
        options.run(endpoint.worker(), |start| {
            let data = start.buffer(buffer, count)?;
            let delivery = match delivery {
                Delivery::Auto if options.is_eager(endpoint.worker(), &data) => Delivery::Eager,
                chosen => chosen,
            };
            start.send(AmSend {
                endpoint: endpoint.id,
                id,
                header,
                data,
                reply,
                delivery,
            })
        })
    }
}

#[inline(never)]
unsafe extern "C" fn send_in_general(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let header = array(header.cast(), header_length)?;
        send(
            ep,
            message_id(id)?,
            header,
            buffer,
            count,
            &Options::read(param, Kind::Send)?,
        )
    })
}

/// Sends a header and data to the peer's handler of `id`. The header is always copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                const GENERAL: u32 = UCP_AM_SEND_FLAG_REPLY as u32 | UCP_AM_SEND_FLAG_RNDV as u32;
                let make = |endpoint, data| {
                    let flags = named!(param.flags, UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0);
                    let id = id
                        .try_into()
                        .ok()
                        .filter(|_| header_length == 0 && flags & GENERAL == 0)?;
                    let (header, reply, delivery) = (&[][..], false, Delivery::Auto);
                    Some(AmSend {
                        endpoint,
                        id,
                        header,
                        data,
                        reply,
                        delivery,
                    })
                };
                attempt((ep, buffer, count, param), make, || (ep, param))
            },
            || send_in_general(ep, id, header, header_length, buffer, count, param),
        )
    }
}

/// Deprecated: `ucp_am_send_nbx` with no header. The data always travels at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nb(
    ep: ucp_ep_h,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    cb: ucp_send_callback_t,
    flags: c_uint,
) -> ucs_status_ptr_t {
    let options = Options {
        datatype,
        flags: flags | UCP_AM_SEND_FLAG_EAGER as u32,
        ..Options::bytes(cb)
    };
    // SAFETY: the contract of an operation.
    enter(|| unsafe { send(ep, id, &[], buffer, count, &options) })
}

/// Receives the data that a handler was given, or the descriptor for it, inside the handler or after
/// it kept it. That uses `data_desc` up, even if the call fails. A `count` of 0 drops a rendezvous.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation. The loan's bytes last through the call.
    enter(|| unsafe {
        let worker = object(worker)?;
        let guard = worker.core.lock();
        let Loan {
            bytes,
            length,
            mut envelope,
        } = worker.loans.take_back(data_desc)?;
        let result = Options::read(param, Kind::Length).and_then(|options| {
            options.run(worker, |start| {
                let into = start.buffer(buffer, count)?;
                Ok(match envelope.take() {
                    Some(envelope) if count == 0 => {
                        guard.am_decline(&envelope);
                        guard.store(&[], into)
                    }
                    Some(envelope) => guard.am_receive(&envelope, into),
                    None => guard.store(array(data_desc.cast(), length)?, into),
                })
            })
        });
        envelope.inspect(|unused| guard.am_decline(unused));
        guard.recycle(bytes);
        result
    })
}

/// Gives back data or a descriptor that a handler kept. The sender of a rendezvous then completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    enter(|| {
        // SAFETY: the worker is live.
        let worker = unsafe { object(worker) }?;
        worker.loans.release(&worker.core.lock(), data)
    })
}
