/* One rank's sends and receives, found by intersecting pieces, and the cache of plans. */
#include "reshard/plan.h"

#include <malloc.h>
#include <stdlib.h>

#include "base/cache.h"
#include "base/hash.h"
#include "reshard/route.h"

static dt_table plans;

static void destroy_region(dt_region *region) {
    for (int d = 0; d < DT_MAX_DIMS; d++) {
        free(region->segments[d]);
    }
}

/* The elements that `a` and `b` share, as local indices of `frame`, which holds them all. */
static dt_status make_region(dt_region *region, const dt_piece *a, const dt_piece *b,
                             const dt_piece *frame) {
    region->numel = dt_piece_shared(a, b);
    for (int d = 0; d < a->ndim; d++) {
        region->segments[d] = malloc((size_t)(a->count[d] + b->count[d]) * sizeof(dt_segment));
        if (!region->segments[d]) {
            return dt_no_memory();
        }
        const dt_range *range = frame->ranges[d];
        int64_t passed = 0;
        int64_t next[2] = {0, 0};
        dt_overlap overlap;
        while (dt_piece_next_overlap(a, b, d, next, &overlap)) {
            for (; overlap.global >= range->hi; range++) {
                passed += range->hi - range->lo;
            }
            region->segments[d][region->count[d]++] =
                (dt_segment){passed + overlap.global - range->lo, overlap.length};
        }
    }
    return DT_OK;
}

/* Makes room for one more record in an array whose capacity is a power of two. */
static void *extend(void *array, int count, size_t size) {
    return count & (count - 1) ? array
                               : realloc(array, (size_t)dt_max(2 * (int64_t)count, 1) * size);
}

static dt_status add_send(dt_step *step, int32_t rank, const dt_piece *held,
                          const dt_piece *wanted) {
    dt_send *sends = extend(step->sends, step->send_count, sizeof *sends);
    if (!sends) {
        return dt_no_memory();
    }
    step->sends = sends;
    dt_send *send = &sends[step->send_count++];
    *send = (dt_send){.rank = rank};
    DT_TRY(make_region(&send->region, held, wanted, held));
    step->bytes_sent += send->region.numel * dt_dtype_size(step->to->dtype);
    return DT_OK;
}

static dt_status plan_sends(dt_step *step, const dt_route *route, int32_t rank) {
    const dt_mesh *mesh = step->to->mesh;
    int source = step->from->mesh->positions[rank];
    dt_piece held;
    dt_status status = dt_piece_init(&held, step->from, source);
    for (int position = 0; status == DT_OK && held.numel && position < mesh->size; position++) {
        if (mesh->ranks[position] == rank || !dt_route_supplies(route, source, position)) {
            continue;
        }
        dt_piece wanted;
        status = dt_route_wanted(route, position, &wanted);
        if (status == DT_OK && dt_piece_shared(&held, &wanted) > 0) {
            status = add_send(step, mesh->ranks[position], &held, &wanted);
        }
        dt_piece_destroy(&wanted);
    }
    dt_piece_destroy(&held);
    return status;
}

/* The position of the n-th term of the elements whose first term is at `first`. */
static int term_position(const dt_route *route, int first, int n) {
    const dt_mesh *mesh = route->from->mesh;
    for (int axis = mesh->grid.ndim - 1; axis >= 0; axis--) {
        if (route->reduced >> axis & 1) {
            first += n % mesh->grid.shape[axis] * mesh->step[axis];
            n /= mesh->grid.shape[axis];
        }
    }
    return first;
}

static dt_status add_receive(dt_step *step, const dt_route *route, int32_t rank, int first,
                             const dt_piece *held, const dt_piece *wanted, const dt_piece *frame) {
    dt_receive *receives = extend(step->receives, step->receive_count, sizeof *receives);
    if (!receives) {
        return dt_no_memory();
    }
    step->receives = receives;
    dt_receive *receive = &receives[step->receive_count++];
    *receive = (dt_receive){.ranks = malloc((size_t)step->terms * sizeof(int32_t))};
    if (!receive->ranks) {
        return dt_no_memory();
    }
    DT_TRY(make_region(&receive->region, held, wanted, frame));
    for (int n = 0; n < step->terms; n++) {
        receive->ranks[n] = step->from->mesh->ranks[term_position(route, first, n)];
        if (receive->ranks[n] == rank) {
            DT_TRY(make_region(&receive->own, held, wanted, held));
        } else {
            step->bytes_received += receive->region.numel * dt_dtype_size(step->to->dtype);
        }
    }
    return DT_OK;
}

