/* The other half of dispatch: carrying out a decision on this rank. */

#include "base/context.h"
#include "ops/assign.h"
#include "ops/decide.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/interop.h"
#include "tensor/transfer.h"

static dt_status check_operands(const dt_call *call) {
    const dt_op *op = call->op;
    if (op->inputs ? call->count > op->inputs || call->count < op->inputs - op->optional
                   : call->count < 1) {
        return dt_invalid("needs %d tensor%s, but got %d", op->inputs ? op->inputs : 1,
                          op->inputs == 1 ? ""
                          : op->inputs    ? "s"
                                          : " or more",
                          call->count);
    }
    int numbers = 0;
    for (int i = 0; i < call->count; i++) {
        numbers += !call->operands[i].tensor;
    }
    if (numbers > 0 && (!op->numbers || numbers == call->count)) {
        return dt_invalid("needs a tensor, but got a number; wrap it with dt.tensor, or call the "
                          "method with a colon");
    }
    dt_transfers_poll();
    return DT_OK;
}

/* A kernel may write to an input only if each element goes back to its own place. */
static bool overlaps(const dt_tensor *input, const dt_tensor *target) {
    return target && input != target && dt_storages_overlap(input->storage, target->storage);
}

/* Brings the tensors into the decided layouts. A plain one among distributed ones stays as it is.
 */
static dt_status gather_inputs(const dt_call *call, const dt_decision *decision,
                               const dt_tensor *target, dt_tensor **inputs) {
    for (int i = 0; i < call->count; i++) {
        dt_tensor *given = call->operands[i].tensor;
        if (!given) {
            continue;
        }
        const dt_spec *spec = given->spec->mesh ? decision->inputs[i] : given->spec;
        if (spec->device != decision->out->device) {
            DT_TRY(dt_tensor_on(given, decision->out->device, &inputs[i]));
        } else if (overlaps(given, target)) {
            DT_TRY(dt_tensor_move(given, spec, true, &inputs[i]));
        } else if (i > 0 && given == call->operands[i - 1].tensor && inputs[i - 1]->spec == spec) {
            inputs[i] = dt_tensor_retain(inputs[i - 1]); /* x * x moves x once */
        } else {
            DT_TRY(dt_tensor_as(given, spec, &inputs[i]));
        }
    }
    return DT_OK;
}

/* The details of a primitive's work. Its tensors are the result, and then the operands. */
typedef struct launching {
    const dt_op *op;
    int count;
    dt_dtype math;
    dt_element numbers[DT_MAX_OPERANDS]; /* for those that have no tensor */
    dt_attributes attributes;
} launching;

static dt_status run_kernel(const dt_work *work) {
    const launching *details = work->details;
    const dt_tensor *out = work->tensors[0];
    if (dt_tensor_piece(out)->numel == 0) {
        return DT_OK;
    }
    dt_operand operands[DT_MAX_OPERANDS];
    dt_call call = {details->op, details->count, operands, .attributes = &details->attributes};
    dt_launch launch;
    launch.call = &call;
    launch.device = out->storage->device;
    launch.math = details->math;
    launch.out_piece = dt_tensor_piece(out);
    dt_tensor_array(out, &launch.out);
    for (int i = 0; i < call.count; i++) {
        operands[i].tensor = work->tensors[i + 1];
        if (operands[i].tensor) {
            dt_tensor_array(operands[i].tensor, &launch.inputs[i]);
            launch.pieces[i] = dt_tensor_piece(operands[i].tensor);
        } else {
            launch.inputs[i] = (dt_array){
                .data = (void *)&details->numbers[i], .dtype = launch.math, .immediate = true};
        }
    }
    return call.op->kernel(&launch);
}

static dt_status launch(const dt_call *call, const dt_decision *decision, dt_tensor *const *inputs,
                        dt_tensor *out) {
    launching details = {call->op, call->count, decision->typing.math,
                         .attributes = *call->attributes};
    dt_work work = {DT_WORK_KERNEL,
                    call->op->name,
                    run_kernel,
                    {out},
                    .reads = UINT8_MAX - 1,
                    .writes = 1,
                    .details = &details,
                    .detail_bytes = sizeof details};
    for (int i = 0; i < call->count; i++) {
        /* Every rank has a number or a plain tensor, but only one may count it in a Partial. */
        dt_scalar value = call->operands[i].scalar;
        bool padded =
            (!inputs[i] || !inputs[i]->spec->mesh) && dt_holds_padding(decision->inputs[i], &value);
        if (inputs[i] && !padded) {
            work.tensors[i + 1] = inputs[i];
            continue;
        }
        if (dt_is_half(decision->typing.common) && decision->typing.out == DT_BOOL) {
            /* So that a half-precision 0.1 equals the number 0.1. */
            dt_element rounded = dt_scalar_pack(value, decision->typing.common);
            value = dt_scalar_unpack(&rounded, decision->typing.common);
        }
        details.numbers[i] = dt_scalar_pack(value, details.math);
    }
    return dt_perform(&work);
}

