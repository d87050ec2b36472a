#include "rig.h"
#include <poll.h>
#include <stdlib.h>

struct node *node_open(int device)
{
    return node_open_port(device, 1);
}

struct node *node_open_port(int device, int number)
{
    struct node *n = calloc(1, sizeof *n);
    n->port = number;
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_port_attr port;
    CHECK((n->context = ibv_open_device(list[device])) &&
          ibv_query_port(n->context, number, &port) == 0);
    ibv_free_device_list(list);
    n->pd = ibv_alloc_pd(n->context);
    n->channel = ibv_create_comp_channel(n->context);
    n->sent = ibv_create_cq(n->context, 4 * DEPTH, n, n->channel, 0);
    n->received = ibv_create_cq(n->context, 4 * DEPTH, n, n->channel, 0);
    n->srq = ibv_create_srq(n->pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, SGES, 0}});
    n->words = shared_memory(BUFFER);
    n->mr = ibv_reg_mr(n->pd, n->words, BUFFER, RIGHTS);
    CHECK(n->sent && n->received && n->srq && n->mr);

    struct ibv_ah_attr path = {.dlid = port.lid, .port_num = number};
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        path.is_global = 1;
        path.grh = (struct ibv_global_route){.sgid_index = 3, .hop_limit = 255};
        CHECK(ibv_query_gid(n->context, number, 3, &path.grh.dgid) == 0);
    }
    n->address = (struct address){path, 0, n->mr->rkey, (uintptr_t)n->words, DC_KEY};
    n->dct = create(n, recipe_for(n, DCT));
    bring_up(n->dct, DCT, attr_for(n, IBV_QPS_RTR));
    n->address.dct = n->dct->qp_num;
    return n;
}

struct recipe recipe_for(struct node *node, enum kind kind)
{
    struct recipe r = {.init = {.send_cq = node->sent,
                                .recv_cq = node->received,
                                .pd = node->pd,
                                .comp_mask = IBV_QP_INIT_ATTR_PD}};
    r.init.qp_type = kind == RC ? IBV_QPT_RC : IBV_QPT_DRIVER;
    r.init.srq = kind == DCI ? NULL : node->srq;
    r.dv.comp_mask =
        kind == RC ? MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS : MLX5DV_QP_INIT_ATTR_MASK_DC;
    r.dv.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
    r.dv.dc_init_attr =
        (struct mlx5dv_dc_init_attr){kind == DCT ? MLX5DV_DCTYPE_DCT : MLX5DV_DCTYPE_DCI, {DC_KEY}};
    if (kind != DCT) {
        r.init.cap = (struct ibv_qp_cap){
            .max_send_wr = DEPTH, .max_send_sge = SGES, .max_inline_data = INLINE};
        r.init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        r.init.send_ops_flags = 2 * IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD - 1;
        r.dv.comp_mask |= MLX5DV_QP_INIT_ATTR_MASK_SEND_OPS_FLAGS;
        r.dv.send_ops_flags = MLX5DV_QP_EX_WITH_RAW_WQE;
    }
    return r;
}

struct ibv_qp *create(struct node *node, struct recipe recipe)
{
    return mlx5dv_create_qp(node->context, &recipe.init, &recipe.dv);
}

int mask_for(enum kind kind, enum ibv_qp_state state)
{
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT)
        return mask | IBV_QP_PKEY_INDEX | IBV_QP_PORT | (kind == DCI ? 0 : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTS)
        return mask | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
               IBV_QP_MAX_QP_RD_ATOMIC;
    mask |= IBV_QP_PATH_MTU | (kind == DCI ? 0 : IBV_QP_MIN_RNR_TIMER | IBV_QP_AV);
    return mask | (kind == RC ? IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC : 0);
}

struct ibv_qp_attr attr_for(const struct node *node, enum ibv_qp_state state)
{
    return (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = node->port,
        .qp_access_flags = RIGHTS,
        .path_mtu = IBV_MTU_1024,
        .ah_attr = node->address.path,
        .min_rnr_timer = 1,
        .timeout = 18,
        .retry_cnt = 7,
        .rnr_retry = 7,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
    };
}

int move(struct ibv_qp *qp, enum ibv_qp_state state)
{
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

/* From RESET up to attr.qp_state. */
void bring_up(struct ibv_qp *qp, enum kind kind, struct ibv_qp_attr attr)
{
    enum ibv_qp_state last = attr.qp_state;
    CHECK(qp != NULL);
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= last; attr.qp_state++)
        CHECK(ibv_modify_qp(qp, &attr, mask_for(kind, attr.qp_state)) == 0);
}

struct link link_over(struct node *node, struct ibv_qp *qp, struct address to)
{
    struct link link = {.node = node, .qp = qp, .ex = ibv_qp_to_qp_ex(qp), .to = to};
    link.dv = mlx5dv_qp_ex_from_ibv_qp_ex(link.ex);
    link.local = (struct ibv_sge){(uintptr_t)node->words, 8, node->mr->lkey};
    to.path.port_num = node->port;
    if (qp->qp_type == IBV_QPT_DRIVER)
        CHECK((link.ah = ibv_create_ah(node->pd, &to.path)) != NULL);
    return link;
}

