/* A timeline of every rank's work and waits, as a Chrome trace and as a short table. */
#ifndef DT_INSIGHT_TIMELINE_H
#define DT_INSIGHT_TIMELINE_H

#include "base/status.h"

/* All ranks call both. Rank 0 writes the file, and the table to stderr. */
dt_status dt_timeline_start(const char *path);
dt_status dt_timeline_finish(void);

#endif
