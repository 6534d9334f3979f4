/* The machine, as the cost model sees it. Lua fills this in too, so it holds plain C types. */
#ifndef DT_COST_RATES_H
#define DT_COST_RATES_H

typedef struct dt_rates {
    double flops;            /* per second */
    double memory_bandwidth; /* bytes per second */
    double bandwidth;        /* bytes per second into a rank */
    double latency;          /* seconds per step of a collective */
} dt_rates;

#endif
