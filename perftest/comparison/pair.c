/* pair TEST MILLISECONDS SIZE...
 *
 * Times one test between two processes, and prints "SIZE NANOSECONDS" for each size: half a round
 * trip for tag_lat, and else a message's share of a stream, until the target has the data.
 * put_bw aims at the library's memory; put_user and get_user at memory from malloc.
 *
 * With FORCE_PROTOCOLS set, a worker for each way to force a protocol takes its turn at each size,
 * so that all meet the same disturbances. The lines then start with the protocol and the test. */
#include "peers.h"

enum { WINDOW = 32, DATA = 1, RECEIPT = 2 };

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static uint64_t remote;
static void *outgoing, *incoming;
static size_t size;

static long agree(long ours)
{
    long theirs = *(long *)swap(worker, &ours, sizeof ours);
    return first ? ours : theirs;
}

static void tag_lat(long count)
{
    while (count-- > 0) {
        ucs_status_ptr_t receive = post_receive(worker, incoming, size, DATA);
        if (first)
            send_tag(worker, endpoint, outgoing, size, DATA);
        finish(worker, receive);
        if (!first)
            send_tag(worker, endpoint, outgoing, size, DATA);
    }
}

/* Starts an operation `count` times, with at most WINDOW of them incomplete. */
static inline __attribute__((always_inline)) void stream(long count, ucs_status_ptr_t (*start)(void))
{
    ucs_status_ptr_t window[WINDOW] = {NULL};
    for (long i = 0; i < count + WINDOW; i++) {
        finish(worker, window[i % WINDOW]);
        window[i % WINDOW] = i < count ? start() : NULL;
    }
}

static ucs_status_ptr_t start_send(void)
{
    return ucp_tag_send_nbx(endpoint, outgoing, size, DATA, &plain);
}

static ucs_status_ptr_t start_receive(void)
{
    return post_receive(worker, incoming, size, DATA);
}

static ucs_status_ptr_t start_put(void)
{
    return ucp_put_nbx(endpoint, outgoing, size, remote, key, &plain);
}

static ucs_status_ptr_t start_get(void)
{
    return ucp_get_nbx(endpoint, incoming, size, remote, key, &plain);
}

static void tag_bw(long count)
{
    if (first) {
        stream(count, start_send);
        finish(worker, post_receive(worker, NULL, 0, RECEIPT));
    } else {
        stream(count, start_receive);
        send_tag(worker, endpoint, NULL, 0, RECEIPT);
    }
}

/* The target waits for a message, and not on the socket, to progress without system calls. */
static void end_one_sided(void)
{
    if (first) {
        finish(worker, ucp_ep_flush_nbx(endpoint, &plain));
        send_tag(worker, endpoint, NULL, 0, RECEIPT);
    } else {
        finish(worker, post_receive(worker, NULL, 0, RECEIPT));
    }
}

static void put(long count)
{
    stream(first ? count : 0, start_put);
    end_one_sided();
}

static void get(long count)
{
    stream(first ? count : 0, start_get);
    end_one_sided();
}

static void *touched(size_t len)
{
    void *memory = NULL;
    require(posix_memalign(&memory, 4096, len) == 0, "allocate a buffer");
    return memset(memory, 1, len);
}

static struct contender {
    const char *name, *bcopy_from, *zcopy_from, *rendezvous_from;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucp_rkey_h key;
    uint64_t remote;
} contenders[] = {
    {.name = "auto", "auto", "auto", "auto"}, {.name = "short", "inf", "inf", "inf"},
    {.name = "bcopy", "0", "inf", "inf"},     {.name = "zcopy", "0", "0", "inf"},
    {.name = "rendezvous", "auto", "auto", "0"},
};

/* Connects a worker of its own, and if `len` is not 0 opens so much at `exposed` to the other side. */
static void set_up(struct contender *it, void *exposed, size_t len)
{
    size_t key_len;
    ucp_context_h context = new_context();
    it->worker = new_worker(context);
    it->endpoint = connect_to_other(it->worker);
    if (len > 0) {
        void *packed = expose(context, &exposed, len, &key_len);
        check(ucp_ep_rkey_unpack(it->endpoint, swap(it->worker, packed, key_len), &it->key), "unpack a key");
        it->remote = *(uint64_t *)swap(it->worker, &exposed, sizeof exposed);
    }
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(long);
    } tests[] = {
        {"tag_lat", tag_lat}, {"tag_bw", tag_bw}, {"put_bw", put}, {"put_user", put}, {"get_user", get},
    };
    void (*run)(long) = NULL;
    size_t largest = 1;
    for (size_t i = 0; argc > 3 && i < sizeof tests / sizeof *tests; i++)
        run = strcmp(argv[1], tests[i].name) == 0 ? tests[i].run : run;
    require(run != NULL, "read the arguments: TEST MILLISECONDS SIZE...");
    for (int i = 3; i < argc; i++)
        largest = (size_t)atol(argv[i]) > largest ? (size_t)atol(argv[i]) : largest;

    int one_sided = run == put || run == get, forced = getenv("FORCE_PROTOCOLS") != NULL;
    size_t count = forced ? sizeof contenders / sizeof *contenders - one_sided : 1;

    split();
    outgoing = touched(largest);
    incoming = touched(largest);
    for (struct contender *it = contenders; it < contenders + count; it++) {
        if (forced) {
            setenv("UCX_BCOPY_THRESH", it->bcopy_from, 1);
            setenv("UCX_ZCOPY_THRESH", it->zcopy_from, 1);
            setenv("UCX_RNDV_THRESH", it->rendezvous_from, 1);
        }
        set_up(it, strstr(argv[1], "_user") ? incoming : NULL, one_sided ? largest : 0);
    }
    for (int i = 3; i < argc; i++) {
        size = atol(argv[i]);
        for (struct contender *it = contenders; it < contenders + count; it++) {
            worker = it->worker, endpoint = it->endpoint, key = it->key, remote = it->remote;
            double each = time_each(run, agree, atof(argv[2]));
            if (first && forced)
                printf("%s %s ", it->name, argv[1]);
            if (first)
                printf("%zu %.2f\n", size, run == tag_lat ? each / 2 : each);
        }
    }
    leave(worker);
}
