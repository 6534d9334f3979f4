/* The entries of dt_cpu_device, for the files that make it up. device.h says what they do. */
#ifndef DT_DEVICE_CPU_CPU_H
#define DT_DEVICE_CPU_CPU_H

#include "device/conventions.h"
#include "device/launch.h"

/* Like the rest of the device, the allocator belongs to the calling thread: not to tasks. */
dt_status dt_cpu_allocate(size_t bytes, void **block);
void dt_cpu_release(void *block, size_t bytes);
size_t dt_cpu_cached_bytes(void);

/* Whether an address is in a new block that is too large for the processor's caches. Transfers
 * fill such blocks in small chunks, and only this tells a kernel to write them past the caches. */
bool dt_cpu_is_uncacheable(const void *address);

/* Whether a block is the latest one allocated, and has probably left the processor's caches since
 * it was last used. The caller is about to write it, so it is true only once. */
bool dt_cpu_take_cold(const void *block);

/* Makes dt_cpu_is_uncacheable true of one other stretch too, in place of the one named before. */
void dt_cpu_write_past_caches(const void *start, size_t bytes);

dt_status dt_cpu_copy(const dt_array *out, const dt_array *in);
dt_status dt_cpu_fill(const dt_array *out, dt_element value);
dt_status dt_cpu_map(dt_formula formula, dt_dtype math, const dt_array *out,
                     const dt_array *inputs);
int dt_cpu_formula_cost(dt_formula formula); /* of an element, as dt_cpu_parallel counts */
dt_status dt_cpu_map_fused(const struct dt_fused_map *map);
unsigned dt_cpu_fused_sides(const char *op, const struct dt_launch *launch);
dt_status dt_cpu_combine(dt_reduction reduction, int64_t divisor, const dt_array *out,
                         const dt_array *inputs, int count);
dt_status dt_cpu_reduce(dt_reduction reduction, int64_t divisor, const dt_array *out,
                        const dt_array *in);
dt_status dt_cpu_locate(const dt_array *out, const dt_array *in, const dt_array *target,
                        unsigned dims, const dt_piece *piece);
dt_status dt_cpu_matmul(const dt_array *out, const dt_array *a, const dt_array *b,
                        const dt_array *bias);
dt_status dt_cpu_take(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                      const dt_piece *piece);
dt_status dt_cpu_put(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                     const dt_piece *piece);
dt_status dt_cpu_gather(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                        const dt_piece *piece);
dt_status dt_cpu_scatter(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                         const dt_piece *piece);
dt_status dt_cpu_scan(const dt_array *out, const dt_array *in, int dim, bool reverse);
dt_status dt_cpu_sort(const dt_array *out, const dt_array *in, int dim, bool descending);
extern dt_fast_kernel *dt_cpu_fast_kernels;

dt_status dt_cpu_generate(const dt_array *out, const dt_piece *piece, const dt_pattern *pattern);
dt_status dt_cpu_update(const dt_parameter_step *steps, int count);
dt_status dt_cpu_add_powers(const dt_array *total, const dt_array *arrays, int count, double power);
dt_status dt_cpu_scale(const dt_array *arrays, int count, const dt_array *factor);

#endif
