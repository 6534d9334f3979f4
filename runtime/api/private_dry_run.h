/* Dry runs, for `dtlua plan`: see profile/. Arrays have an entry for each rank. */
#ifndef DT_API_PRIVATE_DRY_RUN_H
#define DT_API_PRIVATE_DRY_RUN_H

#include "dtlua.h"

/* Before dt_init: this process is to play one rank of a job that does not exist. */
DT_API void dt_begin_dry_run(int32_t rank, int32_t size);

/* What has happened so far: transfers with no site yet, values read, and sizes taken on trust. */
DT_API const int32_t *dt_dry_transfers(void);
DT_API const int32_t *dt_dry_reads(void);
DT_API const int32_t *dt_dry_guesses(void);

DT_API dt_status dt_dry_label(int32_t site);
DT_API dt_status dt_dry_liken(const dt_mesh *mesh, const int32_t *counterparts);

DT_API dt_status dt_dry_ranks(double flop_rate, double memory_rate, double *peaks, double *flops,
                              double *seconds);

typedef struct dt_dry_transfer {
    const char *kind; /* NULL for other work */
    const dt_mesh *from_mesh;
    const dt_mesh *to_mesh;
    uint32_t axes; /* on which the placements differ */
    int32_t site;
    int32_t implicit;
    int32_t steps;
    double count;
    dt_dtype dtype;
    char shape[400];
    char from[400];
    char to[400];
} dt_dry_transfer;

DT_API int32_t dt_dry_count(void);
DT_API dt_status dt_dry_describe(int32_t index, dt_dry_transfer *transfer, double *bytes);

#endif
