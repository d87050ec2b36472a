/* The rig of the C tests: two workers of one process with an endpoint each way, made afresh for
 * every test. Nothing here waits without a deadline. */
#pragma once
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <ucp/api/ucp.h>

/* Sizes on both sides of the rendezvous threshold, and what a request keeps for the caller. */
enum { SMALL = 24, LARGE = 300000, REQUEST_BYTES = 160, REQUEST_MARK = 0x5a };

typedef struct {
    ucp_worker_h worker;
    ucp_ep_h ep;
} side_t;

extern ucp_context_h context;
extern side_t a, b;
extern int requests_made;

void enrol(const char *name, void (*run)(void));
#define TEST(name) \
    static void name(void); \
    __attribute__((constructor)) static void enrol_##name(void) { enrol(#name, name); } \
    static void name(void)

__attribute__((noreturn)) void fail(const char *file, int line, const char *what, const char *found);
void expect(const char *file, int line, const char *what, ucs_status_t found, ucs_status_t wanted);
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition, "false"))
#define GIVES(call, status) expect(__FILE__, __LINE__, #call, call, status)
#define OK(call) GIVES(call, UCS_OK)
#define ENDS(call, status) expect(__FILE__, __LINE__, #call, await(call), status)
#define DONE(call) ENDS(call, UCS_OK)

double now(void);
void progress(void);
#define UNTIL(condition) \
    for (double deadline = now() + 60; !(condition); progress()) \
        if (now() > deadline) fail(__FILE__, __LINE__, #condition, "false after 60 s")

/* The final status of whatever an operation returned. A request is freed. */
ucs_status_t await(ucs_status_ptr_t request);

#define PARAM(mask, ...) (&(ucp_request_param_t){.op_attr_mask = (mask), __VA_ARGS__})
#define PLAIN PARAM(0)
#define FLAGS(bits) PARAM(UCP_OP_ATTR_FIELD_FLAGS, .flags = (bits))
#define TYPED(type) PARAM(UCP_OP_ATTR_FIELD_DATATYPE, .datatype = (type))
#define BYTES ucp_dt_make_contig(1)
#define EXACT UINT64_MAX

/* `out` holds a pattern and `in` zeros at the start of each test. */
extern char out[LARGE], in[LARGE];
/* Whether `in` starts with that much of `out`. Clears `in`. */
int arrived(size_t length);

ucp_ep_h connect_with(ucp_worker_h from, ucp_worker_h to, ucp_ep_params_t params);
/* Closes side a's endpoint, replaces its worker by one with these parameters, and connects anew. */
void remake_a(ucp_worker_params_t params);

/* Replaces the whole rig by one with this setting. */
void remake_with(const char *name, const char *value);

/* A region of side b, with side a's key to it. */
typedef struct {
    ucp_mem_h memh;
    ucp_rkey_h key;
    char *bytes;
    uint64_t at;
} window_t;

/* Registers `memory`, or allocates if it is null. */
window_t open_window(void *memory, size_t length);
void close_window(window_t window);

/* What the callbacks below have seen since the test began. */
extern struct seen {
    int calls;
    void *request, *user_data;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
} seen;

void on_send(void *request, ucs_status_t status, void *user_data);
void on_tag(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data);
void on_length(void *request, ucs_status_t status, size_t length, void *user_data);
void on_old_send(void *request, ucs_status_t status);
void on_old_tag(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);
void on_error(void *arg, ucp_ep_h ep, ucs_status_t status);

/* A stream whose text `printed` returns. */
FILE *printer(void);
const char *printed(void);
