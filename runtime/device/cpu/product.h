/* One matrix product on one thread, which matmul and attention are made of. */
#ifndef DT_DEVICE_CPU_PRODUCT_H
#define DT_DEVICE_CPU_PRODUCT_H

#include "device/cpu/move.h"

enum {
    DT_PANEL = 512, /* the side of the largest block that is copied */
    DT_PANEL_BYTES = DT_PANEL * DT_PANEL * sizeof(dt_element)
};

/* What products of a dtype are summed in. */
static inline dt_dtype dt_accumulator_dtype(dt_dtype dtype) {
    return dt_dtype_kind(dtype) <= DT_KIND_INTEGER ? DT_INT64 : dt_math_dtype(dtype);
}

/* Whether our own kernels do the product: they beat OpenBLAS, which first copies b, until there are
 * enough rows to pay for that copy. Their results are the same wherever n is cut, provided that
 * the cuts are at multiples of 16. */
static inline bool dt_has_few_rows(dt_matrix b, int64_t m, int64_t k) {
    int64_t most_rows = 8;
    if (k >= 256) {
        most_rows = b.row_stride == 1 ? 32 : 16;
    }
    return m <= most_rows && dt_dtype_kind(b.dtype) == DT_KIND_FLOAT &&
           (b.row_stride == 1 || b.column_stride == 1);
}

/* Whether our kernel for more rows does. Its results are the same wherever n is cut. */
bool dt_suits_float_kernel(dt_matrix a, dt_matrix b, int64_t m, int64_t k);

/* out [m, n] = addend + a [m, k] times b [k, n], for m <= DT_PANEL. `out` has dense rows of b's
 * accumulator dtype. An addend with no data is zero, and it may be `out` itself. `workspace` has
 * room for two panels. */
void dt_cpu_product(dt_matrix out, dt_matrix addend, dt_matrix a, dt_matrix b, int64_t m, int64_t n,
                    int64_t k, char *workspace);

#endif
