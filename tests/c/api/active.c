/* Active messages. */
#include "rig.h"

enum { ID = 9 };

static struct {
    int calls;
    char header[8], *data;
    size_t length;
    uint64_t attr;
    ucp_ep_h reply;
    void *request;
} got;

static ucs_status_t note(const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(header_length <= sizeof got.header);
    if (header_length) memcpy(got.header, header, header_length);
    got.calls++;
    got.data = data;
    got.length = length;
    got.attr = param->recv_attr;
    got.reply = param->reply_ep;
    return UCS_OK;
}

static ucs_status_t copy(void *arg, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    if (param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)
        got.request = ucp_am_recv_data_nbx(arg, data, in, length, PARAM(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv_am = on_length));
    else if (length)
        memcpy(in, data, length);
    return note(header, header_length, data, length, param);
}

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(arg && param->recv_attr & (UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FLAG_RNDV));
    note(header, header_length, data, length, param);
    return UCS_INPROGRESS;
}

static ucs_status_t ignore(void *arg, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    CHECK(arg);
    return note(header, header_length, data, length, param);
}

static void handle(ucp_worker_h worker, ucp_am_recv_callback_t handler, unsigned flags)
{
    OK(ucp_worker_set_am_recv_handler(worker, &(ucp_am_handler_param_t){.field_mask = 15, .id = ID, .cb = handler, .arg = worker, .flags = flags}));
}

/* Sends, waits for the handler, and returns the send's result. */
static void *send_on(ucp_ep_h ep, size_t length, unsigned flags)
{
    got.calls = 0;
    void *request = ucp_am_send_nbx(ep, ID, "header", 7, length ? out : NULL, length, FLAGS(flags));
    UNTIL(got.calls);
    CHECK(got.length == length && !strcmp(got.header, "header"));
    return request;
}

TEST(a_handler_gets_eager_data_or_fetches_it)
{
    handle(b.worker, copy, 0);
    for (size_t n = 0; n <= LARGE; n = 100 * n + SMALL) {
        DONE(send_on(a.ep, n, UCP_AM_SEND_FLAG_EAGER));
        CHECK(arrived(n) && !(got.attr & (UCP_AM_RECV_ATTR_FLAG_RNDV | UCP_AM_RECV_ATTR_FIELD_REPLY_EP)));
        if (!n) continue;
        DONE(send_on(a.ep, n, UCP_AM_SEND_FLAG_RNDV));
        DONE(got.request);
        CHECK(arrived(n) && seen.info.length == n);
    }
}

TEST(kept_data_stays_aligned_until_it_is_released_or_received)
{
    size_t length = 0;
    remake_a((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 256});
    handle(a.worker, keep, UCP_AM_FLAG_PERSISTENT_DATA);
    DONE(send_on(b.ep, SMALL, 0));
    char *first = got.data;
    DONE(send_on(b.ep, LARGE, UCP_AM_SEND_FLAG_EAGER));
    CHECK((uintptr_t)first % 256 == 0 && (uintptr_t)got.data % 256 == 0 && !memcmp(first, out, SMALL));
    ucp_am_data_release(a.worker, first);
    DONE(ucp_am_recv_data_nbx(a.worker, got.data, in, LARGE, PARAM(UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.length = &length)));
    CHECK(length == LARGE && arrived(LARGE));
    /* This one goes with the worker. */
    DONE(send_on(b.ep, SMALL, 0));
    handle(a.worker, copy, 0);
    DONE(send_on(b.ep, SMALL, 0));
    CHECK((uintptr_t)got.data % 256 == 0 && arrived(SMALL));
}

TEST(a_few_bytes_can_be_kept_only_by_a_handler_that_asked)
{
    for (int persistent = 0; persistent < 2; persistent++) {
        handle(b.worker, persistent ? keep : copy, persistent ? UCP_AM_FLAG_PERSISTENT_DATA : 0);
        got.calls = 0;
        DONE(ucp_am_send_nbx(a.ep, ID, NULL, 0, out, 8, PLAIN));
        UNTIL(got.calls);
        CHECK(got.length == 8 && !(got.attr & UCP_AM_RECV_ATTR_FLAG_DATA) == !persistent);
        CHECK(!memcmp(persistent ? got.data : (void *)in, out, 8));
    }
    ucp_am_data_release(b.worker, got.data);
}

