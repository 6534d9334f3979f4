/* Tensors on memory that other code owns, and tensor memory that other code uses. */
#ifndef DT_TENSOR_INTEROP_H
#define DT_TENSOR_INTEROP_H

#include "tensor/tensor.h"

/* A storage's memory that is not from its device's allocator. */
typedef struct dt_external_memory {
    void (*release)(void *owner); /* or NULL */
    void *owner;
    const char *unwritable; /* the reason, or NULL */
    struct dt_external_memory *next;
} dt_external_memory;

/* A plain tensor on the memory. It has no `release` yet, so that a later failure calls none. */
dt_status dt_tensor_import(const dt_external *memory, dt_tensor **result);

/* For a storage that has died. A GPU may still be using the memory, so there the release waits. */
void dt_external_release(dt_storage *storage);

/* Whether a write to one may change the other. The same memory can be imported twice. */
static inline bool dt_storages_overlap(const dt_storage *a, const dt_storage *b) {
    return a == b ||
           ((a->external || b->external) && (uintptr_t)a->data < (uintptr_t)b->data + b->bytes &&
            (uintptr_t)b->data < (uintptr_t)a->data + a->bytes);
}

static inline dt_status dt_storage_check_writable(const dt_storage *storage) {
    return storage->external && storage->external->unwritable
               ? dt_invalid("cannot write to this tensor, because %s; clone() it first",
                            storage->external->unwritable)
               : DT_OK;
}

/* Fails unless the tensor's memory is its own to show, and then waits until nothing uses it. */
dt_status dt_tensor_expose(const dt_tensor *tensor);

/* Counts a write that other code has made. */
dt_status dt_tensor_note_write(dt_tensor *tensor);

/* Other code's reference to a tensor, at the start of a block from malloc. */
typedef struct dt_exported_tensor {
    dt_tensor *tensor;
    struct dt_exported_tensor *next;
} dt_exported_tensor;

/* The export takes the tensor's memory as it is now, without its history. */
dt_status dt_export_begin(dt_exported_tensor *exported, const dt_tensor *tensor);

/* Frees the block. Any thread may call it, at any time. */
void dt_export_end(dt_exported_tensor *exported);

/* Releases the imports and exports that have ended, waiting for the GPU if it must. */
dt_status dt_interop_drain(void);

#endif
