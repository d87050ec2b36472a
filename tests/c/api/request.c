/* The life of a request: pooling, the caller's own, cancel, free and release. */
#include "rig.h"

static void *receive(ucp_tag_recv_nbx_callback_t callback)
{
    void *request = ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT, PARAM(UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv = callback));
    CHECK(UCS_PTR_IS_PTR(request));
    return request;
}

static void send_small(void) { DONE(ucp_tag_send_nbx(a.ep, out, SMALL, 1, PLAIN)); }

TEST(the_callers_area_is_prepared_once_and_survives_reuse)
{
    char *first = receive(NULL);
    CHECK(first[0] == REQUEST_MARK && first[REQUEST_BYTES - 1] == REQUEST_MARK && (uintptr_t)first % 16 == 0);
    first[0] = 1;
    send_small();
    DONE(first);
    int made = requests_made;
    CHECK(receive(NULL) == first && first[0] == 1 && requests_made == made);
    CHECK(!ucp_request_alloc(b.worker));
}

TEST(a_request_of_the_callers_holds_the_outcome_even_when_null_is_returned)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    ucp_tag_recv_info_t info;
    OK(ucp_context_query(context, &attr));
    /* Uninitialised, and one of them at an odd address. */
    char *blocks[] = {malloc(attr.request_size + 1), malloc(attr.request_size)};
    char *mine = blocks[0] + 1 + attr.request_size, *other = blocks[1] + attr.request_size;
    send_small();
    UNTIL(ucp_tag_probe_nb(b.worker, 1, EXACT, 0, &info));
    CHECK(!ucp_tag_recv_nbx(b.worker, in, LARGE, 0, 0, PARAM(UCP_OP_ATTR_FIELD_REQUEST, .request = mine)));
    info = (ucp_tag_recv_info_t){0};
    OK(ucp_request_test(mine, &info));
    CHECK(info.sender_tag == 1 && info.length == SMALL && arrived(SMALL));

    GIVES(ucp_tag_send_nbr(a.ep, out, LARGE, BYTES, 2, other), UCS_INPROGRESS);
    OK(ucp_tag_recv_nbr(b.worker, in, LARGE, BYTES, 2, EXACT, mine));
    UNTIL(ucp_request_is_completed(mine) && ucp_request_is_completed(other));
    OK(ucp_request_check_status(other));
    CHECK(arrived(LARGE));
    free(blocks[0]), free(blocks[1]);
}

TEST(cancel_calls_back_before_it_returns_and_only_once)
{
    void *request = receive(on_tag);
    ucp_request_cancel(b.worker, request);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(b.worker, request);
    ENDS(request, UCS_ERR_CANCELED);
    CHECK(seen.calls == 1);
}

TEST(free_drops_the_callback_and_release_keeps_it)
{
    ucp_request_free(receive(on_tag));
    send_small();
    UNTIL(in[0]);
    CHECK(!seen.calls && arrived(SMALL));
    ucp_request_release(receive(on_tag));
    send_small();
    UNTIL(seen.calls);
    CHECK(arrived(SMALL));
}

static void free_and_receive_again(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg)
{
    ucp_request_free(request);
    if (seen.calls < 2) receive(free_and_receive_again);
    on_tag(request, status, info, arg);
    CHECK(seen.info.length == SMALL && seen.info.sender_tag == 1);
}

TEST(a_callback_may_free_its_request_and_start_another)
{
    receive(free_and_receive_again);
    for (int i = 1; i <= 3; i++) {
        send_small();
        UNTIL(seen.calls == i);
    }
}

TEST(a_request_describes_itself_within_the_given_size)
{
    char text[8];
    ucp_request_attr_t attr = {.field_mask = 15, .debug_string = text, .debug_string_size = sizeof text};
    void *request = receive(NULL);
    OK(ucp_request_query(request, &attr));
    CHECK(attr.status == UCS_INPROGRESS && attr.mem_type == UCS_MEMORY_TYPE_HOST && strlen(text) == 7);
    attr.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING;
    GIVES(ucp_request_query(request, &attr), UCS_ERR_INVALID_PARAM);
}

TEST(a_request_outlives_a_forced_close_of_its_endpoint)
{
    void *send = ucp_tag_send_sync_nbx(a.ep, out, LARGE, 1, PARAM(UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_send));
    DONE(ucp_ep_close_nbx(a.ep, FLAGS(UCP_EP_CLOSE_FLAG_FORCE)));
    ENDS(send, UCS_ERR_CANCELED);
    CHECK(seen.calls == 1);
}

TEST(a_freed_get_that_fails_shows_in_the_next_flush)
{
    /* The get must not end before it is freed. */
    remake_with("HELPER_THREAD", "n");
    window_t w = open_window(out, SMALL);
    OK(ucp_mem_unmap(context, w.memh));
    ucp_request_free(ucp_get_nbx(a.ep, in, SMALL, w.at, w.key, PLAIN));
    ENDS(ucp_worker_flush_nbx(a.worker, PLAIN), UCS_ERR_INVALID_ADDR);
    ucp_rkey_destroy(w.key);
}

TEST(a_worker_may_be_destroyed_with_requests_outstanding)
{
    void *held = receive(on_tag);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(b.ep, out, LARGE, 1, PARAM(UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_send))));
    ucp_request_free(receive(on_tag));
    ucp_worker_destroy(b.worker);
    b.worker = NULL;
    CHECK(!seen.calls);
    ENDS(held, UCS_ERR_CANCELED);
}
