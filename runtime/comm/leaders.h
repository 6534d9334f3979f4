/* MPI's own nonblocking collectives, between the lowest ranks of all the job's hosts.
 *
 * Only those ranks have a communicator, which is made when the job starts. Making one for another
 * group later would block in MPI_Comm_create_group, where no timeout or interrupt can end it.
 *
 * MPI compares nothing, so callers must first have compared signatures that include the ticket. */
#ifndef DT_COMM_LEADERS_H
#define DT_COMM_LEADERS_H

#include "comm/hosts.h"

/* The calls of one collective, which has one for each slice. */
typedef struct dt_leaders_calls dt_leaders_calls;

/* Whether a team's leaders are those ranks. */
bool dt_leaders_can_carry(const dt_team *team);

dt_status dt_leaders_prepare(const dt_team *team, char *data, dt_leaders_calls **result);

/* Calls run one at a time, in the order of their tickets. This gives the first of `count`. */
uint64_t dt_leaders_take_tickets(dt_leaders_calls *calls, int count);

/* One turn of the next call. Host h of the team has the bytes from bounds[h] to bounds[h + 1] of
 * the data, and gets the rest. `root` is the only host that has any, or else -1. */
dt_status dt_leaders_advance(dt_leaders_calls *calls, const size_t *bounds, int root, bool *done);

/* Accepts NULL. MPI cannot cancel a collective, so after a failure this may give false: a call is
 * left running, and the data must never be freed. */
bool dt_leaders_destroy(dt_leaders_calls *calls);

/* From now on they carry nothing. All ranks call this at a new epoch, since a call may be left. */
void dt_leaders_retire(void);

#endif
