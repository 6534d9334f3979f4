/* Entry points for dry runs. */
#include "profile/dry_run.h"

#include "api/entry.h"
#include "api/private_dry_run.h"
#include "base/context.h"
#include "comm/comm.h"
#include "profile/estimate.h"
#include "profile/replication.h"
#include "reshard/route.h"
#include "tensor/transfer.h"

void dt_begin_dry_run(int32_t rank, int32_t size) {
    dt_context.dry_run = true;
    dt_world = (dt_job){rank, size};
    dt_dry_run_start();
}

dt_status dt_dry_assume(const char *what, const char *line) {
    return dt_ir_add_assumption(dt_ir_recording(), what, line);
}

dt_status dt_dry_map_mesh(const dt_mesh *mesh, const int32_t *counterparts) {
    return dt_dry_run_map_mesh(mesh, counterparts);
}

dt_status dt_dry_kernels(const dt_rates *rates, double *peak_bytes, double *flops,
                         double *seconds) {
    const dt_ir *graph;
    DT_TRY(dt_dry_run_graph(&graph));
    dt_late_state late;
    dt_status status = dt_find_late_state(graph, &late);
    if (status == DT_OK) {
        status = dt_estimate_kernels(graph, &late, rates, peak_bytes, flops, seconds);
    }
    if (status == DT_OK && late.allocations.count > 0) {
        status =
            dt_dry_assume("more steps follow this only one, so the peak counts the optimizer's "
                          "state from its start",
                          late.site ? late.site->line : "?");
    }
    free(late.allocations.items);
    return status;
}

dt_status dt_dry_replication(const dt_rates *rates, double *flops, double *bytes, double *seconds) {
    return dt_find_replication(dt_ir_recording(), rates, flops, bytes, seconds);
}

int32_t dt_dry_count(void) {
    return (int32_t)dt_ir_recording()->operations.count;
}

static void describe_collective(const dt_spec *from, const dt_spec *to, dt_dry_operation *result) {
    result->collective = dt_route_name(from, to);
    result->from_mesh = from->mesh;
    result->to_mesh = to->mesh;
    result->dtype = to->dtype;
    result->gathered_axes = dt_gathered_axes(from, to);
    for (int axis = 0; from->mesh == to->mesh && axis < dt_spec_axes(to); axis++) {
        dt_placement had = from->placements[axis];
        bool shifted = dt_is_sharded(had) && memcmp(&from->margins[had.dim], &to->margins[had.dim],
                                                    sizeof(dt_margins)) != 0;
        bool moves =
            had.kind != DT_REPLICATE && (shifted || !dt_same_placement(had, to->placements[axis]));
        result->axes |= (uint32_t)moves << axis;
    }
    memcpy(result->shape, dt_shape_text_of(to).chars, sizeof result->shape);
    memcpy(result->from, dt_placements_text(from).chars, sizeof result->from);
    memcpy(result->to, dt_placements_text(to).chars, sizeof result->to);
}

static bool joins_next(const dt_ir_operation *transfer) {
    dt_work work = dt_ir_work(transfer);
    return dt_mode_of(&work)->joins_next;
}

dt_status dt_dry_describe(int32_t index, dt_dry_operation *result) {
    const dt_ir_operation *operation = dt_ir_recording()->operations.items[index];
    const dt_ir_site *site = operation->site;
    const dt_spec *from;
    const dt_spec *to;
    DT_TRY(dt_dry_run_transfer(operation, &from, &to));
    *result = (dt_dry_operation){site ? site->line : "?", site ? site->call : "?",
                                 (double)operation->count, operation->kind == DT_IR_ASSUMPTION,
                                 .implicit = operation->implicit};
    if (to) {
        describe_collective(from, to, result);
        result->joins_next = joins_next(operation);
    }
    return DT_OK;
}

dt_status dt_dry_price(int32_t index, const dt_rates *rates, double *bytes, double *seconds) {
    const dt_spec *from;
    const dt_spec *to;
    const dt_ir_operation *operation = dt_ir_recording()->operations.items[index];
    DT_TRY(dt_dry_run_transfer(operation, &from, &to));
    dt_rates own = *rates;
    own.latency = joins_next(operation) ? 0 : own.latency;
    return dt_estimate_reshard(from, to, &own, bytes, seconds);
}
