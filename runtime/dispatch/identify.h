/* The identity of an op's result: see tensor/identity.h. */
#ifndef DT_DISPATCH_IDENTIFY_H
#define DT_DISPATCH_IDENTIFY_H

#include "dispatch/decide.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"

/* Folds an operand into the identity of a result on a mesh, or of a plain one if that is NULL:
 * x * 2 and x * 3 are different tensors. A plain result's may become unknown, and then stays so. */
static inline dt_status dt_mix_operand(const dt_operand *operand, const dt_mesh *mesh,
                                       uint64_t *identity) {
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

/* The decision's label covers the arguments that decide, and this adds the others. So it covers all
 * that a kernel is given, and a new row needs nothing more. */
static inline dt_status dt_identify(const dt_call *call, const dt_decision *decision,
                                    uint64_t *result) {
    uint64_t identity = decision->label;
    for (int i = 0; i < call->count; i++) {
        if (!dt_decides(&call->op->parameters[i])) {
            DT_TRY(dt_mix_operand(&call->arguments[i], decision->results[0]->mesh, &identity));
        }
    }
    *result = identity;
    return DT_OK;
}

#endif
