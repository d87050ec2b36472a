/* The target's side of the NIC. It runs in the initiator's process, so the target's CPU takes no
 * part and a stopped target still answers. */
#include "objects.h"

enum { GRH_BYTES = 40 };

struct visit {
    struct transfer *transfer;
    const struct request *request;
    struct process *process;
    struct target *target;
    struct target_attr attr;
    uint32_t index;
    uint64_t gate;
    struct ring *ring;
    struct receive *receive; /* once claimed, kept across a revoked copy */
    struct mlx5_wqe_data_seg entry[MAX_RECEIVE_BYTES / SEGMENT];
};

static void call_attention(struct visit *v)
{
    v->process->attention = true;
    if (v->process != self)
        process_wake(v->process);
}

/* A bad request fails an RC responder too, but never a DCT. */
static int fault(struct visit *v, enum phase phase, int status)
{
    uint64_t open = v->gate;
    if (v->attr.kind == KIND_RC &&
        atomic_compare_exchange_strong(&v->target->gate, &open, (open & ~PHASE_BITS) | phase))
        call_attention(v);
    return status;
}

static int check_connection(struct visit *v)
{
    const struct qp *qp = v->transfer->qp;
    const struct target_attr *peer = &v->attr;
    if (peer->psn != qp->attr.sq_psn)
        return reject(IBV_WC_RETRY_EXC_ERR, "sq_psn %u is not the peer's rq_psn %u",
                      qp->attr.sq_psn, peer->psn);
    if (peer->mtu != qp->attr.path_mtu &&
        v->transfer->length > 128u << MIN(peer->mtu, qp->attr.path_mtu))
        return fault(v, FAULT_REQUEST,
                     reject(IBV_WC_REM_INV_REQ_ERR, "the two ends disagree on the path MTU"));
    if (fetches(v->request) && qp->attr.max_rd_atomic > peer->rd_atomic)
        return fault(v, FAULT_REQUEST,
                     reject(IBV_WC_REM_INV_REQ_ERR,
                            "max_rd_atomic %u is above the peer's max_dest_rd_atomic %u",
                            qp->attr.max_rd_atomic, peer->rd_atomic));
    return IBV_WC_SUCCESS;
}

/* Whether the target takes the packets as its own, and its answers find their way back. */
static bool addressed(const struct visit *v)
{
    const struct qp *qp = v->transfer->qp;
    const struct request *r = v->request;
    const struct target_attr *peer = &v->attr;
    if (peer->kind != (qp->kind == KIND_DCI ? KIND_DCT : qp->kind) ||
        !path_leads(qp->port, &r->path, peer->port) || !same_partition(qp->pkey, peer->pkey))
        return false;
    if (qp->kind == KIND_UD)
        return r->key == peer->key;
    if (gid_is_v2(r->path.source_gid) != gid_is_v2(peer->path.source_gid))
        return false;
    return qp->kind == KIND_DCI ||
           (peer->peer_number == qp->number && path_leads(peer->port, &peer->path, qp->port));
}

static int reach(struct visit *v)
{
    if (!process_alive(v->process))
        return ANSWER_GONE;
    uint64_t gate = v->target->gate;
    v->attr = v->target->attr;
    atomic_thread_fence(memory_order_acquire);
    if (v->target->number != v->request->destination || (v->receive && gate != v->gate))
        return ANSWER_GONE;
    if (v->target->gate != gate)
        return ANSWER_AGAIN;
    v->gate = gate;
    if ((gate & PHASE_BITS) != OPEN)
        return (gate & PHASE_BITS) == NOT_READY ? ANSWER_SILENT : ANSWER_GONE;
    if (!addressed(v))
        return ANSWER_GONE;
    if (v->process->down >> v->attr.port.index & 1)
        return ANSWER_SILENT;
    if (v->attr.kind == KIND_DCT && v->attr.key != v->request->key)
        return refuse(IBV_WC_REM_ACCESS_ERR, "wrong access key for DCT %#x",
                      v->request->destination);
    return v->attr.kind == KIND_RC ? check_connection(v) : IBV_WC_SUCCESS;
}

/* A key may be withdrawn once its queue pair is gone. A visitor that was stopped in between has
 * seen a mixture of before and after, which is nobody's fault. */
static bool overtaken(void)
{
    return self->revoked;
}

