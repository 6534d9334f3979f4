/* Planning a launch on the host. */
#include "device/cuda/kernels/loops.h"

#include <string.h>

enum {
    WARP = 32
};

/* Returns how many dims there are to loop over. */
static int order_dims(int *order, unsigned dims, const dt_array *array) {
    int count = 0;
    for (int d = array->ndim - 1; d >= 0; d--) {
        if (!(dims >> d & 1) || array->shape[d] == 1) {
            continue;
        }
        int place = count++;
        for (; place > 0 && array->stride[order[place - 1]] > array->stride[d]; place--) {
            order[place] = order[place - 1];
        }
        order[place] = d;
    }
    return count;
}

void dt_loops_init(dt_loops *loops, unsigned dims, const dt_array *const *arrays, int count) {
    int order[DT_MAX_DIMS];
    int ordered = order_dims(order, dims, arrays[0]);
    int last = -1;
    for (int i = 0; i < ordered; i++) {
        int64_t stride[DT_MOST_OPERANDS] = {0};
        bool merge = last >= 0;
        for (int j = 0; j < count; j++) {
            const dt_array *array = arrays[j];
            stride[j] =
                array->immediate ? 0 : array->stride[order[i]] * dt_dtype_size(array->dtype);
            merge = merge && stride[j] == loops->stride[last][j] * loops->size[last];
        }
        if (!merge) {
            loops->size[++last] = 1;
            memcpy(loops->stride[last], stride, sizeof stride);
        }
        loops->size[last] *= arrays[0]->shape[order[i]];
    }
    if (last < 0) {
        loops->size[++last] = 1;
        memset(loops->stride[last], 0, sizeof loops->stride[last]);
    }
    loops->count = last + 1;
}

int dt_loops_alignment(const dt_loops *loops, int operand, const void *data) {
    uint64_t bits = (uintptr_t)data;
    for (int loop = 1; loop < loops->count; loop++) {
        bits |= (uint64_t)loops->stride[loop][operand];
    }
    return dt_alignment(bits);
}

int dt_loops_unit(const dt_loops *loops, int size, const void *first, const void *second) {
    return dt_alignment((uint64_t)(loops->size[0] * size | dt_loops_alignment(loops, 0, first) |
                                   dt_loops_alignment(loops, 1, second)));
}

void dt_loops_widen(dt_loops *loops, int64_t factor) {
    loops->size[0] = dt_ceil_div(loops->size[0], factor);
    for (int j = 0; j < DT_MOST_OPERANDS; j++) {
        loops->stride[0][j] *= factor;
    }
}

/* Granlund and Montgomery, "Division by invariant integers using multiplication", figure 4.1. */
dt_divider dt_make_divider(int64_t value) {
    dt_divider divider = {value, 0, 0};
    if (value > 1 && value <= INT32_MAX) {
        divider.shift = (uint32_t)(64 - __builtin_clzll((uint64_t)value - 1));
        uint64_t excess = (UINT64_C(1) << divider.shift) - (uint64_t)value;
        divider.magic = (uint32_t)((excess << 32) / (uint64_t)value + 1);
    }
    return divider;
}

void dt_sweep_init(dt_sweep *sweep, const dt_loops *loops, int depth) {
    int cut = 0;
    for (int loop = 1; loop < loops->count; loop++) {
        cut = loops->size[loop] >= loops->size[cut] ? loop : cut;
    }
    int64_t length = loops->size[cut];
    int64_t part = dt_ceil_div(length, depth);
    if (cut == 0 && depth > 1 && part > WARP) { /* so that a warp's accesses stay aligned */
        part = dt_ceil_div(part, WARP) * WARP;
    }
    sweep->items = 1;
    sweep->loops = loops->count;
    sweep->cut = cut;
    sweep->whole_parts = (int)(length / part);
    sweep->last_part = length % part;
    for (int j = 0; j < DT_MOST_OPERANDS; j++) {
        sweep->jump[j] = part * loops->stride[cut][j];
    }
    for (int loop = 0; loop < loops->count; loop++) {
        sweep->size[loop] = dt_make_divider(loop == cut ? part : loops->size[loop]);
        sweep->items *= sweep->size[loop].value;
        memcpy(sweep->stride[loop], loops->stride[loop], sizeof sweep->stride[loop]);
    }
}

bool dt_array_is_dense(const dt_array *array) {
    int64_t count = 1;
    for (int d = array->ndim - 1; d >= 0; d--) {
        if (array->stride[d] != count && array->shape[d] != 1) {
            return false;
        }
        count *= array->shape[d];
    }
    return true;
}

dt_array dt_broadcast_ones(const dt_array *array) {
    dt_array result = *array;
    for (int d = 0; d < array->ndim; d++) {
        result.stride[d] = array->shape[d] == 1 ? 0 : array->stride[d];
    }
    return result;
}
