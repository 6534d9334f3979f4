/* The vectors of the instruction set being compiled for, and the functions on them. */
#ifndef DT_DEVICE_CPU_KERNELS_VECTOR_H
#define DT_DEVICE_CPU_KERNELS_VECTOR_H

#include "base/half.h"
#include "base/numbers.h"
#include "device/cpu/kernels.h"
#include "device/formulas.h"

#ifndef DT_ISA
#define DT_ISA portable
#endif

#define JOIN_NOW(a, b) a##_##b
#define JOIN(a, b) JOIN_NOW(a, b)
#define INSTALL(file) JOIN(dt_install_##file, DT_ISA)
#define INLINE static inline __attribute__((always_inline, unused))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(times) PRAGMA(GCC unroll times)
#define UNROLL UNROLL_BY(16)

/* Promises that the next loop's iterations do not depend on each other. */
#ifdef __clang__
#define INDEPENDENT
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#if defined(__AVX512F__)
#include <immintrin.h>
#define VECTOR_BYTES 64
#define INTRINSIC(name) _mm512_##name
#define MVEC_floats "_ZGVeN16"
#define MVEC_doubles "_ZGVeN8"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define VECTOR_BYTES 32
#define INTRINSIC(name) _mm256_##name
#define MVEC_floats "_ZGVdN8"
#define MVEC_doubles "_ZGVdN4"
#else
#ifdef __SSE2__
#include <emmintrin.h>
#endif
#define VECTOR_BYTES 16
#endif

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef double doubles __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t floats_mask __attribute__((vector_size(VECTOR_BYTES)));
typedef int64_t doubles_mask __attribute__((vector_size(VECTOR_BYTES)));

enum {
    LANES_floats = VECTOR_BYTES / 4,
    LANES_doubles = VECTOR_BYTES / 8
};

/* Loads and stores of the first count < LANES elements. A call of memcpy would do, but a loop that
 * might make one keeps its vectors in memory. `suffix` is that of the intrinsics for V. */
#if VECTOR_BYTES == 64
#define FIRST_LANES(count) ((1U << dt_max(count, 0)) - 1)
#define LOAD_FIRST(V, suffix, from, count, rest) \
    _mm512_mask_loadu_##suffix(rest, FIRST_LANES(count), from)
#define STORE_FIRST(V, suffix, to, count, vector) \
    _mm512_mask_storeu_##suffix(to, FIRST_LANES(count), vector)
#elif VECTOR_BYTES == 32
#define FIRST_floats(count) ((floats_mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)(count))
#define FIRST_doubles(count) ((doubles_mask){0, 1, 2, 3} < (count))
#define LOAD_FIRST(V, suffix, from, count, rest) \
    select_##V(FIRST_##V(count), _mm256_maskload_##suffix(from, (__m256i)FIRST_##V(count)), rest)
#define STORE_FIRST(V, suffix, to, count, vector) \
    _mm256_maskstore_##suffix(to, (__m256i)FIRST_##V(count), vector)
#else
#define LOAD_FIRST(V, suffix, from, count, rest) \
    *(V *)memcpy((V[]){rest}, from, (size_t)dt_max(count, 0) * sizeof *(from))
#define STORE_FIRST(V, suffix, to, count, vector) \
    memcpy(to, (V[]){vector}, (size_t)dt_max(count, 0) * sizeof *(to))
#endif

