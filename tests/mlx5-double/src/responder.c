/* The target's side of the NIC. It runs in the initiator's process, so the target's CPU takes no
 * part and a stopped target still answers. */
#include "objects.h"

struct visit {
    struct transfer *transfer;
    struct process *process;
    struct target *target;
    struct target_attr attr;
    uint32_t number, index;
    uint64_t gate;
    struct receive *receive; /* once claimed, kept across a revoked copy */
};

static void call_attention(struct visit *v)
{
    v->process->attention = true;
    process_wake(v->process, ASLEEP);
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
    struct qp *qp = v->transfer->qp;
    const struct target_attr *peer = &v->attr;
    if (peer->kind != KIND_RC || peer->port != qp->target->attr.peer_port ||
        peer->peer_number != ibv_of(qp)->qp_num || peer->peer_port != qp->target->attr.port)
        return ANSWER_GONE;
    if (peer->psn != qp->attr.sq_psn)
        return reject(IBV_WC_RETRY_EXC_ERR, "sq_psn %u is not the peer's rq_psn %u",
                      qp->attr.sq_psn, peer->psn);
    unsigned mtu = peer->mtu < qp->attr.path_mtu ? peer->mtu : qp->attr.path_mtu;
    if (peer->mtu != qp->attr.path_mtu && v->transfer->length > 128u << mtu)
        return fault(v, FAULT_REQUEST,
                     reject(IBV_WC_REM_INV_REQ_ERR, "the two ends disagree on the path MTU"));
    if (fetches(v->transfer->request) && qp->attr.max_rd_atomic > peer->rd_atomic)
        return fault(v, FAULT_REQUEST,
                     reject(IBV_WC_REM_INV_REQ_ERR,
                            "max_rd_atomic %u is above the peer's max_dest_rd_atomic %u",
                            qp->attr.max_rd_atomic, peer->rd_atomic));
    return IBV_WC_SUCCESS;
}

static int reach(struct visit *v)
{
    const struct request *r = v->transfer->request;
    if (!process_alive(v->process))
        return ANSWER_GONE;
    uint64_t gate = v->target->gate;
    v->attr = v->target->attr;
    atomic_thread_fence(memory_order_acquire);
    if (v->target->number != v->number || (v->receive && gate != v->gate))
        return ANSWER_GONE;
    if (v->target->gate != gate)
        return ANSWER_AGAIN;
    v->gate = gate;
    if ((gate & PHASE_BITS) != OPEN)
        return (gate & PHASE_BITS) == NOT_READY ? ANSWER_NOT_READY : ANSWER_GONE;
    if (!r->ah)
        return check_connection(v);
    if (v->attr.kind != KIND_DCT || v->attr.port != r->ah->port)
        return ANSWER_GONE;
    if (v->attr.dc_key != r->dc_key)
        return reject(IBV_WC_REM_ACCESS_ERR, "wrong access key for DCT %#x", v->number);
    return IBV_WC_SUCCESS;
}

