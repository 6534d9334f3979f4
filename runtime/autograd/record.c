/* The recorder through which dispatch reaches the tape. */
#include "autograd/record.h"

#include <stdlib.h>
#include <string.h>

#include "base/context.h"
#include "dispatch/derivative.h"
#include "tensor/coherence.h"

static bool is_float(const dt_spec *spec) {
    return dt_dtype_kind(spec->dtype) == DT_KIND_FLOAT;
}

dt_status dt_record_needed(const dt_operand *operands, int count, bool *needed) {
    *needed = false;
    for (int i = 0; dt_context.recorder && i < count; i++) {
        const dt_tensor *tensor = operands[i].tensor;
        if (!tensor) {
            continue;
        }
        if (tensor->rewrites != dt_tensor_origin(tensor)->storage->rewrites) {
            return dt_invalid(
                "this tensor was changed through another view of its memory, by a write that "
                "gradients pass through, and they cannot follow it here; write to the whole "
                "tensor, as in x[index] = value, and take views afterwards");
        }
        *needed = *needed || dt_node_of(tensor);
    }
    return DT_OK;
}

dt_status dt_detach(const dt_tensor *tensor, dt_tensor **result) {
    DT_TRY(dt_tensor_alias(tensor, tensor->spec, result));
    (*result)->rewrites = dt_tensor_origin(tensor)->storage->rewrites;
    return DT_OK;
}

static unsigned values_needed(const dt_call *call) {
    unsigned needed = 0;
    for (int i = 0; i < call->op->parameter_count; i++) {
        needed |= dt_node_of(call->arguments[i].tensor) ? call->op->saves[i] : 0;
    }
    return needed;
}

static dt_status describe_call(const dt_call *call, const dt_tensor *result, dt_node *node) {
    node->call.op = call->op;
    int64_t length = dt_lists_length(call);
    node->call.lists =
        length <= DT_MAX_DIMS ? node->call.few : malloc((size_t)length * sizeof(int64_t));
    if (!node->call.lists) {
        return dt_no_memory();
    }
    dt_lists_store(call, node->call.lists);
    unsigned needed = values_needed(call);
    for (int i = 0; i < node->saved_count - 1; i++) {
        if ((needed >> i & 1) && call->arguments[i].tensor) {
            DT_TRY(dt_saved_set(call->arguments[i].tensor, &node->saved[i]));
        }
    }
    return needed & DT_RESULT ? dt_saved_set(result, &node->saved[call->count]) : DT_OK;
}

static dt_status add_node(const dt_call *call, dt_tensor *result) {
    dt_node *node;
    DT_TRY(dt_node_new(DT_NODE_OP, result->spec, call->arguments, call->count,
                       values_needed(call) ? call->count + 1 : 0, &node));
    dt_status status = describe_call(call, result, node);
    if (status == DT_OK) {
        dt_node_attach(node, result);
    } else {
        dt_node_release(node);
    }
    return status;
}

static dt_status check_differentiable(const dt_spec *result, bool has_derivative) {
    if (result->dtype == DT_COMPLEX64) {
        return dt_invalid("gradients do not pass through complex64; detach() the operands");
    }
    return is_float(result) && !has_derivative
               ? dt_invalid("has no derivative; detach() the operands, or use dt.no_grad")
               : DT_OK;
}

static dt_status record(const dt_call *call, dt_tensor *made) {
    bool is_owed = false; /* a gradient, to some operand */
    for (int i = 0; i < call->count; i++) {
        if (call->arguments[i].tensor == made) {
            return DT_OK;
        }
        is_owed |= dt_node_of(call->arguments[i].tensor) &&
                   (i >= call->op->parameter_count || !call->op->parameters[i].layout_only);
    }
    DT_TRY(check_differentiable(made->spec, call->op->derivative || made->history || !is_owed));
    return is_float(made->spec) && call->op->derivative ? add_node(call, made) : DT_OK;
}

static dt_status check_attributes(const dt_call *call) {
    for (int i = 0; i < call->op->parameter_count; i++) {
        if (call->op->parameters[i].run_time && dt_node_of(call->arguments[i].tensor)) {
            return dt_invalid("no gradient passes to %s; if it needs none, detach() it",
                              call->op->parameters[i].name);
        }
    }
    return DT_OK;
}

static dt_status run(const dt_call *call, dt_tensor **results) {
    bool needed;
    DT_TRY(dt_record_needed(call->arguments, call->count, &needed));
    if (!needed) {
        return dt_execute(call, results);
    }
    DT_TRY(check_attributes(call));
    dt_tensor *made[DT_MAX_RESULTS] = {NULL};
    dt_record_enable(call->op->compose && !call->op->derivative);
    dt_status status = dt_execute(call, made);
    dt_record_enable(true);
    DT_TRY(status);
    status = record(call, made[0]);
    for (int i = dt_result_count(call) - 1; i >= 0; i--) {
        dt_tensor_yield(status, made[i], &results[i]);
    }
    return status;
}

/* ---- Writes ---- */

/* The target gets a new history. Other views of its memory cannot, so they are marked as behind. */
static dt_status overwrite(const dt_call *assignment, const dt_call *as_recorded) {
    dt_tensor *target = assignment->arguments[0].tensor;
    dt_record_enable(false);
    dt_status status = dt_execute_in_place(assignment);
    dt_record_enable(true);
    DT_TRY(status);
    dt_tensor_origin(target)->storage->rewrites++;
    return add_node(as_recorded, target);
}

/* x:mul_(y) is recorded as x = x * y, with a copy of the old x if the derivative reads it. An op
 * that only selects values keeps x's dtype, so it writes straight to x, which may be a large cache.
 */
