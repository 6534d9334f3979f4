/* Meshes: named grids of ranks. A position is an index into the row-major list of ranks. */
#ifndef DT_LAYOUT_MESH_H
#define DT_LAYOUT_MESH_H

#include "base/table.h"
#include "base/text.h"

typedef int32_t dt_device_kind;
enum {
    DT_DEVICE_CPU = 0,
    DT_DEVICE_CUDA,
    DT_DEVICE_COUNT
};

enum {
    DT_MAX_NAME = 32
}; /* bytes in an axis name, with its terminator */

typedef struct dt_grid {
    int32_t ndim;
    int32_t shape[DT_MAX_AXES];
    char names[DT_MAX_AXES][DT_MAX_NAME]; /* empty if the mesh has none */
    dt_device_kind device;
    int32_t world_size;
} dt_grid;

struct dt_mesh {
    dt_entry entry; /* the hash is the same on every rank */
    dt_grid grid;
    int32_t size;
    int32_t step[DT_MAX_AXES]; /* between positions that are neighbours on an axis */
    int32_t home;              /* this process's position, or -1 */
    int32_t *ranks;            /* by position */
    int32_t *positions;        /* by world rank; -1 outside the mesh */
    uint64_t *tensors_made;    /* the source of identities */
};

/* The job in which a mesh is made. Planning works for any, not only the running one. */
typedef struct dt_job {
    int32_t rank;
    int32_t size;
} dt_job;

/* Checks and interns. One size may be -1; `ranks` has `rank_count` entries, or is NULL for as
 * many of 0, 1, 2, ... as the shape needs. */
dt_status dt_mesh_intern(dt_job job, int ndim, const int32_t *shape, const int32_t *ranks,
                         int rank_count, const char *const *names, dt_device_kind device,
                         const dt_mesh **result);

/* The same mesh on a device. */
dt_status dt_mesh_on(const dt_mesh *mesh, dt_device_kind device, const dt_mesh **result);

/* Sets every mesh's source of identities, also for meshes that are made later. */
void dt_meshes_count_from(uint64_t tensors_made);

/* Whether two meshes, or NULLs, differ at most in their device. */
bool dt_same_grid(const dt_mesh *a, const dt_mesh *b);

/* How many ranks a group along the axes in a mask has. */
static inline int dt_ranks_along(const dt_mesh *mesh, unsigned axes) {
    int ranks = 1;
    for (int axis = 0; axis < mesh->grid.ndim; axis++) {
        ranks *= axes >> axis & 1 ? (int)mesh->grid.shape[axis] : 1;
    }
    return ranks;
}

static inline int dt_mesh_coordinate(const dt_mesh *mesh, int position, int axis) {
    return position / mesh->step[axis] % mesh->grid.shape[axis];
}

/* Whether two positions have the same coordinates on the axes in a bit mask. */
bool dt_mesh_aligned(const dt_mesh *mesh, int a, int b, unsigned axes);

/* "mesh(dp=2, tp=2)", or "mesh(2; ranks 3, 1)" when the ranks are not the whole job in order. */
dt_text dt_mesh_text(const dt_mesh *mesh);

#endif
