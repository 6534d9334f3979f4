/* A seeded property test of the planner, for up to 64 ranks in one process. The plans of all ranks
 * are played out on plain arrays, and ownership comes from a model that cuts lists of indices. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cache.h"
#include "reshard/plan.h"
#include "reshard/route.h"

enum {
    MAX_RANKS = 64,
    MAX_SIZE = 11,
    MAX_NUMEL = MAX_SIZE * MAX_SIZE * MAX_SIZE
};

#define REQUIRE(condition)                                                      \
    do {                                                                        \
        if (!(condition)) {                                                     \
            printf("line %d: %s\n  in: %s\n", __LINE__, #condition, situation); \
            exit(1);                                                            \
        }                                                                       \
    } while (0)

static const char *situation = "";

static int pick(int count) {
    static uint64_t state = 2024;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int)((state >> 33) % (uint64_t)count);
}

/* ---- The model ---- */

typedef struct holding {
    int64_t shape[3];
    int numel;
    int index[MAX_NUMEL]; /* global, row-major */
    double value[MAX_NUMEL];
} holding;

static int coordinate(const dt_mesh *mesh, int position, int axis) {
    for (int later = mesh->grid.ndim - 1; later > axis; later--) {
        position /= mesh->grid.shape[later];
    }
    return position % mesh->grid.shape[axis];
}

static int indices_on(const dt_spec *spec, int position, int dim, int *list) {
    int count = (int)spec->shape[dim];
    for (int i = 0; i < count; i++) {
        list[i] = i;
    }
    for (int axis = 0; axis < spec->mesh->grid.ndim; axis++) {
        dt_placement placement = spec->placements[axis];
        if (!dt_is_sharded(placement) || placement.dim != dim) {
            continue;
        }
        int parts = placement.kind == DT_SHARD ? 1 : placement.parts;
        int part = (count + parts - 1) / parts;
        int ranks = spec->mesh->grid.shape[axis];
        int kept = 0;
        for (int i = 0; i < count; i++) {
            int length = (int)dt_min(part, count - i / part * part);
            if (i % part / ((length + ranks - 1) / ranks) ==
                coordinate(spec->mesh, position, axis)) {
                list[kept++] = list[i];
            }
        }
        count = kept;
    }
    return count;
}

static void lay_out(const dt_spec *spec, int rank, holding *held) {
    int position = spec->mesh->positions[rank];
    int lists[3][MAX_SIZE] = {{0}};
    held->numel = position >= 0;
    for (int d = 0; position >= 0 && d < spec->ndim; d++) {
        held->shape[d] = indices_on(spec, position, d, lists[d]);
        held->numel *= (int)held->shape[d];
    }
    for (int i = 0; i < held->numel; i++) {
        held->index[i] = 0;
        held->value[i] = -1e9;
        for (int d = (int)spec->ndim - 1, rest = i, step = 1; d >= 0; d--) {
            held->index[i] += lists[d][rest % held->shape[d]] * step;
            rest /= (int)held->shape[d];
            step *= (int)spec->shape[d];
        }
    }
}

/* Which term of the Partial axes a position holds, and how many terms there are. */
static int term_of(const dt_spec *spec, int position, int *terms) {
    int term = 0;
    *terms = 1;
    for (int axis = 0; axis < spec->mesh->grid.ndim; axis++) {
        if (spec->placements[axis].kind == DT_PARTIAL) {
            term = term * spec->mesh->grid.shape[axis] + coordinate(spec->mesh, position, axis);
            *terms *= spec->mesh->grid.shape[axis];
        }
    }
    return term;
}

/* The global value: sums of terms, in which replicas must agree. */
static void evaluate(const dt_spec *spec, const holding *all, double *value) {
    static double terms[MAX_RANKS][MAX_NUMEL];
    static bool seen[MAX_RANKS][MAX_NUMEL];
    memset(seen, 0, sizeof seen);
    int count = 1;
    for (int position = 0; position < spec->mesh->size; position++) {
        const holding *held = &all[spec->mesh->ranks[position]];
        int term = term_of(spec, position, &count);
        for (int i = 0; i < held->numel; i++) {
            int index = held->index[i];
            REQUIRE(!seen[term][index] || terms[term][index] == held->value[i]);
            seen[term][index] = true;
            terms[term][index] = held->value[i];
        }
    }
    for (int index = 0; index < dt_facts(spec)->numel; index++) {
        value[index] = 0;
        for (int term = 0; term < count; term++) {
            REQUIRE(seen[term][index]);
            value[index] += terms[term][index];
        }
    }
}

/* ---- Playing plans ---- */

