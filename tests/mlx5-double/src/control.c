/* Settings, counts, and the reasons for rejections. */
#include "objects.h"
#include <stdarg.h>

struct counts counts;
struct settings settings = {
    .hardware = {.devices = 2,
                 .ports = 1,
                 .max_msg_sz = MAX_MESSAGE,
                 .max_dc_rd_atomic = MAX_RD_ATOMIC,
                 .doorbells = DOMAIN_REGISTERS,
                 .global_tclass = NONE,
                 .pkeys = {1, {0xffff}}},
    .memlock = NONE,
    .delay_us = 5,
    .retry_ms = 50,
    .masked_widths = 4 | 8 | 16 | 32,
    .fail_status = IBV_WC_RETRY_EXC_ERR,
    .abort = 1,
};

enum form { NUMBER, NUMBER_OR_NONE, WIDTHS, LIST, SPEEDS };
static const struct setting {
    const char *name;
    void *value;
    enum form form;
    uint64_t least, most; /* of the number, or of each in a list */
} table[] = {
    {"DEVICES", &settings.hardware.devices, NUMBER, 0, MAX_DEVICES},
    {"PORTS", &settings.hardware.ports, NUMBER, 1, 2},
    {"HOST", &settings.hardware.host, NUMBER, 0, MAX_HOSTS - 1},
    {"ROCE", &settings.hardware.roce, NUMBER, 0, 1},
    {"ROCE_PORTS", &settings.hardware.roce_ports, NUMBER, 0, UINT8_MAX},
    {"SUBNETS", &settings.hardware.subnets, LIST, 0, UINT8_MAX},
    {"SPEEDS", &settings.hardware.speeds, SPEEDS, 0, NONE},
    {"NUMA_NODES", &settings.hardware.numa_nodes, LIST, 0, NONE},
    {"PKEYS", &settings.hardware.pkeys, LIST, 0, UINT16_MAX},
    {"NO_DC", &settings.hardware.no_dc, NUMBER, 0, 1},
    {"NO_ATOMICS", &settings.hardware.no_atomics, NUMBER, 0, 1},
    {"MAX_MSG_SZ", &settings.hardware.max_msg_sz, NUMBER, 0, MAX_MESSAGE},
    {"MAX_DC_RD_ATOMIC", &settings.hardware.max_dc_rd_atomic, NUMBER, 0, MAX_RD_ATOMIC},
    {"DOORBELLS", &settings.hardware.doorbells, NUMBER, 2, DOMAIN_REGISTERS},
    {"GLOBAL_TCLASS", &settings.hardware.global_tclass, NUMBER_OR_NONE, 0, UINT8_MAX},
    {"MEMLOCK", &settings.memlock, NUMBER_OR_NONE, 0, NONE},
    {"DELAY_US", &settings.delay_us, NUMBER, 0, UINT32_MAX},
    {"RETRY_MS", &settings.retry_ms, NUMBER, 0, UINT32_MAX},
    {"HOLD", &settings.hold, NUMBER, 0, 1},
    {"DOWN", &settings.down, NUMBER, 0, UINT8_MAX},
    {"MASKED_WIDTHS", &settings.masked_widths, WIDTHS, 4, MAX_ATOMIC},
    {"MASKED_WRONG", &settings.masked_wrong, WIDTHS, 4, MAX_ATOMIC},
    {"MASKED_REPLY8_BE", &settings.masked_reply8_be, NUMBER, 0, 1},
    {"MASKED_CARRY", &settings.masked_carry, NUMBER, 0, CARRY_NONE},
    {"FAIL_NTH", &settings.fail_nth, NUMBER, 0, NONE},
    {"FAIL_DCT", &settings.fail_dct, NUMBER, 0, NUMBER_MASK},
    {"FAIL_STATUS", &settings.fail_status, NUMBER, 1, IBV_WC_GENERAL_ERR},
    {"FAIL_RESOLVE", &settings.fail_resolve, NUMBER, 0, NONE},
    {"CQ_ERROR", &settings.cq_error, NUMBER, 0, 1},
    {"DEVICE_FATAL", &settings.device_fatal, NUMBER, 0, MAX_PORTS},
    {"ABORT", &settings.abort, NUMBER, 0, 1},
    {"REFUSALS", &settings.refusals, NUMBER, 0, 1},
};

