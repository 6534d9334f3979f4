/* Placing blocks in an address range, each in the lowest gap that holds it. Adding or removing a
 * block takes time in proportion to the logarithm of their number. */
#ifndef DT_IR_FIRST_FIT_H
#define DT_IR_FIRST_FIT_H

#include <stddef.h>
#include <stdint.h>

/* A node of a treap that is ordered by `start`. The caller provides its memory. */
typedef struct dt_placed_block {
    size_t start;
    size_t end;

    struct dt_placed_block *left;
    struct dt_placed_block *right;
    uint64_t priority;
    size_t low; /* these three describe the node's whole subtree */
    size_t high;
    size_t widest_gap;
} dt_placed_block;

/* `*root` is NULL while there are no blocks. `bytes` is positive. */
void dt_first_fit_add(dt_placed_block **root, dt_placed_block *block, size_t bytes);
void dt_first_fit_remove(dt_placed_block **root, const dt_placed_block *block);

#endif
