/* Running plans between tensors on the CPUs of several hosts. All-gathers, broadcasts and
 * reductions go through the hosts' leaders where that saves messages or bytes, and the rest
 * straight over the links. A bucket makes one collective of each sort that it has. */
#include <stdlib.h>

#include "base/context.h"
#include "comm/hierarchy.h"
#include "reshard/route.h"
#include "tensor/region.h"
#include "tensor/transfer.h"
#include "tensor/transfer_paths.h"

/* ---- Choosing, from what all ranks of the mesh know ---- */

/* Members of a bucket can share a collective if they are of one sort. */
typedef struct sort {
    const dt_teams *teams; /* NULL for a move that is no such collective */
    dt_reduction_order order;
    uint32_t reduced; /* the mesh axes, which are none for a gather */
    uint32_t cut;     /* those of them that the result is sharded on */
} sort;

/* A bucket has one dtype. */
static bool same_sort(const sort *a, const sort *b) {
    return a->teams == b->teams && a->reduced == b->reduced && a->cut == b->cut &&
           a->order.reduction == b->order.reduction && a->order.divisor == b->order.divisor &&
           a->order.by_host == b->order.by_host;
}

/* The size of a tensor plays no part in this, and so none in the order of a sum. Subtotals are as
 * wide as the sums within one kernel. They serve unless they are more bytes than the terms, no
 * dtype is wide enough, or another group could get different bits from the same terms. A mesh of
 * part of the job cannot know that: it may be one row of a larger mesh, whose rows are replicas. */
static void choose_order(const dt_step *step, const dt_teams *teams, dt_reduction_order *order) {
    dt_dtype dtype = step->to->dtype;
    dt_reduction reduction = step->reduction;
    dt_dtype wide = reduction == DT_AVG                          ? DT_FLOAT64
                    : reduction == DT_MAX || reduction == DT_MIN ? dtype
                                                                 : dt_math_dtype(dtype);
    bool fits = reduction != DT_AVG || dt_math_dtype(dtype) == DT_FLOAT32;
    bool saves = teams->size > teams->most_hosts &&
                 teams->size * dt_dtype_size(dtype) >= teams->most_hosts * dt_dtype_size(wide);
    bool repeats = teams->alike && teams->mesh->size == dt_world.size;
    order->reduction = reduction;
    order->dtype = dtype;
    order->divisor = step->divisor;
    order->by_host = fits && saves && repeats;
    order->wide = order->by_host ? wide : dtype;
}

/* The mesh and the axes of a move's groups. The mesh is NULL if it is none of the collectives. */
static dt_status find_groups(const dt_route *route, int32_t rank, const dt_mesh **mesh,
                             unsigned *axes) {
    const dt_spec *from = route->from;
    const dt_spec *to = route->to;
    *mesh = NULL;
    if (route->padded) {
        return DT_OK;
    }
    if (from->mesh == to->mesh) {
        *axes = dt_moving_axes(from, to);
        bool fits = route->terms > 1 ? !(*axes & ~route->reduced) : !(*axes & dt_sharded_axes(to));
        *mesh = fits ? to->mesh : NULL;
        return DT_OK;
    }
    if (from->mesh->size > 1 || dt_ranks_along(to->mesh, dt_sharded_axes(to)) > 1) {
        return DT_OK;
    }
    *axes = ~0U; /* a broadcast, whose source may be outside to's mesh */
    *mesh = to->mesh;
    bool is_inside = to->mesh->positions[from->mesh->ranks[0]] >= 0;
    return is_inside ? DT_OK : dt_group_along(from, to, 0, rank, mesh);
}

static dt_status find_sort(const dt_plan *plan, sort *found) {
    dt_route route = dt_route_make(plan->steps[0].from, plan->steps[plan->step_count - 1].to);
    const dt_mesh *mesh;
    unsigned axes = 0;
    const dt_teams *teams;
    *found = (sort){0};
    DT_TRY(find_groups(&route, plan->rank, &mesh, &axes));
    if (!mesh || mesh->positions[plan->rank] < 0) {
        return DT_OK;
    }
    DT_TRY(dt_teams_along(mesh, axes, &teams));
    found->teams = dt_teams_need_leaders(teams) ? teams : NULL;
    if (route.terms > 1) {
        found->reduced = axes;
        found->cut = axes & dt_sharded_axes(route.to);
        choose_order(plan->steps, teams, &found->order);
    }
    return DT_OK;
}

