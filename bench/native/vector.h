/* Copies and sums in the processor's widest vectors. Addresses and counts are whole vectors. */
#ifndef BENCH_VECTOR_H
#define BENCH_VECTOR_H

#include <stdbool.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define STORE_PAST_CACHE _mm512_stream_ps
#elif defined(__AVX__)
#include <immintrin.h>
#define LANES 8
#define STORE_PAST_CACHE _mm256_stream_ps
#else
#define LANES 4
#define STORE_PAST_CACHE store
#endif

typedef float Vector __attribute__((vector_size(LANES * sizeof(float)), may_alias));

static inline Vector load(const float *source) {
    return *(const Vector *)source;
}

static inline void store(float *target, Vector value) {
    *(Vector *)target = value;
}

static inline void copy_floats(float *target, const float *source, size_t count, bool past_cache) {
    if (!past_cache) {
        memcpy(target, source, count * sizeof(float));
        return;
    }
    for (size_t i = 0; i < count; i += LANES) {
        STORE_PAST_CACHE(target + i, load(source + i));
    }
}

static inline void add_floats(float *target, const float *a, const float *b, size_t count,
                              bool past_cache) {
    for (size_t i = 0; i < count; i += LANES) {
        if (past_cache) {
            STORE_PAST_CACHE(target + i, load(a + i) + load(b + i));
        } else {
            store(target + i, load(a + i) + load(b + i));
        }
    }
}

#endif
