/* Comparing the pieces that a layout says are equal, by their identities or their checksums. */
#include "tensor/replicas.h"

#include <stdlib.h>

#include "base/context.h"
#include "comm/comm.h"
#include "tensor/border.h"
#include "tensor/identity.h"
#include "tensor/work.h"

static dt_status hash_a_copy(dt_tensor *tensor, size_t bytes, uint64_t *result) {
    const dt_spec *spec = tensor->spec;
    const dt_spec *plain;
    dt_tensor *local;
    DT_TRY(dt_spec_create(NULL, NULL, spec->device, spec->dtype, spec->ndim,
                          dt_tensor_piece(tensor)->shape, &plain));
    DT_TRY(dt_tensor_alias(tensor, plain, &local));
    void *host = malloc(bytes + 1);
    /* The script never sees these values, so a capture neither refuses nor records this. */
    bool capturing = dt_context.capturing;
    dt_observer observer = dt_context.observers.work;
    dt_context.capturing = false;
    dt_context.observers.work = NULL;
    dt_status status = host ? dt_tensor_download(local, host) : dt_no_memory();
    dt_context.capturing = capturing;
    dt_context.observers.work = observer;
    if (status == DT_OK) {
        *result = dt_hash(host, bytes, 0);
    }
    free(host);
    dt_tensor_release(local);
    return status;
}

