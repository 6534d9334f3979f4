/* Cutting a region's stream of elements into strided blocks that a kernel can take. */
#include "tensor/region.h"

typedef struct dt_block {
    int ndim;
    int64_t box[DT_MAX_DIMS];   /* as in a cursor */
    int64_t index[DT_MAX_DIMS]; /* of its first element within the box */
    int64_t shape[DT_MAX_DIMS];
    int64_t numel;
} dt_block;

/* Takes the largest block of at most `limit` elements that starts at the cursor. */
static void next_block(const dt_region *region, int ndim, dt_cursor *cursor, int64_t limit,
                       dt_block *block) {
    int64_t numel = 1;
    int64_t box_numel = 1;
    int64_t rest = cursor->at;
    bool whole = true; /* the block spans the box on all later dims */
    for (int d = ndim - 1; d >= 0; d--) {
        int64_t length = region->segments[d][cursor->box[d]].length;
        int64_t index = rest ? rest % length : 0;
        rest = rest ? rest / length : 0;
        int64_t wanted = whole ? length - index : 1;
        int64_t size = wanted * numel <= limit ? wanted : limit / numel;
        block->box[d] = cursor->box[d];
        block->index[d] = index;
        block->shape[d] = size;
        numel *= size;
        whole = whole && size == length;
        box_numel *= length;
    }
    block->ndim = ndim;
    block->numel = numel;
    cursor->at += numel;
    if (cursor->at == box_numel) {
        cursor->at = 0;
        for (int d = ndim - 1; d >= 0 && ++cursor->box[d] == region->count[d]; d--) {
            cursor->box[d] = 0;
        }
    }
}

/* These two set only the dims that exist: copying whole arrays would be much of a small transfer.
 */
static void block_in_tensor(const dt_block *block, const dt_region *region, const dt_tensor *tensor,
                            dt_array *array) {
    int64_t offset = tensor->offset;
    for (int d = 0; d < block->ndim; d++) {
        offset += (region->segments[d][block->box[d]].start + block->index[d]) * tensor->stride[d];
        array->shape[d] = block->shape[d];
        array->stride[d] = tensor->stride[d];
    }
    array->dtype = tensor->spec->dtype;
    array->data = tensor->storage->data + offset * dt_dtype_size(array->dtype);
    array->ndim = (int16_t)block->ndim;
    array->immediate = false;
}

static void block_in_buffer(const dt_block *block, dt_dtype dtype, const void *data,
                            dt_array *array) {
    int64_t stride = 1;
    for (int d = block->ndim - 1; d >= 0; d--) {
        array->shape[d] = block->shape[d];
        array->stride[d] = stride;
        stride *= block->shape[d];
    }
    array->dtype = dtype;
    array->data = (void *)data;
    array->ndim = (int16_t)block->ndim;
    array->immediate = false;
}

char *dt_region_address(const dt_region *region, const dt_tensor *tensor) {
    dt_block block;
    dt_array array;
    next_block(region, (int)tensor->spec->ndim, &(dt_cursor){0}, region->numel, &block);
    block_in_tensor(&block, region, tensor, &array);
    bool whole = block.numel == region->numel;
    return whole && dt_is_dense(array.ndim, array.shape, array.stride) ? array.data : NULL;
}

enum {
    MOST_RUNS = 200
};

/* Dense blocks that wait to be copied in one launch. Rows have a block for each expert. */
typedef struct copier {
    const dt_device *device;
    int count;
    dt_byte_run runs[MOST_RUNS];
} copier;

static void start_copier(copier *c, const dt_tensor *tensor) {
    c->device = tensor->storage->device;
    c->count = 0;
}

static dt_status flush(copier *c) {
    int count = c->count;
    c->count = 0;
    if (count == 1) {
        return dt_copy_bytes(c->device, c->runs->to, c->runs->from, (size_t)c->runs->bytes);
    }
    return count ? c->device->copy_runs(c->runs, count) : DT_OK;
}

static dt_status copy_block(copier *c, const dt_array *out, const dt_array *in, int64_t numel) {
    if (!c->device->copy_runs || !dt_is_dense(out->ndim, out->shape, out->stride) ||
        !dt_is_dense(in->ndim, in->shape, in->stride)) {
        return c->device->copy(out, in);
    }
    c->runs[c->count++] = (dt_byte_run){out->data, in->data, numel * dt_dtype_size(out->dtype)};
    return c->count == MOST_RUNS ? flush(c) : DT_OK;
}