/* The bytes of a team's sections together, on average. */
static int64_t typical_bytes(const dt_plan *plan, const sort *s) {
    const dt_spec *to = plan->steps[plan->step_count - 1].to;
    return dt_facts(to)->numel * dt_dtype_size(to->dtype) /
           dt_ranks_along(to->mesh, dt_sharded_axes(to) & ~s->cut);
}

static bool is_broadcast(const dt_plan *plan) {
    return plan->steps[0].from->mesh->size == 1;
}

/* Leaders save a small collective its messages. They serve a large one only if they keep bytes off
 * the network, or off a broadcast's source. Otherwise the links do better, with no staging. */
static bool goes_through_leaders(const dt_plan *plan, const sort *s, int64_t bytes) {
    const dt_teams *teams = s->teams;
    int64_t small = (int64_t)teams->most_hosts * DT_SMALL_BYTES;
    if (s->reduced) {
        return s->order.by_host || bytes * teams->size <= small;
    }
    return teams->size > teams->most_hosts || is_broadcast(plan) || bytes <= small;
}

/* ---- A collective's sections ---- */

/* What one member has in one section: a region to give, or one to take. */
typedef struct part {
    const dt_member *member;
    const dt_region *given;
    const dt_receive *taken;
    size_t bytes;
} part;

/* How far a section has been given, or taken. */
typedef struct place {
    const part *part;
    size_t done; /* of that */
    dt_cursor cursor;
} place;

typedef struct collective {
    struct collective *next;
    sort sort;
    DT_LIST(dt_member) members;
    dt_team_call call;
    size_t bytes; /* of all sections */

    /* One allocation, which the call's lists follow. */
    part *parts;   /* by section, and then by member */
    place *giving; /* by section */
    place *taking;

    dt_text text;
    dt_hierarchical *hierarchical; /* NULL if its team has no bytes to move */
} collective;

/* Passes at most *bytes of the first unfinished part. */
static const part *advance(place *at, size_t *bytes) {
    while (at->done == at->part->bytes) {
        *at = (place){.part = at->part + 1};
    }
    *bytes = *bytes < at->part->bytes - at->done ? *bytes : at->part->bytes - at->done;
    at->done += *bytes;
    return at->part;
}

static dt_status give(void *context, int section, dt_byte_range span, void *chunk) {
    place *at = &((collective *)context)->giving[section];
    for (size_t done = 0, length; done < span.bytes; done += length) {
        length = span.bytes - done;
        const part *p = advance(at, &length);
        DT_TRY(
            dt_region_pack(p->given, p->member->source, &at->cursor, length, (char *)chunk + done));
    }
    return DT_OK;
}

/* With no chunk, the bytes come from this rank's own piece. */
static dt_status copy_in(const part *p, dt_cursor *cursor, size_t bytes, const void *chunk) {
    static const dt_step copying = {.terms = 1};
    dt_array room;
    return dt_step_unpack(&copying, p->taken, p->member->source, p->member->target, cursor, bytes,
                          &chunk, NULL, &room);
}

static dt_status take(void *context, int section, dt_byte_range span, const void *chunk) {
    const collective *c = context;
    place *at = &c->taking[c->call.terms ? c->call.member.index : section];
    for (size_t done = 0, length; done < span.bytes; done += length) {
        length = span.bytes - done;
        const part *p = advance(at, &length);
        DT_TRY(copy_in(p, &at->cursor, length, (const char *)chunk + done));
    }
    return DT_OK;
}

static part *parts_of(const collective *c, int32_t rank) {
    const dt_teams *teams = c->sort.teams;
    return c->parts + teams->members[teams->mesh->positions[rank]].index * c->members.count;
}

/* Fills in a member's part for each of the team's ranks. In a gather that is what the rank has, and
 * in a reduction what it wants. The plan's move as one step has their regions. */
static dt_status find_parts(const collective *c, int64_t number) {
    const dt_member *member = &c->members.items[number];
    int32_t self = member->plan->rank;
    dt_step *step;
    DT_TRY(dt_plan_direct_step(member->plan, &step));
    size_t size = (size_t)dt_dtype_size(step->to->dtype);
    for (const dt_send *send = step->sends; send < step->sends + step->send_count; send++) {
        parts_of(c, c->sort.reduced ? send->rank : self)[number] =
            (part){member, &send->region, NULL, (size_t)send->region.numel * size};
    }
    for (const dt_receive *r = step->receives; r < step->receives + step->receive_count; r++) {
        parts_of(c, c->sort.reduced ? self : r->ranks[0])[number] =
            (part){member, &r->own, r, (size_t)r->region.numel * size};
    }
    return DT_OK;
}

