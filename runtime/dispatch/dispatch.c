/* The other half of dispatch: carrying out a decision on this rank. */

#include "base/context.h"
#include "dispatch/assign.h"
#include "dispatch/chain.h"
#include "dispatch/identify.h"
#include "dispatch/launch.h"
#include "dispatch/redistribute.h"
#include "dispatch/strict.h"
#include "tensor/coherence.h"
#include "tensor/interop.h"
#include "tensor/transfer.h"

static dt_status check_operands(const dt_call *call) {
    const dt_op *op = call->op;
    bool has_tensor = false;
    bool has_number = false; /* where a tensor is needed */
    for (int i = 0; i < call->count; i++) {
        const dt_operand *argument = &call->arguments[i];
        has_tensor |= argument->tensor != NULL;
        has_number |= !argument->tensor && argument->scalar.kind != DT_KIND_NONE &&
                      (i >= op->parameter_count || op->parameters[i].type == DT_TYPE_TENSOR);
    }
    if (!has_tensor && !has_number && op->parameters[0].type == DT_TYPE_TENSORS) {
        return dt_invalid("needs 1 tensor or more, but got 0");
    }
    if (has_number || !has_tensor) {
        return dt_invalid("needs a tensor, but got a number; wrap it with dt.tensor, or call the "
                          "method with a colon");
    }
    dt_transfers_poll();
    return DT_OK;
}

/* ---- Primitives ---- */

/* A kernel may write to an input only if each element goes back to its own place. For an op with a
 * fallback, which need not be element-wise, that is known only of the first operand. */
static bool overlaps(const dt_call *call, int i, const dt_tensor *target) {
    const dt_tensor *input = call->arguments[i].tensor;
    return target && (input != target || (i > 0 && call->op->fallback)) &&
           dt_storages_overlap(input->storage, target->storage);
}

/* Brings a tensor into its decided layout. A plain one among distributed ones stays as it is. */
static dt_status gather_input(const dt_call *call, const dt_decision *decision, int i,
                              const dt_tensor *target, dt_tensor **inputs) {
    dt_tensor *given = call->arguments[i].tensor;
    const dt_spec *spec = given->spec->mesh ? decision->inputs[i] : given->spec;
    if (spec->device != decision->results[0]->device) {
        return dt_tensor_on(given, decision->results[0]->device, &inputs[i]);
    }
    if (overlaps(call, i, target)) {
        return dt_tensor_move(given, spec, true, &inputs[i]);
    }
    if (i > 0 && given == call->arguments[i - 1].tensor && inputs[i - 1]->spec == spec) {
        inputs[i] = dt_tensor_retain(inputs[i - 1]); /* x * x moves x once */
        return DT_OK;
    }
    return dt_tensor_as(given, spec, &inputs[i]);
}

static dt_status compute(const dt_call *call, const dt_decision *decision,
                         dt_tensor *const *results, bool in_place) {
    dt_tensor *inputs[DT_MAX_PARAMETERS];
    dt_status status = DT_OK;
    dt_context.implicit_work = true;
    for (int i = 0; i < call->count; i++) {
        inputs[i] = NULL;
        if (status == DT_OK && call->arguments[i].tensor) {
            status = gather_input(call, decision, i, in_place ? results[0] : NULL, inputs);
        }
    }
    dt_context.implicit_work = false;
    if (status == DT_OK) {
        status = dt_launch_primitive(call, decision, inputs, results);
    }
    for (int i = 0; i < call->count; i++) {
        dt_tensor_release(inputs[i]);
    }
    return status;
}

/* Replaces terms with their sum in the result's dtype, which may be a half type. */
static dt_status reduce_and_round(dt_tensor **terms, const dt_spec *reduced, dt_dtype dtype) {
    dt_tensor *sum;
    dt_tensor *rounded;
    DT_TRY(dt_reduce_terms(*terms, reduced, &sum));
    dt_status status = dt_cast(sum, dtype, &rounded);
    dt_tensor_release(sum);
    if (status == DT_OK) {
        dt_tensor_release(*terms);
        *terms = rounded;
    }
    return status;
}

static dt_status run(const dt_call *call, const dt_decision *decision, dt_tensor **results) {
    uint64_t identity;
    DT_TRY(dt_identify(call, decision, &identity));
    int count = call->op->result_count;
    dt_tensor *made[DT_MAX_RESULTS] = {NULL};
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = dt_tensor_new(decision->results[i], &made[i]);
        if (status == DT_OK) {
            dt_tensor_set_identity(made[i], i > 0 && identity ? dt_mix(identity, i) : identity);
        }
    }
    status = status == DT_OK ? compute(call, decision, made, false) : status;
    for (int i = 0; status == DT_OK && !call->wide && i < count; i++) {
        if (decision->reduced[i]) {
            status = reduce_and_round(&made[i], decision->reduced[i], decision->typing.out);
        }
    }
    for (int i = 0; i < count; i++) {
        dt_tensor_yield(status, made[i], &results[i]);
    }
    return status;
}

static dt_status prepare(const dt_call *call, bool in_place, const dt_decision **decision) {
    DT_TRY(dt_decide(call, in_place, decision));
    return call->op->check_numbers ? call->op->check_numbers(call, &(*decision)->typing) : DT_OK;
}

dt_status dt_check_in_place(const dt_call *call) {
    const dt_decision *decision;
    return prepare(call, true, &decision);
}

