/* dtlua: distributed tensors for C programs.
 *
 * Every rank of a job makes the same calls, from one thread. A function that can fail returns a
 * dt_status, leaves its results untouched when it does, and says why in dt_last_error(). Dims,
 * ranks, mesh axes and positions count from 0; negative dims count from the end.
 *
 * This header is the whole interface. Within a major version, its names, numbers and structs do not
 * change, though enums may gain values. Names that start with dt_ or DT_ are reserved. */
#ifndef DTLUA_H
#define DTLUA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of this header. dt_version() gives that of the library. */
#define DT_VERSION "0.1.0"

#define DT_API __attribute__((visibility("default")))

enum {
    DT_MAX_DIMS = 8,        /* of a tensor */
    DT_MAX_AXES = 8,        /* of a mesh */
    DT_MAX_PARAMETERS = 14, /* of an op; one of them may be a list of any length */
    DT_MAX_RESULTS = 4      /* of an op */
};

typedef int32_t dt_status;
enum {
    DT_OK = 0,
    DT_ERROR_ARGUMENT,   /* a bad shape, dim, dtype, layout or value */
    DT_ERROR_HANDLE,     /* a tensor that was freed, or never made */
    DT_ERROR_MEMORY,     /* out of memory */
    DT_ERROR_FILE,       /* a file that is malformed, or cannot be read or written */
    DT_ERROR_DEVICE,     /* a device that is missing or has failed */
    DT_ERROR_MISMATCH,   /* ranks that disagree */
    DT_ERROR_TRANSPORT,  /* MPI has failed */
    DT_ERROR_TIMEOUT,    /* a rank waited too long for another */
    DT_ERROR_INTERRUPTED /* dt_interrupt ended a wait */
};

typedef int32_t dt_dtype;
enum {
    DT_BOOL = 0,
    DT_UINT8,
    DT_INT8,
    DT_INT16,
    DT_INT32,
    DT_INT64,
    DT_FLOAT16,
    DT_BFLOAT16,
    DT_FLOAT32,
    DT_FLOAT64,
    DT_COMPLEX64
};

typedef int32_t dt_reduction;
enum {
    DT_SUM = 0,
    DT_AVG,
    DT_MAX,
    DT_MIN,
    DT_PRODUCT
};

typedef int32_t dt_placement_kind;
enum {
    DT_REPLICATE = 0,
    DT_SHARD,
    DT_STRIDED_SHARD,
    DT_PARTIAL,
    DT_SIZED_SHARD
};

/* Names a list of sizes: see dt_sizes_create. */
typedef int32_t dt_sizes;

/* How a tensor lies along one mesh axis. Fields that the kind does not use are ignored. */
typedef struct dt_placement {
    dt_placement_kind kind;
    int32_t dim;   /* the three kinds of shard: the dim that is cut */
    int32_t parts; /* StridedShard, and SizedShard if above 1: the dim is first cut into parts */
    __extension__ union {       /* which C99 lacks */
        dt_reduction reduction; /* Partial: how the ranks' terms give the value */
        dt_sizes sizes;         /* SizedShard: how much of the dim, or of a part, each rank has */
    };
} dt_placement;

/* A grid of ranks. Meshes last until the process ends, and equal meshes are the same pointer. */
typedef struct dt_mesh dt_mesh;

/* Names a tensor until dt_free. Zero names none. Using a freed handle is an error, not a crash. */
typedef uint64_t dt_handle;

/* A tensor's global metadata. Strides count elements, and are those it would have on one rank. */
typedef struct dt_info {
    const dt_mesh *mesh; /* NULL for a plain tensor */
    const char *device;
    dt_dtype dtype;
    int32_t ndim;
    int64_t shape[DT_MAX_DIMS];
    int64_t stride[DT_MAX_DIMS];
    dt_placement placements[DT_MAX_AXES];
} dt_info;

DT_API const char *dt_version(void);

/* Why the latest failed call failed. The text is valid until the next call. */
DT_API const char *dt_last_error(void);

/* ---- The job ---- */

/* Joins the MPI job that started this process, or runs as its only rank. May be called again. */
DT_API dt_status dt_init(void);

/* In place of that, and before any other call, for a program that has started MPI itself: makes
 * the ranks of a communicator the job. They all call it, with MPI_Comm_c2f(communicator), which is
 * a plain integer in every MPI. The runtime works on a duplicate. */
DT_API dt_status dt_init_mpi(int32_t communicator);

/* Waits for every rank to finish too, and leaves the job for good. It finalizes MPI only if dt_init
 * started it. A program's own MPI_Finalize calls this, and so does an exit with status 0. */
DT_API dt_status dt_finalize(void);

/* Makes the current or next wait for another rank fail. Safe in a signal handler. */
DT_API void dt_interrupt(void);

DT_API int32_t dt_rank(void);
DT_API int32_t dt_world_size(void);

/* Waits for the ranks of a mesh, or for all ranks if it is NULL. */
DT_API dt_status dt_barrier(const dt_mesh *mesh);

/* Waits until this rank's device has done all that was asked of it. */
DT_API dt_status dt_synchronize(void);

/* One size in `shape` may be -1, for the rest of the job's ranks.
 * `ranks` is row-major, and NULL means 0, 1, 2, ... `names` and `device` may be NULL too. */
DT_API dt_status dt_mesh_create(int32_t ndim, const int32_t *shape, const int32_t *ranks,
                                const char *const *names, const char *device,
                                const dt_mesh **result);

/* ---- The sizes of a SizedShard. Each of these ids lasts until dt_sizes_free. ---- */

/* One size for each rank of the axis. If earlier axes cut the dim too, there may be such a group
 * for each of their pieces. Sizes that add up to another length than they cut are proportions. */
