//! Atomics on 32- and 64-bit words.

use crate::abi::{ucp_op_attr::*, *};
use crate::argument::{not_null, number, object};
use crate::boundary::{Result, enter, fast_or, invalid};
use crate::datatype::element_size;
use crate::operation::{GENERAL, Kind, Options, block_on, named, plain_length, status_of};
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use ucp::AtomicOp::{self, *};
use ucp::raw::{Buffer, Completion, Started, WordAtomic};

/// `None` is compare-and-swap.
type Op = Option<AtomicOp>;

/// The operation that a `ucp_atomic_op_t` or a `ucp_atomic_fetch_op_t` numbers.
#[inline(always)]
fn numbered(code: c_uint) -> Option<Op> {
    [Some(Add), Some(Swap), None, Some(And), Some(Or), Some(Xor)]
        .get(code as usize)
        .copied()
}

fn unknown_op() -> ucs_status_t {
    invalid("no such atomic operation")
}

/// # Safety
/// `word` has 8 bytes if `wide`, and otherwise 4.
#[inline(always)]
unsafe fn load(word: *const c_void, wide: bool) -> u64 {
    // SAFETY: the caller's promise.
    unsafe {
        if wide {
            word.cast::<u64>().read_unaligned()
        } else {
            word.cast::<u32>().read_unaligned().into()
        }
    }
}

/// One atomic, as C names it.
#[derive(Clone, Copy)]
struct Atomic {
    op: Op,
    width: usize,
    value: u64,
    /// Null, or where the old word goes. For a compare-and-swap it first holds the new one.
    reply: *mut c_void,
}

impl Atomic {
    /// The arguments of `ucp_atomic_op_nbx`, if they make sense.
    ///
    /// # Safety
    /// For this and the other methods: the handles are null or live, the words have the width, the
    /// reply lasts until the atomic ends, and any parameters are as the C API demands.
    #[inline(always)]
    unsafe fn read(
        code: c_uint,
        operand: *const c_void,
        count: usize,
        param: *const ucp_request_param_t,
    ) -> Option<Self> {
        // SAFETY: the caller's promise; it has checked `operand` and `param`.
        unsafe {
            let width = element_size(named!(param.datatype, UCP_OP_ATTR_FIELD_DATATYPE)?)?;
            let reply = named!(param.reply_buffer, UCP_OP_ATTR_FIELD_REPLY_BUFFER);
            if count != 1 || !matches!(width, 4 | 8) || reply.is_some_and(|reply| reply.is_null()) {
                return None;
            }
            Some(Self {
                op: numbered(code)?,
                width,
                value: load(operand, width == 8),
                reply: reply.unwrap_or_default(),
            })
        }
    }

    #[inline(always)]
    unsafe fn word(self) -> Option<WordAtomic> {
        let wide = self.width == 8;
        let value = if wide {
            self.value
        } else {
            self.value & u64::from(u32::MAX)
        };
        match self.op {
            _ if !matches!(self.width, 4 | 8) => None,
            Some(_) => Some(WordAtomic {
                op: self.op,
                wide,
                operand: value,
                compare: 0,
            }),
            None if self.reply.is_null() => None,
            None => Some(WordAtomic {
                op: None,
                wide,
                // SAFETY: the caller's promise.
                operand: unsafe { load(self.reply, wide) },
                compare: value,
            }),
        }
    }

    #[inline(always)]
    unsafe fn store(self, old: u64) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.width {
                _ if self.reply.is_null() => {}
                8 => self.reply.cast::<u64>().write_unaligned(old),
                _ => self.reply.cast::<u32>().write_unaligned(old as u32),
            }
        }
    }

    unsafe fn start(
        self,
        ep: ucp_ep_h,
        address: u64,
        rkey: ucp_rkey_h,
        options: &Options,
    ) -> Result<ucs_status_ptr_t> {
        // SAFETY: the caller's promise.
        unsafe {
            let (endpoint, key) = (object(ep)?, &object(rkey)?.0);
            let word = self.word().ok_or_else(|| {
                invalid("an atomic has 4 or 8 bytes, and a compare-and-swap needs a reply")
            })?;
            options.run(endpoint.worker(), |start| {
                if self.reply.is_null() {
                    return Ok(start.guard.atomic(endpoint.id, word, key, address, None));
                }
                if let Some(old) = start.guard.try_atomic(endpoint.id, word, key, address) {
                    self.store(old);
                    return Ok(Started::Done(Completion::default()));
                }
                let reply = Buffer::flat(self.reply.cast(), self.width);
                start.send(|| {
                    start
                        .guard
                        .atomic(endpoint.id, word, key, address, Some(reply))
                })
            })
        }
    }
}

#[inline(never)]
unsafe extern "C" fn in_general(
    ep: ucp_ep_h,
    code: c_uint,
    buffer: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    enter(|| unsafe {
        not_null!(buffer);
        let options = Options::read(param, Kind::Send)?;
        let atomic = Atomic::read(code, buffer, count, param);
        let why =
            "an atomic takes a known opcode, one element of 4 or 8 bytes, and no null reply_buffer";
        atomic
            .ok_or_else(|| invalid(why))?
            .start(ep, address, rkey, &options)
    })
}

