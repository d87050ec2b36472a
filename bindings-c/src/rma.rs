//! Put and get.

use crate::abi::ucs_status_t::*;
use crate::abi::{
    ucp_dt_local_sgl_field::*, ucp_dt_remote_sgl_field::*, ucp_dt_type::*, ucp_op_attr::*, *,
};
use crate::argument::{array, given, not_null, object, required};
use crate::boundary::{
    Refusal, Result, enter, fast_or, in_memory, invalid, only_if, report, status,
};
use crate::datatype::{self, BYTES, Cursor, Direction};
use crate::endpoint::Endpoint;
use crate::key::Key;
use crate::operation::{
    Kind, Options, WITH_REQUEST, attempt, attempt_on_device, attempt_to_post, block_on, flat,
    is_plain, mapped, named,
};
use std::ffi::c_void;
use std::ptr::NonNull;
use ucp::raw::{Buffer, Get, Guard, Outgoing, Place, Put, Started};

/// One word, the commonest access of PGAS programs, is copied with no choice by size.
const WORD: usize = 8;

/// The endpoint and the place that an access names, unless a handle is null.
///
/// # Safety
/// The handles are null or live for `'a`.
#[inline(always)]
pub(crate) unsafe fn place<'a>(
    ep: ucp_ep_h,
    address: u64,
    rkey: ucp_rkey_h,
) -> Option<(&'a Endpoint, Place<'a>)> {
    // SAFETY: the caller's promise.
    let (initiator, key) = unsafe { (ep.as_ref()?, &rkey.as_ref()?.0) };
    let endpoint = initiator.id;
    Some((
        initiator,
        Place {
            endpoint,
            key,
            address,
        },
    ))
}

/// A put or a get.
trait Transfer<'a>: Outgoing {
    const IS_PUT: bool = false;

    fn new(at: Place<'a>, local: Buffer) -> Self;
}

impl<'a> Transfer<'a> for Put<'a> {
    const IS_PUT: bool = true;

    #[inline(always)]
    fn new(at: Place<'a>, data: Buffer) -> Self {
        let notify = None;
        Self { at, data, notify }
    }
}

impl<'a> Transfer<'a> for Get<'a> {
    #[inline(always)]
    fn new(at: Place<'a>, into: Buffer) -> Self {
        Self { at, into }
    }
}

/// One put or get, as C names it: the endpoint, the buffer, its count, the address and the key.
///
/// For all its methods: the handles are null or live, the buffer lasts until the access ends, and any
/// parameters are as the C API demands.
#[derive(Clone, Copy)]
struct Access(ucp_ep_h, *const c_void, usize, u64, ucp_rkey_h);

impl<'a> Access {
    /// The access to `local`. With no bytes there is none, and it needs no key.
    #[inline(always)]
    unsafe fn of<T: Transfer<'a>>(self, local: Buffer) -> Result<Option<T>, Refusal> {
        let Self(ep, _, _, address, rkey) = self;
        // SAFETY: the caller's promise.
        match unsafe { place(ep, address, rkey) } {
            _ if local.is_empty() => Ok(None),
            Some((_, at)) => Ok(Some(T::new(at, local))),
            None => Err(invalid("the argument `rkey` is null").into()),
        }
    }

    /// The access to plain bytes.
    unsafe fn of_bytes<T: Transfer<'a>>(self) -> Result<Option<T>, Refusal> {
        let cursor = Cursor::default();
        // SAFETY: the caller's promise. Bytes leave nothing in the cursor.
        unsafe {
            let local = datatype::buffer(BYTES, self.1, self.2, Direction::Pack, &cursor)?;
            self.of(local)
        }
    }

    /// The tier for one mapped word or that for a device, and then the next.
    #[inline(always)]
    unsafe fn call<T: Transfer<'a>>(self, param: *const ucp_request_param_t) -> ucs_status_ptr_t {
        let Self(ep, buffer, count, address, rkey) = self;
        // SAFETY: the caller's promise.
        unsafe {
            let Some(key) = only_if(count == WORD).and_then(|()| NonNull::new(rkey)) else {
                return not_a_word::<T>(ep, buffer, count, address, rkey, param);
            };
            if key.as_ref().0.is_for_device() {
                return on_device::<T>(ep, buffer, count, address, key, param);
            }
            fast_or(
                #[inline(always)]
                || {
                    only_if(is_plain(param))?;
                    only_if(!buffer.is_null())?;
                    let (endpoint, at) = place(ep, address, rkey)?;
                    (T::IS_PUT || at.key.is_direct()).then_some(())?;
                    mapped(endpoint, T::new(at, Buffer::flat(buffer.cast(), WORD)))
                },
                || plainly::<T>(ep, buffer, WORD, address, rkey, param),
            )
        }
    }

    #[inline(always)]
    unsafe fn start<T: Transfer<'a>>(self, options: &Options) -> Result<ucs_status_ptr_t> {
        // SAFETY: the caller's promise.
        unsafe {
            options.run(
                object(self.0)?.worker(),
                #[inline(always)]
                |start| match self.of::<T>(start.buffer(self.1, self.2)?)? {
                    Some(access) => start.send(access),
                    None => Ok(Started::DONE),
                },
            )
        }
    }

    unsafe fn start_old<T: Transfer<'a>>(self, callback: ucp_send_callback_t) -> ucs_status_ptr_t {
        // SAFETY: the caller's promise.
        enter(|| unsafe { self.start::<T>(&Options::bytes(callback)) })
    }

    /// Starts it with no request: only a flush tells of its end.
    unsafe fn start_unseen<T: Transfer<'a>>(self) -> ucs_status_t {
        // SAFETY: the caller's promise.
        enter(|| unsafe {
            let guard = object(self.0)?.worker().core.lock();
            match begin(&guard, self.of_bytes::<T>()?) {
                Started::Pending(_) => Ok(UCS_INPROGRESS),
                done => done.detached().map(|()| UCS_OK).map_err(report),
            }
        })
    }

    unsafe fn complete<T: Transfer<'a>>(self) -> ucs_status_t {
        // SAFETY: the caller's promise.
        status(|| unsafe {
            let (worker, access) = (object(self.0)?.worker(), self.of_bytes::<T>()?);
            block_on(worker, |guard| begin(guard, access))
        })
    }
}

