/* Scaling a gradient into float16's range for one product. */
#include "ops/products/scaled_product.h"

#include <math.h>

/* Float16 ends at 65504. The rest is room for the rounding of the largest magnitude. */
static const float LARGEST_SCALED = 65000;
static const float LARGEST_EXPONENT = 126;

/* A block of scratch memory starts with two numbers, and has the float16 copy after them. */
enum {
    HEADER_BYTES = 256
};

#define NUMBER(value) ((dt_array){&(float){value}, DT_FLOAT32, .immediate = true})
#define MAP(formula, out, ...) \
    device->map(DT_FORMULA_##formula, DT_FLOAT32, &(out), (dt_array[]){__VA_ARGS__})

static dt_array dense_like(const dt_array *like, void *data, dt_dtype dtype) {
    dt_array array = {data, dtype, .ndim = like->ndim};
    memcpy(array.shape, like->shape, sizeof array.shape);
    dt_dense_strides(array.ndim, array.shape, array.stride);
    return array;
}

static dt_array stretched(dt_array number, const dt_array *like) {
    dt_array_broadcast(&number, like->ndim, like->shape);
    return number;
}

/* The magnitudes pass through bfloat16, which has float32's range and fits the copy's memory. */
static dt_status find_largest(const dt_device *device, const dt_array *grad, char *block) {
    dt_array magnitudes = dense_like(grad, block + HEADER_BYTES, DT_BFLOAT16);
    dt_array largest = {block, DT_FLOAT32, .ndim = grad->ndim};
    for (int d = 0; d < grad->ndim; d++) {
        largest.shape[d] = largest.stride[d] = 1;
    }
    DT_TRY(MAP(abs, magnitudes, *grad));
    return device->reduce(DT_MAX, 1, &largest, &magnitudes);
}

/* Turns the largest magnitude into the scale. If it is infinite or NaN, the scale is 1, so that the
 * finite elements stay finite. */
static dt_status choose_scale(const dt_device *device, dt_array scale, dt_array finite) {
    DT_TRY(MAP(lt, finite, scale, NUMBER(INFINITY)));
    DT_TRY(MAP(div, scale, NUMBER(LARGEST_SCALED), scale));
    DT_TRY(MAP(log, scale, scale));
    DT_TRY(MAP(mul, scale, scale, NUMBER((float)M_LOG2E)));
    DT_TRY(MAP(floor, scale, scale));
    DT_TRY(MAP(minimum, scale, scale, NUMBER(LARGEST_EXPONENT)));
    DT_TRY(MAP(where, scale, finite, scale, NUMBER(0)));
    return MAP(pow, scale, NUMBER(2), scale);
}

static dt_status multiply(dt_launch *work, dt_status (*kernel)(dt_launch *work), dt_array *grad,
                          char *block) {
    const dt_device *device = work->device;
    dt_array scale = {.data = block, .dtype = DT_FLOAT32};
    dt_array finite = {.data = block + HEADER_BYTES / 2, .dtype = DT_FLOAT32};
    dt_array rounded = dense_like(grad, block + HEADER_BYTES, DT_FLOAT16);
    DT_TRY(find_largest(device, grad, block));
    DT_TRY(choose_scale(device, scale, finite));
    DT_TRY(MAP(mul, rounded, *grad, stretched(scale, grad)));
    *grad = rounded;
    DT_TRY(kernel(work));
    return MAP(div, *work->results, *work->results, stretched(scale, work->results));
}

dt_status dt_scaled_product(dt_launch *work, dt_status (*kernel)(dt_launch *work)) {
    dt_array *grad = &work->inputs[work->inputs[1].dtype == DT_FLOAT32];
    int64_t numel = dt_product(grad->ndim, grad->shape);
    if (numel == 0) {
        grad->dtype = DT_FLOAT16;
        return kernel(work);
    }
    size_t bytes = HEADER_BYTES + (size_t)(numel * dt_dtype_size(DT_FLOAT16));
    void *block;
    DT_TRY(work->device->allocate(bytes, &block));
    dt_status status = multiply(work, kernel, grad, block);
    work->device->release(block, bytes);
    return status;
}
