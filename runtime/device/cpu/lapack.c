/* Calling LAPACK on each matrix of a batch. A matrix runs on one thread, so that its rounding does
 * not depend on how many there are. */
#include "device/cpu/lapack.h"

#include <cblas.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "device/cpu/threads.h"

/* OpenBLAS has no header for these. Fortran takes the length of each text after the arguments. */
typedef void getrf(const int *m, const int *n, void *a, const int *lda, int *pivots, int *info);
typedef void potrf(const char *uplo, const int *n, void *a, const int *lda, int *info, size_t);
typedef void geqrf(const int *m, const int *n, void *a, const int *lda, void *tau, void *work,
                   const int *lwork, int *info);
typedef void orgqr(const int *m, const int *n, const int *k, void *a, const int *lda,
                   const void *tau, void *work, const int *lwork, int *info);
typedef void syevd(const char *job, const char *uplo, const int *n, void *a, const int *lda,
                   void *w, void *work, const int *lwork, int *iwork, const int *liwork, int *info,
                   size_t, size_t);
typedef void gesdd(const char *job, const int *m, const int *n, void *a, const int *lda, void *s,
                   void *u, const int *ldu, void *vt, const int *ldvt, void *work, const int *lwork,
                   int *iwork, int *info, size_t);
getrf sgetrf_, dgetrf_;
potrf spotrf_, dpotrf_;
geqrf sgeqrf_, dgeqrf_;
orgqr sorgqr_, dorgqr_;
syevd ssyevd_, dsyevd_;
gesdd sgesdd_, dgesdd_;

#define LAPACK(name, matrix) ((matrix).wide ? d##name##_ : s##name##_)

/* ---- Matrices ---- */

typedef struct matrix {
    char *data;
    int rows;
    int columns;
    bool wide; /* float64 */
} matrix;

static int64_t batch_size(const dt_array *array) {
    return dt_product(array->ndim - 2, array->shape);
}

static matrix matrix_at(const dt_array *array, int64_t index) {
    int64_t offset = 0;
    for (int d = array->ndim - 3; d >= 0; d--) {
        offset += index % array->shape[d] * array->stride[d];
        index /= array->shape[d];
    }
    return (matrix){(char *)array->data + offset * dt_dtype_size(array->dtype),
                    (int)array->shape[array->ndim - 2], (int)array->shape[array->ndim - 1],
                    array->dtype == DT_FLOAT64};
}

static double get(matrix a, int64_t row, int64_t column) {
    int64_t at = column * a.rows + row;
    return a.wide ? ((double *)a.data)[at] : ((float *)a.data)[at];
}

static void set(matrix a, int64_t row, int64_t column, double value) {
    int64_t at = column * a.rows + row;
    if (a.wide) {
        ((double *)a.data)[at] = value;
    } else {
        ((float *)a.data)[at] = (float)value;
    }
}

static int64_t element_count(matrix a) {
    return (int64_t)a.rows * a.columns;
}

static int diagonal_length(matrix a) {
    return (int)dt_min(a.rows, a.columns);
}

/* As many columns as both have. They have equally many rows. */
static void copy_columns(matrix to, matrix from) {
    memcpy(to.data, from.data,
           (size_t)dt_min(element_count(to), element_count(from)) * (to.wide ? 8 : 4));
}

static void add_to_diagonal(matrix a, double value) {
    for (int i = 0; i < diagonal_length(a); i++) {
        set(a, i, i, get(a, i, i) + value);
    }
}

static bool is_finite(matrix a) {
    bool finite = true;
    for (int64_t i = 0; finite && i < element_count(a); i++) {
        finite = isfinite(get(a, i, 0));
    }
    return finite;
}

static void fill(matrix a, double value) {
    for (int64_t i = 0; i < element_count(a); i++) {
        set(a, i, 0, value);
    }
}

/* ---- Signs ----
 * LAPACK's sign for a vector can change with the last bit of the matrix, and so with the layout in
 * which that was summed. We make the vector's largest entry positive. */

