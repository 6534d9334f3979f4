/* An optimizer's step: one pass over the weights, their gradient and their moments. */
#include "device/cpu/cpu.h"
#include "device/cpu/kernels.h"
#include "device/cpu/move.h"
#include "device/cpu/threads.h"

typedef struct step {
    const dt_update *rule;
    const dt_array *weights, *grad, *first, *second, *rounded;
} step;

static void *element(const dt_array *array, int64_t index) {
    return array ? (char *)array->data + index * dt_dtype_size(array->dtype) : NULL;
}

static void update_range(const void *context, int thread, int64_t begin, int64_t end) {
    (void)thread;
    const step *s = context;
    dt_dtype dtype = s->weights->dtype;
    dt_buffer buffer;
    for (int64_t i = begin; i < end; i += DT_BLOCK) {
        int64_t count = dt_min(end - i, DT_BLOCK);
        const void *grad =
            dt_cpu_stage(&buffer, dtype, element(s->grad, i), s->grad->dtype, 1, count);
        void *weights = element(s->weights, i);
        dt_cpu_kernels.update[dtype](s->rule, weights, grad, element(s->first, i),
                                     element(s->second, i), count);
        if (s->rounded) {
            dt_cpu_move(element(s->rounded, i), s->rounded->dtype, 1, weights, dtype, 1, count);
        }
    }
}

dt_status dt_cpu_update(const dt_update *rule, const dt_array *weights, const dt_array *grad,
                        const dt_array *first, const dt_array *second, const dt_array *rounded) {
    step s = {rule, weights, grad, first, second, rounded};
    int64_t accesses = 3 + (first ? 2 : 0) + (second ? 2 : 0);
    dt_cpu_parallel(update_range, &s, weights->shape[0], accesses * dt_dtype_size(weights->dtype));
    return DT_OK;
}
