/* One rank's part of a save: its safetensors file, and the receipt that describes it. */
#include "io/checkpoint/part.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/hash.h"
#include "io/file.h"
#include "io/narrowing.h"
#include "io/safetensors_format.h"
#include "io/staging.h"

enum {
    LEAST_SHARE_BYTES = 1 << 20, /* replicas cut a piece no finer */
    SMALL_BLOCK_BYTES = 64 << 10,
    LARGE_BLOCK_BYTES = 1 << 20,
    USUAL_BLOCKS = 4096, /* blocks grow to keep a file to this many, and the manifest small */
    WRITE_BACK_BYTES = 8 << 20
};

/* ---- Choosing what to store ---- */

/* The global ranges of the indices that a piece keeps at `local` along a dim. */
static json_t *list_ranges(const dt_piece *piece, int dim, dt_range local) {
    json_t *list = json_array();
    int64_t before = 0;
    for (int64_t i = 0; i < piece->count[dim]; i++) {
        dt_range range = piece->ranges[dim][i];
        json_int_t lo = range.lo + dt_max(local.lo - before, 0);
        json_int_t hi = dt_min(range.lo + local.hi - before, range.hi);
        if (lo < hi && json_array_append_new(list, json_pack("[I, I]", lo, hi)) != 0) {
            json_decref(list);
            return NULL;
        }
        before += range.hi - range.lo;
    }
    return list;
}

/* The replicas of a piece cut it along `dim`. Their turns start where the key's hash says, which
 * spreads the pieces that are too small to cut. */
static dt_range choose_share(const dt_item *item, const dt_piece *piece, int dim) {
    int64_t size = piece->ndim ? piece->shape[dim] : 1;
    int64_t bytes = piece->numel * dt_dtype_size(item->dtype);
    int64_t shares = dt_max(dt_min(item->replicas, bytes / LEAST_SHARE_BYTES), 1);
    uint64_t start = dt_hash(item->key, strlen(item->key), 0) % (uint64_t)item->replicas;
    int64_t turn = (item->replica + (int64_t)start) % item->replicas;
    int64_t length = dt_ceil_div(size, shares);
    return (dt_range){dt_min(turn * length, size), dt_min((turn + 1) * length, size)};
}

static dt_status add_portion(dt_part *part, const dt_item *item) {
    const dt_piece *piece = dt_tensor_piece(item->value);
    int dim = 0;
    while (dim < piece->ndim - 1 && piece->shape[dim] == 1) {
        dim++;
    }
    dt_range share = choose_share(item, piece, dim);
    if (piece->numel == 0 || share.lo == share.hi) {
        return DT_OK;
    }
    dt_portion portion = {.item = item};
    dt_array *array = &portion.array;
    dt_tensor_array(item->value, array);
    json_t *ranges = json_array();
    int failed = 0;
    for (int d = 0; d < piece->ndim; d++) {
        dt_range local = d == dim ? share : (dt_range){0, piece->shape[d]};
        array->data =
            (char *)array->data + local.lo * array->stride[d] * dt_dtype_size(array->dtype);
        array->shape[d] = local.hi - local.lo;
        failed |= json_array_append_new(ranges, list_ranges(piece, d, local));
    }
    failed |= json_object_set_new(part->ranges, item->key, ranges);
    if (failed) {
        return dt_no_memory();
    }
    dt_status status = dt_check_array_fit(item->value->storage->device, array, item->dtype);
    if (status == DT_ERROR_ARGUMENT) {
        return dt_invalid("%.200s: %s; save without dtype", item->key, dt_last_error());
    }
    DT_TRY(status);
    return DT_LIST_ADD(&part->portions, portion);
}

static int compare_places(const void *a, const void *b) {
    const dt_item *first = ((const dt_portion *)a)->item;
    const dt_item *second = ((const dt_portion *)b)->item;
    return dt_safetensors_compare(first->dtype, first->key, second->dtype, second->key);
}

static dt_status make_header(dt_part *part) {
    size_t count = (size_t)part->portions.count;
    qsort(part->portions.items, count, sizeof(dt_portion), compare_places);
    dt_safetensors_entry *entries = calloc(count, sizeof *entries);
    if (!entries) {
        return dt_no_memory();
    }
    for (size_t i = 0; i < count; i++) {
        dt_portion *portion = &part->portions.items[i];
        entries[i] = (dt_safetensors_entry){.name = portion->item->key,
                                            .type = dt_safetensors_type_of(portion->item->dtype),
                                            .ndim = portion->array.ndim,
                                            .shape = portion->array.shape};
    }
    dt_status status = dt_safetensors_place(entries, count);
    int64_t data_bytes = entries[count - 1].end;
    if (status == DT_OK) {
        status = dt_safetensors_format(entries, count, NULL, 0, &part->header, &part->header_bytes);
    }
    part->bytes = (int64_t)part->header_bytes + data_bytes;
    free(entries);
    return status;
}

