/* Convolutions as users call them: checks, a dim for the groups, and halos around a primitive. */
#include <inttypes.h>
#include <stdlib.h>

#include "dispatch/steps.h"
#include "ops/images/convolve.h"
#include "ops/images/halo.h"
#include "ops/images/images.h"

enum {
    X,
    WEIGHT,
    BIAS,
    IMAGE = DT_FIRST_IMAGE_DIM
};

typedef struct convolution {
    dt_sliding s;
    int64_t groups;
    int64_t channels;             /* of the result */
    int64_t image[DT_IMAGE_DIMS]; /* likewise */
} convolution;

/* ---- Checks ---- */

static dt_status check_dtypes(const dt_call *call) {
    dt_dtype dtype = dt_input(call, X)->dtype;
    for (int i = WEIGHT; i <= BIAS; i++) {
        if (call->arguments[i].tensor && dt_input(call, i)->dtype != dtype) {
            return dt_invalid("the %s must have the input's dtype, %s, not %s; cast with to()",
                              call->op->parameters[i].name, dt_dtype_name(dtype),
                              dt_dtype_name(dt_input(call, i)->dtype));
        }
    }
    return dtype == DT_BOOL || dtype == DT_COMPLEX64
               ? dt_invalid("does not take %s", dt_dtype_name(dtype))
               : DT_OK;
}

static dt_status check_channels(const dt_call *call, bool transposed, convolution *v) {
    const dt_spec *x = dt_input(call, X);
    const dt_spec *weight = dt_input(call, WEIGHT);
    dt_text shape = dt_shape_text_of(weight);
    int dims = v->s.dims;
    if (weight->ndim != dims + 2 || dt_product(dims, weight->shape + 2) == 0) {
        return dt_invalid("the weight must be [%s / groups] and then a kernel of %d dim%s, not %s",
                          transposed ? "in, out" : "out, in", dims, dims == 1 ? "" : "s",
                          shape.chars);
    }
    if (v->groups < 1 || v->groups > INT32_MAX || weight->shape[0] % v->groups != 0) {
        return dt_invalid("groups must be positive and divide the first dim of the weight %s, but "
                          "is %" PRId64,
                          shape.chars, v->groups);
    }
    int64_t channels[] = {weight->shape[0], weight->shape[1] * v->groups};
    v->channels = channels[transposed];
    if (x->shape[x->ndim - dims - 1] != channels[!transposed]) {
        return dt_invalid("the weight %s in %" PRId64 " group%s takes %" PRId64
                          " channels, but the input %s has %" PRId64,
                          shape.chars, v->groups, v->groups == 1 ? "" : "s", channels[!transposed],
                          dt_shape_text_of(x).chars, x->shape[x->ndim - dims - 1]);
    }
    const dt_spec *bias = call->arguments[BIAS].tensor ? dt_input(call, BIAS) : NULL;
    if (bias && (bias->ndim != 1 || bias->shape[0] != v->channels)) {
        return dt_invalid("the bias must be [%" PRId64 "], one for each output channel, not %s",
                          v->channels, dt_shape_text_of(bias).chars);
    }
    return DT_OK;
}

static dt_status check(const dt_call *call, bool transposed, convolution *v) {
    *v = (convolution){.s.dims = dt_image_dims(call), .groups = dt_integer_of(call, "groups")};
    DT_TRY(dt_check_mesh(call));
    DT_TRY(dt_check_image(dt_input(call, X), v->s.dims));
    DT_TRY(check_dtypes(call));
    DT_TRY(check_channels(call, transposed, v));
    memcpy(v->s.kernel, dt_input(call, WEIGHT)->shape + 2, (size_t)v->s.dims * sizeof(int64_t));
    return DT_OK;
}

static const int64_t *image_of(const dt_call *call) {
    return dt_input(call, X)->shape + dt_input(call, X)->ndim - dt_image_dims(call);
}

/* "same" pads by one more at the end than at the start, if the total is odd. */
static dt_status measure(const dt_call *call, convolution *v) {
    dt_operand arguments[DT_MAX_PARAMETERS];
    const dt_operand *padding = dt_argument_of(call, "padding");
    int choice = dt_choice_in_list(padding);
    memcpy(arguments, call->arguments, (size_t)call->count * sizeof *arguments);
    arguments[padding - call->arguments] = choice < 0 ? *padding : dt_none();
    DT_TRY(
        dt_read_sliding(&(dt_call){call->op, call->count, .arguments = arguments}, false, &v->s));
    if (choice != 1) {
        DT_TRY(dt_count_windows(&v->s, image_of(call), false));
    }
    for (int d = 0; d < v->s.dims; d++) {
        if (choice == 1 && v->s.stride[d] != 1) {
            return dt_invalid("the padding \"same\" needs a stride of 1, not %" PRId64
                              "; give the padding as a number",
                              v->s.stride[d]);
        }
        v->s.padding[d] = choice == 1 ? (dt_extent(&v->s, d) - 1) / 2 : v->s.padding[d];
        v->image[d] = choice == 1 ? image_of(call)[d] : v->s.counts[d];
    }
    return DT_OK;
}

