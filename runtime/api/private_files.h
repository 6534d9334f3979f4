/* Tensor files, for the Lua layer. A `dtype` of -1 keeps the stored one. */
#ifndef DT_API_PRIVATE_FILES_H
#define DT_API_PRIVATE_FILES_H

#include "dtlua.h"

/* An open safetensors file or model. Closing it leaves it empty, and valid until it is freed. */
typedef struct dt_archive dt_archive;

/* The pointers last until the archive is closed. */
typedef struct dt_archive_item {
    const char *name;
    const char *dtype; /* the file's own word, if no dtype holds the type */
    int64_t ndim;
    const int64_t *shape;
} dt_archive_item;

DT_API dt_status dt_archive_open(const char *path, dt_archive **result);
DT_API void dt_archive_close(dt_archive *archive);
DT_API void dt_archive_free(dt_archive *archive);

/* Tensors are numbered in the order of their names. */
DT_API int32_t dt_archive_count(const dt_archive *archive);
DT_API dt_status dt_archive_describe(const dt_archive *archive, int32_t index,
                                     dt_archive_item *item);

/* A key at each even index and its value at the next, then NULL. */
DT_API const char *dt_archive_metadata(const dt_archive *archive, int32_t index);

/* Reads one tensor if `stacked` is 0, and otherwise that many along a new dim 0. `rows` is NULL,
 * or the start and the end of the part of each to read. */
DT_API dt_status dt_archive_read(const dt_archive *archive, const int32_t *indices, int32_t stacked,
                                 const int64_t *rows, dt_dtype dtype, const dt_mesh *mesh,
                                 const dt_placement *placements, const char *device,
                                 dt_handle *result);

/* `metadata` holds `pairs` keys, each followed by its value. */
DT_API dt_status dt_archive_write(const char *path, int32_t count, const char *const *names,
                                  const dt_handle *tensors, int32_t pairs,
                                  const char *const *metadata);

DT_API dt_status dt_npy_read(const char *path, dt_dtype dtype, const dt_mesh *mesh,
                             const dt_placement *placements, const char *device, dt_handle *result);
DT_API dt_status dt_npy_write(const char *path, dt_handle tensor);

#endif
