/* Times a loop that two processes run together, for about as long as asked. */
#ifndef TIMING_H
#define TIMING_H

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static inline double now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

/* Nanoseconds per iteration of `run`. `agree` gives both sides the first side's number, and
 * returns once both have called it. The shorter runs before the last are the warm-up. */
static inline double time_each(void (*run)(long), long (*agree)(long), double milliseconds)
{
    double budget = milliseconds * 1e6;
    run(agree(1));
    /* A short run that was interrupted looks long enough, so the last run must be meant as such. */
    for (long count = 1, meant = 0;;) {
        double start = now_ns();
        run(count);
        double took = now_ns() - start;
        long next = took < budget / 16 ? count * 4 : count * budget / took + 1;
        next = agree(meant && took >= budget / 2 ? 0 : next);
        if (next == 0)
            return took / count;
        count = next;
        meant = took >= budget / 16;
    }
}

/* Exits unless the libucp in this process is the file that EXPECTED_LIBUCP names: a comparison
 * of one library with itself looks plausible. */
static inline void check_library(void)
{
    const char *expected = getenv("EXPECTED_LIBUCP");
    void *library = dlopen("libucp.so.0", RTLD_LAZY | RTLD_NOLOAD);
    Dl_info found = {0};
    if (expected == NULL)
        return;
    if (library != NULL)
        dladdr(dlsym(library, "ucp_worker_progress"), &found);
    char *actual = found.dli_fname ? realpath(found.dli_fname, NULL) : NULL;
    if (actual == NULL || strcmp(actual, expected) != 0) {
        fprintf(stderr, "wanted %s, but %s is loaded\n", expected, actual ? actual : "no libucp");
        exit(1);
    }
    free(actual);
}

#endif
