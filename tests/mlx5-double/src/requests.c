/* The initiator's side of the NIC: carries out requests, late, and completes them in order.
 *
 * A request is issued one delay after its doorbell is heard, and retired one delay later. Sends and
 * writes move their bytes at issue, reads and atomics only at retirement, so a send or write
 * without a fence overtakes them. Each try reads the ring anew, as a NIC that retransmits does. */
#include "objects.h"

enum { SOON = 100 * MICROSECOND, RETRY_FOR_EVER = 7 };

static TAILQ_HEAD(, qp) busy = TAILQ_HEAD_INITIALIZER(busy);

static struct progress *progress_at(struct qp *qp, uint32_t block)
{
    return &qp->progress[block % qp->layout.sq_wqe_count];
}

static void count_request(const struct qp *qp, const struct request *r)
{
    counts.requests++;
    counts.rc_requests += qp->kind == KIND_RC;
    counts.dc_requests += qp->kind == KIND_DCI;
    counts.ud_requests += qp->kind == KIND_UD;
    counts.sends += r->operation == OP_SEND;
    counts.writes += r->operation == OP_WRITE;
    counts.reads += r->operation == OP_READ;
    counts.atomics += r->operation > OP_READ;
    counts.signalled += r->signalled;
    counts.inlined += r->inlined;
    counts.fenced += r->fenced;
    counts.raw_masked += r->masked;
    counts.bytes[qp->port.index] += r->length;
    if (r->operation != OP_NOTHING) {
        counts.last_traffic_class = r->path.traffic_class;
        counts.last_pkey = qp->pkey;
    }
}

static enum ibv_wc_status injected_failure(const struct qp *qp, const struct request *r)
{
    bool fail = settings.fail_nth && --settings.fail_nth == 0;
    if (qp->kind == KIND_DCI && settings.fail_dct && settings.fail_dct == r->destination) {
        settings.fail_dct = 0;
        fail = true;
    }
    counts.injected += fail;
    return fail ? settings.fail_status : IBV_WC_SUCCESS;
}

/* Takes in the blocks that a doorbell has announced. */
void requests_accept(struct qp *qp, uint32_t blocks)
{
    uint64_t due = now_ns() + settings.delay_us * MICROSECOND;
    uint32_t at = qp->posted;
    qp->posted += blocks;
    for (struct request r; at != qp->posted; at += r.blocks) {
        enum ibv_wc_status status = request_decode(qp, at, &r);
        if (!status && qp->state != IBV_QPS_RTS && qp->state != IBV_QPS_ERR)
            status = reject(IBV_WC_LOC_QP_OP_ERR,
                            "post to queue pair %#x, which has not reached RTS", qp->number);
        *progress_at(qp, at) = (struct progress){.due = due,
                                                 .blocks = r.blocks,
                                                 .opcode = r.opcode,
                                                 .status = status ?: injected_failure(qp, &r),
                                                 .fetches = fetches(&r),
                                                 .fenced = r.fenced,
                                                 .signalled = r.signalled};
        count_request(qp, &r);
    }
    requests_schedule(qp);
}

/* Linux lets results into the completions of a queue pair that signals everything, or asks. */
static bool result_is_scattered(const struct qp *qp, const struct request *r)
{
    uint32_t flags = qp->layout.flags;
    return fetches(r) && r->signalled && r->length && r->length <= qp->send_cq->stride / 2 &&
           flags & MLX5_QP_FLAG_SCATTER_CQE &&
           (qp->signal_all || flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE);
}

