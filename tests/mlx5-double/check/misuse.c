/* Bad requests, and what a failure does to its queue pair. */
#include "rig.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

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
    if (kind == DCI) {
        FAILS(l->local.length = 4, ATOMIC_CMP_AND_SWP, LOC_LEN_ERR, "exactly 8");
        FAILS(l->to.key++, RDMA_WRITE, REM_ACCESS_ERR, "access key");
    }
    CHECK(b->words[0] == 0 && b->words[BUFFER / 8 - 1] == 0);
    FAILS(post_receive(b, 0, 4), SEND, REM_INV_REQ_ERR, "met a receive of 4");
    CHECK(next_completion(b->received).status == IBV_WC_LOC_LEN_ERR);
    FAILS(post_receive(b, BUFFER / 8, 8), SEND, REM_OP_ERR, "the receive's lkey");
    CHECK(next_completion(b->received).status == IBV_WC_LOC_PROT_ERR);
    FAILS(mprotect(b->words, BUFFER, PROT_NONE), RDMA_WRITE, REM_OP_ERR, "still registered");
    FAILS(ibv_dereg_mr(b->mr), RDMA_WRITE, REM_ACCESS_ERR, "no region");
    set("MAX_MSG_SZ", "7");
    a = node_open(0);
    FAILS((void)0, RDMA_WRITE, LOC_LEN_ERR, "max_msg_sz");
}

TEST(a_rejection_aborts_by_default_and_a_refusal_unless_expected)
{
    for (int round = 0; round < 3; round++) {
        int status;
        pid_t child = spawn();
        if (child == 0) {
            setrlimit(RLIMIT_CORE, &(struct rlimit){0});
            set("ABORT", "1");
            set("REFUSALS", round ? "1" : "0");
            struct node *a = node_open(0);
            struct link l = dc_link(a, a->address);
            ++*(round < 2 ? &l.to.rkey : &l.local.lkey);
            _exit(perform(&l, IBV_WR_RDMA_WRITE) != IBV_WC_REM_ACCESS_ERR || count("rejections"));
        }
        CHECK(waitpid(child, &status, 0) == child);
        CHECK(round == 1 ? status == 0 : WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    }
}

LINK_TEST(registered_memory_may_be_unmapped_until_a_request_touches_it)
{
    void *cached = shared_memory(BUFFER);
    struct ibv_mr *mr = ibv_reg_mr(a->pd, cached, BUFFER, RIGHTS);
    CHECK(munmap(cached, BUFFER) == 0 && perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS);
    l->local = (struct ibv_sge){(uintptr_t)cached, 8, mr->lkey};
    REJECTED(perform(l, IBV_WR_ATOMIC_FETCH_AND_ADD) == IBV_WC_LOC_PROT_ERR, "still registered");
    CHECK(ibv_dereg_mr(mr) == 0);
}

LINK_TEST(a_stale_key_reaches_the_next_region)
{
    CHECK(ibv_dereg_mr(b->mr) == 0 && ibv_reg_mr(b->pd, b->words, 8, RIGHTS)->rkey == l->to.rkey);
    CHECK(perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS);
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
        CHECK(wc.wr_id == i && wc.status == (i == 1 ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR));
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
    CHECK(post(l, IBV_WR_RDMA_WRITE, 0) == 0); /* too early to count, though not yet heard */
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
