/* Finding rows of the op table, and the helpers that they share. */
#include <string.h>

#include "ops/derivative.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"

static const dt_family *const families[] = {
    &dt_elementwise_ops, &dt_reduction_ops, &dt_product_ops,   &dt_shape_ops, &dt_lookup_ops,
    &dt_network_ops,     &dt_attention_ops, &dt_statistic_ops, &dt_order_ops, &dt_loss_ops};

const dt_attributes dt_no_attributes;

const dt_op *dt_op_at(int index, const char **family) {
    for (int i = 0; index >= 0 && i < DT_COUNT(families); index -= families[i++]->count) {
        if (index < families[i]->count) {
            *family = families[i]->name;
            return &families[i]->rows[index];
        }
    }
    return NULL;
}

const dt_op *dt_op_find(const char *name) {
    for (int i = 0; i < DT_COUNT(families); i++) {
        for (const dt_op *op = families[i]->rows; op < families[i]->rows + families[i]->count;
             op++) {
            if (op->name[0] == name[0] && strcmp(op->name, name) == 0) {
                return op;
            }
        }
    }
    return NULL;
}

dt_status dt_dispatch_named(const char *name, dt_call *call, dt_tensor **result) {
    call->op = dt_op_find(name);
    call->attributes = call->attributes ? call->attributes : &dt_no_attributes;
    return call->op ? dt_dispatch(call, result) : dt_invalid("there is no op \"%s\"", name);
}

dt_status dt_run(const char *name, const dt_operand *operands, int count,
                 const dt_attributes *attributes, dt_tensor **result) {
    dt_call call = {.count = count, .operands = operands, .attributes = attributes};
    return dt_dispatch_named(name, &call, result);
}

void dt_pass_gradient(dt_backward *b) {
    b->grads[0] = b->grad;
}

dt_status dt_mix_operand(const dt_operand *operand, const dt_mesh *mesh, uint64_t *identity) {
    dt_tensor *tensor = operand->tensor;
    uint64_t word = tensor ? dt_tensor_identity(tensor) : 0;
    if (!mesh && (!*identity || (tensor && !word))) {
        *identity = 0;
        return DT_OK;
    }
    if (tensor && mesh && !tensor->spec->mesh) {
        DT_TRY(dt_fingerprint(tensor, word, mesh, &word));
    }
    *identity = tensor ? dt_mix(*identity, word) : dt_mix_scalar(*identity, operand->scalar);
    return DT_OK;
}

dt_status dt_common_device(const dt_call *call, dt_device_kind *device) {
    const dt_spec *first = NULL;
    for (int i = 0; i < call->count; i++) {
        const dt_spec *spec = call->operands[i].tensor ? dt_input(call, i) : NULL;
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

dt_status dt_common_mesh(const dt_call *call, const dt_mesh **mesh) {
    dt_device_kind device;
    DT_TRY(dt_common_device(call, &device));
    const dt_spec *plain = NULL;
    *mesh = NULL;
    for (int i = 0; i < call->count; i++) {
        const dt_spec *spec = call->operands[i].tensor ? dt_input(call, i) : NULL;
        if (spec && spec->mesh && *mesh && spec->mesh != *mesh) {
            return dt_invalid("the operands are on different meshes, %s and %s; move one with "
                              "x:redistribute(mesh, placements)",
                              dt_mesh_text(*mesh).chars, dt_mesh_text(spec->mesh).chars);
        }
        if (spec && spec->mesh) {
            *mesh = spec->mesh;
        } else if (spec && (spec->ndim > 0 || !call->op->numbers)) {
            plain = spec;
        }
    }
    if (*mesh && plain) {
        return dt_invalid("cannot mix a distributed tensor with a plain one (of shape %s); spread "
                          "a whole value with dt.distribute_tensor, or wrap each rank's own part "
                          "with dt.from_local",
                          dt_shape_text((int)plain->ndim, plain->shape).chars);
    }
    return DT_OK;
}

void dt_array_broadcast(dt_array *array, int ndim, const int64_t *shape) {
    int added = ndim - array->ndim;
    for (int d = ndim - 1; d >= 0; d--) {
        bool kept = d >= added && array->shape[d - added] == shape[d];
        array->stride[d] = kept ? array->stride[d - added] : 0;
        array->shape[d] = shape[d];
    }
    array->ndim = (int16_t)ndim;
}

void dt_array_insert_dim(dt_array *array, int dim) {
    for (int d = array->ndim; d > dim; d--) {
        array->shape[d] = array->shape[d - 1];
        array->stride[d] = array->stride[d - 1];
    }
    array->stride[dim] = dim < array->ndim ? array->stride[dim + 1] * array->shape[dim + 1] : 1;
    array->shape[dim] = 1;
    array->ndim++;
}

void dt_add_factors(dt_text *text, char first, int count) {
    for (int i = 0; i < count; i++) {
        dt_text_add(text, "%c", first + i);
    }
}
