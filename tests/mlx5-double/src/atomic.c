/* Atomics, plain and masked, on words in host order. As on hardware they are atomic against the
 * same device of the same host only: not against the CPU, another device or a plain write. */
#include "objects.h"

static void masked_swap(const struct request *r, uint64_t *words, unsigned count)
{
    for (unsigned i = 0; i < count; i++)
        if ((words[i] ^ r->compare[i]) & r->compare_mask[i])
            return;
    for (unsigned i = 0; i < count; i++)
        words[i] = (words[i] & ~r->mask[i]) | (r->value[i] & r->mask[i]);
}

/* A boundary bit is the top of a field: no carry leaves it. */
static void masked_add(const struct request *r, uint64_t *words, unsigned count)
{
    enum carry order = settings.masked_carry;
    bool carry = false;
    for (unsigned n = 0; n < count; n++) {
        unsigned i = order == CARRY_DOWN ? count - 1 - n : n;
        uint64_t tops = r->mask[i];
        unsigned __int128 sum =
            (unsigned __int128)(words[i] & ~tops) + (r->value[i] & ~tops) + carry;
        words[i] = (uint64_t)sum ^ ((words[i] ^ r->value[i]) & tops);
        carry = order != CARRY_NONE && sum >> 64;
    }
}

static void encode_reply(const struct transfer *t, uint64_t *old, unsigned count, void *reply)
{
    const struct request *r = &t->request;
    if (r->width == 4) {
        uint32_t half = htobe32(old[0]);
        memcpy(reply, &half, 4);
        return;
    }
    if (t->scattered || (r->masked && (r->width > 8 || settings.masked_reply8_be)))
        for (unsigned i = 0; i < count; i++)
            old[i] = htobe64(old[i]);
    memcpy(reply, old, r->width);
}

enum copy atomic_apply(const struct transfer *t, struct port port, uint64_t address, void *reply)
{
    const struct request *r = &t->request;
    _Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN,
                   "a 4-byte value is kept in the low half of a word");
    /* Chosen by the offset within a page, which all mappings of the memory agree on. */
    _Atomic uint64_t *guard =
        &fabric->atomic_locks[port.host][port.device][address / MAX_ATOMIC % ATOMIC_LOCKS];
    uint64_t old[MAX_ATOMIC / 8] = {0}, new[MAX_ATOMIC / 8];
    unsigned count = (r->width + 7) / 8;
    bool wrong = r->masked && settings.masked_wrong & r->width;

    visit_lock(guard);
    enum copy copy = visit_copy(FROM_TARGET, &(struct iovec){old, r->width}, 1, address, r->width);
    if (copy == COPIED) {
        memcpy(new, old, sizeof new);
        (r->operation == OP_SWAP ? masked_swap : masked_add)(r, new, count);
        new[count - 1] ^= wrong;
        if (memcmp(new, old, r->width) != 0)
            copy = visit_copy(TO_TARGET, &(struct iovec){new, r->width}, 1, address, r->width);
    }
    visit_unlock(guard);
    old[count - 1] ^= wrong;
    if (copy == COPIED)
        encode_reply(t, old, count, reply);
    return copy;
}
