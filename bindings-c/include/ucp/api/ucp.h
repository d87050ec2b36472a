// The C API of rucx, compatible with UCX 1.22's libucp. MIT OR Apache-2.0.
// Generated from bindings-c/src by `make -C bindings-c header`: do not edit.
//
// A call that returns ucs_status_ptr_t gives null if the operation is done, an error, or a request.
// Its buffers belong to the library until the request ends, which happens in ucp_worker_progress.
// A request goes back through ucp_request_free, unless the caller allocated it.
// A null handle or a missing required field gives UCS_ERR_INVALID_PARAM.
// A null buffer is valid if its length is 0.

#ifndef UCP_H_
#define UCP_H_

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/types.h>

// The number of CPUs that a set can name.
#define UCS_CPU_SETSIZE 1024

// The major version of the API.
#define UCP_API_MAJOR 1

// The minor version of the API.
#define UCP_API_MINOR 22

// The size of a name, with its terminating zero.
#define UCP_ENTITY_NAME_MAX 32

// The bits of a datatype that hold its class.
#define UCP_DATATYPE_CLASS_MASK 7

// The outcome of a call or a request. Errors are negative.
enum ucs_status_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int8_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    // Done.
    UCS_OK = 0,
    // Started, and not yet done.
    UCS_INPROGRESS = 1,
    // Nothing has arrived.
    UCS_ERR_NO_MESSAGE = -1,
    // There is no room now.
    UCS_ERR_NO_RESOURCE = -2,
    // The system or a device failed.
    UCS_ERR_IO_ERROR = -3,
    // Memory, locked memory or descriptors ran out.
    UCS_ERR_NO_MEMORY = -4,
    // An argument is null, missing or makes no sense.
    UCS_ERR_INVALID_PARAM = -5,
    // No lane leads to the peer.
    UCS_ERR_UNREACHABLE = -6,
    // An address, key or frame is damaged or out of date.
    UCS_ERR_INVALID_ADDR = -7,
    // Never returned by rucx.
    UCS_ERR_NOT_IMPLEMENTED = -8,
    // The message was longer than the buffer.
    UCS_ERR_MESSAGE_TRUNCATED = -9,
    // Never returned by rucx.
    UCS_ERR_NO_PROGRESS = -10,
    // Never returned by rucx.
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    // Never returned by rucx.
    UCS_ERR_NO_ELEM = -12,
    // Never returned by rucx.
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    // No usable device was found.
    UCS_ERR_NO_DEVICE = -14,
    // The address is in use, or the worker has events to process.
    UCS_ERR_BUSY = -15,
    // The request was cancelled, or its endpoint or worker was closed.
    UCS_ERR_CANCELED = -16,
    // Never returned by rucx.
    UCS_ERR_SHMEM_SEGMENT = -17,
    // Never returned by rucx.
    UCS_ERR_ALREADY_EXISTS = -18,
    // The access reaches outside its region.
    UCS_ERR_OUT_OF_RANGE = -19,
    // Never returned by rucx.
    UCS_ERR_TIMED_OUT = -20,
    // Never returned by rucx.
    UCS_ERR_EXCEEDS_LIMIT = -21,
    // This build, lane or device cannot do it.
    UCS_ERR_UNSUPPORTED = -22,
    // The listener refused the connection, or the key does not allow the access.
    UCS_ERR_REJECTED = -23,
    // Nobody listens at the socket address, or the endpoint has none.
    UCS_ERR_NOT_CONNECTED = -24,
    // The peer died, left or closed its endpoint.
    UCS_ERR_CONNECTION_RESET = -25,
    // The upper end of the link errors.
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    // The lower end of the link errors.
    UCS_ERR_LAST_LINK_FAILURE = -59,
    // The upper end of the endpoint errors.
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    // The network to the peer went silent.
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    // The lower end of the endpoint errors.
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
    // Below every error.
    UCS_ERR_LAST = -100,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum ucs_status_t ucs_status_t;
#else
typedef int8_t ucs_status_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Where a buffer lives. rucx handles host memory only.
enum ucs_memory_type {
    // Ordinary memory.
    UCS_MEMORY_TYPE_HOST,
    // On an NVIDIA GPU.
    UCS_MEMORY_TYPE_CUDA,
    // Migrated by CUDA.
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    // On an AMD GPU.
    UCS_MEMORY_TYPE_ROCM,
    // Migrated by ROCm.
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    // On a network adapter.
    UCS_MEMORY_TYPE_RDMA,
    // Pinned by Level Zero.
    UCS_MEMORY_TYPE_ZE_HOST,
    // On an Intel GPU.
    UCS_MEMORY_TYPE_ZE_DEVICE,
    // Migrated by Level Zero.
    UCS_MEMORY_TYPE_ZE_MANAGED,
    // On a Gaudi accelerator.
    UCS_MEMORY_TYPE_GAUDI,
    // The number of types. As `UCS_MEMORY_TYPE_UNKNOWN` it is taken for host memory.
    UCS_MEMORY_TYPE_LAST,
};

// What `ucp_atomic_op_nbx` does to the remote word.
enum ucp_atomic_op {
    // Adds the operand.
    UCP_ATOMIC_OP_ADD,
    // Stores the operand.
    UCP_ATOMIC_OP_SWAP,
    // Stores what the reply buffer holds, if the word equals the operand.
    UCP_ATOMIC_OP_CSWAP,
    // Bitwise and.
    UCP_ATOMIC_OP_AND,
    // Bitwise or.
    UCP_ATOMIC_OP_OR,
    // Bitwise exclusive or.
    UCP_ATOMIC_OP_XOR,
    // The number of operations.
    UCP_ATOMIC_OP_LAST,
};

// What `ucp_atomic_post` does to the remote word.
enum ucp_atomic_post_op {
    // Adds.
    UCP_ATOMIC_POST_OP_ADD,
    // Bitwise and.
    UCP_ATOMIC_POST_OP_AND,
    // Bitwise or.
    UCP_ATOMIC_POST_OP_OR,
    // Bitwise exclusive or.
    UCP_ATOMIC_POST_OP_XOR,
    // The number of operations.
    UCP_ATOMIC_POST_OP_LAST,
};

// What `ucp_atomic_fetch_nb` does to the remote word.
enum ucp_atomic_fetch_op {
    // Adds.
    UCP_ATOMIC_FETCH_OP_FADD,
    // Stores the value.
    UCP_ATOMIC_FETCH_OP_SWAP,
    // Stores what the result holds, if the word equals the value.
    UCP_ATOMIC_FETCH_OP_CSWAP,
    // Bitwise and.
    UCP_ATOMIC_FETCH_OP_FAND,
    // Bitwise or.
    UCP_ATOMIC_FETCH_OP_FOR,
    // Bitwise exclusive or.
    UCP_ATOMIC_FETCH_OP_FXOR,
    // The number of operations.
    UCP_ATOMIC_FETCH_OP_LAST,
};

// What `ucp_config_print` writes.
enum ucs_config_print_flags {
    // The settings.
    UCS_CONFIG_PRINT_CONFIG = (1 << 0),
    // The title.
    UCS_CONFIG_PRINT_HEADER = (1 << 1),
    // Each setting's meaning.
    UCS_CONFIG_PRINT_DOC = (1 << 2),
    // No effect: no setting is hidden.
    UCS_CONFIG_PRINT_HIDDEN = (1 << 3),
    // A `#` before each setting that has its default value.
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = (1 << 4),
};

// Which threads may call a worker.
enum ucs_thread_mode {
    // One thread.
    UCS_THREAD_MODE_SINGLE,
    // Any thread, one at a time.
    UCS_THREAD_MODE_SERIALIZED,
    // Any threads at once; the worker takes a lock.
    UCS_THREAD_MODE_MULTI,
    // The number of modes.
    UCS_THREAD_MODE_LAST,
};

// The handling of failures that an endpoint asks for. rucx reports them in every mode.
enum ucp_err_handling_mode {
    // None is asked for.
    UCP_ERR_HANDLING_MODE_NONE,
    // Requests must end when the peer fails.
    UCP_ERR_HANDLING_MODE_PEER,
    // The same in rucx, which does not move a connection to another lane.
    UCP_ERR_HANDLING_MODE_FAILOVER,
};

// How memory is about to be used.
enum ucp_mem_advice {
    // In no special way.
    UCP_MADV_NORMAL = 0,
    // Soon.
    UCP_MADV_WILLNEED = 1,
};

// Changes of the address space that a program can tell the library of. Only unmapping matters to rucx.
enum ucm_event_type {
    // Pages were mapped.
    UCM_EVENT_VM_MAPPED = (1 << 16),
    // Pages were unmapped.
    UCM_EVENT_VM_UNMAPPED = (1 << 17),
};

// The fields of `ucp_lib_attr_t`.
enum ucp_lib_attr_field {
    // `max_thread_level`.
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = (1 << 0),
};

