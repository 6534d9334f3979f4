/* Hashes of values, by which ranks find out that their files or their copies differ. */
#include "io/digest.h"

#include <xxhash.h>

#include "base/context.h"
#include "base/hash.h"
#include "base/settings.h"
#include "io/staging.h"

enum {
    BLOCK_BYTES = 4096,
    SAMPLED_BLOCKS = 16
};

/* An array of windows is taken with all the tokens up to the end of its file. */
static int64_t stored_bytes(const dt_input_file *input, const dt_stored *stored) {
    return stored->window_stride ? input->bytes - stored->offset
                                 : dt_product(stored->ndim, stored->shape) * stored->element_bytes;
}

dt_status dt_digest_stored(const dt_input_file *input, const dt_stored *stored, uint64_t *digest) {
    const int64_t facts[] = {stored_bytes(input, stored), stored->dtype,
                             stored->element_bytes,       stored->big_endian,
                             stored->column_major,        stored->window_stride};
    *digest = dt_hash(facts, sizeof facts, *digest);
    *digest = dt_hash(stored->shape, (size_t)stored->ndim * sizeof *stored->shape, *digest);
    int64_t bytes = dt_context.dry_run ? 0 : stored_bytes(input, stored);
    int64_t blocks = dt_ceil_div(bytes, BLOCK_BYTES);
    blocks = dt_config.check ? blocks : dt_min(blocks, SAMPLED_BLOCKS);
    /* The blocks are evenly spread, from the first byte to the last. */
    int64_t size = dt_min(bytes, BLOCK_BYTES);
    int64_t step = blocks > 1 ? dt_ceil_div(bytes - size, blocks - 1) : 0;
    for (int64_t i = 0; i < blocks; i++) {
        char block[BLOCK_BYTES];
        DT_TRY(dt_input_read(input, stored->offset + dt_min(i * step, bytes - size), (size_t)size,
                             block));
        *digest = dt_hash(block, (size_t)size, *digest);
    }
    return DT_OK;
}

static dt_status hash_more(void *state, const void *data, size_t bytes) {
    XXH3_64bits_update(state, data, bytes);
    return DT_OK;
}

dt_status dt_digest_piece(const dt_tensor *tensor, dt_dtype dtype, uint64_t *digest) {
    XXH3_state_t *state = XXH3_createState();
    if (!state) {
        return dt_no_memory();
    }
    XXH3_64bits_reset(state);
    dt_array array;
    dt_tensor_array(tensor, &array);
    dt_status status = dt_stream_array(tensor->storage->device, &array, dtype, hash_more, state);
    *digest = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    return status;
}
