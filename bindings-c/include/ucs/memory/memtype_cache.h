// UCX remembers which addresses are a GPU's. rucx takes all memory for the host's, so these calls
// behave as UCX's do under UCX_MEMTYPE_CACHE=n. MIT OR Apache-2.0.

#ifndef UCS_MEMTYPE_CACHE_H_
#define UCS_MEMTYPE_CACHE_H_

#include <ucp/api/ucp.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ucs_memory_info {
    ucs_memory_type_t type;
    ucs_sys_device_t sys_dev;
    void *base_address;
    size_t alloc_length;
    uint8_t mem_flags;
} ucs_memory_info_t;

// Gives UCS_ERR_UNSUPPORTED.
ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, ucs_memory_info_t *mem_info);

// Has no effect. Sources for UCX 1.22 pass flags after the device, and older ones do not.
void ucs_memtype_cache_update(const void *address, size_t size, ucs_memory_type_t mem_type,
                              ucs_sys_device_t sys_dev, ...);

#ifdef __cplusplus
}
#endif

#endif
