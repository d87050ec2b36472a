/* One process's kernel objects, and the requests of its NIC. A single lock guards them all. */
#pragma once

#include "control.h"
#include "fabric.h"
#include <rdma/mlx5-abi.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    MAX_SGE = 30,
    MAX_WR = 32768,
    MAX_CQE = (1 << 22) - 1,
    MAX_RD_ATOMIC = 16,
    MAX_MESSAGE = 1 << 30,
    MAX_ATOMIC = 32,
    MAX_REQUEST_BYTES = 1024,
    GID_TABLE = 8,
    SEGMENT = 16,
    NUMBER_MASK = 0xffffff,
};
enum { MICROSECOND = 1000, MILLISECOND = 1000000, SECOND = 1000000000 };
#define NEVER UINT64_MAX
#define REMOTE_RIGHTS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* An open device node. */
struct context {
    LIST_ENTRY(context) link;
    int device;
    struct hardware hardware;
    char *pages; /* those that libmlx5 maps as doorbell registers */
    struct channel *events;
    LIST_HEAD(, record_page) record_pages;
};

/* In an order in which they can be destroyed. */
enum object_type { OBJECT_QP, OBJECT_AH, OBJECT_SRQ, OBJECT_CQ, OBJECT_MR, OBJECT_PD };

/* The start of everything that has a handle. */
struct object {
    enum object_type type;
    struct context *context;
    uint32_t handle;
    unsigned users;
};

/* What libibverbs calls an object in events, and how many of them it has read. */
struct subject {
    uint64_t name;
    uint32_t taken;
};

struct pins {
    size_t bytes;
    struct record_page *page;
};

struct cq {
    struct object object;
    LIST_ENTRY(cq) link;
    struct subject errors, completions;
    struct channel *channel;
    struct pins pins;
    uint8_t *entries;
    __be32 *record;
    uint32_t capacity, stride, produced, solicited, notices;
    bool may_overrun, overrun;
};

/* An entry of 64 bytes is the second half of this. */
struct completion {
    uint8_t wide[64];
    struct mlx5_cqe64 entry;
};

struct rq {
    LIST_ENTRY(rq) link;
    struct ring *ring;
    uint32_t completed;
    bool overflowed;
    struct srq *srq; /* it belongs to one of these two */
    struct qp *qp;
};

struct srq {
    struct object object;
    struct object *pd;
    struct subject subject;
    struct pins pins;
    struct rq rq;
    uint32_t limit;
};

/* How far a request has got. It lies at the index of the request's first block. */
struct progress {
    uint64_t due, silent_since, issued_at;
    struct receipt receipt;
    uint32_t rnr_naks;
    uint16_t blocks;
    uint8_t opcode, status;
    bool fetches, fenced, signalled;
};

struct qp {
    struct object object;
    struct object *pd;
    struct cq *send_cq, *receive_cq;
    struct srq *srq;
    struct subject subject;
    struct pins pins;
    enum qp_kind kind;
    enum ibv_qp_state state;
    struct ib_uverbs_modify_qp attr;
    struct mlx5_ib_create_qp layout;
    bool signal_all;
    struct port port;
    struct path path;
    uint16_t pkey;
    uint32_t index, number;
    uint64_t epoch;
    struct target *target;
    struct rq rq;

    struct doorbell *doorbell;
    LIST_ENTRY(qp) doorbell_link;
    uint64_t unrung_for;
    bool corrupt; /* its doorbells are no longer heard */

    /* In blocks: reported <= retired <= issued <= posted. */
    uint32_t reported, retired, issued, posted;
    struct progress *progress;
    unsigned fetches; /* reads and atomics issued but not retired */
    bool halted, busy;
    TAILQ_ENTRY(qp) busy_link;
};

enum operation { OP_NOTHING, OP_SEND, OP_WRITE, OP_READ, OP_SWAP, OP_ADD };

struct request {
    enum operation operation;
    uint8_t opcode;
    bool signalled, fenced, solicited, with_imm, masked, inlined;
    struct path path;
    uint64_t remote, key, length;
    uint32_t blocks, rkey, imm, destination, width;
    /* In host order. For an addition, `mask` holds the field boundaries. */
    uint64_t value[4], compare[4], mask[4], compare_mask[4];
    int count;
    struct piece {
        uint64_t address;
        uint32_t length, lkey;
        bool inlined;
    } pieces[MAX_REQUEST_BYTES / SEGMENT];
    _Alignas(16) uint8_t bytes[MAX_REQUEST_BYTES];
};

/* One try at a request. */
struct transfer {
    struct qp *qp;
    struct request request;
    struct iovec local[MAX_REQUEST_BYTES / SEGMENT];
    int count;
    uint64_t length;
    bool check_only;
    bool scattered; /* the result goes to `result`, for the completion to carry */
    uint8_t result[64];
    struct receipt receipt; /* set if it used a receive */
    uint8_t rnr_timer;      /* set with ANSWER_RNR */
};

static inline bool fetches(const struct request *r)
{
    return r->operation >= OP_READ;
}
static inline uint32_t read_record(const void *word)
{
    return be32toh(__atomic_load_n((const __be32 *)word, __ATOMIC_ACQUIRE));
}

#include "parts.h"
