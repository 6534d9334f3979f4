/* The four reshards as plain MPI collectives, into buffers that are made beforehand. */
#include "native.h"

#include <mpi.h>
#include <string.h>

static Reshard reshard;
static float *input;
static float *packed;
static MPI_Datatype columns = MPI_DATATYPE_NULL;

/* One rank's half of the columns of a piece. The other rank's half begins where its first row ends.
 */
static void describe_columns(void) {
    int half = (int)reshard.side / 2;
    MPI_Datatype rows;
    if (columns != MPI_DATATYPE_NULL) {
        MPI_Type_free(&columns);
    }
    MPI_Type_vector(half, half, 2 * half, MPI_FLOAT, &rows);
    MPI_Type_create_resized(rows, 0, half * (MPI_Aint)sizeof(float), &columns);
    MPI_Type_commit(&columns);
    MPI_Type_free(&rows);
}

/* Either MPI packs the columns, or a loop does. */
static void all_to_all(bool by_datatype) {
    size_t half = reshard.side / 2;
    int block = (int)(half * half);
    if (by_datatype) {
        MPI_Alltoall(input, 1, columns, reshard.output, block, MPI_FLOAT, MPI_COMM_WORLD);
        return;
    }
    for (size_t row = 0; row < half; row++) {
        const float *source = input + row * reshard.side;
        memcpy(packed + row * half, source, half * sizeof(float));
        memcpy(packed + block + row * half, source + half, half * sizeof(float));
    }
    MPI_Alltoall(packed, block, MPI_FLOAT, reshard.output, block, MPI_FLOAT, MPI_COMM_WORLD);
}

static void run(int way) {
    int sent = (int)reshard.input_count;
    int kept = (int)reshard.output_count;
    switch (reshard.kind) {
    case ALL_GATHER:
        MPI_Allgather(input, sent, MPI_FLOAT, reshard.output, sent, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case ALL_REDUCE:
        MPI_Allreduce(input, reshard.output, kept, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(input, reshard.output, kept, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case ALL_TO_ALL:
        all_to_all(way == 1);
        break;
    }
}

static bool take_result(void) {
    return take_output(&reshard);
}

Work prepare_mpi(const char *name) {
    reshard = parse_reshard(name);
    input = allocate(reshard.input_count);
    fill_input(&reshard, input);
    if (reshard.kind != ALL_TO_ALL) {
        return (Work){1, run, take_result, 1};
    }
    packed = allocate(reshard.input_count);
    describe_columns();
    return (Work){2, run, take_result, 1};
}
