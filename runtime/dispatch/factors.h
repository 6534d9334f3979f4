/* A call's signature, bound to the shapes of its operands. */
#ifndef DT_DISPATCH_FACTORS_H
#define DT_DISPATCH_FACTORS_H

#include "dispatch/op.h"

/* Factors are numbered by their letter; those of "..." come before all letters. */
enum {
    DT_FACTOR_LIMIT = 128,
    DT_NO_FACTOR = -1
};

typedef struct dt_dims {
    int ndim;
    int factor[DT_MAX_DIMS]; /* DT_NO_FACTOR for a dim of size 1 that is broadcast or new */
} dt_dims;

typedef struct dt_factors {
    int64_t size[DT_FACTOR_LIMIT];
    int64_t groups; /* the smaller size of the row's grouped factor, or 0 if its sizes are equal */
    dt_dims inputs[DT_MAX_PARAMETERS];
    dt_dims results[DT_MAX_RESULTS];
} dt_factors;

/* Fails if the shapes do not fit the signature. */
dt_status dt_factors_bind(const dt_call *call, dt_factors *factors);

/* The factors @, # and $ are local dims. Each operand has such a dim in a size and with cuts of its
 * own, and is never moved along it, so the caller must have had the same axes cut it in all. A
 * result takes the last operand's size and cuts. A halo and the windows over it are such a pair. */
static inline bool dt_factor_is_local(int factor) {
    return factor == '@' || factor == '#' || factor == '$';
}

static inline bool dt_factor_shardable(int factor) {
    return factor != DT_NO_FACTOR && factor != '2' && !(factor >= 'A' && factor <= 'Z') &&
           !dt_factor_is_local(factor);
}

/* The dim that has a factor, or -1. */
static inline int dt_dim_of(const dt_dims *dims, int factor) {
    int d = dims->ndim - 1;
    while (d >= 0 && dims->factor[d] != factor) {
        d--;
    }
    return d;
}

#endif
