/* Tagged messages and datatypes. */
#include "rig.h"

/* Sends `out` and waits until it could be received. Returns the send's result. */
static void *deliver(size_t length, ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_nbx(a.ep, out, length, tag, PLAIN);
    UNTIL(ucp_tag_probe_nb(b.worker, tag, EXACT, 0, &info));
    CHECK(info.sender_tag == tag && info.length == length);
    return send;
}

TEST(a_receive_that_matches_at_once_returns_null_and_calls_nothing)
{
    ucp_tag_recv_info_t info;
    DONE(deliver(SMALL, 0x17));
    CHECK(!ucp_tag_recv_nbx(b.worker, in, LARGE, 7, 0xf,
                            PARAM(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_RECV_INFO, .cb.recv = on_tag, .recv_info.tag_info = &info)));
    progress();
    CHECK(!seen.calls && info.sender_tag == 0x17 && info.length == SMALL && arrived(SMALL));
}

TEST(without_immediate_completion_the_callback_runs_before_the_call_returns)
{
    DONE(deliver(SMALL, 1));
    void *request = ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT,
                                     PARAM(UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                           .cb.recv = on_tag, .user_data = &b));
    CHECK(seen.calls == 1 && seen.request == request && seen.user_data == &b && seen.info.length == SMALL);
    DONE(request);
}

TEST(a_truncated_receive_reports_the_tag_and_the_full_length)
{
    for (size_t n = SMALL; n <= LARGE; n += LARGE - SMALL) {
        for (int late = 0; late < 2; late++) {
            ucp_tag_recv_info_t info;
            void *send = late ? deliver(n, 3) : NULL;
            void *receive = ucp_tag_recv_nb(b.worker, in, 8, BYTES, 0, 0, on_old_tag);
            DONE(late ? send : ucp_tag_send_nbx(a.ep, out, n, 3, PLAIN));
            UNTIL(ucp_request_is_completed(receive));
            GIVES(ucp_tag_recv_request_test(receive, &info), UCS_ERR_MESSAGE_TRUNCATED);
            CHECK(info.sender_tag == 3 && info.length == n && seen.info.length == n && !in[8]);
            ucp_request_free(receive);
        }
    }
}

TEST(a_synchronous_send_waits_for_its_receive)
{
    ucp_tag_recv_info_t info;
    void *sends[] = {ucp_tag_send_sync_nbx(a.ep, NULL, 0, 1, PLAIN), ucp_tag_send_sync_nb(a.ep, out, SMALL, BYTES, 2, on_old_send)};
    UNTIL(ucp_tag_probe_nb(b.worker, 2, EXACT, 0, &info));
    for (int i = 0; i < 2; i++) {
        CHECK(!ucp_request_is_completed(sends[i]));
        DONE(ucp_tag_recv_nbx(b.worker, i ? in : NULL, i * SMALL, i + 1, EXACT, PLAIN));
        DONE(sends[i]);
    }
    CHECK(seen.calls == 1 && arrived(SMALL));
}

TEST(fast_completion_needs_no_receive)
{
    DONE(ucp_tag_send_nbx(a.ep, out, 100000, 1, PARAM(UCP_OP_ATTR_FLAG_FAST_CMPL)));
    DONE(ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT, PLAIN));
    CHECK(arrived(100000));
}

TEST(a_claimed_message_goes_only_to_its_claimant)
{
    for (int old = 0; old < 2; old++) {
        size_t n = old ? SMALL : LARGE;
        ucp_tag_recv_info_t info;
        void *send = deliver(n, 4);
        ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 4, EXACT, 1, &info);
        CHECK(message && !ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
        DONE(old ? ucp_tag_msg_recv_nb(b.worker, in, n, BYTES, message, on_old_tag) : ucp_tag_msg_recv_nbx(b.worker, in, n, message, PLAIN));
        DONE(send);
        CHECK(arrived(n) && seen.calls == old);
    }
}

