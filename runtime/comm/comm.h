/* The job's ranks, and small agreements between them. */
#ifndef DT_COMM_COMM_H
#define DT_COMM_COMM_H

#include "layout/mesh.h"

/* Rank 0 of 1 until the job is joined. */
extern dt_job dt_world;

/* Joins the MPI job that started this process, if one did. */
dt_status dt_comm_start(void);

/* Meets the other ranks and leaves the job. After a failure it leaves without them. */
dt_status dt_comm_stop(void);

/* Ends every rank of the job. */
void dt_comm_abort(int status);

/* This rank's share of its host's cores. */
int dt_comm_cores(void);

/* This rank's number among those of its host. */
int dt_comm_host_position(void);

/* Replaces a number with the least of all ranks'. It cannot time out, so it is for the start only.
 */
dt_status dt_comm_find_least(int *number);

/* Gives every rank of a mesh (NULL for the whole job) the `bytes` of each, by position. With no
 * bytes it is a barrier. `what` is the signature: ranks that give different texts get an error.
 * Outside the mesh it does nothing. */
dt_status dt_comm_share(const dt_mesh *mesh, const char *what, const void *mine, size_t bytes,
                        void *all);

/* The same for the whole job, where all know that rank r gives sizes[r] bytes. */
dt_status dt_comm_share_uneven(const char *what, const void *mine, const size_t *sizes, void *all);

/* Monotonic. */
double dt_seconds(void);

#endif
