/* Softmax, normalization and rotation of one row, in float32 and float64. */
#include "device/cpu/kernels/vector.h"

/* Sums run in the lanes for this many elements, and then join a float64 total. */
enum {
    SUM_BLOCK = 256
};

/* exp(x) for x <= 0 or NaN. Terms too small to be normal numbers become 0: masks make them common,
 * and they are slow to compute and to use.
 *
 * With x = n log(2) + r, it is 2^n times a Taylor series in r. Adding `rounder` leaves n, plus the
 * bias of an exponent, in a float's lowest bits. log(2) has two parts, so that n times the first is
 * exact. */
INLINE floats decay_floats(floats x) {
    static const float series[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const float rounder = 0x1.8p23F + 127;
    floats_mask tiny = x < -87.0F;
    floats rounded = dt_multiply_add_floats(x, splat_floats((float)M_LOG2E), splat_floats(rounder));
    floats n = rounded - rounder;
    floats r = dt_multiply_add_floats(n, splat_floats(-0x1.62ep-1F), x);
    r = dt_multiply_add_floats(n, splat_floats((float)(0x1.62ep-1 - M_LN2)), r);
    floats sum = splat_floats(1.0F / 5040);
    UNROLL for (int i = 0; i < DT_COUNT(series); i++) {
        sum = dt_multiply_add_floats(sum, r, splat_floats(series[i]));
    }
    typedef uint32_t bits __attribute__((vector_size(VECTOR_BYTES)));
    floats power = (floats)(((bits)rounded << 23) & ~(bits)tiny);
    return (floats)((floats_mask)sum & ~tiny) * power;
}

INLINE doubles decay_doubles(doubles x) {
    const doubles zero = {0};
    doubles_mask tiny = x < -708.0;
    return select_doubles(tiny, zero, dt_exp_doubles(select_doubles(tiny, zero, x)));
}

#define SCALAR float
#define VECTOR floats
#ifdef INTRINSIC
#define LARGER INTRINSIC(max_ps)
#endif
#include "device/cpu/kernels/rows.inc"

#define SCALAR double
#define VECTOR doubles
#include "device/cpu/kernels/rows.inc"

void INSTALL(rows)(dt_kernels *kernels) {
    kernels->softmax[DT_FLOAT32] = softmax_floats;
    kernels->softmax[DT_FLOAT64] = softmax_doubles;
    kernels->normalize[DT_FLOAT32] = normalize_floats;
    kernels->normalize[DT_FLOAT64] = normalize_doubles;
    kernels->normalize_backward[DT_FLOAT32] = normalize_backward_floats;
    kernels->normalize_backward[DT_FLOAT64] = normalize_backward_doubles;
    kernels->rotate[DT_FLOAT32] = rotate_floats;
    kernels->rotate[DT_FLOAT64] = rotate_doubles;
}
