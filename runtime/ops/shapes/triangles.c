/* The triangles of a matrix. */
#include "dispatch/steps.h"

/* Keeps the elements whose column compares so with their row plus the diagonal. */
static dt_status triangle(const dt_call *call, const char *comparison, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int ndim = (int)spec->ndim;
    if (ndim < 2) {
        return dt_invalid("needs at least 2 dims, not shape %s",
                          dt_shape_text(ndim, spec->shape).chars);
    }
    dt_chain c = {0};
    dt_operand column = dt_chain_arange(&c, spec, ndim - 1, 0, 1);
    dt_operand row = dt_chain_arange(&c, spec, ndim - 2, dt_integer_of(call, "diagonal"), 1);
    dt_operand zero = {.scalar.kind = DT_KIND_BOOL}; /* which changes no dtype */
    dt_operand kept = DT_DO(&c, comparison, column, row);
    return dt_chain_end(&c, DT_DO(&c, "where", kept, call->arguments[0], zero), result);
}

static dt_status tril(const dt_call *call, dt_tensor **result) {
    return triangle(call, "le", result);
}

static dt_status triu(const dt_call *call, dt_tensor **result) {
    return triangle(call, "ge", result);
}

#define TRIANGLE(op, text)                                                                     \
    {                                                                                          \
        .name = #op, .doc = (text),                                                            \
        .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("diagonal", .optional = true)), \
        .compose = op, .in_place = true                                                        \
    }

static dt_op rows[] = {TRIANGLE(tril, "Zeros above a diagonal of the last two dims."),
                       TRIANGLE(triu, "Zeros below a diagonal of the last two dims.")};

DT_OPS("shape", rows)
