/* How an array lies in a file, whatever the format around it. */
#ifndef DT_IO_STORED_H
#define DT_IO_STORED_H

#include "base/dtype.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files assume a little-endian host");

typedef struct dt_stored {
    dt_dtype dtype;
    int element_bytes; /* less than the dtype's size for an unsigned type that is widened */
    bool big_endian;
    bool column_major;
    int ndim;
    int64_t shape[DT_MAX_DIMS];
    int64_t offset; /* of the first element, in bytes; it need not be aligned */
    /* If not 0, rows are windows on a series of elements, and start this many elements apart. */
    int64_t window_stride;
} dt_stored;

#define dt_bad_file(...) dt_fail(DT_ERROR_FILE, __VA_ARGS__)

#endif
