/* The initiator's side of the NIC: carries out posted requests, late, and completes them in order.
 *
 * A request is issued one delay after its post and retired one delay later. Sends and writes move
 * their bytes at issue, reads and atomics only at retirement, so a send or write without a fence
 * overtakes them. The work is done by whoever polls, and otherwise by the engine thread. */
#include "objects.h"
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MICROSECOND = 1000, MILLISECOND = 1000000, SECOND = 1000000000 };
enum { DOZE = 500 * MICROSECOND, SOON = 100 * MICROSECOND, RETRY_FOR_EVER = 7 };

static TAILQ_HEAD(, qp) busy = TAILQ_HEAD_INITIALIZER(busy);
static _Atomic uint64_t next_due = NEVER;
static bool lively; /* there was traffic since the engine thread last looked */

uint64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (uint64_t)SECOND + time.tv_nsec;
}

static uint64_t earlier(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static int gather(struct transfer *t)
{
    struct request *r = t->request;
    if (r->inline_length) {
        t->local[t->count++] = (struct iovec){r->sge, r->inline_length};
        t->length = r->inline_length;
    }
    for (struct ibv_sge *sge = r->sge; sge < r->sge + r->num_sge; sge++) {
        uint64_t address = sge->addr;
        const char *fault =
            region_resolve(self, sge->lkey, ibv_of(t->qp)->pd->handle,
                           fetches(r) ? IBV_ACCESS_LOCAL_WRITE : 0, &address, sge->length);
        if (fault)
            return reject(IBV_WC_LOC_PROT_ERR, "lkey %#x, %u bytes at %#lx: %s", sge->lkey,
                          sge->length, sge->addr, fault);
        t->local[t->count++] = (struct iovec){(void *)address, sge->length};
        t->length += sge->length;
    }
    if (t->length > settings.max_msg_sz)
        return reject(IBV_WC_LOC_LEN_ERR, "a message of %lu bytes; max_msg_sz is %lu", t->length,
                      settings.max_msg_sz);
    if (r->width && (t->count != 1 || t->length != r->width))
        return reject(IBV_WC_LOC_LEN_ERR, "an atomic needs one local buffer of exactly %u bytes",
                      r->width);
    if (fetches(r) && !t->qp->attr.max_rd_atomic)
        return reject(IBV_WC_LOC_QP_OP_ERR, "a read or atomic with max_rd_atomic 0");
    return IBV_WC_SUCCESS;
}

static uint64_t rnr_delay(unsigned code)
{
    code = code ? code : 32;
    return (uint64_t)(code % 2 && code > 1 ? 15 : 10) * MICROSECOND << code / 2;
}

/* Sets the request's status, or returns false having set the time of the next try. */
static bool attempt(struct qp *qp, struct request *r, bool check_only, uint64_t now)
{
    struct transfer t;
    t.qp = qp;
    t.request = r;
    t.count = t.length = 0;
    t.check_only = check_only;
    int answer = gather(&t);
    if (answer == IBV_WC_SUCCESS)
        answer = respond(&t);

    if (answer == ANSWER_RNR) {
        counts.rnr_naks++;
        r->silent_since = 0;
        if (r->rnr_naks++ < qp->attr.rnr_retry || qp->attr.rnr_retry == RETRY_FOR_EVER) {
            /* Long waits back off, to spare the CPU that the receiver needs. */
            r->due =
                now + rnr_delay(t.rnr_timer) + earlier(r->rnr_naks / 8 * SOON, 5 * MILLISECOND);
            return false;
        }
        answer = IBV_WC_RNR_RETRY_EXC_ERR;
    } else if (answer < 0) {
        uint64_t patience = (4096ull << qp->attr.timeout) * (qp->attr.retry_cnt + 1);
        if (answer == ANSWER_GONE)
            patience = earlier(patience, settings.retry_ms * MILLISECOND);
        if (!r->silent_since)
            r->silent_since = now;
        uint64_t waited = now - r->silent_since;
        if (waited < patience || qp->attr.timeout == 0) {
            r->due = now + earlier(SOON + waited / 2, 20 * MILLISECOND);
            return false;
        }
        answer = IBV_WC_RETRY_EXC_ERR;
    }
    r->status = answer;
    return true;
}

static struct request *next_to_issue(struct qp *qp)
{
    if (qp->issued == qp->posted || qp->halted)
        return NULL;
    struct request *r = request_at(qp, qp->issued);
    bool waits = r->flags & IBV_SEND_FENCE || (fetches(r) && qp->fetches >= qp->attr.max_rd_atomic);
    return qp->fetches && waits ? NULL : r;
}

static struct request *next_to_retire(struct qp *qp)
{
    return qp->retired < (qp->state == IBV_QPS_ERR ? qp->posted : qp->issued)
               ? request_at(qp, qp->retired)
               : NULL;
}

static void retire(struct qp *qp, struct request *r)
{
    static const enum ibv_wc_opcode opcodes[] = {IBV_WC_SEND, IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ,
                                                 IBV_WC_COMP_SWAP, IBV_WC_FETCH_ADD};
    qp->retired++;
    if (r->ah)
        r->ah->users--;
    if (r->status == IBV_WC_SUCCESS && !(r->flags & IBV_SEND_SIGNALED))
        return;
    struct ibv_wc wc = {.wr_id = r->wr_id,
                        .status = r->status,
                        .opcode = r->raw ? IBV_WC_DRIVER2 : opcodes[r->operation]};
    for (int i = 0; i < r->num_sge && fetches(r); i++)
        wc.byte_len += r->sge[i].length;
    cq_push(ibv_of(qp)->send_cq,
            (struct completion){.wc = wc, .qp = qp, .frees_up_to = qp->retired}, false);
}

/* Does what is due, and returns when the next thing will be. */
static uint64_t advance(struct qp *qp, uint64_t now)
{
    struct request *r;
    while ((r = next_to_issue(qp)) && r->due <= now &&
           (r->status || attempt(qp, r, fetches(r), now))) {
        r->due = now + settings.delay_us * MICROSECOND;
        qp->issued++;
        qp->fetches += fetches(r);
        qp->halted = r->status != IBV_WC_SUCCESS;
    }
    while ((r = next_to_retire(qp)) && (r->due <= now || qp->state == IBV_QPS_ERR)) {
        if (qp->state == IBV_QPS_ERR)
            r->status = IBV_WC_WR_FLUSH_ERR;
        else if (fetches(r) && !r->status && !attempt(qp, r, false, now))
            break;
        else
            qp->fetches -= fetches(r);
        retire(qp, r);
        if (r->status)
            qp_fail(qp);
    }
    struct request *issue = next_to_issue(qp);
    return earlier(r ? r->due : NEVER, issue ? issue->due : NEVER);
}

static void set_busy(struct qp *qp, bool is_busy)
{
    if (is_busy && !qp->busy)
        TAILQ_INSERT_TAIL(&busy, qp, busy_link);
    if (!is_busy && qp->busy)
        TAILQ_REMOVE(&busy, qp, busy_link);
    qp->busy = is_busy;
}

void engine_resume(void)
{
    next_due = earlier(next_due, now_ns() + settings.delay_us * MICROSECOND);
    process_wake(self, ASLEEP);
}

void engine_schedule(struct qp *qp)
{
    qp->halted |= qp->state == IBV_QPS_ERR;
    lively = true;
    set_busy(qp, true);
    engine_resume();
}

void engine_discard(struct qp *qp)
{
    for (; qp->retired < qp->posted; qp->retired++)
        if (request_at(qp, qp->retired)->ah)
            request_at(qp, qp->retired)->ah->users--;
    qp->freed = qp->issued = qp->posted;
    qp->fetches = 0;
    qp->halted = false;
    set_busy(qp, false);
}

void engine_forget(void)
{
    TAILQ_INIT(&busy);
    next_due = NEVER;
}

/* Needs no lock. */
bool engine_has_work(void)
{
    uint64_t due = next_due;
    return !self || self->inbox || self->attention || (due != NEVER && due <= now_ns());
}

/* Takes in what initiators have done to this process. */
void engine_collect(void)
{
    lively |= self->inbox != 0;
    receives_collect();
    if (self->attention && atomic_exchange(&self->attention, false)) {
        qps_notice_faults();
        receives_recover();
    }
}

void engine_run(void)
{
    engine_collect();
    uint64_t now = now_ns(), due = NEVER;
    if (next_due > now)
        return;
    for (struct qp *qp = settings.hold ? NULL : TAILQ_FIRST(&busy), *next; qp; qp = next) {
        due = earlier(due, advance(qp, now));
        next = TAILQ_NEXT(qp, busy_link);
        set_busy(qp, qp->retired != qp->posted);
    }
    next_due = due;
}

/* While there is traffic and nobody waits for an event, the thread dozes, and nobody pays for
 * waking it. Otherwise it sleeps until the next request is due, or for good. */
_Noreturn void engine_serve(void)
{
    for (;;) {
        lock();
        engine_run();
        uint64_t now = now_ns(), due = next_due;
        uint64_t wait = due == NEVER ? NEVER : due > now ? due - now : 0;
        bool dozing = lively && !armed_cqs;
        uint32_t mode = self->sleep = dozing || wait < SOON ? DOZING : ASLEEP;
        lively = false;
        unlock();
        if (dozing)
            wait = DOZE;
        struct timespec timeout = {wait / SECOND, wait % SECOND};
        if (mode == DOZING || (!self->inbox && !self->attention))
            syscall(SYS_futex, &self->sleep, FUTEX_WAIT, mode, wait == NEVER ? NULL : &timeout);
        self->sleep = AWAKE;
    }
}
