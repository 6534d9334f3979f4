/* Entry points that make tensors, and that read their values and metadata. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/entry.h"
#include "base/context.h"
#include "base/settings.h"
#include "dispatch/assign.h"
#include "dispatch/factory.h"
#include "tensor/border.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

_Static_assert((int)DT_MAKE_INTEGERS == (int)DT_PATTERN_INTEGERS &&
                   (int)DT_ARGUMENT_COMPLEX == (int)DT_KIND_COMPLEX,
               "the private header's numbers are the runtime's");

dt_status dt_target_spec(const dt_target *target, const dt_spec **result) {
    dt_device_kind device;
    DT_TRY(dt_device_find(target->device, &device));
    return dt_spec_create(target->mesh, target->placements, device, target->dtype, target->ndim,
                          target->shape, result);
}

static dt_status name_and_publish(dt_status status, dt_tensor *tensor, dt_handle *result) {
    if (status == DT_OK) {
        dt_tensor_name(tensor, dt_tensor_identity(tensor));
    }
    return dt_publish(dt_tensor_yield(status, tensor, &tensor), &tensor, result);
}

static dt_status fill_new(dt_tensor *tensor, dt_scalar value) {
    dt_tensor_set_identity(tensor, dt_mix_scalar(1, value));
    return dt_fill(tensor, value);
}

static dt_status fill_through_host(dt_tensor *tensor, dt_tensor *value) {
    dt_element element = {0};
    /* A rank outside the value's mesh needs it only if it has a piece to fill. */
    if (dt_tensor_piece(tensor)->numel > 0 || dt_tensor_piece(value)->numel > 0) {
        DT_TRY(dt_tensor_download(value, &element));
    }
    return fill_new(tensor, dt_scalar_unpack(&element, value->spec->dtype));
}

/* A 0-d tensor's global value, as a plain tensor. */
static dt_status make_plain(dt_tensor *value, dt_tensor **result) {
    dt_spec draft = dt_spec_replicated(value->spec, ~0U);
    const dt_spec *spec;
    dt_tensor *whole;
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_as(value, spec, &whole));
    dt_status status = dt_tensor_to_local(whole, result);
    dt_tensor_release(whole);
    return status;
}

/* The value stays on its device unless it must leave its mesh, or the device. */
static dt_status fill_from(dt_tensor *tensor, dt_tensor *value) {
    const dt_mesh *from = value->spec->mesh;
    const dt_mesh *to = tensor->spec->mesh;
    if (value->spec->device != tensor->spec->device || (from && to && from != to)) {
        return fill_through_host(tensor, value);
    }
    dt_tensor_set_identity(tensor, 1);
    if (!from || to) {
        return dt_assign(tensor, NULL, 0, &(dt_operand){.tensor = value});
    }
    dt_tensor *plain;
    DT_TRY(dt_tensor_check_member(value));
    DT_TRY(make_plain(value, &plain));
    dt_status status = dt_assign(tensor, NULL, 0, &(dt_operand){.tensor = plain});
    dt_tensor_release(plain);
    return status;
}

dt_status dt_make_full(const dt_target *target, const dt_argument *value, dt_handle *result) {
    const dt_spec *spec;
    dt_operand operand = {0};
    dt_tensor *tensor;
    DT_TRY(dt_target_spec(target, &spec));
    if (value) {
        DT_TRY(dt_argument_operand(value, &operand));
        DT_TRY(dt_scalar_check(operand.scalar, spec->dtype));
    }
    if (operand.tensor && operand.tensor->spec->ndim != 0) {
        return dt_invalid("a tensor as the value must be 0-d");
    }
    DT_TRY(dt_tensor_new(spec, &tensor));
    bool filled = value || dt_config.check; /* so that replicas start out equal */
    dt_status status = operand.tensor ? fill_from(tensor, operand.tensor)
                       : filled       ? fill_new(tensor, operand.scalar)
                                      : DT_OK;
    return name_and_publish(status, tensor, result);
}

dt_status dt_make_pattern(const dt_target *target, int32_t kind, const dt_argument *bounds,
                          double base, dt_generator *generator, dt_handle *result) {
    const dt_spec *spec;
    dt_tensor *tensor = NULL;
    DT_TRY(dt_target_spec(target, &spec));
    dt_pattern pattern = {.kind = (dt_pattern_kind)kind,
                          .a = dt_argument_scalar(&bounds[0]),
                          .b = dt_argument_scalar(&bounds[1]),
                          .base = base};
    if (kind >= DT_MAKE_UNIFORM) {
        return dt_publish(dt_draw(spec, pattern, generator, &tensor), &tensor, result);
    }
    if (spec->shape[0] > 0) {
        double first = dt_scalar_real(pattern.a);
        double last = dt_scalar_real(pattern.b);
        last = kind == DT_MAKE_ARANGE ? first + last * (double)(spec->shape[0] - 1) : last;
        bool powers = kind == DT_MAKE_LOGSPACE;
        DT_TRY(dt_scalar_check(dt_real(powers ? pow(base, first) : first), spec->dtype));
        DT_TRY(dt_scalar_check(dt_real(powers ? pow(base, last) : last), spec->dtype));
    }
    DT_TRY(dt_generate(spec, &pattern, &tensor));
    return name_and_publish(DT_OK, tensor, result);
}

