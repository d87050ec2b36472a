/* The C library's ways to wait. A doorbell makes no call, so a thread that is about to wait for
 * the NIC does the NIC's work first. That only saves time: the engine thread would do it too. */
#include "files.h"

/* Whether the work has already taken as long as the sleep would. */
static bool help_instead(const struct timespec *sleep)
{
    if (!self || !sleep)
        return false;
    uint64_t start = now_ns();
    return engine_help() && sleep->tv_sec == 0 && (uint64_t)sleep->tv_nsec <= now_ns() - start;
}

EXPORT int sched_yield(void)
{
    return engine_help() ? 0 : next()->sched_yield();
}

EXPORT int nanosleep(const struct timespec *time, struct timespec *left)
{
    return help_instead(time) ? 0 : next()->nanosleep(time, left);
}

EXPORT int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time,
                           struct timespec *left)
{
    if (clock != CLOCK_MONOTONIC || flags != TIMER_ABSTIME || !time)
        return help_instead(time) && !flags ? 0 : next()->clock_nanosleep(clock, flags, time, left);
    bool over = engine_help() && time->tv_sec * (uint64_t)SECOND + time->tv_nsec <= now_ns();
    return over ? 0 : next()->clock_nanosleep(clock, flags, time, left);
}

EXPORT int usleep(useconds_t time)
{
    engine_help();
    return next()->usleep(time);
}

EXPORT int poll(struct pollfd *fds, nfds_t count, int timeout)
{
    engine_help();
    return next()->poll(fds, count, timeout);
}

EXPORT int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                 const sigset_t *signals)
{
    engine_help();
    return next()->ppoll(fds, count, timeout, signals);
}

EXPORT int epoll_wait(int fd, struct epoll_event *events, int count, int timeout)
{
    engine_help();
    return next()->epoll_wait(fd, events, count, timeout);
}

EXPORT int epoll_pwait(int fd, struct epoll_event *events, int count, int timeout,
                       const sigset_t *signals)
{
    engine_help();
    return next()->epoll_pwait(fd, events, count, timeout, signals);
}
