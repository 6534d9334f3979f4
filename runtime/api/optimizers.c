/* The optimizers' step, in any layout.
 *
 * The kernel needs dense pieces of values, not of terms. Tensors nearly always lie that way, and
 * are updated where they are. Any other is copied to such a layout, and back afterwards. */
#include <math.h>
#include <string.h>

#include "api/entry.h"
#include "api/private_optimizers.h"
#include "autograd/compare.h"
#include "autograd/leaves.h"
#include "base/context.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "ir/program.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/interop.h"
#include "tensor/transfer.h"

enum {
    PARAMETER,
    MASTER,
    FIRST,
    SECOND,
    GRAD, /* the only one that is not written */
    ROLES
};

typedef struct operands {
    dt_tensor *given[ROLES];
    dt_tensor *staged[ROLES];
} operands;

/* The details of the work, whose tensors go by role. */
typedef struct updating {
    dt_update rule;
    bool stale_master; /* the parameter may have been written since its last step */
    double count;
    const int32_t *overflowed;
    int32_t *uncounted;
} updating;

static dt_update corrected(dt_update rule, double count) {
    rule.correction1 = 1 - pow(rule.beta1, count);
    rule.correction2 = 1 - pow(rule.beta2, count);
    return rule;
}

static dt_status find_operands(const dt_optimizer_step *step, dt_tensor **given) {
    static const char *const names[] = {"parameter", "master copy", "state", "state", "gradient"};
    const dt_handle handles[] = {step->parameter, step->master, step->first, step->second,
                                 step->grad};
    DT_TRY(dt_handle_get(step->parameter, &given[PARAMETER]));
    const dt_spec *own = given[PARAMETER]->spec;
    if (dt_dtype_kind(own->dtype) != DT_KIND_FLOAT) {
        return dt_invalid("a parameter must be a float, not %s", dt_dtype_name(own->dtype));
    }
    for (int role = MASTER; role < ROLES; role++) {
        if (!handles[role] && role != GRAD && !(role == MASTER && dt_is_half(own->dtype))) {
            continue;
        }
        DT_TRY(dt_handle_get(handles[role], &given[role]));
        const dt_spec *spec = given[role]->spec;
        bool typed = role == GRAD ? dt_dtype_kind(spec->dtype) == DT_KIND_FLOAT
                                  : spec->dtype == dt_math_dtype(own->dtype);
        if (!typed || spec->mesh != own->mesh || spec->device != own->device ||
            spec->ndim != own->ndim || memcmp(spec->shape, own->shape, sizeof own->shape) != 0) {
            return dt_invalid("the %s of a %s parameter of shape %s has another shape, dtype, "
                              "device or mesh",
                              names[role], dt_dtype_name(own->dtype), dt_shape_text_of(own).chars);
        }
    }
    return DT_OK;
}

static dt_status stage(operands *o, int role) {
    dt_tensor *tensor = o->given[role];
    const dt_tensor *parameter = o->given[PARAMETER];
    const dt_spec *spec = parameter->spec;
    unsigned partial = dt_axes_of_kind(spec, DT_PARTIAL);
    if (partial || spec->dtype != tensor->spec->dtype) {
        dt_spec draft = dt_spec_replicated(spec, partial);
        draft.dtype = tensor->spec->dtype;
        DT_TRY(dt_spec_intern(&draft, &spec));
    }
    const dt_piece *piece = &dt_facts(spec)->local;
    bool usable = dt_is_dense(piece->ndim, piece->shape, tensor->stride) &&
                  !(role == GRAD && dt_storages_overlap(tensor->storage, parameter->storage));
    return usable ? dt_tensor_as(tensor, spec, &o->staged[role])
                  : dt_tensor_move(tensor, spec, true, &o->staged[role]);
}

