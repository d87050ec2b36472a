/* The owner's side of receive queues, shared or not: it turns what senders have delivered into
 * completions, and takes back what dead ones have claimed. */
#include "objects.h"

static LIST_HEAD(, rq) queues;

static int rq_open(struct rq *rq, const struct ring *shape)
{
    uint32_t offset = arena_take(sizeof *shape + shape->capacity * sizeof(struct receive));
    if (!offset)
        return decline(ENOMEM, "this process has used up its room for receive queues");
    *rq = (struct rq){.ring = arena_at(self, offset)};
    *rq->ring = *shape;
    rq->ring->owner = rq;
    LIST_INSERT_HEAD(&queues, rq, link);
    return 0;
}

int rq_open_own(struct qp *qp)
{
    if (!qp->layout.rq_wqe_count)
        return 0;
    int error = rq_open(&qp->rq, &(struct ring){.capacity = qp->layout.rq_wqe_count,
                                                .stride = 1 << qp->layout.rq_wqe_shift,
                                                .pd = qp->pd->handle,
                                                .entries = qp->layout.buf_addr,
                                                .record = qp->layout.db_addr + 4 * MLX5_RCV_DBR});
    qp->rq.qp = qp;
    return error;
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

/* How many receives have been posted and have not completed. */
static uint32_t posted(struct rq *rq)
{
    uint16_t count = read_record((void *)rq->ring->record) - rq->completed;
    /* A list needs one entry to hang the next on. */
    uint32_t most = rq->ring->capacity - rq->ring->linked;
    if (count > most && !rq->overflowed) {
        rq->overflowed = true;
        reject(0, "a receive queue of %u entries overflowed: its doorbell record announces %u",
               most, count);
    }
    return rq->overflowed ? 0 : count;
}

static uint32_t power_of_two_from(uint32_t least)
{
    return least < 2 ? 1 : 2u << (31 - __builtin_clz(least - 1));
}

int create_srq(const struct call *call)
{
    const struct ib_uverbs_create_srq *in = call->in;
    const struct mlx5_ib_create_srq *layout = call->driver_in;
    struct object *pd = object_find(call->context, OBJECT_PD, in->pd_handle);
    if (!pd)
        return EINVAL;
    struct ring shape = {.linked = true,
                         .capacity = power_of_two_from(in->max_wr + 1),
                         .stride = power_of_two_from((1 + MAX(in->max_sge, 1)) * SEGMENT),
                         .pd = pd->handle,
                         .entries = layout->buf_addr,
                         .record = layout->db_addr};
    if (shape.capacity > MAX_WR || shape.stride > MAX_RECEIVE_BYTES || layout->flags)
        return reject(EINVAL, "create SRQ: %u entries of %u SGEs, with flags %#x", in->max_wr,
                      in->max_sge, layout->flags);
    struct srq *srq = object_new(call->context, OBJECT_SRQ, sizeof *srq);
    srq->pd = pd;
    pd->users++;
    if (ring_pin(call->context, &srq->pins, shape.entries, shape.capacity * shape.stride,
                 shape.record) ||
        rq_open(&srq->rq, &shape)) {
        object_destroy(&srq->object);
        return ENOMEM;
    }
    srq->rq.srq = srq;
    srq->subject.name = in->user_handle;
    *(struct ib_uverbs_create_srq_resp *)call->out = (struct ib_uverbs_create_srq_resp){
        .srq_handle = srq->object.handle, .max_wr = shape.capacity - 1, .max_sge = in->max_sge};
    ((struct mlx5_ib_create_srq_resp *)call->driver_out)->srqn = srq->object.handle;
    return 0;
}

int modify_srq(const struct call *call)
{
    const struct ib_uverbs_modify_srq *in = call->in;
    struct srq *srq = object_find(call->context, OBJECT_SRQ, in->srq_handle);
    if (!srq)
        return EINVAL;
    if (in->attr_mask != IBV_SRQ_LIMIT || in->srq_limit >= srq->rq.ring->capacity)
        return reject(EINVAL, "ibv_modify_srq: only the limit can change, to less than the size");
    srq->limit = in->srq_limit;
    return 0;
}

int query_srq(const struct call *call)
{
    const struct ib_uverbs_query_srq *in = call->in;
    struct srq *srq = object_find(call->context, OBJECT_SRQ, in->srq_handle);
    if (!srq)
        return EINVAL;
    *(struct ib_uverbs_query_srq_resp *)call->out =
        (struct ib_uverbs_query_srq_resp){.max_wr = srq->rq.ring->capacity - 1,
                                          .max_sge = srq->rq.ring->stride / SEGMENT - 1,
                                          .srq_limit = srq->limit};
    return 0;
}

void srq_release(struct object *object)
{
    struct srq *srq = (struct srq *)object;
    rq_close(&srq->rq);
    events_drop(object->context->events, &srq->subject);
    ring_unpin(&srq->pins);
    srq->pd->users--;
}

int destroy_srq(const struct call *call)
{
    const struct ib_uverbs_destroy_srq *in = call->in;
    struct srq *srq = object_find(call->context, OBJECT_SRQ, in->srq_handle);
    if (srq)
        ((struct ib_uverbs_destroy_srq_resp *)call->out)->events_reported = srq->subject.taken;
    return object_destroy((struct object *)srq);
}

/* Flushes a queue pair's own receives, with any that a dead or stopped sender holds. */
void rq_flush(struct qp *qp)
{
    for (uint32_t left = qp->rq.ring ? posted(&qp->rq) : 0; left; left--)
        cq_push(qp->receive_cq, qp, &(struct completion){0}, MLX5_CQE_RESP_SEND, qp->rq.completed++,
                IBV_WC_WR_FLUSH_ERR);
}

static void complete(struct rq *rq, struct qp *qp, struct receive *receive)
{
    struct completion completion = {.entry = {.slid = htobe16(receive->source_lid),
                                              .flags_rqpn = htobe32(receive->source),
                                              .imm_inval_pkey = receive->imm,
                                              .byte_cnt = htobe32(receive->length),
                                              .op_own = receive->solicited << 1}};
    if (receive->scattered)
        completion_scatter(&completion, receive->bytes, receive->length, qp->kind == KIND_RC);
    uint8_t opcode = receive->opcode, status = receive->status;
    receive->arrived = false;
    receive->state &= ~(uint64_t)UINT32_MAX;
    cq_push(qp->receive_cq, qp, &completion, opcode,
            rq->srq ? receive - rq->ring->receives : rq->completed, status);
    rq->completed++;
}

static void arrive(struct receive *receive)
{
    struct rq *rq = ((struct ring *)arena_at(self, receive->ring))->owner;
    struct qp *qp = qps[receive->qp_index];
    if (!rq)
        return;
    struct srq *srq = rq->srq;
    if (!qp || qp->epoch != (receive->gate & ~PHASE_BITS) || qp->state == IBV_QPS_ERR) {
        /* The sender was stopped while the queue pair went away. */
        if (srq)
            ring_return(rq->ring, receive);
        return;
    }
    if (srq) {
        complete(rq, qp, receive);
        if (srq->limit && posted(rq) < srq->limit) {
            srq->limit = 0;
            event_raise(srq->object.context->events, &srq->subject, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        return;
    }
    /* A circle completes in order, though the senders of datagrams may finish in another. */
    receive->arrived = true;
    while ((receive = &rq->ring->receives[rq->completed % rq->ring->capacity])->arrived)
        complete(rq, qp, receive);
    if (claimant_dead(receive->state))
        rq->ring->starved = self->attention = true;
}

void receives_collect(void)
{
    uint32_t oldest = 0;
    if (!self->inbox)
        return;
    self->collections_begun++;
    for (uint32_t at = atomic_exchange(&self->inbox, 0); at;) {
        struct receive *receive = arena_at(self, at);
        uint32_t older = receive->next;
        receive->next = oldest;
        oldest = at;
        at = older;
    }
    while (oldest) {
        struct receive *receive = arena_at(self, oldest);
        oldest = receive->next;
        arrive(receive);
    }
    self->collections_ended++;
}

/* Puts back the receives that senders claimed and then died with. */
void receives_recover(void)
{
    struct rq *rq;
    LIST_FOREACH (rq, &queues, link) {
        if (!atomic_exchange(&rq->ring->starved, false))
            continue;
        for (uint32_t n = 0; n < rq->ring->touched; n++) {
            struct receive *receive = &rq->ring->receives[n];
            uint64_t state = receive->state;
            if ((state & RECEIVE_STATE_BITS) == RECEIVE_RETURNED)
                rq->ring->has_returned = true;
            if (!claimant_dead(state))
                continue;
            receives_collect(); /* it may have been delivered just before the death */
            if (receive->state == state && !receive->arrived)
                ring_return(rq->ring, receive);
        }
    }
}

/* Checks every doorbell record, but for those that libmlx5 has yet to clear after a reset. */
void receives_inspect(void)
{
    struct rq *rq;
    counts.posted_receives = 0;
    LIST_FOREACH (rq, &queues, link)
        if (rq->srq)
            counts.posted_receives += posted(rq);
        else if (rq->qp->state != IBV_QPS_RESET)
            posted(rq);
}
