/* Dtypes as C++ types: converting them, and reading and writing arrays whose dtype is known only at
 * run time. */
#ifndef DT_DEVICE_CUDA_KERNELS_ELEMENTS_CUH
#define DT_DEVICE_CUDA_KERNELS_ELEMENTS_CUH

#include "device/cuda/kernels/launch.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

/* nvcc expands the macros first, so the host compiler would see `a != a` for integers. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wtautological-compare"
#include "device/formulas.h"
#pragma GCC diagnostic pop

namespace dt {

/* A bool in memory, where any byte but 0 is true. */
struct boolean {
    uint8_t byte;
};
using float16 = __half;
using bfloat16 = __nv_bfloat16;

template <class A, class B> constexpr bool is = std::is_same_v<A, B>;
template <class T> constexpr bool is_half = is<T, float16> || is<T, bfloat16>;
template <class T> using math_of = std::conditional_t<is_half<T>, float, T>;

/* Hands a type to a generic lambda, which gets it back with TYPE_OF. */
template <class T> struct tag { using type = T; };
#define TYPE_OF(of) typename decltype(of)::type

#define EACH_FLOAT_TYPE(X)   \
    X(DT_FLOAT16, float16)   \
    X(DT_BFLOAT16, bfloat16) \
    X(DT_FLOAT32, float)     \
    X(DT_FLOAT64, double)
#define EACH_INTEGER_TYPE(X) \
    X(DT_UINT8, uint8_t)     \
    X(DT_INT8, int8_t)       \
    X(DT_INT16, int16_t)     \
    X(DT_INT32, int32_t)     \
    X(DT_INT64, int64_t)
#define EACH_TYPE(X) \
    X(DT_BOOL, boolean) EACH_INTEGER_TYPE(X) EACH_FLOAT_TYPE(X) X(DT_COMPLEX64, dt_complex)

#define TYPE_CASE(dtype, T) \
    case dtype:             \
        return use(tag<T>());

/* Sets of dtypes that a kernel may meet. Each `choose` calls `use` with the tag of one. */

struct any_dtype {
    template <class F> static DEVICE void choose(dt_dtype dtype, F use) {
        switch (dtype) { EACH_TYPE(TYPE_CASE) }
    }
};

struct any_float {
    template <class F> static DEVICE void choose(dt_dtype dtype, F use) {
        switch (dtype) { EACH_FLOAT_TYPE(TYPE_CASE) }
    }
};

struct any_integer {
    template <class F> static DEVICE void choose(dt_dtype dtype, F use) {
        switch (dtype) { EACH_INTEGER_TYPE(TYPE_CASE) }
    }
};

/* The same on the host, to choose a kernel. */
template <class F> dt_status with_float_type(dt_dtype dtype, F use) {
    switch (dtype) { EACH_FLOAT_TYPE(TYPE_CASE) }
    return dt_invalid("this CUDA kernel needs floats, but got %s", dt_dtype_name(dtype));
}

/* With the unsigned type of a size in bytes, to move elements without looking at them. */
template <class F> dt_status with_unit_type(int size, F use) {
    switch (size) {
        TYPE_CASE(1, uint8_t)
        TYPE_CASE(2, uint16_t)
        TYPE_CASE(4, uint32_t)
        TYPE_CASE(8, uint64_t)
    default:
        return use(tag<uint4>());
    }
}

/* With one of the four types that hold every value of the dtypes of their kind and width. */
template <class F> dt_status with_wide_type(dt_dtype dtype, F use) {
    switch (dt_math_dtype(dtype)) {
        TYPE_CASE(DT_FLOAT32, float)
        TYPE_CASE(DT_FLOAT64, double)
        TYPE_CASE(DT_COMPLEX64, dt_complex)
    default:
        return use(tag<int64_t>());
    }
}

/* An element of `size` bytes, as any such unit. */
inline uint4 repeated(dt_element value, int size) {
    uint4 unit;
    for (int i = 0; i < DT_VECTOR_BYTES; i += size) {
        memcpy((char *)&unit + i, value.bytes, size);
    }
    return unit;
}

template <class To, class From> DEVICE To bits_as(const From &from) {
    static_assert(sizeof(To) <= sizeof(From));
    To to;
    memcpy((void *)&to, &from, sizeof to);
    return to;
}