/// The commonest atomic, a 64-bit fetch-and-add on a mapping, with nothing else to decode.
///
/// # Safety
/// The contract of an operation.
#[inline(always)]
unsafe fn fetch_add(
    ep: ucp_ep_h,
    code: c_uint,
    operand: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    const FIELDS: u32 = UCP_OP_ATTR_FIELD_DATATYPE as u32 | UCP_OP_ATTR_FIELD_REPLY_BUFFER as u32;
    const WORD: ucp_datatype_t = 8 << 3;
    // SAFETY: the caller's promise.
    unsafe {
        if code != ucp_atomic_op_t::UCP_ATOMIC_OP_ADD as c_uint
            || count != 1
            || operand.is_null()
            || param.is_null()
            || (*param).op_attr_mask & (GENERAL | FIELDS) != FIELDS
            || (*param).datatype != WORD
        {
            return None;
        }
        let reply = ptr::NonNull::new((*param).reply_buffer.cast::<u64>())?;
        let (endpoint, key) = (ep.as_ref()?, &rkey.as_ref()?.0);
        let add = WordAtomic {
            op: Some(Add),
            wide: true,
            operand: load(operand, true),
            compare: 0,
        };
        reply.write_unaligned(endpoint.worker().core.unshared()?.try_atomic(
            endpoint.id,
            add,
            key,
            address,
        )?);
        Some(ptr::null_mut())
    }
}

#[inline(never)]
unsafe extern "C" fn plainly(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_op_t>,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the contract of an operation.
    unsafe {
        let direct = || {
            plain_length(buffer, 1, param)?;
            let atomic = Atomic::read(number(opcode), buffer, count, param)?;
            let (endpoint, key) = (ep.as_ref()?, &rkey.as_ref()?.0);
            let guard = endpoint.worker().core.unshared()?;
            atomic.store(guard.try_atomic(endpoint.id, atomic.word()?, key, remote_addr)?);
            Some(ptr::null_mut())
        };
        fast_or(direct, || {
            in_general(ep, number(opcode), buffer, count, remote_addr, rkey, param)
        })
    }
}

/// Applies an atomic to an aligned word of a peer's region. `buffer` is one element of
/// `ucp_dt_make_contig(4)` or `(8)`, and is free when the call returns. With a `reply_buffer`, the old
/// word is stored there. Without one it is done at once, and a flush says when it has taken effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_op_t>,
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
            || fetch_add(ep, number(opcode), buffer, count, remote_addr, rkey, param),
            || plainly(ep, opcode, buffer, count, remote_addr, rkey, param),
        )
    }
}

/// # Safety
/// As for `Atomic`.
unsafe fn post(
    op: Option<AtomicOp>,
    ep: ucp_ep_h,
    value: u64,
    width: usize,
    address: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    enter(|| {
        let atomic = Atomic {
            op: Some(op.ok_or_else(unknown_op)?),
            width,
            value,
            reply: ptr::null_mut(),
        };
        // SAFETY: the caller's promise.
        unsafe { atomic.start(ep, address, rkey, &Options::bytes(None)) }.map(status_of)
    })
}

/// Deprecated: `ucp_atomic_op_nbx` with no reply, on a word of `op_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_post_op_t>,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    let op = [Add, And, Or, Xor].get(number(opcode) as usize).copied();
    // SAFETY: the contract of an operation.
    unsafe { post(op, ep, value, op_size, remote_addr, rkey) }
}

/// Deprecated: `ucp_atomic_op_nbx` with a reply, on a word of `op_size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_fetch_op_t>,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    enter(|| {
        not_null!(result);
        let op = numbered(number(opcode)).ok_or_else(unknown_op)?;
        let atomic = Atomic {
            op,
            width: op_size,
            value,
            reply: result,
        };
        // SAFETY: the contract of an operation.
        unsafe { atomic.start(ep, remote_addr, rkey, &Options::bytes(cb)) }
    })
}

/// Fetches into `result`, progressing until the atomic has ended. `swap` is for a compare-and-swap.
///
/// # Safety
/// As for `Atomic`.
unsafe fn fetch<T: Into<u64>>(
    op: Op,
    ep: ucp_ep_h,
    value: T,
    swap: T,
    address: u64,
    rkey: ucp_rkey_h,
    result: *mut T,
) -> ucs_status_t {
    // SAFETY: the caller's promise.
    enter(|| unsafe {
        not_null!(result);
        if op.is_none() {
            result.write(swap);
        }
        let atomic = Atomic {
            op,
            width: size_of::<T>(),
            value: value.into(),
            reply: result.cast(),
        };
        block_on(object(ep)?.worker(), |options| {
            atomic.start(ep, address, rkey, &options)
        })
    })
}

/// Deprecated: a 32-bit add with no reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { post(Some(Add), ep, add.into(), 4, remote_addr, rkey) }
}

/// Deprecated: a 32-bit fetch-and-add that progresses until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { fetch(Some(Add), ep, add, 0, remote_addr, rkey, result) }
}

/// Deprecated: a 32-bit swap that progresses until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { fetch(Some(Swap), ep, swap, 0, remote_addr, rkey, result) }
}

/// Deprecated: a 32-bit compare-and-swap that progresses until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { fetch(None, ep, compare, swap, remote_addr, rkey, result) }
}

/// Deprecated: a 64-bit add with no reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { post(Some(Add), ep, add, 8, remote_addr, rkey) }
}

/// Deprecated: a 64-bit fetch-and-add that progresses until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { fetch(Some(Add), ep, add, 0, remote_addr, rkey, result) }
}

/// Deprecated: a 64-bit swap that progresses until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { fetch(Some(Swap), ep, swap, 0, remote_addr, rkey, result) }
}

/// Deprecated: a 64-bit compare-and-swap that progresses until it has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> ucs_status_t {
    // SAFETY: the contract of an operation.
    unsafe { fetch(None, ep, compare, swap, remote_addr, rkey, result) }
}
