// Part of both libucp and libucs: the calls that some clients look for in one, and some in the other.

#include "private.h"

const char *ucs_status_string(ucs_status_t status) { return rucx_status_string(status); }

void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *comp_conf, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    rucx_log_line(file, line, function, level, comp_conf, format, arguments);
    va_end(arguments);
}