struct link dc_link(struct node *node, struct address to)
{
    struct ibv_qp *qp = create(node, recipe_for(node, DCI));
    bring_up(qp, DCI, attr_for(node, IBV_QPS_RTS));
    return link_over(node, qp, to);
}

void connect_to(struct node *node, struct ibv_qp *qp, struct node *peer, struct ibv_qp *peer_qp)
{
    struct ibv_qp_attr attr = attr_for(peer, IBV_QPS_RTS);
    attr.port_num = attr.ah_attr.port_num = node->port;
    attr.dest_qp_num = peer_qp->qp_num;
    bring_up(qp, RC, attr);
}

struct link rc_link_from(struct node *node, struct recipe recipe, struct node *peer,
                         struct recipe peer_recipe)
{
    struct link link = link_over(node, create(node, recipe), peer->address);
    link.peer = create(peer, peer_recipe);
    connect_to(node, link.qp, peer, link.peer);
    connect_to(peer, link.peer, node, link.qp);
    return link;
}

struct link link_between(enum kind kind, struct node *node, struct node *peer)
{
    return kind == RC ? rc_link_from(node, recipe_for(node, RC), peer, recipe_for(peer, RC))
                      : dc_link(node, peer->address);
}

void with_link(enum kind kind, void (*body)(enum kind, struct node *, struct node *, struct link *))
{
    struct node *a = node_open(0), *b = node_open(1);
    struct link link = link_between(kind, a, b);
    body(kind, a, b, &link);
}

static int post_classic(struct link *l, enum ibv_wr_opcode opcode, unsigned flags)
{
    struct ibv_send_wr *bad = NULL, wr = {.wr_id = l->next_id++,
                                          .sg_list = &l->local,
                                          .num_sge = 1,
                                          .opcode = opcode,
                                          .send_flags = flags,
                                          .imm_data = l->swap};
    if (opcode >= IBV_WR_ATOMIC_CMP_AND_SWP)
        wr.wr.atomic = (typeof(wr.wr.atomic)){l->to.buffer, l->compare_add, l->swap, l->to.rkey};
    else
        wr.wr.rdma = (typeof(wr.wr.rdma)){l->to.buffer, l->to.rkey};
    int error = ibv_post_send(l->qp, &wr, &bad);
    CHECK(bad == (error ? &wr : NULL));
    return error;
}

int post(struct link *l, enum ibv_wr_opcode opcode, unsigned flags)
{
    if (!l->ah)
        return post_classic(l, opcode, flags);
    ibv_wr_start(l->ex);
    l->ex->wr_id = l->next_id++;
    l->ex->wr_flags = flags;
    switch (opcode) {
    case IBV_WR_SEND: ibv_wr_send(l->ex); break;
    case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(l->ex, l->swap); break;
    case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(l->ex, l->to.rkey, l->to.buffer); break;
    case IBV_WR_RDMA_WRITE_WITH_IMM:
        ibv_wr_rdma_write_imm(l->ex, l->to.rkey, l->to.buffer, l->swap);
        break;
    case IBV_WR_RDMA_READ: ibv_wr_rdma_read(l->ex, l->to.rkey, l->to.buffer); break;
    case IBV_WR_ATOMIC_CMP_AND_SWP:
        ibv_wr_atomic_cmp_swp(l->ex, l->to.rkey, l->to.buffer, l->compare_add, l->swap);
        break;
    default: ibv_wr_atomic_fetch_add(l->ex, l->to.rkey, l->to.buffer, l->compare_add);
    }
    if (flags & IBV_SEND_INLINE)
        ibv_wr_set_inline_data(l->ex, (void *)l->local.addr, l->local.length);
    else
        ibv_wr_set_sge(l->ex, l->local.lkey, l->local.addr, l->local.length);
    mlx5dv_wr_set_dc_addr(l->dv, l->ah, l->to.dct, l->to.key);
    return ibv_wr_complete(l->ex);
}

/* The receive's wr_id is the index of its first word. */
int post_receive(struct node *node, uint64_t word, uint32_t length)
{
    struct ibv_sge sge = {(uintptr_t)&node->words[word], length, node->mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = word, .sg_list = &sge, .num_sge = 1};
    return ibv_post_srq_recv(node->srq, &wr, &bad);
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int found;
    UNTIL((found = ibv_poll_cq(cq, 1, &wc)));
    CHECK(found == 1);
    return wc;
}

enum ibv_wc_status perform(struct link *link, enum ibv_wr_opcode opcode)
{
    CHECK(post(link, opcode, IBV_SEND_SIGNALED) == 0);
    struct ibv_wc wc = next_completion(link->node->sent);
    CHECK(wc.wr_id == link->next_id - 1 && wc.qp_num == link->qp->qp_num);
    return wc.status;
}

bool readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

struct ibv_async_event next_event(struct node *node)
{
    struct ibv_async_event event;
    CHECK(readable(node->context->async_fd, -1) && ibv_get_async_event(node->context, &event) == 0);
    return event;
}
