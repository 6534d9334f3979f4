/* A timeline of every rank's work and waits, as a Chrome trace and as a short table. */
#ifndef DT_PROFILE_TIMELINE_H
#define DT_PROFILE_TIMELINE_H

#include "base/status.h"

/* All ranks call both. Rank 0 writes the file, and the table to stderr. If the job fails
 * in between, dt_postmortem_run writes the file. */
dt_status dt_timeline_start(const char *path);
dt_status dt_timeline_finish(void);

#endif
