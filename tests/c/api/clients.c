/* What clients other than MPI use: libucs, libuct, and the numbers of other versions. */
#include "rig.h"

#include <ucs/debug/log_def.h>
#include <ucs/memory/memtype_cache.h>
#include <uct/api/uct.h>

TEST(texts_and_names_are_those_that_clients_match)
{
    CHECK(!strcmp(ucs_status_string(UCS_ERR_CONNECTION_RESET), "Connection reset by remote peer"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_MESSAGE_TRUNCATED), "Message truncated"));
    CHECK(!strcmp(ucs_thread_mode_names[UCS_THREAD_MODE_MULTI], "multi"));
    CHECK(!strcmp(ucs_memory_type_names[UCS_MEMORY_TYPE_RDMA], "rdma"));
    CHECK(!strcmp(ucs_memory_type_names[UCS_MEMORY_TYPE_UNKNOWN], "unknown"));
    UCS_STATIC_ASSERT(UCS_BIT_GET(4, 2));
}

static ucs_status_t map_as(ucp_context_h in_context, ucs_memory_type_t type, unsigned flags)
{
    ucp_mem_h memh;
    ucs_status_t status = ucp_mem_map(in_context, &(ucp_mem_map_params_t){
        .field_mask = 7 | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, .address = flags ? NULL : in, .length = 8, .flags = flags, .memory_type = type}, &memh);
    return status == UCS_OK ? ucp_mem_unmap(in_context, memh) : status;
}

TEST(unknown_memory_is_the_hosts_by_the_number_of_any_version)
{
    ucp_context_h older;
    for (int *type = (int[]){5, 6, 9, 10, 11, 0}; *type; type++) {
        OK(map_as(context, *type, 0));
        DONE(ucp_tag_send_nbx(a.ep, out, SMALL, 1, PARAM(UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = *type)));
    }
    GIVES(map_as(context, UCS_MEMORY_TYPE_RDMA, UCP_MEM_MAP_ALLOCATE), UCS_ERR_UNSUPPORTED);
    OK(ucp_init_version(1, 13, &(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES}, NULL, &older));
    OK(map_as(older, 5, UCP_MEM_MAP_ALLOCATE));
    ucp_cleanup(older);
}

TEST(the_gpu_feature_may_be_asked_for_but_not_used)
{
    ucp_context_h asking;
    ucs_memory_info_t info;
    OK(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_DEVICE}, NULL, &asking));
    GIVES(ucp_device_local_mem_list_create(in, in), UCS_ERR_UNSUPPORTED);
    GIVES(ucp_device_remote_mem_list_create(in, in), UCS_ERR_UNSUPPORTED);
    ucp_device_mem_list_release(NULL);
    ucp_cleanup(asking);
    ucs_memtype_cache_update(in, 8, UCS_MEMORY_TYPE_UNKNOWN, UCS_SYS_DEVICE_ID_UNKNOWN);
    GIVES(ucs_memtype_cache_lookup(in, 8, &info), UCS_ERR_UNSUPPORTED);
}

TEST(a_setting_that_means_nothing_here_reads_back)
{
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "SEG_SIZE", "3M"));
    ucp_config_print(config, printer(), NULL, UCS_CONFIG_PRINT_CONFIG);
    CHECK(strstr(printed(), "\nUCX_SEG_SIZE=3M\n"));
    ucp_config_release(config);
}

static char heard[256];
static ucs_log_func_rc_t verdict;

static ucs_log_func_rc_t older(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                               const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    CHECK(*file && line && *function);
    int used = sprintf(heard, "%d %s ", level, component->name);
    vsnprintf(heard + used, sizeof heard - used, format, arguments);
    return UCS_LOG_FUNC_RC_STOP;
}

static ucs_log_func_rc_t newer(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                               const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    older(file, line, function, level, component, format, arguments);
    strcpy(heard, "newer");
    return verdict;
}

TEST(log_handlers_get_the_programs_lines_and_ours_newest_first)
{
    ucs_log_component_config_t own = {UCS_LOG_LEVEL_DEBUG, "own", "*"};
    ucs_log_push_handler(older);
    ucs_log_push_handler(newer);
    for (verdict = UCS_LOG_FUNC_RC_STOP; verdict <= UCS_LOG_FUNC_RC_CONTINUE; verdict++) {
        ucs_log_dispatch(__FILE__, __LINE__, __func__, UCS_LOG_LEVEL_DEBUG, &own, "%s %d", "line", 7);
        CHECK(!strcmp(heard, verdict == UCS_LOG_FUNC_RC_STOP ? "newer" : "5 own line 7"));
    }
    ucs_log_pop_handler();
    ucp_lib_query(NULL);
    CHECK(!strcmp(heard, "1 rucx the argument `attr` is null"));
    ucs_log_pop_handler();
    *heard = 0;
    ucs_log_dispatch(__FILE__, __LINE__, __func__, UCS_LOG_LEVEL_WARN, &own, "nobody %s this", "takes");
    CHECK(!*heard);
}

TEST(libuct_lists_every_lane_whichever_are_chosen)
{
    uct_md_resource_desc_t domain;
    uct_component_attr_t attr = {.field_mask = 15, .md_resources = &domain};
    uct_tl_resource_desc_t *list;
    uct_component_h *components;
    uct_md_config_t *config;
    uct_md_h md;
    unsigned count;
    OK(uct_query_components(&components, &count));
    OK(uct_component_query(components[0], &attr));
    CHECK(count == 1 && attr.md_resource_count == 1 && !strcmp(attr.name, "rucx"));
    OK(uct_md_config_read(components[0], NULL, NULL, &config));
    GIVES(uct_md_open(components[0], "mlx5_9", config, &md), UCS_ERR_NO_DEVICE);
    OK(uct_md_open(components[0], domain.md_name, config, &md));
    uct_config_release(config);
    OK(uct_md_query_tl_resources(md, &list, &count));
    uct_md_close(md);
    FILE *stream = printer();
    for (unsigned i = 0; i < count; i++) fprintf(stream, "%s/%s/%d ", list[i].tl_name, list[i].dev_name, list[i].dev_type);
    const char *text = printed();
    CHECK(strstr(text, "self/memory/3 shm/memory/1 ") && strstr(text, " tcp/lo/0 "));
    uct_release_tl_resource_list(list);
    uct_release_component_list(components);
}
