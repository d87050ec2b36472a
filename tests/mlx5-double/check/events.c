/* Completion channels and asynchronous events. */
#include "rig.h"
#include <fcntl.h>

LINK_TEST(arming_gives_one_event_for_a_fitting_completion)
{
    struct ibv_cq *cq;
    void *owner;
    for (int i = 0; i < 3; i++)
        CHECK(post_receive(b, i, 8) == 0);
    CHECK(perform(l, IBV_WR_SEND) == IBV_WC_SUCCESS && ibv_req_notify_cq(b->received, 1) == 0);
    CHECK(perform(l, IBV_WR_SEND) == IBV_WC_SUCCESS && !readable(b->channel->fd, 0));
    CHECK(post(l, IBV_WR_SEND, IBV_SEND_SOLICITED) == 0);
    CHECK(ibv_get_cq_event(b->channel, &cq, &owner) == 0 && cq == b->received && owner == b &&
          !readable(b->channel->fd, 0));
    fcntl(b->channel->fd, F_SETFL, O_NONBLOCK);
    CHECK(ibv_get_cq_event(b->channel, &cq, &owner) == -1 && errno == EAGAIN);
    CHECK(ibv_destroy_qp(b->dct) == 0 && (kind != RC || ibv_destroy_qp(l->peer) == 0));
    ibv_ack_cq_events(cq, 1);
    CHECK(ibv_destroy_cq(cq) == 0);
}

TEST(a_bad_key_fails_the_rc_responder_with_events)
{
    struct node *a = node_open(0), *b = node_open(1);
    struct link l = link_between(RC, a, b);
    l.to.rkey++;
    REJECTED(perform(&l, IBV_WR_RDMA_WRITE) == IBV_WC_REM_ACCESS_ERR, "rkey");
    struct ibv_async_event first = next_event(b), second = next_event(b);
    CHECK(first.event_type == IBV_EVENT_QP_ACCESS_ERR &&
          second.event_type == IBV_EVENT_QP_LAST_WQE_REACHED && second.element.qp == l.peer);
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    CHECK(ibv_query_qp(l.peer, &attr, IBV_QP_STATE, &init) == 0 && attr.qp_state == IBV_QPS_ERR);
    ibv_ack_async_event(&first);
    ibv_ack_async_event(&second);
    CHECK(ibv_destroy_qp(l.peer) == 0);
    /* An event that was never taken goes with its object. */
    CHECK(readable(a->context->async_fd, 0) && ibv_destroy_qp(l.qp) == 0 &&
          !readable(a->context->async_fd, 0));
}

LINK_TEST(the_low_water_mark_fires_once)
{
    for (int i = 0; i < 3; i++)
        CHECK(post_receive(b, i, 8) == 0);
    CHECK(ibv_modify_srq(b->srq, &(struct ibv_srq_attr){.srq_limit = 2}, IBV_SRQ_LIMIT) == 0);
    for (int i = 0; i < 3; i++) {
        CHECK(perform(l, IBV_WR_SEND) == IBV_WC_SUCCESS &&
              readable(b->context->async_fd, 0) == (i == 1));
        if (i == 1)
            CHECK(next_event(b).event_type == IBV_EVENT_SRQ_LIMIT_REACHED);
    }
}

TEST(a_completion_queue_or_a_device_can_be_failed)
{
    set("PORTS", "2");
    struct node *a = node_open(0), *b = node_open(1);
    set("CQ_ERROR", "1");
    struct ibv_async_event event = next_event(b);
    CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == b->received);
    set("DEVICE_FATAL", "2");
    CHECK(next_event(a).event_type == IBV_EVENT_DEVICE_FATAL && !readable(b->context->async_fd, 0));
}
