/* The halo exchange, as ordinary transfers. In each round, every piece gets what it needs from the
 * piece at one distance. Those parts keep their order, so together they are a tensor, which the
 * senders hold with one list of sizes and the receivers with another. */
#include "ops/images/halo.h"

#include <stdlib.h>

#include "dispatch/assign.h"
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "layout/cuts.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

/* ---- Pieces ---- */

/* Which piece of a dim a position of the mesh holds. */
static int piece_at(const dt_spec *spec, int dim, int position) {
    int piece = 0;
    for (unsigned axes = dt_axes_cutting(spec, dim); axes; axes &= axes - 1) {
        int axis = __builtin_ctz(axes);
        piece *= spec->mesh->grid.shape[axis];
        piece += dt_mesh_coordinate(spec->mesh, position, axis);
    }
    return piece;
}

static int positions_of(const dt_spec *spec) {
    return spec->mesh ? spec->mesh->size : 1;
}

static dt_ranges new_ranges(dt_chain *c, int count) {
    dt_range *of = c->status == DT_OK ? calloc((size_t)count, sizeof *of) : NULL;
    c->status = of || c->status != DT_OK ? c->status : dt_no_memory();
    return (dt_ranges){of ? count : 0, of};
}

dt_ranges dt_chain_ranges(dt_chain *c, const dt_spec *spec, int dim) {
    int64_t *lengths = NULL;
    c->status = c->status == DT_OK ? dt_lengths_along(spec, dim, &lengths) : c->status;
    dt_ranges ranges = new_ranges(c, piece_at(spec, dim, positions_of(spec) - 1) + 1);
    for (int position = 0; lengths && ranges.of && position < positions_of(spec); position++) {
        ranges.of[piece_at(spec, dim, position)].hi = lengths[position];
    }
    for (int i = 1; i < ranges.count; i++) {
        ranges.of[i].lo = ranges.of[i - 1].hi;
        ranges.of[i].hi += ranges.of[i].lo;
    }
    free(lengths);
    return ranges;
}

dt_spec dt_chain_cut_to(dt_chain *c, const dt_spec *like, int dim, dt_ranges ranges) {
    dt_spec draft = *like;
    int64_t *lengths = calloc((size_t)positions_of(like), sizeof *lengths);
    c->status = lengths || c->status != DT_OK ? c->status : dt_no_memory();
    if (lengths && ranges.of && c->status == DT_OK) {
        for (int position = 0; position < positions_of(like); position++) {
            dt_range range = ranges.of[piece_at(like, dim, position)];
            lengths[position] = range.hi - range.lo;
        }
        draft.shape[dim] = lengths[0];
        c->status = dt_cut_to_lengths(&draft, dim, lengths);
    }
    free(lengths);
    const dt_spec *resolved = dt_chain_intern(c, &draft);
    return resolved ? *resolved : draft;
}

dt_spec dt_resized(const dt_spec *like, int dim, int64_t size) {
    dt_spec draft = *like;
    if (size != like->shape[dim]) {
        draft.shape[dim] = size;
        dt_cut_evenly(&draft, dim);
    }
    return draft;
}

dt_operand dt_chain_recut(dt_chain *c, dt_operand x, int dim, const dt_spec *like, int like_dim) {
    if (!x.tensor) {
        return x;
    }
    dt_spec draft = dt_spec_gathered(x.tensor->spec, dim);
    for (unsigned axes = dt_axes_cutting(like, like_dim); axes; axes &= axes - 1) {
        dt_placement cut = like->placements[__builtin_ctz(axes)];
        draft.placements[__builtin_ctz(axes)] =
            cut.parts > 1 ? dt_cut(dim, 1) : dt_cut_like(cut, dim, 1);
    }
    return dt_chain_move(c, x, &draft);
}

dt_operand dt_chain_unstride(dt_chain *c, dt_operand x, int dim) {
    return x.tensor ? dt_chain_recut(c, x, dim, x.tensor->spec, dim) : x;
}

/* ---- Exchanging ---- */

enum {
    X,
    DIM,
    NEEDED,
    OWNED,
    WRAPS,
    FILL
};

