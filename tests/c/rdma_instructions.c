/* rdma_instructions OPERATION...
 *
 * Performs 8-byte operations between two workers on the mlx5 double, a window at a time, and has
 * callgrind write a file for each series of windows. Only one worker's calls are counted, and it
 * waits for the device between them, so that no loop spins. */
#include "../../perftest/comparison/peers.h"

#include <valgrind/callgrind.h>

enum { WINDOW = 48, WINDOWS = 20, SERIES = 6 };

static ucp_worker_h sender, receiver, counted;
static ucp_ep_h endpoint;
static ucp_rkey_h key;
static uint64_t word, replies[WINDOW], address;
static const char *operation;

#define AS(worker, call)                                                                           \
    do {                                                                                           \
        if ((worker) == counted)                                                                   \
            CALLGRIND_TOGGLE_COLLECT;                                                              \
        call;                                                                                      \
        if ((worker) == counted)                                                                   \
            CALLGRIND_TOGGLE_COLLECT;                                                              \
    } while (0)

static int is(const char *name)
{
    return strcmp(operation, name) == 0;
}

static ucs_status_ptr_t start(uint64_t *reply)
{
    ucp_request_param_t fetch = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
        .datatype = ucp_dt_make_contig(8),
        .reply_buffer = reply,
    };
    return is("put")    ? ucp_put_nbx(endpoint, &word, 8, address, key, &plain)
           : is("get")  ? ucp_get_nbx(endpoint, reply, 8, address, key, &plain)
           : is("fadd") ? ucp_atomic_op_nbx(endpoint, UCP_ATOMIC_OP_ADD, &word, 1, address, key, &fetch)
                        : ucp_tag_send_nbx(endpoint, &word, 8, 1, &plain);
}

static void take_turn(ucp_worker_h worker)
{
    /* A thread that yields does some of the double's work. */
    for (int i = 0; i < WINDOW; i++)
        sched_yield();
    AS(worker, ucp_worker_progress(worker));
}

static void take_turns(void)
{
    take_turn(receiver);
    take_turn(sender);
}

static void await(ucp_worker_h worker, ucs_status_ptr_t request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS)
        take_turns();
    AS(worker, finish(worker, request));
}

static void window(void)
{
    ucs_status_ptr_t started[WINDOW], receives[WINDOW] = {NULL}, flush = NULL;
    for (int i = 0; i < WINDOW && (is("send") || is("receive")); i++)
        AS(receiver, receives[i] = post_receive(receiver, &replies[i], 8, 1));
    for (int i = 0; i < WINDOW; i++)
        AS(sender, started[i] = start(&replies[i]));
    if (is("put"))
        AS(sender, flush = ucp_ep_flush_nbx(endpoint, &plain));
    take_turns();
    for (int i = 0; i < WINDOW; i++) {
        await(sender, started[i]);
        await(receiver, receives[i]);
    }
    await(sender, flush);
}

int main(int argc, char **argv)
{
    size_t len;
    void *memory = NULL;
    char label[64];
    features |= UCP_FEATURE_AMO64;
    ucp_context_h context = new_context();
    sender = new_worker(context), receiver = new_worker(context);
    endpoint = new_endpoint(sender, address_of(receiver, &len));
    check(ucp_ep_rkey_unpack(endpoint, expose(context, &memory, 4096, &len), &key), "unpack a key");
    address = (uintptr_t)memory;
    CALLGRIND_START_INSTRUMENTATION;
    for (int i = 1; i < argc; i++) {
        operation = argv[i];
        counted = is("receive") ? receiver : sender;
        snprintf(label, sizeof label, "%s %d", operation, WINDOW * WINDOWS);
        for (int done = 1; done <= WINDOWS * SERIES; done++) {
            window();
            if (done % WINDOWS == 0)
                CALLGRIND_DUMP_STATS_AT(label);
        }
    }
    _exit(0);
}
