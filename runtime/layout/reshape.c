/* Layouts that survive a change of shape. Candidates are guessed, then proved from the pieces. */
#include "layout/reshape.h"

#include <stdlib.h>
#include <string.h>

#include "base/cache.h"
#include "base/hash.h"
#include "layout/cuts.h"
#include "layout/sizes.h"

/* Walks the row-major indices that a piece holds in the dims [first, end), as ranges. */
typedef struct walk {
    const dt_piece *piece;
    int first;
    int end; /* dims from here on are held whole, and are folded into `inner` */
    int64_t inner;
    int64_t next;  /* counts ranges of dim end - 1, then local indices of the dims before it */
    dt_range rest; /* of the current range */
} walk;

static walk start_walk(const dt_piece *piece, int first, int end) {
    int64_t inner = 1;
    while (end - 1 > first && piece->shape[end - 1] == piece->global[end - 1]) {
        inner *= piece->global[--end];
    }
    return (walk){piece, first, end, inner, 0, {0, 0}};
}

/* Makes `rest` non-empty, unless the walk is over. */
static bool refill(walk *w) {
    if (w->rest.lo < w->rest.hi) {
        return true;
    }
    const dt_piece *piece = w->piece;
    int last = w->end - 1;
    dt_range range = piece->ranges[last][w->next % piece->count[last]];
    int64_t outer = w->next++ / piece->count[last];
    int64_t step = piece->global[last];
    int64_t base = 0;
    for (int d = last - 1; d >= w->first; d--) {
        base += dt_piece_global_index(piece, d, outer % piece->shape[d]) * step;
        outer /= piece->shape[d];
        step *= piece->global[d];
    }
    w->rest = (dt_range){(base + range.lo) * w->inner, (base + range.hi) * w->inner};
    return outer == 0;
}

static bool same_walk(walk a, walk b) {
    for (;;) {
        bool more = refill(&a);
        if (more != refill(&b) || (more && a.rest.lo != b.rest.lo)) {
            return false;
        }
        if (!more) {
            return true;
        }
        a.rest.lo = b.rest.lo = dt_min(a.rest.hi, b.rest.hi);
    }
}

/* Compares the shortest runs of dims with equal products: [6, 4, 5] and [2, 3, 20] have two. */
static bool same_elements(const dt_piece *a, const dt_piece *b) {
    if (a->numel == 0 || a->numel != b->numel) {
        return a->numel == b->numel;
    }
    for (int i = 0, j = 0; i < a->ndim && j < b->ndim;) {
        int first_a = i;
        int first_b = j;
        int64_t size_a = a->global[i++];
        int64_t size_b = b->global[j++];
        while (size_a != size_b) {
            if (size_a < size_b) {
                size_a *= a->global[i++];
            } else {
                size_b *= b->global[j++];
            }
        }
        if (!same_walk(start_walk(a, first_a, i), start_walk(b, first_b, j))) {
            return false;
        }
    }
    return true;
}

static dt_status compare_pieces(const dt_spec *a, const dt_spec *b, bool *same) {
    unsigned uncut = (dt_axes_of_kind(a, DT_REPLICATE) | dt_axes_of_kind(a, DT_PARTIAL)) &
                     (dt_axes_of_kind(b, DT_REPLICATE) | dt_axes_of_kind(b, DT_PARTIAL));
    dt_status status = DT_OK;
    *same = true;
    for (int position = 0; *same && position < a->mesh->size; position++) {
        if (!dt_mesh_aligned(a->mesh, position, 0, uncut)) {
            continue;
        }
        dt_piece first;
        dt_piece second = {0};
        status = dt_piece_init(&first, a, position);
        if (status == DT_OK) {
            status = dt_piece_init(&second, b, position);
        }
        *same = status == DT_OK && same_elements(&first, &second);
        dt_piece_destroy(&first);
        dt_piece_destroy(&second);
    }
    return status;
}

/* A position's shape under the spec's cuts. */
static dt_status shape_at(const dt_spec *spec, int position, int64_t *shape) {
    dt_piece piece;
    dt_status status = dt_piece_init(&piece, spec, position);
    for (int d = 0; d < piece.ndim; d++) {
        shape[d] = piece.shape[d];
    }
    dt_piece_destroy(&piece);
    return status;
}

/* The first position that holds something, or else 0. */
static dt_status first_holder(const dt_spec *spec, int *holder) {
    int64_t shape[DT_MAX_DIMS] = {0};
    for (*holder = 0; *holder < spec->mesh->size; ++*holder) {
        DT_TRY(shape_at(spec, *holder, shape));
        if (dt_product((int)spec->ndim, shape) > 0) {
            return DT_OK;
        }
    }
    *holder = 0;
    return DT_OK;
}

/* Looks for a dim of `to` on which a cut like `model` leaves each rank what it has in `from`. A cut
 * repeats once per part and per index of the dims before it, and must repeat as often in the new
 * shape: Shard(1) of [4, 6] is StridedShard(0, 4) of [24]. */
