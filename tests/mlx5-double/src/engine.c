/* Decides when the NIC works. Its thread looks for doorbells, less and less often while nothing
 * happens, and other processes wake it when they deliver. A thread about to wait helps out. */
#include "objects.h"
#include <linux/futex.h>
#include <sys/syscall.h>

enum {
    SHORTEST_NAP = 50 * MICROSECOND,
    HELPED_NAP = 300 * MICROSECOND,
    LONGEST_NAP = 4 * MILLISECOND,
    WORTH_SPINNING = 10 * MICROSECOND,
    LONGEST_RUN = 100 * MICROSECOND,
    INSPECTION_PERIOD = 20 * MILLISECOND,
};

uint64_t activity;
static uint64_t activity_seen, last_active, last_helped, last_inspected, wakes_at;

uint64_t now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * (uint64_t)SECOND + time.tv_nsec;
}

/* Takes in what initiators have done to this process. */
static void collect(void)
{
    receives_collect();
    if (self->attention && atomic_exchange(&self->attention, false)) {
        qps_notice_faults();
        receives_recover();
    }
}

/* After this, all that was posted has been seen. None of it need have been done. */
void engine_catch_up(void)
{
    if (self) {
        doorbells_listen();
        collect();
    }
}

static void inspect(uint64_t now)
{
    uint64_t elapsed = now - last_inspected;
    if (elapsed < INSPECTION_PERIOD)
        return;
    last_inspected = now;
    /* A longer gap means that the process did not run, and so could not ring. */
    doorbells_inspect(MIN(elapsed, 2 * INSPECTION_PERIOD));
    receives_inspect();
}

/* Works until nothing is due very soon, and returns when the next thing will be. */
static uint64_t run(void)
{
    uint64_t start = now_ns(), now = start, due;
    engine_catch_up();
    do {
        due = requests_advance(now);
        collect();
        now = now_ns();
    } while (due <= now + WORTH_SPINNING && now - start < LONGEST_RUN);
    cqs_notify();
    inspect(now);
    if (activity != activity_seen)
        last_active = now;
    activity_seen = activity;
    return due;
}

/* For a caller that may have given the thread work, or its first context to watch. */
void engine_nudge(void)
{
    if (self && (activity != activity_seen || wakes_at == NEVER))
        process_wake(self);
}

/* Returns whether anything happened. */
bool engine_help(void)
{
    if (!self || !try_lock())
        return false;
    int error = errno, cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    uint64_t before = activity_seen, due = run();
    bool happened = activity != before;
    last_helped = now_ns();
    if (due < wakes_at && wakes_at - due > HELPED_NAP)
        process_wake(self);
    unlock();
    pthread_setcancelstate(cancellation, NULL);
    errno = error;
    return happened;
}

static uint64_t next_look(uint64_t now)
{
    uint64_t least = now - last_helped < HELPED_NAP ? HELPED_NAP : SHORTEST_NAP;
    return LIST_EMPTY(&contexts) ? NEVER
                                 : now + MIN(MAX((now - last_active) / 8, least), LONGEST_NAP);
}

_Noreturn void engine_serve(void)
{
    for (;;) {
        lock();
        uint64_t due = run(), now = now_ns(), look = next_look(now);
        /* It always sleeps a little, or a command might never get the lock. */
        uint64_t until = wakes_at = MAX(MIN(due, look), now + WORTH_SPINNING);
        self->sleep = ASLEEP;
        unlock();
        struct timespec time = {until / SECOND, until % SECOND};
        if (!self->inbox && !self->attention)
            syscall(SYS_futex, &self->sleep, FUTEX_WAIT_BITSET, ASLEEP,
                    until == NEVER ? NULL : &time, NULL, FUTEX_BITSET_MATCH_ANY);
        self->sleep = AWAKE;
    }
}
