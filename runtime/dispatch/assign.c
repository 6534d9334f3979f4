/* Assignment: the value moves into a window of the target, so only what is written travels. */
#include "dispatch/assign.h"

#include "dispatch/identify.h"
#include "dispatch/views.h"
#include "tensor/coherence.h"
#include "tensor/interop.h"
#include "tensor/transfer.h"

bool dt_holds_padding(const dt_spec *spec, dt_scalar *identity) {
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        dt_placement placement = spec->placements[axis];
        if (placement.kind == DT_PARTIAL &&
            (placement.reduction == DT_SUM || placement.reduction == DT_PRODUCT) &&
            dt_mesh_coordinate(spec->mesh, spec->mesh->home, axis) != 0) {
            *identity = dt_identity(placement.reduction, spec->dtype);
            return true;
        }
    }
    return false;
}

static dt_status fill(const dt_work *work) {
    const dt_tensor *tensor = work->tensors[0];
    if (dt_tensor_piece(tensor)->numel == 0) {
        return DT_OK;
    }
    dt_scalar value = *(const dt_scalar *)work->details;
    dt_holds_padding(tensor->spec, &value);
    dt_array array;
    dt_tensor_array(tensor, &array);
    return tensor->storage->device->fill(&array, dt_scalar_pack(value, array.dtype));
}

dt_status dt_fill(const dt_tensor *tensor, dt_scalar value) {
    return dt_perform(&(dt_work){DT_WORK_KERNEL,
                                 "fill",
                                 fill,
                                 {(dt_tensor *)tensor},
                                 .writes = 1,
                                 .details = &value,
                                 .detail_bytes = sizeof value});
}

/* Refuses a value from another device for a target on the CPU, which a 0-d one would else allow. */
static dt_status check_target_device(const dt_spec *target, const dt_spec *value) {
    if (target->device == DT_DEVICE_CPU && value->device != DT_DEVICE_CPU) {
        return dt_invalid("the operands are on different devices, cpu and %s; move the value with "
                          "x:to(\"cpu\")",
                          dt_device_of(value->device)->name);
    }
    return DT_OK;
}

dt_status dt_check_target(const dt_spec *target, const dt_spec *out) {
    if (target->mesh != out->mesh) {
        return dt_invalid(
            "cannot write a distributed result into a plain tensor; use full_tensor()");
    }
    DT_TRY(check_target_device(target, out));
    if (target->ndim != out->ndim || memcmp(target->shape, out->shape, sizeof out->shape) != 0) {
        return dt_invalid("a result of shape %s does not fit the target's %s",
                          dt_shape_text_of(out).chars, dt_shape_text_of(target).chars);
    }
    if (dt_dtype_kind(out->dtype) > dt_dtype_kind(target->dtype)) {
        return dt_invalid("a %s result does not fit the %s target; cast it with to() first",
                          dt_dtype_name(out->dtype), dt_dtype_name(target->dtype));
    }
    return DT_OK;
}

/* The value's shape with a dim of size 1 wherever an index drops one of the window's. */
static dt_status align_shape(const dt_spec *value, const dt_spec *window, unsigned dropped,
                             int64_t *shape) {
    int64_t visible[DT_MAX_DIMS];
    int first = DT_MAX_DIMS;
    int rest = (int)value->ndim;
    bool fits = true;
    for (int d = (int)window->ndim - 1; d >= 0; d--) {
        shape[d] = 1;
        if (!(dropped >> d & 1)) {
            visible[--first] = window->shape[d];
            shape[d] = rest > 0 ? value->shape[--rest] : 1;
            fits = fits && (shape[d] == 1 || shape[d] == window->shape[d]);
        }
    }
    if (!fits || dt_product(rest, value->shape) != 1) {
        return dt_invalid("a value of shape %s does not broadcast to the target's %s",
                          dt_shape_text_of(value).chars,
                          dt_shape_text(DT_MAX_DIMS - first, visible + first).chars);
    }
    return DT_OK;
}

/* Replaces *tensor with what a step made of it. */
static dt_status advance(dt_status status, dt_tensor **tensor, dt_tensor *const *next) {
    if (status == DT_OK) {
        dt_tensor_release(*tensor);
        *tensor = *next;
    }
    return status;
}

/* Gives *value the window's device, mesh, dtype and shape, and its own memory if the two share any.
 */
