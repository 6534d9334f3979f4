/* An open checkpoint. No byte of its files comes out before its block has been checked. */
#include "io/checkpoint/reader.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/numbers.h"
#include "base/text.h"
#include "io/foreign.h"

enum {
    ALIGNMENT = 64,
    OTHER_DESCRIPTORS = 512
};

/* A checkpoint of many ranks has more files than a process may open by default. */
static void allow_descriptors(int64_t files) {
    struct rlimit limit;
    rlim_t wanted = (rlim_t)files + OTHER_DESCRIPTORS;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && files > OTHER_DESCRIPTORS / 2 &&
        limit.rlim_cur < wanted) {
        limit.rlim_cur = wanted < limit.rlim_max ? wanted : limit.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &limit);
    }
}

dt_status dt_reader_open(dt_reader *reader, const char *path) {
    *reader = (dt_reader){.window_file = -1};
    const dt_manifest *manifest = &reader->manifest;
    DT_TRY(dt_folder_open(&reader->folder, path));
    DT_TRY(dt_folder_read_manifest(&reader->folder, &reader->manifest));
    if (manifest->file_count > 0) {
        DT_TRY(dt_folder_enter(&reader->folder, manifest->generation));
    }
    allow_descriptors(manifest->file_count);
    int64_t block_bytes = 0;
    for (int64_t i = 0; i < manifest->file_count; i++) {
        block_bytes = dt_max(block_bytes, manifest->files[i].block_bytes);
    }
    reader->files = calloc((size_t)manifest->file_count + 1, sizeof *reader->files);
    reader->window_bytes = 2 * (size_t)block_bytes + ALIGNMENT;
    reader->window = aligned_alloc(ALIGNMENT, reader->window_bytes);
    return reader->files && reader->window ? DT_OK : dt_no_memory();
}

void dt_reader_close(dt_reader *reader) {
    for (int64_t i = 0; reader->files && i < reader->manifest.file_count; i++) {
        dt_safetensors_header_destroy(&reader->files[i].header);
        dt_input_close(&reader->files[i].input);
    }
    free(reader->files);
    free(reader->window);
    dt_manifest_destroy(&reader->manifest);
    dt_folder_close(&reader->folder);
    *reader = (dt_reader){.folder = DT_CLOSED_FOLDER};
}

static dt_status in_file(const dt_reader *reader, int64_t file, dt_status status) {
    return dt_in_generation(&reader->folder, reader->manifest.files[file].name, status);
}

/* ---- Blocks ---- */

static dt_status add_block(dt_reader *reader) {
    const dt_manifest_file *file = &reader->manifest.files[reader->window_file];
    int64_t start = reader->held.hi;
    int64_t end = dt_min(start + file->block_bytes, file->bytes);
    char *block = reader->window + (start - reader->held.lo);
    size_t bytes = (size_t)(end - start);
    DT_TRY(dt_input_read(&reader->files[reader->window_file].input, start, bytes, block));
    if (!dt_checksum_matches(file->checksums + start / file->block_bytes * DT_CHECKSUM_DIGITS,
                             block, bytes)) {
        return dt_bad_file("the file is damaged: bytes %" PRId64 " to %" PRId64
                           " do not match their checksum",
                           start, end);
    }
    reader->held.hi = end;
    return DT_OK;
}

static dt_status view(dt_reader *reader, int64_t file, int64_t offset, int64_t least,
                      const char **data, int64_t *bytes) {
    dt_range *held = &reader->held;
    if (file != reader->window_file || offset < held->lo || offset >= held->hi) {
        int64_t start = offset - offset % reader->manifest.files[file].block_bytes;
        reader->window_file = file;
        *held = (dt_range){start, start};
    } else if (offset + least > held->hi) {
        int64_t start = offset - offset % ALIGNMENT;
        memmove(reader->window, reader->window + (start - held->lo), (size_t)(held->hi - start));
        held->lo = start;
    }
    while (offset + least > held->hi) {
        DT_TRY(add_block(reader));
    }
    *data = reader->window + (offset - held->lo);
    *bytes = held->hi - offset;
    return DT_OK;
}

dt_status dt_reader_view(dt_reader *reader, int64_t file, int64_t offset, int64_t least,
                         const char **data, int64_t *bytes) {
    return in_file(reader, file, view(reader, file, offset, least, data, bytes));
}

