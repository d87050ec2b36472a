/* Creation and destruction of queue pairs: RC, UD, DC targets and DC initiators. */
#include "objects.h"

#define KNOWN_FLAGS                                                                                \
    (MLX5_QP_FLAG_SCATTER_CQE | MLX5_QP_FLAG_ALLOW_SCATTER_CQE | MLX5_QP_FLAG_BFREG_INDEX |        \
     MLX5_QP_FLAG_TYPE_DCT | MLX5_QP_FLAG_TYPE_DCI)

struct qp *qps[MAX_QPS];

static enum qp_kind kind_of(const struct ib_uverbs_ex_create_qp *in, uint32_t flags)
{
    return flags & MLX5_QP_FLAG_TYPE_DCT   ? KIND_DCT
           : flags & MLX5_QP_FLAG_TYPE_DCI ? KIND_DCI
           : in->qp_type == IBV_QPT_UD     ? KIND_UD
                                           : KIND_RC;
}

static int check_creation(const struct call *call, enum qp_kind kind)
{
    const struct ib_uverbs_ex_create_qp *in = extended_form(call);
    const struct mlx5_ib_create_qp *layout = call->driver_in;
    bool dc = kind == KIND_DCT || kind == KIND_DCI;
    if (in->qp_type != (dc ? IBV_QPT_DRIVER : kind == KIND_UD ? IBV_QPT_UD : IBV_QPT_RC))
        return reject(EOPNOTSUPP, "create QP: type %u is not modelled", in->qp_type);
    if (layout->flags & ~KNOWN_FLAGS || (call->extended && in->create_flags))
        return reject(EOPNOTSUPP, "create QP: a creation flag is not modelled");
    if (dc && call->context->hardware.no_dc)
        return decline(EOPNOTSUPP, "this device has no DC");
    if (kind == KIND_DCT)
        return in->is_srq ? 0 : reject(EINVAL, "create DCT: it needs an SRQ");
    if (kind == KIND_DCI && layout->rq_wqe_count)
        return reject(EINVAL, "create DCI: the receive capacity must be zero");
    if (layout->sq_wqe_count > MAX_WR || layout->rq_wqe_count > MAX_WR ||
        in->max_send_sge > MAX_SGE || 1 << layout->rq_wqe_shift > MAX_RECEIVE_BYTES)
        return reject(EINVAL, "create QP: more than %d requests or %d SGEs", MAX_WR, MAX_SGE);
    return 0;
}

static void count_users(struct qp *qp, int change)
{
    uint64_t *live[] = {[KIND_RC] = &counts.rc_qps,
                        [KIND_DCT] = &counts.dcts,
                        [KIND_DCI] = &counts.dcis,
                        [KIND_UD] = &counts.ud_qps};
    qp->pd->users += change;
    qp->send_cq->object.users += change;
    qp->receive_cq->object.users += change;
    if (qp->srq)
        qp->srq->object.users += change;
    *live[qp->kind] += change;
}

/* The buffer holds the receive ring, and then the send ring. */
static int open_rings(struct qp *qp)
{
    const struct mlx5_ib_create_qp *layout = &qp->layout;
    if (qp->kind == KIND_DCT)
        return 0;
    size_t size = ((size_t)layout->rq_wqe_count << layout->rq_wqe_shift) +
                  layout->sq_wqe_count * MLX5_SEND_WQE_BB;
    qp->progress = allocate(layout->sq_wqe_count * sizeof *qp->progress);
    doorbell_attach(qp);
    return ring_pin(qp->object.context, &qp->pins, layout->buf_addr, size, layout->db_addr)
               ?: rq_open_own(qp);
}