static dt_status copy_blocks(const dt_region *region, const dt_tensor *tensor, dt_cursor *cursor,
                             int64_t count, const char *buffer, bool packing) {
    copier c;
    start_copier(&c, tensor);
    while (count > 0) {
        dt_block block;
        dt_array strided;
        dt_array packed;
        next_block(region, (int)tensor->spec->ndim, cursor, count, &block);
        block_in_tensor(&block, region, tensor, &strided);
        block_in_buffer(&block, strided.dtype, buffer, &packed);
        DT_TRY(copy_block(&c, packing ? &packed : &strided, packing ? &strided : &packed,
                          block.numel));
        buffer += block.numel * dt_dtype_size(strided.dtype);
        count -= block.numel;
    }
    return flush(&c);
}

dt_status dt_region_pack(const dt_region *region, const dt_tensor *tensor, dt_cursor *cursor,
                         size_t bytes, void *buffer) {
    int64_t count = (int64_t)bytes / dt_dtype_size(tensor->spec->dtype);
    return copy_blocks(region, tensor, cursor, count, buffer, true);
}

bool dt_region_point(const dt_region *region, const dt_tensor *tensor, int64_t offset,
                     dt_cursor *cursor, size_t bytes, dt_place **places, const dt_place *end) {
    int size = dt_dtype_size(tensor->spec->dtype);
    const char *piece = tensor->storage->data + tensor->offset * size;
    int64_t count = (int64_t)bytes / size;
    for (; count > 0 && *places < end; (*places)++) {
        dt_block block;
        dt_array array;
        next_block(region, (int)tensor->spec->ndim, cursor, count, &block);
        block_in_tensor(&block, region, tensor, &array);
        (*places)->offset = offset + ((char *)array.data - piece);
        memcpy((*places)->stride, tensor->stride, sizeof tensor->stride);
        count -= block.numel;
    }
    return count == 0;
}

dt_status dt_region_unpack(const dt_region *region, const dt_tensor *tensor, const void *buffer) {
    return copy_blocks(region, tensor, &(dt_cursor){0}, region->numel, buffer, false);
}

/* The next block of another rank's term. */
static void block_in_chunk(const dt_block *block, dt_dtype dtype, const void **chunk,
                           const char *memory, dt_array *array) {
    block_in_buffer(block, dtype, *chunk, array);
    if (memory) {
        const dt_place *place = *chunk;
        array->data = (void *)(memory + place->offset);
        memcpy(array->stride, place->stride, sizeof array->stride);
        *chunk = place + 1;
    } else {
        *chunk = (const char *)*chunk + block->numel * dt_dtype_size(dtype);
    }
}

dt_status dt_step_unpack(const dt_step *step, const dt_receive *receive, const dt_tensor *from,
                         const dt_tensor *to, dt_cursor *cursor, size_t bytes, const void **chunks,
                         const char *const *memories, dt_array *terms) {
    const dt_device *device = to->storage->device;
    int size = dt_dtype_size(to->spec->dtype);
    copier c;
    start_copier(&c, to);
    for (size_t done = 0; done < bytes;) {
        dt_block block;
        dt_array out;
        next_block(&receive->region, (int)to->spec->ndim, cursor, (int64_t)(bytes - done) / size,
                   &block);
        block_in_tensor(&block, &receive->region, to, &out);
        for (int i = 0; i < step->terms; i++) {
            if (chunks[i]) {
                block_in_chunk(&block, out.dtype, &chunks[i], memories ? memories[i] : NULL,
                               &terms[i]);
            } else {
                block_in_tensor(&block, &receive->own, from, &terms[i]);
            }
        }
        DT_TRY(step->terms == 1
                   ? copy_block(&c, &out, terms, block.numel)
                   : device->combine(step->reduction, step->divisor, &out, terms, step->terms));
        done += (size_t)(block.numel * size);
    }
    return flush(&c);
}

dt_status dt_step_pad(const dt_step *step, const dt_tensor *to) {
    if (!step->padded) {
        return DT_OK;
    }
    dt_array all;
    dt_tensor_array(to, &all);
    return to->storage->device->fill(
        &all, dt_scalar_pack(dt_identity(step->padding, all.dtype), all.dtype));
}