static dt_status compute_and_overwrite(const dt_call *call) {
    dt_tensor *target = call->arguments[0].tensor;
    dt_chain c = {.status = dt_check_in_place(call)};
    dt_operand operands[DT_MAX_PARAMETERS];
    unsigned needed = values_needed(call);
    for (int i = 0; c.status == DT_OK && i < call->count; i++) {
        dt_operand operand = call->arguments[i];
        bool doomed =
            operand.tensor && (needed >> i & 1) &&
            dt_tensor_origin(operand.tensor)->storage == dt_tensor_origin(target)->storage;
        operands[i] = doomed ? DT_DO(&c, "clone", operand) : operand;
    }
    if (c.status == DT_OK && call->op->exact && !(needed & DT_RESULT)) {
        c.status = overwrite(call, &(dt_call){call->op, call->count, .arguments = operands});
        return dt_chain_end(&c, dt_none(), NULL);
    }
    dt_operand value = dt_chain_run(&c, call->op->name,
                                    (dt_call){.count = call->count, .arguments = operands}, NULL);
    if (c.status == DT_OK) {
        dt_call assignment = {.op = dt_op_find("assign"),
                              DT_ARGUMENTS(dt_of(target), value, dt_none())};
        dt_call copy = {.op = dt_op_find("clone"), DT_ARGUMENTS(value)};
        c.status = overwrite(&assignment, &copy);
    }
    return dt_chain_end(&c, value, NULL);
}

static dt_status run_in_place(const dt_call *call) {
    const dt_tensor *target = call->arguments[0].tensor;
    bool needed;
    DT_TRY(dt_record_needed(call->arguments, call->count, &needed));
    if (needed) {
        DT_TRY(check_differentiable(target->spec, true));
    }
    /* A gradient with a history would keep its own leaf alive. */
    if (!needed || !is_float(target->spec) || target->leaves > 0) {
        dt_record_enable(false);
        dt_status status = dt_execute_in_place(call);
        dt_record_enable(true);
        return status;
    }
    if (dt_tensor_origin(target)->storage->holds_leaf) {
        return dt_invalid("cannot write to a leaf that requires a gradient, or to a view of one; "
                          "do so inside dt.no_grad, or write to a clone()");
    }
    return call->op->write ? overwrite(call, call) : compute_and_overwrite(call);
}

/* ---- Switching ---- */

static const dt_recorder tape = {run, run_in_place};
static bool started;
static bool enabled = true;

bool dt_record_enable(bool wanted) {
    bool previous = enabled;
    enabled = wanted;
    dt_context.recorder = started && enabled ? &tape : NULL;
    return previous;
}

void dt_record_start(void) {
    started = true;
    dt_record_enable(enabled);
}

bool dt_record_is_enabled(void) {
    return enabled;
}

/* ---- The bounds of a captured program ---- */

static uint64_t fence;

void dt_record_fence(bool up) {
    fence = up ? dt_node_births() : 0;
}

dt_status dt_record_check_passable(const dt_node *node) {
    if (node->kind == DT_NODE_SEALED || (node->kind != DT_NODE_LEAF && node->birth <= fence)) {
        return dt_invalid("gradients do not pass into or out of a captured program; capture the "
                          "whole step with its backward, or detach() the tensor");
    }
    return DT_OK;
}

dt_status dt_record_seal(dt_tensor *tensor) {
    dt_node *node;
    DT_TRY(dt_node_new(DT_NODE_SEALED, tensor->spec, NULL, 0, 0, &node));
    dt_node_attach(node, tensor);
    return DT_OK;
}

/* ---- Custom ops ---- */

static dt_status describe_custom(dt_node *hub, int64_t callback, const dt_operand *saved,
                                 const dt_operand *results, int count) {
    DT_TRY(dt_callback_new(callback, &hub->custom.callback));
    hub->custom.results = (const dt_spec **)calloc((size_t)count + 1, sizeof(dt_spec *));
    if (!hub->custom.results) {
        return dt_no_memory();
    }
    hub->custom.count = count;
    for (int i = 0; i < count; i++) {
        if (results[i].tensor && is_float(results[i].tensor->spec)) {
            hub->custom.results[i] = dt_spec_retain(results[i].tensor->spec);
        }
    }
    for (int i = 0; i < hub->saved_count; i++) {
        if (saved[i].tensor) {
            DT_TRY(dt_saved_set(saved[i].tensor, &hub->saved[i]));
        }
    }
    return DT_OK;
}

static dt_status add_output(dt_node *hub, int index, const dt_tensor *value, dt_tensor **result) {
    dt_node *node;
    DT_TRY(dt_node_new(DT_NODE_OUTPUT, value->spec, NULL, 1, 0, &node));
    node->inputs[0].node = dt_node_retain(hub);
    node->output = index;
    dt_status status = dt_detach(value, result);
    if (status == DT_OK) {
        dt_node_attach(node, *result);
    } else {
        dt_node_release(node);
    }
    return status;
}

dt_status dt_record_custom(int64_t callback, const dt_operand *inputs, int input_count,
                           const dt_operand *saved, int saved_count, dt_operand *results,
                           int result_count) {
    dt_node *hub = NULL;
    dt_status status = dt_node_new(DT_NODE_CUSTOM, NULL, inputs, input_count, saved_count, &hub);
    if (status == DT_OK) {
        status = describe_custom(hub, callback, saved, results, result_count);
    }
    for (int i = 0; i < result_count; i++) {
        const dt_tensor *value = results[i].tensor;
        results[i].tensor = NULL;
        if (status == DT_OK && value && hub->custom.results[i]) {
            status = add_output(hub, i, value, &results[i].tensor);
        }
    }
    dt_node_release(hub);
    return status;
}
