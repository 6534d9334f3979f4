/* Making one instruction of several, and running it.
 *
 * The members read and write *variables*: the elements of a view, in the order of the fused map, or
 * a constant. A variable needs memory only if it is read before any member has written it, or if
 * something after them needs what they wrote. */
#include "ir/fusion.h"

#include "layout/piece.h"

enum {
    MOST_VARIABLES = DT_FUSED_ARRAYS + DT_FUSED_STEPS,
    NONE = -1
};

/* ---- Running ---- */

/* An array of the map, without its address. */
typedef struct operand {
    dt_array array;
    int tensor; /* of the work, or NONE */
    dt_element constant;
} operand;

/* The details of the work. */
typedef struct fusion {
    dt_fused_map map;
    dt_fused_step steps[DT_FUSED_STEPS];
    const char *names[DT_MOST_MEMBERS + 1];
    dt_work core;                      /* without its tensors; it has no `run` if there is none */
    int core_tensors[DT_WORK_TENSORS]; /* which of the work's each is, or NONE */
    int link;                          /* the one that the map stands for */
    const dt_spec *link_spec;
    operand operands[];
} fusion;

static dt_status run_core(const dt_work *work, const dt_fused_map *map) {
    const fusion *f = work->details;
    dt_storage storage = {.device = work->tensors[0]->storage->device, .fused = map};
    dt_tensor link = {.spec = f->link_spec, .storage = &storage};
    memcpy(link.stride, dt_facts(link.spec)->local_stride, sizeof link.stride);
    dt_work core = f->core;
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        core.tensors[i] = f->core_tensors[i] == NONE ? NULL : work->tensors[f->core_tensors[i]];
    }
    core.tensors[f->link] = &link;
    return core.run(&core);
}

static dt_status run(const dt_work *work) {
    const fusion *f = work->details;
    dt_array arrays[DT_FUSED_ARRAYS];
    for (int i = 0; i < f->map.array_count; i++) {
        const operand *of = &f->operands[i];
        const dt_tensor *tensor = of->tensor == NONE ? NULL : work->tensors[of->tensor];
        arrays[i] = of->array;
        if (tensor) {
            arrays[i].data =
                tensor->storage->data + tensor->offset * dt_dtype_size(of->array.dtype);
        } else if (of->array.immediate) {
            arrays[i].data = (void *)&of->constant;
        }
    }
    dt_fused_map map = f->map;
    map.arrays = arrays;
    map.steps = f->steps;
    return f->core.run ? run_core(work, &map) : work->tensors[0]->storage->device->map_fused(&map);
}

const char *dt_fused_name(const dt_work *work, int member) {
    return work->run == run ? ((const fusion *)work->details)->names[member] : NULL;
}

/* ---- Finding the variables ---- */

/* How an array's elements lie. The first two suit any shape, so members that differ by a reshape
 * still fit together. */
typedef enum order {
    UNIFORM,
    DENSE,
    STRIDED
} order;

typedef struct variable {
    const dt_view *view; /* NULL for a constant */
    dt_element constant;
    order order;
    const int64_t *stride;
    bool loaded;
    bool stored;
    int writer; /* the last step that writes it, or NONE */
    int array;  /* of the map, or NONE */
} variable;

typedef struct step {
    const dt_fusible *member;
    int variables[4]; /* the result, and the inputs */
    int sources[4];   /* of an input: the step whose result it is, or NONE */
    int last_reader;  /* the last step that reads its result, or NONE */
} step;

typedef struct builder {
    const dt_program *program;
    const dt_array *shape; /* that of any strided array */
    bool has_strides;
    dt_dtype math;
    const dt_fusible *core;
    unsigned side;
    int link; /* the variable that the core shares with the map, or NONE */
    int link_view;
    int variable_count;
    int step_count;
    variable variables[MOST_VARIABLES + 4];
    step steps[DT_MOST_MEMBERS];
} builder;

static order order_of(const dt_array *array) {
    bool uniform = true;
    for (int d = 0; d < array->ndim; d++) {
        uniform = uniform && (array->shape[d] == 1 || array->stride[d] == 0);
    }
    return dt_is_dense(array->ndim, array->shape, array->stride) ? DENSE
           : uniform                                             ? UNIFORM
                                                                 : STRIDED;
}

