/* Completion queues. One holds exactly as many entries as were asked for, and polling an entry is
 * the only thing that gives queue slots back. */
#include "objects.h"

enum { HARDWARE_CQE = 64, POISON = 0x5a5a5a5a };

unsigned armed_cqs;

static struct completion *entry_at(struct cq *cq, unsigned n)
{
    return &cq->entries[(cq->first + n) % cq->ibv.cqe];
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *cq_context,
                             struct ibv_comp_channel *channel, int vector)
{
    ENTER(context, NULL);
    if (size < 1 || size > MAX_CQE || vector < 0 || vector >= context->num_comp_vectors)
        return reject_null(EINVAL, "ibv_create_cq: bad size %d or vector %d", size, vector);
    if (channel && channel->context != context)
        return reject_null(EINVAL, "ibv_create_cq: the channel belongs to another context");
    if (pin((size_t)size * HARDWARE_CQE))
        return NULL;
    struct cq *cq = allocate(sizeof *cq);
    cq->ibv = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = size};
    cq->entries = allocate(size * sizeof *cq->entries);
    if (channel)
        channel->refcnt++;
    context_of(context)->users++;
    return &cq->ibv;
}

int ibv_resize_cq(struct ibv_cq *handle, int size)
{
    ENTER(handle->context, EINVAL);
    struct cq *cq = OUTER(cq, ibv, handle);
    engine_collect();
    if (size < 1 || size > MAX_CQE || (unsigned)size < cq->count)
        return reject(EINVAL, "ibv_resize_cq: bad size %d for %u entries", size, cq->count);
    if (pin((size_t)size * HARDWARE_CQE))
        return ENOMEM;
    unpin((size_t)handle->cqe * HARDWARE_CQE);
    struct completion *entries = allocate(size * sizeof *entries);
    for (unsigned n = 0; n < cq->count; n++)
        entries[n] = *entry_at(cq, n);
    free(cq->entries);
    cq->entries = entries;
    cq->first = 0;
    handle->cqe = size;
    return 0;
}

static void disarm(struct cq *cq)
{
    armed_cqs -= cq->armed != UNARMED;
    cq->armed = UNARMED;
}

int ibv_destroy_cq(struct ibv_cq *handle)
{
    ENTER(handle->context, EINVAL);
    struct cq *cq = OUTER(cq, ibv, handle);
    if (cq->users)
        return reject(EBUSY, "ibv_destroy_cq: a queue pair still uses it");
    if (cq->unacked_events || cq->unacked_async)
        return reject(EBUSY, "ibv_destroy_cq: would block for ever on unacknowledged events");
    disarm(cq);
    if (handle->channel) {
        events_drop(&OUTER(channel, ibv, handle->channel)->events, handle);
        handle->channel->refcnt--;
    }
    events_drop(&context_of(handle->context)->events, handle);
    context_of(handle->context)->users--;
    unpin((size_t)handle->cqe * HARDWARE_CQE);
    free(cq->entries);
    free(cq);
    return 0;
}

void cq_push(struct ibv_cq *handle, struct completion completion, bool solicited)
{
    struct cq *cq = OUTER(cq, ibv, handle);
    struct ibv_wc *wc = &completion.wc;
    if (cq->overflowed)
        return;
    if (cq->count == (unsigned)handle->cqe) {
        reject(EOVERFLOW, "a completion queue of %d entries overflowed", handle->cqe);
        cq->overflowed = true;
        event_raise(handle->context, handle, IBV_EVENT_CQ_ERR, &cq->unacked_async);
        return;
    }
    wc->qp_num = ibv_of(completion.qp)->qp_num;
    if (wc->status != IBV_WC_SUCCESS) {
        /* These fields are undefined. The opcode stays in its enum, but names the other side. */
        wc->opcode = completion.receive ? IBV_WC_TSO : IBV_WC_TM_NO_TAG;
        wc->byte_len = wc->imm_data = wc->src_qp = POISON;
    }
    *entry_at(cq, cq->count) = completion;
    cq->count++;
    if (cq->armed == ARMED ||
        (cq->armed == ARMED_SOLICITED && (solicited || wc->status != IBV_WC_SUCCESS))) {
        disarm(cq);
        events_push(&OUTER(channel, ibv, handle->channel)->events, handle, 0, &cq->unacked_events);
    }
}

/* As mlx5 does at reset and destruction: the entries vanish, with the receives that they used. */
void cq_clean(struct ibv_cq *handle, struct qp *qp)
{
    struct cq *cq = OUTER(cq, ibv, handle);
    unsigned kept = 0;
    for (unsigned n = 0; n < cq->count; n++) {
        struct completion *entry = entry_at(cq, n);
        if (entry->qp != qp)
            *entry_at(cq, kept++) = *entry;
        else if (entry->receive)
            receive_free(entry->receive);
    }
    cq->count = kept;
}

int cq_poll(struct ibv_cq *handle, int room, struct ibv_wc *wc)
{
    struct cq *cq = OUTER(cq, ibv, handle);
    bool work = engine_has_work();
    if (!work && !cq->count && !cq->overflowed)
        return 0;
    ENTER(handle->context, -1);
    if (work)
        engine_run();
    if (cq->overflowed)
        return -1;
    int taken = 0;
    for (; taken < room && cq->count; taken++) {
        struct completion *entry = entry_at(cq, 0);
        wc[taken] = entry->wc;
        if (entry->receive)
            receive_free(entry->receive);
        else
            entry->qp->freed = entry->frees_up_to;
        /* Starting over when empty keeps most of a large queue untouched. */
        cq->first = --cq->count ? (cq->first + 1) % handle->cqe : 0;
    }
    return taken;
}

int cq_arm(struct ibv_cq *handle, int solicited_only)
{
    ENTER(handle->context, EINVAL);
    struct cq *cq = OUTER(cq, ibv, handle);
    if (!handle->channel)
        return reject(EINVAL, "ibv_req_notify_cq: the queue has no completion channel");
    /* What has arrived already raises no event. */
    engine_collect();
    if (cq->armed == UNARMED && armed_cqs++ == 0 && self->sleep == DOZING)
        process_wake(self, DOZING);
    cq->armed = solicited_only && cq->armed != ARMED ? ARMED_SOLICITED : ARMED;
    return 0;
}
