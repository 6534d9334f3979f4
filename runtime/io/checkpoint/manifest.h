/* A checkpoint's manifest, to and from buffers. Nothing here touches a file.
 * docs/checkpoints.md defines the format. */
#ifndef DT_IO_CHECKPOINT_MANIFEST_H
#define DT_IO_CHECKPOINT_MANIFEST_H

#include <jansson.h>

#include "io/stored.h"
#include "layout/piece.h"

#define DT_MANIFEST_NAME "manifest.json"

enum {
    DT_MANIFEST_VERSION = 1,
    DT_MANIFEST_MAX_BYTES = 1 << 30,
    DT_MANIFEST_START_BYTES = 64, /* enough to recognise one */
    DT_CHECKSUM_DIGITS = 16,
    DT_MIN_BLOCK_BYTES = 4 << 10,
    DT_MAX_BLOCK_BYTES = 16 << 20
};

typedef struct dt_manifest_file {
    const char *name;
    int64_t bytes;
    int64_t block_bytes;
    const char *checksums; /* DT_CHECKSUM_DIGITS for each block */
} dt_manifest_file;

/* Like a dt_piece, which is not empty. Its file has it under the entry's key. */
typedef struct dt_manifest_piece {
    int64_t file;
    int64_t shape[DT_MAX_DIMS];
    int64_t count[DT_MAX_DIMS];
    dt_range *ranges[DT_MAX_DIMS];
} dt_manifest_piece;

/* A tensor, another name for one, or a value. */
typedef struct dt_manifest_entry {
    const char *key;
    const struct dt_manifest_entry *tensor; /* itself, the one it is tied to, or NULL for a value */

    const char *type; /* of a value; what the two mean is up to the caller */
    const char *text;

    dt_dtype dtype;
    int ndim;
    int64_t shape[DT_MAX_DIMS];
    int64_t piece_count;
    dt_manifest_piece *pieces;
} dt_manifest_entry;

/* All zeros is an empty one. */
typedef struct dt_manifest {
    json_t *json; /* owns the strings */
    uint64_t checksum;
    int64_t version;
    const char *generation;
    int64_t file_count;
    dt_manifest_file *files;
    int64_t count;
    dt_manifest_entry *entries; /* sorted by key */
} dt_manifest;

/* Destroy the manifest afterwards, whether or not this succeeds. */
dt_status dt_manifest_parse(const char *text, size_t bytes, dt_manifest *manifest);
void dt_manifest_destroy(dt_manifest *manifest);

/* NULL if there is none. */
const dt_manifest_entry *dt_manifest_find(const dt_manifest *manifest, const char *key);

/* Whether a file that starts like this is a manifest, of any version. */
bool dt_is_manifest(const char *start, size_t bytes);

/* Makes a manifest's text, in a block for the caller to free. */
dt_status dt_manifest_format(const char *generation, const json_t *files, json_t *entries,
                             char **text, size_t *bytes);

/* A sealed text is a JSON object that begins with the checksum of the rest. */
#define DT_SEAL_BLANK "{\"checksum\":\"0000000000000000\","

/* Fills in the checksum of a text that starts with DT_SEAL_BLANK. */
void dt_seal(char *text, size_t bytes);
bool dt_is_sealed(const char *text, size_t bytes);

/* Writes DT_CHECKSUM_DIGITS characters, and no terminator. */
void dt_checksum_digits(uint64_t checksum, char *digits);
bool dt_checksum_matches(const char *digits, const void *data, size_t bytes);

#endif
