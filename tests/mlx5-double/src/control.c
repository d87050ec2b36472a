/* What tests see and steer: settings, counts, injected failures and the reasons for rejections. */
#include "objects.h"
#include <stdarg.h>
#include <unistd.h>

struct counts counts;
struct settings settings = {
    .devices = DEVICES,
    .max_msg_sz = MAX_MESSAGE,
    .memlock = UINT64_MAX,
    .delay_us = 5,
    .retry_ms = 50,
    .masked_widths = 4 | 8 | 16 | 32,
    .fail_status = IBV_WC_RETRY_EXC_ERR,
};

#define WIDTH_LIST 0
static const struct setting {
    const char *name;
    _Atomic uint64_t *value;
    uint64_t most;
} table[] = {
    {"DEVICES", &settings.devices, DEVICES},
    {"ROCE", &settings.roce, 1},
    {"NO_DC", &settings.no_dc, 1},
    {"NO_ATOMICS", &settings.no_atomics, 1},
    {"MAX_MSG_SZ", &settings.max_msg_sz, MAX_MESSAGE},
    {"MEMLOCK", &settings.memlock, UINT64_MAX},
    {"DELAY_US", &settings.delay_us, UINT32_MAX},
    {"RETRY_MS", &settings.retry_ms, UINT32_MAX},
    {"HOLD", &settings.hold, 1},
    {"MASKED_WIDTHS", &settings.masked_widths, WIDTH_LIST},
    {"MASKED_WRONG", &settings.masked_wrong, WIDTH_LIST},
    {"MASKED_REPLY8_BE", &settings.masked_reply8_be, 1},
    {"MASKED_CARRY", &settings.masked_carry, CARRY_NONE},
    {"FAIL_NTH", &settings.fail_nth, UINT64_MAX},
    {"FAIL_DCT", &settings.fail_dct, 0xffffff},
    {"FAIL_STATUS", &settings.fail_status, IBV_WC_GENERAL_ERR},
    {"ABORT", &settings.abort, 1},
};
#define SETTINGS_END (table + sizeof table / sizeof *table)

static bool parse(const struct setting *setting, const char *text, uint64_t *value)
{
    char *end;
    if (setting->most != WIDTH_LIST) {
        *value = strtoull(text, &end, 0);
        return end != text && !*end && *value <= setting->most;
    }
    for (*value = 0; *text; text = end + (*end == ',')) {
        uint64_t width = strtoull(text, &end, 10);
        if (width != 4 && width != 8 && width != 16 && width != 32)
            return false;
        *value |= width;
    }
    return true;
}

int mlx5_double_set(const char *name, const char *text)
{
    for (const struct setting *setting = table; setting < SETTINGS_END; setting++) {
        uint64_t value;
        if (strcmp(name, setting->name) != 0 || !parse(setting, text, &value))
            continue;
        lock();
        *setting->value = value;
        if (self)
            engine_resume();
        unlock();
        return 0;
    }
    return decline(EINVAL, "no such setting or value: %s=%s", name, text);
}

/* A mistyped variable would leave a test passing without testing anything. */
__attribute__((constructor)) static void read_environment(void)
{
    for (char **entry = environ; entry && *entry; entry++) {
        char name[64];
        int length = 0;
        if (sscanf(*entry, "MLX5_DOUBLE_%63[^=]=%n", name, &length) == 1 && length &&
            strcmp(name, "FABRIC") != 0 && mlx5_double_set(name, *entry + length) != 0)
            abort();
    }
}

uint64_t mlx5_double_count(const char *name)
{
#define RETURN_IF_NAMED(counter)                                                                   \
    if (strcmp(name, #counter) == 0)                                                               \
        return counts.counter;
    COUNTERS(RETURN_IF_NAMED)
    decline(EINVAL, "no such count: %s", name);
    return UINT64_MAX;
}

/* Asked once for each request, as it is posted. */
enum ibv_wc_status injected_failure(const struct request *r)
{
    bool fail = settings.fail_nth && --settings.fail_nth == 0;
    if (r->ah && settings.fail_dct && settings.fail_dct == r->dct) {
        settings.fail_dct = 0;
        fail = true;
    }
    counts.injected += fail;
    return fail ? settings.fail_status : IBV_WC_SUCCESS;
}

static void print(const char *kind, const char *format, va_list arguments)
{
    char reason[400];
    vsnprintf(reason, sizeof reason, format, arguments);
    fprintf(stderr, "mlx5-double[%d]: %s: %s\n", getpid(), kind, reason);
}

int reject(int result, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print("rejected", format, arguments);
    va_end(arguments);
    counts.rejections++;
    if (settings.abort)
        abort();
    return errno = result;
}

int decline(int result, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print("declined", format, arguments);
    va_end(arguments);
    return errno = result;
}
