/* GIDs, partition keys, paths and address handles. A "port" is one device on one link layer. */
#include "objects.h"

/* On RoCE: link-local as v1 and v2, then IPv4 as v1 and v2. InfiniBand has only the first. */
enum { ROCE_GIDS = 4, FIRST_IPV4_GID = 2 };

int port_of(struct ibv_context *context)
{
    return context_of(context)->device + DEVICES * context_of(context)->roce;
}

static unsigned gid_count(struct ibv_context *context)
{
    return context_of(context)->roce ? ROCE_GIDS : 1;
}

static union ibv_gid gid_at(int device, unsigned index)
{
    if (index >= FIRST_IPV4_GID)
        return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 127, 0, 0, 1 + device}};
    return (union ibv_gid){.raw = {0xfe, 0x80, [8] = 2, 0, 0, 0xff, 0xfe, 0, 0, 1 + device}};
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    struct context *c = context_of(context);
    if (port != 1 || index >= GID_TABLE || flags || size < sizeof *entry)
        return reject(EINVAL, "GID query: bad port %u, index %u, flags %#x or size %zu", port,
                      index, flags, size);
    if (index >= gid_count(context))
        return ENODATA;
    *entry = (struct ibv_gid_entry){
        .gid = gid_at(c->device, index),
        .gid_index = index,
        .port_num = port,
        .gid_type = c->roce ? IBV_GID_TYPE_ROCE_V1 + index % 2 : IBV_GID_TYPE_IB,
        .ndev_ifindex = c->roce, /* the loopback interface */
    };
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t room, uint32_t flags, size_t size)
{
    if (room < gid_count(context))
        return -reject(EINVAL, "ibv_query_gid_table: room for only %zu entries", room);
    for (unsigned i = 0; i < gid_count(context); i++)
        if (_ibv_query_gid_ex(context, 1, i, (void *)((char *)entries + i * size), flags, size))
            return -EINVAL;
    return gid_count(context);
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
    struct ibv_gid_entry entry = {0};
    if (ibv_query_gid_ex(context, port, index, &entry, 0) == EINVAL)
        return -1;
    *gid = entry.gid;
    return 0;
}

/* From rdma-core's uninstalled driver.h: the type is 1 for RoCE v2, otherwise 0. */
int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
    struct ibv_gid_entry entry = {0};
    if (ibv_query_gid_ex(context, port, index, &entry, 0) == EINVAL)
        return -1;
    *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    if (port != 1 || index != 0) {
        reject(EINVAL, "ibv_query_pkey: %s has no port %u with index %d", context->device->name,
               port, index);
        return -1;
    }
    *pkey = 0xffff;
    return 0;
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
    __be16 only;
    return ibv_query_pkey(context, port, 0, &only) == 0 && pkey == only ? 0 : -1;
}

int path_check(struct ibv_context *context, const struct ibv_ah_attr *path, bool with_destination)
{
    bool roce = context_of(context)->roce;
    if (path->port_num != 1 || path->sl > 15)
        return reject(EINVAL, "address vector: bad port %u or service level %u", path->port_num,
                      path->sl);
    if (roce && !path->is_global)
        return reject(EINVAL, "address vector: RoCE needs is_global");
    if (path->is_global && path->grh.sgid_index >= gid_count(context))
        return reject(EINVAL, "address vector: no GID at index %u", path->grh.sgid_index);
    if (roce && with_destination) {
        union ibv_gid ipv4 = gid_at(0, FIRST_IPV4_GID);
        if ((memcmp(&path->grh.dgid, &ipv4, 12) == 0) != (path->grh.sgid_index >= FIRST_IPV4_GID))
            return reject(EINVAL, "address vector: one GID is IPv4 and the other is not");
        if (path->grh.hop_limit == 0)
            return reject(EINVAL, "address vector: the hop limit is 0");
    }
    return 0;
}

