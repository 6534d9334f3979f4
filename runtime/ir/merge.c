/* Merging small collectives. Each is put off until something needs it, and by then others of its
 * kind may be waiting too. They then travel as one bucket, which costs one latency. */
#include "ir/program.h"
#include "layout/bucket.h"

enum {
    SMALL_BYTES = 64 << 10,
    MOST_MEMBERS = 64
};

/* Transfers with equal kinds can share a bucket. */
typedef struct kind {
    const dt_mesh *mesh;
    dt_dtype dtype;
    unsigned axes;
    unsigned replicated;
    int32_t unused;    /* so that there is no padding to compare */
    dt_placement from; /* a Shard's dim does not count */
    dt_placement to;
} kind;

typedef struct queue {
    kind kind;
    int count;
    const dt_instruction *members[MOST_MEMBERS];
} queue;

typedef struct merging {
    dt_program *program;
    dt_code out;
    DT_LIST(queue) queues;
} merging;

/* A plain Shard on the one axis that cuts its dim, into equal pieces. */
static bool is_even_shard(const dt_spec *spec, int axis) {
    dt_placement cut = spec->placements[axis];
    return cut.kind == DT_SHARD && dt_axes_cutting(spec, cut.dim) == 1U << axis &&
           spec->shape[cut.dim] % spec->mesh->grid.shape[axis] == 0;
}

/* An all-reduce on any axes, or an even all-gather or reduce-scatter on one. */
static bool find_kind(const dt_instruction *transfer, kind *k) {
    if (transfer->work.kind != DT_WORK_TRANSFER) {
        return false;
    }
    const dt_spec *to = transfer->views[0].spec;
    const dt_spec *from = transfer->views[1].spec;
    int64_t bytes = dt_facts(to)->numel * dt_dtype_size(to->dtype);
    if (!to->mesh || from->mesh != to->mesh || bytes == 0 || bytes > SMALL_BYTES ||
        dt_has_margins(from) || dt_has_margins(to)) {
        return false;
    }
    *k = (kind){to->mesh, to->dtype, .replicated = dt_axes_of_kind(from, DT_REPLICATE)};
    for (int axis = 0; axis < dt_spec_axes(to); axis++) {
        dt_placement had = from->placements[axis];
        dt_placement goal = to->placements[axis];
        bool moves = !dt_same_placement(had, goal);
        bool reduces = had.kind == DT_PARTIAL && goal.kind == DT_REPLICATE;
        bool gathers = is_even_shard(from, axis) && goal.kind == DT_REPLICATE &&
                       dt_axes_cutting(to, had.dim) == 0;
        bool scatters = had.kind == DT_PARTIAL && is_even_shard(to, axis) &&
                        dt_axes_cutting(from, goal.dim) == 0;
        had.dim = goal.dim = 0;
        bool alike = reduces && dt_same_placement(had, k->from) && k->to.kind == DT_REPLICATE;
        if (moves ? !(k->axes ? alike : reduces || gathers || scatters) : had.kind == DT_PARTIAL) {
            return false;
        }
        if (moves) {
            k->axes |= 1U << axis;
            k->from = had;
            k->to = goal;
        }
    }
    return k->axes != 0;
}

static dt_status add_bucket(merging *m, const dt_spec *like, const queue *q, int64_t rows,
                            int64_t length, dt_view *view) {
    const dt_spec *spec;
    int32_t buffer;
    DT_TRY(dt_bucket_spec(like, q->kind.axes, rows, length, &spec));
    DT_TRY(dt_program_hold_spec(m->program, spec));
    dt_buffer room = {.device = dt_device_of(spec->device),
                      .bytes = (size_t)(dt_facts(spec)->local.numel * dt_dtype_size(spec->dtype))};
    DT_TRY(dt_program_add_buffer(m->program, room, &buffer));
    *view = dt_dense_view(spec, buffer);
    view->identity = q->members[0]->views[1].identity;
    return DT_OK;
}

/* The member's layout on the side where its pieces are smaller. Each row holds one such piece. */
static const dt_spec *row_spec(const queue *q, const dt_instruction *member) {
    return member->views[q->kind.to.kind == DT_SHARD ? 0 : 1].spec;
}

