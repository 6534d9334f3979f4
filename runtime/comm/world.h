/* This rank's place in the job. Everything else in comm/ builds on it. */
#ifndef DT_COMM_WORLD_H
#define DT_COMM_WORLD_H

#include "layout/mesh.h"

enum {
    DT_MAX_CALL_TEXT = 216 /* bytes in which a rank tells others what call it is in */
};

/* Rank 0 of 1 until the job is joined. */
extern dt_job dt_world;

/* What is worked out when the job is joined. */
typedef struct dt_job_setup {
    int cores;           /* this rank's part of its host's */
    int host_position;   /* this rank's number among those of its host */
    bool oversubscribed; /* the host has more ranks than cores, so waits do not spin */

    /* The most data in a frame. It is the same on all ranks, and a multiple of every element size.
     */
    size_t frame_capacity;
} dt_job_setup;

extern dt_job_setup dt_setup;

/* Replaces a number with the least of all ranks'. It cannot time out, so use it only at the start.
 */
dt_status dt_comm_find_least(int *number);

/* Starts or goes on with an all-to-all of one word per rank, which does not use the links. */
dt_status dt_comm_swap_words(const uint64_t *mine, uint64_t *theirs, bool *done);

#endif