fn begin(guard: &Guard<'_>, access: Option<impl Outgoing>) -> Started {
    access.map_or(Started::DONE, |access| guard.start(access))
}

/// Puts each block of a list, under one request.
///
/// # Safety
/// As for `Access`; `sources` and `param.remote` are lists of `count` entries.
#[cold]
unsafe fn put_list(
    ep: ucp_ep_h,
    sources: *const ucp_dt_local_sgl_t,
    count: usize,
    param: *const ucp_request_param_t,
    options: &Options,
) -> Result<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let targets = named!(param.remote, UCP_OP_ATTR_FIELD_REMOTE)
            .unwrap_or_default()
            .cast::<ucp_dt_remote_sgl_t>();
        not_null!(sources, targets);
        if named!(param.remote_datatype, UCP_OP_ATTR_FIELD_REMOTE_DATATYPE)
            != Some(options.datatype)
            || named!(param.remote_count, UCP_OP_ATTR_FIELD_REMOTE_COUNT)
                .is_some_and(|remote| remote != count)
        {
            return Err(invalid("a list of sources needs a list of as many targets"));
        }
        let optional =
            |sizes: Option<*const usize>| sizes.map(|sizes| array(sizes, count)).transpose();
        let buffers = required!(sources.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS);
        let buffers = array(buffers, count)?;
        let lengths = required!(sources.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS);
        let lengths = array(lengths, count)?;
        let counts = optional(given!(sources.counts, UCP_DT_LOCAL_SGL_FIELD_COUNTS))?;
        let strides = optional(given!(sources.strides, UCP_DT_LOCAL_SGL_FIELD_STRIDES))?;
        let addresses = required!(targets.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS);
        let addresses = array(addresses, count)?;
        let rkeys = required!(targets.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS);
        let rkeys = array(rkeys, count)?;
        let room = optional(given!(targets.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS))?;
        let blocks = |i: usize| match lengths[i] {
            0 => 0,
            _ => counts.map_or(1, |counts| counts[i]),
        };
        let fits = |i: usize| {
            room.is_none_or(|room| {
                [lengths[i], lengths[i].saturating_mul(blocks(i))].contains(&room[i])
            })
        };
        if !(0..count).all(fits) {
            return Err(invalid("a target's length differs from its source's"));
        }
        options.run(object(ep)?.worker(), |start| {
            // Some of the puts might be done before one turns out to need to wait.
            if options.now_or_never {
                return Err(UCS_ERR_NO_RESOURCE.into());
            }
            let all = (0..count).flat_map(|i| (0..blocks(i)).map(move |block| (i, block)));
            Ok(start.guard.start_all(all.map(|(i, block)| {
                let stride = strides.map_or(lengths[i], |strides| strides[i]);
                let from = buffers[i].wrapping_byte_add(block.wrapping_mul(stride));
                let to = addresses[i].saturating_add(block.saturating_mul(lengths[i]) as u64);
                match Access(ep, from, lengths[i], to, rkeys[i]).of_bytes::<Put<'_>>() {
                    Ok(put) => begin(start.guard, put),
                    Err(_) => ucs::error!(InvalidInput, "entry {i} of the list is no put").into(),
                }
            })))
        })
    }
}

