/* Tensors: a spec, and a strided view of counted storage that holds this rank's piece.
 *
 * A function with a `dt_tensor **` result gives the caller one reference, and only on success. */
#ifndef DT_TENSOR_TENSOR_H
#define DT_TENSOR_TENSOR_H

#include <string.h>

#include "device/devices.h"
#include "layout/spec.h"

/* Hashes of the writes to a storage, for the identities of the tensors on it. */
typedef struct dt_writes {
    uint64_t distributed; /* for those on its mesh */
    uint64_t replicas;    /* for the replicated ones among them too: see replica_writes.h */
    uint64_t plain;
} dt_writes;

typedef struct dt_storage {
    const dt_device *device;
    char *data; /* NULL if there are no bytes */
    size_t bytes;
    bool filled; /* it has its memory, even if that is none */
    int32_t references;
    int32_t transfers;      /* unfinished transfers that read or write it */
    int32_t incoming;       /* those of them that write it */
    uint64_t version;       /* counts writes */
    uint64_t local_version; /* counts those through a plain tensor, which other ranks cannot see */
    struct dt_mirror *mirror;
    struct dt_external_memory *external; /* NULL unless other code owns the memory */
    struct dt_tensor *lender;            /* NULL unless the memory is a part of that tensor's */
    struct dt_host_copy *host_copy;      /* or NULL: see host_copy.h */
    const struct dt_fused_map *fused;    /* NULL unless it only stands for that: see dt_array */
    bool lost;     /* a transfer to it was cut short, and counts as unfinished for ever */
    bool outdated; /* a recording made it and a replay did not; it counts as lost */

    /* For identities: see identity.h. */
    const dt_mesh *mesh; /* of the first distributed tensor on it, or NULL */
    dt_writes writes;
    uint64_t wrappings; /* a hash of which pieces from_local has made of it, and of their places */
    struct dt_replica_region *region;
    bool opaque;     /* `writes` misses some, so its plain tensors have no identity */
    bool exposed;    /* other code has a pointer to it, so it stays opaque */
    bool replicated; /* a tensor that every rank of the mesh holds whole has a plain view on it */

    /* For the tape. */
    uint64_t serial;   /* in the order of making */
    uint32_t rewrites; /* counts the writes that gradients pass through */
    bool holds_leaf;
    bool varies; /* it holds a rank's own part of a distributed value, or was computed from one */
    uint8_t from_float16; /* DT_FLOAT16_ bits: see work.h */

    int32_t mark;       /* 0, except while a program compares its buffers */
    int32_t allocation; /* its operation, in the graph of a dry run */
} dt_storage;

/* How a tensor was computed, in a form that only the tape knows. */
typedef struct dt_history {
    int64_t references;
    void (*destroy)(struct dt_history *history);
} dt_history;

static inline void dt_history_release(dt_history *history) {
    if (history && --history->references == 0) {
        history->destroy(history);
    }
}

typedef struct dt_tensor {
    const dt_spec *spec;
    dt_storage *storage;
    int64_t references;
    uint64_t label;                     /* its own part of its identity: see identity.h */
    int64_t offset;                     /* of the piece in the storage, in elements */
    int64_t stride[DT_MAX_DIMS];        /* of the piece */
    int64_t global_stride[DT_MAX_DIMS]; /* what one rank would have, so no layout changes it */
    dt_history *history;
    uint32_t rewrites; /* of its origin's storage, that its history accounts for */
    uint32_t binding;  /* marks an input of the program being captured, and its views */
    int32_t leaves;    /* how many have this very tensor as their gradient */
    bool unequal;      /* it was made of replicas that differ, so it has pieces but no value */
} dt_tensor;

/* What this rank's tensors hold, and when the owner of their handles should look for dead ones. */
typedef struct dt_memory {
    int64_t live;
    int64_t peak;
    int64_t unseen; /* in a dry run, how much more the other ranks may hold */
    int64_t limit;  /* `pressure` is raised when `live` passes this */
    int32_t pressure;
    uint64_t storages_made;
    uint64_t first_intact_serial; /* the storages on a GPU with a lower one are lost */
} dt_memory;

extern dt_memory dt_tensor_memory;

/* Gives a storage the memory for its bytes unless it has it, and takes that back. Neither changes
 * anything else. */
dt_status dt_storage_allocate(dt_storage *storage);
void dt_storage_vacate(dt_storage *storage);

/* Gives a vacant storage a part of a tensor's memory. It keeps the lender alive. */
void dt_storage_borrow(dt_storage *storage, dt_tensor *lender, size_t offset);

/* Moves the values of a storage that borrows into memory of its own. No transfer may be using it.
 */
dt_status dt_storage_stop_borrowing(dt_storage *storage);

/* Notes that other code has a pointer to its memory. */
void dt_storage_expose(dt_storage *storage);

/* Within one device. It is no work, so no observer sees it. */
dt_status dt_copy_bytes(const dt_device *device, void *to, const void *from, size_t bytes);

/* A dense tensor with no values yet, and no identity. The spec is interned. */
dt_status dt_tensor_new(const dt_spec *spec, dt_tensor **result);

/* The same with no memory yet. */
dt_status dt_tensor_new_vacant(const dt_spec *spec, dt_tensor **result);

/* The same on memory that other code owns. On success the storage owns `external`. */
dt_status dt_tensor_on_external(const dt_spec *spec, struct dt_external_memory *external,
                                void *data, size_t bytes, dt_tensor **result);

/* Another tensor on the same storage, with base's offset, strides and identity, and no history. */
dt_status dt_tensor_alias(const dt_tensor *base, const dt_spec *spec, dt_tensor **result);

static inline dt_tensor *dt_tensor_retain(dt_tensor *tensor) {
    tensor->references++;
    return tensor;
}

/* Accepts NULL. Never communicates. */
void dt_tensor_release(dt_tensor *tensor);

/* Exchanges all but their owners and histories. */
void dt_tensor_swap(dt_tensor *a, dt_tensor *b);

/* The end of a function that makes a tensor: hands it over, or releases it after a failure. */
static inline dt_status dt_tensor_yield(dt_status status, dt_tensor *tensor, dt_tensor **result) {
    if (status == DT_OK) {
        *result = tensor;
    } else {
        dt_tensor_release(tensor);
    }
    return status;
}

static inline const dt_piece *dt_tensor_piece(const dt_tensor *tensor) {
    return &dt_facts(tensor->spec)->local;
}

/* This rank's piece, for a kernel. See dt_tensor_read and dt_tensor_begin_write. */
static inline void dt_tensor_array(const dt_tensor *tensor, dt_array *array) {
    const dt_piece *piece = dt_tensor_piece(tensor);
    dt_dtype dtype = tensor->spec->dtype;
    array->data =
        piece->numel ? tensor->storage->data + tensor->offset * dt_dtype_size(dtype) : NULL;
    array->dtype = dtype;
    array->ndim = (int16_t)piece->ndim;
    array->immediate = false;
    array->fused = tensor->storage->fused;
    memcpy(array->shape, piece->shape, sizeof array->shape);
    memcpy(array->stride, tensor->stride, sizeof array->stride);
}

/* Whether strides are row-major, ignoring dims of size 1. */
bool dt_is_dense(int ndim, const int64_t *shape, const int64_t *stride);

/* Fails on a rank that is outside the tensor's mesh, and so cannot have its value. */
dt_status dt_tensor_check_member(const dt_tensor *tensor);

#endif
