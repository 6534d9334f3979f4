/* Recording a run of kernels once, to launch them all with one call.
 *
 * A graph holds addresses, so its arrays must stay where they are. Scratch memory that its kernels
 * take stays its own until it is destroyed. */
#ifndef DT_DEVICE_GRAPHS_H
#define DT_DEVICE_GRAPHS_H

#include "base/status.h"

typedef struct dt_graph dt_graph;

typedef struct dt_graphs {
    /* Kernels between the two calls are recorded, and do not run. Each has been run before. `end`
     * takes their status, and gives NULL if they failed or cannot be recorded; the device is then
     * as it was before `begin`. */
    dt_status (*begin)(void);
    dt_graph *(*end)(dt_status status);

    dt_status (*launch)(dt_graph *graph);

    /* It may still be running. */
    void (*destroy)(dt_graph *graph);
} dt_graphs;

#endif
