/* Reductions. ints: the dims, or none for all of them. flag: keep them, with size 1. */
#include "ops/op.h"
#include "tensor/transfer.h"

static dt_status reduced_dims(const dt_call *call, unsigned *dims) {
    int64_t ndim = dt_input(call, 0)->ndim;
    *dims = call->attributes->count ? 0 : ~0U;
    for (int i = 0; i < call->attributes->count; i++) {
        int dim;
        DT_TRY(dt_check_dim(call->attributes->ints[i], dt_max(ndim, 1), &dim));
        if (*dims >> dim & 1) {
            return dt_invalid("dim %d is listed twice", dim);
        }
        *dims |= 1U << dim;
    }
    *dims &= (1U << ndim) - 1;
    return DT_OK;
}

static void add_result(const dt_call *call, unsigned dims, bool keep, dt_text *text) {
    for (int d = 0; d < dt_input(call, 0)->ndim; d++) {
        dt_add_factors(text, dims >> d & 1 ? '1' : (char)('a' + d), keep || !(dims >> d & 1));
    }
}

/* "abc->a1c". A second operand has the shape of the result with its dims kept. */
static dt_status reducing(const dt_call *call, dt_text *text) {
    unsigned dims;
    DT_TRY(reduced_dims(call, &dims));
    dt_add_factors(text, 'a', (int)dt_input(call, 0)->ndim);
    if (call->count == 2) {
        dt_text_add(text, ",");
        add_result(call, dims, true, text);
    }
    dt_text_add(text, "->");
    add_result(call, dims, call->attributes->flag, text);
    return DT_OK;
}

/* Gives the kernel's output the input's ndim. */
static dt_status keep_dims(dt_launch *work, unsigned *dims) {
    DT_TRY(reduced_dims(work->call, dims));
    for (int d = 0; !work->call->attributes->flag && *dims >> d; d++) {
        if (*dims >> d & 1) {
            dt_array_insert_dim(&work->out, d);
        }
    }
    return DT_OK;
}

static dt_status reduce(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    return work->device->reduce(work->call->op->reduction, 1, &work->out, work->inputs);
}

/* Each rank divides by the global count, so that the terms add up to the mean. */
static dt_status average(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    int64_t count = 1;
    for (int d = 0; dims >> d; d++) {
        count *= dims >> d & 1 ? work->pieces[0]->global[d] : 1;
    }
    return work->device->reduce(DT_AVG, count, &work->out, work->inputs);
}

static dt_status locate(dt_launch *work) {
    unsigned dims;
    DT_TRY(keep_dims(work, &dims));
    return work->device->locate(&work->out, &work->inputs[0], &work->inputs[1], dims,
                                work->pieces[0]);
}

static dt_status giving(dt_dtype dtype, dt_typing *typing) {
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status widening(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    return giving(dt_dtype_kind(dtype) < DT_KIND_FLOAT ? DT_INT64 : dtype, typing);
}

static dt_status inexact(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    if (dt_dtype_kind(dtype) < DT_KIND_FLOAT) {
        return dt_invalid("needs floating-point values, not %s; cast with to(\"float32\")",
                          dt_dtype_name(dtype));
    }
    return giving(dtype, typing);
}

static dt_status ordered(const dt_call *call, dt_typing *typing) {
    const dt_spec *spec = dt_input(call, 0);
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("complex64 values have no order");
    }
    unsigned dims;
    DT_TRY(reduced_dims(call, &dims));
    for (int d = 0; dims >> d; d++) {
        if ((dims >> d & 1) && spec->shape[d] == 0) {
            return dt_invalid("there is no extreme of nothing: dim %d of shape %s is empty", d,
                              dt_shape_text((int)spec->ndim, spec->shape).chars);
        }
    }
    return giving(spec->dtype, typing);
}

static dt_status truth(const dt_call *call, dt_typing *typing) {
    (void)call;
    return giving(DT_BOOL, typing);
}

static dt_status position(const dt_call *call, dt_typing *typing) {
    (void)call;
    return giving(DT_INT64, typing);
}

/* The extreme is found first, then the lowest global index that holds it. Neither gathers. */
static dt_status find_extreme(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_operand operands[2] = {{0}};
    dt_attributes kept = *call->attributes;
    kept.flag = 1;
    /* Reduced once, so that both passes see the same roundings. */
    dt_spec draft = dt_spec_replicated(spec, dt_axes_of_kind(spec, DT_PARTIAL));
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_as(call->operands[0].tensor, spec, &operands[0].tensor));
    const char *extreme = dt_reduction_name(call->op->reduction);
    dt_status status = dt_run(extreme, operands, 1, &kept, &operands[1].tensor);
    if (status == DT_OK) {
        status = dt_run("locate", operands, 2, call->attributes, result);
    }
    dt_tensor_release(operands[0].tensor);
    dt_tensor_release(operands[1].tensor);
    return status;
}

#define REDUCE(op, rule, body, how, commuting, ...)                                                \
    {                                                                                              \
        .name = #op, .inputs = 1, .self_contained = true, .signature = reducing, .typing = (rule), \
        .kernel = (body), .reduction = (how), .passes = (commuting), .scales = 1, __VA_ARGS__      \
    }

static const dt_op rows[] = {
    REDUCE(sum, widening, reduce, DT_SUM, DT_LINEAR, ),
    REDUCE(mean, inexact, average, DT_SUM, DT_LINEAR, ),
    REDUCE(prod, widening, reduce, DT_PRODUCT, 1U << DT_PRODUCT, ),
    REDUCE(max, ordered, reduce, DT_MAX, 1U << DT_MAX, .exact = true),
    REDUCE(min, ordered, reduce, DT_MIN, 1U << DT_MIN, .exact = true),
    REDUCE(any, truth, reduce, DT_MAX, 1U << DT_MAX, ),
    REDUCE(all, truth, reduce, DT_MIN, 1U << DT_MIN, ),
    {.name = "argmax",
     .inputs = 1,
     .self_contained = true,
     .compose = find_extreme,
     .reduction = DT_MAX},
    {.name = "argmin",
     .inputs = 1,
     .self_contained = true,
     .compose = find_extreme,
     .reduction = DT_MIN},
    {.name = "locate",
     .internal = true,
     .inputs = 2,
     .signature = reducing,
     .typing = position,
     .kernel = locate,
     .reduction = DT_MIN},
};

const dt_family dt_reduction_ops = {"reduction", rows, DT_COUNT(rows)};
