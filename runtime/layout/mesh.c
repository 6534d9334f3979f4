/* Checking, interning and describing meshes. */
#include "layout/mesh.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

static dt_table meshes;
static uint64_t first_count;

static dt_status set_names(dt_grid *grid, const char *const *names) {
    for (int axis = 0; names && axis < grid->ndim; axis++) {
        size_t length = names[axis] ? strlen(names[axis]) : 0;
        if (length == 0 || length >= DT_MAX_NAME) {
            return dt_invalid("the name of axis %d must have 1 to %d bytes", axis, DT_MAX_NAME - 1);
        }
        memcpy(grid->names[axis], names[axis], length);
        for (int other = 0; other < axis; other++) {
            if (strcmp(grid->names[other], names[axis]) == 0) {
                return dt_invalid("two axes are named \"%s\"", names[axis]);
            }
        }
    }
    return DT_OK;
}

static dt_status set_shape(dt_mesh *mesh, const int32_t *shape, int available, bool listed) {
    dt_grid *grid = &mesh->grid;
    int open = -1;
    double known = 1;
    for (int axis = 0; axis < grid->ndim; axis++) {
        if (shape[axis] == -1 && open < 0) {
            open = axis;
        } else if (shape[axis] < 1) {
            return dt_invalid("axis %d has size %d; sizes are positive, and one may be -1", axis,
                              shape[axis]);
        } else {
            known *= shape[axis];
        }
        grid->shape[axis] = shape[axis];
    }
    if (listed && open < 0 && known != available) {
        return dt_invalid("the shape needs %.0f ranks, but %d are listed", known, available);
    }
    if (known > available) {
        return dt_invalid("the shape needs %.0f ranks, but there %s only %d%s", known,
                          available == 1 ? "is" : "are", available,
                          listed ? "" : "; start more with dtlua -n");
    }
    if (open >= 0) {
        if (available % (int)known != 0) {
            return dt_invalid("%d ranks do not divide by %.0f, so no size fits the -1", available,
                              known);
        }
        grid->shape[open] = available / (int)known;
    }
    mesh->size = 1;
    for (int axis = grid->ndim - 1; axis >= 0; axis--) {
        mesh->step[axis] = mesh->size;
        mesh->size *= grid->shape[axis];
    }
    return DT_OK;
}

static dt_status set_ranks(dt_mesh *mesh, const int32_t *ranks, dt_job job) {
    for (int rank = 0; rank < job.size; rank++) {
        mesh->positions[rank] = -1;
    }
    for (int position = 0; position < mesh->size; position++) {
        int rank = ranks ? ranks[position] : position;
        if (rank < 0 || rank >= job.size) {
            return dt_invalid("there is no rank %d: the job has ranks 0 to %d", rank, job.size - 1);
        }
        if (mesh->positions[rank] >= 0) {
            return dt_invalid("rank %d is listed twice", rank);
        }
        mesh->ranks[position] = rank;
        mesh->positions[rank] = position;
    }
    mesh->home = mesh->positions[job.rank];
    mesh->entry.hash = dt_hash(mesh->ranks, (size_t)mesh->size * sizeof(int32_t),
                               dt_hash(&mesh->grid, sizeof mesh->grid, 0));
    return DT_OK;
}

static const dt_mesh *find(const dt_mesh *mesh) {
    for (dt_entry *entry = dt_table_chain(&meshes, mesh->entry.hash); entry; entry = entry->next) {
        const dt_mesh *other = (const dt_mesh *)entry;
        if (memcmp(&other->grid, &mesh->grid, sizeof mesh->grid) == 0 &&
            other->home == mesh->home &&
            memcmp(other->ranks, mesh->ranks, (size_t)mesh->size * sizeof(int32_t)) == 0) {
            return other;
        }
    }
    return NULL;
}

