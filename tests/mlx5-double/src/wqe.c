/* Decodes a request in a send ring. Its segments, all big-endian, are: control, an address vector
 * (DC and UD), a remote address (all but sends), operands (atomics), and then data. */
#include "objects.h"

_Static_assert(sizeof(struct mlx5_wqe_ctrl_seg) == SEGMENT && sizeof(struct mlx5_wqe_av) == 48,
               "segment sizes");

enum { FIRST_OPMOD = 0x08, LAST_OPMOD = 0x0b, SEGMENTS_MASK = 0x3f, VECTOR_HAS_GRH = 1 << 30 };
/* The top three flags are a mode. The small fence, the lowest, does not wait for reads. */
enum { FENCE_MODE = 7 << 5, WAITING_FENCES = 6 << 5 };
#define MALFORMED(...) reject(IBV_WC_LOC_QP_OP_ERR, "request: " __VA_ARGS__)

struct reader {
    const uint8_t *at, *end;
};

/* Past the end it gives zeroes, and the caller finds out from `at`. */
static void take(struct reader *reader, void *out, size_t size)
{
    if (reader->at + size <= reader->end)
        memcpy(out, reader->at, size);
    else
        memset(out, 0, size);
    reader->at += size;
}

static void copy_block(const struct qp *qp, uint32_t at, uint8_t *out)
{
    const struct mlx5_ib_create_qp *layout = &qp->layout;
    uint64_t ring = layout->buf_addr + ((uint64_t)layout->rq_wqe_count << layout->rq_wqe_shift);
    memcpy(out, (void *)(ring + at % layout->sq_wqe_count * MLX5_SEND_WQE_BB), MLX5_SEND_WQE_BB);
}

static int decode_opcode(const struct qp *qp, struct request *r, unsigned modifier)
{
    switch (r->opcode) {
    case MLX5_OPCODE_NOP: r->operation = OP_NOTHING; break;
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM: r->operation = OP_SEND; break;
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM: r->operation = OP_WRITE; break;
    case MLX5_OPCODE_RDMA_READ: r->operation = OP_READ; break;
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_MASKED_CS: r->operation = OP_SWAP; break;
    case MLX5_OPCODE_ATOMIC_FA:
    case MLX5_OPCODE_ATOMIC_MASKED_FA: r->operation = OP_ADD; break;
    default: return MALFORMED("opcode %#x is not modelled", r->opcode);
    }
    r->with_imm = r->opcode == MLX5_OPCODE_SEND_IMM || r->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    r->masked =
        r->opcode == MLX5_OPCODE_ATOMIC_MASKED_CS || r->opcode == MLX5_OPCODE_ATOMIC_MASKED_FA;
    if (r->masked ? modifier < FIRST_OPMOD || modifier > LAST_OPMOD : modifier != 0)
        return MALFORMED("opcode %#x cannot have the modifier %#x", r->opcode, modifier);
    if (qp->kind == KIND_UD && r->operation > OP_SEND)
        return MALFORMED("UD can only send");
    if (r->operation > OP_READ && qp->object.context->hardware.no_atomics)
        return MALFORMED("an atomic on a device without atomics");
    if (r->operation > OP_READ)
        r->width = r->masked ? 4 << (modifier - FIRST_OPMOD) : 8;
    return IBV_WC_SUCCESS;
}

/* The short form, which is the first segment alone, has only a LID. */
static int decode_vector(const struct qp *qp, struct request *r, struct reader *reader)
{
    struct mlx5_wqe_av av = {0};
    take(reader, &av, SEGMENT);
    bool extended = be32toh(av.dqp_dct) & MLX5_EXTENDED_UD_AV;
    if (extended)
        take(reader, (char *)&av + SEGMENT, sizeof av - SEGMENT);
    else if (qp->port.roce)
        return MALFORMED("RoCE needs the long address vector, with bit 31 of the number set");
    r->destination = be32toh(av.dqp_dct) & NUMBER_MASK;
    r->key = qp->kind == KIND_UD ? be32toh(av.key.qkey.qkey) : be64toh(av.key.dc_key);
    r->path = (struct path){.lid = be16toh(av.rlid),
                            .service_level = av.stat_rate_sl & 0xf,
                            .global = qp->port.roce || be32toh(av.grh_gid_fl) & VECTOR_HAS_GRH};
    if (r->path.global) {
        memcpy(&r->path.gid, av.rgid, sizeof av.rgid);
        memcpy(r->path.mac, av.rmac, sizeof av.rmac);
        r->path.source_gid = be32toh(av.grh_gid_fl) >> 20;
        r->path.traffic_class = av.tclass;
        r->path.hop_limit = av.hop_limit;
    }
    if (r->path.source_gid >= gid_count(qp->port))
        return MALFORMED("no GID at index %u", r->path.source_gid);
    if (qp->kind == KIND_DCI && r->destination == 0)
        return MALFORMED("DCT number 0; qp_num is the number only once the DCT is in RTR");
    return IBV_WC_SUCCESS;
}

