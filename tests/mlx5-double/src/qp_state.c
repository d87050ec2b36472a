/* The state machines of the three kinds of queue pair, with the exact mask of each step. */
#include "objects.h"

#define RC_INIT (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define RC_RTR                                                                                     \
    (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |   \
     IBV_QP_MIN_RNR_TIMER)
#define RTS                                                                                        \
    (IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
#define RC_RTS_OPTIONS (IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER)

static const struct step {
    enum qp_kind kind;
    enum ibv_qp_state from, to;
    int required, optional;
} steps[] = {
    {KIND_RC, IBV_QPS_RESET, IBV_QPS_INIT, RC_INIT, 0},
    {KIND_RC, IBV_QPS_INIT, IBV_QPS_INIT, 0, RC_INIT},
    {KIND_RC, IBV_QPS_INIT, IBV_QPS_RTR, RC_RTR, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {KIND_RC, IBV_QPS_RTR, IBV_QPS_RTS, RTS, RC_RTS_OPTIONS},
    {KIND_RC, IBV_QPS_RTS, IBV_QPS_RTS, 0, RC_RTS_OPTIONS},
    {KIND_DCT, IBV_QPS_RESET, IBV_QPS_INIT, RC_INIT, 0},
    {KIND_DCT, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV, 0},
    {KIND_DCI, IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT, 0},
    {KIND_DCI, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV},
    {KIND_DCI, IBV_QPS_RTR, IBV_QPS_RTS, RTS, IBV_QP_MIN_RNR_TIMER},
};

static const struct step *step_find(const struct qp *qp, enum ibv_qp_state to)
{
    static const struct step bare;
    if (qp->kind != KIND_DCT &&
        (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && qp->state != IBV_QPS_RESET)))
        return &bare;
    for (const struct step *step = steps; step < steps + sizeof steps / sizeof *steps; step++)
        if (step->kind == qp->kind && step->from == qp->state && step->to == to)
            return step;
    return NULL;
}

static const char *state_name(enum ibv_qp_state state)
{
    static const char *const names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};
    return state <= IBV_QPS_ERR ? names[state] : "an unknown state";
}

/* Copies the masked attributes into `next`, checking each. */
static int merge(struct qp *qp, const struct ibv_qp_attr *attr, int mask, struct ibv_qp_attr *next)
{
    struct ibv_context *context = ibv_of(qp)->context;
#define TAKE(bit, field, least, most)                                                              \
    if (mask & (bit)) {                                                                            \
        int64_t value = next->field = attr->field;                                                 \
        if (value < (least) || value > (most))                                                     \
            return reject(EINVAL, "ibv_modify_qp: " #field " is %ld, outside %d to %d", value,     \
                          (int)(least), (int)(most));                                              \
    }
    TAKE(IBV_QP_CUR_STATE, cur_qp_state, qp->state, qp->state)
    TAKE(IBV_QP_PKEY_INDEX, pkey_index, 0, 0)
    TAKE(IBV_QP_PORT, port_num, 1, 1)
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags, 0, IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS)
    TAKE(IBV_QP_PATH_MTU, path_mtu, IBV_MTU_256,
         context_of(context)->roce ? IBV_MTU_1024 : IBV_MTU_4096)
    TAKE(IBV_QP_DEST_QPN, dest_qp_num, 0, 0xffffff)
    TAKE(IBV_QP_RQ_PSN, rq_psn, 0, 0xffffff)
    TAKE(IBV_QP_SQ_PSN, sq_psn, 0, 0xffffff)
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, MAX_RD_ATOMIC)
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, MAX_RD_ATOMIC)
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 0, 31)
    TAKE(IBV_QP_TIMEOUT, timeout, 0, 31)
    TAKE(IBV_QP_RETRY_CNT, retry_cnt, 0, 7)
    TAKE(IBV_QP_RNR_RETRY, rnr_retry, 0, 7)
    if (mask & IBV_QP_ACCESS_FLAGS && attr->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC &&
        settings.no_atomics)
        return reject(EOPNOTSUPP,
                      "ibv_modify_qp: remote atomic access on a device without atomics");
    if (!(mask & IBV_QP_AV))
        return 0;
    next->ah_attr = attr->ah_attr;
    return path_check(context, &attr->ah_attr, qp->kind == KIND_RC);
}

static void publish(struct qp *qp)
{
    struct ibv_qp *ibv = ibv_of(qp);
    struct ring *ring = ibv->srq ? OUTER(srq, ibv, ibv->srq)->rq.ring : qp->rq.ring;
    qp->target->attr = (struct target_attr){
        .kind = qp->kind,
        .port = port_of(ibv->context),
        .peer_port = path_port(ibv->context, &qp->attr.ah_attr),
        .pd = ibv->pd->handle,
        .access = qp->attr.qp_access_flags,
        .ring = ring ? arena_offset(self, ring) : 0,
        .peer_number = qp->attr.dest_qp_num,
        .psn = qp->attr.rq_psn,
        .mtu = qp->attr.path_mtu,
        .rd_atomic = qp->attr.max_dest_rd_atomic,
        .rnr_timer = qp->attr.min_rnr_timer,
        .dc_key = qp->dc_key,
    };
}