// What a program means to use. Every feature for host memory is on, whether named or not.
enum ucp_feature {
    // Tagged messages.
    UCP_FEATURE_TAG = (1 << 0),
    // Put and get.
    UCP_FEATURE_RMA = (1 << 1),
    // 32-bit atomics.
    UCP_FEATURE_AMO32 = (1 << 2),
    // 64-bit atomics.
    UCP_FEATURE_AMO64 = (1 << 3),
    // Sleeping until an event.
    UCP_FEATURE_WAKEUP = (1 << 4),
    // Streams.
    UCP_FEATURE_STREAM = (1 << 5),
    // Active messages.
    UCP_FEATURE_AM = (1 << 6),
    // Regions lent to an offload engine. Accepted; exporting a region is unsupported.
    UCP_FEATURE_EXPORTED_MEMH = (1 << 7),
    // Calls from GPU kernels. Accepted; the `ucp_device_` calls are unsupported.
    UCP_FEATURE_DEVICE = (1 << 8),
};

// The fields of `ucp_params_t`.
enum ucp_params_field {
    // `features`.
    UCP_PARAM_FIELD_FEATURES = (1 << 0),
    // `request_size`.
    UCP_PARAM_FIELD_REQUEST_SIZE = (1 << 1),
    // `request_init`.
    UCP_PARAM_FIELD_REQUEST_INIT = (1 << 2),
    // `request_cleanup`.
    UCP_PARAM_FIELD_REQUEST_CLEANUP = (1 << 3),
    // `tag_sender_mask`.
    UCP_PARAM_FIELD_TAG_SENDER_MASK = (1 << 4),
    // `mt_workers_shared`.
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = (1 << 5),
    // `estimated_num_eps`.
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = (1 << 6),
    // `estimated_num_ppn`.
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = (1 << 7),
    // `name`.
    UCP_PARAM_FIELD_NAME = (1 << 8),
    // `node_local_id`.
    UCP_PARAM_FIELD_NODE_LOCAL_ID = (1 << 9),
};

// The fields of `ucp_context_attr_t`.
enum ucp_context_attr_field {
    // `request_size`.
    UCP_ATTR_FIELD_REQUEST_SIZE = (1 << 0),
    // `thread_mode`.
    UCP_ATTR_FIELD_THREAD_MODE = (1 << 1),
    // `memory_types`.
    UCP_ATTR_FIELD_MEMORY_TYPES = (1 << 2),
    // `name`.
    UCP_ATTR_FIELD_NAME = (1 << 3),
    // `device_counter_size`.
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = (1 << 4),
};

// The classes of datatype, which its low bits hold.
enum ucp_dt_type {
    // Elements that follow each other; the high bits hold their size.
    UCP_DATATYPE_CONTIG = 0,
    // Reserved: no call makes one.
    UCP_DATATYPE_STRIDED = 1,
    // An array of `ucp_dt_iov_t`.
    UCP_DATATYPE_IOV = 2,
    // Not a class: the number of bits that hold the class.
    UCP_DATATYPE_SHIFT = 3,
    // A `ucp_dt_local_sgl_t` or `ucp_dt_remote_sgl_t`, for `ucp_put_nbx`.
    UCP_DATATYPE_SGL = 4,
    // Packed and unpacked by the caller's functions.
    UCP_DATATYPE_GENERIC = 7,
};

// The fields of `ucp_dt_local_sgl_t`.
enum ucp_dt_local_sgl_field {
    // `buffers`.
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = (1 << 0),
    // `lengths`.
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = (1 << 1),
    // `memhs`.
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = (1 << 2),
    // `counts`.
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = (1 << 3),
    // `strides`.
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = (1 << 4),
};

// The fields of `ucp_dt_remote_sgl_t`.
enum ucp_dt_remote_sgl_field {
    // `remote_addrs`.
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = (1 << 0),
    // `lengths`.
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = (1 << 1),
    // `rkeys`.
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = (1 << 2),
};

// The fields of `ucp_datatype_attr_t`.
enum ucp_datatype_attr_field {
    // `packed_size`.
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = (1 << 0),
    // `buffer`, which is an input.
    UCP_DATATYPE_ATTR_FIELD_BUFFER = (1 << 1),
    // `count`, which is an input.
    UCP_DATATYPE_ATTR_FIELD_COUNT = (1 << 2),
};

// The fields of `ucp_ep_params_t`.
enum ucp_ep_params_field {
    // `address`.
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = (1 << 0),
    // `err_mode`.
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = (1 << 1),
    // `err_handler`.
    UCP_EP_PARAM_FIELD_ERR_HANDLER = (1 << 2),
    // `user_data`.
    UCP_EP_PARAM_FIELD_USER_DATA = (1 << 3),
    // `sockaddr`.
    UCP_EP_PARAM_FIELD_SOCK_ADDR = (1 << 4),
    // `flags`.
    UCP_EP_PARAM_FIELD_FLAGS = (1 << 5),
    // `conn_request`.
    UCP_EP_PARAM_FIELD_CONN_REQUEST = (1 << 6),
    // `name`.
    UCP_EP_PARAM_FIELD_NAME = (1 << 7),
    // `local_sockaddr`.
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = (1 << 8),
};

// The flags of an endpoint.
enum ucp_ep_params_flags_field {
    // Connect to the listener at `sockaddr`.
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = (1 << 0),
    // Pair an endpoint to its own worker with the next such endpoint, not with itself.
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = (1 << 1),
    // Show the worker's `client_id` to the listener.
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = (1 << 2),
};

// The flags of `ucp_ep_close_nbx`.
enum ucp_ep_close_flags {
    // Cancel what is outstanding instead of waiting for it.
    UCP_EP_CLOSE_FLAG_FORCE = (1 << 0),
};

// The modes of `ucp_ep_close_nb`.
enum ucp_ep_close_mode {
    // Cancel what is outstanding.
    UCP_EP_CLOSE_MODE_FORCE = 0,
    // Wait for what is outstanding.
    UCP_EP_CLOSE_MODE_FLUSH = 1,
};

// The fields of `ucp_ep_attr_t`.
enum ucp_ep_attr_field {
    // `name`.
    UCP_EP_ATTR_FIELD_NAME = (1 << 0),
    // `local_sockaddr`.
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = (1 << 1),
    // `remote_sockaddr`.
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = (1 << 2),
    // `transports`.
    UCP_EP_ATTR_FIELD_TRANSPORTS = (1 << 3),
    // `user_data`.
    UCP_EP_ATTR_FIELD_USER_DATA = (1 << 4),
};

// The fields of `ucp_ep_evaluate_perf_param_t`.
enum ucp_ep_perf_param_field {
    // `message_size`.
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = (1 << 0),
};

// The fields of `ucp_ep_evaluate_perf_attr_t`.
enum ucp_ep_perf_attr_field {
    // `estimated_time`.
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = (1 << 0),
};

// The fields of `ucp_listener_params_t`.
enum ucp_listener_params_field {
    // `sockaddr`.
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = (1 << 0),
    // `accept_handler`.
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = (1 << 1),
    // `conn_handler`.
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = (1 << 2),
};

// The fields of `ucp_listener_attr_t`.
enum ucp_listener_attr_field {
    // `sockaddr`.
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = (1 << 0),
};

// The fields of `ucp_conn_request_attr_t`.
enum ucp_conn_request_attr_field {
    // `client_address`.
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = (1 << 0),
    // `client_id`.
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = (1 << 1),
};

// The fields of `ucp_mem_map_params_t`.
enum ucp_mem_map_params_field {
    // `address`.
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = (1 << 0),
    // `length`.
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = (1 << 1),
    // `flags`.
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = (1 << 2),
    // `prot`.
    UCP_MEM_MAP_PARAM_FIELD_PROT = (1 << 3),
    // `memory_type`.
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = (1 << 4),
    // `exported_memh_buffer`.
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = (1 << 5),
};

// How to map a region.
enum ucp_mem_map_flags {
    // Pages may be brought in later. Ignored.
    UCP_MEM_MAP_NONBLOCK = (1 << 0),
    // The library allocates the memory. Peers on this host then access it directly.
    UCP_MEM_MAP_ALLOCATE = (1 << 1),
    // It allocates exactly at `address`, which is page-aligned, in place of what is there.
    UCP_MEM_MAP_FIXED = (1 << 2),
    // Keys should compare equal across processes. Ignored: each key names one region.
    UCP_MEM_MAP_SYMMETRIC_RKEY = (1 << 3),
    // Its pages are brought in now. RDMA lanes pin them in any case.
    UCP_MEM_MAP_LOCK = (1 << 4),
};

// Who may do what to a region.
enum ucp_mem_map_prot {
    // This process reads it.
    UCP_MEM_MAP_PROT_LOCAL_READ = (1 << 0),
    // This process writes it.
    UCP_MEM_MAP_PROT_LOCAL_WRITE = (1 << 1),
    // Peers get from it.
    UCP_MEM_MAP_PROT_REMOTE_READ = (1 << 8),
    // Peers put into it. Atomics need both remote rights.
    UCP_MEM_MAP_PROT_REMOTE_WRITE = (1 << 9),
};

// The fields of `ucp_mem_attr_t`.
enum ucp_mem_attr_field {
    // `address`.
    UCP_MEM_ATTR_FIELD_ADDRESS = (1 << 0),
    // `length`.
    UCP_MEM_ATTR_FIELD_LENGTH = (1 << 1),
    // `mem_type`.
    UCP_MEM_ATTR_FIELD_MEM_TYPE = (1 << 2),
};