static dt_status find_dim(const dt_spec *from, dt_spec *to, int axis, dt_placement model,
                          int64_t repeats, const int64_t *new_shape, bool *found) {
    *found = false;
    for (int strided = 0; strided <= 1; strided++) { /* Shard is preferred */
        for (int d = (int)to->ndim - 1; !*found && d >= 0; d--) {
            int64_t outer = dt_product(d, new_shape);
            int64_t parts = outer > 0 && repeats % outer == 0 ? repeats / outer : 0;
            if (parts >= 1 && parts <= DT_MAX_PARTS && (parts > 1) == strided) {
                to->placements[axis] = dt_cut_like(model, d, parts);
                DT_TRY(compare_pieces(from, to, found));
            }
        }
    }
    return DT_OK;
}

/* Adds one cut to both specs, if some dim of `to` can take it, evenly or else with sizes. */
static dt_status carry_cut(dt_spec *from, dt_spec *to, int holder, int axis, dt_placement cut,
                           bool *carried) {
    int64_t old_shape[DT_MAX_DIMS] = {0};
    int64_t new_shape[DT_MAX_DIMS] = {0};
    DT_TRY(shape_at(from, holder, old_shape));
    DT_TRY(shape_at(to, holder, new_shape));
    int64_t repeats;
    if (__builtin_mul_overflow(dt_product(cut.dim, old_shape), dt_max(cut.parts, 1), &repeats)) {
        repeats = 0;
    }
    from->placements[axis] = cut;
    DT_TRY(find_dim(from, to, axis, dt_cut(0, 1), repeats, new_shape, carried));
    if (!*carried && cut.kind == DT_SIZED_SHARD) {
        DT_TRY(find_dim(from, to, axis, cut, repeats, new_shape, carried));
    }
    if (!*carried) {
        DT_TRY(dt_sized_cut(from, axis, &cut));
        DT_TRY(find_dim(from, to, axis, cut, repeats, new_shape, carried));
    }
    if (!*carried) {
        from->placements[axis] = to->placements[axis] = dt_replicate();
        /* A cut over one rank, or of no elements, is no cut at all. */
        *carried =
            from->mesh->grid.shape[axis] == 1 || dt_product((int)from->ndim, from->shape) == 0;
    }
    return DT_OK;
}

/* `kept` is `from` without the cuts that `to` cannot take. */
static dt_status carry_cuts(const dt_spec *from, dt_spec *kept, dt_spec *to, unsigned *lost) {
    int holder;
    DT_TRY(first_holder(from, &holder));
    *kept = dt_spec_replicated(from, ~0U);
    *to = dt_spec_replicated(to, ~0U);
    *lost = 0;
    for (int axis = 0; axis < dt_spec_axes(from); axis++) {
        dt_placement placement = from->placements[axis];
        bool carried = true;
        if (dt_is_sharded(placement)) {
            DT_TRY(carry_cut(kept, to, holder, axis, placement, &carried));
        } else {
            kept->placements[axis] = to->placements[axis] = placement;
        }
        *lost |= (unsigned)!carried << axis;
    }
    return DT_OK;
}

/* How many items of a dim make one index of the first dim of `to` that it is split into. */
static int64_t block_of(const dt_spec *from, int dim, const dt_spec *to) {
    int64_t before = dt_product(dim, from->shape);
    int64_t through = 1;
    for (int d = 0; d < to->ndim && through <= before; d++) {
        through *= to->shape[d];
    }
    bool splits = through % before == 0 && from->shape[dim] % (through / before) == 0;
    return splits ? from->shape[dim] / (through / before) : 1;
}

/* Sizes often come from a slice, and not from the user. Where a reshape would lose such a cut, it
 * is moved to the edges of the new dim's items, which costs less than a gather. */
static dt_status lay_out_reshape(const dt_spec *from, dt_spec *kept, dt_spec *to, bool *moves) {
    unsigned lost;
    DT_TRY(carry_cuts(from, kept, to, &lost));
    *moves = lost != 0;
    dt_spec aligned = *from;
    for (unsigned axes = lost & dt_axes_of_kind(from, DT_SIZED_SHARD); axes; axes &= axes - 1) {
        dt_placement *cut = &aligned.placements[__builtin_ctz(axes)];
        DT_TRY(dt_sizes_intern(0, NULL, block_of(from, cut->dim, to), &cut->sizes));
    }
    return memcmp(&aligned, from, sizeof *from) != 0 ? carry_cuts(&aligned, kept, to, &lost)
                                                     : DT_OK;
}

/* Takes `trial` for *spec if no element changes its rank. */
static dt_status adopt_if_same(dt_spec *spec, const dt_spec *trial, bool *same) {
    const dt_spec *both[2];
    DT_TRY(dt_spec_intern(spec, &both[0]));
    DT_TRY(dt_spec_intern(trial, &both[1]));
    DT_TRY(dt_same_ownership(both[0], both[1], same));
    *spec = *same ? *both[1] : *spec;
    return DT_OK;
}

