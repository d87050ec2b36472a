/* Hears doorbells, and holds them against the doorbell records.
 *
 * A ring is the first eight bytes of a request, stored in either half of a register. The double
 * sees only the last one in each half, so a ring counts for every queue pair of that register. */
#include "objects.h"

/* libmlx5 maps page n of a kind, MLX5_IB_MMAP_*, from page 256 * kind + n of the node. */
enum { PAGES_OF_A_KIND = 256, FIRST_REGISTER = 0x800 };
/* A page has four registers. Thread domains get only the first two, and count only those. */
enum { STATIC_PER_PAGE = 4, DOMAIN_PER_PAGE = 2 };
enum { UNRUNG_PATIENCE = 2 * SECOND };

struct doorbell {
    LIST_ENTRY(doorbell) link;
    LIST_HEAD(, qp) qps;
    char *address;
};

static LIST_HEAD(, doorbell) doorbells;

size_t doorbell_pages_size(void)
{
    return (size_t)(MLX5_IB_MMAP_ALLOC_WC + 1) * PAGES_OF_A_KIND * getpagesize();
}

static char *register_of(const struct qp *qp)
{
    bool domain = qp->layout.flags & MLX5_QP_FLAG_BFREG_INDEX;
    unsigned index = domain ? qp->layout.bfreg_index : SHARED_REGISTER;
    unsigned per_page = domain ? DOMAIN_PER_PAGE : STATIC_PER_PAGE;
    size_t kind = domain ? MLX5_IB_MMAP_ALLOC_WC : MLX5_IB_MMAP_REGULAR_PAGE;
    return qp->object.context->pages + (kind * PAGES_OF_A_KIND + index / per_page) * getpagesize() +
           FIRST_REGISTER + index % per_page * REGISTER_BYTES;
}

void doorbell_attach(struct qp *qp)
{
    char *address = register_of(qp);
    struct doorbell *doorbell;
    LIST_FOREACH (doorbell, &doorbells, link)
        if (doorbell->address == address)
            break;
    if (!doorbell) {
        doorbell = allocate(sizeof *doorbell);
        doorbell->address = address;
        LIST_INSERT_HEAD(&doorbells, doorbell, link);
    }
    LIST_INSERT_HEAD(&doorbell->qps, qp, doorbell_link);
    qp->doorbell = doorbell;
}

void doorbell_detach(struct qp *qp)
{
    if (!qp->doorbell)
        return;
    LIST_REMOVE(qp, doorbell_link);
    if (LIST_EMPTY(&qp->doorbell->qps)) {
        LIST_REMOVE(qp->doorbell, link);
        free(qp->doorbell);
    }
}

void doorbells_forget(void)
{
    LIST_INIT(&doorbells);
}

/* After a reset the record is stale until libmlx5 has cleared it. */
static uint16_t unheard_blocks(const struct qp *qp)
{
    if (qp->state == IBV_QPS_RESET || qp->corrupt)
        return 0;
    return read_record((__be32 *)qp->layout.db_addr + MLX5_SND_DBR) - qp->posted;
}

static void hear(struct qp *qp)
{
    uint32_t blocks = unheard_blocks(qp);
    if (!blocks)
        return;
    qp->unrung_for = 0;
    /* Nothing but a completion tells the program that a block is free again. */
    if (qp->posted + blocks - qp->reported <= qp->layout.sq_wqe_count) {
        requests_accept(qp, blocks);
        return;
    }
    qp->corrupt = true;
    reject(0,
           "the send ring of queue pair %#x overflowed: %u of its %u blocks lie between the last "
           "completion and the doorbell record",
           qp->number, qp->posted + blocks - qp->reported, qp->layout.sq_wqe_count);
}

static void check_ring(const struct doorbell *doorbell, uint64_t ring)
{
    uint32_t number = ring >> 8 & NUMBER_MASK;
    uint16_t index = ring >> 40;
    const struct qp *qp;
    LIST_FOREACH (qp, &doorbell->qps, doorbell_link)
        if (qp->number == number)
            break;
    if (!qp)
        reject(0, "a doorbell names queue pair %#x, which does not use that register", number);
    else if (qp->state == IBV_QPS_RESET)
        reject(0, "post to queue pair %#x, which has not reached RTS", number);
    else if (!qp->corrupt && (uint16_t)(qp->posted - index - 1) > INT16_MAX)
        reject(0, "a doorbell of queue pair %#x rang for block %u, beyond its doorbell record",
               number, index);
}

static uint64_t take_ring(char *half)
{
    _Atomic uint64_t *word = (_Atomic uint64_t *)half;
    return *word ? be64toh(atomic_exchange(word, 0)) : 0;
}

void doorbells_listen(void)
{
    struct doorbell *doorbell;
    struct qp *qp;
    LIST_FOREACH (doorbell, &doorbells, link) {
        uint64_t rings[] = {take_ring(doorbell->address),
                            take_ring(doorbell->address + REGISTER_BYTES / 2)};
        if (!rings[0] && !rings[1])
            continue;
        LIST_FOREACH (qp, &doorbell->qps, doorbell_link)
            hear(qp);
        for (unsigned i = 0; i < COUNT_OF(rings); i++)
            if (rings[i])
                check_ring(doorbell, rings[i]);
    }
}

/* A forgotten doorbell would otherwise show only as a test that hangs. */
void doorbells_inspect(uint64_t elapsed)
{
    struct doorbell *doorbell;
    struct qp *qp;
    LIST_FOREACH (doorbell, &doorbells, link)
        LIST_FOREACH (qp, &doorbell->qps, doorbell_link) {
            qp->unrung_for = unheard_blocks(qp) ? qp->unrung_for + elapsed : 0;
            if (qp->unrung_for > UNRUNG_PATIENCE) {
                qp->corrupt = true;
                reject(0, "the doorbell record of queue pair %#x moved, but no doorbell rang",
                       qp->number);
            }
        }
}
