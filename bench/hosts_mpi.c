/* The peer of hosts_work.lua: the same collectives as plain calls of MPI, printed the same way. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ROUNDS = 5
};

static int ranks;

static void all_reduce(float *in, float *out, int count) {
    MPI_Allreduce(in, out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_gather(float *in, float *out, int count) {
    MPI_Allgather(in, count / ranks, MPI_FLOAT, out, count / ranks, MPI_FLOAT, MPI_COMM_WORLD);
}

static void broadcast(float *in, float *out, int count) {
    (void)in;
    MPI_Bcast(out, count, MPI_FLOAT, 0, MPI_COMM_WORLD);
}

/* The best of the rounds. A round lasts until its slowest rank is done. */
static double seconds_of(void (*call)(float *, float *, int), int count, int calls) {
    float *in = malloc(2 * (size_t)count * sizeof *in);
    if (!in) {
        MPI_Abort(MPI_COMM_WORLD, 1);
        return 0;
    }
    for (int i = 0; i < 2 * count; i++) {
        in[i] = 1;
    }
    call(in, in + count, count);
    double best = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int i = 0; i < calls; i++) {
            call(in, in + count, count);
        }
        double seconds = (MPI_Wtime() - start) / calls;
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        best = seconds < best ? seconds : best;
    }
    free(in);
    return best;
}

/* The arguments are pairs of a size in bytes and the calls in a round. */
int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*call)(float *, float *, int);
    } collectives[] = {
        {"all-reduce", all_reduce}, {"all-gather", all_gather}, {"broadcast", broadcast}};
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int i = 1; i + 1 < argc; i += 2) {
        int bytes = (int)strtol(argv[i], NULL, 10);
        int calls = (int)strtol(argv[i + 1], NULL, 10);
        for (size_t j = 0; j < sizeof collectives / sizeof *collectives; j++) {
            double seconds = seconds_of(collectives[j].call, bytes / (int)sizeof(float), calls);
            if (rank == 0) {
                printf("%s %d %g\n", collectives[j].name, bytes, seconds);
            }
        }
    }
    return MPI_Finalize();
}
