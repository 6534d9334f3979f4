/* Copying what stored pieces share with this rank's pieces. Nothing here communicates. */
#ifndef DT_IO_CHECKPOINT_FETCH_H
#define DT_IO_CHECKPOINT_FETCH_H

#include "base/list.h"
#include "io/checkpoint/reader.h"
#include "tensor/tensor.h"

typedef struct dt_fetch {
    const dt_manifest_entry *entry;
    const dt_manifest_piece *piece;
    int64_t offset; /* of the piece in its file */
    const dt_tensor *tensor;
} dt_fetch;

/* Starts as zeros but for the reader. */
typedef struct dt_fetches {
    dt_reader *reader;
    DT_LIST(dt_fetch) list;
    const dt_device *device; /* of the scratch, through which data reaches a GPU */
    void *scratch;
} dt_fetches;

/* The tensor has the entry's shape and no Partial axes, and outlives the fetches. */
dt_status dt_fetches_add(dt_fetches *fetches, const dt_manifest_entry *entry,
                         const dt_tensor *tensor);

/* Reads and checks the blocks that they need, file by file. Without `write` it checks that the
 * values fit their tensors' dtypes. With it, it fills the tensors' memory, and leaves coherence to
 * the caller. */
dt_status dt_fetches_run(dt_fetches *fetches, bool write);

void dt_fetches_destroy(dt_fetches *fetches);

#endif
