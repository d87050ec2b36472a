/* Rings that the program writes by itself, rightly and wrongly, and what completions can carry. */
#include "rig.h"
#include <stdlib.h>

/* An RC link whose send ring is ours to write. */
struct direct {
    struct link link;
    struct mlx5dv_qp qp;
    uint16_t posted;
};

static struct direct direct_link(struct node *a, struct recipe recipe, struct node *b)
{
    struct direct d = {.link = rc_link_from(a, recipe, b, recipe_for(b, RC))};
    CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {d.link.qp, &d.qp}}, MLX5DV_OBJ_QP) == 0);
    return d;
}

/* A write of the link's local buffer, which takes one block. */
static struct mlx5_wqe_ctrl_seg *append_write(struct direct *d, uint8_t flags)
{
    struct mlx5_wqe_ctrl_seg *control = d->qp.sq.buf + d->posted % d->qp.sq.wqe_cnt * 64;
    struct link *l = &d->link;
    mlx5dv_set_ctrl_seg(control, d->posted++, MLX5_OPCODE_RDMA_WRITE, 0, l->qp->qp_num, flags, 3, 0,
                        0);
    *(struct mlx5_wqe_raddr_seg *)(control + 1) =
        (struct mlx5_wqe_raddr_seg){.raddr = htobe64(l->to.buffer), .rkey = htobe32(l->to.rkey)};
    mlx5dv_set_data_seg((void *)(control + 2), l->local.length, l->local.lkey, l->local.addr);
    return control;
}

static void write_record(struct direct *d)
{
    __atomic_store_n(&d->qp.dbrec[MLX5_SND_DBR], htobe32(d->posted), __ATOMIC_RELEASE);
}

static void ring(struct direct *d, const void *control)
{
    uint64_t start;
    memcpy(&start, control, sizeof start);
    __atomic_store_n((uint64_t *)d->qp.bf.reg, start, __ATOMIC_RELEASE);
}

static void submit(struct direct *d, const void *control)
{
    write_record(d);
    ring(d, control);
}

/* Waits for entry n of the first lap, without consuming it. */
static struct mlx5_cqe64 *entry_at(struct ibv_cq *cq, unsigned n)
{
    struct mlx5dv_cq dv = {0};
    CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.cq = {cq, &dv}}, MLX5DV_OBJ_CQ) == 0);
    struct mlx5_cqe64 *entry = (struct mlx5_cqe64 *)(dv.buf + (n + 1) * dv.cqe_size) - 1;
    UNTIL(__atomic_load_n(&entry->op_own, __ATOMIC_ACQUIRE) >> 4 != MLX5_CQE_INVALID);
    return entry;
}

static struct recipe in_thread_domain(struct node *a)
{
    struct recipe recipe = recipe_for(a, RC);
    struct ibv_td *domain = ibv_alloc_td(a->context, &(struct ibv_td_init_attr){0});
    recipe.init.pd = ibv_alloc_parent_domain(
        a->context, &(struct ibv_parent_domain_init_attr){.pd = a->pd, .td = domain});
    CHECK(domain && recipe.init.pd);
    return recipe;
}

TEST(a_ring_can_be_written_directly_in_each_thread_domain)
{
    struct node *a = node_open(0), *b = node_open(1);
    for (unsigned n = 0; n < 5; n++) {
        struct direct d = direct_link(a, in_thread_domain(a), b);
        a->words[0] = 1 + n;
        append_write(&d, 0);
        submit(&d, append_write(&d, MLX5_WQE_CTRL_CQ_UPDATE));
        struct mlx5_cqe64 *entry = entry_at(a->sent, n);
        CHECK(entry->op_own == MLX5_CQE_REQ && be16toh(entry->wqe_counter) == 1 &&
              b->words[0] == 1 + n);
    }
}