DT_API dt_status dt_sizes_create(int32_t count, const int64_t *sizes, dt_sizes *result);

/* Sizes for any dim, which share out whole blocks as a Shard does items. */
DT_API dt_status dt_sizes_of_blocks(int64_t block, dt_sizes *result);

DT_API dt_status dt_sizes_free(dt_sizes sizes);

/* Gives the number of sizes, and copies the first `room`. Sizes of blocks have only `block`, which
 * is 0 for others. It also takes the id in a dt_info, while that tensor lives. */
DT_API int32_t dt_sizes_read(dt_sizes sizes, int32_t room, int64_t *values, int64_t *block);

/* ---- Tensors. `placements` has one entry per mesh axis; NULL replicates. ---- */

/* Makes a plain tensor from a copy of row-major host data. NULL is the default device. */
DT_API dt_status dt_from_host(const void *data, dt_dtype dtype, int32_t ndim, const int64_t *shape,
                              const char *device, dt_handle *result);

/* Copies the global value out in row-major order, communicating if needed. */
DT_API dt_status dt_to_host(dt_handle tensor, void *data, size_t bytes);

DT_API dt_status dt_get_info(dt_handle tensor, dt_info *info);
DT_API dt_status dt_free(dt_handle tensor);

/* Spreads the plain tensor that the rank at position `source` of the mesh holds. With a source of
 * -1, each rank cuts its piece from its own copy. */
DT_API dt_status dt_distribute(dt_handle tensor, const dt_mesh *mesh,
                               const dt_placement *placements, int32_t source, dt_handle *result);

/* Wraps each rank's piece without a copy. If the global `shape` is NULL, ranks exchange sizes,
 * and a shard's pieces may have any. */
DT_API dt_status dt_from_local(dt_handle piece, const dt_mesh *mesh, const dt_placement *placements,
                               const int64_t *shape, dt_handle *result);

/* This rank's piece, as a plain tensor that shares its memory. */
DT_API dt_status dt_to_local(dt_handle tensor, dt_handle *result);

/* A copy in any layout, on any mesh. The ranks of both meshes take part. */
DT_API dt_status dt_redistribute(dt_handle tensor, const dt_mesh *mesh,
                                 const dt_placement *placements, dt_handle *result);

/* ---- Ops ---- */

/* Runs an op on its tensors, in order, with the defaults of its other parameters: "add", "matmul",
 * or "sum" over all dims. */
DT_API dt_status dt_apply(const char *op, const dt_handle *inputs, int32_t count,
                          dt_handle *result);

/* The kinds of dt_value, and the fields that each uses. */
enum {
    DT_VALUE_TENSOR,   /* tensor */
    DT_VALUE_TENSORS,  /* tensors, count */
    DT_VALUE_INTEGER,  /* integer; also for a dtype */
    DT_VALUE_INTEGERS, /* integers, count */
    DT_VALUE_REAL,     /* real */
    DT_VALUE_BOOLEAN,  /* integer */
    DT_VALUE_TEXT      /* text, for a choice such as "mean" */
};

/* An argument of an op. Without a name, it goes to the parameter after the previous argument's. */
typedef struct dt_value {
    const char *name;
    int32_t kind;
    int32_t count;
    dt_handle tensor;
    int64_t integer;
    double real;
    const char *text;
    const dt_handle *tensors;
    const int64_t *integers;
} dt_value;

/* Runs any op of the reference, whose options are parameters here. `results` has room for exactly
 * the op's results. A name that ends in "_" writes to the first tensor, and has none. */
DT_API dt_status dt_apply_with(const char *op, const dt_value *arguments, int32_t count,
                               dt_handle *results, int32_t result_count);

/* ---- Sharing the memory of plain tensors, without a copy ---- */

/* Memory that the caller owns. */
typedef struct dt_external {
    void *data;         /* the first element, aligned to its size */
    const char *device; /* NULL is "cpu" */
    dt_dtype dtype;
    int32_t ndim;
    const int64_t *shape;
    const int64_t *stride; /* in elements, never negative; NULL is row-major */
    int32_t read_only;

    /* Unless it is NULL, called once with `owner`, when no tensor uses the memory any more; on a
     * GPU, by the next dt_synchronize after that. It must not call dtlua. */
    void (*release)(void *owner);
    void *owner;
} dt_external;

/* The caller's own GPU work on the memory must be done. A failure does not call `release`. */
DT_API dt_status dt_from_pointer(const dt_external *memory, dt_handle *result);

/* Waits for all work on a tensor, and gives its first element and a stride for each dim. The memory
 * lasts until the tensor is freed. */
DT_API dt_status dt_to_pointer(dt_handle tensor, void **data, int64_t *stride);

/* Says that other code has written to a tensor's memory, so that the views of it notice. */
DT_API dt_status dt_mark_written(dt_handle tensor);

/* These two come from dlpack.h. The second is the form from before DLPack 1.0. */
struct DLManagedTensorVersioned;
struct DLManagedTensor;

/* Like dt_from_pointer, with the deleter as `release`. */
DT_API dt_status dt_from_dlpack(struct DLManagedTensorVersioned *managed, dt_handle *result);
DT_API dt_status dt_from_dlpack_legacy(struct DLManagedTensor *managed, dt_handle *result);

/* Like dt_to_pointer, but the memory lasts until the deleter is called, which any thread may do. */
DT_API dt_status dt_to_dlpack(dt_handle tensor, struct DLManagedTensorVersioned **result);
DT_API dt_status dt_to_dlpack_legacy(dt_handle tensor, struct DLManagedTensor **result);

#ifdef __cplusplus
}
#endif

#endif
