/* New tensors that repeat, rearrange or replace the elements of others. */
#include <inttypes.h>

#include "dispatch/steps.h"
#include "tensor/coherence.h"

/* ---- Repeating ---- */

/* The counts apply to the last dims. The copies of a sharded dim stay where they are, as the parts
 * of a StridedShard. */
static dt_status tile(const dt_call *call, dt_tensor **result) {
    const int64_t *times = call->arguments[1].data;
    int count = (int)call->arguments[1].scalar.integer;
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    for (int i = 1; i <= count && x.tensor; i++) {
        x = x.tensor->spec->ndim < i ? DT_DO(&c, "unsqueeze", x, dt_whole(0)) : x;
        if (times[count - i] < 0) {
            c.status = dt_invalid("cannot repeat a dim %" PRId64 " times", times[count - i]);
        } else if (times[count - i] != 1 && x.tensor) {
            x = dt_chain_tile(&c, x, (int)x.tensor->spec->ndim - i, times[count - i], false);
        }
    }
    bool is_new = x.tensor && dt_tensor_origin(x.tensor)->storage !=
                                  dt_tensor_origin(call->arguments[0].tensor)->storage;
    return dt_chain_end(&c, is_new ? x : DT_DO(&c, "clone", x), result);
}

static dt_status repeat(const dt_call *call, dt_tensor **result) {
    if (call->arguments[1].scalar.integer < dt_input(call, 0)->ndim) {
        return dt_invalid("needs a count for each dim of shape %s, but got %d; tile takes fewer",
                          dt_shape_text_of(dt_input(call, 0)).chars,
                          (int)call->arguments[1].scalar.integer);
    }
    return tile(call, result);
}

static dt_status kron(const dt_call *call, dt_tensor **result) {
    int ndim = (int)dt_max(dt_input(call, 0)->ndim, dt_input(call, 1)->ndim);
    if (2 * ndim > DT_MAX_DIMS) {
        return dt_invalid("takes at most %d dims, not %d", DT_MAX_DIMS / 2, ndim);
    }
    int64_t spread[2][DT_MAX_DIMS]; /* [a, 1, b, 1] and [1, c, 1, d] */
    int64_t shape[DT_MAX_DIMS];
    for (int d = 0; d < ndim; d++) {
        for (int i = 0; i < 2; i++) {
            int own = d - ndim + (int)dt_input(call, i)->ndim;
            spread[i][2 * d + i] = own < 0 ? 1 : dt_input(call, i)->shape[own];
            spread[i][2 * d + 1 - i] = 1;
        }
        shape[d] = (int64_t)((uint64_t)spread[0][2L * d] * (uint64_t)spread[1][2 * d + 1]);
    }
    dt_chain c = {0};
    dt_operand a = dt_chain_reshape(&c, call->arguments[0], 2L * ndim, spread[0]);
    dt_operand b = dt_chain_reshape(&c, call->arguments[1], 2L * ndim, spread[1]);
    return dt_chain_end(&c, dt_chain_reshape(&c, DT_DO(&c, "mul", a, b), ndim, shape), result);
}

/* ---- Shuffling the channels and pixels of images ---- */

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

/* ---- Replacing a slice ---- */

static dt_status check_source(const dt_spec *source, const dt_spec *part) {
    bool fits = source->ndim == part->ndim &&
                memcmp(source->shape, part->shape, (size_t)part->ndim * sizeof *part->shape) == 0;
    return fits ? DT_OK
                : dt_invalid("the source has shape %s, but the part that it replaces has %s",
                             dt_shape_text_of(source).chars, dt_shape_text_of(part).chars);
}

/* The ids to write at are that slice, or that selection, of all the ids. */
static dt_status replace_part(const dt_call *call, bool is_slice, dt_tensor **result) {
    const dt_operand *given = call->arguments;
    dt_spec part = dt_spec_replicated(dt_input(call, 0), ~0U);
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), part.ndim, &dim));
    dt_chain c = {0};
    dt_operand ids = dt_chain_arange(&c, &part, dim, 0, 1);
    ids = is_slice ? DT_DO(&c, "slice", ids, given[2], given[3], given[4], given[5])
                   : DT_DO(&c, "select", ids, given[2], given[3]);
    ids = DT_DO(&c, "flatten", ids);
    dt_operand source = is_slice ? given[1] : DT_DO(&c, "unsqueeze", given[1], dt_whole(dim));
    if (c.status == DT_OK) {
        part.shape[dim] = ids.tensor->spec->shape[0];
        c.status = check_source(source.tensor->spec, &part);
    }
    source = dt_chain_cast(&c, source, part.dtype);
    return dt_chain_end(&c, DT_DO(&c, "index_copy", given[0], dt_whole(dim), ids, source), result);
}

static dt_status slice_scatter(const dt_call *call, dt_tensor **result) {
    return replace_part(call, true, result);
}

static dt_status select_scatter(const dt_call *call, dt_tensor **result) {
    return replace_part(call, false, result);
}

#define ROW(op, text, ...)                                                                    \
    {                                                                                         \
        .name = #op, .doc = (text), .parameters = DT_PARAMETERS(DT_TENSOR("x"), __VA_ARGS__), \
        .compose = op                                                                         \
    }

static dt_op rows[] = {
    ROW(repeat,
        "Copies of x side by side, so many along each dim. More counts than dims add dims in "
        "front. "
        "`repeat` is a word of Lua, so write `x[\"repeat\"](x, 2, 3)`, or use `tile`.",
        DT_INTEGERS("repeats")),
    ROW(tile, "The same as `repeat`, but fewer counts than dims apply to the last dims.",
        DT_INTEGERS("repeats")),
    ROW(kron, "The Kronecker product: a copy of y for each element of x, times that element.",
        DT_TENSOR("y")),
    ROW(pixel_shuffle, "Rearranges [..., C * r * r, H, W] into [..., C, H * r, W * r].",
        DT_INTEGER("upscale_factor")),
    ROW(pixel_unshuffle, "Rearranges [..., C, H * r, W * r] into [..., C * r * r, H, W].",
        DT_INTEGER("downscale_factor")),
    ROW(channel_shuffle, "Interleaves the groups of channels of [batch, channels, ...].",
        DT_INTEGER("groups")),
    ROW(slice_scatter, "A copy of x with `source` in place of a `slice`.", DT_TENSOR("source"),
        DT_INTEGER("dim", DT_EITHER), DT_INTEGER("start", DT_EITHER),
        DT_INTEGER("end", DT_EITHER, .initial = 0x1p53),
        DT_INTEGER("step", DT_EITHER, .initial = 1)),
    ROW(select_scatter, "A copy of x with `source` in place of one index of a dim.",
        DT_TENSOR("source"), DT_INTEGER("dim"), DT_INTEGER("index")),
};

DT_OPS("construction", rows)
