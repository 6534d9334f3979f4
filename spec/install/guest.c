/* A program that owns MPI, and makes two jobs of its four ranks. Each rank prints one line.
 *
 *     guest single|multiple [stall]
 */
#include <dirent.h> /* these two have DT_ names of their own */
#include <dtlua.h>
#include <elf.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#define REQUIRE(condition)                                                                \
    do {                                                                                  \
        if (!(condition)) {                                                               \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, dt_last_error()); \
            return 1;                                                                     \
        }                                                                                 \
    } while (0)

static int refuses(dt_status status, const char *reason) {
    return status == DT_ERROR_ARGUMENT && strstr(dt_last_error(), reason);
}

static int add_up(int rank) {
    double term = 1 << rank;
    double sum = 0;
    const dt_mesh *mesh;
    dt_handle piece;
    dt_handle terms;
    REQUIRE(dt_mesh_create(1, (int32_t[]){-1}, NULL, NULL, "cpu", &mesh) == DT_OK);
    REQUIRE(dt_from_host(&term, DT_FLOAT64, 0, NULL, "cpu", &piece) == DT_OK);
    REQUIRE(dt_from_local(piece, mesh, &(dt_placement){.kind = DT_PARTIAL}, NULL, &terms) == DT_OK);
    REQUIRE(dt_to_host(terms, &sum, sizeof sum) == DT_OK);
    printf("%d is %d of %d, with the sum %g\n", rank, dt_rank(), dt_world_size(), sum);
    return 0;
}

/* The other rank of the job is held in the program's own barrier. */
static int wait_in_vain(int rank) {
    if (dt_rank() == 0) {
        REQUIRE(dt_barrier(NULL) == DT_ERROR_TIMEOUT);
        printf("%d gave up\n", rank);
        fflush(stdout);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    REQUIRE(dt_finalize() != DT_OK);
    return 0;
}

int main(int argc, char **argv) {
    int level = strcmp(argv[1], "single") == 0 ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
    int rank;
    MPI_Comm team;
    REQUIRE(strcmp(dt_version(), DT_VERSION) == 0);
    REQUIRE(refuses(dt_init_mpi(0), "MPI is not running"));
    MPI_Init_thread(NULL, NULL, level, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &team);
    REQUIRE(refuses(dt_init_mpi(MPI_Comm_c2f(MPI_COMM_NULL)), "names no communicator"));
    REQUIRE(refuses(dt_init_mpi(12345), "names no communicator"));
    REQUIRE(dt_init_mpi(MPI_Comm_c2f(team)) == DT_OK);
    REQUIRE(refuses(dt_init_mpi(MPI_Comm_c2f(team)), "once"));
    MPI_Comm_free(&team);
    if (argc > 2 ? wait_in_vain(rank) : add_up(rank)) {
        return 1;
    }
    MPI_Finalize(); /* with no dt_finalize */
    REQUIRE(refuses(dt_barrier(NULL), "left the job"));
    return 0;
}