/* Ranks that want the same elements of a reduction take the section of the first of them. */
static int section_taken(const sort *s, int32_t rank) {
    const dt_mesh *mesh = s->teams->mesh;
    int position = mesh->positions[rank];
    for (int axis = 0; axis < mesh->grid.ndim; axis++) {
        if ((s->reduced & ~s->cut) >> axis & 1) {
            position -= dt_mesh_coordinate(mesh, position, axis) * mesh->step[axis];
        }
    }
    return s->teams->members[position].index;
}

/* Fills in the call and the parts, for the rank of the first member's plan. */
static dt_status describe(collective *c, const dt_plan *plan) {
    const dt_teams *teams = c->sort.teams;
    size_t count = (size_t)c->members.count;
    c->parts = calloc((size_t)teams->size,
                      count * sizeof(part) + 2 * sizeof(place) + sizeof(size_t) + sizeof(int));
    if (!c->parts) {
        return dt_no_memory();
    }
    c->giving = (place *)(c->parts + (size_t)teams->size * count);
    c->taking = c->giving + teams->size;
    size_t *sizes = (size_t *)(c->taking + teams->size);
    int *taken = (int *)(sizes + teams->size);
    c->call = (dt_team_call){teams->members[teams->mesh->positions[plan->rank]], sizes,
                             .terms = c->sort.reduced ? &c->sort.order : NULL,
                             .taken = c->sort.cut != c->sort.reduced ? taken : NULL,
                             .broadcasts = is_broadcast(plan)};
    for (int64_t number = 0; number < c->members.count; number++) {
        DT_TRY(find_parts(c, number));
    }
    for (int i = 0; i < teams->size; i++) {
        int32_t rank = c->call.member.team->ranks[i];
        const part *parts = c->giving[i].part = c->taking[i].part = parts_of(c, rank);
        taken[i] = section_taken(&c->sort, rank);
        for (size_t number = 0; taken[i] == i && number < count; number++) {
            sizes[i] += parts[number].bytes;
        }
        c->bytes += sizes[i];
    }
    return DT_OK;
}

/* ---- Transfers ---- */

struct dt_hosts_transfer {
    collective *collectives; /* in the order of their first members */
    DT_LIST(dt_member) others;
    dt_link_transfer *links; /* of those, or NULL */
    const dt_exchange *last;
    int64_t staging_bytes; /* which count as the tensors' memory */
};

void dt_hosts_destroy(dt_hosts_transfer *transfer) {
    dt_tensor_memory.live -= transfer->staging_bytes;
    for (collective *c; (c = transfer->collectives); free(c)) {
        transfer->collectives = c->next;
        dt_hierarchical_destroy(c->hierarchical);
        for (int64_t i = 0; i < c->members.count; i++) {
            c->members.items[i].plan->references--;
        }
        free(c->members.items);
        free(c->parts);
    }
    if (transfer->links) {
        dt_links_destroy(transfer->links);
    }
    free(transfer->others.items);
    free(transfer);
}

/* Adds a collective for the first member and the others of its sort, if they go through leaders.
 * Their sorts then have no teams, and `taken` is set for them. */
static dt_status collect_sort(collective ***end, const dt_member *members, sort *sorts, bool *taken,
                              int count) {
    sort wanted = sorts[0];
    int64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        bytes += same_sort(&sorts[i], &wanted) ? typical_bytes(members[i].plan, &wanted) : 0;
    }
    collective *c = NULL;
    if (goes_through_leaders(members->plan, &wanted, bytes)) {
        c = **end = calloc(1, sizeof *c);
        if (!c) {
            return dt_no_memory();
        }
        c->sort = wanted;
        *end = &c->next;
    }
    for (int i = 0; i < count; i++) {
        if (same_sort(&sorts[i], &wanted)) {
            sorts[i].teams = NULL;
            taken[i] = c != NULL;
            DT_TRY(c ? DT_LIST_ADD(&c->members, members[i]) : DT_OK);
            members[i].plan->references += taken[i];
        }
    }
    return c ? describe(c, members->plan) : DT_OK;
}

static dt_status sort_members(dt_hosts_transfer *t, const dt_member *members, int count) {
    sort *sorts = calloc((size_t)count, sizeof(sort) + sizeof(bool));
    if (!sorts) {
        return dt_no_memory();
    }
    bool *taken = (bool *)(sorts + count);
    collective **end = &t->collectives;
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = find_sort(members[i].plan, &sorts[i]);
    }
    for (int i = 0; status == DT_OK && i < count; i++) {
        if (sorts[i].teams) {
            status = collect_sort(&end, members + i, sorts + i, taken + i, count - i);
        }
        status = status == DT_OK && !taken[i] ? DT_LIST_ADD(&t->others, members[i]) : status;
    }
    free(sorts);
    return status;
}

