/* The entry points for tensor files: they turn handles into tensors, and back. */
#include "api/private_files.h"

#include <stdlib.h>

#include "io/npy.h"
#include "io/safetensors.h"
#include "tensor/handle.h"

struct dt_archive {
    dt_safetensors contents;
};

dt_status dt_archive_open(const char *path, dt_archive **result) {
    dt_archive *archive = malloc(sizeof *archive);
    if (!archive) {
        return dt_no_memory();
    }
    dt_status status = dt_safetensors_open(&archive->contents, path);
    if (status != DT_OK) {
        dt_archive_free(archive);
        return status;
    }
    *result = archive;
    return DT_OK;
}

void dt_archive_close(dt_archive *archive) {
    dt_safetensors_close(&archive->contents);
}

void dt_archive_free(dt_archive *archive) {
    dt_archive_close(archive);
    free(archive);
}

int32_t dt_archive_count(const dt_archive *archive) {
    return (int32_t)archive->contents.count;
}

static dt_status check_index(const dt_archive *archive, int32_t index) {
    if (!archive->contents.tensors) {
        return dt_invalid("the file is closed");
    }
    if (index < 0 || index >= dt_archive_count(archive)) {
        return dt_invalid("the file has no tensor number %d", index);
    }
    return DT_OK;
}

dt_status dt_archive_describe(const dt_archive *archive, int32_t index, dt_archive_item *item) {
    DT_TRY(check_index(archive, index));
    const dt_safetensors_entry *entry = archive->contents.tensors[index].entry;
    dt_dtype dtype = entry->type->dtype;
    *item = (dt_archive_item){entry->name, dtype < 0 ? entry->type->name : dt_dtype_name(dtype),
                              entry->ndim, entry->shape};
    return DT_OK;
}

const char *dt_archive_metadata(const dt_archive *archive, int32_t index) {
    bool exists = index >= 0 && (size_t)index < 2 * archive->contents.pairs;
    return exists ? archive->contents.metadata[index] : NULL;
}

dt_status dt_archive_read(const dt_archive *archive, const int32_t *indices, int32_t stacked,
                          const int64_t *rows, dt_dtype dtype, const dt_mesh *mesh,
                          const dt_placement *placements, const char *device, dt_handle *result) {
    for (int32_t i = 0; i == 0 || i < stacked; i++) {
        DT_TRY(check_index(archive, indices[i]));
    }
    dt_load_options options = {.dtype = dtype,
                               .mesh = mesh,
                               .placements = placements,
                               .stacked = stacked,
                               .rows = rows ? &(dt_range){rows[0], rows[1]} : NULL};
    DT_TRY(dt_device_find(device, &options.device));
    dt_tensor *tensor;
    DT_TRY(dt_safetensors_load(&archive->contents, indices, &options, &tensor));
    return dt_handle_new(tensor, result);
}

dt_status dt_archive_write(const char *path, int32_t count, const char *const *names,
                           const dt_handle *tensors, int32_t pairs, const char *const *metadata) {
    dt_named_tensor *named = calloc((size_t)count + 1, sizeof *named);
    if (!named) {
        return dt_no_memory();
    }
    dt_status status = DT_OK;
    for (int32_t i = 0; status == DT_OK && i < count; i++) {
        named[i].name = names[i];
        status = dt_handle_get(tensors[i], &named[i].tensor);
        if (status != DT_OK) {
            dt_set_error("\"%.200s\": %s", names[i], dt_last_error());
        }
    }
    if (status == DT_OK) {
        status = dt_safetensors_save(path, named, (size_t)count, metadata, (size_t)pairs);
    }
    free(named);
    return status;
}

dt_status dt_npy_read(const char *path, dt_dtype dtype, const dt_mesh *mesh,
                      const dt_placement *placements, const char *device, dt_handle *result) {
    dt_load_options options = {.dtype = dtype, .mesh = mesh, .placements = placements};
    DT_TRY(dt_device_find(device, &options.device));
    dt_tensor *tensor;
    DT_TRY(dt_npy_load(path, &options, &tensor));
    return dt_handle_new(tensor, result);
}

dt_status dt_npy_write(const char *path, dt_handle tensor) {
    dt_tensor *value;
    DT_TRY(dt_handle_get(tensor, &value));
    return dt_npy_save(path, value);
}
