/* Completing a call's arguments, and asking about them. */
#include "dispatch/op.h"

const dt_operand *dt_argument_of(const dt_call *call, const char *name) {
    const dt_parameter *parameters = call->op->parameters;
    for (int i = 0; i < call->op->parameter_count; i++) {
        const char *own = parameters[i].name;
        if (own == name || (own[0] == name[0] && strcmp(own, name) == 0)) {
            return &call->arguments[i];
        }
    }
    return NULL;
}

void dt_fill_defaults(const dt_op *op, dt_operand *arguments, int count) {
    for (int i = 0; i < op->parameter_count; i++) {
        const dt_parameter *parameter = &op->parameters[i];
        if (i < count && dt_is_given(&arguments[i])) {
            continue;
        }
        bool has_default = !dt_is_operand(parameter) && parameter->type != DT_TYPE_INTEGERS &&
                           !isnan(parameter->initial);
        arguments[i] = !has_default                      ? dt_none()
                       : parameter->type == DT_TYPE_REAL ? dt_number(parameter->initial)
                                                         : dt_whole((int64_t)parameter->initial);
    }
}

dt_status dt_dispatch_named(const char *name, dt_call call, dt_tensor **results) {
    dt_operand arguments[DT_MAX_PARAMETERS];
    call.op = dt_op_find(name);
    if (!call.op) {
        return dt_invalid("there is no op \"%s\"", name);
    }
    if (call.count < call.op->parameter_count) {
        memcpy(arguments, call.arguments, (size_t)call.count * sizeof *arguments);
        dt_fill_defaults(call.op, arguments, call.count);
        call.arguments = arguments;
        call.count = call.op->parameter_count;
    }
    return dt_dispatch(&call, results);
}

dt_status dt_cast(dt_tensor *tensor, dt_dtype dtype, dt_tensor **result) {
    if (tensor->spec->dtype == dtype) {
        *result = dt_tensor_retain(tensor);
        return DT_OK;
    }
    return dt_dispatch_named("to", (dt_call){DT_ARGUMENTS(dt_of(tensor), dt_whole(dtype))}, result);
}

/* ---- Lists ---- */

static int64_t length_at(const dt_op *op, const dt_operand *arguments, int position) {
    return op->parameters[position].type == DT_TYPE_INTEGERS ? arguments[position].scalar.integer
                                                             : 0;
}

int64_t dt_lists_length(const dt_call *call) {
    int64_t length = 0;
    for (int i = 0; i < call->op->parameter_count; i++) {
        length += length_at(call->op, call->arguments, i);
    }
    return length;
}

void dt_lists_store(const dt_call *call, int64_t *entries) {
    for (int i = 0; i < call->op->parameter_count; i++) {
        for (int64_t j = 0; j < length_at(call->op, call->arguments, i); j++) {
            *entries++ = ((const int64_t *)call->arguments[i].data)[j];
        }
    }
}

void dt_lists_restore(const dt_op *op, dt_operand *arguments, const int64_t *entries) {
    for (int i = 0; i < op->parameter_count; i++) {
        arguments[i].data = op->parameters[i].type == DT_TYPE_INTEGERS ? (void *)entries : NULL;
        entries += length_at(op, arguments, i);
    }
}

/* ---- Where the tensors are ---- */

dt_status dt_common_device(const dt_call *call, dt_device_kind *device) {
    const dt_spec *first = NULL;
    for (int i = 0; i < call->count; i++) {
        const dt_spec *spec = call->arguments[i].tensor ? dt_input(call, i) : NULL;
        if (!spec || (!spec->mesh && spec->ndim == 0 && spec->device == DT_DEVICE_CPU)) {
            continue;
        }
        if (first && spec->device != first->device) {
            const char *name = dt_device_of(first->device)->name;
            return dt_invalid("the operands are on different devices, %s and %s; move one, as in "
                              "x:to(\"%s\")",
                              name, dt_device_of(spec->device)->name, name);
        }
        first = spec;
    }
    *device = first ? first->device : DT_DEVICE_CPU;
    return DT_OK;
}

/* Whether a plain tensor may join distributed ones. An attribute's shape has a check of its own. */
static bool is_like_a_number(const dt_op *op, int position, const dt_spec *spec) {
    return position < op->parameter_count &&
           (op->parameters[position].run_time ||
            (op->parameters[position].type == DT_TYPE_OPERAND && spec->ndim == 0));
}

dt_status dt_common_mesh(const dt_call *call, const dt_mesh **mesh) {
    dt_device_kind device;
    DT_TRY(dt_common_device(call, &device));
    const dt_spec *plain = NULL;
    *mesh = NULL;
    for (int i = 0; i < call->count; i++) {
        const dt_spec *spec = call->arguments[i].tensor ? dt_input(call, i) : NULL;
        if (spec && spec->mesh && *mesh && spec->mesh != *mesh) {
            return dt_invalid("the operands are on different meshes, %s and %s; move one with "
                              "x:redistribute(mesh, placements)",
                              dt_mesh_text(*mesh).chars, dt_mesh_text(spec->mesh).chars);
        }
        if (spec && spec->mesh) {
            *mesh = spec->mesh;
        } else if (spec && !is_like_a_number(call->op, i, spec)) {
            plain = spec;
        }
    }
    if (*mesh && plain) {
        return dt_invalid("cannot mix a distributed tensor with a plain one (of shape %s); spread "
                          "a whole value with dt.distribute_tensor, or wrap each rank's own part "
                          "with dt.from_local",
                          dt_shape_text_of(plain).chars);
    }
    return DT_OK;
}
