/* The meta device, on which tensors have shapes and no memory. It takes the place of the others in
 * a dry run, where work is only counted, so it has no kernels. */
#ifndef DT_DEVICE_META_META_H
#define DT_DEVICE_META_META_H

#include "device/device.h"

void dt_meta_install(void);

#endif