static int check_access(struct visit *v, uint64_t *address)
{
    const struct request *r = v->request;
    uint64_t length = v->transfer->length;
    unsigned right = r->operation == OP_WRITE  ? IBV_ACCESS_REMOTE_WRITE
                     : r->operation == OP_READ ? IBV_ACCESS_REMOTE_READ
                                               : IBV_ACCESS_REMOTE_ATOMIC;
    if (!(v->attr.access & right))
        return fault(v, FAULT_ACCESS,
                     refuse(IBV_WC_REM_ACCESS_ERR, "queue pair %#x lacks access flag %#x",
                            r->destination, right));
    if (r->masked && !(settings.masked_widths & r->width))
        return fault(v, FAULT_REQUEST,
                     decline(IBV_WC_REM_INV_REQ_ERR,
                             "this device has no masked atomics of %u bytes", r->width));
    /* An empty transfer has no key to check. */
    const char *reason =
        length ? region_resolve(v->process, r->rkey ^ RKEY_BIT, v->attr.pd, right, address, length)
               : NULL;
    if (reason && overtaken())
        return ANSWER_AGAIN;
    if (reason)
        return fault(v, FAULT_ACCESS,
                     refuse(IBV_WC_REM_ACCESS_ERR, "rkey %#x, %lu bytes at %#lx: %s", r->rkey,
                            length, r->remote, reason));
    if (r->width && r->remote % r->width)
        return fault(v, FAULT_REQUEST,
                     reject(IBV_WC_REM_INV_REQ_ERR, "an atomic of %u bytes at %#lx is misaligned",
                            r->width, r->remote));
    return IBV_WC_SUCCESS;
}

static int answer_for(enum copy copy)
{
    static const int answers[] = {[COPIED] = IBV_WC_SUCCESS,
                                  [COPY_REVOKED] = ANSWER_AGAIN,
                                  [COPY_DEAD] = ANSWER_GONE,
                                  [COPY_FAILED] = IBV_WC_REM_OP_ERR};
    return answers[copy];
}

/* The local buffers from byte `skip` on. */
static int local_tail(const struct transfer *t, size_t skip, struct iovec *out)
{
    int count = 0;
    for (const struct iovec *piece = t->local; piece < t->local + t->count; piece++) {
        if (skip < piece->iov_len)
            out[count++] = (struct iovec){(char *)piece->iov_base + skip, piece->iov_len - skip};
        skip -= MIN(skip, piece->iov_len);
    }
    return count;
}

static uint64_t segment_length(const struct mlx5_wqe_data_seg *segment)
{
    return be32toh(segment->byte_count) ?: 1u << 31;
}

static int scatter(struct visit *v)
{
    const struct transfer *t = v->transfer;
    const struct mlx5_wqe_data_seg *first = v->entry + v->ring->linked, *end = first;
    uint64_t done = 0, room = 0;
    while (end < v->entry + v->ring->stride / SEGMENT && be32toh(end->lkey) != MLX5_INVALID_LKEY)
        room += segment_length(end++);
    if (t->length > room) {
        v->receive->status = IBV_WC_LOC_LEN_ERR;
        return reject(IBV_WC_REM_INV_REQ_ERR, "a send of %lu bytes met a receive of %lu", t->length,
                      room);
    }
    bool in_completion = v->receive->scattered = v->attr.scatter && t->length <= v->attr.scatter;
    for (const struct mlx5_wqe_data_seg *segment = first; done < t->length; segment++) {
        uint64_t address = be64toh(segment->addr), length = segment_length(segment);
        uint64_t part = MIN(length, t->length - done);
        const char *reason = region_resolve(v->process, be32toh(segment->lkey), v->ring->pd,
                                            IBV_ACCESS_LOCAL_WRITE, &address, length);
        if (reason)
            return overtaken()
                       ? ANSWER_AGAIN
                       : reject(IBV_WC_REM_OP_ERR, "the receive's lkey %#x, %lu bytes at %#lx: %s",
                                be32toh(segment->lkey), length, address, reason);
        struct iovec local[COUNT_OF(t->local)];
        enum copy copy =
            in_completion ? COPIED
                          : visit_copy(TO_TARGET, local, local_tail(t, done, local), address, part);
        if (copy != COPIED)
            return answer_for(copy);
        done += part;
    }
    if (in_completion && !own_copy(TO_TARGET, t->local, t->count, v->receive->bytes, t->length))
        return IBV_WC_LOC_PROT_ERR;
    return IBV_WC_SUCCESS;
}

static int claim(struct visit *v)
{
    v->ring = v->attr.ring ? arena_at(v->process, v->attr.ring) : NULL;
    switch (v->ring ? ring_claim(v->ring, &v->receive, v->entry) : CLAIM_EMPTY) {
    case CLAIMED:
        v->receive->status = IBV_WC_LOC_PROT_ERR; /* until the copy is done */
        v->receive->scattered = false;
        return IBV_WC_SUCCESS;
    case CLAIM_INTERRUPTED: return overtaken() ? ANSWER_AGAIN : ANSWER_GONE;
    case CLAIM_CORRUPT:
        return reject(IBV_WC_REM_OP_ERR,
                      "the receive queue of %#x leads to an entry that is in use or does not exist",
                      v->request->destination);
    default:
        if (v->ring) {
            v->ring->starved = true;
            call_attention(v);
        }
        v->transfer->rnr_timer = v->attr.rnr_timer;
        return ANSWER_RNR;
    }
}

