/* Philox4x32-10, and normal values from its words by the Box-Muller transform. */
#include "device/cpu/kernels/vector.h"
#include "device/patterns.h"

#include <Random123/philox.h>

static void philox_by_block(uint32_t *words, uint64_t seed, uint64_t offset, uint64_t first,
                            int64_t count) {
    philox4x32_key_t key = {{(uint32_t)seed, (uint32_t)(seed >> 32)}};
    for (int64_t i = 0; i < count; i++) {
        uint64_t block = first + (uint64_t)i;
        philox4x32_ctr_t counter = {
            {(uint32_t)offset, (uint32_t)(offset >> 32), (uint32_t)block, (uint32_t)(block >> 32)}};
        memcpy(words + 4 * i, philox4x32(counter, key).v, 4 * sizeof *words);
    }
}

#ifdef INTRINSIC
/* Each lane works on one block, and holds a word in its low half. The high halves are ignored. */
typedef uint64_t lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef long long intrinsic_lanes __attribute__((vector_size(VECTOR_BYTES)));

enum {
    ROUNDS = 10,
    GROUPS = 2, /* vectors in flight, to cover the latency of multiplying */
    BATCH = GROUPS * LANES_doubles
};

INLINE lanes multiply_low(lanes a, uint32_t b) {
    return (lanes)INTRINSIC(mul_epu32)((intrinsic_lanes)a, (intrinsic_lanes)((lanes){0} + b));
}

static void philox_by_vector(uint32_t *words, uint64_t seed, uint64_t offset, uint64_t first,
                             int64_t count) {
    const lanes zero = {0};
    lanes keys[ROUNDS][2];
    for (uint32_t round = 0; round < ROUNDS; round++) {
        keys[round][0] = zero + ((uint32_t)seed + round * PHILOX_W32_0);
        keys[round][1] = zero + ((uint32_t)(seed >> 32) + round * PHILOX_W32_1);
    }
    /* Blocks are dealt to lanes so that interleaving the results puts them in order. */
    lanes order = zero;
    for (int lane = 0; lane < LANES_doubles; lane++) {
        order[lane] = (uint64_t)(lane / 2 + lane % 2 * (LANES_doubles / 2));
    }
    int64_t i = 0;
    for (; i + BATCH <= count; i += BATCH) {
        lanes w[GROUPS][4];
        UNROLL for (int64_t g = 0; g < GROUPS; g++) {
            w[g][0] = zero + offset;
            w[g][1] = w[g][0] >> 32;
            w[g][2] = order + (first + (uint64_t)(i + g * LANES_doubles));
            w[g][3] = w[g][2] >> 32;
        }
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            UNROLL for (int g = 0; g < GROUPS; g++) {
                lanes low = multiply_low(w[g][0], PHILOX_M4x32_0);
                lanes high = multiply_low(w[g][2], PHILOX_M4x32_1);
                w[g][0] = (high >> 32) ^ w[g][1] ^ keys[round][0];
                w[g][1] = high;
                w[g][2] = (low >> 32) ^ w[g][3] ^ keys[round][1];
                w[g][3] = low;
            }
        }
        UNROLL for (int64_t g = 0; g < GROUPS; g++) {
            intrinsic_lanes front = (intrinsic_lanes)((w[g][0] & UINT32_MAX) | w[g][1] << 32);
            intrinsic_lanes back = (intrinsic_lanes)((w[g][2] & UINT32_MAX) | w[g][3] << 32);
            intrinsic_lanes early = INTRINSIC(unpacklo_epi64)(front, back);
            intrinsic_lanes late = INTRINSIC(unpackhi_epi64)(front, back);
            uint32_t *to = words + 4 * (i + g * LANES_doubles);
            memcpy(to, &early, sizeof early);
            memcpy(to + LANES_floats, &late, sizeof late);
        }
    }
    philox_by_block(words + 4 * i, seed, offset, first + (uint64_t)i, count - i);
}
#else
#define philox_by_vector philox_by_block
#endif

INLINE float unit_floats(const uint32_t *words, int64_t draw) {
    return dt_float_unit(words[draw]);
}

INLINE double unit_doubles(const uint32_t *words, int64_t draw) {
    return dt_double_unit(dt_wide_draw(words[2 * draw], words[2 * draw + 1]));
}

enum {
    PAIRS = 128
};

/* Draws u and v in [0, 1) give r cos(2 pi v) and r sin(2 pi v), with r = sqrt(-2 log(1 - u)). */
#define NORMAL(V, S)                                                                      \
    static void normal_##V(void *out, const uint32_t *words, int64_t count, double mean,  \
                           double deviation) {                                            \
        for (int64_t start = 0; start < count; start += 2 * (int64_t)PAIRS) {             \
            int64_t pairs = dt_min(PAIRS, (count - start) / 2);                           \
            S even[PAIRS];                                                                \
            S odd[PAIRS];                                                                 \
            for (int64_t i = 0; i < pairs; i++) {                                         \
                even[i] = unit_##V(words, start + 2 * i);                                 \
                odd[i] = unit_##V(words, start + 2 * i + 1);                              \
            }                                                                             \
            for (int64_t i = 0; i < pairs; i += LANES_##V) {                              \
                V u = load_some_##V(even + i, pairs - i, 0);                              \
                V angle = load_some_##V(odd + i, pairs - i, 0) * (S)(2 * M_PI);           \
                V radius = dt_sqrt_##V(-2 * dt_log_##V(1 - u));                           \
                store_##V(even + i, radius * dt_cos_##V(angle) * (S)deviation + (S)mean); \
                store_##V(odd + i, radius * dt_sin_##V(angle) * (S)deviation + (S)mean);  \
            }                                                                             \
            INDEPENDENT for (int64_t i = 0; i < pairs; i++) {                             \
                ((S *)out)[start + 2 * i] = even[i];                                      \
                ((S *)out)[start + 2 * i + 1] = odd[i];                                   \
            }                                                                             \
        }                                                                                 \
    }

NORMAL(floats, float)
NORMAL(doubles, double)

void INSTALL(random)(dt_kernels *kernels) {
    kernels->philox = philox_by_vector;
    kernels->normal[DT_FLOAT32] = normal_floats;
    kernels->normal[DT_FLOAT64] = normal_doubles;
}
