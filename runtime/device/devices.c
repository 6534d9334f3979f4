/* The devices that this build can use. */
#include "device/devices.h"

#include <string.h>

#include "base/settings.h"

static const dt_device *const devices[] = {[DT_DEVICE_CPU] = &dt_cpu_device};
static dt_device_kind default_kind = DT_DEVICE_CPU;

dt_status dt_devices_start(int threads) {
    DT_TRY(dt_device_find(dt_config.device, &default_kind));
    return dt_cpu_device.start(threads);
}

dt_status dt_device_find(const char *name, dt_device_kind *kind) {
    if (!name || strcmp(name, "auto") == 0) {
        *kind = default_kind;
    } else if (strcmp(name, "cpu") == 0) {
        *kind = DT_DEVICE_CPU;
    } else if (strcmp(name, "cuda") == 0) {
        return dt_fail(DT_ERROR_DEVICE, "this version of dtlua has no CUDA device; use \"cpu\"");
    } else {
        return dt_invalid("there is no device \"%s\"; devices are \"cpu\" and \"cuda\"", name);
    }
    return DT_OK;
}

const dt_device *dt_device_of(dt_device_kind kind) {
    return devices[kind];
}