static bool is_same(const builder *b, const variable *x, const variable *y) {
    if (!x->view || !y->view) {
        return !x->view && !y->view && x->constant.aligned == y->constant.aligned;
    }
    bool same = x->view->buffer == y->view->buffer && x->view->offset == y->view->offset &&
                x->view->spec->dtype == y->view->spec->dtype && x->order == y->order;
    for (int d = 0; same && x->order == STRIDED && d < b->shape->ndim; d++) {
        same = b->shape->shape[d] == 1 || x->stride[d] == y->stride[d];
    }
    return same;
}

static int find_variable(builder *b, variable wanted) {
    for (int i = 0; i < b->variable_count; i++) {
        if (is_same(b, &b->variables[i], &wanted)) {
            return i;
        }
    }
    wanted.writer = wanted.array = NONE;
    b->variables[b->variable_count] = wanted;
    return b->variable_count++;
}

static bool fit_shape(builder *b, const dt_array *array, order kind) {
    if (kind == STRIDED && !b->has_strides) {
        b->shape = array;
        b->has_strides = true;
    }
    return kind != STRIDED ||
           (array->ndim == b->shape->ndim &&
            memcmp(array->shape, b->shape->shape, (size_t)array->ndim * sizeof(int64_t)) == 0);
}

static int64_t numel_of(const dt_array *array) {
    return dt_product(array->ndim, array->shape);
}

static bool add_step(builder *b, const dt_fusible *member) {
    int index = b->step_count++;
    step *next = &b->steps[index];
    *next = (step){member, .last_reader = NONE};
    if (index == 0) {
        b->shape = member->arrays;
        b->math = member->math;
    }
    if (index == DT_FUSED_STEPS || b->variable_count > MOST_VARIABLES - 1 ||
        member->math != b->math || numel_of(member->arrays) != numel_of(b->shape)) {
        return false;
    }
    for (int i = member->array_count - 1; i >= 0; i--) {
        const dt_array *array = &member->arrays[i];
        variable wanted = {.constant = member->constants[i]};
        if (member->views[i] != NONE) {
            wanted = (variable){&member->instruction.views[member->views[i]],
                                .order = order_of(array), .stride = array->stride};
        }
        if (!fit_shape(b, array, wanted.order)) {
            return false;
        }
        next->variables[i] = find_variable(b, wanted);
        variable *v = &b->variables[next->variables[i]];
        next->sources[i] = v->writer;
        if (i == 0) {
            v->writer = index;
        } else if (v->writer == NONE) {
            v->loaded = true;
        } else {
            b->steps[v->writer].last_reader = index;
        }
    }
    return true;
}

/* A core that comes last has a prologue, and any other has an epilogue. */
static bool add_core(builder *b, const dt_fusible *member, bool is_last) {
    const dt_instruction *core = &member->instruction;
    int known = b->variable_count;
    bool is_only = !b->core && known < MOST_VARIABLES;
    b->core = member;
    b->side = is_last ? DT_PROLOGUE : DT_EPILOGUE;
    b->link_view = is_last; /* a core has one result, and then its first input */
    const dt_view *view = &core->views[b->link_view];
    const dt_piece *piece = &dt_facts(view->spec)->local;
    if (!is_only || !(member->sides & b->side) ||
        !dt_is_dense(piece->ndim, piece->shape, view->stride)) {
        return false;
    }
    b->link = find_variable(b, (variable){view, .order = DENSE});
    return is_last ? b->variables[b->link].writer != NONE : b->link == known;
}

static bool is_changed(const builder *b, const variable *v) {
    return v->writer != NONE || (b->side == DT_EPILOGUE && v == &b->variables[b->link]);
}

