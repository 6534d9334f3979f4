/* Pricing the graph of a dry run, for every rank. Arrays are by world rank. */
#ifndef DT_PROFILE_ESTIMATE_H
#define DT_PROFILE_ESTIMATE_H

#include "cost/cost.h"
#include "profile/late_state.h"

typedef struct dt_work_cost {
    double flops;
    double bytes; /* that pass through memory */
    double seconds;
} dt_work_cost;

/* For one node of a kernel's operation, on one rank. */
dt_status dt_estimate_work(const dt_ir_operation *operation, const dt_rates *rates, int32_t rank,
                           dt_work_cost *cost);

dt_status dt_estimate_kernels(const dt_ir *graph, const dt_late_state *late, const dt_rates *rates,
                              double *peak_bytes, double *flops, double *seconds);

/* For one reshard: what each rank receives, and how long that takes. */
dt_status dt_estimate_reshard(const dt_spec *from, const dt_spec *to, const dt_rates *rates,
                              double *bytes, double *seconds);

#endif
