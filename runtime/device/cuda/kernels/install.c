/* Putting the kernels in the device's table. */
#include "device/cuda/kernels/blas.h"
#include "device/cuda/kernels/kernels.h"

const dt_device *dt_cuda_device;
dt_fast_kernel *dt_cuda_fast_kernels;

dt_status dt_cuda_install_kernels(dt_device *device) {
    dt_cuda_device = device;
    device->copy = dt_cuda_copy;
    device->fill = dt_cuda_fill;
    device->map = dt_cuda_map;
    device->map_fused = dt_cuda_map_fused;
    device->accepts_fused = dt_cuda_accepts_fused;
    device->fused_sides = dt_cuda_fused_sides;
    device->combine = dt_cuda_combine;
    device->reduce = dt_cuda_reduce;
    device->locate = dt_cuda_locate;
    device->matmul = dt_cuda_matmul;
#ifdef DT_HAS_GROUPED_MATMUL
    device->grouped_matmul = dt_cuda_grouped_matmul;
#endif
    device->take = dt_cuda_take;
    device->put = dt_cuda_put;
    device->gather = dt_cuda_gather;
    device->scatter = dt_cuda_scatter;
    device->scan = dt_cuda_scan;
    device->sort = dt_cuda_sort;
    device->fast_kernels = &dt_cuda_fast_kernels;
    device->generate = dt_cuda_generate;
    device->update = dt_cuda_update;
    device->add_powers = dt_cuda_add_powers;
    device->copy_runs = dt_cuda_copy_runs;
    device->scale = dt_cuda_scale;
    return DT_OK;
}
