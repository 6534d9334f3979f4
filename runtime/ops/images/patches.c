/* Laying out the windows of an image as columns, and summing such columns into an image. */
#include <inttypes.h>

#include "dispatch/steps.h"
#include "ops/images/windows.h"

/* Swaps the middle two of the last four dims: [taps, rows, taps, columns] and back. */
static dt_operand regroup(dt_chain *c, dt_operand x) {
    return DT_DO(c, "transpose", x, dt_whole(-3), dt_whole(-2));
}

static dt_status im2col(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_sliding s = {.dims = 2};
    int first = (int)spec->ndim - 2;
    DT_TRY(dt_check_image(spec, 2));
    DT_TRY(dt_read_sliding(call, false, &s));
    DT_TRY(dt_count_windows(&s, spec->shape + first, false));
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    for (int d = 1; d >= 0; d--) {
        dt_windows windows = dt_sliding_windows(&s, d, first + d, spec->shape[first + d]);
        x = dt_chain_windows(&c, x, &windows);
    }
    x = DT_DO(&c, "flatten", DT_DO(&c, "clone", regroup(&c, x)), dt_whole(-2));
    return dt_chain_end(&c, DT_DO(&c, "flatten", x, dt_whole(first - 1), dt_whole(-2)), result);
}

static dt_status fold(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_sliding s = {.dims = 2};
    int64_t image[DT_IMAGE_DIMS] = {0};
    DT_TRY(dt_check_floats(spec));
    DT_TRY(dt_per_dim(call, "output_size", 2, NULL, 1, image));
    DT_TRY(dt_read_sliding(call, false, &s));
    DT_TRY(dt_count_windows(&s, image, false));
    int first = (int)spec->ndim - 1;
    int64_t taps = s.kernel[0] * s.kernel[1];
    if (first < 1 || first > 2 || spec->shape[first - 1] % taps != 0 ||
        (double)spec->shape[first] != (double)s.counts[0] * (double)s.counts[1]) {
        return dt_invalid("needs [batch, channels * %" PRId64 " taps, %" PRId64 " * %" PRId64
                          " windows], or that without the batch, not %s",
                          taps, s.counts[0], s.counts[1], dt_shape_text_of(spec).chars);
    }
    int64_t shape[] = {spec->shape[0], spec->shape[first - 1] / taps,
                       s.kernel[0],    s.kernel[1],
                       s.counts[0],    s.counts[1]};
    dt_chain c = {0};
    dt_operand x = dt_chain_widen(&c, call->arguments[0]);
    x = regroup(&c, dt_chain_reshape(&c, x, first + 4, shape + 2 - first));
    for (int d = 0; d < 2; d++) {
        dt_windows windows = dt_sliding_windows(&s, d, first + d, image[d]);
        x = dt_chain_sum_at_taps(&c, x, &windows);
    }
    return dt_chain_end(&c, dt_chain_cast(&c, x, spec->dtype), result);
}

#define SLIDING                                                           \
    DT_PER_DIM("kernel_size", NULL), DT_PER_DIM("dilation", "default 1"), \
        DT_PER_DIM("padding", "zeros at each end"), DT_PER_DIM("stride", "default 1")

static dt_op rows[] = {
    {.name = "im2col",
     .doc = "The windows of a 2-D image as columns: [batch, channels * taps, windows].",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), SLIDING),
     .compose = im2col},
    {.name = "fold",
     .doc = "Adds the columns that `im2col` makes to their places in an image of zeros.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_PER_DIM("output_size", NULL), SLIDING),
     .compose = fold},
};

DT_OPS("convolution", rows)
