/* Entry points that change or describe a tensor's layout. */
#include <stdlib.h>

#include "api/entry.h"
#include "autograd/local.h"
#include "comm/comm.h"
#include "dispatch/redistribute.h"
#include "tensor/border.h"
#include "tensor/coherence.h"
#include "tensor/replicas.h"
#include "tensor/transfer.h"

/* The latest text or list that was returned to a caller. */
static void *returned;

static void keep_returned(void *memory) {
    free(returned);
    returned = memory;
}

static dt_status get_with_mesh(dt_handle handle, const dt_mesh *mesh, dt_tensor **tensor) {
    return mesh ? dt_handle_get(handle, tensor) : dt_invalid("a mesh is needed");
}

dt_status dt_distribute(dt_handle tensor, const dt_mesh *mesh, const dt_placement *placements,
                        int32_t source, dt_handle *result) {
    dt_tensor *plain;
    dt_tensor *spread = NULL;
    DT_TRY(get_with_mesh(tensor, mesh, &plain));
    DT_TRY(dt_tensor_distribute(plain, mesh, placements, source, &spread));
    dt_status status =
        source < 0 && spread != plain ? dt_mark_unequal_replicas(spread, plain) : DT_OK;
    return dt_publish(dt_tensor_yield(status, spread, &spread), &spread, result);
}

dt_status dt_check_input(dt_handle tensor, const dt_mesh *mesh) {
    dt_tensor *plain;
    DT_TRY(get_with_mesh(tensor, mesh, &plain));
    return dt_require_same_input(plain, mesh);
}

dt_status dt_wrap_local(dt_handle piece, const dt_mesh *mesh, const dt_placement *placements,
                        const int64_t *shape, const int64_t *stride, int32_t check,
                        dt_handle *result) {
    dt_tensor *plain;
    dt_tensor *wrapped = NULL;
    DT_TRY(get_with_mesh(piece, mesh, &plain));
    DT_TRY(dt_change_device(plain, mesh->grid.device, &plain));
    dt_status status = dt_tensor_from_local(plain, mesh, placements, shape, stride,
                                            check == DT_CHECK_BITS, &wrapped);
    if (status == DT_OK && check != DT_CHECK_NOTHING) {
        status = dt_tensor_yield(dt_mark_unequal_replicas(wrapped, plain), wrapped, &wrapped);
    }
    dt_tensor_release(plain);
    return dt_publish(status, &wrapped, result);
}

dt_status dt_from_local(dt_handle piece, const dt_mesh *mesh, const dt_placement *placements,
                        const int64_t *shape, dt_handle *result) {
    return dt_wrap_local(piece, mesh, placements, shape, NULL, DT_CHECK_REPLICAS, result);
}

dt_status dt_to_local(dt_handle tensor, dt_handle *result) {
    dt_tensor *source;
    dt_tensor *piece = NULL;
    DT_TRY(dt_handle_get(tensor, &source));
    return dt_publish(dt_tensor_to_local(source, &piece), &piece, result);
}

dt_status dt_full_tensor(dt_handle tensor, const dt_placement *declared, dt_handle *result) {
    dt_tensor *source;
    DT_TRY(dt_handle_get(tensor, &source));
    dt_chain c = {.status = dt_tensor_check_member(source)};
    dt_spec draft = dt_spec_replicated(source->spec, ~0U);
    dt_operand whole = dt_chain_run(
        &c, "redistribute",
        (dt_call){.goal = dt_chain_intern(&c, &draft), DT_ARGUMENTS(dt_of(source))}, NULL);
    dt_tensor *plain = NULL;
    if (whole.tensor &&
        dt_chain_adopt(&c, dt_tensor_to_local(whole.tensor, &plain), &plain).tensor) {
        plain->storage->mesh = NULL; /* the copy is the script's own */
        plain->storage->replicated = false;
        c.status = dt_record_to_local(whole.tensor, plain, declared);
    }
    return dt_publish(dt_chain_end(&c, dt_of(plain), &plain), &plain, result);
}

