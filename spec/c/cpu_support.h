/* What the tests of the CPU device share: arrays with awkward strides, comparisons, and a runner
 * that repeats a test for each instruction set and thread count. */
#ifndef DT_SPEC_CPU_SUPPORT_H
#define DT_SPEC_CPU_SUPPORT_H

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "device/device.h"

#define HELPER static inline __attribute__((unused))

static const dt_device *const cpu = &dt_cpu_device;
static int failures;
static uint64_t results_hash; /* of everything that `record` has seen */

#define CHECK(condition, ...)                      \
    do {                                           \
        if (!(condition) && failures++ < 20) {     \
            printf("%s:%d: ", __FILE__, __LINE__); \
            printf(__VA_ARGS__);                   \
            printf("\n");                          \
        }                                          \
    } while (0)
#define SUCCEEDS(call) CHECK((call) == DT_OK, "%s failed", #call)

HELPER uint64_t random_bits(void) {
    static uint64_t state;
    uint64_t bits = state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

HELPER int random_below(int limit) {
    return (int)(random_bits() % (uint64_t)limit);
}

/* In [-1, 1). */
HELPER double random_real(void) {
    return (double)(random_bits() >> 11) * 0x1p-52 - 1;
}

#define PICK(choices) ((choices)[random_below(DT_COUNT(choices))])

typedef struct shape {
    int ndim;
    int64_t size[DT_MAX_DIMS];
} shape;

typedef enum layout {
    DENSE,
    PADDED,     /* gaps between the rows */
    SPREAD,     /* gaps between the elements */
    TRANSPOSED, /* the last two dims swapped */
    SHUFFLED,   /* the dims in any order */
    BROADCAST,  /* some strides 0: inputs only */
    LAYOUT_COUNT
} layout;

HELPER layout any_layout(void) {
    return random_below(4) == 0 ? DENSE : (layout)random_below(LAYOUT_COUNT);
}

HELPER layout writable_layout(void) {
    return random_below(4) == 0 ? DENSE : (layout)random_below(BROADCAST);
}

/* Up to four dims of sizes near the vector widths and block sizes. */
HELPER shape random_shape(int64_t most_elements) {
    static const int64_t sizes[] = {1, 1, 2, 3, 5, 8, 9, 17, 33, 65, 130, 513, 1100};
    for (;;) {
        shape result = {random_below(5), {0}};
        for (int d = 0; d < result.ndim; d++) {
            result.size[d] = PICK(sizes);
        }
        if (dt_product(result.ndim, result.size) <= most_elements) {
            return result;
        }
    }
}

static void *live_arrays[64];
static int live_count;

/* Lasts until free_arrays. Its memory is exact, so that a sanitizer sees any overrun. */
HELPER dt_array new_array(dt_dtype dtype, shape of, layout how) {
    dt_array array = {.dtype = dtype, .ndim = (int16_t)of.ndim};
    int order[DT_MAX_DIMS] = {0, 1, 2, 3, 4, 5, 6, 7};
    for (int d = of.ndim - 1; d > 0; d--) {
        int other =
            how == SHUFFLED ? random_below(d + 1) : d - (how == TRANSPOSED && d == of.ndim - 1);
        int moved = order[d];
        order[d] = order[other];
        order[other] = moved;
    }
    int64_t step = how == SPREAD ? 2 : 1;
    int64_t last = 0;
    for (int i = of.ndim - 1; i >= 0; i--) {
        int d = order[i];
        array.shape[d] = of.size[d];
        if (how != BROADCAST || random_below(2)) {
            array.stride[d] = step;
            last += step * dt_max(of.size[d] - 1, 0);
            step = step * dt_max(of.size[d], 1) + (how == PADDED ? 3 : 0);
        }
    }
    size_t bytes = (size_t)((last + 1) * dt_dtype_size(dtype));
    array.data = live_arrays[live_count++] = malloc(bytes);
    if (!array.data) {
        abort();
    }
    memset(array.data, 0x7f, bytes);
    return array;
}

HELPER void free_arrays(void) {
    while (live_count > 0) {
        free(live_arrays[--live_count]);
    }
}

HELPER int64_t numel(const dt_array *array) {
    return dt_product(array->ndim, array->shape);
}

/* Elements are named by their row-major index. */
HELPER void *address(const dt_array *array, int64_t index) {
    int64_t offset = 0;
    for (int d = array->ndim - 1; d >= 0 && index > 0; d--) {
        offset += index % array->shape[d] * array->stride[d];
        index /= array->shape[d];
    }
    return (char *)array->data + offset * dt_dtype_size(array->dtype);
}

HELPER dt_scalar get(const dt_array *array, int64_t index) {
    return dt_scalar_unpack(address(array, index), array->dtype);
}

HELPER double get_real(const dt_array *array, int64_t index) {
    return dt_scalar_real(get(array, index));
}

HELPER void set(const dt_array *array, int64_t index, dt_scalar value) {
    dt_element element = dt_scalar_pack(value, array->dtype);
    memcpy(address(array, index), &element, (size_t)dt_dtype_size(array->dtype));
}

HELPER dt_scalar cast(dt_scalar value, dt_dtype dtype) {
    dt_element element = dt_scalar_pack(value, dtype);
    return dt_scalar_unpack(&element, dtype);
}

/* Floats in [-1, 1), and integers of the whole range. */
HELPER dt_scalar plain_value(dt_dtype dtype) {
    if (dt_dtype_kind(dtype) <= DT_KIND_INTEGER) {
        return dt_integer(dtype == DT_BOOL ? random_below(2) : (int64_t)random_bits());
    }
    double real = random_real();
    return (dt_scalar){dt_dtype_kind(dtype), 0, real, dtype == DT_COMPLEX64 ? random_real() : 0};
}

/* Mixes in the values at which arithmetic goes wrong. */
HELPER dt_scalar awkward_value(dt_dtype dtype) {
    static const int64_t integers[] = {
        0, 1, -1, 2, -2, 3, 7, -128, 255, -32768, INT32_MIN, INT32_MAX, INT64_MIN, INT64_MAX};
    static const double reals[] = {0,    -0.0,     1,         -1,    2,     -3,   0.5,
                                   2.5,  INFINITY, -INFINITY, NAN,   1e-40, 6e-8, 65520,
                                   88.5, -100,     1e10,      -3e38, 1e22,  1e300};
    dt_scalar value = plain_value(dtype);
    if (value.kind <= DT_KIND_INTEGER) {
        return random_below(2) ? value : dt_integer(PICK(integers));
    }
    value.real = random_below(4) || dtype == DT_COMPLEX64 ? value.real * 12 : PICK(reals);
    return value;
}

HELPER dt_array filled_array(dt_dtype dtype, shape of, layout how, dt_scalar (*value)(dt_dtype)) {
    dt_array array = new_array(dtype, of, how);
    for (int64_t i = 0, count = numel(&array); i < count; i++) {
        set(&array, i, value(dtype));
    }
    return array;
}

/* The distance from 1 to the next value. */
HELPER double epsilon_of(dt_dtype dtype) {
    return dtype == DT_FLOAT64    ? 0x1p-52
           : dtype == DT_FLOAT16  ? 0x1p-10
           : dtype == DT_BFLOAT16 ? 0x1p-7
                                  : 0x1p-23;
}

HELPER bool near(double actual, double expected, double tolerance) {
    if (!isfinite(expected) || !isfinite(actual)) {
        return actual == expected || (isnan(actual) && isnan(expected));
    }
    return actual == expected || fabs(actual - expected) <= tolerance;
}

/* Compares an element with a value cast to its dtype. A tolerance is for the arithmetic, and
 * allows the dtype's own rounding as well; with none, and for integers, they must be equal. */
HELPER void expect(const char *what, const dt_array *array, int64_t index, dt_scalar value,
                   double tolerance) {
    dt_scalar actual = get(array, index);
    dt_scalar expected = cast(value, array->dtype);
    if (tolerance != 0) {
        tolerance += epsilon_of(array->dtype) * hypot(expected.real, expected.imag);
        tolerance += array->dtype == DT_FLOAT16 ? 0x1p-24 : 0;
    }
    CHECK(actual.integer == expected.integer && near(actual.real, expected.real, tolerance) &&
              near(actual.imag, expected.imag, tolerance),
          "%s: %s element %" PRId64 " of %" PRId64 " is %.17g%+gi, not %.17g%+gi", what,
          dt_dtype_name(array->dtype), index, numel(array), dt_scalar_real(actual), actual.imag,
          dt_scalar_real(expected), expected.imag);
}

/* Notes a dense result, which must have the same bits on any number of threads. */
HELPER void record(const dt_array *array) {
    size_t bytes = (size_t)(numel(array) * dt_dtype_size(array->dtype));
    results_hash = dt_hash(array->data, bytes, results_hash);
}

/* A piece that holds a whole tensor, for the caller to cut. */
HELPER void whole_piece(dt_piece *piece, shape of) {
    *piece = (dt_piece){.ndim = of.ndim, .numel = dt_product(of.ndim, of.size)};
    for (int d = 0; d < of.ndim; d++) {
        piece->global[d] = piece->shape[d] = of.size[d];
        piece->single[d] = (dt_range){0, of.size[d]};
        piece->ranges[d] = &piece->single[d];
        piece->count[d] = of.size[d] > 0;
    }
}

/* Makes a dim global in size 2n + 3, of which the piece holds n indices in `ranges`. */
HELPER void scatter_dim(dt_piece *piece, int dim, dt_range ranges[2]) {
    int64_t size = piece->shape[dim];
    int64_t half = (size + 1) / 2;
    ranges[0] = (dt_range){1, 1 + half};
    ranges[1] = (dt_range){size + 2, 2 * size + 2 - half};
    piece->global[dim] = 2 * size + 3;
    piece->ranges[dim] = ranges;
    piece->count[dim] = dt_min(size, 2);
}

/* Where scatter_dim puts local index i, or i itself in a dim that is whole. */
HELPER int64_t scattered_index(const dt_piece *piece, int dim, int64_t i) {
    int64_t size = piece->shape[dim];
    int64_t half = (size + 1) / 2;
    if (piece->global[dim] == size) {
        return i;
    }
    return i < half ? 1 + i : size + 2 + i - half;
}

/* How many random cases to try, in proportion to a weight. */
HELPER int trials(int weight) {
    const char *full = getenv("DTLUA_TEST_FULL");
    return full && strcmp(full, "1") == 0 ? 30 * weight : 3 * weight;
}

HELPER bool passes_in_child(void (*test)(void), const char *set, int threads, uint64_t *hash) {
    (void)fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        setenv("DTLUA_CPU_ISA", set, 1);
        SUCCEEDS(cpu->start(threads));
        test();
        *hash = results_hash;
        (void)fflush(stdout);
        _exit(failures > 0);
    }
    int status = -1;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0) {
        printf("failed with DTLUA_CPU_ISA=%s on %d thread(s)\n", set, threads);
    }
    return status == 0;
}

/* A device starts once, so each setting gets a process. Returns main's status. */
HELPER int run_everywhere(void (*test)(void)) {
    static const char *const sets[] = {"portable", "avx2", "avx512"};
    int count = 1;
#ifdef __x86_64__
    count += (__builtin_cpu_supports("avx2") != 0) + (__builtin_cpu_supports("avx512f") != 0);
#endif
    uint64_t *hashes =
        mmap(NULL, 2 * sizeof *hashes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < count; i++) {
        if (!passes_in_child(test, sets[i], 1, &hashes[0]) ||
            !passes_in_child(test, sets[i], 2, &hashes[1])) {
            return 1;
        }
        CHECK(hashes[0] == hashes[1], "%s: results depend on the number of threads", sets[i]);
    }
    return failures > 0;
}

#endif
