/* Sorting the tokens' choices by expert on the host, and the layouts that follow from the counts.
 */
#include "ops/experts/routing.h"

#include <inttypes.h>

#include "base/context.h"
#include "comm/exchange.h"
#include "dispatch/expression.h"
#include "dispatch/steps.h"
#include "layout/cuts.h"
#include "tensor/host_copy.h"
#include "tensor/identity.h"
#include "tensor/work.h"

bool dt_has_values(const dt_spec *spec) {
    return !dt_context.dry_run && (!spec->mesh || spec->mesh->home >= 0);
}

dt_operand dt_chain_upload(dt_chain *c, const dt_spec *draft, const void *piece,
                           uint64_t identity) {
    dt_operand x = dt_chain_new(c, draft);
    if (x.tensor) {
        const dt_storage *storage = x.tensor->storage;
        dt_tensor_set_identity(x.tensor, identity);
        if (storage->bytes > 0 && dt_has_values(draft)) {
            c->status = storage->device->upload(storage->data, piece, storage->bytes);
        }
    }
    return x;
}

/* ---- Counting ---- */

/* Each rank has a table of counts, with a line for each of its runs of tokens and a column for each
 * expert. A last line tells the others of a bad id. */
typedef struct counting {
    const dt_tensor *ids;
    int64_t experts;
    int64_t k;
    int positions;
    dt_runs runs;   /* of tokens */
    int64_t *lines; /* of each run, in its rank's table */
    int64_t table;  /* the size of one */
    int64_t *counts;
    const int64_t *chosen; /* this rank's ids */
    int64_t pairs;         /* how many those are */
} counting;

enum {
    BAD_FLAG = -2, /* from the end of a table */
    BAD_ID = -1
};

static dt_status allocate_counts(counting *s) {
    DT_TRY(dt_runs_of(s->ids->spec, 0, &s->runs));
    s->lines = calloc((size_t)(s->runs.count + s->positions), sizeof *s->lines);
    if (!s->lines) {
        return dt_no_memory();
    }
    int64_t *used = s->lines + s->runs.count;
    int64_t most = 0;
    for (int64_t i = 0; i < s->runs.count; i++) {
        s->lines[i] = used[s->runs.items[i].position]++;
        most = dt_max(most, s->lines[i] + 1);
    }
    s->table = most * s->experts - BAD_FLAG;
    s->counts = calloc((size_t)s->positions + 1, (size_t)s->table * sizeof *s->counts);
    return s->counts ? DT_OK : dt_no_memory();
}

static int64_t *count_of(const counting *s, int64_t run, int64_t expert) {
    return &s->counts[s->runs.items[run].position * s->table + s->lines[run] * s->experts + expert];
}

/* The choices go to the experts in turn, so a run starts at the expert where the last one ended. */
static void assume_even_counts(const counting *s) {
    for (int64_t run = 0; run < s->runs.count; run++) {
        int64_t first = s->runs.items[run].start * s->k;
        int64_t pairs = s->runs.items[run].length * s->k;
        for (int64_t turn = 0; turn < s->experts; turn++) {
            *count_of(s, run, (first + turn) % s->experts) =
                pairs / s->experts + (turn < pairs % s->experts);
        }
    }
    if (dt_context.dry_run) {
        dt_context.observers.assumption(
            "tokens without a capacity were taken to choose all experts "
            "equally often");
    }
}

static void count_own(const counting *s, int64_t *table) {
    const dt_piece *piece = dt_tensor_piece(s->ids);
    const int64_t *id = s->chosen;
    for (int64_t line = 0; line < piece->count[0]; line++) {
        dt_range run = piece->ranges[0][line];
        for (const int64_t *end = id + (run.hi - run.lo) * s->k; id < end; id++) {
            if (*id >= 0 && *id < s->experts) {
                table[line * s->experts + *id]++;
            } else {
                table[s->table + BAD_FLAG] = true;
                table[s->table + BAD_ID] = *id;
            }
        }
    }
}

