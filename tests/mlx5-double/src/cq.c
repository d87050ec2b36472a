/* Completion queues: their rings, their overrun, and the events that an arming earns. */
#include "objects.h"

enum { CONSUMED_RECORD, ARM_RECORD };
enum { ARM_SEQUENCE_SHIFT = 28, ARM_SEQUENCES = 4, SOLICITED_BIT = 1 << 1 };

static LIST_HEAD(, cq) cqs; /* the newest first */

int create_cq(const struct call *call)
{
    const struct ib_uverbs_ex_create_cq *in = extended_form(call);
    const struct mlx5_ib_create_cq *layout = call->driver_in;
    uint32_t flags = call->extended ? in->flags : 0, capacity = in->cqe + 1;
    if (flags & ~IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN || layout->cqe_comp_en ||
        layout->flags & ~MLX5_IB_CREATE_CQ_FLAGS_CQE_128B_PAD)
        return reject(EOPNOTSUPP, "create CQ: time stamps and compression are not modelled");
    if (in->cqe > MAX_CQE || in->comp_vector != 0)
        return reject(EINVAL, "create CQ: %u entries, or vector %u", in->cqe, in->comp_vector);
    struct pins pins;
    if (ring_pin(call->context, &pins, layout->buf_addr, (size_t)capacity * layout->cqe_size,
                 layout->db_addr))
        return ENOMEM;

    struct cq *cq = object_new(call->context, OBJECT_CQ, sizeof *cq);
    cq->errors.name = cq->completions.name = in->user_handle;
    cq->channel = channel_hold(in->comp_channel);
    cq->pins = pins;
    cq->entries = (uint8_t *)layout->buf_addr;
    cq->record = (__be32 *)layout->db_addr;
    cq->capacity = capacity;
    cq->stride = layout->cqe_size;
    cq->may_overrun = flags;
    /* Zero would read as the first arming. */
    cq->record[ARM_RECORD] = htobe32((ARM_SEQUENCES - 1) << ARM_SEQUENCE_SHIFT);
    LIST_INSERT_HEAD(&cqs, cq, link);
    *(struct ib_uverbs_create_cq_resp *)call->out =
        (struct ib_uverbs_create_cq_resp){.cq_handle = cq->object.handle, .cqe = in->cqe};
    ((struct mlx5_ib_create_cq_resp *)call->driver_out)->cqn = cq->object.handle;
    return 0;
}

void cq_release(struct object *object)
{
    struct cq *cq = (struct cq *)object;
    events_drop(object->context->events, &cq->errors);
    if (cq->channel) {
        events_drop(cq->channel, &cq->completions);
        channel_release(cq->channel);
    }
    ring_unpin(&cq->pins);
    LIST_REMOVE(cq, link);
}

/* libibverbs then waits until as many events have been acknowledged. */
int destroy_cq(const struct call *call)
{
    const struct ib_uverbs_destroy_cq *in = call->in;
    struct cq *cq = object_find(call->context, OBJECT_CQ, in->cq_handle);
    if (cq)
        *(struct ib_uverbs_destroy_cq_resp *)call->out =
            (struct ib_uverbs_destroy_cq_resp){cq->completions.taken, cq->errors.taken};
    return object_destroy((struct object *)cq);
}

void cqs_forget(void)
{
    LIST_INIT(&cqs);
}

bool cq_fail_newest(void)
{
    struct cq *cq = LIST_FIRST(&cqs);
    if (cq)
        event_raise(cq->object.context->events, &cq->errors, IBV_EVENT_CQ_ERR);
    return cq;
}

/* The short form takes the place of the sender's address, which a DCT cannot spare. */
void completion_scatter(struct completion *completion, const void *bytes, size_t length,
                        bool may_be_short)
{
    bool is_short = may_be_short && length <= 32;
    memcpy(is_short ? (void *)&completion->entry : completion->wide, bytes, length);
    completion->entry.op_own |= is_short ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
}

