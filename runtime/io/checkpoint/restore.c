/* Loading a checkpoint into tensors.
 *
 * The blocks are read twice, first only to check them. That costs a second pass, usually over the
 * system's cache, and spares a second copy of the state. */
#include "io/checkpoint/restore.h"

#include <stdio.h>

#include "base/context.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "io/agree.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

static dt_status compare_manifests(const dt_restore *restore, uint64_t *all) {
    const uint64_t *mine = &restore->reader.manifest.checksum;
    DT_TRY(dt_comm_all_gather(NULL, restore->what, mine, sizeof *mine, all));
    for (int rank = 1; rank < dt_world.size; rank++) {
        if (all[rank] != all[0]) {
            return dt_bad_file("ranks 0 and %d see different checkpoints there: they do not share "
                               "the folder, or another job has just saved to it",
                               rank);
        }
    }
    return DT_OK;
}

dt_status dt_restore_open(dt_restore *restore, const char *path) {
    *restore = (dt_restore){.reader.folder = DT_CLOSED_FOLDER, .fetches.reader = &restore->reader};
    if (asprintf(&restore->what, "loading the checkpoint \"%s\"", path) < 0) {
        restore->what = NULL;
        return dt_no_memory();
    }
    dt_context.effects++;
    uint64_t *all = calloc((size_t)dt_world.size, sizeof *all);
    dt_status status = all ? dt_reader_open(&restore->reader, path) : dt_no_memory();
    status = dt_agree(NULL, restore->what, status);
    if (status == DT_OK && all) {
        status = dt_in_file(path, compare_manifests(restore, all));
    }
    free(all);
    return status;
}

/* Floats may round; fetching finds those that overflow. Nothing else may change a value. */
static bool converts(dt_dtype from, dt_dtype to) {
    return dt_dtype_kind(from) == dt_dtype_kind(to) &&
           (dt_dtype_kind(from) == DT_KIND_FLOAT || dt_promote(from, to) == to);
}

dt_status dt_restore_add(dt_restore *restore, const dt_manifest_entry *entry, dt_tensor *tensor) {
    const dt_manifest_entry *stored = entry->tensor;
    const dt_spec *spec = tensor->spec;
    if (spec->ndim != stored->ndim ||
        memcmp(spec->shape, stored->shape, (size_t)stored->ndim * sizeof *spec->shape) != 0) {
        return dt_invalid("%.200s was saved with shape %s, but the state's has shape %s",
                          entry->key, dt_shape_text(stored->ndim, stored->shape).chars,
                          dt_shape_text_of(spec).chars);
    }
    if (!converts(stored->dtype, spec->dtype)) {
        return dt_invalid("%.200s was saved as %s, but the state's is %s; load it as %s, then cast",
                          entry->key, dt_dtype_name(stored->dtype), dt_dtype_name(spec->dtype),
                          dt_dtype_name(stored->dtype));
    }
    if (!spec->mesh || spec->mesh->home >= 0) {
        DT_TRY(DT_LIST_ADD(&restore->destinations, ((dt_destination){entry, tensor, NULL})));
        dt_tensor_retain(tensor);
    }
    return DT_OK;
}

/* Takes a step for each destination. Steps may communicate, so a rank goes on after a failure,
 * and does not leave those of other meshes waiting. */
static dt_status for_each(dt_restore *restore,
                          dt_status (*step)(const dt_restore *, dt_destination *)) {
    dt_status outcome = DT_OK;
    for (int64_t i = 0; i < restore->destinations.count; i++) {
        dt_destination *destination = &restore->destinations.items[i];
        dt_status status = step(restore, destination);
        if (status != DT_OK) {
            outcome = dt_fail(status, "%.200s: %s", destination->entry->key, dt_last_error());
        }
    }
    return outcome;
}

static dt_status prepare(const dt_restore *restore, dt_destination *destination) {
    (void)restore;
    const dt_tensor *tensor = destination->tensor;
    DT_TRY(dt_tensor_begin_write(tensor));
    unsigned partial = dt_axes_of_kind(tensor->spec, DT_PARTIAL);
    if (destination->detour || (!partial && !tensor->storage->mirror)) {
        return DT_OK;
    }
    dt_spec draft = dt_spec_replicated(tensor->spec, partial);
    const dt_spec *spec;
    DT_TRY(dt_spec_intern(&draft, &spec));
    return dt_tensor_new(spec, &destination->detour);
}

static dt_status check(dt_restore *restore) {
    DT_TRY(for_each(restore, prepare));
    for (int64_t i = 0; i < restore->destinations.count; i++) {
        const dt_destination *destination = &restore->destinations.items[i];
        DT_TRY(dt_fetches_add(&restore->fetches, destination->entry->tensor,
                              destination->detour ? destination->detour : destination->tensor));
    }
    return dt_fetches_run(&restore->fetches, false);
}

dt_status dt_restore_check(dt_restore *restore) {
    return dt_agree(NULL, restore->what, check(restore));
}

/* The values no longer depend on what the ranks did before, so neither does the identity. */
static dt_status end_write(const dt_restore *restore, const dt_destination *destination) {
    const char *key = destination->entry->key;
    dt_tensor *tensor = destination->tensor;
    uint64_t identity = dt_hash(key, strlen(key), restore->reader.manifest.checksum);
    return dt_tensor_end_write(tensor, tensor->spec->mesh ? identity : 0);
}

static dt_status begin_direct(const dt_restore *restore, dt_destination *destination) {
    (void)restore;
    return destination->detour ? DT_OK : dt_tensor_begin_write(destination->tensor);
}

static dt_status end_direct(const dt_restore *restore, dt_destination *destination) {
    return destination->detour ? DT_OK : end_write(restore, destination);
}

/* One at a time, since two mirrors of one base would write each other's old values back. */
static dt_status end_detour(const dt_restore *restore, dt_destination *destination) {
    if (!destination->detour) {
        return DT_OK;
    }
    dt_tensor_set_identity(destination->detour, restore->reader.manifest.checksum);
    DT_TRY(dt_tensor_begin_write(destination->tensor));
    DT_TRY(dt_transfer(destination->detour, destination->tensor, true));
    return end_write(restore, destination);
}

static dt_status write_direct(dt_restore *restore) {
    DT_TRY(for_each(restore, begin_direct));
    dt_status status = dt_fetches_run(&restore->fetches, true);
    dt_status ended = for_each(restore, end_direct);
    return status != DT_OK ? status : ended;
}

dt_status dt_restore_write(dt_restore *restore) {
    dt_status status = dt_agree(NULL, restore->what, write_direct(restore));
    if (status == DT_OK) {
        status = dt_agree(NULL, restore->what, for_each(restore, end_detour));
    }
    return status == DT_OK ? DT_OK
                           : dt_fail(status,
                                     "%s; this came after the checks had passed, so the "
                                     "state is partly loaded",
                                     dt_last_error());
}

void dt_restore_close(dt_restore *restore) {
    for (int64_t i = 0; i < restore->destinations.count; i++) {
        dt_tensor_release(restore->destinations.items[i].tensor);
        dt_tensor_release(restore->destinations.items[i].detour);
    }
    free(restore->destinations.items);
    dt_fetches_destroy(&restore->fetches);
    dt_reader_close(&restore->reader);
    free(restore->what);
}
