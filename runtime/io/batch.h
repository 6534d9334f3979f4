/* Which samples of a data set make up a batch. */
#ifndef DT_IO_BATCH_H
#define DT_IO_BATCH_H

#include "dtlua.h"

/* A stretch of one epoch's order. It is the same on every rank, and says nothing about meshes.
 * Lua fills this in, so it holds plain C types only. */
typedef struct dt_batch {
    int64_t samples; /* in the data set */
    int64_t shuffle;
    int64_t seed;
    int64_t epoch;
    int64_t first; /* how many samples of the epoch come before the batch */
    int64_t size;
} dt_batch;

/* The number, in the data set, of the sample in one of the batch's rows. */
int64_t dt_batch_sample(const dt_batch *batch, int64_t row);

#endif