static dt_status exchange_counts(counting *s) {
    const dt_mesh *mesh = s->ids->spec->mesh;
    DT_TRY(dt_read_integers(s->ids, &s->chosen));
    int64_t *own = s->counts + (mesh ? s->positions * s->table : 0);
    count_own(s, own);
    if (mesh) {
        dt_signature signature = {dt_mix(dt_facts(s->ids->spec)->entry.hash, (uint64_t)s->experts),
                                  dt_tensor_identity(s->ids), "the counts of tokens by expert"};
        dt_context.effects++;
        DT_TRY(dt_comm_all_gather_signed(mesh, &signature, own, (size_t)s->table * sizeof *own,
                                         s->counts));
    }
    for (int position = 1; position <= s->positions; position++) {
        const int64_t *end = s->counts + position * s->table;
        if (end[BAD_FLAG]) {
            return dt_invalid("id %" PRId64 " is out of range for %" PRId64
                              " experts (ids count from 0)",
                              end[BAD_ID], s->experts);
        }
    }
    return DT_OK;
}

/* ---- Sorting ---- */

/* The layout in which each row lies with its token. */
static dt_status lay_with_tokens(const counting *s, dt_spec *rows, int64_t *ends) {
    dt_runs runs = {0};
    dt_status status = DT_OK;
    int64_t total = 0;
    for (int64_t expert = 0; status == DT_OK && expert < s->experts; expert++) {
        for (int64_t run = 0; status == DT_OK && run < s->runs.count; run++) {
            int64_t count = *count_of(s, run, expert);
            status = DT_LIST_ADD(&runs, ((dt_run){total, count, s->runs.items[run].position}));
            total += count;
        }
        ends[expert] = total;
    }
    *rows = *s->ids->spec;
    rows->dtype = DT_INT64;
    rows->ndim = 1;
    rows->shape[0] = total;
    status = status == DT_OK ? dt_cut_to_runs(rows, 0, &runs) : status;
    free(runs.items);
    return status;
}

/* A counting sort of this rank's choices. `next` has a 0 for each expert, and one more. */
static void sort_own(const counting *s, int64_t *next, int64_t *tokens, int64_t *choices) {
    const dt_piece *piece = dt_tensor_piece(s->ids);
    for (int64_t i = 0; i < s->pairs; i++) {
        next[s->chosen[i] + 1]++;
    }
    for (int64_t expert = 0; expert < s->experts; expert++) {
        next[expert + 1] += next[expert];
    }
    for (int64_t i = 0; i < s->pairs; i++) {
        int64_t row = next[s->chosen[i]]++;
        tokens[row] = dt_piece_global_index(piece, 0, i / s->k);
        choices[row] = i % s->k;
    }
}

static dt_status route(dt_chain *c, counting *s, dt_routing *routing) {
    const dt_spec *spec = s->ids->spec;
    DT_TRY(allocate_counts(s));
    if (dt_has_values(spec)) {
        DT_TRY(exchange_counts(s));
    } else {
        assume_even_counts(s);
    }
    dt_spec rows;
    routing->ends = calloc((size_t)s->experts + 1, sizeof *routing->ends);
    DT_TRY(routing->ends ? lay_with_tokens(s, &rows, routing->ends) : dt_no_memory());
    int64_t *sorted = calloc((size_t)(2 * s->pairs + s->experts + 1), sizeof *sorted);
    if (!sorted) {
        return dt_no_memory();
    }
    sort_own(s, sorted + 2 * s->pairs, sorted, sorted + s->pairs);
    routing->tokens = dt_chain_upload(c, &rows, sorted, dt_identity_with(s->ids, 1));
    routing->choices = dt_chain_upload(c, &rows, sorted + s->pairs, dt_identity_with(s->ids, 2));
    free(sorted);
    return c->status;
}

