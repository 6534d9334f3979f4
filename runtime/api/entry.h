/* What the library's entry points share. */
#ifndef DT_API_ENTRY_H
#define DT_API_ENTRY_H

#include "api/private.h"
#include "dispatch/op.h"
#include "tensor/handle.h"

/* Ends an entry point that makes a tensor: *tensor is read only after a success. */
static inline dt_status dt_publish(dt_status status, dt_tensor *const *tensor, dt_handle *result) {
    dt_trim_caches();
    return status == DT_OK ? dt_handle_new(*tensor, result) : status;
}

static inline dt_scalar dt_argument_scalar(const dt_argument *argument) {
    return (dt_scalar){(dt_kind)argument->kind, argument->integer, argument->real, argument->imag};
}

static inline dt_status dt_argument_operand(const dt_argument *argument, dt_operand *operand) {
    *operand = (dt_operand){0};
    if (argument->kind == DT_ARGUMENT_TENSOR) {
        return dt_handle_get(argument->tensor, &operand->tensor);
    }
    operand->scalar = dt_argument_scalar(argument);
    operand->data = argument->data;
    return DT_OK;
}

/* A job ends well if every rank has caught the error of a disagreement. A rank that has not gets
 * the error as it leaves. */
dt_status dt_recover_before_leaving(void);

/* Runs a call that the user made. With no `results`, it writes to its first operand. */
dt_status dt_call_and_publish(const dt_call *call, dt_handle *results);

dt_status dt_target_spec(const dt_target *target, const dt_spec **result);

/* The tensor of a handle, ready for other code to use its memory. */
dt_status dt_handle_expose(dt_handle handle, dt_tensor **tensor);

#endif