static dt_status conform(dt_tensor **value, const dt_tensor *window, unsigned dropped) {
    const dt_spec *goal = window->spec;
    int64_t shape[DT_MAX_DIMS];
    dt_tensor *next = NULL;
    DT_TRY(align_shape((*value)->spec, goal, dropped, shape));
    if ((*value)->spec->device != goal->device) {
        DT_TRY(advance(dt_tensor_on(*value, goal->device, &next), value, &next));
    }
    if ((*value)->spec->mesh != goal->mesh) {
        const dt_spec *spec;
        DT_TRY(dt_tensor_read(*value));
        DT_TRY(dt_spec_create(goal->mesh, NULL, 0, (*value)->spec->dtype, 0, NULL, &spec));
        DT_TRY(advance(dt_tensor_alias(*value, spec, &next), value, &next));
        dt_tensor_set_identity(*value, 1); /* the ranks compare its value with the target's */
    }
    DT_TRY(advance(dt_cast(*value, goal->dtype, &next), value, &next));
    if (dt_storages_overlap((*value)->storage, window->storage)) {
        DT_TRY(advance(dt_tensor_move(*value, (*value)->spec, true, &next), value, &next));
    }
    DT_TRY(advance(dt_view_reshape(*value, (int)goal->ndim, shape, &next), value, &next));
    DT_TRY(advance(dt_view_expand(*value, (int)goal->ndim, goal->shape, &next), value, &next));
    return dt_tensor_read(*value);
}

static dt_status finish_write(dt_tensor *window, const dt_operand *value) {
    const dt_tensor *given = value->tensor;
    uint64_t identity = dt_identity_with(window, given ? dt_facts(given->spec)->entry.hash : 0);
    DT_TRY(dt_mix_operand(value, window->spec->mesh, &identity));
    return dt_tensor_end_write(window, identity);
}

static dt_status write_window(dt_tensor *window, unsigned dropped, const dt_operand *value) {
    if (!value->tensor) {
        DT_TRY(dt_scalar_check(value->scalar, window->spec->dtype));
        DT_TRY(dt_tensor_begin_write(window));
        DT_TRY(dt_fill(window, value->scalar));
        return finish_write(window, value);
    }
    if (value->tensor->spec->mesh && !window->spec->mesh) {
        return dt_invalid(
            "cannot write a distributed value into a plain tensor; use full_tensor()");
    }
    const dt_mesh *mesh;
    dt_call both = {.op = dt_op_find("assign"), DT_ARGUMENTS(dt_of(window), *value)};
    DT_TRY(dt_common_mesh(&both, &mesh));
    DT_TRY(check_target_device(window->spec, value->tensor->spec));
    DT_TRY(dt_tensor_begin_write(window));
    dt_tensor *source = dt_tensor_retain(value->tensor);
    dt_status status = conform(&source, window, dropped);
    if (status == DT_OK) {
        status = dt_transfer(source, window, true);
    }
    dt_tensor_release(source);
    return status == DT_OK ? finish_write(window, value) : status;
}

static dt_status add_pieces(const dt_work *work) {
    const dt_tensor *sum = work->tensors[0];
    if (dt_tensor_piece(sum)->numel == 0) {
        return DT_OK;
    }
    dt_array terms[2];
    dt_tensor_array(sum, &terms[0]);
    dt_tensor_array(work->tensors[1], &terms[1]);
    return sum->storage->device->map(DT_FORMULA_add, dt_math_dtype(terms->dtype), terms, terms);
}

dt_status dt_add_to_window(dt_tensor *window, dt_tensor *value) {
    dt_tensor *term;
    DT_TRY(dt_tensor_begin_write(window));
    DT_TRY(dt_tensor_as(value, window->spec, &term));
    dt_status status = dt_perform(
        &(dt_work){DT_WORK_KERNEL, "add", add_pieces, {window, term}, .reads = 3, .writes = 1});
    dt_tensor_release(term);
    return status == DT_OK ? finish_write(window, &(dt_operand){.tensor = value}) : status;
}

dt_status dt_assign(dt_tensor *target, const dt_selector *selectors, int count,
                    const dt_operand *value) {
    unsigned dropped = 0;
    for (int d = 0; d < count && d < DT_MAX_DIMS; d++) {
        if (selectors[d].step > 1) {
            return dt_invalid("cannot assign to a range with a step; use slice() and copy_()");
        }
        dropped |= (unsigned)(selectors[d].step == 0) << d;
    }
    dt_tensor *window;
    DT_TRY(dt_view_window(target, selectors, count, &window));
    dt_status status = write_window(window, dropped, value);
    if (status == DT_OK && target->spec->mesh != dt_tensor_origin(target)->storage->mesh) {
        dt_tensor_set_identity(target, dt_tensor_identity(window)); /* its storage does not tell */
    }
    dt_tensor_release(window);
    return status;
}