static dt_status compute(const dt_call *call, const dt_decision *decision, dt_tensor *out,
                         bool in_place) {
    dt_tensor *inputs[DT_MAX_OPERANDS] = {NULL};
    dt_context.implicit_work = true;
    dt_status status = gather_inputs(call, decision, in_place ? out : NULL, inputs);
    dt_context.implicit_work = false;
    if (status == DT_OK) {
        status = launch(call, decision, inputs, out);
    }
    for (int i = 0; i < call->count; i++) {
        dt_tensor_release(inputs[i]);
    }
    return status;
}

static dt_status reduce_and_round(dt_tensor *terms, const dt_decision *decision,
                                  dt_tensor **result) {
    dt_tensor *reduced;
    DT_TRY(dt_tensor_move(terms, decision->reduced, true, &reduced));
    dt_status status = dt_cast(reduced, decision->typing.out, result);
    dt_tensor_release(reduced);
    return status;
}

/* It covers all that a kernel is given, so a new row needs nothing more. */
static dt_status identify(const dt_call *call, const dt_decision *decision, uint64_t *identity) {
    const dt_attributes *given = call->attributes;
    *identity = decision->label;
    if (given->real != 0 || given->position != 0) {
        *identity =
            dt_mix(dt_mix_scalar(*identity, dt_real(given->real)), (uint64_t)given->position);
    }
    for (int i = 0; i < call->count; i++) {
        DT_TRY(dt_mix_operand(&call->operands[i], decision->out->mesh, identity));
    }
    return DT_OK;
}

static dt_status run(const dt_call *call, const dt_decision *decision, dt_tensor **result) {
    uint64_t identity;
    dt_tensor *out;
    DT_TRY(identify(call, decision, &identity));
    DT_TRY(dt_tensor_new(decision->out, &out));
    dt_tensor_set_identity(out, identity);
    dt_status status = compute(call, decision, out, false);
    if (status != DT_OK || !decision->reduced || call->wide) {
        return dt_tensor_yield(status, out, result);
    }
    status = reduce_and_round(out, decision, result);
    dt_tensor_release(out);
    return status;
}

static dt_status prepare(const dt_call *call, bool in_place, const dt_decision **decision) {
    DT_TRY(dt_decide(call, in_place, decision));
    return call->op->check_numbers ? call->op->check_numbers(call, &(*decision)->typing) : DT_OK;
}

/* What is computed from a rank's own piece differs between ranks too, which backward must know. */
static dt_status note_variation(dt_status status, const dt_call *call, dt_tensor *const *result) {
    for (int i = 0; status == DT_OK && !(*result)->spec->mesh && i < call->count; i++) {
        if (call->operands[i].tensor && call->operands[i].tensor->storage->varies) {
            (*result)->storage->varies = true;
            dt_tensor_origin(*result)->storage->varies = true;
        }
    }
    return status;
}

static dt_status do_nothing(const dt_work *work) {
    (void)work;
    return DT_OK;
}

static dt_status compose(const dt_call *call, dt_tensor **result) {
    dt_tensor *made;
    DT_TRY(call->op->compose(call, &made));
    dt_tensor *base = call->operands[0].tensor;
    bool is_view =
        dt_context.observers.work && base && made != base && made->storage == base->storage;
    return dt_tensor_yield(is_view ? dt_perform(&(dt_work){DT_WORK_VIEW, call->op->name, do_nothing,
                                                           .tensors = {made, base}})
                                   : DT_OK,
                           made, result);
}

dt_status dt_execute(const dt_call *call, dt_tensor **result) {
    if (call->op->compose) {
        return note_variation(compose(call, result), call, result);
    }
    const dt_decision *decision;
    DT_TRY(prepare(call, false, &decision));
    return note_variation(run(call, decision, result), call, result);
}

dt_status dt_check_in_place(const dt_call *call) {
    const dt_decision *decision;
    return prepare(call, true, &decision);
}

static dt_status run_in_place(const dt_call *call) {
    dt_tensor *target = call->operands[0].tensor;
    const dt_decision *decision;
    DT_TRY(prepare(call, true, &decision));
    if (decision->in_place) {
        uint64_t identity;
        DT_TRY(identify(call, decision, &identity));
        DT_TRY(dt_tensor_begin_write(target));
        DT_TRY(compute(call, decision, target, true));
        return dt_tensor_end_write(target, identity);
    }
    dt_operand value = {0};
    DT_TRY(run(call, decision, &value.tensor));
    dt_status status = dt_assign(target, NULL, 0, &value);
    dt_tensor_release(value.tensor);
    return status;
}

dt_status dt_execute_in_place(const dt_call *call) {
    return note_variation(call->op->write ? call->op->write(call) : run_in_place(call), call,
                          &call->operands[0].tensor);
}

dt_status dt_dispatch(const dt_call *call, dt_tensor **result) {
    DT_TRY(check_operands(call));
    return dt_context.recorder ? dt_context.recorder->run(call, result) : dt_execute(call, result);
}

dt_status dt_dispatch_in_place(const dt_call *call) {
    DT_TRY(check_operands(call));
    if (!call->operands[0].tensor || !call->op->numbers || call->op->compose) {
        return dt_invalid("needs a tensor to write to");
    }
    return dt_context.recorder ? dt_context.recorder->run_in_place(call)
                               : dt_execute_in_place(call);
}
