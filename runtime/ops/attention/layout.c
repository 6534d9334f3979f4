/* Context parallelism: the layout in which attention on a sharded sequence runs.
 *
 * The ranks that cut the sequence share out the groups of heads as far as those divide, which takes
 * one all-to-all for each tensor. The rest still cut the sequence, and form a ring. So 64 ranks
 * with 8 key heads work as 8 rings of 8, on a mesh whose axis has been split in two. */
#include "comm/world.h"
#include "ops/attention/attention.h"

enum {
    /* Under a causal mask, later queries have more work. With this many stripes of the sequence on
     * each rank, the busiest has about 1/16 more than the mean at each step of the ring. */
    STRIPES = 16,
    NARROWEST_STRIPE = 32,
    SHORTEST_STRIPED = 2048 /* a shorter sequence is not worth a second copy of q and the result */
};

/* A mesh of the same ranks, and the placements of q on it. */
typedef struct layout {
    int axes;
    int32_t shape[DT_MAX_AXES];
    dt_placement placements[DT_MAX_AXES];
    const dt_mesh *mesh;
} layout;

static bool cuts(dt_placement placement, int dim) {
    return dt_is_sharded(placement) && placement.dim == dim;
}

bool dt_attention_is_cut(const dt_operand *in) {
    const dt_spec *q = in[Q].tensor->spec;
    const dt_spec *k = in[K].tensor->spec;
    for (int axis = 0; q->mesh == k->mesh && axis < dt_spec_axes(q); axis++) {
        if (q->mesh->grid.shape[axis] > 1 && cuts(q->placements[axis], 2) &&
            cuts(k->placements[axis], 2)) {
            return true;
        }
    }
    return false;
}

