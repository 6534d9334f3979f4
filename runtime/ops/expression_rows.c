/* Running and differentiating the rows that are written as expressions. */
#include "ops/expression_rows.h"

#include <float.h>

#include "dispatch/decide.h"
#include "dispatch/derivative.h"

static const dt_expression_row *row_of(const dt_call *call) {
    return (const dt_expression_row *)call->op;
}

static void name_dtypes(dt_names *names, dt_dtype math, dt_dtype out) {
    static const double largest[DT_DTYPE_COUNT] = {[DT_FLOAT16] = 0x1.ffcp15,
                                                   [DT_BFLOAT16] = 0x1.fep127,
                                                   [DT_FLOAT32] = FLT_MAX,
                                                   [DT_FLOAT64] = DBL_MAX};
    dt_names_add(names, "is_bool", dt_whole(math == DT_BOOL));
    dt_names_add(names, "is_float", dt_whole(dt_dtype_kind(math) == DT_KIND_FLOAT));
    dt_names_add(names, "is_complex", dt_whole(math == DT_COMPLEX64));
    dt_names_add(names, "epsilon", dt_number(math == DT_FLOAT64 ? DBL_EPSILON : FLT_EPSILON));
    dt_names_add(names, "largest", dt_number(largest[out]));
}

/* An argument as an expression gets it. `number` is the spec that a number is given. */
static dt_operand prepared(dt_chain *c, const dt_parameter *parameter, dt_operand x,
                           const dt_spec *number) {
    if (x.tensor) {
        return dt_chain_cast(c, dt_chain_reduce_partials(c, x), (dt_dtype)number->dtype);
    }
    if (dt_is_operand(parameter) && dt_is_given(&x)) {
        return dt_chain_full(c, number, x.scalar);
    }
    /* A whole number must not turn integers into floats. */
    bool whole = x.scalar.kind == DT_KIND_FLOAT && dt_dtype_kind(number->dtype) < DT_KIND_FLOAT &&
                 (double)dt_truncate(x.scalar.real) == x.scalar.real;
    return whole ? dt_whole(dt_truncate(x.scalar.real)) : x;
}

dt_operand dt_chain_reduce_loss(dt_chain *c, const dt_call *call, dt_operand losses) {
    int64_t reduction = dt_integer_of(call, "reduction");
    if (reduction == DT_LOSS_NONE || !losses.tensor) {
        return losses;
    }
    const dt_spec *spec = losses.tensor->spec;
    dt_operand total =
        dt_chain_reduce_partials(c, DT_DO(c, reduction == DT_LOSS_MEAN ? "mean" : "sum", losses));
    return reduction == DT_LOSS_BATCH_MEAN && spec->ndim > 0
               ? DT_DO(c, "div", total, dt_whole(spec->shape[0]))
               : total;
}

static dt_status compose(const dt_call *call, dt_tensor **result) {
    const dt_op *op = call->op;
    const dt_decision *decision = NULL;
    dt_spec number = {0};
    dt_typing typing;
    DT_TRY(dt_common_mesh(call, &number.mesh));
    DT_TRY(dt_common_device(call, &number.device));
    DT_TRY(op->typing(call, &typing));
    DT_TRY(op->signature ? dt_decide(call, false, &decision) : DT_OK);
    DT_TRY(op->check_numbers ? op->check_numbers(call, &typing) : dt_numbers_fit(call, &typing));
    number.dtype = typing.math;

    dt_chain c = {0};
    dt_names names = {0};
    name_dtypes(&names, typing.math, typing.out);
    for (int i = 0; i < call->count; i++) {
        dt_operand x = call->arguments[i];
        if (decision && x.tensor && x.tensor->spec->mesh) {
            x = dt_chain_move(&c, x, decision->inputs[i]);
        }
        dt_names_add(&names, op->parameters[i].name, prepared(&c, &op->parameters[i], x, &number));
    }
    dt_operand value = dt_chain_evaluate(&c, row_of(call)->value, &names);
    if (dt_argument_of(call, "reduction")) {
        value = dt_chain_reduce_loss(&c, call, value);
    }
    return dt_chain_end(&c, dt_chain_cast(&c, value, typing.out), result);
}

static void derive(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_op *op = b->call->op;
    const dt_spec *had = b->grad.tensor->spec;
    dt_spec number = {.mesh = had->mesh, .device = had->device, .dtype = dt_math_dtype(had->dtype)};
    dt_names names = {0};
    dt_names_add(&names, "grad", dt_chain_widen(c, b->grad));
    dt_names_add(&names, "result", dt_chain_widen(c, b->result));
    for (int i = 0; i < b->call->count; i++) {
        dt_operand x = b->call->arguments[i];
        if (x.tensor || !b->specs[i]) { /* or else it was not saved */
            dt_names_add(&names, op->parameters[i].name,
                         prepared(c, &op->parameters[i], x, &number));
        }
    }
    for (int i = 0; i < b->call->count; i++) {
        if (b->wanted[i]) {
            dt_operand grad = dt_chain_evaluate(c, row_of(b->call)->gradients[i], &names);
            b->grads[i] = grad.tensor ? grad : dt_chain_full(c, had, dt_real(0));
        }
    }
}

static uint16_t values_named(const char *text, const dt_op *op) {
    unsigned named = dt_expression_mentions(text, "result") ? DT_RESULT : 0;
    for (int i = 0; i < op->parameter_count; i++) {
        const dt_parameter *parameter = &op->parameters[i];
        named |= (dt_is_operand(parameter) && dt_expression_mentions(text, parameter->name)) << i;
    }
    return (uint16_t)named;
}

static const char *broadcasting_signature(const dt_op *op) {
    static const char of_four[] = "...,...,...,...->...";
    size_t missing = 4;
    for (int i = 0; i < op->parameter_count; i++) {
        missing -= dt_is_operand(&op->parameters[i]);
    }
    return of_four + missing * strlen("...,");
}

void dt_add_expression_rows(const char *family, dt_expression_row *rows, int count,
                            bool elementwise) {
    for (dt_expression_row *row = rows; row < rows + count; row++) {
        dt_op *op = &row->op;
        dt_add_ops(family, op, 1);
        op->signature = elementwise ? broadcasting_signature(op) : NULL;
        op->compose = row->value ? compose : NULL;
        op->kernel = row->value ? NULL : dt_map_formula;
        for (int i = 0; i < DT_COUNT(row->gradients) && row->gradients[i]; i++) {
            op->derivative = derive;
            op->saves[i] = values_named(row->gradients[i], op);
        }
    }
}
