/* One matrix product on one thread: by our own kernels, by OpenBLAS, or by plain loops. */
#include "device/cpu/product.h"

#include <limits.h>

#include <cblas.h>

#include "device/cpu/kernels.h"

enum {
    FEW_ROWS_DEPTH = 4096,     /* terms per kernel call: bounds the rounding error and a's copy */
    FEW_ROWS_WIDTH = 32768,    /* elements of out that a dense_rows call keeps in cache */
    FLOAT_KERNEL_DEPTH = 1536, /* with more terms, OpenBLAS's copies pay for themselves */
    STRIDED_DEPTH = 128,       /* the same, if the rows of a are not dense */
    LONGEST_CALL = 1 << 20     /* OpenBLAS counts in int */
};

static dt_matrix pack_rows(char *panel, dt_dtype dtype, dt_matrix from, int64_t rows,
                           int64_t columns) {
    dt_matrix packed = {panel, dtype, columns, 1};
    dt_matrix_copy(packed, from, rows, columns);
    return packed;
}

static void add_few_rows(dt_matrix out, dt_matrix a, dt_matrix b, int64_t m, int64_t n, int64_t k,
                         char *workspace) {
    bool by_columns = b.row_stride == 1 && (b.column_stride != 1 || k > 1);
    dt_few_rows_kernel *kernel =
        by_columns ? dt_cpu_kernels.dense_columns[b.dtype] : dt_cpu_kernels.dense_rows[b.dtype];
    int64_t width = by_columns ? n : FEW_ROWS_WIDTH / m / 16 * 16;
    for (int64_t i = 0; i < k; i += FEW_ROWS_DEPTH) {
        int64_t depth = dt_min(FEW_ROWS_DEPTH, k - i);
        dt_matrix rows = dt_matrix_from(a, 0, i);
        if (a.dtype != out.dtype || a.column_stride != 1) {
            rows = pack_rows(workspace, out.dtype, rows, m, depth);
        }
        for (int64_t j = 0; j < n; j += width) {
            kernel(&(dt_few_rows){.out = dt_matrix_from(out, 0, j).data,
                                  .a = rows.data,
                                  .b = dt_matrix_from(b, i, j).data,
                                  .m = m,
                                  .n = dt_min(width, n - j),
                                  .k = depth,
                                  .out_step = out.row_stride,
                                  .a_step = rows.row_stride,
                                  .b_step = by_columns ? b.column_stride : b.row_stride});
        }
    }
}

static bool has_blas_rows(dt_matrix matrix, int64_t columns) {
    return matrix.column_stride == 1 && matrix.row_stride >= columns &&
           matrix.row_stride <= INT_MAX;
}

static bool suits_blas(dt_matrix matrix, dt_dtype dtype, int64_t rows, int64_t columns) {
    return matrix.dtype == dtype && dtype != DT_INT64 &&
           (has_blas_rows(matrix, columns) || has_blas_rows(dt_matrix_transposed(matrix), rows));
}

/* Copies along the matrix's shorter stride, except for integers, whose loops need dense rows. */
static dt_matrix pack(char *panel, dt_dtype dtype, dt_matrix from, int64_t rows, int64_t columns) {
    if (dtype != DT_INT64 && from.row_stride < from.column_stride) {
        dt_matrix flipped = dt_matrix_transposed(from);
        /* NOLINTNEXTLINE(readability-suspicious-call-argument) */
        return dt_matrix_transposed(pack_rows(panel, dtype, flipped, columns, rows));
    }
    return pack_rows(panel, dtype, from, rows, columns);
}

static void add_integers(dt_matrix out, dt_matrix a, dt_matrix b, int m, int n, int k) {
    for (int row = 0; row < m; row++) {
        uint64_t *sums = (uint64_t *)dt_matrix_from(out, row, 0).data;
        const uint64_t *factors = (const uint64_t *)dt_matrix_from(a, row, 0).data;
        for (int i = 0; i < k; i++) {
            const uint64_t *line = (const uint64_t *)dt_matrix_from(b, i, 0).data;
            uint64_t factor = factors[i];
            for (int j = 0; j < n; j++) {
                sums[j] += factor * line[j];
            }
        }
    }
}

