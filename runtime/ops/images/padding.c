/* Padding. With a constant or in a circle, the result is itself a halo. */
#include <inttypes.h>
#include <stdlib.h>

#include "ops/images/halo.h"
#include "ops/images/windows.h"

typedef enum mode {
    CONSTANT,
    REFLECT,
    REPLICATE,
    CIRCULAR
} mode;

static dt_operand extend(dt_chain *c, dt_operand x, int dim, int64_t before, int64_t after,
                         dt_operand fill) {
    x = dt_chain_unstride(c, x, dim);
    if (!x.tensor) {
        return x;
    }
    dt_spec result = dt_resized(x.tensor->spec, dim, x.tensor->spec->shape[dim] + before + after);
    dt_ranges ranges = dt_chain_ranges(c, &result, dim);
    for (int i = 0; i < ranges.count; i++) {
        ranges.of[i] = (dt_range){ranges.of[i].lo - before, ranges.of[i].hi - before};
    }
    x = dt_chain_halo(c, x, dim, ranges, fill);
    free(ranges.of);
    return x;
}

static dt_tap reflected(const dt_windows *w, int64_t window, int64_t tap) {
    int64_t last = w->size - 1;
    return (dt_tap){last - imaxabs(last - imaxabs(window + tap - w->padding)), 1};
}

static dt_tap replicated(const dt_windows *w, int64_t window, int64_t tap) {
    return (dt_tap){dt_min(dt_max(window + tap - w->padding, 0), w->size - 1), 1};
}

static dt_operand pad_dim(dt_chain *c, dt_operand x, int dim, const int64_t *ends, mode how,
                          dt_operand value) {
    if (how == CONSTANT) {
        return extend(c, x, dim, ends[0], ends[1], value);
    }
    if (how == CIRCULAR) { /* it repeats what is left after cutting */
        x = extend(c, x, dim, dt_min(ends[0], 0), dt_min(ends[1], 0), dt_whole(0));
        return extend(c, x, dim, dt_max(ends[0], 0), dt_max(ends[1], 0), dt_none());
    }
    int64_t size = x.tensor->spec->shape[dim];
    return dt_chain_pick(c, x,
                         &(dt_windows){dim, size + ends[0] + ends[1], 1,
                                       how == REFLECT ? reflected : replicated, .size = size,
                                       .padding = ends[0]});
}

static dt_status check_ends(const dt_spec *x, int dim, const int64_t *ends, mode how) {
    int64_t size = x->shape[dim];
    int64_t widest = dt_max(ends[0], ends[1]);
    if (widest > INT32_MAX || dt_min(ends[0], ends[1]) < -INT32_MAX) {
        return dt_invalid("a padding may be at most %d", INT32_MAX);
    }
    int64_t kept = size + dt_min(ends[0], 0) + dt_min(ends[1], 0);
    if ((how == CONSTANT || how == CIRCULAR ? kept : size + ends[0] + ends[1]) < 0) {
        return dt_invalid("the paddings %s cut more than the %" PRId64 " elements of dim %d",
                          dt_shape_text(2, ends).chars, size, dim);
    }
    const int64_t most[] = {INT64_MAX, dt_max(size - 1, 0), size ? INT64_MAX : 0, kept};
    if (widest > most[how]) {
        return dt_invalid("this mode can pad dim %d of %s by at most %" PRId64 ", not %" PRId64
                          "; pad in several steps, or with a constant",
                          dim, dt_shape_text_of(x).chars, most[how], widest);
    }
    return DT_OK;
}

static dt_status run(const dt_call *call, mode how, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    const int64_t *ends;
    int count = dt_list_of(call, "pad", &ends);
    dt_operand value = *dt_argument_of(call, "value");
    if (count % 2 != 0 || count / 2 > spec->ndim) {
        return dt_invalid("needs two paddings for each of up to %d last dims, but got %d",
                          (int)spec->ndim, count);
    }
    if (how != CONSTANT && dt_scalar_real(value.scalar) != 0) {
        return dt_invalid("only the mode \"constant\" takes a value");
    }
    DT_TRY(dt_scalar_check(value.scalar, spec->dtype));
    for (int i = 0; i < count; i += 2) {
        DT_TRY(check_ends(spec, (int)spec->ndim - 1 - i / 2, ends + i, how));
    }
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    for (int i = 0; i < count && x.tensor; i += 2) {
        if (ends[i] != 0 || ends[i + 1] != 0) {
            x = pad_dim(&c, x, (int)spec->ndim - 1 - i / 2, ends + i, how, value);
        }
    }
    return dt_chain_end(&c, x.tensor == call->arguments[0].tensor ? DT_DO(&c, "clone", x) : x,
                        result);
}

static dt_status pad(const dt_call *call, dt_tensor **result) {
    return run(call, (mode)dt_integer_of(call, "mode"), result);
}

static dt_status constant_pad_nd(const dt_call *call, dt_tensor **result) {
    return run(call, CONSTANT, result);
}

#define X_AND_PAD                                                                       \
    DT_TENSOR("x"),                                                                     \
        DT_INTEGERS("pad", .doc = "before and after the last dim, then the one before " \
                                  "it, and so on; a negative one cuts")

static dt_op rows[] = {
    {.name = "pad",
     .doc = "Lengthens the last dims at both ends.",
     .parameters = DT_PARAMETERS(
         X_AND_PAD, DT_CHOICE("mode", DT_EITHER, .choices = "constant|reflect|replicate|circular"),
         DT_REAL("value", DT_EITHER)),
     .compose = pad},
    {.name = "constant_pad_nd",
     .doc = "`pad` with a constant.",
     .parameters = DT_PARAMETERS(X_AND_PAD, DT_REAL("value", DT_EITHER)),
     .compose = constant_pad_nd},
};

DT_OPS("convolution", rows)
