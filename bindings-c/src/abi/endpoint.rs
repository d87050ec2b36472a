//! Endpoints, and the listeners that make them from socket addresses.

use super::*;
use std::ffi::{c_char, c_uint, c_void};
use std::mem::MaybeUninit;

/// An endpoint: a worker's ordered channel to one peer.
pub type ucp_ep_h = *mut crate::endpoint::Endpoint;
/// A listener on a socket address.
pub type ucp_listener_h = *mut crate::listener::Listener;
/// A client that waits to be accepted by `ucp_ep_create` or refused by `ucp_listener_reject`.
pub type ucp_conn_request_h = *mut crate::listener::ConnectionRequest;

/// The handling of failures that an endpoint asks for. rucx reports them in every mode.
#[repr(C)]
pub enum ucp_err_handling_mode {
    /// None is asked for.
    UCP_ERR_HANDLING_MODE_NONE,
    /// Requests must end when the peer fails.
    UCP_ERR_HANDLING_MODE_PEER,
    /// The same in rucx, which does not move a connection to another lane.
    UCP_ERR_HANDLING_MODE_FAILOVER,
}
/// A way to handle failures.
pub type ucp_err_handling_mode_t = ucp_err_handling_mode;

/// Told, once, that an endpoint failed. The endpoint must still be closed.
pub type ucp_err_handler_cb_t =
    Option<unsafe extern "C" fn(arg: *mut c_void, ep: ucp_ep_h, status: ucs_status_t)>;

/// Whom to tell that an endpoint failed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_err_handler {
    /// The function.
    pub cb: ucp_err_handler_cb_t,
    /// Its first argument. It is also the endpoint's `user_data`.
    pub arg: *mut c_void,
}
/// An endpoint's error handler.
pub type ucp_err_handler_t = ucp_err_handler;

/// The fields of `ucp_ep_params_t`.
#[repr(C)]
pub enum ucp_ep_params_field {
    /// `address`.
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
    /// `err_mode`.
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
    /// `err_handler`.
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
    /// `user_data`.
    UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
    /// `sockaddr`.
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
    /// `flags`.
    UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
    /// `conn_request`.
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
    /// `name`.
    UCP_EP_PARAM_FIELD_NAME = 1 << 7,
    /// `local_sockaddr`.
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8,
}

/// The flags of an endpoint.
#[repr(C)]
pub enum ucp_ep_params_flags_field {
    /// Connect to the listener at `sockaddr`.
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
    /// Pair an endpoint to its own worker with the next such endpoint, not with itself.
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
    /// Show the worker's `client_id` to the listener.
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2,
}

/// What `ucp_ep_create` takes. One of `address`, `sockaddr` and `conn_request` names the peer.
#[repr(C)]
pub struct ucp_ep_params {
    /// The fields given.
    pub field_mask: u64,
    /// A worker's address.
    pub address: *const ucp_address_t,
    /// Ignored: failures are always handled.
    pub err_mode: MaybeUninit<ucp_err_handling_mode_t>,
    /// Whom to tell of a failure.
    pub err_handler: ucp_err_handler_t,
    /// A pointer that queries and `ucp_stream_worker_poll` give back.
    pub user_data: *mut c_void,
    /// Bits of `ucp_ep_params_flags_field`.
    pub flags: c_uint,
    /// A listener's address.
    pub sockaddr: ucs_sock_addr_t,
    /// A client to accept. The call uses the handle up, even if it fails.
    pub conn_request: ucp_conn_request_h,
    /// A name for queries and listings.
    pub name: *const c_char,
    /// The address from which to dial the listener.
    pub local_sockaddr: ucs_sock_addr_t,
}
/// The parameters of an endpoint.
pub type ucp_ep_params_t = ucp_ep_params;

/// The flags of `ucp_ep_close_nbx`.
#[repr(C)]
pub enum ucp_ep_close_flags {
    /// Cancel what is outstanding instead of waiting for it.
    UCP_EP_CLOSE_FLAG_FORCE = 1 << 0,
}
/// A flag of a close.
pub type ucp_ep_close_flags_t = ucp_ep_close_flags;

/// The modes of `ucp_ep_close_nb`.
#[repr(C)]
pub enum ucp_ep_close_mode {
    /// Cancel what is outstanding.
    UCP_EP_CLOSE_MODE_FORCE = 0,
    /// Wait for what is outstanding.
    UCP_EP_CLOSE_MODE_FLUSH = 1,
}

/// One lane of an endpoint. The texts last as long as the endpoint.
#[repr(C)]
pub struct ucp_transport_entry {
    /// The lane, such as `shm`.
    pub transport_name: *const c_char,
    /// Its device.
    pub device_name: *const c_char,
}
/// A lane and its device.
pub type ucp_transport_entry_t = ucp_transport_entry;

/// The caller's array for an endpoint's lanes.
#[repr(C)]
pub struct ucp_transports {
    /// The array.
    pub entries: *mut ucp_transport_entry_t,
    /// Its capacity before the call, and the number filled after.
    pub num_entries: c_uint,
    /// The caller's `sizeof(ucp_transport_entry_t)`.
    pub entry_size: usize,
}
/// A list of lanes.
pub type ucp_transports_t = ucp_transports;

