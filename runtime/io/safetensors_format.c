/* Safetensors headers and index files, to and from buffers. */
#include "io/safetensors_format.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "io/foreign.h"

#define METADATA "__metadata__"

static const dt_safetensors_type types[] = {
    {"BOOL", 8, DT_BOOL},    {"U8", 8, DT_UINT8},       {"I8", 8, DT_INT8},
    {"I16", 16, DT_INT16},   {"I32", 32, DT_INT32},     {"I64", 64, DT_INT64},
    {"F16", 16, DT_FLOAT16}, {"BF16", 16, DT_BFLOAT16}, {"F32", 32, DT_FLOAT32},
    {"F64", 64, DT_FLOAT64}, {"C64", 64, DT_COMPLEX64}, {"U16", 16, -1},
    {"U32", 32, -1},         {"U64", 64, -1},           {"F8_E4M3", 8, -1},
    {"F8_E5M2", 8, -1},      {"F8_E8M0", 8, -1},        {"F8_E4M3FNUZ", 8, -1},
    {"F8_E5M2FNUZ", 8, -1},  {"F6_E2M3", 6, -1},        {"F6_E3M2", 6, -1},
    {"F4", 4, -1},
};

const dt_safetensors_type *dt_safetensors_type_of(dt_dtype dtype) {
    int i = 0;
    while (types[i].dtype != dtype) {
        i++;
    }
    return &types[i];
}

/* ---- Reading ---- */

dt_status dt_safetensors_parse_prefix(const char *start, size_t bytes, int64_t file_bytes,
                                      size_t *json_bytes) {
    if (bytes <= DT_SAFETENSORS_PREFIX) {
        DT_TRY(dt_refuse_foreign(start, bytes, "a safetensors file"));
        return dt_bad_file("%zu bytes are too few for a safetensors file", bytes);
    }
    uint64_t length;
    memcpy(&length, start, sizeof length);
    int64_t room = file_bytes - DT_SAFETENSORS_PREFIX;
    if (length <= DT_SAFETENSORS_MAX_JSON && (int64_t)length <= room) {
        *json_bytes = length;
        return DT_OK;
    }
    DT_TRY(dt_refuse_foreign(start, bytes, "a safetensors file"));
    if (length > DT_SAFETENSORS_MAX_JSON) {
        return dt_bad_file("this is not a safetensors file: its header claims %" PRIu64
                           " bytes, over the limit of %d",
                           length, DT_SAFETENSORS_MAX_JSON);
    }
    return dt_bad_file("the file is cut short: its header claims %" PRIu64
                       " bytes, and only %" PRId64 " follow",
                       length, room);
}

static dt_status parse_object(const char *json, size_t bytes, const char *what, json_t **result) {
    if (memchr(json, '\0', bytes)) {
        return dt_bad_file("the %s is not valid JSON: it has a NUL byte", what);
    }
    json_error_t error;
    json_t *value = json_loadb(json, bytes, JSON_REJECT_DUPLICATES, &error);
    if (!value) {
        return dt_bad_file("the %s is not valid JSON: %s", what, error.text);
    }
    if (!json_is_object(value)) {
        json_decref(value);
        return dt_bad_file("the %s is not a JSON object", what);
    }
    *result = value;
    return DT_OK;
}

static dt_status check_metadata(json_t *metadata) {
    if (!json_is_object(metadata)) {
        return dt_bad_file("the metadata is not an object of strings");
    }
    const char *key;
    json_t *value;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value)) {
            return dt_bad_file("metadata \"%.200s\" is not a string", key);
        }
    }
    return DT_OK;
}

static bool is_size_list(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *size = json_array_get(list, i);
        if (!json_is_integer(size) || json_integer_value(size) < 0) {
            return false;
        }
    }
    return json_is_array(list);
}

static dt_status parse_type(const json_t *value, dt_safetensors_entry *entry) {
    const char *name = json_string_value(value);
    if (!name) {
        return dt_bad_file("\"dtype\" must be a string");
    }
    for (int i = 0; i < DT_COUNT(types); i++) {
        if (strcmp(name, types[i].name) == 0) {
            entry->type = &types[i];
            return DT_OK;
        }
    }
    return dt_bad_file("the dtype \"%.40s\" is unknown", name);
}

static dt_status parse_shape(const json_t *list, dt_safetensors_entry *entry, int64_t *bytes) {
    if (!is_size_list(list)) {
        return dt_bad_file("\"shape\" must be a list of integers of 0 or more");
    }
    entry->ndim = (int64_t)json_array_size(list);
    entry->shape = calloc((size_t)entry->ndim + 1, sizeof *entry->shape);
    if (!entry->shape) {
        return dt_no_memory();
    }
    int64_t bits = entry->type->bits;
    for (int64_t d = 0; d < entry->ndim; d++) {
        entry->shape[d] = json_integer_value(json_array_get(list, (size_t)d));
        if (__builtin_mul_overflow(bits, entry->shape[d], &bits)) {
            return dt_bad_file("the size of its shape overflows");
        }
    }
    if (bits % 8 != 0) {
        return dt_bad_file("its %s elements do not fill whole bytes", entry->type->name);
    }
    *bytes = bits / 8;
    return DT_OK;
}