dt_status dt_check_routing_is_recordable(const dt_spec *spec) {
    return !dt_context.capturing || (spec->device == DT_DEVICE_CPU && dt_pieces_along(spec, 0) == 1)
               ? DT_OK
               : dt_invalid("cannot route tokens without a capacity inside dt.capture, on a GPU or "
                            "with the tokens or experts cut, since the sizes would depend on the "
                            "data; give a capacity, or to nn.MoE a capacity_factor");
}

/* The same sort, as work that a program repeats. */
static dt_routing route_by_ops(dt_chain *c, dt_operand ids) {
    dt_operand k = dt_whole(ids.tensor->spec->shape[1]);
    dt_operand order = DT_EVALUATE(c, "argsort(flatten(ids), 0)", ids);
    return (dt_routing){DT_DO(c, "quotient", order, k), DT_DO(c, "remainder", order, k), NULL};
}

dt_routing dt_route_tokens(dt_chain *c, dt_operand ids, int64_t experts) {
    dt_routing routing = {0};
    c->status = c->status == DT_OK ? dt_check_routing_is_recordable(ids.tensor->spec) : c->status;
    if (c->status != DT_OK) {
        return routing;
    }
    if (dt_context.capturing) {
        return route_by_ops(c, ids);
    }
    const dt_spec *spec = ids.tensor->spec;
    counting s = {.ids = ids.tensor,
                  .experts = experts,
                  .k = spec->shape[1],
                  .positions = spec->mesh ? spec->mesh->size : 1,
                  .pairs = dt_has_values(spec) ? dt_tensor_piece(ids.tensor)->numel : 0};
    c->status = route(c, &s, &routing);
    free(s.runs.items);
    free(s.lines);
    free(s.counts);
    return routing;
}

/* ---- Rows with their experts ---- */

/* `position`, with the coordinates of `other` on some axes. */
static int moved_along(const dt_mesh *mesh, int position, int other, unsigned axes) {
    for (; axes; axes &= axes - 1) {
        int axis = __builtin_ctz(axes);
        position += mesh->step[axis] * (dt_mesh_coordinate(mesh, other, axis) -
                                        dt_mesh_coordinate(mesh, position, axis));
    }
    return position;
}

/* Splits the runs of rows where those of their experts end. */
static dt_status split_runs(const dt_spec *experts, const int64_t *ends, const dt_runs *rows,
                            const dt_runs *owners, dt_runs *result) {
    const dt_run *owner = owners->items;
    for (const dt_run *run = rows->items; run < rows->items + rows->count; run++) {
        for (int64_t at = run->start; at < run->start + run->length;) {
            while (ends[owner->start + owner->length - 1] <= at) {
                owner++;
            }
            int64_t end = dt_min(run->start + run->length, ends[owner->start + owner->length - 1]);
            int position = moved_along(experts->mesh, run->position, owner->position,
                                       dt_axes_cutting(experts, 0));
            DT_TRY(DT_LIST_ADD(result, ((dt_run){at, end - at, position})));
            at = end;
        }
    }
    return DT_OK;
}

dt_status dt_lay_with_experts(dt_spec *rows, const dt_spec *experts, const int64_t *ends) {
    unsigned axes = dt_axes_cutting(experts, 0);
    if (!axes) {
        return DT_OK;
    }
    dt_runs held = {0};
    dt_runs owners = {0};
    dt_runs wanted = {0};
    dt_status status = dt_runs_of(rows, 0, &held);
    status = status == DT_OK ? dt_runs_of(experts, 0, &owners) : status;
    status = status == DT_OK ? split_runs(experts, ends, &held, &owners, &wanted) : status;
    for (; axes; axes &= axes - 1) {
        rows->placements[__builtin_ctz(axes)] = dt_cut(0, 1);
    }
    status = status == DT_OK ? dt_cut_to_runs(rows, 0, &wanted) : status;
    free(held.items);
    free(owners.items);
    free(wanted.items);
    return status;
}
