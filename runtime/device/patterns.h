/* The values of a dt_pattern, written once for every device. docs/cpu.md defines the random
 * streams. The header is valid as C, as C++ and as CUDA, and must be built without fused
 * multiply-adds. */
#ifndef DT_DEVICE_PATTERNS_H
#define DT_DEVICE_PATTERNS_H

#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "device/device.h"

/* A pattern, with all that is the same for every element worked out. */
typedef struct dt_pattern_plan {
    dt_pattern_kind kind;
    bool whole;    /* whether the values are made as int64, from `whole_a` and `whole_b` */
    int unit_bits; /* that a uniform draw takes from a 32-bit word */
    int64_t total; /* elements in the whole tensor */
    uint64_t seed, offset;
    uint64_t whole_a, whole_b;
    double a, b, base;
    double unit;                /* 2^-unit_bits */
    double start, span, factor; /* a uniform value is (start + span * u) * factor */
    double lowest, highest;     /* the dtype's values at the two ends of [a, b) */
} dt_pattern_plan;

DT_EVERYWHERE int64_t dt_whole_step(const dt_pattern_plan *plan, int64_t index) {
    return (int64_t)(plan->whole_a + (uint64_t)index * plan->whole_b);
}

DT_EVERYWHERE double dt_evenly_spaced(double a, double b, int64_t total, int64_t index) {
    int64_t last = total - 1;
    if (index == 0 || index >= last) {
        return index == 0 ? a : b;
    }
    double span = b - a;
    double step =
        fabs(span) == INFINITY ? b / (double)last - a / (double)last : span / (double)last;
    return index < total / 2 ? a + step * (double)index : b - step * (double)(last - index);
}

/* An element of an arange, a linspace or a logspace. */
DT_EVERYWHERE double dt_real_step(const dt_pattern_plan *plan, int64_t index) {
    if (plan->kind == DT_PATTERN_ARANGE) {
        return plan->a + (double)index * plan->b;
    }
    double value = dt_evenly_spaced(plan->a, plan->b, plan->total, index);
    return plan->kind == DT_PATTERN_LOGSPACE ? pow(plan->base, value) : value;
}

DT_EVERYWHERE uint64_t dt_wide_draw(uint32_t first_word, uint32_t second_word) {
    return (uint64_t)first_word << 32 | second_word;
}

/* Three ways from random bits to [0, 1). All are exact. */

DT_EVERYWHERE float dt_float_unit(uint32_t word) {
    return (float)(int32_t)(word >> 8) * 0x1p-24F;
}

DT_EVERYWHERE double dt_double_unit(uint64_t draw) {
    return (double)(int64_t)(draw >> 11) * 0x1p-53;
}

DT_EVERYWHERE double dt_narrow_unit(const dt_pattern_plan *plan, uint32_t word) {
    return (int32_t)(word >> (32 - plan->unit_bits)) * plan->unit;
}

DT_EVERYWHERE double dt_uniform_value(const dt_pattern_plan *plan, double unit) {
    double value = (plan->start + plan->span * unit) * plan->factor;
    value = value < plan->lowest ? plan->lowest : value;
    return value > plan->highest ? plan->highest : value;
}

DT_EVERYWHERE int64_t dt_integer_value(const dt_pattern_plan *plan, uint64_t draw) {
    uint64_t span = plan->whole_b - plan->whole_a;
    return (int64_t)(plan->whole_a + (uint64_t)((unsigned __int128)draw * span >> 64));
}

static inline double dt_rounded(double value, dt_dtype dtype) {
    dt_element element = dt_scalar_pack(dt_real(value), dtype);
    return dt_scalar_unpack(&element, dtype).real;
}

/* The next value of a float dtype below one of its values. */
static inline double dt_next_below(double value, dt_dtype dtype) {
    if (dtype == DT_FLOAT64) {
        return nextafter(value, -(double)INFINITY);
    }
    if (!dt_is_half(dtype)) {
        return nextafterf((float)value, -INFINITY);
    }
    uint16_t bits = 0;
    dt_element element = dt_scalar_pack(dt_real(value == 0 ? -0.0 : value), dtype);
    memcpy(&bits, &element, sizeof bits);
    bits = (uint16_t)(value > 0 ? bits - 1 : bits + 1);
    return dt_scalar_unpack(&bits, dtype).real;
}

static inline void dt_plan_uniform(dt_pattern_plan *plan, dt_dtype dtype) {
    plan->unit_bits = dtype == DT_FLOAT16 ? 11 : dtype == DT_BFLOAT16 ? 8 : 24;
    plan->unit = 1.0 / (1 << plan->unit_bits);
    /* A span too large for float64 is crossed in two halves. */
    plan->factor = fabs(plan->b - plan->a) == INFINITY ? 2 : 1;
    plan->start = plan->a / plan->factor;
    plan->span = plan->b / plan->factor - plan->start;
    double a = dt_rounded(plan->a, dtype);
    double b = dt_rounded(plan->b, dtype);
    plan->lowest = a < plan->a ? -dt_next_below(-a, dtype) : a;
    plan->highest = b < plan->b ? b : dt_next_below(b, dtype);
    if (plan->lowest > plan->highest) { /* the dtype has no value in [a, b) */
        plan->lowest = a;
        plan->highest = a;
    }
}

static inline dt_pattern_plan dt_plan_pattern(const dt_pattern *pattern, dt_dtype dtype,
                                              int64_t total) {
    bool whole_ends = pattern->a.kind <= DT_KIND_INTEGER && pattern->b.kind <= DT_KIND_INTEGER;
    dt_pattern_plan plan;
    memset(&plan, 0, sizeof plan);
    plan.kind = pattern->kind;
    plan.whole = plan.kind == DT_PATTERN_INTEGERS || (plan.kind == DT_PATTERN_ARANGE && whole_ends);
    plan.total = total;
    plan.seed = pattern->seed;
    plan.offset = pattern->offset;
    plan.whole_a = (uint64_t)dt_scalar_pack(pattern->a, DT_INT64).aligned;
    plan.whole_b = (uint64_t)dt_scalar_pack(pattern->b, DT_INT64).aligned;
    plan.a = dt_scalar_real(pattern->a);
    plan.b = dt_scalar_real(pattern->b);
    plan.base = pattern->base;
    if (plan.kind == DT_PATTERN_UNIFORM) {
        dt_plan_uniform(&plan, dtype);
    }
    return plan;
}

#endif
