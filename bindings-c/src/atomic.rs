//! Atomics on 32- and 64-bit words.

use crate::abi::{ucp_op_attr::*, *};
use crate::argument::{not_null, number, object};
use crate::boundary::{Result, enter, fast_or, in_memory, invalid, status};
use crate::datatype::element_size;
use crate::key::Key;
use crate::operation::{
    Kind, Options, UNUSUAL, WITH_REQUEST, attempt_on_device, block_on, mapped, named, status_of,
};
use crate::rma::place;
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use ucp::AtomicOp::{self, *};
use ucp::raw::{self, Buffer, Place, Started, WordAtomic};

const ADD: c_uint = ucp_atomic_op_t::UCP_ATOMIC_OP_ADD as c_uint;
const COMPARE_SWAP: c_uint = ucp_atomic_op_t::UCP_ATOMIC_OP_CSWAP as c_uint;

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
        let (op, wide) = (self.op, self.width == 8);
        let value = self.value & if wide { u64::MAX } else { u32::MAX.into() };
        let (operand, compare) = match op {
            _ if !matches!(self.width, 4 | 8) => return None,
            Some(_) => (value, 0),
            None if self.reply.is_null() => return None,
            // SAFETY: the caller's promise.
            None => (unsafe { load(self.reply, wide) }, value),
        };
        Some(WordAtomic {
            op,
            wide,
            operand,
            compare,
        })
    }

    /// As the core takes it.
    #[inline(always)]
    unsafe fn at(self, at: Place<'_>) -> Option<raw::Atomic<'_>> {
        // SAFETY: the caller's promise.
        unsafe {
            let reply =
                (!self.reply.is_null()).then(|| Buffer::flat(self.reply.cast(), self.width));
            Some(raw::Atomic {
                at,
                word: self.word()?,
                reply,
            })
        }
    }

    unsafe fn checked<'a>(
        self,
        ep: ucp_ep_h,
        address: u64,
        rkey: ucp_rkey_h,
    ) -> Result<raw::Atomic<'a>> {
        not_null!(ep, rkey);
        // SAFETY: the caller's promise.
        let atomic = unsafe { place(ep, address, rkey).and_then(|(_, at)| self.at(at)) };
        atomic.ok_or_else(|| {
            invalid("an atomic has 4 or 8 bytes, and a compare-and-swap needs a reply")
        })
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
            let atomic = self.checked(ep, address, rkey)?;
            options.run(object(ep)?.worker(), |start| match atomic.reply {
                Some(_) => start.send(atomic),
                None => Ok(start
                    .guard
                    .start(atomic)
                    .detached()
                    .map_or_else(Started::from, |()| Started::DONE)),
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

/// An atomic on a mapping, if that applies.
///
/// # Safety
/// The contract of an operation.
#[inline(always)]
unsafe fn on_mapping(
    ep: ucp_ep_h,
    code: c_uint,
    operand: *const c_void,
    count: usize,
    address: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> Option<ucs_status_ptr_t> {
    // SAFETY: the caller's promise.
    unsafe {
        let named = UCP_OP_ATTR_FIELD_DATATYPE as u32;
        (!operand.is_null() && !param.is_null() && (*param).op_attr_mask & UNUSUAL == named)
            .then_some(())?;
        let atomic = Atomic::read(code, operand, count, param)?;
        let (endpoint, at) = place(ep, address, rkey)?;
        mapped(endpoint, atomic.at(at)?)
    }
}

/// The tier for a fetching atomic that a device takes at once. The opcode is `CODE`.
#[inline(never)]
unsafe extern "C" fn on_device<const CODE: c_uint>(
    ep: ucp_ep_h,
    _opcode: MaybeUninit<ucp_atomic_op_t>,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: NonNull<Key>,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let rkey = rkey.as_ptr();
    let mut call = (ep, buffer, count, remote_addr, rkey);
    in_memory(&mut call);
    // SAFETY: the contract of an operation.
    unsafe {
        fast_or(
            #[inline(always)]
            || {
                (!buffer.is_null() && fetches_wide_word(param, WITH_REQUEST)).then_some(())?;
                let atomic = Atomic::read(CODE, buffer, count, param)?;
                let (endpoint, at) = place(ep, remote_addr, rkey)?;
                attempt_on_device(endpoint.worker(), param, atomic.at(at)?)
            },
            || in_general(call.0, CODE, call.1, call.2, call.3, call.4, param),
        )
    }
}

/// The tier for the commonest atomic on a mapping, a 64-bit fetch-and-add, which has nothing else to decode.
#[inline(never)]
unsafe extern "C" fn add_on_mapping(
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
            || {
                fetches_wide_word(param, 0).then_some(())?;
                on_mapping(ep, ADD, buffer, count, remote_addr, rkey, param)
            },
            || plainly(ep, opcode, buffer, count, remote_addr, rkey, param),
        )
    }
}

/// Whether `param` names a reply of 8 bytes, and nothing else that is unusual but what is `handled`.
///
/// # Safety
/// It is null or has the fields that it names.
#[inline(always)]
unsafe fn fetches_wide_word(param: *const ucp_request_param_t, handled: u32) -> bool {
    const FIELDS: u32 = UCP_OP_ATTR_FIELD_DATATYPE as u32 | UCP_OP_ATTR_FIELD_REPLY_BUFFER as u32;
    // SAFETY: the caller's promise.
    unsafe {
        !param.is_null()
            && (*param).op_attr_mask & (UNUSUAL | FIELDS) & !handled == FIELDS
            && (*param).datatype == 8 << 3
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
        fast_or(
            #[inline(always)]
            || on_mapping(ep, number(opcode), buffer, count, remote_addr, rkey, param),
            || in_general(ep, number(opcode), buffer, count, remote_addr, rkey, param),
        )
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
        let device = NonNull::new(rkey).filter(|key| key.as_ref().0.has_device_atomics());
        match (number(opcode), device) {
            (ADD, None) => add_on_mapping(ep, opcode, buffer, count, remote_addr, rkey, param),
            (ADD, Some(key)) => {
                on_device::<ADD>(ep, opcode, buffer, count, remote_addr, key, param)
            }
            (COMPARE_SWAP, Some(key)) => {
                on_device::<COMPARE_SWAP>(ep, opcode, buffer, count, remote_addr, key, param)
            }
            _ => plainly(ep, opcode, buffer, count, remote_addr, rkey, param),
        }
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
    status(|| unsafe {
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
        let atomic = atomic.checked(ep, address, rkey)?;
        block_on(object(ep)?.worker(), |guard| guard.start(atomic))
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
