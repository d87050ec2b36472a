/* One process's verbs objects. A single lock, taken by enter(), guards them all. */
#pragma once

#include "fabric.h"
#include <stdlib.h>
#include <sys/queue.h>

enum {
    MAX_SGE = 30,
    MAX_INLINE = 512,
    MAX_WR = 32768,
    MAX_CQE = (1 << 22) - 1,
    MAX_RD_ATOMIC = 16,
    MAX_MESSAGE = 1 << 30,
    MAX_ATOMIC = 32,
    GID_TABLE = 8,
    FIRST_LID = 0x11,
    NO_PORT = -1,
};
#define NEVER UINT64_MAX
#define REMOTE_RIGHTS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define OUTER(type, field, pointer)                                                                \
    ((struct type *)((char *)(pointer) - offsetof(struct type, field)))

struct events {
    int fd;
    TAILQ_HEAD(, event) queue;
};

struct context {
    int device;
    bool roce;
    unsigned generation, users;
    struct events events;
    struct verbs_context verbs;
};

struct pd {
    struct ibv_pd ibv;
    unsigned users;
};

struct ah {
    struct ibv_ah ibv;
    struct mlx5_wqe_av av;
    int port;
    unsigned users;
};

struct channel {
    struct ibv_comp_channel ibv;
    struct events events;
};

struct completion {
    struct ibv_wc wc;
    struct qp *qp;
    struct receive *receive; /* polling frees this receive, */
    uint64_t frees_up_to;    /* or else these send slots */
};

struct cq {
    struct ibv_cq ibv;
    struct completion *entries;
    unsigned first, users, unacked_events, unacked_async;
    _Atomic unsigned count;
    _Atomic bool overflowed;
    enum { UNARMED, ARMED_SOLICITED, ARMED } armed;
};

struct rq {
    LIST_ENTRY(rq) link;
    struct ring *ring;
    char *entries;
    uint32_t stride, max_sge, touched, free_list, available;
    struct srq *srq;
};

struct srq {
    struct ibv_srq ibv;
    struct rq rq;
    unsigned limit, users, unacked;
};

enum operation { OP_SEND, OP_WRITE, OP_READ, OP_SWAP, OP_ADD };

struct request {
    uint64_t wr_id, remote, dc_key;
    uint64_t due, silent_since;
    enum operation operation;
    enum ibv_wc_status status;
    unsigned flags, rnr_naks;
    uint32_t rkey, imm, dct, inline_length, width;
    bool with_imm, raw, has_data;
    struct ah *ah;
    /* In host order. For an addition, `mask` holds the field boundaries. */
    uint64_t value[4], compare[4], mask[4], compare_mask[4];
    int num_sge;
    struct ibv_sge sge[]; /* or the inline bytes */
};

struct qp {
    struct ibv_qp_ex ex;
    struct mlx5dv_qp_ex dv;
    enum qp_kind kind;
    enum ibv_qp_state state;
    struct ibv_qp_attr attr;
    struct target *target;
    struct rq rq;
    uint64_t epoch, send_ops, dc_key;
    bool extended, signal_all, raw_allowed, scatters;
    unsigned unacked, wqe_size;
    size_t pinned;

    /* freed <= retired <= issued <= posted */
    char *requests;
    size_t stride;
    uint64_t freed, retired, issued, posted;
    unsigned fetches; /* reads and atomics issued but not retired */
    bool halted, busy;
    TAILQ_ENTRY(qp) busy_link;

    /* Guarded by the queue pair's own mutex, which a batch holds. */
    bool batching;
    unsigned staged;
    int batch_error;
    struct request *building;
};

static inline struct context *context_of(struct ibv_context *c)
{
    return OUTER(context, verbs.context, c);
}
static inline struct ibv_qp *ibv_of(struct qp *qp)
{
    return &qp->ex.qp_base;
}
static inline bool fetches(const struct request *r)
{
    return r->operation >= OP_READ;
}
static inline struct request *request_at(struct qp *qp, uint64_t n)
{
    return (struct request *)(qp->requests + n % qp->attr.cap.max_send_wr * qp->stride);
}

/* control.c */
/* clang-format off */
#define COUNTERS(X)                                                                                \
    X(rc_qps) X(dcts) X(dcis) X(qps_created) X(qp_resets) X(last_dct) X(mrs) X(ahs) X(pinned)      \
    X(post_calls) X(requests) X(signalled) X(inlined) X(fenced) X(sends) X(writes) X(reads)        \
    X(atomics) X(raw_masked) X(rnr_naks) X(injected) X(rejections)
