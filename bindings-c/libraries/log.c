// Part of libucp: the program's log handlers. They take a va_list, which Rust cannot make.

#define _GNU_SOURCE
#include "private.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { MOST_HANDLERS = 32 };

static _Atomic(ucs_log_func_t) handlers[MOST_HANDLERS];
// It counts those that had no room too, so that each pop undoes its own push.
static atomic_uint pushed;

void rucx_log_push(ucs_log_func_t handler)
{
    unsigned place = pushed++;
    if (place < MOST_HANDLERS) handlers[place] = handler;
}

void rucx_log_pop(void)
{
    unsigned count = pushed;
    while (count && !atomic_compare_exchange_weak(&pushed, &count, count - 1)) {}
    if (count && count <= MOST_HANDLERS) handlers[count - 1] = NULL;
}

// Whether a handler has stopped the line.
static int offer(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                 const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    int stopped = 0;
    for (int place = MOST_HANDLERS - 1; place >= 0 && !stopped; place--) {
        ucs_log_func_t handler = handlers[place];
        va_list copy;
        va_copy(copy, arguments);
        stopped = handler && handler(file, line, function, level, component, format, copy) == UCS_LOG_FUNC_RC_STOP;
        va_end(copy);
    }
    return stopped;
}

// The same for one of rucx's own lines.
__attribute__((visibility("hidden"))) int rucx_log_offer(const char *file, unsigned line, const char *module,
                                                         ucs_log_level_t level, const char *format, ...)
{
    const ucs_log_component_config_t rucx = {level, "rucx", "*"};
    va_list arguments;
    va_start(arguments, format);
    int stopped = offer(file, line, module, level, &rucx, format, arguments);
    va_end(arguments);
    return stopped;
}

void rucx_log_line(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                   const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    char *text, name[sizeof component->name + 1] = "";
    if (!component || !format || offer(file, line, function, level, component, format, arguments)) return;
    if (vasprintf(&text, format, arguments) < 0) return;
    snprintf(name, sizeof name, "%.*s", (int)sizeof component->name, component->name);
    rucx_log_write(level, name, text);
    free(text);
}
