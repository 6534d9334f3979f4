/* The border between plain and distributed tensors, and between tensors and host memory. */
#ifndef DT_TENSOR_BORDER_H
#define DT_TENSOR_BORDER_H

#include "tensor/tensor.h"

/* `source` is a position of the mesh, or -1 if each rank cuts its own copy. */
dt_status dt_tensor_distribute(dt_tensor *plain, const dt_mesh *mesh,
                               const dt_placement *placements, int source, dt_tensor **result);

/* Without a `shape`, ranks exchange their sizes. A rank outside the mesh takes no part in that, and
 * assumes that all pieces are like its own. `stride` may be NULL. `check` compares every bit of the
 * replicas; see dt_require_equal_replicas for a cheaper way. */
dt_status dt_tensor_from_local(dt_tensor *piece, const dt_mesh *mesh,
                               const dt_placement *placements, const int64_t *shape,
                               const int64_t *stride, bool check, dt_tensor **result);

/* Outside the mesh, the piece has shape [0]. */
dt_status dt_tensor_to_local(dt_tensor *tensor, dt_tensor **result);

/* Copies the global value to the host, in row-major order. */
dt_status dt_tensor_download(dt_tensor *tensor, void *host);

#endif
