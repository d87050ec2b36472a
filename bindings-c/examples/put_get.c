/* A process puts a line of text into its child's memory and gets it back.
 *
 *   export PKG_CONFIG_PATH=PREFIX/lib/pkgconfig LD_LIBRARY_PATH=PREFIX/lib
 *   cc put_get.c $(pkg-config --cflags --libs ucx) -o put_get && ./put_get
 */
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

enum { REGION_BYTES = 64 };
static const ucp_request_param_t plain;

/* What the target tells the initiator, by any channel: here, a socket pair. */
struct invitation {
    uint64_t region;
    char address[4096], key[1024];
};

static void check(ucs_status_t status, const char *action)
{
    if (status == UCS_OK) return;
    fprintf(stderr, "cannot %s: %s\n", action, ucs_status_string(status));
    exit(1);
}

/* An operation is done at once, or returns a request that ends as the worker progresses. */
static void finish(ucp_worker_h worker, ucs_status_ptr_t request, const char *action)
{
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
        ucp_request_free(request);
    }
    check(status, action);
}

static int target(ucp_context_h context, ucp_worker_h worker, int channel)
{
    ucp_mem_map_params_t map = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
                                .length = REGION_BYTES,
                                .flags = UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t mapped = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    ucp_worker_attr_t self = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    struct invitation invitation = {0};
    ucp_mem_h region;
    size_t key_length;
    void *key;
    char byte;

    check(ucp_mem_map(context, &map, &region), "allocate a region");
    check(ucp_mem_query(region, &mapped), "query the region");
    check(ucp_memh_pack(region, &(ucp_memh_pack_params_t){0}, &key, &key_length), "pack a key");
    check(ucp_worker_query(worker, &self), "get the address");
    if (self.address_length > sizeof invitation.address || key_length > sizeof invitation.key)
        check(UCS_ERR_BUFFER_TOO_SMALL, "write the invitation");
    invitation.region = (uintptr_t)mapped.address;
    memcpy(invitation.address, self.address, self.address_length);
    memcpy(invitation.key, key, key_length);
    ucp_worker_release_address(worker, self.address);
    ucp_memh_buffer_release(key, &(ucp_memh_buffer_release_params_t){0});
    if (write(channel, &invitation, sizeof invitation) != sizeof invitation) check(UCS_ERR_IO_ERROR, "invite");

    /* Over TCP the target's worker does the copying, so it progresses until the initiator hangs up. */
    while (recv(channel, &byte, 1, MSG_DONTWAIT) < 0) ucp_worker_progress(worker);
    printf("the target holds: %.*s\n", REGION_BYTES, (char *)mapped.address);
    check(ucp_mem_unmap(context, region), "unmap the region");
    return 0;
}

static int initiator(ucp_worker_h worker, int channel)
{
    static const char text[] = "one-sided greetings";
    struct invitation invitation;
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                          .address = (ucp_address_t *)invitation.address};
    char back[sizeof text];
    ucp_rkey_h key;
    ucp_ep_h ep;

    if (recv(channel, &invitation, sizeof invitation, MSG_WAITALL) != sizeof invitation)
        check(UCS_ERR_IO_ERROR, "read the invitation");
    check(ucp_ep_create(worker, &to, &ep), "connect");
    check(ucp_ep_rkey_unpack(ep, invitation.key, &key), "unpack the key");

    finish(worker, ucp_put_nbx(ep, text, sizeof text, invitation.region, key, &plain), "put");
    /* A put that is done has only left its buffer. After the flush it has landed. */
    finish(worker, ucp_ep_flush_nbx(ep, &plain), "flush");
    finish(worker, ucp_get_nbx(ep, back, sizeof back, invitation.region, key, &plain), "get");
    printf("the initiator got: %s\n", back);

    ucp_rkey_destroy(key);
    finish(worker, ucp_ep_close_nbx(ep, &plain), "close");
    return strcmp(back, text) != 0;
}

int main(void)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_context_h context;
    ucp_worker_h worker;
    int channel[2], failed, child_status = 0;
    pid_t child;

    if (socketpair(AF_UNIX, SOCK_STREAM, 0, channel) || (child = fork()) < 0) return perror("start"), 1;
    close(channel[!child]);
    check(ucp_init(&wanted, NULL, &context), "make a context");
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "make a worker");
    failed = child ? initiator(worker, channel[1]) : target(context, worker, channel[0]);
    close(channel[!!child]);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    if (child) waitpid(child, &child_status, 0);
    return failed || child_status;
}