static dt_status plan_receives(dt_step *step, const dt_route *route, int32_t rank) {
    const dt_mesh *mesh = step->from->mesh;
    int destination = step->to->mesh->positions[rank];
    dt_piece frame;
    dt_piece wanted = {0};
    dt_status status = dt_piece_init(&frame, step->to, destination);
    if (status == DT_OK) {
        status = dt_route_wanted(route, destination, &wanted);
    }
    step->padded = wanted.numel < frame.numel;
    for (int position = 0; status == DT_OK && wanted.numel && position < mesh->size; position++) {
        if (!dt_mesh_aligned(mesh, position, 0, route->reduced) ||
            !dt_route_supplies(route, position, destination)) {
            continue;
        }
        dt_piece held;
        status = dt_piece_init(&held, step->from, position);
        if (status == DT_OK && dt_piece_shared(&held, &wanted) > 0) {
            status = add_receive(step, route, rank, position, &held, &wanted, &frame);
        }
        dt_piece_destroy(&held);
    }
    dt_piece_destroy(&wanted);
    dt_piece_destroy(&frame);
    return status;
}

static dt_status make_step(dt_step *step, const dt_spec *from, const dt_spec *to, int32_t rank) {
    dt_route route = dt_route_make(from, to);
    step->from = dt_spec_retain(from);
    step->to = dt_spec_retain(to);
    step->terms = route.terms;
    step->divisor = 1;
    for (int axis = 0; axis < DT_MAX_AXES; axis++) {
        if (route.reduced >> axis & 1) {
            dt_reduction reduction = from->placements[axis].reduction;
            step->reduction = step->reduction == DT_AVG ? DT_AVG : reduction;
            step->divisor *= reduction == DT_AVG ? from->mesh->grid.shape[axis] : 1;
        }
        if (route.padded >> axis & 1) {
            step->padding = to->placements[axis].reduction;
        }
    }
    DT_TRY(plan_sends(step, &route, rank));
    return plan_receives(step, &route, rank);
}

static void destroy_step(dt_step *step) {
    for (int i = 0; i < step->send_count; i++) {
        destroy_region(&step->sends[i].region);
    }
    for (int i = 0; i < step->receive_count; i++) {
        destroy_region(&step->receives[i].region);
        destroy_region(&step->receives[i].own);
        free(step->receives[i].ranks);
    }
    free(step->sends);
    free(step->receives);
    dt_spec_release(step->from);
    dt_spec_release(step->to);
}

static void drop_direct_step(dt_plan *plan) {
    if (plan->direct) {
        destroy_step(plan->direct);
        free(plan->direct);
        plan->direct = NULL;
    }
}

static bool discard(dt_entry *entry) {
    dt_plan *plan = (dt_plan *)entry;
    if (plan->references > 0) {
        return false;
    }
    for (int i = 0; i < plan->step_count; i++) {
        destroy_step(&plan->steps[i]);
    }
    drop_direct_step(plan);
    dt_caches.bytes -= plan->bytes;
    free(plan);
    return true;
}

static size_t region_bytes(const dt_region *region) {
    size_t bytes = 0;
    for (int d = 0; d < DT_MAX_DIMS; d++) {
        bytes += malloc_usable_size(region->segments[d]);
    }
    return bytes;
}

static size_t step_bytes(const dt_step *step) {
    size_t bytes = malloc_usable_size(step->sends) + malloc_usable_size(step->receives);
    for (int i = 0; i < step->send_count; i++) {
        bytes += region_bytes(&step->sends[i].region);
    }
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        bytes += region_bytes(&receive->region) + region_bytes(&receive->own) +
                 malloc_usable_size(receive->ranks);
    }
    return bytes;
}

static void count_bytes(dt_plan *plan) {
    dt_caches.bytes -= plan->bytes;
    plan->bytes = sizeof *plan + step_bytes(&plan->steps[0]) + step_bytes(&plan->steps[1]) +
                  (plan->direct ? sizeof(dt_step) + step_bytes(plan->direct) : 0);
    dt_caches.bytes += plan->bytes;
}