TEST(forcing_immediate_completion_starts_nothing_that_would_wait)
{
    ucp_request_param_t *now_or_never = PARAM(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    ENDS(ucp_tag_recv_nbx(b.worker, in, LARGE, 0, 0, now_or_never), UCS_ERR_NO_RESOURCE);
    ENDS(ucp_tag_send_nbx(a.ep, out, LARGE, 1, now_or_never), UCS_ERR_NO_RESOURCE);
    DONE(deliver(SMALL, 2));
    CHECK(!ucp_tag_recv_nbx(b.worker, in, LARGE, 0, 0, now_or_never) && arrived(SMALL));
    UNTIL(!ucp_tag_send_nbx(a.ep, out, SMALL, 3, now_or_never));
    DONE(ucp_tag_recv_nbx(b.worker, in, LARGE, 0, 0, PLAIN));
    CHECK(arrived(SMALL));
}

TEST(forcing_immediate_completion_works_for_every_kind_of_operation)
{
    ucp_request_param_t *now_or_never = PARAM(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
    window_t w = open_window(in, LARGE);
    size_t length;
    ENDS(ucp_get_nbx(a.ep, in, 8, w.at, w.key, now_or_never), UCS_ERR_NO_RESOURCE);
    ENDS(ucp_stream_recv_nbx(b.ep, in, 8, &length, now_or_never), UCS_ERR_NO_RESOURCE);
    UNTIL(!ucp_put_nbx(a.ep, out, 8, w.at, w.key, now_or_never));
    UNTIL(!ucp_stream_send_nbx(a.ep, out + 8, 8, now_or_never));
    UNTIL(!ucp_stream_recv_nbx(b.ep, in + 8, 8, &length, now_or_never));
    CHECK(arrived(16));
    close_window(w);
}

TEST(vectors_carry_the_same_bytes_however_they_are_cut)
{
    ucp_dt_iov_t from[] = {{out, 1}, {NULL, 0}, {out + 1, LARGE - 1}}, to[] = {{in, 9999}, {in + 9999, LARGE - 9999}};
    ucp_datatype_attr_t attr = {.field_mask = 7, .buffer = from, .count = 3};
    void *send = ucp_tag_send_nb(a.ep, from, 3, ucp_dt_make_iov(), 1, on_old_send);
    DONE(ucp_tag_recv_nbx(b.worker, to, 2, 1, EXACT, TYPED(ucp_dt_make_iov())));
    DONE(send);
    CHECK(arrived(LARGE));
    OK(ucp_dt_query(ucp_dt_make_iov(), &attr));
    CHECK(attr.packed_size == LARGE);
    OK(ucp_dt_query(ucp_dt_make_contig(8), &attr));
    CHECK(attr.packed_size == 24);
}

/* A generic datatype of plain bytes that packs whole 4-byte words only, as MPI's do. */
typedef struct { int open; ucs_status_t unpack_status; } words_t;
typedef struct { words_t *type; char *bytes; size_t length; } cursor_t;

static void *start_unpack(void *type, void *buffer, size_t count)
{
    cursor_t *cursor = malloc(sizeof *cursor);
    *cursor = (cursor_t){type, buffer, 4 * count};
    cursor->type->open++;
    return cursor;
}

static void *start_pack(void *type, const void *buffer, size_t count) { return start_unpack(type, (void *)buffer, count); }
static size_t packed_size(void *cursor) { return ((cursor_t *)cursor)->length; }

static size_t pack(void *state, size_t offset, void *to, size_t room)
{
    cursor_t *cursor = state;
    size_t left = cursor->length - offset, length = (left < room ? left : room) / 4 * 4;
    memcpy(to, cursor->bytes + offset, length);
    return length;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t length)
{
    cursor_t *cursor = state;
    CHECK(offset + length <= cursor->length);
    memcpy(cursor->bytes + offset, from, length);
    return cursor->type->unpack_status;
}

static void finish(void *cursor)
{
    ((cursor_t *)cursor)->type->open--;
    free(cursor);
}

TEST(a_generic_datatype_finishes_every_start)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, finish};
    ucp_datatype_attr_t attr = {.field_mask = 7, .buffer = out, .count = 5};
    words_t words = {0};
    ucp_datatype_t type;
    OK(ucp_dt_create_generic(&ops, &words, &type));
    OK(ucp_dt_query(type, &attr));
    CHECK(attr.packed_size == 20);
    for (size_t n = SMALL; n <= LARGE; n *= 10) {
        void *receive = ucp_tag_recv_nbx(b.worker, in, n / 4, 1, EXACT, TYPED(type));
        DONE(ucp_tag_send_nbx(a.ep, out, n / 4, 1, TYPED(type)));
        DONE(receive);
        CHECK(arrived(n) && !words.open);
    }
    void *cancelled = ucp_tag_recv_nbx(b.worker, in, 1, 1, EXACT, TYPED(type));
    ucp_request_cancel(b.worker, cancelled);
    ENDS(cancelled, UCS_ERR_CANCELED);
    words.unpack_status = UCS_ERR_BUFFER_TOO_SMALL;
    DONE(deliver(SMALL, 1));
    ENDS(ucp_tag_recv_nbx(b.worker, in, SMALL, 1, EXACT, TYPED(type)), UCS_ERR_BUFFER_TOO_SMALL);

    /* MPI lets a datatype be freed while an operation uses it. */
    words.unpack_status = UCS_OK;
    void *send = ucp_tag_send_nbx(a.ep, out, LARGE / 4, 1, TYPED(type));
    ucp_dt_destroy(type);
    DONE(ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT, PLAIN));
    DONE(send);
    CHECK(arrived(LARGE) && !words.open);
}