/* Where the path leads. As on a real fabric, one that leads nowhere fails only when used. */
int path_port(struct ibv_context *context, const struct ibv_ah_attr *path)
{
    bool roce = context_of(context)->roce;
    for (int device = 0; device < DEVICES; device++) {
        union ibv_gid gid = gid_at(device, path->grh.sgid_index);
        if ((roce || path->dlid == FIRST_LID + device) &&
            (!path->is_global || memcmp(&gid, &path->grh.dgid, sizeof gid) == 0))
            return device + DEVICES * roce;
    }
    return NO_PORT;
}

/* A vector carries its handle's index in a reserved field, which ties raw requests to it. */
static struct ah **handles;
static uint32_t handle_count, first_free;

struct ah *ah_from_vector(const struct mlx5_wqe_av *av)
{
    const size_t path = offsetof(struct mlx5_wqe_av, stat_rate_sl);
    uint32_t index;
    memcpy(&index, av->reserved0, sizeof index);
    struct ah *ah = index < handle_count ? handles[index] : NULL;
    return ah && memcmp((char *)&ah->av + path, (const char *)av + path, sizeof *av - path) == 0
               ? ah
               : NULL;
}

static uint32_t handle_add(struct ah *ah)
{
    while (first_free < handle_count && handles[first_free])
        first_free++;
    if (first_free == handle_count) {
        struct ah **more = allocate((2 * handle_count + 16) * sizeof *more);
        for (uint32_t i = 0; i < handle_count; i++)
            more[i] = handles[i];
        free(handles);
        handles = more;
        handle_count = 2 * handle_count + 16;
    }
    handles[first_free] = ah;
    return first_free;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path)
{
    static uint32_t serial;
    ENTER(pd->context, NULL);
    if (path_check(pd->context, path, true))
        return NULL;
    struct ah *ah = allocate(sizeof *ah);
    ah->ibv = (struct ibv_ah){pd->context, pd, handle_add(ah)};
    ah->port = path_port(pd->context, path);
    ah->av.stat_rate_sl = path->static_rate << 4 | path->sl;
    ah->av.rlid = htobe16(path->dlid);
    memcpy(ah->av.reserved0, &ah->ibv.handle, sizeof ah->av.reserved0);
    serial++; /* tells this handle from an earlier one at the same index */
    memcpy(ah->av.rmac, &serial, sizeof serial);
    if (path->is_global) {
        ah->av.tclass = path->grh.traffic_class;
        ah->av.hop_limit = path->grh.hop_limit;
        ah->av.grh_gid_fl =
            htobe32(1 << 30 | path->grh.sgid_index << 20 | (path->grh.flow_label & 0xfffff));
        memcpy(ah->av.rgid, &path->grh.dgid, sizeof ah->av.rgid);
    }
    OUTER(pd, ibv, pd)->users++;
    counts.ahs++;
    return &ah->ibv;
}

int ibv_destroy_ah(struct ibv_ah *handle)
{
    ENTER(handle->context, EINVAL);
    struct ah *ah = OUTER(ah, ibv, handle);
    if (ah->users)
        return reject(EBUSY, "ibv_destroy_ah: %u requests that use it are outstanding", ah->users);
    handles[handle->handle] = NULL;
    if (handle->handle < first_free)
        first_free = handle->handle;
    OUTER(pd, ibv, handle->pd)->users--;
    counts.ahs--;
    explicit_bzero(ah, sizeof *ah);
    free(ah);
    return 0;
}

int mlx5_double_init_obj(struct mlx5dv_obj *object, uint64_t types)
{
    if (types != MLX5DV_OBJ_AH || !object->ah.in || !object->ah.out)
        return reject(
            EINVAL, "mlx5dv_init_obj: only MLX5DV_OBJ_AH is supported, with ah.in and ah.out set");
    *object->ah.out = (struct mlx5dv_ah){.av = &OUTER(ah, ibv, object->ah.in)->av};
    return 0;
}
