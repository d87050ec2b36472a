//! Statuses, and the other `ucs_` types that the calls mention.

use std::ffi::{c_ulong, c_void};

/// The outcome of a call or a request. Errors are negative.
#[repr(i8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ucs_status_t {
    /// Done.
    UCS_OK = 0,
    /// Started, and not yet done.
    UCS_INPROGRESS = 1,
    /// Nothing has arrived.
    UCS_ERR_NO_MESSAGE = -1,
    /// There is no room now.
    UCS_ERR_NO_RESOURCE = -2,
    /// The system or a device failed.
    UCS_ERR_IO_ERROR = -3,
    /// Memory, locked memory or descriptors ran out.
    UCS_ERR_NO_MEMORY = -4,
    /// An argument is null, missing or makes no sense.
    UCS_ERR_INVALID_PARAM = -5,
    /// No lane leads to the peer.
    UCS_ERR_UNREACHABLE = -6,
    /// An address, key or frame is damaged or out of date.
    UCS_ERR_INVALID_ADDR = -7,
    /// Never returned by rucx.
    UCS_ERR_NOT_IMPLEMENTED = -8,
    /// The message was longer than the buffer.
    UCS_ERR_MESSAGE_TRUNCATED = -9,
    /// Never returned by rucx.
    UCS_ERR_NO_PROGRESS = -10,
    /// Never returned by rucx.
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    /// Never returned by rucx.
    UCS_ERR_NO_ELEM = -12,
    /// Never returned by rucx.
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    /// No usable device was found.
    UCS_ERR_NO_DEVICE = -14,
    /// The address is in use, or the worker has events to process.
    UCS_ERR_BUSY = -15,
    /// The request was cancelled, or its endpoint or worker was closed.
    UCS_ERR_CANCELED = -16,
    /// Never returned by rucx.
    UCS_ERR_SHMEM_SEGMENT = -17,
    /// Never returned by rucx.
    UCS_ERR_ALREADY_EXISTS = -18,
    /// The access reaches outside its region.
    UCS_ERR_OUT_OF_RANGE = -19,
    /// Never returned by rucx.
    UCS_ERR_TIMED_OUT = -20,
    /// Never returned by rucx.
    UCS_ERR_EXCEEDS_LIMIT = -21,
    /// This build, lane or device cannot do it.
    UCS_ERR_UNSUPPORTED = -22,
    /// The listener refused the connection, or the key does not allow the access.
    UCS_ERR_REJECTED = -23,
    /// Nobody listens at the socket address, or the endpoint has none.
    UCS_ERR_NOT_CONNECTED = -24,
    /// The peer died, left or closed its endpoint.
    UCS_ERR_CONNECTION_RESET = -25,
    /// The upper end of the link errors.
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    /// The lower end of the link errors.
    UCS_ERR_LAST_LINK_FAILURE = -59,
    /// The upper end of the endpoint errors.
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    /// The network to the peer went silent.
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    /// The lower end of the endpoint errors.
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
    /// Below every error.
    UCS_ERR_LAST = -100,
}

/// Null for done, a request for in progress, or an error. The `UCS_PTR_` macros tell which.
pub type ucs_status_ptr_t = *mut c_void;

/// Which threads may call a worker.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ucs_thread_mode {
    /// One thread.
    UCS_THREAD_MODE_SINGLE,
    /// Any thread, one at a time.
    UCS_THREAD_MODE_SERIALIZED,
    /// Any threads at once; the worker takes a lock.
    UCS_THREAD_MODE_MULTI,
    /// The number of modes.
    UCS_THREAD_MODE_LAST,
}
/// A thread mode.
pub type ucs_thread_mode_t = ucs_thread_mode;

/// Where a buffer lives. rucx handles host memory only.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum ucs_memory_type {
    /// Ordinary memory.
    UCS_MEMORY_TYPE_HOST,
    /// On an NVIDIA GPU.
    UCS_MEMORY_TYPE_CUDA,
    /// Migrated by CUDA.
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    /// On an AMD GPU.
    UCS_MEMORY_TYPE_ROCM,
    /// Migrated by ROCm.
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    /// On a network adapter.
    UCS_MEMORY_TYPE_RDMA,
    /// Pinned by Level Zero.
    UCS_MEMORY_TYPE_ZE_HOST,
    /// On an Intel GPU.
    UCS_MEMORY_TYPE_ZE_DEVICE,
    /// Migrated by Level Zero.
    UCS_MEMORY_TYPE_ZE_MANAGED,
    /// On a Gaudi accelerator.
    UCS_MEMORY_TYPE_GAUDI,
    /// The number of types. As `UCS_MEMORY_TYPE_UNKNOWN` it is taken for host memory.
    UCS_MEMORY_TYPE_LAST,
}
/// A memory type.
pub type ucs_memory_type_t = ucs_memory_type;

/// What `ucp_config_print` writes.
#[repr(C)]
pub enum ucs_config_print_flags {
    /// The settings.
    UCS_CONFIG_PRINT_CONFIG = 1 << 0,
    /// The title.
    UCS_CONFIG_PRINT_HEADER = 1 << 1,
    /// Each setting's meaning.
    UCS_CONFIG_PRINT_DOC = 1 << 2,
    /// No effect: no setting is hidden.
    UCS_CONFIG_PRINT_HIDDEN = 1 << 3,
    /// A `#` before each setting that has its default value.
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = 1 << 4,
}
/// Any of those flags, joined with `|`.
pub type ucs_config_print_flags_t = ucs_config_print_flags;

/// A socket address with its length.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ucs_sock_addr {
    /// A `sockaddr_in` or a `sockaddr_in6`.
    pub addr: *const libc::sockaddr,
    /// Its size in bytes.
    pub addrlen: libc::socklen_t,
}
/// A socket address.
pub type ucs_sock_addr_t = ucs_sock_addr;

/// The number of CPUs that a set can name.
pub const UCS_CPU_SETSIZE: usize = 1024;

/// One word of a set of CPUs.
pub type ucs_cpu_mask_t = c_ulong;

/// A set of CPUs.
#[repr(C)]
pub struct ucs_cpu_set {
    /// One bit for each CPU.
    pub ucs_bits: [ucs_cpu_mask_t; 16],
}
/// A set of CPUs, for the `UCS_CPU_` macros.
pub type ucs_cpu_set_t = ucs_cpu_set;

/// Changes of the address space that a program can tell the library of. Only unmapping matters to rucx.
#[repr(C)]
pub enum ucm_event_type {
    /// Pages were mapped.
    UCM_EVENT_VM_MAPPED = 1 << 16,
    /// Pages were unmapped.
    UCM_EVENT_VM_UNMAPPED = 1 << 17,
}
