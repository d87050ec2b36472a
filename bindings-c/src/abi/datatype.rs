//! The layouts that a buffer can have.

use super::*;
use std::ffi::c_void;
use std::mem::MaybeUninit;

/// How a buffer is laid out: from a `ucp_dt_make_` macro or `ucp_dt_create_generic`.
pub type ucp_datatype_t = u64;

/// The classes of datatype, which its low bits hold.
#[repr(C)]
pub enum ucp_dt_type {
    /// Elements that follow each other; the high bits hold their size.
    UCP_DATATYPE_CONTIG = 0,
    /// Reserved: no call makes one.
    UCP_DATATYPE_STRIDED = 1,
    /// An array of `ucp_dt_iov_t`.
    UCP_DATATYPE_IOV = 2,
    /// Not a class: the number of bits that hold the class.
    UCP_DATATYPE_SHIFT = 3,
    /// A `ucp_dt_local_sgl_t` or `ucp_dt_remote_sgl_t`, for `ucp_put_nbx`.
    UCP_DATATYPE_SGL = 4,
    /// Packed and unpacked by the caller's functions.
    UCP_DATATYPE_GENERIC = 7,
}

/// The bits of a datatype that hold its class.
pub const UCP_DATATYPE_CLASS_MASK: u64 = 7;

/// One piece of a scattered buffer.
#[repr(C)]
pub struct ucp_dt_iov {
    /// Its first byte.
    pub buffer: *mut c_void,
    /// Its size in bytes.
    pub length: usize,
}
/// A piece of a buffer.
pub type ucp_dt_iov_t = ucp_dt_iov;

/// The fields of `ucp_dt_local_sgl_t`.
#[repr(C)]
pub enum ucp_dt_local_sgl_field {
    /// `buffers`.
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
    /// `lengths`.
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
    /// `memhs`.
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
    /// `counts`.
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
    /// `strides`.
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
}

/// The sources of several puts, as arrays with an entry for each.
#[repr(C)]
pub struct ucp_dt_local_sgl {
    /// The fields given.
    pub field_mask: u64,
    /// Where each starts. Required.
    pub buffers: *const *mut c_void,
    /// The size of its blocks. Required.
    pub lengths: *const usize,
    /// The region that it lies in.
    pub memhs: *const ucp_mem_h,
    /// The number of its blocks; by default one. They land one after the other.
    pub counts: *const usize,
    /// The distance from the start of one block to the start of the next.
    pub strides: *const usize,
}
/// A list of sources.
pub type ucp_dt_local_sgl_t = ucp_dt_local_sgl;

/// The fields of `ucp_dt_remote_sgl_t`.
#[repr(C)]
pub enum ucp_dt_remote_sgl_field {
    /// `remote_addrs`.
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
    /// `lengths`.
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
    /// `rkeys`.
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
}

/// The targets of several puts, as arrays with an entry for each.
#[repr(C)]
pub struct ucp_dt_remote_sgl {
    /// The fields given.
    pub field_mask: u64,
    /// Where each starts. Required.
    pub remote_addrs: *const u64,
    /// Its size, which must be that of its source.
    pub lengths: *const usize,
    /// Its key. Required.
    pub rkeys: *const ucp_rkey_h,
}
/// A list of targets.
pub type ucp_dt_remote_sgl_t = ucp_dt_remote_sgl;

/// The functions of a generic datatype. They must not call the worker.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_generic_dt_ops {
    /// Makes the state for sending `count` elements.
    pub start_pack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *const c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    /// Makes the state for receiving `count` elements.
    pub start_unpack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *mut c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    /// The number of bytes that the elements pack into.
    pub packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    /// Writes packed bytes from `offset` on, and returns how many.
    pub pack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            dest: *mut c_void,
            max_length: usize,
        ) -> usize,
    >,
    /// Takes in the packed bytes at `offset`.
    pub unpack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            src: *const c_void,
            length: usize,
        ) -> MaybeUninit<ucs_status_t>,
    >,
    /// Frees the state. It runs once for each start.
    pub finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
}
/// A generic datatype's functions.
pub type ucp_generic_dt_ops_t = ucp_generic_dt_ops;

/// The fields of `ucp_datatype_attr_t`.
#[repr(C)]
pub enum ucp_datatype_attr_field {
    /// `packed_size`.
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
    /// `buffer`, which is an input.
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
    /// `count`, which is an input.
    UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
}

/// What `ucp_dt_query` takes and reports.
#[repr(C)]
pub struct ucp_datatype_attr {
    /// The fields given or wanted.
    pub field_mask: u64,
    /// The bytes that would travel.
    pub packed_size: usize,
    /// The buffer. Required unless the datatype is contiguous.
    pub buffer: *const c_void,
    /// The number of elements; by default one.
    pub count: usize,
}
/// Facts about a datatype.
pub type ucp_datatype_attr_t = ucp_datatype_attr;