static void close_gate(struct qp *qp)
{
    qp->target->gate = qp->epoch | CLOSED;
    if (qp->kind != KIND_DCI)
        visitors_expel();
    receives_collect();
}

void qp_renew(struct qp *qp)
{
    static uint64_t last_epoch;
    qp->epoch = last_epoch += PHASE_BITS + 1;
    qp->state = IBV_QPS_RESET;
    qp->attr = (struct ibv_qp_attr){.cap = qp->attr.cap};
    qp->target->gate = qp->epoch | NOT_READY;
}

/* Drops everything under way, without completions. */
void qp_clear(struct qp *qp)
{
    close_gate(qp);
    engine_discard(qp);
    cq_clean(ibv_of(qp)->send_cq, qp);
    cq_clean(ibv_of(qp)->recv_cq, qp);
    qp_renew(qp);
}

void qp_fail(struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    close_gate(qp);
    qp->state = IBV_QPS_ERR;
    rq_flush(qp);
    engine_schedule(qp);
    if (qp->kind == KIND_RC && ibv_of(qp)->srq)
        event_raise(ibv_of(qp)->context, qp, IBV_EVENT_QP_LAST_WQE_REACHED, &qp->unacked);
}

/* Fails the queue pairs whose gates an initiator has shut by a bad request. */
void qps_notice_faults(void)
{
    uint64_t left = counts.rc_qps + counts.dcts + counts.dcis;
    for (struct qp **place = qps; left; place++) {
        struct qp *qp = *place;
        if (!qp)
            continue;
        left--;
        enum phase phase = qp->target->gate & PHASE_BITS;
        if (phase == FAULT_ACCESS || phase == FAULT_REQUEST)
            event_raise(ibv_of(qp)->context, qp,
                        phase == FAULT_ACCESS ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR,
                        &qp->unacked);
        if (phase > CLOSED)
            qp_fail(qp);
    }
}

static int reset(struct qp *qp)
{
    qp_clear(qp);
    counts.qp_resets++;
    if (!qp->attr.cap.max_recv_wr)
        return 0;
    rq_close(&qp->rq);
    return rq_open(&qp->rq, ibv_of(qp)->pd, qp->attr.cap.max_recv_wr, qp->attr.cap.max_recv_sge);
}

int ibv_modify_qp(struct ibv_qp *handle, struct ibv_qp_attr *attr, int mask)
{
    static const char *const kinds[] = {"RC", "DCT", "DCI"};
    ENTER(handle->context, EINVAL);
    struct qp *qp = OUTER(qp, ex, handle);
    engine_collect();
    enum ibv_qp_state to = mask & IBV_QP_STATE ? attr->qp_state : qp->state;
    const struct step *step = step_find(qp, to);
    if (!step)
        return reject(EINVAL, "ibv_modify_qp: %s cannot go from %s to %s", kinds[qp->kind],
                      state_name(qp->state), state_name(to));
    int missing = step->required & ~mask,
        extra = mask & ~(IBV_QP_STATE | step->required | step->optional);
    if (missing || extra)
        return reject(EINVAL, "ibv_modify_qp: %s to %s: mask lacks %#x and must not have %#x",
                      kinds[qp->kind], state_name(to), missing, extra);
    struct ibv_qp_attr next = qp->attr;
    int error = merge(qp, attr, mask, &next);
    if (error)
        return error;

    qp->attr = next;
    handle->state = to;
    if (to == IBV_QPS_RESET)
        return reset(qp);
    if (to == IBV_QPS_ERR) {
        qp_fail(qp);
        return 0;
    }
    qp->state = to;
    if (to == IBV_QPS_RTR) {
        publish(qp);
        qp->target->gate = qp->epoch | OPEN;
    } else if (to == IBV_QPS_RTS) {
        qp->target->attr.access = next.qp_access_flags;
        qp->target->attr.rnr_timer = next.min_rnr_timer;
    }
    if (to == IBV_QPS_RTR && qp->kind == KIND_DCT)
        counts.last_dct = handle->qp_num = qp->target->number;
    return 0;
}

int ibv_query_qp(struct ibv_qp *handle, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init)
{
    ENTER(handle->context, EINVAL);
    struct qp *qp = OUTER(qp, ex, handle);
    engine_collect();
    *attr = qp->attr;
    attr->qp_state = attr->cur_qp_state = qp->state;
    if (mask & IBV_QP_STATE)
        handle->state = qp->state;
    *init =
        (struct ibv_qp_init_attr){handle->qp_context, handle->send_cq, handle->recv_cq, handle->srq,
                                  qp->attr.cap,       handle->qp_type, qp->signal_all};
    return 0;
}