/* The master keeps its extra digits wherever it still rounds to the parameter. */
static dt_status refresh_master(const dt_device *device, const dt_array *master,
                                const dt_array *parameter) {
    dt_array same = *parameter;
    size_t bytes = (size_t)(same.shape[0] * dt_dtype_size(same.dtype));
    DT_TRY(device->allocate(bytes, &same.data));
    dt_status status = device->copy(&same, master);
    if (status == DT_OK) {
        status = device->map(DT_FORMULA_eq, DT_FLOAT32, &same, (dt_array[]){same, *parameter});
    }
    if (status == DT_OK) {
        status = device->map(DT_FORMULA_where, DT_FLOAT32, master,
                             (dt_array[]){same, *master, *parameter});
    }
    device->release(same.data, bytes);
    return status;
}

static dt_status run_kernel(const dt_work *work) {
    const updating *details = work->details;
    const dt_device *device = work->tensors[PARAMETER]->storage->device;
    int64_t numel = dt_tensor_piece(work->tensors[PARAMETER])->numel;
    if (numel == 0) {
        return DT_OK;
    }
    dt_array arrays[ROLES];
    const dt_array *flat[ROLES] = {NULL};
    for (int role = 0; role < ROLES; role++) {
        dt_array *array = &arrays[role];
        if (work->tensors[role]) {
            dt_tensor_array(work->tensors[role], array);
            *array =
                (dt_array){array->data, array->dtype, .ndim = 1, .shape = {numel}, .stride = {1}};
            flat[role] = array;
        }
    }
    if (flat[MASTER] && details->stale_master) {
        DT_TRY(refresh_master(device, flat[MASTER], &arrays[PARAMETER]));
    }
    dt_update rule = details->rule;
    if (details->overflowed && *details->overflowed) {
        ++*details->uncounted;
        return DT_OK;
    }
    if (details->overflowed && *details->uncounted) {
        rule = corrected(rule, details->count - *details->uncounted);
    }
    return device->update(&rule, flat[flat[MASTER] ? MASTER : PARAMETER], flat[GRAD], flat[FIRST],
                          flat[SECOND], flat[MASTER] ? flat[PARAMETER] : NULL);
}

static dt_update read_rule(const dt_optimizer_step *step) {
    return corrected((dt_update){step->rate, step->decay, step->beta1, step->beta2,
                                 .epsilon = step->epsilon, .penalty = step->penalty},
                     step->count);
}

/* Ranks that step differently, say at different rates, or from different state, are told when they
 * next compare identities. It is 0 if nothing is known about a plain operand. */
static uint64_t digest(const dt_optimizer_step *step, dt_tensor *const *given) {
    const double numbers[] = {step->rate,    step->decay,   step->beta1, step->beta2,
                              step->epsilon, step->penalty, step->count};
    uint64_t hash = 1;
    for (int role = MASTER; role < ROLES; role++) {
        uint64_t identity = given[role] ? dt_tensor_identity(given[role]) : 1;
        if (!identity && !given[PARAMETER]->spec->mesh) {
            return 0;
        }
        hash = dt_mix(hash, identity);
    }
    for (int i = 0; i < DT_COUNT(numbers); i++) {
        hash = dt_mix_scalar(hash, dt_real(numbers[i]));
    }
    return hash;
}

static dt_status finish(dt_tensor *given, dt_tensor *staged, uint64_t change) {
    if (staged != given) {
        DT_TRY(dt_transfer(staged, given, true));
    }
    return dt_tensor_end_write(given, change ? dt_identity_with(given, change) : 0);
}

static dt_status update(const dt_optimizer_step *step, operands *o) {
    DT_TRY(dt_tensor_begin_write(o->given[PARAMETER]));
    DT_TRY(stage(o, PARAMETER));
    for (int role = MASTER; role < ROLES; role++) {
        if (o->given[role]) {
            DT_TRY(role == GRAD ? DT_OK : dt_tensor_begin_write(o->given[role]));
            DT_TRY(stage(o, role));
        }
    }
    updating details = {read_rule(step),
                        dt_context.capturing ||
                            (double)o->given[PARAMETER]->storage->version != step->version,
                        step->count, step->overflowed, step->uncounted};
    dt_work work = {DT_WORK_UPDATE,
                    "optimizer step",
                    run_kernel,
                    .reads = UINT8_MAX,
                    .writes = (1 << GRAD) - 1,
                    .details = &details,
                    .detail_bytes = sizeof details};
    memcpy((void *)work.tensors, (const void *)o->staged, sizeof o->staged);
    DT_TRY(dt_perform(&work));
    dt_context.effects++;
    uint64_t change = digest(step, o->given);
    for (int role = 0; role < GRAD; role++) {
        if (o->given[role]) {
            DT_TRY(finish(o->given[role], o->staged[role], change));
        }
    }
    return DT_OK;
}