TEST(a_request_must_know_its_place)
{
    struct node *a = node_open(0);
    const char *reasons[] = {"holds the index 1", "names queue pair", "doorbell record covers",
                             "2 GiB"};
    for (unsigned n = 0; n < 4; n++) {
        struct direct d = direct_link(a, recipe_for(a, RC), a);
        d.link.local.length *= n != 3;
        struct mlx5_wqe_ctrl_seg *control = append_write(&d, 0), right = *control;
        control->opmod_idx_opcode ^= htobe32((n == 0) << 8);
        control->qpn_ds ^= htobe32((n == 1) << 8 | (n == 2) << 2);
        submit(&d, &right);
        REJECTED(entry_at(a->sent, n)->op_own >> 4 == MLX5_CQE_REQ_ERR, reasons[n]);
    }
}

TEST(a_request_must_wait_for_rts)
{
    struct node *a = node_open(0);
    struct direct d = direct_link(a, recipe_for(a, RC), a);
    CHECK(move(d.link.qp, IBV_QPS_RESET) == 0);
    bring_up(d.link.qp, RC, attr_for(a, IBV_QPS_RTR));
    submit(&d, append_write(&d, 0));
    REJECTED(entry_at(a->sent, 0)->op_own >> 4 == MLX5_CQE_REQ_ERR, "not reached RTS");
}

TEST(a_doorbell_needs_its_record_and_its_own_register)
{
    struct node *a = node_open(0);
    struct direct d = direct_link(a, recipe_for(a, RC), a),
                  other = direct_link(a, in_thread_domain(a), a);
    void *control = append_write(&d, 0);
    ring(&d, control);
    REJECTED(count("requests") == 0, "beyond its doorbell record");
    ring(&other, control);
    REJECTED(count("requests") == 0, "does not use that register");
}

TEST(a_record_needs_its_doorbell)
{
    struct node *a = node_open(0);
    struct direct d = direct_link(a, recipe_for(a, RC), a);
    append_write(&d, 0);
    write_record(&d);
    while (count("rejections") == 0)
        readable(a->channel->fd, 10);
    REJECTED(count("requests") == 0, "no doorbell rang");
}

TEST(only_a_completion_frees_the_blocks_of_a_send_ring)
{
    struct node *a = node_open(0), *b = node_open(1);
    struct direct d = direct_link(a, recipe_for(a, RC), b);
    submit(&d, append_write(&d, MLX5_WQE_CTRL_CQ_UPDATE));
    entry_at(a->sent, 0);
    for (unsigned n = 1; n <= d.qp.sq.wqe_cnt; n++) {
        a->words[0] = n;
        submit(&d, append_write(&d, 0));
        UNTIL(__atomic_load_n(b->words, __ATOMIC_ACQUIRE) == n);
    }
    CHECK(count("rejections") == 0);
    submit(&d, append_write(&d, 0));
    REJECTED(count("requests") == d.qp.sq.wqe_cnt + 1, "send ring");
}

TEST(a_shared_receive_queue_can_overflow_or_be_linked_wrongly)
{
    struct node *a = node_open(0), *b = node_open(1);
    struct link l = dc_link(a, b->address);
    struct mlx5dv_srq srq = {0};
    CHECK(mlx5dv_init_obj(&(struct mlx5dv_obj){.srq = {b->srq, &srq}}, MLX5DV_OBJ_SRQ) == 0);
    CHECK(post_receive(b, 0, 8) == 0 && post_receive(b, 1, 8) == 0 &&
          count("posted_receives") == 2);
    ((struct mlx5_wqe_srq_next_seg *)srq.buf)->next_wqe_index = htobe16(1000);
    CHECK(perform(&l, IBV_WR_SEND) == IBV_WC_SUCCESS && count("posted_receives") == 1);
    REJECTED(perform(&l, IBV_WR_SEND) == IBV_WC_REM_OP_ERR, "does not exist");
    *srq.dbrec = htobe32(1000);
    REJECTED(count("posted_receives") == 0, "overflowed");
}