static dt_status parse_entry(const json_t *value, dt_safetensors_entry *entry) {
    if (!json_is_object(value)) {
        return dt_bad_file("its entry is not a JSON object");
    }
    int64_t bytes;
    DT_TRY(parse_type(json_object_get(value, "dtype"), entry));
    DT_TRY(parse_shape(json_object_get(value, "shape"), entry, &bytes));
    const json_t *offsets = json_object_get(value, "data_offsets");
    if (!is_size_list(offsets) || json_array_size(offsets) != 2) {
        return dt_bad_file("\"data_offsets\" must be two integers of 0 or more");
    }
    entry->begin = json_integer_value(json_array_get(offsets, 0));
    entry->end = json_integer_value(json_array_get(offsets, 1));
    if (entry->end - entry->begin != bytes) {
        return dt_bad_file("its dtype and shape need %" PRId64
                           " bytes, but its offsets are %" PRId64 " to %" PRId64,
                           bytes, entry->begin, entry->end);
    }
    return DT_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const dt_safetensors_entry *)a)->name, ((const dt_safetensors_entry *)b)->name);
}

static int compare_offsets(const void *a, const void *b) {
    const dt_safetensors_entry *first = a;
    const dt_safetensors_entry *second = b;
    if (first->begin != second->begin) {
        return first->begin < second->begin ? -1 : 1;
    }
    if (first->end != second->end) {
        return first->end < second->end ? -1 : 1;
    }
    return compare_names(a, b);
}

/* The entries are sorted by offset. */
static dt_status check_coverage(const dt_safetensors_header *header, int64_t data_bytes) {
    int64_t covered = 0;
    for (size_t i = 0; i < header->count; i++) {
        const dt_safetensors_entry *entry = &header->entries[i];
        if (entry->begin < covered) {
            return dt_bad_file("tensors \"%.200s\" and \"%.200s\" overlap", entry[-1].name,
                               entry->name);
        }
        if (entry->begin > covered) {
            return dt_bad_file("there is a gap of %" PRId64 " bytes before tensor \"%.200s\"",
                               entry->begin - covered, entry->name);
        }
        covered = entry->end;
    }
    if (covered > data_bytes) {
        return dt_bad_file("the file is cut short: its tensors need %" PRId64
                           " bytes of data, and it has %" PRId64,
                           covered, data_bytes);
    }
    if (covered < data_bytes) {
        return dt_bad_file("there are %" PRId64 " trailing bytes after the last tensor",
                           data_bytes - covered);
    }
    return DT_OK;
}

dt_status dt_safetensors_parse_header(const char *json, size_t bytes, int64_t data_bytes,
                                      dt_safetensors_header *header) {
    *header = (dt_safetensors_header){0};
    DT_TRY(parse_object(json, bytes, "header", &header->json));
    header->entries = calloc(json_object_size(header->json) + 1, sizeof *header->entries);
    if (!header->entries) {
        return dt_no_memory();
    }
    const char *name;
    json_t *value;
    json_object_foreach(header->json, name, value) {
        if (strcmp(name, METADATA) != 0) {
            dt_safetensors_entry *entry = &header->entries[header->count++];
            entry->name = name;
            dt_status status = parse_entry(value, entry);
            if (status != DT_OK) {
                return dt_fail(status, "tensor \"%.200s\": %s", name, dt_last_error());
            }
        } else if (!json_is_null(value)) {
            DT_TRY(check_metadata(value));
            header->metadata = value;
        }
    }
    qsort(header->entries, header->count, sizeof *header->entries, compare_offsets);
    DT_TRY(check_coverage(header, data_bytes));
    qsort(header->entries, header->count, sizeof *header->entries, compare_names);
    return DT_OK;
}

void dt_safetensors_header_destroy(dt_safetensors_header *header) {
    for (size_t i = 0; i < header->count; i++) {
        free(header->entries[i].shape);
    }
    free(header->entries);
    json_decref(header->json);
    *header = (dt_safetensors_header){0};
}

const dt_safetensors_entry *dt_safetensors_find(const dt_safetensors_header *header,
                                                const char *name) {
    dt_safetensors_entry key = {.name = name};
    return bsearch(&key, header->entries, header->count, sizeof key, compare_names);
}

static bool leaves_folder(const char *path) {
    for (const char *part = path; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 0 || (length == 2 && part[0] == '.' && part[1] == '.')) {
            return true;
        }
        part += length;
    }
    return false;
}

static dt_status check_weight_map(json_t *map) {
    if (!json_is_object(map)) {
        return dt_bad_file("this is not a safetensors index: it has no \"weight_map\" object");
    }
    const char *name;
    json_t *value;
    json_object_foreach(map, name, value) {
        const char *path = json_string_value(value);
        if (!path || !path[0]) {
            return dt_bad_file("tensor \"%.200s\" does not map to a file name", name);
        }
        if (leaves_folder(path)) {
            return dt_bad_file("tensor \"%.200s\" maps to \"%.200s\", which leaves the folder",
                               name, path);
        }
    }
    return DT_OK;
}

