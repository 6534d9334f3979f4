/* Products with few rows. These are limited by reading b, so they read it once, where it lies and
 * in its own dtype.
 *
 * They follow LINES streams, each through its own part of b. The processor prefetches long, far
 * apart streams best: neighbouring lines were a third slower, and prefetch instructions hurt. */
#include "device/cpu/kernels/vector.h"

enum {
    LINES = 4,
    MOST_ROWS = 3 /* of a, at a time: MOST_ROWS * LINES sums fill the registers */
};

#define NAME float32
#define STORED float
#define SCALAR float
#define VECTOR floats
#define LOAD load_floats
#define WIDEN(x) (x)
#include "device/cpu/kernels/few_rows.inc"

#define NAME float64
#define STORED double
#define SCALAR double
#define VECTOR doubles
#define LOAD load_doubles
#define WIDEN(x) (x)
#include "device/cpu/kernels/few_rows.inc"

#define NAME float16
#define STORED uint16_t
#define SCALAR float
#define VECTOR floats
#define LOAD load_float16
#define WIDEN dt_from_float16
#include "device/cpu/kernels/few_rows.inc"

#define NAME bfloat16
#define STORED uint16_t
#define SCALAR float
#define VECTOR floats
#define LOAD load_bfloat16
#define WIDEN dt_from_bfloat16
#include "device/cpu/kernels/few_rows.inc"

void INSTALL(few_rows)(dt_kernels *kernels) {
    kernels->dense_columns[DT_FLOAT32] = dense_columns_float32;
    kernels->dense_columns[DT_FLOAT64] = dense_columns_float64;
    kernels->dense_columns[DT_FLOAT16] = dense_columns_float16;
    kernels->dense_columns[DT_BFLOAT16] = dense_columns_bfloat16;
    kernels->dense_rows[DT_FLOAT32] = dense_rows_float32;
    kernels->dense_rows[DT_FLOAT64] = dense_rows_float64;
    kernels->dense_rows[DT_FLOAT16] = dense_rows_float16;
    kernels->dense_rows[DT_BFLOAT16] = dense_rows_bfloat16;
}
