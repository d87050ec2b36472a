/* Each operation, its timing and order, and the counts that it leaves. */
#include "rig.h"

LINK_TEST(writes_reads_and_atomics_move_bytes)
{
    for (int i = 0; i < BUFFER / 8; i++)
        a->words[i] = 100 + i;
    l->local.length = BUFFER;
    CHECK(perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS && !memcmp(a->words, b->words, BUFFER));
    memset(a->words, 0, BUFFER);
    CHECK(perform(l, IBV_WR_RDMA_READ) == IBV_WC_SUCCESS &&
          a->words[BUFFER / 8 - 1] == 99 + BUFFER / 8);
    l->local.length = 8;
    l->compare_add = UINT64_MAX;
    l->swap = 7;
    CHECK(perform(l, IBV_WR_ATOMIC_FETCH_AND_ADD) == IBV_WC_SUCCESS && a->words[0] == 100 &&
          b->words[0] == 99);
    CHECK(perform(l, IBV_WR_ATOMIC_CMP_AND_SWP) == IBV_WC_SUCCESS && a->words[0] == 99 &&
          b->words[0] == 99);
    l->compare_add = 99;
    CHECK(perform(l, IBV_WR_ATOMIC_CMP_AND_SWP) == IBV_WC_SUCCESS && b->words[0] == 7);
    l->local.length = l->to.rkey = 0;
    CHECK(perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS);
    CHECK(count("requests") == 6 && count("bytes_0") == 2 * BUFFER + 24 &&
          count("signalled") == 6 && count("atomics") == 3);
}

LINK_TEST(sends_and_immediates_use_a_receive_each)
{
    a->words[0] = 42;
    l->swap = 0xabcd;
    enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND, IBV_WR_SEND_WITH_IMM};
    for (unsigned i = 0; i < 3; i++) {
        CHECK(post_receive(b, i, i ? 8 : 0) == 0 && perform(l, opcodes[i]) == IBV_WC_SUCCESS);
        struct ibv_wc wc = next_completion(b->received);
        CHECK(wc.status == IBV_WC_SUCCESS && wc.wr_id == i && wc.byte_len == 8 &&
              b->words[i] == 42);
        CHECK(wc.opcode == (i ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM) &&
              wc.qp_num == (kind == RC ? l->peer : b->dct)->qp_num);
        CHECK(i == 1 ? !wc.wc_flags : wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == 0xabcd);
    }
}

TEST(a_send_is_gathered_and_scattered_into_the_peers_own_queue)
{
    struct node *a = node_open(0), *b = node_open(0);
    struct recipe own = recipe_for(b, RC);
    own.init.srq = NULL;
    own.init.cap.max_recv_wr = own.init.cap.max_recv_sge = 2;
    struct link l = rc_link_from(a, recipe_for(a, RC), b, own);
    char *from = strcpy((char *)a->words, "abc-defgh"), *to = memset(b->words, '.', 12);
    struct ibv_sge gather[] = {{(uintptr_t)from, 3, a->mr->lkey},
                               {(uintptr_t)from + 4, 5, a->mr->lkey}};
    struct ibv_sge scatter[] = {{(uintptr_t)to, 5, b->mr->lkey},
                                {(uintptr_t)to + 6, 5, b->mr->lkey}};
    struct ibv_recv_wr *bad, receive = {.wr_id = 9, .sg_list = scatter, .num_sge = 2};
    CHECK(ibv_post_recv(l.peer, &receive, &bad) == 0 && ibv_post_recv(l.peer, &receive, &bad) == 0);
    ibv_wr_start(l.ex);
    l.ex->wr_flags = 0;
    ibv_wr_send(l.ex);
    ibv_wr_set_sge_list(l.ex, 2, gather);
    CHECK(ibv_wr_complete(l.ex) == 0 && next_completion(b->received).byte_len == 8 &&
          !strcmp(to, "abcde.fgh..."));
    CHECK(move(l.peer, IBV_QPS_ERR) == 0 && ibv_post_recv(l.peer, &receive, &bad) == 0);
    CHECK(next_completion(b->received).status == IBV_WC_WR_FLUSH_ERR &&
          next_completion(b->received).status == IBV_WC_WR_FLUSH_ERR);
}

LINK_TEST(only_inline_data_is_taken_at_the_post)
{
    set("HOLD", "1");
    a->words[0] = 1;
    CHECK(post(l, IBV_WR_RDMA_WRITE, IBV_SEND_INLINE) == 0);
    l->to.buffer += 8;
    CHECK(post(l, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED) == 0);
    a->words[0] = 2;
    struct ibv_wc wc;
    CHECK(ibv_poll_cq(a->sent, 1, &wc) == 0 && b->words[0] == 0);
    set("HOLD", "0");
    CHECK(next_completion(a->sent).wr_id == 1 && b->words[0] == 1 && b->words[1] == 2 &&
          count("inlined") == 1);
}