// The fields of `ucp_mem_advise_params_t`.
enum ucp_mem_advise_params_field {
    // `address`.
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = (1 << 0),
    // `length`.
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = (1 << 1),
    // `advice`.
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = (1 << 2),
};

// The fields of `ucp_memh_pack_params_t`.
enum ucp_memh_pack_params_field {
    // `flags`.
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = (1 << 0),
};

// What to pack instead of a key.
enum ucp_memh_pack_flags {
    // The region itself, for an offload engine. Unsupported.
    UCP_MEMH_PACK_FLAG_EXPORT = (1 << 0),
};

// The flags of an active-message handler.
enum ucp_am_cb_flags {
    // Each message comes whole. It always does.
    UCP_AM_FLAG_WHOLE_MSG = (1 << 0),
    // The handler may keep the data of every eager message.
    UCP_AM_FLAG_PERSISTENT_DATA = (1 << 1),
};

// The flags of `ucp_am_send_nbx`.
enum ucp_send_am_flags {
    // Give the handler an endpoint on which to answer.
    UCP_AM_SEND_FLAG_REPLY = (1 << 0),
    // The data travels at once.
    UCP_AM_SEND_FLAG_EAGER = (1 << 1),
    // The data waits until the receiver names a buffer.
    UCP_AM_SEND_FLAG_RNDV = (1 << 2),
    // The header is free again when the call returns.
    UCP_AM_SEND_FLAG_COPY_HEADER = (1 << 3),
};

// What a deprecated handler is told.
enum ucp_cb_param_flags {
    // It may keep the data by returning `UCS_INPROGRESS`.
    UCP_CB_PARAM_FLAG_DATA = (1 << 0),
};

// What a handler is told.
enum ucp_am_recv_attr {
    // `reply_ep` is set.
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = (1 << 0),
    // Returning `UCS_INPROGRESS` keeps the data, until `ucp_am_data_release`. A message of a few
    // bytes has this only if its handler was set with `UCP_AM_FLAG_PERSISTENT_DATA`.
    UCP_AM_RECV_ATTR_FLAG_DATA = (1 << 16),
    // `data` is only a descriptor for `ucp_am_recv_data_nbx`. `UCS_INPROGRESS` keeps it.
    UCP_AM_RECV_ATTR_FLAG_RNDV = (1 << 17),
};

// The fields of `ucp_am_handler_param_t`.
enum ucp_am_handler_param_field {
    // `id`.
    UCP_AM_HANDLER_PARAM_FIELD_ID = (1 << 0),
    // `flags`.
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = (1 << 1),
    // `cb`.
    UCP_AM_HANDLER_PARAM_FIELD_CB = (1 << 2),
    // `arg`.
    UCP_AM_HANDLER_PARAM_FIELD_ARG = (1 << 3),
};

// The flags of `ucp_stream_recv_nbx`.
enum ucp_stream_recv_flags {
    // Complete only when the buffer is full.
    UCP_STREAM_RECV_FLAG_WAITALL = (1 << 0),
};

// The fields of `ucp_request_param_t`, and the flags of any operation.
enum ucp_op_attr {
    // `request`.
    UCP_OP_ATTR_FIELD_REQUEST = (1 << 0),
    // `cb`.
    UCP_OP_ATTR_FIELD_CALLBACK = (1 << 1),
    // `user_data`.
    UCP_OP_ATTR_FIELD_USER_DATA = (1 << 2),
    // `datatype`.
    UCP_OP_ATTR_FIELD_DATATYPE = (1 << 3),
    // `flags`.
    UCP_OP_ATTR_FIELD_FLAGS = (1 << 4),
    // `reply_buffer`.
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = (1 << 5),
    // `memory_type`.
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = (1 << 6),
    // `recv_info`.
    UCP_OP_ATTR_FIELD_RECV_INFO = (1 << 7),
    // `memh`.
    UCP_OP_ATTR_FIELD_MEMH = (1 << 8),
    // `remote_datatype`.
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = (1 << 9),
    // `remote`.
    UCP_OP_ATTR_FIELD_REMOTE = (1 << 10),
    // `remote_count`.
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = (1 << 11),
    // Return a request even if the operation is done; its callback has then run already.
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = (1 << 16),
    // A send below `UCX_RNDV_SEND_NBR_THRESH` does not wait for its receive.
    UCP_OP_ATTR_FLAG_FAST_CMPL = (1 << 17),
    // Do it now, or start nothing and return `UCS_ERR_NO_RESOURCE`.
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = (1 << 18),
    // More operations follow. Ignored.
    UCP_OP_ATTR_FLAG_MULTI_SEND = (1 << 19),
};

// The fields of `ucp_request_attr_t`.
enum ucp_request_attr_field {
    // `debug_string`.
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = (1 << 0),
    // `debug_string_size`, which is an input.
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = (1 << 1),
    // `status`.
    UCP_REQUEST_ATTR_FIELD_STATUS = (1 << 2),
    // `mem_type`.
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = (1 << 3),
};

// The fields of `ucp_worker_params_t`.
enum ucp_worker_params_field {
    // `thread_mode`.
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = (1 << 0),
    // `cpu_mask`.
    UCP_WORKER_PARAM_FIELD_CPU_MASK = (1 << 1),
    // `events`.
    UCP_WORKER_PARAM_FIELD_EVENTS = (1 << 2),
    // `user_data`.
    UCP_WORKER_PARAM_FIELD_USER_DATA = (1 << 3),
    // `event_fd`.
    UCP_WORKER_PARAM_FIELD_EVENT_FD = (1 << 4),
    // `flags`.
    UCP_WORKER_PARAM_FIELD_FLAGS = (1 << 5),
    // `name`.
    UCP_WORKER_PARAM_FIELD_NAME = (1 << 6),
    // `am_alignment`.
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = (1 << 7),
    // `client_id`.
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = (1 << 8),
};

// The flags of a worker.
enum ucp_worker_flags {
    // Be silent about requests that were never freed. rucx always is.
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = (1 << 0),
};

// What should wake a worker. Every kind of event does, whether named or not.
enum ucp_wakeup_event_types {
    // A put or get ended.
    UCP_WAKEUP_RMA = (1 << 0),
    // An atomic ended.
    UCP_WAKEUP_AMO = (1 << 1),
    // A tagged send ended.
    UCP_WAKEUP_TAG_SEND = (1 << 2),
    // A tagged message arrived.
    UCP_WAKEUP_TAG_RECV = (1 << 3),
    // Anything outgoing.
    UCP_WAKEUP_TX = (1 << 10),
    // Anything incoming.
    UCP_WAKEUP_RX = (1 << 11),
    // Join `event_fd` as an edge-triggered source.
    UCP_WAKEUP_EDGE = (1 << 16),
};

// The fields of `ucp_worker_attr_t`.
enum ucp_worker_attr_field {
    // `thread_mode`.
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = (1 << 0),
    // `address` and `address_length`.
    UCP_WORKER_ATTR_FIELD_ADDRESS = (1 << 1),
    // `address_flags`, which is an input.
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = (1 << 2),
    // `max_am_header`.
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = (1 << 3),
    // `name`.
    UCP_WORKER_ATTR_FIELD_NAME = (1 << 4),
    // `max_debug_string`.
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = (1 << 5),
};

// Which address is wanted.
enum ucp_worker_address_flags {
    // One for peers on other hosts. rucx gives its one address, which serves those too.
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = (1 << 0),
};

// The fields of `ucp_worker_address_attr_t`.
enum ucp_worker_address_attr_field {
    // `worker_uid`.
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = (1 << 0),
};

// Settings for a context.
struct ucp_config;

// A waiting client. It lasts until it is answered or the listener's worker is destroyed.
struct ucp_conn_request;

// The devices and regions that workers share.
struct ucp_context;

// An endpoint as C holds it. The cells are used under the worker's guard.
struct ucp_ep;

// An unpacked key, and until when its mapping is worth waiting for.
struct ucp_rkey;

// A listener as C holds it.
struct ucp_listener;

// Memory that peers may access.
struct ucp_mem;

// The core's worker, and all that C holds of it. The cells are used under the core's guard.
struct ucp_worker;

// The bytes that tell a peer how to reach a worker. They may be copied anywhere.
struct ucp_address;

// A message that a probe found.
struct ucp_recv_desc;

// A worker: it owns endpoints and requests, and moves them on when asked to progress.
typedef struct ucp_worker *ucp_worker_h;

// An endpoint: a worker's ordered channel to one peer.
typedef struct ucp_ep *ucp_ep_h;

// What comes with an active message.
struct ucp_am_recv_param {
    // Bits of `ucp_am_recv_attr_t`.
    uint64_t recv_attr;
    // The endpoint to the sender. It lasts until it is closed or the worker is destroyed.
    ucp_ep_h reply_ep;
};

// An active message's details.
typedef struct ucp_am_recv_param ucp_am_recv_param_t;

// Given an active message. The header is valid only during the call. An error that it returns for a
// rendezvous is what the send ends with.
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg,
                                               const void *header,
                                               size_t header_length,
                                               void *data,
                                               size_t length,
                                               const ucp_am_recv_param_t *param);

