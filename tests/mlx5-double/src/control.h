/* What tests steer and see. The process's lock guards all of it. */
#pragma once

#include <stdint.h>

enum { MAX_PORTS = 8, MAX_LIST = 16 };
#define NONE UINT64_MAX

struct list {
    uint64_t count, item[MAX_LIST];
};

static inline uint64_t list_item(const struct list *list, unsigned n, uint64_t missing)
{
    return n < list->count ? list->item[n] : missing;
}

/* The settings that describe devices. A context keeps those that it was opened under. */
struct hardware {
    uint64_t devices, ports, host, roce, roce_ports, no_dc, no_atomics, max_msg_sz, doorbells;
    uint64_t max_dc_rd_atomic, global_tclass;
    struct list subnets, speeds, numa_nodes, pkeys;
};

enum carry { CARRY_UP, CARRY_DOWN, CARRY_NONE };

extern struct settings {
    struct hardware hardware;
    uint64_t memlock, delay_us, retry_ms, hold, down;
    uint64_t masked_widths, masked_wrong, masked_reply8_be, masked_carry;
    uint64_t fail_nth, fail_dct, fail_status, fail_resolve, cq_error, device_fatal;
    uint64_t abort, refusals;
} settings;

/* clang-format off */
#define COUNTERS(X)                                                                                \
    X(rc_qps) X(dcts) X(dcis) X(ud_qps) X(qps_created) X(qp_resets) X(last_dct) X(ahs)             \
    X(resolutions) X(mrs) X(relaxed_mrs) X(registrations) X(pinned) X(posted_receives)             \
    X(requests) X(signalled) X(inlined) X(fenced) X(sends) X(writes) X(reads) X(atomics)           \
    X(raw_masked) X(rc_requests) X(dc_requests) X(ud_requests) X(last_traffic_class) X(last_pkey)  \
    X(rnr_naks) X(injected) X(rejections)
/* clang-format on */
#define DECLARE_COUNTER(name) uint64_t name;
extern struct counts {
    COUNTERS(DECLARE_COUNTER)
    uint64_t bytes[MAX_PORTS];
} counts;

#define EXPORT __attribute__((visibility("default")))
EXPORT int mlx5_double_set(const char *name, const char *value);
EXPORT uint64_t mlx5_double_count(const char *name);

/* Each prints the reason and returns `result`. A rejection is a misuse. A refusal is one unless
 * the test expects bad keys from a peer or a user. A correct program may be declined. */
#define REPORT __attribute__((format(printf, 2, 3)))
int reject(int result, const char *format, ...) REPORT;
int refuse(int result, const char *format, ...) REPORT;
int decline(int result, const char *format, ...) REPORT;
