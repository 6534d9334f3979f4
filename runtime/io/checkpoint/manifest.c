/* A checkpoint's manifest, to and from buffers. */
#include "io/checkpoint/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "io/foreign.h"

#define FORMAT "\"format\":\"dtlua-checkpoint\","

enum {
    DIGITS_AT = sizeof "{\"checksum\":\"" - 1,
    SEAL_BYTES = sizeof DT_SEAL_BLANK - 1,
    MAX_NAME = 200
};

/* ---- Checksums ---- */

void dt_checksum_digits(uint64_t checksum, char *digits) {
    for (int i = DT_CHECKSUM_DIGITS - 1; i >= 0; i--, checksum >>= 4) {
        digits[i] = "0123456789abcdef"[checksum & 15];
    }
}

/* Some builds of xxHash have this, which gives the same hash with the processor's widest vectors.
 */
__attribute__((weak)) uint64_t XXH3_64bits_dispatch(const void *data, size_t bytes);

bool dt_checksum_matches(const char *digits, const void *data, size_t bytes) {
    char found[DT_CHECKSUM_DIGITS];
    dt_checksum_digits(
        XXH3_64bits_dispatch ? XXH3_64bits_dispatch(data, bytes) : dt_hash(data, bytes, 0), found);
    return memcmp(found, digits, sizeof found) == 0;
}

void dt_seal(char *text, size_t bytes) {
    dt_checksum_digits(dt_hash(text + SEAL_BYTES, bytes - SEAL_BYTES, 0), text + DIGITS_AT);
}

static bool has_seal(const char *text, size_t bytes) {
    return bytes >= SEAL_BYTES && memcmp(text, DT_SEAL_BLANK, DIGITS_AT) == 0 &&
           memcmp(text + DIGITS_AT + DT_CHECKSUM_DIGITS, "\",", 2) == 0;
}

bool dt_is_sealed(const char *text, size_t bytes) {
    return has_seal(text, bytes) &&
           dt_checksum_matches(text + DIGITS_AT, text + SEAL_BYTES, bytes - SEAL_BYTES);
}

bool dt_is_manifest(const char *start, size_t bytes) {
    return has_seal(start, bytes) && bytes >= SEAL_BYTES + strlen(FORMAT) &&
           memcmp(start + SEAL_BYTES, FORMAT, strlen(FORMAT)) == 0;
}

/* ---- Reading ---- */

static bool is_size(const json_t *value) {
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

/* A name is one plain step down, so no path leaves the folder. */
static dt_status parse_name(const json_t *object, const char *field, const char **name) {
    *name = json_string_value(json_object_get(object, field));
    size_t length = *name ? strspn(*name, "abcdefghijklmnopqrstuvwxyz0123456789._-") : 0;
    if (length == 0 || length > MAX_NAME || (*name)[length] || (*name)[0] == '.') {
        return dt_bad_file("\"%s\" must be a plain name inside the folder, not \"%.200s\"", field,
                           *name ? *name : "");
    }
    return DT_OK;
}

static dt_status parse_file(const json_t *value, dt_manifest_file *file) {
    DT_TRY(parse_name(value, "name", &file->name));
    const json_t *checksums = json_object_get(value, "checksums");
    file->bytes = json_integer_value(json_object_get(value, "bytes"));
    file->block_bytes = json_integer_value(json_object_get(value, "block_bytes"));
    file->checksums = json_string_value(checksums);
    int64_t block = file->block_bytes;
    if (block < DT_MIN_BLOCK_BYTES || block > DT_MAX_BLOCK_BYTES || (block & (block - 1))) {
        return dt_bad_file("file \"%s\": \"block_bytes\" must be a power of two from %d to %d",
                           file->name, DT_MIN_BLOCK_BYTES, DT_MAX_BLOCK_BYTES);
    }
    if (file->bytes <= 0 || (int64_t)json_string_length(checksums) !=
                                DT_CHECKSUM_DIGITS * dt_ceil_div(file->bytes, block)) {
        return dt_bad_file("file \"%s\" needs a size, and a checksum for each block", file->name);
    }
    return DT_OK;
}

static dt_status parse_files(const json_t *list, dt_manifest *manifest) {
    if (!json_is_array(list)) {
        return dt_bad_file("\"files\" must be a list");
    }
    manifest->files = calloc(json_array_size(list) + 1, sizeof *manifest->files);
    if (!manifest->files) {
        return dt_no_memory();
    }
    for (size_t i = 0; i < json_array_size(list); i++) {
        DT_TRY(parse_file(json_array_get(list, i), &manifest->files[manifest->file_count++]));
    }
    return DT_OK;
}

static dt_status parse_ranges(const json_t *list, int64_t size, int dim, dt_manifest_piece *piece) {
    size_t count = json_array_size(list);
    piece->ranges[dim] = calloc(count + 1, sizeof(dt_range));
    if (!piece->ranges[dim]) {
        return dt_no_memory();
    }
    int64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        const json_t *pair = json_array_get(list, i);
        dt_range range = {json_integer_value(json_array_get(pair, 0)),
                          json_integer_value(json_array_get(pair, 1))};
        if (json_array_size(pair) != 2 || !is_size(json_array_get(pair, 0)) || range.lo < end ||
            range.hi <= range.lo || range.hi > size) {
            return dt_bad_file("a piece's ranges must ascend, and lie within the shape");
        }
        piece->ranges[dim][piece->count[dim]++] = range;
        piece->shape[dim] += range.hi - range.lo;
        end = range.hi;
    }
    return count ? DT_OK : dt_bad_file("a piece needs a range on every dim");
}

