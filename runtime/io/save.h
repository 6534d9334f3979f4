/* Writing the global values of tensors to one file, from one rank. */
#ifndef DT_IO_SAVE_H
#define DT_IO_SAVE_H

#include "io/file.h"
#include "tensor/tensor.h"

typedef struct dt_named_tensor {
    const char *name;
    dt_tensor *tensor;
} dt_named_tensor;

/* Replaces `path` with a header followed by each tensor's row-major value, or leaves it as it was.
 *
 * The ranks of the tensors' meshes take part, and the others do nothing. The first of them writes,
 * and all return its outcome. Their headers, plain tensors and replicas must be equal. If every
 * tensor is plain, the calling rank writes alone. */
dt_status dt_save(const char *path, const char *header, size_t header_bytes,
                  const dt_named_tensor *tensors, size_t count);

/* Writes the row-major value of a tensor that this rank holds whole. */
dt_status dt_write_whole(dt_output *output, const dt_tensor *tensor);

#endif
