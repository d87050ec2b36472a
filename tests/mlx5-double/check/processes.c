/* Traffic between processes, which are stopped and killed at arbitrary moments. */
#include "rig.h"
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

enum { VICTIMS = 25 };

struct board {
    struct address address;
    _Atomic uint32_t number, progress;
};

/* A target that makes no verbs call once it is set up, with RC to `peer` if that is given. */
static pid_t idle_target(struct board *board, struct node *peer, uint32_t peer_number)
{
    board->progress = 0;
    pid_t child = spawn();
    if (child == 0) {
        struct node *node = node_open(1);
        if (peer) {
            struct ibv_qp *qp = create(node, recipe_for(node, RC));
            struct ibv_qp_attr attr = attr_for(peer, IBV_QPS_RTR);
            attr.dest_qp_num = peer_number;
            bring_up(qp, RC, attr);
            board->number = qp->qp_num;
        }
        CHECK(post_receive(node, 1, 8) == 0);
        board->address = node->address;
        board->progress = 1;
        pause();
    }
    UNTIL(board->progress);
    return child;
}

LINK_TEST(a_stopped_target_answers_and_a_dead_one_does_not)
{
    struct board *board = shared_memory(sizeof *board);
    pid_t target = idle_target(board, a, l->qp->qp_num);
    struct ibv_qp_attr attr = attr_for(b, IBV_QPS_RTS);
    attr.dest_qp_num = board->number;
    CHECK(move(l->qp, IBV_QPS_RESET) == 0);
    bring_up(l->qp, kind, attr);
    l->to = board->address;
    stop(target);
    a->words[0] = 40;
    l->compare_add = 2;
    CHECK(!perform(l, IBV_WR_RDMA_WRITE) && !perform(l, IBV_WR_SEND) &&
          !perform(l, IBV_WR_ATOMIC_FETCH_AND_ADD));
    l->local.length = 16;
    CHECK(!perform(l, IBV_WR_RDMA_READ) && a->words[0] == 42 && a->words[1] == 40);
    kill_and_reap(target);
    /* Its successor gets the same slot, but not the same numbers. */
    idle_target(board, a, l->qp->qp_num);
    CHECK(perform(l, IBV_WR_RDMA_READ) == IBV_WC_RETRY_EXC_ERR);
}

TEST(a_sleeper_is_woken_by_a_poster_that_makes_no_further_call)
{
    struct node *a = node_open(0);
    CHECK(post_receive(a, 0, 8) == 0 && ibv_req_notify_cq(a->received, 0) == 0);
    if (spawn() == 0) {
        struct link l = dc_link(node_open(1), a->address);
        l.node->words[0] = 7;
        CHECK(post(&l, IBV_WR_SEND, 0) == 0);
        pause();
    }
    CHECK(readable(a->channel->fd, -1) && a->words[0] == 7);
}

TEST(a_receive_has_completed_by_the_time_its_send_has)
{
    enum { ROUNDS = 200 };
    struct node *a = node_open(0);
    struct board *board = shared_memory(sizeof *board);
    if (spawn() == 0) {
        struct link l = dc_link(node_open(1), a->address);
        while (perform(&l, IBV_WR_SEND) == IBV_WC_SUCCESS)
            board->progress++;
        _exit(1);
    }
    for (unsigned round = 0; round < ROUNDS; round++) {
        struct ibv_wc wc;
        CHECK(post_receive(a, 0, 8) == 0);
        while (board->progress == round) /* with no call that would help the engine */
            ;
        CHECK(ibv_poll_cq(a->received, 1, &wc) == 1);
    }
}

static long switches(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
}

