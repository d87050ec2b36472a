/* Devices, the creation and states of queue pairs, and the order of destruction. */
#include "rig.h"
#include <dlfcn.h>
#include <sys/mman.h>

TEST(devices_describe_themselves)
{
    int found;
    struct ibv_device **list = ibv_get_device_list(&found);
    CHECK(found == 2 && !strcmp(ibv_get_device_name(list[1]), "mlx5_1") &&
          mlx5dv_is_supported(list[0]));
    struct ibv_context *context = ibv_open_device(list[0]);
    struct ibv_device_attr_ex device;
    struct ibv_port_attr port = {0};
    struct ibv_gid_entry gid;
    struct mlx5dv_context dv = {.comp_mask = UINT64_MAX};
    __be16 pkey;
    CHECK(ibv_query_device_ex(context, NULL, &device) == 0 &&
          device.orig_attr.atomic_cap == IBV_ATOMIC_HCA);
    CHECK((ibv_query_port)(context, 1, (void *)&port) == 0 && port.lid &&
          port.link_layer == IBV_LINK_LAYER_INFINIBAND);
    CHECK(ibv_query_gid_ex(context, 1, 0, &gid, 0) == 0 && gid.gid_type == IBV_GID_TYPE_IB);
    CHECK(ibv_query_gid_ex(context, 1, 1, &gid, 0) == ENODATA);
    CHECK(ibv_query_pkey(context, 1, 0, &pkey) == 0 && pkey == 0xffff);
    CHECK(mlx5dv_query_device(context, &dv) == 0 && dv.comp_mask == 0);
    CHECK(ibv_fork_init() == 0 && ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
    CHECK(!strcmp(ibv_wc_status_str(IBV_WC_WR_FLUSH_ERR), "WR_FLUSH_ERR") &&
          !strcmp(ibv_node_type_str(-1), "unknown"));
    REJECTED(ibv_query_port(context, 2, &port) == EINVAL, "no port 2");
    CHECK(ibv_close_device(context) == 0);
}

TEST(the_real_librdmacm_loads)
{
    CHECK(dlopen("librdmacm.so.1", RTLD_NOW) != NULL);
}

TEST(roce_needs_a_global_route)
{
    set("ROCE", "1");
    struct node *a = node_open(0), *b = node_open(1);
    struct ibv_gid_entry gids[8];
    CHECK(ibv_query_gid_table(a->context, gids, 8, 0) == 4 &&
          gids[3].gid_type == IBV_GID_TYPE_ROCE_V2);
    struct link rc = link_between(RC, a, b), dc = link_between(DCI, a, b);
    CHECK(perform(&rc, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS &&
          perform(&dc, IBV_WR_RDMA_WRITE) == IBV_WC_SUCCESS);
    struct ibv_ah_attr path = b->address.path;
    path.grh.sgid_index = 1;
    REJECTED(!ibv_create_ah(a->pd, &path), "one GID is IPv4");
    path.is_global = 0;
    REJECTED(!ibv_create_ah(a->pd, &path), "needs is_global");
}

TEST(every_step_needs_exactly_its_mask)
{
    struct node *a = node_open(0);
    int optional[][IBV_QPS_RTS + 1] = {
        [RC] = {[IBV_QPS_RTR] = IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX,
                IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
        [DCI] = {[IBV_QPS_RTR] = IBV_QP_PKEY_INDEX | IBV_QP_AV, IBV_QP_MIN_RNR_TIMER},
    };
    for (enum kind kind = RC; kind <= DCI; kind++) {
        struct ibv_qp *qp = create(a, recipe_for(a, kind));
        for (int state = IBV_QPS_INIT; state <= (kind == DCT ? IBV_QPS_RTR : IBV_QPS_RTS);
             state++) {
            struct ibv_qp_attr attr = attr_for(a, state);
            attr.cur_qp_state = state - 1;
            for (int bit = IBV_QP_STATE; bit <= IBV_QP_DEST_QPN; bit *= 2)
                if (!(bit & optional[kind][state]))
                    REJECTED(ibv_modify_qp(qp, &attr, mask_for(kind, state) ^ bit) == EINVAL,
                             "ibv_modify_qp");
            CHECK(ibv_modify_qp(qp, &attr, mask_for(kind, state) | optional[kind][state]) == 0);
        }
    }
}

TEST(states_cannot_be_skipped_nor_values_out_of_range)
{
    struct node *a = node_open(0);
    struct ibv_qp *qp = create(a, recipe_for(a, RC));
    struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTS);
    REJECTED(ibv_modify_qp(qp, &attr, mask_for(RC, IBV_QPS_RTS)) == EINVAL, "RESET to RTS");
    bring_up(qp, RC, attr_for(a, IBV_QPS_RTR));
    struct link link = link_over(a, qp, a->address);
    REJECTED(post(&link, IBV_WR_SEND, 0) == EINVAL, "not reached RTS");
    attr.max_rd_atomic = 17;
    REJECTED(ibv_modify_qp(qp, &attr, mask_for(RC, IBV_QPS_RTS)) == EINVAL, "max_rd_atomic is 17");
}

TEST(a_dct_has_its_number_only_in_rtr_and_stays_there)
{
    struct node *a = node_open(0);
    struct ibv_qp *dct = create(a, recipe_for(a, DCT));
    bring_up(dct, DCT, attr_for(a, IBV_QPS_INIT));
    struct link link = dc_link(a, a->address);
    link.to.dct = dct->qp_num;
    REJECTED(perform(&link, IBV_WR_RDMA_WRITE) == IBV_WC_RETRY_EXC_ERR,
             "only once the DCT is in RTR");
    CHECK(a->dct->qp_num != 0 && count("last_dct") == a->dct->qp_num);
    REJECTED(move(a->dct, IBV_QPS_RTS) == EINVAL, "DCT cannot go");
    REJECTED(move(a->dct, IBV_QPS_ERR) == EINVAL, "DCT cannot go");
    REJECTED(move(a->dct, IBV_QPS_RESET) == EINVAL, "DCT cannot go");
}

TEST(creation_checks_its_attributes)
{
    struct node *a = node_open(0), *b = node_open(1);
    struct recipe r;
#define SPOILT(kind, change, words)                                                                \
    (r = recipe_for(a, kind), r.change, REJECTED(!create(a, r), words))
    SPOILT(DCT, init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, "exactly PD");
    SPOILT(DCT, init.srq = NULL, "SRQ");
    SPOILT(DCT, init.send_cq = NULL, "both CQs");
    SPOILT(DCT, init.qp_type = IBV_QPT_RC, "IBV_QPT_DRIVER");
    SPOILT(DCI, init.comp_mask = IBV_QP_INIT_ATTR_PD, "SEND_OPS_FLAGS");
    SPOILT(DCI, init.cap.max_recv_wr = 1, "must be zero");
    SPOILT(DCI, dv.comp_mask |= 1 << 20, "comp_mask");
    SPOILT(RC, init.cap.max_send_sge = 31, "SGEs");
    SPOILT(RC, init.send_ops_flags |= IBV_QP_EX_WITH_TSO, "send_ops_flags");
    SPOILT(RC, init.send_cq = b->sent, "another context");
}

TEST(a_device_can_lack_dc_or_atomics)
{
    struct node *a = node_open(0);
    struct ibv_qp *dct = create(a, recipe_for(a, DCT));
    struct ibv_qp_attr attr = attr_for(a, IBV_QPS_INIT);
    set("NO_DC", "1");
    CHECK(!create(a, recipe_for(a, DCT)) && errno == EOPNOTSUPP && create(a, recipe_for(a, RC)));
    set("NO_ATOMICS", "1");
    REJECTED(ibv_modify_qp(dct, &attr, mask_for(DCT, IBV_QPS_INIT)) == EOPNOTSUPP,
             "without atomics");
}

TEST(registration_checks_rights_mapping_and_the_locked_memory_limit)
{
    struct node *a = node_open(0);
    char limit[32];
    REJECTED(!ibv_reg_mr(a->pd, a->words, 8, IBV_ACCESS_REMOTE_WRITE), "LOCAL_WRITE");
    REJECTED(!ibv_reg_mr(a->pd, a->words, 0, 0), "bad range");
    void *gone = shared_memory(BUFFER);
    munmap(gone, BUFFER);
    CHECK(!ibv_reg_mr(a->pd, gone, BUFFER, 0) && errno == EFAULT);
    snprintf(limit, sizeof limit, "%lu", count("pinned") + BUFFER);
    set("MEMLOCK", limit);
    struct ibv_mr *mr = ibv_reg_mr(a->pd, a->words, BUFFER, 0);
    CHECK(mr && !ibv_reg_mr(a->pd, a->words, 1, 0) && errno == ENOMEM);
    CHECK(!ibv_create_cq(a->context, 1, NULL, NULL, 0) && !create(a, recipe_for(a, DCI)) &&
          errno == ENOMEM);
    CHECK(ibv_dereg_mr(mr) == 0 && ibv_reg_mr(a->pd, a->words, 1, 0));
}

TEST(nothing_in_use_can_be_destroyed)
{
    struct node *a = node_open(0);
    struct link link = dc_link(a, a->address);
    set("HOLD", "1");
    CHECK(post(&link, IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED) == 0);
    REJECTED(ibv_destroy_ah(link.ah) == EBUSY, "outstanding");
    REJECTED(ibv_destroy_srq(a->srq) == EBUSY, "still use");
    REJECTED(ibv_destroy_cq(a->sent) == EBUSY, "still uses");
    REJECTED(ibv_destroy_comp_channel(a->channel) == EBUSY, "still use");
    REJECTED(ibv_dealloc_pd(a->pd) == EBUSY, "still use");
    REJECTED(ibv_close_device(a->context) == -1, "remain");
    CHECK(!ibv_destroy_qp(link.qp) && !ibv_destroy_ah(link.ah) && !ibv_destroy_qp(a->dct) &&
          !ibv_destroy_srq(a->srq));
    CHECK(!ibv_destroy_cq(a->sent) && !ibv_destroy_cq(a->received) &&
          !ibv_destroy_comp_channel(a->channel));
    CHECK(!ibv_dereg_mr(a->mr) && !ibv_dealloc_pd(a->pd) && !ibv_close_device(a->context));
    CHECK(count("dcis") + count("dcts") + count("mrs") + count("ahs") + count("pinned") == 0);
}
