/* Putting the kernels in the device's table. */
#include "device/cuda/kernels/kernels.h"

const dt_device *dt_cuda_device;

dt_status dt_cuda_install_kernels(dt_device *device) {
    dt_cuda_device = device;
    device->copy = dt_cuda_copy;
    device->fill = dt_cuda_fill;
    device->map = dt_cuda_map;
    device->combine = dt_cuda_combine;
    device->generate = dt_cuda_generate;
    return DT_OK;
}