/* A column of a matrix, or a row. */
typedef struct vector {
    matrix of;
    int64_t first;
    int64_t step;
    int length;
} vector;

static vector column_of(matrix a, int column) {
    return (vector){a, (int64_t)column * a.rows, 1, a.rows};
}

static vector row_of(matrix a, int row) {
    return (vector){a, row, a.rows, a.columns};
}

static double entry(vector v, int i) {
    return get(v.of, v.first + i * v.step, 0);
}

/* Entries are often equal in size, so the first that is nearly the largest decides. */
static bool has_wrong_sign(vector v) {
    double largest = 0;
    for (int i = 0; i < v.length; i++) {
        largest = fmax(largest, fabs(entry(v, i)));
    }
    int i = 0;
    while (fabs(entry(v, i)) < 0.99 * largest) {
        i++;
    }
    return entry(v, i) < 0;
}

static void negate_if(bool wanted, vector v) {
    for (int i = 0; wanted && i < v.length; i++) {
        set(v.of, v.first + i * v.step, 0, -entry(v, i));
    }
}

/* A right singular vector follows its left one, unless it has none, or its value is only rounding.
 */
static void choose_singular_signs(matrix u, matrix values, matrix vh) {
    double noise = 8 * (u.wide ? DBL_EPSILON : FLT_EPSILON) * get(values, 0, 0);
    for (int i = 0; i < u.columns || i < vh.rows; i++) {
        bool wrong = i < u.columns && has_wrong_sign(column_of(u, i));
        bool paired = i < values.rows && get(values, i, 0) > noise;
        negate_if(wrong, column_of(u, i));
        negate_if(paired ? wrong : i < vh.rows && has_wrong_sign(row_of(vh, i)), row_of(vh, i));
    }
}

/* ---- Decompositions. Each gives LAPACK's info. ---- */

typedef struct decomposition {
    dt_routine routine;
    const char *triangle;
    matrix left, values, right, a;
    char *reals; /* the workspaces */
    int *integers;
    int real_count;
    int integer_count;
} decomposition;

static int lu(const decomposition *p) {
    matrix a = p->left;
    int info;
    copy_columns(a, p->a);
    LAPACK(getrf, a)(&a.rows, &a.columns, a.data, &a.rows, p->integers, &info);
    for (int i = 0; i < diagonal_length(a); i++) {
        set(p->values, i, 0, p->integers[i]);
    }
    return info;
}

static int cholesky(const decomposition *p) {
    matrix a = p->left;
    int info;
    copy_columns(a, p->a);
    LAPACK(potrf, a)(p->triangle, &a.rows, a.data, &a.rows, &info, 1);
    return info;
}

/* The values get the factors of the reflections. */
static int qr(const decomposition *p) {
    matrix a = p->a;
    matrix q = p->left;
    char *tau = p->values.data;
    int k = diagonal_length(a);
    int info;
    LAPACK(geqrf, a)(&a.rows, &a.columns, a.data, &a.rows, tau, p->reals, &p->real_count, &info);
    for (int column = 0; column < a.columns; column++) {
        for (int row = 0; row <= column && row < k; row++) {
            set(p->right, row, column, get(a, row, column));
        }
    }
    copy_columns(q, a);
    LAPACK(orgqr, a)
    (&q.rows, &q.columns, &k, q.data, &q.rows, tau, p->reals, &p->real_count, &info);
    return info;
}

static int eigh(const decomposition *p) {
    matrix a = p->a;
    bool vectors = p->routine == DT_ROUTINE_EIGH;
    int info;
    LAPACK(syevd, a)
    (vectors ? "V" : "N", p->triangle, &a.rows, a.data, &a.rows, p->values.data, p->reals,
     &p->real_count, p->integers, &p->integer_count, &info, 1, 1);
    if (vectors) {
        for (int i = 0; i < a.columns; i++) {
            negate_if(has_wrong_sign(column_of(a, i)), column_of(a, i));
        }
        copy_columns(p->left, a);
    }
    return info;
}

