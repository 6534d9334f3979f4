/* Entry points for meshes. */
#include <string.h>

#include "api/entry.h"
#include "comm/comm.h"

dt_status dt_mesh_from_list(int32_t ndim, const int32_t *shape, const int32_t *ranks,
                            int32_t rank_count, const char *const *names, const char *device,
                            const dt_mesh **result) {
    dt_device_kind kind;
    DT_TRY(dt_init());
    DT_TRY(dt_device_find(device, &kind));
    return dt_mesh_intern(dt_world, ndim, shape, ranks, rank_count, names, kind, result);
}

dt_status dt_mesh_create(int32_t ndim, const int32_t *shape, const int32_t *ranks,
                         const char *const *names, const char *device, const dt_mesh **result) {
    int64_t count = 1;
    for (int axis = 0; ranks && axis < ndim && axis < DT_MAX_AXES; axis++) {
        if (shape[axis] < 1) {
            return dt_invalid("with a list of ranks, every size must be positive");
        }
        count = dt_min(count * shape[axis], INT32_MAX);
    }
    return dt_mesh_from_list(ndim, shape, ranks, (int32_t)count, names, device, result);
}

void dt_get_mesh_info(const dt_mesh *mesh, dt_mesh_info *info) {
    *info = (dt_mesh_info){.ndim = mesh->grid.ndim,
                           .size = mesh->size,
                           .position = mesh->home,
                           .shape = mesh->grid.shape,
                           .ranks = mesh->ranks,
                           .device = dt_device_of(mesh->grid.device)->name};
    for (int axis = 0; axis < DT_MAX_AXES; axis++) {
        info->names[axis] = mesh->grid.names[axis];
    }
    _Static_assert(sizeof info->text == sizeof(dt_text), "the text must fit");
    memcpy(info->text, dt_mesh_text(mesh).chars, sizeof info->text);
}
