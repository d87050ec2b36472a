/* Access to another process's memory that can be taken back from a stopped process.
 *
 * A visitor announces itself, checks keys, then copies with process_vm_readv or _writev. The
 * remote iovec of that call lies in the fabric. Whoever must be sure that a stopped visitor will
 * not copy later (to deregister memory, or to take its atomic lock) sets the iovec's length to
 * zero: a thread never stops inside the call, so the copy is either complete or will be empty.
 * After an empty copy the visitor starts again from its checks. */
#include "objects.h"
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

_Static_assert(sizeof self->window == sizeof(struct iovec), "the window is an iovec");

void visit_begin(struct process *target)
{
    static _Thread_local uint32_t tid, tid_generation;
    if (!tid || tid_generation != generation) {
        tid = gettid();
        tid_generation = generation;
    }
    self->visitor_tid = tid;
    self->ticket++;
    self->revoked = false;
    self->visiting = slot_of(target) + 1;
}

void visit_end(void)
{
    self->visiting = 0;
}

enum copy visit_copy(enum direction direction, const struct iovec *local, int count,
                     uint64_t remote, size_t length)
{
    struct process *target = &fabric->processes[self->visiting - 1];
    if (length == 0)
        return COPIED;
    self->window.base = (void *)remote;
    self->window.length = length;
    if (self->revoked)
        return COPY_REVOKED;
    ssize_t done = (direction == TO_TARGET ? process_vm_writev : process_vm_readv)(
        target->tid, local, count, (struct iovec *)&self->window, 1, 0);
    if (done == (ssize_t)length)
        return COPIED;
    if (done == 0)
        return COPY_REVOKED;
    if ((done < 0 && errno == ESRCH) || !process_alive(target))
        return COPY_DEAD;
    if (done > 0 || errno == EFAULT)
        reject(EFAULT, "memory was unmapped or protected while still registered");
    else
        decline(errno, "cannot reach the memory of process %u: %s", target->tid, strerror(errno));
    return COPY_FAILED;
}

/* Reads a ring or a doorbell record, which stays mapped for as long as its queue exists. */
enum copy visit_peek(void *out, uint64_t remote, size_t length)
{
    if (self->visiting == slot_of(self) + 1) {
        memcpy(out, (void *)remote, length);
        atomic_thread_fence(memory_order_acquire);
        return COPIED;
    }
    return visit_copy(FROM_TARGET, &(struct iovec){out, length}, 1, remote, length);
}

/* Copies between this process's registered memory and `bytes`, which stands for the target. The
 * kernel does it, so that memory which has been unmapped gives a reason instead of a signal. */
bool own_copy(enum direction direction, const struct iovec *local, int count, void *bytes,
              size_t length)
{
    if (length == 0 ||
        (direction == TO_TARGET ? process_vm_writev : process_vm_readv)(
            self->tid, local, count, &(struct iovec){bytes, length}, 1, 0) == (ssize_t)length)
        return true;
    return !reject(EFAULT, "memory was unmapped or protected while still registered");
}

bool thread_runs(uint32_t tid)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/%u/task/%u/stat", tid, tid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return errno != ENOENT && errno != ESRCH;
    ssize_t length = read(fd, text, sizeof text - 1);
    close(fd);
    text[length > 0 ? length : 0] = 0;
    const char *name_end = strrchr(text, ')');
    return name_end && !strchr("TtZX", name_end[2]);
}

/* Returns true once that visit can copy no more, false if it is over. */
static bool visit_outwait(struct process *p, uint32_t ticket)
{
    for (unsigned round = 0; p->visiting && p->ticket == ticket; round++) {
        if (round < 8) {
            sched_yield();
            continue;
        }
        /* A dying thread may still be in its call; one that lingers has only inherited the id. */
        bool long_dead = round > 2000 && !process_alive(p);
        if (long_dead || !thread_runs(p->visitor_tid)) {
            p->revoked = true;
            p->window.length = 0;
            if (long_dead || !thread_runs(p->visitor_tid))
                return true;
        }
        usleep(50);
    }
    return false;
}

/* After this, no visitor acts on a key or gate that was withdrawn before it. Returns false if a
 * stopped one remains, which may still write to a receive queue in the fabric. */
bool visitors_expel(void)
{
    /* The dead stay "visiting" until their slot is taken; each is waited for only once. */
    static uint32_t buried[MAX_PROCESSES];
    bool all_gone = true;
    for (struct process *p = fabric->processes; p < fabric->processes + fabric->slots_used; p++) {
        if (p->visiting != slot_of(self) + 1)
            continue;
        uint32_t ticket = p->ticket;
        if (buried[slot_of(p)] == ticket && !process_alive(p))
            continue;
        bool frozen = visit_outwait(p, ticket);
        if (!process_alive(p))
            buried[slot_of(p)] = ticket;
        /* A visitor that has begun again may still hold the receive that it claimed. */
        else if (frozen || p->visiting == slot_of(self) + 1)
            all_gone = false;
    }
    return all_gone;
}

static uint64_t lock_token(void)
{
    return (uint64_t)(slot_of(self) + 1) << 32 | self->ticket;
}

/* The lock lasts for the present visit at most. */
void visit_lock(_Atomic uint64_t *word)
{
    uint64_t holder = 0;
    while (!atomic_compare_exchange_strong(word, &holder, lock_token()))
        if (holder)
            visit_outwait(&fabric->processes[(holder >> 32) - 1], (uint32_t)holder);
}

void visit_unlock(_Atomic uint64_t *word)
{
    uint64_t token = lock_token();
    atomic_compare_exchange_strong(word, &token, 0);
}
