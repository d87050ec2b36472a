/* mpi single|multiple MILLISECONDS PATTERN/SIZE...
 *
 * Times two MPI ranks at that thread level, and prints "PATTERN/SIZE NANOSECONDS" for each argument.
 * Bytes that never change would stay in both CPUs' caches, so a sender stamps each cache line anew
 * and its receiver checks it. docs/tools.md says what each pattern's time covers. */
#define _GNU_SOURCE
#include "timing.h"

#include <mpi.h>

enum { LINE = 64, BURST = 32, SIDES = 6, BUSY_NS = 2000000 };
enum { DATA_TAG, ACK_TAG, UNSENT_TAG, FIRST_SIDE_TAG };

static int rank, other, size;
static const char *row;
static char *outgoing, *incoming;
/* Both ranks count the steps of a row, so each knows what the other has stamped. */
static long step;

static void fail(const char *why)
{
    fprintf(stderr, "mpi: %s: %s\n", row, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static char *zeroed(size_t len)
{
    void *bytes = NULL;
    if (posix_memalign(&bytes, 4096, len) != 0)
        fail("there is no memory for its buffers");
    return memset(bytes, 0, len);
}

/* The nth message of a buffer. */
static char *part(char *buffer, int n) { return buffer + (size_t)n * size; }

static char *stamp(char *message, long mark)
{
    for (char *line = message, *end = message + size; line < end; line += LINE)
        *(long *)line = mark;
    return message;
}

static void inspect(const char *message, long mark)
{
    long wrong = 0;
    for (const char *line = message, *end = message + size; line < end; line += LINE)
        wrong |= *(const long *)line ^ mark;
    if (wrong)
        fail("what arrived is not what was sent");
}

static long agree(long count)
{
    MPI_Bcast(&count, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return count;
}

/* Messages */

static void send_one(void) { MPI_Send(stamp(outgoing, step), size, MPI_BYTE, other, DATA_TAG, MPI_COMM_WORLD); }

static void receive_one(void)
{
    MPI_Recv(incoming, size, MPI_BYTE, other, DATA_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    inspect(incoming, step);
}

static void receive_probed(void)
{
    MPI_Message found;
    MPI_Status status;
    int len;
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, &status);
    MPI_Get_count(&status, MPI_BYTE, &len);
    MPI_Mrecv(incoming, len, MPI_BYTE, &found, MPI_STATUS_IGNORE);
    inspect(incoming, step);
}

static void round_trip(void (*receive)(void))
{
    if (rank == 0)
        send_one();
    receive();
    if (rank == 1)
        send_one();
}

static void ping_pong(void) { round_trip(receive_one); }
static void probe(void) { round_trip(receive_probed); }

static MPI_Request standing;

static void post_wildcard(void) { MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, UNSENT_TAG, MPI_COMM_WORLD, &standing); }

static void cancel_wildcard(void)
{
    MPI_Cancel(&standing);
    MPI_Wait(&standing, MPI_STATUS_IGNORE);
}

static void send_burst(void)
{
    MPI_Request sends[BURST];
    for (int n = 0; n < BURST; n++)
        MPI_Isend(stamp(part(outgoing, n), step + n), size, MPI_BYTE, other, DATA_TAG, MPI_COMM_WORLD, &sends[n]);
    MPI_Waitall(BURST, sends, MPI_STATUSES_IGNORE);
    MPI_Recv(NULL, 0, MPI_BYTE, other, ACK_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void receive_burst(void)
{
    MPI_Request receives[BURST];
    for (int n = 0; n < BURST; n++)
        MPI_Irecv(part(incoming, n), size, MPI_BYTE, other, DATA_TAG, MPI_COMM_WORLD, &receives[n]);
    MPI_Waitall(BURST, receives, MPI_STATUSES_IGNORE);
    for (int n = 0; n < BURST; n++)
        inspect(part(incoming, n), step + n);
    MPI_Send(NULL, 0, MPI_BYTE, other, ACK_TAG, MPI_COMM_WORLD);
}

static void stream(void) { (rank == 0 ? send_burst : receive_burst)(); }

/* The receives are shuffled, so that most messages match neither the oldest nor the newest. */
static void halo(void)
{
    static const int posting_order[SIDES] = {3, 5, 1, 4, 0, 2};
    MPI_Request requests[2 * SIDES], *next = requests;
    for (int i = 0; i < SIDES; i++) {
        int side = posting_order[i];
        MPI_Irecv(part(incoming, side), size, MPI_BYTE, other, FIRST_SIDE_TAG + side, MPI_COMM_WORLD, next++);
    }
    for (int side = 0; side < SIDES; side++) {
        char *edge = stamp(part(outgoing, side), step + side);
        MPI_Isend(edge, size, MPI_BYTE, other, FIRST_SIDE_TAG + side, MPI_COMM_WORLD, next++);
    }
    MPI_Waitall(2 * SIDES, requests, MPI_STATUSES_IGNORE);
    for (int side = 0; side < SIDES; side++)
        inspect(part(incoming, side), step + side);
}

static MPI_Datatype even_lines;

static void make_type(void)
{
    MPI_Type_create_hvector(size / LINE, LINE, 2 * LINE, MPI_BYTE, &even_lines);
    MPI_Type_commit(&even_lines);
}

static void free_type(void) { MPI_Type_free(&even_lines); }

static void strided(void)
{
    size_t extent = size / LINE * 2 * LINE;
    long wrong = 0;
    for (size_t at = 0; at < extent; at += 2 * LINE)
        *(long *)(outgoing + at) = step;
    MPI_Sendrecv(outgoing, 1, even_lines, other, DATA_TAG, incoming, 1, even_lines, other, DATA_TAG, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (size_t at = 0; at < extent; at += 2 * LINE)
        wrong |= *(long *)(incoming + at) ^ step;
    if (wrong)
        fail("a line is missing or out of place");
}

/* Collectives */

static void allreduce(void)
{
    MPI_Allreduce(stamp(outgoing, step + rank), incoming, size / sizeof(long), MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    inspect(incoming, 2 * step + 1);
}

static void alltoall(void)
{
    for (int to = 0; to < 2; to++)
        stamp(part(outgoing, to), step + rank);
    MPI_Alltoall(outgoing, size, MPI_BYTE, incoming, size, MPI_BYTE, MPI_COMM_WORLD);
    for (int from = 0; from < 2; from++)
        inspect(part(incoming, from), step + from);
}

/* What ucp's example all_reduce does, which writes its data only by summing. */
static void sum_in_place(void)
{
    MPI_Allreduce(MPI_IN_PLACE, outgoing, size / sizeof(double), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

/* Windows */

static MPI_Win window;

static void allocate_window(void)
{
    void *base;
    MPI_Win_allocate(size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    MPI_Win_lock_all(0, window);
}

static void create_window(void)
{
    MPI_Win_create(part(incoming, 1), size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
}

static void free_window(void)
{
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
}

/* Rank 1 goes straight on to `agree`, and so polls. */
static void write_and_read_back(void)
{
    if (rank == 1)
        return;
    MPI_Put(stamp(outgoing, step), size, MPI_BYTE, other, 0, size, MPI_BYTE, window);
    MPI_Win_flush(other, window);
    MPI_Get(incoming, size, MPI_BYTE, other, 0, size, MPI_BYTE, window);
    MPI_Win_flush_local(other, window);
    inspect(incoming, step);
}

/* A peer that computes. Only what rank 0 waits for counts, not the computation. */

static double waited_ns;

static void stay_outside_mpi(void)
{
    double start = now_ns();
    while (now_ns() - start < BUSY_NS)
        continue;
}

static void send_and_stay_outside(void)
{
    MPI_Request send;
    MPI_Isend(outgoing, size, MPI_BYTE, other, DATA_TAG, MPI_COMM_WORLD, &send);
    stay_outside_mpi();
    MPI_Wait(&send, MPI_STATUS_IGNORE);
}

static void side_by_side(void (*waiter)(void), void (*busy)(void))
{
    MPI_Barrier(MPI_COMM_WORLD);
    double start = now_ns();
    (rank == 0 ? waiter : busy)();
    waited_ns += now_ns() - start;
}

static void busy_sender(void)
{
    if (rank == 1)
        stamp(outgoing, step);
    side_by_side(receive_one, send_and_stay_outside);
}

static void busy_target(void) { side_by_side(write_and_read_back, stay_outside_mpi); }

static const struct pattern {
    const char *name;
    void (*take_step)(void);
    int parts;   /* how many messages each buffer holds */
    int figures; /* how many of the printed times one step takes */
    void (*begin)(void), (*end)(void);
} patterns[] = {
    {"ping_pong", ping_pong, 1, 2},
    {"wildcard", ping_pong, 1, 2, post_wildcard, cancel_wildcard},
    {"probe", probe, 1, 2},
    {"stream", stream, BURST, BURST},
    {"halo", halo, SIDES, 1},
    {"strided", strided, 2, 1, make_type, free_type},
    {"allreduce", allreduce, 1, 1},
    {"alltoall", alltoall, 2, 1},
    {"sum_in_place", sum_in_place, 1, 1},
    {"win_allocate", write_and_read_back, 1, 1, allocate_window, free_window},
    {"win_create", write_and_read_back, 2, 1, create_window, free_window},
    {"busy_sender", busy_sender, 1, 1},
    {"busy_target", busy_target, 2, 1, create_window, free_window},
    {NULL},
}, *pattern;

static long last_count;

static void take_steps(long count)
{
    waited_ns = 0;
    for (last_count = count; count > 0; count--, step++)
        pattern->take_step();
    /* Unless it includes the busy rank's last step, one step looks short and four look long, for ever. */
    if (waited_ns > 0)
        MPI_Barrier(MPI_COMM_WORLD);
}

static double time_row(double milliseconds)
{
    char name[32];
    if (sscanf(row, "%31[a-z_]/%d", name, &size) != 2 || size <= 0 || size % sizeof(long) != 0)
        fail("expected PATTERN/SIZE, in whole words");
    for (pattern = patterns; pattern->name != NULL && strcmp(pattern->name, name) != 0;)
        pattern++;
    if (pattern->name == NULL)
        fail("there is no such pattern");

    step = 1;
    outgoing = zeroed((size_t)pattern->parts * size);
    incoming = zeroed((size_t)pattern->parts * size);
    if (pattern->begin)
        pattern->begin();
    double each = time_each(take_steps, agree, milliseconds);
    /* Few steps of a busy peer fit the time. They get twice as long, after as long again to settle. */
    if (agree(waited_ns > 0)) {
        take_steps(2 * last_count);
        take_steps(last_count);
        each = waited_ns / last_count;
    }
    agree(0);
    if (pattern->end)
        pattern->end();
    free(outgoing);
    free(incoming);
    return each / pattern->figures;
}

int main(int argc, char **argv)
{
    int wanted = argc > 1 && strcmp(argv[1], "multiple") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, given;
    MPI_Init_thread(&argc, &argv, wanted, &given);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    other = 1 - rank;
    row = argv[1];
    if (given < wanted)
        fail("this MPI lacks that thread level");
    check_library();
    for (int i = 3; i < argc; i++) {
        row = argv[i];
        double nanoseconds = time_row(atof(argv[2]));
        if (rank == 0)
            printf("%s %.2f\n", row, nanoseconds);
    }
    return MPI_Finalize();
}
