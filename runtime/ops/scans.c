/* Running sums along a dim. */
#include "dispatch/derivative.h"
#include "ops/blocks.h"

static dt_status scan_signature(const dt_call *call, dt_text *text) {
    int dim = (int)dt_integer_of(call, "dim");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    dt_text_add(text, "->");
    dt_add_factors_except(text, dt_input(call, 0), dim, 'N');
    return DT_OK;
}

static dt_dtype sum_dtype(const dt_spec *spec) {
    return dt_dtype_kind(spec->dtype) < DT_KIND_FLOAT ? DT_INT64 : spec->dtype;
}

static dt_status scan_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = sum_dtype(dt_input(call, 0));
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

static dt_status scan(dt_launch *work) {
    return work->device->scan(work->results, work->inputs, (int)dt_integer_of(work->call, "dim"),
                              dt_integer_of(work->call, "reverse"));
}

static dt_operand scan_along(dt_chain *c, dt_operand x, int dim, bool reverse) {
    return DT_DO(c, "scan", x, dt_whole(dim), dt_whole(reverse));
}

/* Each block sums by itself, and then adds the totals of those before it. Only totals travel. */
static dt_operand scan_blocks(dt_chain *c, dt_operand x, int dim, bool reverse) {
    const dt_spec *spec = x.tensor->spec;
    int64_t pieces = dt_pieces_along(spec, dim);
    dt_operand blocks = dt_chain_into_blocks(c, dt_chain_widen(c, x), dim, dt_integer(0));
    dt_operand totals = dt_chain_every_block(c, dt_chain_reduce(c, "sum", blocks, 2U << dim), dim);
    dt_operand others = dt_chain_slice(c, totals, dim, reverse, pieces - 1 + reverse);
    dt_operand none = dt_chain_margin(c, others, dim, 1, dt_integer(0));
    dt_operand shifted = dt_chain_cat(c, reverse ? others : none, reverse ? none : others, dim);
    dt_operand starts = scan_along(c, shifted, dim, reverse);
    dt_operand sums = DT_DO(c, "add", scan_along(c, blocks, dim + 1, reverse), starts);
    sums = dt_chain_out_of_blocks(c, sums, dim);
    if (spec->shape[dim] % pieces != 0) {
        sums = DT_DO(c, "clone", dt_chain_slice(c, sums, dim, 0, spec->shape[dim]));
    }
    return dt_chain_cast(c, sums, sum_dtype(spec));
}

static dt_status cumsum(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(dt_named_dim(spec, call, &dim));
    if (spec->dtype == DT_COMPLEX64) {
        return dt_invalid("does not take complex64");
    }
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    if (spec->ndim == 0) {
        return dt_chain_end(&c, DT_DO(&c, "sum", x), result);
    }
    bool reverse = dt_integer_of(call, "reverse");
    dt_operand sums = dt_block_length(spec, dim) ? scan_blocks(&c, x, dim, reverse)
                                                 : scan_along(&c, x, dim, reverse);
    return dt_chain_end(&c, sums, result);
}

static void cumsum_derivative(dt_backward *b) {
    b->grads[0] = DT_DO(b->chain, "cumsum", b->grad, *dt_argument_of(b->call, "dim"),
                        dt_whole(!dt_integer_of(b->call, "reverse")));
}

#define X_DIM_REVERSE \
    DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"), DT_BOOLEAN("reverse", .hidden = true))

static dt_op rows[] = {
    {.name = "cumsum",
     .doc = "The running sums along a dim.",
     .parameters = X_DIM_REVERSE,
     .compose = cumsum,
     .derivative = cumsum_derivative},
    {.name = "scan",
     .parameters = X_DIM_REVERSE,
     .write_signature = scan_signature,
     .typing = scan_typing,
     .kernel = scan,
     .passes = DT_LINEAR,
     .scales = 1},
};

DT_OPS("order", rows)
