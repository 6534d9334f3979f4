/* The products of BLAS that add to a tensor: beta * x + alpha * (a b). */
#include "dispatch/steps.h"

static dt_status check_ndims(const dt_call *call, int first, int64_t left, int64_t right) {
    const dt_spec *a = dt_input(call, first);
    const dt_spec *b = dt_input(call, first + 1);
    if (a->ndim != left || b->ndim != right || (left == 3 && a->shape[0] != b->shape[0])) {
        return dt_invalid("multiplies tensors of %d and %d dims%s, not shapes %s and %s", (int)left,
                          (int)right, left == 3 ? " with one batch size" : "",
                          dt_shape_text_of(a).chars, dt_shape_text_of(b).chars);
    }
    return DT_OK;
}

/* A whole factor keeps integers as they are. */
static dt_operand scaled(dt_chain *c, dt_operand x, double factor) {
    bool is_whole = factor == floor(factor) && fabs(factor) <= 0x1p53;
    if (x.tensor && !is_whole && dt_dtype_kind(x.tensor->spec->dtype) < DT_KIND_FLOAT) {
        c->status = dt_invalid("beta and alpha must be whole numbers for %s, not %g",
                               dt_dtype_name(x.tensor->spec->dtype), factor);
    }
    return factor == 1
               ? x
               : DT_DO(c, "mul", x, is_whole ? dt_whole((int64_t)factor) : dt_number(factor));
}

/* With a beta of 0, x is not read, so it may hold NaN. */
static dt_status add_to(dt_chain *c, const dt_call *call, dt_operand product, dt_tensor **result) {
    double beta = dt_real_of(call, "beta");
    dt_operand sum = scaled(c, dt_chain_widen(c, product), dt_real_of(call, "alpha"));
    if (c->status != DT_OK) {
        return dt_chain_end(c, sum, result);
    }
    const dt_spec *spec = product.tensor->spec;
    const dt_spec *x = dt_input(call, 0);
    for (int64_t d = 1; d <= x->ndim; d++) {
        int64_t size = x->shape[x->ndim - d];
        if (d > spec->ndim || (size != 1 && size != spec->shape[spec->ndim - d])) {
            c->status = dt_invalid("shape %s does not broadcast to the product's %s",
                                   dt_shape_text_of(x).chars, dt_shape_text_of(spec).chars);
        }
    }
    if (beta != 0) {
        sum = DT_DO(c, "add", sum, scaled(c, dt_chain_widen(c, call->arguments[0]), beta));
    }
    return dt_chain_end(c, dt_chain_cast(c, sum, dt_promote(x->dtype, spec->dtype)), result);
}

static dt_status add_matmul(const dt_call *call, int64_t left, int64_t right, dt_tensor **result) {
    DT_TRY(check_ndims(call, 1, left, right));
    dt_chain c = {0};
    return add_to(&c, call, DT_DO(&c, "matmul", call->arguments[1], call->arguments[2]), result);
}

static dt_status addmm(const dt_call *call, dt_tensor **result) {
    return add_matmul(call, 2, 2, result);
}

static dt_status addmv(const dt_call *call, dt_tensor **result) {
    return add_matmul(call, 2, 1, result);
}

static dt_status baddbmm(const dt_call *call, dt_tensor **result) {
    return add_matmul(call, 3, 3, result);
}

static dt_status addbmm(const dt_call *call, dt_tensor **result) {
    DT_TRY(check_ndims(call, 1, 3, 3));
    dt_chain c = {0};
    dt_operand products = DT_DO(&c, "matmul", call->arguments[1], call->arguments[2]);
    dt_operand sum = DT_DO(&c, "sum", products, DT_INTS(0));
    return add_to(&c, call, dt_chain_cast(&c, sum, dt_input(call, 1)->dtype), result);
}

static dt_status outer(const dt_call *call, dt_tensor **result) {
    DT_TRY(check_ndims(call, 0, 1, 1));
    dt_chain c = {0};
    dt_operand column = DT_DO(&c, "unsqueeze", call->arguments[0], dt_whole(1));
    return dt_chain_end(&c, DT_DO(&c, "mul", column, call->arguments[1]), result);
}

static dt_status addr(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    return add_to(&c, call, DT_DO(&c, "outer", call->arguments[1], call->arguments[2]), result);
}

#define ADDED(op, text)                                                                      \
    {                                                                                        \
        .name = #op, .doc = "beta * x + alpha * " text ". With a beta of 0, x is not read.", \
        .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("a"), DT_TENSOR("b"),          \
                                    DT_REAL("beta", .keyword = true, .initial = 1),          \
                                    DT_REAL("alpha", .keyword = true, .initial = 1)),        \
        .in_place = true, .compose = op                                                      \
    }

static dt_op rows[] = {
    ADDED(addmm, "the product of two matrices"),
    ADDED(addmv, "the product of a matrix and a vector"),
    ADDED(baddbmm, "the products of two batches of matrices"),
    ADDED(addbmm, "the sum of the products of two batches of matrices"),
    ADDED(addr, "the outer product of two vectors"),
    {.name = "outer",
     .aliases = "ger",
     .doc = "The matrix of the products a[i] * b[j] of two vectors.",
     .parameters = DT_PARAMETERS(DT_TENSOR("a"), DT_TENSOR("b")),
     .compose = outer},
};

DT_OPS("product", rows)
