/* Windows along one dim, from which pooling, padding, interpolation and unfolding are made. Each
 * position of a result reads a few positions of its input, its taps. Shapes alone decide those, so
 * a rank needs only a halo. */
#ifndef DT_OPS_IMAGES_WINDOWS_H
#define DT_OPS_IMAGES_WINDOWS_H

#include "dispatch/chain.h"
#include "ops/images/images.h"

/* A tap that reads nothing, and adds nothing to a sum. */
#define DT_NO_TAP INT64_MIN

typedef struct dt_tap {
    int64_t index; /* one past either end of the dim reads `fill` */
    double weight;
} dt_tap;

struct dt_windows;
typedef dt_tap dt_tap_function(const struct dt_windows *windows, int64_t window, int64_t tap);

typedef struct dt_windows {
    int dim;
    int64_t count; /* of windows: the result's size */
    int64_t taps;  /* of each window */
    dt_tap_function *tap;
    dt_scalar fill;

    /* For the `tap` function. */
    int64_t size; /* of the input */
    int64_t stride, padding, dilation;
    const void *context;
} dt_windows;

/* The tap of a window that slides with the stride, padding and dilation. Its weight is 1. */
dt_tap dt_sliding_tap(const dt_windows *windows, int64_t window, int64_t tap);

/* Those of a kernel along image dim `d`, which is a tensor's `dim`, with zeros as padding. */
static inline dt_windows dt_sliding_windows(const dt_sliding *s, int d, int dim, int64_t size) {
    return (dt_windows){dim,  s->counts[d], s->kernel[d],  dt_sliding_tap, dt_integer(0),
                        size, s->stride[d], s->padding[d], s->dilation[d], NULL};
}

/* x with the dims [taps, count] in place of its dim. */
dt_operand dt_chain_windows(dt_chain *c, dt_operand x, const dt_windows *windows);

/* The reverse: adds each element to the place of its tap, in a dim of `size`. */
dt_operand dt_chain_sum_at_taps(dt_chain *c, dt_operand values, const dt_windows *windows);

/* The weights as [taps, count, 1, ...], with the dtype of x and a 1 for each of its later dims. */
dt_operand dt_chain_tap_weights(dt_chain *c, dt_operand x, const dt_windows *windows);

/* The sum of each window of x, with the weights or without. */
dt_operand dt_chain_window_sums(dt_chain *c, dt_operand x, const dt_windows *windows, bool weighs);

/* The only tap of each window of x. */
dt_operand dt_chain_pick(dt_chain *c, dt_operand x, const dt_windows *windows);

#endif
