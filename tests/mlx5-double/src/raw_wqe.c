/* Decodes a raw masked atomic. Its segments, all big-endian, are: control, address vector (DC
 * only), remote address, operands, and the buffer for the reply. */
#include "objects.h"

_Static_assert(sizeof(struct mlx5_wqe_ctrl_seg) == 16 && sizeof(struct mlx5_wqe_av) == 48,
               "segment sizes");
_Static_assert(sizeof(struct mlx5_wqe_raddr_seg) == 16 && sizeof(struct mlx5_wqe_data_seg) == 16,
               "segment sizes");

enum { FIRST_OPMOD = 0x08, LAST_OPMOD = 0x0b };

static void take(const char **at, void *out, size_t size)
{
    memcpy(out, *at, size);
    *at += size;
}

static void take_operand(const char **at, uint64_t *words, unsigned width)
{
    if (width == 4) {
        uint32_t half;
        take(at, &half, 4);
        words[0] = be32toh(half);
        return;
    }
    take(at, words, width);
    for (unsigned i = 0; i < width / 8; i++)
        words[i] = be64toh(words[i]);
}

static int take_address(struct qp *qp, const char **at, struct request *r)
{
    ENTER(ibv_of(qp)->context, EINVAL);
    struct mlx5_wqe_av av;
    take(at, &av, sizeof av);
    if ((be32toh(av.dqp_dct) & 0xff000000) != MLX5_EXTENDED_UD_AV)
        return reject(EINVAL, "raw request: the DCT field %#x must be the number with bit 31 set",
                      be32toh(av.dqp_dct));
    r->ah = ah_from_vector(&av);
    if (!r->ah || r->ah->ibv.pd != ibv_of(qp)->pd)
        return reject(
            EINVAL, "raw request: the vector is not that of a live address handle of the DCI's PD");
    r->dct = be32toh(av.dqp_dct) & 0xffffff;
    r->dc_key = be64toh(av.key.dc_key);
    return 0;
}

static int check_control(struct qp *qp, const struct mlx5_wqe_ctrl_seg *control, unsigned size)
{
    uint32_t number = be32toh(control->qpn_ds) >> 8, units = be32toh(control->qpn_ds) & 0xff;
    if (number != ibv_of(qp)->qp_num)
        return reject(EINVAL, "raw request: names queue pair %#x, but is posted to %#x", number,
                      ibv_of(qp)->qp_num);
    if (units * 16 != size)
        return reject(EINVAL,
                      "raw request: its size is given as %u units of 16 bytes, but must be %u",
                      units, size / 16);
    if (size > qp->wqe_size)
        return reject(
            ENOMEM,
            "raw request: %u bytes do not fit a slot of %u; ask for more inline data or SGEs", size,
            qp->wqe_size);
    if (control->fm_ce_se & ~(MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_FENCE |
                              MLX5_WQE_CTRL_INITIATOR_SMALL_FENCE) ||
        control->dci_stream_channel_id || control->imm)
        return reject(EINVAL, "raw request: unknown flags in %#x, or a stream or immediate",
                      control->fm_ce_se);
    if (qp->scatters)
        return reject(
            EINVAL,
            "raw request: a masked atomic on RC needs MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE");
    return 0;
}

int raw_wqe_stage(struct qp *qp, const void *wqe)
{
    const char *at = wqe;
    struct mlx5_wqe_ctrl_seg control;
    struct mlx5_wqe_raddr_seg remote;
    struct mlx5_wqe_data_seg reply;
    if (!qp->raw_allowed)
        return reject(EOPNOTSUPP, "raw request: the queue pair lacks MLX5DV_QP_EX_WITH_RAW_WQE");
    take(&at, &control, sizeof control);
    unsigned opcode = be32toh(control.opmod_idx_opcode) & 0xff,
             opmod = be32toh(control.opmod_idx_opcode) >> 24;
    bool swap = opcode == MLX5_OPCODE_ATOMIC_MASKED_CS;
    if ((!swap && opcode != MLX5_OPCODE_ATOMIC_MASKED_FA) || opmod < FIRST_OPMOD ||
        opmod > LAST_OPMOD)
        return reject(
            EINVAL,
            "raw request: opcode %#x with modifier %#x is no masked atomic of 4 to 32 bytes",
            opcode, opmod);
    unsigned width = 4 << (opmod - FIRST_OPMOD), operands = ((swap ? 4 : 2) * width + 15) / 16 * 16;
    unsigned size = sizeof control + (qp->kind == KIND_DCI ? sizeof(struct mlx5_wqe_av) : 0) +
                    sizeof remote + operands + sizeof reply;
    int error = check_control(qp, &control, size);
    if (error || (error = request_stage(qp, swap ? OP_SWAP : OP_ADD, qp->ex.wr_id, 0)))
        return error;

    struct request *r = qp->building;
    r->raw = true;
    r->width = width;
    /* Neither wr_flags nor sq_sig_all applies. */
    r->flags = (control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE ? IBV_SEND_SIGNALED : 0) |
               (control.fm_ce_se & MLX5_WQE_CTRL_FENCE ? IBV_SEND_FENCE : 0);
    if (qp->kind == KIND_DCI && (error = take_address(qp, &at, r)))
        return error;
    take(&at, &remote, sizeof remote);
    r->remote = be64toh(remote.raddr);
    r->rkey = be32toh(remote.rkey);
    memcpy(&reply, at + operands, sizeof reply);
    r->sge[r->num_sge++] =
        (struct ibv_sge){be64toh(reply.addr), be32toh(reply.byte_count), be32toh(reply.lkey)};
    take_operand(&at, r->value, width);
    if (swap)
        take_operand(&at, r->compare, width);
    take_operand(&at, r->mask, width);
    if (swap)
        take_operand(&at, r->compare_mask, width);
    return 0;
}
