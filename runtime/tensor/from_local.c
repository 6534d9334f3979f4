/* Wrapping each rank's piece as one distributed tensor, after checking that the pieces fit. */
#include <stdlib.h>
#include <string.h>

#include "base/context.h"
#include "base/settings.h"
#include "comm/comm.h"
#include "layout/cuts.h"
#include "tensor/border.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/replica_writes.h"
#include "tensor/replicas.h"
#include "tensor/work.h"

/* What a rank tells the others about its piece. */
typedef struct report {
    int64_t dtype;
    int64_t ndim;
    int64_t shape[DT_MAX_DIMS];
    uint64_t checksum;
} report;

static dt_status check_alike(const dt_mesh *mesh, const report *all) {
    for (int position = 1; position < mesh->size; position++) {
        const report *other = &all[position];
        if (other->dtype != all->dtype || other->ndim != all->ndim) {
            return dt_invalid(
                "pieces must have one dtype and number of dims, but rank %d has %s %s "
                "and rank %d has %s %s",
                mesh->ranks[0], dt_dtype_name((dt_dtype)all->dtype),
                dt_shape_text((int)all->ndim, all->shape).chars, mesh->ranks[position],
                dt_dtype_name((dt_dtype)other->dtype),
                dt_shape_text((int)other->ndim, other->shape).chars);
        }
    }
    return DT_OK;
}

/* The shape that the pieces add up to. Without reports, all are like `mine`. The cuts are even, or
 * follow the pieces if `sized`. */
static dt_status add_up(const dt_mesh *mesh, const dt_placement *placements, const report *mine,
                        const report *all, bool sized, const dt_spec **result) {
    dt_placement even[DT_MAX_AXES] = {0};
    for (int axis = 0; placements && axis < mesh->grid.ndim; axis++) {
        dt_placement given = placements[axis];
        even[axis] = given.kind == DT_SIZED_SHARD ? dt_cut(given.dim, given.parts) : given;
    }
    DT_TRY(dt_spec_create(mesh, even, 0, (dt_dtype)mine->dtype, mine->ndim, mine->shape, result));
    dt_spec draft = **result;
    int64_t *lengths = malloc((size_t)mesh->size * sizeof *lengths);
    dt_status status = lengths ? DT_OK : dt_no_memory();
    for (int d = 0; status == DT_OK && d < draft.ndim; d++) {
        int64_t total = 0;
        for (int position = 0; status == DT_OK && position < mesh->size; position++) {
            lengths[position] = (all ? &all[position] : mine)->shape[d];
            if (__builtin_add_overflow(total, lengths[position], &total)) {
                status = dt_invalid("the pieces are too large: their total size overflows");
            }
        }
        draft.shape[d] = status == DT_OK ? lengths[0] : 0;
        status = status == DT_OK ? dt_cut_to_lengths(&draft, d, lengths) : status;
    }
    free(lengths);
    if (!sized) {
        memcpy(draft.placements, (*result)->placements, sizeof draft.placements);
    }
    return status == DT_OK ? dt_spec_intern(&draft, result) : status;
}

static dt_status misfit(const dt_spec *spec, const report *all, const report *mine) {
    dt_text found = {""};
    dt_text needed = {""};
    int ndim = (int)spec->ndim;
    for (int position = 0; position < spec->mesh->size; position++) {
        dt_piece piece;
        if (dt_piece_init(&piece, spec, position) == DT_OK) {
            dt_text_add(&needed, "%s%s", position ? ", " : "",
                        dt_shape_text(ndim, piece.shape).chars);
        }
        dt_piece_destroy(&piece);
        if (all) {
            dt_text_add(&found, "%s%s", position ? ", " : "pieces of shapes ",
                        dt_shape_text(ndim, all[position].shape).chars);
        }
    }
    if (!all) {
        dt_text_add(&found, "rank %d's piece of shape %s", dt_world.rank,
                    dt_shape_text(ndim, mine->shape).chars);
    }
    return dt_invalid(
        "%s %s not fit %s on %s, which cuts %s as %s%s", found.chars, all ? "do" : "does",
        dt_placements_text(spec).chars, dt_mesh_text(spec->mesh).chars,
        dt_shape_text(ndim, spec->shape).chars, needed.chars,
        all || !dt_sharded_axes(spec) ? "" : "; for pieces of other sizes, give no shape");
}

