/* What the programs on libucp share: set-up, waiting, and a second process to talk to. Any
 * failure ends the program. */
#ifndef PEERS_H
#define PEERS_H

#define _GNU_SOURCE
#include "timing.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

static const ucp_request_param_t plain = {.op_attr_mask = 0};
static uint64_t features = UCP_FEATURE_TAG | UCP_FEATURE_RMA;
/* Whether this is the process that measures, and its lines from and to the other. */
static int first = 1, line_in = 3, line_out = 4;

static inline void require(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "%s: cannot %s\n", program_invocation_short_name, what);
        exit(1);
    }
}

static inline void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK)
        fprintf(stderr, "%s\n", ucs_status_string(status));
    require(status == UCS_OK, what);
}

static inline ucp_context_h new_context(void)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES,
        .features = features,
    };
    ucp_context_h context;
    check(ucp_init(&params, NULL, &context), "make a context");
    return context;
}

static inline ucp_worker_h new_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {.field_mask = 0};
    ucp_worker_h worker;
    check(ucp_worker_create(context, &params, &worker), "make a worker");
    return worker;
}

static inline ucp_address_t *address_of(ucp_worker_h worker, size_t *len)
{
    ucp_address_t *address;
    check(ucp_worker_get_address(worker, &address, len), "get an address");
    return address;
}

static inline ucp_ep_h new_endpoint(ucp_worker_h worker, const ucp_address_t *to)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = to};
    ucp_ep_h endpoint;
    check(ucp_ep_create(worker, &params, &endpoint), "make an endpoint");
    return endpoint;
}

/* Opens `len` bytes at `*memory` to peers, or the library's own if that is NULL. Returns the key. */
static inline void *expose(ucp_context_h context, void **memory, size_t len, size_t *key_len)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = *memory,
        .length = len,
        .flags = *memory ? 0 : UCP_MEM_MAP_ALLOCATE,
    };
    ucp_mem_attr_t facts = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_mem_h region;
    void *key;
    check(ucp_mem_map(context, &params, &region), "map memory");
    check(ucp_mem_query(region, &facts), "query memory");
    check(ucp_rkey_pack(context, region, &key, key_len), "pack a key");
    *memory = memset(facts.address, 1, len);
    return key;
}

/* One turn of a waiting loop, which after long idleness lets a peer on this CPU run. */
static inline void turn(ucp_worker_h worker)
{
    static unsigned idle;
    idle = ucp_worker_progress(worker) ? 0 : idle + 1;
    if (idle % 4096 == 4095)
        sched_yield();
}

static inline void finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    ucs_status_t status;
    if (request == NULL)
        return;
    if (UCS_PTR_IS_ERR(request))
        check(UCS_PTR_STATUS(request), "start an operation");
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        turn(worker);
    check(status, "complete an operation");
    ucp_request_free(request);
}

static inline void send_tag(ucp_worker_h worker, ucp_ep_h to, void *data, size_t len, ucp_tag_t tag)
{
    finish(worker, ucp_tag_send_nbx(to, data, len, tag, &plain));
}

static inline ucs_status_ptr_t post_receive(ucp_worker_h worker, void *into, size_t len, ucp_tag_t tag)
{
    return ucp_tag_recv_nbx(worker, into, len, tag, ~(ucp_tag_t)0, &plain);
}

static inline void other_side_died(int signal)
{
    (void)signal;
    _exit(1);
}

/* Becomes two processes on different CPUs. Neither outlives the other. But if SIDE is `first` or
 * `second`, the other has been started on another host, behind the descriptors 3 and 4. */
static inline void split(void)
{
    struct sigaction on_death = {.sa_handler = other_side_died, .sa_flags = SA_NOCLDSTOP};
    cpu_set_t allowed, one;
    int ends[2];
    check_library();
    if (getenv("SIDE")) {
        first = strcmp(getenv("SIDE"), "first") == 0;
        return;
    }
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "make a socket pair");
    sigaction(SIGCHLD, &on_death, NULL);
    pid_t child = fork();
    require(child >= 0, "fork");
    first = child != 0;
    line_in = line_out = ends[first];
    close(ends[!first]);
    if (!first)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++) {
        if (CPU_ISSET(cpu, &allowed) && seen++ == !first) {
            CPU_ZERO(&one);
            CPU_SET(cpu, &one);
            sched_setaffinity(0, sizeof one, &one);
        }
    }
}

static inline void hear(void *into, size_t len)
{
    for (ssize_t got; len > 0; into = (char *)into + got, len -= got)
        require((got = read(line_in, into, len)) > 0, "hear from the other process");
}

/* Hands the other process `ours`, and returns its like, which lasts until the next call. Meanwhile
 * `worker`, if there is one, progresses. */
static inline void *swap(ucp_worker_h worker, const void *ours, size_t len)
{
    static uint64_t theirs[8192];
    struct iovec message[] = {{&len, sizeof len}, {(void *)ours, len}};
    struct pollfd news = {.fd = line_in, .events = POLLIN};
    require(writev(line_out, message, 2) == (ssize_t)(sizeof len + len), "reach the other process");
    while (worker && poll(&news, 1, 0) <= 0) {
        for (int i = 0; i < 64; i++)
            turn(worker);
    }
    hear(&len, sizeof len);
    require(len <= sizeof theirs, "understand the other process");
    hear(theirs, len);
    return theirs;
}

static inline ucp_ep_h connect_to_other(ucp_worker_h worker)
{
    size_t len;
    ucp_address_t *address = address_of(worker, &len);
    return new_endpoint(worker, swap(NULL, address, len));
}

/* Ends both processes. Nothing is torn down, since that is not what is measured. */
static inline void leave(ucp_worker_h worker)
{
    signal(SIGCHLD, SIG_DFL);
    swap(worker, "", 1);
    if (first)
        wait(NULL);
    fflush(stdout);
    _exit(0);
}

#endif
