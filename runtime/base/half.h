/* float16 and bfloat16 as bit patterns, converted with rounding to nearest, ties to even. */
#ifndef DT_BASE_HALF_H
#define DT_BASE_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t dt_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float dt_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float dt_from_bfloat16(uint16_t half) {
    return dt_bits_float((uint32_t)half << 16);
}

static inline uint16_t dt_to_bfloat16(float value) {
    uint32_t bits = dt_float_bits(value);
    uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
    return (uint16_t)((value != value ? bits | 0x400000U : rounded) >> 16);
}

static inline float dt_from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    uint32_t magnitude = (uint32_t)(half & 0x7fffU) << 13;
    if ((half & 0x7c00U) == 0x7c00U) {
        return dt_bits_float(sign | 0x7f800000U | magnitude);
    }
    /* The exponent biases differ by 112; multiplying also normalises subnormal values. */
    return dt_bits_float(sign | dt_float_bits(dt_bits_float(magnitude) * 0x1p112F));
}

static inline uint16_t dt_to_float16(float value) {
    uint32_t sign = (dt_float_bits(value) >> 16) & 0x8000U;
    uint32_t bits = dt_float_bits(value) & 0x7fffffffU;
    if (bits >= 0x47800000U) { /* 65536 and above, or NaN */
        return (uint16_t)(sign | (bits > 0x7f800000U ? 0x7e00U : 0x7c00U));
    }
    if (bits < 0x38800000U) {
        /* Subnormal. Floats near 0.5 are 2^-24 apart, as these are, so the addition rounds. */
        return (uint16_t)(sign | (dt_float_bits(dt_bits_float(bits) + 0.5F) - 0x3f000000U));
    }
    return (uint16_t)(sign | ((bits - (112U << 23) + 0xfffU + ((bits >> 13) & 1U)) >> 13));
}

#endif
