/* The layouts of buckets. */
#include "layout/bucket.h"

dt_status dt_bucket_spec(const dt_spec *like, unsigned axes, int64_t rows, int64_t length,
                         const dt_spec **result) {
    dt_spec draft = {.mesh = like->mesh,
                     .device = like->device,
                     .dtype = like->dtype,
                     .ndim = 3,
                     .shape = {1, rows, length}};
    for (int axis = 0; axis < dt_spec_axes(like); axis++) {
        dt_placement had = like->placements[axis];
        if (axes >> axis & 1) {
            draft.placements[axis] = dt_is_sharded(had) ? dt_cut(1, 1) : had;
        } else if (had.kind != DT_REPLICATE) {
            draft.placements[axis] = dt_cut(0, 1);
            draft.shape[0] *= like->mesh->grid.shape[axis];
        }
    }
    return dt_spec_intern(&draft, result);
}

/* A cut without sizes gives its first rank a full share. */
dt_status dt_largest_piece(const dt_spec *spec, int64_t *numel) {
    int positions = dt_axes_of_kind(spec, DT_SIZED_SHARD) ? spec->mesh->size : 1;
    dt_status status = DT_OK;
    *numel = 0;
    for (int position = 0; status == DT_OK && position < positions; position++) {
        dt_piece piece;
        status = dt_piece_init(&piece, spec, position);
        *numel = dt_max(*numel, piece.numel);
        dt_piece_destroy(&piece);
    }
    return status;
}
