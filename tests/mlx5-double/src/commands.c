/* Unpacks what libibverbs sends to a device node: commands by write(), and methods by ioctl(). */
#include "objects.h"
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

/* The driver's part of a plain command, and of its response, follows the core's structure. */
#define WITH_RESPONSE(name)                                                                        \
    name, sizeof(struct ib_uverbs_##name), sizeof(struct ib_uverbs_##name##_resp)
#define WITHOUT_RESPONSE(name) name, sizeof(struct ib_uverbs_##name), 0

static const struct layout {
    command *perform;
    size_t in_size, out_size;
} layouts[IB_USER_VERBS_CMD_COMMAND_MASK + 1] = {
    [IB_USER_VERBS_CMD_GET_CONTEXT] = {WITH_RESPONSE(get_context)},
    [IB_USER_VERBS_CMD_QUERY_DEVICE] = {WITH_RESPONSE(query_device)},
    [IB_USER_VERBS_CMD_QUERY_PORT] = {WITH_RESPONSE(query_port)},
    [IB_USER_VERBS_CMD_ALLOC_PD] = {WITH_RESPONSE(alloc_pd)},
    [IB_USER_VERBS_CMD_DEALLOC_PD] = {WITHOUT_RESPONSE(dealloc_pd)},
    [IB_USER_VERBS_CMD_CREATE_AH] = {WITH_RESPONSE(create_ah)},
    [IB_USER_VERBS_CMD_DESTROY_AH] = {WITHOUT_RESPONSE(destroy_ah)},
    [IB_USER_VERBS_CMD_REG_MR] = {WITH_RESPONSE(reg_mr)},
    [IB_USER_VERBS_CMD_DEREG_MR] = {WITHOUT_RESPONSE(dereg_mr)},
    [IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL] = {WITH_RESPONSE(create_comp_channel)},
    [IB_USER_VERBS_CMD_CREATE_CQ] = {WITH_RESPONSE(create_cq)},
    [IB_USER_VERBS_CMD_DESTROY_CQ] = {WITH_RESPONSE(destroy_cq)},
    [IB_USER_VERBS_CMD_CREATE_SRQ] = {WITH_RESPONSE(create_srq)},
    [IB_USER_VERBS_CMD_MODIFY_SRQ] = {WITHOUT_RESPONSE(modify_srq)},
    [IB_USER_VERBS_CMD_QUERY_SRQ] = {WITH_RESPONSE(query_srq)},
    [IB_USER_VERBS_CMD_DESTROY_SRQ] = {WITH_RESPONSE(destroy_srq)},
    [IB_USER_VERBS_CMD_CREATE_QP] = {WITH_RESPONSE(create_qp)},
    [IB_USER_VERBS_CMD_MODIFY_QP] = {WITHOUT_RESPONSE(modify_qp)},
    [IB_USER_VERBS_CMD_QUERY_QP] = {WITH_RESPONSE(query_qp)},
    [IB_USER_VERBS_CMD_DESTROY_QP] = {WITH_RESPONSE(destroy_qp)},
};

/* A plain command is the address of its response, and then the start of the extended one. */
const void *extended_form(const struct call *call)
{
    return (const char *)call->in + (call->extended ? 0 : sizeof(uint64_t));
}

static void unpack_plain(const struct ib_uverbs_cmd_hdr *header, const struct layout *layout,
                         struct call *call)
{
    call->in = header + 1;
    call->driver_in = (const char *)call->in + layout->in_size;
    if (layout->out_size) {
        call->out = memset(*(void *const *)call->in, 0, 4 * header->out_words);
        call->driver_out = (char *)call->out + layout->out_size;
    }
}

static void unpack_extended(const struct ib_uverbs_cmd_hdr *header, struct call *call)
{
    const struct ib_uverbs_ex_cmd_hdr *extension = (const void *)(header + 1);
    call->extended = true;
    call->in = extension + 1;
    call->driver_in = (const char *)call->in + 8 * header->in_words;
    call->out = (void *)extension->response;
    call->out_size = 8 * header->out_words;
    call->driver_out = (char *)call->out + call->out_size;
    call->driver_out_size = 8 * extension->provider_out_words;
}

int command_perform(struct context *context, const void *message)
{
    const struct ib_uverbs_cmd_hdr *header = message;
    unsigned number = header->command & IB_USER_VERBS_CMD_COMMAND_MASK;
    const struct layout *layout = &layouts[number];
    struct call call = {.context = context};
    if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED)
        unpack_extended(header, &call);
    else
        unpack_plain(header, layout, &call);
    lock();
    engine_catch_up();
    int error =
        layout->perform
            ? layout->perform(&call)
            : reject(EOPNOTSUPP, "command %u of ib_uverbs_write_cmds is not modelled", number);
    engine_nudge();
    unlock();
    return error;
}

static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *method, unsigned id)
{
    struct ib_uverbs_attr *attr = method->attrs;
    while (attr < method->attrs + method->num_attrs - 1 && attr->attr_id != id)
        attr++;
    return attr;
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

static int query_gid(struct context *context, struct ib_uverbs_ioctl_hdr *method)
{
    unsigned number = attribute(method, UVERBS_ATTR_QUERY_GID_ENTRY_PORT)->data,
             index = attribute(method, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)->data;
    struct ib_uverbs_attr *out = attribute(method, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY);
    struct port port;
    if (port_find(context, number, &port))
        return EINVAL;
    if (index >= GID_TABLE)
        return reject(EINVAL, "the GID table has no index %u", index);
    if (index >= gid_count(port))
        return ENODATA;
    struct ib_uverbs_gid_entry entry = gid_entry(port, number, index);
    memcpy((void *)out->data, &entry, MIN(out->len, sizeof entry));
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
    *(uint64_t *)attribute(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES)->data = count;
    return 0;
}

/* GIDs are answered here because sysfs could not tell two contexts of one device apart. For any
 * other method, this error makes libibverbs use a command or do without. */
int method_perform(struct context *context, void *message)
{
    struct ib_uverbs_ioctl_hdr *method = message;
    int error = EPROTONOSUPPORT;
    if (method->object_id != UVERBS_OBJECT_DEVICE)
        return error;
    lock();
    if (method->method_id == UVERBS_METHOD_QUERY_GID_ENTRY)
        error = query_gid(context, method);
    if (method->method_id == UVERBS_METHOD_QUERY_GID_TABLE)
        error = query_gid_table(context, method);
    unlock();
    return error;
}
