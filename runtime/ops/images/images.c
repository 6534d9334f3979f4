/* Reading and checking the arguments of the ops on images. */
#include "ops/images/images.h"

#include <inttypes.h>

dt_status dt_check_image(const dt_spec *x, int dims) {
    dt_text shape = dt_shape_text_of(x);
    if (x->ndim != dims + 1 && x->ndim != dims + 2) {
        return dt_invalid("needs [batch, channels] or [channels] and then %d image dim%s, not the "
                          "shape %s",
                          dims, dims == 1 ? "" : "s", shape.chars);
    }
    if (dt_product(dims, x->shape + x->ndim - dims) == 0) {
        return dt_invalid("the image in a tensor of shape %s is empty", shape.chars);
    }
    return DT_OK;
}

dt_status dt_per_dim(const dt_call *call, const char *name, int dims, const int64_t *fallback,
                     int64_t least, int64_t values[DT_IMAGE_DIMS]) {
    const int64_t *listed = NULL;
    int count = dt_argument_of(call, name) ? dt_list_of(call, name, &listed) : 0;
    if ((count == 0 && !fallback) || (count > 1 && count != dims)) {
        return dt_invalid("%s needs one number, or one for each of the %d image dims, but has %d",
                          name, dims, count);
    }
    for (int d = 0; d < dims && d < DT_IMAGE_DIMS; d++) {
        values[d] = count == 0 ? fallback[d] : listed[count > 1 ? d : 0];
        if (values[d] < least || values[d] > INT32_MAX) { /* so that no product of two overflows */
            return dt_invalid("%s must be from %" PRId64 " to %d, not %" PRId64, name, least,
                              INT32_MAX, values[d]);
        }
    }
    return DT_OK;
}

dt_status dt_read_sliding(const dt_call *call, bool pools, dt_sliding *s) {
    static const int64_t zeros[DT_IMAGE_DIMS];
    static const int64_t ones[DT_IMAGE_DIMS] = {1, 1, 1};
    if (dt_argument_of(call, "kernel_size")) {
        DT_TRY(dt_per_dim(call, "kernel_size", s->dims, NULL, 1, s->kernel));
    }
    DT_TRY(dt_per_dim(call, "stride", s->dims, pools ? s->kernel : ones, 1, s->stride));
    DT_TRY(dt_per_dim(call, "padding", s->dims, zeros, 0, s->padding));
    return dt_per_dim(call, "dilation", s->dims, ones, 1, s->dilation);
}

dt_status dt_count_windows(dt_sliding *s, const int64_t *image, bool ceil_mode) {
    for (int d = 0; d < s->dims; d++) {
        int64_t padded = image[d] + 2 * s->padding[d];
        int64_t room = padded - dt_extent(s, d) + (ceil_mode ? s->stride[d] - 1 : 0);
        if (room < 0) {
            return dt_invalid("the kernel spans %" PRId64 " in image dim %d, but the image %s has "
                              "only %" PRId64 " there with its padding",
                              dt_extent(s, d), d, dt_shape_text(s->dims, image).chars, padded);
        }
        s->counts[d] = room / s->stride[d] + 1;
        s->counts[d] -= ceil_mode && (s->counts[d] - 1) * s->stride[d] >= image[d] + s->padding[d];
    }
    return DT_OK;
}
