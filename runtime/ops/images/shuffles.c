/* Rearranging the channels and pixels of images. */
#include <inttypes.h>

#include "dispatch/steps.h"

/* Splits the dims from `first` on into `parts`, reorders those, and merges them into `merged`. */
static dt_status shuffle(const dt_call *call, int first, dt_operand parts, dt_operand order,
                         dt_operand merged, dt_tensor **result) {
    int ndim = first + (int)parts.scalar.integer;
    if (ndim > DT_MAX_DIMS) {
        return dt_invalid("shape %s has too many dims; flatten the first ones",
                          dt_shape_text_of(dt_input(call, 0)).chars);
    }
    int64_t split[DT_MAX_DIMS];
    int64_t dims[DT_MAX_DIMS];
    int64_t shape[DT_MAX_DIMS];
    for (int d = 0; d < ndim; d++) {
        split[d] = d < first ? dt_input(call, 0)->shape[d] : ((int64_t *)parts.data)[d - first];
        dims[d] = d < first ? d : first + ((int64_t *)order.data)[d - first];
    }
    memcpy(shape, split, (size_t)first * sizeof *shape);
    memcpy(shape + first, merged.data, (size_t)merged.scalar.integer * sizeof *shape);
    dt_chain c = {0};
    dt_operand x = dt_chain_reshape(&c, call->arguments[0], ndim, split);
    x = DT_DO(&c, "clone", DT_DO(&c, "permute", x, dt_list(ndim, dims)));
    return dt_chain_end(&c, dt_chain_reshape(&c, x, first + merged.scalar.integer, shape), result);
}

/* Gives the factor, and the position of the channels. */
static dt_status read_image(const dt_call *call, int64_t *factor, int *first) {
    *factor = call->arguments[1].scalar.integer;
    *first = (int)dt_input(call, 0)->ndim - 3;
    if (*first < 0) {
        return dt_invalid("needs [..., channels, height, width], not shape %s",
                          dt_shape_text_of(dt_input(call, 0)).chars);
    }
    return *factor > 0 && *factor <= INT16_MAX
               ? DT_OK
               : dt_invalid("the factor must be from 1 to %d, not %" PRId64, INT16_MAX, *factor);
}

static dt_status check_multiple(const char *what, int64_t size, int64_t unit) {
    return size % unit == 0 ? DT_OK
                            : dt_invalid("the %s, %" PRId64 ", must be a multiple of %" PRId64,
                                         what, size, unit);
}

static dt_status pixel_shuffle(const dt_call *call, dt_tensor **result) {
    int64_t r;
    int first;
    DT_TRY(read_image(call, &r, &first));
    const int64_t *size = dt_input(call, 0)->shape + first;
    DT_TRY(check_multiple("number of channels", size[0], r * r));
    int64_t channels = size[0] / (r * r);
    return shuffle(call, first, DT_INTS(channels, r, r, size[1], size[2]), DT_INTS(0, 3, 1, 4, 2),
                   DT_INTS(channels, size[1] * r, size[2] * r), result);
}

static dt_status pixel_unshuffle(const dt_call *call, dt_tensor **result) {
    int64_t r;
    int first;
    DT_TRY(read_image(call, &r, &first));
    const int64_t *size = dt_input(call, 0)->shape + first;
    DT_TRY(check_multiple("height", size[1], r));
    DT_TRY(check_multiple("width", size[2], r));
    return shuffle(call, first, DT_INTS(size[0], size[1] / r, r, size[2] / r, r),
                   DT_INTS(0, 2, 4, 1, 3), DT_INTS(size[0] * r * r, size[1] / r, size[2] / r),
                   result);
}

static dt_status channel_shuffle(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int64_t groups = dt_integer_of(call, "groups");
    if (spec->ndim < 3 || groups < 1) {
        return dt_invalid("needs [batch, channels, ...] with 3 dims or more, and 1 group or more, "
                          "not shape %s and %" PRId64,
                          dt_shape_text_of(spec).chars, groups);
    }
    DT_TRY(check_multiple("number of channels", spec->shape[1], groups));
    int64_t parts[DT_MAX_DIMS] = {groups, spec->shape[1] / groups};
    memcpy(parts + 2, spec->shape + 2, (size_t)(spec->ndim - 2) * sizeof *parts);
    const int64_t order[DT_MAX_DIMS] = {1, 0, 2, 3, 4, 5, 6, 7};
    return shuffle(call, 1, dt_list(spec->ndim, parts), dt_list(spec->ndim, order),
                   dt_list(spec->ndim - 1, spec->shape + 1), result);
}

static dt_op rows[] = {
    {.name = "pixel_shuffle",
     .doc = "Rearranges [..., C * r * r, H, W] into [..., C, H * r, W * r].",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("upscale_factor")),
     .compose = pixel_shuffle},
    {.name = "pixel_unshuffle",
     .doc = "Rearranges [..., C, H * r, W * r] into [..., C * r * r, H, W].",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("downscale_factor")),
     .compose = pixel_unshuffle},
    {.name = "channel_shuffle",
     .doc = "Interleaves the groups of channels of [batch, channels, ...].",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("groups")),
     .compose = channel_shuffle},
};

DT_OPS("construction", rows)
