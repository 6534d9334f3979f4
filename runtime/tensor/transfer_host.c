/* Copying a piece between the CPU and another device. Only dense memory crosses. */
#include "tensor/transfer.h"
#include "tensor/transfer_paths.h"

static bool is_dense(const dt_tensor *tensor) {
    const dt_piece *piece = dt_tensor_piece(tensor);
    return dt_is_dense(piece->ndim, piece->shape, tensor->stride);
}

static dt_status cross(const dt_tensor *from, const dt_tensor *to) {
    dt_array in;
    dt_array out;
    dt_tensor_array(from, &in);
    dt_tensor_array(to, &out);
    size_t bytes = (size_t)(dt_tensor_piece(to)->numel * dt_dtype_size(out.dtype));
    return from->spec->device == DT_DEVICE_CPU
               ? to->storage->device->upload(out.data, in.data, bytes)
               : from->storage->device->download(out.data, in.data, bytes);
}

dt_status dt_copy_across(const dt_tensor *from, const dt_tensor *to) {
    if (dt_tensor_piece(to)->numel == 0) {
        return DT_OK;
    }
    if (is_dense(from) && is_dense(to)) {
        return cross(from, to);
    }
    bool packing = !is_dense(from);
    dt_tensor *dense;
    DT_TRY(dt_tensor_new(packing ? from->spec : to->spec, &dense));
    dt_status status = packing ? dt_copy_piece(from, dense) : cross(from, dense);
    if (status == DT_OK) {
        status = packing ? dt_copy_across(dense, to) : dt_copy_piece(dense, to);
    }
    dt_tensor_release(dense);
    return status;
}
