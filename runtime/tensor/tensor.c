/* Making, sharing and releasing tensors and their storage. */
#include "tensor/tensor.h"

#include <string.h>

#include "base/context.h"
#include "base/pool.h"
#include "comm/comm.h"
#include "device/cpu/sharing.h"
#include "tensor/coherence.h"
#include "tensor/interop.h"
#include "tensor/replica_writes.h"
#include "tensor/unit.h"

dt_memory dt_tensor_memory = {.limit = INT64_MAX};

static dt_pool tensors;
static dt_pool storages;

static void fill(dt_storage *storage, const dt_spec *spec, void *data) {
    dt_memory *memory = &dt_tensor_memory;
    storage->data = data;
    memory->live += (int64_t)storage->bytes;
    memory->peak = dt_max(memory->peak, memory->live);
    memory->pressure |= memory->live > memory->limit;
    storage->filled = true;
    if (dt_context.observers.memory) {
        dt_context.observers.memory(storage, spec, 1);
    }
}

static dt_status allocate(dt_storage *storage, const dt_spec *spec) {
    void *data = NULL;
    dt_status status = storage->bytes ? storage->device->allocate(storage->bytes, &data) : DT_OK;
    if (status != DT_OK) {
        if (storage->device->memory_bytes) {
            return status; /* a device with memory of its own words this best */
        }
        return dt_fail(DT_ERROR_MEMORY, "out of %s memory: needed %s, while tensors hold %s",
                       storage->device->name, dt_bytes_text((double)storage->bytes).chars,
                       dt_bytes_text((double)dt_tensor_memory.live).chars);
    }
    fill(storage, spec, data);
    return DT_OK;
}

dt_status dt_storage_allocate(dt_storage *storage) {
    return storage->filled ? DT_OK : allocate(storage, NULL);
}

void dt_storage_borrow(dt_storage *storage, dt_tensor *lender, size_t offset) {
    storage->lender = dt_tensor_retain(lender);
    storage->data = lender->storage->data + offset;
    storage->filled = true;
}

dt_status dt_copy_bytes(const dt_device *device, void *to, const void *from, size_t bytes) {
    dt_array out = {to, DT_UINT8, .ndim = 1, .shape = {(int64_t)bytes}, .stride = {1}};
    dt_array in = out;
    in.data = (void *)from;
    return bytes ? device->copy(&out, &in) : DT_OK;
}

dt_status dt_storage_stop_borrowing(dt_storage *storage) {
    dt_tensor *lender = storage->lender;
    const char *borrowed = storage->data;
    if (!lender) {
        return DT_OK;
    }
    DT_TRY(allocate(storage, NULL));
    storage->lender = NULL;
    dt_status status = dt_copy_bytes(storage->device, storage->data, borrowed, storage->bytes);
    dt_tensor_release(lender);
    return status;
}

void dt_storage_vacate(dt_storage *storage) {
    if (storage->lender) {
        dt_tensor_release(storage->lender);
        storage->lender = NULL;
        storage->data = NULL;
        storage->filled = false;
    }
    if (storage->filled && dt_context.observers.memory) {
        dt_context.observers.memory(storage, NULL, -1);
    }
    storage->filled = false;
    if (storage->data) {
        if (!storage->external) {
            storage->device->release(storage->data, storage->bytes);
        }
        dt_tensor_memory.live -= (int64_t)storage->bytes;
        storage->data = NULL;
    }
}

static dt_status new_storage(const dt_spec *spec, bool allocating, dt_storage **result) {
    dt_storage *storage = dt_pool_take(&storages, sizeof *storage);
    if (!storage) {
        return dt_no_memory();
    }
    *storage =
        (dt_storage){.device = dt_device_of(spec->device),
                     .bytes = (size_t)(dt_facts(spec)->local.numel * dt_dtype_size(spec->dtype)),
                     .references = 1,
                     .mesh = spec->mesh,
                     .serial = dt_tensor_memory.storages_made++};
    dt_status status = allocating ? allocate(storage, spec) : DT_OK;
    if (status == DT_OK) {
        *result = storage;
    } else {
        dt_pool_give(&storages, storage);
    }
    return status;
}

