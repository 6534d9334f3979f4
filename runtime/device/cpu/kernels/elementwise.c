/* A loop for each formula and math dtype, and the folds that reductions are made of. */
#include "device/cpu/kernels/vector.h"
#include "device/cpu/move.h"

#define PICK_1(READ) READ(a)
#define PICK_2(READ) READ(a), READ(b)
#define PICK_3(READ) READ(a), READ(b), READ(c)
#define MAP_HEAD(formula, name)                                                                \
    static void map_##formula##_##name(void *out, const void *a, const void *b, const void *c, \
                                       int64_t count)

/* Exact formulas are left to the compiler: its vector and scalar code give the same values. */
#define READ_ELEMENT(input) ((const element *)(input))[i]
#define ELEMENT_LOOP(formula, name, T, PICK)                                 \
    MAP_HEAD(formula, name) {                                                \
        typedef T element;                                                   \
        (void)b, (void)c;                                                    \
        INDEPENDENT for (int64_t i = 0; i < count; i++) {                    \
            ((element *)out)[i] = dt_##formula##_##name(PICK(READ_ELEMENT)); \
        }                                                                    \
    }
#define ELEMENT_LOOP_1(formula, name, T, dtype) ELEMENT_LOOP(formula, name, T, PICK_1)
#define ELEMENT_LOOP_2(formula, name, T, dtype) ELEMENT_LOOP(formula, name, T, PICK_2)
#define ELEMENT_LOOP_3(formula, name, T, dtype) ELEMENT_LOOP(formula, name, T, PICK_3)

/* Approximate ones pad their tail to a whole vector, so that every element meets the same code. */
#define READ_floats(input) load_some_floats((const float *)(input) + i, count - i, 1)
#define READ_doubles(input) load_some_doubles((const double *)(input) + i, count - i, 1)
#define VECTOR_LOOP(formula, name, S, V, PICK)                                           \
    MAP_HEAD(formula, name) {                                                            \
        (void)b, (void)c;                                                                \
        for (int64_t i = 0; i < count; i += LANES_##V) {                                 \
            store_some_##V((S *)out + i, count - i, dt_##formula##_##V(PICK(READ_##V))); \
        }                                                                                \
    }