// What `ucp_worker_set_am_recv_handler` takes.
struct ucp_am_handler_param {
    // The fields given.
    uint64_t field_mask;
    // The messages to handle, from 0 to 65,535. Required.
    unsigned int id;
    // Bits of `ucp_am_cb_flags`.
    uint32_t flags;
    // The handler, or null to remove it. Required.
    ucp_am_recv_callback_t cb;
    // Its first argument.
    void *arg;
};

// The parameters of a handler.
typedef struct ucp_am_handler_param ucp_am_handler_param_t;

// Given an active message that has no header. Deprecated.
typedef ucs_status_t (*ucp_am_callback_t)(void *arg,
                                          void *data,
                                          size_t length,
                                          ucp_ep_h reply_ep,
                                          unsigned int flags);

// Null for done, a request for in progress, or an error. The `UCS_PTR_` macros tell which.
typedef void *ucs_status_ptr_t;

// Ends a send, put, get, atomic, flush or close.
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);

// A message's tag, or a mask of the bits that must match.
typedef uint64_t ucp_tag_t;

// What a receive or probe matched.
struct ucp_tag_recv_info {
    // The tag as sent.
    ucp_tag_t sender_tag;
    // The bytes sent, even if the buffer held fewer.
    size_t length;
};

// A message's tag and length.
typedef struct ucp_tag_recv_info ucp_tag_recv_info_t;

// Ends a tagged receive.
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request,
                                            ucs_status_t status,
                                            const ucp_tag_recv_info_t *tag_info,
                                            void *user_data);

// Ends a stream receive of `length` bytes.
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request,
                                               ucs_status_t status,
                                               size_t length,
                                               void *user_data);

// Ends the receive of an active message's data.
typedef ucp_stream_recv_nbx_callback_t ucp_am_recv_data_nbx_callback_t;

// The callback of an operation, by its kind.
union ucp_request_param_cb {
    // For all but receives.
    ucp_send_nbx_callback_t send;
    // For a tagged receive.
    ucp_tag_recv_nbx_callback_t recv;
    // For a stream receive.
    ucp_stream_recv_nbx_callback_t recv_stream;
    // For an active message's data.
    ucp_am_recv_data_nbx_callback_t recv_am;
};

// How a buffer is laid out: from a `ucp_dt_make_` macro or `ucp_dt_create_generic`.
typedef uint64_t ucp_datatype_t;

// A memory type.
typedef enum ucs_memory_type ucs_memory_type_t;

// Where a receive that is done at once says what it got.
union ucp_request_param_recv_info {
    // For an active message's data.
    size_t *length;
    // For a tagged receive.
    ucp_tag_recv_info_t *tag_info;
};

// A region: memory that peers may access.
typedef struct ucp_mem *ucp_mem_h;

// What the `_nbx` calls take.
struct ucp_request_param {
    // Bits of `ucp_op_attr_t`.
    uint32_t op_attr_mask;
    // The flags of this kind of operation.
    uint32_t flags;
    // A request of the caller's own: the end of the bytes that `ucp_context_query` asks for.
    void *request;
    // Runs when the operation ends, unless the call returned null or an error.
    union ucp_request_param_cb cb;
    // The buffer's layout; by default bytes.
    ucp_datatype_t datatype;
    // The callback's last argument.
    void *user_data;
    // Where an atomic stores the old word.
    void *reply_buffer;
    // Host or unknown.
    ucs_memory_type_t memory_type;
    // Where a receive that is done at once says what it got.
    union ucp_request_param_recv_info recv_info;
    // The region that holds the buffer. Ignored: RDMA lanes find it by the address.
    ucp_mem_h memh;
    // `ucp_dt_make_sgl()`, for a put with a list of targets.
    ucp_datatype_t remote_datatype;
    // That list, a `ucp_dt_remote_sgl_t`.
    const void *remote;
    // Its number of entries, which must be that of the sources.
    size_t remote_count;
};

// The parameters of an operation.
typedef struct ucp_request_param ucp_request_param_t;

// Ends a deprecated send, put, get, atomic or flush.
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);

// An atomic operation.
typedef enum ucp_atomic_op ucp_atomic_op_t;

// A key to a peer's region.
typedef struct ucp_rkey *ucp_rkey_h;

// An atomic operation with no result.
typedef enum ucp_atomic_post_op ucp_atomic_post_op_t;

// An atomic operation that returns the old word.
typedef enum ucp_atomic_fetch_op ucp_atomic_fetch_op_t;

// Settings, from `ucp_config_read`.
typedef struct ucp_config ucp_config_t;

// Any of those flags, joined with `|`.
typedef enum ucs_config_print_flags ucs_config_print_flags_t;

// Prepares the caller's part of a new request.
typedef void (*ucp_request_init_callback_t)(void *request);

// Undoes that preparation.
typedef void (*ucp_request_cleanup_callback_t)(void *request);

// What `ucp_init` takes.
struct ucp_params {
    // The fields given.
    uint64_t field_mask;
    // Bits of `ucp_feature`. Required.
    uint64_t features;
    // The bytes of each request that belong to the caller. They start at the request's address.
    size_t request_size;
    // Prepares those bytes when a request is first made. Reuse leaves them as they are.
    ucp_request_init_callback_t request_init;
    // Undoes `request_init` when a request's memory is given back.
    ucp_request_cleanup_callback_t request_cleanup;
    // The bits of a tag that name its sender. Ignored.
    uint64_t tag_sender_mask;
    // Whether several threads use the context. They always may.
    int mt_workers_shared;
    // The expected number of endpoints. Ignored.
    size_t estimated_num_eps;
    // The expected number of processes on a host. Ignored.
    size_t estimated_num_ppn;
    // A name for queries and listings.
    const char *name;
    // This process's number on its host, unless `UCX_NODE_LOCAL_ID` gives one.
    size_t node_local_id;
};

// The parameters of a context.
typedef struct ucp_params ucp_params_t;

// A context: the devices and regions that its workers share.
typedef struct ucp_context *ucp_context_h;

// A thread mode.
typedef enum ucs_thread_mode ucs_thread_mode_t;

// What `ucp_context_query` reports.
struct ucp_context_attr {
    // The fields wanted.
    uint64_t field_mask;
    // The bytes that the library needs in front of a request that the caller allocates.
    size_t request_size;
    // Which threads may call the context.
    ucs_thread_mode_t thread_mode;
    // One bit for each memory type that works.
    uint64_t memory_types;
    // The context's name.
    char name[UCP_ENTITY_NAME_MAX];
    // The size of a counter for GPU kernels: 0.
    size_t device_counter_size;
};

// Facts about a context.
typedef struct ucp_context_attr ucp_context_attr_t;

// The functions of a generic datatype. They must not call the worker.
struct ucp_generic_dt_ops {
    // Makes the state for sending `count` elements.
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    // Makes the state for receiving `count` elements.
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    // The number of bytes that the elements pack into.
    size_t (*packed_size)(void *state);
    // Writes packed bytes from `offset` on, and returns how many.
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    // Takes in the packed bytes at `offset`.
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    // Frees the state. It runs once for each start.
    void (*finish)(void *state);
};

// A generic datatype's functions.
typedef struct ucp_generic_dt_ops ucp_generic_dt_ops_t;

// What `ucp_dt_query` takes and reports.
struct ucp_datatype_attr {
    // The fields given or wanted.
    uint64_t field_mask;
    // The bytes that would travel.
    size_t packed_size;
    // The buffer. Required unless the datatype is contiguous.
    const void *buffer;
    // The number of elements; by default one.
    size_t count;
};

// Facts about a datatype.
typedef struct ucp_datatype_attr ucp_datatype_attr_t;

// A worker's address.
typedef struct ucp_address ucp_address_t;

// A way to handle failures.
typedef enum ucp_err_handling_mode ucp_err_handling_mode_t;

// Told, once, that an endpoint failed. The endpoint must still be closed.
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

// Whom to tell that an endpoint failed.
struct ucp_err_handler {
    // The function.
    ucp_err_handler_cb_t cb;
    // Its first argument. It is also the endpoint's `user_data`.
    void *arg;
};

// An endpoint's error handler.
typedef struct ucp_err_handler ucp_err_handler_t;

// A socket address with its length.
struct ucs_sock_addr {
    // A `sockaddr_in` or a `sockaddr_in6`.
    const struct sockaddr *addr;
    // Its size in bytes.
    socklen_t addrlen;
};

// A socket address.
typedef struct ucs_sock_addr ucs_sock_addr_t;

// A client that waits to be accepted by `ucp_ep_create` or refused by `ucp_listener_reject`.
typedef struct ucp_conn_request *ucp_conn_request_h;

// What `ucp_ep_create` takes. One of `address`, `sockaddr` and `conn_request` names the peer.
struct ucp_ep_params {
    // The fields given.
    uint64_t field_mask;
    // A worker's address.
    const ucp_address_t *address;
    // Ignored: failures are always handled.
    ucp_err_handling_mode_t err_mode;
    // Whom to tell of a failure.
    ucp_err_handler_t err_handler;
    // A pointer that queries and `ucp_stream_worker_poll` give back.
    void *user_data;
    // Bits of `ucp_ep_params_flags_field`.
    unsigned int flags;
    // A listener's address.
    ucs_sock_addr_t sockaddr;
    // A client to accept. The call uses the handle up, even if it fails.
    ucp_conn_request_h conn_request;
    // A name for queries and listings.
    const char *name;
    // The address from which to dial the listener.
    ucs_sock_addr_t local_sockaddr;
};

