/* Wrapping each rank's piece as one distributed tensor, after checking that the pieces fit. */
#include <stdlib.h>
#include <string.h>

#include "base/context.h"
#include "base/settings.h"
#include "comm/comm.h"
#include "layout/cuts.h"
#include "layout/sizes.h"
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

/* The shape that the pieces add up to, cut to their sizes. Without reports, all are like `mine`. */
static dt_status add_up(const dt_mesh *mesh, const dt_placement *placements, const report *mine,
                        const report *all, dt_spec *draft) {
    const dt_spec *spec;
    DT_TRY(
        dt_spec_create(mesh, placements, 0, (dt_dtype)mine->dtype, mine->ndim, mine->shape, &spec));
    *draft = *spec;
    int64_t *lengths = calloc((size_t)mesh->size, sizeof *lengths);
    dt_status status = lengths ? DT_OK : dt_no_memory();
    for (int d = 0; status == DT_OK && d < draft->ndim; d++) {
        int64_t total = 0;
        for (int position = 0; status == DT_OK && position < mesh->size; position++) {
            lengths[position] = (all ? &all[position] : mine)->shape[d];
            if (__builtin_add_overflow(total, lengths[position], &total)) {
                status = dt_invalid("the pieces are too large: their total size overflows");
            }
        }
        draft->shape[d] = status == DT_OK ? lengths[0] : 0;
        status = status == DT_OK ? dt_cut_to_lengths(draft, d, lengths) : status;
    }
    free(lengths);
    return status;
}

/* Gives each dim the length that its placements list sizes for. False if none lists any. */
static bool take_listed_lengths(const dt_placement *placements, dt_spec *draft) {
    bool listed = false;
    int64_t pieces[DT_MAX_DIMS] = {0}; /* that the axes so far have made of a dim, if any */
    for (int axis = 0; placements && axis < dt_spec_axes(draft); axis++) {
        dt_placement cut = placements[axis];
        if (!dt_is_sharded(cut)) {
            continue;
        }
        int dim = draft->placements[axis].dim;
        pieces[dim] = dt_max(pieces[dim], 1) * draft->mesh->grid.shape[axis];
        const dt_size_list *list = cut.kind == DT_SIZED_SHARD ? dt_sizes_of(cut.sizes) : NULL;
        if (list && list->count > 0) {
            int64_t repeats = pieces[dim] * dt_max(cut.parts, 1) / list->count;
            listed |=
                !__builtin_mul_overflow(list->starts[list->count], repeats, &draft->shape[dim]);
        }
    }
    return listed;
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
        all || !dt_sharded_axes(spec)
            ? ""
            : "; for pieces of other sizes, give no shape, or placements with those sizes");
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

static bool fits_own_piece(const dt_spec *spec, const report *mine) {
    size_t bytes = (size_t)mine->ndim * sizeof *mine->shape;
    return spec->mesh->home < 0 || memcmp(dt_facts(spec)->local.shape, mine->shape, bytes) == 0;
}

static dt_status lay_out(const dt_spec *draft, const dt_placement *placements,
                         const dt_spec **result) {
    return dt_spec_create(draft->mesh, placements, 0, draft->dtype, draft->ndim, draft->shape,
                          result);
}

/* For a rank that cannot ask the others: the sizes in the placements, or else equal pieces. */
static dt_status guess(const dt_mesh *mesh, const dt_placement *placements, const report *mine,
                       const dt_spec **result) {
    dt_spec equal;
    DT_TRY(add_up(mesh, placements, mine, NULL, &equal));
    dt_spec listed = equal;
    if (take_listed_lengths(placements, &listed) && lay_out(&listed, placements, result) == DT_OK &&
        fits_own_piece(*result, mine)) {
        return DT_OK;
    }
    if (dt_context.dry_run && dt_sharded_axes(&equal)) {
        dt_context.observers.assumption("from_local was given no shape, so all ranks' pieces were "
                                        "taken to equal this one's");
    }
    DT_TRY(lay_out(&equal, placements, result));
    return fits_own_piece(*result, mine) ? DT_OK : dt_spec_intern(&equal, result);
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
        /* The placements come first, since lengths do not tell how a piece is made of parts. */
        dt_spec measured;
        DT_TRY(add_up(mesh, placements, mine, all, &measured));
        DT_TRY(lay_out(&measured, placements, result));
        if (check_pieces(*result, all) == DT_OK) {
            return DT_OK;
        }
        DT_TRY(dt_spec_intern(&measured, result));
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
        return guess(mesh, placements, &mine, result);
    }
    DT_TRY(dt_spec_create(mesh, placements, 0, piece->spec->dtype, mine.ndim, shape, result));
    return fits_own_piece(*result, &mine) ? DT_OK : misfit(*result, NULL, &mine);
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
