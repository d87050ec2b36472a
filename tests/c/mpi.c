/* An MPI job that checks its messages, and that the libucp behind them is rucx. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define CHECK(condition) ((condition) ? 0 : (fprintf(stderr, "mpi.c:%d: %s\n", __LINE__, #condition), MPI_Abort(MPI_COMM_WORLD, 1)))

enum { MOST = 1 << 17 };
static int rank, ranks, left, right;
static long out[MOST], in[MOST];

static long word(int owner, int index) { return (long)owner << 32 | (index + 1); }

/* Whether `in` holds every `step`th word of that rank. Clears it. */
static int holds(int owner, int count, int step)
{
    int good = 1;
    for (int i = 0; i < count; i++) good &= in[i] == word(owner, i * step);
    memset(in, 0, sizeof in);
    return good;
}

static void rucx_is_loaded(void)
{
    void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
    CHECK(library);
    const char *(*version)(void) = dlsym(library, "ucp_get_version_string");
    CHECK(version && strstr(version(), "rucx"));
}

static void messages_go_round(int count)
{
    MPI_Datatype every_other;
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    int received;

    MPI_Sendrecv(out, count, MPI_LONG, right, 1, in, MOST, MPI_LONG, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_LONG, &received);
    CHECK(status.MPI_SOURCE == left && received == count && holds(left, count, 1));

    MPI_Type_vector(count / 2, 1, 2, MPI_LONG, &every_other);
    MPI_Type_commit(&every_other);
    MPI_Issend(out, 1, every_other, right, 2, MPI_COMM_WORLD, &request);
    MPI_Mprobe(left, 2, MPI_COMM_WORLD, &message, &status);
    MPI_Mrecv(in, MOST, MPI_LONG, &message, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Type_free(&every_other);
    CHECK(holds(left, count / 2, 2));
}

/* Sends from and receives into memory whose pages change, which a registration cache must notice. */
static void messages_follow_remapped_memory(void)
{
    enum { COUNT = 8192, BYTES = 2 * COUNT * sizeof(long), RIGHTS = PROT_READ | PROT_WRITE, PRIVATE = MAP_PRIVATE | MAP_ANONYMOUS };
    long *at = mmap(NULL, BYTES, RIGHTS, PRIVATE, -1, 0);
    /* Open MPI does not announce the last, so only userfaultfd tells of it. */
    for (int round = 0; round < (getenv("UCX_MEM_EVENTS") ? 5 : 6); round++) {
        if (round == 2) CHECK(munmap(at, BYTES) == 0 && mmap(at, BYTES, RIGHTS, PRIVATE, -1, 0) == at);
        if (round == 3) CHECK(madvise(at, BYTES, MADV_DONTNEED) == 0);
        if (round == 4) CHECK(mmap(at, BYTES, RIGHTS, PRIVATE | MAP_FIXED, -1, 0) == at);
        if (round == 5) CHECK(mremap(mmap(NULL, BYTES, RIGHTS, PRIVATE, -1, 0), BYTES, BYTES, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at);
        for (int i = 0; i < COUNT; i++) at[i] = word(rank + 100 * round, i);
        MPI_Sendrecv(at, COUNT, MPI_LONG, right, 3, at + COUNT, COUNT, MPI_LONG, left, 3, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        memcpy(in, at + COUNT, BYTES / 2);
        CHECK(holds(left + 100 * round, COUNT, 1) || !fprintf(stderr, "stale bytes in round %d\n", round));
    }
}

static void a_window_takes_puts_gets_and_atomics(void)
{
    long *memory = calloc(MOST + 1, sizeof(long)), one = 1, ticket, tickets;
    MPI_Win window;
    MPI_Win_create(memory, (MOST + 1) * sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Put(out, MOST, MPI_LONG, right, 1, MOST, MPI_LONG, window);
    MPI_Win_flush(right, window);
    MPI_Get(in, MOST, MPI_LONG, right, 1, MOST, MPI_LONG, window);
    MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
    MPI_Win_unlock_all(window);
    MPI_Allreduce(&ticket, &tickets, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    CHECK(holds(rank, MOST, 1) && memory[MOST] == word(left, MOST - 1) && tickets == ranks * (ranks - 1) / 2);
    MPI_Win_free(&window);
    free(memory);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    left = (rank + ranks - 1) % ranks;
    right = (rank + 1) % ranks;
    for (int i = 0; i < MOST; i++) out[i] = word(rank, i);
    rucx_is_loaded();
    for (int count = 0; count <= MOST; count = 16 * count + 2) messages_go_round(count);
    messages_go_round(MOST);
    messages_follow_remapped_memory();
    a_window_takes_puts_gets_and_atomics();
    MPI_Finalize();
    if (!rank) printf("%d MPI ranks passed on rucx\n", ranks);
    return 0;
}
