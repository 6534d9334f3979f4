/* What became of each rank, and the one message and exit status that this adds up to. */
#ifndef DT_LAUNCHER_OUTCOME_H
#define DT_LAUNCHER_OUTCOME_H

#include "system.h"

typedef enum dt_fate {
    DT_RUNNING = 0,
    DT_DONE,
    DT_EXITED, /* through os.exit, with a status other than 0 */
    DT_FAILED
} dt_fate;

typedef struct dt_outcome {
    dt_fate fate;
    bool ended; /* the process is gone */
    bool swept; /* it ended as it would if mpirun were clearing up after another rank */
    int status; /* what the job exits with, if this is its first failure */
    char *message;
    char *callers;
} dt_outcome;

static inline bool dt_outcome_failed(const dt_outcome *outcome) {
    return outcome->fate == DT_EXITED || outcome->fate == DT_FAILED;
}

/* Takes in a packet of protocol.h, which must be followed by a NUL. The first failure stands. */
void dt_outcome_record(dt_outcome *outcome, const char *packet, size_t size);

/* Takes in that the connection has closed. */
void dt_outcome_disconnect(dt_outcome *outcome);

/* Appends the message for a job in which rank `first` was the first to fail. */
void dt_outcome_explain(const dt_outcome *outcomes, int ranks, int first, dt_buffer *text);

#endif