// The parameters of an endpoint.
typedef struct ucp_ep_params ucp_ep_params_t;

// One lane of an endpoint. The texts last as long as the endpoint.
struct ucp_transport_entry {
    // The lane, such as `shm`.
    const char *transport_name;
    // Its device.
    const char *device_name;
};

// A lane and its device.
typedef struct ucp_transport_entry ucp_transport_entry_t;

// The caller's array for an endpoint's lanes.
struct ucp_transports {
    // The array.
    ucp_transport_entry_t *entries;
    // Its capacity before the call, and the number filled after.
    unsigned int num_entries;
    // The caller's `sizeof(ucp_transport_entry_t)`.
    size_t entry_size;
};

// A list of lanes.
typedef struct ucp_transports ucp_transports_t;

// What `ucp_ep_query` reports.
struct ucp_ep_attr {
    // The fields wanted.
    uint64_t field_mask;
    // The endpoint's name.
    char name[UCP_ENTITY_NAME_MAX];
    // This side's socket address, if the endpoint came through a listener.
    struct sockaddr_storage local_sockaddr;
    // The other side's.
    struct sockaddr_storage remote_sockaddr;
    // The lanes in use.
    ucp_transports_t transports;
    // What the endpoint was given as `user_data`.
    void *user_data;
};

// Facts about an endpoint.
typedef struct ucp_ep_attr ucp_ep_attr_t;

// What `ucp_ep_evaluate_perf` takes.
struct ucp_ep_evaluate_perf_param {
    // The fields given.
    uint64_t field_mask;
    // The size of a message in bytes. Required.
    size_t message_size;
};

// An estimate's question.
typedef struct ucp_ep_evaluate_perf_param ucp_ep_evaluate_perf_param_t;

// What `ucp_ep_evaluate_perf` reports.
struct ucp_ep_evaluate_perf_attr {
    // The fields wanted.
    uint64_t field_mask;
    // The seconds that the message should take, by the lane's stated latency and bandwidth.
    double estimated_time;
};

// An estimate.
typedef struct ucp_ep_evaluate_perf_attr ucp_ep_evaluate_perf_attr_t;

// What `ucp_rkey_compare` takes.
struct ucp_rkey_compare_params {
    // The fields given: it must be 0.
    uint64_t field_mask;
};

// The parameters of a comparison.
typedef struct ucp_rkey_compare_params ucp_rkey_compare_params_t;

// What `ucp_lib_query` reports.
struct ucp_lib_attr {
    // The fields wanted.
    uint64_t field_mask;
    // The freest thread mode that a worker can have.
    ucs_thread_mode_t max_thread_level;
};

// Facts about the library.
typedef struct ucp_lib_attr ucp_lib_attr_t;

// Given the endpoint to a client that was accepted without asking. Deprecated.
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

// Whom to give the endpoints of a listener that accepts everyone.
struct ucp_listener_accept_handler {
    // The function.
    ucp_listener_accept_callback_t cb;
    // Its last argument.
    void *arg;
};

// A handler of accepted clients.
typedef struct ucp_listener_accept_handler ucp_listener_accept_handler_t;

// Given a client, to accept or refuse now or later.
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

// Whom to ask about a listener's clients.
struct ucp_listener_conn_handler {
    // The function.
    ucp_listener_conn_callback_t cb;
    // Its last argument.
    void *arg;
};

// A handler of waiting clients.
typedef struct ucp_listener_conn_handler ucp_listener_conn_handler_t;

// What `ucp_listener_create` takes: an address and one of the two handlers.
struct ucp_listener_params {
    // The fields given.
    uint64_t field_mask;
    // Where to listen. Port 0 picks a free one.
    ucs_sock_addr_t sockaddr;
    // Accepts every client.
    ucp_listener_accept_handler_t accept_handler;
    // Decides about each client.
    ucp_listener_conn_handler_t conn_handler;
};

// The parameters of a listener.
typedef struct ucp_listener_params ucp_listener_params_t;

// A listener on a socket address.
typedef struct ucp_listener *ucp_listener_h;

// What `ucp_listener_query` reports.
struct ucp_listener_attr {
    // The fields wanted.
    uint64_t field_mask;
    // Where it listens.
    struct sockaddr_storage sockaddr;
};

// Facts about a listener.
typedef struct ucp_listener_attr ucp_listener_attr_t;

// What `ucp_conn_request_query` reports.
struct ucp_conn_request_attr {
    // The fields wanted.
    uint64_t field_mask;
    // Where the client dialled from.
    struct sockaddr_storage client_address;
    // The number that it sent, or 0.
    uint64_t client_id;
};

// Facts about a waiting client.
typedef struct ucp_conn_request_attr ucp_conn_request_attr_t;

// What `ucp_mem_map` takes.
struct ucp_mem_map_params {
    // The fields given.
    uint64_t field_mask;
    // The caller's memory, or where to allocate if that is free.
    void *address;
    // The size in bytes. Required.
    size_t length;
    // Bits of `ucp_mem_map_flags`.
    unsigned int flags;
    // Bits of `ucp_mem_map_prot`; by default all.
    unsigned int prot;
    // Host or unknown.
    ucs_memory_type_t memory_type;
    // Another process's exported region. Unsupported unless null.
    const void *exported_memh_buffer;
};

// The parameters of a region.
typedef struct ucp_mem_map_params ucp_mem_map_params_t;

// What `ucp_mem_query` reports.
struct ucp_mem_attr {
    // The fields wanted.
    uint64_t field_mask;
    // The first byte.
    void *address;
    // The size in bytes.
    size_t length;
    // Always host.
    ucs_memory_type_t mem_type;
};

// Facts about a region.
typedef struct ucp_mem_attr ucp_mem_attr_t;

// Advice about memory.
typedef enum ucp_mem_advice ucp_mem_advice_t;

// What `ucp_mem_advise` takes. Every field is required.
struct ucp_mem_advise_params {
    // The fields given.
    uint64_t field_mask;
    // The start of a range within the region.
    void *address;
    // Its size in bytes.
    size_t length;
    // How it will be used.
    ucp_mem_advice_t advice;
};

// Advice about a range.
typedef struct ucp_mem_advise_params ucp_mem_advise_params_t;

// What `ucp_memh_pack` takes.
struct ucp_memh_pack_params {
    // The fields given.
    uint64_t field_mask;
    // Bits of `ucp_memh_pack_flags`.
    uint64_t flags;
};

// The parameters of a packing.
typedef struct ucp_memh_pack_params ucp_memh_pack_params_t;

// What `ucp_memh_buffer_release` takes.
struct ucp_memh_buffer_release_params {
    // The fields given: there are none yet.
    uint64_t field_mask;
};

// The parameters of a release.
typedef struct ucp_memh_buffer_release_params ucp_memh_buffer_release_params_t;

// What `ucp_request_query` reports.
struct ucp_request_attr {
    // The fields wanted.
    uint64_t field_mask;
    // The caller's buffer for a description.
    char *debug_string;
    // Its size. Required with it.
    size_t debug_string_size;
    // As from `ucp_request_check_status`.
    ucs_status_t status;
    // Always host.
    ucs_memory_type_t mem_type;
};

// Facts about a request.
typedef struct ucp_request_attr ucp_request_attr_t;

// Ends a deprecated stream receive.
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

// An endpoint that has stream data to read.
struct ucp_stream_poll_ep {
    // The endpoint.
    ucp_ep_h ep;
    // Its `user_data`.
    void *user_data;
    // Always 0.
    unsigned int flags;
    // Unused.
    uint8_t reserved[16];
};

// A result of `ucp_stream_worker_poll`.
typedef struct ucp_stream_poll_ep ucp_stream_poll_ep_t;

// A probed message. One that the probe removed must go to `ucp_tag_msg_recv_nbx`.
typedef struct ucp_recv_desc *ucp_tag_message_h;

// Ends a deprecated tagged receive.
typedef void (*ucp_tag_recv_callback_t)(void *request,
                                        ucs_status_t status,
                                        ucp_tag_recv_info_t *info);

// One word of a set of CPUs.
typedef unsigned long ucs_cpu_mask_t;

// A set of CPUs.
struct ucs_cpu_set {
    // One bit for each CPU.
    ucs_cpu_mask_t ucs_bits[16];
};

// A set of CPUs, for the `UCS_CPU_` macros.
typedef struct ucs_cpu_set ucs_cpu_set_t;

// What `ucp_worker_create` takes.
struct ucp_worker_params {
    // The fields given.
    uint64_t field_mask;
    // Which threads will call the worker; by default one.
    ucs_thread_mode_t thread_mode;
    // The CPUs near which to allocate. Ignored.
    ucs_cpu_set_t cpu_mask;
    // Bits of `ucp_wakeup_event_t`.
    unsigned int events;
    // What `event_fd` reports in `data.ptr` for this worker.
    void *user_data;
    // An epoll set of the caller's, to which the worker adds its descriptor.
    int event_fd;
    // Bits of `ucp_worker_flags_t`. Ignored.
    uint64_t flags;
    // A name for queries and listings.
    const char *name;
    // A power of two, or 0, that divides the address of the data that active-message handlers get.
    size_t am_alignment;
    // A number that listeners see, if the endpoint is told to send it.
    uint64_t client_id;
};

