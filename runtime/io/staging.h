/* Carrying an array between a device and the host in row-major order, a bounded block at a time. */
#ifndef DT_IO_STAGING_H
#define DT_IO_STAGING_H

#include "device/device.h"

typedef struct dt_staging {
    const dt_device *device;
    dt_array array;
    dt_dtype dtype;   /* on the host */
    int64_t capacity; /* of `host` and `scratch`, in elements */
    char *host;       /* the current block, dense */
    void *scratch;    /* the same on the device; NULL unless it must be converted or strided */
    int64_t done;     /* elements before the current block */
    int64_t count;    /* elements in it; 0 after the last */
    dt_array block;   /* its place in the array */
} dt_staging;

/* Starts at the first block of an array that is not empty.
 * Close the staging afterwards, whether or not this succeeds. */
dt_status dt_staging_open(dt_staging *staging, const dt_device *device, const dt_array *array,
                          dt_dtype host_dtype);
void dt_staging_close(dt_staging *staging);

/* These move the current block, and are done with `host` when they return. */
dt_status dt_staging_upload(const dt_staging *staging);
dt_status dt_staging_download(const dt_staging *staging);

void dt_staging_advance(dt_staging *staging);

typedef dt_status dt_sink(void *context, const void *data, size_t bytes);

/* Gives the sink all of an array's elements as `dtype`, with no copy where they lie that way. */
dt_status dt_stream_array(const dt_device *device, const dt_array *array, dt_dtype dtype,
                          dt_sink *sink, void *context);

#endif