/* The place in a piece of a region's n-th element, in row-major order. */
static int place(const dt_region *region, const holding *held, int ndim, int64_t n) {
    int64_t at = 0;
    int64_t step = 1;
    for (int d = ndim - 1; d >= 0; d--) {
        int64_t total = 0;
        for (int64_t i = 0; i < region->count[d]; i++) {
            total += region->segments[d][i].length;
        }
        const dt_segment *segment = region->segments[d];
        int64_t offset = n % total;
        for (; offset >= segment->length; segment++) {
            offset -= segment->length;
        }
        REQUIRE(segment->start + offset < held->shape[d]);
        at += (segment->start + offset) * step;
        step *= held->shape[d];
        n /= total;
    }
    return (int)at;
}

static const dt_region *sent_to(const dt_step *sender, int rank) {
    for (int i = 0; i < sender->send_count; i++) {
        if (sender->sends[i].rank == rank) {
            return &sender->sends[i].region;
        }
    }
    return NULL;
}

static bool holds(const holding *held, int index) {
    for (int i = 0; i < held->numel; i++) {
        if (held->index[i] == index) {
            return true;
        }
    }
    return false;
}

static void play_receive(dt_plan *const *plans, int index, int rank, const dt_receive *receive,
                         const holding *from, holding *to) {
    const dt_step *step = &plans[rank]->steps[index];
    int ndim = (int)step->to->ndim;
    for (int term = 0; term < step->terms; term++) {
        int sender = receive->ranks[term];
        const dt_region *sent =
            sender == rank ? &receive->own : sent_to(&plans[sender]->steps[index], rank);
        REQUIRE(sent && sent->numel == receive->region.numel);
        for (int d = 0; d < ndim; d++) {
            REQUIRE(sent->count[d] == receive->region.count[d]);
        }
        for (int64_t n = 0; n < sent->numel; n++) {
            int source = place(sent, &from[sender], ndim, n);
            int target = place(&receive->region, to, ndim, n);
            REQUIRE(from[sender].index[source] == to->index[target]);
            REQUIRE(sender == rank || step->terms > 1 || !holds(&from[rank], to->index[target]));
            to->value[target] = (term ? to->value[target] : 0) + from[sender].value[source];
        }
    }
}

/* Gives the bytes that all ranks receive. */
static double play_step(dt_plan *const *plans, int ranks, int index, const holding *from,
                        holding *to) {
    double sent = 0;
    double received = 0;
    for (int rank = 0; rank < ranks; rank++) {
        const dt_step *step = &plans[rank]->steps[index];
        lay_out(step->to, rank, &to[rank]);
        for (int i = 0; step->padded && i < to[rank].numel; i++) {
            to[rank].value[i] = 0;
        }
        for (int i = 0; i < step->receive_count; i++) {
            play_receive(plans, index, rank, &step->receives[i], from, &to[rank]);
        }
        sent += (double)step->bytes_sent;
        received += (double)step->bytes_received;
    }
    REQUIRE(sent == received); /* so nothing is sent that nobody reads */
    return received;
}

/* ---- Collectives ---- */

static int collectives_seen[DT_ALL_REDUCE + 1];

/* Index 2 is the all-reduce that may stand for both steps. */
static const dt_step *step_of(const dt_plan *plan, int index) {
    return index < 2 ? &plan->steps[index] : plan->all_reduce;
}

static bool same_region(const dt_region *a, const dt_region *b) {
    bool same = a->numel == b->numel;
    for (int d = 0; same && d < DT_MAX_DIMS && a->count[d]; d++) {
        same = a->count[d] == b->count[d] &&
               !memcmp(a->segments[d], b->segments[d], (size_t)a->count[d] * sizeof(dt_segment));
    }
    return same;
}

/* The step's sends and receives must be exactly what the library's call would do. */
static void check_collective(const dt_step *step, int rank) {
    const dt_collective *c = &step->collective;
    bool reduces = c->kind == DT_REDUCE_SCATTER || c->kind == DT_ALL_REDUCE;
    bool sends = c->kind != DT_BROADCAST || c->group->ranks[c->root] == rank;
    bool receives = step->to->mesh->positions[rank] >= 0;
    REQUIRE(!step->padded && c->count > 0 && step->terms == (reduces ? c->group->size : 1));
    REQUIRE(step->send_count == (sends ? c->group->size - 1 : 0));
    REQUIRE(step->receive_count == (c->kind == DT_ALL_GATHER ? c->group->size : receives));
    for (int i = 0; i < step->send_count; i++) {
        REQUIRE(step->sends[i].region.numel == c->count);
        REQUIRE(c->kind == DT_REDUCE_SCATTER ||
                same_region(&step->sends[i].region, &step->sends[0].region));
    }
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        REQUIRE(receive->region.numel == c->count);
        REQUIRE(c->kind != DT_BROADCAST || receive->ranks[0] == c->group->ranks[c->root]);
        REQUIRE(c->kind == DT_REDUCE_SCATTER || !receive->own.numel ||
                same_region(&receive->own, &step->sends[0].region));
    }
}

