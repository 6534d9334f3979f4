/* Putting what the coordinator knows into words. */
#ifndef DT_COMM_WATCHDOG_DIAGNOSIS_H
#define DT_COMM_WATCHDOG_DIAGNOSIS_H

#include "comm/watchdog/notes.h"

/* What is known of a rank. */
typedef struct dt_rank_state {
    const char *host;
    double heard;
    bool silent;
    dt_report *report; /* NULL unless it waits */
    dt_place *place;   /* NULL until it has said */
    bool involved;     /* in the trouble, or in the wait that is warned about */
    bool marked;       /* scratch */
} dt_rank_state;

typedef enum dt_trouble {
    DT_TROUBLE_NONE,
    DT_TROUBLE_TIMEOUT,
    DT_TROUBLE_CYCLE,
    DT_TROUBLE_DISPUTE /* each explains more than those before it */
} dt_trouble;

/* All take the states by rank. `cause` is a rank whose report shows the trouble. */
void dt_word_diagnosis(dt_rank_state *all, dt_trouble trouble, int cause,
                       char text[DT_MAX_DIAGNOSIS]);
void dt_word_warning(dt_rank_state *all, int cause, char text[DT_MAX_DIAGNOSIS]);

/* Names the silent ranks, or is empty. */
dt_text dt_word_silence(dt_rank_state *all);

#endif
