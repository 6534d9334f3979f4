/* Fuzzes the safetensors parsers. The input is tried as a whole file, and as an index. */
#include <string.h>

#include "base/numbers.h"
#include "fuzz.h"
#include "io/foreign.h"
#include "io/safetensors_format.h"

static void try_header(const char *json, size_t bytes, int64_t data_bytes) {
    dt_safetensors_header header;
    dt_status status = dt_safetensors_parse_header(json, bytes, data_bytes, &header);
    int64_t covered = 0;
    for (size_t i = 0; status == DT_OK && i < header.count; i++) {
        const dt_safetensors_entry *entry = &header.entries[i];
        int64_t size = dt_product((int)entry->ndim, entry->shape) * entry->type->bits / 8;
        REQUIRE(entry->begin >= 0 && entry->begin + size == entry->end && entry->end <= data_bytes);
        REQUIRE(dt_safetensors_find(&header, entry->name) == entry);
        covered += size;
    }
    REQUIRE(status != DT_OK || covered == data_bytes);
    dt_safetensors_header_destroy(&header);
}

static void try_index(const char *json, size_t bytes) {
    json_t *map;
    if (dt_safetensors_parse_index(json, bytes, &map) != DT_OK) {
        return;
    }
    const char *name;
    json_t *value;
    json_object_foreach(map, name, value) {
        const char *path = json_string_value(value);
        REQUIRE(path && path[0] != '/' && strncmp(path, "../", 3) != 0 && !strstr(path, "/../"));
    }
    json_decref(map);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    const char *text = (const char *)data;
    size_t start = (size_t)dt_min((int64_t)bytes, DT_FOREIGN_BYTES);
    size_t json_bytes;
    if (dt_safetensors_parse_prefix(text, start, (int64_t)bytes, &json_bytes) == DT_OK) {
        REQUIRE(DT_SAFETENSORS_PREFIX + json_bytes <= bytes);
        try_header(text + DT_SAFETENSORS_PREFIX, json_bytes,
                   (int64_t)(bytes - DT_SAFETENSORS_PREFIX - json_bytes));
    }
    try_index(text, bytes);
    return 0;
}
