/* Making a tensor from an array in a file, of which each rank reads only its piece. */
#ifndef DT_IO_LOAD_H
#define DT_IO_LOAD_H

#include "io/file.h"
#include "tensor/tensor.h"

/* What a stored array is to become. */
typedef struct dt_load_options {
    dt_dtype dtype;                 /* -1 keeps the stored one */
    const dt_mesh *mesh;            /* NULL for a plain tensor */
    const dt_placement *placements; /* NULL replicates */
    dt_device_kind device;          /* of a plain tensor */
} dt_load_options;

/* Never communicates. */
dt_status dt_load(const dt_input *input, const dt_stored *stored, const dt_load_options *options,
                  dt_tensor **result);

#endif