/* V is a vector of the scalar type S. The "some" forms move at most `count` elements. */
#define VECTOR_BASICS(V, S, suffix)                                    \
    INLINE V splat_##V(S value) {                                      \
        return value - (V){0};                                         \
    }                                                                  \
    INLINE V load_##V(const S *from) {                                 \
        V vector;                                                      \
        memcpy(&vector, from, sizeof vector);                          \
        return vector;                                                 \
    }                                                                  \
    INLINE void store_##V(S to[], V vector) {                          \
        memcpy(to, &vector, sizeof vector);                            \
    }                                                                  \
    INLINE V select_##V(V##_mask mask, V yes, V no) {                  \
        return (V)((mask & (V##_mask)yes) | (~mask & (V##_mask)no));   \
    }                                                                  \
    INLINE V load_some_##V(const S *from, int64_t count, S padding) {  \
        if (count >= LANES_##V) {                                      \
            return load_##V(from);                                     \
        }                                                              \
        return LOAD_FIRST(V, suffix, from, count, splat_##V(padding)); \
    }                                                                  \
    INLINE void store_some_##V(S to[], int64_t count, V vector) {      \
        if (count >= LANES_##V) {                                      \
            store_##V(to, vector);                                     \
        } else {                                                       \
            STORE_FIRST(V, suffix, to, count, vector);                 \
        }                                                              \
    }                                                                  \
    INLINE S total_##V(V vector) {                                     \
        typedef S part __attribute__((vector_size(16)));               \
        part parts[VECTOR_BYTES / 16];                                 \
        memcpy(parts, &vector, sizeof parts);                          \
        UNROLL for (int i = 1; i < VECTOR_BYTES / 16; i++) {           \
            parts[0] += parts[i];                                      \
        }                                                              \
        S sum = parts[0][0];                                           \
        UNROLL for (int i = 1; i < (int)(16 / sizeof(S)); i++) {       \
            sum += parts[0][i];                                        \
        }                                                              \
        return sum;                                                    \
    }

VECTOR_BASICS(floats, float, ps)
VECTOR_BASICS(doubles, double, pd)

/* Stores at an aligned address, past the caches if the processor can. */
INLINE void stream_floats(float *to, floats vector) {
#ifdef INTRINSIC
    INTRINSIC(stream_ps)(to, vector);
#elif defined(__SSE2__)
    _mm_stream_ps(to, vector);
#else
    store_floats(to, vector);
#endif
}

/* A formula applied to one lane after another. */
#define BY_LANE(formula, V, name)               \
    INLINE V dt_##formula##_##V(V a) {          \
        for (int i = 0; i < LANES_##V; i++) {   \
            a[i] = dt_##formula##_##name(a[i]); \
        }                                       \
        return a;                               \
    }

#define BY_LANE_BINARY(formula, V, name)              \
    INLINE V dt_##formula##_##V(V a, V b) {           \
        for (int i = 0; i < LANES_##V; i++) {         \
            a[i] = dt_##formula##_##name(a[i], b[i]); \
        }                                             \
        return a;                                     \
    }

#ifdef __GLIBC__
#if defined(INTRINSIC) && __GLIBC_PREREQ(2, 35)
#define HAVE_MVEC
#endif
#endif

/* libmvec's functions are reached by their names in the x86-64 vector ABI. */
#ifdef HAVE_MVEC
#define LIBRARY_UNARY(formula, V, name, f) \
    V dt_##formula##_##V(V a) __asm__(MVEC_##V "v_" #formula f);
#define LIBRARY_BINARY(formula, V, name, f) \
    V dt_##formula##_##V(V a, V b) __asm__(MVEC_##V "vv_" #formula f);
#else
#define LIBRARY_UNARY(formula, V, name, f) BY_LANE(formula, V, name)
#define LIBRARY_BINARY(formula, V, name, f) BY_LANE_BINARY(formula, V, name)
#endif

#ifdef INTRINSIC
DT_UNARY(sqrt, floats, floats, INTRINSIC(sqrt_ps)(a))
DT_UNARY(sqrt, doubles, doubles, INTRINSIC(sqrt_pd)(a))
DT_TERNARY(multiply_add, floats, floats, INTRINSIC(fmadd_ps)(a, b, c))
DT_TERNARY(multiply_add, doubles, doubles, INTRINSIC(fmadd_pd)(a, b, c))
#else
BY_LANE(sqrt, floats, float32)
BY_LANE(sqrt, doubles, float64)
DT_TERNARY(multiply_add, floats, floats, (a * b) + c)
DT_TERNARY(multiply_add, doubles, doubles, (a * b) + c)
#endif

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

/* NaN may give either bound. */
INLINE floats confine_floats(floats a, float least, float most) {
#ifdef INTRINSIC
    return INTRINSIC(min_ps)(INTRINSIC(max_ps)(a, splat_floats(least)), splat_floats(most));
#else
    return select_floats(a < most, select_floats(a > least, a, splat_floats(least)),
                         splat_floats(most));
#endif
}

/* The normal distribution, for gelu. A fitted ratio of polynomials is within 2e-7 of it, at half
 * the cost of libmvec's erf, which looks up tables. At 8 the ratio is well past 0 or 1. */
DT_UNARY(bell, floats, floats, decay_floats(-0.5F * a * a))