static int check_access(struct visit *v, uint64_t *address)
{
    const struct request *r = v->transfer->request;
    uint64_t length = v->transfer->length;
    unsigned right = r->operation == OP_WRITE  ? IBV_ACCESS_REMOTE_WRITE
                     : r->operation == OP_READ ? IBV_ACCESS_REMOTE_READ
                                               : IBV_ACCESS_REMOTE_ATOMIC;
    if (!(v->attr.access & right))
        return fault(v, FAULT_ACCESS,
                     reject(IBV_WC_REM_ACCESS_ERR, "queue pair %#x lacks access flag %#x",
                            v->number, right));
    if (r->raw && !(settings.masked_widths & r->width))
        return fault(v, FAULT_REQUEST,
                     decline(IBV_WC_REM_INV_REQ_ERR,
                             "this device has no masked atomics of %u bytes", r->width));
    /* An empty transfer has no key to check. */
    const char *reason =
        length ? region_resolve(v->process, r->rkey ^ RKEY_BIT, v->attr.pd, right, address, length)
               : NULL;
    if (reason)
        return fault(v, FAULT_ACCESS,
                     reject(IBV_WC_REM_ACCESS_ERR, "rkey %#x, %lu bytes at %#lx: %s", r->rkey,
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
        skip -= skip < piece->iov_len ? skip : piece->iov_len;
    }
    return count;
}

static int scatter(struct visit *v, struct ring *ring)
{
    struct receive *receive = v->receive;
    uint64_t length = v->transfer->length, done = 0, room = 0;
    for (int i = 0; i < receive->num_sge; i++)
        room += receive->sge[i].length;
    if (length > room) {
        receive->status = IBV_WC_LOC_LEN_ERR;
        return reject(IBV_WC_REM_INV_REQ_ERR, "a send of %lu bytes met a receive of %lu", length,
                      room);
    }
    for (int i = 0; i < receive->num_sge && done < length; i++) {
        struct ibv_sge sge = receive->sge[i];
        uint64_t address = sge.addr, part = sge.length < length - done ? sge.length : length - done;
        const char *reason = part ? region_resolve(v->process, sge.lkey, ring->pd,
                                                   IBV_ACCESS_LOCAL_WRITE, &address, sge.length)
                                  : NULL;
        if (reason)
            return reject(IBV_WC_REM_OP_ERR, "the receive's lkey %#x, %u bytes at %#lx: %s",
                          sge.lkey, sge.length, sge.addr, reason);
        struct iovec local[MAX_SGE];
        enum copy copy =
            visit_copy(TO_TARGET, local, local_tail(v->transfer, done, local), address, part);
        if (copy != COPIED)
            return answer_for(copy);
        done += part;
    }
    return IBV_WC_SUCCESS;
}

static int carry_out(struct visit *v)
{
    struct transfer *t = v->transfer;
    const struct request *r = t->request;
    uint64_t address = r->remote;
    int answer = reach(v);
    if (!answer && r->operation != OP_SEND)
        answer = check_access(v, &address);
    if (answer || t->check_only)
        return answer;
    if (r->width)
        return answer_for(atomic_apply(r, v->attr.port % DEVICES, address, t->local[0].iov_base));

    struct ring *ring = v->attr.ring ? arena_at(v->process, v->attr.ring) : NULL;
    if ((r->operation == OP_SEND || r->with_imm) && !v->receive) {
        v->receive = ring ? ring_claim(v->process, ring) : NULL;
        if (!v->receive) {
            if (ring) {
                ring->starved = true;
                call_attention(v);
            }
            t->rnr_timer = v->attr.rnr_timer;
            return ANSWER_RNR;
        }
        v->receive->status = IBV_WC_LOC_PROT_ERR; /* until the copy is done */
    }
    if (r->operation == OP_SEND)
        return scatter(v, ring);
    return answer_for(visit_copy(r->operation == OP_READ ? FROM_TARGET : TO_TARGET, t->local,
                                 t->count, address, t->length));
}

static void deliver(struct visit *v, int answer)
{
    const struct request *r = v->transfer->request;
    struct receive *receive = v->receive;
    if (answer <= 0)
        receive->status = answer ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS;
    receive->gate = v->gate;
    receive->qp_index = v->index;
    receive->source = ibv_of(v->transfer->qp)->qp_num;
    receive->length = v->transfer->length;
    receive->opcode = r->operation == OP_SEND ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
    receive->with_imm = r->with_imm;
    receive->imm = r->imm;
    receive->solicited = !!(r->flags & IBV_SEND_SOLICITED);
    ring_deliver(v->process, receive);
    if (answer > 0)
        fault(v, FAULT_RECEIVE, answer);
}

int respond(struct transfer *t)
{
    struct visit v = {.transfer = t,
                      .number = t->request->ah ? t->request->dct : t->qp->attr.dest_qp_num};
    if (t->request->ah && v.number == 0)
        return reject(IBV_WC_RETRY_EXC_ERR,
                      "DCT number 0; qp_num is the number only once the DCT is in RTR");
    v.process = directory_find(v.number, &v.index);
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
