/* Element types, the rules that promote them, and single values of any type. */
#ifndef DT_BASE_DTYPE_H
#define DT_BASE_DTYPE_H

#include <stdbool.h>

#include "base/numbers.h"
#include "base/status.h"

enum {
    DT_DTYPE_COUNT = DT_COMPLEX64 + 1,
    DT_REDUCTION_COUNT = DT_PRODUCT + 1
};

/* In the order of promotion. */
typedef enum dt_kind {
    DT_KIND_BOOL,
    DT_KIND_INTEGER,
    DT_KIND_FLOAT,
    DT_KIND_COMPLEX,
    DT_KIND_NONE /* of an argument that is left out */
} dt_kind;

typedef struct dt_dtype_traits {
    const char *name;
    int size;
    dt_kind kind;
} dt_dtype_traits;

extern const dt_dtype_traits dt_dtypes[DT_DTYPE_COUNT];

static inline const char *dt_dtype_name(dt_dtype dtype) {
    return dt_dtypes[dtype].name;
}

static inline int dt_dtype_size(dt_dtype dtype) {
    return dt_dtypes[dtype].size;
}

static inline dt_kind dt_dtype_kind(dt_dtype dtype) {
    return dt_dtypes[dtype].kind;
}

static inline bool dt_is_half(dt_dtype dtype) {
    return dtype == DT_FLOAT16 || dtype == DT_BFLOAT16;
}

/* The type that arithmetic on `dtype` runs in: float32 for the half types, otherwise itself. */
static inline dt_dtype dt_math_dtype(dt_dtype dtype) {
    return dt_is_half(dtype) ? DT_FLOAT32 : dtype;
}

dt_status dt_check_dtype(dt_dtype dtype);

/* The type of a result made from the two, as in PyTorch. */
dt_dtype dt_promote(dt_dtype a, dt_dtype b);

const char *dt_reduction_name(dt_reduction reduction);

/* A number on the host. Bools and integers use `integer`; the other kinds `real` and `imag`.
 * An integer zero keeps its sign in `real`, since Lua cannot tell -0.0 from a whole number. */
typedef struct dt_scalar {
    int64_t
        kind; /* a dt_kind; this wide so that there is no padding, since graphs compare the bytes */
    int64_t integer;
    double real;
    double imag;
} dt_scalar;

static inline dt_scalar dt_integer(int64_t value) {
    dt_scalar scalar = {DT_KIND_INTEGER, value, 0, 0};
    return scalar;
}

static inline dt_scalar dt_real(double value) {
    dt_scalar scalar = {DT_KIND_FLOAT, 0, value, 0};
    return scalar;
}

static inline double dt_scalar_real(dt_scalar scalar) {
    return scalar.kind <= DT_KIND_INTEGER && scalar.integer ? (double)scalar.integer : scalar.real;
}

/* Truncates, with one answer on every machine: NaN gives 0, and what does not fit saturates. */
DT_EVERYWHERE int64_t dt_truncate(double value) {
    if (value >= 0x1p63) {
        return INT64_MAX;
    }
    if (value <= -0x1p63) {
        return INT64_MIN;
    }
    return value == value ? (int64_t)value : 0;
}

/* One element of any dtype. */
typedef union dt_element {
    int64_t aligned;
    unsigned char bytes[8];
} dt_element;

/* Converts as a cast does: floats reach integer types through dt_truncate, integers wrap, complex
 * values lose their imaginary part, and whatever is not zero is true. */
dt_element dt_scalar_pack(dt_scalar scalar, dt_dtype dtype);
dt_scalar dt_scalar_unpack(const void *element, dt_dtype dtype);

/* Refuses a value that an integer or real dtype cannot hold, such as 300 or NaN for uint8. */
dt_status dt_scalar_check(dt_scalar scalar, dt_dtype dtype);

/* The value that leaves any other unchanged. For a float sum it is -0, since -0 + 0 is not -0. */
dt_scalar dt_identity(dt_reduction reduction, dt_dtype dtype);

#endif
