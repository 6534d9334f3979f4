/* The tiles of attention's scores: a band of queries by a block of keys, less what is hidden. */
#ifndef DT_DEVICE_CPU_ATTENTION_TILES_H
#define DT_DEVICE_CPU_ATTENTION_TILES_H

#include "device/attention.h"
#include "device/cpu/move.h"

enum {
    DT_TALLEST_BAND = 192
};

/* Some rows of one head. */
typedef struct dt_band {
    const dt_attention *job;
    int64_t batch, head, first, rows;
    int64_t width;    /* the most keys in a tile; up to DT_BLOCK unless only positions hide keys */
    uint8_t *allowed; /* room for rows * width bools */

    /* Set by dt_band_start. */
    dt_range keys; /* local, those that some row may see and that no tile has had */
    int64_t query[DT_TALLEST_BAND]; /* global */
    dt_range seen[DT_TALLEST_BAND]; /* the local keys that a row's position allows */
} dt_band;

typedef struct dt_tile {
    dt_range rows;      /* of the band */
    dt_range keys;      /* local */
    int64_t key_offset; /* global less local, if there is a mask, documents or dropout */

    /* By row of the band: from its first visible key to its last. Unless all between are visible
     * too, `allowed` has a bool for each. */
    dt_range seen[DT_TALLEST_BAND];
    const uint8_t *allowed[DT_TALLEST_BAND];
} dt_tile;

static inline dt_matrix dt_head_of(const dt_array *array, int64_t batch, int64_t head) {
    int64_t offset = batch * array->stride[0] + head * array->stride[1];
    return (dt_matrix){(char *)array->data + offset * dt_dtype_size(array->dtype), array->dtype,
                       array->stride[2], array->stride[3]};
}

static inline dt_matrix dt_band_rows(const dt_band *band, const dt_array *array) {
    return dt_matrix_from(dt_head_of(array, band->batch, band->head), band->first, 0);
}

void dt_band_start(dt_band *band);

/* Finds the band's next tile in which some key is visible. */
bool dt_band_next_tile(dt_band *band, dt_tile *tile);

#endif
