// libucs: what libfabric, Mercury and Open MPI use of it.

#include "private.h"

#include <ucs/memory/memtype_cache.h>

const char *ucs_thread_mode_names[] = {"single", "serialized", "multi"};

const char *ucs_memory_type_names[] = {"host",    "cuda",      "cuda-managed", "rocm",  "rocm-managed", "rdma",
                                       "ze-host", "ze-device", "ze-managed",   "gaudi", "unknown",      NULL};

void ucs_log_push_handler(ucs_log_func_t handler) { rucx_log_push(handler); }

void ucs_log_pop_handler(void) { rucx_log_pop(); }

ucs_status_t ucs_memtype_cache_lookup(const void *address, size_t size, ucs_memory_info_t *mem_info)
{
    return UCS_ERR_UNSUPPORTED;
}

void ucs_memtype_cache_update(const void *address, size_t size, ucs_memory_type_t mem_type,
                              ucs_sys_device_t sys_dev, ...)
{
}
