// libuct: the listing of lanes and devices.

#include "private.h"

#include <stdlib.h>
#include <string.h>

struct uct_component {
    uct_md_resource_desc_t domain;
};

struct uct_md {
    uct_tl_resource_desc_t *resources;
    unsigned count;
};

static struct uct_component rucx = {{"rucx"}};
static uct_component_h components[] = {&rucx};

ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p)
{
    if (!components_p || !num_components_p) return UCS_ERR_INVALID_PARAM;
    *components_p = components, *num_components_p = 1;
    return UCS_OK;
}

// The list is static.
void uct_release_component_list(uct_component_h *list) {}

ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *attr)
{
    if (!component || !attr) return UCS_ERR_INVALID_PARAM;
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES) {
        if (!attr->md_resources) return UCS_ERR_INVALID_PARAM;
        attr->md_resources[0] = component->domain;
    }
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_NAME) strcpy(attr->name, component->domain.md_name);
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT) attr->md_resource_count = 1;
    if (attr->field_mask & UCT_COMPONENT_ATTR_FIELD_FLAGS) attr->flags = 0;
    return UCS_OK;
}

ucs_status_t uct_md_config_read(uct_component_h component, const char *env_prefix, const char *filename,
                                uct_md_config_t **config_p)
{
    return component ? ucp_config_read(env_prefix, filename, (ucp_config_t **)config_p) : UCS_ERR_INVALID_PARAM;
}

void uct_config_release(void *config) { ucp_config_release(config); }

ucs_status_t uct_md_open(uct_component_h component, const char *md_name, const uct_md_config_t *config,
                         uct_md_h *md_p)
{
    if (!component || !md_name || !md_p) return UCS_ERR_INVALID_PARAM;
    if (strcmp(md_name, component->domain.md_name)) return UCS_ERR_NO_DEVICE;
    uct_md_h md = malloc(sizeof *md);
    if (!md) return UCS_ERR_NO_MEMORY;
    ucs_status_t status = rucx_list_devices((const ucp_config_t *)config, &md->resources, &md->count);
    if (status == UCS_OK) *md_p = md;
    else free(md);
    return status;
}

void uct_md_close(uct_md_h md)
{
    if (md) free(md->resources);
    free(md);
}

ucs_status_t uct_md_query_tl_resources(uct_md_h md, uct_tl_resource_desc_t **resources_p,
                                       unsigned *num_resources_p)
{
    if (!md || !resources_p || !num_resources_p) return UCS_ERR_INVALID_PARAM;
    size_t size = md->count * sizeof *md->resources;
    if (!(*resources_p = malloc(size))) return UCS_ERR_NO_MEMORY;
    memcpy(*resources_p, md->resources, size);
    *num_resources_p = md->count;
    return UCS_OK;
}

void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources) { free(resources); }