/* Copies the members into a bucket, or out of it. */
static dt_status add_copies(merging *m, const queue *q, const dt_view *bucket, bool packing) {
    const dt_piece *held = &dt_facts(bucket->spec)->local;
    int64_t at = 0;
    for (int i = 0; i < q->count; i++) {
        const dt_spec *spec = row_spec(q, q->members[i]);
        int dim = spec->placements[__builtin_ctz(q->kind.axes)].dim;
        dt_view own = q->members[i]->views[packing];
        dt_view packed = dt_dense_view(spec, bucket->buffer);
        own.spec = spec;
        packed.offset = at;
        for (int64_t row = 0; row < dt_max(held->shape[1], 1); row++) {
            dt_instruction copy = packing ? dt_move_instruction(own, packed, true)
                                          : dt_move_instruction(packed, own, true);
            copy.work.name = packing ? "pack" : "unpack";
            DT_TRY(DT_LIST_ADD(&m->out, copy));
            own.offset += dt_facts(spec)->local.shape[dim] * own.stride[dim];
            packed.offset += held->shape[2];
        }
        int64_t room;
        DT_TRY(dt_largest_piece(spec, &room));
        at += room;
    }
    return DT_OK;
}

static dt_status emit_bucket(merging *m, const queue *q) {
    int64_t length = 0;
    for (int i = 0; i < q->count; i++) {
        int64_t room;
        DT_TRY(dt_largest_piece(row_spec(q, q->members[i]), &room));
        length += room;
    }
    bool cut = q->kind.from.kind == DT_SHARD || q->kind.to.kind == DT_SHARD;
    int64_t rows = cut ? q->kind.mesh->grid.shape[__builtin_ctz(q->kind.axes)] : 1;
    dt_view from;
    dt_view to;
    DT_TRY(add_bucket(m, q->members[0]->views[1].spec, q, rows, length, &from));
    DT_TRY(add_bucket(m, q->members[0]->views[0].spec, q, rows, length, &to));
    DT_TRY(add_copies(m, q, &from, true));
    dt_instruction transfer = dt_move_instruction(from, to, true);
    transfer.members = q->count;
    DT_TRY(DT_LIST_ADD(&m->out, transfer));
    return add_copies(m, q, &to, false);
}

static dt_status flush(merging *m, queue *q) {
    if (q->count > 0) {
        DT_TRY(q->count > 1 ? emit_bucket(m, q) : DT_LIST_ADD(&m->out, *q->members[0]));
    }
    q->count = 0;
    return DT_OK;
}

static bool must_follow(const merging *m, const dt_instruction *next, const queue *q) {
    for (int i = 0; i < q->count; i++) {
        if (dt_depends_on_transfer(m->program, next, q->members[i])) {
            return true;
        }
    }
    return false;
}

static dt_status take(merging *m, const dt_instruction *next) {
    kind k;
    bool small = find_kind(next, &k);
    queue *own = NULL;
    for (queue *q = m->queues.items; q < m->queues.items + m->queues.count; q++) {
        if (q->count == MOST_MEMBERS || must_follow(m, next, q)) {
            DT_TRY(flush(m, q));
        }
        own = small && memcmp(&q->kind, &k, sizeof k) == 0 ? q : own;
    }
    if (!small) {
        return DT_LIST_ADD(&m->out, *next);
    }
    if (!own) {
        DT_TRY(DT_LIST_ADD(&m->queues, (queue){.kind = k}));
        own = &m->queues.items[m->queues.count - 1];
    }
    own->members[own->count++] = next;
    return DT_OK;
}

dt_status dt_merge(dt_program *program) {
    merging m = {.program = program};
    dt_status status = DT_OK;
    for (int64_t i = 0; status == DT_OK && i < program->folded.count; i++) {
        status = take(&m, &program->folded.items[i]);
    }
    for (int64_t i = 0; status == DT_OK && i < m.queues.count; i++) {
        status = flush(&m, &m.queues.items[i]);
    }
    free(m.queues.items);
    free(program->folded.items);
    program->folded = m.out;
    return status;
}
