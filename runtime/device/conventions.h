/* Small decisions that every device must make alike. */
#ifndef DT_DEVICE_CONVENTIONS_H
#define DT_DEVICE_CONVENTIONS_H

#include <math.h>

#include "device/device.h"

/* An immediate input of `map`, converted to the math dtype. */
static inline dt_scalar dt_immediate_value(const dt_array *input, dt_dtype math) {
    dt_element converted = dt_scalar_pack(dt_scalar_unpack(input->data, input->dtype), math);
    return dt_scalar_unpack(&converted, math);
}

/* As in PyTorch, two immediate exponents mean a square (`mul` by itself) and a square root. */
static inline dt_formula dt_power_formula(dt_scalar exponent) {
    if (dt_scalar_real(exponent) == 2 && exponent.imag == 0) {
        return DT_FORMULA_mul;
    }
    bool root = exponent.kind == DT_KIND_FLOAT && exponent.real == 0.5;
    return root ? DT_FORMULA_sqrt : DT_FORMULA_pow;
}

/* Whether a second input of 0 is an error. */
static inline bool dt_divides_integers(dt_formula formula, dt_dtype math) {
    return (formula == DT_FORMULA_remainder || formula == DT_FORMULA_quotient) &&
           dt_dtype_kind(math) <= DT_KIND_INTEGER;
}

/* The formula that joins two terms of a reduction. */
static inline dt_formula dt_reduction_formula(dt_reduction reduction) {
    switch (reduction) {
    case DT_MAX:
        return DT_FORMULA_maximum;
    case DT_MIN:
        return DT_FORMULA_minimum;
    case DT_PRODUCT:
        return DT_FORMULA_mul;
    default:
        return DT_FORMULA_add;
    }
}

static inline dt_status dt_undefined_reduction(dt_reduction reduction, dt_dtype dtype) {
    return dt_invalid("%s is not defined for %s", dt_reduction_name(reduction),
                      dt_dtype_name(dtype));
}

static inline dt_status dt_check_reduction(dt_reduction reduction, dt_dtype dtype) {
    bool ordered = reduction == DT_MAX || reduction == DT_MIN;
    return ordered && dtype == DT_COMPLEX64 ? dt_undefined_reduction(reduction, dtype)
                                            : (dt_status)DT_OK;
}

/* What `reduce` gives for no terms. */
static inline dt_element dt_empty_reduction(dt_reduction reduction, int64_t divisor,
                                            dt_dtype dtype) {
    bool sum = reduction == DT_SUM || reduction == DT_AVG;
    return dt_scalar_pack(sum ? dt_real(0.0 / (double)divisor) : dt_identity(reduction, dtype),
                          dtype);
}

/* `sort` compares unsigned keys. This one is a float64's, given its bits. */
DT_EVERYWHERE uint64_t dt_float_key(uint64_t bits) {
    const uint64_t sign = (uint64_t)1 << 63;
    const uint64_t infinity = (uint64_t)0x7ff << 52;
    uint64_t size = bits & ~sign;
    if (size > infinity) {
        return UINT64_MAX;
    }
    return bits & sign ? sign - size : sign + size;
}

DT_EVERYWHERE uint64_t dt_integer_key(uint64_t bits) {
    return bits ^ (uint64_t)1 << 63;
}

/* The angle by which `rotate` turns a pair for each position. */
DT_EVERYWHERE double dt_turn_frequency(double theta, int64_t pair, int64_t pairs) {
    return 1 / pow(theta, (double)pair / (double)pairs);
}

/* An RMS norm that is given no eps takes the machine epsilon of its math dtype. */
static inline double dt_norm_eps(dt_scalar given, dt_dtype dtype) {
    return given.kind != DT_KIND_NONE ? dt_scalar_real(given)
           : dtype == DT_FLOAT64      ? 0x1p-52
                                      : 0x1p-23;
}

#endif
