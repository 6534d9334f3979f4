/* Putting what the judge knows into words. */
#ifndef DT_COMM_VERDICT_H
#define DT_COMM_VERDICT_H

#include "comm/notes.h"

/* What is known of a rank. */
typedef struct dt_witness {
    const char *host;
    double heard;
    bool silent;
    dt_report *report; /* NULL unless it waits */
    dt_place *place;   /* NULL until it has said */
    bool involved;     /* in the trouble, or in the wait that is warned about */
    bool marked;       /* scratch */
} dt_witness;

typedef enum dt_trouble {
    DT_TROUBLE_NONE,
    DT_TROUBLE_TIMEOUT,
    DT_TROUBLE_CYCLE,
    DT_TROUBLE_DISPUTE /* each explains more than those before it */
} dt_trouble;

/* All take the witnesses by rank. `cause` is a rank whose report shows the trouble. */
void dt_word_verdict(dt_witness *all, dt_trouble trouble, int cause, char text[DT_MAX_VERDICT]);
void dt_word_warning(dt_witness *all, int cause, char text[DT_MAX_VERDICT]);

/* Names the silent ranks, or is empty. */
dt_text dt_word_silence(dt_witness *all);

#endif