/// The fields of `ucp_ep_attr_t`.
#[repr(C)]
pub enum ucp_ep_attr_field {
    /// `name`.
    UCP_EP_ATTR_FIELD_NAME = 1 << 0,
    /// `local_sockaddr`.
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
    /// `remote_sockaddr`.
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
    /// `transports`.
    UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    /// `user_data`.
    UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4,
}

/// What `ucp_ep_query` reports.
#[repr(C)]
pub struct ucp_ep_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// The endpoint's name.
    pub name: [c_char; UCP_ENTITY_NAME_MAX],
    /// This side's socket address, if the endpoint came through a listener.
    pub local_sockaddr: libc::sockaddr_storage,
    /// The other side's.
    pub remote_sockaddr: libc::sockaddr_storage,
    /// The lanes in use.
    pub transports: ucp_transports_t,
    /// What the endpoint was given as `user_data`.
    pub user_data: *mut c_void,
}
/// Facts about an endpoint.
pub type ucp_ep_attr_t = ucp_ep_attr;

/// The fields of `ucp_ep_evaluate_perf_param_t`.
#[repr(C)]
pub enum ucp_ep_perf_param_field {
    /// `message_size`.
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0,
}
/// A field of an estimate's question.
pub type ucp_ep_perf_param_field_t = ucp_ep_perf_param_field;

/// What `ucp_ep_evaluate_perf` takes.
#[repr(C)]
pub struct ucp_ep_evaluate_perf_param {
    /// The fields given.
    pub field_mask: u64,
    /// The size of a message in bytes. Required.
    pub message_size: usize,
}
/// An estimate's question.
pub type ucp_ep_evaluate_perf_param_t = ucp_ep_evaluate_perf_param;

/// The fields of `ucp_ep_evaluate_perf_attr_t`.
#[repr(C)]
pub enum ucp_ep_perf_attr_field {
    /// `estimated_time`.
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0,
}
/// A field of an estimate.
pub type ucp_ep_perf_attr_field_t = ucp_ep_perf_attr_field;

/// What `ucp_ep_evaluate_perf` reports.
#[repr(C)]
pub struct ucp_ep_evaluate_perf_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// The seconds that the message should take, by the lane's stated latency and bandwidth.
    pub estimated_time: f64,
}
/// An estimate.
pub type ucp_ep_evaluate_perf_attr_t = ucp_ep_evaluate_perf_attr;

/// Given the endpoint to a client that was accepted without asking. Deprecated.
pub type ucp_listener_accept_callback_t =
    Option<unsafe extern "C" fn(ep: ucp_ep_h, arg: *mut c_void)>;

/// Whom to give the endpoints of a listener that accepts everyone.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_accept_handler {
    /// The function.
    pub cb: ucp_listener_accept_callback_t,
    /// Its last argument.
    pub arg: *mut c_void,
}
/// A handler of accepted clients.
pub type ucp_listener_accept_handler_t = ucp_listener_accept_handler;

/// Given a client, to accept or refuse now or later.
pub type ucp_listener_conn_callback_t =
    Option<unsafe extern "C" fn(conn_request: ucp_conn_request_h, arg: *mut c_void)>;

/// Whom to ask about a listener's clients.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucp_listener_conn_handler {
    /// The function.
    pub cb: ucp_listener_conn_callback_t,
    /// Its last argument.
    pub arg: *mut c_void,
}
/// A handler of waiting clients.
pub type ucp_listener_conn_handler_t = ucp_listener_conn_handler;

/// The fields of `ucp_listener_params_t`.
#[repr(C)]
pub enum ucp_listener_params_field {
    /// `sockaddr`.
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
    /// `accept_handler`.
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
    /// `conn_handler`.
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2,
}

/// What `ucp_listener_create` takes: an address and one of the two handlers.
#[repr(C)]
pub struct ucp_listener_params {
    /// The fields given.
    pub field_mask: u64,
    /// Where to listen. Port 0 picks a free one.
    pub sockaddr: ucs_sock_addr_t,
    /// Accepts every client.
    pub accept_handler: ucp_listener_accept_handler_t,
    /// Decides about each client.
    pub conn_handler: ucp_listener_conn_handler_t,
}
/// The parameters of a listener.
pub type ucp_listener_params_t = ucp_listener_params;

/// The fields of `ucp_listener_attr_t`.
#[repr(C)]
pub enum ucp_listener_attr_field {
    /// `sockaddr`.
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0,
}

/// What `ucp_listener_query` reports.
#[repr(C)]
pub struct ucp_listener_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// Where it listens.
    pub sockaddr: libc::sockaddr_storage,
}
/// Facts about a listener.
pub type ucp_listener_attr_t = ucp_listener_attr;

/// The fields of `ucp_conn_request_attr_t`.
#[repr(C)]
pub enum ucp_conn_request_attr_field {
    /// `client_address`.
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
    /// `client_id`.
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1,
}

/// What `ucp_conn_request_query` reports.
#[repr(C)]
pub struct ucp_conn_request_attr {
    /// The fields wanted.
    pub field_mask: u64,
    /// Where the client dialled from.
    pub client_address: libc::sockaddr_storage,
    /// The number that it sent, or 0.
    pub client_id: u64,
}
/// Facts about a waiting client.
pub type ucp_conn_request_attr_t = ucp_conn_request_attr;
