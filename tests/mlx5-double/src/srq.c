/* Shared receive queues and their low-water mark. */
#include "objects.h"

static size_t hardware_size(const struct rq *rq)
{
    return (size_t)rq->ring->capacity * 16 * (rq->max_sge + 1);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    ENTER(pd->context, NULL);
    struct ibv_srq_attr *attr = &init->attr;
    if (attr->max_wr < 1 || attr->max_wr >= MAX_WR || attr->max_sge > MAX_SGE)
        return reject_null(EINVAL, "ibv_create_srq: bad max_wr %u or max_sge %u", attr->max_wr,
                           attr->max_sge);
    struct srq *srq = allocate(sizeof *srq);
    if (rq_open(&srq->rq, pd, attr->max_wr, attr->max_sge) || pin(hardware_size(&srq->rq))) {
        rq_close(&srq->rq);
        free(srq);
        errno = ENOMEM;
        return NULL;
    }
    srq->rq.srq = srq;
    srq->ibv = (struct ibv_srq){.context = pd->context, .srq_context = init->srq_context, .pd = pd};
    OUTER(pd, ibv, pd)->users++;
    return &srq->ibv;
}

int ibv_modify_srq(struct ibv_srq *handle, struct ibv_srq_attr *attr, int mask)
{
    ENTER(handle->context, EINVAL);
    struct srq *srq = OUTER(srq, ibv, handle);
    if (mask != IBV_SRQ_LIMIT || attr->srq_limit > srq->rq.ring->capacity)
        return reject(EINVAL, "ibv_modify_srq: only the limit can be set, to at most max_wr");
    engine_collect();
    srq->limit = attr->srq_limit;
    return 0;
}

int ibv_query_srq(struct ibv_srq *handle, struct ibv_srq_attr *attr)
{
    ENTER(handle->context, EINVAL);
    struct srq *srq = OUTER(srq, ibv, handle);
    *attr = (struct ibv_srq_attr){srq->rq.ring->capacity, srq->rq.max_sge, srq->limit};
    return 0;
}

int ibv_destroy_srq(struct ibv_srq *handle)
{
    ENTER(handle->context, EINVAL);
    struct srq *srq = OUTER(srq, ibv, handle);
    if (srq->users)
        return reject(EBUSY, "ibv_destroy_srq: %u queue pairs still use it", srq->users);
    if (srq->unacked)
        return reject(EBUSY, "ibv_destroy_srq: would block for ever on unacknowledged events");
    unpin(hardware_size(&srq->rq));
    rq_close(&srq->rq);
    events_drop(&context_of(handle->context)->events, handle);
    OUTER(pd, ibv, handle->pd)->users--;
    free(srq);
    return 0;
}
