/* The state machines of the four kinds of queue pair, with the exact mask of each step. */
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
    {KIND_UD, IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0},
    {KIND_UD, IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY},
    {KIND_UD, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY},
};

static const struct step *step_find(const struct qp *qp, enum ibv_qp_state to)
{
    static const struct step bare;
    if (qp->kind != KIND_DCT &&
        (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && qp->state != IBV_QPS_RESET)))
        return &bare;
    for (const struct step *step = steps; step < steps + COUNT_OF(steps); step++)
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
static int merge(const struct qp *qp, const struct ib_uverbs_modify_qp *attr,
                 struct ib_uverbs_modify_qp *next)
{
    const struct hardware *hardware = &qp->object.context->hardware;
    uint32_t mask = attr->attr_mask;
#define TAKE(bit, field, least, most)                                                              \
    if (mask & (bit)) {                                                                            \
        int64_t value = next->field = attr->field;                                                 \
        if (value < (int64_t)(least) || value > (int64_t)(most))                                   \
            return reject(EINVAL, "ibv_modify_qp: " #field " is %ld, outside %d to %d", value,     \
                          (int)(least), (int)(most));                                              \
    }
    TAKE(IBV_QP_CUR_STATE, cur_qp_state, qp->state, qp->state)
    TAKE(IBV_QP_PKEY_INDEX, pkey_index, 0, hardware->pkeys.count - 1)
    TAKE(IBV_QP_PORT, port_num, 1, hardware->ports)
    TAKE(IBV_QP_QKEY, qkey, 0, UINT32_MAX)
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags, 0, IBV_ACCESS_LOCAL_WRITE | REMOTE_RIGHTS)
    TAKE(IBV_QP_PATH_MTU, path_mtu, IBV_MTU_256, qp->port.roce ? IBV_MTU_1024 : IBV_MTU_4096)
    TAKE(IBV_QP_AV, dest.port_num, qp->attr.port_num, qp->attr.port_num)
    TAKE(IBV_QP_DEST_QPN, dest_qp_num, 0, NUMBER_MASK)
    TAKE(IBV_QP_RQ_PSN, rq_psn, 0, NUMBER_MASK)
    TAKE(IBV_QP_SQ_PSN, sq_psn, 0, NUMBER_MASK)
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, MAX_RD_ATOMIC)
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, 0, MAX_RD_ATOMIC)
    TAKE(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 0, 31)
    TAKE(IBV_QP_TIMEOUT, timeout, 0, 31)
    TAKE(IBV_QP_RETRY_CNT, retry_cnt, 0, 7)
    TAKE(IBV_QP_RNR_RETRY, rnr_retry, 0, 7)
    if (mask & IBV_QP_AV)
        next->dest = attr->dest;
    if (mask & IBV_QP_ACCESS_FLAGS && attr->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC &&
        hardware->no_atomics)
        return reject(EOPNOTSUPP,
                      "ibv_modify_qp: remote atomic access on a device without atomics");
    /* Only DEVX can ask for this limit, so callers have to probe for it. */
    if (qp->kind == KIND_DCI && next->max_rd_atomic > hardware->max_dc_rd_atomic)
        return decline(EINVAL, "a DCI can have only %lu reads and atomics outstanding",
                       hardware->max_dc_rd_atomic);
    return 0;
}

static int take_path(struct qp *qp, const struct ib_uverbs_qp_dest *dest)
{
    struct path path = {.lid = dest->dlid, .service_level = dest->sl, .global = dest->is_global};
    if (path.global) {
        memcpy(&path.gid, dest->dgid, sizeof path.gid);
        path.source_gid = dest->sgid_index;
        path.traffic_class = dest->traffic_class;
        path.hop_limit = dest->hop_limit;
    }
    int error = path_prepare(qp->port, &path, qp->kind == KIND_RC);
    if (!error)
        qp->path = path;
    return error;
}

static uint8_t scatter_limit(const struct qp *qp)
{
    if (!(qp->layout.flags & MLX5_QP_FLAG_SCATTER_CQE) || qp->kind == KIND_UD)
        return 0;
    return qp->receive_cq->stride == sizeof(struct completion) ? 64 : qp->kind == KIND_RC ? 32 : 0;
}

static uint64_t key_of(const struct qp *qp)
{
    return qp->kind == KIND_DCT ? qp->layout.access_key : qp->attr.qkey;
}

