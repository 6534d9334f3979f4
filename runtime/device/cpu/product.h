/* One matrix product on one thread, which matmul and attention are made of. */
#ifndef DT_DEVICE_CPU_PRODUCT_H
#define DT_DEVICE_CPU_PRODUCT_H

#include "base/dtype.h"

enum {
    DT_FEW_ROWS = 8, /* up to here our own kernels beat OpenBLAS, which first copies b */
    DT_PANEL = 512,  /* the side of the largest block that is copied */
    DT_PANEL_BYTES = DT_PANEL * DT_PANEL * sizeof(dt_element)
};

/* Strides count elements. */
typedef struct dt_matrix {
    char *data;
    dt_dtype dtype;
    int64_t row_stride;
    int64_t column_stride;
} dt_matrix;

/* The part of a matrix that starts at an element. */
static inline dt_matrix dt_matrix_from(dt_matrix matrix, int64_t row, int64_t column) {
    matrix.data +=
        (row * matrix.row_stride + column * matrix.column_stride) * dt_dtype_size(matrix.dtype);
    return matrix;
}

static inline dt_matrix dt_matrix_transposed(dt_matrix matrix) {
    return (dt_matrix){matrix.data, matrix.dtype, matrix.column_stride, matrix.row_stride};
}

/* What products of a dtype are summed in. */
static inline dt_dtype dt_accumulator_dtype(dt_dtype dtype) {
    return dt_dtype_kind(dtype) <= DT_KIND_INTEGER ? DT_INT64 : dt_math_dtype(dtype);
}

/* Copies and converts a block. */
void dt_matrix_copy(dt_matrix to, dt_matrix from, int64_t rows, int64_t columns);

/* out [m, n] += a [m, k] times b [k, n], for m <= DT_PANEL. `out` has dense rows of b's
 * accumulator dtype. `workspace` has room for two panels. */
void dt_cpu_add_product(dt_matrix out, dt_matrix a, dt_matrix b, int64_t m, int64_t n, int64_t k,
                        char *workspace);

#endif