static bool parse(const struct setting *setting, const char *text, struct list *list)
{
    for (char *end; *text; text = end + (*end == ',')) {
        uint64_t item = strtoull(text, &end, 0);
        if (end == text || (*end && *end != ',') || list->count == MAX_LIST ||
            item < setting->least || item > setting->most ||
            (setting->form == WIDTHS && !powerof2(item)) ||
            (setting->form == SPEEDS && !speed_known(item)))
            return false;
        list->item[list->count++] = item;
    }
    return setting->form > NUMBER_OR_NONE || list->count == 1 ||
           (list->count == 0 && setting->form == NUMBER_OR_NONE);
}

static void store(const struct setting *setting, const struct list *list)
{
    if (setting->form >= LIST) {
        *(struct list *)setting->value = *list;
        return;
    }
    uint64_t value = setting->form == NUMBER_OR_NONE && list->count == 0 ? NONE : 0;
    for (unsigned i = 0; i < list->count; i++)
        value |= list->item[i];
    *(uint64_t *)setting->value = value;
}

/* Some settings are events rather than states. */
static int act(void)
{
    int error = 0;
    if (settings.cq_error && !cq_fail_newest())
        error = decline(EINVAL, "CQ_ERROR: there is no completion queue");
    if (settings.device_fatal)
        device_fail(settings.device_fatal - 1);
    settings.cq_error = settings.device_fatal = 0;
    if (self) {
        ports_change(atomic_exchange(&self->down, settings.down), settings.down);
        process_wake(self);
    }
    return error;
}

int mlx5_double_set(const char *name, const char *text)
{
    for (const struct setting *setting = table; setting < table + COUNT_OF(table); setting++) {
        struct list list = {0};
        if (strcmp(name, setting->name) != 0 || !parse(setting, text, &list))
            continue;
        lock();
        engine_catch_up();
        store(setting, &list);
        int error = act();
        unlock();
        return error;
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

static const uint64_t *counter_named(const char *name)
{
#define RETURN_IF_NAMED(counter)                                                                   \
    if (strcmp(name, #counter) == 0)                                                               \
        return &counts.counter;
    COUNTERS(RETURN_IF_NAMED)
    if (strncmp(name, "bytes_", 6) == 0 && name[6] >= '0' && name[6] < '0' + MAX_PORTS && !name[7])
        return &counts.bytes[name[6] - '0'];
    return NULL;
}

uint64_t mlx5_double_count(const char *name)
{
    const uint64_t *counter = counter_named(name);
    if (!counter) {
        decline(EINVAL, "no such count: %s", name);
        return UINT64_MAX;
    }
    lock();
    engine_catch_up();
    receives_inspect();
    uint64_t value = *counter;
    engine_nudge();
    unlock();
    return value;
}

/* Not through `stderr`, whose lock a thread that waits for ours may hold. */
static void report(const char *kind, bool misuse, const char *format, va_list arguments)
{
    char reason[400];
    vsnprintf(reason, sizeof reason, format, arguments);
    dprintf(STDERR_FILENO, "mlx5-double[%d]: %s: %s\n", getpid(), misuse ? "rejected" : kind,
            reason);
    if (misuse && settings.abort)
        abort();
    if (misuse)
        counts.rejections++;
}

#define REPORTER(name, kind, misuse)                                                               \
    int name(int result, const char *format, ...)                                                  \
    {                                                                                              \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        report(kind, misuse, format, arguments);                                                   \
        va_end(arguments);                                                                         \
        return result;                                                                             \
    }
REPORTER(reject, "rejected", true)
REPORTER(refuse, "refused", !settings.refusals)
REPORTER(decline, "declined", false)
