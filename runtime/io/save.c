/* Writing the global values of tensors to one file, from one rank.
 *
 * The writer gathers one tensor at a time. Before each, and at the end, the ranks agree on whether
 * all is well, so that a failure on one never leaves the others waiting in a transfer. */
#include "io/save.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/context.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "io/agree.h"
#include "io/digest.h"
#include "io/staging.h"
#include "tensor/coherence.h"
#include "tensor/replicas.h"
#include "tensor/transfer.h"

enum {
    MAX_TEXT = 2048
};

typedef struct saver {
    const char *path;
    const dt_mesh *group; /* the ranks that take part; NULL if this one works alone */
    int32_t writer;       /* a world rank */
    uint64_t *digests;    /* by position in the group */
    dt_output output;
    dt_status status; /* this rank's first failure, until the ranks have agreed on it */
} saver;

/* The tensors' mesh if they have only one, and otherwise a mesh of all their ranks. */
static dt_status find_group(const dt_named_tensor *tensors, size_t count, const dt_mesh **group) {
    const dt_mesh *first = NULL;
    bool several = false;
    for (size_t i = 0; i < count; i++) {
        const dt_mesh *mesh = tensors[i].tensor->spec->mesh;
        first = first ? first : mesh;
        several |= mesh && mesh != first;
    }
    if (!several) {
        *group = first;
        return DT_OK;
    }
    int32_t *ranks = malloc((size_t)dt_world.size * sizeof *ranks);
    if (!ranks) {
        return dt_no_memory();
    }
    int32_t size = 0;
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        for (size_t i = 0; i < count; i++) {
            const dt_mesh *mesh = tensors[i].tensor->spec->mesh;
            if (mesh && mesh->positions[rank] >= 0) {
                ranks[size++] = rank;
                break;
            }
        }
    }
    dt_status status = dt_mesh_intern(dt_world, 1, &size, ranks, size, NULL, DT_DEVICE_CPU, group);
    free(ranks);
    return status;
}

/* Fails on every rank if any has failed. `step` and the path must be the same on all of them. */
static dt_status agree(const saver *save, const char *step) {
    if (!save->group) {
        return save->status;
    }
    char what[MAX_TEXT];
    snprintf(what, sizeof what, "saving %s to \"%s\"", step, save->path);
    return dt_agree(save->group, what, save->status);
}

/* Gives the first rank whose digest differs from the writer's, or -1. */
static int32_t find_other_digest(const saver *save) {
    for (int position = 1; position < save->group->size; position++) {
        if (save->digests[position] != save->digests[0]) {
            return save->group->ranks[position];
        }
    }
    return -1;
}

static dt_status gather_digests(saver *save, uint64_t mine) {
    DT_TRY(agree(save, "equal values"));
    return dt_comm_all_gather(save->group, "comparing what is to be saved", &mine, sizeof mine,
                              save->digests);
}

static dt_status compare_headers(saver *save, const char *header, size_t bytes) {
    DT_TRY(gather_digests(save, dt_hash(header, bytes, 0)));
    int32_t other = find_other_digest(save);
    return other < 0 ? DT_OK
                     : dt_invalid("ranks %d and %d give different names, dtypes, shapes or "
                                  "metadata; all ranks that save together must give the same",
                                  save->writer, other);
}

static dt_status compare_replicas(const saver *save, const dt_named_tensor *named) {
    const dt_spec *spec = named->tensor->spec;
    const int32_t *positions = save->group->positions;
    for (int position = 0; position < spec->mesh->size; position++) {
        int32_t first = spec->mesh->ranks[dt_first_replica(spec, position)];
        int32_t rank = spec->mesh->ranks[position];
        if (save->digests[positions[rank]] != save->digests[positions[first]]) {
            return dt_invalid("\"%.200s\" " DT_REPLICAS_DIFFER "; to keep each rank's values, save "
                              "its to_local() to a file of its own",
                              named->name, first, rank);
        }
    }
    return DT_OK;
}

