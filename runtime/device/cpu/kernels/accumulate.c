/* Several cheap float32 formulas in a row, on an accumulator that stays in the processor's
 * registers. A loop for each would be bound by its stores to the cache, and ten of those take
 * longer than memory does. These give the bits that formulas.h does. */
#include "device/cpu/kernels/vector.h"
#include "device/cpu/move.h"

enum {
    VECTORS = DT_ACCUMULATOR_LENGTH / LANES_floats < 8 ? DT_ACCUMULATOR_LENGTH / LANES_floats : 8,
    LENGTH = VECTORS * LANES_floats
};

INLINE floats maximum(floats a, floats b) {
    return select_floats((a > b) | (a != a), a, b); /* NOLINT(misc-redundant-expression) */
}

INLINE floats minimum(floats a, floats b) {
    return select_floats((a < b) | (a != a), a, b); /* NOLINT(misc-redundant-expression) */
}

INLINE floats round_to_bfloat16(floats a) {
    typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
    words bits = (words)a;
    floats rounded = (floats)(bits + 0x7fffU + (bits >> 16 & 1U));
    floats_mask is_nan = a != a; /* NOLINT(misc-redundant-expression) */
    return (floats)((words)select_floats(is_nan, (floats)(bits | 0x400000U), rounded) &
                    0xffff0000U);
}

#define EACH_VECTOR(statement)                     \
    UNROLL for (int64_t v = 0; v < VECTORS; v++) { \
        statement;                                 \
    }

/* Each operation ends with a jump of its own to the next, which the processor predicts best. */
#define A sums[v]
#define NEXT goto *labels[(++step)->operation];
/* clang-format off */
#define ALONE(name, value) \
    name:                  \
        EACH_VECTOR(A = (value)) NEXT
#define WITH_OPERAND(name, value)                                                \
    name:                                                                        \
        other = (const float *)values[step->other] + i;                          \
        EACH_VECTOR(B = load_floats(other + v * LANES_floats); A = (value)) NEXT \
    name##_constant:                                                             \
        B = splat_floats(*(const float *)values[step->other]);                   \
        EACH_VECTOR(A = (value)) NEXT
/* clang-format on */
#define LABEL(name) &&name,
#define LABELS(name) &&name, &&name##_constant,

static void accumulate(const dt_accumulation *given, int64_t count) {
    static const void *const labels[] = {DT_ACCUMULATOR_OPERATIONS(LABELS, LABEL)};
    const dt_accumulation work = *given; /* which the stores cannot change */
    const void *const *values = work.values;
    for (int64_t i = 0; i < count; i += LENGTH) {
        const dt_accumulator_step *step = work.steps;
        const float *other;
        floats sums[VECTORS];
        floats B;
        EACH_VECTOR(A = load_floats(work.first + i + v * LANES_floats))
        for (int n = 0; n < work.fetched_count; n++) {
            const char *ahead = (const char *)(work.fetched[n] + i * sizeof(float));
            UNROLL for (size_t line = 0; line < sizeof sums; line += DT_CACHE_LINE) {
                __builtin_prefetch(ahead + line);
            }
        }
        goto *labels[step->operation];
        /* clang-format off */
        WITH_OPERAND(add, A + B)
        WITH_OPERAND(sub, A - B)
        WITH_OPERAND(sub_from, B - A)
        WITH_OPERAND(mul, A * B)
        WITH_OPERAND(div, A / B)
        WITH_OPERAND(div_into, B / A)
        WITH_OPERAND(maximum, maximum(A, B))
        WITH_OPERAND(minimum, minimum(A, B))
        ALONE(square, A * A)
        ALONE(neg, -A)
        ALONE(abs, (floats)((floats_mask)A & INT32_MAX))
        ALONE(relu, (floats)((floats_mask)A & ~(A <= 0)))
        ALONE(sqrt, dt_sqrt_floats(A))
        ALONE(round, round_to_bfloat16(A))
        /* clang-format on */
    store:;
        float *out = work.out + i;
        if (work.streams) {
            EACH_VECTOR(stream_floats(out + v * LANES_floats, A))
        } else {
            EACH_VECTOR(store_floats(out + v * LANES_floats, A))
        }
    }
}

void INSTALL(accumulate)(dt_kernels *kernels) {
    kernels->accumulate = accumulate;
}
