/* An open checkpoint. No byte of its files comes out before its block has been checked. */
#ifndef DT_IO_CHECKPOINT_READER_H
#define DT_IO_CHECKPOINT_READER_H

#include "io/checkpoint/folder.h"
#include "io/file.h"
#include "io/safetensors_format.h"

/* Opened at first need. It then stays open, so that a later save cannot take it away. */
typedef struct dt_reader_file {
    dt_input_file input;
    dt_safetensors_header header;
    int64_t data_offset; /* 0 until the header has been read */
} dt_reader_file;

typedef struct dt_reader {
    dt_folder folder;
    dt_manifest manifest;
    dt_reader_file *files;
    char *window; /* checked bytes of one file */
    size_t window_bytes;
    int64_t window_file;
    dt_range held;
} dt_reader;

/* Reads the manifest, without communicating. Close the reader afterwards, whatever happens. */
dt_status dt_reader_open(dt_reader *reader, const char *path);
void dt_reader_close(dt_reader *reader);

/* Where a piece starts in its file, whose header must agree with the manifest. */
dt_status dt_reader_locate(dt_reader *reader, const dt_manifest_entry *entry,
                           const dt_manifest_piece *piece, int64_t *offset);

/* Shows a located file from `offset` on, until the next call: at least `least` bytes, which is at
 * most a block and lies within the file. The address is aligned as the offset is. */
dt_status dt_reader_view(dt_reader *reader, int64_t file, int64_t offset, int64_t least,
                         const char **data, int64_t *bytes);

/* Checks every byte of every file. */
dt_status dt_reader_verify(dt_reader *reader);

#endif
