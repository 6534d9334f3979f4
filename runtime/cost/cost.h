/* The cost model: the seconds that a kernel or a reshard takes. It prices the graph of a dry run,
 * and every choice between layouts or reshards that the runtime makes. */
#ifndef DT_COST_COST_H
#define DT_COST_COST_H

#include "cost/rates.h"
#include "layout/spec.h"

/* A kernel takes the longer of its arithmetic and of its passage through memory. */
double dt_cost_kernel(const dt_rates *rates, double flops, double bytes);

/* A rank's part in a reshard of some steps, in which it receives these bytes in all. */
double dt_cost_transfer(const dt_rates *rates, int steps, double bytes);

/* A reshard on its busiest rank, for comparing it with another. The specs need not be interned. */
dt_status dt_cost_reshard(const dt_spec *from, const dt_spec *to, double *seconds);

#endif