/* Only one copy of each element is written, so the others must equal it. */
static dt_status compare_copies(saver *save, const dt_named_tensor *named) {
    const dt_spec *spec = named->tensor->spec;
    if (!save->group || save->group->size == 1 || (spec->mesh && !dt_has_replicas(spec))) {
        return DT_OK;
    }
    uint64_t mine = 0;
    save->status = dt_digest_piece(named->tensor, spec->dtype, &mine);
    DT_TRY(gather_digests(save, mine));
    if (spec->mesh) {
        return compare_replicas(save, named);
    }
    int32_t other = find_other_digest(save);
    return other < 0
               ? DT_OK
               : dt_invalid("the plain tensor \"%.200s\" has different values on ranks %d and "
                            "%d; save each rank's own to a file of its own",
                            named->name, save->writer, other);
}

static dt_status write_bytes(void *output, const void *data, size_t bytes) {
    return dt_output_write(output, data, bytes);
}

dt_status dt_write_whole(dt_output *output, const dt_tensor *tensor) {
    dt_array array;
    dt_tensor_array(tensor, &array);
    return dt_stream_array(tensor->storage->device, &array, array.dtype, write_bytes, output);
}

static bool holds_whole(const dt_spec *spec, int32_t rank) {
    unsigned all = (1U << dt_spec_axes(spec)) - 1;
    return !spec->mesh ||
           (spec->mesh->positions[rank] >= 0 && dt_axes_of_kind(spec, DT_REPLICATE) == all);
}

/* A tensor like `spec` on a mesh of one rank. */
static dt_status new_on_rank(const dt_spec *spec, int32_t rank, dt_tensor **result) {
    const int32_t one = 1;
    const dt_mesh *mesh;
    DT_TRY(dt_mesh_intern(dt_world, 1, &one, &rank, 1, NULL, spec->device, &mesh));
    const dt_spec *whole;
    DT_TRY(dt_spec_create(mesh, NULL, spec->device, spec->dtype, spec->ndim, spec->shape, &whole));
    return dt_tensor_new(whole, result);
}

static dt_status save_tensor(saver *save, const dt_named_tensor *named) {
    dt_tensor *tensor = named->tensor;
    const dt_spec *spec = tensor->spec;
    dt_tensor *gathered = NULL;
    if (save->status == DT_OK && !holds_whole(spec, save->writer)) {
        save->status = new_on_rank(spec, save->writer, &gathered);
    }
    dt_text step = {""};
    dt_text_add(&step, "%s %s \"%s\"", dt_dtype_name(spec->dtype), dt_shape_text_of(spec).chars,
                named->name);
    dt_status status = agree(save, step.chars);
    if (status == DT_OK) {
        status = dt_tensor_read(tensor);
    }
    if (status == DT_OK) {
        status = compare_copies(save, named);
    }
    if (status == DT_OK && gathered) {
        status = dt_transfer(tensor, gathered, true);
    }
    if (status == DT_OK && dt_world.rank == save->writer) {
        save->status = dt_write_whole(&save->output, gathered ? gathered : tensor);
    }
    dt_tensor_release(gathered);
    return status;
}

static dt_status save_all(saver *save, const char *header, size_t header_bytes,
                          const dt_named_tensor *tensors, size_t count) {
    bool writes = dt_world.rank == save->writer;
    if (writes) {
        save->status = dt_output_open(&save->output, save->path);
    }
    if (writes && save->status == DT_OK) {
        save->status = dt_output_write(&save->output, header, header_bytes);
    }
    dt_text step = {""};
    dt_text_add(&step, "%zu tensor%s", count, count == 1 ? "" : "s");
    DT_TRY(agree(save, step.chars));
    DT_TRY(save->group ? compare_headers(save, header, header_bytes) : DT_OK);
    for (size_t i = 0; i < count; i++) {
        DT_TRY(save_tensor(save, &tensors[i]));
    }
    if (writes && save->status == DT_OK) {
        save->status = dt_output_commit(&save->output);
    }
    return agree(save, "the last of the data");
}

dt_status dt_save(const char *path, const char *header, size_t header_bytes,
                  const dt_named_tensor *tensors, size_t count) {
    saver save = {.path = path};
    DT_TRY(find_group(tensors, count, &save.group));
    if (save.group && save.group->home < 0) {
        return DT_OK;
    }
    save.writer = save.group ? save.group->ranks[0] : dt_world.rank;
    save.digests = calloc((size_t)dt_world.size, sizeof *save.digests);
    if (!save.digests) {
        return dt_no_memory();
    }
    dt_context.effects += save.group != NULL;
    dt_status status = save_all(&save, header, header_bytes, tensors, count);
    dt_output_close(&save.output);
    free(save.digests);
    return dt_in_file(path, status);
}
