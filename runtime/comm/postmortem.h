/* Gathering a record from every rank when the job fails or a signal ends it.
 *
 * The links may be broken by then, and the scripts may be anywhere. So each rank has a thread for
 * this, with an MPI communicator of its own. Rank 0 gathers the records, or another rank if rank 0
 * does not answer. It happens at most once. */
#ifndef DT_COMM_POSTMORTEM_H
#define DT_COMM_POSTMORTEM_H

#include "comm/world.h"

/* That thread calls these while the main one runs on. */
typedef struct dt_postmortem {
    /* Gives this rank's record in a new block, or NULL. */
    void *(*copy_record)(size_t *bytes);

    /* On the rank that gathers: called for every rank in order, with NULL if it did not answer. */
    void (*take_record)(int32_t rank, const void *record);
} dt_postmortem;

/* Collective. Afterwards SIGINT, SIGTERM and SIGHUP gather the records before they end the process,
 * unless the program handles or ignores them. */
dt_status dt_postmortem_start(const dt_postmortem *given);

/* For a rank that is about to end the job. Returns when the records have been taken. */
void dt_postmortem_run(void);

/* Ends the thread, which must not outlast MPI's library. */
void dt_postmortem_stop(void);

#endif
