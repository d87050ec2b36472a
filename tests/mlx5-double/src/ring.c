/* The shared side of a receive queue: its owner posts, any process claims and delivers. */
#include "objects.h"

void ring_post(struct ring *ring, struct receive *receive)
{
    uint64_t place = ring->tail;
    receive->state = place << 2 | RECEIVE_POSTED;
    ring->posted[place % ring->capacity] = arena_offset(self, receive);
    ring->tail = place + 1;
}

struct receive *ring_claim(struct process *owner, struct ring *ring)
{
    uint64_t claim =
        ((uint64_t)self->incarnation * MAX_PROCESSES + slot_of(self)) << 2 | RECEIVE_CLAIMED;
    for (uint64_t place; (place = ring->head) != ring->tail;) {
        struct receive *receive = arena_at(owner, ring->posted[place % ring->capacity]);
        uint64_t posted = place << 2 | RECEIVE_POSTED;
        bool won = atomic_compare_exchange_strong(&receive->state, &posted, claim);
        /* Losers move the head too, since the winner may never run again. */
        atomic_compare_exchange_strong(&ring->head, &place, place + 1);
        if (won)
            return receive;
    }
    return NULL;
}

void ring_deliver(struct process *owner, struct receive *receive)
{
    uint32_t top = owner->inbox;
    do
        receive->next = top;
    while (!atomic_compare_exchange_weak(&owner->inbox, &top, arena_offset(owner, receive)));
    process_wake(owner, ASLEEP);
}

bool claimant_dead(uint64_t state)
{
    if ((state & RECEIVE_STATE_BITS) != RECEIVE_CLAIMED)
        return false;
    struct process *p = &fabric->processes[(state >> 2) % MAX_PROCESSES];
    return !process_alive(p) || p->incarnation != (state >> 2) / MAX_PROCESSES;
}
