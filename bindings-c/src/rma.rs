//! Put and get.

use crate::abi::ucs_status_t::*;
use crate::abi::{
    ucp_dt_local_sgl_field::*, ucp_dt_remote_sgl_field::*, ucp_dt_type::*, ucp_op_attr::*, *,
};
use crate::argument::{array, given, not_null, object, required};
use crate::boundary::{Result, enter, fast_or, invalid, report};
use crate::datatype::{self, BYTES, Cursor, Direction};
use crate::operation::{
    Kind, Options, block_on, hooked, is_small, named, plain_length, sent_short,
};
use std::ffi::c_void;
use std::ptr;
use ucp::raw::{Buffer, Completion, Guard, Started};
use ucs::{View, ViewMut};

/// One word, the commonest access of PGAS programs, is copied with no choice by size.
const WORD: usize = 8;

/// One put or get, as C names it.
#[derive(Clone, Copy)]
struct Access {
    is_put: bool,
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
}

impl Access {
    #[inline(always)]
    fn put(
        ep: ucp_ep_h,
        buffer: *const c_void,
        count: usize,
        address: u64,
        rkey: ucp_rkey_h,
    ) -> Self {
        Self {
            is_put: true,
            ep,
            buffer,
            count,
            address,
            rkey,
        }
    }

    #[inline(always)]
    fn get(
        ep: ucp_ep_h,
        buffer: *mut c_void,
        count: usize,
        address: u64,
        rkey: ucp_rkey_h,
    ) -> Self {
        Self {
            is_put: false,
            ep,
            buffer,
            count,
            address,
            rkey,
        }
    }

    /// The copy to or from a mapping, if that applies.
    ///
    /// # Safety
    /// For this and the other methods: the handles are null or live, the buffer lasts until the
    /// access ends, and any parameters are as the C API demands.
    #[inline(always)]
    unsafe fn direct(self, length: usize) -> Option<ucs_status_ptr_t> {
        // SAFETY: the caller's promise.
        unsafe {
            let (endpoint, key) = (self.ep.as_ref()?, &self.rkey.as_ref()?.0);
            let guard = endpoint.worker().core.unshared()?;
            let done = match self.is_put {
                true => guard.try_put(
                    endpoint.id,
                    View::from_raw(self.buffer.cast(), length),
                    key,
                    self.address,
                ),
                false => guard.try_get(
                    endpoint.id,
                    ViewMut::from_raw(self.buffer.cast_mut().cast(), length),
                    key,
                    self.address,
                ),
            };
            done.then(ptr::null_mut)
        }
    }

    /// Any fast path, if one applies.
    #[inline(always)]
    unsafe fn plain(self, param: *const ucp_request_param_t) -> Option<ucs_status_ptr_t> {
        // SAFETY: the caller's promise. The worker runs every hook before its pool goes.
        unsafe {
            let length = plain_length(self.buffer, self.count, param)?;
            let (endpoint, key) = (self.ep.as_ref()?, &self.rkey.as_ref()?.0);
            if key.is_direct() {
                return self.direct(length);
            }
            let (worker, start) = (endpoint.worker(), self.buffer.cast());
            let guard = worker.fast_guard()?;
            if self.is_put {
                let short = guard.short_put(
                    endpoint.id,
                    View::from_raw(start, length),
                    key,
                    self.address,
                );
                return sent_short(endpoint, short, param);
            }
            hooked(
                worker,
                param,
                Kind::Send,
                #[inline(always)]
                |hook| {
                    guard.try_framed_get(
                        endpoint.id,
                        Buffer::flat(start, length),
                        key,
                        self.address,
                        hook,
                    )
                },
            )
        }
    }

    /// Hands the access to the core. With no bytes it needs no key.
    #[inline(always)]
    unsafe fn begin(self, guard: &Guard<'_>, buffer: Buffer) -> Started {
        // SAFETY: the caller's promise; it has checked the endpoint.
        let (id, key) = unsafe { ((*self.ep).id, self.rkey.as_ref()) };
        match key {
            _ if buffer.is_empty() => Started::Done(Completion::default()),
            Some(key) if self.is_put => guard.put(id, buffer, &key.0, self.address, None),
            Some(key) => guard.get(id, buffer, &key.0, self.address),
            None => ucs::error!(InvalidInput, "the argument `rkey` is null").into(),
        }
    }

    #[inline(always)]
    unsafe fn start(self, options: &Options) -> Result<ucs_status_ptr_t> {
        // SAFETY: the caller's promise.
        unsafe {
            options.run(object(self.ep)?.worker(), |start| {
                let buffer = start.buffer(self.buffer, self.count)?;
                start.send(|| self.begin(start.guard, buffer))
            })
        }
    }

    unsafe fn start_old(self, callback: ucp_send_callback_t) -> ucs_status_ptr_t {
        // SAFETY: the caller's promise.
        enter(|| unsafe { self.start(&Options::bytes(callback)) })
    }

    /// Starts it with no request: only a flush tells of its end.
    unsafe fn start_unseen(self) -> ucs_status_t {
        // SAFETY: the caller's promise. Bytes leave nothing in the cursor.
        enter(|| unsafe {
            let guard = object(self.ep)?.worker().core.lock();
            let buffer = datatype::buffer(
                BYTES,
                self.buffer,
                self.count,
                Direction::Pack,
                &Cursor::default(),
            )?;
            Ok(match self.begin(&guard, buffer) {
                Started::Done(completion) => completion.error.map_or(UCS_OK, report),
                Started::Pending(id) => {
                    guard.discard(id);
                    UCS_INPROGRESS
                }
            })
        })
    }

