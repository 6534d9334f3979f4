/* Finding what positions, documents and a bool mask leave of a band's scores. */
#include "device/cpu/attention_tiles.h"

#include <string.h>

/* With one query, the rows are the heads of a group. */
void dt_band_start(dt_band *band) {
    const dt_attention *job = band->job;
    dt_sight sight = job->sight;
    for (int64_t row = 0; row < band->rows; row++) {
        int64_t local = dt_min(band->first + row, job->queries->shape[2] - 1);
        int64_t query = band->query[row] = dt_piece_global_index(job->queries, 2, local);
        bool has_no_id = job->documents && dt_query_position(sight, query) < 0;
        band->seen[row] =
            dt_keys_held(job->keys, has_no_id ? (dt_range){0, 0} : dt_keys_seen(sight, query));
    }
    band->keys = (dt_range){band->seen[0].lo, band->seen[band->rows - 1].hi};
}

/* Whatever is indexed by global keys needs a tile to stay in one of the piece's ranges. */
static dt_range take_keys(dt_band *band, int64_t *key_offset) {
    const dt_attention *job = band->job;
    dt_range keys = {band->keys.lo, dt_min(band->keys.lo + band->width, band->keys.hi)};
    if (job->mask || job->documents || job->stream) {
        int64_t end = 0;
        const dt_range *held =
            job->keys->ranges[2] + dt_piece_skip(job->keys, 2, keys.lo, false, &end);
        for (end += held->hi - held->lo; end <= keys.lo; end += held->hi - held->lo) {
            held++;
        }
        keys.hi = dt_min(keys.hi, end);
        *key_offset = held->hi - end;
    }
    band->keys.lo = keys.hi;
    return keys;
}

/* The tile's keys that have one id. Neighbouring rows mostly ask for the same. */
typedef struct document {
    int64_t count; /* of the keys, or 0 before their ids have been read */
    int64_t id;
    int64_t ids[DT_BLOCK];
    uint8_t has_id[DT_BLOCK];
} document;

static void read_ids(const dt_band *band, int64_t *ids, int64_t first, int64_t count) {
    const dt_array *all = band->job->documents;
    dt_matrix matrix = {all->data, all->dtype, all->stride[0], all->stride[1]};
    dt_cpu_move(ids, DT_INT64, 1, dt_matrix_from(matrix, band->batch, first).data, all->dtype,
                all->stride[1], count);
}

static void find_document(const dt_band *band, const dt_tile *tile, int64_t row, document *d) {
    int64_t id;
    read_ids(band, &id, dt_query_position(band->job->sight, band->query[row]), 1);
    if (d->count > 0 && id == d->id) {
        return;
    }
    if (d->count == 0) {
        d->count = tile->keys.hi - tile->keys.lo;
        read_ids(band, d->ids, tile->keys.lo + tile->key_offset, d->count);
    }
    d->id = id;
    for (int64_t i = 0; i < d->count; i++) {
        d->has_id[i] = d->ids[i] == id;
    }
}

/* A bool for each key of the row's range, or NULL if nothing but its position hides keys. */
static const uint8_t *find_allowed(const dt_band *band, const dt_tile *tile, int64_t row,
                                   document *d) {
    const dt_attention *job = band->job;
    dt_range seen = tile->seen[row];
    int64_t count = seen.hi - seen.lo;
    uint8_t *room = band->allowed + row * band->width;
    const uint8_t *by_mask = NULL;
    bool has_mask = job->mask && job->mask->dtype == DT_BOOL;
    if (has_mask) {
        dt_matrix mask =
            dt_matrix_from(dt_band_rows(band, job->mask), row, seen.lo + tile->key_offset);
        by_mask = dt_cpu_stage(room, DT_BOOL, mask.data, DT_BOOL, mask.column_stride, count);
    }
    if (!job->documents) {
        return by_mask;
    }
    find_document(band, tile, row, d);
    const uint8_t *by_id = d->has_id + seen.lo - tile->keys.lo;
    if (!has_mask) {
        return memcpy(room, by_id, (size_t)count);
    }
    for (int64_t i = 0; i < count; i++) {
        room[i] = by_mask[i] && by_id[i];
    }
    return room;
}

static bool is_zero_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word == 0;
}

/* Drops the hidden keys at both ends of a row's range. */
static void trim_row(dt_tile *tile, int64_t row, const uint8_t *allowed) {
    dt_range *seen = &tile->seen[row];
    int64_t lo = 0;
    int64_t hi = seen->hi - seen->lo;
    while (lo < hi && !allowed[lo]) {
        lo += hi - lo >= 8 && is_zero_word(allowed + lo) ? 8 : 1;
    }
    while (lo < hi && !allowed[hi - 1]) {
        hi -= hi - lo >= 8 && is_zero_word(allowed + hi - 8) ? 8 : 1;
    }
    tile->allowed[row] = memchr(allowed + lo, 0, (size_t)(hi - lo)) ? allowed + lo : NULL;
    *seen = (dt_range){seen->lo + lo, seen->lo + hi};
}

/* Shrinks the tile to the rows and keys that have a visible pair. Gives false if none has. */
static bool survey(const dt_band *band, dt_tile *tile) {
    dt_range rows = {band->rows, 0};
    dt_range keys = {tile->keys.hi, tile->keys.lo};
    document d;
    d.count = d.id = 0;
    for (int64_t row = 0; row < band->rows; row++) {
        dt_range *seen = &tile->seen[row];
        *seen = (dt_range){dt_max(band->seen[row].lo, tile->keys.lo),
                           dt_min(band->seen[row].hi, tile->keys.hi)};
        const uint8_t *allowed = seen->lo < seen->hi ? find_allowed(band, tile, row, &d) : NULL;
        tile->allowed[row] = NULL;
        if (allowed) {
            trim_row(tile, row, allowed);
        }
        if (seen->lo < seen->hi) {
            rows = (dt_range){dt_min(rows.lo, row), row + 1};
            keys = (dt_range){dt_min(keys.lo, seen->lo), dt_max(keys.hi, seen->hi)};
        }
    }
    tile->rows = rows;
    tile->keys = keys;
    return rows.lo < rows.hi;
}

bool dt_band_next_tile(dt_band *band, dt_tile *tile) {
    while (band->keys.lo < band->keys.hi) {
        tile->keys = take_keys(band, &tile->key_offset);
        if (survey(band, tile)) {
            return true;
        }
    }
    return false;
}