static dt_text describe(const dt_spec *from, const dt_spec *to) {
    dt_text text = {""};
    dt_text_add(&text, "%s of %s %s, %s", dt_route_name(from, to), dt_dtype_name(from->dtype),
                dt_shape_text_of(from).chars, dt_placements_text(from).chars);
    if (from->mesh != to->mesh) {
        dt_text_add(&text, " on %s", dt_mesh_text(from->mesh).chars);
    }
    dt_text_add(&text, " to %s on %s", dt_placements_text(to).chars, dt_mesh_text(to->mesh).chars);
    return text;
}

static dt_status build(dt_plan *plan, const dt_spec *from, const dt_spec *to) {
    plan->text = describe(from, to);
    dt_spec draft;
    if (dt_route_stopover(from, to, &draft)) {
        const dt_spec *middle;
        DT_TRY(dt_spec_intern(&draft, &middle));
        DT_TRY(make_step(&plan->steps[plan->step_count++], from, middle, plan->rank));
        from = middle;
    }
    DT_TRY(make_step(&plan->steps[plan->step_count++], from, to, plan->rank));
    count_bytes(plan);
    return dt_table_insert(&plans, &plan->entry);
}

dt_status dt_plan_for(const dt_spec *from, const dt_spec *to, int32_t rank, dt_plan **result) {
    uint64_t hash = dt_mix(dt_facts(from)->entry.hash, dt_facts(to)->entry.hash);
    for (dt_entry *entry = dt_table_chain(&plans, hash); entry; entry = entry->next) {
        dt_plan *plan = (dt_plan *)entry;
        if (plan->rank == rank && plan->steps[0].from == from &&
            plan->steps[plan->step_count - 1].to == to) {
            *result = plan;
            return DT_OK;
        }
    }
    dt_plan *plan = calloc(1, sizeof *plan);
    if (!plan) {
        return dt_no_memory();
    }
    plan->entry.hash = hash;
    plan->rank = rank;
    dt_status status = build(plan, from, to);
    if (status == DT_OK) {
        *result = plan;
    } else {
        discard(&plan->entry);
    }
    return status;
}

dt_status dt_plan_direct_step(dt_plan *plan, dt_step **result) {
    if (plan->step_count == 2 && !plan->direct) {
        plan->direct = calloc(1, sizeof *plan->direct);
        if (!plan->direct) {
            return dt_no_memory();
        }
        dt_status status =
            make_step(plan->direct, plan->steps[0].from, plan->steps[1].to, plan->rank);
        if (status != DT_OK) {
            drop_direct_step(plan);
            return status;
        }
        count_bytes(plan);
    }
    *result = plan->direct ? plan->direct : plan->steps;
    return DT_OK;
}

static dt_status find_all_reduce(dt_plan *plan, const dt_spec *from, const dt_spec *to) {
    dt_collective direct;
    DT_TRY(dt_collective_find(from, to, plan->rank, &direct));
    if (direct.kind == DT_ALL_REDUCE) {
        DT_TRY(dt_plan_direct_step(plan, &plan->all_reduce));
        plan->all_reduce->collective = direct;
    }
    return DT_OK;
}

dt_status dt_plan_find_collectives(dt_plan *plan) {
    if (plan->has_collectives) {
        return DT_OK;
    }
    const dt_spec *from = plan->steps[0].from;
    const dt_spec *to = plan->steps[plan->step_count - 1].to;
    unsigned axes = 0;
    for (dt_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        DT_TRY(dt_collective_find(step->from, step->to, plan->rank, &step->collective));
        axes |= dt_moving_axes(step->from, step->to);
    }
    dt_route_bytes traffic = {0};
    DT_TRY(dt_route_count_bytes(from, to, &traffic));
    if (traffic.most_bytes > 0) {
        DT_TRY(dt_group_along(from, to, axes, plan->rank, &plan->group));
    }
    if (plan->step_count == 2) {
        DT_TRY(find_all_reduce(plan, from, to));
    }
    plan->has_collectives = true;
    return DT_OK;
}

void dt_plans_sweep(void) {
    dt_table_sweep(&plans, discard);
}
