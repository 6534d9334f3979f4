/* One rank's work for one op, and the fast kernels that a device may offer for it.
 *
 * A device must have the core kernels of device.h. Any other op has a fallback that is written in
 * other ops, so a kernel for it is optional, and may decline a launch:
 *
 *     DT_FAST_KERNEL(cpu, softplus, run_softplus, takes_float32, 0) */
#ifndef DT_DEVICE_LAUNCH_H
#define DT_DEVICE_LAUNCH_H

#include "device/device.h"

/* The arrays go by the positions of the row's parameters. Some result is not empty, and all are
 * dense, unless the op runs in place. Its result is then its first operand, and overlaps no other.
 */
typedef struct dt_launch {
    const struct dt_call *call; /* for the row's own code; a device cannot look inside */
    const dt_device *device;
    dt_dtype math;
    dt_array results[DT_MAX_RESULTS];
    const dt_piece *result_piece; /* of the first */
    dt_array inputs[DT_MAX_PARAMETERS];
    const dt_piece *pieces[DT_MAX_PARAMETERS]; /* NULL for an argument that is not a tensor */
    dt_scalar numbers[DT_MAX_PARAMETERS];      /* for fast kernels; DT_KIND_NONE if not a number */
} dt_launch;

/* An optional tensor, or NULL. */
static inline const dt_array *dt_launch_input(const dt_launch *launch, int position) {
    return launch->pieces[position] ? &launch->inputs[position] : NULL;
}

typedef struct dt_fast_kernel {
    const char *op;
    dt_status (*run)(dt_launch *launch);

    /* It may look at shapes, strides, dtypes and numbers, but never at addresses or timings, since
     * replicas must stay identical. NULL accepts every launch whose attributes are all numbers,
     * which on the CPU they always are. */
    bool (*accepts)(const dt_launch *launch);

    int priority; /* the highest is asked first */
    struct dt_fast_kernel *next;
} dt_fast_kernel;

/* For a kernel that also reads a run-time attribute from its device's memory. */
static inline bool dt_accept_any(const dt_launch *launch) {
    (void)launch;
    return true;
}

static inline void dt_add_fast_kernel(dt_fast_kernel **list, dt_fast_kernel *kernel) {
    while (*list && (*list)->priority > kernel->priority) {
        list = &(*list)->next;
    }
    kernel->next = *list;
    *list = kernel;
}

/* Adds a kernel to the list of a device, `cpu` or `cuda`, when its library is loaded. */
#define DT_FAST_KERNEL(device, op, run, accepts, priority)                  \
    __attribute__((constructor)) static void add_fast_##op(void) {          \
        static dt_fast_kernel kernel = {#op, run, accepts, priority, NULL}; \
        dt_add_fast_kernel(&dt_##device##_fast_kernels, &kernel);           \
    }

#endif
