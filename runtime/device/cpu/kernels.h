/* The inner loops, on dense runs of elements. kernels/ is compiled once per instruction set, and
 * the best build that the processor can run fills one table at start. */
#ifndef DT_DEVICE_CPU_KERNELS_H
#define DT_DEVICE_CPU_KERNELS_H

#include "device/cpu/move.h"
#include "device/device.h"

/* Inputs that the formula does not have are ignored. `out` may be exactly one of the inputs. */
typedef void dt_map_kernel(void *out, const void *a, const void *b, const void *c, int64_t count);

/* What a step does to an accumulator of float32. Each operation with a second operand is followed
 * by its form for a constant one. `round` is to bfloat16 and back, and `store` ends the steps. */
/* clang-format off */
#define DT_ACCUMULATOR_OPERATIONS(WITH_OPERAND, ALONE)                                    \
    WITH_OPERAND(add) WITH_OPERAND(sub) WITH_OPERAND(sub_from) WITH_OPERAND(mul)          \
    WITH_OPERAND(div) WITH_OPERAND(div_into) WITH_OPERAND(maximum) WITH_OPERAND(minimum)  \
    ALONE(square) ALONE(neg) ALONE(abs) ALONE(relu) ALONE(sqrt) ALONE(round) ALONE(store)
/* clang-format on */

#define DT_OPERATION_NAME(name) DT_ACCUMULATE_##name,
#define DT_OPERATION_NAMES(name) DT_ACCUMULATE_##name, DT_ACCUMULATE_##name##_constant,
enum {
    DT_ACCUMULATOR_OPERATIONS(DT_OPERATION_NAMES, DT_OPERATION_NAME)
};

typedef struct dt_accumulator_step {
    uint8_t operation;
    uint8_t other; /* which of the values is the second operand */
} dt_accumulator_step;

/* The accumulator starts as `first`. `out` may be exactly any of the inputs. */
typedef struct dt_accumulation {
    float *out;
    const float *first;
    const void *const *values;
    const dt_accumulator_step *steps;
    const uintptr_t *fetched; /* addresses from which as many floats are to be prefetched */
    int fetched_count;
    bool streams; /* `out`, where a cache line starts, is written past the caches */
} dt_accumulation;

/* The count is a multiple of DT_ACCUMULATOR_LENGTH. */
typedef void dt_accumulate_kernel(const dt_accumulation *work, int64_t count);

enum {
    DT_ACCUMULATOR_LENGTH = 64
};

/* Reduces count > 0 elements to one. */
typedef void dt_fold_kernel(void *out, const void *in, int64_t count);

/* Sums float32 terms in float64 and divides. The count is a multiple of DT_AVERAGE_STEP. */
typedef void dt_average_kernel(float *out, const float *const *terms, int term_count, int64_t count,
                               int64_t divisor);

enum {
    DT_AVERAGE_STEP = 16
};

typedef void dt_convert_kernel(void *out, const void *in, int64_t count);

/* Copies whole cache lines to an address where one starts, past the caches if the processor can. */
typedef void dt_stream_kernel(char *to, const char *from, int64_t lines);

/* `out` may be `in`. */
typedef void dt_softmax_kernel(void *out, const void *in, int64_t count, bool logarithm);

/* Sets the shift, which is the largest element but finite, and the sum of exp(in - shift). */
typedef void dt_exp_total_kernel(void *shift, void *total, const void *in, int64_t count);

/* exp(in - shift) * factor. `out` may be `in`. */
typedef void dt_scaled_exp_kernel(void *out, const void *in, int64_t count, double shift,
                                  double factor);

/* Some rows of a tile of attention's scores. The arrays go by row. */
typedef struct dt_scores {
    void *scores;
    int64_t pitch; /* from row to row: a multiple of 16, since rows are used in whole vectors */
    dt_range rows, keys;
    const dt_range *seen; /* the keys outside it are hidden */
    void *lse;            /* pairs: see device/attention.h */
    double scale;         /* still to be applied; it is positive */
} dt_scores;

/* Attention's steps between its products. `results` are dense rows of `width`. */
typedef struct dt_attention_kernels {
    void (*scale)(void *row, int64_t count, double factor);
    double (*dot)(const void *a, const void *b, int64_t count);
    void (*hide)(void *scores, const uint8_t *allowed, int64_t count);

    /* Zeros the values whose random word gives less than p, and scales the others. */
    void (*drop)(void *row, const uint32_t *words, int64_t count, float p, double factor);

    /* Sets the results and the lse of queries that have seen no key. */
    void (*start)(void *results, int64_t rows, int64_t width, void *lse, double lowest);

    /* Raises each shift to the largest score, with the sum and the results so far scaled to match.
     * Then turns the scores into exp(score - shift), and adds those to the sum. */
    void (*weigh)(const dt_scores *tile, void *results, int64_t width);

    /* Divides the results by their sums. */
    void (*finish)(void *results, int64_t rows, int64_t width, const void *lse);

    /* Turns scores into weights, and the weights' gradients into `factor` times the scores'.
     * `usual` is each row's sum of weights times their gradients, over all keys. */
    void (*derive)(const dt_scores *tile, void *slopes, const double *usual, double factor);
} dt_attention_kernels;

typedef void dt_normalize_kernel(void *out, const void *in, const void *weight, const void *bias,
                                 int64_t count, double epsilon, bool center);