/* libmlx5 turns any syndrome that it does not know into IBV_WC_GENERAL_ERR. */
static uint8_t syndrome_of(enum ibv_wc_status status)
{
    static const uint8_t syndromes[IBV_WC_GENERAL_ERR + 1] = {
        [IBV_WC_LOC_LEN_ERR] = MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR,
        [IBV_WC_LOC_QP_OP_ERR] = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR,
        [IBV_WC_LOC_PROT_ERR] = MLX5_CQE_SYNDROME_LOCAL_PROT_ERR,
        [IBV_WC_WR_FLUSH_ERR] = MLX5_CQE_SYNDROME_WR_FLUSH_ERR,
        [IBV_WC_MW_BIND_ERR] = MLX5_CQE_SYNDROME_MW_BIND_ERR,
        [IBV_WC_BAD_RESP_ERR] = MLX5_CQE_SYNDROME_BAD_RESP_ERR,
        [IBV_WC_LOC_ACCESS_ERR] = MLX5_CQE_SYNDROME_LOCAL_ACCESS_ERR,
        [IBV_WC_REM_INV_REQ_ERR] = MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR,
        [IBV_WC_REM_ACCESS_ERR] = MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR,
        [IBV_WC_REM_OP_ERR] = MLX5_CQE_SYNDROME_REMOTE_OP_ERR,
        [IBV_WC_RETRY_EXC_ERR] = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR,
        [IBV_WC_RNR_RETRY_EXC_ERR] = MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR,
        [IBV_WC_REM_ABORT_ERR] = MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR,
    };
    return syndromes[status] ?: UINT8_MAX;
}

static bool has_room(struct cq *cq)
{
    uint32_t unread = (cq->produced - read_record(&cq->record[CONSUMED_RECORD])) & NUMBER_MASK;
    if (!cq->overrun && !cq->may_overrun && unread >= cq->capacity) {
        cq->overrun = true;
        reject(0, "a completion queue of %u entries overflowed, by its doorbell record",
               cq->capacity);
        event_raise(cq->object.context->events, &cq->errors, IBV_EVENT_CQ_ERR);
    }
    return !cq->overrun;
}

void cq_push(struct cq *cq, struct qp *qp, struct completion *completion, uint8_t opcode,
             uint16_t index, enum ibv_wc_status status)
{
    struct mlx5_cqe64 *entry = &completion->entry;
    if (!has_room(cq))
        return;
    if (status != IBV_WC_SUCCESS) {
        /* What a failure leaves undefined holds rubbish, so that nobody comes to rely on it. */
        memset(completion, 0xa5, offsetof(struct completion, entry.sop_drop_qpn));
        ((uint8_t *)entry)[offsetof(struct mlx5_err_cqe, syndrome)] = syndrome_of(status);
        entry->op_own = 0;
        opcode = opcode == MLX5_CQE_REQ ? MLX5_CQE_REQ_ERR : MLX5_CQE_RESP_ERR;
    }
    entry->srqn_uidx = htobe32(qp->layout.uidx);
    entry->sop_drop_qpn |= htobe32(qp->number);
    entry->wqe_counter = htobe16(index);
    entry->op_own |= opcode << 4 | cq->produced / cq->capacity % 2;

    /* The byte with the owner bit comes last. */
    uint8_t *place = cq->entries + (size_t)(cq->produced % cq->capacity) * cq->stride;
    memcpy(place, (char *)(completion + 1) - cq->stride, cq->stride - 1);
    __atomic_store_n(place + cq->stride - 1, entry->op_own, __ATOMIC_RELEASE);
    cq->produced++;
    activity++;
    if (status != IBV_WC_SUCCESS || entry->op_own & SOLICITED_BIT)
        cq->solicited = cq->produced;
}

/* An arming counts only with the sequence number that follows the last event's. It earns one event
 * as soon as a fitting entry lies beyond the index in it, be that an old entry. */
void cqs_notify(void)
{
    struct cq *cq;
    LIST_FOREACH (cq, &cqs, link) {
        if (!cq->channel)
            continue;
        uint32_t arming = read_record(&cq->record[ARM_RECORD]);
        uint32_t fitting = arming & MLX5_CQ_DB_REQ_NOT_SOL ? cq->solicited : cq->produced;
        uint32_t beyond = (fitting - arming) & NUMBER_MASK;
        if ((arming >> ARM_SEQUENCE_SHIFT) % ARM_SEQUENCES == cq->notices % ARM_SEQUENCES &&
            beyond && beyond <= NUMBER_MASK / 2) {
            cq->notices++;
            event_raise(cq->channel, &cq->completions, 0);
        }
    }
}