/* Copies a stretch of a file, or with no destination only checks it. */
static dt_status read_stretch(dt_reader *reader, int64_t file, dt_range stretch, char *to) {
    while (stretch.lo < stretch.hi) {
        const char *data;
        int64_t bytes;
        DT_TRY(view(reader, file, stretch.lo, 1, &data, &bytes));
        bytes = dt_min(bytes, stretch.hi - stretch.lo);
        to = to ? mempcpy(to, data, (size_t)bytes) : NULL;
        stretch.lo += bytes;
    }
    return DT_OK;
}

/* ---- Headers ---- */

static dt_status check_size(const dt_input_file *input, int64_t needed) {
    if (input->bytes == needed) {
        return DT_OK;
    }
    char start[DT_FOREIGN_BYTES];
    size_t bytes = (size_t)dt_min(input->bytes, sizeof start);
    DT_TRY(dt_input_read(input, 0, bytes, start));
    DT_TRY(dt_refuse_foreign(start, bytes, "a safetensors file"));
    return dt_bad_file("the file is %s: it has %" PRId64 " bytes, and was saved with %" PRId64,
                       input->bytes < needed ? "cut short" : "damaged", input->bytes, needed);
}

static dt_status read_header(dt_reader *reader, int64_t index) {
    dt_reader_file *file = &reader->files[index];
    const char *start;
    int64_t bytes;
    size_t json_bytes;
    DT_TRY(view(reader, index, 0, 1, &start, &bytes));
    DT_TRY(dt_safetensors_parse_prefix(start, (size_t)dt_min(bytes, DT_FOREIGN_BYTES),
                                       file->input.bytes, &json_bytes));
    char *json = malloc(json_bytes + 1);
    if (!json) {
        return dt_no_memory();
    }
    dt_range stretch = {DT_SAFETENSORS_PREFIX, DT_SAFETENSORS_PREFIX + (int64_t)json_bytes};
    dt_status status = read_stretch(reader, index, stretch, json);
    if (status == DT_OK) {
        status = dt_safetensors_parse_header(json, json_bytes, file->input.bytes - stretch.hi,
                                             &file->header);
    }
    free(json);
    file->data_offset = status == DT_OK ? stretch.hi : 0;
    return status;
}

static dt_status open_file(dt_reader *reader, int64_t index) {
    dt_reader_file *file = &reader->files[index];
    const dt_manifest_file *listed = &reader->manifest.files[index];
    if (file->data_offset) {
        return DT_OK;
    }
    dt_safetensors_header_destroy(&file->header);
    dt_input_close(&file->input);
    DT_TRY(dt_input_open_in(&file->input, reader->folder.inside, listed->name));
    DT_TRY(check_size(&file->input, listed->bytes));
    return read_header(reader, index);
}

static dt_status locate(dt_reader *reader, const dt_manifest_entry *entry,
                        const dt_manifest_piece *piece, int64_t *offset) {
    DT_TRY(open_file(reader, piece->file));
    const dt_reader_file *file = &reader->files[piece->file];
    const dt_safetensors_entry *found = dt_safetensors_find(&file->header, entry->key);
    if (!found || found->type->dtype != entry->dtype || found->ndim != entry->ndim ||
        memcmp(found->shape, piece->shape, (size_t)entry->ndim * sizeof *piece->shape) != 0) {
        return dt_bad_file("it lacks the %s piece of shape %s that the manifest lists",
                           dt_dtype_name(entry->dtype),
                           dt_shape_text(entry->ndim, piece->shape).chars);
    }
    *offset = file->data_offset + found->begin;
    return *offset % dt_dtype_size(entry->dtype) ? dt_bad_file("its data is not aligned") : DT_OK;
}

dt_status dt_reader_locate(dt_reader *reader, const dt_manifest_entry *entry,
                           const dt_manifest_piece *piece, int64_t *offset) {
    return in_file(reader, piece->file, locate(reader, entry, piece, offset));
}

dt_status dt_reader_verify(dt_reader *reader) {
    const dt_manifest *manifest = &reader->manifest;
    for (int64_t file = 0; file < manifest->file_count; file++) {
        dt_range all = {0, manifest->files[file].bytes};
        DT_TRY(in_file(reader, file, open_file(reader, file)));
        DT_TRY(in_file(reader, file, read_stretch(reader, file, all, NULL)));
    }
    for (int64_t i = 0; i < manifest->count; i++) {
        const dt_manifest_entry *entry = &manifest->entries[i];
        for (int64_t p = 0; p < entry->piece_count; p++) {
            int64_t offset;
            dt_status status = dt_reader_locate(reader, entry, &entry->pieces[p], &offset);
            if (status != DT_OK) {
                return dt_fail(status, "%.200s: %s", entry->key, dt_last_error());
            }
        }
    }
    return DT_OK;
}
