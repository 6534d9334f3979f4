/* Who owns which indices: the one place that turns a layout into index ranges. */
#ifndef DT_LAYOUT_PIECE_H
#define DT_LAYOUT_PIECE_H

#include <stdbool.h>
#include <stddef.h>

#include "base/status.h"

struct dt_spec;

/* Half-open. */
typedef struct dt_range {
    int64_t lo;
    int64_t hi;
} dt_range;

/* What one rank holds: the product of one list of global ranges per dim. A list ascends, and its
 * ranges are neither empty nor adjacent. The rank stores their elements side by side, in order.
 * A piece points into itself, so it must not be copied. */
typedef struct dt_piece {
    int ndim;
    int64_t numel;               /* of the piece; 0 outside the mesh, even for a 0-d tensor */
    int64_t global[DT_MAX_DIMS]; /* the whole tensor's shape */
    int64_t shape[DT_MAX_DIMS];  /* the piece's shape */
    int64_t count[DT_MAX_DIMS];  /* how many ranges each dim has */
    dt_range *ranges[DT_MAX_DIMS];
    dt_range single[DT_MAX_DIMS]; /* room for the usual case of one range */
    int64_t *starts[DT_MAX_DIMS]; /* the local index of each range, to search them by; or NULL */
} dt_piece;

/* The piece at a position of the spec's mesh: 0 for a plain tensor, -1 outside the mesh.
 * Destroy the piece afterwards, whether or not this succeeds. */
dt_status dt_piece_init(dt_piece *piece, const struct dt_spec *spec, int position);
void dt_piece_destroy(dt_piece *piece);

/* The memory that it owns. */
size_t dt_piece_bytes(const dt_piece *piece);

/* A stretch of indices that two pieces share along a dim. */
typedef struct dt_overlap {
    int64_t global;
    int64_t length;
} dt_overlap;

/* Walks the shared stretches in order. Start with zeros in `next`. */
bool dt_piece_next_overlap(const dt_piece *a, const dt_piece *b, int dim, int64_t next[2],
                           dt_overlap *overlap);

/* How many elements both hold. */
int64_t dt_piece_shared(const dt_piece *a, const dt_piece *b);

/* How many ranges a search for a global or a local index can skip. Sets *skipped, which starts as
 * 0, to the number of indices in those. */
static inline int64_t dt_piece_skip(const dt_piece *piece, int dim, int64_t index, bool global,
                                    int64_t *skipped) {
    const int64_t *starts = piece->starts[dim];
    int64_t first = 0;
    for (int64_t end = starts ? piece->count[dim] : 0; end - first > 1;) {
        int64_t middle = (first + end) / 2;
        if ((global ? piece->ranges[dim][middle].lo : starts[middle]) <= index) {
            first = middle;
            *skipped = starts[middle];
        } else {
            end = middle;
        }
    }
    return first;
}

/* The global index of the element that the piece stores at `local` along a dim. */
static inline int64_t dt_piece_global_index(const dt_piece *piece, int dim, int64_t local) {
    int64_t skipped = 0;
    const dt_range *range = piece->ranges[dim] + dt_piece_skip(piece, dim, local, false, &skipped);
    local -= skipped;
    while (local >= range->hi - range->lo) {
        local -= range->hi - range->lo;
        range++;
    }
    return range->lo + local;
}

/* The inverse, or -1 if the piece does not hold that index. */
static inline int64_t dt_piece_local_index(const dt_piece *piece, int dim, int64_t global) {
    int64_t before = 0;
    for (int64_t i = dt_piece_skip(piece, dim, global, true, &before); i < piece->count[dim]; i++) {
        dt_range range = piece->ranges[dim][i];
        if (global < range.hi) {
            return global >= range.lo ? before + global - range.lo : -1;
        }
        before += range.hi - range.lo;
    }
    return -1;
}

/* How many of the indices that the piece holds are below `global`. */
int64_t dt_piece_count_below(const dt_piece *piece, int dim, int64_t global);

#endif
