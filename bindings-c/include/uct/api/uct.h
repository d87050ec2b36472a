// The calls of libuct that list lanes and devices. rucx has no others. MIT OR Apache-2.0.
//
// There is one component with one memory domain, both called "rucx", whose resources are all the lanes.

#ifndef UCT_H_
#define UCT_H_

#include <ucp/api/ucp.h>
#include <uct/api/version.h>

#ifdef __cplusplus
extern "C" {
#endif

// The sizes of names, with their terminating zero.
#define UCT_COMPONENT_NAME_MAX 16
#define UCT_MD_NAME_MAX 16
#define UCT_TL_NAME_MAX 10
#define UCT_DEVICE_NAME_MAX 32

typedef struct uct_component *uct_component_h;
typedef struct uct_md *uct_md_h;
typedef struct uct_md_config uct_md_config_t;

// A memory domain.
typedef struct uct_md_resource_desc {
    char md_name[UCT_MD_NAME_MAX];
} uct_md_resource_desc_t;

// The fields of uct_component_attr_t.
enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME = 1 << 0,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 1 << 1,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 1 << 2,
    UCT_COMPONENT_ATTR_FIELD_FLAGS = 1 << 3
};

// What uct_component_query reports.
typedef struct uct_component_attr {
    uint64_t field_mask;
    char name[UCT_COMPONENT_NAME_MAX];
    unsigned md_resource_count;
    // The caller's array of that many.
    uct_md_resource_desc_t *md_resources;
    // Always 0.
    uint64_t flags;
} uct_component_attr_t;

// How far a device reaches: other hosts, this host, a GPU, or its own worker.
typedef enum {
    UCT_DEVICE_TYPE_NET,
    UCT_DEVICE_TYPE_SHM,
    UCT_DEVICE_TYPE_ACC,
    UCT_DEVICE_TYPE_SELF,
    UCT_DEVICE_TYPE_LAST
} uct_device_type_t;

// A lane on a device, by the names that UCX_TLS and UCX_NET_DEVICES take.
typedef struct uct_tl_resource_desc {
    char tl_name[UCT_TL_NAME_MAX];
    char dev_name[UCT_DEVICE_NAME_MAX];
    uct_device_type_t dev_type;
    // Always UCS_SYS_DEVICE_ID_UNKNOWN.
    ucs_sys_device_t sys_device;
} uct_tl_resource_desc_t;

ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p);
void uct_release_component_list(uct_component_h *components);
ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *component_attr);

// Reads the settings as ucp_config_read does.
ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix, const char *filename,
                                uct_md_config_t **config_p);
void uct_config_release(void *config);

// Looks for the lanes that work here under these settings, whatever those say of lanes and devices.
ucs_status_t uct_md_open(uct_component_h component, const char *md_name, const uct_md_config_t *config,
                         uct_md_h *md_p);
void uct_md_close(uct_md_h md);

ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **resources_p,
                                       unsigned *num_resources_p);
void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources);

#ifdef __cplusplus
}
#endif

#endif