static dt_status send_to_device(const dt_work *work) {
    const dt_storage *storage = work->tensors[0]->storage;
    return storage->bytes ? storage->device->upload(storage->data, work->details, storage->bytes)
                          : DT_OK;
}

static dt_status upload(const void *data, const dt_spec *spec, dt_tensor **result) {
    dt_work work = {DT_WORK_UPLOAD, "constant", send_to_device, .writes = 1, .details = data};
    DT_TRY(dt_tensor_new(spec, work.tensors));
    work.detail_bytes = work.tensors[0]->storage->bytes;
    dt_tensor_name(work.tensors[0], dt_hash(data, work.detail_bytes, 0));
    return dt_tensor_yield(dt_perform(&work), work.tensors[0], result);
}

dt_status dt_from_host(const void *data, dt_dtype dtype, int32_t ndim, const int64_t *shape,
                       const char *device, dt_handle *result) {
    dt_device_kind kind;
    const dt_spec *spec;
    dt_tensor *tensor = NULL;
    DT_TRY(dt_init());
    DT_TRY(dt_device_find(device, &kind));
    DT_TRY(dt_spec_create(NULL, NULL, kind, dtype, ndim, shape, &spec));
    return dt_publish(upload(data, spec, &tensor), &tensor, result);
}

static dt_status pack_values(const dt_argument *values, const dt_spec *spec, char *packed) {
    size_t size = (size_t)dt_dtype_size(spec->dtype);
    for (int64_t i = 0; i < dt_facts(spec)->numel; i++) {
        DT_TRY(dt_scalar_check(dt_argument_scalar(&values[i]), spec->dtype));
        dt_element element = dt_scalar_pack(dt_argument_scalar(&values[i]), spec->dtype);
        memcpy(packed + (size_t)i * size, &element, size);
    }
    return DT_OK;
}

dt_status dt_make_from_values(const dt_target *target, const dt_argument *values,
                              dt_handle *result) {
    const dt_spec *spec;
    DT_TRY(dt_target_spec(target, &spec));
    DT_TRY(dt_spec_create(NULL, NULL, spec->device, spec->dtype, spec->ndim, spec->shape, &spec));
    char *packed = malloc((size_t)(dt_facts(spec)->numel * dt_dtype_size(spec->dtype)) + 1);
    dt_tensor *plain = NULL;
    dt_status status = packed ? pack_values(values, spec, packed) : dt_no_memory();
    if (status == DT_OK) {
        status = upload(packed, spec, &plain);
    }
    free(packed);
    if (status != DT_OK || !target->mesh) {
        return dt_publish(status, &plain, result);
    }
    dt_tensor *spread = NULL;
    status = dt_tensor_distribute(plain, target->mesh, target->placements, -1, &spread);
    if (status == DT_OK) {
        dt_tensor_mix_identity(spread, dt_tensor_identity(plain));
    }
    dt_tensor_release(plain);
    return dt_publish(status, &spread, result);
}

dt_generator *dt_default_generator(void) {
    return &dt_shared_stream;
}

void dt_lock_shared_stream(int32_t change) {
    dt_context.shared_stream_locks += change;
}

dt_status dt_to_host(dt_handle tensor, void *data, size_t bytes) {
    dt_tensor *source;
    DT_TRY(dt_handle_get(tensor, &source));
    size_t needed = (size_t)(dt_facts(source->spec)->numel * dt_dtype_size(source->spec->dtype));
    if (bytes != needed) {
        return dt_invalid("the value has %zu bytes, but the buffer has %zu", needed, bytes);
    }
    return dt_tensor_download(source, data);
}

/* LuaJIT keeps its other values in the spare bits of a NaN, so it may be given only the usual one.
 */
static double for_lua(double value) {
    return value == value ? value : NAN;
}

/* The elements are downloaded into the front of the buffer, and widened from the last one back. */
dt_status dt_read_numbers(dt_handle tensor, double *numbers) {
    dt_tensor *source;
    DT_TRY(dt_handle_get(tensor, &source));
    DT_TRY(dt_tensor_download(source, numbers));
    dt_dtype dtype = source->spec->dtype;
    for (int64_t i = dt_facts(source->spec)->numel - 1; i >= 0; i--) {
        dt_scalar value = dt_scalar_unpack((char *)numbers + i * dt_dtype_size(dtype), dtype);
        if (dtype == DT_COMPLEX64) {
            numbers[2 * i] = for_lua(value.real);
            numbers[2 * i + 1] = for_lua(value.imag);
        } else {
            numbers[i] = for_lua(dt_scalar_real(value));
        }
    }
    return DT_OK;
}

dt_status dt_get_info(dt_handle tensor, dt_info *info) {
    dt_tensor *source;
    DT_TRY(dt_handle_get(tensor, &source));
    const dt_spec *spec = source->spec;
    info->mesh = spec->mesh;
    info->device = source->storage->device->name;
    info->dtype = spec->dtype;
    info->ndim = (int32_t)spec->ndim;
    memcpy(info->shape, spec->shape, sizeof info->shape);
    memcpy(info->stride, source->global_stride, sizeof info->stride);
    memcpy(info->placements, spec->placements, sizeof info->placements);
    return DT_OK;
}