dt_status dt_safetensors_parse_index(const char *json, size_t bytes, json_t **weight_map) {
    DT_TRY(dt_refuse_foreign(json, bytes, "a safetensors index")); /* none of them is JSON */
    json_t *index;
    DT_TRY(parse_object(json, bytes, "index", &index));
    json_t *map = json_object_get(index, "weight_map");
    dt_status status = check_weight_map(map);
    if (status == DT_OK) {
        *weight_map = json_incref(map);
    }
    json_decref(index);
    return status;
}

/* ---- Writing ---- */

int dt_safetensors_compare(dt_dtype a, const char *a_name, dt_dtype b, const char *b_name) {
    int order = dt_dtype_size(b) - dt_dtype_size(a);
    return order ? order : strcmp(a_name, b_name);
}

dt_status dt_safetensors_place(dt_safetensors_entry *entries, size_t count) {
    int64_t offset = 0;
    for (dt_safetensors_entry *entry = entries; entry < entries + count; entry++) {
        int64_t bytes = dt_product((int)entry->ndim, entry->shape) * (entry->type->bits / 8);
        entry->begin = offset;
        if (__builtin_add_overflow(offset, bytes, &offset)) {
            return dt_invalid("the size of the file overflows");
        }
        entry->end = offset;
    }
    return DT_OK;
}

/* Takes over `value`. jansson refuses text that is not UTF-8, by giving NULL for such a value. */
static dt_status put(json_t *object, const char *what, const char *key, json_t *value) {
    if (json_object_get(object, key)) {
        json_decref(value);
        return dt_invalid("%s \"%.200s\" is given twice", what, key);
    }
    if (json_object_set_new(object, key, value) != 0) {
        return dt_invalid("%s \"%.200s\" has text that is not UTF-8", what, key);
    }
    return DT_OK;
}

static dt_status put_entry(json_t *root, const dt_safetensors_entry *entry) {
    if (strcmp(entry->name, METADATA) == 0) {
        return dt_invalid("the format reserves the name \"" METADATA "\"");
    }
    json_t *value = json_pack("{s:s, s:[], s:[I, I]}", "dtype", entry->type->name, "shape",
                              "data_offsets", (json_int_t)entry->begin, (json_int_t)entry->end);
    if (!value) {
        return dt_no_memory();
    }
    DT_TRY(put(root, "the name", entry->name, value));
    json_t *shape = json_object_get(value, "shape");
    for (int64_t d = 0; d < entry->ndim; d++) {
        if (json_array_append_new(shape, json_integer(entry->shape[d])) != 0) {
            return dt_no_memory();
        }
    }
    return DT_OK;
}

static dt_status put_metadata(json_t *root, const char *const *metadata, size_t pairs) {
    json_t *object = json_object();
    if (json_object_set_new(root, METADATA, object) != 0) {
        return dt_no_memory();
    }
    for (size_t i = 0; i < pairs; i++) {
        DT_TRY(put(object, "metadata", metadata[2 * i], json_string(metadata[2 * i + 1])));
    }
    return DT_OK;
}

/* Pads with spaces, so that the data starts at a multiple of 8. */
static dt_status serialize(const json_t *root, char **header, size_t *bytes) {
    const size_t flags = JSON_COMPACT;
    size_t used = json_dumpb(root, NULL, 0, flags);
    uint64_t length = (used + 7) / 8 * 8;
    if (length > DT_SAFETENSORS_MAX_JSON) {
        return dt_invalid("the header would take %zu bytes, over the format's limit of %d", used,
                          DT_SAFETENSORS_MAX_JSON);
    }
    char *block = malloc(DT_SAFETENSORS_PREFIX + length);
    if (!block || used == 0 ||
        json_dumpb(root, block + DT_SAFETENSORS_PREFIX, used, flags) != used) {
        free(block);
        return dt_no_memory();
    }
    memcpy(block, &length, sizeof length);
    memset(block + DT_SAFETENSORS_PREFIX + used, ' ', length - used);
    *header = block;
    *bytes = DT_SAFETENSORS_PREFIX + length;
    return DT_OK;
}

dt_status dt_safetensors_format(dt_safetensors_entry *entries, size_t count,
                                const char *const *metadata, size_t pairs, char **header,
                                size_t *bytes) {
    json_t *root = json_object();
    if (!root) {
        return dt_no_memory();
    }
    qsort(entries, count, sizeof *entries, compare_names);
    dt_status status = pairs ? put_metadata(root, metadata, pairs) : DT_OK;
    for (size_t i = 0; status == DT_OK && i < count; i++) {
        status = put_entry(root, &entries[i]);
    }
    if (status == DT_OK) {
        status = serialize(root, header, bytes);
    }
    json_decref(root);
    return status;
}
