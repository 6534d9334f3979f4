/* Ranks whose pieces all have the same shapes have the same figures, so each such class is worked
 * out once. A thousand ranks usually make a handful. */
#include "profile/estimate.h"

#include "base/hash.h"
#include "comm/comm.h"
#include "dispatch/launch.h"
#include "profile/dry_run.h"
#include "reshard/route.h"

/* What one node of an operation costs a rank. */
typedef struct price {
    double growth; /* of its memory, in bytes */
    double flops;
    double seconds;
    double bytes;
} price;

static dt_status find_price(const dt_ir_operation *operation, const dt_rates *rates, int32_t rank,
                            price *result) {
    bool is_kernel = operation->kind == DT_IR_WORK && operation->work.kind != DT_WORK_VIEW &&
                     !(operation->work.kind == DT_WORK_TRANSFER && operation->views->spec->mesh);
    bool is_memory = operation->kind == DT_IR_ALLOCATE || operation->kind == DT_IR_FREE;
    dt_piece pieces[DT_WORK_TENSORS];
    int count = 0;
    double bytes = 0;
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && (is_kernel || is_memory) && i < operation->view_count; i++) {
        const dt_spec *spec = operation->views[i].spec;
        if (spec) {
            status = dt_piece_init(&pieces[count], spec, dt_dry_run_position(spec->mesh, rank));
            bytes += (double)pieces[count++].numel * dt_dtype_size(spec->dtype);
        }
    }
    *result = (price){.growth = !is_memory ? 0 : operation->kind == DT_IR_FREE ? -bytes : bytes};
    if (status == DT_OK && is_kernel && count > 0 && pieces->numel > 0) {
        dt_work work = dt_ir_work(operation);
        result->flops = dt_work_flops(&work, pieces);
        result->bytes = bytes;
        result->seconds = dt_cost_kernel(rates, result->flops, bytes);
    }
    while (count > 0) {
        dt_piece_destroy(&pieces[--count]);
    }
    return status;
}

static dt_status hash_piece(const dt_spec *spec, int32_t rank, uint64_t *hash) {
    dt_piece piece;
    dt_status status = dt_piece_init(&piece, spec, dt_dry_run_position(spec->mesh, rank));
    *hash =
        dt_hash(piece.shape, (size_t)piece.ndim * sizeof *piece.shape, *hash + (piece.numel > 0));
    dt_piece_destroy(&piece);
    return status;
}

/* Ranks with one hash are of one class. */
static dt_status hash_rank(const dt_ir *graph, const dt_rates *rates, int32_t rank,
                           uint64_t *hash) {
    for (int64_t i = 0; i < graph->operations.count; i++) {
        const dt_ir_operation *operation = graph->operations.items[i];
        dt_work work = operation->kind == DT_IR_WORK ? dt_ir_work(operation) : (dt_work){0};
        if (operation->kind == DT_IR_ALLOCATE) {
            DT_TRY(hash_piece(operation->views->spec, rank, hash));
        } else if (dt_work_is_positional(&work)) {
            price own;
            DT_TRY(find_price(operation, rates, rank, &own));
            *hash = dt_hash(&own.flops, sizeof own.flops, *hash);
        }
    }
    return DT_OK;
}

dt_status dt_estimate_work(const dt_ir_operation *operation, const dt_rates *rates, int32_t rank,
                           dt_work_cost *cost) {
    price found;
    DT_TRY(find_price(operation, rates, rank, &found));
    *cost = (dt_work_cost){found.flops, found.bytes, found.seconds};
    return DT_OK;
}

static double find_peak(const dt_ir *graph, const dt_late_state *late, const price *prices) {
    const dt_ir_node *nodes = graph->nodes.items;
    double live = 0;
    double peak = 0;
    int64_t next = 0; /* of the allocations that have been counted early */
    for (int64_t i = 0; i < graph->nodes.count; i++) {
        for (int64_t j = 0; i == late->start && j < late->allocations.count; j++) {
            live += prices[nodes[late->allocations.items[j]].operation].growth;
        }
        bool counted = next < late->allocations.count && late->allocations.items[next] == i;
        next += counted;
        live += counted ? 0 : prices[nodes[i].operation].growth;
        peak = live > peak ? live : peak;
    }
    return peak;
}

static dt_status price_rank(const dt_ir *graph, const dt_late_state *late, const dt_rates *rates,
                            int32_t rank, price *total) {
    price *prices = calloc((size_t)graph->operations.count + 1, sizeof *prices);
    dt_status status = prices ? DT_OK : dt_no_memory();
    for (int64_t i = 0; status == DT_OK && i < graph->operations.count; i++) {
        const dt_ir_operation *operation = graph->operations.items[i];
        status = find_price(operation, rates, rank, &prices[i]);
        total->flops += (double)operation->count * prices[i].flops;
        total->seconds += (double)operation->count * prices[i].seconds;
    }
    total->growth = status == DT_OK ? find_peak(graph, late, prices) : 0;
    free(prices);
    return status;
}

dt_status dt_estimate_kernels(const dt_ir *graph, const dt_late_state *late, const dt_rates *rates,
                              double *peak_bytes, double *flops, double *seconds) {
    uint64_t *hashes = calloc((size_t)dt_world.size, sizeof *hashes);
    dt_status status = hashes ? DT_OK : dt_no_memory();
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        status = hash_rank(graph, rates, rank, &hashes[rank]);
        int32_t like = 0;
        while (hashes[like] != hashes[rank]) {
            like++;
        }
        price total = {0};
        if (like < rank) {
            total = (price){peak_bytes[like], flops[like], .seconds = seconds[like]};
        } else if (status == DT_OK) {
            status = price_rank(graph, late, rates, rank, &total);
        }
        peak_bytes[rank] = total.growth;
        flops[rank] = total.flops;
        seconds[rank] = total.seconds;
    }
    free(hashes);
    return status;
}

dt_status dt_estimate_reshard(const dt_spec *from, const dt_spec *to, const dt_rates *rates,
                              double *bytes, double *seconds) {
    dt_route_bytes traffic = {.received = memset(bytes, 0, (size_t)dt_world.size * sizeof *bytes)};
    DT_TRY(dt_route_count_bytes(from, to, &traffic));
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        int position = dt_dry_run_position(to->mesh, rank);
        bytes[rank] = position < 0 ? 0 : bytes[to->mesh->ranks[position]];
        seconds[rank] = dt_cost_transfer(rates, traffic.steps, bytes[rank]);
    }
    return DT_OK;
}
