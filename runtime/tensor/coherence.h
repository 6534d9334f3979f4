/* Keeping reads and writes in order when data is in flight, or when a view had to be copied.
 *
 * Some views cannot share memory with their base: a reshape of a transpose, or a slice that cuts
 * across ranks. Such a view lies on a mirror, a copy of the base in another layout. A read first
 * refreshes a mirror whose base has changed, and a write is copied back to the base. So every view
 * behaves as if it shared memory, in every layout. */
#ifndef DT_TENSOR_COHERENCE_H
#define DT_TENSOR_COHERENCE_H

#include "base/context.h"
#include "tensor/tensor.h"

typedef struct dt_mirror {
    dt_tensor *base;
    const dt_spec *spec; /* of the copy, which is dense and fills the storage */
    uint64_t version;    /* of the base's storage, when the two were last equal */
    uint64_t local_version;
    bool severed;         /* the end of a long chain: `base` is the original, and is only watched */
    bool evictable;       /* its memory may be taken back */
    bool evicted;         /* it has been, so the next read makes the copy again */
    struct dt_unit *unit; /* that it belongs to, or NULL: see unit.h */
} dt_mirror;

/* A mirror of `base` in the layout `spec`, which may be base's own. */
dt_status dt_tensor_mirror(dt_tensor *base, const dt_spec *spec, dt_tensor **result);

/* An evictable one, whose values are still to be copied. It may have another float dtype than its
 * base, and can then not be written. */
dt_status dt_tensor_evictable_mirror(dt_tensor *base, const dt_spec *spec, dt_tensor **result);

/* Starts copying whole mirrors from their bases, in buckets. */
dt_status dt_mirrors_refresh(dt_tensor *const *copies, int count);

/* The tensor whose memory a write would reach in the end. */
static inline const dt_tensor *dt_tensor_origin(const dt_tensor *tensor) {
    while (tensor->storage->mirror) {
        tensor = tensor->storage->mirror->base;
    }
    return tensor;
}

/* Takes back the memory of the evictable mirror that the tensor lies on, if there is one and its
 * unit is not gathered. All ranks of its mesh do so, since they must all make the copy again. */
dt_status dt_tensor_evict(const dt_tensor *tensor);

/* Stops that, for a tensor that a rank may read alone. */
void dt_tensor_pin(const dt_tensor *tensor);

dt_status dt_tensor_make_coherent(const dt_tensor *tensor);

/* Call before reading a tensor's memory. */
static inline dt_status dt_tensor_read(const dt_tensor *tensor) {
    const dt_storage *storage = tensor->storage;
    return storage->transfers || storage->mirror || tensor->unequal ||
                   storage->serial < dt_tensor_memory.first_intact_serial ||
                   dt_context.observers.access
               ? dt_tensor_make_coherent(tensor)
               : DT_OK;
}

/* Call around changing the memory of a tensor that the user can see, on every rank of its mesh.
 * `identity` is that of its new value, or 0 if only the values tell. */
dt_status dt_tensor_begin_write(const dt_tensor *tensor);
dt_status dt_tensor_end_write(dt_tensor *tensor, uint64_t identity);

#endif
