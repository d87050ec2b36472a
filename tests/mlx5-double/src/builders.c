/* The ibv_wr_* and mlx5dv_wr_* tables. The first error of a batch is kept for ibv_wr_complete,
 * which then posts none of it. */
#include "objects.h"

static struct qp *qp_of(struct ibv_qp_ex *ex)
{
    return OUTER(qp, ex, ex);
}

static bool in_batch(struct qp *qp)
{
    return qp->batching || !reject(EINVAL, "an ibv_wr_* call without ibv_wr_start");
}

static bool healthy(struct qp *qp)
{
    return in_batch(qp) && !qp->batch_error;
}

/* Ends the request under construction; false if the batch has failed. */
static bool finish_request(struct qp *qp)
{
    if (!healthy(qp))
        return false;
    struct request *r = qp->building;
    qp->building = NULL;
    if (r && !r->has_data)
        qp->batch_error =
            reject(EINVAL, "request %lu has no data setter; even an empty one needs it", r->wr_id);
    else if (r && qp->kind == KIND_DCI && !r->ah)
        qp->batch_error = reject(EINVAL, "DC request %lu has no mlx5dv_wr_set_dc_addr", r->wr_id);
    return !qp->batch_error;
}

static struct request *build(struct ibv_qp_ex *ex, uint64_t needs, enum operation operation,
                             uint32_t rkey, uint64_t remote)
{
    struct qp *qp = qp_of(ex);
    if (!finish_request(qp))
        return NULL;
    if (qp->send_ops & needs)
        qp->batch_error = request_stage(qp, operation, ex->wr_id, ex->wr_flags);
    else
        qp->batch_error =
            reject(EOPNOTSUPP, "operation %#lx is not in the queue pair's send_ops_flags", needs);
    if (qp->building) {
        qp->building->rkey = rkey;
        qp->building->remote = remote;
    }
    return qp->building;
}

static void add_imm(struct request *r, __be32 imm)
{
    if (r) {
        r->with_imm = true;
        r->imm = imm;
    }
}

static void wr_send(struct ibv_qp_ex *ex)
{
    build(ex, IBV_QP_EX_WITH_SEND, OP_SEND, 0, 0);
}

static void wr_send_imm(struct ibv_qp_ex *ex, __be32 imm)
{
    add_imm(build(ex, IBV_QP_EX_WITH_SEND_WITH_IMM, OP_SEND, 0, 0), imm);
}

static void wr_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote)
{
    build(ex, IBV_QP_EX_WITH_RDMA_WRITE, OP_WRITE, rkey, remote);
}

static void wr_write_imm(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote, __be32 imm)
{
    add_imm(build(ex, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, OP_WRITE, rkey, remote), imm);
}

static void wr_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote)
{
    build(ex, IBV_QP_EX_WITH_RDMA_READ, OP_READ, rkey, remote);
}

static void wr_swap(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote, uint64_t compare,
                    uint64_t swap)
{
    struct request *r = build(ex, IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, OP_SWAP, rkey, remote);
    if (r)
        request_set_atomic(r, swap, compare);
}

static void wr_add(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote, uint64_t add)
{
    struct request *r = build(ex, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, OP_ADD, rkey, remote);
    if (r)
        request_set_atomic(r, add, 0);
}

static bool takes_data(struct qp *qp)
{
    if (!healthy(qp))
        return false;
    if (!qp->building || qp->building->has_data)
        qp->batch_error =
            reject(EINVAL, "a data setter must follow a builder, once; a raw request takes none");
    else
        qp->building->has_data = true;
    return !qp->batch_error;
}

static void set_sge_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_sge *list)
{
    struct qp *qp = qp_of(ex);
    if (takes_data(qp))
        qp->batch_error = request_set_sges(qp, count, list);
}

static void set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t address, uint32_t length)
{
    set_sge_list(ex, 1, &(struct ibv_sge){address, length, lkey});
}

static void set_inline_list(struct ibv_qp_ex *ex, size_t count, const struct ibv_data_buf *list)
{
    struct qp *qp = qp_of(ex);
    if (takes_data(qp))
        for (size_t i = 0; i < count && !qp->batch_error; i++)
            qp->batch_error = request_add_inline(qp, list[i].addr, list[i].length);
}

static void set_inline(struct ibv_qp_ex *ex, void *data, size_t length)
{
    set_inline_list(ex, 1, &(struct ibv_data_buf){data, length});
}

static void set_dc_addr(struct mlx5dv_qp_ex *dv, struct ibv_ah *ah, uint32_t dct, uint64_t key)
{
    struct qp *qp = OUTER(qp, dv, dv);
    if (!healthy(qp))
        return;
    struct request *r = qp->building;
    if (qp->kind != KIND_DCI || !r || r->ah) {
        qp->batch_error = reject(
            EINVAL,
            "mlx5dv_wr_set_dc_addr must follow a builder on a DCI, once; a raw request takes none");
    } else if (!ah || ah->pd != ibv_of(qp)->pd || dct > 0xffffff) {
        qp->batch_error = reject(EINVAL, "mlx5dv_wr_set_dc_addr: needs a live address handle of "
                                         "the DCI's PD and a 24-bit DCT number");
    } else {
        r->ah = OUTER(ah, ibv, ah);
        r->dct = dct;
        r->dc_key = key;
    }
}

static void wr_raw_wqe(struct mlx5dv_qp_ex *dv, const void *wqe)
{
    struct qp *qp = OUTER(qp, dv, dv);
    if (finish_request(qp))
        qp->batch_error = raw_wqe_stage(qp, wqe);
    qp->building = NULL;
}

static void wr_start(struct ibv_qp_ex *ex)
{
    int error = batch_begin(qp_of(ex));
    if (error)
        qp_of(ex)->batch_error = error;
}

static void wr_abort(struct ibv_qp_ex *ex)
{
    struct qp *qp = qp_of(ex);
    if (in_batch(qp)) {
        qp->staged = 0;
        batch_end(qp);
    }
}

static int wr_complete(struct ibv_qp_ex *ex)
{
    struct qp *qp = qp_of(ex);
    if (!in_batch(qp))
        return EINVAL;
    if (finish_request(qp))
        return batch_end(qp);
    int error = qp->batch_error;
    wr_abort(ex);
    return error;
}

void builders_install(struct qp *qp)
{
    qp->ex.wr_start = wr_start;
    qp->ex.wr_complete = wr_complete;
    qp->ex.wr_abort = wr_abort;
    qp->ex.wr_send = wr_send;
    qp->ex.wr_send_imm = wr_send_imm;
    qp->ex.wr_rdma_write = wr_write;
    qp->ex.wr_rdma_write_imm = wr_write_imm;
    qp->ex.wr_rdma_read = wr_read;
    qp->ex.wr_atomic_cmp_swp = wr_swap;
    qp->ex.wr_atomic_fetch_add = wr_add;
    qp->ex.wr_set_sge = set_sge;
    qp->ex.wr_set_sge_list = set_sge_list;
    qp->ex.wr_set_inline_data = set_inline;
    qp->ex.wr_set_inline_data_list = set_inline_list;
    qp->dv.wr_set_dc_addr = set_dc_addr;
    qp->dv.wr_raw_wqe = wr_raw_wqe;
}
