/* Who owns which indices. */
#include "layout/piece.h"

#include <stdlib.h>

#include "layout/spec.h"

static void set_ranges(dt_piece *piece, int dim, dt_range *ranges) {
    if (piece->ranges[dim] != &piece->single[dim]) {
        free(piece->ranges[dim]);
    }
    piece->ranges[dim] = ranges;
}

/* Keeps the index-th of `ranks` cuts of each of `parts` parts of what the piece holds on a dim.
 * Every cut has ceil(n / k) items until they run out: 9 items in 2 parts over 4 ranks give
 * {0, 1, 5}, {2, 3, 6}, {4, 7} and {8}. */
static dt_status cut(dt_piece *piece, int dim, int64_t parts, int ranks, int index) {
    int64_t held = piece->shape[dim];
    if (held == 0) {
        return DT_OK;
    }
    const dt_range *old = piece->ranges[dim];
    dt_range only = {0, 0};
    int64_t most = piece->count[dim] + dt_min(parts, held) - 1;
    dt_range *kept = most == 1 ? &only : malloc((size_t)most * sizeof *kept);
    if (!kept) {
        return dt_no_memory();
    }
    int64_t count = 0;
    int64_t total = 0;
    int64_t passed = 0; /* items in the ranges before *old */
    int64_t part = dt_ceil_div(held, parts);
    for (int64_t start = 0; start < held; start += part) {
        int64_t length = dt_min(part, held - start);
        int64_t share = dt_ceil_div(length, ranks);
        int64_t at = start + dt_min(share * index, length);
        int64_t end = dt_min(at + share, start + length);
        while (at < end) {
            while (at >= passed + old->hi - old->lo) {
                passed += old->hi - old->lo;
                old++;
            }
            int64_t lo = old->lo + at - passed;
            int64_t hi = dt_min(old->hi, lo + end - at);
            if (count > 0 && kept[count - 1].hi == lo) {
                kept[count - 1].hi = hi;
            } else {
                kept[count++] = (dt_range){lo, hi};
            }
            at += hi - lo;
            total += hi - lo;
        }
    }
    piece->single[dim] = only;
    set_ranges(piece, dim, kept == &only ? &piece->single[dim] : kept);
    piece->count[dim] = count;
    piece->shape[dim] = total;
    return DT_OK;
}

/* Keeps the indices in [origin, origin + size), and counts them from the origin. */
static void crop(dt_piece *piece, int dim, int64_t origin, int64_t size) {
    dt_range *ranges = piece->ranges[dim];
    int64_t count = 0;
    piece->shape[dim] = 0;
    for (int64_t i = 0; i < piece->count[dim]; i++) {
        dt_range range = {dt_max(ranges[i].lo - origin, 0), dt_min(ranges[i].hi - origin, size)};
        if (range.lo < range.hi) {
            ranges[count++] = range;
            piece->shape[dim] += range.hi - range.lo;
        }
    }
    piece->count[dim] = count;
}

dt_status dt_piece_init(dt_piece *piece, const dt_spec *spec, int position) {
    piece->ndim = (int)spec->ndim;
    piece->numel = 0;
    for (int d = 0; d < piece->ndim; d++) {
        int64_t whole = spec->margins[d].before + spec->shape[d] + spec->margins[d].after;
        piece->global[d] = spec->shape[d];
        piece->shape[d] = position < 0 ? 0 : whole;
        piece->single[d] = (dt_range){0, whole};
        piece->ranges[d] = &piece->single[d];
        piece->count[d] = piece->shape[d] > 0;
    }
    if (position < 0) {
        return DT_OK;
    }
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        dt_placement placement = spec->placements[axis];
        if (dt_is_sharded(placement)) {
            DT_TRY(cut(piece, placement.dim, dt_max(placement.parts, 1),
                       spec->mesh->grid.shape[axis],
                       dt_mesh_coordinate(spec->mesh, position, axis)));
        }
    }
    for (int d = 0; d < piece->ndim; d++) {
        if (spec->margins[d].before || spec->margins[d].after) {
            crop(piece, d, spec->margins[d].before, spec->shape[d]);
        }
    }
    piece->numel = dt_product(piece->ndim, piece->shape);
    return DT_OK;
}

void dt_piece_destroy(dt_piece *piece) {
    for (int d = 0; d < piece->ndim; d++) {
        set_ranges(piece, d, &piece->single[d]);
    }
}

bool dt_piece_next_overlap(const dt_piece *a, const dt_piece *b, int dim, int64_t next[2],
                           dt_overlap *overlap) {
    while (next[0] < a->count[dim] && next[1] < b->count[dim]) {
        dt_range first = a->ranges[dim][next[0]];
        dt_range second = b->ranges[dim][next[1]];
        next[first.hi <= second.hi ? 0 : 1]++;
        overlap->global = dt_max(first.lo, second.lo);
        overlap->length = dt_min(first.hi, second.hi) - overlap->global;
        if (overlap->length > 0) {
            return true;
        }
    }
    return false;
}

int64_t dt_piece_shared(const dt_piece *a, const dt_piece *b) {
    int64_t shared = a->numel > 0 && b->numel > 0;
    for (int d = 0; shared && d < a->ndim; d++) {
        int64_t next[2] = {0, 0};
        int64_t length = 0;
        dt_overlap overlap;
        while (dt_piece_next_overlap(a, b, d, next, &overlap)) {
            length += overlap.length;
        }
        shared *= length;
    }
    return shared;
}

int64_t dt_piece_count_below(const dt_piece *piece, int dim, int64_t global) {
    int64_t count = 0;
    for (int64_t i = 0; i < piece->count[dim]; i++) {
        dt_range range = piece->ranges[dim][i];
        count += dt_max(dt_min(range.hi, global) - range.lo, 0);
    }
    return count;
}
