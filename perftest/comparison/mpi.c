/* mpi ping_pong|stream|all_reduce MILLISECONDS SIZE...
 *
 * Times two MPI ranks, and prints "SIZE NANOSECONDS" for each size: half a round trip, a
 * message's share of a stream that is acknowledged after every window, or one sum of doubles. */
#define _GNU_SOURCE
#include "timing.h"

#include <mpi.h>

enum { WINDOW = 32 };

static int rank, size;
static char *outgoing, *incoming;

static long agree(long count)
{
    MPI_Bcast(&count, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return count;
}

static void pass(int from, int len)
{
    if (rank == from)
        MPI_Send(outgoing, len, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
    else
        MPI_Recv(incoming, len, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void ping_pong(long count)
{
    while (count-- > 0) {
        pass(0, size);
        pass(1, size);
    }
}

static void stream(long count)
{
    MPI_Request requests[WINDOW];
    while (count-- > 0) {
        for (int i = 0; i < WINDOW; i++) {
            if (rank == 0)
                MPI_Isend(outgoing, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
            else
                MPI_Irecv(incoming, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
        pass(1, 0);
    }
}

static void all_reduce(long count)
{
    while (count-- > 0)
        MPI_Allreduce(MPI_IN_PLACE, outgoing, size / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    check_library();
    for (int i = 3; i < argc; i++) {
        int streams = strcmp(argv[1], "stream") == 0, reduces = strcmp(argv[1], "all_reduce") == 0;
        size = atoi(argv[i]);
        outgoing = malloc(size);
        incoming = malloc(size);
        if (outgoing == NULL || incoming == NULL)
            MPI_Abort(MPI_COMM_WORLD, 1);
        memset(outgoing, 1, size);
        double each = time_each(streams ? stream : reduces ? all_reduce : ping_pong, agree, atof(argv[2]));
        if (rank == 0)
            printf("%d %.2f\n", size, each / (streams ? WINDOW : reduces ? 1 : 2));
        free(outgoing);
        free(incoming);
    }
    return MPI_Finalize();
}
