/* The launches of attention and its derivative, as every device's kernels take them. */
#ifndef DT_DEVICE_ATTENTION_H
#define DT_DEVICE_ATTENTION_H

#include <math.h>

#include "device/launch.h"

/* The positions of the parameters. In the derivative, the result's gradient has the mask's. */
enum {
    DT_ATTENTION_Q,
    DT_ATTENTION_K,
    DT_ATTENTION_V,
    DT_ATTENTION_MASK,
    DT_ATTENTION_GRAD = DT_ATTENTION_MASK,
    DT_ATTENTION_CAUSAL,
    DT_ATTENTION_SCALE,
    DT_ATTENTION_LENGTH
};

/* q [b, h, t, d], k [b, g, s, d] and v [b, g, s, e] give [b, h, t, e], where head i uses group
 * i / (h / g). The mask is [b, h, t, s]: bools that allow, or floats to add. If `causal`, query i
 * sees keys up to i + s - t. A query that sees no key gives zeros. */
typedef struct dt_attention {
    dt_array *q, *k, *v;
    dt_array *mask; /* or NULL */
    double scale;   /* unless it is a tensor */
    bool causal;
} dt_attention;

static inline double dt_attention_scale(dt_scalar given, int64_t depth) {
    return given.kind == DT_KIND_NONE ? 1 / sqrt((double)(depth > 1 ? depth : 1))
                                      : dt_scalar_real(given);
}

static inline dt_attention dt_attention_backward_of(dt_launch *launch) {
    dt_array *in = launch->inputs;
    dt_attention job = {&in[DT_ATTENTION_Q],
                        &in[DT_ATTENTION_K],
                        &in[DT_ATTENTION_V],
                        NULL,
                        dt_attention_scale(launch->numbers[DT_ATTENTION_SCALE], in->shape[3]),
                        launch->numbers[DT_ATTENTION_CAUSAL].integer != 0};
    return job;
}

/* The keys end at the length, if that is given as a number. */
static inline dt_attention dt_attention_of(dt_launch *launch) {
    dt_attention job = dt_attention_backward_of(launch);
    dt_scalar length = launch->numbers[DT_ATTENTION_LENGTH];
    if (launch->pieces[DT_ATTENTION_MASK]) {
        const int64_t *q = job.q->shape;
        int64_t shape[] = {q[0], q[1], q[2], job.k->shape[2]};
        job.mask = &launch->inputs[DT_ATTENTION_MASK];
        dt_array_broadcast(job.mask, 4, shape);
    }
    if (length.kind != DT_KIND_NONE) {
        job.k->shape[2] = job.v->shape[2] = length.integer;
        launch->inputs[DT_ATTENTION_MASK].shape[3] = length.integer;
    }
    return job;
}

/* The derivative's results are the gradients of q, k and v, and those of k and v are for each head:
 * [b, h, s, d] and [b, h, s, e]. Its kernels need a key for every query. */
static inline bool dt_attention_backward_is_plain(const dt_launch *launch) {
    const int64_t *q = launch->inputs[DT_ATTENTION_Q].shape;
    const int64_t *v = launch->inputs[DT_ATTENTION_V].shape;
    return q[2] * q[3] > 0 && v[2] * v[3] > 0 &&
           !(launch->numbers[DT_ATTENTION_CAUSAL].integer && q[2] > v[2]);
}

#endif
