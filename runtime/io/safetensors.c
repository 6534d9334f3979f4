/* Safetensors on disk: finding a model's files, and loading and saving their tensors. */
#include "io/safetensors.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "io/foreign.h"
#include "tensor/identity.h"

static bool ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text);
    return length >= strlen(suffix) && strcmp(text + length - strlen(suffix), suffix) == 0;
}

/* The order of the keys does not count. */
static uint64_t hash_metadata(json_t *metadata) {
    uint64_t hash = 0;
    const char *key;
    json_t *value;
    json_object_foreach(metadata, key, value) {
        hash += dt_hash(json_string_value(value), json_string_length(value),
                        dt_hash(key, strlen(key), 0));
    }
    return hash;
}

static dt_status read_header(dt_safetensors_file *file, const char *path) {
    DT_TRY(dt_input_open(&file->input, path));
    const dt_input_file *input = &file->input;
    char start[DT_FOREIGN_BYTES];
    size_t start_bytes = (size_t)dt_min(input->bytes, sizeof start);
    DT_TRY(dt_input_read(input, 0, start_bytes, start));
    size_t bytes;
    DT_TRY(dt_safetensors_parse_prefix(start, start_bytes, input->bytes, &bytes));
    file->data_offset = DT_SAFETENSORS_PREFIX + (int64_t)bytes;
    char *json;
    DT_TRY(dt_input_load(input, DT_SAFETENSORS_PREFIX, bytes, &json));
    dt_status status =
        dt_safetensors_parse_header(json, bytes, input->bytes - file->data_offset, &file->header);
    file->metadata_digest = hash_metadata(file->header.metadata);
    free(json);
    return status;
}

/* Finds a file among those that are open, or opens it and adds it at the end. */
static dt_status get_file(dt_safetensors *archive, const char *path,
                          const dt_safetensors_file **result) {
    dt_safetensors_file **link = &archive->files;
    while (*link && strcmp((*link)->input.path, path) != 0) {
        link = &(*link)->next;
    }
    if (!*link) {
        *link = calloc(1, sizeof **link);
        if (!*link) {
            return dt_no_memory();
        }
        DT_TRY(dt_in_file(path, read_header(*link, path)));
    }
    *result = *link;
    return DT_OK;
}

static dt_status reserve_tensors(dt_safetensors *archive, size_t count) {
    archive->tensors = calloc(count + 1, sizeof *archive->tensors);
    return archive->tensors ? DT_OK : dt_no_memory();
}

static dt_status open_single(dt_safetensors *archive, const char *path) {
    const dt_safetensors_file *file;
    DT_TRY(get_file(archive, path, &file));
    DT_TRY(reserve_tensors(archive, file->header.count));
    for (size_t i = 0; i < file->header.count; i++) {
        archive->tensors[archive->count++] =
            (dt_safetensors_tensor){file, &file->header.entries[i]};
    }
    return DT_OK;
}

static dt_status read_index(const char *path, json_t **weight_map) {
    dt_input_file input;
    DT_TRY(dt_input_open(&input, path));
    char *json = NULL;
    dt_status status = input.bytes > DT_SAFETENSORS_MAX_JSON
                           ? dt_bad_file("%" PRId64 " bytes are too many for an index", input.bytes)
                           : dt_input_load(&input, 0, (size_t)input.bytes, &json);
    if (status == DT_OK) {
        status = dt_safetensors_parse_index(json, (size_t)input.bytes, weight_map);
    }
    free(json);
    dt_input_close(&input);
    return status;
}

static dt_status add_mapped(dt_safetensors *archive, const char *name, const char *path) {
    const dt_safetensors_file *file;
    DT_TRY(get_file(archive, path, &file));
    const dt_safetensors_entry *entry = dt_safetensors_find(&file->header, name);
    if (!entry) {
        return dt_in_file(
            path, dt_bad_file("it has no tensor \"%.200s\", though the index says so", name));
    }
    archive->tensors[archive->count++] = (dt_safetensors_tensor){file, entry};
    return DT_OK;
}

static int compare_tensors(const void *a, const void *b) {
    return strcmp(((const dt_safetensors_tensor *)a)->entry->name,
                  ((const dt_safetensors_tensor *)b)->entry->name);
}

static dt_status add_weight_map(dt_safetensors *archive, const char *folder, json_t *weight_map) {
    DT_TRY(reserve_tensors(archive, json_object_size(weight_map)));
    const char *name;
    json_t *file_name;
    json_object_foreach(weight_map, name, file_name) {
        char *path = dt_path_join(folder, json_string_value(file_name));
        dt_status status = path ? add_mapped(archive, name, path) : dt_no_memory();
        free(path);
        DT_TRY(status);
    }
    qsort(archive->tensors, archive->count, sizeof *archive->tensors, compare_tensors);
    return DT_OK;
}