LINK_TEST(the_engine_backs_off_when_idle)
{
    CHECK(perform(l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS);
    long before = switches();
    CHECK(!readable(a->channel->fd, 100) && switches() - before < 100);
}

TEST(the_parents_objects_are_refused_after_fork)
{
    struct node *a = node_open(0);
    pid_t child = spawn();
    if (child == 0) {
        REJECTED(ibv_destroy_qp(a->dct) == EACCES, "after fork");
        eventfd_t value;
        CHECK(dup2(eventfd(1, 0), a->channel->fd) >= 0 && read(a->channel->fd, &value, 8) == 8);
        _exit(0);
    }
    struct link l = dc_link(a, a->address);
    CHECK(succeeded(child) && perform(&l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS);
}

TEST(the_slots_of_dead_processes_are_used_again)
{
    struct board *board = shared_memory(sizeof *board);
    for (int i = 0; i < 300; i++)
        kill_and_reap(idle_target(board, NULL, 0));
}

/* Keeps the engine busy with one operation until it fails or `rounds` batches are done. */
static pid_t hammer(struct address to, enum ibv_wr_opcode opcode, uint32_t length, unsigned rounds,
                    struct board *board)
{
    board->progress = 0;
    pid_t child = spawn();
    if (child != 0) {
        UNTIL(board->progress);
        return child;
    }
    set("DELAY_US", "0");
    struct link l = dc_link(node_open(1), to);
    struct ibv_wc wc = {0};
    memset(l.node->words, 0xff, BUFFER);
    l.local.length = length;
    l.compare_add = 1;
    while (rounds-- && wc.status == IBV_WC_SUCCESS) {
        for (int i = 1; i <= DEPTH; i++)
            CHECK(post(&l, opcode, i == DEPTH ? IBV_SEND_SIGNALED : 0) == 0);
        board->progress++;
        while (ibv_poll_cq(l.node->sent, 1, &wc) == 0)
            sched_yield();
    }
    _exit(0);
}

static void wait_a_random_moment(void)
{
    usleep(lrand48() % 300);
}

TEST(no_update_is_lost_among_processes_that_are_stopped)
{
    enum { CHILDREN = 3, ROUNDS = 1000 };
    struct node *a = node_open(0), *b = node_open(0);
    struct board *boards = shared_memory(CHILDREN * sizeof *boards);
    struct link l = dc_link(b, a->address);
    pid_t children[CHILDREN];
    l.compare_add = 1;
    for (int i = 0; i < CHILDREN; i++) {
        children[i] = hammer(a->address, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, ROUNDS, &boards[i]);
        kill(children[i], SIGSTOP);
    }
    for (int i = 0; i < 100; i++) {
        kill(children[i % CHILDREN], SIGCONT);
        wait_a_random_moment();
        kill(children[i % CHILDREN], SIGSTOP);
        CHECK(perform(&l, IBV_WR_ATOMIC_FETCH_AND_ADD) == IBV_WC_SUCCESS);
    }
    for (int i = 0; i < CHILDREN; i++)
        kill(children[i], SIGCONT);
    for (int i = 0; i < CHILDREN; i++)
        CHECK(succeeded(children[i]));
    CHECK(a->words[0] == CHILDREN * ROUNDS * DEPTH + 100);
}

TEST(a_killed_holder_of_an_atomic_blocks_nobody)
{
    struct node *a = node_open(0), *b = node_open(0);
    struct board *board = shared_memory(sizeof *board);
    struct link l = dc_link(b, a->address);
    for (int i = 0; i < VICTIMS; i++) {
        pid_t child = hammer(a->address, IBV_WR_ATOMIC_FETCH_AND_ADD, 8, UINT32_MAX, board);
        wait_a_random_moment();
        kill_and_reap(child);
        CHECK(perform(&l, IBV_WR_ATOMIC_FETCH_AND_ADD) == IBV_WC_SUCCESS &&
              b->words[0] == a->words[0]);
    }
}

TEST(a_stopped_writer_cannot_write_after_deregistration)
{
    struct node *a = node_open(0);
    struct board *board = shared_memory(sizeof *board);
    for (int i = 0; i < VICTIMS; i++) {
        struct ibv_mr *mr = ibv_reg_mr(a->pd, a->words, BUFFER, RIGHTS);
        a->address.rkey = mr->rkey;
        pid_t child = hammer(a->address, IBV_WR_RDMA_WRITE, 8, UINT32_MAX, board);
        wait_a_random_moment();
        if (i % 4)
            stop(child);
        CHECK(ibv_dereg_mr(mr) == 0);
        a->words[0] = 0;
        kill(child, SIGCONT);
        CHECK(succeeded(child) && a->words[0] == 0);
    }
}

static void repost_arrivals(struct node *node)
{
    struct ibv_wc wc;
    count("posted_receives"); /* completes what a sender delivered just before it stopped */
    while (ibv_poll_cq(node->received, 1, &wc) == 1)
        CHECK(wc.status == IBV_WC_SUCCESS && post_receive(node, 0, BUFFER) == 0);
}

TEST(a_stopped_or_killed_sender_costs_no_receive)
{
    struct node *a = node_open(0);
    struct board *board = shared_memory(sizeof *board);
    struct link l = dc_link(node_open(0), a->address);
    for (int i = 0; i < DEPTH; i++)
        CHECK(post_receive(a, 0, BUFFER) == 0);
    for (int i = 0; i < VICTIMS; i++) {
        pid_t child = hammer(a->address, IBV_WR_SEND, BUFFER, UINT32_MAX, board);
        while (board->progress < 3) {
            repost_arrivals(a);
            pause_briefly();
        }
        stop(child);
        for (int n = 0; n < 2 * DEPTH; n++) {
            repost_arrivals(a);
            CHECK(perform(&l, IBV_WR_SEND) == IBV_WC_SUCCESS);
        }
        kill_and_reap(child);
    }
    repost_arrivals(a);
    for (int i = 0; i < DEPTH; i++)
        CHECK(perform(&l, IBV_WR_SEND) == IBV_WC_SUCCESS);
}
