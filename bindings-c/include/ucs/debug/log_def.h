// Writing to rucx's log, and taking its lines. MIT OR Apache-2.0.

#ifndef UCS_LOG_DEF_H_
#define UCS_LOG_DEF_H_

#include <stdarg.h>
#include <ucp/api/ucp.h>

#ifdef __cplusplus
extern "C" {
#endif

// How much a line matters. rucx's own are of ERROR, WARN, INFO, DEBUG and TRACE.
typedef enum {
    UCS_LOG_LEVEL_FATAL,
    UCS_LOG_LEVEL_ERROR,
    UCS_LOG_LEVEL_WARN,
    UCS_LOG_LEVEL_DIAG,
    UCS_LOG_LEVEL_INFO,
    UCS_LOG_LEVEL_DEBUG,
    UCS_LOG_LEVEL_TRACE,
    UCS_LOG_LEVEL_TRACE_REQ,
    UCS_LOG_LEVEL_TRACE_DATA,
    UCS_LOG_LEVEL_TRACE_ASYNC,
    UCS_LOG_LEVEL_TRACE_FUNC,
    UCS_LOG_LEVEL_TRACE_POLL,
    UCS_LOG_LEVEL_LAST,
    UCS_LOG_LEVEL_PRINT
} ucs_log_level_t;

// Who writes a line.
typedef struct ucs_log_component_config {
    // The last level that it writes. It tests that itself.
    ucs_log_level_t log_level;
    char name[16];
    // Ignored.
    const char *file_filter;
} ucs_log_component_config_t;

// Whether a line goes on to the older handlers, and then to the log.
typedef enum { UCS_LOG_FUNC_RC_STOP, UCS_LOG_FUNC_RC_CONTINUE } ucs_log_func_rc_t;

// Given each line, inside a call to the library, which it must not call.
typedef ucs_log_func_rc_t (*ucs_log_func_t)(const char *file, unsigned line, const char *function,
                                            ucs_log_level_t level, const ucs_log_component_config_t *comp_conf,
                                            const char *message, va_list ap);

// Adds a handler, of at most 32, and removes the newest.
void ucs_log_push_handler(ucs_log_func_t handler);
void ucs_log_pop_handler(void);

// Writes a line, whatever UCX_LOG_LEVEL says.
void ucs_log_dispatch(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                      ucs_log_component_config_t *comp_conf, const char *format, ...)
    __attribute__((format(printf, 6, 7)));

#ifdef __cplusplus
}
#endif

#endif
