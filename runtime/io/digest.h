/* Hashes of values, by which ranks find out that their files or their copies differ. */
#ifndef DT_IO_DIGEST_H
#define DT_IO_DIGEST_H

#include "io/file.h"
#include "tensor/replicas.h"

/* Folds a stored array into `*digest`: how it is stored, its size, and its bytes. Of a large
 * array it reads only a few blocks, unless --check is on. */
dt_status dt_digest_stored(const dt_input_file *input, const dt_stored *stored, uint64_t *digest);

/* A hash of all of this rank's piece, converted to `dtype`. It takes a bounded amount of memory.
 * Call dt_tensor_read first. */
dt_status dt_digest_piece(const dt_tensor *tensor, dt_dtype dtype, uint64_t *digest);

/* Follows a tensor's name in a message, and takes the two ranks. */
#define DT_REPLICAS_DIFFER                                                                       \
    "has different values on ranks %d and %d, which are its replicas. Look for a write through " \
    "to_local, or a from_local of unequal pieces"

#endif
