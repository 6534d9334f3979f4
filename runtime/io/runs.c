/* Turning a piece's index ranges into runs of a file's bytes. */
#include "io/runs.h"

/* One dim of the piece. */
typedef struct extent {
    const dt_range *ranges;
    int64_t count;
    int64_t bytes;         /* of one index, with all of the later dims */
    int64_t step;          /* bytes between neighbouring indices in the file */
    const dt_batch *batch; /* NULL unless the indices are its rows */
} extent;

typedef struct walk {
    int ndim;
    extent dims[DT_MAX_DIMS]; /* the slowest in the file comes first */
    dt_range run;             /* not visited yet, because the next bytes may continue it */
    dt_run_visitor *visit;
    void *context;
} walk;

static dt_status add_bytes(walk *runs, int64_t offset, int64_t bytes) {
    if (offset != runs->run.hi) {
        if (runs->run.lo < runs->run.hi) {
            DT_TRY(runs->visit(runs->context, runs->run));
        }
        runs->run.lo = offset;
    }
    runs->run.hi = offset + bytes;
    return DT_OK;
}

static dt_status add_dim(walk *runs, int dim, int64_t offset) {
    const extent *along = &runs->dims[dim];
    bool last = dim == runs->ndim - 1;
    for (const dt_range *range = along->ranges; range < along->ranges + along->count; range++) {
        if (last && !along->batch) {
            DT_TRY(add_bytes(runs, offset + range->lo * along->step,
                             (range->hi - range->lo) * along->step));
            continue;
        }
        for (int64_t i = range->lo; i < range->hi; i++) {
            int64_t at =
                offset + (along->batch ? dt_batch_sample(along->batch, i) : i) * along->step;
            DT_TRY(last ? add_bytes(runs, at, along->bytes) : add_dim(runs, dim + 1, at));
        }
    }
    return DT_OK;
}

dt_status dt_visit_runs(const dt_stored *stored, const dt_batch *batch, const dt_piece *piece,
                        dt_run_visitor *visit, void *context) {
    walk runs = {.visit = visit, .context = context};
    int64_t bytes = stored->element_bytes;
    for (int at = piece->ndim - 1; at >= 0; at--) {
        int d = stored->column_major ? piece->ndim - 1 - at : at;
        extent *along = &runs.dims[at];
        *along = (extent){piece->ranges[d], piece->count[d], bytes, bytes, d == 0 ? batch : NULL};
        if (d == 0 && stored->window_stride > 0) {
            along->step = stored->window_stride * stored->element_bytes;
        } else {
            bytes *= stored->shape[d];
        }
        /* The last dims that the piece holds whole are left out: they are part of every run. */
        if (runs.ndim == 0 && (along->batch || piece->shape[d] < piece->global[d])) {
            runs.ndim = at + 1;
        }
    }
    DT_TRY(runs.ndim == 0 ? add_bytes(&runs, stored->offset, bytes)
                          : add_dim(&runs, 0, stored->offset));
    return visit(context, runs.run);
}
