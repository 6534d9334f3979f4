/* Who owns which indices. */
#include "layout/piece.h"

#include <stdlib.h>

#include "layout/sizes.h"
#include "layout/spec.h"

static void free_ranges(dt_piece *piece, int dim) {
    if (piece->ranges[dim] != &piece->single[dim]) {
        free(piece->ranges[dim]);
    }
    piece->ranges[dim] = &piece->single[dim];
    piece->starts[dim] = NULL;
}

/* One rank's share of each part of a dim. Every share has ceil(n / k) items until they run out:
 * 9 items in 2 parts over 4 ranks give {0, 1, 5}, {2, 3, 6}, {4, 7} and {8}. */
typedef struct cutting {
    int64_t items;
    int64_t part; /* the length of all but the last */
    int ranks;
    int index;
    int64_t block;         /* shares count in these */
    const int64_t *starts; /* or are in proportion to these sums of sizes, unless NULL */
    int64_t listed_parts;  /* if each part has sizes of its own, and so its own length; or 0 */
} cutting;

static int64_t scale(int64_t length, const int64_t *starts, int64_t index, int64_t count) {
    __extension__ __int128 scaled = (__int128)length * (starts[index] - starts[0]);
    return (int64_t)(scaled / (starts[count] - starts[0]));
}

/* Where the share at an index begins in a part. */
static int64_t boundary(const cutting *c, int64_t part, int index) {
    if (c->listed_parts) {
        return scale(c->items, c->starts, part * c->ranks + index, c->listed_parts * c->ranks);
    }
    int64_t start = part * c->part;
    int64_t length = dt_min(c->part, c->items - start);
    if (c->starts) {
        return start + scale(length, c->starts, index, c->ranks);
    }
    int64_t blocks = dt_ceil_div(length, c->block);
    return start + dt_min(dt_min(dt_ceil_div(blocks, c->ranks) * index, blocks) * c->block, length);
}

static dt_range share_of(const cutting *c, int64_t part) {
    return (dt_range){boundary(c, part, c->index), boundary(c, part, c->index + 1)};
}

/* The parts that may hold some of the items [lo, hi), which are not empty. */
static dt_range parts_with(const cutting *c, int64_t lo, int64_t hi) {
    return c->listed_parts ? (dt_range){0, c->listed_parts}
                           : (dt_range){lo / c->part, (hi - 1) / c->part + 1};
}

/* The earlier axes have cut the dim into `groups` pieces, of which the rank has one. Sizes that
 * were made for another number of them, or that are all 0, leave the cut even. */
static void follow_sizes(cutting *c, dt_placement placement, int64_t groups, int64_t group) {
    const dt_size_list *list = dt_sizes_of(placement.sizes);
    bool by_part = placement.parts > 1 && list->count == groups * placement.parts * c->ranks;
    int64_t count = by_part ? list->count / groups : c->ranks;
    c->block = dt_max(list->block, 1);
    if (list->count == count || list->count == groups * count) {
        const int64_t *starts = list->starts + group * count % list->count;
        c->starts = starts[count] > starts[0] ? starts : NULL;
        c->listed_parts = c->starts && by_part ? placement.parts : 0;
    }
}

/* How many of the first `count` items are in the shares. */
static int64_t kept_among(const cutting *c, int64_t count) {
    int64_t skipped = c->listed_parts ? 0 : count / c->part; /* those are alike */
    dt_range first = share_of(c, 0);
    int64_t kept = skipped * (first.hi - first.lo);
    for (int64_t part = skipped; part < dt_max(c->listed_parts, skipped + 1); part++) {
        dt_range share = share_of(c, part);
        kept += dt_max(dt_min(count, share.hi) - share.lo, 0);
    }
    return kept;
}

/* Lists what the shares keep of a dim's ranges, which hold the items from `before` on. */
static int64_t keep_shares(const cutting *c, const dt_piece *piece, int dim, int64_t before,
                           dt_range *kept) {
    const dt_range *old = piece->ranges[dim];
    int64_t stop = before + piece->shape[dim];
    int64_t passed = before; /* items before *old */
    int64_t count = 0;
    dt_range parts = parts_with(c, before, stop);
    for (int64_t part = parts.lo; part < parts.hi; part++) {
        dt_range share = share_of(c, part);
        int64_t end = dt_min(share.hi, stop);
        for (int64_t at = dt_max(share.lo, before); at < end;) {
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
        }
    }
    return count;
}

