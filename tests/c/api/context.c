/* The library, settings, contexts and workers. */
#include "rig.h"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

TEST(the_library_says_that_it_is_rucx_with_api_1_22)
{
    ucp_lib_attr_t attr = {.field_mask = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL};
    unsigned major, minor, release;
    ucp_get_version(&major, &minor, &release);
    CHECK(UCP_VERSION(major, minor) == UCP_API_VERSION && minor == 22);
    CHECK(!strncmp(ucp_get_version_string(), "1.22.", 5) && strstr(ucp_get_version_string(), "rucx"));
    OK(ucp_lib_query(&attr));
    CHECK(attr.max_thread_level == UCS_THREAD_MODE_MULTI);
    for (int status = -128; status < 128; status++) CHECK(*ucs_status_string((ucs_status_t)status));
}

TEST(memory_events_need_no_hooks)
{
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    ucm_vm_munmap(in, sizeof in);
    ucm_unset_external_event(UCM_EVENT_VM_UNMAPPED);
    OK(ucm_test_events(UCM_EVENT_VM_UNMAPPED));
    OK(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED));
}

static const char *listing(ucp_config_t *config, int flags)
{
    ucp_config_print(config, printer(), "the title", UCS_CONFIG_PRINT_CONFIG | flags);
    return printed();
}

TEST(settings_come_from_a_file_then_the_environment_then_modify)
{
    static const char lines[] = "\xef\xbb\xbf# notes\r\n\r\nUCX_RNDV_THRESH = 3K\r\nUCX_ZCOPY_THRESH=1K\nUCX_NOT_OURS=1\n";
    char path[] = "/tmp/rucx-settings-XXXXXX";
    int fd = mkstemp(path);
    ucp_config_t *config;
    CHECK(write(fd, lines, strlen(lines)) > 0);
    setenv("UCX_RIG_ZCOPY_THRESH", "5K", 1);
    OK(ucp_config_read("RIG", path, &config));
    unsetenv("UCX_RIG_ZCOPY_THRESH");
    OK(ucp_config_modify(config, "BCOPY_THRESH", "2K"));
    OK(ucp_config_modify(config, "NOT_OURS", "y"));
    GIVES(ucp_config_modify(config, "BCOPY_THRESH", "plenty"), UCS_ERR_INVALID_PARAM);
    const char *text = listing(config, UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_COMMENT_DEFAULT);
    CHECK(strstr(text, "the title") && strstr(text, "\nUCX_RNDV_THRESH=3K\n") && strstr(text, "\nUCX_ZCOPY_THRESH=5K\n"));
    CHECK(strstr(text, "\nUCX_BCOPY_THRESH=2K\n") && strstr(text, "\n# UCX_ATOMIC_MODE=cpu\n"));
    ucp_config_release(config);

    CHECK(write(fd, "no equals sign\n", 15) > 0);
    GIVES(ucp_config_read(NULL, path, &config), UCS_ERR_INVALID_PARAM);
    close(fd);
    unlink(path);
    OK(ucp_config_read(NULL, path, &config));
    CHECK(strstr(listing(config, UCS_CONFIG_PRINT_DOC), "\nUCX_RNDV_THRESH=auto\n"));
    ucp_config_release(config);
}

TEST(a_context_describes_itself)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES | UCP_ATTR_FIELD_THREAD_MODE};
    char lane[64], device[64];
    OK(ucp_context_query(context, &attr));
    CHECK(!strcmp(attr.name, "rig") && attr.memory_types == UCS_BIT(UCS_MEMORY_TYPE_HOST));
    CHECK(attr.thread_mode == UCS_THREAD_MODE_MULTI);
    ucp_context_print_info(context, printer());
    const char *text = printed();
    CHECK(strstr(text, "rucx") && strstr(text, "resource 0"));
    CHECK(sscanf(strstr(text, "resource 0"), "resource %*d : md %*d dev %*d flags -- %63[^/ \n]/%63[^/ \n]", lane, device) == 2);
}

TEST(structs_are_read_and_written_only_as_far_as_their_mask_says)
{
    /* Valgrind sees any access past these. */
    uint64_t *params = malloc(16), *attr = malloc(16), *empty = calloc(1, 8);
    ucp_context_h second;
    ucp_worker_h worker;
    params[0] = UCP_PARAM_FIELD_FEATURES | UCS_BIT(50), params[1] = UCP_FEATURE_TAG;
    attr[0] = UCP_ATTR_FIELD_REQUEST_SIZE;
    OK(ucp_init_version(1, 13, (ucp_params_t *)params, NULL, &second));
    OK(ucp_context_query(second, (ucp_context_attr_t *)attr));
    CHECK(attr[1] > 0);
    OK(ucp_worker_create(second, (ucp_worker_params_t *)empty, &worker));
    DONE(ucp_worker_flush_nbx(worker, (ucp_request_param_t *)empty));
    ucp_worker_destroy(worker);
    ucp_cleanup(second);
    free(params), free(attr), free(empty);
}

