/* Spreading plain tensors over a mesh, and getting plain tensors and host data back. */
#include "tensor/border.h"

#include <string.h>

#include "comm/comm.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"
#include "tensor/transfer.h"

dt_status dt_tensor_distribute(dt_tensor *plain, const dt_mesh *mesh,
                               const dt_placement *placements, int source, dt_tensor **result) {
    const dt_spec *given = plain->spec;
    const dt_spec *spec;
    DT_TRY(dt_spec_create(mesh, placements, 0, given->dtype, given->ndim, given->shape, &spec));
    if (source < -1 || source >= mesh->size) {
        return dt_invalid("src_data_rank is %d, but positions in %s go from 0 to %d", source,
                          dt_mesh_text(mesh).chars, mesh->size - 1);
    }
    if (given->mesh) {
        if (given != spec) {
            return dt_invalid("the tensor is already distributed, as %s on %s; use redistribute",
                              dt_placements_text(given).chars, dt_mesh_text(given->mesh).chars);
        }
        *result = dt_tensor_retain(plain);
        return DT_OK;
    }
    DT_TRY(dt_tensor_read(plain));

    /* The plain tensor is a replicated one, on the whole mesh or on a mesh of its one source. */
    const dt_mesh *holders;
    if (source < 0) {
        DT_TRY(dt_mesh_on(mesh, given->device, &holders));
    } else {
        DT_TRY(dt_mesh_intern(dt_world, 1, (int32_t[]){1}, &mesh->ranks[source], 1, NULL,
                              given->device, &holders));
    }
    const dt_spec *held_spec;
    DT_TRY(dt_spec_create(holders, NULL, 0, given->dtype, given->ndim, given->shape, &held_spec));
    dt_tensor *held;
    dt_tensor *spread = NULL;
    DT_TRY(dt_tensor_alias(plain, held_spec, &held));
    dt_tensor_set_identity(held,
                           dt_facts(held_spec)->entry.hash); /* the ranks' values may differ */
    dt_status status = dt_tensor_new(spec, &spread);
    if (status == DT_OK) {
        status = dt_transfer(held, spread, true);
    }
    if (status == DT_OK) {
        dt_tensor_name(spread, (uint64_t)source + 2);
    }
    dt_tensor_release(held);
    return dt_tensor_yield(status, spread, result);
}

/* For a plain tensor that comes to share the memory of this one. */
static void note_plain_view(const dt_tensor *tensor) {
    const dt_spec *spec = tensor->spec;
    dt_storage *storage = tensor->storage;
    if (dt_spec_varies(spec)) {
        storage->varies = true;
    } else if (spec->mesh && spec->mesh == storage->mesh && dt_facts(spec)->numel > 0) {
        storage->replicated = true;
    }
}

dt_status dt_tensor_to_local(dt_tensor *tensor, dt_tensor **result) {
    const dt_spec *spec = tensor->spec;
    DT_TRY(tensor->unequal ? DT_OK : dt_tensor_read(tensor));
    const dt_spec *plain;
    if (spec->mesh && spec->mesh->home < 0) {
        DT_TRY(dt_spec_create(NULL, NULL, spec->device, spec->dtype, 1, (int64_t[]){0}, &plain));
        return dt_tensor_new(plain, result);
    }
    DT_TRY(dt_spec_create(NULL, NULL, spec->device, spec->dtype, spec->ndim,
                          dt_tensor_piece(tensor)->shape, &plain));
    DT_TRY(dt_tensor_alias(tensor, plain, result));
    dt_tensor_pin(tensor);
    note_plain_view(tensor);
    if (tensor->unequal) {
        (*result)->unequal = false;
        dt_tensor_set_identity(*result, 0);
    } else if (spec->mesh) { /* only replicas have the same piece */
        uint64_t replica = (uint64_t)dt_first_replica(spec, spec->mesh->home);
        dt_tensor_set_identity(*result,
                               dt_identity_with(tensor, dt_facts(spec)->entry.hash + replica));
    }
    memcpy((*result)->global_stride, tensor->stride, sizeof tensor->stride);
    return DT_OK;
}

dt_status dt_tensor_download(dt_tensor *tensor, void *host) {
    const dt_spec *spec;
    dt_tensor *whole;
    DT_TRY(dt_check_not_capturing("read a value"));
    DT_TRY(dt_tensor_check_member(tensor));
    dt_spec draft = dt_spec_replicated(tensor->spec, ~0U);
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_is_dense((int)spec->ndim, spec->shape, tensor->stride)
               ? dt_tensor_as(tensor, spec, &whole)
               : dt_tensor_move(tensor, spec, true, &whole));
    dt_array array;
    dt_tensor_array(whole, &array);
    size_t bytes = (size_t)(dt_facts(spec)->numel * dt_dtype_size(spec->dtype));
    dt_status status = bytes ? whole->storage->device->download(host, array.data, bytes) : DT_OK;
    dt_tensor_release(whole);
    return status;
}
