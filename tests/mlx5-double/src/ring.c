/* The senders' side of a receive queue: any process, on a visit, claims an entry and delivers it.
 */
#include "objects.h"

enum { TURN_SHIFT = 32, CLAIMANT_SHIFT = 2, INDEX_BITS = 16 };

static uint32_t claimant_of(const struct process *p)
{
    return (p->incarnation * MAX_PROCESSES + slot_of(p)) << CLAIMANT_SHIFT | RECEIVE_CLAIMED;
}

bool claimant_dead(uint64_t state)
{
    if ((state & RECEIVE_STATE_BITS) != RECEIVE_CLAIMED)
        return false;
    struct process *p = &fabric->processes[(state >> CLAIMANT_SHIFT) % MAX_PROCESSES];
    return !process_alive(p) || claimant_of(p) != (uint32_t)state;
}

/* Gives a claimed receive to the next sender. */
void ring_return(struct ring *ring, struct receive *receive)
{
    receive->state = (receive->state >> TURN_SHIFT << TURN_SHIFT) | RECEIVE_RETURNED;
    ring->has_returned = true;
}

static bool read_entry(struct ring *ring, uint32_t index, void *entry)
{
    return visit_peek(entry, ring->entries + index * ring->stride, ring->stride) == COPIED;
}

static enum claim claim_returned(struct ring *ring, struct receive **out, void *entry)
{
    if (!ring->has_returned || !atomic_exchange(&ring->has_returned, false))
        return CLAIM_EMPTY;
    for (uint32_t index = 0; index < ring->touched; index++) {
        struct receive *receive = &ring->receives[index];
        uint64_t state = receive->state;
        if ((state & RECEIVE_STATE_BITS) != RECEIVE_RETURNED)
            continue;
        ring->has_returned = true;
        /* Its first claimant died before moving the cursor, which still needs the entry's link. */
        if ((uint32_t)(ring->cursor >> INDEX_BITS) + 1 == state >> TURN_SHIFT)
            continue;
        if (!read_entry(ring, index, entry))
            return CLAIM_INTERRUPTED;
        if (atomic_compare_exchange_strong(&receive->state, &state,
                                           (state ^ RECEIVE_RETURNED) | claimant_of(self))) {
            *out = receive;
            return CLAIMED;
        }
    }
    return CLAIM_EMPTY;
}

static void touch(struct ring *ring, uint32_t index)
{
    uint32_t touched = ring->touched;
    while (touched <= index && !atomic_compare_exchange_weak(&ring->touched, &touched, index + 1))
        ;
}

/* Also copies the claimed entry of the owner's ring to `entry`. */
enum claim ring_claim(struct ring *ring, struct receive **out, void *entry)
{
    enum claim claim = claim_returned(ring, out, entry);
    while (claim == CLAIM_EMPTY) {
        uint64_t cursor = ring->cursor;
        uint32_t turn = cursor >> INDEX_BITS, index = (uint16_t)cursor;
        __be32 record;
        if (visit_peek(&record, ring->record, sizeof record) != COPIED)
            return CLAIM_INTERRUPTED;
        if ((uint16_t)be32toh(record) == (uint16_t)turn)
            return CLAIM_EMPTY;
        if (index >= ring->capacity)
            return CLAIM_CORRUPT;
        if (!read_entry(ring, index, entry))
            return CLAIM_INTERRUPTED;

        struct receive *receive = &ring->receives[index];
        uint64_t state = receive->state, mine = (uint64_t)(turn + 1) << TURN_SHIFT;
        touch(ring, index);
        if ((int32_t)((state >> TURN_SHIFT) - turn) <= 0) {
            if ((state & RECEIVE_STATE_BITS) != RECEIVE_IDLE)
                return CLAIM_CORRUPT;
            if (!atomic_compare_exchange_strong(&receive->state, &state, mine | claimant_of(self)))
                continue;
            *out = receive;
            claim = CLAIMED;
        }
        /* Losers move the cursor too, since the winner may never run again. */
        uint16_t following = ring->linked
                                 ? be16toh(((struct mlx5_wqe_srq_next_seg *)entry)->next_wqe_index)
                                 : (index + 1) % ring->capacity;
        atomic_compare_exchange_strong(&ring->cursor, &cursor,
                                       (uint64_t)(turn + 1) << INDEX_BITS | following);
    }
    return claim;
}

struct receipt ring_deliver(struct process *owner, struct receive *receive)
{
    uint32_t top = owner->inbox;
    do
        receive->next = top;
    while (!atomic_compare_exchange_weak(&owner->inbox, &top, arena_offset(owner, receive)));
    struct receipt receipt = {owner, owner->collections_begun};
    if (owner != self)
        process_wake(owner);
    return receipt;
}

/* Whether the owner has made a completion of what was delivered. */
bool ring_collected(struct receipt receipt)
{
    const struct process *owner = receipt.owner;
    bool emptied = !owner->inbox;
    uint32_t ended = owner->collections_ended;
    return (int32_t)(ended - receipt.collection) > 0 ||
           (emptied && ended == owner->collections_begun);
}