static void publish(struct qp *qp)
{
    struct ring *ring = qp->srq ? qp->srq->rq.ring : qp->rq.ring;
    qp->target->attr = (struct target_attr){
        .kind = qp->kind,
        .port = qp->port,
        .path = qp->path,
        .pd = qp->pd->handle,
        .access = qp->attr.qp_access_flags,
        .ring = ring ? arena_offset(self, ring) : 0,
        .peer_number = qp->attr.dest_qp_num,
        .psn = qp->attr.rq_psn,
        .pkey = qp->pkey,
        .mtu = qp->attr.path_mtu,
        .rd_atomic = qp->attr.max_dest_rd_atomic,
        .rnr_timer = qp->attr.min_rnr_timer,
        .scatter = scatter_limit(qp),
        .key = key_of(qp),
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
    qp->attr = (struct ib_uverbs_modify_qp){0};
    qp->target->gate = qp->epoch | NOT_READY;
}

/* Drops everything under way, without completions. */
void qp_clear(struct qp *qp)
{
    close_gate(qp);
    requests_discard(qp);
    qp_renew(qp);
}

void qp_fail(struct qp *qp)
{
    if (qp->state == IBV_QPS_ERR)
        return;
    close_gate(qp);
    qp->state = IBV_QPS_ERR;
    rq_flush(qp);
    requests_schedule(qp);
    if (qp->kind != KIND_DCI && qp->srq)
        event_raise(qp->object.context->events, &qp->subject, IBV_EVENT_QP_LAST_WQE_REACHED);
}

/* Fails the queue pairs whose gates an initiator has shut by a bad request. */
void qps_notice_faults(void)
{
    uint64_t left = counts.rc_qps + counts.dcts + counts.dcis + counts.ud_qps;
    for (struct qp **place = qps; left; place++) {
        struct qp *qp = *place;
        if (!qp)
            continue;
        left--;
        enum phase phase = qp->target->gate & PHASE_BITS;
        if (phase == FAULT_ACCESS || phase == FAULT_REQUEST)
            event_raise(qp->object.context->events, &qp->subject,
                        phase == FAULT_ACCESS ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
        if (phase > CLOSED)
            qp_fail(qp);
    }
}

static int reset(struct qp *qp)
{
    qp_clear(qp);
    counts.qp_resets++;
    rq_close(&qp->rq);
    return rq_open_own(qp);
}

static int check_step(const struct qp *qp, enum ibv_qp_state to, int mask)
{
    static const char *const kinds[] = {"RC", "DCT", "DCI", "UD"};
    const struct step *step = step_find(qp, to);
    if (!step)
        return reject(EINVAL, "ibv_modify_qp: %s cannot go from %s to %s", kinds[qp->kind],
                      state_name(qp->state), state_name(to));
    int missing = step->required & ~mask,
        extra = mask & ~(IBV_QP_STATE | step->required | step->optional);
    if (missing || extra)
        return reject(EINVAL, "ibv_modify_qp: %s to %s: mask lacks %#x and must not have %#x",
                      kinds[qp->kind], state_name(to), missing, extra);
    return 0;
}

int modify_qp(const struct call *call)
{
    const struct ib_uverbs_modify_qp *in = call->in;
    struct context *context = call->context;
    struct qp *qp = object_find(context, OBJECT_QP, in->qp_handle);
    if (!qp)
        return EINVAL;
    enum ibv_qp_state to = in->attr_mask & IBV_QP_STATE ? in->qp_state : qp->state;
    struct ib_uverbs_modify_qp next = qp->attr;
    int error = check_step(qp, to, in->attr_mask) ?: merge(qp, in, &next);
    if (error || (in->attr_mask & IBV_QP_AV && (error = take_path(qp, &in->dest))))
        return error;
    if (to == IBV_QPS_RESET)
        return reset(qp);
    if (to == IBV_QPS_ERR) {
        qp_fail(qp);
        return 0;
    }

    qp->attr = next;
    qp->state = to;
    qp->port = port_at(&context->hardware, context->device, next.port_num);
    qp->pkey = context->hardware.pkeys.item[next.pkey_index];
    if (to == IBV_QPS_RTR) {
        publish(qp);
        qp->target->gate = qp->epoch | OPEN;
    } else if (to == IBV_QPS_RTS) {
        qp->target->attr.access = next.qp_access_flags;
        qp->target->attr.rnr_timer = next.min_rnr_timer;
        qp->target->attr.key = key_of(qp);
    }
    if (to == IBV_QPS_RTR && qp->kind == KIND_DCT) {
        struct mlx5_ib_modify_qp_resp *out = call->driver_out;
        out->response_length = sizeof *out;
        counts.last_dct = out->dctn = qp->number;
    }
    return 0;
}
