/* Checkpoints, for the Lua layer. Unless it says otherwise, every rank of the job makes a call, and
 * all get the same outcome. Keys and the texts of values are printable ASCII. */
#ifndef DT_API_PRIVATE_CHECKPOINTS_H
#define DT_API_PRIVATE_CHECKPOINTS_H

#include "dtlua.h"

/* Fails with the first rank's `failure` that is not NULL. `what` is the signature. */
DT_API dt_status dt_checkpoint_agree(const char *what, const char *failure);

/* ---- Saving ---- */

typedef struct dt_checkpoint_item {
    const char *key;
    dt_handle tensor;
    const char *type; /* NULL for a tensor */
    const char *text;
} dt_checkpoint_item;

/* Floats that are wider than `dtype` are stored in it, unless it is -1. */
DT_API dt_status dt_checkpoint_save(const char *path, const dt_checkpoint_item *items,
                                    int32_t count, dt_dtype dtype, int32_t async);
DT_API dt_status dt_checkpoint_wait(void);

/* Local, for a rank that has failed. Gives NULL, or a sentence on an async save that was dropped.
 */
DT_API const char *dt_checkpoint_wait_alone(void);

/* ---- Reading ---- */

typedef struct dt_checkpoint dt_checkpoint;

typedef struct dt_checkpoint_info {
    int32_t version;
    int32_t entries;
    int32_t files;
    double bytes;
} dt_checkpoint_info;

/* The pointers last until the checkpoint is closed. */
typedef struct dt_checkpoint_entry {
    const char *key;
    const char *type; /* NULL for a tensor, which the rest describe */
    const char *text;
    int32_t stored; /* the number of the entry that it is tied to, or else its own */
    dt_dtype dtype;
    int32_t ndim;
    int32_t pieces;
    const int64_t *shape;
} dt_checkpoint_entry;

/* Local. Whether a save to the folder has finished, whatever became of its files since. */
DT_API int32_t dt_checkpoint_exists(const char *path);

DT_API dt_status dt_checkpoint_open(const char *path, dt_checkpoint **result,
                                    dt_checkpoint_info *info);

/* These five are local. Entries are numbered in the order of their keys, and `bind` takes them in
 * that order. `metadata` holds `pairs` keys, each followed by its value. */
DT_API void dt_checkpoint_close(dt_checkpoint *checkpoint);
DT_API void dt_checkpoint_describe(const dt_checkpoint *checkpoint, int32_t index,
                                   dt_checkpoint_entry *entry);
DT_API dt_status dt_checkpoint_bind(dt_checkpoint *checkpoint, int32_t index, dt_handle tensor);
DT_API dt_status dt_checkpoint_verify(dt_checkpoint *checkpoint);
DT_API dt_status dt_checkpoint_export(dt_checkpoint *checkpoint, const char *path, int32_t count,
                                      const int32_t *indices, const char *const *names,
                                      int32_t pairs, const char *const *metadata);

/* The first checks all that the bound tensors need, and the second then writes them. */
DT_API dt_status dt_checkpoint_check(dt_checkpoint *checkpoint);
DT_API dt_status dt_checkpoint_restore(dt_checkpoint *checkpoint);

#endif
