/* Bad requests, and what a failure does to its queue pair. */
#include "rig.h"
#include <sys/mman.h>

/* One request on a fresh link that is spoilt by `change`. */
#define FAILS(change, opcode, status, words)                                                       \
    (*l = link_between(kind, a, b), change,                                                        \
     REJECTED(perform(l, IBV_WR_##opcode) == IBV_WC_##status, words))

LINK_TEST(keys_rights_domains_and_bounds_are_checked)
{
    struct ibv_mr *bare_a = ibv_reg_mr(a->pd, a->words, 8, 0),
                  *bare_b = ibv_reg_mr(b->pd, b->words, 8, 0);
    struct ibv_mr *foreign_a = ibv_reg_mr(ibv_alloc_pd(a->context), a->words, 8, RIGHTS);
    struct ibv_mr *foreign_b = ibv_reg_mr(ibv_alloc_pd(b->context), b->words, 8, RIGHTS);
    a->words[0] = 1;
    FAILS(l->local.lkey = a->mr->rkey, RDMA_WRITE, LOC_PROT_ERR, "no region");
    FAILS(l->local.lkey = foreign_a->lkey, RDMA_WRITE, LOC_PROT_ERR, "protection domain");
    FAILS(l->local.lkey = bare_a->lkey, RDMA_READ, LOC_PROT_ERR, "access right");
    FAILS(l->local.addr -= 1, RDMA_WRITE, LOC_PROT_ERR, "out of bounds");
    FAILS(l->to.rkey = b->mr->lkey, RDMA_WRITE, REM_ACCESS_ERR, "no region");
    FAILS(l->to.rkey = foreign_b->rkey, RDMA_WRITE, REM_ACCESS_ERR, "protection domain");
    FAILS(l->to.rkey = bare_b->rkey, RDMA_WRITE, REM_ACCESS_ERR, "access right");
    FAILS(l->to.rkey = bare_b->rkey, RDMA_READ, REM_ACCESS_ERR, "access right");
    FAILS(l->to.rkey = bare_b->rkey, ATOMIC_FETCH_AND_ADD, REM_ACCESS_ERR, "access right");
    FAILS(l->to.buffer += BUFFER - 7, RDMA_WRITE, REM_ACCESS_ERR, "out of bounds");
    FAILS(l->to.buffer += 4, ATOMIC_CMP_AND_SWP, REM_INV_REQ_ERR, "misaligned");
    FAILS(l->local.length = 4, ATOMIC_CMP_AND_SWP, LOC_LEN_ERR, "exactly 8");
    if (kind == DCI)
        FAILS(l->to.key++, RDMA_WRITE, REM_ACCESS_ERR, "access key");
    CHECK(b->words[0] == 0 && b->words[BUFFER / 8 - 1] == 0);
    FAILS(post_receive(b, 0, 4), SEND, REM_INV_REQ_ERR, "met a receive of 4");
    CHECK(next_completion(b->received).status == IBV_WC_LOC_LEN_ERR);
    FAILS(post_receive(b, BUFFER / 8, 8), SEND, REM_OP_ERR, "the receive's lkey");
    CHECK(next_completion(b->received).status == IBV_WC_LOC_PROT_ERR);
    FAILS(mprotect(b->words, BUFFER, PROT_NONE), RDMA_WRITE, REM_OP_ERR, "still registered");
    FAILS(ibv_dereg_mr(b->mr), RDMA_WRITE, REM_ACCESS_ERR, "no region");
    FAILS(set("MAX_MSG_SZ", "7"), RDMA_WRITE, LOC_LEN_ERR, "max_msg_sz");
}

TEST(the_ends_of_a_connection_must_agree)
{
    struct node *a = node_open(0);
    for (int spoilt = 0; spoilt < 4; spoilt++) {
        struct link l = link_between(RC, a, a);
        struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTR);
        attr.dest_qp_num = l.qp->qp_num;
        attr.rq_psn += spoilt == 0;
        attr.path_mtu += spoilt == 1;
        attr.max_dest_rd_atomic -= spoilt == 2;
        attr.qp_access_flags *= spoilt != 3;
        CHECK(move(l.peer, IBV_QPS_RESET) == 0);
        bring_up(l.peer, RC, attr);
        l.local.length = 2048;
        const char *reasons[] = {"rq_psn", "MTU", "max_dest_rd_atomic", "lacks access flag"};
        REJECTED(perform(&l, IBV_WR_RDMA_READ) != IBV_WC_SUCCESS, reasons[spoilt]);
    }
}

LINK_TEST(inline_and_sge_limits_hold)
{
    l->local.length = INLINE + 1;
    REJECTED(post(l, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE) == ENOMEM, "inline data");
    l->local.length = INLINE;
    REJECTED(post(l, IBV_WR_RDMA_READ, IBV_SEND_INLINE) == EINVAL, "can be inline");
    ibv_wr_start(l->ex);
    l->ex->wr_flags = 0;
    ibv_wr_send(l->ex);
    ibv_wr_set_sge_list(l->ex, SGES + 1, (struct ibv_sge[SGES + 1]){l->local});
    REJECTED(ibv_wr_complete(l->ex) == ENOMEM, "3 SGEs");
    CHECK(count("requests") == 0 && post(l, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE) == 0);
}

TEST(a_dc_request_needs_both_setters_and_a_declared_builder)
{
    struct node *a = node_open(0);
    struct recipe only_sends = recipe_for(a, DCI);
    only_sends.init.send_ops_flags = IBV_QP_EX_WITH_SEND;
    struct link l = link_over(a, create(a, only_sends), a->address);
    bring_up(l.qp, DCI, attr_for(a, IBV_QPS_RTS));
    for (int with_data = 0; with_data < 2; with_data++) {
        ibv_wr_start(l.ex);
        ibv_wr_send(l.ex);
        if (with_data)
            ibv_wr_set_inline_data(l.ex, NULL, 0);
        else
            mlx5dv_wr_set_dc_addr(l.dv, l.ah, l.to.dct, l.to.key);
        REJECTED(ibv_wr_complete(l.ex) == EINVAL,
                 with_data ? "no mlx5dv_wr_set_dc_addr" : "no data setter");
    }
    REJECTED(post(&l, IBV_WR_RDMA_WRITE, 0) == EOPNOTSUPP, "send_ops_flags");
    REJECTED(ibv_wr_complete(l.ex) == EINVAL, "without ibv_wr_start");
    l.ah = NULL;
    REJECTED(post(&l, IBV_WR_SEND, 0) == EINVAL, "no DC case");
    CHECK(count("requests") == 0);
}

LINK_TEST(slots_return_only_with_polled_completions)
{
    CHECK(ibv_req_notify_cq(a->sent, 0) == 0);
    for (int i = 0; i < DEPTH; i++)
        CHECK(post(l, IBV_WR_RDMA_WRITE, i == 1 ? IBV_SEND_SIGNALED : 0) == 0 &&
              post_receive(b, 0, 8) == 0);
    CHECK(readable(a->channel->fd, -1));
    REJECTED(post(l, IBV_WR_RDMA_WRITE, 0) == ENOMEM, "send queue of 16 entries is full");
    CHECK(next_completion(a->sent).wr_id == 1 && post(l, IBV_WR_RDMA_WRITE, 0) == 0 &&
          post(l, IBV_WR_RDMA_WRITE, 0) == 0);
    REJECTED(post(l, IBV_WR_RDMA_WRITE, 0) == ENOMEM, "is full");
    REJECTED(post_receive(b, 0, 8) == ENOMEM, "receive queue of 16 entries is full");
}

LINK_TEST(an_overflow_ruins_a_completion_queue)
{
    CHECK(ibv_resize_cq(a->sent, 2) == 0);
    for (int i = 0; i < 3; i++)
        CHECK(post(l, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED) == 0);
    struct ibv_async_event event = next_event(a);
    struct ibv_wc wc;
    REJECTED(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == a->sent &&
                 ibv_poll_cq(a->sent, 1, &wc) < 0,
             "overflowed");
}

TEST(an_error_flushes_the_whole_dci_until_it_is_reset)
{
    struct node *a = node_open(0), *bad = node_open(1), *good = node_open(1);
    struct link l = dc_link(a, good->address);
    char number[16];
    snprintf(number, sizeof number, "%u", bad->address.dct);
    set("FAIL_DCT", number);
    for (int i = 0; i < 4; i++) {
        a->words[0] = 1 + i;
        l.to = i == 1 ? bad->address : good->address;
        CHECK(post(&l, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE) == 0);
    }
    for (unsigned i = 1; i < 4; i++) {
        struct ibv_wc wc = next_completion(a->sent);
        CHECK(wc.wr_id == i && wc.status == (i == 1 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR) &&
              wc.opcode != IBV_WC_RDMA_WRITE);
    }
    CHECK(perform(&l, IBV_WR_RDMA_WRITE) == IBV_WC_WR_FLUSH_ERR && good->words[0] == 1 &&
          bad->words[0] == 0);
    struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTS);
    REJECTED(ibv_modify_qp(l.qp, &attr, mask_for(DCI, IBV_QPS_RTS)) == EINVAL, "ERR to RTS");
    CHECK(post(&l, IBV_WR_RDMA_WRITE, 0) == 0 && move(l.qp, IBV_QPS_RESET) == 0);
    bring_up(l.qp, DCI, attr);
    l.to = bad->address;
    CHECK(perform(&l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS && bad->words[0] == 4 &&
          count("injected") == 1);
}

LINK_TEST(the_nth_request_can_be_failed)
{
    set("FAIL_NTH", "2");
    set("FAIL_STATUS", "10");
    CHECK(perform(l, IBV_WR_RDMA_READ) == IBV_WC_SUCCESS &&
          perform(l, IBV_WR_RDMA_READ) == IBV_WC_REM_ACCESS_ERR);
}

LINK_TEST(a_destroyed_target_does_not_answer)
{
    CHECK(ibv_destroy_qp(kind == RC ? l->peer : b->dct) == 0 &&
          perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_RETRY_EXC_ERR);
}