static dt_status find_goal(dt_handle handle, const dt_mesh *mesh, const dt_placement *placements,
                           dt_dtype dtype, dt_tensor **tensor, const dt_spec **goal) {
    DT_TRY(dt_handle_get(handle, tensor));
    const dt_spec *spec = (*tensor)->spec;
    if (!spec->mesh) {
        return dt_invalid("the tensor is plain; spread it with dt.distribute_tensor, or wrap it "
                          "with dt.from_local");
    }
    return dt_spec_create(mesh ? mesh : spec->mesh, placements, 0, dtype < 0 ? spec->dtype : dtype,
                          spec->ndim, spec->shape, goal);
}

dt_status dt_redistribute_as(dt_handle tensor, const dt_mesh *mesh, const dt_placement *placements,
                             dt_dtype dtype, dt_dtype backward_dtype, int32_t async,
                             dt_handle *result) {
    dt_tensor *source;
    dt_tensor *moved = NULL;
    const dt_spec *goal;
    DT_TRY(find_goal(tensor, mesh, placements, dtype, &source, &goal));
    if (backward_dtype >= 0 && dt_dtype_kind(backward_dtype) != DT_KIND_FLOAT) {
        return dt_invalid("backward_dtype must be a floating-point type, not %s",
                          dt_dtype_name(backward_dtype));
    }
    dt_call call = {.goal = goal,
                    DT_ARGUMENTS(dt_of(source),
                                 backward_dtype < 0 ? dt_none() : dt_whole(backward_dtype),
                                 dt_whole(async))};
    return dt_publish(dt_dispatch_named("redistribute", call, &moved), &moved, result);
}

dt_status dt_redistribute(dt_handle tensor, const dt_mesh *mesh, const dt_placement *placements,
                          dt_handle *result) {
    return dt_redistribute_as(tensor, mesh, placements, -1, -1, 0, result);
}

dt_status dt_to_device(dt_handle tensor, const char *device, dt_handle *result) {
    dt_tensor *source;
    dt_tensor *moved = NULL;
    dt_device_kind kind;
    DT_TRY(dt_handle_get(tensor, &source));
    DT_TRY(dt_device_find(device, &kind));
    return dt_publish(dt_change_device(source, kind, &moved), &moved, result);
}

dt_status dt_wait(dt_handle tensor) {
    dt_tensor *pending;
    DT_TRY(dt_handle_get(tensor, &pending));
    return dt_tensor_read(pending);
}

dt_status dt_explain(dt_handle tensor, const dt_mesh *mesh, const dt_placement *placements,
                     const char **text) {
    dt_tensor *source;
    const dt_spec *goal;
    char *written;
    DT_TRY(find_goal(tensor, mesh, placements, -1, &source, &goal));
    DT_TRY(dt_transfer_explain(source->spec, goal, &written));
    keep_returned(written);
    *text = written;
    dt_trim_caches();
    return DT_OK;
}

static dt_status list_ranges(const dt_piece *piece, const int64_t **list) {
    size_t length = 1;
    for (int d = 0; d < piece->ndim; d++) {
        length += 1 + 2 * (size_t)piece->count[d];
    }
    int64_t *next = malloc(length * sizeof *next);
    if (!next) {
        return dt_no_memory();
    }
    keep_returned(next);
    *list = next;
    for (int d = 0; d < piece->ndim; d++) {
        *next++ = piece->count[d];
        for (int64_t i = 0; i < piece->count[d]; i++) {
            *next++ = piece->ranges[d][i].lo;
            *next++ = piece->ranges[d][i].hi;
        }
    }
    return DT_OK;
}

dt_status dt_local_ranges(dt_handle tensor, int32_t rank, const int64_t **list) {
    dt_tensor *source;
    DT_TRY(dt_handle_get(tensor, &source));
    if (rank < 0 || rank >= dt_world.size) {
        return dt_invalid("there is no rank %d: the job has ranks 0 to %d", rank,
                          dt_world.size - 1);
    }
    const dt_mesh *mesh = source->spec->mesh;
    dt_piece piece;
    dt_status status = dt_piece_init(&piece, source->spec, mesh ? mesh->positions[rank] : 0);
    if (status == DT_OK) {
        status = list_ranges(&piece, list);
    }
    dt_piece_destroy(&piece);
    return status;
}
