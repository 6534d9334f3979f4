/* Batches of matrix decompositions and triangular solves, by the LAPACK that OpenBLAS includes.
 *
 * The arrays are on the host, have one dtype (float32 or float64), and have the same batch dims.
 * Each matrix is dense and column-major, and starts at a multiple of 64 bytes, since the rounding
 * may depend on that. A vector is a matrix of one column. The results start as zeros. */
#ifndef DT_DEVICE_CPU_LAPACK_H
#define DT_DEVICE_CPU_LAPACK_H

#include "device/device.h"

/* What each makes of an m x n matrix, with k = min(m, n). "Complete" factors are square.
 *
 *                left              values             right
 *   LU           L and U in one    pivots, from 1
 *   CHOLESKY     L, or U
 *   QR           Q                                    R
 *   EIGH         the vectors       ascending
 *   SVD          U                 descending         the transpose of V
 *   EXP          the exponential */
typedef enum dt_routine {
    DT_ROUTINE_LU,
    DT_ROUTINE_CHOLESKY,
    DT_ROUTINE_QR,
    DT_ROUTINE_COMPLETE_QR,
    DT_ROUTINE_EIGH,
    DT_ROUTINE_EIGH_VALUES,
    DT_ROUTINE_SVD,
    DT_ROUTINE_COMPLETE_SVD,
    DT_ROUTINE_SVD_VALUES,
    DT_ROUTINE_EXP /* float64 only */
} dt_routine;

/* `arrays` are left, values, right, info, and the matrix, which is overwritten. Info is LAPACK's.
 * Except in LU and QR, a matrix that is not finite gives NaN, and an info of -1. `upper` says which
 * triangle of a symmetric matrix counts; the other must be zeros. */
dt_status dt_lapack_decompose(dt_routine routine, bool upper, const dt_array arrays[5]);

typedef struct dt_substitution {
    bool upper;
    bool unit; /* the diagonal is taken as ones */
    bool undo; /* the swaps go from last to first */
} dt_substitution;

/* `arrays` are x, b, a triangle and pivots. It swaps b's rows as the pivots say, and solves
 * triangle * x = b. Either step is left out if its array has no data. A pivot that names no row
 * swaps nothing. */
dt_status dt_lapack_substitute(dt_substitution how, const dt_array arrays[4]);

#endif
