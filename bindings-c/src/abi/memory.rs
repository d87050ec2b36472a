//! Regions, keys and atomics.

use super::*;
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;

/// A region: memory that peers may access.
pub type ucp_mem_h = *mut crate::region::Region;
/// A key to a peer's region.
pub type ucp_rkey_h = *mut crate::key::Key;

/// The fields of `ucp_mem_map_params_t`.
#[repr(C)]
pub enum ucp_mem_map_params_field {
    /// `address`.
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
    /// `length`.
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
    /// `flags`.
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
    /// `prot`.
    UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
    /// `memory_type`.
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
    /// `exported_memh_buffer`.
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5,
}

/// How to map a region.
#[repr(C)]
pub enum ucp_mem_map_flags {
    /// Pages may be brought in later. Ignored.
    UCP_MEM_MAP_NONBLOCK = 1 << 0,
    /// The library allocates the memory. Peers on this host then access it directly.
    UCP_MEM_MAP_ALLOCATE = 1 << 1,
    /// It allocates exactly at `address`, which is page-aligned, in place of what is there.
    UCP_MEM_MAP_FIXED = 1 << 2,
    /// Keys should compare equal across processes. Ignored: each key names one region.
    UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
    /// Its pages are brought in now. RDMA lanes pin them in any case.
    UCP_MEM_MAP_LOCK = 1 << 4,
}

/// Who may do what to a region.
#[repr(C)]
pub enum ucp_mem_map_prot {
    /// This process reads it.
    UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
    /// This process writes it.
    UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
    /// Peers get from it.
    UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
    /// Peers put into it. Atomics need both remote rights.
    UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
}

/// What `ucp_mem_map` takes.
#[repr(C)]
pub struct ucp_mem_map_params {
    /// The fields given.
    pub field_mask: u64,
    /// The caller's memory, or where to allocate if that is free.
    pub address: *mut c_void,
    /// The size in bytes. Required.
    pub length: usize,
    /// Bits of `ucp_mem_map_flags`.
    pub flags: c_uint,
    /// Bits of `ucp_mem_map_prot`; by default all.
    pub prot: c_uint,
    /// Host or unknown.
    pub memory_type: MaybeUninit<ucs_memory_type_t>,
    /// Another process's exported region. Unsupported unless null.
    pub exported_memh_buffer: *const c_void,
}
/// The parameters of a region.
pub type ucp_mem_map_params_t = ucp_mem_map_params;

/// The fields of `ucp_mem_attr_t`.
#[repr(C)]
pub enum ucp_mem_attr_field {
    /// `address`.
    UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
    /// `length`.
    UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
    /// `mem_type`.
    UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2,
}

/// What `ucp_mem_query` reports.
#[repr(C)]
pub struct ucp_mem_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// The first byte.
    pub address: *mut c_void,
    /// The size in bytes.
    pub length: usize,
    /// Always host.
    pub mem_type: ucs_memory_type_t,
}
/// Facts about a region.
pub type ucp_mem_attr_t = ucp_mem_attr;

/// How memory is about to be used.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum ucp_mem_advice {
    /// In no special way.
    UCP_MADV_NORMAL = 0,
    /// Soon.
    UCP_MADV_WILLNEED = 1,
}
/// Advice about memory.
pub type ucp_mem_advice_t = ucp_mem_advice;

/// The fields of `ucp_mem_advise_params_t`.
#[repr(C)]
pub enum ucp_mem_advise_params_field {
    /// `address`.
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
    /// `length`.
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
    /// `advice`.
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2,
}

/// What `ucp_mem_advise` takes. Every field is required.
#[repr(C)]
pub struct ucp_mem_advise_params {
    /// The fields given.
    pub field_mask: u64,
    /// The start of a range within the region.
    pub address: *mut c_void,
    /// Its size in bytes.
    pub length: usize,
    /// How it will be used.
    pub advice: MaybeUninit<ucp_mem_advice_t>,
}
/// Advice about a range.
pub type ucp_mem_advise_params_t = ucp_mem_advise_params;

/// The fields of `ucp_memh_pack_params_t`.
#[repr(C)]
pub enum ucp_memh_pack_params_field {
    /// `flags`.
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0,
}

/// What to pack instead of a key.
#[repr(C)]
pub enum ucp_memh_pack_flags {
    /// The region itself, for an offload engine. Unsupported.
    UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0,
}

/// What `ucp_memh_pack` takes.
#[repr(C)]
pub struct ucp_memh_pack_params {
    /// The fields given.
    pub field_mask: u64,
    /// Bits of `ucp_memh_pack_flags`.
    pub flags: u64,
}
/// The parameters of a packing.
pub type ucp_memh_pack_params_t = ucp_memh_pack_params;

/// What `ucp_memh_buffer_release` takes.
#[repr(C)]
pub struct ucp_memh_buffer_release_params {
    /// The fields given: there are none yet.
    pub field_mask: u64,
}
/// The parameters of a release.
pub type ucp_memh_buffer_release_params_t = ucp_memh_buffer_release_params;

/// What `ucp_rkey_compare` takes.
#[repr(C)]
pub struct ucp_rkey_compare_params {
    /// The fields given: it must be 0.
    pub field_mask: u64,
}
/// The parameters of a comparison.
pub type ucp_rkey_compare_params_t = ucp_rkey_compare_params;

/// What `ucp_atomic_op_nbx` does to the remote word.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum ucp_atomic_op {
    /// Adds the operand.
    UCP_ATOMIC_OP_ADD,
    /// Stores the operand.
    UCP_ATOMIC_OP_SWAP,
    /// Stores what the reply buffer holds, if the word equals the operand.
    UCP_ATOMIC_OP_CSWAP,
    /// Bitwise and.
    UCP_ATOMIC_OP_AND,
    /// Bitwise or.
    UCP_ATOMIC_OP_OR,
    /// Bitwise exclusive or.
    UCP_ATOMIC_OP_XOR,
    /// The number of operations.
    UCP_ATOMIC_OP_LAST,
}
/// An atomic operation.
pub type ucp_atomic_op_t = ucp_atomic_op;

/// What `ucp_atomic_post` does to the remote word.
#[repr(C)]
pub enum ucp_atomic_post_op {
    /// Adds.
    UCP_ATOMIC_POST_OP_ADD,
    /// Bitwise and.
    UCP_ATOMIC_POST_OP_AND,
    /// Bitwise or.
    UCP_ATOMIC_POST_OP_OR,
    /// Bitwise exclusive or.
    UCP_ATOMIC_POST_OP_XOR,
    /// The number of operations.
    UCP_ATOMIC_POST_OP_LAST,
}
/// An atomic operation with no result.
pub type ucp_atomic_post_op_t = ucp_atomic_post_op;

/// What `ucp_atomic_fetch_nb` does to the remote word.
#[repr(C)]
pub enum ucp_atomic_fetch_op {
    /// Adds.
    UCP_ATOMIC_FETCH_OP_FADD,
    /// Stores the value.
    UCP_ATOMIC_FETCH_OP_SWAP,
    /// Stores what the result holds, if the word equals the value.
    UCP_ATOMIC_FETCH_OP_CSWAP,
    /// Bitwise and.
    UCP_ATOMIC_FETCH_OP_FAND,
    /// Bitwise or.
    UCP_ATOMIC_FETCH_OP_FOR,
    /// Bitwise exclusive or.
    UCP_ATOMIC_FETCH_OP_FXOR,
    /// The number of operations.
    UCP_ATOMIC_FETCH_OP_LAST,
}
/// An atomic operation that returns the old word.
pub type ucp_atomic_fetch_op_t = ucp_atomic_fetch_op;