typedef struct exchange {
    dt_chain chain;
    int dim;
    dt_ranges needed;
    dt_ranges owned;
    int64_t size;       /* of the whole dim */
    dt_ranges of_whole; /* the parts that go in one round, as indices of the pieces */
    dt_ranges of_halo;
} exchange;

static dt_operand as_list(dt_ranges ranges) {
    return dt_list(2 * (int64_t)ranges.count, (const int64_t *)ranges.of);
}

static dt_ranges as_ranges(const dt_operand *list) {
    return (dt_ranges){(int)(list->scalar.integer / 2), list->data};
}

/* A view of each rank's own part. */
static dt_tensor *view_parts(exchange *e, const dt_tensor *tensor, dt_ranges parts) {
    dt_chain *c = &e->chain;
    dt_spec draft = dt_chain_cut_to(c, tensor->spec, e->dim, parts);
    dt_tensor *view = dt_chain_alias(c, tensor, &draft).tensor;
    if (view && dt_tensor_piece(view)->numel > 0) {
        int own = draft.mesh ? piece_at(&draft, e->dim, draft.mesh->home) : 0;
        view->offset += parts.of[own].lo * view->stride[e->dim];
    }
    return view;
}

/* Finds what each piece needs of the one at a distance, whose range counts as shifted. */
static bool find_parts(exchange *e, int distance, int64_t shift) {
    bool any = false;
    memset(e->of_whole.of, 0, (size_t)e->owned.count * sizeof(dt_range));
    memset(e->of_halo.of, 0, (size_t)e->owned.count * sizeof(dt_range));
    for (int i = (int)dt_max(-distance, 0); i < e->owned.count - dt_max(distance, 0); i++) {
        dt_range needed = e->needed.of[i];
        int64_t start = e->owned.of[i + distance].lo + shift;
        int64_t lo = dt_max(needed.lo, start);
        int64_t hi = dt_min(needed.hi, e->owned.of[i + distance].hi + shift);
        if (lo < hi) {
            e->of_whole.of[i + distance] = (dt_range){lo - start, hi - start};
            e->of_halo.of[i] = (dt_range){lo - needed.lo, hi - needed.lo};
            any = true;
        }
    }
    return any;
}

static void run_rounds(exchange *e, dt_tensor *whole, dt_tensor *halo, int64_t shift, bool sums) {
    dt_chain *c = &e->chain;
    for (int distance = 1 - e->owned.count; distance < e->owned.count; distance++) {
        if (c->status == DT_OK && find_parts(e, distance, shift)) {
            dt_tensor *sources = view_parts(e, whole, e->of_whole);
            dt_tensor *copies = view_parts(e, halo, e->of_halo);
            if (c->status == DT_OK) {
                c->status =
                    sums ? dt_add_to_window(sources, copies) : dt_transfer(sources, copies, true);
            }
        }
    }
}

/* Fills what the halo has of the range [lo, hi). */
static void fill_range(exchange *e, dt_tensor *halo, int64_t lo, int64_t hi, dt_scalar value) {
    bool any = false;
    for (int i = 0; i < e->of_halo.count; i++) {
        dt_range needed = e->needed.of[i];
        dt_range part = {dt_max(lo, needed.lo), dt_min(hi, needed.hi)};
        any |= part.lo < part.hi;
        e->of_halo.of[i] = part.lo < part.hi ? (dt_range){part.lo - needed.lo, part.hi - needed.lo}
                                             : (dt_range){0, 0};
    }
    dt_tensor *view = any ? view_parts(e, halo, e->of_halo) : NULL;
    if (view) {
        e->chain.status = dt_fill(view, value);
    }
}

static uint64_t identify(const dt_call *call) {
    const dt_operand *in = call->arguments;
    uint64_t hash = dt_mix(dt_facts(dt_input(call, X))->entry.hash, (uint64_t)call->count);
    for (int i = DIM; i < call->count; i++) {
        hash = dt_mix_scalar(hash, in[i].scalar);
        if (i == NEEDED || i == OWNED) {
            hash = dt_hash(in[i].data, (size_t)in[i].scalar.integer * sizeof(int64_t), hash);
        }
    }
    return dt_identity_with(in[X].tensor, hash);
}