INLINE floats dt_normal_cdf_floats(floats a) {
    static const float above[] = {2.27499921e-08F, 6.35208607e-06F, 0.000168819286F,
                                  0.00467722211F,  0.0338520072F,   0.398942232F};
    static const float below[] = {1.19751985e-06F, 7.36455113e-05F, 0.00188440876F,
                                  0.028645508F,    0.251520336F,    1};
    a = confine_floats(a, -8, 8);
    floats numerator = splat_floats(above[0]);
    floats denominator = splat_floats(below[0]);
    UNROLL for (int i = 1; i < DT_COUNT(above); i++) {
        numerator = dt_multiply_add_floats(numerator, a * a, splat_floats(above[i]));
        denominator = dt_multiply_add_floats(denominator, a * a, splat_floats(below[i]));
    }
    floats share = dt_multiply_add_floats(a, numerator / denominator, splat_floats(0.5F));
    return confine_floats(share, 0, 1);
}

#define VECTOR_MATH(V, name, f)       \
    LIBRARY_UNARY(exp, V, name, f)    \
    LIBRARY_UNARY(log, V, name, f)    \
    LIBRARY_UNARY(sin, V, name, f)    \
    LIBRARY_UNARY(cos, V, name, f)    \
    LIBRARY_UNARY(tanh, V, name, f)   \
    LIBRARY_UNARY(erf, V, name, f)    \
    LIBRARY_UNARY(erfc, V, name, f)   \
    LIBRARY_UNARY(expm1, V, name, f)  \
    LIBRARY_UNARY(log1p, V, name, f)  \
    LIBRARY_UNARY(log2, V, name, f)   \
    LIBRARY_UNARY(log10, V, name, f)  \
    LIBRARY_BINARY(pow, V, name, f)   \
    LIBRARY_BINARY(atan2, V, name, f) \
    BY_LANE(lgamma, V, name)          \
    BY_LANE_BINARY(copysign, V, name)

VECTOR_MATH(floats, float32, "f")
VECTOR_MATH(doubles, float64, "")
DT_NORMAL_FORMULAS(doubles, doubles, double)
DT_COMPOSITE_FORMULAS(floats, floats, float)
DT_COMPOSITE_FORMULAS(doubles, doubles, double)

/* As many floats as there are doubles in a vector. */
typedef float narrow_floats __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE doubles load_widened(const float *from) {
    narrow_floats narrow;
    memcpy(&narrow, from, sizeof narrow);
#ifdef INTRINSIC
    return INTRINSIC(cvtps_pd)(narrow); /* GCC would convert it in two halves */
#else
    return __builtin_convertvector(narrow, doubles);
#endif
}

INLINE void store_narrowed(float *to, doubles vector) {
    narrow_floats narrow = __builtin_convertvector(vector, narrow_floats);
    memcpy(to, &narrow, sizeof narrow);
}

#ifdef INTRINSIC
#if VECTOR_BYTES == 64
typedef __m256i halves;
#else
typedef __m128i halves;
#endif

INLINE halves load_halves(const uint16_t *from) {
    halves vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE floats load_float16(const uint16_t *from) {
    return INTRINSIC(cvtph_ps)(load_halves(from));
}

INLINE floats load_bfloat16(const uint16_t *from) {
    return (floats)INTRINSIC(slli_epi32)(INTRINSIC(cvtepu16_epi32)(load_halves(from)), 16);
}

INLINE void store_float16(uint16_t *to, floats vector) {
    halves rounded = INTRINSIC(cvtps_ph)(vector, _MM_FROUND_TO_NEAREST_INT);
    memcpy(to, &rounded, sizeof rounded);
}
#else
INLINE floats load_float16(const uint16_t *from) {
    return (floats){dt_from_float16(from[0]), dt_from_float16(from[1]), dt_from_float16(from[2]),
                    dt_from_float16(from[3])};
}

INLINE floats load_bfloat16(const uint16_t *from) {
    return (floats){dt_from_bfloat16(from[0]), dt_from_bfloat16(from[1]), dt_from_bfloat16(from[2]),
                    dt_from_bfloat16(from[3])};
}

INLINE void store_float16(uint16_t *to, floats vector) {
    for (int i = 0; i < LANES_floats; i++) {
        to[i] = dt_to_float16(vector[i]);
    }
}
#endif

#endif