static dt_status open_index(dt_safetensors *archive, const char *path) {
    json_t *weight_map = NULL;
    DT_TRY(dt_in_file(path, read_index(path, &weight_map)));
    char *folder = dt_path_folder(path);
    dt_status status = folder ? add_weight_map(archive, folder, weight_map) : dt_no_memory();
    free(folder);
    json_decref(weight_map);
    return status;
}

static dt_status open_file(dt_safetensors *archive, const char *path) {
    return ends_with(path, ".json") ? open_index(archive, path) : open_single(archive, path);
}

/* How many visible names in a folder match a pattern, which is a name or "*" and an ending. */
static int count_matches(DIR *folder, const char *pattern, dt_text *last) {
    int count = 0;
    rewinddir(folder);
    for (const struct dirent *item = readdir(folder); item; item = readdir(folder)) {
        const char *name = item->d_name;
        if (pattern[0] == '*' ? name[0] != '.' && ends_with(name, pattern + 1)
                              : strcmp(name, pattern) == 0) {
            *last = (dt_text){""};
            dt_text_add(last, "%s", name);
            count++;
        }
    }
    return count;
}

static dt_status choose_file(DIR *folder, dt_text *name) {
    static const char *const patterns[] = {"model.safetensors", "model.safetensors.index.json",
                                           "*.safetensors.index.json", "*.safetensors"};
    for (int i = 0; i < DT_COUNT(patterns); i++) {
        int count = count_matches(folder, patterns[i], name);
        if (count > 1) {
            return dt_bad_file("the folder has %d files named %s, and no %s; open one of them",
                               count, patterns[i], patterns[1]);
        }
        if (count == 1) {
            return DT_OK;
        }
    }
    if (count_matches(folder, "*.bin", name) > 0) {
        return dt_bad_file("the folder has no safetensors file; if %s is a PyTorch pickle, "
                           "convert it in Python",
                           name->chars);
    }
    return dt_bad_file("the folder has no safetensors file, such as %s or %s", patterns[0],
                       patterns[1]);
}

static dt_status open_path(dt_safetensors *archive, const char *path) {
    DIR *folder = opendir(path);
    if (!folder) {
        return open_file(archive, path);
    }
    dt_text name;
    dt_status status = choose_file(folder, &name);
    closedir(folder);
    DT_TRY(dt_in_file(path, status));
    char *chosen = dt_path_join(path, name.chars);
    status = chosen ? open_file(archive, chosen) : dt_no_memory();
    free(chosen);
    return status;
}

static dt_status list_metadata(dt_safetensors *archive) {
    size_t pairs = 0;
    for (const dt_safetensors_file *file = archive->files; file; file = file->next) {
        pairs += json_object_size(file->header.metadata);
    }
    archive->metadata = calloc(2 * pairs + 1, sizeof *archive->metadata);
    if (!archive->metadata) {
        return dt_no_memory();
    }
    for (const dt_safetensors_file *file = archive->files; file; file = file->next) {
        const char *key;
        json_t *value;
        json_object_foreach(file->header.metadata, key, value) {
            archive->metadata[2 * archive->pairs] = key;
            archive->metadata[2 * archive->pairs + 1] = json_string_value(value);
            archive->pairs++;
        }
    }
    return DT_OK;
}

dt_status dt_safetensors_open(dt_safetensors *archive, const char *path) {
    *archive = (dt_safetensors){0};
    DT_TRY(open_path(archive, path));
    return list_metadata(archive);
}

void dt_safetensors_close(dt_safetensors *archive) {
    while (archive->files) {
        dt_safetensors_file *file = archive->files;
        archive->files = file->next;
        dt_safetensors_header_destroy(&file->header);
        dt_input_close(&file->input);
        free(file);
    }
    free(archive->tensors);
    free(archive->metadata);
    *archive = (dt_safetensors){0};
}

