// What libucp lends to the libraries beside it. Under a preload, a name of UCX's in libucp would
// displace that of a real libucs or libuct, so these have names of our own.

#pragma once

#include <ucs/debug/log_def.h>
#include <uct/api/uct.h>

// In src/private.rs.
const char *rucx_status_string(ucs_status_t status);
void rucx_log_write(ucs_log_level_t level, const char *component, const char *text);
ucs_status_t rucx_list_devices(const ucp_config_t *config, uct_tl_resource_desc_t **list, unsigned *count);

// In log.c.
void rucx_log_push(ucs_log_func_t handler);
void rucx_log_pop(void);
void rucx_log_line(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                   const ucs_log_component_config_t *component, const char *format, va_list arguments);