/* Agrees with dt_scalar_pack. */
template <class To, class From> DEVICE To convert(From x) {
    if constexpr (is<To, From>) {
        return x;
    } else if constexpr (is<From, boolean>) {
        return convert<To>(x.byte != 0);
    } else if constexpr (is<From, float16>) {
        return convert<To>(__half2float(x));
    } else if constexpr (is<From, bfloat16>) {
        return convert<To>(bits_as<float>((uint32_t)bits_as<uint16_t>(x) << 16));
    } else if constexpr (is<To, boolean>) {
        return {convert<bool>(x)};
    } else if constexpr (is<From, dt_complex>) {
        return is<To, bool> ? convert<To>(x.real != 0 || x.imag != 0) : convert<To>(x.real);
    } else if constexpr (is<To, bool>) {
        return x != 0;
    } else if constexpr (is<To, dt_complex>) {
        return {(float)x, 0};
    } else if constexpr (is<To, float16>) {
        return __float2half_rn((float)x);
    } else if constexpr (is<To, bfloat16>) {
        return __float2bfloat16_rn((float)x);
    } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
        return (To)dt_truncate(x);
    } else {
        return (To)x;
    }
}

/* Reads `count` elements, which is 1 to N, that lie `step` bytes apart. The rest repeat the first:
 * with no branch between the loads, all are in flight together. */
template <class Set = any_dtype, class M, int N>
DEVICE void load_some(M (&values)[N], const char *from, dt_dtype dtype, int64_t step, int count) {
    const char *address[N];
    UNROLLED for (int i = 0; i < N; i++) {
        address[i] = i == 0 || i >= count ? from : from + i * step;
        values[i] = M();
    }
    Set::choose(dtype, [&](auto type) {
        UNROLLED for (int i = 0; i < N; i++) {
            values[i] = convert<M>(*(const TYPE_OF(type) *)address[i]);
        }
    });
}

template <class Set = any_dtype, class M, int N>
DEVICE void store_some(char *to, dt_dtype dtype, int64_t step, int count, const M (&values)[N]) {
    Set::choose(dtype, [&](auto type) {
        using T = TYPE_OF(type);
        UNROLLED for (int i = 0; i < N; i++) {
            if (i == 0 || i < count) {
                *(T *)(to + i * step) = convert<T>(values[i]);
            }
        }
    });
}

template <class M, class Set = any_dtype> DEVICE M load_one(const char *from, dt_dtype dtype) {
    M values[1];
    load_some<Set>(values, from, dtype, 0, 1);
    return values[0];
}

template <class Set = any_dtype, class M> DEVICE void store_one(char *to, dt_dtype dtype, M value) {
    const M values[1] = {value};
    store_some<Set>(to, dtype, 0, 1, values);
}

DEVICE void sine_and_cosine(float angle, float *sine, float *cosine) {
    sincosf(angle, sine, cosine);
}

DEVICE void sine_and_cosine(double angle, double *sine, double *cosine) {
    sincos(angle, sine, cosine);
}

/* The formulas that join two terms of a reduction, for the wide types. */
#define JOIN_FOR(formula, name, T)          \
    DEVICE T formula(T a, T b) {            \
        return dt_##formula##_##name(a, b); \
    }
#define REAL_JOINS(name, T) \
    JOIN_FOR(add, name, T)  \
    JOIN_FOR(mul, name, T)  \
    JOIN_FOR(maximum, name, T) JOIN_FOR(minimum, name, T)
REAL_JOINS(int64, int64_t)
REAL_JOINS(float32, float)
REAL_JOINS(float64, double)
JOIN_FOR(add, complex64, dt_complex)
JOIN_FOR(mul, complex64, dt_complex)

/* Calls `use` with the function that joins two terms, so that its loops hold no branch. */
template <class M, class F> DEVICE void with_join(dt_reduction reduction, F use) {
    if (reduction == DT_SUM || reduction == DT_AVG) {
        use([](M a, M b) { return add(a, b); });
    } else if (reduction == DT_PRODUCT) {
        use([](M a, M b) { return mul(a, b); });
    } else if constexpr (!is<M, dt_complex>) {
        if (reduction == DT_MAX) {
            use([](M a, M b) { return maximum(a, b); });
        } else {
            use([](M a, M b) { return minimum(a, b); });
        }
    }
}

template <class M> DEVICE M join(dt_reduction reduction, M a, M b) {
    with_join<M>(reduction, [&](auto joined) { a = joined(a, b); });
    return a;
}

} // namespace dt

#endif