static int gather(struct transfer *t)
{
    const struct request *r = &t->request;
    const struct qp *qp = t->qp;
    uint64_t most = qp->kind != KIND_UD ? qp->object.context->hardware.max_msg_sz
                    : qp->port.roce     ? 1024
                                        : 4096;
    t->count = 0;
    t->length = r->length;
    for (const struct piece *piece = r->pieces; piece < r->pieces + r->count; piece++) {
        uint64_t address = piece->address;
        const char *fault = piece->inlined ? NULL
                                           : region_resolve(self, piece->lkey, qp->pd->handle,
                                                            fetches(r) ? IBV_ACCESS_LOCAL_WRITE : 0,
                                                            &address, piece->length);
        if (fault)
            return reject(IBV_WC_LOC_PROT_ERR, "lkey %#x, %u bytes at %#lx: %s", piece->lkey,
                          piece->length, piece->address, fault);
        t->local[t->count++] = (struct iovec){(void *)address, piece->length};
    }
    if (t->length > most)
        return reject(IBV_WC_LOC_LEN_ERR, "a message of %lu bytes; max_msg_sz or the MTU is %lu",
                      t->length, most);
    if (r->width && (t->count != 1 || t->length != r->width))
        return reject(IBV_WC_LOC_LEN_ERR, "an atomic needs one local buffer of exactly %u bytes",
                      r->width);
    if (fetches(r) && !qp->attr.max_rd_atomic)
        return reject(IBV_WC_LOC_QP_OP_ERR, "a read or atomic with max_rd_atomic 0");
    t->scattered = result_is_scattered(qp, r);
    if (t->scattered) {
        t->local[0] = (struct iovec){t->result, t->length};
        t->count = 1;
    }
    return IBV_WC_SUCCESS;
}

static uint64_t rnr_delay(unsigned code)
{
    code = code ? code : 32;
    return (uint64_t)(code % 2 && code > 1 ? 15 : 10) * MICROSECOND << code / 2;
}

/* Sets the request's status, or returns false having set the time of the next try. */
static bool attempt(struct transfer *t, uint32_t at, bool check_only, uint64_t now)
{
    struct qp *qp = t->qp;
    struct progress *p = progress_at(qp, at);
    t->check_only = check_only;
    t->receipt.owner = NULL;
    int answer = request_decode(qp, at, &t->request);
    if (!answer && t->request.operation != OP_NOTHING)
        answer = gather(t) ?: respond(t);

    if (answer == ANSWER_RNR) {
        counts.rnr_naks++;
        p->silent_since = 0;
        if (p->rnr_naks++ < qp->attr.rnr_retry || qp->attr.rnr_retry == RETRY_FOR_EVER) {
            /* Long waits back off, to spare the CPU that the receiver needs. */
            p->due = now + rnr_delay(t->rnr_timer) +
                     MIN((uint64_t)p->rnr_naks / 8 * SOON, 5 * MILLISECOND);
            return false;
        }
        answer = IBV_WC_RNR_RETRY_EXC_ERR;
    } else if (answer < 0) {
        uint64_t patience = (4096ull << qp->attr.timeout) * (qp->attr.retry_cnt + 1);
        if (answer == ANSWER_GONE)
            patience = MIN(patience, settings.retry_ms * MILLISECOND);
        if (!p->silent_since)
            p->silent_since = now;
        uint64_t waited = now - p->silent_since;
        if (waited < patience || qp->attr.timeout == 0) {
            p->due = now + MIN(SOON + waited / 2, 20 * MILLISECOND);
            return false;
        }
        answer = IBV_WC_RETRY_EXC_ERR;
    }
    p->silent_since = 0;
    p->status = answer;
    p->receipt = t->receipt;
    p->issued_at = now;
    return true;
}

/* A NIC completes a receive as it acknowledges the send. Ours needs the receiver's process for
 * that, so the send waits for it, unless it is stopped or dead. */
static bool acknowledged(struct progress *p, uint64_t now)
{
    struct process *owner = p->receipt.owner;
    uint64_t waited = now - p->issued_at;
    if (!owner || ring_collected(p->receipt) || !process_alive(owner) ||
        (waited > 2 * SOON && !thread_runs(owner->tid)))
        return true;
    p->due = now + MIN(SOON / 4 + waited / 2, MILLISECOND);
    return false;
}

