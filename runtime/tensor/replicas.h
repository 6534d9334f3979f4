/* Making sure that values which must be equal on several ranks are. */
#ifndef DT_TENSOR_REPLICAS_H
#define DT_TENSOR_REPLICAS_H

#include "base/settings.h"
#include "tensor/tensor.h"

/* A hash of the values in this rank's piece. On a GPU it waits for them. */
dt_status dt_piece_checksum(dt_tensor *tensor, uint64_t *result);

/* The first position of the mesh whose piece is the same as this one's. */
int dt_first_replica(const dt_spec *spec, int position);

/* Whether several ranks hold the same piece. */
bool dt_has_replicas(const dt_spec *spec);

/* Stands for the values of a tensor that every rank of a mesh must have alike, so that they can be
 * folded into an identity. It is their checksum. But so that nothing waits for a GPU, there it is
 * `identity`, unless that is 0. */
dt_status dt_fingerprint(dt_tensor *tensor, uint64_t identity, const dt_mesh *mesh,
                         uint64_t *result);

/* For a distributed tensor that each rank has just made of its own plain `source`: the ranks of the
 * mesh meet, and all fail if replicas differ. They read their values only if the sources'
 * identities do not decide it. `role` names the tensor in the message. */
dt_status dt_require_equal_replicas(dt_tensor *tensor, dt_tensor *source, const char *role);

/* The same, except that the error waits until the tensor's value is used. Its pieces still can be.
 */
dt_status dt_mark_unequal_replicas(dt_tensor *tensor, dt_tensor *source);

/* Like dt_require_equal_replicas, for a plain tensor that is to be replicated on the whole mesh.
 * Its shape and dtype may differ too. */
dt_status dt_require_same_input(dt_tensor *plain, const dt_mesh *mesh);

dt_status dt_compare_replicas(dt_tensor *tensor, const char *role);

/* Under --check, the ranks of the mesh meet, and all fail if replicas differ in any bit. `role`
 * names the tensor, which may be NULL, in that message. */
static inline dt_status dt_check_replicas(dt_tensor *tensor, const char *role) {
    return dt_config.check && tensor ? dt_compare_replicas(tensor, role) : DT_OK;
}

#endif
