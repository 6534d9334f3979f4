/* Loading a checkpoint into tensors. Every rank of the job makes these calls, except the last, and
 * all get the same outcome. */
#ifndef DT_IO_CHECKPOINT_RESTORE_H
#define DT_IO_CHECKPOINT_RESTORE_H

#include "io/checkpoint/fetch.h"

typedef struct dt_destination {
    const dt_manifest_entry *entry; /* of a tensor or a tie */
    dt_tensor *tensor;
    dt_tensor *detour; /* holds the values first, for a Partial or a view on a mirror; or NULL */
} dt_destination;

typedef struct dt_restore {
    char *what; /* the signature */
    dt_reader reader;
    dt_fetches fetches;
    DT_LIST(dt_destination) destinations;
} dt_restore;

/* Close the restore afterwards, whether or not this succeeds. */
dt_status dt_restore_open(dt_restore *restore, const char *path);

/* Local. Entries come in their order, and the restore keeps a reference to the tensor. */
dt_status dt_restore_add(dt_restore *restore, const dt_manifest_entry *entry, dt_tensor *tensor);

/* Checks all that writing will need, and changes no tensor. */
dt_status dt_restore_check(dt_restore *restore);
dt_status dt_restore_write(dt_restore *restore);

void dt_restore_close(dt_restore *restore);

#endif