static dt_status run_in_place(const dt_call *call) {
    dt_tensor *target = call->arguments[0].tensor;
    const dt_decision *decision;
    DT_TRY(prepare(call, true, &decision));
    if (decision->in_place) {
        uint64_t identity;
        DT_TRY(dt_identify(call, decision, &identity));
        DT_TRY(dt_tensor_begin_write(target));
        DT_TRY(compute(call, decision, &target, true));
        return dt_tensor_end_write(target, identity);
    }
    dt_tensor *values[DT_MAX_RESULTS] = {NULL};
    DT_TRY(run(call, decision, values));
    dt_status status = dt_assign(target, NULL, 0, &(dt_operand){.tensor = values[0]});
    dt_tensor_release(values[0]);
    return status;
}

/* ---- Any row ---- */

static dt_status do_nothing(const dt_work *work) {
    (void)work;
    return DT_OK;
}

static dt_status compose(const dt_call *call, dt_tensor **results) {
    DT_TRY(call->op->compose(call, results));
    dt_tensor *base = call->arguments[0].tensor;
    dt_tensor *made = results[0];
    if (!dt_context.observers.work || call->op->result_count > 1 || !base || made == base ||
        made->storage != base->storage) {
        return DT_OK;
    }
    dt_work view = {DT_WORK_VIEW, call->op->name, do_nothing, .tensors = {made, base}};
    return dt_tensor_yield(dt_perform(&view), made, results);
}

/* What is computed from a rank's own piece differs between ranks too, which backward must know. */
static void note_variation(const dt_call *call, const dt_tensor *result) {
    for (int i = 0; !result->spec->mesh && i < call->count; i++) {
        if (call->arguments[i].tensor && call->arguments[i].tensor->storage->varies) {
            result->storage->varies = true;
            dt_tensor_origin(result)->storage->varies = true;
        }
    }
}

dt_status dt_execute_row(const dt_call *call, dt_tensor **results) {
    const dt_decision *decision;
    if (call->op->compose) {
        DT_TRY(compose(call, results));
    } else {
        DT_TRY(prepare(call, false, &decision));
        DT_TRY(run(call, decision, results));
    }
    for (int i = dt_result_count(call) - 1; i >= 0; i--) {
        note_variation(call, results[i]);
    }
    return DT_OK;
}

dt_status dt_execute(const dt_call *call, dt_tensor **results) {
    return dt_context.executor ? dt_context.executor(call, results) : dt_execute_row(call, results);
}

dt_status dt_execute_in_place(const dt_call *call) {
    DT_TRY(call->op->write ? call->op->write(call) : run_in_place(call));
    note_variation(call, call->arguments[0].tensor);
    return DT_OK;
}

/* A composite in place is x[{}] = op(x, ...). If the tape may save what that write destroys, the
 * formula gets a copy. */
static dt_status compose_in_place(const dt_call *call) {
    dt_operand target = call->arguments[0];
    const dt_spec *goal = target.tensor->spec;
    dt_operand *operands = malloc((size_t)call->count * sizeof *operands);
    dt_chain c = {.status = operands ? DT_OK : dt_no_memory()};
    bool recorded = false;
    for (int i = 0; dt_context.recorder && i < call->count; i++) {
        recorded |= call->arguments[i].tensor && call->arguments[i].tensor->history;
    }
    for (int i = 0; operands && i < call->count; i++) {
        dt_operand given = call->arguments[i];
        bool doomed =
            recorded && given.tensor &&
            dt_tensor_origin(given.tensor)->storage == dt_tensor_origin(target.tensor)->storage;
        operands[i] = doomed ? DT_DO(&c, "clone", given) : given;
    }
    dt_operand value = dt_chain_run(&c, call->op->name,
                                    (dt_call){.count = call->count, .arguments = operands}, NULL);
    free(operands);
    if (value.tensor) {
        c.status = dt_check_target(goal, value.tensor->spec);
    }
    if (c.status == DT_OK) {
        c.status = dt_dispatch_in_place(
            &(dt_call){dt_op_find("assign"), DT_ARGUMENTS(target, value, dt_none())});
    }
    return dt_chain_end(&c, value, NULL);
}

/* `results` is NULL for a call in place. */
static dt_status dispatch_observed(const dt_call *call, dt_tensor **results) {
    dt_call_observer observer = dt_context.observers.call;
    dt_context.observers.call = NULL;
    dt_status status = results ? dt_dispatch(call, results) : dt_dispatch_in_place(call);
    dt_context.observers.call = observer;
    DT_TRY(status);
    dt_operand made[DT_MAX_RESULTS] = {call->arguments[0]};
    int count = results ? dt_result_count(call) : 1;
    for (int i = 0; results && i < count; i++) {
        made[i] = dt_of(results[i]);
    }
    status = observer(
        &(dt_called){results ? DT_CALL_PLAIN : DT_CALL_IN_PLACE, call, made, count, {NULL}});
    for (int i = 0; results && i < count; i++) {
        dt_tensor_yield(status, made[i].tensor, &results[i]);
    }
    return status;
}

dt_status dt_dispatch(const dt_call *call, dt_tensor **results) {
    if (dt_context.strict || dt_context.observers.call) {
        return (dt_context.strict ? dt_dispatch_strictly : dispatch_observed)(call, results);
    }
    DT_TRY(check_operands(call));
    return dt_context.recorder ? dt_context.recorder->run(call, results)
                               : dt_execute(call, results);
}

dt_status dt_dispatch_in_place(const dt_call *call) {
    if (dt_context.strict || dt_context.observers.call) {
        return (dt_context.strict ? dt_dispatch_strictly : dispatch_observed)(call, NULL);
    }
    DT_TRY(check_operands(call));
    if (!call->arguments[0].tensor) {
        return dt_invalid("needs a tensor to write to");
    }
    if (call->op->compose) {
        return compose_in_place(call);
    }
    return dt_context.recorder ? dt_context.recorder->run_in_place(call)
                               : dt_execute_in_place(call);
}
