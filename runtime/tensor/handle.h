/* Handles: the checked names by which tensors leave the library. */
#ifndef DT_TENSOR_HANDLE_H
#define DT_TENSOR_HANDLE_H

#include "tensor/owners.h"
#include "tensor/tensor.h"

/* Takes over the caller's reference, also when it fails. */
dt_status dt_handle_new(dt_tensor *tensor, dt_handle *result);

/* The tensor stays the handle's. */
dt_status dt_handle_get(dt_handle handle, dt_tensor **result);

/* The live handle after `handle`, or 0 at the end. The first comes after 0. */
dt_handle dt_handle_next(dt_handle handle);

/* From now, the pressure flag is also raised when the handles that are adopted take about that many
 * more bytes. */
void dt_handles_allow_growth(int64_t bytes);

#endif
