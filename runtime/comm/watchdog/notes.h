/* What ranks and the coordinator, which runs on rank 0, tell each other beside the links. */
#ifndef DT_COMM_WATCHDOG_NOTES_H
#define DT_COMM_WATCHDOG_NOTES_H

#include "comm/world.h"

typedef enum dt_note_kind {
    /* To the coordinator. The value of a beat says whether its rank downloads, and that of an
     * echo whether any rank does. */
    DT_NOTE_BEAT,    /* a rank sends the next only after the echo, so none pile up */
    DT_NOTE_REPORT,  /* a dt_report */
    DT_NOTE_RESUMED, /* the wait that was reported has moved on */
    DT_NOTE_ALARM,   /* a text: this rank has failed */
    DT_NOTE_PLACE,   /* a dt_place */
    DT_NOTE_CLAIM,   /* this rank would like to tell the user why the job ends */

    /* From it. */
    DT_NOTE_ECHO,      /* a text that names the silent ranks, if there are any */
    DT_NOTE_DIAGNOSIS, /* a text, and the status as the value: communication has ended */
    DT_NOTE_LOCATED,   /* the diagnosis again, with the places */
    DT_NOTE_SPEAKER    /* the value is the rank whose claim came first */
} dt_note_kind;

enum {
    DT_MAX_DIAGNOSIS = 2000,
    DT_MAX_HOST = 64
};

typedef struct dt_note {
    int32_t kind;
    int32_t value;
    uint64_t epoch;
    char body[];
} dt_note;

typedef enum dt_stage {
    DT_STAGE_NONE,
    DT_STAGE_WAITING,
    DT_STAGE_SLOW,    /* for long enough to warn */
    DT_STAGE_EXPIRED, /* for the timeout */
    DT_STAGE_DISPUTED /* a peer's signature is not this rank's */
} dt_stage;

typedef enum dt_difference {
    DT_DIFFERENT_CALL,
    DT_DIFFERENT_TENSOR,
    DT_DIFFERENT_SITE
} dt_difference;

/* Where a wait stands with one peer, in messages since the epoch began. */
typedef struct dt_peer_progress {
    int64_t rank;
    uint64_t offered; /* the most that this rank can start to send before its wait is over */
    uint64_t needed;  /* the wait needs this many of the peer's; 0 if it does not wait for it */
} dt_peer_progress;

typedef struct dt_report {
    dt_stage stage;
    dt_difference difference; /* these three are for a dispute */
    int32_t other_rank;
    char other_text[DT_MAX_CALL_TEXT];
    char text[DT_MAX_CALL_TEXT];
    uint64_t identity;
    int64_t peer_count;
    dt_peer_progress peers[]; /* those that it has ever had a message for, by rank */
} dt_report;

static inline size_t dt_report_bytes(int64_t peer_count) {
    return sizeof(dt_report) + (size_t)peer_count * sizeof(dt_peer_progress);
}

/* What only the script's side knows about a wait. */
typedef struct dt_place {
    char where[200];  /* "item at train.lua:14" */
    char advice[400]; /* for the case that no other rank has any */
} dt_place;

/* Collective. A lone rank cannot send notes, and nor can ranks whose MPI does not allow threads. */
dt_status dt_notes_open(bool *opened);

/* Collective. Fills in DT_MAX_HOST bytes for each rank. */
dt_status dt_notes_gather_hosts(char *hosts);

/* Never waits, and may be called from any thread. A note is lost if there is no memory for it. */
void dt_note_send(int rank, const dt_note *head, const void *body, size_t bytes);

/* Frees the notes that have left. */
void dt_notes_free_sent(void);

/* The next note that has come, which the caller frees, and its sender; or NULL. */
dt_note *dt_note_receive(int *rank);

#endif