/// The general tier. Like the next, it takes the arguments where the call had them, and so is jumped to.
#[inline(never)]
unsafe extern "C" fn in_general<'a, T: Transfer<'a>>(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        let options = Options::read(param, Kind::Send)?;
        if T::IS_PUT && options.datatype == UCP_DATATYPE_SGL as u64 {
            return put_list(ep, buffer.cast(), count, param, &options);
        }
        Access(ep, buffer, count, address, rkey).start::<T>(&options)
    })
}

#[inline(never)]
unsafe extern "C" fn not_a_word<'a, T: Transfer<'a>>(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation. An access to no bytes does not look at its key.
    unsafe {
        match NonNull::new(rkey).filter(|key| count != 0 && key.as_ref().0.is_for_device()) {
            Some(key) => on_device::<T>(ep, buffer, count, address, key, param),
            None => plainly::<T>(ep, buffer, count, address, rkey, param),
        }
    }
}

/// The tier for what is one request of a device. The key is not direct.
#[inline(never)]
unsafe extern "C" fn on_device<'a, T: Transfer<'a>>(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    rkey: NonNull<Key>,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let rkey = rkey.as_ptr();
    let mut call = (ep, buffer, count, address, rkey, param);
    in_memory(&mut call);
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                let (endpoint, at) = place(ep, address, rkey)?;
                if !T::IS_PUT {
                    let into = flat(buffer, count, param, WITH_REQUEST)?;
                    return attempt_on_device(endpoint.worker(), param, Get { at, into });
                }
                let data = flat(buffer, count, param, 0)?;
                let guard = endpoint.worker().core.lock_biased()?;
                (guard.attempt_short_put(at, data)).map(|()| std::ptr::null_mut())
            },
            || plainly::<T>(call.0, call.1, call.2, call.3, call.4, call.5),
        )
    }
}

#[inline(never)]
unsafe extern "C" fn plainly<'a, T: Transfer<'a>>(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                if !T::IS_PUT && !rkey.as_ref()?.0.is_direct() {
                    let (endpoint, at) = place(ep, address, rkey)?;
                    let ask = |guard: &Guard<'_>, into| guard.attempt_get(Get { at, into });
                    return attempt_to_post(
                        endpoint.worker(),
                        (buffer, count, param),
                        Kind::Send,
                        ask,
                    );
                }
                let make = |_, local: Buffer| {
                    Some(T::new(place(ep, address, rkey)?.1, local)).filter(|_| !local.is_empty())
                };
                attempt((ep, buffer, count, param), make, || (ep, param))
            },
            || in_general::<T>(ep, buffer, count, address, rkey, param),
        )
    }
}

/// Writes to `remote_addr` of a peer's region. When it ends the buffer is free; only a flush says
/// that the bytes have landed. The datatype is contiguous, a vector or a list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, count, remote_addr, rkey).call::<Put<'_>>(param) }
}

/// Reads from `remote_addr` of a peer's region. The datatype is contiguous or a vector.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, count, remote_addr, rkey).call::<Get<'_>>(param) }
}

/// Deprecated: `ucp_put_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, length, remote_addr, rkey).start_old::<Put<'_>>(cb) }
}

/// Deprecated: `ucp_get_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nb(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, length, remote_addr, rkey).start_old::<Get<'_>>(cb) }
}

/// Deprecated: `ucp_put_nbx` with no request. After `UCS_INPROGRESS`, a flush frees the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbi(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, length, remote_addr, rkey).start_unseen::<Put<'_>>() }
}

/// Deprecated: `ucp_get_nbx` with no request. After `UCS_INPROGRESS`, a flush fills the buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbi(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, length, remote_addr, rkey).start_unseen::<Get<'_>>() }
}

/// Deprecated: `ucp_put_nbx`, progressing until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put(
    ep: ucp_ep_h,
    buffer: *const c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, length, remote_addr, rkey).complete::<Put<'_>>() }
}

/// Deprecated: `ucp_get_nbx`, progressing until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    length: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { Access(ep, buffer, length, remote_addr, rkey).complete::<Get<'_>>() }
}
