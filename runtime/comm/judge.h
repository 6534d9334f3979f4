/* The judge: rank 0's watcher, which knows who is alive and who waits for whom. */
#ifndef DT_COMM_JUDGE_H
#define DT_COMM_JUDGE_H

#include "comm/notes.h"

/* On every rank. The caller fills in `hosts`: DT_MAX_HOST bytes for each rank. */
dt_status dt_judge_open(char **hosts);

/* On rank 0, from one thread. */
void dt_judge_hear(int rank, const dt_note *note, double now);
void dt_judge_deliberate(double now);

/* What other ranks say when the judge itself is silent. */
dt_text dt_judge_absence(void);

/* A rank counts as silent after this long. That only changes how messages describe it. */
double dt_silence_seconds(void);

#endif