static dt_status find_source(const dt_safetensors_tensor *tensor, const dt_safetensors_entry *first,
                             dt_source *source) {
    const dt_safetensors_entry *entry = tensor->entry;
    if (entry->type->dtype < 0) {
        return dt_bad_file("no dtype holds its type, %s; convert it in Python", entry->type->name);
    }
    if (entry->ndim > DT_MAX_DIMS) {
        return dt_bad_file("it has %" PRId64 " dims, and a tensor has at most %d", entry->ndim,
                           DT_MAX_DIMS);
    }
    size_t shape_bytes = (size_t)entry->ndim * sizeof *entry->shape;
    if (entry->type != first->type || entry->ndim != first->ndim ||
        memcmp(entry->shape, first->shape, shape_bytes) != 0) {
        return dt_invalid("it differs from \"%.200s\" in its type or shape, so they do not stack",
                          first->name);
    }
    *source = (dt_source){&tensor->file->input,
                          {.dtype = entry->type->dtype,
                           .element_bytes = entry->type->bits / 8,
                           .ndim = (int)entry->ndim,
                           .offset = tensor->file->data_offset + entry->begin}};
    memcpy(source->stored.shape, entry->shape, shape_bytes);
    return DT_OK;
}

static dt_status keep_rows(dt_stored *stored, dt_range rows) {
    int64_t count = stored->ndim > 0 ? stored->shape[0] : -1;
    if (rows.lo < 0 || rows.lo > rows.hi || rows.hi > count) {
        return dt_invalid("it has the shape %s, and so no rows from %" PRId64 " to %" PRId64,
                          dt_shape_text(stored->ndim, stored->shape).chars, rows.lo, rows.hi);
    }
    stored->shape[0] = rows.lo;
    stored->offset += dt_product(stored->ndim, stored->shape) * stored->element_bytes;
    stored->shape[0] = rows.hi - rows.lo;
    return DT_OK;
}

static dt_status in_tensor(const dt_safetensors_tensor *tensor, dt_status status) {
    if (status == DT_OK) {
        return DT_OK;
    }
    dt_set_error("tensor \"%.200s\": %s", tensor->entry->name, dt_last_error());
    return dt_in_file(tensor->file->input.path, status);
}

dt_status dt_safetensors_load(const dt_safetensors *archive, const int32_t *indices,
                              const dt_load_options *options, dt_tensor **result) {
    size_t count = options->stacked ? (size_t)options->stacked : 1;
    dt_source *sources = calloc(count, sizeof *sources);
    if (!sources) {
        return dt_no_memory();
    }
    const dt_safetensors_tensor *first = &archive->tensors[indices[0]];
    uint64_t names = first->file->metadata_digest;
    dt_status status = DT_OK;
    for (size_t i = 0; status == DT_OK && i < count; i++) {
        const dt_safetensors_tensor *tensor = &archive->tensors[indices[i]];
        names = dt_hash(tensor->entry->name, strlen(tensor->entry->name), names);
        status = in_tensor(tensor, find_source(tensor, first->entry, &sources[i]));
        if (status == DT_OK && options->rows) {
            status = in_tensor(tensor, keep_rows(&sources[i].stored, *options->rows));
        }
    }
    if (status == DT_OK) {
        status = in_tensor(first, dt_load(sources, options, result));
    }
    free(sources);
    if (status == DT_OK && options->mesh) {
        /* Ranks that read different names of one shape must not pass for agreeing. */
        dt_tensor_mix_identity(*result, names);
    }
    return status;
}

static int compare_places(const void *a, const void *b) {
    const dt_named_tensor *first = a;
    const dt_named_tensor *second = b;
    return dt_safetensors_compare(first->tensor->spec->dtype, first->name,
                                  second->tensor->spec->dtype, second->name);
}

static dt_status place_entries(const dt_named_tensor *tensors, size_t count,
                               dt_safetensors_entry *entries) {
    for (size_t i = 0; i < count; i++) {
        dt_spec *spec = &dt_facts(tensors[i].tensor->spec)->spec;
        entries[i] = (dt_safetensors_entry){.name = tensors[i].name,
                                            .type = dt_safetensors_type_of(spec->dtype),
                                            .ndim = spec->ndim,
                                            .shape = spec->shape};
    }
    return dt_safetensors_place(entries, count);
}

dt_status dt_safetensors_save(const char *path, dt_named_tensor *tensors, size_t count,
                              const char *const *metadata, size_t pairs) {
    qsort(tensors, count, sizeof *tensors, compare_places);
    dt_safetensors_entry *entries = calloc(count + 1, sizeof *entries);
    dt_status status = entries ? place_entries(tensors, count, entries) : dt_no_memory();
    char *header = NULL;
    size_t bytes = 0;
    if (status == DT_OK) {
        status = dt_safetensors_format(entries, count, metadata, pairs, &header, &bytes);
    }
    if (status == DT_OK) {
        status = dt_save(path, header, bytes, tensors, count);
    }
    free(header);
    free(entries);
    return status;
}
