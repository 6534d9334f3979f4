/* Ring attention. The queries stay, and at each step every rank works on another rank's keys.
 *
 * A hop is an async transfer of k and v to their own layout on a rotated mesh. So a piece always
 * knows its global positions, whatever the sizes are. Each hop starts before the kernel of the step
 * before it, and all ranks make the same hops, which follow from the shapes alone. */
#include "comm/world.h"
#include "dispatch/assign.h"
#include "dispatch/identify.h"
#include "dispatch/launch.h"
#include "ops/attention/attention.h"
#include "tensor/transfer.h"

typedef struct ring {
    dt_chain *c;
    const dt_operand *given;
    const dt_mesh *mesh;
    unsigned axes;
    int size;
    int step; /* a rank has the keys of the one that is this many places before it */
    int next; /* the next step that is not wholly hidden, or `size` */
    dt_operand in[BACKWARD_ARGUMENTS]; /* with this step's k and v */
    dt_operand coming[V + 1];          /* the next step's */
} ring;

/* The mesh position that is some places further round the ring. */
static int further(const ring *r, int position, int places) {
    for (int axis = r->mesh->grid.ndim - 1; axis >= 0; axis--) {
        if (r->axes >> axis & 1) {
            int size = r->mesh->grid.shape[axis];
            int own = dt_mesh_coordinate(r->mesh, position, axis);
            position += ((own + places) % size - own) * r->mesh->step[axis];
            places = (own + places) / size;
        }
    }
    return position;
}

static dt_status rotate_mesh(const ring *r, int step, const dt_mesh **result) {
    const dt_mesh *mesh = r->mesh;
    const char *names[DT_MAX_AXES];
    int32_t *ranks = malloc((size_t)mesh->size * sizeof *ranks);
    if (!ranks) {
        return dt_no_memory();
    }
    for (int position = 0; position < mesh->size; position++) {
        ranks[position] = mesh->ranks[further(r, position, step)];
    }
    for (int axis = 0; axis < DT_MAX_AXES; axis++) {
        names[axis] = mesh->grid.names[axis];
    }
    dt_status status =
        dt_mesh_intern((dt_job){dt_world.rank, dt_world.size}, mesh->grid.ndim, mesh->grid.shape,
                       ranks, mesh->size, *names[0] ? names : NULL, mesh->grid.device, result);
    free(ranks);
    return status;
}

/* Both meshes have the same ranks, so the copy can keep the identity of x. */
static dt_status start_hop(const ring *r, dt_tensor *x, int step, dt_tensor **result) {
    dt_spec draft = *x->spec;
    const dt_spec *spec;
    dt_tensor *moved;
    DT_TRY(rotate_mesh(r, step, &draft.mesh));
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_read(x));
    DT_TRY(dt_tensor_new(spec, &moved));
    dt_tensor_set_identity(moved, dt_tensor_identity(x));
    dt_context.implicit_work = true;
    dt_status status = dt_transfer(x, moved, false);
    dt_context.implicit_work = false;
    return dt_tensor_yield(status, moved, result);
}

static dt_operand hop(const ring *r, dt_operand x, int step) {
    dt_tensor *moved = NULL;
    dt_status status = r->c->status == DT_OK ? start_hop(r, x.tensor, step, &moved) : r->c->status;
    return dt_chain_adopt(r->c, status, &moved);
}

/* ---- The steps ---- */

/* From the first to the last index of the sequence that a position holds. */
static dt_range extent(const ring *r, int operand, int position) {
    dt_piece piece;
    dt_status status = dt_piece_init(&piece, r->given[operand].tensor->spec, position);
    dt_range held = {0, 0};
    if (status == DT_OK && piece.count[2] > 0) {
        held = (dt_range){piece.ranges[2][0].lo, piece.ranges[2][piece.count[2] - 1].hi};
    }
    dt_piece_destroy(&piece);
    r->c->status = r->c->status == DT_OK ? status : r->c->status;
    return held;
}

/* Whether no rank's queries can see the keys that it would get. */
static bool is_hidden(const ring *r, int step) {
    const dt_operand *in = r->given;
    dt_sight sight = dt_sight_of(in, in[Q].tensor->spec->shape[2], in[K].tensor->spec->shape[2]);
    for (int place = 0; place < r->size; place++) {
        dt_range keys = extent(r, K, further(r, 0, place));
        dt_range queries = extent(r, Q, further(r, 0, place + step));
        int64_t lo = in[LENGTH].tensor ? 0 : dt_keys_seen(sight, queries.lo).lo;
        int64_t hi = dt_keys_seen(sight, queries.hi - 1).hi;
        if (queries.lo < queries.hi && dt_max(lo, keys.lo) < dt_min(hi, keys.hi)) {
            return false;
        }
    }
    return true;
}

