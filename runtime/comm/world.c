/* The job's MPI communicator, and the few collectives that run on it and not on links. */
#include "comm/world_mpi.h"

dt_job dt_world = {0, 1};
dt_job_setup dt_setup = {.cores = 1};

static MPI_Comm world = MPI_COMM_NULL;

dt_status dt_mpi(int code) {
    if (code == MPI_SUCCESS) {
        return DT_OK;
    }
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, text, &length);
    return dt_fail(DT_ERROR_TRANSPORT, "MPI failed: %s", text);
}

dt_status dt_world_open(MPI_Comm given, MPI_Comm *result) {
    DT_TRY(dt_mpi(MPI_Comm_dup(given, &world)));
    *result = world;
    DT_TRY(dt_mpi(MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN)));
    DT_TRY(dt_mpi(MPI_Comm_rank(world, &dt_world.rank)));
    return dt_mpi(MPI_Comm_size(world, &dt_world.size));
}

dt_status dt_world_close(void) {
    return dt_mpi(MPI_Comm_free(&world));
}

bool dt_world_is_open(void) {
    return world != MPI_COMM_NULL;
}

dt_status dt_comm_find_least(int *number) {
    return world == MPI_COMM_NULL
               ? DT_OK
               : dt_mpi(MPI_Allreduce(MPI_IN_PLACE, number, 1, MPI_INT, MPI_MIN, world));
}

dt_status dt_comm_swap_words(const uint64_t *mine, uint64_t *theirs, bool *done) {
    static MPI_Request request = MPI_REQUEST_NULL;
    int finished = 1;
    if (world != MPI_COMM_NULL) {
        if (request == MPI_REQUEST_NULL) {
            DT_TRY(dt_mpi(
                MPI_Ialltoall(mine, 1, MPI_UINT64_T, theirs, 1, MPI_UINT64_T, world, &request)));
        }
        DT_TRY(dt_mpi(MPI_Test(&request, &finished, MPI_STATUS_IGNORE)));
    }
    *done = finished;
    return DT_OK;
}

dt_status dt_comm_open_thread_channel(MPI_Comm *channel) {
    *channel = MPI_COMM_NULL;
    if (dt_world.size == 1) {
        return DT_OK;
    }
    int level;
    DT_TRY(dt_mpi(MPI_Query_thread(&level)));
    DT_TRY(dt_comm_find_least(&level));
    return level < MPI_THREAD_MULTIPLE ? DT_OK : dt_mpi(MPI_Comm_dup(world, channel));
}
