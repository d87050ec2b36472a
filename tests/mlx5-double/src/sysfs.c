/* What libibverbs, UCX and rucx read of sysfs, made up from the settings of the moment. */
#include "files.h"
#include <stdarg.h>

#define CLASS "/sys/class/infiniband"
#define VERBS_CLASS CLASS "_verbs"
#define NODES "/dev/infiniband"
/* A PCI domain that no real machine is likely to have. */
#define BUS "/sys/devices/pci00d0:00"
#define FUNCTION "/00d0:00:0%d.0"

__attribute__((format(printf, 2, 3))) static void text(struct entry *entry, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(entry->text, sizeof entry->text - 1, format, arguments);
    va_end(arguments);
    strcat(entry->text, "\n");
    entry->type = ENTRY_TEXT;
}

/* Steps over the pattern if the path goes on with it, up to the end of a component. */
static bool take(const char **path, const char *pattern, unsigned *number)
{
    const char *hole = strstr(pattern, "%d"), *at = *path;
    size_t before = hole ? (size_t)(hole - pattern) : strlen(pattern);
    if (strncmp(at, pattern, before) != 0)
        return false;
    at += before;
    if (hole) {
        if (*at < '0' || *at > '9')
            return false;
        *number = strtoul(at, (char **)&at, 10);
        if (strncmp(at, hole + 2, strlen(hole + 2)) != 0)
            return false;
        at += strlen(hole + 2);
    }
    if (*at && *at != '/')
        return false;
    *path = at;
    return true;
}

static bool is(const char *path, const char *pattern, unsigned *number)
{
    return take(&path, pattern, number) && !*path;
}

static void find_in_port(const char *path, struct entry *entry, struct port port)
{
    const struct list *pkeys = &settings.hardware.pkeys;
    unsigned n;
    if (!*path || is(path, "/gids", NULL) || is(path, "/pkeys", NULL) ||
        is(path, "/gid_attrs", NULL)) {
        entry->type = ENTRY_DIRECTORY;
    } else if (is(path, "/state", NULL)) {
        text(entry, settings.down >> port.index & 1 ? "1: DOWN" : "4: ACTIVE");
    } else if (is(path, "/link_layer", NULL)) {
        text(entry, port.roce ? "Ethernet" : "InfiniBand");
    } else if (is(path, "/pkeys/%d", &n) && n < pkeys->count) {
        text(entry, "0x%04lx", pkeys->item[n]);
    } else if (is(path, "/gids/%d", &n) && n < GID_TABLE) {
        union ibv_gid gid = n < gid_count(port) ? gid_at(port, n) : (union ibv_gid){0};
        for (int i = 0; i < 8; i++)
            sprintf(entry->text + 5 * i, "%02x%02x%c", gid.raw[2 * i], gid.raw[2 * i + 1],
                    i < 7 ? ':' : '\n');
        entry->type = ENTRY_TEXT;
    } else if (is(path, "/gid_attrs/types/%d", &n) && n < gid_count(port)) {
        text(entry, gid_is_v2(n) ? "RoCE v2" : "IB/RoCE v1");
    } else if (is(path, "/gid_attrs/ndevs/%d", &n) && n < gid_count(port) && port.roce) {
        text(entry, "lo");
    }
}

static void find_in_device(const char *path, struct entry *entry)
{
    const struct hardware *hardware = &settings.hardware;
    uint64_t guid = node_guid(hardware, entry->device);
    unsigned n;
    snprintf(entry->real_path, MAX_PATH, BUS FUNCTION "/infiniband/mlx5_%d%s", entry->device,
             entry->device, path);
    if (!*path || is(path, "/ports", NULL))
        entry->type = ENTRY_DIRECTORY;
    else if (is(path, "/node_type", NULL))
        text(entry, "1: CA");
    else if (is(path, "/fw_ver", NULL))
        text(entry, "20.0.0");
    else if (is(path, "/node_guid", NULL) || is(path, "/sys_image_guid", NULL))
        text(entry, "%04lx:%04lx:%04lx:%04lx", guid >> 48, guid >> 32 & 0xffff, guid >> 16 & 0xffff,
             guid & 0xffff);
    else if (is(path, "/tc/%d/traffic_class", &n) && n - 1 < hardware->ports &&
             hardware->global_tclass != NONE)
        text(entry, "Global tclass=%lu", hardware->global_tclass);
    else if (take(&path, "/ports/%d", &n) && n - 1 < hardware->ports)
        find_in_port(path, entry, port_at(hardware, entry->device, n));
}

