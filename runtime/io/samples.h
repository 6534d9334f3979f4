/* Files that a data loader reads: arrays whose dim 0 counts samples. */
#ifndef DT_IO_SAMPLES_H
#define DT_IO_SAMPLES_H

#include "io/load.h"

/* All zeros is a closed one. */
typedef struct dt_samples {
    dt_input_file input;
    dt_stored stored;
} dt_samples;

/* How a series of tokens is cut into samples. Each is `length` tokens, and needs one more. */
typedef struct dt_windows {
    const char *type; /* such as "uint16"; NULL for that of an .npy file */
    int64_t header_bytes;
    int64_t length;
    int64_t stride;
} dt_windows;

/* Opens an .npy file, or with `windows` a file of tokens.
 * Close the input afterwards, whether or not this succeeds. */
dt_status dt_samples_open(dt_samples *samples, const char *path, const dt_windows *windows);

/* Both take the options' batch. With `targets`, windows start one token later. */
dt_status dt_samples_load(const dt_samples *samples, bool targets, const dt_load_options *options,
                          dt_tensor **result);
dt_status dt_samples_prefetch(const dt_samples *samples, bool targets,
                              const dt_load_options *options);

#endif
