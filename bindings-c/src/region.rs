//! `ucp_mem_h`: mapping memory, and packing the key to it.

use crate::abi::{ucp_mem_advise_params_field::*, ucp_mem_attr_field::*, ucp_mem_map_flags::*};
use crate::abi::{ucp_mem_map_params_field::*, ucp_mem_map_prot::*, ucp_memh_pack_flags::*};
use crate::abi::{ucp_memh_pack_params_field::*, ucs_memory_type::*, *};
use crate::argument::{answer, given, has, not_null, number, object, required, string};
use crate::blob;
use crate::boundary::{Result, enter, invalid, report, status, unsupported};
use crate::text::print;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;
use ucp::{RegionOptions, raw};
use ucs::memory::{Rights, page_size};
use ucs::{error, settings::parse_size};

/// Memory that peers may access.
pub struct Region(ucp::Region);

/// `UCS_MEMORY_TYPE_UNKNOWN` in the header of UCX 1.`minor`. It ends an enum that grows.
const fn unknown_type(minor: c_uint) -> c_uint {
    match minor {
        ..=15 => 5,
        16 => 6,
        17..=20 => 9,
        21.. => UCS_MEMORY_TYPE_LAST as c_uint,
    }
}

/// Refuses the caller's memory unless its type is host, or unknown in one of these versions of UCX.
fn check_type(memory_type: MaybeUninit<ucs_memory_type_t>, minors: &[c_uint]) -> Result {
    match number(memory_type) {
        0 => Ok(()),
        known if minors.iter().any(|&it| unknown_type(it) == known) => Ok(()),
        newer if newer > UCS_MEMORY_TYPE_LAST as c_uint => Ok(()),
        _ => Err(unsupported("memory other than the host's")),
    }
}

/// The libraries of one program may have been built for different versions.
pub(crate) fn check_host(memory_type: MaybeUninit<ucs_memory_type_t>) -> Result {
    check_type(memory_type, &[15, 16, 20, UCP_API_MINOR])
}

fn rights(prot: c_uint) -> Rights {
    let mut rights = Rights::empty();
    rights.set(Rights::READ, has!(prot, UCP_MEM_MAP_PROT_REMOTE_READ));
    rights.set(Rights::WRITE, has!(prot, UCP_MEM_MAP_PROT_REMOTE_WRITE));
    rights.set(Rights::ATOMIC, rights == Rights::READ | Rights::WRITE);
    rights
}

/// # Safety
/// The memory at `address` is the caller's: to lend if it is registered, to lose if it is replaced.
unsafe fn map(
    context: &ucp::Context,
    address: *mut c_void,
    length: usize,
    flags: c_uint,
    options: RegionOptions,
) -> Result<ucp::Region> {
    let allocates = has!(flags, UCP_MEM_MAP_ALLOCATE);
    let made = match (allocates, has!(flags, UCP_MEM_MAP_FIXED)) {
        (false, true) => return Err(invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE")),
        (true, true) if address.is_null() || !address.addr().is_multiple_of(page_size()) => {
            return Err(invalid("UCP_MEM_MAP_FIXED needs a page-aligned address"));
        }
        // SAFETY: there is no byte to lend.
        _ if length == 0 => unsafe { context.register_raw(address.cast(), 0, options) },
        // SAFETY: the caller gives these pages up; OpenSHMEM reserves its heap's place first.
        (true, true) => unsafe { raw::allocate_over(context, address.addr(), length, options) },
        (true, false) if address.addr() < page_size() => context.allocate_with(length, options),
        (true, false) => context
            .allocate_with(length, options.at(address.addr() & !(page_size() - 1)))
            .or_else(|_| context.allocate_with(length, options)),
        (false, false) if address.is_null() || address.addr().checked_add(length).is_none() => {
            return Err(invalid(
                "a region needs a valid address or UCP_MEM_MAP_ALLOCATE",
            ));
        }
        // SAFETY: the caller lends the memory until it unmaps the region.
        (false, false) => unsafe { context.register_raw(address.cast(), length, options) },
    };
    made.map_err(report)
}

/// Says whether the kernel has taken advice about the pages of a range. It is only a hint.
///
/// # Safety
/// The advice changes no byte.
unsafe fn advise(address: *mut c_void, length: usize, advice: c_int) -> bool {
    let lead = address.addr() % page_size();
    // SAFETY: the caller's promise, and the kernel checks the range.
    unsafe { libc::madvise(address.wrapping_byte_sub(lead), lead + length, advice) == 0 }
}

/// Makes a region of the caller's memory, or allocates one. It serves every worker of the context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: the context is live, `params` has the fields that it names, and they name the
    // caller's memory.
    status(|| unsafe {
        not_null!(params, memh_p);
        let context = object(context)?;
        let exported = given!(
            params.exported_memh_buffer,
            UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER
        );
        if exported.is_some_and(|buffer| !buffer.is_null()) {
            return Err(unsupported("importing another process's region"));
        }
        let length = required!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH);
        let address = given!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        let flags = given!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        match given!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE) {
            // OpenSHMEM asks for an adapter's memory by a number that once meant unknown.
            Some(wanted) if has!(flags, UCP_MEM_MAP_ALLOCATE) => {
                check_type(wanted, &[context.minor_version, UCP_API_MINOR])?
            }
            stated => stated.map_or(Ok(()), check_host)?,
        }
        let prot = given!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT);
        let options = RegionOptions::default().rights(prot.map_or(Rights::all(), rights));
        let region = map(&context.core, address, length, flags, options)?;
        if has!(flags, UCP_MEM_MAP_LOCK) {
            let (start, len) = (region.as_ptr().cast(), region.len());
            _ = advise(start, len, libc::MADV_POPULATE_WRITE)
                || advise(start, len, libc::MADV_POPULATE_READ);
        }
        *memh_p = Box::into_raw(Box::new(Region(region)));
        Ok(())
    })
}

