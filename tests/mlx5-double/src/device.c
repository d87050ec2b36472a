/* Contexts, and what they report of their device and its ports. */
#include "files.h"
#include <sys/mman.h>

struct contexts contexts;

enum { ONE_LANE = 1, FOUR_LANES = 2, QDR = 4, FDR = 16, EDR = 32, HDR = 64, NDR = 128 };
static const struct speed {
    unsigned gigabits;
    uint8_t width, lane;
} speeds[] = {
    {10, ONE_LANE, QDR},   {25, ONE_LANE, EDR},    {40, FOUR_LANES, QDR},  {50, ONE_LANE, HDR},
    {56, FOUR_LANES, FDR}, {100, FOUR_LANES, EDR}, {200, FOUR_LANES, HDR}, {400, FOUR_LANES, NDR},
};

static const struct speed *speed_of(uint64_t gigabits)
{
    for (const struct speed *speed = speeds; speed < speeds + COUNT_OF(speeds); speed++)
        if (speed->gigabits == gigabits)
            return speed;
    return NULL;
}

bool speed_known(uint64_t gigabits)
{
    return speed_of(gigabits);
}

/* The node is a memfd, so the doorbell pages that libmlx5 maps from it are memory that we share. */
int context_open(int device)
{
    lock();
    int error = process_start();
    struct hardware hardware = settings.hardware;
    unlock();
    if (error) {
        errno = error;
        return -1;
    }
    int fd = memfd_create("uverbs", MFD_CLOEXEC);
    if (fd < 0)
        return -1;
    char *pages = ftruncate(fd, doorbell_pages_size()) == 0
                      ? mmap(NULL, doorbell_pages_size(), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                      : MAP_FAILED;
    if (pages == MAP_FAILED) {
        close(fd);
        return -1;
    }
    struct context *context = allocate(sizeof *context);
    *context = (struct context){.device = device, .hardware = hardware, .pages = pages};
    file_add(fd, (struct file){.type = FILE_NODE, .device = device, .context = context});
    return fd;
}

void context_close(struct context *context)
{
    engine_catch_up();
    unsigned left = objects_destroy_all(context);
    if (left)
        reject(EBUSY, "a device is closed while %u of its objects remain", left);
    if (context->events) {
        channel_release(context->events);
        LIST_REMOVE(context, link);
    }
    munmap(context->pages, doorbell_pages_size());
    free(context);
}

struct mlx5_ib_alloc_ucontext_resp context_describe(const struct context *context)
{
    return (struct mlx5_ib_alloc_ucontext_resp){
        .qp_tab_size = MAX_QPS,
        .bf_reg_size = REGISTER_BYTES,
        .tot_bfregs = STATIC_REGISTERS,
        .num_dyn_bfregs = context->hardware.doorbells,
        .cache_line_size = 64,
        .max_sq_desc_sz = MAX_REQUEST_BYTES,
        .max_rq_desc_sz = MAX_RECEIVE_BYTES,
        .max_send_wqebb = MAX_WR,
        .max_recv_wr = MAX_WR,
        .max_srq_recv_wr = MAX_WR,
        .num_ports = context->hardware.ports,
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
    };
}

/* The last step in opening a device. */
int context_open_events(struct context *context, int *fd)
{
    if (!channel_open(true, fd))
        return errno;
    context->events = channel_hold(*fd);
    LIST_INSERT_HEAD(&contexts, context, link);
    engine_nudge();
    return 0;
}

int query_device(const struct call *call)
{
    const struct hardware *hardware = &call->context->hardware;
    __be64 guid = htobe64(node_guid(hardware, call->context->device));
    *(struct ib_uverbs_query_device_resp *)call->out = (struct ib_uverbs_query_device_resp){
        .fw_ver = 20ull << 32,
        .node_guid = guid,
        .sys_image_guid = guid,
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~0xfffull,
        .vendor_id = 0x02c9,
        .vendor_part_id = 4123,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_WR,
        .device_cap_flags =
            IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_PORT_ACTIVE_EVENT,
        .max_sge = MAX_SGE,
        .max_sge_rd = MAX_SGE,
        .max_cq = 1 << 24,
        .max_cqe = MAX_CQE,
        .max_mr = MAX_MRS - 1,
        .max_pd = 1 << 23,
        .max_qp_rd_atom = MAX_RD_ATOMIC,
        .max_res_rd_atom = MAX_RD_ATOMIC * MAX_QPS,
        .max_qp_init_rd_atom = MAX_RD_ATOMIC,
        .atomic_cap = hardware->no_atomics ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA,
        .max_ah = INT32_MAX,
        .max_srq = 1 << 23,
        .max_srq_wr = MAX_WR - 1,
        .max_srq_sge = MAX_SGE + 1,
        .max_pkeys = MAX_LIST,
        .local_ca_ack_delay = 16,
        .phys_port_cnt = hardware->ports,
    };
    if (call->extended)
        ((struct ib_uverbs_ex_query_device_resp *)call->out)->response_length = call->out_size;
    if (call->driver_out_size) {
        struct mlx5_ib_query_device_resp *out = call->driver_out;
        out->response_length = call->driver_out_size;
        out->flags =
            MLX5_IB_QUERY_DEV_RESP_FLAGS_CQE_128B_PAD | MLX5_IB_QUERY_DEV_RESP_FLAGS_SCAT2CQE_DCT;
    }
    return 0;
}

int query_port(const struct call *call)
{
    enum { DISABLED = 3, LINK_UP = 5 };
    const struct ib_uverbs_query_port *in = call->in;
    const struct hardware *hardware = &call->context->hardware;
    struct port port;
    if (port_find(call->context, in->port_num, &port))
        return EINVAL;
    const struct speed *speed = speed_of(list_item(&hardware->speeds, port.index, 100));
    bool down = settings.down >> port.index & 1;
    *(struct ib_uverbs_query_port_resp *)call->out = (struct ib_uverbs_query_port_resp){
        .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .phys_state = down ? DISABLED : LINK_UP,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = port.roce ? IBV_MTU_1024 : IBV_MTU_4096,
        .gid_tbl_len = GID_TABLE,
        .port_cap_flags = port.roce ? IBV_PORT_IP_BASED_GIDS : 0,
        .max_msg_sz = hardware->max_msg_sz,
        .pkey_tbl_len = hardware->pkeys.count,
        .lid = port_lid(port),
        .sm_lid = !port.roce,
        .max_vl_num = 4,
        .active_width = speed->width,
        .active_speed = speed->lane,
        .link_layer = port.roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = port.roce ? IBV_QPF_GRH_REQUIRED : 0,
    };
    return 0;
}

/* Both are masks of the ports that are down. */
void ports_change(unsigned before, unsigned after)
{
    static struct subject numbers[] = {{.name = 1}, {.name = 2}};
    struct context *context;
    LIST_FOREACH (context, &contexts, link)
        for (unsigned n = 0; n < context->hardware.ports; n++) {
            unsigned bit = 1 << port_at(&context->hardware, context->device, n + 1).index;
            if ((before ^ after) & bit)
                event_raise(context->events, &numbers[n],
                            after & bit ? IBV_EVENT_PORT_ERR : IBV_EVENT_PORT_ACTIVE);
        }
}

void device_fail(unsigned port_index)
{
    static struct subject device;
    struct context *context;
    LIST_FOREACH (context, &contexts, link)
        if (port_index / context->hardware.ports == (unsigned)context->device)
            event_raise(context->events, &device, IBV_EVENT_DEVICE_FATAL);
}
