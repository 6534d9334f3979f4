/* The entry points for checkpoints: they turn handles into tensors. */
#include "api/private_checkpoints.h"

#include "io/agree.h"
#include "io/checkpoint/export.h"
#include "io/checkpoint/restore.h"
#include "io/checkpoint/save.h"
#include "tensor/handle.h"

struct dt_checkpoint {
    dt_restore restore;
};

dt_status dt_checkpoint_agree(const char *what, const char *failure) {
    return dt_agree(NULL, what, failure ? dt_invalid("%s", failure) : DT_OK);
}

static dt_status read_item(const dt_checkpoint_item *given, dt_dtype narrow, dt_item *item) {
    *item = (dt_item){.key = given->key, .type = given->type, .text = given->text};
    if (given->type) {
        return DT_OK;
    }
    DT_TRY(dt_handle_get(given->tensor, &item->tensor));
    dt_dtype own = item->tensor->spec->dtype;
    bool narrows = narrow != -1 && dt_dtype_kind(own) == DT_KIND_FLOAT &&
                   dt_dtype_size(own) > dt_dtype_size(narrow);
    item->dtype = narrows ? narrow : own;
    return DT_OK;
}

dt_status dt_checkpoint_save(const char *path, const dt_checkpoint_item *items, int32_t count,
                             dt_dtype dtype, int32_t async) {
    dt_item *list = calloc((size_t)count + 1, sizeof *list);
    dt_status status = list ? DT_OK : dt_no_memory();
    for (int32_t i = 0; status == DT_OK && i < count; i++) {
        status = read_item(&items[i], dtype, &list[i]);
    }
    status = dt_agree(NULL, "saving a checkpoint", status);
    if (status == DT_OK) {
        status = dt_checkpoint_store(path, list, count, async);
    }
    free(list);
    return status;
}

dt_status dt_checkpoint_wait(void) {
    return dt_checkpoint_finish();
}

const char *dt_checkpoint_wait_alone(void) {
    return dt_checkpoint_finish_alone() == DT_OK ? NULL : dt_last_error();
}

int32_t dt_checkpoint_exists(const char *path) {
    return dt_folder_was_saved_to(path);
}

dt_status dt_checkpoint_open(const char *path, dt_checkpoint **result, dt_checkpoint_info *info) {
    dt_checkpoint *checkpoint = malloc(sizeof *checkpoint);
    if (!checkpoint) {
        return dt_no_memory();
    }
    dt_status status = dt_restore_open(&checkpoint->restore, path);
    if (status != DT_OK) {
        dt_checkpoint_close(checkpoint);
        return status;
    }
    const dt_manifest *manifest = &checkpoint->restore.reader.manifest;
    *info = (dt_checkpoint_info){(int32_t)manifest->version, (int32_t)manifest->count,
                                 (int32_t)manifest->file_count, 0};
    for (int64_t i = 0; i < manifest->file_count; i++) {
        info->bytes += (double)manifest->files[i].bytes;
    }
    *result = checkpoint;
    return DT_OK;
}

void dt_checkpoint_close(dt_checkpoint *checkpoint) {
    dt_restore_close(&checkpoint->restore);
    free(checkpoint);
}

static const dt_manifest_entry *entry_at(const dt_checkpoint *checkpoint, int32_t index) {
    return &checkpoint->restore.reader.manifest.entries[index];
}

void dt_checkpoint_describe(const dt_checkpoint *checkpoint, int32_t index,
                            dt_checkpoint_entry *entry) {
    const dt_manifest_entry *own = entry_at(checkpoint, index);
    const dt_manifest_entry *stored = own->tensor ? own->tensor : own;
    *entry = (dt_checkpoint_entry){.key = own->key,
                                   .type = own->type,
                                   .text = own->text,
                                   .stored = (int32_t)(stored - entry_at(checkpoint, 0)),
                                   .dtype = stored->dtype,
                                   .ndim = stored->ndim,
                                   .pieces = (int32_t)stored->piece_count,
                                   .shape = stored->shape};
}

dt_status dt_checkpoint_bind(dt_checkpoint *checkpoint, int32_t index, dt_handle tensor) {
    dt_tensor *found;
    DT_TRY(dt_handle_get(tensor, &found));
    return dt_restore_add(&checkpoint->restore, entry_at(checkpoint, index), found);
}

dt_status dt_checkpoint_verify(dt_checkpoint *checkpoint) {
    return dt_reader_verify(&checkpoint->restore.reader);
}

dt_status dt_checkpoint_export(dt_checkpoint *checkpoint, const char *path, int32_t count,
                               const int32_t *indices, const char *const *names, int32_t pairs,
                               const char *const *metadata) {
    dt_exported *tensors = calloc((size_t)count + 1, sizeof *tensors);
    if (!tensors) {
        return dt_no_memory();
    }
    for (int32_t i = 0; i < count; i++) {
        tensors[i] = (dt_exported){names[i], entry_at(checkpoint, indices[i])->tensor};
    }
    dt_status status = dt_export(&checkpoint->restore.reader, path, tensors, (size_t)count,
                                 metadata, (size_t)pairs);
    free(tensors);
    return status;
}

dt_status dt_checkpoint_check(dt_checkpoint *checkpoint) {
    return dt_restore_check(&checkpoint->restore);
}

dt_status dt_checkpoint_restore(dt_checkpoint *checkpoint) {
    return dt_restore_write(&checkpoint->restore);
}