/* Cuts a dim once more. `margins` counts the items that the rank holds on either side of the
 * window. They are never listed, so a window costs no more than its own ranges. */
static dt_status cut(dt_piece *piece, int dim, dt_margins *margins, int64_t parts, cutting c) {
    int64_t held = piece->shape[dim];
    if (held == 0) {
        return DT_OK;
    }
    int64_t items = margins->before + held + margins->after;
    c.items = items;
    c.part = dt_ceil_div(items, parts);
    dt_range reached = parts_with(&c, margins->before, margins->before + held);
    size_t most = (size_t)(piece->count[dim] + reached.hi - reached.lo - 1);
    dt_range only = {0, 0};
    dt_range *kept = most == 1 ? &only : malloc(most * (sizeof *kept + sizeof(int64_t)));
    if (!kept) {
        return dt_no_memory();
    }
    piece->count[dim] = keep_shares(&c, piece, dim, margins->before, kept);
    free_ranges(piece, dim);
    piece->single[dim] = only;
    piece->shape[dim] = only.hi - only.lo;
    if (most > 1) {
        piece->ranges[dim] = kept;
        piece->starts[dim] = (int64_t *)(kept + most);
        for (int64_t i = 0; i < piece->count[dim]; i++) {
            piece->starts[dim][i] = piece->shape[dim];
            piece->shape[dim] += kept[i].hi - kept[i].lo;
        }
    }
    if (items > held) {
        margins->before = kept_among(&c, margins->before);
        margins->after = kept_among(&c, items) - margins->before - piece->shape[dim];
    }
    return DT_OK;
}

dt_status dt_piece_init(dt_piece *piece, const dt_spec *spec, int position) {
    dt_margins margins[DT_MAX_DIMS];
    int groups[DT_MAX_DIMS];
    int group[DT_MAX_DIMS];
    piece->ndim = (int)spec->ndim;
    piece->numel = 0;
    for (int d = 0; d < piece->ndim; d++) {
        margins[d] = spec->margins[d];
        groups[d] = 1;
        group[d] = 0;
        piece->global[d] = spec->shape[d];
        piece->shape[d] = position < 0 ? 0 : spec->shape[d];
        piece->single[d] = (dt_range){0, spec->shape[d]};
        piece->ranges[d] = &piece->single[d];
        piece->starts[d] = NULL;
        piece->count[d] = piece->shape[d] > 0;
    }
    if (position < 0) {
        return DT_OK;
    }
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        dt_placement placement = spec->placements[axis];
        if (!dt_is_sharded(placement)) {
            continue;
        }
        int dim = placement.dim;
        cutting c = {.ranks = spec->mesh->grid.shape[axis],
                     .index = dt_mesh_coordinate(spec->mesh, position, axis),
                     .block = 1};
        if (placement.kind == DT_SIZED_SHARD) {
            follow_sizes(&c, placement, groups[dim], group[dim]);
        }
        DT_TRY(cut(piece, dim, &margins[dim], dt_max(placement.parts, 1), c));
        groups[dim] *= c.ranks;
        group[dim] = group[dim] * c.ranks + c.index;
    }
    piece->numel = dt_product(piece->ndim, piece->shape);
    return DT_OK;
}

void dt_piece_destroy(dt_piece *piece) {
    for (int d = 0; d < piece->ndim; d++) {
        free_ranges(piece, d);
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
    for (int64_t i = dt_piece_skip(piece, dim, global, true, &count);
         i < piece->count[dim] && piece->ranges[dim][i].lo < global; i++) {
        count += dt_min(piece->ranges[dim][i].hi, global) - piece->ranges[dim][i].lo;
    }
    return count;
}

size_t dt_piece_bytes(const dt_piece *piece) {
    size_t bytes = 0;
    for (int d = 0; d < piece->ndim; d++) {
        if (piece->starts[d]) {
            size_t room = (size_t)((const dt_range *)piece->starts[d] - piece->ranges[d]);
            bytes += room * (sizeof(dt_range) + sizeof(int64_t));
        }
    }
    return bytes;
}
