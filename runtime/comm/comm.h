/* Joining and leaving the job, and small agreements between its ranks.
 *
 * The files of comm/ call each other in one direction. From the bottom they are: world.c; hosts.c;
 * leaders.c, the links (messages.c, window.c), watchdog/ and postmortem.c; exchange.c; waiting.c;
 * signing.c; rounds.c; hierarchy.c; all_gather.c; deadline.c; communicators.c; job.c. */
#ifndef DT_COMM_COMM_H
#define DT_COMM_COMM_H

#include "comm/world.h"

/* Whether the program's communicator, as MPI_Comm_c2f gives it, can be a job. */
dt_status dt_comm_check(int32_t communicator);

/* Joins that communicator or, if it is NULL, the MPI job that started this process, if one did. If
 * the program started MPI itself, its MPI_Finalize will first call `leave`. */
dt_status dt_comm_start(const int32_t *communicator, void (*leave)(void));

/* Meets the other ranks and leaves the job. After a failure it leaves without them. */
dt_status dt_comm_stop(void);

/* Ends every rank of the job. */
void dt_comm_abort(int status);

/* All ranks call this, after any failure or none. It drops every exchange that is not finished, and
 * makes communication work again. An interrupt does not end it. */
dt_status dt_comm_start_epoch(void);

/* Gives every rank of a mesh (NULL for the whole job) the `bytes` of each, by position. With no
 * bytes it is a barrier. `what` is the signature: ranks that give different texts get an error.
 * Outside the mesh it does nothing. */
dt_status dt_comm_all_gather(const dt_mesh *mesh, const char *what, const void *mine, size_t bytes,
                             void *all);

/* Gives the mesh of all ranks that a chain of neighbours leads to, or NULL if this one is alone.
 * `neighbours` has a flag for each rank of the job, and each flagged rank must flag this one too.
 * With `complete`, all of them know that there is nobody else to find, so nothing is sent. */
dt_status dt_comm_find_group(const char *what, const char *neighbours, bool complete,
                             const dt_mesh **group);

/* The same for the whole job, where all know that rank r gives sizes[r] bytes. */
dt_status dt_comm_all_gather_uneven(const char *what, const void *mine, const size_t *sizes,
                                    void *all);

#endif
