/* ucx-pair TRANSPORT: two processes exchange tagged messages, puts and gets through real UCX, which
 * writes the rings by itself. Each checks every byte, and by the double's counts that they went
 * over that transport. */
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { LARGEST = 1 << 20, ROUNDS = 20, BURST = 1000, DEADLINE_SECONDS = 60 };
static const size_t SIZES[] = {1, 8, 31, 60, 200, 2000, 9000, 70000, LARGEST};
#define SIZES_END (SIZES + sizeof SIZES / sizeof *SIZES)

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)

static int rank, side_channel;
static ucp_context_h context;
static ucp_worker_h worker;
static ucp_ep_h endpoint;
static const ucp_request_param_t PLAIN;
static uint8_t outgoing[LARGEST], incoming[LARGEST], window[LARGEST];
static uint64_t payload; /* the least that this process must have moved */

static uint64_t count(const char *name)
{
    uint64_t (*function)(const char *) = dlsym(RTLD_DEFAULT, "mlx5_double_count");
    CHECK(function);
    return function(name);
}

static void progress(void)
{
    if (!ucp_worker_progress(worker))
        sched_yield();
}

static void finish(ucs_status_ptr_t request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        progress();
    CHECK(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

/* Gives the peer's bytes for ours. They last until the next call. */
static void *trade(const void *bytes, size_t length)
{
    static _Alignas(8) char theirs[4096];
    ssize_t got;
    CHECK(length < sizeof theirs && send(side_channel, bytes, length, 0) == (ssize_t)length);
    while ((got = recv(side_channel, theirs, sizeof theirs, MSG_DONTWAIT)) < 0)
        progress();
    CHECK(got > 0);
    return theirs;
}

static void barrier(void)
{
    trade("", 1);
}

static uint8_t byte_at(size_t at, unsigned seed)
{
    return at * 7 + (at >> 8) + (at >> 16) + seed * 13;
}

static void fill(uint8_t *bytes, size_t length, unsigned seed)
{
    for (size_t at = 0; at < length; at++)
        bytes[at] = byte_at(at, seed);
}

static void verify(const uint8_t *bytes, size_t length, unsigned seed)
{
    for (size_t at = 0; at < length; at++)
        CHECK(bytes[at] == byte_at(at, seed));
}

static void connect_to_peer(void)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA};
    ucp_address_t *address;
    size_t length;
    CHECK(ucp_init(&wanted, NULL, &context) == UCS_OK);
    CHECK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    CHECK(ucp_worker_get_address(worker, &address, &length) == UCS_OK);
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                            .address = trade(address, length)};
    CHECK(ucp_ep_create(worker, &peer, &endpoint) == UCS_OK);
    ucp_worker_release_address(worker, address);
}

static void exchange_message(size_t size, unsigned tag)
{
    fill(outgoing, size, 2 * tag + rank);
    void *receive = ucp_tag_recv_nbx(worker, incoming, size, tag, UINT64_MAX, &PLAIN);
    finish(ucp_tag_send_nbx(endpoint, outgoing, size, tag, &PLAIN));
    finish(receive);
    verify(incoming, size, 2 * tag + !rank);
    payload += size;
}

/* Enough of them that every ring wraps. */
static void exchange_messages(void)
{
    unsigned tag = 0;
    for (int round = 0; round < ROUNDS; round++)
        for (const size_t *size = SIZES; size < SIZES_END; size++)
            exchange_message(*size, tag++);
    for (int round = 0; round < ROUNDS; round++) {
        for (uint64_t n = 0; n < BURST; n++)
            finish(ucp_tag_send_nbx(endpoint, &n, sizeof n, tag, &PLAIN));
        for (uint64_t n = 0, got; n < BURST; n++) {
            finish(ucp_tag_recv_nbx(worker, &got, sizeof got, tag, UINT64_MAX, &PLAIN));
            CHECK(got == n);
        }
    }
}

static void put_and_get(void)
{
    ucp_mem_map_params_t mapping = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                  UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                    .address = window,
                                    .length = sizeof window};
    ucp_mem_h memory;
    ucp_rkey_h key;
    void *packed;
    size_t length;
    CHECK(ucp_mem_map(context, &mapping, &memory) == UCS_OK);
    CHECK(ucp_rkey_pack(context, memory, &packed, &length) == UCS_OK);
    CHECK(ucp_ep_rkey_unpack(endpoint, trade(packed, length), &key) == UCS_OK);
    uint64_t remote = *(uint64_t *)trade(&mapping.address, sizeof mapping.address);
    for (const size_t *size = SIZES; size < SIZES_END; size++) {
        uint64_t writes = count("writes"), reads = count("reads");
        fill(outgoing, *size, *size + rank);
        finish(ucp_put_nbx(endpoint, outgoing, *size, remote, key, &PLAIN));
        finish(ucp_ep_flush_nbx(endpoint, &PLAIN));
        finish(ucp_get_nbx(endpoint, incoming, *size, remote, key, &PLAIN));
        barrier();
        verify(window, *size, *size + !rank);
        verify(incoming, *size, *size + rank);
        CHECK(count("writes") > writes && count("reads") > reads);
        payload += 2 * *size;
        barrier();
    }
    ucp_rkey_destroy(key);
    ucp_rkey_buffer_release(packed);
    CHECK(ucp_mem_unmap(context, memory) == UCS_OK);
}

static void run(const char *transport)
{
    bool dc = strcmp(transport, "dc_mlx5") == 0;
    char list[64];
    /* RC needs UD to set up its connections. */
    snprintf(list, sizeof list, "\\%s%s", transport, dc ? "" : ",ud_mlx5:aux");
    setenv("UCX_TLS", list, 1);
    setenv("UCX_NET_DEVICES", "mlx5_0:1", 1);
    connect_to_peer();
    exchange_messages();
    put_and_get();
    uint64_t carried = count(dc ? "dc_requests" : "rc_requests"), bytes = count("bytes_0");
    CHECK(carried > ROUNDS * BURST && count(dc ? "rc_requests" : "dc_requests") == 0 &&
          count("ud_requests") < carried / 10 && bytes >= payload);
    finish(ucp_ep_close_nbx(endpoint, &PLAIN));
    barrier();
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    CHECK(count("rejections") == 0 && count("pinned") == 0);
    if (rank == 0)
        printf("UCX %s, %s on %s: %lu requests and %lu MB from this side\n",
               ucp_get_version_string(), transport, count("resolutions") ? "RoCE" : "InfiniBand",
               carried, bytes / 1000000);
}

int main(int argc, char **argv)
{
    int ends[2], status;
    char fabric[64];
    CHECK(argc == 2 && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
    snprintf(fabric, sizeof fabric, "/proc/self/fd/%d", memfd_create("fabric", 0));
    setenv("MLX5_DOUBLE_FABRIC", fabric, 1);
    pid_t child = fork();
    CHECK(child >= 0);
    rank = child == 0;
    side_channel = ends[rank];
    close(ends[!rank]);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(DEADLINE_SECONDS);
    int (*set)(const char *, const char *) = dlsym(RTLD_DEFAULT, "mlx5_double_set");
    CHECK(set && set("HOST", rank ? "1" : "0") == 0);
    run(argv[1]);
    CHECK(rank || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