static dt_status measure_transposed(const dt_call *call, convolution *v) {
    const dt_sliding *s = &v->s;
    int64_t extra[DT_IMAGE_DIMS] = {0};
    DT_TRY(dt_read_sliding(call, false, &v->s));
    DT_TRY(dt_per_dim(call, "output_padding", s->dims, extra, 0, extra));
    for (int d = 0; d < s->dims; d++) {
        if (extra[d] >= dt_max(s->stride[d], s->dilation[d])) {
            return dt_invalid("the output_padding, %" PRId64
                              ", must be less than the stride or the dilation",
                              extra[d]);
        }
        int64_t full = (image_of(call)[d] - 1) * s->stride[d] + dt_extent(s, d) + extra[d];
        v->image[d] = full - 2 * s->padding[d];
        if (v->image[d] < 1) {
            return dt_invalid("a padding of %" PRId64 " at each end leaves nothing of the %" PRId64
                              " that the result has in image dim %d",
                              s->padding[d], full, d);
        }
    }
    return DT_OK;
}

/* ---- Formulas ---- */

static dt_operand with_leading(dt_chain *c, dt_operand x, dt_operand leading, int dims) {
    if (!x.tensor) {
        return x;
    }
    int64_t shape[DT_MAX_DIMS];
    int64_t count = leading.scalar.integer;
    const dt_spec *spec = x.tensor->spec;
    memcpy(shape, leading.data, (size_t)count * sizeof *shape);
    memcpy(shape + count, spec->shape + spec->ndim - dims, (size_t)dims * sizeof *shape);
    return dt_chain_reshape(c, x, count + dims, shape);
}

static int64_t batch_of(const dt_call *call) {
    const dt_spec *x = dt_input(call, X);
    return x->ndim > dt_image_dims(call) + 1 ? x->shape[0] : 1;
}

/* The input and the weight, as the primitives take them. */
static void group(dt_chain *c, const dt_call *call, const convolution *v, dt_operand *grouped) {
    const int64_t *weight = dt_input(call, WEIGHT)->shape;
    int dims = v->s.dims;
    int64_t channels = image_of(call)[-1] / v->groups;
    grouped[X] = with_leading(c, dt_chain_reduce_partials(c, call->arguments[X]),
                              DT_INTS(batch_of(call), v->groups, channels), dims);
    for (int d = 0; d < dims; d++) {
        grouped[X] = dt_chain_unstride(c, grouped[X], IMAGE + d);
    }
    grouped[WEIGHT] = with_leading(c, call->arguments[WEIGHT],
                                   DT_INTS(v->groups, weight[0] / v->groups, weight[1]), dims);
}

static dt_operand ungroup(dt_chain *c, const dt_call *call, const convolution *v, dt_operand y) {
    int64_t leading[] = {batch_of(call), v->channels};
    int64_t count = dt_input(call, X)->ndim - v->s.dims;
    return with_leading(c, y, dt_list(count, leading + 2 - count), v->s.dims);
}

/* What the windows of each piece cover along an image dim. The halo then includes the padding. */
static dt_ranges covered(dt_chain *c, const dt_spec *windows, int d, dt_sliding *s) {
    dt_ranges ranges = dt_chain_ranges(c, windows, IMAGE + d);
    for (dt_range *range = ranges.of; range < ranges.of + ranges.count; range++) {
        int64_t lo = range->lo * s->stride[d] - s->padding[d];
        int64_t length = (range->hi - range->lo - 1) * s->stride[d] + dt_extent(s, d);
        *range = (dt_range){lo, range->lo < range->hi ? lo + length : lo};
    }
    s->padding[d] = 0;
    return ranges;
}

static bool is_cut(const dt_spec *spec, int dim) {
    int pieces = 1;
    for (unsigned axes = dt_axes_cutting(spec, dim); axes; axes &= axes - 1) {
        pieces *= spec->mesh->grid.shape[__builtin_ctz(axes)];
    }
    return pieces > 1;
}

#define SLIDING(s) \
    dt_list((s).dims, (s).stride), dt_list((s).dims, (s).padding), dt_list((s).dims, (s).dilation)

