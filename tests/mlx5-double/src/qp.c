/* Creation and destruction of RC queue pairs, DC targets and DC initiators. Capacities are exactly
 * those asked for: nothing is rounded up for a caller to lean on. */
#include "objects.h"

#define ATOMIC_OPS (IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD)
#define RDMA_OPS                                                                                   \
    (IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ)
#define ALL_OPS (ATOMIC_OPS | RDMA_OPS | IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM)
#define WITH_SEND_OPS (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)
#define SCATTER_FLAGS                                                                              \
    (MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE | MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE)

struct qp *qps[MAX_QPS];

static _Atomic uint64_t *live_count(enum qp_kind kind)
{
    return kind == KIND_RC ? &counts.rc_qps : kind == KIND_DCT ? &counts.dcts : &counts.dcis;
}

/* Copies only the fields that comp_mask declares. */
static int read_dv(const struct mlx5dv_qp_init_attr *given, struct mlx5dv_qp_init_attr *dv)
{
    dv->comp_mask = given->comp_mask;
    if (dv->comp_mask & ~(MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS | MLX5DV_QP_INIT_ATTR_MASK_DC |
                          MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS))
        return reject(EINVAL, "mlx5dv_create_qp: unsupported bits in the mlx5 comp_mask %#lx",
                      dv->comp_mask);
    if (dv->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS)
        dv->create_flags = given->create_flags;
    if (dv->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS)
        dv->send_ops_flags = given->send_ops_flags;
    if (dv->comp_mask & MLX5DV_QP_INIT_ATTR_MASK_DC) {
        dv->dc_init_attr = given->dc_init_attr;
        if (dv->dc_init_attr.dc_type != MLX5DV_DCTYPE_DCT &&
            dv->dc_init_attr.dc_type != MLX5DV_DCTYPE_DCI)
            return reject(EINVAL, "mlx5dv_create_qp: bad DC type %d", dv->dc_init_attr.dc_type);
    }
    if (dv->create_flags & ~SCATTER_FLAGS || dv->create_flags == SCATTER_FLAGS)
        return reject(EINVAL, "mlx5dv_create_qp: unsupported create_flags %#x", dv->create_flags);
    if (dv->send_ops_flags & ~MLX5DV_QP_EX_WITH_RAW_WQE)
        return reject(EOPNOTSUPP, "mlx5dv_create_qp: unsupported mlx5 send_ops_flags %#lx",
                      dv->send_ops_flags);
    return 0;
}

