/* Puts requests into a send queue, and ibv_post_send on top of that. Requests are staged in their
 * slots and reach the engine when the batch ends; nothing is ever carried out during a post. */
#include "objects.h"

int batch_begin(struct qp *qp)
{
    if (pthread_mutex_lock(&ibv_of(qp)->mutex) != 0)
        return reject(EDEADLK, "post inside an open ibv_wr_start batch");
    qp->batching = true;
    qp->staged = 0;
    qp->batch_error = 0;
    qp->building = NULL;
    return 0;
}

static void count_request(const struct request *r)
{
    _Atomic uint64_t *by_operation[] = {&counts.sends, &counts.writes, &counts.reads,
                                        &counts.atomics, &counts.atomics};
    ++*by_operation[r->operation];
    counts.requests++;
    counts.signalled += !!(r->flags & IBV_SEND_SIGNALED);
    counts.inlined += !!(r->flags & IBV_SEND_INLINE);
    counts.fenced += !!(r->flags & IBV_SEND_FENCE);
    counts.raw_masked += r->raw;
}

static int commit(struct qp *qp)
{
    ENTER(ibv_of(qp)->context, EINVAL);
    uint64_t due = now_ns() + settings.delay_us * 1000;
    for (unsigned n = 0; n < qp->staged; n++) {
        struct request *r = request_at(qp, qp->posted++);
        r->due = due;
        r->status = injected_failure(r);
        if (r->ah)
            r->ah->users++;
        count_request(r);
    }
    counts.post_calls++;
    engine_schedule(qp);
    return 0;
}

int batch_end(struct qp *qp)
{
    int error = qp->staged ? commit(qp) : 0;
    qp->batching = false;
    qp->building = NULL;
    pthread_mutex_unlock(&ibv_of(qp)->mutex);
    return error;
}

int request_stage(struct qp *qp, enum operation operation, uint64_t wr_id, unsigned flags)
{
    ENTER(ibv_of(qp)->context, EINVAL);
    if (qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_ERR)
        return reject(EINVAL, "post to a queue pair that has not reached RTS");
    if (flags & ~(IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE))
        return reject(EINVAL, "post with unsupported flags in %#x", flags);
    if (operation >= OP_READ && flags & IBV_SEND_INLINE)
        return reject(EINVAL, "only sends and writes can be inline");
    if (operation > OP_READ && settings.no_atomics)
        return reject(EOPNOTSUPP, "atomic request on a device without atomics");
    if (qp->posted + qp->staged - qp->freed >= qp->attr.cap.max_send_wr)
        return reject(ENOMEM,
                      "a send queue of %u entries is full; slots return only when a later "
                      "completion is polled",
                      qp->attr.cap.max_send_wr);
    qp->building = request_at(qp, qp->posted + qp->staged++);
    *qp->building = (struct request){
        .wr_id = wr_id,
        .operation = operation,
        .flags = (flags & ~IBV_SEND_INLINE) | (qp->signal_all ? IBV_SEND_SIGNALED : 0),
    };
    return 0;
}

void request_set_atomic(struct request *r, uint64_t value, uint64_t compare)
{
    r->width = 8;
    r->value[0] = value;
    r->compare[0] = compare;
    r->compare_mask[0] = UINT64_MAX;
    r->mask[0] = r->operation == OP_SWAP ? UINT64_MAX : 0;
}

int request_set_sges(struct qp *qp, size_t count, const struct ibv_sge *list)
{
    struct request *r = qp->building;
    if (count > qp->attr.cap.max_send_sge)
        return reject(ENOMEM, "request with %zu SGEs; the limit is %u", count,
                      qp->attr.cap.max_send_sge);
    for (size_t i = 0; i < count; i++)
        if (list[i].length)
            r->sge[r->num_sge++] = list[i];
    return 0;
}

int request_add_inline(struct qp *qp, const void *data, size_t length)
{
    struct request *r = qp->building;
    if (fetches(r))
        return reject(EINVAL, "only sends and writes can be inline");
    if (length > qp->attr.cap.max_inline_data - r->inline_length)
        return reject(ENOMEM, "more inline data than the limit of %u bytes",
                      qp->attr.cap.max_inline_data);
    if (length)
        memcpy((char *)r->sge + r->inline_length, data, length);
    r->inline_length += length;
    r->flags |= IBV_SEND_INLINE;
    return 0;
}

static int stage_classic(struct qp *qp, const struct ibv_send_wr *wr)
{
    static const enum operation operations[] = {
        [IBV_WR_RDMA_WRITE] = OP_WRITE,
        [IBV_WR_RDMA_WRITE_WITH_IMM] = OP_WRITE,
        [IBV_WR_SEND] = OP_SEND,
        [IBV_WR_SEND_WITH_IMM] = OP_SEND,
        [IBV_WR_RDMA_READ] = OP_READ,
        [IBV_WR_ATOMIC_CMP_AND_SWP] = OP_SWAP,
        [IBV_WR_ATOMIC_FETCH_AND_ADD] = OP_ADD,
    };
    if (qp->kind != KIND_RC)
        return reject(EINVAL, "ibv_post_send has no DC case; use ibv_wr_start");
    if (wr->opcode > IBV_WR_ATOMIC_FETCH_AND_ADD)
        return reject(EINVAL, "ibv_post_send: unsupported opcode %d", wr->opcode);
    if ((uint32_t)wr->num_sge > qp->attr.cap.max_send_sge)
        return reject(ENOMEM, "request with %d SGEs; the limit is %u", wr->num_sge,
                      qp->attr.cap.max_send_sge);
    int error = request_stage(qp, operations[wr->opcode], wr->wr_id, wr->send_flags);
    if (error)
        return error;

    struct request *r = qp->building;
    r->with_imm = wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    r->imm = r->with_imm ? wr->imm_data : 0;
    if (r->operation > OP_READ) {
        r->remote = wr->wr.atomic.remote_addr;
        r->rkey = wr->wr.atomic.rkey;
        request_set_atomic(r,
                           r->operation == OP_SWAP ? wr->wr.atomic.swap : wr->wr.atomic.compare_add,
                           wr->wr.atomic.compare_add);
    } else if (r->operation != OP_SEND) {
        r->remote = wr->wr.rdma.remote_addr;
        r->rkey = wr->wr.rdma.rkey;
    }
    if (wr->send_flags & IBV_SEND_INLINE)
        for (int i = 0; i < wr->num_sge && !error; i++)
            error = request_add_inline(qp, (void *)wr->sg_list[i].addr, wr->sg_list[i].length);
    else
        error = request_set_sges(qp, wr->num_sge, wr->sg_list);
    qp->staged -= error != 0;
    return error;
}

/* The requests before a bad one are posted. */
int post_send(struct ibv_qp *handle, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
    struct qp *qp = OUTER(qp, ex, handle);
    int error = batch_begin(qp);
    if (!error) {
        while (wr && !(error = stage_classic(qp, wr)))
            wr = wr->next;
        batch_end(qp);
    }
    if (error)
        *bad = wr;
    return error;
}
