/* Identities: how ranks notice that they disagree, without reading a value.
 *
 * A tensor's identity is a hash of everything that its value came from: the op with its attributes,
 * its operands' identities, a factory's numbers, and each later write. The ranks of a mesh compare
 * the identity of a distributed tensor whenever they transfer it. So `x * dt.rank()` gets a message
 * before its pieces are put together.
 *
 * A plain tensor has an identity too, or 0 if its values came from outside. It spares reading the
 * values where they must be the same on several ranks: see replicas.h.
 *
 * A write must show in every view of the memory. So an identity is the sum of two parts: the
 * tensor's `label`, and what it sees of its storage's `writes`. */
#ifndef DT_TENSOR_IDENTITY_H
#define DT_TENSOR_IDENTITY_H

#include "base/hash.h"
#include "tensor/coherence.h"

/* from_local can put one storage on several meshes. Only the first counts its writes there, since
 * the ranks of another need not have seen the same ones. */
static inline uint64_t dt_writes_seen_by(const dt_tensor *tensor, const dt_storage *origin) {
    const dt_spec *spec = tensor->spec;
    if (!spec->mesh) {
        return origin->writes.plain;
    }
    if (spec->mesh != origin->mesh) {
        return 0;
    }
    return origin->writes.replicas && !dt_spec_varies(spec)
               ? origin->writes.distributed + origin->writes.replicas
               : origin->writes.distributed;
}

/* Changes the identities of all tensors on a storage. Plain tensors that were equal on several
 * ranks stay so only if from_local has made the same pieces of them. */
static inline void dt_shift_identities(dt_storage *origin, uint64_t change) {
    origin->writes.distributed += change;
    origin->writes.plain += change * (origin->wrappings | 1);
}

static inline uint64_t dt_tensor_identity(const dt_tensor *tensor) {
    const dt_storage *origin = dt_tensor_origin(tensor)->storage;
    if (!tensor->spec->mesh && (!tensor->label || origin->opaque)) {
        return 0;
    }
    return tensor->label + dt_writes_seen_by(tensor, origin);
}

/* For a new tensor or view: no other view of its memory changes. A write goes through
 * dt_tensor_end_write instead. */
static inline void dt_tensor_set_identity(dt_tensor *tensor, uint64_t identity) {
    const dt_storage *origin = dt_tensor_origin(tensor)->storage;
    tensor->label = identity ? identity - dt_writes_seen_by(tensor, origin) : 0;
}

/* The tensor's identity with one more word folded in. An unknown one stays unknown. */
static inline uint64_t dt_identity_with(const dt_tensor *tensor, uint64_t word) {
    uint64_t identity = dt_tensor_identity(tensor);
    return identity || tensor->spec->mesh ? dt_mix(identity, word) : 0;
}

/* Folds a word into the identity of a new tensor or view. */
static inline void dt_tensor_mix_identity(dt_tensor *tensor, uint64_t word) {
    dt_tensor_set_identity(tensor, dt_identity_with(tensor, word));
}

/* Gives a new tensor the identity of what a factory made of `source`, a hash of its arguments or
 * of the bytes that it read; 0 if nothing is known. A distributed tensor also takes the next number
 * of its mesh. Call it after the last allocation, so that a call which is repeated after running
 * out of memory takes only one. */
void dt_tensor_name(dt_tensor *tensor, uint64_t source);

/* Gives a tensor that has been written its new identity, and changes those of the other views of
 * its memory. With 0, nothing is known about the values that were written. */
dt_status dt_identity_after_write(dt_tensor *tensor, uint64_t identity);

uint64_t dt_mix_scalar(uint64_t hash, dt_scalar value);

#endif