/* Elements are computed in any order, so what one variable gets must not show through another. */
static bool are_apart(const builder *b) {
    const variable *end = b->variables + b->variable_count;
    for (const variable *v = b->variables; v < end; v++) {
        for (const variable *other = b->variables; is_changed(b, v) && other < end; other++) {
            if (other != v && other->view &&
                dt_may_overlap(b->program, v->view->buffer, other->view->buffer)) {
                return false;
            }
        }
        for (int i = 0; b->core && v->view && i < DT_WORK_TENSORS; i++) {
            const dt_view *view = &b->core->instruction.views[i];
            if (view->spec && i != b->link_view && (i == 0 || is_changed(b, v)) &&
                dt_may_overlap(b->program, v->view->buffer, view->buffer)) {
                return false;
            }
        }
    }
    return true;
}

static bool find_variables(builder *b, dt_fusible *const *members, int count, dt_is_needed *needed,
                           const void *context) {
    for (int i = 0; i < count; i++) {
        if (!(members[i]->sides ? add_core(b, members[i], i == count - 1)
                                : add_step(b, members[i]))) {
            return false;
        }
    }
    for (variable *v = b->variables; v < b->variables + b->variable_count; v++) {
        v->stored = v->view && is_changed(b, v) && needed(context, v->view->buffer);
    }
    if (b->core) { /* If its result must be stored as it is, it does that best by itself. */
        const variable *link = &b->variables[b->link];
        if ((link->stored && link->writer == NONE) ||
            dt_facts(b->core->instruction.views[b->link_view].spec)->local.numel !=
                numel_of(b->shape)) {
            return false;
        }
    }
    return are_apart(b);
}

/* ---- Lowering ---- */

/* Gives the view's place in the instruction, or NONE if that is full. */
static int add_view(dt_instruction *fused, const dt_view *view, bool reads, bool writes) {
    int at = 0;
    while (at < DT_WORK_TENSORS && fused->views[at].spec) {
        at++;
    }
    if (at == DT_WORK_TENSORS) {
        return NONE;
    }
    fused->views[at] = *view;
    fused->work.reads |= (uint16_t)(reads << at);
    fused->work.writes |= (uint16_t)(writes << at);
    return at;
}

/* With no view, it is a constant or the core's result. */
static bool add_array(const builder *b, fusion *f, dt_instruction *fused, variable *v,
                      const dt_view *view, bool reads) {
    if (f->map.array_count == DT_FUSED_ARRAYS) {
        return false;
    }
    int index = f->map.array_count++;
    operand *of = &f->operands[index];
    *of = (operand){.array = {.dtype = v->view ? v->view->spec->dtype : f->map.math,
                              .ndim = b->shape->ndim,
                              .immediate = !v->view},
                    .tensor = view ? add_view(fused, view, reads, v->stored) : NONE,
                    .constant = v->constant};
    memcpy(of->array.shape, b->shape->shape, sizeof of->array.shape);
    if (v->order == DENSE) {
        dt_dense_strides(of->array.ndim, of->array.shape, of->array.stride);
    } else if (v->order == STRIDED) {
        memcpy(of->array.stride, v->stride, sizeof of->array.stride);
    }
    f->map.reads |= (uint32_t)reads << index;
    v->array = index;
    return !view || of->tensor != NONE;
}

/* What is written comes first, as the results of any instruction do, and new results lead. */
static bool add_operands(builder *b, fusion *f, dt_instruction *fused) {
    variable *end = b->variables + b->variable_count;
    variable *given = b->side == DT_EPILOGUE ? &b->variables[b->link] : NULL;
    const dt_view *views = b->core ? b->core->instruction.views : NULL;
    bool fits = true;
    memset(f->core_tensors, NONE, sizeof f->core_tensors);
    if (b->side == DT_PROLOGUE) {
        f->core_tensors[0] = add_view(fused, views, false, true);
    }
    for (variable *v = b->variables; v < end; v++) {
        if (v->stored && (!v->loaded || v == given)) {
            fits = fits && add_array(b, f, fused, v, v->view, false);
        }
    }
    for (variable *v = b->variables; v < end; v++) {
        if (v->stored && v->array == NONE) {
            fits = fits && add_array(b, f, fused, v, v->view, true);
        }
    }
    for (int i = 1; views && i < DT_WORK_TENSORS; i++) {
        if (views[i].spec && i != b->link_view) {
            f->core_tensors[i] = add_view(fused, &views[i], true, false);
            fits = fits && f->core_tensors[i] != NONE;
        }
    }
    for (variable *v = b->variables; v < end; v++) {
        if (v->loaded && !v->stored && v != given) {
            fits = fits && add_array(b, f, fused, v, v->view, true);
        }
    }
    if (given) {
        variable result = *given;
        fits = fits && add_array(b, f, fused, &result, NULL, false);
        f->map.link = result.array;
    }
    return fits && fused->work.writes;
}