TEST(a_worker_describes_itself)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE | UCP_WORKER_ATTR_FIELD_NAME |
                                            UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    ucp_worker_address_attr_t first = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID}, second = first;
    remake_a((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_NAME | UCP_WORKER_PARAM_FIELD_FLAGS,
                                   .name = "a name that is longer than the field for it", .flags = UINT64_MAX});
    OK(ucp_worker_query(a.worker, &attr));
    CHECK(attr.thread_mode == UCS_THREAD_MODE_SINGLE && attr.max_am_header >= 64 && attr.address_length <= 4096);
    CHECK(!strcmp(attr.name, "a name that is longer than the "));
    OK(ucp_worker_address_query(attr.address, &first));
    ucp_worker_release_address(a.worker, attr.address);
    OK(ucp_worker_query(b.worker, &attr));
    OK(ucp_worker_address_query(attr.address, &second));
    ucp_worker_release_address(b.worker, attr.address);
    CHECK(first.worker_uid != second.worker_uid);
    ucp_worker_print_info(a.worker, printer());
    CHECK(strstr(printed(), "a name that"));
}

static int armed(ucp_worker_h worker)
{
    ucs_status_t status = ucp_worker_arm(worker);
    CHECK(status == UCS_OK || status == UCS_ERR_BUSY);
    return status == UCS_OK;
}

TEST(a_message_or_a_signal_wakes_an_armed_worker)
{
    struct pollfd event = {.events = POLLIN};
    OK(ucp_worker_get_efd(b.worker, &event.fd));
    DONE(ucp_tag_send_nbx(a.ep, out, SMALL, 1, PLAIN));
    DONE(ucp_tag_recv_nbx(b.worker, in, SMALL, 1, EXACT, PLAIN));
    progress();
    UNTIL(armed(b.worker) && !poll(&event, 1, 0));
    CHECK(!ucp_tag_send_nbx(a.ep, out, SMALL, 1, PLAIN));
    CHECK(poll(&event, 1, 60000) == 1);
    OK(ucp_worker_signal(a.worker));
    OK(ucp_worker_wait(a.worker));
    /* It may return early, but not sleep through a change that came before it. */
    in[0] = 1;
    ucp_worker_wait_mem(a.worker, in);
}

TEST(a_request_that_another_call_ends_keeps_the_worker_awake)
{
    remake_with("TLS", "tcp");
    DONE(ucp_tag_send_nbx(a.ep, out, SMALL, 1, PLAIN));
    DONE(ucp_tag_recv_nbx(b.worker, in, SMALL, 1, EXACT, PLAIN));
    UNTIL(!ucp_worker_progress(a.worker) && armed(a.worker));
    void *gathered = NULL;
    for (int i = 0; i < 10 && !gathered; i++) gathered = ucp_tag_send_nbx(a.ep, out, SMALL, 1, PLAIN);
    GIVES(ucp_request_check_status(gathered), UCS_INPROGRESS);
    CHECK(!ucp_ep_flush_nbx(a.ep, PLAIN));
    OK(ucp_request_check_status(gathered));
    CHECK(ucp_worker_progress(a.worker) > 0);
    ucp_request_free(gathered);
}

TEST(a_worker_joins_the_callers_epoll_set)
{
    int set = epoll_create1(0), fd;
    struct epoll_event event;
    remake_a((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                   .event_fd = set, .user_data = &a});
    GIVES(ucp_worker_get_efd(a.worker, &fd), UCS_ERR_UNSUPPORTED);
    UNTIL(armed(a.worker));
    OK(ucp_worker_signal(a.worker));
    CHECK(epoll_wait(set, &event, 1, 60000) == 1 && event.data.ptr == &a);
    close(set);
}

static void *echo_to_self(void *ep)
{
    for (uint64_t i = 0, back = 1; i < 50; i++) {
        void *requests[] = {ucp_tag_recv_nbx(a.worker, &back, 8, (uintptr_t)ep, EXACT, PLAIN),
                            ucp_tag_send_nbx(ep, &i, 8, (uintptr_t)ep, PLAIN)};
        DONE(requests[0]);
        DONE(requests[1]);
        CHECK(back == i);
    }
    return NULL;
}

TEST(threads_share_a_worker)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    pthread_t threads[3];
    remake_a((ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_MULTI});
    OK(ucp_worker_query(a.worker, &attr));
    CHECK(attr.thread_mode == UCS_THREAD_MODE_MULTI);
    ucp_worker_destroy(b.worker);
    b.worker = NULL;
    for (int i = 0; i < 3; i++)
        CHECK(!pthread_create(&threads[i], NULL, echo_to_self, connect_with(a.worker, a.worker, (ucp_ep_params_t){0})));
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
}
