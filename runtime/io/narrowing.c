/* Refusing a conversion that would change a value by more than rounding.
 *
 * If the extremes of a block fit, so does the rest. They are found by loops over plain integers,
 * and elements are looked at one by one only to name the one that does not fit. */
#include "io/narrowing.h"

#include <math.h>
#include <string.h>

#include "io/staging.h"

static dt_status check_element(const void *element, dt_dtype from, dt_dtype to) {
    dt_scalar value = dt_scalar_unpack(element, from);
    DT_TRY(dt_scalar_check(value, to));
    if (dt_dtype_kind(to) < DT_KIND_FLOAT || !isfinite(dt_scalar_real(value))) {
        return DT_OK;
    }
    dt_element converted = dt_scalar_pack(value, to);
    return isfinite(dt_scalar_unpack(&converted, to).real)
               ? DT_OK
               : dt_invalid("%g does not fit %s", dt_scalar_real(value), dt_dtype_name(to));
}

/* Without their signs, floats have the order of their bits, and all finite ones precede infinity.
 */
#define DEFINE_EXTREMES(bits)                                                              \
    static void extremes##bits(const int##bits##_t *data, int64_t count, int64_t infinity, \
                               int64_t extremes[2]) {                                      \
        int##bits##_t least = 0;                                                           \
        int##bits##_t most = 0;                                                            \
        for (int64_t i = 0; infinity && i < count; i++) {                                  \
            int##bits##_t magnitude = data[i] & INT##bits##_MAX;                           \
            magnitude = magnitude < (int##bits##_t)infinity ? magnitude : 0;               \
            most = magnitude > most ? magnitude : most;                                    \
        }                                                                                  \
        for (int64_t i = 0; !infinity && i < count; i++) {                                 \
            least = data[i] < least ? data[i] : least;                                     \
            most = data[i] > most ? data[i] : most;                                        \
        }                                                                                  \
        extremes[0] = least;                                                               \
        extremes[1] = most;                                                                \
    }

DEFINE_EXTREMES(16)
DEFINE_EXTREMES(32)
DEFINE_EXTREMES(64)

/* False also for the conversions that have no such shortcut. */
static bool extremes_fit(const void *data, int64_t count, dt_dtype from, dt_dtype to) {
    int size = dt_dtype_size(from);
    bool floats = dt_dtype_kind(from) == DT_KIND_FLOAT && dt_dtype_kind(to) >= DT_KIND_FLOAT;
    if (size == 1 || (!floats && dt_dtype_kind(from) != DT_KIND_INTEGER)) {
        return false;
    }
    int64_t infinity = 0;
    if (floats) {
        memcpy(&infinity, dt_scalar_pack(dt_real(INFINITY), from).bytes, (size_t)size);
    }
    int64_t extremes[2];
    if (size == 2) {
        extremes16(data, count, infinity, extremes);
    } else if (size == 4) {
        extremes32(data, count, infinity, extremes);
    } else {
        extremes64(data, count, infinity, extremes);
    }
    return check_element(&extremes[0], from, to) == DT_OK &&
           check_element(&extremes[1], from, to) == DT_OK;
}

static bool always_fits(dt_dtype from, dt_dtype to) {
    if (from == to || from == DT_BOOL || to == DT_BOOL) {
        return true;
    }
    if (dt_dtype_kind(from) == DT_KIND_INTEGER && dt_dtype_kind(to) >= DT_KIND_FLOAT) {
        return to != DT_FLOAT16 || dt_dtype_size(from) <= 2;
    }
    return from != DT_FLOAT64 && dt_promote(from, to) == to;
}

dt_status dt_check_fit(const void *data, int64_t count, dt_dtype from, dt_dtype to) {
    if (always_fits(from, to) || extremes_fit(data, count, from, to)) {
        return DT_OK;
    }
    for (int64_t i = 0; i < count; i++) {
        DT_TRY(check_element((const char *)data + i * dt_dtype_size(from), from, to));
    }
    return DT_OK;
}

static dt_status check_block(void *context, const void *data, size_t bytes) {
    const dt_dtype *dtypes = context;
    return dt_check_fit(data, (int64_t)bytes / dt_dtype_size(dtypes[0]), dtypes[0], dtypes[1]);
}

dt_status dt_check_array_fit(const dt_device *device, const dt_array *array, dt_dtype to) {
    dt_dtype dtypes[] = {array->dtype, to};
    return always_fits(array->dtype, to)
               ? DT_OK
               : dt_stream_array(device, array, array->dtype, check_block, dtypes);
}
