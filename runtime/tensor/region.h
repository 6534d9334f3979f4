/* Cutting a region's stream of elements into strided blocks that a kernel can take. */
#ifndef DT_TENSOR_REGION_H
#define DT_TENSOR_REGION_H

#include "plan/plan.h"
#include "tensor/tensor.h"

/* A place in the stream. Two regions with the same segment lengths share one cursor. */
typedef struct dt_cursor {
    int64_t box[DT_MAX_DIMS]; /* the segment on each dim */
    int64_t at;               /* row-major, within the box */
} dt_cursor;

typedef struct dt_block {
    dt_cursor from;
    int64_t index[DT_MAX_DIMS]; /* of its first element within the box */
    int64_t shape[DT_MAX_DIMS];
    int64_t numel;
} dt_block;

/* Takes the largest block of at most `limit` elements that starts at the cursor. */
void dt_region_next(const dt_region *region, int ndim, dt_cursor *cursor, int64_t limit,
                    dt_block *block);

/* The block in a tensor's memory. */
void dt_block_in_tensor(const dt_block *block, const dt_region *region, const dt_tensor *tensor,
                        dt_array *array);

/* The same shape, dense, at `data`. */
void dt_block_in_buffer(const dt_array *like, const void *data, dt_array *array);

#endif
