/* The watcher: a thread in each rank that answers for it, whatever its script is doing.
 *
 * It trades a heartbeat with the judge on rank 0, over an MPI communicator of its own, and takes in
 * the judge's verdict. A wait that has lasted a moment reports to the judge. Short waits and ops do
 * nothing for any of this but read one word. */
#ifndef DT_COMM_WATCH_H
#define DT_COMM_WATCH_H

#include <mpi.h>
#include <stdatomic.h>

#include "comm/notes.h"

/* Collective. A lone rank has no watcher, and nor have ranks whose MPI does not allow threads; the
 * functions below then do what they can without. */
dt_status dt_watch_start(MPI_Comm world);

/* Counts from 1. Only the main thread uses it. */
extern uint64_t dt_epoch;

extern _Atomic uint64_t dt_condemned_epoch; /* the latest that has a verdict */

static inline bool dt_watch_has_verdict(void) {
    return atomic_load_explicit(&dt_condemned_epoch, memory_order_relaxed) >= dt_epoch;
}

/* Fails with the verdict. */
dt_status dt_watch_verdict(void);

void dt_watch_report(const dt_report *report);
void dt_watch_resume(void);

/* For a wait that has reported why it cannot go on, and has set the error for `status`. Fails with
 * the verdict, or with that error if the judge does not answer. */
dt_status dt_watch_appeal(dt_status status);

#endif