dt_status dt_piece_checksum(dt_tensor *tensor, uint64_t *result) {
    DT_TRY(dt_tensor_read(tensor));
    dt_array piece;
    dt_tensor_array(tensor, &piece);
    size_t bytes = (size_t)(dt_tensor_piece(tensor)->numel * dt_dtype_size(piece.dtype));
    if (dt_context.dry_run) {
        *result = 1;
    } else if (tensor->spec->device == DT_DEVICE_CPU &&
               dt_is_dense(piece.ndim, piece.shape, piece.stride)) {
        *result = dt_hash(piece.data, bytes, 0);
    } else {
        return hash_a_copy(tensor, bytes, result);
    }
    return DT_OK;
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

bool dt_has_replicas(const dt_spec *spec) {
    const dt_mesh *mesh = spec->mesh;
    return mesh && dt_first_replica(spec, mesh->size - 1) != mesh->size - 1;
}

static void show_observer(const dt_tensor *tensor, const dt_mesh *mesh, unsigned axes) {
    if (dt_context.observers.replica && mesh && !tensor->spec->mesh) {
        dt_context.observers.replica(tensor, mesh, axes);
    }
}

dt_status dt_fingerprint(dt_tensor *tensor, uint64_t identity, const dt_mesh *mesh,
                         uint64_t *result) {
    *result = identity;
    if (mesh && (mesh->size == 1 || mesh->home < 0)) {
        return DT_OK;
    }
    show_observer(tensor, mesh, ~0U);
    if (identity && tensor->spec->device != DT_DEVICE_CPU) {
        return DT_OK;
    }
    DT_TRY(dt_piece_checksum(tensor, result));
    dt_storage *storage = tensor->storage;
    if (tensor->spec->device != DT_DEVICE_CPU && !storage->mesh && !storage->exposed &&
        !storage->mirror && storage->references == 1) {
        storage->opaque = false; /* so that the next use does not wait again */
        dt_tensor_set_identity(tensor, *result);
    }
    return DT_OK;
}

/* Gives every rank the first position whose word is 0 or differs from its first replica's, or -1.
 */
static dt_status find_odd_replica(const dt_spec *spec, const char *what, uint64_t mine, int *odd) {
    const dt_mesh *mesh = spec->mesh;
    uint64_t *all = malloc((size_t)mesh->size * sizeof *all);
    if (!all) {
        return dt_no_memory();
    }
    dt_context.effects++;
    dt_status status = dt_comm_all_gather(mesh, what, &mine, sizeof mine, all);
    *odd = -1;
    for (int position = mesh->size - 1; status == DT_OK && position >= 0; position--) {
        if (!all[position] || all[position] != all[dt_first_replica(spec, position)]) {
            *odd = position;
        }
    }
    free(all);
    return status;
}

/* Equal identities prove equal values. Otherwise the values decide. */
static dt_status find_unequal_replica(dt_tensor *tensor, const dt_spec *layout, dt_tensor *source,
                                      const char *what, int *odd) {
    *odd = -1;
    if (!dt_has_replicas(layout) || layout->mesh->home < 0 || dt_context.dry_run) {
        return DT_OK;
    }
    show_observer(source, layout->mesh, dt_axes_of_kind(layout, DT_REPLICATE));
    DT_TRY(find_odd_replica(layout, what, dt_identity_with(source, dt_facts(layout)->entry.hash),
                            odd));
    if (*odd < 0) {
        return DT_OK;
    }
    uint64_t checksum;
    DT_TRY(dt_piece_checksum(tensor, &checksum));
    return find_odd_replica(layout, what, dt_mix(checksum, dt_facts(layout)->entry.hash) | 1, odd);
}

static dt_status replicas_differ(const dt_spec *spec, int odd, const char *role, const char *cure) {
    const int32_t *ranks = spec->mesh->ranks;
    return dt_invalid("ranks %d and %d are replicas of %s, %s %s under %s, but their values "
                      "differ. %s",
                      ranks[dt_first_replica(spec, odd)], ranks[odd], role,
                      dt_dtype_name(spec->dtype), dt_shape_text_of(spec).chars,
                      dt_placements_text(spec).chars, cure);
}

dt_status dt_require_equal_replicas(dt_tensor *tensor, dt_tensor *source, const char *role) {
    int odd;
    DT_TRY(find_unequal_replica(tensor, tensor->spec, source, "comparing replicas", &odd));
    return odd < 0 ? DT_OK
                   : replicas_differ(tensor->spec, odd, role,
                                     "Replicate() says that ranks hold the same values: use "
                                     "Shard(dim) for parts, or Partial() for terms of a sum");
}

dt_status dt_mark_unequal_replicas(dt_tensor *tensor, dt_tensor *source) {
    if (dt_config.check) {
        return dt_require_equal_replicas(tensor, source, "the result");
    }
    int odd;
    DT_TRY(find_unequal_replica(tensor, tensor->spec, source, "comparing replicas", &odd));
    tensor->unequal = odd >= 0;
    return DT_OK;
}

dt_status dt_require_same_input(dt_tensor *plain, const dt_mesh *mesh) {
    const dt_spec *given = plain->spec;
    const dt_spec *layout;
    int odd;
    DT_TRY(dt_spec_create(mesh, NULL, 0, given->dtype, given->ndim, given->shape, &layout));
    DT_TRY(find_unequal_replica(plain, layout, plain, "comparing a plain input", &odd));
    if (odd < 0) {
        return DT_OK;
    }
    return dt_invalid("ranks %d and %d gave different plain tensors, but a plain input is the "
                      "whole batch, the same on every rank of %s. If each rank has its own rows, "
                      "wrap them with dt.from_local(x, mesh, {dt.Shard(0)}), or let "
                      "dt.data.loader shard the batches",
                      mesh->ranks[0], mesh->ranks[odd], dt_mesh_text(mesh).chars);
}

/* A capture can read no values. */
dt_status dt_compare_replicas(dt_tensor *tensor, const char *role) {
    if (!dt_has_replicas(tensor->spec) || tensor->spec->mesh->home < 0 || dt_context.capturing) {
        return DT_OK;
    }
    uint64_t checksum;
    int odd;
    DT_TRY(dt_piece_checksum(tensor, &checksum));
    DT_TRY(find_odd_replica(tensor->spec, "comparing an op's replicas for --check", checksum | 1,
                            &odd));
    return odd < 0 ? DT_OK
                   : replicas_differ(tensor->spec, odd, role,
                                     "Look for a number or a plain tensor that depends on the "
                                     "rank, or a write through to_local");
}