/* A register is free again once the last step that reads it has its inputs. */
static bool add_steps(builder *b, fusion *f) {
    int busy_until[DT_FUSED_REGISTERS] = {0};
    int given = b->side == DT_PROLOGUE ? b->variables[b->link].writer : NONE;
    for (int index = 0; index < b->step_count; index++) {
        const step *from = &b->steps[index];
        const variable *result = &b->variables[from->variables[0]];
        int last_reader = index == given ? b->step_count : from->last_reader;
        int spare = 0;
        while (spare < DT_FUSED_REGISTERS && busy_until[spare] > index) {
            spare++;
        }
        if (spare == DT_FUSED_REGISTERS) {
            return false;
        }
        busy_until[spare] = last_reader;
        dt_fused_step *to = &f->steps[index];
        dt_dtype dtype = from->member->arrays[0].dtype;
        bool is_exact = dtype == DT_BOOL && from->member->formula != DT_FORMULA_identity;
        *to = (dt_fused_step){
            .formula = from->member->formula,
            .rounding = is_exact || last_reader == NONE ? f->map.math : dtype,
            .result = (uint8_t)(DT_FUSED_ARRAYS + spare),
            .stored = (int8_t)(result->stored && result->writer == index ? result->array : NONE)};
        to->hands_on = last_reader == index + 1 && index != given && to->stored == NONE;
        for (int i = 0; i < 3; i++) {
            int at = i + 1 < from->member->array_count ? i + 1 : 1;
            int source = from->sources[at];
            bool is_given = b->side == DT_EPILOGUE && from->variables[at] == b->link;
            to->inputs[i] = (uint8_t)(source != NONE ? f->steps[source].result
                                      : is_given     ? f->map.link
                                                     : b->variables[from->variables[at]].array);
        }
    }
    f->map.link = given == NONE ? f->map.link : f->steps[given].result;
    return true;
}

static bool is_accepted(const fusion *f, const dt_device *device) {
    dt_array arrays[DT_FUSED_ARRAYS];
    for (int i = 0; i < f->map.array_count; i++) {
        arrays[i] = f->operands[i].array;
    }
    dt_fused_map map = f->map;
    map.arrays = arrays;
    map.steps = f->steps;
    return !device->accepts_fused || device->accepts_fused(&map);
}

dt_status dt_make_fusion(const dt_program *program, dt_fusible *const *members, int count,
                         dt_is_needed *needed, const void *context, dt_instruction *fused) {
    builder b = {program, .link = NONE};
    *fused = (dt_instruction){0};
    if (!find_variables(&b, members, count, needed, context)) {
        return DT_OK;
    }
    size_t arrays = (size_t)dt_min(b.variable_count + 1, DT_FUSED_ARRAYS);
    size_t bytes = sizeof(fusion) + arrays * sizeof(operand);
    fusion *f = calloc(1, bytes);
    if (!f) {
        return dt_no_memory();
    }
    f->map = (dt_fused_map){b.math, .step_count = b.step_count, .link = NONE};
    if (!add_operands(&b, f, fused) || !add_steps(&b, f) ||
        !is_accepted(f, program->buffers.items[fused->views->buffer].device)) {
        free(f);
        return DT_OK;
    }
    for (int i = 0; i < count; i++) {
        f->names[i] = members[i]->instruction.work.name;
    }
    if (b.core) {
        f->core = b.core->instruction.work;
        f->link = b.link_view;
        f->link_spec = b.core->instruction.views[b.link_view].spec;
    }
    fused->work = (dt_work){DT_WORK_KERNEL,
                            "fused",
                            run,
                            .reads = fused->work.reads,
                            .writes = fused->work.writes,
                            .details = f,
                            .detail_bytes = bytes};
    return DT_OK;
}
