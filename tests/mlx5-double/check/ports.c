/* Hosts, ports, link layers, subnets and partitions, and ports that go down. */
#include "rig.h"
#include <fcntl.h>
#include <unistd.h>

static bool reaches(enum kind kind, struct node *from, struct node *to)
{
    struct link link = link_between(kind, from, to);
    enum ibv_wc_status status = perform(&link, IBV_WR_RDMA_WRITE);
    CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_RETRY_EXC_ERR);
    return status == IBV_WC_SUCCESS;
}

static bool both_give(bool expected, struct node *from, struct node *to)
{
    return reaches(RC, from, to) == expected && reaches(DCI, from, to) == expected;
}

/* With NULL for `expected`, the file must be absent. */
static bool file_reads(struct node *node, const char *name, const char *expected)
{
    char text[512] = "";
    snprintf(text, sizeof text, "%s/%s", node->context->device->ibdev_path, name);
    int fd = open(text, O_RDONLY);
    if (fd < 0 || !expected)
        return fd < 0 && !expected;
    memset(text, 0, sizeof text);
    return read(fd, text, sizeof text) > 0 && close(fd) == 0 && !strcmp(text, expected);
}

TEST(devices_follow_the_settings_of_the_moment)
{
    int found;
    set("DEVICES", "0");
    CHECK(ibv_get_device_list(&found) && found == 0);
    set("DEVICES", "4");
    CHECK(ibv_get_device_list(&found) && found == 4);
    set("PORTS", "2");
    set("SPEEDS", "100,100,25,200");
    set("NUMA_NODES", "0,3");
    struct node *a = node_open(1);
    struct ibv_port_attr slow, fast;
    CHECK(ibv_query_port(a->context, 1, &slow) == 0 && ibv_query_port(a->context, 2, &fast) == 0);
    CHECK(slow.active_width == 1 && slow.active_speed == 32 && fast.active_width == 2 &&
          fast.active_speed == 64 && slow.lid != fast.lid);
    CHECK(file_reads(a, "device/numa_node", "3\n") && file_reads(a, "tc/2/traffic_class", NULL));
    set("GLOBAL_TCLASS", "106");
    CHECK(file_reads(a, "tc/2/traffic_class", "Global tclass=106\n"));
}

TEST(roce_needs_a_global_route_that_resolves)
{
    set("ROCE", "1");
    struct node *a = node_open(0), *b = node_open(1);
    struct ibv_gid_entry gids[8];
    CHECK(ibv_query_gid_table(a->context, gids, 8, 0) == 4 &&
          gids[3].gid_type == IBV_GID_TYPE_ROCE_V2 && gids[2].gid_type == IBV_GID_TYPE_ROCE_V1);
    b->address.path.grh.traffic_class = 106;
    CHECK(both_give(true, a, b) && count("last_traffic_class") == 106 && count("ahs") == 1);
    struct ibv_ah_attr path = b->address.path;
    set("FAIL_RESOLVE", "1");
    CHECK(!ibv_create_ah(a->pd, &path) && errno == ETIMEDOUT && ibv_create_ah(a->pd, &path));
    CHECK(count("resolutions") == 3);
    path.grh.sgid_index = 1;
    REJECTED(!ibv_create_ah(a->pd, &path), "one GID is IPv4");
    struct ibv_qp *qp = create(a, recipe_for(a, RC));
    struct ibv_qp_attr attr = attr_for(b, IBV_QPS_RTR);
    bring_up(qp, RC, attr_for(a, IBV_QPS_INIT));
    set("FAIL_RESOLVE", "1");
    CHECK(ibv_modify_qp(qp, &attr, mask_for(RC, IBV_QPS_RTR)) == ETIMEDOUT);
    attr.ah_attr.is_global = 0;
    REJECTED(ibv_modify_qp(qp, &attr, mask_for(RC, IBV_QPS_RTR)) == EINVAL, "needs is_global");
}

TEST(roce_v1_does_not_reach_v2)
{
    set("ROCE", "1");
    struct node *a = node_open(0), *b = node_open(1);
    b->address.path.grh.sgid_index = 2;
    CHECK(both_give(false, a, b));
}

TEST(ports_reach_only_their_own_subnet)
{
    set("PORTS", "2");
    set("SUBNETS", "0,7,0,7");
    for (int roce = 0; roce < 2; roce++) {
        set("ROCE", roce ? "1" : "0");
        struct node *a = node_open_port(0, 2), *near = node_open_port(1, 2), *far = node_open(1);
        union ibv_gid gid;
        CHECK(ibv_query_gid(a->context, 2, 3 * roce, &gid) == 0);
        CHECK(roce ? !memcmp(gid.raw + 12, (uint8_t[]){198, 18, 7, 2}, 4) : gid.raw[7] == 7);
        CHECK(both_give(true, a, near) && both_give(false, a, far));
    }
    CHECK(count("bytes_1") == 8 * 8 && count("bytes_0") == 0);
}