static bool same_ranks(const dt_mesh *a, const dt_mesh *b) {
    return a && b && a->entry.hash == b->entry.hash;
}

/* A rank's peers are in its group, and all members say the same of it. */
static void check_group(dt_plan *const *plans, int rank, int index) {
    const dt_step *step = step_of(plans[rank], index);
    const dt_collective *mine = &step->collective;
    if (!mine->group) {
        REQUIRE(!dt_step_communicates(step) && mine->kind == DT_SEND_RECEIVE);
        return;
    }
    for (int i = 0; i < step->send_count; i++) {
        REQUIRE(mine->group->positions[step->sends[i].rank] >= 0);
    }
    REQUIRE(mine->group->ranks[mine->group->home] == rank);
    bool used = false;
    for (int position = 0; position < mine->group->size; position++) {
        const dt_plan *member = plans[mine->group->ranks[position]];
        REQUIRE(step_of(member, index) && same_ranks(member->group, plans[rank]->group));
        const dt_collective *theirs = &step_of(member, index)->collective;
        REQUIRE(same_ranks(theirs->group, mine->group) && theirs->kind == mine->kind);
        REQUIRE(theirs->count == mine->count && theirs->root == mine->root);
        used = used || dt_step_communicates(step_of(member, index));
    }
    REQUIRE(used);
    collectives_seen[mine->kind]++;
    if (mine->kind != DT_SEND_RECEIVE) {
        check_collective(step, rank);
    }
}

static void check_groups(dt_plan *const *plans, int ranks) {
    for (int rank = 0; rank < ranks; rank++) {
        REQUIRE(dt_plan_find_collectives(plans[rank]) == DT_OK);
    }
    for (int rank = 0; rank < ranks; rank++) {
        for (int index = 0; index < plans[rank]->step_count; index++) {
            check_group(plans, rank, index);
        }
        if (plans[rank]->all_reduce) {
            check_group(plans, rank, 2);
        }
    }
}

/* ---- Cases ---- */

static const dt_mesh *random_mesh(int ranks) {
    int32_t shape[3];
    int32_t order[MAX_RANKS];
    int ndim = 1 + pick(3);
    int size = 1;
    for (int axis = 0; axis < ndim; axis++) {
        shape[axis] = 1 + pick((int)dt_min(ranks / size, ndim == 1 ? ranks : 8));
        size *= shape[axis];
    }
    for (int i = 0; i < ranks; i++) {
        int other = pick(i + 1);
        order[i] = i;
        order[i] = order[other];
        order[other] = i;
    }
    const dt_mesh *mesh;
    REQUIRE(dt_mesh_intern((dt_job){0, ranks}, ndim, shape, order, size, NULL, DT_DEVICE_CPU,
                           &mesh) == DT_OK);
    return mesh;
}

static const dt_spec *random_spec(const dt_mesh *mesh, int ndim, const int64_t *shape) {
    dt_placement placements[3];
    for (int axis = 0; axis < mesh->grid.ndim; axis++) {
        int kind = pick(ndim ? 5 : 2);
        placements[axis] = kind == 0   ? dt_replicate()
                           : kind == 1 ? dt_partial(DT_SUM)
                                       : dt_cut(pick(ndim), kind == 2 ? 2 + pick(3) : 1);
    }
    const dt_spec *spec;
    REQUIRE(dt_spec_create(mesh, placements, DT_DEVICE_CPU, DT_FLOAT64, ndim, shape, &spec) ==
            DT_OK);
    return spec;
}

