/* Finding out which ranks hold which keys, and so who stores what. */
#ifndef DT_IO_CHECKPOINT_SAVE_PLAN_H
#define DT_IO_CHECKPOINT_SAVE_PLAN_H

#include <jansson.h>

#include "tensor/tensor.h"

/* One key of a rank's state. */
typedef struct dt_item {
    const char *key;
    dt_tensor *tensor; /* NULL for a value */
    const char *type;  /* of a value */
    const char *text;
    dt_dtype dtype; /* of the tensor, on the disk */

    /* These start as zeros, and dt_plan_save sets them. */
    const char *tie;  /* the least key under which this rank has the same tensor, if another */
    dt_tensor *value; /* the tensor with no Partial axes, if this rank needs it; to be released */
    int32_t
        replicas;    /* how many ranks share the storing of this rank's piece; 0 if it takes none */
    int32_t replica; /* which of them this is */
    int64_t contest; /* the key's number among those whose copies are compared, from 1 */
} dt_item;

/* All ranks call this, and it fails on all or on none. It reorders the items. `entries` gets the
 * manifest's entries, with no pieces yet. `what` is the signature. */
dt_status dt_plan_save(const char *what, dt_item *items, int64_t count, json_t *entries);

#endif
