/* Streams. */
#include "rig.h"

static void wait_readable(void)
{
    ucp_stream_poll_ep_t ready[2];
    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == b.ep);
}

TEST(wait_all_fills_the_buffer_from_several_sends)
{
    size_t length;
    void *receive = ucp_stream_recv_nbx(b.ep, in, LARGE, &length, PARAM(UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_CALLBACK,
                                                                        .flags = UCP_STREAM_RECV_FLAG_WAITALL, .cb.recv_stream = on_length));
    DONE(ucp_stream_send_nbx(a.ep, NULL, 0, PLAIN));
    DONE(ucp_stream_send_nbx(a.ep, out, SMALL, PLAIN));
    GIVES(ucp_stream_recv_request_test(receive, &length), UCS_INPROGRESS);
    DONE(ucp_stream_send_nb(a.ep, out + SMALL, LARGE - SMALL, BYTES, on_old_send, 0));
    UNTIL(ucp_stream_recv_request_test(receive, &length) == UCS_OK);
    CHECK(length == LARGE && seen.info.length == LARGE && arrived(LARGE));
    ucp_request_free(receive);
}

static void on_old_length(void *request, ucs_status_t status, size_t length) { on_length(request, status, length, NULL); }

TEST(a_receive_takes_whole_elements_only)
{
    size_t length;
    DONE(ucp_stream_send_nbx(a.ep, out, 10, PLAIN));
    wait_readable();
    CHECK(!ucp_stream_recv_nbx(b.ep, in, 100, &length, TYPED(ucp_dt_make_contig(4))) && length == 8);
    void *receive = ucp_stream_recv_nb(b.ep, in + 8, 100, ucp_dt_make_contig(4), on_old_length, &length, 0);
    CHECK(UCS_PTR_IS_PTR(receive));
    DONE(ucp_stream_send_nbx(a.ep, out + 10, 2, PLAIN));
    DONE(receive);
    CHECK(seen.info.length == 4 && arrived(12));
}

TEST(the_library_lends_what_has_arrived)
{
    ucp_stream_poll_ep_t ready;
    size_t length, total = 0;
    CHECK(!ucp_stream_recv_data_nb(b.ep, &length) && !ucp_stream_worker_poll(b.worker, &ready, 1, 0));
    DONE(ucp_ep_modify_nb(b.ep, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_USER_DATA, .user_data = &b}));
    void *send = ucp_stream_send_nbx(a.ep, out, LARGE, PLAIN);
    UNTIL(ucp_stream_worker_poll(b.worker, &ready, 1, 0));
    CHECK(ready.ep == b.ep && ready.user_data == &b);
    while (total < LARGE) {
        void *data;
        UNTIL((data = ucp_stream_recv_data_nb(b.ep, &length)));
        CHECK(UCS_PTR_IS_PTR(data) && !memcmp(data, out + total, length));
        total += length;
        ucp_stream_data_release(b.ep, data);
    }
    DONE(send);
}

TEST(lending_and_receiving_keep_the_order_past_the_cap)
{
    void *sends[4];
    remake_with("MAX_UNEXPECTED", "64K");
    for (int i = 0; i < 4; i++) sends[i] = ucp_stream_send_nbx(a.ep, out, LARGE, PLAIN);
    for (size_t total = 0, length; total < 4 * LARGE; total += length) {
        char *data;
        for (int i = 0; i < 100; i++) progress();
        UNTIL((data = ucp_stream_recv_data_nb(b.ep, &length)));
        CHECK(UCS_PTR_IS_PTR(data));
        for (size_t i = 0; i < length; i++) CHECK(data[i] == out[(total + i) % LARGE]);
        ucp_stream_data_release(b.ep, data);
        if ((total += length) == 4 * LARGE) break;
        DONE(ucp_stream_recv_nbx(b.ep, in, 1, &length, PLAIN));
        CHECK(in[0] == out[total % LARGE]);
        length = 1;
    }
    for (int i = 0; i < 4; i++) DONE(sends[i]);
}

TEST(a_loopback_endpoint_reads_its_own_stream_unless_told_not_to)
{
    ucp_ep_params_t apart = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS, .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h own = connect_with(a.worker, a.worker, (ucp_ep_params_t){0});
    ucp_ep_h first = connect_with(a.worker, a.worker, apart), second = connect_with(a.worker, a.worker, apart);
    ucp_ep_h routes[][2] = {{own, own}, {first, second}, {second, first}};
    size_t length;
    for (int i = 0; i < 3; i++) {
        DONE(ucp_stream_send_nbx(routes[i][0], out, SMALL, PLAIN));
        DONE(ucp_stream_recv_nbx(routes[i][1], in, SMALL, &length, FLAGS(UCP_STREAM_RECV_FLAG_WAITALL)));
        CHECK(arrived(SMALL));
    }
}
