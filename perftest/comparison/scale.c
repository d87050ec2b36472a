/* scale start
 * scale peers WORKERS MILLISECONDS
 * scale unexpected|posted MESSAGES
 *
 * Prints "NAME VALUE" for what a first worker, idle peers, or waiting messages cost. */
#include "peers.h"

#include <sys/resource.h>

enum { ENDPOINTS_PER_WORKER = 5 };

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static uint64_t word;

/* A line of /proc/self/smaps_rollup, in KiB. Rss counts a shared page in each process that maps
 * it, and Pss once in all. */
static double memory(const char *name)
{
    char text[4096] = "";
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    require(file && fread(text, 1, sizeof text - 1, file) > 0 && strstr(text, name), "read /proc");
    fclose(file);
    return atof(strstr(text, name) + strlen(name));
}

static double both_sides(const char *name)
{
    swap(worker, "", 1);
    double ours = memory(name);
    return ours + *(double *)swap(worker, &ours, sizeof ours);
}

static void report(const char *name, double value)
{
    if (first)
        printf("%s %.3f\n", name, value);
}

static long agree(long ours)
{
    long theirs = *(long *)swap(worker, &ours, sizeof ours);
    return first ? ours : theirs;
}

static void ping_pong(long count)
{
    for (long trip = 0; trip < 2 * count; trip++) {
        if (trip % 2 == !first)
            send_tag(worker, endpoint, &word, sizeof word, 0);
        else
            finish(worker, post_receive(worker, &word, sizeof word, 0));
    }
}

/* The first process reaches workers of the second, and sends one message on each endpoint. */
static void peers(ucp_context_h context, int count, double milliseconds)
{
    ucp_worker_h *idle = calloc(count, sizeof *idle);
    void **addresses = calloc(count, sizeof *addresses);
    require(idle && addresses, "allocate");
    for (int i = 0; i < count; i++) {
        size_t len = 1;
        const void *ours = first ? "" : (void *)address_of(idle[i] = new_worker(context), &len);
        size_t theirs = *(size_t *)swap(NULL, &len, sizeof len);
        require((addresses[i] = malloc(theirs)) != NULL, "allocate");
        memcpy(addresses[i], swap(NULL, ours, len), theirs);
    }
    double alone = time_each(ping_pong, agree, milliseconds) / 2;
    double resident = both_sides("Rss:"), distinct = both_sides("Pss:"), start = now_ns();
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < ENDPOINTS_PER_WORKER; j++) {
            if (first)
                send_tag(worker, new_endpoint(worker, addresses[i]), &word, sizeof word, 0);
            else
                finish(idle[i], post_receive(idle[i], &word, sizeof word, 0));
        }
        swap(first ? worker : idle[i], "", 1);
    }
    report("connect_ms", (now_ns() - start) / 1e6);
    resident = both_sides("Rss:") - resident;
    distinct = both_sides("Pss:") - distinct;
    double crowded = time_each(ping_pong, agree, milliseconds) / 2;
    report("resident_KiB", resident);
    report("resident_KiB_per_peer", resident / count);
    report("distinct_KiB_per_peer", distinct / count);
    report("latency_alone_ns", alone);
    report("latency_crowded_ns", crowded);
    report("latency_crowded/alone", crowded / alone);
}

/* Messages, or receives, with a tag each wait in the first process, and are matched last first. */
static void waiting(long count, int posted)
{
    ucs_status_ptr_t *receives = malloc(count * sizeof *receives);
    require(receives != NULL, "allocate");
    memset(receives, 1, count * sizeof *receives);
    double resident = both_sides("Rss:"), start = now_ns();
    for (long tag = 1; first && posted && tag <= count; tag++)
        receives[tag - 1] = post_receive(worker, &word, sizeof word, tag);
    for (long tag = 1; !first && !posted && tag <= count; tag++)
        send_tag(worker, endpoint, &word, sizeof word, tag);
    ping_pong(1);
    double took = now_ns() - start;
    report("resident_KiB", both_sides("Rss:") - resident);
    start = now_ns();
    for (long tag = count; tag > 0; tag--) {
        if (first)
            finish(worker, posted ? receives[tag - 1] : post_receive(worker, &word, sizeof word, tag));
        else if (posted)
            send_tag(worker, endpoint, &word, sizeof word, tag);
    }
    report("total_ms", (took + now_ns() - start) / 1e6);
}

int main(int argc, char **argv)
{
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
    if (argc == 2 && strcmp(argv[1], "start") == 0) {
        check_library();
        double resident = memory("Rss:"), start = now_ns();
        new_worker(new_context());
        report("time_ms", (now_ns() - start) / 1e6);
        report("resident_KiB", memory("Rss:") - resident);
        return 0;
    }
    require(argc > 2 && atol(argv[2]) > 0, "read the arguments");
    split();
    ucp_context_h context = new_context();
    worker = new_worker(context);
    endpoint = connect_to_other(worker);
    ping_pong(1);
    if (strcmp(argv[1], "peers") == 0 && argc == 4)
        peers(context, atoi(argv[2]), atof(argv[3]));
    else
        waiting(atol(argv[2]), strcmp(argv[1], "posted") == 0);
    leave(worker);
}
