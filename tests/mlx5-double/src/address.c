/* The addresses of ports, which paths lead to them, partitions, and RoCE's address handles. */
#include "objects.h"

/* On RoCE: link-local as v1 and v2, then IPv4 as v1 and v2. InfiniBand has only the first. */
enum { ROCE_GIDS = 4, FIRST_IPV4_GID = 2, LID_BASE = 0x10, FULL_MEMBER = 0x8000 };
static const uint8_t IPV4_PREFIX[12] = {[10] = 0xff, 0xff};

struct ah {
    struct object object;
    struct object *pd;
};

struct port port_at(const struct hardware *hardware, int device, unsigned number)
{
    unsigned index = device * hardware->ports + number - 1;
    return (struct port){.host = hardware->host,
                         .device = device,
                         .index = index,
                         .subnet = list_item(&hardware->subnets, index, 0),
                         .roce = hardware->roce || hardware->roce_ports >> index & 1};
}

int port_find(struct context *context, unsigned number, struct port *out)
{
    if (number < 1 || number > context->hardware.ports)
        return reject(EINVAL, "mlx5_%d has no port %u", context->device, number);
    *out = port_at(&context->hardware, context->device, number);
    return 0;
}

/* The last byte of each of the port's addresses. */
static uint8_t station(struct port port)
{
    return 1 + MAX_PORTS * port.host + port.index;
}

uint16_t port_lid(struct port port)
{
    return port.roce ? 0 : LID_BASE + station(port);
}

uint64_t node_guid(const struct hardware *hardware, int device)
{
    return 0x020000fffe000000 + station(port_at(hardware, device, 1));
}

unsigned gid_count(struct port port)
{
    return port.roce ? ROCE_GIDS : 1;
}

bool gid_is_v2(unsigned index)
{
    return index % 2;
}

bool gid_is_ipv4(unsigned index)
{
    return index >= FIRST_IPV4_GID;
}

union ibv_gid gid_at(struct port port, unsigned index)
{
    if (gid_is_ipv4(index))
        return (union ibv_gid){.raw = {[10] = 0xff, 0xff, 198, 18, port.subnet, station(port)}};
    union ibv_gid gid = {.raw = {0xfe, 0x80, [8] = 2, 0, 0, 0xff, 0xfe, 0, 0, station(port)}};
    /* A link-local prefix says nothing of the link, so on RoCE only the MAC's part differs. */
    gid.raw[port.roce ? 14 : 7] = port.subnet;
    return gid;
}

static void resolve(const union ibv_gid *gid, uint8_t *mac)
{
    memcpy(mac, (uint8_t[]){2, 0, 0, 0, gid->raw[14], gid->raw[15]}, 6);
}

/* Checks a path as the kernel does, and finds its MAC. One that leads nowhere fails when used. */
int path_prepare(struct port port, struct path *path, bool with_destination)
{
    if (path->service_level > 15)
        return reject(EINVAL, "address vector: bad service level %u", path->service_level);
    if (port.roce && !path->global)
        return reject(EINVAL, "address vector: RoCE needs is_global");
    if (path->global && path->source_gid >= gid_count(port))
        return reject(EINVAL, "address vector: no GID at index %u", path->source_gid);
    if (!port.roce || !with_destination)
        return 0;
    if ((memcmp(&path->gid, IPV4_PREFIX, sizeof IPV4_PREFIX) == 0) != gid_is_ipv4(path->source_gid))
        return reject(EINVAL, "address vector: one GID is IPv4 and the other is not");
    if (path->hop_limit == 0)
        return reject(EINVAL, "address vector: the hop limit is 0");
    if (settings.fail_resolve) {
        settings.fail_resolve--;
        return decline(ETIMEDOUT, "nobody answered for the MAC of a GID");
    }
    resolve(&path->gid, path->mac);
    return 0;
}

bool path_leads(struct port from, const struct path *path, struct port to)
{
    union ibv_gid gid = gid_at(to, path->global ? path->source_gid : 0);
    uint8_t mac[6];
    resolve(&gid, mac);
    return from.roce == to.roce && from.subnet == to.subnet &&
           (to.roce ? memcmp(path->mac, mac, sizeof mac) == 0 : path->lid == port_lid(to)) &&
           (!path->global || memcmp(&path->gid, &gid, sizeof gid) == 0);
}

/* Partition 0 marks an empty entry. */
bool same_partition(uint16_t one, uint16_t other)
{
    return one & ~FULL_MEMBER && !((one ^ other) & ~FULL_MEMBER) && (one | other) & FULL_MEMBER;
}

/* libmlx5 makes InfiniBand's handles by itself, and comes here only for a MAC. */
int create_ah(const struct call *call)
{
    const struct ib_uverbs_create_ah *in = call->in;
    struct object *pd = object_find(call->context, OBJECT_PD, in->pd_handle);
    struct port port;
    struct path path = {.source_gid = in->attr.grh.sgid_index,
                        .service_level = in->attr.sl,
                        .hop_limit = in->attr.grh.hop_limit,
                        .global = in->attr.is_global};
    memcpy(&path.gid, in->attr.grh.dgid, sizeof path.gid);
    if (!pd || port_find(call->context, in->attr.port_num, &port))
        return EINVAL;
    counts.resolutions++;
    int error = path_prepare(port, &path, true);
    if (error)
        return error;
    struct ah *ah = object_new(call->context, OBJECT_AH, sizeof *ah);
    ah->pd = pd;
    pd->users++;
    counts.ahs++;
    struct mlx5_ib_create_ah_resp out = {.response_length = sizeof out};
    memcpy(out.dmac, path.mac, sizeof path.mac);
    memcpy(call->driver_out, &out, sizeof out);
    ((struct ib_uverbs_create_ah_resp *)call->out)->ah_handle = ah->object.handle;
    return 0;
}

void ah_release(struct object *object)
{
    ((struct ah *)object)->pd->users--;
    counts.ahs--;
}

int destroy_ah(const struct call *call)
{
    const struct ib_uverbs_destroy_ah *in = call->in;
    return object_destroy(object_find(call->context, OBJECT_AH, in->ah_handle));
}