// The parameters of a worker.
typedef struct ucp_worker_params ucp_worker_params_t;

// What `ucp_worker_query` reports.
struct ucp_worker_attr {
    // The fields wanted.
    uint64_t field_mask;
    // Which threads may call the worker.
    ucs_thread_mode_t thread_mode;
    // Bits of `ucp_worker_address_flags_t`.
    uint32_t address_flags;
    // The address, to be given back to `ucp_worker_release_address`.
    ucp_address_t *address;
    // Its size in bytes.
    size_t address_length;
    // The longest header of an active message.
    size_t max_am_header;
    // The worker's name.
    char name[UCP_ENTITY_NAME_MAX];
    // A size that holds any text from `ucp_request_query`.
    size_t max_debug_string;
};

// Facts about a worker.
typedef struct ucp_worker_attr ucp_worker_attr_t;

// What `ucp_worker_address_query` reports.
struct ucp_worker_address_attr {
    // The fields wanted.
    uint64_t field_mask;
    // A number that no other worker has.
    uint64_t worker_uid;
};

// Facts about an address.
typedef struct ucp_worker_address_attr ucp_worker_address_attr_t;

// One piece of a scattered buffer.
struct ucp_dt_iov {
    // Its first byte.
    void *buffer;
    // Its size in bytes.
    size_t length;
};

// A piece of a buffer.
typedef struct ucp_dt_iov ucp_dt_iov_t;

// The sources of several puts, as arrays with an entry for each.
struct ucp_dt_local_sgl {
    // The fields given.
    uint64_t field_mask;
    // Where each starts. Required.
    void *const *buffers;
    // The size of its blocks. Required.
    const size_t *lengths;
    // The region that it lies in.
    const ucp_mem_h *memhs;
    // The number of its blocks; by default one. They land one after the other.
    const size_t *counts;
    // The distance from the start of one block to the start of the next.
    const size_t *strides;
};

// A list of sources.
typedef struct ucp_dt_local_sgl ucp_dt_local_sgl_t;

// The targets of several puts, as arrays with an entry for each.
struct ucp_dt_remote_sgl {
    // The fields given.
    uint64_t field_mask;
    // Where each starts. Required.
    const uint64_t *remote_addrs;
    // Its size, which must be that of its source.
    const size_t *lengths;
    // Its key. Required.
    const ucp_rkey_h *rkeys;
};

// A list of targets.
typedef struct ucp_dt_remote_sgl ucp_dt_remote_sgl_t;

// A flag of a close.
typedef enum ucp_ep_close_flags ucp_ep_close_flags_t;

// A field of an estimate's question.
typedef enum ucp_ep_perf_param_field ucp_ep_perf_param_field_t;

// A field of an estimate.
typedef enum ucp_ep_perf_attr_field ucp_ep_perf_attr_field_t;

// A fact about an active message.
typedef enum ucp_am_recv_attr ucp_am_recv_attr_t;

// A flag of a stream receive.
typedef enum ucp_stream_recv_flags ucp_stream_recv_flags_t;

// A bit of `op_attr_mask`.
typedef enum ucp_op_attr ucp_op_attr_t;

// A field of a request's facts.
typedef enum ucp_request_attr_field ucp_req_attr_field;

// A worker's flag.
typedef enum ucp_worker_flags ucp_worker_flags_t;

// A kind of event.
typedef enum ucp_wakeup_event_types ucp_wakeup_event_t;

// An address's flag.
typedef enum ucp_worker_address_flags ucp_worker_address_flags_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Sets or removes the handler of an id. Messages that come before their handler wait for it, but once
// one has been removed a rendezvous fails at its sender with `UCS_ERR_INVALID_PARAM`.
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker,
                                            const ucp_am_handler_param_t *param);

// Deprecated: `ucp_worker_set_am_recv_handler`. This handler gets the data of any message whole.
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker,
                                       uint16_t id,
                                       ucp_am_callback_t cb,
                                       void *arg,
                                       uint32_t _flags);

// Sends a header and data to the peer's handler of `id`. The header is always copied.
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep,
                                 unsigned int id,
                                 const void *header,
                                 size_t header_length,
                                 const void *buffer,
                                 size_t count,
                                 const ucp_request_param_t *param);

// Deprecated: `ucp_am_send_nbx` with no header. The data always travels at once.
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep,
                                uint16_t id,
                                const void *buffer,
                                size_t count,
                                ucp_datatype_t datatype,
                                ucp_send_callback_t cb,
                                unsigned int flags);

// Receives the data that a handler was given, or the descriptor for it, inside the handler or after
// it kept it. That uses `data_desc` up, even if the call fails. A `count` of 0 drops a rendezvous.
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker,
                                      void *data_desc,
                                      void *buffer,
                                      size_t count,
                                      const ucp_request_param_t *param);

// Gives back data or a descriptor that a handler kept. The sender of a rendezvous then completes.
void ucp_am_data_release(ucp_worker_h worker, void *data);

// Applies an atomic to an aligned word of a peer's region. `buffer` is one element of
// `ucp_dt_make_contig(4)` or `(8)`, and is free when the call returns. With a `reply_buffer`, the old
// word is stored there. Without one it is done at once, and a flush says when it has taken effect.
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep,
                                   ucp_atomic_op_t opcode,
                                   const void *buffer,
                                   size_t count,
                                   uint64_t remote_addr,
                                   ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

// Deprecated: `ucp_atomic_op_nbx` with no reply, on a word of `op_size` bytes.
ucs_status_t ucp_atomic_post(ucp_ep_h ep,
                             ucp_atomic_post_op_t opcode,
                             uint64_t value,
                             size_t op_size,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey);

// Deprecated: `ucp_atomic_op_nbx` with a reply, on a word of `op_size` bytes.
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep,
                                     ucp_atomic_fetch_op_t opcode,
                                     uint64_t value,
                                     void *result,
                                     size_t op_size,
                                     uint64_t remote_addr,
                                     ucp_rkey_h rkey,
                                     ucp_send_callback_t cb);

// Deprecated: a 32-bit add with no reply.
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// Deprecated: a 32-bit fetch-and-add that progresses until it has ended.
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep,
                               uint32_t add,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint32_t *result);

// Deprecated: a 32-bit swap that progresses until it has ended.
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep,
                               uint32_t swap,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint32_t *result);

// Deprecated: a 32-bit compare-and-swap that progresses until it has ended.
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep,
                                uint32_t compare,
                                uint32_t swap,
                                uint64_t remote_addr,
                                ucp_rkey_h rkey,
                                uint32_t *result);

// Deprecated: a 64-bit add with no reply.
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// Deprecated: a 64-bit fetch-and-add that progresses until it has ended.
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep,
                               uint64_t add,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint64_t *result);

// Deprecated: a 64-bit swap that progresses until it has ended.
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep,
                               uint64_t swap,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint64_t *result);

// Deprecated: a 64-bit compare-and-swap that progresses until it has ended.
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep,
                                uint64_t compare,
                                uint64_t swap,
                                uint64_t remote_addr,
                                ucp_rkey_h rkey,
                                uint64_t *result);

// Reads the `NAME=VALUE` lines of each `ucx.conf`, and of `filename` if it is given and exists, then
// the `UCX_` variables, then those with `env_prefix`, such as `UCX_MPI_TLS` and `MPI_UCX_TLS`.
ucs_status_t ucp_config_read(const char *env_prefix,
                             const char *filename,
                             ucp_config_t **config_p);

// Frees settings. Contexts made from them keep their own copy.
void ucp_config_release(ucp_config_t *config);

// Changes the setting `name`, such as `TLS`. One that rucx lacks is accepted, and has no effect.
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

// Lists the settings, in the form that `ucp_config_read` takes from a file.
void ucp_config_print(const ucp_config_t *config,
                      FILE *stream,
                      const char *title,
                      ucs_config_print_flags_t print_flags);

// Makes a context. Programs call `ucp_init`, which passes the version of their header.
ucs_status_t ucp_init_version(unsigned int api_major_version,
                              unsigned int api_minor_version,
                              const ucp_params_t *params,
                              const ucp_config_t *config,
                              ucp_context_h *context_p);

// Frees a context, after its workers have been destroyed and its regions unmapped.
void ucp_cleanup(ucp_context_h context);

// Reports facts about a context.
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

// Lists a context's lanes and devices, and says why any lane is missing.
void ucp_context_print_info(ucp_context_h context, FILE *stream);

// Makes a datatype whose buffers the caller's functions pack and unpack. It serves messages and
// streams, not puts and gets. `ops` is copied.
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops,
                                   void *context,
                                   ucp_datatype_t *datatype_p);

// Frees a generic datatype; operations that use it go on. It does nothing for any other.
void ucp_dt_destroy(ucp_datatype_t datatype);

// Reports how many bytes a buffer of this datatype packs into.
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

// Gives `UCS_ERR_UNSUPPORTED`: the list would be for a GPU kernel.
ucs_status_t ucp_device_local_mem_list_create(const void *_params, void *_mem_list_h);

