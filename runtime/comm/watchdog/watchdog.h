/* The watchdog: a thread in each rank that answers for it, whatever its script is doing.
 *
 * It trades a heartbeat with the coordinator on rank 0, over an MPI communicator of its own, and
 * takes in the coordinator's diagnosis. A wait that has lasted a moment reports to the coordinator.
 * Short waits and ops do nothing for any of this but read one word. */
#ifndef DT_COMM_WATCHDOG_WATCHDOG_H
#define DT_COMM_WATCHDOG_WATCHDOG_H

#include "comm/watchdog/notes.h"

/* Collective. A lone rank has no watchdog, and nor have ranks whose MPI does not allow threads; the
 * functions below then do what they can without. */
dt_status dt_watchdog_start(void);

/* Ends this rank's heartbeat, which must not outlast MPI's library. dt_comm_stop does it too. */
void dt_watchdog_stop(void);

/* A download may take hours, and has its own limit on standing still. So while any rank says that
 * it downloads, and has a heartbeat, the others' waits do not count towards the timeout. */
void dt_watchdog_set_downloading(bool downloading);
bool dt_watchdog_any_rank_downloads(void);

/* Has the thread call one function, 40 times a second. Gives false if there is no thread. */
bool dt_watchdog_call_at_each_tick(void (*function)(void));

/* Forgets the diagnosis, and tells the coordinator that this rank has started a new epoch. */
void dt_watchdog_start_epoch(void);

bool dt_watchdog_has_diagnosis(void);

/* Fails with the diagnosis. */
dt_status dt_watchdog_fail(void);

void dt_watchdog_report(const dt_report *report);
void dt_watchdog_resume(void);

/* For a wait that has reported why it cannot go on, and has set the error for `status`. Fails with
 * the diagnosis, or with that error if the coordinator does not answer. */
dt_status dt_watchdog_await_diagnosis(dt_status status);

/* After a call has failed with `status`: adds to the error what the other ranks know, such as where
 * in the script each was. All that were waiting call this, each with its own `where`. `advice` is
 * shown if no other rank gives any. */
void dt_watchdog_explain(dt_status status, const char *where, const char *advice);

/* Makes the current or next wait of every rank fail. */
void dt_watchdog_raise_alarm(const char *text);

/* True for the first rank to ask, and for any that gets no answer. */
bool dt_watchdog_claim_last_word(void);

#endif