/* A gather leaves out what this rank has, so that is copied now. */
static dt_status prepare(collective *c) {
    for (int64_t i = 0; !c->call.terms && i < c->members.count; i++) {
        const part *p = &parts_of(c, dt_world.rank)[i];
        DT_TRY(p->taken ? copy_in(p, &(dt_cursor){0}, p->bytes, NULL) : DT_OK);
    }
    dt_signature signature =
        dt_transfer_signature(c->members.items, (int)c->members.count, &c->text);
    return c->bytes ? dt_hierarchical_prepare(&c->call, &signature, (dt_stream){give, take, c},
                                              &c->hierarchical)
                    : DT_OK;
}

/* Nothing can fail once the links have started. The collectives follow those, one after another. */
static dt_status start(dt_hosts_transfer *t, const dt_member *members, int count) {
    int64_t counted = dt_tensor_traffic.collectives;
    DT_TRY(sort_members(t, members, count));
    for (collective *c = t->collectives; c; c = c->next) {
        DT_TRY(prepare(c));
    }
    if (t->others.count) {
        DT_TRY(dt_links_start(t->others.items, (int)t->others.count, &t->links));
        t->last = dt_links_last_exchange(t->links);
    }
    for (collective *c = t->collectives; c; c = c->next) {
        if (c->hierarchical) {
            const dt_rounds *rounds = dt_hierarchical_rounds(c->hierarchical);
            t->last = dt_hierarchical_post(c->hierarchical, t->last);
            dt_tensor_traffic.bytes_sent += rounds->bytes_sent;
            dt_tensor_traffic.bytes_received += rounds->bytes_received;
            dt_tensor_traffic.collectives = counted + 1;
            dt_context.effects++;
            t->staging_bytes += (int64_t)rounds->staging_bytes;
        }
    }
    dt_tensor_memory.live += t->staging_bytes;
    dt_tensor_memory.peak = dt_max(dt_tensor_memory.peak, dt_tensor_memory.live);
    return DT_OK;
}

dt_status dt_hosts_start(const dt_member *members, int count, dt_hosts_transfer **result) {
    static const dt_exchange finished;
    dt_hosts_transfer *t = calloc(1, sizeof *t);
    if (!t) {
        return dt_no_memory();
    }
    t->last = &finished;
    dt_status status = start(t, members, count);
    if (status == DT_OK) {
        *result = t;
    } else {
        dt_hosts_destroy(t);
    }
    return status;
}

const dt_exchange *dt_hosts_last_exchange(const dt_hosts_transfer *transfer) {
    return transfer->last;
}

/* ---- Explaining ---- */

dt_status dt_count_through_leaders(const dt_spec *from, const dt_spec *to, int32_t rank,
                                   dt_traffic *traffic) {
    *traffic = (dt_traffic){0};
    if (dt_hosts.count == 1 || (from->device != DT_DEVICE_CPU && to->device != DT_DEVICE_CPU)) {
        return DT_OK;
    }
    dt_plan *plan;
    DT_TRY(dt_spec_on(from, DT_DEVICE_CPU, &from));
    DT_TRY(dt_spec_on(to, DT_DEVICE_CPU, &to));
    DT_TRY(dt_plan_for(from, to, rank, &plan));
    dt_hosts_transfer *t = calloc(1, sizeof *t);
    if (!t) {
        return dt_no_memory();
    }
    dt_status status = sort_members(t, &(dt_member){.plan = plan}, 1);
    if (status == DT_OK && t->collectives && t->collectives->bytes) {
        dt_rounds rounds;
        status = dt_rounds_init(&rounds, &t->collectives->call);
        *traffic = (dt_traffic){1, rounds.bytes_sent, rounds.bytes_received};
        dt_rounds_destroy(&rounds);
    }
    dt_hosts_destroy(t);
    return status;
}

dt_status dt_transfer_explain(const dt_spec *from, const dt_spec *to, char **text) {
    dt_rank_bytes *bytes = calloc((size_t)dt_world.size, sizeof *bytes);
    dt_status status = bytes ? DT_OK : dt_no_memory();
    bool through_leaders = false;
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        dt_traffic traffic;
        status = dt_count_through_leaders(from, to, rank, &traffic);
        bytes[rank] = (dt_rank_bytes){traffic.bytes_sent, traffic.bytes_received};
        through_leaders |= traffic.collectives > 0;
    }
    if (status == DT_OK) {
        status = dt_plan_explain(from, to, through_leaders ? bytes : NULL, text);
    }
    free(bytes);
    return status;
}
