/* A plan in words. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "reshard/plan.h"
#include "reshard/route.h"

/* One line for each run of ranks with the same traffic. */
static dt_status print_traffic(FILE *out, const dt_spec *from, const dt_spec *to, int index) {
    int size = from->mesh->grid.world_size;
    const dt_step *run = NULL;
    int first = 0;
    for (int rank = 0; rank <= size; rank++) {
        const dt_step *step = NULL;
        if (rank < size) {
            dt_plan *plan;
            DT_TRY(dt_plan_for(from, to, rank, &plan));
            step = &plan->steps[index];
        }
        if (run && step && step->bytes_sent == run->bytes_sent &&
            step->bytes_received == run->bytes_received) {
            continue;
        }
        if (run) {
            if (first == rank - 1) {
                fprintf(out, "\n  rank %d: sends", first);
            } else {
                fprintf(out, "\n  ranks %d-%d: each sends", first, rank - 1);
            }
            fprintf(out, " %" PRId64 " bytes, receives %" PRId64 " bytes", run->bytes_sent,
                    run->bytes_received);
        }
        run = step;
        first = rank;
    }
    return DT_OK;
}

static dt_status print_plan(FILE *out, const dt_spec *from, const dt_spec *to) {
    if (from->device != to->device) { /* such a move is made on the CPU */
        DT_TRY(dt_spec_on(from, DT_DEVICE_CPU, &from));
        DT_TRY(dt_spec_on(to, DT_DEVICE_CPU, &to));
    }
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, 0, &plan));
    fputs(plan->text.chars, out);
    for (int i = 0; i < plan->step_count; i++) {
        const dt_step *step = &plan->steps[i];
        fprintf(out, "\nstep %d: %s, %s to %s", i + 1, dt_route_name(step->from, step->to),
                dt_placements_text(step->from).chars, dt_placements_text(step->to).chars);
        DT_TRY(print_traffic(out, from, to, i));
    }
    return DT_OK;
}

dt_status dt_plan_explain(const dt_spec *from, const dt_spec *to, char **text) {
    char *written = NULL;
    size_t length;
    FILE *out = open_memstream(&written, &length);
    if (!out) {
        return dt_no_memory();
    }
    dt_status status = print_plan(out, from, to);
    if (fclose(out) != 0 && status == DT_OK) {
        status = dt_no_memory();
    }
    if (status == DT_OK) {
        *text = written;
    } else {
        free(written);
    }
    return status;
}