static void find_in_function(const char *path, struct entry *entry)
{
    unsigned n;
    snprintf(entry->real_path, MAX_PATH, BUS FUNCTION "%s", entry->device, path);
    if (!*path)
        entry->type = ENTRY_DIRECTORY;
    else if (is(path, "/vendor", NULL))
        text(entry, "0x15b3");
    else if (is(path, "/device", NULL))
        text(entry, "0x101b");
    else if (is(path, "/modalias", NULL)) /* by which libibverbs picks libmlx5 */
        text(entry, "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00");
    else if (is(path, "/numa_node", NULL))
        text(entry, "%ld", (int64_t)list_item(&settings.hardware.numa_nodes, entry->device, -1));
    else if (take(&path, "/infiniband/mlx5_%d", &n) && (int)n == entry->device)
        find_in_device(path, entry);
}

static void find_in_verbs(const char *path, struct entry *entry)
{
    if (!*path)
        entry->type = ENTRY_DIRECTORY;
    else if (is(path, "/abi_version", NULL))
        text(entry, "%d", MLX5_IB_UVERBS_ABI_VERSION);
    else if (is(path, "/dev", NULL))
        text(entry, "%d:%d", NODE_MAJOR, FIRST_NODE_MINOR + entry->device);
    else if (is(path, "/ibdev", NULL))
        text(entry, "mlx5_%d", entry->device);
    else if (take(&path, "/device", NULL))
        find_in_function(path, entry);
}

static bool take_device(const char **path, const char *pattern, struct entry *entry)
{
    const char *rest = *path;
    unsigned n;
    if (!take(&rest, pattern, &n) || n >= settings.hardware.devices)
        return false;
    *path = rest;
    entry->device = n;
    return true;
}

static void find(const char *path, struct entry *entry)
{
    if (is(path, CLASS, NULL) || is(path, VERBS_CLASS, NULL) || is(path, NODES, NULL))
        entry->type = ENTRY_DIRECTORY;
    else if (is(path, VERBS_CLASS "/abi_version", NULL))
        text(entry, "%d", IB_USER_VERBS_ABI_VERSION);
    else if (take_device(&path, NODES "/uverbs%d", entry))
        entry->type = *path ? ENTRY_ABSENT : ENTRY_NODE;
    else if (take_device(&path, VERBS_CLASS "/uverbs%d", entry))
        find_in_verbs(path, entry);
    else if (take_device(&path, BUS FUNCTION, entry))
        find_in_function(path, entry);
    else if (take_device(&path, CLASS "/mlx5_%d", entry))
        (take(&path, "/device", NULL) ? find_in_function : find_in_device)(path, entry);
}

static bool starts(const char *path, const char *prefix)
{
    return strncmp(path, prefix, strlen(prefix)) == 0;
}

/* Without doubled slashes, or one at the end. */
static void tidy(const char *path, char *out)
{
    for (char *end = out + MAX_PATH - 1; *path && out < end; path++)
        if (*path != '/' || (path[1] && path[1] != '/'))
            *out++ = *path;
    *out = 0;
}

void sysfs_find(const char *path, struct entry *entry)
{
    entry->type = ENTRY_FOREIGN;
    if (!path || !(starts(path, CLASS) || starts(path, NODES) || starts(path, BUS)))
        return;
    char tidied[MAX_PATH];
    tidy(path, tidied);
    lock();
    *entry = (struct entry){.type = ENTRY_ABSENT, .host = settings.hardware.host};
    strcpy(entry->real_path, tidied);
    find(tidied, entry);
    unlock();
}

/* Only numbered entries are listed: devices, ports and the entries of their tables. */
bool sysfs_list(const char *path, unsigned n, char *name, size_t size)
{
    char parent[MAX_PATH], child[2 * MAX_PATH];
    struct entry entry;
    tidy(path, parent);
    const char *stem = is(parent, CLASS, NULL)                                    ? "mlx5_"
                       : is(parent, VERBS_CLASS, NULL) || is(parent, NODES, NULL) ? "uverbs"
                                                                                  : "";
    snprintf(name, size, "%s%u", stem, n + is(strrchr(parent, '/'), "/ports", NULL));
    snprintf(child, sizeof child, "%s/%s", parent, name);
    sysfs_find(child, &entry);
    return entry.type != ENTRY_ABSENT;
}