static void fetch_next(ring *r) {
    r->next = r->step + 1;
    while (r->next < r->size && is_hidden(r, r->next)) {
        r->next++;
    }
    for (int i = K; r->next < r->size && i <= V; i++) {
        r->coming[i] = hop(r, r->in[i], r->next);
    }
}

static ring start(dt_chain *c, const dt_operand *in, int count) {
    const dt_spec *q = in[Q].tensor->spec;
    ring r = {c, in, q->mesh, dt_axes_cutting(q, 2), .size = 1};
    for (int axis = 0; axis < dt_spec_axes(q); axis++) {
        r.size *= r.axes >> axis & 1 ? q->mesh->grid.shape[axis] : 1;
    }
    memcpy(r.in, in, (size_t)count * sizeof *in);
    for (int i = SCALE; c->status == DT_OK && i <= LENGTH; i++) {
        dt_tensor *moved = NULL;
        if (in[i].tensor) {
            r.in[i] = dt_chain_adopt(c, dt_tensor_on(in[i].tensor, q->device, &moved), &moved);
        }
    }
    fetch_next(&r);
    return r;
}

/* Gives false after the last step. */
static bool advance(ring *r) {
    for (int i = K; i <= V; i++) {
        if (r->step > 0) {
            dt_chain_drop(r->c, r->in[i]);
        }
        r->in[i] = r->coming[i];
    }
    r->step = r->next;
    if (r->step < r->size) {
        fetch_next(r);
    }
    return r->step < r->size && r->c->status == DT_OK;
}

/* ---- A step's kernel. Dispatch would gather the keys, so it is launched from here ---- */

/* The arguments as they were given stand for every step's in the decision's dtypes and label. */
static dt_status launch(const ring *r, const dt_op *op, dt_tensor *const *results, bool in_place) {
    dt_call call = {op, op->parameter_count, .arguments = r->given};
    const dt_decision *decided;
    DT_TRY(dt_decide(&call, false, &decided));
    dt_tensor *inputs[BACKWARD_ARGUMENTS];
    for (int i = 0; i < call.count; i++) {
        inputs[i] = r->in[i].tensor;
        DT_TRY(inputs[i] ? dt_tensor_read(inputs[i]) : DT_OK);
    }
    uint64_t identity;
    DT_TRY(dt_identify(&call, decided, &identity));
    for (int i = 0; i < DT_MAX_RESULTS && results[i]; i++) {
        dt_tensor_set_identity(results[i], dt_mix(dt_mix(identity, r->step), i));
    }
    dt_decision decision = *decided;
    decision.in_place = in_place;
    return dt_launch_primitive(&call, &decision, inputs, results);
}

/* The results are laid out as the drafts, and have the math dtype. The first one may be given. */
static void run_step(const ring *r, const char *name, const dt_spec *drafts, dt_operand *results) {
    dt_chain *c = r->c;
    const dt_op *op = dt_op_find(name);
    dt_tensor *made[DT_MAX_RESULTS] = {results[0].tensor};
    bool in_place = made[0] != NULL;
    for (int i = in_place; i < op->result_count; i++) {
        dt_spec draft = drafts[i];
        draft.dtype = dt_math_dtype(r->given[Q].tensor->spec->dtype);
        results[i] = dt_chain_new(c, &draft);
        made[i] = results[i].tensor;
    }
    c->status = c->status == DT_OK ? launch(r, op, made, in_place) : c->status;
}

/* ---- Forward ---- */

