/* Fuzzes the manifest parser. The input is tried as it is, and with its checksum made to match. */
#include "io/checkpoint/manifest.h"

#include <string.h>

#include "base/numbers.h"
#include "fuzz.h"

static void check_name(const char *name) {
    REQUIRE(name[0] && name[0] != '.' && !strchr(name, '/'));
}

static void check_tensor(const dt_manifest *manifest, const dt_manifest_entry *entry) {
    int64_t elements = 0;
    for (int64_t p = 0; p < entry->piece_count; p++) {
        const dt_manifest_piece *piece = &entry->pieces[p];
        REQUIRE(piece->file >= 0 && piece->file < manifest->file_count);
        for (int d = 0; d < entry->ndim; d++) {
            REQUIRE(piece->ranges[d][0].lo >= 0);
            REQUIRE(piece->ranges[d][piece->count[d] - 1].hi <= entry->shape[d]);
        }
        elements += dt_product(entry->ndim, piece->shape);
    }
    REQUIRE(elements == dt_product(entry->ndim, entry->shape));
}

static void try_manifest(const char *text, size_t bytes) {
    dt_manifest manifest;
    if (dt_manifest_parse(text, bytes, &manifest) == DT_OK) {
        check_name(manifest.generation);
        for (int64_t i = 0; i < manifest.file_count; i++) {
            const dt_manifest_file *file = &manifest.files[i];
            check_name(file->name);
            REQUIRE((int64_t)strlen(file->checksums) / DT_CHECKSUM_DIGITS * file->block_bytes >=
                    file->bytes);
        }
        for (int64_t i = 0; i < manifest.count; i++) {
            const dt_manifest_entry *entry = &manifest.entries[i];
            REQUIRE(dt_manifest_find(&manifest, entry->key) == entry);
            REQUIRE(entry->tensor ? entry->tensor->tensor == entry->tensor : entry->text != NULL);
            if (entry->tensor == entry) {
                check_tensor(&manifest, entry);
            }
        }
    }
    dt_manifest_destroy(&manifest);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    try_manifest((const char *)data, bytes);
    if (bytes >= strlen(DT_SEAL_BLANK)) {
        char *sealed = malloc(bytes);
        REQUIRE(sealed);
        memcpy(sealed, data, bytes);
        dt_seal(sealed, bytes);
        try_manifest(sealed, bytes);
        free(sealed);
    }
    return 0;
}
