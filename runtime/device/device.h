/* What the runtime asks of a device: memory, and kernels on local arrays.
 *
 * A call may return before its work is done, but work runs in the order it was asked for. The host
 * reaches device memory only through `upload` and `download`. Callers have checked shapes and
 * dtypes, and never pass an empty `out`; inputs may be empty where a kernel reduces. Unless a
 * kernel says otherwise, arrays may have any strides, and `out` overlaps no input.
 *
 * A result may depend on strides and on the instruction set, but not on addresses, on the number of
 * threads, or, for element-wise kernels, on an element's place in the array. That keeps replicas
 * identical. */
#ifndef DT_DEVICE_DEVICE_H
#define DT_DEVICE_DEVICE_H

#include "base/dtype.h"
#include "device/formula_names.h"
#include "layout/piece.h"

/* A strided block of memory. Strides count elements and are never negative; 0 broadcasts. */
typedef struct dt_array {
    void *data;
    dt_dtype dtype;
    int16_t ndim;
    bool immediate; /* an input of `map` that is one element on the host, read during the call */
    int64_t shape[DT_MAX_DIMS];
    int64_t stride[DT_MAX_DIMS];

    /* If not NULL, the array is dense but has no data: this map computes its elements, or takes
     * them. Only a launch that has agreed to that gets one: see dt_op's `sides`. */
    const struct dt_fused_map *fused;
} dt_array;

/* Stretches an array to a shape, aligning their last dims. */
static inline void dt_array_broadcast(dt_array *array, int ndim, const int64_t *shape) {
    int added = ndim - array->ndim;
    for (int d = ndim - 1; d >= 0; d--) {
        bool kept = d >= added && array->shape[d - added] == shape[d];
        array->stride[d] = kept ? array->stride[d - added] : 0;
        array->shape[d] = shape[d];
    }
    array->ndim = (int16_t)ndim;
}

static inline void dt_array_insert_dim(dt_array *array, int dim) {
    for (int d = array->ndim; d > dim; d--) {
        array->shape[d] = array->shape[d - 1];
        array->stride[d] = array->stride[d - 1];
    }
    array->stride[dim] = dim < array->ndim ? array->stride[dim + 1] * array->shape[dim + 1] : 1;
    array->shape[dim] = 1;
    array->ndim++;
}

typedef enum dt_pattern_kind {
    DT_PATTERN_ARANGE,   /* a + i * b; in int64 if both are integers, otherwise in float64 */
    DT_PATTERN_LINSPACE, /* from a to b in float64, counted from the nearer end: both are exact */
    DT_PATTERN_LOGSPACE, /* base to the power of that */
    DT_PATTERN_UNIFORM,  /* floats in [a, b) */
    DT_PATTERN_NORMAL,   /* floats with mean a and standard deviation b */
    DT_PATTERN_INTEGERS  /* integers in [a, b) */
} dt_pattern_kind;

/* Values that are a function of i, an element's row-major index in the whole tensor. */
typedef struct dt_pattern {
    dt_pattern_kind kind;
    dt_scalar a;
    dt_scalar b;
    double base;
    uint64_t seed;   /* random kinds: Philox4x32-10's key */
    uint64_t offset; /* and the low half of its counter; the high half is the block number */

    /* NULL, or the seed and the offset in the device's memory. Only for a device with graphs. */
    const uint64_t *stored;
} dt_pattern;

/* One step of an optimizer, with g for the gradient and w for the weights.
 *   SGD:    g += decay * w;  with momentum, g = first = beta1 * first + g;  w -= rate * g
 *   Adam:   g += penalty * w;  w *= 1 - rate * decay;  first += (1 - beta1) * (g - first);
 *           second += (1 - beta2) * (g * g - second);
 *           w -= rate * (first / correction1) / (sqrt(second / correction2) + epsilon) */
typedef struct dt_update {
    double rate;
    double decay;
    double beta1;
    double beta2;
    double epsilon;
    double correction1;
    double correction2;
    double penalty;
} dt_update;

