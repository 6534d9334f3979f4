/* Between cuts and lengths. */
#include "layout/cuts.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "layout/sizes.h"

dt_status dt_lengths_along(const dt_spec *spec, int dim, int64_t **lengths) {
    dt_spec cut = dt_spec_replicated(spec, ~dt_axes_cutting(spec, dim));
    int positions = spec->mesh ? spec->mesh->size : 1;
    *lengths = calloc((size_t)positions, sizeof **lengths);
    dt_status status = *lengths ? DT_OK : dt_no_memory();
    for (int position = 0; status == DT_OK && position < positions; position++) {
        dt_piece piece;
        status = dt_piece_init(&piece, &cut, position);
        (*lengths)[position] = piece.shape[dim];
        dt_piece_destroy(&piece);
    }
    if (status != DT_OK) {
        free(*lengths);
        *lengths = NULL;
    }
    return status;
}

/* An axis has one group of sizes for each piece that the axes before it have made of the dim. */
typedef struct groups {
    int ranks; /* in a group */
    int count; /* of all their sizes */
    int64_t *sizes;
} groups;

/* Which of the pieces that the axes up to this one make of its dim lies at a position. */
static int piece_number(const dt_spec *spec, int axis, int position) {
    unsigned cutting = dt_axes_cutting(spec, spec->placements[axis].dim);
    int number = 0;
    for (int a = 0; a <= axis; a++) {
        if (cutting >> a & 1) {
            number =
                number * spec->mesh->grid.shape[a] + dt_mesh_coordinate(spec->mesh, position, a);
        }
    }
    return number;
}

/* Adds up the lengths of the positions below each piece that an axis makes. Free `sizes`. */
static dt_status add_up(const dt_spec *spec, int axis, const int64_t *lengths, groups *g) {
    const dt_mesh *mesh = spec->mesh;
    unsigned cutting = dt_axes_cutting(spec, spec->placements[axis].dim);
    unsigned others = ((1U << mesh->grid.ndim) - 1) & ~cutting;
    *g = (groups){mesh->grid.shape[axis], 0, calloc((size_t)mesh->size, sizeof *g->sizes)};
    for (int position = 0; g->sizes && position < mesh->size; position++) {
        int entry = piece_number(spec, axis, position);
        g->sizes[entry] += dt_mesh_aligned(mesh, position, 0, others) ? lengths[position] : 0;
        g->count = entry + 1;
    }
    return g->sizes ? DT_OK : dt_no_memory();
}

/* The lengths of the pieces that an axis makes. Free `sizes`. */
static dt_status measure(const dt_spec *spec, int axis, groups *g) {
    dt_spec cut = dt_spec_replicated(spec, ~0U << (axis + 1));
    int64_t *lengths;
    *g = (groups){0};
    DT_TRY(dt_lengths_along(&cut, spec->placements[axis].dim, &lengths));
    dt_status status = add_up(&cut, axis, lengths, g);
    free(lengths);
    return status;
}

/* Groups that are all alike are listed once. */
static dt_status give_sizes(dt_placement *cut, const groups *g) {
    size_t rest = (size_t)(g->count - g->ranks) * sizeof *g->sizes;
    bool alike = memcmp(g->sizes, g->sizes + g->ranks, rest) == 0;
    cut->kind = DT_SIZED_SHARD;
    cut->parts = cut->parts > 1 ? cut->parts : 0;
    return dt_sizes_intern(alike ? g->ranks : g->count, g->sizes, 0, &cut->sizes);
}

dt_status dt_cut_to_lengths(dt_spec *draft, int dim, const int64_t *lengths) {
    dt_status status = DT_OK;
    for (unsigned axes = dt_axes_cutting(draft, dim); axes && status == DT_OK; axes &= axes - 1) {
        groups g;
        status = add_up(draft, __builtin_ctz(axes), lengths, &g);
        status = status == DT_OK ? give_sizes(&draft->placements[__builtin_ctz(axes)], &g) : status;
        draft->shape[dim] = 0;
        for (int i = 0; i < g.count; i++) {
            draft->shape[dim] += g.sizes[i];
        }
        free(g.sizes);
    }
    draft->margins[dim] = (dt_margins){0, 0};
    return status;
}

/* Deals the runs to the ranks of an axis, in rounds. A group starts a new round whenever a run goes
 * to an earlier rank than the last did. Gives the number of rounds, and fills `sizes` if given. */
static int64_t deal(const dt_spec *spec, int axis, const dt_runs *runs, int64_t *turns,
                    int64_t rounds, int64_t *sizes) {
    int ranks = spec->mesh->grid.shape[axis];
    int64_t most = 1;
    memset(turns, 0, (size_t)spec->mesh->size * sizeof *turns);
    for (const dt_run *run = runs->items; run < runs->items + runs->count; run++) {
        int piece = piece_number(spec, axis, run->position);
        int64_t *turn = &turns[piece / ranks];
        *turn += run->length > 0 ? (piece % ranks + ranks - *turn % ranks) % ranks : 0;
        most = dt_max(most, *turn / ranks + 1);
        if (sizes) {
            sizes[piece / ranks * rounds * ranks + *turn] += run->length;
        }
    }
    return most;
}

