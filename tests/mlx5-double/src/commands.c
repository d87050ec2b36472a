/* Unpacks the commands that libibverbs writes to a device node. */
#include "objects.h"

/* The driver's part of a plain command, and of its response, follows the core's structure. */
#define WITH_RESPONSE(name)                                                                        \
    name, sizeof(struct ib_uverbs_##name), sizeof(struct ib_uverbs_##name##_resp)
#define WITHOUT_RESPONSE(name) name, sizeof(struct ib_uverbs_##name), 0

static const struct layout {
    command *perform;
    size_t in_size, out_size;
} layouts[IB_USER_VERBS_CMD_COMMAND_MASK + 1] = {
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