static dt_status convolve(const dt_call *call, dt_tensor **result) {
    convolution v;
    DT_TRY(check(call, false, &v));
    DT_TRY(measure(call, &v));
    dt_chain c = {0};
    dt_operand in[3];
    group(&c, call, &v, in);
    in[BIAS] = with_leading(&c, call->arguments[BIAS], DT_INTS(v.groups, v.channels / v.groups), 0);
    dt_spec windows = in[X].tensor ? *in[X].tensor->spec : (dt_spec){0};
    for (int d = 0; d < v.s.dims; d++) {
        windows = dt_resized(&windows, IMAGE + d, v.image[d]);
        if (is_cut(&windows, IMAGE + d)) {
            dt_ranges ranges = covered(&c, &windows, d, &v.s);
            in[X] = dt_chain_halo(&c, in[X], IMAGE + d, ranges, dt_whole(0));
            free(ranges.of);
        }
    }
    dt_operand y = DT_DO(&c, "convolve", in[X], in[WEIGHT], dt_chain_image_outline(&c, &windows),
                         SLIDING(v.s), in[BIAS]);
    return dt_chain_end(&c, ungroup(&c, call, &v, y), result);
}

static dt_status convolve_transposed(const dt_call *call, dt_tensor **result) {
    convolution v;
    DT_TRY(check(call, true, &v));
    DT_TRY(measure_transposed(call, &v));
    dt_chain c = {0};
    dt_operand in[2];
    group(&c, call, &v, in);
    dt_spec whole = in[X].tensor ? *in[X].tensor->spec : (dt_spec){0};
    dt_spec halo = whole;
    dt_ranges ranges[DT_IMAGE_DIMS] = {0};
    for (int d = 0; d < v.s.dims; d++) {
        if (is_cut(&whole, IMAGE + d)) {
            ranges[d] = covered(&c, &whole, d, &v.s);
            halo = dt_chain_cut_to(&c, &halo, IMAGE + d, ranges[d]);
        } else {
            halo = dt_resized(&halo, IMAGE + d, v.image[d]);
        }
        whole = dt_resized(&whole, IMAGE + d, v.image[d]);
    }
    dt_operand y = DT_DO(&c, "convolve_transposed", in[X], in[WEIGHT],
                         dt_chain_image_outline(&c, &halo), SLIDING(v.s));
    for (int d = 0; d < v.s.dims; d++) {
        y = ranges[d].of ? dt_chain_sum_halo(&c, y, IMAGE + d, ranges[d], &whole) : y;
        free(ranges[d].of);
    }
    y = ungroup(&c, call, &v, y);
    if (call->arguments[BIAS].tensor) {
        int64_t shape[] = {v.channels, 1, 1, 1};
        y = DT_DO(&c, "add", y, dt_chain_reshape(&c, call->arguments[BIAS], 1 + v.s.dims, shape));
    }
    return dt_chain_end(&c, dt_chain_cast(&c, y, dt_input(call, X)->dtype), result);
}

#define OPERANDS(weight)                                                                    \
    DT_TENSOR("x", .doc = "[batch, in, image], or without the batch"),                      \
        DT_TENSOR("weight", .doc = (weight)), DT_TENSOR("bias", DT_EITHER, .doc = "[out]"), \
        DT_PER_DIM("stride", "default 1")
#define DILATION DT_PER_DIM("dilation", "the distance between the kernel's taps; default 1")
#define GROUPS DT_INTEGER("groups", DT_EITHER, .initial = 1)

static const dt_parameter of_convolution[] = {
    OPERANDS("[out, in / groups, kernel]"),
    DT_INTEGERS("padding", DT_EITHER, .choices = "valid|same", .doc = "zeros at each end"),
    DILATION,
    GROUPS,
    {0}};

static const dt_parameter of_transposed[] = {
    OPERANDS("[in, out / groups, kernel]"),
    DT_PER_DIM("padding", "how much is cut off at each end"),
    DT_PER_DIM("output_padding", "how much is added at the far end"),
    GROUPS,
    DILATION,
    {0}};

#define CONVOLUTIONS(n)                                                                   \
    {.name = "conv" #n "d",                                                               \
     .doc = "Convolves a " #n "-D image. Ranks that share an image exchange only halos.", \
     .parameters = of_convolution,                                                        \
     .compose = convolve},                                                                \
    {                                                                                     \
        .name = "conv_transpose" #n "d",                                                  \
        .doc = "The gradient of `conv" #n "d` for its input, as an op.",                  \
        .parameters = of_transposed, .compose = convolve_transposed                       \
    }

static dt_op rows[] = {CONVOLUTIONS(1), CONVOLUTIONS(2), CONVOLUTIONS(3)};

DT_OPS("convolution", rows)