static dt_status run_exchange(const dt_call *call, bool sums, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    exchange e = {.chain.status = dt_tensor_read(in[X].tensor),
                  .dim = (int)in[DIM].scalar.integer,
                  .needed = as_ranges(&in[NEEDED]),
                  .owned = as_ranges(&in[OWNED])};
    dt_chain *c = &e.chain;
    e.size = e.owned.of[e.owned.count - 1].hi;
    e.of_whole = new_ranges(c, e.owned.count);
    e.of_halo = new_ranges(c, e.owned.count);
    dt_spec draft = dt_chain_cut_to(c, dt_input(call, X), e.dim, sums ? e.owned : e.needed);
    dt_tensor *out = dt_chain_new(c, &draft).tensor;
    if (out && e.of_whole.of && e.of_halo.of) {
        int turns = in[WRAPS].scalar.integer != 0;
        dt_tensor_set_identity(out, identify(call));
        if (sums) {
            c->status = dt_fill(out, dt_integer(0));
        } else if (!turns) {
            fill_range(&e, out, INT64_MIN, 0, in[FILL].scalar);
            fill_range(&e, out, e.size, INT64_MAX, in[FILL].scalar);
        }
        for (int turn = -turns; turn <= turns; turn++) {
            run_rounds(&e, sums ? out : in[X].tensor, sums ? in[X].tensor : out, turn * e.size,
                       sums);
        }
        dt_tensor_set_identity(out, identify(call));
    }
    free(e.of_whole.of);
    free(e.of_halo.of);
    return dt_chain_end(c, dt_of(out), result);
}

static dt_status halo(const dt_call *call, dt_tensor **result) {
    return run_exchange(call, false, result);
}

static dt_status sum_halo(const dt_call *call, dt_tensor **result) {
    return run_exchange(call, true, result);
}

/* Each of the two rows is the other's derivative. */
static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    int dim = (int)in[DIM].scalar.integer;
    bool sums = b->call->op->compose == sum_halo;
    dt_spec result = dt_chain_cut_to(c, b->specs[X], dim, as_ranges(&in[sums ? OWNED : NEEDED]));
    b->grads[X] =
        DT_DO(c, sums ? "halo" : "sum_halo", dt_chain_recut(c, b->grad, dim, &result, dim), in[DIM],
              in[NEEDED], in[OWNED], in[WRAPS]);
}

static bool are_same(dt_ranges a, dt_ranges b) {
    bool same = true;
    for (int i = 0; same && i < a.count && i < b.count; i++) {
        bool empty = a.of[i].lo == a.of[i].hi && b.of[i].lo == b.of[i].hi;
        same = empty || (a.of[i].lo == b.of[i].lo && a.of[i].hi == b.of[i].hi);
    }
    return same;
}

dt_operand dt_chain_halo(dt_chain *c, dt_operand x, int dim, dt_ranges ranges, dt_operand fill) {
    if (!x.tensor) {
        return x;
    }
    dt_ranges owned = dt_chain_ranges(c, x.tensor->spec, dim);
    if (!are_same(owned, ranges)) {
        x = DT_DO(c, "halo", dt_chain_reduce_partials(c, x), dt_whole(dim), as_list(ranges),
                  as_list(owned), dt_whole(!dt_is_given(&fill)), fill);
    }
    free(owned.of);
    return x;
}

dt_operand dt_chain_sum_halo(dt_chain *c, dt_operand halo, int dim, dt_ranges ranges,
                             const dt_spec *whole) {
    dt_ranges owned = dt_chain_ranges(c, whole, dim);
    if (!are_same(owned, ranges)) {
        halo = DT_DO(c, "sum_halo", halo, dt_whole(dim), as_list(ranges), as_list(owned));
    }
    free(owned.of);
    return halo;
}

#define EXCHANGE                                                                    \
    DT_TENSOR("x"), DT_INTEGER("dim"), DT_INTEGERS("needed"), DT_INTEGERS("owned"), \
        DT_BOOLEAN("wraps", .optional = true)

static dt_op rows[] = {
    {.name = "halo",
     .parameters = DT_PARAMETERS(EXCHANGE, DT_REAL("fill", .optional = true)),
     .compose = halo,
     .derivative = derivative},
    {.name = "sum_halo",
     .parameters = DT_PARAMETERS(EXCHANGE),
     .compose = sum_halo,
     .derivative = derivative},
};

DT_OPS("convolution", rows)
