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
