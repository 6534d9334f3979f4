/* Refreshing mirrors, and writing through them. */
#include "tensor/coherence.h"

#include <stdlib.h>
#include <string.h>

#include "base/context.h"
#include "tensor/bucket.h"
#include "tensor/identity.h"
#include "tensor/interop.h"
#include "tensor/transfer.h"
#include "tensor/unit.h"

/* A mirror keeps its base alive, so a loop of x = view(x) would hold every copy that it made. */
enum {
    MAX_DEPTH = 16
};

static int depth_of(const dt_storage *storage) {
    int depth = 0;
    for (; storage->mirror; storage = storage->mirror->base->storage) {
        depth++;
    }
    return depth;
}

static dt_status too_deep(const char *problem) {
    return dt_invalid("this is a view of a view, over %d copies deep, and %s; clone() a view that "
                      "should stand alone",
                      MAX_DEPTH, problem);
}

static void count_write(dt_storage *storage, bool alone) {
    storage->version++;
    storage->local_version += alone;
}

static void note_equal(dt_mirror *mirror) {
    mirror->version = mirror->base->storage->version;
    mirror->local_version = mirror->base->storage->local_version;
}

static dt_status make_mirror(dt_tensor *base, const dt_spec *spec, bool evictable,
                             dt_tensor **result) {
    dt_mirror *mirror = calloc(1, sizeof *mirror);
    if (!mirror) {
        return dt_no_memory();
    }
    mirror->evictable = mirror->evicted = evictable;
    mirror->severed = !evictable && depth_of(base->storage) >= MAX_DEPTH;
    /* An alias, since the tape may save this mirror, and must not be kept alive by it. */
    const dt_tensor *watched = mirror->severed ? dt_tensor_origin(base) : base;
    dt_tensor *copy;
    dt_status status = dt_tensor_alias(watched, watched->spec, &mirror->base);
    if (status == DT_OK) {
        status = evictable ? dt_tensor_new(spec, &copy) : dt_tensor_move(base, spec, true, &copy);
    }
    if (status != DT_OK) {
        dt_tensor_release(mirror->base);
        free(mirror);
        return status;
    }
    mirror->spec = dt_spec_retain(spec);
    note_equal(mirror);
    copy->storage->mirror = mirror;
    dt_tensor_set_identity(copy, dt_tensor_identity(base));
    copy->rewrites = base->rewrites;
    memcpy(copy->global_stride, base->global_stride, sizeof copy->global_stride);
    *result = copy;
    return DT_OK;
}

dt_status dt_tensor_mirror(dt_tensor *base, const dt_spec *spec, dt_tensor **result) {
    return make_mirror(base, spec, false, result);
}

dt_status dt_tensor_evictable_mirror(dt_tensor *base, const dt_spec *spec, dt_tensor **result) {
    return make_mirror(base, spec, true, result);
}

dt_status dt_tensor_evict(const dt_tensor *tensor) {
    for (dt_storage *storage = tensor->storage; storage->mirror;
         storage = storage->mirror->base->storage) {
        const dt_unit *unit = storage->mirror->unit;
        if (storage->mirror->evictable && unit && !unit->gathered) {
            DT_TRY(dt_transfers_finish(storage, true));
            dt_storage_vacate(storage);
            storage->mirror->evicted = true;
        }
    }
    return DT_OK;
}

void dt_tensor_pin(const dt_tensor *tensor) {
    for (; tensor->storage->mirror; tensor = tensor->storage->mirror->base) {
        tensor->storage->mirror->evictable = false;
    }
}

/* The mirror's base, or a copy of that in the mirror's dtype. So the smaller type travels. */
static dt_status source_of(const dt_mirror *mirror, dt_tensor **result) {
    dt_spec draft = *mirror->base->spec;
    if (draft.dtype == mirror->spec->dtype) {
        *result = dt_tensor_retain(mirror->base);
        return DT_OK;
    }
    draft.dtype = mirror->spec->dtype;
    const dt_spec *spec;
    dt_tensor *cast;
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_new(spec, &cast));
    dt_tensor_set_identity(cast, dt_tensor_identity(mirror->base));
    return dt_tensor_yield(dt_copy_piece(mirror->base, cast), cast, result);
}

/* Copies between a mirror and its base, in either direction. */
static dt_status reconcile(const dt_tensor *view, bool to_base) {
    dt_mirror *mirror = view->storage->mirror;
    dt_tensor *whole;
    DT_TRY(dt_tensor_alias(view, mirror->spec, &whole));
    whole->offset = 0;
    dt_tensor_set_identity(whole, dt_tensor_identity(mirror->base));
    memcpy(whole->stride, dt_facts(mirror->spec)->local_stride, sizeof whole->stride);
    dt_tensor *source = NULL;
    dt_status status =
        to_base ? dt_transfer(whole, mirror->base, true) : source_of(mirror, &source);
    if (status == DT_OK && source) {
        status = dt_transfer(source, whole, true);
    }
    dt_tensor_release(source);
    dt_tensor_release(whole);
    return status;
}

static void note_refreshed(dt_storage *storage) {
    dt_mirror *mirror = storage->mirror;
    const dt_storage *base = mirror->base->storage;
    mirror->evicted = false;
    if (base->version != mirror->version) {
        count_write(storage, base->local_version != mirror->local_version);
    }
    note_equal(mirror);
}

