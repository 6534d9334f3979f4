/* Writing a checkpoint's global values to one safetensors file, from one process. */
#ifndef DT_IO_CHECKPOINT_EXPORT_H
#define DT_IO_CHECKPOINT_EXPORT_H

#include "io/checkpoint/reader.h"

typedef struct dt_exported {
    const char *name;
    const dt_manifest_entry *tensor;
} dt_exported;

/* Replaces `path`, or leaves it as it was. It reorders the tensors, and holds one at a time.
 * `metadata` has `pairs` keys, each followed by its value. */
dt_status dt_export(dt_reader *reader, const char *path, dt_exported *tensors, size_t count,
                    const char *const *metadata, size_t pairs);

#endif