static dt_status check_pieces(const dt_spec *spec, const report *all) {
    const dt_mesh *mesh = spec->mesh;
    for (int position = 0; position < mesh->size; position++) {
        dt_piece piece;
        dt_status status = dt_piece_init(&piece, spec, position);
        bool fits =
            memcmp(piece.shape, all[position].shape, (size_t)spec->ndim * sizeof(int64_t)) == 0;
        dt_piece_destroy(&piece);
        DT_TRY(status);
        if (!fits) {
            return misfit(spec, all, NULL);
        }
        int first = dt_first_replica(spec, position);
        if (all[position].checksum != all[first].checksum) {
            return dt_invalid("ranks %d and %d are replicas under %s, but their values differ",
                              mesh->ranks[first], mesh->ranks[position],
                              dt_placements_text(spec).chars);
        }
    }
    return DT_OK;
}

/* Every rank reaches the same result, because each checks all the reports. */
static dt_status agree(const dt_mesh *mesh, const dt_placement *placements, const int64_t *shape,
                       const report *mine, report *all, const dt_spec **result) {
    DT_TRY(dt_comm_all_gather(mesh, "from_local", mine, sizeof *mine, all));
    dt_context.effects++;
    DT_TRY(check_alike(mesh, all));
    if (shape) {
        DT_TRY(
            dt_spec_create(mesh, placements, 0, (dt_dtype)mine->dtype, mine->ndim, shape, result));
    } else {
        DT_TRY(add_up(mesh, placements, mine, all, false, result));
        if (check_pieces(*result, all) == DT_OK) {
            return DT_OK;
        }
        DT_TRY(add_up(mesh, placements, mine, all, true, result));
    }
    return check_pieces(*result, all);
}

static dt_status find_spec(dt_tensor *piece, const dt_mesh *mesh, const dt_placement *placements,
                           const int64_t *shape, bool check, const dt_spec **result) {
    report mine = {.dtype = piece->spec->dtype, .ndim = piece->spec->ndim};
    memcpy(mine.shape, piece->spec->shape, sizeof mine.shape);
    if (mesh->home >= 0 && (check || !shape) && !dt_context.dry_run) {
        if (check) {
            DT_TRY(dt_piece_checksum(piece, &mine.checksum));
        }
        report *all = calloc((size_t)mesh->size, sizeof *all);
        dt_status status =
            all ? agree(mesh, placements, shape, &mine, all, result) : dt_no_memory();
        free(all);
        return status;
    }
    if (!shape) {
        DT_TRY(add_up(mesh, placements, &mine, NULL, false, result));
        if (dt_context.dry_run && dt_sharded_axes(*result)) {
            dt_context.observers.assumption("from_local was given no shape, so all ranks' pieces "
                                            "were taken to equal this one's");
        }
        return DT_OK;
    }
    DT_TRY(dt_spec_create(mesh, placements, 0, piece->spec->dtype, mine.ndim, shape, result));
    const dt_piece *needed = &dt_facts(*result)->local;
    bool fits = memcmp(needed->shape, mine.shape, (size_t)mine.ndim * sizeof(int64_t)) == 0;
    return fits || mesh->home < 0 ? DT_OK : misfit(*result, NULL, &mine);
}

dt_status dt_tensor_from_local(dt_tensor *piece, const dt_mesh *mesh,
                               const dt_placement *placements, const int64_t *shape,
                               const int64_t *stride, bool check, dt_tensor **result) {
    if (piece->spec->mesh) {
        return dt_invalid("the tensor is already distributed; use to_local() or redistribute");
    }
    for (int d = 0; stride && d < piece->spec->ndim; d++) {
        if (stride[d] < 0) {
            return dt_invalid("a stride cannot be negative");
        }
    }
    const dt_spec *spec;
    DT_TRY(dt_tensor_read(piece));
    DT_TRY(find_spec(piece, mesh, placements, shape,
                     check || (dt_config.check && !dt_context.capturing), &spec));
    DT_TRY(mesh->home < 0 ? dt_tensor_new(spec, result) : dt_tensor_alias(piece, spec, result));
    memcpy((*result)->global_stride, stride ? stride : dt_facts(spec)->stride,
           (size_t)spec->ndim * sizeof(int64_t));
    DT_TRY(dt_tensor_yield(dt_note_wrapped(*result), *result, result));
    piece->storage->varies |= dt_spec_varies(spec); /* also outside the mesh */
    (*result)->storage->varies |= dt_spec_varies(spec);
    dt_tensor_name(*result, 1);
    return DT_OK;
}