static void add_by_blas(dt_matrix out, dt_matrix a, dt_matrix b, int m, int n, int k) {
    static const float one[2] = {1, 0};
    enum CBLAS_TRANSPOSE a_order = has_blas_rows(a, k) ? CblasNoTrans : CblasTrans;
    enum CBLAS_TRANSPOSE b_order = has_blas_rows(b, n) ? CblasNoTrans : CblasTrans;
    int a_step = (int)(a_order == CblasNoTrans ? a.row_stride : a.column_stride);
    int b_step = (int)(b_order == CblasNoTrans ? b.row_stride : b.column_stride);
    int out_step = m == 1 ? n : (int)out.row_stride;
    if (out.dtype == DT_FLOAT32) {
        cblas_sgemm(CblasRowMajor, a_order, b_order, m, n, k, 1, (const float *)a.data, a_step,
                    (const float *)b.data, b_step, 1, (float *)out.data, out_step);
    } else if (out.dtype == DT_FLOAT64) {
        cblas_dgemm(CblasRowMajor, a_order, b_order, m, n, k, 1, (const double *)a.data, a_step,
                    (const double *)b.data, b_step, 1, (double *)out.data, out_step);
    } else {
        cblas_cgemm(CblasRowMajor, a_order, b_order, m, n, k, one, a.data, a_step, b.data, b_step,
                    one, out.data, out_step);
    }
}

static void add_blocks(dt_matrix out, dt_matrix a, dt_matrix b, int64_t m, int64_t n, int64_t k,
                       char *workspace) {
    bool a_suits = suits_blas(a, out.dtype, m, k);
    bool b_suits = suits_blas(b, out.dtype, k, n);
    int64_t most_depth = a_suits && b_suits ? LONGEST_CALL : DT_PANEL;
    int64_t most_width = b_suits ? LONGEST_CALL : DT_PANEL;
    for (int64_t i = 0; i < k; i += most_depth) {
        int depth = (int)dt_min(most_depth, k - i);
        dt_matrix left = dt_matrix_from(a, 0, i);
        if (!a_suits) {
            left = pack(workspace, out.dtype, left, m, depth);
        }
        for (int64_t j = 0; j < n; j += most_width) {
            int width = (int)dt_min(most_width, n - j);
            dt_matrix right = dt_matrix_from(b, i, j);
            if (!b_suits) {
                right = pack(workspace + DT_PANEL_BYTES, out.dtype, right, depth, width);
            }
            if (out.dtype == DT_INT64) {
                add_integers(dt_matrix_from(out, 0, j), left, right, (int)m, width, depth);
            } else {
                add_by_blas(dt_matrix_from(out, 0, j), left, right, (int)m, width, depth);
            }
        }
    }
}

static bool widens_to_float(dt_matrix matrix) {
    return dt_math_dtype(matrix.dtype) == DT_FLOAT32;
}

/* OpenBLAS would need a half type copied once more, so it has no depth at which it wins. */
bool dt_suits_float_kernel(dt_matrix a, dt_matrix b, int64_t m, int64_t k) {
    int64_t most_depth = a.dtype == DT_FLOAT32 ? STRIDED_DEPTH : 0;
    if (a.column_stride == 1) {
        most_depth = b.dtype == DT_FLOAT32 ? FLOAT_KERNEL_DEPTH : INT64_MAX;
    }
    return dt_cpu_kernels.float_product && widens_to_float(a) && widens_to_float(b) &&
           (b.column_stride == 1 || b.row_stride == 1) && k > 0 && k <= most_depth &&
           !dt_has_few_rows(b, m, k);
}

void dt_cpu_product(dt_matrix out, dt_matrix addend, dt_matrix a, dt_matrix b, int64_t m, int64_t n,
                    int64_t k, char *workspace) {
    bool by_float_kernel = dt_suits_float_kernel(a, b, m, k);
    bool reads_addend = by_float_kernel && addend.dtype == DT_FLOAT32 && addend.column_stride == 1;
    if (addend.data && addend.data != out.data && !reads_addend) {
        dt_matrix_copy(out, addend, m, n);
        addend = out;
    }
    if (by_float_kernel) {
        dt_cpu_kernels.float_product(&(dt_float_product){out, addend, a, b, m, n, k}, workspace);
        return;
    }
    if (!addend.data) {
        dt_matrix_copy(out, (dt_matrix){(char *)&(dt_element){0}, out.dtype, 0, 0}, m, n);
    }
    if (k == 0) {
        return;
    }
    if (dt_has_few_rows(b, m, k)) {
        add_few_rows(out, a, b, m, n, k, workspace);
        return;
    }
    /* Rows of out that are too far apart for OpenBLAS go one at a time. */
    int64_t height = out.row_stride > INT_MAX ? 1 : m;
    for (int64_t row = 0; row < m; row += height) {
        add_blocks(dt_matrix_from(out, row, 0), dt_matrix_from(a, row, 0), b, height, n, k,
                   workspace);
    }
}
