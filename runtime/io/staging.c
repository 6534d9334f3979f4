/* Carrying an array between a device and the host, a bounded block at a time. */
#include "io/staging.h"

#include <stdlib.h>

#include "tensor/tensor.h"
#include "tensor/work.h"

enum {
    BLOCK_BYTES = 512 << 10
}; /* stays in a core's cache between its two copies */

static size_t host_bytes(const dt_staging *staging, int64_t count) {
    return (size_t)(count * dt_dtype_size(staging->dtype));
}

/* A block is a box: all of the last dims, a range of the dim before them, and one index of the
 * rest. With room for 10 elements, each [5, 4] matrix of a [2, 5, 4] array goes as 2, 2 and 1 rows.
 */
static void select_block(dt_staging *staging) {
    const dt_array *array = &staging->array;
    int cut = array->ndim - 1;
    int64_t row = 1;
    while (cut > 0 && row * array->shape[cut] <= staging->capacity) {
        row *= array->shape[cut--];
    }
    dt_array block = *array;
    int64_t rest = staging->done / row;
    int64_t offset = 0;
    for (int d = cut; d >= 0; d--) {
        int64_t index = rest % array->shape[d];
        rest /= array->shape[d];
        offset += index * array->stride[d];
        block.shape[d] = d == cut ? dt_min(staging->capacity / row, array->shape[d] - index) : 1;
    }
    block.data = (char *)array->data + offset * dt_dtype_size(array->dtype);
    staging->block = block;
    staging->count = rest > 0 ? 0 : block.shape[cut] * row;
}

dt_status dt_staging_open(dt_staging *staging, const dt_device *device, const dt_array *array,
                          dt_dtype host_dtype) {
    *staging = (dt_staging){0};
    DT_TRY(dt_check_not_capturing("read or write a file"));
    int64_t numel = dt_product(array->ndim, array->shape);
    bool dense = dt_is_dense(array->ndim, array->shape, array->stride);
    dt_array flat = {
        .data = array->data, .dtype = array->dtype, .ndim = 1, .shape = {numel}, .stride = {1}};
    *staging = (dt_staging){.device = device,
                            .array = dense ? flat : *array,
                            .dtype = host_dtype,
                            .capacity = dt_min(numel, BLOCK_BYTES / dt_dtype_size(host_dtype))};
    select_block(staging);
    size_t bytes = host_bytes(staging, staging->capacity);
    staging->host = malloc(bytes);
    if (!staging->host) {
        return dt_no_memory();
    }
    return dense && host_dtype == array->dtype ? DT_OK : device->allocate(bytes, &staging->scratch);
}

void dt_staging_close(dt_staging *staging) {
    if (staging->scratch) {
        staging->device->release(staging->scratch, host_bytes(staging, staging->capacity));
    }
    free(staging->host);
}

static dt_array scratch_array(const dt_staging *staging) {
    dt_array scratch = staging->block;
    scratch.data = staging->scratch;
    scratch.dtype = staging->dtype;
    dt_dense_strides(scratch.ndim, scratch.shape, scratch.stride);
    return scratch;
}

dt_status dt_staging_upload(const dt_staging *staging) {
    const dt_device *device = staging->device;
    void *to = staging->scratch ? staging->scratch : staging->block.data;
    DT_TRY(device->upload(to, staging->host, host_bytes(staging, staging->count)));
    if (staging->scratch) {
        dt_array scratch = scratch_array(staging);
        DT_TRY(device->copy(&staging->block, &scratch));
    }
    return DT_OK;
}

dt_status dt_staging_download(const dt_staging *staging) {
    const dt_device *device = staging->device;
    if (staging->scratch) {
        dt_array scratch = scratch_array(staging);
        DT_TRY(device->copy(&scratch, &staging->block));
    }
    const void *from = staging->scratch ? staging->scratch : staging->block.data;
    return device->download(staging->host, from, host_bytes(staging, staging->count));
}

void dt_staging_advance(dt_staging *staging) {
    staging->done += staging->count;
    select_block(staging);
}

dt_status dt_stream_array(const dt_device *device, const dt_array *array, dt_dtype dtype,
                          dt_sink *sink, void *context) {
    int64_t numel = dt_product(array->ndim, array->shape);
    if (numel == 0) {
        return DT_OK;
    }
    if (device == dt_device_of(DT_DEVICE_CPU) && dtype == array->dtype &&
        dt_is_dense(array->ndim, array->shape, array->stride)) {
        return sink(context, array->data, (size_t)(numel * dt_dtype_size(dtype)));
    }
    dt_staging staging;
    dt_status status = dt_staging_open(&staging, device, array, dtype);
    for (; status == DT_OK && staging.count > 0; dt_staging_advance(&staging)) {
        status = dt_staging_download(&staging);
        if (status == DT_OK) {
            status = sink(context, staging.host, host_bytes(&staging, staging.count));
        }
    }
    dt_staging_close(&staging);
    return status;
}