TEST(an_overrun_ruins_a_completion_queue)
{
    struct node *a = node_open(0);
    struct recipe recipe = recipe_for(a, RC);
    struct ibv_cq *cq = recipe.init.send_cq = ibv_create_cq(a->context, 1, NULL, NULL, 0);
    struct link l = rc_link_from(a, recipe, a, recipe_for(a, RC));
    for (int i = 0; i < 3; i++)
        CHECK(post(&l, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED) == 0);
    struct ibv_async_event event = next_event(a);
    REJECTED(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == cq, "overflowed");
}

static struct recipe scattering(struct node *node, unsigned entry_size)
{
    struct recipe recipe = recipe_for(node, RC);
    recipe.init.send_cq = recipe.init.recv_cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(
        node->context, &(struct ibv_cq_init_attr_ex){.cqe = DEPTH},
        &(struct mlx5dv_cq_init_attr){.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                      .cqe_size = entry_size}));
    recipe.dv.create_flags = MLX5DV_QP_CREATE_ALLOW_SCATTER_TO_CQE;
    return recipe;
}

/* Word `at` of the buffer must be in completion n if it has a form, and in memory if not. It is not
 * taken from libmlx5, whose version 44 copies a result from the wrong part of a 128-byte entry. */
static void check_arrival(struct ibv_cq *cq, unsigned n, unsigned form, const uint64_t *buffer,
                          unsigned at, uint64_t value)
{
    struct mlx5_cqe64 *entry = entry_at(cq, n);
    CHECK((entry->op_own & (MLX5_INLINE_SCATTER_32 | MLX5_INLINE_SCATTER_64)) == form);
    CHECK((buffer[at] == value) == !form);
    CHECK(!form || !memcmp((char *)(entry - (form == MLX5_INLINE_SCATTER_64)) + 8 * at, &value, 8));
    CHECK(next_completion(cq).status == IBV_WC_SUCCESS);
}

TEST(short_sends_and_results_arrive_in_the_completion)
{
    struct node *a = node_open(0), *b = node_open(1);
    uint64_t value = 0;
    for (unsigned size = 64; size <= 128; size *= 2) {
        struct recipe ours = scattering(a, size), theirs = scattering(b, size);
        struct link l = rc_link_from(a, ours, b, theirs);
        unsigned forms[] = {MLX5_INLINE_SCATTER_32, size == 128 ? MLX5_INLINE_SCATTER_64 : 0, 0};
        for (unsigned n = 0; n < 3; n++) {
            unsigned last = 4 * n + 3;
            l.local.length = 32 * (n + 1);
            a->words[last] = ++value;
            CHECK(post_receive(b, 0, 128) == 0 && post(&l, IBV_WR_SEND, 0) == 0);
            check_arrival(theirs.init.recv_cq, n, forms[n], b->words, last, value);
            CHECK(b->words[last] == value);
            b->words[last] = ++value;
            CHECK(post(&l, IBV_WR_RDMA_READ, IBV_SEND_SIGNALED) == 0);
            check_arrival(ours.init.send_cq, n, forms[n], a->words, last, value);
        }
        l.local.length = 8;
        b->words[0] = ++value;
        CHECK(post(&l, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_SEND_SIGNALED) == 0);
        check_arrival(ours.init.send_cq, 3, MLX5_INLINE_SCATTER_32, a->words, 0, htobe64(value));
    }
}

TEST(long_inline_requests_wrap_round_the_ring)
{
    struct node *a = node_open(0), *b = node_open(1);
    struct recipe recipe = recipe_for(a, RC);
    recipe.init.cap =
        (struct ibv_qp_cap){.max_send_wr = 2, .max_send_sge = 1, .max_inline_data = 900};
    struct link l = rc_link_from(a, recipe, b, recipe_for(b, RC));
    for (l.local.length = 1; l.local.length <= 900; l.local.length += 29) {
        for (unsigned i = 0; i < 128; i++)
            a->words[i] = mrand48();
        CHECK(post(&l, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE | IBV_SEND_SIGNALED) == 0);
        CHECK(next_completion(a->sent).status == IBV_WC_SUCCESS &&
              !memcmp(a->words, b->words, l.local.length));
    }
}
