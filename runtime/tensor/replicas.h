/* Comparing the pieces that a layout says are equal. */
#ifndef DT_TENSOR_REPLICAS_H
#define DT_TENSOR_REPLICAS_H

#include "base/settings.h"
#include "tensor/tensor.h"

/* A hash of the values in this rank's piece. */
dt_status dt_piece_checksum(dt_tensor *tensor, uint64_t *result);

/* The first position of the mesh whose piece is the same as this one's. */
int dt_first_replica(const dt_spec *spec, int position);

dt_status dt_compare_replicas(dt_tensor *tensor, const char *role);

/* Under --check, the ranks of the mesh meet, and all fail if replicas differ in any bit. `role`
 * names the tensor, which may be NULL, in that message. */
static inline dt_status dt_check_replicas(dt_tensor *tensor, const char *role) {
    return dt_config.check && tensor ? dt_compare_replicas(tensor, role) : DT_OK;
}

#endif
