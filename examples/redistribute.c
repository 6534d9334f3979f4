/* dtlua inside a program that owns MPI. Each rank holds some rows of a matrix in its own array,
 * and ends with some columns. The job is a communicator of the program's choice: here the even
 * ranks form one, and the odd ranks stay out.
 *
 *     cc redistribute.c $(pkg-config --cflags --libs dtlua ompi-c) -o redistribute
 *     mpirun -n 4 ./redistribute
 */
#include <dtlua.h>
#include <mpi.h>
#include <stdio.h>

enum {
    ROWS_EACH = 2,
    COLUMNS = 6
};

static void check(dt_status status) {
    if (status != DT_OK) {
        fprintf(stderr, "dtlua: %s\n", dt_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void print_piece(dt_handle piece) {
    dt_info info;
    void *data;
    int64_t stride[2];
    check(dt_get_info(piece, &info));
    check(dt_to_pointer(piece, &data, stride));
    printf("rank %d of %d has columns:", dt_rank(), dt_world_size());
    for (int64_t column = 0; column < info.shape[1]; column++) {
        for (int64_t row = 0; row < info.shape[0]; row++) {
            printf("%s%g", row ? " " : " [", ((float *)data)[row * stride[0] + column * stride[1]]);
        }
        printf("]");
    }
    printf("\n");
}

static void rows_to_columns(MPI_Comm team) {
    check(dt_init_mpi(MPI_Comm_c2f(team)));

    float mine[ROWS_EACH][COLUMNS];
    for (int row = 0; row < ROWS_EACH; row++) {
        for (int column = 0; column < COLUMNS; column++) {
            mine[row][column] = (float)(10 * (dt_rank() * ROWS_EACH + row) + column);
        }
    }
    const int32_t size = dt_world_size();
    const int64_t shape[] = {ROWS_EACH, COLUMNS};
    const dt_external memory = {.data = mine, .dtype = DT_FLOAT32, .ndim = 2, .shape = shape};
    const dt_placement by_rows = {.kind = DT_SHARD, .dim = 0};
    const dt_placement by_columns = {.kind = DT_SHARD, .dim = 1};

    const dt_mesh *mesh;
    dt_handle rows;
    dt_handle matrix;
    dt_handle moved;
    dt_handle columns;
    check(dt_mesh_create(1, &size, NULL, NULL, "cpu", &mesh));
    check(dt_from_pointer(&memory, &rows));
    check(dt_from_local(rows, mesh, &by_rows, NULL, &matrix));
    check(dt_redistribute(matrix, mesh, &by_columns, &moved));
    check(dt_to_local(moved, &columns));
    print_piece(columns);

    check(dt_free(columns));
    check(dt_free(moved));
    check(dt_free(matrix));
    check(dt_free(rows));
    check(dt_finalize());
}

int main(int argc, char **argv) {
    int level;
    int rank;
    MPI_Comm team;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2 == 0 ? 0 : MPI_UNDEFINED, rank, &team);
    if (team != MPI_COMM_NULL) {
        rows_to_columns(team);
        MPI_Comm_free(&team);
    }
    MPI_Finalize();
    return 0;
}