    unsafe fn complete(self) -> ucs_status_t {
        // SAFETY: the caller's promise.
        enter(|| unsafe { block_on(object(self.ep)?.worker(), |options| self.start(&options)) })
    }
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
        let buffers = array(
            required!(sources.buffers, UCP_DT_LOCAL_SGL_FIELD_BUFFERS),
            count,
        )?;
        let lengths = array(
            required!(sources.lengths, UCP_DT_LOCAL_SGL_FIELD_LENGTHS),
            count,
        )?;
        let counts = optional(given!(sources.counts, UCP_DT_LOCAL_SGL_FIELD_COUNTS))?;
        let strides = optional(given!(sources.strides, UCP_DT_LOCAL_SGL_FIELD_STRIDES))?;
        let addresses = array(
            required!(targets.remote_addrs, UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS),
            count,
        )?;
        let rkeys = array(
            required!(targets.rkeys, UCP_DT_REMOTE_SGL_FIELD_RKEYS),
            count,
        )?;
        let room = optional(given!(targets.lengths, UCP_DT_REMOTE_SGL_FIELD_LENGTHS))?;
        let blocks = |i: usize| {
            if lengths[i] == 0 {
                0
            } else {
                counts.map_or(1, |counts| counts[i])
            }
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
                return Err(UCS_ERR_NO_RESOURCE);
            }
            let all = (0..count).flat_map(|i| (0..blocks(i)).map(move |block| (i, block)));
            for (i, block) in all.take_while(|_| !start.request.has_failed()) {
                let from = buffers[i].wrapping_byte_add(
                    block.wrapping_mul(strides.map_or(lengths[i], |strides| strides[i])),
                );
                let to = addresses[i].saturating_add(block.saturating_mul(lengths[i]) as u64);
                let buffer = datatype::buffer(
                    BYTES,
                    from,
                    lengths[i],
                    Direction::Pack,
                    &start.request.cursor,
                )?;
                start.add(
                    Access::put(ep, from, lengths[i], to, rkeys[i]).begin(start.guard, buffer),
                );
            }
            Ok(Started::Done(Completion::default()))
        })
    }
}

#[inline(never)]
unsafe extern "C" fn put_in_general(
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
        if options.datatype == UCP_DATATYPE_SGL as u64 {
            return put_list(ep, buffer.cast(), count, param, &options);
        }
        Access::put(ep, buffer, count, address, rkey).start(&options)
    })
}

#[inline(never)]
unsafe extern "C" fn get_in_general(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        Access::get(ep, buffer, count, address, rkey).start(&Options::read(param, Kind::Send)?)
    })
}

/// A put into a mapping, apart from the other fast paths so that it saves few registers.
#[inline(never)]
unsafe extern "C" fn put_directly(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                is_small(buffer, count, 1024, param).then_some(())?;
                Access::put(ep, buffer, count, remote_addr, rkey).direct(count)
            },
            || put_plainly(ep, buffer, count, remote_addr, rkey, param),
        )
    }
}

#[inline(never)]
unsafe extern "C" fn put_again(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                let endpoint = ep.as_ref().filter(|_| is_small(buffer, count, 32, param))?;
                let key = &rkey.as_ref()?.0;
                let data = View::from_raw(buffer.cast(), count);
                let short =
                    endpoint
                        .worker()
                        .fast_guard()?
                        .put_again(endpoint.id, data, key, remote_addr);
                sent_short(endpoint, short, param)
            },
            || put_plainly(ep, buffer, count, remote_addr, rkey, param),
        )
    }
}

#[inline(never)]
unsafe extern "C" fn put_plainly(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let access = Access::put(ep, buffer, count, remote_addr, rkey);
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || access.plain(param),
            || put_in_general(ep, buffer, count, remote_addr, rkey, param),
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
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                (count == WORD && is_small(buffer, count, WORD, param)).then_some(())?;
                Access::put(ep, buffer, count, remote_addr, rkey).direct(WORD)
            },
            || match rkey.as_ref().is_some_and(|key| key.0.is_direct()) {
                true => put_directly(ep, buffer, count, remote_addr, rkey, param),
                false => put_again(ep, buffer, count, remote_addr, rkey, param),
            },
        )
    }
}

#[inline(never)]
unsafe extern "C" fn get_plainly(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let access = Access::get(ep, buffer, count, remote_addr, rkey);
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || access.plain(param),
            || get_in_general(ep, buffer, count, remote_addr, rkey, param),
        )
    }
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
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                (count == WORD && is_small(buffer, count, WORD, param)).then_some(())?;
                Access::get(ep, buffer, count, remote_addr, rkey).direct(WORD)
            },
            || get_plainly(ep, buffer, count, remote_addr, rkey, param),
        )
    }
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
    unsafe { Access::put(ep, buffer, length, remote_addr, rkey).start_old(cb) }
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
    unsafe { Access::get(ep, buffer, length, remote_addr, rkey).start_old(cb) }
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
    unsafe { Access::put(ep, buffer, length, remote_addr, rkey).start_unseen() }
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
    unsafe { Access::get(ep, buffer, length, remote_addr, rkey).start_unseen() }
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
    unsafe { Access::put(ep, buffer, length, remote_addr, rkey).complete() }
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
    unsafe { Access::get(ep, buffer, length, remote_addr, rkey).complete() }
}
