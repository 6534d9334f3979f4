/* Moving a region's stream of elements between a tensor and dense buffers. */
#ifndef DT_TENSOR_REGION_H
#define DT_TENSOR_REGION_H

#include "reshard/plan.h"
#include "tensor/tensor.h"

/* A place in the stream. Two regions with the same segment lengths share one cursor. */
typedef struct dt_cursor {
    int64_t box[DT_MAX_DIMS]; /* the segment on each dim */
    int64_t at;               /* row-major, within the box */
} dt_cursor;

/* Where the region starts, if its elements lie side by side and in order there. Otherwise NULL. */
char *dt_region_address(const dt_region *region, const dt_tensor *tensor);

/* Copies the next `bytes` of the region to a buffer on the tensor's device. */
dt_status dt_region_pack(const dt_region *region, const dt_tensor *tensor, dt_cursor *cursor,
                         size_t bytes, void *buffer);

/* Where a block of a region lies, in memory that another rank can read. Sender and receiver cut
 * their regions into the same blocks, so it needs no shape. */
typedef struct dt_place {
    int64_t offset; /* in bytes */
    int64_t stride[DT_MAX_DIMS];
} dt_place;

/* In place of packing, lists the places of the next `bytes` at *places, and advances that. The
 * tensor's piece starts at `offset`. Gives false if the list would pass `end`. */
bool dt_region_point(const dt_region *region, const dt_tensor *tensor, int64_t offset,
                     dt_cursor *cursor, size_t bytes, dt_place **places, const dt_place *end);

/* Copies the whole region from such a buffer. */
dt_status dt_region_unpack(const dt_region *region, const dt_tensor *tensor, const void *buffer);

/* Fills in the next `bytes` of what a step receives, reducing its terms. `chunks` has a buffer for
 * each term, which is advanced, or NULL for this rank's own, which is read from `from`. If a term
 * has an entry in `memories`, its buffer lists places in that. `terms` is room for as many. */
dt_status dt_step_unpack(const dt_step *step, const dt_receive *receive, const dt_tensor *from,
                         const dt_tensor *to, dt_cursor *cursor, size_t bytes, const void **chunks,
                         const char *const *memories, dt_array *terms);

/* Call before unpacking, to set the elements that the step does not receive. */
dt_status dt_step_pad(const dt_step *step, const dt_tensor *to);

#endif
