/* Safetensors headers and index files, to and from buffers. Nothing here touches a file. */
#ifndef DT_IO_SAFETENSORS_FORMAT_H
#define DT_IO_SAFETENSORS_FORMAT_H

#include <jansson.h>

#include "io/stored.h"

enum {
    DT_SAFETENSORS_PREFIX = 8, /* bytes that give the length of the header's JSON */
    DT_SAFETENSORS_MAX_JSON = 100000000
};

typedef struct dt_safetensors_type {
    const char *name;
    int bits;
    dt_dtype dtype; /* -1 if no dtype holds it */
} dt_safetensors_type;

typedef struct dt_safetensors_entry {
    const char *name;
    const dt_safetensors_type *type;
    int64_t ndim; /* may be more than a tensor can have */
    int64_t *shape;
    int64_t begin; /* bytes from the start of the data */
    int64_t end;
} dt_safetensors_entry;

/* All zeros is an empty header. */
typedef struct dt_safetensors_header {
    json_t *json;     /* owns the names and the metadata */
    json_t *metadata; /* an object of strings, or NULL */
    size_t count;
    dt_safetensors_entry *entries; /* sorted by name */
} dt_safetensors_header;

/* The length of the JSON, from the first DT_FOREIGN_BYTES of a file, or all of a shorter one. */
dt_status dt_safetensors_parse_prefix(const char *start, size_t bytes, int64_t file_bytes,
                                      size_t *json_bytes);

/* Checks that the entries cover exactly the `data_bytes` that follow the JSON.
 * Destroy the header afterwards, whether or not this succeeds. */
dt_status dt_safetensors_parse_header(const char *json, size_t bytes, int64_t data_bytes,
                                      dt_safetensors_header *header);
void dt_safetensors_header_destroy(dt_safetensors_header *header);

/* NULL if there is none. */
const dt_safetensors_entry *dt_safetensors_find(const dt_safetensors_header *header,
                                                const char *name);

/* Gives an object from tensor names to relative paths that stay inside the index's folder. */
dt_status dt_safetensors_parse_index(const char *json, size_t bytes, json_t **weight_map);

const dt_safetensors_type *dt_safetensors_type_of(dt_dtype dtype);

/* Sets `begin` and `end` so that the entries' data follow each other in the order given. */
dt_status dt_safetensors_place(dt_safetensors_entry *entries, size_t count);

/* The order of a file's data. Widest first aligns every tensor, though the format has no gaps. */
int dt_safetensors_compare(dt_dtype a, const char *a_name, dt_dtype b, const char *b_name);

/* Makes all that comes before the data, in a block for the caller to free. Sorts the entries by
 * name. `metadata` holds `pairs` keys, each followed by its value. */
dt_status dt_safetensors_format(dt_safetensors_entry *entries, size_t count,
                                const char *const *metadata, size_t pairs, char **header,
                                size_t *bytes);

#endif
