/* The job's ranks, and small agreements between them. */
#ifndef DT_COMM_COMM_H
#define DT_COMM_COMM_H

#include "layout/mesh.h"

/* Rank 0 of 1 until the job is joined. */
extern dt_job dt_world;

/* Whether the program's communicator, as MPI_Comm_c2f gives it, can be a job. */
dt_status dt_comm_check(int32_t communicator);

/* Joins that communicator or, if it is NULL, the MPI job that started this process, if one did. If
 * the program started MPI itself, its MPI_Finalize will first call `leave`. */
dt_status dt_comm_start(const int32_t *communicator, void (*leave)(void));

/* Meets the other ranks and leaves the job. After a failure it leaves without them. */
dt_status dt_comm_stop(void);

/* Ends every rank of the job. */
void dt_comm_abort(int status);

/* Ends this rank's heartbeat, which must not outlast MPI's library. dt_comm_stop does it too. */
void dt_watchdog_stop(void);

/* After a call has failed with `status`: adds to the error what the other ranks know, such as where
 * in the script each was. All that were waiting call this, each with its own `where`. `advice` is
 * shown if no other rank gives any. */
void dt_comm_explain(dt_status status, const char *where, const char *advice);

/* Makes the current or next wait of every rank fail. */
void dt_comm_raise_alarm(const char *text);

/* True for the first rank to ask, and for any that gets no answer. */
bool dt_comm_claim_last_word(void);

/* All ranks call this, after any failure or none. It drops every exchange that is not finished, and
 * makes communication work again. An interrupt does not end it. */
dt_status dt_comm_start_epoch(void);

/* While this is set, waits neither warn nor time out. */
extern bool dt_waits_are_patient;

/* Stands for the script's running line, which ranks then compare. 0 is not compared. */
extern uint64_t dt_call_site;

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
dt_status dt_comm_all_gather(const dt_mesh *mesh, const char *what, const void *mine, size_t bytes,
                             void *all);

/* The same for the whole job, where all know that rank r gives sizes[r] bytes. */
dt_status dt_comm_all_gather_uneven(const char *what, const void *mine, const size_t *sizes,
                                    void *all);

/* Monotonic. */
double dt_seconds(void);

#endif
