/* Recognising collectives with even pieces, and the groups that they run in. */
#include "reshard/collective.h"

#include <stdlib.h>
#include <string.h>

#include "reshard/route.h"

static unsigned long_axes(const dt_mesh *mesh) {
    unsigned axes = 0;
    for (int axis = 0; axis < mesh->grid.ndim; axis++) {
        axes |= (unsigned)(mesh->grid.shape[axis] > 1) << axis;
    }
    return axes;
}

/* Whether an axis makes the same cut of the same piece before and after. */
static bool keeps_cut(const dt_spec *from, const dt_spec *to, int axis) {
    int dim = from->placements[axis].dim;
    unsigned cutting = (dt_axes_cutting(from, dim) | dt_axes_cutting(to, dim)) & ((2U << axis) - 1);
    for (int other = 0; cutting >> other; other++) {
        if ((cutting >> other & 1) &&
            !dt_same_placement(from->placements[other], to->placements[other])) {
            return false;
        }
    }
    return memcmp(&from->margins[dim], &to->margins[dim], sizeof(dt_margins)) == 0;
}

unsigned dt_moving_axes(const dt_spec *from, const dt_spec *to) {
    if (from->mesh != to->mesh) {
        return (1U << dt_spec_axes(from)) - 1;
    }
    dt_route route = dt_route_make(from, to);
    unsigned axes = route.reduced;
    for (int axis = 0; axis < dt_spec_axes(from); axis++) {
        if (dt_is_sharded(from->placements[axis]) && !keeps_cut(from, &route.wanted, axis)) {
            axes |= 1U << axis;
        }
    }
    return axes & long_axes(from->mesh);
}

dt_status dt_group_along(const dt_spec *from, const dt_spec *to, unsigned axes, int32_t rank,
                         const dt_mesh **group) {
    const dt_mesh *mesh = from->mesh;
    *group = NULL;
    if (mesh->positions[rank] < 0 && to->mesh->positions[rank] < 0) {
        return DT_OK;
    }
    dt_job job = {rank, mesh->grid.world_size};
    int32_t *ranks = malloc((size_t)job.size * sizeof *ranks);
    if (!ranks) {
        return dt_no_memory();
    }
    unsigned fixed = ((1U << mesh->grid.ndim) - 1) & ~axes;
    int32_t size = 0;
    for (int32_t other = 0; other < job.size; other++) {
        int position = mesh->positions[other];
        if (mesh != to->mesh
                ? position >= 0 || to->mesh->positions[other] >= 0
                : position >= 0 && dt_mesh_aligned(mesh, position, mesh->positions[rank], fixed)) {
            ranks[size++] = other;
        }
    }
    dt_status status = dt_mesh_intern(job, 1, &size, ranks, size, NULL, DT_DEVICE_CPU, group);
    free(ranks);
    return status;
}

/* What the members of a group have and want, in elements. */
typedef struct census {
    bool moves;  /* some member lacks something */
    bool even;   /* all have equally much of what they want */
    int holders; /* that have any of it */
    int holder;  /* the last of those */
    int64_t own; /* how much that one has */
} census;

static dt_status count_member(const dt_route *route, int32_t rank, int64_t *wants, int64_t *has) {
    dt_piece wanted;
    dt_piece held = {0};
    dt_status status = dt_route_wanted(route, route->to->mesh->positions[rank], &wanted);
    if (status == DT_OK) {
        status = dt_piece_init(&held, route->from, route->from->mesh->positions[rank]);
    }
    if (status == DT_OK) {
        *wants = wanted.numel;
        *has = dt_piece_shared(&wanted, &held);
    }
    dt_piece_destroy(&wanted);
    dt_piece_destroy(&held);
    return status;
}

static dt_status take_census(const dt_route *route, const dt_mesh *group, census *result) {
    *result = (census){.even = true};
    int64_t first = 0;
    for (int position = 0; position < group->size; position++) {
        int64_t wants;
        int64_t has;
        DT_TRY(count_member(route, group->ranks[position], &wants, &has));
        first = position == 0 ? has : first;
        result->moves = result->moves || (wants > 0 && (route->terms > 1 || has < wants));
        result->even = result->even && has == first;
        if (has > 0) {
            result->holders++;
            result->holder = position;
            result->own = has;
        }
    }
    return DT_OK;
}

static void recognise_within(const dt_route *route, unsigned axes, const census *members,
                             dt_collective *result) {
    unsigned cut = dt_sharded_axes(route->to);
    unsigned reduced = route->reduced & axes;
    if (!reduced && !(cut & axes) && members->even) {
        result->kind = DT_ALL_GATHER;
    } else if (!reduced && !(cut & axes) && members->holders == 1) {
        result->kind = DT_BROADCAST;
    } else if (reduced == axes && !(cut & axes)) {
        result->kind = DT_ALL_REDUCE;
    } else if (reduced == axes && (cut & axes) == axes && members->even) {
        result->kind = DT_REDUCE_SCATTER;
    }
    result->root = members->holder;
    result->count = members->own;
    result->repeated = dt_axes_of_kind(route->from, DT_REPLICATE) & long_axes(route->from->mesh);
}

dt_status dt_collective_find(const dt_spec *from, const dt_spec *to, int32_t rank,
                             dt_collective *result) {
    *result = (dt_collective){.kind = DT_SEND_RECEIVE};
    dt_route route = dt_route_make(from, to);
    unsigned axes = dt_moving_axes(from, to);
    const dt_mesh *group;
    census members = {0};
    DT_TRY(dt_group_along(from, to, axes, rank, &group));
    if (group && group->size > 1) {
        DT_TRY(take_census(&route, group, &members));
    }
    if (!members.moves) {
        return DT_OK;
    }
    result->group = group;
    if (route.padded) {
        return DT_OK;
    }
    if (from->mesh == to->mesh) {
        recognise_within(&route, axes, &members, result);
    } else if (from->mesh->size == 1 && !(dt_sharded_axes(to) & long_axes(to->mesh))) {
        result->kind = DT_BROADCAST;
        result->root = group->positions[from->mesh->ranks[0]];
        result->count = dt_product((int)from->ndim, from->shape);
    }
    return DT_OK;
}