/* One parameter's part in a step. `weights` (float32 or float64) and the moments, which share its
 * dtype, are updated in place. It is Adam if there is a `second`, and SGD has momentum if there is
 * a `first`. All have `numel` dense elements. */
typedef struct dt_parameter_step {
    dt_update rule;
    const dt_update *stored; /* NULL, or the rule in the memory of a device with graphs */
    void *weights, *first, *second;
    const void *grad;  /* of any float */
    void *rounded;     /* NULL, or a half type that gets the new weights */
    const void *total; /* NULL, or a float that skips the step if it is not finite */
    int64_t numel;
    dt_dtype dtype, grad_dtype, rounded_dtype, total_dtype;

    /* First, even if the step is skipped, the weights that do not round to `rounded` take its
     * values. The others keep their extra digits. */
    bool refresh;
} dt_parameter_step;

/* One of several products [m, k] times [k, n], where neither m nor k is 0. Its matrices start at
 * these offsets, in elements. */
typedef struct dt_product_group {
    int64_t out, a, b;
    int64_t m, k;
} dt_product_group;

typedef struct dt_byte_run {
    void *to;
    const void *from;
    int64_t bytes;
} dt_byte_run;

struct dt_launch;

typedef struct dt_device {
    const char *name;

    /* How its memory reaches other ranks, or NULL if that is the host's, which links can carry. */
    const struct dt_collective_backend *backend;

    /* NULL if launching kernels one by one costs nothing extra. */
    const struct dt_graphs *graphs;

    /* The list of its kernels beyond the core ones below: see launch.h. */
    struct dt_fast_kernel *const *fast_kernels;

    /* How much memory of its own it has, once started. */
    size_t memory_bytes;

    /* Which of its kind it is, as this process numbers them. */
    int index;

    /* Called once, before anything else, with the number of host threads that this rank may use. */
    dt_status (*start)(int threads);

    /* Blocks come from a cache, are aligned to 64 bytes, and go back with the size they were asked
     * for, which is never 0. Before it fails, `allocate` empties the cache and tries again. */
    dt_status (*allocate)(size_t bytes, void **block);
    void (*release)(void *block, size_t bytes);
    size_t (*cached_bytes)(void);

    /* `upload` and `download` are done with the host's memory when they return. `download` and
     * `synchronize` wait for all earlier work, and report bad data that its kernels met. */
    dt_status (*upload)(void *to, const void *host, size_t bytes);
    dt_status (*download)(void *host, const void *from, size_t bytes);
    dt_status (*synchronize)(void);

    /* Same shapes. Converts as dt_scalar_pack does; within one dtype, every bit is kept. */
    dt_status (*copy)(const dt_array *out, const dt_array *in);
    dt_status (*fill)(const dt_array *out, dt_element value);

    /* Optional: many copies in one launch. None is empty, or writes what another uses. */
    dt_status (*copy_runs)(const dt_byte_run *runs, int count);

    /* Converts the inputs to `math` (never a half type), applies the formula, and converts its
     * result to out's dtype. All shapes are the same. `out` may be exactly one of the inputs. */
    dt_status (*map)(dt_formula formula, dt_dtype math, const dt_array *out,
                     const dt_array *inputs);

    /* Optional: several maps in one pass. See fused.h. */
    dt_status (*map_fused)(const struct dt_fused_map *map);

    /* Optional: whether it will take a map, alone or beside a kernel. Otherwise it takes all. It is
     * asked before the arrays have data, and should decline what it would run slower than apart. */
    bool (*accepts_fused)(const struct dt_fused_map *map);

    /* With map_fused: the sides on which its kernel for this launch of an op takes a `fused` array,
     * if the op's row allows them too. It may not look at addresses. */
    unsigned (*fused_sides)(const char *op, const struct dt_launch *launch);

    /* Reduces `count` arrays of out's shape and dtype element by element, first to last. DT_AVG
     * sums without overflow and divides by `divisor`, truncating integers; others ignore it. */
    dt_status (*combine)(dt_reduction reduction, int64_t divisor, const dt_array *out,
                         const dt_array *inputs, int count);

    /* Reduces the dims where `out`, which is dense and has in's ndim, has size 1. Elements are
     * converted to out's math dtype first. NaN wins DT_MAX and DT_MIN; on bools DT_MAX is "any" and
     * DT_MIN "all". DT_AVG (floats only) divides the sum by `divisor`. Nothing gives the identity,
     * with +0 for a sum. */
    dt_status (*reduce)(dt_reduction reduction, int64_t divisor, const dt_array *out,
                        const dt_array *in);

    /* Finds the first element of `in` that equals `target` (NaN equals NaN) over the dims in the
     * bit mask `dims`. `in` holds `piece`, and `out` gets the global row-major index over those
     * dims, or INT64_MAX. `target` and `out` (dense, int64) have size 1 there. */
    dt_status (*locate)(const dt_array *out, const dt_array *in, const dt_array *target,
                        unsigned dims, const dt_piece *piece);

    /* out [..., m, n] = a [..., m, k] times b [..., k, n], plus `bias` [n] unless it is NULL.
     * Batch dims are the same in all three. Inputs share a dtype, which is not bool. `out` is
     * dense, in that dtype or its math dtype; half types accumulate in float32. For
     * floats with no batch dims, `bias` may also be `out` itself, to which the product is added. */
    dt_status (*matmul)(const dt_array *out, const dt_array *a, const dt_array *b,
                        const dt_array *bias);

    /* Optional: several products of floats at once. The arrays hold the matrices of all groups, and
     * give n and the strides in their last two dims. It may decline, and says so in *done. */
    dt_status (*grouped_matmul)(const dt_array *out, const dt_array *a, const dt_array *b,
                                const dt_product_group *groups, int count, bool *done);

    /* Takes slices of `table` along `dim`: out's shape is table's with ids' shape in place of that
     * dim, and it is dense. `table` holds `piece`; an id that it does not hold gives the identity
     * of a sum. Ids are of any integer dtype. One outside the global dim is DT_ERROR_ARGUMENT. */
    dt_status (*take)(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                      const dt_piece *piece);

    /* The reverse of `take`: `out`, which is dense and holds `piece`, gets zeros, plus each slice
     * of `values` at its id, in the order of the ids. `values` is not bool or complex, and `out`
     * has its dtype or math dtype; half types accumulate in float32. */
    dt_status (*put)(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                     const dt_piece *piece);

    /* Like `take` and `put`, with an id for each element. `ids` has the shape of gather's `out`, or
     * of scatter's `values`, which is that of the other array except along `dim`. */
    dt_status (*gather)(const dt_array *out, const dt_array *table, const dt_array *ids, int dim,
                        const dt_piece *piece);
    dt_status (*scatter)(const dt_array *out, const dt_array *values, const dt_array *ids, int dim,
                         const dt_piece *piece);

    /* Running sums along a dim, from its end if `reverse`. `out` is dense, and int64 or a float.
     * Elements are converted to its math dtype first. */
    dt_status (*scan)(const dt_array *out, const dt_array *in, int dim, bool reverse);

    /* `out` (dense, int64) gets the indices that sort `in`, which is not complex, along a dim; only
     * the first ones, if it is shorter there. NaN is the largest, and equals keep their order. */
    dt_status (*sort)(const dt_array *out, const dt_array *in, int dim, bool descending);

    /* Fills the dense `out` with the elements of `piece`. */
    dt_status (*generate)(const dt_array *out, const dt_piece *piece, const dt_pattern *pattern);

    /* These three take many arrays, which are dense and not empty, and of which none that is
     * written overlaps another. A result does not depend on how a list is split over calls. */

    dt_status (*update)(const dt_parameter_step *steps, int count);

    /* Adds the sum of |x|^power over each 1-D array of floats to `total`, a float32 or float64 in
     * which that is computed. An infinite power takes the largest |x| instead, where NaN wins. */
    dt_status (*add_powers)(const dt_array *total, const dt_array *arrays, int count, double power);

    /* Multiplies 1-D arrays of floats, in their math dtypes, by one float32 or float64. */
    dt_status (*scale)(const dt_array *arrays, int count, const dt_array *factor);
} dt_device;

extern const dt_device dt_cpu_device;

#endif