static int svd(const decomposition *p) {
    matrix a = p->a;
    const char *job = p->routine == DT_ROUTINE_SVD          ? "S"
                      : p->routine == DT_ROUTINE_SVD_VALUES ? "N"
                                                            : "A";
    int info;
    LAPACK(gesdd, a)
    (job, &a.rows, &a.columns, a.data, &a.rows, p->values.data, p->left.data, &p->left.rows,
     p->right.data, &p->right.rows, p->reals, &p->real_count, p->integers, &info, 1);
    if (p->routine != DT_ROUTINE_SVD_VALUES) {
        choose_singular_signs(p->left, p->values, p->right);
    }
    return info;
}

/* a = scale * a * b, by way of `spare`. */
static void multiply_into(matrix a, matrix b, double scale, matrix spare) {
    int n = a.rows;
    cblas_dgemm(CblasColMajor, CblasNoTrans, CblasNoTrans, n, n, n, scale, (double *)a.data, n,
                (double *)b.data, n, 0, (double *)spare.data, n);
    copy_columns(a, spare);
}

/* exp(a) is exp(a / 2^s) squared s times. With a norm below 1, the series' terms past the 18th are
 * below the rounding. */
static int exponential(const decomposition *p) {
    matrix a = p->a;
    matrix spare = {p->reals, a.rows, a.rows, true};
    double norm = 0;
    for (int64_t column = 0; column < a.columns; column++) {
        norm = fmax(norm, cblas_dasum(a.rows, (double *)a.data + column * a.rows, 1));
    }
    int squarings = norm < 1 ? 0 : (int)dt_min(ilogb(norm), 1040) + 1;
    add_to_diagonal(p->left, 1);
    for (int term = 18; term > 0; term--) {
        multiply_into(p->left, a, ldexp(1.0 / term, -squarings), spare);
        add_to_diagonal(p->left, 1);
    }
    for (int i = 0; i < squarings; i++) {
        multiply_into(p->left, p->left, 1, spare);
    }
    return 0;
}

/* `squares` is how many k x k matrices of workspace it needs. */
static const struct {
    int (*run)(const decomposition *p);
    int squares;
    bool needs_finite;
} routines[] = {
    [DT_ROUTINE_LU] = {lu, 0, false},         [DT_ROUTINE_CHOLESKY] = {cholesky, 0, true},
    [DT_ROUTINE_QR] = {qr, 0, false},         [DT_ROUTINE_COMPLETE_QR] = {qr, 0, false},
    [DT_ROUTINE_EIGH] = {eigh, 2, true},      [DT_ROUTINE_EIGH_VALUES] = {eigh, 0, true},
    [DT_ROUTINE_SVD] = {svd, 4, true},        [DT_ROUTINE_COMPLETE_SVD] = {svd, 4, true},
    [DT_ROUTINE_SVD_VALUES] = {svd, 0, true}, [DT_ROUTINE_EXP] = {exponential, 1, true}};

static int decompose(const decomposition *p) {
    if (element_count(p->a) == 0) { /* only a complete factor can have elements */
        add_to_diagonal(p->left, 1);
        add_to_diagonal(p->right, 1);
        return 0;
    }
    if (routines[p->routine].needs_finite && !is_finite(p->a)) {
        fill(p->left, NAN);
        fill(p->values, NAN);
        fill(p->right, NAN);
        return -1;
    }
    return routines[p->routine].run(p);
}

typedef struct decompositions {
    decomposition common; /* with the workspaces of thread 0 */
    const dt_array *arrays;
    int64_t workspace_bytes; /* of one thread */
} decompositions;

static void decompose_some(const void *context, int thread, int64_t begin, int64_t end) {
    const decompositions *batch = context;
    decomposition p = batch->common;
    p.reals += thread * batch->workspace_bytes;
    p.integers = (int *)(p.reals + p.real_count * dt_dtype_size(batch->arrays->dtype));
    for (int64_t i = begin; i < end; i++) {
        p.left = matrix_at(&batch->arrays[0], i);
        p.values = matrix_at(&batch->arrays[1], i);
        p.right = matrix_at(&batch->arrays[2], i);
        p.a = matrix_at(&batch->arrays[4], i);
        set(matrix_at(&batch->arrays[3], i), 0, 0, decompose(&p));
    }
}

