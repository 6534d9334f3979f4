/* What a row says about its parameters and results. Lua reads these too, so they hold plain C
 * types.
 */
#ifndef DT_DISPATCH_PARAMETERS_H
#define DT_DISPATCH_PARAMETERS_H

#include <stdbool.h>

#include "dtlua.h"

/* The first three are operands. The others are attributes. */
typedef enum dt_type {
    DT_TYPE_TENSOR,
    DT_TYPE_OPERAND, /* a tensor or a number; a plain 0-d tensor may join distributed ones */
    DT_TYPE_TENSORS, /* a list, whose entries follow all the other arguments of a call */
    DT_TYPE_INTEGER,
    DT_TYPE_INTEGERS, /* a list */
    DT_TYPE_REAL,
    DT_TYPE_BOOLEAN,
    DT_TYPE_CHOICE, /* the position of one of its `choices` */
    DT_TYPE_DTYPE,
    DT_TYPE_GENERATOR
} dt_type;

typedef struct dt_parameter {
    const char *name;
    dt_type type;
    bool optional;
    bool keyword;        /* Lua may give it in the options; and by position too, if `optional` */
    bool hidden;         /* it is optional, and only the library gives it */
    bool run_time;       /* it decides no layout, so it may be a 0-d tensor in place of a number */
    bool layout_only;    /* a composite reads only its shape and layout, so it gets no gradient */
    double initial;      /* the default of an optional number; NaN for none */
    const char *choices; /* as in "mean|sum|none" */
    const char *doc;
} dt_parameter;

typedef struct dt_result {
    const char *name;
    bool wide;                /* it is in the op's math dtype, and so float32 for a half type */
    bool grouped;             /* it has the smaller size of the row's grouped factor */
    const char *requested_by; /* a boolean parameter, without which a composite lacks its last */
} dt_result;

/* A random stream. Each draw uses one offset. */
typedef struct dt_generator {
    uint64_t seed;
    uint64_t offset;
} dt_generator;

/* What to take of one dim: the index `lo`, which drops the dim, or [lo, hi) in steps. */
typedef struct dt_selector {
    int64_t lo;
    int64_t hi;
    int64_t step; /* 0 for an index */
} dt_selector;

#endif
