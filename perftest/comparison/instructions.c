/* instructions COUNT [shared|wildcard|reversed]
 *
 * Performs COUNT 8-byte puts and tagged messages between two workers of one process, so that no
 * loop spins and callgrind counts the same each time. The counted_ functions are what it counts.
 *
 * With `shared` any thread may use the workers. With `wildcard` a receive from any source stays
 * posted throughout. With `reversed` the messages come in eights, against the order of their receives. */
#include "peers.h"

#define COUNTED __attribute__((noipa)) static

static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static uint64_t word;

COUNTED ucs_status_ptr_t counted_put(uint64_t address, ucp_rkey_h key)
{
    return ucp_put_nbx(endpoint, &word, sizeof word, address, key, &plain);
}

COUNTED ucs_status_ptr_t counted_send(ucp_tag_t tag)
{
    return ucp_tag_send_nbx(endpoint, &word, sizeof word, tag, &plain);
}

COUNTED ucs_status_ptr_t counted_receive_post(ucp_tag_t tag)
{
    return post_receive(receiver, &word, sizeof word, tag);
}

COUNTED void counted_receive_finish(ucs_status_ptr_t request)
{
    finish(receiver, request);
}

/* Completes a request of the sender that may need the receiver's help. */
static void settle(ucs_status_ptr_t request)
{
    while (UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS) {
        turn(sender);
        turn(receiver);
    }
    finish(sender, request);
}

int main(int argc, char **argv)
{
    size_t len;
    void *memory = NULL;
    ucp_rkey_h key;
    require(argc == 2 || argc == 3, "read the arguments: COUNT [shared|wildcard|reversed]");
    const char *variant = argc == 3 ? argv[2] : "";
    ucp_worker_params_t params = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = strcmp(variant, "shared") ? UCS_THREAD_MODE_SINGLE : UCS_THREAD_MODE_MULTI,
    };
    check_library();
    ucp_context_h context = new_context();
    check(ucp_worker_create(context, &params, &sender), "make a worker");
    check(ucp_worker_create(context, &params, &receiver), "make a worker");
    endpoint = new_endpoint(sender, address_of(receiver, &len));
    check(ucp_ep_rkey_unpack(endpoint, expose(context, &memory, 4096, &len), &key), "unpack a key");
    for (long i = atol(argv[1]); i > 0; i--)
        settle(counted_put((uintptr_t)memory, key));
    settle(ucp_ep_flush_nbx(endpoint, &plain));
    /* A first receive may spin until its connection is made, for a time that varies. */
    ucs_status_ptr_t greeting = post_receive(receiver, &word, sizeof word, 1);
    settle(ucp_tag_send_nbx(endpoint, &word, sizeof word, 1, &plain));
    finish(receiver, greeting);
    if (!strcmp(variant, "wildcard"))
        ucp_tag_recv_nbx(receiver, &word, sizeof word, 1ull << 40, ~0xffffffffull, &plain);
    int batch = strcmp(variant, "reversed") ? 1 : 8;
    for (long i = atol(argv[1]); i > 0; i -= batch) {
        ucs_status_ptr_t receives[8];
        for (int tag = 0; tag < batch; tag++)
            receives[tag] = counted_receive_post(tag);
        for (int tag = batch - 1; tag >= 0; tag--) {
            settle(counted_send(tag));
            counted_receive_finish(receives[tag]);
        }
    }
    _exit(0);
}
