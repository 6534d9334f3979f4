/* The watchdog: a thread in each rank that answers for it, whatever its script is doing.
 *
 * It trades a heartbeat with the coordinator on rank 0, over an MPI communicator of its own, and
 * takes in the coordinator's diagnosis. A wait that has lasted a moment reports to the coordinator.
 * Short waits and ops do nothing for any of this but read one word. */
#ifndef DT_COMM_WATCHDOG_WATCHDOG_H
#define DT_COMM_WATCHDOG_WATCHDOG_H

#include <mpi.h>
#include <stdatomic.h>

#include "comm/watchdog/notes.h"

/* Collective. A lone rank has no watchdog, and nor have ranks whose MPI does not allow threads; the
 * functions below then do what they can without. */
dt_status dt_watchdog_start(MPI_Comm world);

/* Counts from 1. Only the main thread uses it. */
extern uint64_t dt_epoch;

extern _Atomic uint64_t dt_diagnosed_epoch; /* the latest that has a diagnosis */

static inline bool dt_watchdog_has_diagnosis(void) {
    return atomic_load_explicit(&dt_diagnosed_epoch, memory_order_relaxed) >= dt_epoch;
}

/* Fails with the diagnosis. */
dt_status dt_watchdog_fail(void);

void dt_watchdog_report(const dt_report *report);
void dt_watchdog_resume(void);

/* For a wait that has reported why it cannot go on, and has set the error for `status`. Fails with
 * the diagnosis, or with that error if the coordinator does not answer. */
dt_status dt_watchdog_await_diagnosis(dt_status status);

#endif