TEST(infiniband_does_not_reach_ethernet)
{
    set("ROCE_PORTS", "2");
    struct node *a = node_open(0), *b = node_open(1);
    CHECK(!a->address.path.is_global && b->address.path.is_global);
    b->address.path = (struct ibv_ah_attr){.dlid = a->address.path.dlid + 1};
    CHECK(!reaches(DCI, a, b));
}

TEST(each_context_keeps_the_host_that_it_was_opened_on)
{
    set("ROCE", "1");
    struct node *a = node_open(0);
    set("HOST", "15");
    struct node *b = node_open(0);
    union ibv_gid gid;
    CHECK(ibv_query_gid(a->context, 1, 3, &gid) == 0 && gid.raw[15] == 1 &&
          b->address.path.grh.dgid.raw[15] == 121);
    struct ibv_device_attr ours, theirs;
    CHECK(!ibv_query_device(a->context, &ours) && !ibv_query_device(b->context, &theirs) &&
          ours.node_guid != theirs.node_guid);
    CHECK(both_give(true, a, b));
    b->address.path = a->address.path;
    CHECK(!reaches(DCI, a, b));
}

TEST(a_partition_needs_the_same_number_and_one_full_member)
{
    enum { DEFAULT, LIMITED, FULL, EMPTY };
    set("PKEYS", "0xffff,0x0005,0x8005,0x8000");
    struct node *a = node_open(0);
    CHECK(ibv_get_pkey_index(a->context, 1, htobe16(0x8005)) == FULL);
    for (int from = DEFAULT; from <= EMPTY; from++)
        for (int to = DEFAULT; to <= EMPTY; to++) {
            struct ibv_qp *dct = create(a, recipe_for(a, DCT));
            struct link l = link_over(a, create(a, recipe_for(a, DCI)), a->address);
            struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTR);
            attr.pkey_index = to;
            bring_up(dct, DCT, attr);
            attr.qp_state = IBV_QPS_RTS;
            attr.pkey_index = from;
            attr.timeout = 1;
            bring_up(l.qp, DCI, attr);
            l.to.dct = dct->qp_num;
            bool passes =
                from == to ? from == DEFAULT || from == FULL : from * to == LIMITED * FULL;
            CHECK((perform(&l, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS) == passes);
        }
    CHECK(count("last_pkey") == 0x8000);
}

LINK_TEST(a_short_flap_of_either_port_loses_nothing)
{
    set("RETRY_MS", "1");
    for (int k = 0; k < 2; k++) {
        struct node *node = k ? b : a;
        struct ibv_port_attr port;
        struct ibv_wc wc;
        set("DOWN", k ? "2" : "1");
        struct ibv_async_event event = next_event(node);
        CHECK(event.event_type == IBV_EVENT_PORT_ERR && event.element.port_num == 1);
        CHECK(ibv_query_port(node->context, 1, &port) == 0 && port.state == IBV_PORT_DOWN);
        a->words[0] = 1 + k;
        CHECK(post(l, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED) == 0 && !readable(a->channel->fd, 30));
        CHECK(ibv_poll_cq(a->sent, 1, &wc) == 0 && b->words[0] != a->words[0]);
        set("DOWN", "0");
        CHECK(next_event(node).event_type == IBV_EVENT_PORT_ACTIVE);
        CHECK(next_completion(a->sent).status == IBV_WC_SUCCESS && b->words[0] == a->words[0]);
    }
}

TEST(a_port_that_stays_down_in_another_process_uses_up_the_retries)
{
    struct address *address = shared_memory(sizeof *address);
    if (spawn() == 0) {
        set("DOWN", "2");
        struct address its = node_open(1)->address;
        uint32_t dct = its.dct;
        its.dct = 0;
        *address = its;
        __atomic_store_n(&address->dct, dct, __ATOMIC_RELEASE);
        pause();
    }
    UNTIL(__atomic_load_n(&address->dct, __ATOMIC_ACQUIRE));
    struct node *a = node_open(0);
    struct link l = link_over(a, create(a, recipe_for(a, DCI)), *address);
    struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTS);
    attr.timeout = 10;
    bring_up(l.qp, DCI, attr);
    CHECK(perform(&l, IBV_WR_RDMA_WRITE) == IBV_WC_RETRY_EXC_ERR);
}
