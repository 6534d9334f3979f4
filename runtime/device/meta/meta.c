/* The meta device's table. */
#include "device/meta/meta.h"

#include <string.h>

#include "base/context.h"
#include "device/devices.h"

static dt_status allocate(size_t bytes, void **block) {
    static char nowhere;
    (void)bytes;
    *block = &nowhere;
    return DT_OK;
}

static void release(void *block, size_t bytes) {
    (void)block, (void)bytes;
}

static size_t cached_bytes(void) {
    return 0;
}

static dt_status download(void *host, const void *from, size_t bytes) {
    (void)from;
    memset(host, 0, bytes);
    dt_context.observers.assumption("a value was read, and zeros stood in for it");
    return DT_OK;
}

static dt_status synchronize(void) {
    return DT_OK;
}

void dt_meta_install(void) {
    static const char *const names[DT_DEVICE_COUNT] = {"cpu", "cuda"};
    static dt_device devices[DT_DEVICE_COUNT];
    for (int kind = 0; kind < DT_DEVICE_COUNT; kind++) {
        devices[kind] = (dt_device){.name = names[kind],
                                    .allocate = allocate,
                                    .release = release,
                                    .cached_bytes = cached_bytes,
                                    .download = download,
                                    .synchronize = synchronize};
        dt_devices[kind] = &devices[kind];
    }
}
