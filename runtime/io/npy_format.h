/* The header of NumPy's .npy format, to and from a buffer. Nothing here touches a file. */
#ifndef DT_IO_NPY_FORMAT_H
#define DT_IO_NPY_FORMAT_H

#include "io/stored.h"

/* The longest prefix, and the longest header text that NumPy itself accepts. */
enum {
    DT_NPY_MAX_HEADER = 12 + 10000
};

/* `start` is the first DT_NPY_MAX_HEADER bytes of a file, or all of a shorter one. */
dt_status dt_npy_parse(const char *start, size_t bytes, int64_t file_bytes, dt_stored *stored);

/* Writes all that comes before a row-major array's data. */
dt_status dt_npy_format(dt_dtype dtype, int ndim, const int64_t *shape,
                        char header[DT_NPY_MAX_HEADER], size_t *bytes);

#endif