static dt_status parse_piece(const json_t *value, const dt_manifest *manifest,
                             const dt_manifest_entry *entry, dt_manifest_piece *piece) {
    const json_t *file = json_object_get(value, "file");
    const json_t *ranges = json_object_get(value, "ranges");
    if (!is_size(file) || json_integer_value(file) >= manifest->file_count) {
        return dt_bad_file("a piece's \"file\" must be the number of one of the files");
    }
    piece->file = json_integer_value(file);
    if (!json_is_array(ranges) || json_array_size(ranges) != (size_t)entry->ndim) {
        return dt_bad_file("a piece's \"ranges\" must be a list for each dim");
    }
    for (int d = 0; d < entry->ndim; d++) {
        DT_TRY(parse_ranges(json_array_get(ranges, (size_t)d), entry->shape[d], d, piece));
    }
    return DT_OK;
}

static uint64_t weigh(int dim, int64_t lo, int64_t hi) {
    return dt_hash(&hi, sizeof hi, (uint64_t)dim) - dt_hash(&lo, sizeof lo, (uint64_t)dim);
}

/* Comparing pieces in pairs would take quadratic time. Instead, index i of a dim weighs
 * hash(i + 1) - hash(i), and an element the product of its indices' weights. Pieces that hold each
 * element once weigh what the tensor does, and others do so only if hashes collide. */
static dt_status check_coverage(const dt_manifest_entry *entry) {
    uint64_t rest = 1;
    for (int d = 0; d < entry->ndim; d++) {
        rest *= weigh(d, 0, entry->shape[d]);
    }
    for (int64_t p = 0; p < entry->piece_count; p++) {
        const dt_manifest_piece *piece = &entry->pieces[p];
        uint64_t product = 1;
        for (int d = 0; d < entry->ndim; d++) {
            uint64_t sum = 0;
            for (int64_t i = 0; i < piece->count[d]; i++) {
                sum += weigh(d, piece->ranges[d][i].lo, piece->ranges[d][i].hi);
            }
            product *= sum;
        }
        rest -= product;
    }
    return rest ? dt_bad_file("its pieces do not hold each element exactly once") : DT_OK;
}

static dt_status parse_dtype(const char *name, dt_dtype *dtype) {
    for (*dtype = 0; name && *dtype < DT_DTYPE_COUNT; ++*dtype) {
        if (strcmp(name, dt_dtype_name(*dtype)) == 0) {
            return DT_OK;
        }
    }
    return dt_bad_file("the dtype \"%.40s\" is unknown", name ? name : "");
}