LINK_TEST(a_write_overtakes_a_read_unless_fenced)
{
    for (int fenced = 0; fenced < 2; fenced++) {
        b->words[0] = 1;
        a->words[0] = 2;
        set("HOLD", "1");
        set("DELAY_US", "0");
        CHECK(post(l, IBV_WR_RDMA_READ, 0) == 0);
        CHECK(post(l, IBV_WR_RDMA_WRITE,
                   IBV_SEND_INLINE | IBV_SEND_SIGNALED | (fenced ? IBV_SEND_FENCE : 0)) == 0);
        set("HOLD", "0");
        CHECK(next_completion(a->sent).status == IBV_WC_SUCCESS && b->words[0] == 2 &&
              a->words[0] == (fenced ? 1 : 2));
    }
}

LINK_TEST(a_region_can_have_an_address_of_its_own)
{
    struct ibv_mr *mr =
        ibv_reg_mr_iova2(b->pd, b->words, 64, 1 << 20, RIGHTS | IBV_ACCESS_RELAXED_ORDERING);
    l->to.rkey = mr->rkey;
    l->to.buffer = (1 << 20) + 16;
    a->words[0] = 5;
    CHECK(perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS && b->words[2] == 5);
    CHECK(count("relaxed_mrs") == 1 && ibv_dereg_mr(mr) == 0 && count("relaxed_mrs") == 0 &&
          count("registrations") == 3);
}

LINK_TEST(a_send_waits_for_a_receive)
{
    CHECK(post(l, IBV_WR_SEND, IBV_SEND_SIGNALED) == 0);
    UNTIL(count("rnr_naks") > 10);
    CHECK(post_receive(b, 0, 8) == 0 && next_completion(a->sent).status == IBV_WC_SUCCESS);
}

TEST(rnr_retries_run_out)
{
    struct node *a = node_open(0);
    struct link l = link_over(a, create(a, recipe_for(a, DCI)), a->address);
    struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTS);
    attr.rnr_retry = 3;
    bring_up(l.qp, DCI, attr);
    CHECK(perform(&l, IBV_WR_SEND) == IBV_WC_RNR_RETRY_EXC_ERR && count("rnr_naks") == 4);
}

static struct ibv_qp *datagram_qp(struct node *node)
{
    struct ibv_qp *qp = ibv_create_qp(
        node->pd, &(struct ibv_qp_init_attr){.send_cq = node->sent,
                                             .recv_cq = node->received,
                                             .srq = node->srq,
                                             .cap = {.max_send_wr = DEPTH, .max_send_sge = 1},
                                             .qp_type = IBV_QPT_UD});
    int masks[] = {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN};
    for (int i = 0; i < 3; i++)
        CHECK(ibv_modify_qp(
                  qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT + i, .port_num = 1, .qkey = 7},
                  IBV_QP_STATE | masks[i]) == 0);
    return qp;
}

TEST(a_datagram_is_lost_without_a_receive_or_with_the_wrong_key)
{
    struct node *a = node_open(0), *b = node_open(1);
    struct ibv_qp *from = datagram_qp(a), *to = datagram_qp(b);
    struct ibv_sge sge = {(uintptr_t)a->words, 8, a->mr->lkey};
    struct ibv_send_wr *bad,
        wr = {.sg_list = &sge,
              .num_sge = 1,
              .opcode = IBV_WR_SEND,
              .send_flags = IBV_SEND_SIGNALED,
              .wr.ud = {ibv_create_ah(a->pd, &b->address.path), to->qp_num, 7}};
    for (int i = 0; i < 3; i++) {
        CHECK(i != 1 || post_receive(b, 0, 48) == 0);
        a->words[0] = i;
        wr.wr.ud.remote_qkey = 7 + (i == 1);
        CHECK(ibv_post_send(from, &wr, &bad) == 0 &&
              next_completion(a->sent).status == IBV_WC_SUCCESS);
    }
    struct ibv_wc wc = next_completion(b->received);
    CHECK(wc.byte_len == 48 && wc.src_qp == from->qp_num && wc.slid == a->address.path.dlid &&
          b->words[5] == 2);
}

TEST(two_hundred_workers_exchange_100000_messages_in_order)
{
    enum { WORKERS = 200, ROUNDS = 100000 / WORKERS / 10 };
    static struct node *nodes[WORKERS];
    static struct link links[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        nodes[i] = node_open(i % 2);
    for (int i = 0; i < WORKERS; i++)
        links[i] = dc_link(nodes[i], nodes[(i + 1) % WORKERS]->address);
    for (uint64_t sent = 0; sent < 10 * ROUNDS; sent += 10) {
        for (int i = 0; i < WORKERS; i++)
            for (int n = 0; n < 10; n++) {
                nodes[i]->words[0] = sent + n;
                CHECK(post_receive(nodes[i], 1 + n, 8) == 0 &&
                      post(&links[i], IBV_WR_SEND,
                           IBV_SEND_INLINE | (n == 9 ? IBV_SEND_SIGNALED : 0)) == 0);
            }
        for (int i = 0; i < WORKERS; i++) {
            CHECK(next_completion(nodes[i]->sent).status == IBV_WC_SUCCESS);
            for (int n = 0; n < 10; n++)
                CHECK(nodes[i]->words[next_completion(nodes[i]->received).wr_id] == sent + n);
        }
    }
    CHECK(count("sends") == 100000 && count("dcts") == WORKERS && count("dcis") == WORKERS);
}
