/* The kernel entries of the CUDA device. device.h says what they do. This header is C and C++. */
#ifndef DT_DEVICE_CUDA_KERNELS_KERNELS_H
#define DT_DEVICE_CUDA_KERNELS_KERNELS_H

#include "device/cuda/context.h"
#include "device/launch.h"

#ifdef __cplusplus
extern "C" {
#endif

dt_status dt_cuda_copy(const dt_array *out, const dt_array *in);
dt_status dt_cuda_fill(const dt_array *out, dt_element value);
dt_status dt_cuda_map(dt_formula formula, dt_dtype math, const dt_array *out,
                      const dt_array *inputs);
dt_status dt_cuda_map_fused(const struct dt_fused_map *map);
bool dt_cuda_accepts_fused(const struct dt_fused_map *map);
unsigned dt_cuda_fused_sides(const char *op, const dt_launch *launch);
dt_status dt_cuda_combine(dt_reduction reduction, int64_t divisor, const dt_array *out,
                          const dt_array *inputs, int count);
dt_status dt_cuda_reduce(dt_reduction reduction, int64_t divisor, const dt_array *out,
                         const dt_array *in);
dt_status dt_cuda_locate(const dt_array *out, const dt_array *in, const dt_array *target,
                         unsigned dims, const dt_piece *piece);
dt_status dt_cuda_matmul(const dt_array *out, const dt_array *a, const dt_array *b,
                         const dt_array *bias);
dt_status dt_cuda_take(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                       const dt_piece *piece);
dt_status dt_cuda_put(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                      const dt_piece *piece);
dt_status dt_cuda_gather(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                         const dt_piece *piece);
dt_status dt_cuda_scatter(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                          const dt_piece *piece);
dt_status dt_cuda_scan(const dt_array *out, const dt_array *in, int dim, bool reverse);
dt_status dt_cuda_sort(const dt_array *out, const dt_array *in, int dim, bool descending);
dt_status dt_cuda_generate(const dt_array *out, const dt_piece *piece, const dt_pattern *pattern);
dt_status dt_cuda_update(const dt_parameter_step *steps, int count);
dt_status dt_cuda_add_powers(const dt_array *total, const dt_array *arrays, int count,
                             double power);
dt_status dt_cuda_copy_runs(const dt_byte_run *runs, int count);
dt_status dt_cuda_scale(const dt_array *arrays, int count, const dt_array *factor);

/* The parts of those that live in another file. */

/* `copy` between different dtypes. */
dt_status dt_cuda_convert(const dt_array *out, const dt_array *in);

/* `matmul` for the dtypes that cuBLAS lacks. */
dt_status dt_cuda_integer_matmul(const dt_array *out, const dt_array *a, const dt_array *b,
                                 const dt_array *bias);

/* `matmul` of real floats [1, 1, k] and [1, k, n], where b's stride along k is 1. `out` may have
 * an epilogue. */
dt_status dt_cuda_row_product(const dt_array *out, const dt_array *a, const dt_array *b,
                              const dt_array *bias);

/* Whether a product by the matrix `b` will be one of those, and should be given an epilogue. */
bool dt_cuda_takes_epilogue(const dt_array *out, const dt_array *b, int summed_dim);

/* `matmul` of floats [batches, rows, columns] that share no matrix between batches. `out` is some
 * of the rows of a dense array, and the product is added to it if `add`. */
dt_status dt_cuda_multiply_batches(const dt_array *out, const dt_array *a, const dt_array *b,
                                   bool add);

/* The table that the entries were installed in. */
extern const dt_device *dt_cuda_device;
extern dt_fast_kernel *dt_cuda_fast_kernels;

#ifdef __cplusplus
}
#endif

#endif
