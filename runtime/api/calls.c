/* Entry points that run ops. */
#include <stdlib.h>

#include "api/entry.h"
#include "ops/chain.h"
#include "tensor/replicas.h"

int32_t dt_get_op_info(int32_t index, dt_op_info *info) {
    const char *family;
    const dt_op *op = dt_op_at(index, &family);
    if (op) {
        *info = (dt_op_info){op,         op->name,    family, op->domain ? op->domain : "any",
                             op->inputs, op->internal};
    }
    return op != NULL;
}

static dt_status dispatch(const dt_call *call, dt_tensor **result) {
    return result ? dt_dispatch(call, result) : dt_dispatch_in_place(call);
}

/* Only the script's own tensors are compared: those inside an op may have unset padding. A tensor
 * that is written to is compared afterwards, since the write may be what makes it whole. */
static dt_status dispatch_checked(const dt_call *call, dt_tensor **result) {
    for (int i = result ? 0 : 1; i < call->count; i++) {
        DT_TRY(dt_check_replicas(call->operands[i].tensor, "an operand"));
    }
    DT_TRY(dispatch(call, result));
    dt_status status = dt_check_replicas(result ? *result : call->operands[0].tensor, "the result");
    return result ? dt_tensor_yield(status, *result, result) : status;
}

static dt_status run_call(const dt_call *call, dt_tensor **result) {
    return dt_config.check ? dispatch_checked(call, result) : dispatch(call, result);
}

/* With no `result`, the op writes to its first operand. */
static dt_status call_op(const dt_op *op, const dt_argument *arguments, int count,
                         const dt_attributes *attributes, dt_tensor **result) {
    dt_operand few[DT_MAX_OPERANDS];
    dt_operand *operands = count > DT_MAX_OPERANDS ? malloc((size_t)count * sizeof *operands) : few;
    dt_status status = operands ? DT_OK : dt_no_memory();
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = dt_argument_operand(&arguments[i], &operands[i]);
    }
    if (status == DT_OK) {
        dt_call call = {.op = op,
                        .count = count,
                        .operands = operands,
                        .attributes = attributes ? attributes : &dt_no_attributes};
        status = run_call(&call, result);
    }
    if (operands != few) {
        free(operands);
    }
    return status;
}

dt_status dt_op_call(const dt_op *op, const dt_argument *arguments, int32_t count,
                     const dt_attributes *attributes, dt_handle *result) {
    dt_tensor *made = NULL;
    return dt_publish(call_op(op, arguments, count, attributes, &made), &made, result);
}

dt_status dt_op_call_in_place(const dt_op *op, const dt_argument *arguments, int32_t count,
                              const dt_attributes *attributes) {
    dt_trim_caches();
    return call_op(op, arguments, count, attributes, NULL);
}

dt_status dt_apply(const char *op, const dt_handle *inputs, int32_t count, dt_handle *result) {
    const dt_op *row = dt_op_find(op);
    if (!row || row->internal || !row->self_contained) {
        return dt_invalid("there is no op \"%s\" that needs only tensors", op);
    }
    if (count < 1 || count > DT_MAX_OPERANDS) {
        return dt_invalid("%s cannot take %d tensors", op, count);
    }
    dt_argument arguments[DT_MAX_OPERANDS];
    for (int i = 0; i < count; i++) {
        arguments[i] = (dt_argument){.kind = DT_ARGUMENT_TENSOR, .tensor = inputs[i]};
    }
    return dt_op_call(row, arguments, count, NULL, result);
}

dt_status dt_get_item(dt_handle tensor, const dt_selector *selectors, int32_t count,
                      dt_handle *result) {
    dt_tensor *base;
    dt_tensor *view = NULL;
    DT_TRY(dt_handle_get(tensor, &base));
    static const dt_op *row;
    dt_call call = {.op = dt_op_cached(&row, "index"),
                    .attributes = &(dt_attributes){.flag = count},
                    .selectors = selectors,
                    DT_OPERANDS(dt_of(base))};
    return dt_publish(dt_dispatch(&call, &view), &view, result);
}

dt_status dt_set_item(dt_handle tensor, const dt_selector *selectors, int32_t count,
                      const dt_argument *value) {
    dt_tensor *target;
    dt_operand operand;
    dt_trim_caches();
    DT_TRY(dt_handle_get(tensor, &target));
    DT_TRY(dt_argument_operand(value, &operand));
    static const dt_op *row;
    return run_call(&(dt_call){.op = dt_op_cached(&row, "assign"),
                               .attributes = &(dt_attributes){.flag = count},
                               .selectors = selectors,
                               DT_OPERANDS(dt_of(target), operand)},
                    NULL);
}
