/* The entry points through which Lua runs ops. */
#include <stdlib.h>

#include "api/entry.h"
#include "base/context.h"
#include "tensor/replicas.h"

static const dt_op *describe(const dt_op *op, dt_op_info *info) {
    if (op) {
        *info = (dt_op_info){.name = op->name,
                             .aliases = op->aliases,
                             .family = op->family,
                             .doc = op->doc,
                             .domain = op->domain ? op->domain : "any",
                             .parameters = op->parameters,
                             .results = op->results,
                             .parameter_count = op->parameter_count,
                             .result_count = op->result_count,
                             .in_place = op->in_place};
    }
    return op;
}

const dt_op *dt_describe_next_op(const dt_op *op, dt_op_info *info) {
    return describe(dt_op_next(op), info);
}

const dt_op *dt_describe_op(const char *name, dt_op_info *info) {
    return describe(dt_op_find(name), info);
}

/* Under --check, only the script's own tensors are compared: those inside an op may have unset
 * padding. A tensor that is written to is compared afterwards, since the write may make it whole.
 */
dt_status dt_call_and_publish(const dt_call *call, dt_handle *results) {
    for (int i = results ? 0 : 1; dt_config.check && i < call->count; i++) {
        DT_TRY(dt_check_replicas(call->arguments[i].tensor, "an operand"));
    }
    if (!results) {
        dt_trim_caches();
        DT_TRY(dt_dispatch_in_place(call));
        return dt_check_replicas(call->arguments[0].tensor, "the result");
    }
    dt_tensor *made[DT_MAX_RESULTS];
    dt_status status = dt_dispatch(call, made);
    for (int i = 0, count = status == DT_OK ? dt_result_count(call) : 0; i < count; i++) {
        status = status == DT_OK ? dt_check_replicas(made[i], "the result") : status;
        status = dt_tensor_yield(status, made[i], &made[i]);
        status = status == DT_OK ? dt_handle_new(made[i], &results[i]) : status;
    }
    dt_trim_caches();
    return status;
}

dt_status dt_op_call(const dt_op *op, const dt_argument *arguments, int32_t count,
                     dt_handle *results) {
    dt_operand few[DT_MAX_PARAMETERS];
    dt_operand *operands =
        count > DT_MAX_PARAMETERS ? malloc((size_t)count * sizeof *operands) : few;
    dt_status status = operands ? DT_OK : dt_no_memory();
    bool complete = true;
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = dt_argument_operand(&arguments[i], &operands[i]);
        complete &= arguments[i].kind != DT_ARGUMENT_NONE;
    }
    if (status == DT_OK) {
        if (!complete) {
            dt_fill_defaults(op, operands, count);
        }
        status = dt_call_and_publish(&(dt_call){op, count, .arguments = operands}, results);
    }
    if (operands != few) {
        free(operands);
    }
    return status;
}

dt_status dt_op_call_in_place(const dt_op *op, const dt_argument *arguments, int32_t count) {
    return dt_op_call(op, arguments, count, NULL);
}

dt_status dt_get_item(dt_handle tensor, const dt_selector *selectors, int32_t count,
                      dt_handle *result) {
    dt_tensor *base;
    dt_tensor *view = NULL;
    DT_TRY(dt_handle_get(tensor, &base));
    dt_call call = {
        DT_ARGUMENTS(dt_of(base), dt_list(3 * (int64_t)count, (const int64_t *)selectors))};
    return dt_publish(dt_dispatch_named("index", call, &view), &view, result);
}

dt_status dt_set_item(dt_handle tensor, const dt_selector *selectors, int32_t count,
                      const dt_argument *value) {
    dt_tensor *target;
    dt_operand operand;
    DT_TRY(dt_handle_get(tensor, &target));
    DT_TRY(dt_argument_operand(value, &operand));
    dt_operand part = dt_list(3 * (int64_t)count, (const int64_t *)selectors);
    return dt_call_and_publish(
        &(dt_call){dt_op_find("assign"), DT_ARGUMENTS(dt_of(target), operand, part)}, NULL);
}

/* ---- The strict scope ---- */

int32_t dt_set_strict(int32_t on) {
    int32_t previous = dt_context.strict;
    dt_context.strict = on ? dt_context.backward_depth + 1 : 0;
    return previous;
}

void dt_restore_strict(int32_t previous) {
    dt_context.strict = previous;
}

int32_t dt_is_strict(void) {
    return dt_context.strict == dt_context.backward_depth + 1;
}