dt_status dt_mesh_intern(dt_job job, int ndim, const int32_t *shape, const int32_t *ranks,
                         int rank_count, const char *const *names, dt_device_kind device,
                         const dt_mesh **result) {
    if (ndim < 1 || ndim > DT_MAX_AXES) {
        return dt_invalid("a mesh has 1 to %d axes, not %d", DT_MAX_AXES, ndim);
    }
    dt_mesh draft = {.grid = {.ndim = ndim, .device = device, .world_size = job.size}};
    DT_TRY(set_names(&draft.grid, names));
    DT_TRY(set_shape(&draft, shape, ranks ? rank_count : job.size, ranks != NULL));

    size_t lists = (size_t)draft.size + (size_t)job.size;
    dt_mesh *mesh = calloc(1, sizeof(dt_mesh) + sizeof(uint64_t) + lists * sizeof(int32_t));
    if (!mesh) {
        return dt_no_memory();
    }
    *mesh = draft;
    mesh->tensors_made = (uint64_t *)(mesh + 1);
    *mesh->tensors_made = first_count;
    mesh->ranks = (int32_t *)(mesh->tensors_made + 1);
    mesh->positions = mesh->ranks + mesh->size;

    dt_status status = set_ranks(mesh, ranks, job);
    const dt_mesh *known = status == DT_OK ? find(mesh) : NULL;
    if (status == DT_OK && !known) {
        status = dt_table_insert(&meshes, &mesh->entry);
    }
    if (status == DT_OK) {
        *result = known ? known : mesh;
    }
    if (status != DT_OK || known) {
        free(mesh);
    }
    return status;
}

dt_status dt_mesh_on(const dt_mesh *mesh, dt_device_kind device, const dt_mesh **result) {
    const dt_grid *grid = &mesh->grid;
    if (grid->device == device) {
        *result = mesh;
        return DT_OK;
    }
    const char *names[DT_MAX_AXES];
    for (int axis = 0; axis < DT_MAX_AXES; axis++) {
        names[axis] = grid->names[axis];
    }
    dt_job job = {0, grid->world_size};
    while (mesh->positions[job.rank] != mesh->home) {
        job.rank++;
    }
    return dt_mesh_intern(job, grid->ndim, grid->shape, mesh->ranks, mesh->size,
                          *names[0] ? names : NULL, device, result);
}

static bool restart_count(dt_entry *entry) {
    *((dt_mesh *)entry)->tensors_made = first_count;
    return false;
}

void dt_meshes_count_from(uint64_t tensors_made) {
    first_count = tensors_made;
    dt_table_sweep(&meshes, restart_count);
}

bool dt_same_grid(const dt_mesh *a, const dt_mesh *b) {
    return a == b || (a && b && memcmp(&a->grid, &b->grid, offsetof(dt_grid, device)) == 0 &&
                      memcmp(a->ranks, b->ranks, (size_t)a->size * sizeof(int32_t)) == 0);
}

bool dt_mesh_aligned(const dt_mesh *mesh, int a, int b, unsigned axes) {
    for (int axis = 0; axes >> axis; axis++) {
        if ((axes >> axis & 1) &&
            dt_mesh_coordinate(mesh, a, axis) != dt_mesh_coordinate(mesh, b, axis)) {
            return false;
        }
    }
    return true;
}

dt_text dt_mesh_text(const dt_mesh *mesh) {
    const dt_grid *grid = &mesh->grid;
    dt_text text = {"mesh("};
    for (int axis = 0; axis < grid->ndim; axis++) {
        const char *name = grid->names[axis];
        dt_text_add(&text, "%s%s%s%d", axis ? ", " : "", name, *name ? "=" : "", grid->shape[axis]);
    }
    bool usual = mesh->size == grid->world_size;
    for (int position = 0; position < mesh->size; position++) {
        usual = usual && mesh->ranks[position] == position;
    }
    for (int position = 0; !usual && position < mesh->size; position++) {
        if (position == 16) {
            dt_text_add(&text, ", ...");
            break;
        }
        dt_text_add(&text, "%s%d", position ? ", " : "; ranks ", mesh->ranks[position]);
    }
    dt_text_add(&text, ")");
    return text;
}
