//! The parameters that every operation takes, and the callbacks that end one.

use super::*;
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

/// Prepares the caller's part of a new request.
pub type ucp_request_init_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;
/// Undoes that preparation.
pub type ucp_request_cleanup_callback_t = Option<unsafe extern "C" fn(request: *mut c_void)>;

/// Ends a send, put, get, atomic, flush or close.
pub type ucp_send_nbx_callback_t = Option<
    unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, user_data: *mut c_void),
>;
/// Ends a tagged receive.
pub type ucp_tag_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        tag_info: *const ucp_tag_recv_info_t,
        user_data: *mut c_void,
    ),
>;
/// Ends a stream receive of `length` bytes.
pub type ucp_stream_recv_nbx_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        length: usize,
        user_data: *mut c_void,
    ),
>;
/// Ends the receive of an active message's data.
pub type ucp_am_recv_data_nbx_callback_t = ucp_stream_recv_nbx_callback_t;

/// Ends a deprecated send, put, get, atomic or flush.
pub type ucp_send_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t)>;
/// Ends a deprecated tagged receive.
pub type ucp_tag_recv_callback_t = Option<
    unsafe extern "C" fn(
        request: *mut c_void,
        status: ucs_status_t,
        info: *mut ucp_tag_recv_info_t,
    ),
>;
/// Ends a deprecated stream receive.
pub type ucp_stream_recv_callback_t =
    Option<unsafe extern "C" fn(request: *mut c_void, status: ucs_status_t, length: usize)>;

/// The fields of `ucp_request_param_t`, and the flags of any operation.
#[repr(C)]
pub enum ucp_op_attr {
    /// `request`.
    UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
    /// `cb`.
    UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
    /// `user_data`.
    UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
    /// `datatype`.
    UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
    /// `flags`.
    UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
    /// `reply_buffer`.
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
    /// `memory_type`.
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
    /// `recv_info`.
    UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
    /// `memh`.
    UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
    /// `remote_datatype`.
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
    /// `remote`.
    UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
    /// `remote_count`.
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
    /// Return a request even if the operation is done; its callback has then run already.
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
    /// A send below `UCX_RNDV_SEND_NBR_THRESH` does not wait for its receive.
    UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
    /// Do it now, or start nothing and return `UCS_ERR_NO_RESOURCE`.
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    /// More operations follow. Ignored.
    UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19,
}
/// A bit of `op_attr_mask`.
pub type ucp_op_attr_t = ucp_op_attr;

/// The callback of an operation, by its kind.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_param_cb {
    /// For all but receives.
    pub send: ucp_send_nbx_callback_t,
    /// For a tagged receive.
    pub recv: ucp_tag_recv_nbx_callback_t,
    /// For a stream receive.
    pub recv_stream: ucp_stream_recv_nbx_callback_t,
    /// For an active message's data.
    pub recv_am: ucp_am_recv_data_nbx_callback_t,
}

/// Where a receive that is done at once says what it got.
#[repr(C)]
#[derive(Clone, Copy)]
pub union ucp_request_param_recv_info {
    /// For an active message's data.
    pub length: *mut usize,
    /// For a tagged receive.
    pub tag_info: *mut ucp_tag_recv_info_t,
}

/// What the `_nbx` calls take.
#[repr(C)]
pub struct ucp_request_param {
    /// Bits of `ucp_op_attr_t`.
    pub op_attr_mask: u32,
    /// The flags of this kind of operation.
    pub flags: u32,
    /// A request of the caller's own: the end of the bytes that `ucp_context_query` asks for.
    pub request: *mut c_void,
    /// Runs when the operation ends, unless the call returned null or an error.
    pub cb: ucp_request_param_cb,
    /// The buffer's layout; by default bytes.
    pub datatype: ucp_datatype_t,
    /// The callback's last argument.
    pub user_data: *mut c_void,
    /// Where an atomic stores the old word.
    pub reply_buffer: *mut c_void,
    /// Host or unknown.
    pub memory_type: MaybeUninit<ucs_memory_type_t>,
    /// Where a receive that is done at once says what it got.
    pub recv_info: ucp_request_param_recv_info,
    /// The region that holds the buffer. Ignored: RDMA lanes find it by the address.
    pub memh: ucp_mem_h,
    /// `ucp_dt_make_sgl()`, for a put with a list of targets.
    pub remote_datatype: ucp_datatype_t,
    /// That list, a `ucp_dt_remote_sgl_t`.
    pub remote: *const c_void,
    /// Its number of entries, which must be that of the sources.
    pub remote_count: usize,
}
/// The parameters of an operation.
pub type ucp_request_param_t = ucp_request_param;

/// The fields of `ucp_request_attr_t`.
#[repr(C)]
pub enum ucp_request_attr_field {
    /// `debug_string`.
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
    /// `debug_string_size`, which is an input.
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
    /// `status`.
    UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
    /// `mem_type`.
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3,
}
/// A field of a request's facts.
pub type ucp_req_attr_field = ucp_request_attr_field;

/// What `ucp_request_query` reports.
#[repr(C)]
pub struct ucp_request_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// The caller's buffer for a description.
    pub debug_string: *mut c_char,
    /// Its size. Required with it.
    pub debug_string_size: usize,
    /// As from `ucp_request_check_status`.
    pub status: ucs_status_t,
    /// Always host.
    pub mem_type: ucs_memory_type_t,
}
/// Facts about a request.
pub type ucp_request_attr_t = ucp_request_attr;