static int check_init(struct ibv_context *context, enum qp_kind kind,
                      const struct ibv_qp_init_attr_ex *init, const struct mlx5dv_qp_init_attr *dv)
{
    const struct ibv_qp_cap *cap = &init->cap;
    uint32_t mask = init->comp_mask;
    if (init->qp_type != (kind == KIND_RC ? IBV_QPT_RC : IBV_QPT_DRIVER))
        return reject(EINVAL,
                      "create QP: type %d; use IBV_QPT_RC, or IBV_QPT_DRIVER with "
                      "MLX5DV_QP_INIT_ATTR_MASK_DC",
                      init->qp_type);
    if (kind == KIND_DCT &&
        (mask != IBV_QP_INIT_ATTR_PD || dv->comp_mask != MLX5DV_QP_INIT_ATTR_MASK_DC))
        return reject(EINVAL,
                      "create DCT: the comp_masks must be exactly PD and DC, not %#x and %#lx",
                      mask, dv->comp_mask);
    if (kind == KIND_DCI && mask != WITH_SEND_OPS)
        return reject(EINVAL, "create DCI: comp_mask must be PD | SEND_OPS_FLAGS, not %#x", mask);
    if (mask != IBV_QP_INIT_ATTR_PD && mask != WITH_SEND_OPS)
        return reject(EINVAL, "create QP: comp_mask %#x must be PD, with or without SEND_OPS_FLAGS",
                      mask);
    if (!init->pd || !init->send_cq || !init->recv_cq || (kind == KIND_DCT && !init->srq))
        return reject(EINVAL, "create QP: needs a PD and both CQs, and a DCT also an SRQ");
    if (init->pd->context != context || init->send_cq->context != context ||
        init->recv_cq->context != context || (init->srq && init->srq->context != context))
        return reject(EINVAL, "create QP: the PD, a CQ or the SRQ belongs to another context");
    if (kind != KIND_RC && settings.no_dc)
        return decline(EOPNOTSUPP, "this device has no DC");
    if (kind == KIND_DCT)
        return 0;
    if (kind == KIND_DCI && (cap->max_recv_wr || cap->max_recv_sge))
        return reject(EINVAL, "create DCI: the receive capacity must be zero");
    if (cap->max_send_wr > MAX_WR || cap->max_send_sge > MAX_SGE ||
        (!init->srq && (cap->max_recv_wr > MAX_WR || cap->max_recv_sge > MAX_SGE)))
        return reject(EINVAL, "create QP: more than %d requests or %d SGEs", MAX_WR, MAX_SGE);
    /* No query gives this limit, so callers have to probe for it. */
    if (cap->max_inline_data > MAX_INLINE)
        return decline(EINVAL, "create QP: more than %d bytes of inline data", MAX_INLINE);
    if (mask == WITH_SEND_OPS &&
        init->send_ops_flags & ~(settings.no_atomics ? ALL_OPS & ~ATOMIC_OPS : ALL_OPS))
        return reject(EOPNOTSUPP, "create QP: unsupported send_ops_flags in %#lx",
                      init->send_ops_flags);
    if (dv->send_ops_flags && mask != WITH_SEND_OPS)
        return reject(EINVAL,
                      "create QP: mlx5 send operations need IBV_QP_INIT_ATTR_SEND_OPS_FLAGS");
    return 0;
}

static unsigned larger(unsigned a, unsigned b)
{
    return a > b ? a : b;
}

/* The size of a slot in mlx5's send queue, which makes no allowance for raw requests. */
static unsigned wqe_size(const struct qp *qp)
{
    uint64_t ops = qp->extended ? qp->send_ops : ALL_OPS;
    unsigned header = (ops & ATOMIC_OPS ? 48
                       : ops & RDMA_OPS ? 32
                                        : 16) +
                      (qp->kind == KIND_DCI ? sizeof(struct mlx5_wqe_av) : 0);
    unsigned inlined = qp->attr.cap.max_inline_data;
    return (header + larger(qp->attr.cap.max_send_sge * 16, inlined ? inlined + 4 : 0) + 63) / 64 *
           64;
}

static int open_queues(struct qp *qp, const struct ibv_qp_init_attr_ex *init)
{
    struct ibv_qp_cap *cap = &qp->attr.cap;
    if (qp->kind != KIND_DCT)
        *cap = init->cap;
    if (init->srq)
        cap->max_recv_wr = cap->max_recv_sge = 0;
    qp->wqe_size = wqe_size(qp);
    if (cap->max_send_wr * (qp->wqe_size / 64) > MAX_WR)
        return reject(EINVAL, "create QP: the send queue has more than %d blocks", MAX_WR);
    qp->pinned =
        (size_t)cap->max_send_wr * qp->wqe_size + (size_t)cap->max_recv_wr * cap->max_recv_sge * 16;
    if (pin(qp->pinned))
        return ENOMEM;
    if (cap->max_recv_wr && rq_open(&qp->rq, init->pd, cap->max_recv_wr, cap->max_recv_sge)) {
        unpin(qp->pinned);
        return ENOMEM;
    }
    size_t data =
        larger(larger(cap->max_send_sge, 1) * sizeof(struct ibv_sge), cap->max_inline_data);
    qp->stride = sizeof(struct request) + (data + 7) / 8 * 8;
    qp->requests = allocate(cap->max_send_wr * qp->stride);
    return 0;
}