dt_status dt_part_init(dt_part *part, int rank, const dt_item *items, int64_t count) {
    *part = (dt_part){.rank = rank, .ranges = json_object()};
    if (!part->ranges) {
        return dt_no_memory();
    }
    for (int64_t i = 0; i < count; i++) {
        DT_TRY(items[i].replicas ? add_portion(part, &items[i]) : DT_OK);
    }
    return part->portions.count ? make_header(part) : DT_OK;
}

static void drop_snapshot(dt_part *part) {
    if (part->snapshot) {
        munmap(part->snapshot, (size_t)part->bytes);
        part->snapshot = NULL;
    }
}

void dt_part_destroy(dt_part *part) {
    drop_snapshot(part);
    json_decref(part->ranges);
    free(part->portions.items);
    free(part->header);
    *part = (dt_part){0};
}

/* ---- The file ---- */

static dt_status stream_file(const dt_part *part, dt_sink *sink, void *context) {
    DT_TRY(sink(context, part->header, part->header_bytes));
    for (int64_t i = 0; i < part->portions.count; i++) {
        const dt_portion *portion = &part->portions.items[i];
        DT_TRY(dt_stream_array(portion->item->value->storage->device, &portion->array,
                               portion->item->dtype, sink, context));
    }
    return DT_OK;
}

static dt_status append(void *context, const void *data, size_t bytes) {
    char **end = (char **)context;
    *end = mempcpy(*end, data, bytes);
    return DT_OK;
}

dt_status dt_part_snapshot(dt_part *part) {
    if (part->bytes == 0) {
        return DT_OK;
    }
    size_t bytes = (size_t)part->bytes;
    char *end = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (end == MAP_FAILED) {
        return dt_fail(DT_ERROR_MEMORY, "out of memory for a snapshot of %s; save without async",
                       dt_bytes_text((double)bytes).chars);
    }
    (void)madvise(end, bytes, MADV_HUGEPAGE);
    part->snapshot = end;
    return stream_file(part, append, (void *)&end);
}

typedef struct writer {
    int descriptor;
    int64_t bytes; /* of the whole file */
    int64_t block_bytes;
    int64_t written;
    XXH3_state_t *hash; /* of the block being written */
    char *checksums;
} writer;

/* Hashing a block brings it into the cache, from which the system then copies it. */
static dt_status write_blocks(void *context, const void *data, size_t bytes) {
    writer *out = context;
    for (const char *at = data, *end = at + bytes; at < end;) {
        int64_t block = out->written / out->block_bytes;
        int64_t block_end = dt_min((block + 1) * out->block_bytes, out->bytes);
        size_t count = (size_t)dt_min(end - at, block_end - out->written);
        XXH3_64bits_update(out->hash, at, count);
        DT_TRY(dt_write_all(out->descriptor, at, count));
        at += count;
        out->written += (int64_t)count;
        if (out->written == block_end) {
            dt_checksum_digits(XXH3_64bits_digest(out->hash),
                               out->checksums + block * DT_CHECKSUM_DIGITS);
            XXH3_64bits_reset(out->hash);
        }
        /* The disk starts now, and not at the fsync, which still reports whatever goes wrong. */
        if (out->written % WRITE_BACK_BYTES == 0) {
            (void)sync_file_range(out->descriptor, out->written - WRITE_BACK_BYTES,
                                  WRITE_BACK_BYTES, SYNC_FILE_RANGE_WRITE);
        }
    }
    return DT_OK;
}

static dt_status write_file(const dt_part *part, writer *out) {
    if (out->descriptor < 0) {
        return dt_system_failure("create it");
    }
    if (!out->hash || !out->checksums) {
        return dt_no_memory();
    }
    XXH3_64bits_reset(out->hash);
    DT_TRY(part->snapshot ? write_blocks(out, part->snapshot, (size_t)part->bytes)
                          : stream_file(part, write_blocks, out));
    return fsync(out->descriptor) == 0 ? DT_OK : dt_system_failure("write it");
}

