/* Times plain MPI and the hardware's floors, with the method and the output of dtlua_side.lua.
 *
 *     mpirun -n RANKS bench-native mpi|floor SECONDS WORK...
 *     mpirun -n RANKS bench-native start
 */
#include "native.h"

#include <cblas.h>
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    SAMPLES = 5,
    TRIALS = 3,
    MOST_BLOCKS = 128,
    HUGE_PAGE = 2 << 20
};

int rank;
int ranks;

static void *blocks[MOST_BLOCKS];
static int block_count;

void fail(const char *work, const char *problem) {
    fprintf(stderr, "bench-native: %s %s\n", work, problem);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

float *allocate(size_t count) {
    size_t bytes = (count * sizeof(float) + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    void *block = block_count < MOST_BLOCKS ? aligned_alloc(HUGE_PAGE, bytes) : NULL;
    if (!block) {
        fail("a work", "needs too much memory");
    }
    blocks[block_count++] = block;
    madvise(block, bytes, MADV_HUGEPAGE);
    return memset(block, 0, bytes);
}

static void free_blocks(void) {
    while (block_count > 0) {
        free(blocks[--block_count]);
    }
}

static double slowest(double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
}

static double time_batch(const Work *work, int way, long count) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < count; i++) {
        work->run(way);
    }
    return slowest(MPI_Wtime() - start);
}

static int fastest_way(const Work *work, long count) {
    int best = 0;
    double best_seconds = INFINITY;
    for (int trial = 0; work->ways > 1 && trial < TRIALS * work->ways; trial++) {
        double seconds = time_batch(work, trial % work->ways, count);
        if (seconds < best_seconds) {
            best = trial % work->ways;
            best_seconds = seconds;
        }
    }
    return best;
}

static void measure(const char *name, Work work, double seconds) {
    for (int way = 0; way < work.ways; way++) {
        work.run(way);
        if (!work.take_result()) {
            fail(name, "gave a wrong result");
        }
    }
    long count = 1;
    while (time_batch(&work, 0, count) < seconds / SAMPLES) {
        count *= 2;
    }
    int way = fastest_way(&work, (count + 7) / 8);
    for (int sample = 0; sample < SAMPLES; sample++) {
        double per_call = time_batch(&work, way, count) / (double)count;
        if (rank == 0) {
            printf("sample %s %.9g\n", name, per_call * work.scale);
        }
    }
}

static Work prepare_floor(const char *name) {
    if (strstr(name, "copy:") == name) {
        return prepare_copy(name);
    }
    if (strstr(name, "read:") == name) {
        return prepare_read(name);
    }
    return strstr(name, "products:") == name ? prepare_products(name) : prepare_exchange(name);
}

static void report_versions(void) {
    char mpi[MPI_MAX_LIBRARY_VERSION_STRING];
    char version[64];
    int length;
    MPI_Get_library_version(mpi, &length);
    if (rank == 0 && sscanf(mpi, "Open MPI v%63[^, ]", version) == 1) {
        printf("version Open_MPI %s\n", version);
    }
    if (rank == 0 && sscanf(openblas_get_config(), "OpenBLAS %63s", version) == 1) {
        printf("version OpenBLAS %s\n", version);
    }
}

/* The twin of dtlua_start.lua. */
static void report_start(void) {
    if (slowest(rank) != ranks - 1) {
        fail("start", "gave a wrong result");
    }
    char line[256];
    double kibibytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status)) {
        sscanf(line, "VmRSS: %lf", &kibibytes);
    }
    if (status) {
        fclose(status);
    }
    printf("sample memory %.0f\n", kibibytes * 1024);
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    report_versions();
    if (count == 2 && strcmp(words[1], "start") == 0) {
        report_start();
    }
    for (int i = 3; i < count; i++) {
        Work work = strcmp(words[1], "mpi") == 0 ? prepare_mpi(words[i]) : prepare_floor(words[i]);
        measure(words[i], work, atof(words[2]));
        free_blocks();
    }
    MPI_Finalize();
    return 0;
}