/* clang-format on */
#define DECLARE_COUNTER(name) _Atomic uint64_t name;
extern struct counts {
    COUNTERS(DECLARE_COUNTER)
} counts;
enum carry { CARRY_UP, CARRY_DOWN, CARRY_NONE };
extern struct settings {
    _Atomic uint64_t devices, roce, no_dc, no_atomics, max_msg_sz, memlock, delay_us, retry_ms,
        hold;
    _Atomic uint64_t masked_widths, masked_wrong, masked_reply8_be, masked_carry;
    _Atomic uint64_t fail_nth, fail_dct, fail_status, abort;
} settings;
int mlx5_double_set(const char *name, const char *value);
uint64_t mlx5_double_count(const char *name);
enum ibv_wc_status injected_failure(const struct request *r);
/* Both print the reason, set errno and return `result`. Only reject() means a misuse. */
int reject(int result, const char *format, ...) __attribute__((format(printf, 2, 3)));
int decline(int result, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define reject_null(...) (reject(__VA_ARGS__), NULL)
#define decline_null(...) (decline(__VA_ARGS__), NULL)

/* process.c */
extern unsigned generation;
void lock(void);
void unlock(void);
bool enter(struct ibv_context *context);
void leave(const bool *entered);
int process_start(void);
void *allocate(size_t size);
/* Holds the lock to the end of the block; returns `failure` for an object inherited by fork. */
#define ENTER(context, failure)                                                                    \
    const bool entered __attribute__((cleanup(leave))) = enter(context);                           \
    if (!entered)                                                                                  \
    return failure

/* address.c */
int port_of(struct ibv_context *context);
int path_check(struct ibv_context *context, const struct ibv_ah_attr *path, bool with_destination);
int path_port(struct ibv_context *context, const struct ibv_ah_attr *path);
struct ah *ah_from_vector(const struct mlx5_wqe_av *av);
int mlx5_double_init_obj(struct mlx5dv_obj *object, uint64_t types);

/* memory.c */
int pin(size_t bytes);
void unpin(size_t bytes);
const char *region_resolve(struct process *owner, uint32_t lkey, uint32_t pd, unsigned rights,
                           uint64_t *address, uint64_t length);

/* events.c */
int events_open(struct events *events);
void events_push(struct events *events, void *object, enum ibv_event_type type, unsigned *unacked);
void events_drop(struct events *events, void *object);
void event_raise(struct ibv_context *context, void *object, enum ibv_event_type type,
                 unsigned *unacked);

/* cq.c */
extern unsigned armed_cqs;
void cq_push(struct ibv_cq *cq, struct completion completion, bool solicited);
void cq_clean(struct ibv_cq *cq, struct qp *qp);
int cq_poll(struct ibv_cq *cq, int count, struct ibv_wc *wc);
int cq_arm(struct ibv_cq *cq, int solicited_only);

/* receive.c */
int rq_open(struct rq *rq, struct ibv_pd *pd, uint32_t capacity, uint32_t max_sge);
void rq_close(struct rq *rq);
void rq_flush(struct qp *qp);
void receive_free(struct receive *receive);
void receives_collect(void);
void receives_recover(void);
void receives_forget(void);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

/* qp.c, qp_state.c */
extern struct qp *qps[MAX_QPS];
struct ibv_qp *mlx5_double_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *init,
                                     struct mlx5dv_qp_init_attr *dv);
void qp_renew(struct qp *qp);
void qp_clear(struct qp *qp);
void qp_fail(struct qp *qp);
void qps_notice_faults(void);

/* post.c, builders.c, raw_wqe.c */
int batch_begin(struct qp *qp);
int batch_end(struct qp *qp);
int request_stage(struct qp *qp, enum operation operation, uint64_t wr_id, unsigned flags);
void request_set_atomic(struct request *r, uint64_t value, uint64_t compare);
int request_set_sges(struct qp *qp, size_t count, const struct ibv_sge *list);
int request_add_inline(struct qp *qp, const void *data, size_t length);
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
void builders_install(struct qp *qp);
int raw_wqe_stage(struct qp *qp, const void *wqe);

/* engine.c */
uint64_t now_ns(void);
bool engine_has_work(void);
void engine_collect(void);
void engine_run(void);
void engine_schedule(struct qp *qp);
void engine_discard(struct qp *qp);
void engine_resume(void);
void engine_forget(void);
_Noreturn void engine_serve(void);

/* responder.c: a completion status, or one of these */
enum { ANSWER_GONE = -1, ANSWER_NOT_READY = -2, ANSWER_RNR = -3, ANSWER_AGAIN = -4 };
struct transfer {
    struct qp *qp;
    struct request *request;
    struct iovec local[MAX_SGE];
    int count;
    uint64_t length;
    bool check_only;
    uint8_t rnr_timer; /* set with ANSWER_RNR */
};
int respond(struct transfer *t);

/* atomic.c */
enum copy atomic_apply(const struct request *r, int device, uint64_t address, void *reply);

/* The verbs.h macros of these names hide the functions that the library must define. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova
