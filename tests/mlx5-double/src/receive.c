/* The owner's side of receive queues, shared or not: posting, and turning what senders have
 * delivered into completions. */
#include "objects.h"

static LIST_HEAD(, rq) queues;

static struct receive *entry_at(struct rq *rq, uint32_t n)
{
    return (struct receive *)(rq->entries + (size_t)n * rq->stride);
}

static struct rq *queue_of(struct receive *receive)
{
    return ((struct ring *)arena_at(self, receive->ring))->owner;
}

int rq_open(struct rq *rq, struct ibv_pd *pd, uint32_t capacity, uint32_t max_sge)
{
    size_t header = (sizeof(struct ring) + capacity * sizeof(uint32_t) + 7) / 8 * 8;
    size_t stride = sizeof(struct receive) + max_sge * sizeof(struct ibv_sge);
    uint32_t offset = arena_take(header + capacity * stride);
    if (!offset)
        return decline(ENOMEM, "this process has used up its room for receive queues");
    struct ring *ring = arena_at(self, offset);
    *ring = (struct ring){.capacity = capacity, .pd = pd->handle, .owner = rq};
    *rq = (struct rq){
        .ring = ring, .entries = (char *)ring + header, .stride = stride, .max_sge = max_sge};
    LIST_INSERT_HEAD(&queues, rq, link);
    return 0;
}

/* No open gate may lead to the queue any more. */
void rq_close(struct rq *rq)
{
    if (!rq->ring)
        return;
    bool unseen = visitors_expel();
    rq->ring->owner = NULL;
    receives_collect();
    if (unseen)
        arena_give(arena_offset(self, rq->ring));
    LIST_REMOVE(rq, link);
    rq->ring = NULL;
}

void receives_forget(void)
{
    LIST_INIT(&queues);
}

void receive_free(struct receive *receive)
{
    struct rq *rq = queue_of(receive);
    receive->next_free = rq->free_list;
    rq->free_list = arena_offset(self, receive);
}

static void flush_one(struct qp *qp, struct receive *receive)
{
    receive->state = RECEIVE_IDLE;
    struct ibv_wc wc = {.wr_id = receive->wr_id, .status = IBV_WC_WR_FLUSH_ERR};
    cq_push(ibv_of(qp)->recv_cq, (struct completion){.wc = wc, .qp = qp, .receive = receive},
            false);
}

/* Flushes a queue pair's own receives: first any that a dead or stopped sender holds. */
void rq_flush(struct qp *qp)
{
    struct rq *rq = &qp->rq;
    if (!rq->ring)
        return;
    for (uint32_t n = 0; n < rq->touched; n++)
        if ((entry_at(rq, n)->state & RECEIVE_STATE_BITS) == RECEIVE_CLAIMED)
            flush_one(qp, entry_at(rq, n));
    for (struct receive *receive; (receive = ring_claim(self, rq->ring));)
        flush_one(qp, receive);
}

static void complete(struct receive *receive)
{
    struct rq *rq = queue_of(receive);
    struct qp *qp = qps[receive->qp_index];
    if (!rq)
        return;
    if (!qp || qp->epoch != (receive->gate & ~PHASE_BITS) || qp->state == IBV_QPS_ERR) {
        /* The sender was stopped while the queue pair went away. */
        if (rq->srq)
            ring_post(rq->ring, receive);
        return;
    }
    receive->state = RECEIVE_IDLE;
    struct ibv_wc wc = {
        .wr_id = receive->wr_id,
        .status = receive->status,
        .opcode = receive->opcode,
        .byte_len = receive->length,
        .imm_data = receive->imm,
        .src_qp = receive->source,
        .wc_flags = receive->with_imm ? IBV_WC_WITH_IMM : 0,
    };
    cq_push(ibv_of(qp)->recv_cq, (struct completion){.wc = wc, .qp = qp, .receive = receive},
            receive->solicited);
    rq->available--;
    struct srq *srq = rq->srq;
    if (srq && rq->available < srq->limit) {
        srq->limit = 0;
        event_raise(srq->ibv.context, &srq->ibv, IBV_EVENT_SRQ_LIMIT_REACHED, &srq->unacked);
    }
}

void receives_collect(void)
{
    uint32_t oldest = 0;
    for (uint32_t at = self->inbox ? atomic_exchange(&self->inbox, 0) : 0; at;) {
        struct receive *receive = arena_at(self, at);
        uint32_t older = receive->next;
        receive->next = oldest;
        oldest = at;
        at = older;
    }
    while (oldest) {
        struct receive *receive = arena_at(self, oldest);
        oldest = receive->next;
        complete(receive);
    }
}

/* Puts back the receives that senders claimed and then died with. */
void receives_recover(void)
{
    struct rq *rq;
    LIST_FOREACH (rq, &queues, link) {
        if (!atomic_exchange(&rq->ring->starved, false))
            continue;
        for (uint32_t n = 0; n < rq->touched; n++) {
            struct receive *receive = entry_at(rq, n);
            uint64_t state = receive->state;
            if (!claimant_dead(state))
                continue;
            receives_collect(); /* it may have been delivered just before the death */
            if (receive->state == state)
                ring_post(rq->ring, receive);
        }
    }
}

static int post_one(struct rq *rq, struct qp *failed, const struct ibv_recv_wr *wr)
{
    struct receive *receive;
    if (wr->num_sge < 0 || (uint32_t)wr->num_sge > rq->max_sge)
        return reject(EINVAL, "receive with %d SGEs; the limit is %u", wr->num_sge, rq->max_sge);
    if (rq->free_list) {
        receive = arena_at(self, rq->free_list);
        rq->free_list = receive->next_free;
    } else if (rq->touched < rq->ring->capacity) {
        receive = entry_at(rq, rq->touched++);
    } else {
        return reject(ENOMEM, "a receive queue of %u entries is full", rq->ring->capacity);
    }
    receive->ring = arena_offset(self, rq->ring);
    receive->wr_id = wr->wr_id;
    receive->num_sge = wr->num_sge;
    for (int i = 0; i < wr->num_sge; i++)
        receive->sge[i] = wr->sg_list[i];
    rq->available++;
    if (failed)
        flush_one(failed, receive);
    else
        ring_post(rq->ring, receive);
    return 0;
}

static int post_list(struct rq *rq, struct qp *failed, struct ibv_recv_wr *wr,
                     struct ibv_recv_wr **bad)
{
    for (; wr; wr = wr->next) {
        int error = post_one(rq, failed, wr);
        if (error) {
            *bad = wr;
            return error;
        }
    }
    return 0;
}

int post_recv(struct ibv_qp *handle, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    ENTER(handle->context, EINVAL);
    struct qp *qp = OUTER(qp, ex, handle);
    if (!qp->rq.ring || qp->state == IBV_QPS_RESET) {
        *bad = wr;
        return reject(
            EINVAL, "ibv_post_recv: the queue pair is in RESET or has no receive queue of its own");
    }
    return post_list(&qp->rq, qp->state == IBV_QPS_ERR ? qp : NULL, wr, bad);
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
    ENTER(srq->context, EINVAL);
    return post_list(&OUTER(srq, ibv, srq)->rq, NULL, wr, bad);
}