TEST(a_rendezvous_may_be_fetched_later_or_declined)
{
    handle(b.worker, keep, 0);
    void *send = send_on(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV);
    CHECK(!ucp_request_is_completed(send));
    DONE(ucp_am_recv_data_nbx(b.worker, got.data, in, LARGE, PLAIN));
    DONE(send);
    CHECK(arrived(LARGE));
    send = send_on(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(b.worker, got.data);
    DONE(send);
    handle(b.worker, ignore, 0);
    DONE(send_on(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV));
}

TEST(a_reply_endpoint_answers_and_stays_valid_after_the_peer_closes)
{
    handle(a.worker, copy, 0);
    handle(b.worker, copy, 0);
    DONE(send_on(a.ep, SMALL, UCP_AM_SEND_FLAG_REPLY));
    CHECK(got.reply == b.ep);
    ucp_ep_h unpaired = connect_with(a.worker, b.worker, (ucp_ep_params_t){0});
    DONE(send_on(unpaired, SMALL, UCP_AM_SEND_FLAG_REPLY));
    ucp_ep_h reply = got.reply;
    CHECK(reply && reply != b.ep);
    DONE(send_on(reply, SMALL, UCP_AM_SEND_FLAG_REPLY));
    CHECK(got.reply == unpaired);
    ucp_worker_destroy(a.worker);
    a.worker = NULL;
    UNTIL(await(ucp_am_send_nbx(reply, ID, NULL, 0, NULL, 0, PLAIN)) != UCS_OK);
}

TEST(a_copied_header_is_free_at_once)
{
    char header[8] = "copied";
    handle(b.worker, copy, 0);
    void *requests[] = {ucp_tag_send_nbx(a.ep, out, 60000, 1, PLAIN),
                        ucp_am_send_nbx(a.ep, ID, header, 8, out, LARGE, FLAGS(UCP_AM_SEND_FLAG_COPY_HEADER | UCP_AM_SEND_FLAG_EAGER))};
    got.calls = 0;
    memset(header, 0, sizeof header);
    UNTIL(got.calls);
    CHECK(!strcmp(got.header, "copied") && arrived(LARGE));
    DONE(ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT, PLAIN));
    DONE(requests[0]);
    DONE(requests[1]);
    ENDS(ucp_am_send_nbx(a.ep, ID, out, LARGE, NULL, 0, PLAIN), UCS_ERR_INVALID_PARAM);
    ENDS(ucp_am_send_nbx(a.ep, 1 << 16, NULL, 0, NULL, 0, PLAIN), UCS_ERR_INVALID_PARAM);
}

static ucs_status_t old_handler(void *arg, void *data, size_t length, ucp_ep_h reply, unsigned flags)
{
    CHECK(arg == &got && reply == b.ep && flags & UCP_CB_PARAM_FLAG_DATA);
    got.data = data;
    got.length = length;
    return UCS_INPROGRESS;
}

TEST(a_deprecated_handler_gets_whole_messages_of_any_size)
{
    OK(ucp_worker_set_am_handler(b.worker, ID, old_handler, &got, UCP_AM_FLAG_WHOLE_MSG));
    for (size_t n = SMALL; n <= LARGE; n += LARGE - SMALL) {
        got.data = NULL;
        DONE(ucp_am_send_nb(a.ep, ID, out, n, BYTES, on_old_send, UCP_AM_SEND_REPLY));
        UNTIL(got.data);
        CHECK(got.length == n && !memcmp(got.data, out, n));
        ucp_am_data_release(b.worker, got.data);
    }
    OK(ucp_worker_set_am_handler(b.worker, ID, NULL, NULL, 0));
}

static ucs_status_t refuse(void *arg, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    ignore(arg, header, header_length, data, length, param);
    return UCS_ERR_NO_ELEM;
}

TEST(a_rendezvous_ends_with_what_became_of_it)
{
    handle(b.worker, refuse, 0);
    ENDS(send_on(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV), UCS_ERR_NO_ELEM);
    handle(b.worker, keep, 0);
    void *send = send_on(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV);
    DONE(ucp_am_recv_data_nbx(b.worker, got.data, NULL, 0, PLAIN));
    DONE(send);
    handle(b.worker, NULL, 0);
    ENDS(ucp_am_send_nbx(a.ep, ID, NULL, 0, out, LARGE, FLAGS(UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY)), UCS_ERR_INVALID_PARAM);
    handle(b.worker, copy, 0);
    DONE(send_on(a.ep, LARGE, UCP_AM_SEND_FLAG_RNDV));
    DONE(got.request);
    CHECK(arrived(LARGE));
}
