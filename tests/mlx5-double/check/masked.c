/* Raw masked atomics, against a model that works bit by bit. */
#include "rig.h"
#include <stdlib.h>

enum { SWAP = MLX5_OPCODE_ATOMIC_MASKED_CS, ADD = MLX5_OPCODE_ATOMIC_MASKED_FA };
enum { OPMOD_AT = 0, SIZE_AT = 7, FLAGS_AT = 11 };

struct masked {
    int opcode;
    unsigned width;
    uint64_t operands[4][4]; /* swap, compare and their masks; or addend and boundaries */
    uint8_t wqe[256];
};

static uint8_t *put(uint8_t *at, uint64_t value, unsigned bytes)
{
    while (bytes--)
        *at++ = value >> 8 * bytes;
    return at;
}

static void encode(struct link *l, struct masked *m)
{
    uint8_t *at = (uint8_t *)memset(m->wqe, 0, sizeof m->wqe) + 16;
    if (l->ah) {
        struct mlx5dv_ah ah;
        CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {l->ah, &ah}}, MLX5DV_OBJ_AH) == 0);
        put(put(memcpy(at, ah.av, 48), l->to.key, 8), 1u << 31 | l->to.dct, 4);
        at += 48;
    }
    at = put(put(at, l->to.buffer, 8), l->to.rkey, 4) + 4;
    for (int n = 0; n < (m->opcode == SWAP ? 4 : 2); n++)
        for (unsigned word = 0; word * 8 < m->width; word++)
            at = put(at, m->operands[n][word], m->width == 4 ? 4 : 8);
    at += (at - m->wqe) % 16;
    at = put(put(put(at, m->width, 4), l->local.lkey, 4), l->local.addr, 8);
    put(put(m->wqe, (8 | (__builtin_ctz(m->width) - 2)) << 24 | m->opcode, 4),
        l->qp->qp_num << 8 | (at - m->wqe) / 16, 4);
    m->wqe[FLAGS_AT] = 0x08;
}

static int post_raw(struct link *l, struct masked *m)
{
    ibv_wr_start(l->ex);
    l->ex->wr_id = l->next_id++;
    mlx5dv_wr_raw_wqe(l->dv, m->wqe);
    return ibv_wr_complete(l->ex);
}

static enum ibv_wc_status perform_raw(struct link *l, struct masked *m)
{
    encode(l, m);
    CHECK(post_raw(l, m) == 0);
    struct ibv_wc wc = next_completion(l->node->sent);
    CHECK(wc.status != IBV_WC_SUCCESS || wc.opcode == IBV_WC_DRIVER2);
    return wc.status;
}

/* The standard slot is too small for a 32-byte compare-and-swap. */
static struct link roomy_link(enum kind kind, struct node *a, struct node *b)
{
    struct recipe recipe = recipe_for(a, kind);
    recipe.init.cap.max_inline_data = 128;
    if (kind == RC)
        return rc_link_from(a, recipe, b, recipe_for(b, RC));
    struct link l = link_over(a, create(a, recipe), b->address);
    bring_up(l.qp, DCI, attr_for(a, IBV_QPS_RTS));
    return l;
}

static bool bit(const uint64_t *words, unsigned n)
{
    return words[n / 64] >> n % 64 & 1;
}

static void model(const struct masked *m, uint64_t *words)
{
    bool equal = true, carry = false;
    for (unsigned n = 0; n < 8 * m->width; n++)
        equal &= !bit(m->operands[3], n) || bit(words, n) == bit(m->operands[1], n);
    for (unsigned n = 0; n < 8 * m->width; n++) {
        int old = bit(words, n), sum = old + bit(m->operands[0], n) + carry;
        int new = m->opcode == ADD                 ? sum % 2
                  : equal &&bit(m->operands[2], n) ? bit(m->operands[0], n)
                                                   : old;
        carry = sum > 1 && !bit(m->operands[1], n);
        words[n / 64] ^= (uint64_t)(old ^ new) << n % 64;
    }
}

static uint64_t random_word(void)
{
    uint64_t word = (uint64_t)mrand48() << 32 ^ mrand48();
    return lrand48() % 2 ? word : lrand48() % 2 ? 0 : UINT64_MAX;
}

LINK_TEST(masked_atomics_match_the_model)
{
    *l = roomy_link(kind, a, b);
    srand48(1);
    for (int round = 0; round < 800; round++) {
        struct masked m = {.opcode = round % 2 ? SWAP : ADD, .width = 4 << round / 2 % 4};
        uint64_t old[4], expected[4];
        for (int word = 0; word < 4; word++) {
            old[word] = expected[word] = b->words[word] = random_word();
            for (int n = 0; n < 4; n++)
                m.operands[n][word] = random_word();
            if (m.opcode == SWAP && lrand48() % 4)
                m.operands[1][word] = old[word] ^ ~m.operands[3][word];
            old[word] = m.width == 8   ? old[word]
                        : m.width == 4 ? htobe32(old[word])
                                       : htobe64(old[word]);
        }
        model(&m, expected);
        CHECK(perform_raw(l, &m) == IBV_WC_SUCCESS && !memcmp(b->words, expected, 32) &&
              !memcmp(a->words, old, m.width));
        if (m.opcode == SWAP && m.width == 16)
            CHECK(m.wqe[SIZE_AT] * 16 == (kind == RC ? 112 : 160));
    }
    CHECK(count("raw_masked") == 800);
}

LINK_TEST(malformed_raw_requests_are_rejected)
{
    struct masked m = {.opcode = SWAP, .width = 16};
#define SPOILT(at, bits, words)                                                                    \
    (*l = link_between(kind, a, b), encode(l, &m), m.wqe[at] ^= bits, CHECK(post_raw(l, &m) == 0), \
     REJECTED(next_completion(a->sent).status == IBV_WC_LOC_QP_OP_ERR, words))
    SPOILT(OPMOD_AT, 8, "modifier");
    SPOILT(SIZE_AT, kind == RC ? 2 : 15, "longer than its size");
    SPOILT(FLAGS_AT, 1, "unknown flags");
    *l = link_between(kind, a, b);
    l->to.buffer += 8;
    REJECTED(perform_raw(l, &m) == IBV_WC_REM_INV_REQ_ERR, "misaligned");
}

LINK_TEST(masked_widths_can_differ_be_wrong_or_be_missing)
{
    struct masked add = {.opcode = ADD, .width = 16, .operands = {{1, 1}}},
                  narrow = {.opcode = ADD, .width = 8};
    const char *orders[] = {"0", "1", "2"};
    for (unsigned i = 0; i < 3; i++) {
        set("MASKED_CARRY", orders[i]);
        b->words[0] = b->words[1] = UINT64_MAX;
        CHECK(perform_raw(l, &add) == IBV_WC_SUCCESS && b->words[0] == (i == 1) &&
              b->words[1] == (i == 0));
    }
    set("MASKED_WRONG", "16");
    CHECK(perform_raw(l, &add) == IBV_WC_SUCCESS && b->words[1] != 1 && a->words[1] != 0);
    set("MASKED_REPLY8_BE", "1");
    set("MASKED_WIDTHS", "8,32");
    CHECK(perform_raw(l, &narrow) == IBV_WC_SUCCESS && a->words[0] == htobe64(1));
    CHECK(perform_raw(l, &add) == IBV_WC_REM_INV_REQ_ERR);
}