static dt_status parse_shape(const json_t *list, dt_manifest_entry *entry) {
    if (!json_is_array(list) || json_array_size(list) > DT_MAX_DIMS) {
        return dt_bad_file("\"shape\" must be a list of at most %d sizes", DT_MAX_DIMS);
    }
    entry->ndim = (int)json_array_size(list);
    int64_t bytes = dt_dtype_size(entry->dtype);
    for (int d = 0; d < entry->ndim; d++) {
        const json_t *size = json_array_get(list, (size_t)d);
        entry->shape[d] = json_integer_value(size);
        if (!is_size(size) || __builtin_mul_overflow(bytes, dt_max(entry->shape[d], 1), &bytes)) {
            return dt_bad_file("\"shape\" has a size that is negative, too large or no integer");
        }
    }
    return DT_OK;
}

static dt_status parse_tensor(const json_t *value, const dt_manifest *manifest,
                              dt_manifest_entry *entry) {
    entry->tensor = entry;
    DT_TRY(parse_dtype(json_string_value(json_object_get(value, "dtype")), &entry->dtype));
    DT_TRY(parse_shape(json_object_get(value, "shape"), entry));
    const json_t *pieces = json_object_get(value, "pieces");
    if (!json_is_array(pieces)) {
        return dt_bad_file("\"pieces\" must be a list");
    }
    entry->pieces = calloc(json_array_size(pieces) + 1, sizeof *entry->pieces);
    if (!entry->pieces) {
        return dt_no_memory();
    }
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        DT_TRY(parse_piece(json_array_get(pieces, i), manifest, entry,
                           &entry->pieces[entry->piece_count++]));
    }
    return check_coverage(entry);
}

static bool is_printable(const char *text) {
    while (text && *text >= ' ' && *text <= '~') {
        text++;
    }
    return text && !*text;
}

static dt_status parse_entry(const json_t *entries, const dt_manifest *manifest,
                             dt_manifest_entry *entry) {
    const json_t *value = json_object_get(entries, entry->key);
    if (json_object_get(value, "dtype")) {
        return parse_tensor(value, manifest, entry);
    }
    const char *tie = json_string_value(json_object_get(value, "tied"));
    if (tie) {
        entry->tensor = dt_manifest_find(manifest, tie);
        return json_object_get(json_object_get(entries, tie), "dtype")
                   ? DT_OK
                   : dt_bad_file("it is tied to a key that holds no tensor");
    }
    entry->type = json_string_value(json_object_get(value, "type"));
    entry->text = json_string_value(json_object_get(value, "value"));
    return is_printable(entry->type) && is_printable(entry->text)
               ? DT_OK
               : dt_bad_file("it is not a tensor, a tie or a value");
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const dt_manifest_entry *)a)->key, ((const dt_manifest_entry *)b)->key);
}

static dt_status parse_entries(json_t *entries, dt_manifest *manifest) {
    if (!json_is_object(entries)) {
        return dt_bad_file("\"entries\" must be an object");
    }
    manifest->entries = calloc(json_object_size(entries) + 1, sizeof *manifest->entries);
    if (!manifest->entries) {
        return dt_no_memory();
    }
    const char *key;
    json_t *value;
    json_object_foreach(entries, key, value) {
        if (!is_printable(key)) {
            return dt_bad_file("a key is not printable ASCII");
        }
        manifest->entries[manifest->count++].key = key;
    }
    qsort(manifest->entries, (size_t)manifest->count, sizeof *manifest->entries, compare_keys);
    for (int64_t i = 0; i < manifest->count; i++) {
        dt_status status = parse_entry(entries, manifest, &manifest->entries[i]);
        if (status != DT_OK) {
            return dt_fail(status, "key %.200s: %s", manifest->entries[i].key, dt_last_error());
        }
    }
    return DT_OK;
}

