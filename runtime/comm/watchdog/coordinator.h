/* The coordinator: rank 0's watchdog, which knows who is alive and who waits for whom. */
#ifndef DT_COMM_WATCHDOG_COORDINATOR_H
#define DT_COMM_WATCHDOG_COORDINATOR_H

#include "comm/watchdog/notes.h"

/* On every rank. The caller fills in `hosts`: DT_MAX_HOST bytes for each rank. */
dt_status dt_coordinator_open(char **hosts);

/* On rank 0, from one thread. */
void dt_coordinator_hear(int rank, const dt_note *note, double now);
void dt_coordinator_tick(double now);

/* What other ranks say when the coordinator itself is silent. */
dt_text dt_coordinator_absence(void);

/* A rank counts as silent after this long. That only changes how messages describe it. */
double dt_silence_seconds(void);

#endif