/* Makes `whole` the out and lse of its own keys and those of `part`, which it overwrites. */
static dt_status merge(const dt_operand *whole, const dt_operand *part) {
    dt_chain c = {0};
    const dt_operand *sides[] = {whole, part};
    dt_operand shift = DT_DO(&c, "maximum", dt_lse_shift(&c, whole[1]), dt_lse_shift(&c, part[1]));
    dt_operand sums[2];
    for (int i = 0; i < 2; i++) {
        dt_operand factor =
            DT_DO(&c, "exp", DT_DO(&c, "sub", dt_lse_shift(&c, sides[i][1]), shift));
        sums[i] = DT_DO(&c, "mul", dt_lse_sum(&c, sides[i][1]), factor);
    }
    dt_operand sum = DT_DO(&c, "add", sums[0], sums[1]);
    for (int i = 0; i < 2; i++) {
        DT_DO_IN_PLACE(&c, "mul", sides[i][0], dt_divide_by_sum(&c, sums[i], sum));
    }
    DT_DO_IN_PLACE(&c, "add", whole[0], part[0]);
    dt_operand lse = dt_chain_cat(&c, shift, sum, 3);
    c.status = c.status == DT_OK ? dt_assign(whole[1].tensor, NULL, 0, &lse) : c.status;
    return dt_chain_end(&c, dt_none(), NULL);
}

void dt_ring_forward(dt_chain *c, const dt_operand *in, dt_operand *results) {
    dt_spec drafts[] = {*in[Q].tensor->spec, *in[Q].tensor->spec};
    drafts[0].shape[3] = in[V].tensor->spec->shape[3];
    drafts[1].shape[3] = 2;
    ring r = start(c, in, FORWARD_ARGUMENTS);
    run_step(&r, "attention_forward", drafts, results);
    while (advance(&r)) {
        dt_operand part[2] = {0};
        run_step(&r, "attention_forward", drafts, part);
        c->status = c->status == DT_OK ? merge(results, part) : c->status;
        dt_chain_drop(c, part[0]);
        dt_chain_drop(c, part[1]);
    }
    dt_operand wide = results[0];
    results[0] = dt_chain_cast(c, wide, in[Q].tensor->spec->dtype);
    if (results[0].tensor != wide.tensor) {
        dt_chain_drop(c, wide);
    }
}

/* ---- Backward ---- */

/* Adds a term to a sum and frees it. Either may have no tensor yet. */
static void absorb(dt_chain *c, dt_operand *sum, dt_operand term) {
    if (!sum->tensor) {
        *sum = term;
    } else if (term.tensor) {
        DT_DO_IN_PLACE(c, "add", *sum, term);
        dt_chain_drop(c, term);
    }
}

/* A rank holds a term of the mask's gradient where the mask is broadcast to its queries. */
static dt_operand derive_mask(const ring *r) {
    dt_spec draft = *r->in[MASK].tensor->spec;
    for (int axis = 0; axis < dt_spec_axes(&draft); axis++) {
        if (dt_is_sharded(r->in[Q].tensor->spec->placements[axis]) &&
            !dt_is_sharded(draft.placements[axis])) {
            draft.placements[axis] = dt_partial(DT_SUM);
        }
    }
    dt_operand term = {0};
    run_step(r, "attention_mask_backward", &draft, &term);
    return term;
}

/* The gradients of k and v so far are awaited only after the kernel. */
static void derive_step(const ring *r, bool of_mask, dt_operand *grads) {
    if (r->c->status != DT_OK) {
        return;
    }
    dt_spec drafts[] = {*r->in[Q].tensor->spec, *r->in[K].tensor->spec, *r->in[V].tensor->spec};
    dt_operand terms[V + 1] = {grads[Q]};
    run_step(r, "attention_backward", drafts, terms);
    absorb(r->c, &grads[MASK], of_mask ? derive_mask(r) : dt_none());
    absorb(r->c, &grads[K], terms[K]);
    absorb(r->c, &grads[V], terms[V]);
}

/* The gradients of k and v follow them one step behind, and gather each rank's terms. A rank's own
 * keys come last, so that their kernel hides the hop that brings their gradients home. */
void dt_ring_backward(dt_chain *c, const dt_operand *in, bool of_mask, dt_operand *grads) {
    dt_spec wide = *in[Q].tensor->spec;
    wide.dtype = dt_math_dtype(wide.dtype);
    ring r = start(c, in, BACKWARD_ARGUMENTS);
    grads[Q] = dt_chain_full(c, &wide, dt_real(0));
    while (advance(&r)) {
        derive_step(&r, of_mask, grads);
        for (int i = K; i <= V; i++) {
            dt_operand sent = grads[i];
            grads[i] = hop(&r, sent, r.next % r.size);
            dt_chain_drop(c, sent);
        }
    }
    r.in[K] = in[K];
    r.in[V] = in[V];
    derive_step(&r, of_mask, grads);
}