/* Gives the file's entry in the manifest. */
static dt_status store(const dt_part *part, const dt_folder *folder, json_t **file) {
    dt_name name = dt_data_name(part->rank);
    writer out = {.bytes = part->bytes, .block_bytes = SMALL_BLOCK_BYTES};
    while (out.block_bytes < LARGE_BLOCK_BYTES && out.bytes / out.block_bytes > USUAL_BLOCKS) {
        out.block_bytes *= 2;
    }
    out.hash = XXH3_createState();
    out.checksums = calloc((size_t)dt_ceil_div(out.bytes, out.block_bytes) + 1, DT_CHECKSUM_DIGITS);
    out.descriptor =
        openat(folder->inside, name.chars, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    dt_status status = write_file(part, &out);
    if (out.descriptor >= 0 && close(out.descriptor) != 0 && status == DT_OK) {
        status = dt_system_failure("write it");
    }
    if (status == DT_OK) {
        *file =
            json_pack("{s:s, s:I, s:I, s:s}", "name", name.chars, "bytes", (json_int_t)out.bytes,
                      "block_bytes", (json_int_t)out.block_bytes, "checksums", out.checksums);
        status = *file ? DT_OK : dt_no_memory();
    }
    XXH3_freeState(out.hash);
    free(out.checksums);
    return dt_in_generation(folder, name.chars, status);
}

/* ---- The receipt ----
 *
 * It is sealed, so a reader can tell one that is only partly written. It need not outlast a crash.
 * A rank that has failed makes it one zero byte long, which needs no room on a full disk. */

void dt_part_report_failure(const dt_folder *folder, int rank) {
    int descriptor = openat(folder->inside, dt_receipt_name(rank).chars,
                            O_WRONLY | O_TRUNC | O_NOFOLLOW | O_CLOEXEC);
    if (descriptor >= 0) {
        (void)!ftruncate(descriptor, 1);
        close(descriptor);
    }
}

bool dt_part_has_failed(const dt_folder *folder, int rank) {
    dt_input_file input = {0};
    char first = 1;
    if (dt_input_open_in(&input, folder->inside, dt_receipt_name(rank).chars) == DT_OK &&
        input.bytes == 1) {
        (void)dt_input_read(&input, 0, 1, &first);
    }
    dt_input_close(&input);
    return first == 0;
}

static dt_status write_receipt(int folder, const char *name, const json_t *receipt) {
    char *fields = json_dumps(receipt, JSON_COMPACT | JSON_EMBED);
    char *text;
    int bytes = fields ? asprintf(&text, DT_SEAL_BLANK "%s}", fields) : -1;
    free(fields);
    if (bytes < 0) {
        return dt_no_memory();
    }
    dt_seal(text, (size_t)bytes);
    int descriptor = openat(folder, name, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
    dt_status status = descriptor < 0 ? dt_system_failure("open it")
                                      : dt_write_all(descriptor, text, (size_t)bytes);
    if (descriptor >= 0 && close(descriptor) != 0 && status == DT_OK) {
        status = dt_system_failure("write it");
    }
    free(text);
    return status;
}

dt_status dt_part_write(dt_part *part, const dt_folder *folder) {
    json_t *file = NULL;
    dt_status status = part->bytes ? store(part, folder, &file) : DT_OK;
    drop_snapshot(part);
    DT_TRY(status);
    dt_name name = dt_receipt_name(part->rank);
    json_t *receipt = json_pack("{s:o*, s:O}", "file", file, "ranges", part->ranges);
    status = write_receipt(folder->inside, name.chars, receipt);
    json_decref(receipt);
    return dt_in_generation(folder, name.chars, status);
}

/* Gives NULL for one that is not complete. */
static dt_status read_receipt(int folder, const char *name, json_t **receipt) {
    dt_input_file input;
    DT_TRY(dt_input_open_in(&input, folder, name));
    size_t bytes = (size_t)input.bytes;
    char *text = NULL;
    dt_status status = dt_input_load(&input, 0, bytes, &text);
    if (status == DT_OK && dt_is_sealed(text, bytes)) {
        *receipt = json_loadb(text, bytes, 0, NULL);
        status = *receipt ? DT_OK : dt_no_memory();
    }
    free(text);
    dt_input_close(&input);
    return status;
}

dt_status dt_part_collect(const dt_folder *folder, int rank, json_t *files, json_t *entries,
                          bool *collected) {
    dt_name name = dt_receipt_name(rank);
    json_t *receipt = NULL;
    DT_TRY(
        dt_in_generation(folder, name.chars, read_receipt(folder->inside, name.chars, &receipt)));
    *collected = receipt != NULL;
    json_int_t number = (json_int_t)json_array_size(files);
    json_t *file = json_object_get(receipt, "file");
    int failed = file && json_array_append(files, file) != 0;
    const char *key;
    json_t *ranges;
    json_object_foreach(json_object_get(receipt, "ranges"), key, ranges) {
        failed |= json_array_append_new(json_object_get(json_object_get(entries, key), "pieces"),
                                        json_pack("{s:I, s:O}", "file", number, "ranges", ranges));
    }
    json_decref(receipt);
    return failed ? dt_no_memory() : DT_OK;
}