/* Every version starts alike, so a newer one is named as such whatever follows. */
static dt_status check_envelope(const char *text, size_t bytes, int64_t *version) {
    if (!dt_is_manifest(text, bytes)) {
        DT_TRY(dt_refuse_foreign(text, bytes, "a checkpoint's manifest"));
        return dt_bad_file("the file is damaged, or is not a checkpoint's manifest");
    }
    char rest[32] = "";
    size_t at = SEAL_BYTES + strlen(FORMAT);
    memcpy(rest, text + at, (size_t)dt_min((int64_t)(bytes - at), sizeof rest - 1));
    const char *label = "\"version\":";
    *version = strncmp(rest, label, strlen(label)) ? 0 : strtoll(rest + strlen(label), NULL, 10);
    bool intact = dt_is_sealed(text, bytes);
    if (*version > DT_MANIFEST_VERSION) {
        return dt_bad_file("it has format version %" PRId64 ", and this release reads up to "
                           "version %d; use a newer dtlua%s",
                           *version, DT_MANIFEST_VERSION,
                           intact ? "" : " (the file may also be damaged)");
    }
    if (!intact) {
        return dt_bad_file("the file is damaged: it does not match its checksum");
    }
    return *version < 1 ? dt_bad_file("it has no format version") : DT_OK;
}

dt_status dt_manifest_parse(const char *text, size_t bytes, dt_manifest *manifest) {
    *manifest = (dt_manifest){0};
    DT_TRY(check_envelope(text, bytes, &manifest->version));
    manifest->checksum = dt_hash(text, SEAL_BYTES, 0);
    json_error_t error;
    manifest->json = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
    if (!manifest->json) {
        return dt_bad_file("it is not valid JSON: %s", error.text);
    }
    DT_TRY(parse_name(manifest->json, "generation", &manifest->generation));
    DT_TRY(parse_files(json_object_get(manifest->json, "files"), manifest));
    return parse_entries(json_object_get(manifest->json, "entries"), manifest);
}

void dt_manifest_destroy(dt_manifest *manifest) {
    for (int64_t i = 0; i < manifest->count; i++) {
        dt_manifest_entry *entry = &manifest->entries[i];
        for (int64_t p = 0; p < entry->piece_count; p++) {
            for (int d = 0; d < entry->ndim; d++) {
                free(entry->pieces[p].ranges[d]);
            }
        }
        free(entry->pieces);
    }
    free(manifest->entries);
    free(manifest->files);
    json_decref(manifest->json);
    *manifest = (dt_manifest){0};
}

const dt_manifest_entry *dt_manifest_find(const dt_manifest *manifest, const char *key) {
    dt_manifest_entry wanted = {.key = key};
    return bsearch(&wanted, manifest->entries, (size_t)manifest->count, sizeof wanted,
                   compare_keys);
}

/* ---- Writing ---- */

/* One file or entry on each line, for people and for grep. */
static bool print_manifest(FILE *out, const char *generation, const json_t *files,
                           json_t *entries) {
    fprintf(out, DT_SEAL_BLANK FORMAT "\"version\":%d,\n\"generation\":\"%s\",\n\"files\":[",
            DT_MANIFEST_VERSION, generation);
    int failed = 0;
    for (size_t i = 0; i < json_array_size(files); i++) {
        fputs(i ? ",\n" : "\n", out);
        failed |= json_dumpf(json_array_get(files, i), out, JSON_COMPACT);
    }
    fputs("],\n\"entries\":{", out);
    const char *separator = "\n";
    const char *key;
    json_t *value;
    json_object_foreach(entries, key, value) {
        fputs(separator, out);
        json_t *line = json_pack("{s:O}", key, value);
        failed |= json_dumpf(line, out, JSON_COMPACT | JSON_EMBED);
        json_decref(line);
        separator = ",\n";
    }
    fputs("}}\n", out);
    return !failed && !ferror(out);
}

dt_status dt_manifest_format(const char *generation, const json_t *files, json_t *entries,
                             char **text, size_t *bytes) {
    *text = NULL;
    FILE *out = open_memstream(text, bytes);
    bool printed = out && print_manifest(out, generation, files, entries);
    if (!out || fclose(out) != 0 || !printed) {
        return dt_no_memory();
    }
    if (*bytes > DT_MANIFEST_MAX_BYTES) {
        return dt_invalid("the manifest would take %zu bytes, over the limit of %d", *bytes,
                          DT_MANIFEST_MAX_BYTES);
    }
    dt_seal(*text, *bytes);
    return DT_OK;
}
