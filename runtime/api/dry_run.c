/* Entry points for dry runs. */
#include "api/entry.h"
#include "api/private_dry_run.h"
#include "base/context.h"
#include "comm/comm.h"
#include "device/meta/meta.h"
#include "profile/estimate.h"
#include "reshard/route.h"
#include "tensor/border.h"

void dt_begin_dry_run(int32_t rank, int32_t size) {
    dt_context.dry_run = true;
    dt_world = (dt_job){rank, size};
    dt_op_counts_open();
}

const int32_t *dt_dry_transfers(void) {
    return &dt_dry_counts.unlabelled;
}

const int32_t *dt_dry_reads(void) {
    return &dt_context.assumed.zeros;
}

const int32_t *dt_dry_guesses(void) {
    return &dt_context.assumed.equal_pieces;
}

dt_status dt_dry_label(int32_t site) {
    return dt_op_counts_label(site);
}

dt_status dt_dry_liken(const dt_mesh *mesh, const int32_t *counterparts) {
    size_t bytes = (size_t)dt_world.size * sizeof *counterparts;
    DT_TRY(DT_LIST_RESERVE(&dt_dry_counts.mesh_mappings, 1));
    int32_t *copy = malloc(bytes);
    if (!copy) {
        return dt_no_memory();
    }
    memcpy(copy, counterparts, bytes);
    dt_dry_counts.mesh_mappings.items[dt_dry_counts.mesh_mappings.count++] =
        (dt_mesh_mapping){mesh, copy};
    return DT_OK;
}

dt_status dt_dry_ranks(double flop_rate, double memory_rate, double *peaks, double *flops,
                       double *seconds) {
    DT_TRY(dt_dry_counts.failure);
    DT_TRY(dt_estimate_peaks(peaks));
    return dt_estimate_kernels(flop_rate, memory_rate, flops, seconds);
}

int32_t dt_dry_count(void) {
    return (int32_t)dt_dry_counts.tallies.count;
}

dt_status dt_dry_describe(int32_t index, dt_dry_transfer *transfer, double *bytes) {
    const dt_tally *tally = dt_dry_counts.tallies.items[index];
    const dt_spec *to = tally->key.specs[0];
    const dt_spec *from = tally->key.specs[1];
    *transfer = (dt_dry_transfer){0};
    if (tally->key.kind != DT_WORK_TRANSFER) {
        return DT_OK;
    }
    dt_spec middle;
    *transfer = (dt_dry_transfer){.kind = dt_route_name(from, to),
                                  .from_mesh = from->mesh,
                                  .to_mesh = to->mesh,
                                  .site = (int32_t)tally->key.site,
                                  .implicit = (int32_t)tally->key.implicit,
                                  .steps = 1 + dt_route_stopover(from, to, &middle),
                                  .count = (double)tally->count,
                                  .dtype = to->dtype};
    for (int axis = 0; from->mesh == to->mesh && axis < dt_spec_axes(to); axis++) {
        dt_placement had = from->placements[axis];
        bool shifted = dt_is_sharded(had) && memcmp(&from->margins[had.dim], &to->margins[had.dim],
                                                    sizeof(dt_margins)) != 0;
        bool moves =
            had.kind != DT_REPLICATE && (shifted || !dt_same_placement(had, to->placements[axis]));
        transfer->axes |= (uint32_t)moves << axis;
    }
    memcpy(transfer->shape, dt_shape_text((int)to->ndim, to->shape).chars, sizeof transfer->shape);
    memcpy(transfer->from, dt_placements_text(from).chars, sizeof transfer->from);
    memcpy(transfer->to, dt_placements_text(to).chars, sizeof transfer->to);
    return dt_estimate_transfer(tally, bytes);
}