static int64_t common_divisor(int64_t a, int64_t b) {
    while (b > 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Keeps the cuts of the batch, and those of the heads that leave groups whole. Any other cut
 * becomes one of the sequence. Gives into how many equal parts the groups may still be cut. */
static int64_t keep_cuts(const dt_spec *q, const dt_spec *k, dt_placement *kept) {
    int64_t groups = k->shape[1];
    for (int axis = 0; axis < dt_spec_axes(q); axis++) {
        dt_placement had = (dt_is_sharded(q->placements[axis]) ? q : k)->placements[axis];
        int64_t ways = q->mesh->grid.shape[axis];
        ways *= had.kind == DT_STRIDED_SHARD ? had.parts : 1;
        bool is_even = (had.kind == DT_SHARD || had.kind == DT_STRIDED_SHARD) && groups % ways == 0;
        if (cuts(had, 1) && (is_even || q->shape[1] == k->shape[1])) {
            groups = is_even ? groups / ways : 1;
        } else if (!cuts(had, 0) && !(cuts(had, 2) && had.kind == DT_STRIDED_SHARD)) {
            had = dt_is_sharded(had) ? dt_cut(2, 1) : dt_replicate();
        }
        kept[axis] = had;
    }
    return dt_max(groups, 1);
}

static void add_axis(layout *l, int64_t size, dt_placement placement) {
    l->shape[l->axes] = (int32_t)size;
    l->placements[l->axes++] = placement;
}

/* Where a later axis cuts the heads already, the new cut goes within each of its parts, so that
 * data moves along this axis only. Neighbouring ranks, whose links are the fastest, swap heads. */
static layout split_axes(const dt_spec *q, const dt_spec *k) {
    const dt_grid *grid = &q->mesh->grid;
    dt_placement kept[DT_MAX_AXES];
    int64_t groups = keep_cuts(q, k, kept);
    layout l = {0};
    for (int axis = 0; axis < grid->ndim; axis++) {
        int64_t size = grid->shape[axis];
        int64_t by_heads = cuts(kept[axis], 2) ? common_divisor(groups, size) : 1;
        if (by_heads == 1 || (by_heads < size && l.axes + grid->ndim - axis == DT_MAX_AXES)) {
            add_axis(&l, size, kept[axis]);
            continue;
        }
        int64_t parts = 1;
        for (int later = axis + 1; later < grid->ndim; later++) {
            parts *= cuts(kept[later], 1) ? grid->shape[later] : 1;
        }
        if (by_heads < size) {
            add_axis(&l, size / by_heads, dt_cut(2, 1));
        }
        add_axis(&l, by_heads, dt_cut(1, parts));
        groups /= by_heads;
    }
    return l;
}

/* A short window evens the work by itself, and without stripes most hops are hidden. A script that
 * has striped the sequence already keeps its stripes. */
static void balance(layout *l, const dt_operand *in) {
    int64_t time = in[Q].tensor->spec->shape[2];
    int64_t window = in[WINDOW].scalar.integer;
    int64_t ranks = 1;
    for (int axis = 0; axis < l->axes; axis++) {
        ranks *= cuts(l->placements[axis], 2) ? l->shape[axis] : 1;
    }
    bool is_short = window && window < time / 2;
    int64_t stripes = window && !is_short && time >= SHORTEST_STRIPED
                          ? dt_min(time / ranks / NARROWEST_STRIPE, STRIPES)
                          : 1;
    for (int axis = 0; axis < l->axes; axis++) {
        dt_placement *cut = &l->placements[axis];
        bool is_striped =
            cut->kind == DT_STRIDED_SHARD && cut->parts >= stripes / 2 && cut->parts <= 4 * STRIPES;
        if (cuts(*cut, 2) && (is_short || !is_striped)) {
            *cut = dt_cut(2, stripes);
        }
    }
}

/* The dim of an operand that goes with a dim of q, or -1 if it stays whole there. The mask and the
 * documents keep all keys, so that only k and v go round the ring. */
static int dim_for(const dt_operand *in, int operand, int dim) {
    const dt_spec *spec = in[operand].tensor->spec;
    if (operand <= V) {
        return dim;
    }
    int own = operand == MASK                    ? dim + (int)spec->ndim - 4
              : operand == DOCUMENTS && dim == 0 ? 0
                                                 : -1;
    return own >= 0 && spec->shape[own] == in[Q].tensor->spec->shape[dim] ? own : -1;
}

/* A bfloat16 gradient is rounded before it goes back, as it would be on arrival. */
static dt_operand place(dt_chain *c, const layout *l, const dt_operand *in, int operand) {
    dt_spec draft = dt_spec_replicated(in[operand].tensor->spec, ~0U);
    draft.mesh = l->mesh;
    for (int axis = 0; axis < l->axes; axis++) {
        dt_placement cut = l->placements[axis];
        cut.dim = dt_is_sharded(cut) ? dim_for(in, operand, cut.dim) : -1;
        draft.placements[axis] = cut.dim < 0 ? dt_replicate() : cut;
    }
    const dt_spec *goal = dt_chain_intern(c, &draft);
    if (goal == in[operand].tensor->spec) {
        return in[operand];
    }
    dt_operand rounding =
        draft.dtype == DT_BFLOAT16 && operand <= V ? dt_whole(DT_BFLOAT16) : dt_none();
    return dt_chain_run(c, "redistribute",
                        (dt_call){.goal = goal, DT_ARGUMENTS(in[operand], rounding)}, NULL);
}

void dt_attention_lay_out(dt_chain *c, dt_operand *in) {
    const dt_mesh *mesh = in[Q].tensor->spec->mesh;
    layout l = split_axes(in[Q].tensor->spec, in[K].tensor->spec);
    balance(&l, in);
    l.mesh = mesh;
    if (c->status == DT_OK && l.axes > mesh->grid.ndim) {
        c->status = dt_mesh_intern((dt_job){dt_world.rank, dt_world.size}, l.axes, l.shape,
                                   mesh->ranks, mesh->size, NULL, mesh->grid.device, &l.mesh);
    }
    for (int i = 0; c->status == DT_OK && i < FORWARD_ARGUMENTS; i++) {
        if (in[i].tensor && in[i].tensor->spec->mesh) {
            in[i] = place(c, &l, in, i);
        }
    }
}
