/* Making a tensor from an array in a file, of which each rank reads only its piece. */
#ifndef DT_IO_LOAD_H
#define DT_IO_LOAD_H

#include "io/batch.h"
#include "io/file.h"
#include "tensor/tensor.h"

/* What a stored array is to become. */
typedef struct dt_load_options {
    dt_dtype dtype;                 /* -1 keeps the stored one */
    const dt_mesh *mesh;            /* NULL for a plain tensor */
    const dt_placement *placements; /* NULL replicates */
    dt_device_kind device;          /* of a plain tensor */
    const dt_batch *batch;          /* the indices of dim 0 to take; NULL for all */
    const dt_range *rows;           /* of a safetensors array, the only ones to read; or NULL */
    int64_t stacked; /* if not 0, so many arrays of one shape lie along a new dim 0 */
} dt_load_options;

typedef struct dt_source {
    const dt_input_file *input;
    dt_stored stored;
} dt_source;

/* The spec of what dt_load would give. */
dt_status dt_load_spec(const dt_stored *stored, const dt_load_options *options,
                       const dt_spec **result);

/* Never communicates. What it finds in the file goes into a distributed result's identity. */
dt_status dt_load(const dt_source *sources, const dt_load_options *options, dt_tensor **result);

#endif