dt_status dt_optimize(const dt_optimizer_step *step) {
    operands o = {0};
    dt_trim_caches();
    DT_TRY(find_operands(step, o.given));
    dt_status status = update(step, &o);
    for (int role = 0; role < ROLES; role++) {
        dt_tensor_release(o.staged[role]);
    }
    return status;
}

void dt_set_program_step(dt_program *program, int32_t index, const dt_optimizer_step *step) {
    updating *details = (updating *)program->updates.items[index];
    details->rule = read_rule(step);
    details->count = step->count;
}

dt_status dt_check_settings(const dt_mesh *mesh, const double *numbers, int32_t count) {
    if (mesh->size == 1 || mesh->home < 0) {
        return DT_OK;
    }
    uint64_t mine = dt_hash(numbers, (size_t)count * sizeof *numbers, 0);
    uint64_t *all = malloc((size_t)mesh->size * sizeof *all);
    if (!all) {
        return dt_no_memory();
    }
    dt_status status = dt_comm_all_gather(mesh, "an optimizer's settings", &mine, sizeof mine, all);
    for (int i = 0; status == DT_OK && i < mesh->size; i++) {
        if (all[i] != mine) {
            status =
                dt_invalid("ranks disagree about the settings of an optimizer, such as its "
                           "rate, or about its count of steps; give every rank the same numbers");
        }
    }
    free(all);
    return status;
}

/* ---- Clipping ---- */

dt_status dt_check_clipping(const dt_mesh *group, const dt_handle *parameters, int32_t count,
                            double max_norm, double norm_type) {
    dt_tensor **leaves = (dt_tensor **)calloc((size_t)count + 1, sizeof(dt_tensor *));
    dt_status status = leaves ? DT_OK : dt_no_memory();
    for (int i = 0; leaves && status == DT_OK && i < count; i++) {
        status = dt_handle_get(parameters[i], &leaves[i]);
    }
    status =
        status == DT_OK ? dt_compare_gradients(group, leaves, count, max_norm, norm_type) : status;
    free((void *)leaves);
    return status;
}

/* ---- Overflow ---- */

dt_status dt_uses_float16(dt_handle tensor, int32_t *uses) {
    dt_tensor *found = NULL;
    DT_TRY(tensor ? dt_handle_get(tensor, &found) : DT_OK);
    *uses = found ? dt_leaf_uses_float16(found) : dt_some_leaf_uses_float16();
    return DT_OK;
}

static dt_status run_check(const dt_work *work) {
    const dt_tensor *total = work->tensors[0];
    int32_t *overflowed = *(int32_t *const *)work->details;
    dt_array array;
    dt_tensor_array(total, &array);
    if (!array.data) { /* this rank is outside the mesh */
        return DT_OK;
    }
    dt_element value;
    DT_TRY(
        total->storage->device->download(&value, array.data, (size_t)dt_dtype_size(array.dtype)));
    *overflowed = !isfinite(dt_scalar_real(dt_scalar_unpack(&value, array.dtype)));
    return DT_OK;
}

dt_status dt_check_overflow(dt_handle total, int32_t *overflowed) {
    dt_tensor *found;
    DT_TRY(dt_handle_get(total, &found));
    DT_TRY(dt_tensor_read(found));
    return dt_perform(&(dt_work){DT_WORK_CHECK,
                                 "overflow check",
                                 run_check,
                                 {found},
                                 .reads = 1,
                                 .details = (const void *)&overflowed,
                                 .detail_bytes = sizeof overflowed});
}

dt_status dt_get_version(dt_handle tensor, double *version) {
    dt_tensor *found;
    DT_TRY(dt_handle_get(tensor, &found));
    *version = (double)found->storage->version;
    return DT_OK;
}
