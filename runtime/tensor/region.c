/* Cutting a region's stream of elements into strided blocks. */
#include "tensor/region.h"

void dt_region_next(const dt_region *region, int ndim, dt_cursor *cursor, int64_t limit,
                    dt_block *block) {
    block->from = *cursor;
    block->numel = 1;
    int64_t box_numel = 1;
    int64_t rest = cursor->at;
    bool whole = true; /* the block spans the box on all later dims */
    for (int d = ndim - 1; d >= 0; d--) {
        int64_t length = region->segments[d][cursor->box[d]].length;
        block->index[d] = rest ? rest % length : 0;
        rest = rest ? rest / length : 0;
        int64_t wanted = whole ? length - block->index[d] : 1;
        block->shape[d] = wanted * block->numel <= limit ? wanted : limit / block->numel;
        block->numel *= block->shape[d];
        whole = whole && block->shape[d] == length;
        box_numel *= length;
    }
    cursor->at += block->numel;
    if (cursor->at == box_numel) {
        cursor->at = 0;
        for (int d = ndim - 1; d >= 0 && ++cursor->box[d] == region->count[d]; d--) {
            cursor->box[d] = 0;
        }
    }
}

void dt_block_in_tensor(const dt_block *block, const dt_region *region, const dt_tensor *tensor,
                        dt_array *array) {
    dt_tensor_array(tensor, array);
    int64_t offset = 0;
    for (int d = 0; d < array->ndim; d++) {
        offset +=
            (region->segments[d][block->from.box[d]].start + block->index[d]) * array->stride[d];
        array->shape[d] = block->shape[d];
    }
    array->data = (char *)array->data + offset * dt_dtype_size(array->dtype);
}

void dt_block_in_buffer(const dt_array *like, const void *data, dt_array *array) {
    *array = *like;
    array->data = (void *)data;
    dt_dense_strides(array->ndim, array->shape, array->stride);
}