/* Gives the base of a mirror that died, for the caller to release: chains can be long. */
static dt_tensor *release_storage(dt_storage *storage) {
    if (--storage->references > 0) {
        if (storage->mirror && storage->mirror->unit && storage->references == 1) {
            dt_unit_free_if_unused(storage->mirror->unit);
        }
        return NULL;
    }
    dt_tensor *base = NULL;
    if (storage->mirror) {
        base = storage->mirror->base;
        dt_spec_release(storage->mirror->spec);
        free(storage->mirror);
    }
    if (storage->region) {
        dt_forget_region(storage);
    }
    if (storage->host_copy) {
        free(storage->host_copy);
    }
    dt_storage_vacate(storage);
    if (storage->external) {
        dt_external_release(storage);
    }
    dt_pool_give(&storages, storage);
    return base;
}

static inline dt_status new_tensor(const dt_spec *spec, bool allocating, dt_tensor **result) {
    dt_context.has_float16 |= spec->dtype == DT_FLOAT16;
    const dt_spec_facts *facts = dt_facts(spec);
    dt_storage *storage;
    DT_TRY(new_storage(spec, allocating, &storage));
    dt_tensor *tensor = dt_pool_take(&tensors, sizeof *tensor);
    if (!tensor) {
        release_storage(storage);
        return dt_no_memory();
    }
    tensor->spec = dt_spec_retain(spec);
    tensor->storage = storage;
    tensor->references = 1;
    tensor->label = 0;
    tensor->offset = 0;
    tensor->history = NULL;
    tensor->rewrites = 0;
    tensor->binding = 0;
    tensor->leaves = 0;
    tensor->unequal = false;
    memcpy(tensor->stride, facts->local_stride, sizeof tensor->stride);
    memcpy(tensor->global_stride, facts->stride, sizeof tensor->global_stride);
    *result = tensor;
    return DT_OK;
}

dt_status dt_tensor_new(const dt_spec *spec, dt_tensor **result) {
    return new_tensor(spec, true, result);
}

dt_status dt_tensor_new_vacant(const dt_spec *spec, dt_tensor **result) {
    return new_tensor(spec, false, result);
}

void dt_storage_expose(dt_storage *storage) {
    storage->exposed = storage->opaque = true;
    dt_sharing_pin(storage->data);
    dt_context.has_exposed |= storage->device->backend != NULL;
}

dt_status dt_tensor_on_external(const dt_spec *spec, dt_external_memory *external, void *data,
                                size_t bytes, dt_tensor **result) {
    DT_TRY(new_tensor(spec, false, result));
    dt_storage *storage = (*result)->storage;
    storage->external = external;
    dt_storage_expose(storage);
    storage->bytes = bytes;
    fill(storage, spec, data);
    return DT_OK;
}

dt_status dt_tensor_alias(const dt_tensor *base, const dt_spec *spec, dt_tensor **result) {
    dt_tensor *tensor = dt_pool_take(&tensors, sizeof *tensor);
    if (!tensor) {
        return dt_no_memory();
    }
    *tensor = *base;
    tensor->spec = dt_spec_retain(spec);
    tensor->references = 1;
    tensor->history = NULL;
    tensor->leaves = 0;
    tensor->storage->references++;
    *result = tensor;
    return DT_OK;
}

void dt_tensor_release(dt_tensor *tensor) {
    while (tensor && --tensor->references == 0) {
        dt_tensor *base = release_storage(tensor->storage);
        dt_history_release(tensor->history);
        dt_spec_release(tensor->spec);
        dt_pool_give(&tensors, tensor);
        tensor = base;
    }
}

static void take_value(dt_tensor *tensor, dt_tensor value) {
    value.references = tensor->references;
    value.history = tensor->history;
    value.leaves = tensor->leaves;
    *tensor = value;
}

void dt_tensor_swap(dt_tensor *a, dt_tensor *b) {
    dt_tensor old = *a;
    take_value(a, *b);
    take_value(b, old);
}

bool dt_is_dense(int ndim, const int64_t *shape, const int64_t *stride) {
    int64_t expected = 1;
    bool dense = true;
    for (int d = ndim - 1; d >= 0; d--) {
        dense = dense && (shape[d] == 1 || stride[d] == expected);
        expected *= shape[d];
    }
    return dense || expected == 0;
}

dt_status dt_tensor_check_member(const dt_tensor *tensor) {
    const dt_mesh *mesh = tensor->spec->mesh;
    if (mesh && mesh->home < 0) {
        return dt_invalid("rank %d is outside %s, so it does not have this value; ask only where "
                          "mesh:coordinate() is not nil, or redistribute to a mesh with this rank",
                          dt_world.rank, dt_mesh_text(mesh).chars);
    }
    return DT_OK;
}
