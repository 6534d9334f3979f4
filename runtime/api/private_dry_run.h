/* Dry runs, for `dtlua plan`: see profile/. Arrays have an entry for each rank. */
#ifndef DT_API_PRIVATE_DRY_RUN_H
#define DT_API_PRIVATE_DRY_RUN_H

#include "cost/rates.h"
#include "dtlua.h"

/* Before dt_init: this process is to play one rank of a job that does not exist. */
DT_API void dt_begin_dry_run(int32_t rank, int32_t size);

DT_API dt_status dt_dry_assume(const char *what, const char *line);
DT_API dt_status dt_dry_map_mesh(const dt_mesh *mesh, const int32_t *counterparts);

DT_API dt_status dt_dry_kernels(const dt_rates *rates, double *peak_bytes, double *flops,
                                double *seconds);

/* These arrays have an entry for each operation: see profile/replication.h. */
DT_API dt_status dt_dry_replication(const dt_rates *rates, double *flops, double *bytes,
                                    double *seconds);

/* An operation of the graph. */
typedef struct dt_dry_operation {
    const char *line;
    const char *call;
    double count;
    bool is_assumption; /* and `call` is its text */

    const char *collective; /* NULL unless it is one, which the rest describe */
    const dt_mesh *from_mesh;
    const dt_mesh *to_mesh;
    uint32_t axes; /* on which the placements differ */
    uint32_t gathered_axes;
    bool implicit;
    bool joins_next; /* in a bucket, which is one collective */
    dt_dtype dtype;
    char shape[400];
    char from[400];
    char to[400];
} dt_dry_operation;

DT_API int32_t dt_dry_count(void);
DT_API dt_status dt_dry_describe(int32_t index, dt_dry_operation *result);

/* For one call of a collective. */
DT_API dt_status dt_dry_price(int32_t index, const dt_rates *rates, double *bytes, double *seconds);

#endif
