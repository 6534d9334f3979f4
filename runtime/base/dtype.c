/* Element types, the rules that promote them, and single values of any type. */
#include "base/dtype.h"

#include <math.h>

#include "base/half.h"

const dt_dtype_traits dt_dtypes[DT_DTYPE_COUNT] = {
    [DT_BOOL] = {"bool", 1, DT_KIND_BOOL},
    [DT_UINT8] = {"uint8", 1, DT_KIND_INTEGER},
    [DT_INT8] = {"int8", 1, DT_KIND_INTEGER},
    [DT_INT16] = {"int16", 2, DT_KIND_INTEGER},
    [DT_INT32] = {"int32", 4, DT_KIND_INTEGER},
    [DT_INT64] = {"int64", 8, DT_KIND_INTEGER},
    [DT_FLOAT16] = {"float16", 2, DT_KIND_FLOAT},
    [DT_BFLOAT16] = {"bfloat16", 2, DT_KIND_FLOAT},
    [DT_FLOAT32] = {"float32", 4, DT_KIND_FLOAT},
    [DT_FLOAT64] = {"float64", 8, DT_KIND_FLOAT},
    [DT_COMPLEX64] = {"complex64", 8, DT_KIND_COMPLEX},
};

typedef union typed_element {
    dt_element element;
    uint8_t uint8;
    int8_t int8;
    int16_t int16;
    int32_t int32;
    int64_t int64;
    uint16_t half;
    float float32[2];
    double float64;
} typed_element;

dt_status dt_check_dtype(dt_dtype dtype) {
    return dtype >= 0 && dtype < DT_DTYPE_COUNT ? DT_OK : dt_invalid("%d is not a dtype", dtype);
}

dt_dtype dt_promote(dt_dtype a, dt_dtype b) {
    dt_dtype low = a < b ? a : b;
    dt_dtype high = a < b ? b : a;
    if (low == DT_UINT8 && high == DT_INT8) {
        return DT_INT16;
    }
    if (low == DT_FLOAT16 && high == DT_BFLOAT16) {
        return DT_FLOAT32;
    }
    return high;
}

const char *dt_reduction_name(dt_reduction reduction) {
    static const char *const names[DT_REDUCTION_COUNT] = {"sum", "avg", "max", "min", "product"};
    return names[reduction];
}

dt_element dt_scalar_pack(dt_scalar scalar, dt_dtype dtype) {
    bool whole = scalar.kind <= DT_KIND_INTEGER;
    int64_t integer = whole ? scalar.integer : dt_truncate(scalar.real);
    float single = whole && integer ? (float)scalar.integer : (float)scalar.real;
    typed_element typed = {.int64 = 0};
    switch (dtype) {
    case DT_BOOL:
        typed.uint8 = whole ? integer != 0 : scalar.real != 0 || scalar.imag != 0;
        break;
    case DT_UINT8:
    case DT_INT8:
        typed.uint8 = (uint8_t)integer;
        break;
    case DT_INT16:
        typed.int16 = (int16_t)integer;
        break;
    case DT_INT32:
        typed.int32 = (int32_t)integer;
        break;
    case DT_INT64:
        typed.int64 = integer;
        break;
    case DT_FLOAT16:
        typed.half = dt_to_float16(single);
        break;
    case DT_BFLOAT16:
        typed.half = dt_to_bfloat16(single);
        break;
    case DT_FLOAT64:
        typed.float64 = dt_scalar_real(scalar);
        break;
    default:
        typed.float32[0] = single;
        typed.float32[1] = dtype == DT_COMPLEX64 ? (float)scalar.imag : 0;
    }
    return typed.element;
}

dt_scalar dt_scalar_unpack(const void *element, dt_dtype dtype) {
    typed_element typed = {.int64 = 0};
    memcpy(&typed, element, (size_t)dt_dtype_size(dtype));
    switch (dtype) {
    case DT_BOOL:
        return (dt_scalar){.kind = DT_KIND_BOOL, .integer = typed.uint8 != 0};
    case DT_UINT8:
        return dt_integer(typed.uint8);
    case DT_INT8:
        return dt_integer(typed.int8);
    case DT_INT16:
        return dt_integer(typed.int16);
    case DT_INT32:
        return dt_integer(typed.int32);
    case DT_INT64:
        return dt_integer(typed.int64);
    case DT_FLOAT16:
        return dt_real(dt_from_float16(typed.half));
    case DT_BFLOAT16:
        return dt_real(dt_from_bfloat16(typed.half));
    case DT_FLOAT32:
        return dt_real(typed.float32[0]);
    case DT_FLOAT64:
        return dt_real(typed.float64);
    default:
        return (dt_scalar){DT_KIND_COMPLEX, 0, typed.float32[0], typed.float32[1]};
    }
}

static int64_t largest_integer(dt_dtype dtype) {
    if (dtype == DT_BOOL || dtype == DT_UINT8) {
        return dtype == DT_BOOL ? 1 : UINT8_MAX;
    }
    return INT64_MAX >> (64 - 8 * dt_dtype_size(dtype));
}

static int64_t smallest_integer(dt_dtype dtype) {
    return dtype == DT_BOOL || dtype == DT_UINT8 ? 0 : -largest_integer(dtype) - 1;
}

dt_status dt_scalar_check(dt_scalar scalar, dt_dtype dtype) {
    if (scalar.imag != 0 && dtype != DT_COMPLEX64 && dtype != DT_BOOL) {
        return dt_invalid("a complex value does not fit %s", dt_dtype_name(dtype));
    }
    if (dt_dtype_kind(dtype) != DT_KIND_INTEGER) {
        return DT_OK;
    }
    bool whole = scalar.kind <= DT_KIND_INTEGER;
    int64_t value = whole ? scalar.integer : dt_truncate(scalar.real);
    bool exact = whole || (scalar.real >= -0x1p63 && scalar.real < 0x1p63);
    if (!exact || value < smallest_integer(dtype) || value > largest_integer(dtype)) {
        return dt_invalid("%.17g does not fit %s", dt_scalar_real(scalar), dt_dtype_name(dtype));
    }
    return DT_OK;
}

dt_scalar dt_identity(dt_reduction reduction, dt_dtype dtype) {
    bool whole = dt_dtype_kind(dtype) <= DT_KIND_INTEGER;
    switch (reduction) {
    case DT_MAX:
        return whole ? dt_integer(smallest_integer(dtype)) : dt_real(-INFINITY);
    case DT_MIN:
        return whole ? dt_integer(largest_integer(dtype)) : dt_real(INFINITY);
    case DT_PRODUCT:
        return dt_integer(1);
    default:
        return dtype == DT_COMPLEX64 ? (dt_scalar){DT_KIND_COMPLEX, 0, -0.0, -0.0} : dt_real(-0.0);
    }
}
