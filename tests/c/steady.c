/* Once warm, traffic allocates nothing. This replaces malloc, so it runs apart from the other tests. */
#include "api/rig.h"

void *__libc_malloc(size_t size), *__libc_calloc(size_t count, size_t size), *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);

static unsigned long allocations;
static int handled;

void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }
int posix_memalign(void **to, size_t alignment, size_t size) { return allocations++, !(*to = __libc_memalign(alignment, size)); }

static ucs_status_t count(void *arg, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param)
{
    (void)arg, (void)header, (void)header_length, (void)data, (void)length, (void)param;
    handled++;
    return UCS_OK;
}

static void one_of_each(window_t w, size_t n)
{
    ucp_dt_iov_t pieces[] = {{out, 8}, {out + 8, n - 8}};
    ucp_tag_recv_info_t info;
    size_t length;
    void *request = ucp_tag_recv_nbx(b.worker, in, n, 1, EXACT, PLAIN);
    DONE(ucp_tag_send_nbx(a.ep, pieces, 2, 1, TYPED(ucp_dt_make_iov())));
    DONE(request);
    request = ucp_tag_send_nbx(a.ep, out, n, 2, PLAIN);
    UNTIL(ucp_tag_probe_nb(b.worker, 2, EXACT, 0, &info));
    DONE(ucp_tag_recv_nb(b.worker, in, n, BYTES, 2, EXACT, on_old_tag));
    DONE(request);
    request = ucp_stream_recv_nbx(b.ep, in, n, &length, FLAGS(UCP_STREAM_RECV_FLAG_WAITALL));
    DONE(ucp_stream_send_nbx(a.ep, out, n, PLAIN));
    DONE(request);
    handled = 0;
    DONE(ucp_am_send_nbx(a.ep, 1, out, 8, out, n, PLAIN));
    DONE(ucp_am_send_nbx(a.ep, 2, out, 8, out, n, PLAIN));
    UNTIL(handled == 2);
    DONE(ucp_put_nbx(a.ep, out, n, w.at, w.key, PLAIN));
    DONE(ucp_get_nbx(a.ep, in, n, w.at, w.key, PLAIN));
    DONE(ucp_atomic_fetch_nb(a.ep, UCP_ATOMIC_FETCH_OP_FADD, 1, in, 8, w.at, w.key, NULL));
    DONE(ucp_worker_flush_nbx(a.worker, PLAIN));
}

TEST(warm_traffic_allocates_nothing)
{
    static uint64_t own[LARGE / 8];
    window_t windows[] = {open_window(own, LARGE), open_window(NULL, LARGE)};
    for (unsigned id = 1; id <= 2; id++)
        OK(ucp_worker_set_am_recv_handler(b.worker, &(ucp_am_handler_param_t){.field_mask = 7, .id = id, .cb = count, .flags = id}));
    CHECK(allocations > 0);
    /* A queue may reach a new depth now and then, but an allocation per operation spoils every round. */
    for (int round = 0; allocations; round++) {
        CHECK(round < 10);
        allocations = 0;
        for (int i = 0; i < 40; i++) one_of_each(windows[i & 1], i & 2 ? SMALL : LARGE);
    }
    close_window(windows[0]);
    close_window(windows[1]);
}
