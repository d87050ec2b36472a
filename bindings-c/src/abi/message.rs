//! Tagged messages, active messages and streams.

use super::*;
use std::ffi::{c_uint, c_void};
use std::mem::MaybeUninit;

/// A message's tag, or a mask of the bits that must match.
pub type ucp_tag_t = u64;

/// A message that a probe found.
pub struct ucp_recv_desc;
/// A probed message. One that the probe removed must go to `ucp_tag_msg_recv_nbx`.
pub type ucp_tag_message_h = *mut ucp_recv_desc;

/// What a receive or probe matched.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct ucp_tag_recv_info {
    /// The tag as sent.
    pub sender_tag: ucp_tag_t,
    /// The bytes sent, even if the buffer held fewer.
    pub length: usize,
}
/// A message's tag and length.
pub type ucp_tag_recv_info_t = ucp_tag_recv_info;

/// The flags of an active-message handler.
#[repr(C)]
pub enum ucp_am_cb_flags {
    /// Each message comes whole. It always does.
    UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
    /// The handler may keep the data of every eager message.
    UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1,
}

/// The flags of `ucp_am_send_nbx`.
#[repr(C)]
pub enum ucp_send_am_flags {
    /// Give the handler an endpoint on which to answer.
    UCP_AM_SEND_FLAG_REPLY = 1 << 0,
    /// The data travels at once.
    UCP_AM_SEND_FLAG_EAGER = 1 << 1,
    /// The data waits until the receiver names a buffer.
    UCP_AM_SEND_FLAG_RNDV = 1 << 2,
    /// The header is free again when the call returns.
    UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
}

/// What a deprecated handler is told.
#[repr(C)]
pub enum ucp_cb_param_flags {
    /// It may keep the data by returning `UCS_INPROGRESS`.
    UCP_CB_PARAM_FLAG_DATA = 1 << 0,
}

/// What a handler is told.
#[repr(C)]
pub enum ucp_am_recv_attr {
    /// `reply_ep` is set.
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
    /// Returning `UCS_INPROGRESS` keeps the data, until `ucp_am_data_release`. A message of a few
    /// bytes has this only if its handler was set with `UCP_AM_FLAG_PERSISTENT_DATA`.
    UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
    /// `data` is only a descriptor for `ucp_am_recv_data_nbx`. `UCS_INPROGRESS` keeps it.
    UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
}
/// A fact about an active message.
pub type ucp_am_recv_attr_t = ucp_am_recv_attr;

/// What comes with an active message.
#[repr(C)]
pub struct ucp_am_recv_param {
    /// Bits of `ucp_am_recv_attr_t`.
    pub recv_attr: u64,
    /// The endpoint to the sender. It lasts until it is closed or the worker is destroyed.
    pub reply_ep: ucp_ep_h,
}
/// An active message's details.
pub type ucp_am_recv_param_t = ucp_am_recv_param;

/// Given an active message. The header is valid only during the call. An error that it returns for a
/// rendezvous is what the send ends with.
pub type ucp_am_recv_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        header: *const c_void,
        header_length: usize,
        data: *mut c_void,
        length: usize,
        param: *const ucp_am_recv_param_t,
    ) -> MaybeUninit<ucs_status_t>,
>;

/// Given an active message that has no header. Deprecated.
pub type ucp_am_callback_t = Option<
    unsafe extern "C" fn(
        arg: *mut c_void,
        data: *mut c_void,
        length: usize,
        reply_ep: ucp_ep_h,
        flags: c_uint,
    ) -> MaybeUninit<ucs_status_t>,
>;

/// The fields of `ucp_am_handler_param_t`.
#[repr(C)]
pub enum ucp_am_handler_param_field {
    /// `id`.
    UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
    /// `flags`.
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
    /// `cb`.
    UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
    /// `arg`.
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3,
}

/// What `ucp_worker_set_am_recv_handler` takes.
#[repr(C)]
pub struct ucp_am_handler_param {
    /// The fields given.
    pub field_mask: u64,
    /// The messages to handle, from 0 to 65,535. Required.
    pub id: c_uint,
    /// Bits of `ucp_am_cb_flags`.
    pub flags: u32,
    /// The handler, or null to remove it. Required.
    pub cb: ucp_am_recv_callback_t,
    /// Its first argument.
    pub arg: *mut c_void,
}
/// The parameters of a handler.
pub type ucp_am_handler_param_t = ucp_am_handler_param;

/// The flags of `ucp_stream_recv_nbx`.
#[repr(C)]
pub enum ucp_stream_recv_flags {
    /// Complete only when the buffer is full.
    UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0,
}
/// A flag of a stream receive.
pub type ucp_stream_recv_flags_t = ucp_stream_recv_flags;

/// An endpoint that has stream data to read.
#[repr(C)]
pub struct ucp_stream_poll_ep {
    /// The endpoint.
    pub ep: ucp_ep_h,
    /// Its `user_data`.
    pub user_data: *mut c_void,
    /// Always 0.
    pub flags: c_uint,
    /// Unused.
    pub reserved: [u8; 16],
}
/// A result of `ucp_stream_worker_poll`.
pub type ucp_stream_poll_ep_t = ucp_stream_poll_ep;