static void count_users(struct qp *qp, int change)
{
    struct ibv_qp *ibv = ibv_of(qp);
    OUTER(pd, ibv, ibv->pd)->users += change;
    OUTER(cq, ibv, ibv->send_cq)->users += change;
    OUTER(cq, ibv, ibv->recv_cq)->users += change;
    if (ibv->srq)
        OUTER(srq, ibv, ibv->srq)->users += change;
    *live_count(qp->kind) += change;
}

static void release(struct qp *qp)
{
    qp->target->number = 0;
    qp_clear(qp);
    rq_close(&qp->rq);
    events_drop(&context_of(ibv_of(qp)->context)->events, qp);
    count_users(qp, -1);
    unpin(qp->pinned);
    qps[ibv_of(qp)->handle] = NULL;
    free(qp->requests);
    free(qp);
}

struct ibv_qp *mlx5_double_create_qp(struct ibv_context *context, struct ibv_qp_init_attr_ex *init,
                                     struct mlx5dv_qp_init_attr *given)
{
    ENTER(context, NULL);
    struct mlx5dv_qp_init_attr dv = {0};
    if (given && read_dv(given, &dv))
        return NULL;
    enum qp_kind kind = !dv.dc_init_attr.dc_type                       ? KIND_RC
                        : dv.dc_init_attr.dc_type == MLX5DV_DCTYPE_DCT ? KIND_DCT
                                                                       : KIND_DCI;
    if (check_init(context, kind, init, &dv))
        return NULL;
    uint32_t index = 0;
    while (qps[index])
        if (++index == MAX_QPS)
            return decline_null(ENOMEM, "this process already has %d queue pairs", MAX_QPS);

    struct qp *qp = allocate(sizeof *qp);
    qp->kind = kind;
    qp->extended = init->comp_mask == WITH_SEND_OPS;
    qp->send_ops = qp->extended ? init->send_ops_flags : 0;
    qp->signal_all = init->sq_sig_all;
    qp->raw_allowed = dv.send_ops_flags;
    qp->scatters = kind == KIND_RC && !(dv.create_flags & MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE);
    qp->dc_key = dv.dc_init_attr.dct_access_key;
    qp->target = &tables_of(self)->targets[index];
    if (open_queues(qp, init)) {
        free(qp);
        return NULL;
    }
    *ibv_of(qp) = (struct ibv_qp){
        .context = context,
        .qp_context = init->qp_context,
        .pd = init->pd,
        .send_cq = init->send_cq,
        .recv_cq = init->recv_cq,
        .srq = init->srq,
        .handle = index,
        .qp_type = init->qp_type,
        .mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP,
    };
    qps[index] = qp;
    count_users(qp, 1);
    builders_install(qp);
    qp_renew(qp);
    uint32_t number = directory_add(index);
    if (!number) {
        release(qp);
        return decline_null(ENOMEM, "the fabric has no queue-pair number left");
    }
    if (kind != KIND_DCT) {
        ibv_of(qp)->qp_num = number;
        init->cap = qp->attr.cap;
    }
    counts.qps_created++;
    return ibv_of(qp);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    struct ibv_qp_init_attr_ex ex = {0};
    memcpy(&ex, init, sizeof *init);
    ex.comp_mask = IBV_QP_INIT_ATTR_PD;
    ex.pd = pd;
    struct ibv_qp *qp = mlx5_double_create_qp(pd->context, &ex, NULL);
    init->cap = ex.cap;
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *handle)
{
    ENTER(handle->context, EINVAL);
    struct qp *qp = OUTER(qp, ex, handle);
    if (qp->unacked)
        return reject(EBUSY, "ibv_destroy_qp: would block for ever on unacknowledged events");
    if (qp->batching)
        return reject(EBUSY, "ibv_destroy_qp: a batch is open");
    release(qp);
    return 0;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *handle)
{
    struct qp *qp = OUTER(qp, ex, handle);
    return qp->extended
               ? &qp->ex
               : reject_null(EINVAL,
                             "ibv_qp_to_qp_ex: created without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS");
}

/* process_vm_writev promises no order among the bytes of one copy. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
    (void)qp, (void)opcode, (void)flags;
    return 0;
}
