/* Writes that reach a replicated tensor's memory through another tensor: its piece, the plain
 * tensor that from_local wrapped, another wrapper of that, or an import of the same memory.
 *
 * Each rank makes such a write by itself. So which elements it reached, and their new values, go
 * into the identity of the replicated tensors on the storage. */
#ifndef DT_TENSOR_REPLICA_WRITES_H
#define DT_TENSOR_REPLICA_WRITES_H

#include "tensor/tensor.h"

/* The axes that the observer of replicas gets for such a write. They cover any mesh. */
enum {
    DT_WRITTEN_REPLICAS = INT32_MAX
};

/* Call when a plain tensor has been wrapped as this distributed one, before it gets its identity.
 */
dt_status dt_note_wrapped(const dt_tensor *tensor);

/* Call when other code has been given a pointer to the storage. */
dt_status dt_note_exposed(dt_storage *storage);

/* For a storage that has died with a `region`. */
void dt_forget_region(dt_storage *storage);

/* Call after a write to a storage that is replicated or exposed. `identity` is that of the new
 * values, or 0. */
dt_status dt_count_replica_write(dt_tensor *tensor, uint64_t identity);

#endif
