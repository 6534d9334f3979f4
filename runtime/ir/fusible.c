/* Which instructions may be fused. An element-wise one is run on a device that only notes what it
 * is asked for, so the rows need not describe their kernels a second time. */
#include "device/conventions.h"
#include "dispatch/launch.h"
#include "ir/fusion.h"

/* An instruction's work, on tensors with no memory. */
typedef struct rehearsal {
    dt_work work;
    dt_tensor tensors[DT_WORK_TENSORS];
    dt_storage storages[DT_WORK_TENSORS];
    dt_fusible *noted;
} rehearsal;

static rehearsal *rehearsing;

static dt_status note_map(dt_formula formula, dt_dtype math, const dt_array *out,
                          const dt_array *inputs) {
    dt_fusible *noted = rehearsing->noted;
    bool has_exponent = formula == DT_FORMULA_pow && inputs[1].immediate;
    noted->formula =
        has_exponent ? dt_power_formula(dt_immediate_value(&inputs[1], math)) : formula;
    noted->math = math;
    noted->array_count = 1 + dt_input_count(noted->formula);
    for (int i = 0; i < noted->array_count; i++) {
        bool squares = has_exponent && noted->formula == DT_FORMULA_mul;
        const dt_array *array = i == 0 ? out : &inputs[squares ? 0 : i - 1];
        noted->arrays[i] = *array;
        noted->views[i] =
            array->immediate ? -1 : (int)((dt_storage *)array->data - rehearsing->storages);
        if (array->immediate) {
            noted->constants[i] = dt_scalar_pack(dt_immediate_value(array, math), math);
        }
    }
    return DT_OK;
}

/* Whether row-major order, which a fused map follows, does not jump about in it. */
static bool has_rows(const dt_array *array) {
    int d = array->ndim - 1;
    while (d >= 0 && array->shape[d] == 1) {
        d--;
    }
    return d < 0 || array->stride[d] <= 1;
}

/* A copy within one dtype keeps bits that arithmetic may not, and a transpose has its own kernel.
 */
static dt_status note_cast(const dt_array *out, const dt_array *in) {
    bool is_double = in->dtype == DT_FLOAT64 || out->dtype == DT_FLOAT64;
    bool is_real =
        dt_dtype_kind(in->dtype) <= DT_KIND_FLOAT &&
        (dt_dtype_kind(in->dtype) == DT_KIND_FLOAT || dt_dtype_kind(out->dtype) == DT_KIND_FLOAT);
    return in->dtype != out->dtype && is_real && has_rows(in)
               ? note_map(DT_FORMULA_identity, is_double ? DT_FLOAT64 : DT_FLOAT32, out, in)
               : DT_OK;
}

static const dt_device noting_device = {.map = note_map, .copy = note_cast};

/* A tensor's address is that of its storage's record, which tells the arrays apart. */
static void set_stage(rehearsal *r, const dt_instruction *instruction, const dt_device *device) {
    r->work = instruction->work;
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        const dt_view *view = &instruction->views[i];
        if (view->spec) {
            r->storages[i] = (dt_storage){.device = device, .data = (char *)&r->storages[i]};
            r->tensors[i] = (dt_tensor){.spec = view->spec, .storage = &r->storages[i]};
            memcpy(r->tensors[i].stride, view->stride, sizeof view->stride);
            r->work.tensors[i] = &r->tensors[i];
        }
    }
}

/* A register must hold its result exactly. */
static bool is_step(const dt_fusible *noted) {
    const dt_array *out = noted->arrays;
    bool is_float = dt_dtype_kind(out->dtype) == DT_KIND_FLOAT;
    return noted->array_count > 0 && (noted->math == DT_FLOAT32 || noted->math == DT_FLOAT64) &&
           (out->dtype == DT_BOOL ||
            (is_float && dt_dtype_size(out->dtype) <= dt_dtype_size(noted->math))) &&
           has_rows(out);
}

/* The one device of all its views, or NULL. */
static const dt_device *device_of(const dt_program *program, const dt_instruction *instruction) {
    const dt_device *device = program->buffers.items[instruction->views[0].buffer].device;
    for (const dt_view *view = instruction->views; view < instruction->views + DT_WORK_TENSORS;
         view++) {
        if (view->spec && program->buffers.items[view->buffer].device != device) {
            return NULL;
        }
    }
    return device;
}

dt_status dt_find_fusible(const dt_program *program, int64_t position, dt_fusible **fusible) {
    const dt_instruction *instruction = &program->folded.items[position];
    const dt_device *device = device_of(program, instruction);
    *fusible = NULL;
    if (!device || !device->map_fused || !dt_work_may_fuse(&instruction->work) ||
        dt_facts(instruction->views[0].spec)->local.numel == 0) {
        return DT_OK;
    }
    dt_fusible found = {.instruction = *instruction, .position = position};
    rehearsal r;
    r.noted = &found;
    if (dt_work_is_elementwise(&instruction->work)) {
        set_stage(&r, instruction, &noting_device);
        rehearsing = &r;
        DT_TRY(r.work.run(&r.work));
    } else {
        set_stage(&r, instruction, device);
        found.sides = dt_work_sides(&r.work);
    }
    if (!found.sides && !is_step(&found)) {
        return DT_OK;
    }
    *fusible = malloc(sizeof found);
    if (!*fusible) {
        return dt_no_memory();
    }
    **fusible = found;
    return DT_OK;
}