// The same, for a list of peers' memory.
ucs_status_t ucp_device_remote_mem_list_create(const void *_params, void *_mem_list_h);

// Has no effect, since no list is ever made.
void ucp_device_mem_list_release(void *_mem_list_h);

// Makes an endpoint. It never waits: operations queue until the peer has been reached.
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

// Deprecated. Changes an endpoint's `err_handler`, `user_data` or `name`, at once.
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

// Closes an endpoint once what it sent has been delivered, or with `UCP_EP_CLOSE_FLAG_FORCE`
// cancels that. The handle is gone whatever the result; its requests and keys stay valid.
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

// Deprecated: `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`.
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned int mode);

// Deprecated: `ucp_ep_close_nbx` with no flag.
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);

// Deprecated: `ucp_ep_close_nbx` with no flag, progressing until it has ended.
void ucp_ep_destroy(ucp_ep_h ep);

// Reports facts about an endpoint. Asking for socket addresses that it lacks gives
// `UCS_ERR_NOT_CONNECTED`.
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

// Estimates the time of a message from typical figures for the lane. It measures nothing.
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep,
                                  const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

// Describes an endpoint: its peer, its lane and the protocol for each size of message.
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

// Ends when the endpoint's earlier puts, gets and atomics have taken effect. It gives the error of
// any that the target refused.
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

// Deprecated: `ucp_ep_flush_nbx`.
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned int _flags, ucp_send_callback_t cb);

// Deprecated: `ucp_ep_flush_nbx`, progressing until it has ended.
ucs_status_t ucp_ep_flush(ucp_ep_h ep);

// Flushes every endpoint of the worker.
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

// Deprecated: `ucp_worker_flush_nbx`.
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker,
                                     unsigned int _flags,
                                     ucp_send_callback_t cb);

// Deprecated: `ucp_worker_flush_nbx`, progressing until it has ended.
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

// On each endpoint, later puts, gets and atomics take effect after the earlier ones. It never waits.
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

// Reads a key that a peer packed, for accesses through `ep`. It never waits for the peer.
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

// Frees a key. Operations that use it go on.
void ucp_rkey_destroy(ucp_rkey_h rkey);

// Gives a pointer in this process to the peer's `raddr`, valid as long as the key. A region that is
// not mapped here gives `UCS_ERR_UNREACHABLE`. If its owner has to send it, that is awaited for up to a second.
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey,
                          uint64_t raddr,
                          void **addr_p);

// Orders two keys: `result` is below, at or above 0. Equal keys allow the same accesses.
ucs_status_t ucp_rkey_compare(ucp_worker_h worker,
                              ucp_rkey_h rkey1,
                              ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params,
                              int *result);

// Reports the version of the API that the library implements.
void ucp_get_version(unsigned int *major_version,
                     unsigned int *minor_version,
                     unsigned int *release_number);

// The API's version and rucx's, such as `1.22.0-rucx-0.1.0`.
const char *ucp_get_version_string(void);

// Reports facts about the library.
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

// With `UCM_EVENT_VM_UNMAPPED`, promises that `ucm_vm_munmap` will announce all memory before it loses
// its pages. The promise lasts until the next context to be made has been cleaned up.
void ucm_set_external_event(int events);

// Takes that promise back.
void ucm_unset_external_event(int events);

// Succeeds: where rucx can get no memory events, it caches no registration.
ucs_status_t ucm_test_events(int _events);

// Succeeds: rucx takes the caller's word.
ucs_status_t ucm_test_external_events(int _events);

// Drops the cached registrations of this memory. It takes no lock and allocates nothing.
void ucm_vm_munmap(void *address, size_t length);

// Listens on a socket address. One that is in use gives `UCS_ERR_BUSY`.
ucs_status_t ucp_listener_create(ucp_worker_h worker,
                                 const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

// Stops listening. Endpoints that came through the listener stay.
void ucp_listener_destroy(ucp_listener_h listener);

// Reports where a listener listens.
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

// Turns a client down: its endpoint fails with `UCS_ERR_REJECTED`.
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

// Reports facts about a waiting client.
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

// Makes a region of the caller's memory, or allocates one. It serves every worker of the context.
ucs_status_t ucp_mem_map(ucp_context_h context,
                         const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

// Ends every peer's access to a region, and frees its memory if the library allocated it.
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

// Reports where a region is.
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

// Passes advice about a part of a region on to the kernel.
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

// Allocates a region for a moment and describes it. `mem_spec` is a size such as `4m` or `4m,host`.
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

// Makes the bytes that a peer gives to `ucp_ep_rkey_unpack`.
ucs_status_t ucp_memh_pack(ucp_mem_h memh,
                           const ucp_memh_pack_params_t *params,
                           void **buffer_p,
                           size_t *buffer_size_p);

// Frees what `ucp_memh_pack` made.
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *_params);

// Deprecated: `ucp_memh_pack`.
ucs_status_t ucp_rkey_pack(ucp_context_h _context,
                           ucp_mem_h memh,
                           void **rkey_buffer_p,
                           size_t *size_p);

// Deprecated: `ucp_memh_buffer_release`.
void ucp_rkey_buffer_release(void *rkey_buffer);

// `UCS_INPROGRESS`, or how the request ended.
ucs_status_t ucp_request_check_status(void *request);

// Deprecated: `ucp_request_check_status`.
int ucp_request_is_completed(void *request);

// As `ucp_request_check_status`; if the tagged receive has ended, it fills `info` too.
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

// As `ucp_request_check_status`; if the stream receive has ended, it gives its length too.
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

// Deprecated: `ucp_tag_recv_request_test`.
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);

// Reports facts about a request.
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

// Ends a request with `UCS_ERR_CANCELED`, and runs its callback, if nothing of it has left or
// arrived. Any other goes on. It must still be freed.
void ucp_request_cancel(ucp_worker_h worker, void *request);

// Gives a request back. If it has not ended, its operation goes on but its callback will not run.
void ucp_request_free(void *request);

// Deprecated: as `ucp_request_free`, but the callback still runs.
void ucp_request_release(void *request);

// Deprecated, and returns null, as in UCX. Allocate requests as `ucp_context_query` says.
void *ucp_request_alloc(ucp_worker_h _worker);

// Writes to `remote_addr` of a peer's region. When it ends the buffer is free; only a flush says
// that the bytes have landed. The datatype is contiguous, a vector or a list.
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep,
                             const void *buffer,
                             size_t count,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

// Reads from `remote_addr` of a peer's region. The datatype is contiguous or a vector.
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep,
                             void *buffer,
                             size_t count,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

// Deprecated: `ucp_put_nbx`.
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep,
                            const void *buffer,
                            size_t length,
                            uint64_t remote_addr,
                            ucp_rkey_h rkey,
                            ucp_send_callback_t cb);

// Deprecated: `ucp_get_nbx`.
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep,
                            void *buffer,
                            size_t length,
                            uint64_t remote_addr,
                            ucp_rkey_h rkey,
                            ucp_send_callback_t cb);

// Deprecated: `ucp_put_nbx` with no request. After `UCS_INPROGRESS`, a flush frees the buffer.
ucs_status_t ucp_put_nbi(ucp_ep_h ep,
                         const void *buffer,
                         size_t length,
                         uint64_t remote_addr,
                         ucp_rkey_h rkey);

// Deprecated: `ucp_get_nbx` with no request. After `UCS_INPROGRESS`, a flush fills the buffer.
ucs_status_t ucp_get_nbi(ucp_ep_h ep,
                         void *buffer,
                         size_t length,
                         uint64_t remote_addr,
                         ucp_rkey_h rkey);

// Deprecated: `ucp_put_nbx`, progressing until it has ended.
ucs_status_t ucp_put(ucp_ep_h ep,
                     const void *buffer,
                     size_t length,
                     uint64_t remote_addr,
                     ucp_rkey_h rkey);

// Deprecated: `ucp_get_nbx`, progressing until it has ended.
ucs_status_t ucp_get(ucp_ep_h ep,
                     void *buffer,
                     size_t length,
                     uint64_t remote_addr,
                     ucp_rkey_h rkey);

// Writes to the stream that the peer reads from its end of this endpoint.
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep,
                                     const void *buffer,
                                     size_t count,
                                     const ucp_request_param_t *param);

// Deprecated: `ucp_stream_send_nbx`.
ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep,
                                    const void *buffer,
                                    size_t count,
                                    ucp_datatype_t datatype,
                                    ucp_send_callback_t cb,
                                    unsigned int _flags);

// Reads one or more whole elements from the stream. If it returns null, `length` has the bytes.
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep,
                                     void *buffer,
                                     size_t count,
                                     size_t *length,
                                     const ucp_request_param_t *param);

// Deprecated: `ucp_stream_recv_nbx`.
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep,
                                    void *buffer,
                                    size_t count,
                                    ucp_datatype_t datatype,
                                    ucp_stream_recv_callback_t cb,
                                    size_t *length,
                                    unsigned int flags);

// Lends the next bytes of the stream, until `ucp_stream_data_release`. Null means none for now.
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);

// Gives back what `ucp_stream_recv_data_nb` lent.
void ucp_stream_data_release(ucp_ep_h ep, void *data);

