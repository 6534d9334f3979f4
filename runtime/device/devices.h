/* The devices that this build can use, by kind and by name. */
#ifndef DT_DEVICE_DEVICES_H
#define DT_DEVICE_DEVICES_H

#include "device/device.h"
#include "layout/mesh.h"

/* Picks the default device from the settings, and starts it. */
dt_status dt_devices_start(int threads);

/* NULL and "auto" name the default. */
dt_status dt_device_find(const char *name, dt_device_kind *kind);

const dt_device *dt_device_of(dt_device_kind kind);

#endif
