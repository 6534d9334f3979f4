/* What a dry run does, in terms that hold for every rank: specs, never local sizes. */
#ifndef DT_PROFILE_OP_COUNTS_H
#define DT_PROFILE_OP_COUNTS_H

#include "base/list.h"
#include "tensor/work.h"

/* Work of one kind on one list of specs, from one place in the script. */
typedef struct dt_tally {
    dt_entry entry;
    struct {
        const char *name;
        const dt_spec *specs[DT_WORK_TENSORS];
        int64_t kind;
        int64_t site; /* of a transfer; see dt_op_counts_label */
        int64_t implicit;
    } key;
    int64_t count;
} dt_tally;

/* Other ranks have meshes of their own where this one has `mesh`, and do there as its ranks do. */
typedef struct dt_mesh_mapping {
    const dt_mesh *mesh;
    int32_t *counterparts; /* by world rank; -1 for none */
} dt_mesh_mapping;

typedef struct dt_op_counts {
    DT_LIST(const dt_spec *) specs; /* of all storage */
    DT_LIST(int32_t) events;        /* n + 1 allocates a tensor of spec n, and -n - 1 frees one */
    DT_LIST(dt_tally *) tallies;    /* in the order of first appearance */
    DT_LIST(dt_mesh_mapping) mesh_mappings;
    int32_t unlabelled; /* transfers */
    dt_status failure;
} dt_op_counts;

extern dt_op_counts dt_dry_counts;

/* From here on, work is counted and not done. */
void dt_op_counts_open(void);

/* Says where in the script the transfers since the last label came from. */
dt_status dt_op_counts_label(int64_t site);

/* A rank's part in a mesh: its position, that of its counterpart, or -1. A plain tensor is 0. */
int dt_op_counts_position(const dt_mesh *mesh, int32_t rank);

#endif