// Lists up to `max_eps` endpoints that have unread stream data, and returns how many, or a negative
// status. If there are more, the next call goes on from there.
ssize_t ucp_stream_worker_poll(ucp_worker_h worker,
                               ucp_stream_poll_ep_t *poll_eps,
                               size_t max_eps,
                               unsigned int _flags);

// Sends a tagged message. Those of one endpoint match in the order that they were sent. A large
// one ends only once it has been received; with `UCP_OP_ATTR_FLAG_FAST_CMPL`, none below 256 KiB is large.
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep,
                                  const void *buffer,
                                  size_t count,
                                  ucp_tag_t tag,
                                  const ucp_request_param_t *param);

// As `ucp_tag_send_nbx`, but at any size it ends only once a receive has matched it.
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep,
                                       const void *buffer,
                                       size_t count,
                                       ucp_tag_t tag,
                                       const ucp_request_param_t *param);

// Receives the oldest message, from any peer, whose tag equals `tag` in the bits of `tag_mask`. One
// that is longer than the buffer gives `UCS_ERR_MESSAGE_TRUNCATED`.
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker,
                                  void *buffer,
                                  size_t count,
                                  ucp_tag_t tag,
                                  ucp_tag_t tag_mask,
                                  const ucp_request_param_t *param);

// Finds the message that such a receive would match now, or returns null. With `remove`, only
// `ucp_tag_msg_recv_nbx` can receive it from then on.
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker,
                                   ucp_tag_t tag,
                                   ucp_tag_t tag_mask,
                                   int remove,
                                   ucp_tag_recv_info_t *info);

// Receives a message that a probe removed.
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker,
                                      void *buffer,
                                      size_t count,
                                      ucp_tag_message_h message,
                                      const ucp_request_param_t *param);

// Deprecated: `ucp_tag_send_nbx`.
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep,
                                 const void *buffer,
                                 size_t count,
                                 ucp_datatype_t datatype,
                                 ucp_tag_t tag,
                                 ucp_send_callback_t cb);

// Deprecated: `ucp_tag_send_nbx` with the caller's request, which `UCS_INPROGRESS` says to watch.
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep,
                              const void *buffer,
                              size_t count,
                              ucp_datatype_t datatype,
                              ucp_tag_t tag,
                              void *req);

// Deprecated: `ucp_tag_send_sync_nbx`. It never returns null.
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep,
                                      const void *buffer,
                                      size_t count,
                                      ucp_datatype_t datatype,
                                      ucp_tag_t tag,
                                      ucp_send_callback_t cb);

// Deprecated: `ucp_tag_recv_nbx`. It never returns null, and the callback may run inside it.
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker,
                                 void *buffer,
                                 size_t count,
                                 ucp_datatype_t datatype,
                                 ucp_tag_t tag,
                                 ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb);

// Deprecated: `ucp_tag_recv_nbx` with the caller's request, which `UCS_OK` says to watch.
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker,
                              void *buffer,
                              size_t count,
                              ucp_datatype_t datatype,
                              ucp_tag_t tag,
                              ucp_tag_t tag_mask,
                              void *req);

// Deprecated: `ucp_tag_msg_recv_nbx`. It never returns null, and the callback may run inside it.
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker,
                                     void *buffer,
                                     size_t count,
                                     ucp_datatype_t datatype,
                                     ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb);

// Makes a worker, and opens its lanes.
ucs_status_t ucp_worker_create(ucp_context_h context,
                               const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);

// Frees a worker with its endpoints, its listeners and the data that it lent. Requests that are
// outstanding become `UCS_ERR_CANCELED`, without their callbacks.
void ucp_worker_destroy(ucp_worker_h worker);

// Reports facts about a worker, its address among them.
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);

// Deprecated: `ucp_worker_query`.
ucs_status_t ucp_worker_get_address(ucp_worker_h worker,
                                    ucp_address_t **address_p,
                                    size_t *address_length_p);

// Frees an address that a worker gave.
void ucp_worker_release_address(ucp_worker_h _worker, ucp_address_t *address);

// Reports facts about any worker's address.
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

// Describes a worker and its lanes.
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

// Takes what has arrived, sends what waits and runs the callbacks that are due. It never blocks,
// and returns 0 if nothing happened.
unsigned int ucp_worker_progress(ucp_worker_h worker);

// Gives the descriptor to sleep on after `ucp_worker_arm`. It stays the worker's. A worker that was
// given an `event_fd` returns `UCS_ERR_UNSUPPORTED`.
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

// Makes the next event turn the descriptor readable. After `UCS_ERR_BUSY` do not sleep: progress,
// and arm again.
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

// Sleeps until there is something to progress, the worker is signalled, or a signal handler runs.
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

// A pause for a loop that watches `address`. It yields the CPU, and may return with no change.
void ucp_worker_wait_mem(ucp_worker_h _worker, void *_address);

// Ends the worker's present or next sleep. Any thread may call it, in any thread mode.
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// Marks this header as rucx's.
#define UCP_API_RUCX 1

// Versions as numbers that compare.
#define UCP_VERSION_MAJOR_SHIFT 24
#define UCP_VERSION_MINOR_SHIFT 16
#define UCP_VERSION(major, minor) \
    ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

// Second names.
#define UCP_AM_SEND_REPLY UCP_AM_SEND_FLAG_REPLY
#define UCS_MEMORY_TYPE_UNKNOWN UCS_MEMORY_TYPE_LAST

// What a put with a list of targets passes for the single address and key.
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

// Bits and bytes.
#define UCS_BIT(n) (1UL << (n))
#define UCS_MASK(n) ((n) < 64 ? UCS_BIT((n) & 63) - 1 : ~0UL)
#define UCS_PTR_BYTE_OFFSET(pointer, bytes) ((void *)((uintptr_t)(pointer) + (uintptr_t)(bytes)))
#define UCS_BIT_GET(value, n) ((int)((value) >> (n) & 1))

// Hints for the compiler, and a statement that compiles only if a constant is true.
#define ucs_likely(condition) __builtin_expect(!!(condition), 1)
#define ucs_unlikely(condition) __builtin_expect(!!(condition), 0)
#define UCS_STATIC_ASSERT(condition) (void)sizeof(char[(condition) ? 1 : -1]);

// A device's number within its host. rucx gives none.
typedef uint8_t ucs_sys_device_t;
#define UCS_SYS_DEVICE_ID_UNKNOWN UINT8_MAX

#ifdef __cplusplus
extern "C" {
#endif

// What a status means, in UCX's words. The text lasts for ever.
const char *ucs_status_string(ucs_status_t status);

// In libucs: the name of each thread mode and each memory type.
extern const char *ucs_thread_mode_names[];
extern const char *ucs_memory_type_names[];

#ifdef __cplusplus
}
#endif

// Kinds of status.
#define UCS_STATUS_IS_ERR(status) ((status) < UCS_OK)
#define UCS_IS_LINK_ERROR(status) \
    (UCS_ERR_LAST_LINK_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

static inline int rucx_ptr_is_error(uintptr_t bits) { return bits >= (uintptr_t)UCS_ERR_LAST; }

static inline int rucx_ptr_is_request(uintptr_t bits) { return bits && !rucx_ptr_is_error(bits); }

static inline ucs_status_t rucx_ptr_status(uintptr_t bits)
{
    return (ucs_status_t)(rucx_ptr_is_request(bits) ? (intptr_t)UCS_INPROGRESS : (intptr_t)bits);
}

// Reading and making a ucs_status_ptr_t. A request reads as UCS_INPROGRESS.
#define UCS_PTR_IS_ERR(result) rucx_ptr_is_error((uintptr_t)(result))
#define UCS_PTR_IS_PTR(result) rucx_ptr_is_request((uintptr_t)(result))
#define UCS_PTR_STATUS(result) rucx_ptr_status((uintptr_t)(result))
#define UCS_PTR_RAW_STATUS(result) ((ucs_status_t)(intptr_t)(result))
#define UCS_STATUS_PTR(status) ((ucs_status_ptr_t)(intptr_t)(status))

// Datatypes: elements of a size, an array of ucp_dt_iov_t, and a list for ucp_put_nbx.
#define ucp_dt_make_contig(size) ((ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

static inline void rucx_cpu_assign(size_t cpu, ucs_cpu_set_t *set, int member)
{
    if (cpu < UCS_CPU_SETSIZE) {
        ucs_cpu_mask_t *word = &set->ucs_bits[cpu / 64], bit = UCS_BIT(cpu % 64);
        *word = member ? *word | bit : *word & ~bit;
    }
}

static inline void rucx_cpu_zero(ucs_cpu_set_t *set)
{
    size_t word = UCS_CPU_SETSIZE / 64;
    while (word--) set->ucs_bits[word] = 0;
}

// Sets of CPUs.
#define UCS_CPU_ZERO(set) rucx_cpu_zero(set)
#define UCS_CPU_SET(cpu, set) rucx_cpu_assign((size_t)(cpu), set, 1)
#define UCS_CPU_CLR(cpu, set) rucx_cpu_assign((size_t)(cpu), set, 0)

static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    return 0 <= cpu && cpu < UCS_CPU_SETSIZE && (set->ucs_bits[cpu / 64] >> cpu % 64 & 1);
}

// Makes a context. With a null config, the settings come from the environment.
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

#endif