static int carry_out(struct visit *v)
{
    struct transfer *t = v->transfer;
    const struct request *r = v->request;
    uint64_t address = r->remote;
    int answer = reach(v);
    if (!answer && r->operation != OP_SEND)
        answer = check_access(v, &address);
    if (answer || t->check_only)
        return answer;
    if (r->width) {
        uint8_t reply[MAX_ATOMIC];
        answer = answer_for(atomic_apply(t, v->attr.port, address, reply));
        return answer || own_copy(FROM_TARGET, t->local, 1, reply, r->width) ? answer
                                                                             : IBV_WC_LOC_PROT_ERR;
    }
    if ((r->operation == OP_SEND || r->with_imm) && !v->receive && (answer = claim(v)))
        return answer;
    if (r->operation == OP_SEND)
        return scatter(v);
    return answer_for(visit_copy(r->operation == OP_READ ? FROM_TARGET : TO_TARGET, t->local,
                                 t->count, address, t->length));
}

/* The byte above the sender's number: whether there was a GRH, and the service level. On RoCE the
 * kind of packet stands in for that. */
static uint32_t packet_flags(const struct qp *qp, const struct path *path)
{
    enum { HAS_GRH = 0x10, OVER_UDP = 8, IPV6 = 1, IPV4 = 2 };
    if (!qp->port.roce)
        return (qp->kind == KIND_UD && path->global ? HAS_GRH : 0) | path->service_level;
    return (qp->kind == KIND_UD ? HAS_GRH : 0) |
           (gid_is_v2(path->source_gid) ? OVER_UDP | (gid_is_ipv4(path->source_gid) ? IPV4 : IPV6)
                                        : 0);
}

static void deliver(struct visit *v, int answer)
{
    const struct request *r = v->request;
    const struct qp *qp = v->transfer->qp;
    struct receive *receive = v->receive;
    if (answer < 0) {
        ring_return(v->ring, receive);
        return;
    }
    if (answer == IBV_WC_SUCCESS)
        receive->status = IBV_WC_SUCCESS;
    else
        receive->scattered = false;
    receive->ring = arena_offset(v->process, v->ring);
    receive->gate = v->gate;
    receive->qp_index = v->index;
    receive->source = packet_flags(qp, &r->path) << 24 | qp->number;
    receive->source_lid = port_lid(qp->port);
    receive->length = v->transfer->length;
    receive->opcode = r->operation == OP_WRITE ? MLX5_CQE_RESP_WR_IMM
                      : r->with_imm            ? MLX5_CQE_RESP_SEND_IMM
                                               : MLX5_CQE_RESP_SEND;
    receive->imm = r->with_imm ? r->imm : 0;
    receive->solicited = r->solicited;
    struct receipt receipt = ring_deliver(v->process, receive);
    if (qp->kind != KIND_UD)
        v->transfer->receipt = receipt;
    if (answer > 0)
        fault(v, FAULT_RECEIVE, answer);
}

static int transmit(struct transfer *t)
{
    struct visit v = {.transfer = t, .request = &t->request};
    if (settings.down >> t->qp->port.index & 1)
        return ANSWER_SILENT;
    v.process = directory_find(t->request.destination, &v.index);
    if (!v.process)
        return ANSWER_GONE;
    v.target = &tables_of(v.process)->targets[v.index];
    int answer;
    do {
        visit_begin(v.process);
        answer = carry_out(&v);
    } while (answer == ANSWER_AGAIN);
    if (v.receive)
        deliver(&v, answer);
    visit_end();
    return answer;
}

/* A datagram arrives behind room for a GRH, and its sender never learns what became of it. Of the
 * header only the addresses are filled in; IPv4's are its last eight bytes. */
static int transmit_datagram(struct transfer *t)
{
    const struct path *path = &t->request.path;
    struct ibv_grh header = {.sgid = gid_at(t->qp->port, path->source_gid), .dgid = path->gid};
    _Static_assert(sizeof header == GRH_BYTES, "the header's size");
    if (gid_is_ipv4(path->source_gid) && gid_is_v2(path->source_gid))
        memcpy(&header.dgid.raw[8], &header.sgid.raw[12], 4);
    memmove(t->local + 1, t->local, t->count++ * sizeof *t->local);
    t->local[0] = (struct iovec){&header, sizeof header};
    t->length += sizeof header;
    transmit(t);
    return IBV_WC_SUCCESS;
}

int respond(struct transfer *t)
{
    return t->qp->kind == KIND_UD ? transmit_datagram(t) : transmit(t);
}