/// Ends every peer's access to a region, and frees its memory if the library allocated it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    status(|| {
        not_null!(context, memh);
        // SAFETY: it came from `ucp_mem_map`, and the caller gives it up.
        drop(unsafe { Box::from_raw(memh) });
        Ok(())
    })
}

/// Reports where a region is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    // SAFETY: the region is live, and `attr` has the fields that it names.
    status(|| unsafe {
        not_null!(attr);
        let region = &object(memh)?.0;
        answer! {
            attr.address, UCP_MEM_ATTR_FIELD_ADDRESS, region.as_ptr().cast();
            attr.length, UCP_MEM_ATTR_FIELD_LENGTH, region.len();
            attr.mem_type, UCP_MEM_ATTR_FIELD_MEM_TYPE, UCS_MEMORY_TYPE_HOST;
        }
        Ok(())
    })
}

/// Passes advice about a part of a region on to the kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_advise(
    context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    // SAFETY: the region is live, `params` has the fields that it names, and neither advice
    // changes a byte.
    status(|| unsafe {
        not_null!(context, params);
        let region = &object(memh)?.0;
        let address = required!(params.address, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS);
        let length = required!(params.length, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH);
        let advice = number(required!(params.advice, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE));
        let advice = [libc::MADV_NORMAL, libc::MADV_WILLNEED]
            .get(advice as usize)
            .ok_or_else(|| invalid("no such advice"))?;
        let offset = address.addr().checked_sub(region.as_ptr().addr());
        let end = offset.and_then(|offset| offset.checked_add(length));
        if end.is_none_or(|end| end > region.len()) {
            return Err(invalid("the advice reaches outside its region"));
        }
        advise(address, length, *advice);
        Ok(())
    })
}

fn describe_trial(context: &ucp::Context, spec: &str) -> String {
    let (size, kind) = spec.split_once(',').unwrap_or((spec, "host"));
    let region = match kind {
        "host" => parse_size(size).and_then(|size| context.allocate(size)),
        _ => Err(error!(Unsupported, "rucx does not support {kind} memory")),
    };
    match region.map(|region| (region.len(), region.key().len())) {
        Ok((len, key)) => format!(
            "#\n# rucx region of {len} bytes in a shared file, with a key of {key} bytes\n#\n"
        ),
        Err(why) => format!("# cannot allocate {spec}: {why}\n"),
    }
}

/// Allocates a region for a moment and describes it. `mem_spec` is a size such as `4m` or `4m,host`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_print_info(
    mem_spec: *const c_char,
    context: ucp_context_h,
    stream: *mut libc::FILE,
) {
    // SAFETY: the context is live, the stream is open and the text is a C string.
    enter(|| unsafe {
        let spec = string(mem_spec).unwrap_or_default();
        print(stream, &describe_trial(&object(context)?.core, &spec));
        Ok(())
    })
}

/// Makes the bytes that a peer gives to `ucp_ep_rkey_unpack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    // SAFETY: the region is live, `params` has the fields that it names, and the caller offers the
    // places.
    status(|| unsafe {
        not_null!(params, buffer_p, buffer_size_p);
        let flags = given!(params.flags, UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0);
        if has!(flags, UCP_MEMH_PACK_FLAG_EXPORT) {
            return Err(unsupported("exporting a region to an offload engine"));
        }
        (*buffer_p, *buffer_size_p) = blob::lend(&object(memh)?.0.key())?;
        Ok(())
    })
}

/// Frees what `ucp_memh_pack` made.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    _params: *const ucp_memh_buffer_release_params_t,
) {
    // SAFETY: it was lent, and the caller gives it up.
    unsafe { blob::take_back(buffer) }
}

/// Deprecated: `ucp_memh_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_pack(
    _context: ucp_context_h,
    memh: ucp_mem_h,
    rkey_buffer_p: *mut *mut c_void,
    size_p: *mut usize,
) -> ucs_status_t {
    let params = ucp_memh_pack_params {
        field_mask: 0,
        flags: 0,
    };
    // SAFETY: the same contract.
    unsafe { ucp_memh_pack(memh, &params, rkey_buffer_p, size_p) }
}

/// Deprecated: `ucp_memh_buffer_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_buffer_release(rkey_buffer: *mut c_void) {
    // SAFETY: it was lent, and the caller gives it up.
    unsafe { blob::take_back(rkey_buffer) }
}