static struct progress *next_to_issue(struct qp *qp)
{
    if (qp->issued == qp->posted || qp->halted)
        return NULL;
    struct progress *p = progress_at(qp, qp->issued);
    bool waits = p->fenced || (p->fetches && qp->fetches >= qp->attr.max_rd_atomic);
    return qp->fetches && waits ? NULL : p;
}

static struct progress *next_to_retire(struct qp *qp)
{
    uint32_t end = qp->state == IBV_QPS_ERR ? qp->posted : qp->issued;
    return qp->retired != end ? progress_at(qp, qp->retired) : NULL;
}

/* `t` is the try that has just fetched, if the request is one that does. */
static void retire(struct qp *qp, const struct progress *p, const struct transfer *t)
{
    uint32_t at = qp->retired;
    qp->retired += p->blocks;
    if (p->status == IBV_WC_SUCCESS && !p->signalled)
        return;
    struct completion completion = {.entry.sop_drop_qpn = htobe32((uint32_t)p->opcode << 24)};
    if (p->status == IBV_WC_SUCCESS && p->fetches) {
        completion.entry.byte_cnt = htobe32(t->length);
        if (t->scattered)
            completion_scatter(&completion, t->result, t->length, true);
    }
    qp->reported = qp->retired;
    cq_push(qp->send_cq, qp, &completion, MLX5_CQE_REQ, at, p->status);
}

/* Does what is due, and returns when the next thing will be. */
static uint64_t advance(struct qp *qp, uint64_t now)
{
    struct transfer t;
    struct progress *p;
    t.qp = qp;
    while ((p = next_to_issue(qp)) && p->due <= now &&
           (p->status || attempt(&t, qp->issued, p->fetches, now))) {
        p->due = now + settings.delay_us * MICROSECOND;
        qp->issued += p->blocks;
        qp->fetches += p->fetches;
        qp->halted = p->status != IBV_WC_SUCCESS;
        activity++;
    }
    receives_collect();
    while ((p = next_to_retire(qp)) && (p->due <= now || qp->state == IBV_QPS_ERR)) {
        if (qp->state == IBV_QPS_ERR)
            p->status = IBV_WC_WR_FLUSH_ERR;
        else if (p->fetches ? !p->status && !attempt(&t, qp->retired, false, now)
                            : !acknowledged(p, now))
            break;
        else
            qp->fetches -= p->fetches;
        retire(qp, p, &t);
        if (p->status)
            qp_fail(qp);
    }
    if (qp->state == IBV_QPS_ERR)
        rq_flush(qp);
    struct progress *issue = next_to_issue(qp);
    return MIN(p ? p->due : NEVER, issue ? issue->due : NEVER);
}

static void set_busy(struct qp *qp, bool is_busy)
{
    if (is_busy && !qp->busy)
        TAILQ_INSERT_TAIL(&busy, qp, busy_link);
    if (!is_busy && qp->busy)
        TAILQ_REMOVE(&busy, qp, busy_link);
    qp->busy = is_busy;
}

void requests_schedule(struct qp *qp)
{
    qp->halted |= qp->state == IBV_QPS_ERR;
    activity++;
    set_busy(qp, true);
}

void requests_discard(struct qp *qp)
{
    qp->reported = qp->retired = qp->issued = qp->posted = qp->fetches = 0;
    qp->halted = qp->corrupt = false;
    set_busy(qp, false);
}

uint64_t requests_advance(uint64_t now)
{
    uint64_t due = NEVER;
    for (struct qp *qp = settings.hold ? NULL : TAILQ_FIRST(&busy), *later; qp; qp = later) {
        uint64_t its_due = advance(qp, now);
        due = MIN(due, its_due);
        later = TAILQ_NEXT(qp, busy_link);
        /* A receive has no doorbell, so a failed queue pair is watched for more to flush. */
        set_busy(qp, qp->retired != qp->posted || (qp->state == IBV_QPS_ERR && qp->rq.ring));
    }
    return due;
}

void requests_forget(void)
{
    TAILQ_INIT(&busy);
}
