/* Integer helpers that every layer needs. */
#ifndef DT_BASE_NUMBERS_H
#define DT_BASE_NUMBERS_H

#include <stdint.h>

/* A helper that CUDA kernels may call too. */
#ifdef __CUDACC__
#define DT_EVERYWHERE static inline __host__ __device__
#else
#define DT_EVERYWHERE static inline
#endif

#define DT_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

DT_EVERYWHERE int64_t dt_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

DT_EVERYWHERE int64_t dt_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* For a >= 0 and b > 0. */
DT_EVERYWHERE int64_t dt_ceil_div(int64_t a, int64_t b) {
    return a / b + (a % b != 0);
}

static inline int64_t dt_product(int count, const int64_t *sizes) {
    int64_t product = 1;
    for (int i = 0; i < count; i++) {
        product *= sizes[i];
    }
    return product;
}

/* Row-major strides. An empty dim counts as 1, so that a zero stride always means a broadcast. */
static inline void dt_dense_strides(int ndim, const int64_t *shape, int64_t *stride) {
    int64_t step = 1;
    for (int d = ndim - 1; d >= 0; d--) {
        stride[d] = step;
        step *= dt_max(shape[d], 1);
    }
}

#endif
