/* The formulas of the cost model. */
#include "cost/cost.h"

#include <math.h>

#include "reshard/route.h"

/* All ranks must choose alike, and a program should get the same layouts on every machine, so
 * choices are made at fixed rates. They charge no latency, or a small test of a large model would
 * get other layouts than the model. A power of two keeps equal bytes exactly equal as seconds. */
static const dt_rates choosing = {.bandwidth = 0x1p35};

double dt_cost_kernel(const dt_rates *rates, double flops, double bytes) {
    return fmax(flops / rates->flops, bytes / rates->memory_bandwidth);
}

double dt_cost_transfer(const dt_rates *rates, int steps, double bytes) {
    return bytes > 0 ? steps * rates->latency + bytes / rates->bandwidth : 0;
}

dt_status dt_cost_reshard(const dt_spec *from, const dt_spec *to, double *seconds) {
    dt_route_bytes traffic = {0};
    DT_TRY(dt_route_count_bytes(from, to, &traffic));
    *seconds = dt_cost_transfer(&choosing, traffic.steps, traffic.most_bytes);
    return DT_OK;
}
