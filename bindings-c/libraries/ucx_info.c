// ucx_info: what scripts written for UCX ask of it, in the forms that they parse. rucx_info tells more.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <uct/api/uct.h>

static const char help[] =
    "usage: ucx_info OPTION...\n"
    "  -v         the version\n"
    "  -d         the lanes and their devices; with -t LANE, only that one\n"
    "  -c         the settings; -f adds their meanings, and -C puts # before defaults\n"
    "  -F WORD    only the lines of -c that contain it\n"
    "  -p, -w, -e a context, a worker, and its endpoint to itself\n"
    "  -m SIZE    an allocated region\n"
    "-a, -u, -n, -N, -D and -P are accepted, and change nothing.\n";

static void need(ucs_status_t status, const char *what)
{
    if (status == UCS_OK) return;
    fprintf(stderr, "ucx_info: cannot %s: %s\n", what, ucs_status_string(status));
    exit(1);
}

static void version(void)
{
    unsigned major, minor, release;
    Dl_info library;
    ucp_get_version(&major, &minor, &release);
    printf("# Library version: %u.%u.%u\n", major, minor, release);
    // The text lies in the library. A function's address may be that of a stub in this program.
    if (dladdr(ucp_get_version_string(), &library)) printf("# Library path: %s\n", library.dli_fname);
    printf("# API headers version: %d.%d.0\n", UCP_API_MAJOR, UCP_API_MINOR);
    printf("# Implementation: %s\n", ucp_get_version_string());
}

static void devices(const char *lane)
{
    static const char *const types[] = {"network", "intra-node", "accelerator", "loopback"};
    uct_md_resource_desc_t domain;
    uct_component_attr_t component = {
        .field_mask = UCT_COMPONENT_ATTR_FIELD_NAME | UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES, .md_resources = &domain};
    uct_component_h *components;
    uct_tl_resource_desc_t *list;
    uct_md_config_t *config;
    uct_md_h md;
    unsigned count;
    need(uct_query_components(&components, &count), "list the components");
    need(uct_component_query(components[0], &component), "query the component");
    need(uct_md_config_read(components[0], NULL, NULL, &config), "read the settings");
    need(uct_md_open(components[0], domain.md_name, config, &md), "look for lanes");
    need(uct_md_query_tl_resources(md, &list, &count), "list the lanes");
    printf("#\n# Memory domain: %s\n#     Component: %s\n#\n", domain.md_name, component.name);
    for (uct_tl_resource_desc_t *it = list; it < list + count; it++) {
        if (lane && strcmp(lane, it->tl_name)) continue;
        printf("#%15s: %s\n#%15s: %s\n", "Transport", it->tl_name, "Device", it->dev_name);
        printf("#%15s: %s\n#\n", "Type", types[it->dev_type]);
    }
    uct_release_tl_resource_list(list);
    uct_md_close(md);
    uct_config_release(config);
    uct_release_component_list(components);
}

static void settings(unsigned flags, const char *word)
{
    ucp_config_t *config;
    char *text, *rest;
    size_t length;
    FILE *listing = open_memstream(&text, &length);
    need(listing ? ucp_config_read(NULL, NULL, &config) : UCS_ERR_NO_MEMORY, "read the settings");
    ucp_config_print(config, listing, NULL, UCS_CONFIG_PRINT_CONFIG | flags);
    fclose(listing);
    for (rest = text; rest && *rest;) {
        const char *line = strsep(&rest, "\n");
        if (strcasestr(line, word)) puts(line);
    }
    free(text);
    ucp_config_release(config);
}

static void objects(const char *wanted, const char *region)
{
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h ep;
    need(ucp_init(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES}, NULL, &context), "make a context");
    if (region) ucp_mem_print_info(region, context, stdout);
    if (wanted['p']) ucp_context_print_info(context, stdout);
    if (wanted['w'] || wanted['e']) {
        need(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "make a worker");
        if (wanted['w']) ucp_worker_print_info(worker, stdout);
        if (wanted['e']) {
            need(ucp_worker_query(worker, &attr), "get the worker's address");
            ucp_ep_params_t to_itself = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = attr.address};
            need(ucp_ep_create(worker, &to_itself, &ep), "make an endpoint");
            ucp_ep_print_info(ep, stdout);
            ucp_worker_release_address(worker, attr.address);
        }
        ucp_worker_destroy(worker);
    }
    ucp_cleanup(context);
}

int main(int argc, char **argv)
{
    char wanted[128] = {0};
    const char *values[128] = {0};
    for (int letter; (letter = getopt(argc, argv, "vdcfCapweht:F:m:u:n:N:D:P:")) != -1;)
        wanted[letter] = 1, values[letter] = optarg;
    int context = wanted['p'] || wanted['w'] || wanted['e'] || wanted['m'], listing = wanted['c'] || wanted['f'];
    if (wanted['h']) return fputs(help, stdout) < 0;
    if (wanted['?'] || optind < argc || !(wanted['v'] || wanted['d'] || listing || context))
        return fputs(help, stderr), 2;
    if (wanted['v']) version();
    if (wanted['d']) devices(values['t']);
    if (listing)
        settings((wanted['f'] ? UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_DOC : 0) |
                     (wanted['C'] ? UCS_CONFIG_PRINT_COMMENT_DEFAULT : 0),
                 wanted['F'] ? values['F'] : "");
    if (context) objects(wanted, values['m']);
    return fflush(stdout) != 0;
}