static dt_status prepare_refresh(dt_tensor *copy, dt_move *move) {
    DT_TRY(dt_tensor_read(copy->storage->mirror->base));
    DT_TRY(dt_transfers_finish(copy->storage, true));
    DT_TRY(dt_storage_allocate(copy->storage));
    move->to = copy;
    return source_of(copy->storage->mirror, &move->from);
}

dt_status dt_mirrors_refresh(dt_tensor *const *copies, int count) {
    dt_move *moves = calloc((size_t)count + 1, sizeof *moves);
    if (!moves) {
        return dt_no_memory();
    }
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = prepare_refresh(copies[i], &moves[i]);
    }
    status = status == DT_OK ? dt_start_buckets(moves, count) : status;
    for (int i = 0; i < count; i++) {
        dt_tensor_release(moves[i].from);
        if (status == DT_OK) {
            note_refreshed(copies[i]->storage);
        }
    }
    free(moves);
    return status;
}

static bool crosses_ranks(const dt_mirror *mirror) {
    return mirror->spec != mirror->base->spec;
}

/* `alone` says that the user's tensor is plain, so that other ranks may not be making this call. */
static dt_status make_coherent(const dt_tensor *tensor, bool alone) {
    dt_storage *storage = tensor->storage;
    dt_mirror *mirror = storage->mirror;
    DT_TRY(dt_transfers_finish(storage, false));
    if (!mirror) {
        return DT_OK;
    }
    DT_TRY(make_coherent(mirror->base, alone));
    const dt_storage *base = mirror->base->storage;
    bool changed = base->version != mirror->version;
    if (!changed && !mirror->evicted) {
        return DT_OK;
    }
    if (mirror->severed) {
        return too_deep("the original has changed");
    }
    bool local_change = base->local_version != mirror->local_version;
    if (crosses_ranks(mirror) && (alone || local_change)) {
        return dt_invalid("this view holds data from other ranks, and its base has changed since; "
                          "take the view again, or clone() it to keep the old values");
    }
    DT_TRY(dt_transfers_finish(storage, true));
    DT_TRY(dt_storage_allocate(storage));
    DT_TRY(reconcile(tensor, false));
    note_refreshed(storage);
    return DT_OK;
}

dt_status dt_tensor_make_coherent(const dt_tensor *tensor) {
    if (tensor->unequal) {
        return dt_invalid("this tensor has no value: from_local, local_map or distribute_tensor "
                          "made it of pieces that are declared replicas, but their values differ. "
                          "Use Shard(dim) for parts, or Partial() for terms of a sum; --check "
                          "shows where it was made");
    }
    DT_TRY(dt_context.observers.access ? dt_context.observers.access(tensor, false) : DT_OK);
    return make_coherent(tensor, !tensor->spec->mesh);
}

/* Whether a step along one dim can land on an element that the dims with smaller steps reach, as in
 * an expanded tensor or in overlapping windows. */
static bool repeats_elements(const dt_tensor *tensor) {
    const dt_piece *piece = dt_tensor_piece(tensor);
    const int64_t *stride = tensor->global_stride;
    for (int d = 0; d < piece->ndim; d++) {
        int64_t reach = 0;
        for (int other = 0; other < piece->ndim; other++) {
            bool smaller = other != d && llabs(stride[other]) <= llabs(stride[d]);
            reach += smaller ? (piece->global[other] - 1) * llabs(stride[other]) : 0;
        }
        if ((piece->global[d] > 1 && llabs(stride[d]) <= reach) ||
            (piece->shape[d] > 1 && tensor->stride[d] == 0)) {
            return dt_facts(tensor->spec)->numel > 0;
        }
    }
    return false;
}

dt_status dt_tensor_begin_write(const dt_tensor *tensor) {
    for (const dt_tensor *level = tensor;; level = level->storage->mirror->base) {
        DT_TRY(dt_storage_check_writable(level->storage));
        if (repeats_elements(level)) {
            return dt_invalid("cannot write to an expanded tensor, overlapping windows or a "
                              "reshape of either, whose "
                              "elements share memory; clone() it first");
        }
        DT_TRY(dt_transfers_finish(level->storage, true));
        if (!level->storage->mirror) {
            DT_TRY(dt_context.observers.access ? dt_context.observers.access(tensor, true) : DT_OK);
            return dt_tensor_read(tensor);
        }
        if (level->storage->mirror->spec->dtype != level->storage->mirror->base->spec->dtype) {
            return dt_invalid("this parameter was cast to fully_shard's compute_dtype, so a write "
                              "cannot reach the shards; write to it outside forward");
        }
        if (level->storage->mirror->severed) {
            return too_deep("a write cannot reach the original");
        }
        if (!tensor->spec->mesh && crosses_ranks(level->storage->mirror)) {
            return dt_invalid(
                "cannot write to the local piece of a view that holds data from other "
                "ranks; write to the view itself, or clone() it");
        }
    }
}

dt_status dt_tensor_end_write(dt_tensor *tensor, uint64_t identity) {
    bool alone = !tensor->spec->mesh;
    dt_context.effects++;
    count_write(tensor->storage, alone);
    DT_TRY(dt_identity_after_write(tensor, identity));
    for (; tensor->storage->mirror; tensor = tensor->storage->mirror->base) {
        dt_mirror *mirror = tensor->storage->mirror;
        DT_TRY(reconcile(tensor, true));
        count_write(mirror->base->storage, alone);
        note_equal(mirror);
    }
    return DT_OK;
}
