/* Writing a checkpoint's global values to one safetensors file, from one process. */
#include "io/checkpoint/export.h"

#include "io/checkpoint/fetch.h"
#include "io/save.h"

static int compare_places(const void *a, const void *b) {
    const dt_exported *first = a;
    const dt_exported *second = b;
    return dt_safetensors_compare(first->tensor->dtype, first->name, second->tensor->dtype,
                                  second->name);
}

static dt_status write_header(dt_output *output, const dt_exported *tensors, size_t count,
                              const char *const *metadata, size_t pairs) {
    dt_safetensors_entry *entries = calloc(count + 1, sizeof *entries);
    if (!entries) {
        return dt_no_memory();
    }
    for (size_t i = 0; i < count; i++) {
        const dt_manifest_entry *tensor = tensors[i].tensor;
        entries[i] = (dt_safetensors_entry){.name = tensors[i].name,
                                            .type = dt_safetensors_type_of(tensor->dtype),
                                            .ndim = tensor->ndim,
                                            .shape = (int64_t *)tensor->shape};
    }
    char *header = NULL;
    size_t bytes;
    dt_status status = dt_safetensors_place(entries, count);
    if (status == DT_OK) {
        status = dt_safetensors_format(entries, count, metadata, pairs, &header, &bytes);
    }
    if (status == DT_OK) {
        status = dt_output_write(output, header, bytes);
    }
    free(header);
    free(entries);
    return status;
}

static dt_status write_tensor(dt_reader *reader, dt_output *output,
                              const dt_manifest_entry *entry) {
    const dt_spec *spec;
    DT_TRY(
        dt_spec_create(NULL, NULL, DT_DEVICE_CPU, entry->dtype, entry->ndim, entry->shape, &spec));
    dt_tensor *whole;
    DT_TRY(dt_tensor_new(spec, &whole));
    dt_fetches fetches = {.reader = reader};
    dt_status status = dt_fetches_add(&fetches, entry, whole);
    if (status == DT_OK) {
        status = dt_fetches_run(&fetches, true);
    }
    if (status == DT_OK) {
        status = dt_in_file(output->path, dt_write_whole(output, whole));
    }
    dt_fetches_destroy(&fetches);
    dt_tensor_release(whole);
    return status;
}

dt_status dt_export(dt_reader *reader, const char *path, dt_exported *tensors, size_t count,
                    const char *const *metadata, size_t pairs) {
    qsort(tensors, count, sizeof *tensors, compare_places);
    dt_output output;
    dt_status status = dt_in_file(path, dt_output_open(&output, path));
    if (status == DT_OK) {
        status = dt_in_file(path, write_header(&output, tensors, count, metadata, pairs));
    }
    for (size_t i = 0; status == DT_OK && i < count; i++) {
        status = write_tensor(reader, &output, tensors[i].tensor);
    }
    if (status == DT_OK) {
        status = dt_in_file(path, dt_output_commit(&output));
    }
    dt_output_close(&output);
    return status;
}
