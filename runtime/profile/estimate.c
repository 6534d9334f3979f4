/* Ranks whose pieces all have the same shapes have the same figures, so each such class is worked
 * out once. A thousand ranks usually make a handful. */
#include "profile/estimate.h"

#include <math.h>

#include "base/hash.h"
#include "comm/comm.h"
#include "reshard/plan.h"

typedef struct extent {
    int ndim;
    double bytes;
    double numel;
    int64_t shape[DT_MAX_DIMS];
} extent;

static dt_status measure(const dt_spec *spec, int32_t rank, extent *result) {
    *result = (extent){0};
    if (!spec) {
        return DT_OK;
    }
    dt_piece piece;
    dt_status status = dt_piece_init(&piece, spec, dt_op_counts_position(spec->mesh, rank));
    *result = (extent){piece.ndim, (double)piece.numel * dt_dtype_size(spec->dtype),
                       .numel = (double)piece.numel};
    memcpy(result->shape, piece.shape, (size_t)piece.ndim * sizeof *piece.shape);
    dt_piece_destroy(&piece);
    return status;
}

/* Gives each rank the lowest one of its class. The caller frees the array. */
static dt_status classify(int32_t **leaders) {
    uint64_t *hashes = calloc((size_t)dt_world.size, sizeof *hashes);
    *leaders = calloc((size_t)dt_world.size, sizeof **leaders);
    dt_status status = hashes && *leaders ? DT_OK : dt_no_memory();
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        for (int64_t i = 0; status == DT_OK && i < dt_dry_counts.specs.count; i++) {
            extent piece;
            status = measure(dt_dry_counts.specs.items[i], rank, &piece);
            hashes[rank] =
                dt_hash(piece.shape, sizeof piece.shape, hashes[rank] + (piece.numel > 0));
        }
        int32_t leader = 0;
        while (hashes[leader] != hashes[rank]) {
            leader++;
        }
        (*leaders)[rank] = leader;
    }
    free(hashes);
    return status;
}

static dt_status find_peak(int32_t rank, double *peak) {
    const dt_op_counts *counts = &dt_dry_counts;
    double *sizes = malloc(((size_t)counts->specs.count + 1) * sizeof *sizes);
    dt_status status = sizes ? DT_OK : dt_no_memory();
    for (int64_t i = 0; status == DT_OK && i < counts->specs.count; i++) {
        extent piece;
        status = measure(counts->specs.items[i], rank, &piece);
        sizes[i + 1] = piece.bytes;
    }
    double live = *peak = 0;
    for (int64_t i = 0; status == DT_OK && i < counts->events.count; i++) {
        int32_t event = counts->events.items[i];
        live += event > 0 ? sizes[event] : -sizes[-event];
        *peak = live > *peak ? live : *peak;
    }
    free(sizes);
    return status;
}

dt_status dt_estimate_peaks(double *bytes) {
    int32_t *leaders;
    dt_status status = classify(&leaders);
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        if (leaders[rank] == rank) {
            status = find_peak(rank, &bytes[rank]);
        }
        bytes[rank] = bytes[leaders[rank]];
    }
    free(leaders);
    return status;
}

dt_status dt_estimate_transfer(const dt_tally *tally, double *bytes) {
    const dt_mesh *mesh = tally->key.specs[0]->mesh;
    DT_TRY(dt_plan_received(tally->key.specs[1], tally->key.specs[0], bytes));
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        int position = dt_op_counts_position(mesh, rank);
        bytes[rank] = position < 0 ? 0 : bytes[mesh->ranks[position]];
    }
    return DT_OK;
}

/* Products and attention only: other kernels are bound by memory. */
static double count_flops(const char *name, const extent *pieces) {
    const extent *out = &pieces[0];
    const extent *first = &pieces[1];
    double width = first->ndim ? (double)first->shape[first->ndim - 1] : 0;
    if (strcmp(name, "matmul") == 0 || strcmp(name, "linear") == 0) {
        return 2 * out->numel * width;
    }
    if (strcmp(name, "contract") == 0) {
        return 2 * first->numel * (double)out->shape[1];
    }
    if (strcmp(name, "attention_backward") == 0) { /* three products like q's, two like out's */
        return 2 * (3 * out->numel + 2 * pieces[6].numel) * (double)pieces[4].shape[2];
    }
    return strcmp(name, "attention") == 0
               ? 2 * (first->numel + out->numel) * (double)pieces[2].shape[2]
               : 0;
}

static dt_status time_kernels(int32_t rank, double flop_rate, double memory_rate, double *flops,
                              double *seconds) {
    *flops = *seconds = 0;
    for (int64_t i = 0; i < dt_dry_counts.tallies.count; i++) {
        const dt_tally *tally = dt_dry_counts.tallies.items[i];
        extent pieces[DT_WORK_TENSORS];
        double bytes = 0;
        for (int j = 0; j < DT_WORK_TENSORS; j++) {
            DT_TRY(measure(tally->key.specs[j], rank, &pieces[j]));
            bytes += pieces[j].bytes;
        }
        if (tally->key.kind != DT_WORK_TRANSFER && pieces->numel > 0) {
            double each = count_flops(tally->key.name, pieces);
            *flops += (double)tally->count * each;
            *seconds += (double)tally->count * fmax(each / flop_rate, bytes / memory_rate);
        }
    }
    return DT_OK;
}

dt_status dt_estimate_kernels(double flop_rate, double memory_rate, double *flops,
                              double *seconds) {
    int32_t *leaders;
    dt_status status = classify(&leaders);
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        if (leaders[rank] == rank) {
            status = time_kernels(rank, flop_rate, memory_rate, &flops[rank], &seconds[rank]);
        }
        flops[rank] = flops[leaders[rank]];
        seconds[rank] = seconds[leaders[rank]];
    }
    free(leaders);
    return status;
}
