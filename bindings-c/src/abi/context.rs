//! The library, its settings and its contexts.

use super::*;
use std::ffi::{c_char, c_int};

/// The major version of the API.
pub const UCP_API_MAJOR: u32 = 1;
/// The minor version of the API.
pub const UCP_API_MINOR: u32 = 22;
/// The size of a name, with its terminating zero.
pub const UCP_ENTITY_NAME_MAX: usize = 32;

/// Settings, from `ucp_config_read`.
pub type ucp_config_t = crate::config::Config;
/// A context: the devices and regions that its workers share.
pub type ucp_context_h = *mut crate::context::Context;

/// The fields of `ucp_lib_attr_t`.
#[repr(C)]
pub enum ucp_lib_attr_field {
    /// `max_thread_level`.
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0,
}

/// What `ucp_lib_query` reports.
#[repr(C)]
pub struct ucp_lib_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// The freest thread mode that a worker can have.
    pub max_thread_level: ucs_thread_mode_t,
}
/// Facts about the library.
pub type ucp_lib_attr_t = ucp_lib_attr;

/// What a program means to use. Every feature for host memory is on, whether named or not.
#[repr(C)]
pub enum ucp_feature {
    /// Tagged messages.
    UCP_FEATURE_TAG = 1 << 0,
    /// Put and get.
    UCP_FEATURE_RMA = 1 << 1,
    /// 32-bit atomics.
    UCP_FEATURE_AMO32 = 1 << 2,
    /// 64-bit atomics.
    UCP_FEATURE_AMO64 = 1 << 3,
    /// Sleeping until an event.
    UCP_FEATURE_WAKEUP = 1 << 4,
    /// Streams.
    UCP_FEATURE_STREAM = 1 << 5,
    /// Active messages.
    UCP_FEATURE_AM = 1 << 6,
    /// Regions lent to an offload engine. Accepted; exporting a region is unsupported.
    UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
    /// Calls from GPU kernels. Accepted; the `ucp_device_` calls are unsupported.
    UCP_FEATURE_DEVICE = 1 << 8,
}

/// The fields of `ucp_params_t`.
#[repr(C)]
pub enum ucp_params_field {
    /// `features`.
    UCP_PARAM_FIELD_FEATURES = 1 << 0,
    /// `request_size`.
    UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
    /// `request_init`.
    UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
    /// `request_cleanup`.
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
    /// `tag_sender_mask`.
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
    /// `mt_workers_shared`.
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
    /// `estimated_num_eps`.
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
    /// `estimated_num_ppn`.
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
    /// `name`.
    UCP_PARAM_FIELD_NAME = 1 << 8,
    /// `node_local_id`.
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9,
}

/// What `ucp_init` takes.
#[repr(C)]
pub struct ucp_params {
    /// The fields given.
    pub field_mask: u64,
    /// Bits of `ucp_feature`. Required.
    pub features: u64,
    /// The bytes of each request that belong to the caller. They start at the request's address.
    pub request_size: usize,
    /// Prepares those bytes when a request is first made. Reuse leaves them as they are.
    pub request_init: ucp_request_init_callback_t,
    /// Undoes `request_init` when a request's memory is given back.
    pub request_cleanup: ucp_request_cleanup_callback_t,
    /// The bits of a tag that name its sender. Ignored.
    pub tag_sender_mask: u64,
    /// Whether several threads use the context. They always may.
    pub mt_workers_shared: c_int,
    /// The expected number of endpoints. Ignored.
    pub estimated_num_eps: usize,
    /// The expected number of processes on a host. Ignored.
    pub estimated_num_ppn: usize,
    /// A name for queries and listings.
    pub name: *const c_char,
    /// This process's number on its host, unless `UCX_NODE_LOCAL_ID` gives one.
    pub node_local_id: usize,
}
/// The parameters of a context.
pub type ucp_params_t = ucp_params;

/// The fields of `ucp_context_attr_t`.
#[repr(C)]
pub enum ucp_context_attr_field {
    /// `request_size`.
    UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
    /// `thread_mode`.
    UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
    /// `memory_types`.
    UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
    /// `name`.
    UCP_ATTR_FIELD_NAME = 1 << 3,
    /// `device_counter_size`.
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4,
}

/// What `ucp_context_query` reports.
#[repr(C)]
pub struct ucp_context_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// The bytes that the library needs in front of a request that the caller allocates.
    pub request_size: usize,
    /// Which threads may call the context.
    pub thread_mode: ucs_thread_mode_t,
    /// One bit for each memory type that works.
    pub memory_types: u64,
    /// The context's name.
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// The size of a counter for GPU kernels: 0.
    pub device_counter_size: usize,
}
/// Facts about a context.
pub type ucp_context_attr_t = ucp_context_attr;
