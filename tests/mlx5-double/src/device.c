/* The two devices: listing, opening and their attributes. */
#include "objects.h"
#include <unistd.h>

#define DEVICE(n)                                                                                  \
    {                                                                                              \
        .node_type = IBV_NODE_CA,                                                                  \
        .transport_type = IBV_TRANSPORT_IB,                                                        \
        .name = "mlx5_" #n,                                                                        \
        .dev_name = "uverbs" #n,                                                                   \
        .dev_path = "/sys/class/infiniband_verbs/uverbs" #n,                                       \
        .ibdev_path = "/sys/class/infiniband/mlx5_" #n,                                            \
    }
static struct ibv_device devices[DEVICES] = {DEVICE(0), DEVICE(1)};

struct ibv_device **ibv_get_device_list(int *count)
{
    int listed = settings.devices;
    struct ibv_device **list = allocate((DEVICES + 1) * sizeof *list);
    for (int i = 0; i < listed; i++)
        list[i] = &devices[i];
    if (count)
        *count = listed;
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
    return device->name;
}

int ibv_get_device_index(struct ibv_device *device)
{
    return device - devices;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
    return htobe64(0x020000fffe000001 + ibv_get_device_index(device));
}

int ibv_fork_init(void)
{
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return IBV_FORK_UNNEEDED;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
    *attr = (struct ibv_device_attr){
        .fw_ver = "0.0.0-double",
        .node_guid = ibv_get_device_guid(context->device),
        .sys_image_guid = ibv_get_device_guid(context->device),
        .max_mr_size = UINT64_MAX,
        .page_size_cap = ~0xfffull,
        .vendor_id = 0x02c9,
        .vendor_part_id = 4123,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_WR,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID,
        .max_sge = MAX_SGE,
        .max_sge_rd = MAX_SGE,
        .max_cq = 1 << 24,
        .max_cqe = MAX_CQE,
        .max_mr = MAX_MRS - 1,
        .max_pd = 1 << 23,
        .max_qp_rd_atom = MAX_RD_ATOMIC,
        .max_res_rd_atom = MAX_RD_ATOMIC * MAX_QPS,
        .max_qp_init_rd_atom = MAX_RD_ATOMIC,
        .atomic_cap = settings.no_atomics ? IBV_ATOMIC_NONE : IBV_ATOMIC_HCA,
        .max_ah = INT32_MAX,
        .max_srq = 1 << 23,
        .max_srq_wr = MAX_WR - 1,
        .max_srq_sge = MAX_SGE,
        .max_pkeys = 1,
        .local_ca_ack_delay = 16,
        .phys_port_cnt = 1,
    };
    return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out,
                      size_t size)
{
    bool roce = context_of(context)->roce;
    if (port != 1)
        return reject(EINVAL, "ibv_query_port: no port %u", port);
    struct ibv_port_attr attr = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = roce ? IBV_MTU_1024 : IBV_MTU_4096,
        .gid_tbl_len = GID_TABLE,
        .port_cap_flags = roce ? IBV_PORT_IP_BASED_GIDS : 0,
        .max_msg_sz = settings.max_msg_sz,
        .pkey_tbl_len = 1,
        .lid = roce ? 0 : FIRST_LID + context_of(context)->device,
        .sm_lid = !roce,
        .max_vl_num = 4,
        .active_width = 2,  /* four lanes */
        .active_speed = 32, /* of 25 Gb/s */
        .phys_state = 5,    /* link up */
        .link_layer = roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = roce ? IBV_QPF_GRH_REQUIRED : 0,
    };
    memset(out, 0, size);
    memcpy(out, &attr, size < sizeof attr ? size : sizeof attr);
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
    return query_port(context, port, (struct ibv_port_attr *)attr,
                      offsetof(struct ibv_port_attr, port_cap_flags2));
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
    return mlx5_double_create_qp(context, init, NULL);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct context *c = allocate(sizeof *c);
    lock();
    int error = process_start();
    unlock();
    if (error || (error = events_open(&c->events))) {
        free(c);
        errno = error;
        return NULL;
    }
    c->device = ibv_get_device_index(device);
    c->roce = settings.roce;
    c->generation = generation;
    c->verbs = (struct verbs_context){
        .query_port = query_port,
        .create_qp_ex = create_qp_ex,
        .sz = sizeof c->verbs,
        .context =
            {
                .device = device,
                .ops = {.poll_cq = cq_poll,
                        .req_notify_cq = cq_arm,
                        .post_send = post_send,
                        .post_recv = post_recv,
                        .post_srq_recv = post_srq_recv},
                .cmd_fd = -1,
                .async_fd = c->events.fd,
                .num_comp_vectors = 1,
                .abi_compat = __VERBS_ABI_IS_EXTENDED,
            },
    };
    return &c->verbs.context;
}

int ibv_close_device(struct ibv_context *context)
{
    ENTER(context, -1);
    struct context *c = context_of(context);
    if (c->users) {
        reject(EBUSY,
               "ibv_close_device: %u protection domains, completion queues or channels remain",
               c->users);
        return -1;
    }
    close(c->events.fd);
    free(c);
    return 0;
}
