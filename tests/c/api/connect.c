/* Endpoints, listeners and failures. */
#include "rig.h"

#include <netinet/in.h>

static struct sockaddr_in where;
static ucp_conn_request_h waiting;

static void on_client(ucp_conn_request_h request, void *slot) { *(ucp_conn_request_h *)slot = request; }
static void on_accepted(ucp_ep_h ep, void *slot) { *(ucp_ep_h *)slot = ep; }

static ucp_listener_h listen_with(unsigned handler)
{
    ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handler, .sockaddr = {(void *)&where, sizeof where},
                                    .conn_handler = {on_client, &waiting}, .accept_handler = {on_accepted, &b.ep}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener, second;
    where = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    waiting = NULL;
    b.ep = NULL;
    OK(ucp_listener_create(b.worker, &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&where, &attr.sockaddr, sizeof where);
    GIVES(ucp_listener_create(b.worker, &params, &second), UCS_ERR_BUSY);
    return listener;
}

static void dial(void)
{
    struct sockaddr_in from = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK + 1)};
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR,
        .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID, .err_handler = {on_error, &a},
        .sockaddr = {(void *)&where, sizeof where}, .local_sockaddr = {(void *)&from, sizeof from}};
    OK(ucp_ep_create(a.worker, &params, &a.ep));
}

static void exchange(void)
{
    void *receive = ucp_tag_recv_nbx(a.worker, in, LARGE, 1, EXACT, PLAIN);
    DONE(ucp_tag_send_nbx(b.ep, out, LARGE, 1, PLAIN));
    DONE(receive);
    CHECK(arrived(LARGE));
}

TEST(a_listener_sees_who_dials_and_accepts)
{
    ucp_conn_request_attr_t client = {.field_mask = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    ucp_ep_attr_t ends = {.field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR};
    remake_a((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 1234});
    GIVES(ucp_ep_query(a.ep, &ends), UCS_ERR_NOT_CONNECTED);
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    dial();
    UNTIL(waiting);
    OK(ucp_conn_request_query(waiting, &client));
    CHECK(client.client_id == 1234 && ((struct sockaddr_in *)&client.client_address)->sin_addr.s_addr == htonl(INADDR_LOOPBACK + 1));
    OK(ucp_ep_create(b.worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = waiting}, &b.ep));
    ucp_listener_destroy(listener);
    exchange();
    OK(ucp_ep_query(a.ep, &ends));
    CHECK(!memcmp(&ends.remote_sockaddr, &where, sizeof where) && !memcmp(&ends.local_sockaddr, &client.client_address, sizeof where));
    DONE(ucp_ep_close_nb(b.ep, UCP_EP_CLOSE_MODE_FLUSH));
    UNTIL(seen.calls);
    CHECK(seen.status == UCS_ERR_CONNECTION_RESET && seen.request == a.ep && seen.user_data == &a);
    DONE(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE));
}

TEST(another_worker_may_accept_a_client)
{
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    dial();
    UNTIL(waiting);
    ucp_worker_h listening = b.worker;
    OK(ucp_worker_create(context, &(ucp_worker_params_t){0}, &b.worker));
    OK(ucp_ep_create(b.worker, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = waiting}, &b.ep));
    exchange();
    ucp_listener_destroy(listener);
    ucp_worker_destroy(listening);
    exchange();
}

TEST(a_rejected_client_is_told_so)
{
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    dial();
    UNTIL(waiting);
    OK(ucp_listener_reject(listener, waiting));
    UNTIL(seen.calls);
    GIVES(seen.status, UCS_ERR_REJECTED);
    ENDS(ucp_tag_send_nbx(a.ep, out, SMALL, 1, PLAIN), UCS_ERR_REJECTED);
    /* The listener and a client that got no answer go with the worker. */
    waiting = NULL;
    dial();
    UNTIL(waiting);
}

TEST(a_client_is_told_that_nobody_listens)
{
    ucp_listener_destroy(listen_with(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER));
    dial();
    ENDS(ucp_ep_flush_nbx(a.ep, PLAIN), UCS_ERR_NOT_CONNECTED);
    UNTIL(seen.calls);
    GIVES(seen.status, UCS_ERR_NOT_CONNECTED);
}

TEST(a_deprecated_listener_accepts_everyone)
{
    ucp_listener_h listener = listen_with(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    dial();
    UNTIL(b.ep);
    DONE(ucp_ep_modify_nb(b.ep, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER, .err_handler = {on_error, &b}}));
    ENDS(ucp_ep_modify_nb(b.ep, &(ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS}), UCS_ERR_INVALID_PARAM);
    exchange();
    DONE(ucp_disconnect_nb(a.ep));
    UNTIL(seen.calls);
    CHECK(seen.user_data == &b);
    ucp_ep_destroy(b.ep);
    ucp_listener_destroy(listener);
}

static void close_on_error(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    on_error(arg, ep, status);
    ucp_request_free(ucp_ep_close_nbx(ep, FLAGS(UCP_EP_CLOSE_FLAG_FORCE)));
}

TEST(a_lost_peer_fails_requests_and_the_handler_may_close)
{
    b.ep = connect_with(b.worker, a.worker, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER, .err_handler.cb = close_on_error});
    exchange();
    void *send = ucp_tag_send_sync_nbx(b.ep, out, SMALL, 1, PLAIN);
    ucp_worker_destroy(a.worker);
    a.worker = NULL;
    ENDS(send, UCS_ERR_CONNECTION_RESET);
    UNTIL(seen.calls);
    progress();
    CHECK(seen.calls == 1);
}

TEST(an_endpoint_describes_itself)
{
    ucp_transport_entry_t lanes[4];
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_TRANSPORTS | UCP_EP_ATTR_FIELD_USER_DATA,
                          .transports = {lanes, 4, sizeof *lanes}};
    ucp_ep_evaluate_perf_attr_t quick = {.field_mask = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME}, slow = quick;
    ucp_ep_h ep = connect_with(a.worker, b.worker, (ucp_ep_params_t){.field_mask = UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA,
                                                                    .name = "to b", .user_data = &b});
    OK(ucp_ep_query(ep, &attr));
    CHECK(!strcmp(attr.name, "to b") && attr.user_data == &b && attr.transports.num_entries == 1);
    CHECK(!strcmp(lanes[0].device_name, getenv("UCX_TLS") ? "lo" : "memory"));
    CHECK(!strcmp(lanes[0].transport_name, getenv("UCX_TLS") ? getenv("UCX_TLS") : "shm"));
    ucp_ep_print_info(ep, printer());
    CHECK(strstr(printed(), lanes[0].transport_name));
    OK(ucp_ep_evaluate_perf(ep, &(ucp_ep_evaluate_perf_param_t){UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 8}, &quick));
    OK(ucp_ep_evaluate_perf(ep, &(ucp_ep_evaluate_perf_param_t){UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, LARGE}, &slow));
    CHECK(0 < quick.estimated_time && quick.estimated_time < slow.estimated_time && slow.estimated_time < 1);
    /* NIXL rounds each block down to whole microseconds. */
    OK(ucp_ep_evaluate_perf(ep, &(ucp_ep_evaluate_perf_param_t){UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 16384}, &slow));
    CHECK(slow.estimated_time >= 1e-6);
}
