/* The arguments of ops that are not tensors. Lua fills these in, so they hold plain C types only.
 */
#ifndef DT_OPS_ATTRIBUTES_H
#define DT_OPS_ATTRIBUTES_H

#include "dtlua.h"

/* A random stream. Each draw uses one offset. */
typedef struct dt_generator {
    uint64_t seed;
    uint64_t offset;
} dt_generator;

/* Each row of the op table says what it reads. Unused fields are zero. */
typedef struct dt_attributes {
    int32_t count; /* of `ints` */
    int32_t flag;
    int64_t ints[DT_MAX_DIMS];
    double real;             /* never part of a decision */
    int64_t position;        /* nor is this, which may change at every call */
    dt_generator *generator; /* nor this; NULL is the shared stream */
} dt_attributes;

typedef enum dt_loss_reduction {
    DT_LOSS_MEAN,
    DT_LOSS_SUM,
    DT_LOSS_NONE
} dt_loss_reduction;

/* What to take of one dim: the index `lo`, which drops the dim, or [lo, hi) in steps. */
typedef struct dt_selector {
    int64_t lo;
    int64_t hi;
    int64_t step; /* 0 for an index */
} dt_selector;

#endif