/* `out` may be `grad`. */
typedef void dt_normalize_backward_kernel(void *out, const void *grad, const void *in,
                                          const void *weight, int64_t count, double epsilon,
                                          bool center);

/* `turns` holds a cosine for each pair, and then the sines. `out` may be `in`. */
typedef void dt_rotate_kernel(void *out, const void *in, const void *turns, int64_t pairs,
                              bool inverse);

/* out [m, n] += a [m, k] times b [k, n]. `out` and `a` have b's math dtype and dense rows. A step
 * is the number of elements from one dense line to the next. */
typedef struct dt_few_rows {
    void *out;
    const void *a;
    const void *b;
    int64_t m, n, k;
    int64_t out_step, a_step, b_step;
} dt_few_rows;

typedef void dt_few_rows_kernel(const dt_few_rows *product);

/* out [m, n] = addend + a [m, k] times b [k, n], for k > 0. `b` has dense rows or dense columns.
 * `out` and `addend` have dense rows of float32, but `addend` may have no data. The factors may be
 * of a half type, and `a` then has dense rows. */
typedef struct dt_float_product {
    dt_matrix out, addend, a, b;
    int64_t m, n, k;
} dt_float_product;

/* The size of equal parts of at most `most`, which is a multiple of `unit`, as they are. */
static inline int64_t dt_even_cut(int64_t size, int64_t most, int64_t unit) {
    return dt_ceil_div(dt_ceil_div(size, dt_max(dt_ceil_div(size, most), 1)), unit) * unit;
}

/* The workspace has 256 KiB. */
typedef void dt_float_product_kernel(const dt_float_product *product, void *workspace);

enum {
    DT_PATCH_COLUMNS = 256
};

/* The columns of a convolution's product: one window of an image each. Unused dims have size 1. */
typedef struct dt_patches {
    const float *data;
    int64_t channel_stride;
    int32_t size[3], stride[3], kernel[3], dilation[3];
    int32_t start[3][DT_PATCH_COLUMNS]; /* of each window in the image, where it may be outside */
    int32_t offset[DT_PATCH_COLUMNS];   /* of that place in the data */
} dt_patches;

/* A float product whose b is the patches, with a row for each channel and tap. */
typedef void dt_patch_product_kernel(const dt_float_product *product, const dt_patches *patches,
                                     void *workspace);

/* Writes the four words of each of `count` blocks, from block number `first`. */
typedef void dt_philox_kernel(uint32_t *words, uint64_t seed, uint64_t offset, uint64_t first,
                              int64_t count);

/* Turns an even number of draws, each as wide as the dtype, into as many normal values. */
typedef void dt_normal_kernel(void *out, const uint32_t *words, int64_t count, double mean,
                              double deviation);

/* The moments may be NULL, as for dt_device's `update`. */
typedef void dt_update_kernel(const dt_update *rule, void *weights, const void *grad, void *first,
                              void *second, int64_t count);

/* Indexed by math dtype unless a comment says otherwise. */
typedef struct dt_kernels {
    dt_map_kernel *map[DT_FORMULA_COUNT][DT_DTYPE_COUNT];
    dt_fold_kernel *fold[DT_FORMULA_COUNT][DT_DTYPE_COUNT]; /* add, mul, maximum and minimum */
    dt_average_kernel *average;
    dt_accumulate_kernel *accumulate;

    /* [to][from]. A half type converts only to and from float32. */
    dt_convert_kernel *convert[DT_DTYPE_COUNT][DT_DTYPE_COUNT];
    dt_stream_kernel *stream;

    dt_softmax_kernel *softmax[DT_DTYPE_COUNT];
    dt_exp_total_kernel *exp_total[DT_DTYPE_COUNT];
    dt_scaled_exp_kernel *scaled_exp[DT_DTYPE_COUNT];
    dt_attention_kernels attention[DT_DTYPE_COUNT];
    dt_normalize_kernel *normalize[DT_DTYPE_COUNT];
    dt_normalize_backward_kernel *normalize_backward[DT_DTYPE_COUNT];
    dt_rotate_kernel *rotate[DT_DTYPE_COUNT];

    /* By b's dtype, any float. */
    dt_few_rows_kernel *dense_columns[DT_DTYPE_COUNT];
    dt_few_rows_kernel *dense_rows[DT_DTYPE_COUNT];

    dt_float_product_kernel *float_product; /* or NULL */
    dt_patch_product_kernel *patch_product; /* likewise */
    const struct dt_quantized_kernels *quantized;

    dt_philox_kernel *philox;
    dt_normal_kernel *normal[DT_DTYPE_COUNT];

    dt_update_kernel *update[DT_DTYPE_COUNT];
} dt_kernels;

extern dt_kernels dt_cpu_kernels;

/* X(file, instruction set) for each file of kernels/, which defines dt_install_<file>_<set>. */
/* clang-format off */
#define DT_KERNEL_FILES(X, set)                                                          \
    X(convert, set) X(elementwise, set) X(few_rows, set) X(product, set) X(random, set) \
    X(accumulate, set) X(quantized, set) X(rows, set) X(update, set)
/* clang-format on */

#define DT_DECLARE_INSTALL(file, set) void dt_install_##file##_##set(dt_kernels *kernels);
DT_KERNEL_FILES(DT_DECLARE_INSTALL, portable)
DT_KERNEL_FILES(DT_DECLARE_INSTALL, avx2)
DT_KERNEL_FILES(DT_DECLARE_INSTALL, avx512)

#endif
