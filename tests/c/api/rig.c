/* Runs every test, or those whose name contains the argument. */
#include "rig.h"

#include <sched.h>
#include <time.h>

ucp_context_h context;
side_t a, b;
int requests_made;
char out[LARGE], in[LARGE];
struct seen seen;

static struct {
    const char *name;
    void (*run)(void);
} tests[128];
static int enrolled, requests_cleaned;
static FILE *stream;
static char text[16384];

void enrol(const char *name, void (*run)(void))
{
    CHECK(enrolled < 128);
    tests[enrolled].name = name;
    tests[enrolled++].run = run;
}

void fail(const char *file, int line, const char *what, const char *found)
{
    fprintf(stderr, "%s:%d: %s: %s\n", file, line, what, found);
    _exit(1);
}

void expect(const char *file, int line, const char *what, ucs_status_t found, ucs_status_t wanted)
{
    if (found != wanted) fail(file, line, what, ucs_status_string(found));
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void progress(void)
{
    unsigned events = a.worker ? ucp_worker_progress(a.worker) : 0;
    events += b.worker ? ucp_worker_progress(b.worker) : 0;
    if (!events) sched_yield();
}

ucs_status_t await(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    for (double deadline = now() + 60; !ucp_request_is_completed(request) && now() < deadline;) progress();
    ucs_status_t status = ucp_request_check_status(request);
    ucp_request_free(request);
    return status;
}

int arrived(size_t length)
{
    int same = !memcmp(in, out, length) && (length == LARGE || !in[length]);
    memset(in, 0, length);
    return same;
}

ucp_ep_h connect_with(ucp_worker_h from, ucp_worker_h to, ucp_ep_params_t params)
{
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;
    OK(ucp_worker_get_address(to, &address, &length));
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    OK(ucp_ep_create(from, &params, &ep));
    ucp_worker_release_address(to, address);
    return ep;
}

static void connect_sides(void)
{
    a.ep = connect_with(a.worker, b.worker, (ucp_ep_params_t){0});
    b.ep = connect_with(b.worker, a.worker, (ucp_ep_params_t){0});
}

void remake_a(ucp_worker_params_t params)
{
    DONE(ucp_ep_close_nbx(a.ep, PLAIN));
    ucp_worker_destroy(a.worker);
    OK(ucp_worker_create(context, &params, &a.worker));
    connect_sides();
}

window_t open_window(void *memory, size_t length)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = memory, .length = length, .flags = memory ? 0 : UCP_MEM_MAP_ALLOCATE};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS};
    window_t window;
    void *packed;
    OK(ucp_mem_map(context, &params, &window.memh));
    OK(ucp_mem_query(window.memh, &attr));
    window.bytes = attr.address;
    window.at = (uintptr_t)attr.address;
    OK(ucp_rkey_pack(context, window.memh, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, packed, &window.key));
    ucp_rkey_buffer_release(packed);
    return window;
}

void close_window(window_t window)
{
    ucp_rkey_destroy(window.key);
    OK(ucp_mem_unmap(context, window.memh));
}

void on_send(void *request, ucs_status_t status, void *user_data)
{
    seen.calls++;
    seen.request = request;
    seen.status = status;
    seen.user_data = user_data;
}

void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data)
{
    if (status != UCS_ERR_CANCELED) seen.info = *info;
    on_send(request, status, user_data);
}

void on_length(void *request, ucs_status_t status, size_t length, void *user_data)
{
    on_tag(request, status, &(ucp_tag_recv_info_t){.length = length}, user_data);
}

void on_old_send(void *request, ucs_status_t status) { on_send(request, status, NULL); }
void on_old_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info) { on_tag(request, status, info, NULL); }
void on_error(void *arg, ucp_ep_h ep, ucs_status_t status) { on_send(ep, status, arg); }

FILE *printer(void)
{
    memset(text, 0, sizeof text);
    return stream = fmemopen(text, sizeof text - 1, "w");
}

const char *printed(void)
{
    fclose(stream);
    return text;
}

static void init_request(void *request)
{
    requests_made++;
    memset(request, REQUEST_MARK, REQUEST_BYTES);
}

static void clean_request(void *request)
{
    requests_cleaned += ((char *)request)[REQUEST_BYTES - 1] == REQUEST_MARK;
}

static void set_up(const ucp_config_t *config)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT |
                      UCP_PARAM_FIELD_REQUEST_CLEANUP | UCP_PARAM_FIELD_NAME,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_AM |
                    UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP,
        .request_size = REQUEST_BYTES, .request_init = init_request, .request_cleanup = clean_request, .name = "rig"};
    memset(in, 0, sizeof in);
    seen = (struct seen){0};
    OK(ucp_init(&params, config, &context));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &a.worker));
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &b.worker));
    connect_sides();
}

static void tear_down(void)
{
    /* The endpoints go with their workers. */
    if (a.worker) ucp_worker_destroy(a.worker);
    if (b.worker) ucp_worker_destroy(b.worker);
    ucp_cleanup(context);
    CHECK(requests_cleaned == requests_made);
}

void remake_with(const char *name, const char *value)
{
    ucp_config_t *config;
    tear_down();
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, name, value));
    set_up(config);
    ucp_config_release(config);
}

int main(int argc, char **argv)
{
    int passed = 0;
    for (size_t i = 0; i < sizeof out; i++) out[i] = 1 + (i + i / 251) % 127;
    for (int i = 0; i < enrolled; i++) {
        if (argc > 1 && !strstr(tests[i].name, argv[1])) continue;
        set_up(NULL);
        tests[i].run();
        tear_down();
        passed++;
    }
    printf("%d C tests passed\n", passed);
    return !passed;
}