int create_qp(const struct call *call)
{
    const struct ib_uverbs_ex_create_qp *in = extended_form(call);
    const struct mlx5_ib_create_qp *layout = call->driver_in;
    struct context *context = call->context;
    struct qp made = {.kind = kind_of(in, layout->flags),
                      .subject.name = in->user_handle,
                      .layout = *layout,
                      .signal_all = in->sq_sig_all};
    int error = check_creation(call, made.kind);
    if (error)
        return error;
    if (!(made.pd = object_find(context, OBJECT_PD, in->pd_handle)) ||
        !(made.send_cq = object_find(context, OBJECT_CQ, in->send_cq_handle)) ||
        !(made.receive_cq = object_find(context, OBJECT_CQ, in->recv_cq_handle)) ||
        (in->is_srq && !(made.srq = object_find(context, OBJECT_SRQ, in->srq_handle))))
        return EINVAL;
    while (qps[made.index])
        if (++made.index == MAX_QPS)
            return decline(ENOMEM, "this process already has %d queue pairs", MAX_QPS);

    struct qp *qp = qps[made.index] = object_new(context, OBJECT_QP, sizeof *qp);
    made.object = qp->object;
    made.target = &tables_of(self)->targets[made.index];
    *qp = made;
    count_users(qp, 1);
    qp_renew(qp);
    if (!(error = open_rings(qp)) && !(qp->number = directory_add(qp->index)))
        error = decline(ENOMEM, "the fabric has no queue-pair number left");
    if (error) {
        object_destroy(&qp->object);
        return error;
    }
    counts.qps_created++;
    *(struct ib_uverbs_create_qp_resp *)call->out =
        (struct ib_uverbs_create_qp_resp){.qp_handle = qp->object.handle,
                                          .qpn = qp->kind == KIND_DCT ? 0 : qp->number,
                                          .max_send_wr = in->max_send_wr,
                                          .max_recv_wr = in->max_recv_wr,
                                          .max_send_sge = in->max_send_sge,
                                          .max_recv_sge = in->max_recv_sge,
                                          .max_inline_data = in->max_inline_data};
    ((struct mlx5_ib_create_qp_resp *)call->driver_out)->bfreg_index = SHARED_REGISTER;
    return 0;
}

void qp_release(struct object *object)
{
    struct qp *qp = (struct qp *)object;
    qp->target->number = 0;
    qp_clear(qp);
    rq_close(&qp->rq);
    doorbell_detach(qp);
    events_drop(object->context->events, &qp->subject);
    count_users(qp, -1);
    ring_unpin(&qp->pins);
    qps[qp->index] = NULL;
    free(qp->progress);
}

int destroy_qp(const struct call *call)
{
    const struct ib_uverbs_destroy_qp *in = call->in;
    struct qp *qp = object_find(call->context, OBJECT_QP, in->qp_handle);
    if (qp)
        ((struct ib_uverbs_destroy_qp_resp *)call->out)->events_reported = qp->subject.taken;
    return object_destroy((struct object *)qp);
}

/* libmlx5 adds the send queue's capacities. */
int query_qp(const struct call *call)
{
    const struct ib_uverbs_query_qp *in = call->in;
    const struct qp *qp = object_find(call->context, OBJECT_QP, in->qp_handle);
    if (!qp)
        return EINVAL;
    const struct ib_uverbs_modify_qp *attr = &qp->attr;
    *(struct ib_uverbs_query_qp_resp *)call->out = (struct ib_uverbs_query_qp_resp){
        .dest = attr->dest,
        .max_recv_wr = qp->layout.rq_wqe_count,
        .max_recv_sge = qp->layout.rq_wqe_count ? (1 << qp->layout.rq_wqe_shift) / SEGMENT : 0,
        .qkey = attr->qkey,
        .rq_psn = attr->rq_psn,
        .sq_psn = attr->sq_psn,
        .dest_qp_num = attr->dest_qp_num,
        .qp_access_flags = attr->qp_access_flags,
        .pkey_index = attr->pkey_index,
        .qp_state = qp->state,
        .cur_qp_state = qp->state,
        .path_mtu = attr->path_mtu,
        .max_rd_atomic = attr->max_rd_atomic,
        .max_dest_rd_atomic = attr->max_dest_rd_atomic,
        .min_rnr_timer = attr->min_rnr_timer,
        .port_num = attr->port_num,
        .timeout = attr->timeout,
        .retry_cnt = attr->retry_cnt,
        .rnr_retry = attr->rnr_retry,
        .sq_sig_all = qp->signal_all,
    };
    return 0;
}