static dt_status cut_axis_to_runs(dt_spec *draft, int axis, const dt_runs *runs, int64_t *turns) {
    int64_t rounds = deal(draft, axis, runs, turns, 0, NULL);
    int64_t count = rounds * (piece_number(draft, axis, draft->mesh->size - 1) + 1);
    if (rounds > DT_MAX_PARTS || count > INT32_MAX) {
        return dt_invalid("a rank would hold %" PRId64 " ranges of a dim, and the limit is %d",
                          rounds, DT_MAX_PARTS);
    }
    int64_t *sizes = calloc((size_t)count, sizeof *sizes);
    if (!sizes) {
        return dt_no_memory();
    }
    deal(draft, axis, runs, turns, rounds, sizes);
    dt_placement *cut = &draft->placements[axis];
    *cut = dt_cut(cut->dim, rounds);
    cut->kind = DT_SIZED_SHARD;
    dt_status status = dt_sizes_intern((int32_t)count, sizes, 0, &cut->sizes);
    free(sizes);
    return status;
}

dt_status dt_cut_to_runs(dt_spec *draft, int dim, const dt_runs *runs) {
    unsigned axes = dt_axes_cutting(draft, dim);
    int64_t *turns = axes ? malloc((size_t)draft->mesh->size * sizeof *turns) : NULL;
    dt_status status = axes && !turns ? dt_no_memory() : DT_OK;
    for (; axes && status == DT_OK; axes &= axes - 1) {
        status = cut_axis_to_runs(draft, __builtin_ctz(axes), runs, turns);
    }
    free(turns);
    return status;
}

static int by_start(const void *a, const void *b) {
    const dt_run *runs[] = {a, b};
    return (runs[0]->start > runs[1]->start) - (runs[0]->start < runs[1]->start);
}

dt_status dt_runs_of(const dt_spec *spec, int dim, dt_runs *runs) {
    unsigned others = ((1U << dt_spec_axes(spec)) - 1) & ~dt_axes_cutting(spec, dim);
    dt_spec cut = dt_spec_replicated(spec, others);
    dt_status status = DT_OK;
    for (int at = 0; status == DT_OK && at < (spec->mesh ? spec->mesh->size : 1); at++) {
        dt_piece piece = {0};
        if (!spec->mesh || dt_mesh_aligned(spec->mesh, at, 0, others)) {
            status = dt_piece_init(&piece, &cut, at);
        }
        for (int64_t i = 0; status == DT_OK && i < piece.count[dim]; i++) {
            dt_range range = piece.ranges[dim][i];
            status = DT_LIST_ADD(runs, ((dt_run){range.lo, range.hi - range.lo, at}));
        }
        dt_piece_destroy(&piece);
    }
    if (runs->count > 1) {
        qsort(runs->items, (size_t)runs->count, sizeof *runs->items, by_start);
    }
    return status;
}

dt_status dt_sized_cut(const dt_spec *spec, int axis, dt_placement *result) {
    groups g;
    *result = spec->placements[axis];
    dt_status status = measure(spec, axis, &g);
    status = status == DT_OK ? give_sizes(result, &g) : status;
    free(g.sizes);
    return status;
}

static int64_t total_of(const groups *g, int first) {
    int64_t total = 0;
    for (int i = first; i < first + g->ranks; i++) {
        total += g->sizes[i];
    }
    return total;
}

/* Turns the lengths of pieces into those of their shares of one part, if all parts are equal. */
static bool divide_among_parts(groups *g, int64_t parts) {
    for (int first = 0; first < g->count; first += g->ranks) {
        if (total_of(g, first) % parts != 0) {
            return false;
        }
    }
    for (int i = 0; i < g->count; i++) {
        g->sizes[i] /= parts;
    }
    return true;
}

static bool are_even(const groups *g) {
    bool even = true;
    for (int first = 0; first < g->count; first += g->ranks) {
        int64_t left = total_of(g, first);
        int64_t share = dt_ceil_div(left, g->ranks);
        for (int i = first; i < first + g->ranks; left -= g->sizes[i++]) {
            even = even && g->sizes[i] == dt_min(share, left);
        }
    }
    return even;
}

/* A cut of unequal parts keeps the list that it has, unless that was made for other axes. */
static dt_status resolve(dt_placement *cut, groups *g) {
    int64_t parts = dt_max(cut->parts, 1);
    int64_t count = dt_sizes_of(cut->sizes)->count;
    bool by_part = parts > 1 && count == g->count * parts;
    bool even = g->ranks == 1 || !(by_part || count == 0 || count == g->ranks || count == g->count);
    if (!even && !by_part && divide_among_parts(g, parts)) {
        even = are_even(g);
        DT_TRY(give_sizes(cut, g));
    }
    *cut = even ? dt_cut(cut->dim, parts) : *cut;
    return DT_OK;
}

/* A window keeps the sizes of its whole. */
dt_status dt_resolve_sizes(dt_spec *draft) {
    dt_status status = DT_OK;
    for (int axis = 0; axis < dt_spec_axes(draft) && status == DT_OK; axis++) {
        dt_placement *cut = &draft->placements[axis];
        if (cut->kind == DT_SIZED_SHARD && !dt_has_margin(draft, cut->dim)) {
            groups g;
            status = measure(draft, axis, &g);
            status = status == DT_OK ? resolve(cut, &g) : status;
            free(g.sizes);
        }
    }
    return status;
}

void dt_cut_evenly(dt_spec *draft, int dim) {
    for (int axis = 0; axis < dt_spec_axes(draft); axis++) {
        dt_placement cut = draft->placements[axis];
        if (cut.kind == DT_SIZED_SHARD && cut.dim == dim) {
            draft->placements[axis] = dt_cut(dim, cut.parts);
        }
    }
}