static void take_operand(struct reader *reader, uint64_t *words, unsigned width)
{
    take(reader, words, width);
    if (width == 4)
        words[0] = be32toh(words[0]);
    for (unsigned i = 0; i < width / 8; i++)
        words[i] = be64toh(words[i]);
}

/* A plain atomic becomes the masked one that does the same. */
static void decode_operands(struct request *r, struct reader *reader)
{
    bool swap = r->operation == OP_SWAP;
    take_operand(reader, r->value, r->width);
    if (swap || !r->masked)
        take_operand(reader, r->compare, r->width);
    if (r->masked)
        take_operand(reader, r->mask, r->width);
    if (r->masked && swap)
        take_operand(reader, r->compare_mask, r->width);
    if (!r->masked && swap)
        r->mask[0] = r->compare_mask[0] = UINT64_MAX;
    reader->at = r->bytes + roundup(reader->at - r->bytes, SEGMENT);
}

static int decode_data(struct request *r, struct reader *reader)
{
    while (reader->at < reader->end) {
        struct mlx5_wqe_data_seg segment;
        memcpy(&segment, reader->at, sizeof segment);
        struct piece *piece = &r->pieces[r->count++];
        *piece = (struct piece){.address = be64toh(segment.addr),
                                .length = be32toh(segment.byte_count) & ~MLX5_INLINE_SEG,
                                .lkey = be32toh(segment.lkey),
                                .inlined = be32toh(segment.byte_count) & MLX5_INLINE_SEG};
        if (piece->inlined && fetches(r))
            return MALFORMED("only sends and writes can be inline");
        if (!piece->inlined && piece->length == 0)
            return MALFORMED("a data segment of length 0, which stands for 2 GiB");
        if (piece->inlined)
            piece->address = (uintptr_t)reader->at + sizeof segment.byte_count;
        reader->at +=
            piece->inlined ? roundup(sizeof segment.byte_count + piece->length, SEGMENT) : SEGMENT;
        r->inlined |= piece->inlined;
        r->length += piece->length;
    }
    if (reader->at > reader->end)
        return MALFORMED("its segments are longer than its size of %td units",
                         (reader->end - r->bytes) / SEGMENT);
    return IBV_WC_SUCCESS;
}

static int decode_segments(const struct qp *qp, struct request *r, struct reader *reader)
{
    r->path = qp->path;
    r->destination = qp->attr.dest_qp_num;
    int status = qp->kind == KIND_RC ? IBV_WC_SUCCESS : decode_vector(qp, r, reader);
    if (status)
        return status;
    if (r->operation != OP_SEND) {
        struct mlx5_wqe_raddr_seg remote;
        take(reader, &remote, sizeof remote);
        r->remote = be64toh(remote.raddr);
        r->rkey = be32toh(remote.rkey);
    }
    if (r->width)
        decode_operands(r, reader);
    return decode_data(r, reader);
}

/* Decodes the request at block `at`. If its size makes no sense, it takes all that was posted. */
enum ibv_wc_status request_decode(const struct qp *qp, uint32_t at, struct request *r)
{
    struct mlx5_wqe_ctrl_seg control;
    memset(r, 0, offsetof(struct request, pieces));
    copy_block(qp, at, r->bytes);
    memcpy(&control, r->bytes, sizeof control);
    uint32_t head = be32toh(control.opmod_idx_opcode), number = be32toh(control.qpn_ds) >> 8;
    uint32_t units = be32toh(control.qpn_ds) & 0xff;
    uint32_t blocks = howmany(units * SEGMENT, MLX5_SEND_WQE_BB);
    r->opcode = head;
    r->blocks = qp->posted - at;
    if ((uint16_t)(head >> 8) != (uint16_t)at)
        return MALFORMED("block %u holds the index %u", (uint16_t)at, (uint16_t)(head >> 8));
    if (number != qp->number)
        return MALFORMED("it names queue pair %#x, but is in the ring of %#x", number, qp->number);
    if (units == 0 || units > SEGMENTS_MASK || blocks > r->blocks)
        return MALFORMED("its size is %u units, and the doorbell record covers %u blocks", units,
                         r->blocks);
    r->blocks = blocks;
    for (uint32_t n = 1; n < blocks; n++)
        copy_block(qp, at + n, r->bytes + n * MLX5_SEND_WQE_BB);

    if (control.fm_ce_se & ~(MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_SOLICITED | FENCE_MODE))
        return MALFORMED("unknown flags in %#x", control.fm_ce_se);
    r->signalled = control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE;
    r->solicited = control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
    r->fenced = control.fm_ce_se & WAITING_FENCES;
    r->imm = control.imm;
    int status = decode_opcode(qp, r, head >> 24);
    if (status || r->operation == OP_NOTHING)
        return status;
    return decode_segments(qp, r, &(struct reader){r->bytes + SEGMENT, r->bytes + units * SEGMENT});
}
