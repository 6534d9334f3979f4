/* Entry points that share memory through DLPack. Its ABI is declared here, since the systems that
 * dtlua builds on package only headers from before version 1.0. */
#include <stdlib.h>

#include "api/entry.h"
#include "api/private_interop.h"
#include "base/context.h"
#include "tensor/interop.h"

enum {
    MAJOR_VERSION = 1,
    READ_ONLY_FLAG = 1,
    ON_CPU = 1,
    ON_CUDA = 2,
    ON_PINNED_HOST = 3
};

typedef struct description {
    void *data;
    int32_t device_type;
    int32_t device_index;
    int32_t ndim;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *stride;
    uint64_t byte_offset;
} description;

struct DLManagedTensor {
    description tensor;
    void *context;
    void (*deleter)(void *self);
};

struct DLManagedTensorVersioned {
    uint32_t major;
    uint32_t minor;
    void *context;
    void (*deleter)(void *self);
    uint64_t flags;
    description tensor;
};

static const uint8_t TYPE_CODES[DT_DTYPE_COUNT] = {
    [DT_INT8] = 0,     [DT_INT16] = 0,     [DT_INT32] = 0,   [DT_INT64] = 0,
    [DT_UINT8] = 1,    [DT_FLOAT16] = 2,   [DT_FLOAT32] = 2, [DT_FLOAT64] = 2,
    [DT_BFLOAT16] = 4, [DT_COMPLEX64] = 5, [DT_BOOL] = 6};

/* ---- In ---- */

static dt_status read_dtype(const description *tensor, dt_dtype *result) {
    static const char *const kinds[] = {"int",    "uint",    "float", "handle",
                                        "bfloat", "complex", "bool"};
    if (tensor->lanes != 1) {
        return dt_invalid("the elements are vectors of %d lanes; make those a dim", tensor->lanes);
    }
    for (dt_dtype dtype = 0; dtype < DT_DTYPE_COUNT; dtype++) {
        if (TYPE_CODES[dtype] == tensor->type_code && 8 * dt_dtype_size(dtype) == tensor->bits) {
            *result = dtype;
            return DT_OK;
        }
    }
    return dt_invalid("there is no dtype %s%d (DLPack's type code %d); convert the tensor first",
                      tensor->type_code < DT_COUNT(kinds) ? kinds[tensor->type_code] : "float",
                      tensor->bits, tensor->type_code);
}

static dt_status read_device(const description *tensor, const char **name) {
    if (tensor->device_type == ON_CPU || tensor->device_type == ON_PINNED_HOST) {
        *name = "cpu";
        return DT_OK;
    }
    if (tensor->device_type != ON_CUDA) {
        return dt_invalid("DLPack's device type %d is neither the CPU nor CUDA; move the tensor",
                          tensor->device_type);
    }
    dt_device_kind kind;
    DT_TRY(dt_device_find("cuda", &kind));
    if (tensor->device_index != dt_device_of(kind)->index && !dt_context.dry_run) {
        return dt_invalid("the tensor is on GPU %d, but this rank uses GPU %d; move it there",
                          tensor->device_index, dt_device_of(kind)->index);
    }
    *name = "cuda";
    return DT_OK;
}

dt_status dt_describe_dlpack(void *managed, int32_t legacy, dt_external *memory) {
    const struct DLManagedTensor *old = managed;
    const struct DLManagedTensorVersioned *versioned = managed;
    DT_TRY(dt_init());
    if (!managed) {
        return dt_invalid("the pointer is NULL");
    }
    if (!legacy && versioned->major != MAJOR_VERSION) {
        return dt_invalid("the tensor is of DLPack %u.%u, but dtlua reads version %d",
                          versioned->major, versioned->minor, MAJOR_VERSION);
    }
    const description *tensor = legacy ? &old->tensor : &versioned->tensor;
    *memory = (dt_external){
        .data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL,
        .ndim = tensor->ndim,
        .shape = tensor->shape,
        .stride = tensor->stride,
        .read_only = !legacy && (versioned->flags & READ_ONLY_FLAG),
        .release = legacy ? old->deleter : versioned->deleter,
        .owner = managed,
    };
    DT_TRY(read_dtype(tensor, &memory->dtype));
    return read_device(tensor, &memory->device);
}

dt_status dt_from_dlpack(struct DLManagedTensorVersioned *managed, dt_handle *result) {
    dt_external memory;
    DT_TRY(dt_describe_dlpack(managed, false, &memory));
    return dt_from_pointer(&memory, result);
}

dt_status dt_from_dlpack_legacy(struct DLManagedTensor *managed, dt_handle *result) {
    dt_external memory;
    DT_TRY(dt_describe_dlpack(managed, true, &memory));
    return dt_from_pointer(&memory, result);
}

/* ---- Out ---- */

/* The consumer gets one of the two forms. */
typedef struct parcel {
    dt_exported_tensor exported;
    dt_array array;
    struct DLManagedTensorVersioned versioned;
    struct DLManagedTensor legacy;
} parcel;

static void delete_versioned(void *self) {
    dt_export_end(((struct DLManagedTensorVersioned *)self)->context);
}

static void delete_legacy(void *self) {
    dt_export_end(((struct DLManagedTensor *)self)->context);
}

static dt_status make_parcel(dt_handle handle, bool legacy, parcel **result) {
    dt_tensor *source;
    DT_TRY(dt_handle_expose(handle, &source));
    bool read_only = source->storage->external && source->storage->external->unwritable;
    if (legacy && read_only) {
        return dt_invalid("the tensor is read-only, which the legacy form cannot say; clone() it");
    }
    parcel *made = malloc(sizeof *made);
    dt_status status = made ? dt_export_begin(&made->exported, source) : dt_no_memory();
    if (status != DT_OK) {
        free(made);
        return status;
    }
    dt_array *array = &made->array;
    dt_tensor_array(source, array);
    description tensor = {.data = array->data,
                          .device_type = source->spec->device == DT_DEVICE_CUDA ? ON_CUDA : ON_CPU,
                          .device_index = source->storage->device->index,
                          .ndim = array->ndim,
                          .type_code = TYPE_CODES[array->dtype],
                          .bits = (uint8_t)(8 * dt_dtype_size(array->dtype)),
                          .lanes = 1,
                          .shape = array->shape,
                          .stride = array->stride};
    made->legacy = (struct DLManagedTensor){tensor, &made->exported, delete_legacy};
    made->versioned = (struct DLManagedTensorVersioned){
        MAJOR_VERSION, 0, &made->exported, delete_versioned, read_only ? READ_ONLY_FLAG : 0,
        tensor};
    *result = made;
    return DT_OK;
}

dt_status dt_to_dlpack(dt_handle tensor, struct DLManagedTensorVersioned **result) {
    parcel *made;
    DT_TRY(make_parcel(tensor, false, &made));
    *result = &made->versioned;
    return DT_OK;
}

dt_status dt_to_dlpack_legacy(dt_handle tensor, struct DLManagedTensor **result) {
    parcel *made;
    DT_TRY(make_parcel(tensor, true, &made));
    *result = &made->legacy;
    return DT_OK;
}
