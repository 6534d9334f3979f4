/* Refusing a conversion that would change a value by more than rounding. */
#ifndef DT_IO_NARROWING_H
#define DT_IO_NARROWING_H

#include "device/device.h"

/* Fails if one of `count` elements on the host does not fit the dtype `to`: a finite number that
 * would become infinite, one outside an integer type's range, or one with an imaginary part. */
dt_status dt_check_fit(const void *data, int64_t count, dt_dtype from, dt_dtype to);

/* The same for an array on a device. */
dt_status dt_check_array_fit(const dt_device *device, const dt_array *array, dt_dtype to);

#endif
