/* Devices, the creation and states of queue pairs, and the order of destruction. */
#include "rig.h"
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
    __be16 pkey;
    CHECK(ibv_query_device_ex(context, NULL, &device) == 0 &&
          device.orig_attr.atomic_cap == IBV_ATOMIC_HCA);
    CHECK((ibv_query_port)(context, 1, (void *)&port) == 0 && port.lid &&
          port.link_layer == IBV_LINK_LAYER_INFINIBAND);
    CHECK(ibv_query_gid_ex(context, 1, 0, &gid, 0) == 0 && gid.gid_type == IBV_GID_TYPE_IB);
    CHECK(ibv_query_gid_ex(context, 1, 1, &gid, 0) == ENODATA);
    CHECK(ibv_query_pkey(context, 1, 0, &pkey) == 0 && pkey == 0xffff);
    CHECK(ibv_is_fork_initialized() == IBV_FORK_UNNEEDED);
    REJECTED(ibv_query_port(context, 2, &port) == EINVAL, "no port 2");
    CHECK(ibv_close_device(context) == 0);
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
    REJECTED(perform(&link, IBV_WR_RDMA_WRITE) == IBV_WC_LOC_QP_OP_ERR,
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
    SPOILT(DCT, init.srq = NULL, "SRQ");
    SPOILT(DCI, init.cap.max_recv_wr = 1, "must be zero");
    SPOILT(RC, init.cap.max_send_sge = 31, "SGEs");
    SPOILT(RC, init.send_cq = b->sent, "another context");
}

TEST(a_device_can_lack_dc_or_atomics_or_depth)
{
    set("MAX_DC_RD_ATOMIC", "2");
    struct node *a = node_open(0);
    struct ibv_qp *dci = create(a, recipe_for(a, DCI));
    struct ibv_qp_attr attr = attr_for(a, IBV_QPS_RTS);
    bring_up(dci, DCI, attr_for(a, IBV_QPS_RTR));
    CHECK(ibv_modify_qp(dci, &attr, mask_for(DCI, IBV_QPS_RTS)) == EINVAL);
    attr.max_rd_atomic = 2;
    CHECK(ibv_modify_qp(dci, &attr, mask_for(DCI, IBV_QPS_RTS)) == 0);

    set("NO_DC", "1");
    set("NO_ATOMICS", "1");
    struct node bare = {.context = ibv_open_device(a->context->device), .port = 1};
    bare.pd = ibv_alloc_pd(bare.context);
    bare.sent = bare.received = ibv_create_cq(bare.context, 1, NULL, NULL, 0);
    struct recipe rc = recipe_for(&bare, RC), dc = recipe_for(&bare, DCI);
    rc.init.send_ops_flags = dc.init.send_ops_flags = IBV_QP_EX_WITH_SEND;
    CHECK(!create(&bare, dc) && errno == EOPNOTSUPP && create(a, recipe_for(a, DCI)));
    attr = attr_for(&bare, IBV_QPS_INIT);
    REJECTED(ibv_modify_qp(create(&bare, rc), &attr, mask_for(RC, IBV_QPS_INIT)) == EOPNOTSUPP,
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
    REJECTED(ibv_destroy_srq(a->srq) == EBUSY, "still use");
    REJECTED(ibv_destroy_cq(a->sent) == EBUSY, "still use");
    REJECTED(ibv_dealloc_pd(a->pd) == EBUSY, "still use");
    CHECK(!ibv_destroy_qp(link.qp) && !ibv_destroy_ah(link.ah) && !ibv_destroy_qp(a->dct) &&
          !ibv_destroy_srq(a->srq));
    CHECK(!ibv_destroy_cq(a->sent) && !ibv_destroy_cq(a->received) &&
          !ibv_destroy_comp_channel(a->channel));
    CHECK(!ibv_dereg_mr(a->mr) && !ibv_dealloc_pd(a->pd) && !ibv_close_device(a->context));
    CHECK(count("dcis") + count("dcts") + count("mrs") + count("ahs") + count("pinned") == 0);
}

TEST(closing_a_device_destroys_what_was_leaked)
{
    REJECTED(ibv_close_device(node_open(0)->context) == 0, "objects remain");
    CHECK(count("dcts") + count("mrs") + count("pinned") == 0);
}
