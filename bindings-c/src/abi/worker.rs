//! Workers, their addresses and their events.

use super::*;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::mem::MaybeUninit;

/// A worker: it owns endpoints and requests, and moves them on when asked to progress.
pub type ucp_worker_h = *mut crate::worker::Worker;

/// The bytes that tell a peer how to reach a worker. They may be copied anywhere.
pub struct ucp_address;
/// A worker's address.
pub type ucp_address_t = ucp_address;

/// The fields of `ucp_worker_params_t`.
#[repr(C)]
pub enum ucp_worker_params_field {
    /// `thread_mode`.
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
    /// `cpu_mask`.
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
    /// `events`.
    UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
    /// `user_data`.
    UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
    /// `event_fd`.
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
    /// `flags`.
    UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
    /// `name`.
    UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
    /// `am_alignment`.
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
    /// `client_id`.
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8,
}

/// The flags of a worker.
#[repr(C)]
pub enum ucp_worker_flags {
    /// Be silent about requests that were never freed. rucx always is.
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0,
}
/// A worker's flag.
pub type ucp_worker_flags_t = ucp_worker_flags;

/// What should wake a worker. Every kind of event does, whether named or not.
#[repr(C)]
pub enum ucp_wakeup_event_types {
    /// A put or get ended.
    UCP_WAKEUP_RMA = 1 << 0,
    /// An atomic ended.
    UCP_WAKEUP_AMO = 1 << 1,
    /// A tagged send ended.
    UCP_WAKEUP_TAG_SEND = 1 << 2,
    /// A tagged message arrived.
    UCP_WAKEUP_TAG_RECV = 1 << 3,
    /// Anything outgoing.
    UCP_WAKEUP_TX = 1 << 10,
    /// Anything incoming.
    UCP_WAKEUP_RX = 1 << 11,
    /// Join `event_fd` as an edge-triggered source.
    UCP_WAKEUP_EDGE = 1 << 16,
}
/// A kind of event.
pub type ucp_wakeup_event_t = ucp_wakeup_event_types;

/// What `ucp_worker_create` takes.
#[repr(C)]
pub struct ucp_worker_params {
    /// The fields given.
    pub field_mask: u64,
    /// Which threads will call the worker; by default one.
    pub thread_mode: MaybeUninit<ucs_thread_mode_t>,
    /// The CPUs near which to allocate. Ignored.
    pub cpu_mask: ucs_cpu_set_t,
    /// Bits of `ucp_wakeup_event_t`.
    pub events: c_uint,
    /// What `event_fd` reports in `data.ptr` for this worker.
    pub user_data: *mut c_void,
    /// An epoll set of the caller's, to which the worker adds its descriptor.
    pub event_fd: c_int,
    /// Bits of `ucp_worker_flags_t`. Ignored.
    pub flags: u64,
    /// A name for queries and listings.
    pub name: *const c_char,
    /// A power of two, or 0, that divides the address of the data that active-message handlers get.
    pub am_alignment: usize,
    /// A number that listeners see, if the endpoint is told to send it.
    pub client_id: u64,
}
/// The parameters of a worker.
pub type ucp_worker_params_t = ucp_worker_params;

/// The fields of `ucp_worker_attr_t`.
#[repr(C)]
pub enum ucp_worker_attr_field {
    /// `thread_mode`.
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
    /// `address` and `address_length`.
    UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
    /// `address_flags`, which is an input.
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
    /// `max_am_header`.
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
    /// `name`.
    UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
    /// `max_debug_string`.
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5,
}

/// Which address is wanted.
#[repr(C)]
pub enum ucp_worker_address_flags {
    /// One for peers on other hosts. rucx gives its one address, which serves those too.
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0,
}
/// An address's flag.
pub type ucp_worker_address_flags_t = ucp_worker_address_flags;

/// What `ucp_worker_query` reports.
#[repr(C)]
pub struct ucp_worker_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// Which threads may call the worker.
    pub thread_mode: ucs_thread_mode_t,
    /// Bits of `ucp_worker_address_flags_t`.
    pub address_flags: u32,
    /// The address, to be given back to `ucp_worker_release_address`.
    pub address: *mut ucp_address_t,
    /// Its size in bytes.
    pub address_length: usize,
    /// The longest header of an active message.
    pub max_am_header: usize,
    /// The worker's name.
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// A size that holds any text from `ucp_request_query`.
    pub max_debug_string: usize,
}
/// Facts about a worker.
pub type ucp_worker_attr_t = ucp_worker_attr;

/// The fields of `ucp_worker_address_attr_t`.
#[repr(C)]
pub enum ucp_worker_address_attr_field {
    /// `worker_uid`.
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0,
}

/// What `ucp_worker_address_query` reports.
#[repr(C)]
pub struct ucp_worker_address_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// A number that no other worker has.
    pub worker_uid: u64,
}
/// Facts about an address.
pub type ucp_worker_address_attr_t = ucp_worker_address_attr;
