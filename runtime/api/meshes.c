/* Entry points for meshes, and for the sizes of shards. */
#include <inttypes.h>
#include <string.h>

#include "api/entry.h"
#include "comm/comm.h"
#include "layout/sizes.h"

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

static dt_status hold_sizes(int32_t count, const int64_t *sizes, int64_t block, dt_sizes *result) {
    DT_TRY(dt_sizes_intern(count, sizes, block, result));
    dt_sizes_of(*result)->handed_out++;
    return DT_OK;
}

dt_status dt_sizes_create(int32_t count, const int64_t *sizes, dt_sizes *result) {
    int64_t total = 0;
    if (count < 1) {
        return dt_invalid("needs a size for each rank of the axis, but got none");
    }
    for (int32_t i = 0; i < count; i++) {
        if (sizes[i] < 0) {
            return dt_invalid("a size cannot be negative, but one is %" PRId64, sizes[i]);
        }
        if (__builtin_add_overflow(total, sizes[i], &total)) {
            return dt_invalid("the sizes are too large: their total overflows");
        }
    }
    return hold_sizes(count, sizes, 0, result);
}

dt_status dt_sizes_of_blocks(int64_t block, dt_sizes *result) {
    if (block < 1 || block > INT32_MAX) {
        return dt_invalid("a block has 1 to %d items, not %" PRId64, INT32_MAX, block);
    }
    return hold_sizes(0, NULL, block, result);
}

dt_status dt_sizes_free(dt_sizes sizes) {
    dt_size_list *list = dt_sizes_of(sizes);
    if (!list || list->handed_out == 0) {
        return dt_invalid("%d names no sizes that are still to be freed", sizes);
    }
    list->handed_out--;
    return DT_OK;
}

int32_t dt_sizes_read(dt_sizes sizes, int32_t room, int64_t *values, int64_t *block) {
    const dt_size_list *list = dt_sizes_of(sizes);
    *block = list ? list->block : 0;
    for (int32_t i = 0; list && i < list->count && i < room; i++) {
        values[i] = list->starts[i + 1] - list->starts[i];
    }
    return list ? list->count : 0;
}