static void check_move(int ranks, const dt_spec *from, const dt_spec *to) {
    static holding stages[3][MAX_RANKS];
    static double before[MAX_NUMEL];
    static double after[MAX_NUMEL];
    dt_plan *plans[MAX_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        REQUIRE(dt_plan_for(from, to, rank, &plans[rank]) == DT_OK);
        situation = plans[0]->text.chars;
        REQUIRE(plans[rank]->step_count == plans[0]->step_count);
        holding *held = &stages[0][rank];
        lay_out(from, rank, held);
        for (int i = 0, terms; i < held->numel; i++) {
            int term = term_of(from, from->mesh->positions[rank], &terms);
            held->value[i] = held->index[i] + 10000.0 * term * term;
        }
    }
    double received = 0;
    int steps = plans[0]->step_count;
    for (int index = 0; index < steps; index++) {
        received += play_step(plans, ranks, index, stages[index], stages[index + 1]);
    }
    evaluate(from, stages[0], before);
    evaluate(to, stages[steps], after);
    for (int index = 0; index < dt_facts(from)->numel; index++) {
        REQUIRE(before[index] == after[index]);
    }
    dt_route_bytes counted = {.received = calloc((size_t)ranks, sizeof(double))};
    REQUIRE(dt_route_count_bytes(from, to, &counted) == DT_OK);
    double total = 0;
    for (int rank = 0; rank < ranks; rank++) {
        total += counted.received[rank];
        REQUIRE(counted.received[rank] <= counted.most_bytes);
    }
    REQUIRE(total == received && counted.most_bytes <= total);
    free(counted.received);
    if (ranks <= 16) {
        check_groups(plans, ranks);
    }
}

/* A rank of an all-reduce receives under twice the tensor, however many ranks there are. */
static void check_all_reduce_traffic(int32_t ranks) {
    const dt_mesh *mesh;
    const dt_spec *from;
    const dt_spec *to;
    dt_plan *plan;
    int64_t shape[] = {1, 1 << 20};
    dt_placement partial = dt_partial(DT_SUM);
    situation = "an all-reduce";
    REQUIRE(dt_mesh_intern((dt_job){0, ranks}, 1, &ranks, NULL, 0, NULL, DT_DEVICE_CPU, &mesh) ==
            DT_OK);
    REQUIRE(dt_spec_create(mesh, &partial, DT_DEVICE_CPU, DT_UINT8, 2, shape, &from) == DT_OK);
    REQUIRE(dt_spec_create(mesh, NULL, DT_DEVICE_CPU, DT_UINT8, 2, shape, &to) == DT_OK);
    REQUIRE(dt_plan_for(from, to, 0, &plan) == DT_OK);
    REQUIRE(plan->steps[0].bytes_received + plan->steps[1].bytes_received ==
            2 * shape[1] / ranks * (ranks - 1));
}

/* A window holds what the whole tensor's piece holds of it, and finds each index both ways. */
static void check_window(const dt_mesh *mesh) {
    int list[200];
    int64_t size = pick(DT_COUNT(list));
    const dt_spec *whole = random_spec(mesh, 1, &size);
    int position = pick(mesh->size);
    int count = indices_on(whole, position, 0, list);
    dt_spec window = *whole;
    int64_t before = pick((int)size + 1);
    window.shape[0] = pick((int)(size - before) + 1);
    window.margins[0] = (dt_margins){before, size - before - window.shape[0]};
    dt_piece piece;
    REQUIRE(dt_piece_init(&piece, &window, position) == DT_OK);
    int64_t local = 0;
    for (int global = 0, i = 0; global < window.shape[0]; global++) {
        while (i < count && list[i] < before + global) {
            i++;
        }
        bool held = i < count && list[i] == before + global;
        REQUIRE(dt_piece_count_below(&piece, 0, global) == local);
        REQUIRE(dt_piece_local_index(&piece, 0, global) == (held ? local : -1));
        REQUIRE(!held || dt_piece_global_index(&piece, 0, local) == global);
        local += held;
    }
    REQUIRE(piece.numel == local);
    dt_piece_destroy(&piece);
}

int main(void) {
    const char *full = getenv("DTLUA_TEST_FULL");
    int cases = full && *full == '1' ? 100000 : 5000;
    for (int i = 0; i < cases; i++) {
        int ranks = 1 + pick(i % 2 ? MAX_RANKS : 8);
        int ndim = pick(4);
        int64_t shape[] = {pick(MAX_SIZE + 1), pick(MAX_SIZE + 1), 1 + pick(5)};
        const dt_mesh *mesh = random_mesh(ranks);
        const dt_spec *from = random_spec(mesh, ndim, shape);
        check_move(ranks, from, random_spec(pick(3) ? mesh : random_mesh(ranks), ndim, shape));
        situation = "a window";
        check_window(random_mesh(8));
        situation = "";
        dt_plans_sweep();
        dt_specs_sweep();
        REQUIRE(dt_caches.bytes == 0);
    }
    for (int kind = 0; kind < DT_COUNT(collectives_seen); kind++) {
        REQUIRE(collectives_seen[kind] > 20);
    }
    for (int ranks = 2; ranks <= 4096; ranks *= 2) {
        check_all_reduce_traffic(ranks);
    }
    return 0;
}