static dt_status drop_margins(dt_spec *spec, int dim, bool even) {
    int64_t whole = spec->margins[dim].before + spec->shape[dim] + spec->margins[dim].after;
    dt_spec fewer_parts = *spec;
    dt_spec sized = *spec;
    fewer_parts.margins[dim] = (dt_margins){0, 0};
    bool strided = false;
    for (unsigned axes = dt_axes_cutting(spec, dim); axes; axes &= axes - 1) {
        int axis = __builtin_ctz(axes);
        dt_placement cut = spec->placements[axis];
        sized.placements[axis] = dt_cut(dim, 1);
        if (cut.parts > 0 && !strided) {
            int64_t parts = dt_ceil_div(spec->shape[dim], dt_ceil_div(whole, cut.parts));
            fewer_parts.placements[axis] = dt_cut_like(cut, dim, parts);
            strided = true;
        }
    }
    bool same = false;
    DT_TRY(strided ? adopt_if_same(spec, &fewer_parts, &same) : DT_OK);
    if (!same && !even) {
        int64_t *lengths;
        DT_TRY(dt_lengths_along(spec, dim, &lengths));
        dt_status status = dt_cut_to_lengths(&sized, dim, lengths);
        free(lengths);
        DT_TRY(status == DT_OK ? adopt_if_same(spec, &sized, &same) : status);
    }
    if (!same) {
        dt_cut_evenly(spec, dim);
        spec->margins[dim] = (dt_margins){0, 0};
    }
    return DT_OK;
}

/* ---- Each proof looks at every rank's piece, so the answers are kept. ---- */

typedef struct question {
    enum {
        OWNERSHIP,
        RESHAPE,
        MARGINS
    } kind;
    const dt_spec *a;
    const dt_spec *b;
    int dim; /* this and the next are for MARGINS */
    bool even;
} question;

typedef struct answer {
    dt_entry entry;
    question asked;
    bool same;
    const dt_spec *source;
    const dt_spec *reshaped;
} answer;

static dt_table answers;

static dt_status work_out(const question *q, answer *found) {
    if (q->kind == OWNERSHIP) {
        return compare_pieces(q->a, q->b, &found->same);
    }
    dt_spec draft = *q->b;
    dt_spec kept;
    bool moves = false;
    DT_TRY(q->kind == RESHAPE ? lay_out_reshape(q->a, &kept, &draft, &moves)
                              : drop_margins(&draft, q->dim, q->even));
    found->source = q->a;
    DT_TRY(moves ? dt_spec_intern(&kept, &found->source) : DT_OK);
    return dt_spec_intern(&draft, &found->reshaped);
}

static dt_status ask(question q, const answer **result) {
    uint64_t hash = dt_mix(dt_facts(q.a)->entry.hash, dt_facts(q.b)->entry.hash);
    hash ^= hash >> 32;
    for (dt_entry *entry = dt_table_chain(&answers, hash); entry; entry = entry->next) {
        const question *old = &((const answer *)entry)->asked;
        if (old->a == q.a && old->b == q.b && old->kind == q.kind && old->dim == q.dim &&
            old->even == q.even) {
            *result = (const answer *)entry;
            return DT_OK;
        }
    }
    answer *made = malloc(sizeof *made);
    if (!made) {
        return dt_no_memory();
    }
    *made = (answer){.entry.hash = hash, .asked = q};
    dt_status status = work_out(&q, made);
    if (status == DT_OK) {
        status = dt_table_insert(&answers, &made->entry);
    }
    if (status != DT_OK) {
        free(made);
        return status;
    }
    dt_caches.bytes += sizeof *made;
    *result = made;
    return DT_OK;
}

dt_status dt_same_ownership(const dt_spec *a, const dt_spec *b, bool *same) {
    const answer *found;
    DT_TRY(ask((question){OWNERSHIP, .a = a, .b = b}, &found));
    *same = found->same;
    return DT_OK;
}

dt_status dt_reshape_layout(const dt_spec *from, const dt_spec *to, const dt_spec **result,
                            const dt_spec **source) {
    const answer *found;
    DT_TRY(ask((question){RESHAPE, .a = from, .b = to}, &found));
    *result = found->reshaped;
    *source = found->source;
    return DT_OK;
}

dt_status dt_drop_margins(dt_spec *spec, int dim, bool even) {
    const dt_spec *window;
    const answer *found;
    DT_TRY(dt_spec_intern(spec, &window));
    DT_TRY(ask((question){MARGINS, window, window, dim, even}, &found));
    *spec = *found->reshaped;
    return DT_OK;
}

static bool discard(dt_entry *entry) {
    dt_caches.bytes -= sizeof(answer);
    free(entry);
    return true;
}

void dt_reshapes_sweep(void) {
    dt_table_sweep(&answers, discard);
}