#define LOOPS_BOOL(formula, inputs) DT_EACH_BOOL(ELEMENT_LOOP_##inputs, formula)
#define LOOPS_INTEGER(formula, inputs) DT_EACH_INTEGER(ELEMENT_LOOP_##inputs, formula)
#define LOOPS_COMPLEX(formula, inputs) DT_EACH_COMPLEX(ELEMENT_LOOP_##inputs, formula)
#define LOOPS_REAL(formula, inputs) DT_EACH_REAL(ELEMENT_LOOP_##inputs, formula)
#define LOOPS_INEXACT(formula, inputs) DT_EACH_INEXACT(ELEMENT_LOOP_##inputs, formula)
#define LOOPS_ALL(formula, inputs) DT_EACH_ALL(ELEMENT_LOOP_##inputs, formula)
#define LOOPS_FLOAT(formula, inputs)                            \
    VECTOR_LOOP(formula, float32, float, floats, PICK_##inputs) \
    VECTOR_LOOP(formula, float64, double, doubles, PICK_##inputs)
#define LOOPS(formula, inputs, dtypes) LOOPS_##dtypes(formula, inputs)

DT_FORMULAS(LOOPS)

/* pow is exact for integers, but needs the vector library for floats. */
#define dt_vector_pow_floats dt_pow_floats
#define dt_vector_pow_doubles dt_pow_doubles
LOOPS_FLOAT(vector_pow, 2)

/* A fold keeps this many bytes of partial results, whatever the vector width. */
enum {
    FOLD_BYTES = 128,
    FEW_LANES = 4,         /* for terms that take fewer bytes than that */
    FETCH_DISTANCE = 8192, /* bytes */
    FOLD_STEPS = 16        /* terms that a lane of a long fold takes one after another */
};

#define FOLD_LANES(formula, name, lanes, more, count)              \
    UNROLL_BY(4) for (int j = 0; j < (count); j++) {               \
        (lanes)[j] = dt_##formula##_##name((lanes)[j], (more)[j]); \
    }
#define PAIR_LANES(formula, name, lanes, terms)                             \
    UNROLL_BY(4) for (int j = 0; j < WIDTH; j++) {                          \
        (lanes)[j] = dt_##formula##_##name((terms)[j], (terms)[WIDTH + j]); \
    }

/* `width` is a constant power of two, and at most `count`. The terms that do not fill a last round
 * join the lanes as these are halved. Added to the finished total, each would round at its size. */
#define FOLD_PAIRWISE(formula, name, T, width)                                       \
    {                                                                                \
        T lanes[width];                                                              \
        const T *next = (const T *)in + (width);                                     \
        memcpy(lanes, in, sizeof lanes);                                             \
        for (int64_t round = 1; round < count / (width); round++, next += (width)) { \
            FOLD_LANES(formula, name, lanes, next, width)                            \
        }                                                                            \
        UNROLL for (int half = (width) / 2; half > 0; half /= 2) {                   \
            FOLD_LANES(formula, name, lanes, lanes + half, half)                     \
            if (count & half) {                                                      \
                FOLD_LANES(formula, name, lanes, next, half)                         \
                next += half;                                                        \
            }                                                                        \
        }                                                                            \
        memcpy(out, lanes, sizeof(T));                                               \
    }

/* A running maximum seldom changes, so its branches are predicted; those of a pair are not. */
#define FOLD_IN_ORDER(formula, name, T, width)                                 \
    {                                                                          \
        const T *values = in;                                                  \
        T result = values[0];                                                  \
        int64_t i = 1;                                                         \
        if (count >= (width)) {                                                \
            T lanes[width];                                                    \
            memcpy(lanes, values, sizeof lanes);                               \
            for (i = (width); i + (width) <= count; i += (width)) {            \
                FOLD_LANES(formula, name, lanes, values + i, width)            \
            }                                                                  \
            FOLD_LANES(formula, name, lanes, lanes + (width) / 2, (width) / 2) \
            FOLD_LANES(formula, name, lanes, lanes + (width) / 4, (width) / 4) \
            result = lanes[0];                                                 \
            for (int j = 1; j < (width) / 4; j++) {                            \
                result = dt_##formula##_##name(result, lanes[j]);              \
            }                                                                  \
        }                                                                      \
        for (; i < count; i++) {                                               \
            result = dt_##formula##_##name(result, values[i]);                 \
        }                                                                      \
        memcpy(out, &result, sizeof result);                                   \
    }

/* Only a floating-point sum is more accurate pairwise. (gcc 12 miscompiles that of int8 in four
 * lanes.) */
#define SHORT_FOLD(formula, name, T, dtype)                                                  \
    static void short_fold_##formula##_##name(void *out, const void *in, int64_t count) {    \
        enum {                                                                               \
            WIDTH = FOLD_BYTES / sizeof(T)                                                   \
        };                                                                                   \
        bool is_float_sum = DT_FORMULA_##formula == DT_FORMULA_add && (dtype) >= DT_FLOAT32; \
        if (is_float_sum && count >= WIDTH) {                                                \
            FOLD_PAIRWISE(formula, name, T, WIDTH)                                           \
        } else if (is_float_sum && count >= FEW_LANES) {                                     \
            FOLD_PAIRWISE(formula, name, T, FEW_LANES)                                       \
        } else {                                                                             \
            FOLD_IN_ORDER(formula, name, T, WIDTH)                                           \
        }                                                                                    \
    }

/* A fold's chains of dependent steps fill the processor's queues, which leaves too few of its own
 * loads in flight: without this, a float max reads memory at half the speed of a sum. */
static inline void fetch_ahead(const void *at, size_t bytes) {
    UNROLL_BY(8) for (size_t i = 0; i < bytes; i += DT_CACHE_LINE) {
        __builtin_prefetch((const void *)((uintptr_t)at + FETCH_DISTANCE + i));
    }
}

/* Reads in the order of memory. Two streams that lie a few pages apart defeat some prefetchers. */
#define FOLD(formula, name, T, dtype)                                                     \
    static void fold_##formula##_##name(void *out, const void *in, int64_t count) {       \
        enum {                                                                            \
            WIDTH = 2 * FOLD_BYTES / sizeof(T),                                           \
            RUN = FOLD_STEPS * WIDTH                                                      \
        };                                                                                \
        const T *values = in;                                                             \
        if (count < RUN) {                                                                \
            short_fold_##formula##_##name(out, in, count);                                \
            return;                                                                       \
        }                                                                                 \
        T totals[WIDTH + 1];                                                              \
        int64_t whole = 0;                                                                \
        for (; whole + RUN <= count; whole += RUN) {                                      \
            const T *run = values + whole;                                                \
            T lanes[WIDTH];                                                               \
            fetch_ahead(run, 2 * sizeof lanes);                                           \
            PAIR_LANES(formula, name, lanes, run)                                         \
            for (int i = 2 * WIDTH; i < RUN; i += WIDTH) {                                \
                fetch_ahead(run + i, sizeof lanes);                                       \
                FOLD_LANES(formula, name, lanes, run + i, WIDTH)                          \
            }                                                                             \
            if (whole > 0) {                                                              \
                FOLD_LANES(formula, name, lanes, totals, WIDTH)                           \
            }                                                                             \
            memcpy(totals, lanes, sizeof lanes);                                          \
        }                                                                                 \
        if (count > whole) {                                                              \
            short_fold_##formula##_##name(totals + WIDTH, values + whole, count - whole); \
        }                                                                                 \
        short_fold_##formula##_##name(out, totals, WIDTH + (count > whole));              \
    }

#define EACH_FOLD(X)    \
    DT_EACH_ALL(X, add) \
    DT_EACH_ALL(X, mul) \
    DT_EACH_REAL(X, maximum) DT_EACH_REAL(X, minimum)

EACH_FOLD(SHORT_FOLD)
EACH_FOLD(FOLD)

static void average(float *out, const float *const *terms, int term_count, int64_t count,
                    int64_t divisor) {
    bool has_exact_inverse = (divisor & (divisor - 1)) == 0;
    double inverse = 1 / (double)divisor;
    for (int64_t i = 0; i < count; i += LANES_doubles) {
        doubles sum = load_widened(terms[0] + i);
        for (int term = 1; term < term_count; term++) {
            sum += load_widened(terms[term] + i);
        }
        store_narrowed(out + i, has_exact_inverse ? sum * inverse : sum / (double)divisor);
    }
}

#define SET_MAP(formula, name, T, dtype) \
    kernels->map[DT_FORMULA_##formula][dtype] = map_##formula##_##name;
#define SET_MAPS(formula, inputs, dtypes) DT_EACH_##dtypes(SET_MAP, formula)
#define SET_FOLD(formula, name, T, dtype) \
    kernels->fold[DT_FORMULA_##formula][dtype] = fold_##formula##_##name;

void INSTALL(elementwise)(dt_kernels *kernels) {
    DT_FORMULAS(SET_MAPS)
    EACH_FOLD(SET_FOLD)
    kernels->average = average;
    kernels->map[DT_FORMULA_pow][DT_FLOAT32] = map_vector_pow_float32;
    kernels->map[DT_FORMULA_pow][DT_FLOAT64] = map_vector_pow_float64;
}
