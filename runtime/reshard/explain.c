/* A plan in words. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "reshard/plan.h"
#include "reshard/route.h"

/* One line for each run of ranks with the same traffic. */
static void print_traffic(FILE *out, const dt_rank_bytes *bytes, int ranks) {
    for (int first = 0, last = 0; first < ranks; first = ++last) {
        while (last + 1 < ranks && bytes[last + 1].sent == bytes[first].sent &&
               bytes[last + 1].received == bytes[first].received) {
            last++;
        }
        if (first == last) {
            fprintf(out, "\n  rank %d: sends", first);
        } else {
            fprintf(out, "\n  ranks %d-%d: each sends", first, last);
        }
        fprintf(out, " %" PRId64 " bytes, receives %" PRId64 " bytes", bytes[first].sent,
                bytes[first].received);
    }
}

static dt_status print_step(FILE *out, const dt_spec *from, const dt_spec *to, int index) {
    int ranks = from->mesh->grid.world_size;
    dt_rank_bytes *bytes = calloc((size_t)ranks, sizeof *bytes);
    dt_status status = bytes ? DT_OK : dt_no_memory();
    for (int rank = 0; status == DT_OK && rank < ranks; rank++) {
        dt_plan *plan;
        status = dt_plan_for(from, to, rank, &plan);
        if (status == DT_OK) {
            const dt_step *step = &plan->steps[index];
            bytes[rank] = (dt_rank_bytes){step->bytes_sent, step->bytes_received};
        }
    }
    if (status == DT_OK) {
        print_traffic(out, bytes, ranks);
    }
    free(bytes);
    return status;
}

static dt_status print_plan(FILE *out, const dt_spec *from, const dt_spec *to,
                            const dt_rank_bytes *through_leaders) {
    if (from->device != to->device) { /* such a move is made on the CPU */
        DT_TRY(dt_spec_on(from, DT_DEVICE_CPU, &from));
        DT_TRY(dt_spec_on(to, DT_DEVICE_CPU, &to));
    }
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, 0, &plan));
    fputs(plan->text.chars, out);
    if (through_leaders) {
        fputs("\nthrough one leader on each host", out);
        print_traffic(out, through_leaders, from->mesh->grid.world_size);
        return DT_OK;
    }
    for (int i = 0; i < plan->step_count; i++) {
        const dt_step *step = &plan->steps[i];
        fprintf(out, "\nstep %d: %s, %s to %s", i + 1, dt_route_name(step->from, step->to),
                dt_placements_text(step->from).chars, dt_placements_text(step->to).chars);
        DT_TRY(print_step(out, from, to, i));
    }
    return DT_OK;
}

dt_status dt_plan_explain(const dt_spec *from, const dt_spec *to,
                          const dt_rank_bytes *through_leaders, char **text) {
    char *written = NULL;
    size_t length;
    FILE *out = open_memstream(&written, &length);
    if (!out) {
        return dt_no_memory();
    }
    dt_status status = print_plan(out, from, to, through_leaders);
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
