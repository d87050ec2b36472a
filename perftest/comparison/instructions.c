/* instructions COUNT
 *
 * Performs COUNT 8-byte puts and tagged messages between two workers of one process, so that no
 * loop spins and callgrind counts the same each time. The counted_ functions are what it counts. */
#include "peers.h"

#define COUNTED __attribute__((noipa)) static

static ucp_worker_h sender, receiver;
static ucp_ep_h endpoint;
static uint64_t word;

COUNTED ucs_status_ptr_t counted_put(uint64_t address, ucp_rkey_h key)
{
    return ucp_put_nbx(endpoint, &word, sizeof word, address, key, &plain);
}

COUNTED ucs_status_ptr_t counted_send(void)
{
    return ucp_tag_send_nbx(endpoint, &word, sizeof word, 1, &plain);
}

COUNTED ucs_status_ptr_t counted_receive_post(void)
{
    return post_receive(receiver, &word, sizeof word, 1);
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
    require(argc == 2, "read the arguments: COUNT");
    check_library();
    ucp_context_h context = new_context();
    sender = new_worker(context);
    receiver = new_worker(context);
    endpoint = new_endpoint(sender, address_of(receiver, &len));
    check(ucp_ep_rkey_unpack(endpoint, expose(context, &memory, 4096, &len), &key), "unpack a key");
    for (long i = atol(argv[1]); i > 0; i--)
        settle(counted_put((uintptr_t)memory, key));
    settle(ucp_ep_flush_nbx(endpoint, &plain));
    /* A first receive may spin until its connection is made, for a time that varies. */
    ucs_status_ptr_t greeting = post_receive(receiver, &word, sizeof word, 1);
    settle(ucp_tag_send_nbx(endpoint, &word, sizeof word, 1, &plain));
    finish(receiver, greeting);
    for (long i = atol(argv[1]); i > 0; i--) {
        ucs_status_ptr_t receive = counted_receive_post();
        settle(counted_send());
        counted_receive_finish(receive);
    }
    _exit(0);
}
