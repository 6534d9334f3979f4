/* Comparing the pieces that a layout says are equal, by their checksums. */
#include "tensor/replicas.h"

#include <stdlib.h>

#include "base/hash.h"
#include "comm/comm.h"
#include "tensor/border.h"
#include "tensor/coherence.h"
#include "tensor/work.h"

dt_status dt_piece_checksum(dt_tensor *tensor, uint64_t *result) {
    const dt_spec *spec = tensor->spec;
    const dt_piece *piece = dt_tensor_piece(tensor);
    const dt_spec *plain;
    dt_tensor *local;
    DT_TRY(dt_tensor_read(tensor));
    DT_TRY(dt_spec_create(NULL, NULL, spec->device, spec->dtype, spec->ndim, piece->shape, &plain));
    DT_TRY(dt_tensor_alias(tensor, plain, &local));
    size_t bytes = (size_t)(piece->numel * dt_dtype_size(spec->dtype));
    void *host = malloc(bytes + 1);
    bool capturing = dt_capturing; /* the script never sees this value */
    dt_capturing = false;
    dt_status status = host ? dt_tensor_download(local, host) : dt_no_memory();
    dt_capturing = capturing;
    if (status == DT_OK) {
        *result = dt_hash(host, bytes, 0);
    }
    free(host);
    dt_tensor_release(local);
    return status;
}

int dt_first_replica(const dt_spec *spec, int position) {
    const dt_mesh *mesh = spec->mesh;
    unsigned replicated = dt_axes_of_kind(spec, DT_REPLICATE);
    int first = position;
    for (int axis = 0; axis < mesh->grid.ndim; axis++) {
        int coordinate = dt_mesh_coordinate(mesh, position, axis);
        first -= replicated >> axis & 1 ? coordinate * mesh->step[axis] : 0;
    }
    return first;
}

static dt_status compare(const dt_spec *spec, const uint64_t *checksums, const char *role) {
    const dt_mesh *mesh = spec->mesh;
    for (int position = 0; position < mesh->size; position++) {
        int first = dt_first_replica(spec, position);
        if (checksums[position] != checksums[first]) {
            return dt_invalid(
                "ranks %d and %d are replicas of %s, %s %s under %s, but their values differ. "
                "Look for a number or a plain tensor that depends on the rank, or a write through "
                "to_local",
                mesh->ranks[first], mesh->ranks[position], role, dt_dtype_name(spec->dtype),
                dt_shape_text((int)spec->ndim, spec->shape).chars, dt_placements_text(spec).chars);
        }
    }
    return DT_OK;
}

/* A capture can read no values. */
dt_status dt_compare_replicas(dt_tensor *tensor, const char *role) {
    const dt_spec *spec = tensor->spec;
    const dt_mesh *mesh = spec->mesh;
    if (!mesh || mesh->home < 0 || dt_capturing ||
        dt_first_replica(spec, mesh->size - 1) == mesh->size - 1) {
        return DT_OK;
    }
    uint64_t mine;
    DT_TRY(dt_piece_checksum(tensor, &mine));
    uint64_t *all = malloc((size_t)mesh->size * sizeof *all);
    if (!all) {
        return dt_no_memory();
    }
    dt_effects++;
    dt_status status =
        dt_comm_share(mesh, "comparing an op's replicas for --check", &mine, sizeof mine, all);
    if (status == DT_OK) {
        status = compare(spec, all, role);
    }
    free(all);
    return status;
}
