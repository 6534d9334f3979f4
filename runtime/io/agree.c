/* Turning a failure on one rank into the same error on all. */
#include "io/agree.h"

#include <stdio.h>
#include <stdlib.h>

#include "comm/comm.h"

enum {
    MAX_TEXT = 2048
};

/* Gives every rank the error text of the one at a position. */
static dt_status gather_failure(const dt_mesh *mesh, int ranks, int position, dt_status failure) {
    char mine[MAX_TEXT] = "";
    snprintf(mine, sizeof mine, "%s", dt_last_error());
    char(*all)[MAX_TEXT] = malloc((size_t)ranks * sizeof *all);
    if (!all) {
        return dt_no_memory();
    }
    dt_status status = dt_comm_all_gather(mesh, "reporting a failure", mine, sizeof mine, all);
    if (status == DT_OK) {
        status = dt_fail(failure, "%s", all[position]);
    }
    free(all);
    return status;
}

dt_status dt_agree(const dt_mesh *mesh, const char *what, dt_status mine) {
    int ranks = mesh ? mesh->size : dt_world.size;
    dt_status *all = malloc((size_t)ranks * sizeof *all);
    if (!all) {
        return dt_no_memory();
    }
    dt_status status = dt_comm_all_gather(mesh, what, &mine, sizeof mine, all);
    for (int position = 0; status == DT_OK && position < ranks; position++) {
        if (all[position] != DT_OK) {
            status = gather_failure(mesh, ranks, position, all[position]);
        }
    }
    free(all);
    return status;
}
