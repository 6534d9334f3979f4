/* Pricing the graph of a dry run, for every rank. Arrays are by world rank. */
#ifndef DT_PROFILE_ESTIMATE_H
#define DT_PROFILE_ESTIMATE_H

#include "cost/cost.h"
#include "ir/graph.h"

dt_status dt_estimate_kernels(const dt_ir *graph, const dt_rates *rates, double *peak_bytes,
                              double *flops, double *seconds);

/* For one reshard: what each rank receives, and how long that takes. */
dt_status dt_estimate_reshard(const dt_spec *from, const dt_spec *to, const dt_rates *rates,
                              double *bytes, double *seconds);

#endif
