/* The lists of sizes that a SizedShard names by id. Equal lists have one id in a process, but it
 * differs between ranks, so only a list's hash may go into anything that they compare. */
#ifndef DT_LAYOUT_SIZES_H
#define DT_LAYOUT_SIZES_H

#include "base/table.h"

typedef struct dt_size_list {
    dt_entry entry;
    int64_t references; /* by specs */
    int64_t handed_out; /* to the user, and not yet freed */
    dt_sizes id;
    int32_t count;
    int64_t block;    /* if positive there are no sizes, and the cuts fall at its multiples */
    int64_t starts[]; /* the sum of the sizes before each, and then that of all */
} dt_size_list;

/* The list lasts until the next sweep, unless one of its counts is raised. */
dt_status dt_sizes_intern(int32_t count, const int64_t *sizes, int64_t block, dt_sizes *result);

/* NULL if the id names none. */
dt_size_list *dt_sizes_of(dt_sizes id);

/* Specs hold references, so sweep those first. */
void dt_sizes_sweep(void);

#endif
