/* The part of world.c that is for the files which call MPI themselves. */
#ifndef DT_COMM_WORLD_MPI_H
#define DT_COMM_WORLD_MPI_H

#include <mpi.h>

#include "comm/world.h"

/* Turns the result of an MPI call into a status. */
dt_status dt_mpi(int code);

/* Makes the ranks of `given` the job. *result is the job's own copy of that communicator. */
dt_status dt_world_open(MPI_Comm given, MPI_Comm *result);
dt_status dt_world_close(void);
bool dt_world_is_open(void);

/* Collective. A communicator of the job's ranks for another thread to use; MPI_COMM_NULL for a lone
 * rank, or if MPI allows no threads. */
dt_status dt_comm_open_thread_channel(MPI_Comm *channel);

/* Collective, once the hosts are known. See leaders.h. */
dt_status dt_leaders_open(MPI_Comm world);
void dt_leaders_close(void);

#endif
