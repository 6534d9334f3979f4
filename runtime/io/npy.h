/* Loading and saving NumPy's .npy files. */
#ifndef DT_IO_NPY_H
#define DT_IO_NPY_H

#include "io/load.h"

/* Reads and checks the header. */
dt_status dt_npy_describe(const dt_input_file *input, dt_stored *stored);

dt_status dt_npy_load(const char *path, const dt_load_options *options, dt_tensor **result);

/* See dt_save for who takes part. */
dt_status dt_npy_save(const char *path, dt_tensor *tensor);

#endif
