/* The few methods that the double answers by ioctl(), because commands and sysfs fall short. */
#include "objects.h"
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *method, unsigned id)
{
    struct ib_uverbs_attr *attr = method->attrs;
    while (attr < method->attrs + method->num_attrs - 1 && attr->attr_id != id)
        attr++;
    return attr;
}

static void answer(struct ib_uverbs_ioctl_hdr *method, unsigned id, const void *value, size_t size)
{
    struct ib_uverbs_attr *out = attribute(method, id);
    memcpy(memset((void *)out->data, 0, out->len), value, MIN(size, out->len));
}

/* Only this way does libibverbs learn that it may pass IBV_ACCESS_RELAXED_ORDERING on. */
static int get_context(struct context *context, struct ib_uverbs_ioctl_hdr *method)
{
    const struct mlx5_ib_alloc_ucontext_req_v2 *asked =
        (void *)attribute(method, UVERBS_ATTR_UHW_IN)->data;
    struct mlx5_ib_alloc_ucontext_resp description = context_describe(context);
    uint64_t support = IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS;
    uint32_t vectors = 1;
    /* libmlx5 asks for DEVX unbidden, and then asks again without. */
    if (asked->flags & MLX5_IB_ALLOC_UCTX_DEVX)
        return EOPNOTSUPP;
    answer(method, UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, &vectors, sizeof vectors);
    answer(method, UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &support, sizeof support);
    answer(method, UVERBS_ATTR_UHW_OUT, &description, sizeof description);
    return 0;
}

static int open_events(struct context *context, struct ib_uverbs_ioctl_hdr *method)
{
    int fd, error = context_open_events(context, &fd);
    attribute(method, UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE)->data = fd;
    return error;
}

static struct ib_uverbs_gid_entry gid_entry(struct port port, unsigned number, unsigned index)
{
    enum { LOOPBACK = 1 };
    struct ib_uverbs_gid_entry entry = {
        .gid_index = index,
        .port_num = number,
        .gid_type = port.roce ? IBV_GID_TYPE_ROCE_V1 + gid_is_v2(index) : IBV_GID_TYPE_IB,
        .netdev_ifindex = port.roce ? LOOPBACK : 0};
    union ibv_gid gid = gid_at(port, index);
    memcpy(entry.gid, &gid, sizeof gid);
    return entry;
}

/* sysfs could not tell two contexts of one device apart. */
static int query_gid(struct context *context, struct ib_uverbs_ioctl_hdr *method)
{
    unsigned number = attribute(method, UVERBS_ATTR_QUERY_GID_ENTRY_PORT)->data,
             index = attribute(method, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)->data;
    struct port port;
    if (port_find(context, number, &port))
        return EINVAL;
    if (index >= GID_TABLE)
        return reject(EINVAL, "the GID table has no index %u", index);
    if (index >= gid_count(port))
        return ENODATA;
    struct ib_uverbs_gid_entry entry = gid_entry(port, number, index);
    answer(method, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry, sizeof entry);
    return 0;
}

static int query_gid_table(struct context *context, struct ib_uverbs_ioctl_hdr *method)
{
    struct ib_uverbs_attr *out = attribute(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    uint64_t size = attribute(method, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)->data, count = 0;
    for (unsigned number = 1; number <= context->hardware.ports; number++) {
        struct port port = port_at(&context->hardware, context->device, number);
        for (unsigned index = 0; index < gid_count(port); index++) {
            struct ib_uverbs_gid_entry entry = gid_entry(port, number, index);
            if ((count + 1) * size > out->len)
                return reject(EINVAL, "ibv_query_gid_table: room for only %lu entries", count);
            memcpy((char *)out->data + count++ * size, &entry, MIN(size, sizeof entry));
        }
    }
    answer(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &count, sizeof count);
    return 0;
}

static const struct known {
    unsigned object, method;
    int (*perform)(struct context *, struct ib_uverbs_ioctl_hdr *);
} methods[] = {
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, get_context},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, query_gid},
    {UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, query_gid_table},
    {UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC, open_events},
};

int method_perform(struct context *context, void *message)
{
    struct ib_uverbs_ioctl_hdr *method = message;
    int error = EPROTONOSUPPORT; /* which makes libibverbs use a command, or do without */
    lock();
    for (const struct known *known = methods; known < methods + COUNT_OF(methods); known++)
        if (known->object == method->object_id && known->method == method->method_id)
            error = known->perform(context, method);
    unlock();
    return error;
}
