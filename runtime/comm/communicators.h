/* Communicators of a device's collective backend, one per set of ranks. A set is a 1-D mesh of
 * ascending ranks.
 *
 * The first call for a set is an exchange between its members, so they all make it, with the same
 * signature. Later calls answer at once. */
#ifndef DT_COMM_COMMUNICATORS_H
#define DT_COMM_COMMUNICATORS_H

#include "comm/exchange.h"
#include "device/collective_backend.h"

/* For the start of a job in which all ranks have a device, which saves asking for each set. */
dt_status dt_communicators_survey(const dt_collective_backend *backend);

/* Whether any two members have the same device, so that the set can have no communicator. */
dt_status dt_ranks_share_a_device(const dt_collective_backend *backend, const dt_mesh *set,
                                  const dt_signature *signature, bool *shared);

dt_status dt_communicator_for(const dt_collective_backend *backend, const dt_mesh *set,
                              const dt_signature *signature, dt_communicator **result);

/* All ranks call this at the start of an epoch. Communicators are made again when they are next
 * needed. `intact` is false if any of their work was cut short. */
dt_status dt_communicators_reset(const dt_collective_backend *backend, bool *intact);

/* Call when no rank has anything left to communicate. */
void dt_communicators_close(void);

#endif