dt_status dt_lapack_decompose(dt_routine routine, bool upper, const dt_array arrays[5]) {
    matrix a = matrix_at(&arrays[4], 0);
    int64_t k = diagonal_length(a);
    /* The least that LAPACK documents, with room for its blocks of up to 64 columns. */
    int64_t reals = routines[routine].squares * k * k + 256 * k + dt_max(a.rows, a.columns) + 4160;
    int64_t integers = 8 * k + 3;
    if (reals > INT_MAX) {
        return dt_invalid("a matrix of %d x %d is too large for LAPACK, which counts in 32 bits",
                          a.rows, a.columns);
    }
    int64_t bytes = reals * dt_dtype_size(arrays->dtype) + integers * (int64_t)sizeof(int);
    decompositions batch = {
        {routine, upper ? "U" : "L", .real_count = (int)reals, .integer_count = (int)integers},
        arrays,
        bytes + (64 - bytes % 64)};
    int64_t count = batch_size(arrays);
    int64_t cost = element_count(a) * (k + 16) + 1024;
    size_t total = (size_t)(dt_cpu_threads_for(count, cost) * batch.workspace_bytes);
    DT_TRY(dt_cpu_device.allocate(total, (void **)&batch.common.reals));
    dt_cpu_parallel(decompose_some, &batch, count, cost);
    dt_cpu_device.release(batch.common.reals, total);
    return DT_OK;
}

/* ---- Triangular solves ---- */

static void swap_rows(matrix x, matrix pivots, bool undo) {
    int count = (int)dt_min(pivots.rows, x.rows);
    for (int column = 0; column < x.columns; column++) {
        for (int i = 0; i < count; i++) {
            int row = undo ? count - 1 - i : i;
            double pivot = get(pivots, row, 0);
            int other = pivot >= 1 && pivot <= x.rows ? (int)pivot - 1 : row;
            double value = get(x, row, column);
            set(x, row, column, get(x, other, column));
            set(x, other, column, value);
        }
    }
}

static void solve_triangular(matrix x, matrix triangle, dt_substitution how) {
    enum CBLAS_UPLO part = how.upper ? CblasUpper : CblasLower;
    enum CBLAS_DIAG diagonal = how.unit ? CblasUnit : CblasNonUnit;
    if (x.wide) {
        cblas_dtrsm(CblasColMajor, CblasLeft, part, CblasNoTrans, diagonal, x.rows, x.columns, 1,
                    (double *)triangle.data, x.rows, (double *)x.data, x.rows);
    } else {
        cblas_strsm(CblasColMajor, CblasLeft, part, CblasNoTrans, diagonal, x.rows, x.columns, 1,
                    (float *)triangle.data, x.rows, (float *)x.data, x.rows);
    }
}

typedef struct substitutions {
    dt_substitution how;
    const dt_array *arrays;
} substitutions;

static void substitute_some(const void *context, int thread, int64_t begin, int64_t end) {
    const substitutions *batch = context;
    const dt_array *arrays = batch->arrays;
    (void)thread;
    for (int64_t i = begin; i < end; i++) {
        matrix x = matrix_at(&arrays[0], i);
        copy_columns(x, matrix_at(&arrays[1], i));
        if (arrays[3].data) {
            swap_rows(x, matrix_at(&arrays[3], i), batch->how.undo);
        }
        if (arrays[2].data) {
            solve_triangular(x, matrix_at(&arrays[2], i), batch->how);
        }
    }
}

dt_status dt_lapack_substitute(dt_substitution how, const dt_array arrays[4]) {
    matrix x = matrix_at(arrays, 0);
    dt_cpu_parallel(substitute_some, &(substitutions){how, arrays}, batch_size(arrays),
                    element_count(x) * (x.rows / 4 + 8) + 1024);
    return DT_OK;
}
