/* Packing a primitive as work, and running that by a core kernel, a fast kernel or a fallback. */
#include "dispatch/launch.h"
#include "base/context.h"

#include "base/hash.h"
#include "base/settings.h"
#include "dispatch/assign.h"
#include "dispatch/chain.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

enum {
    SCALAR_WORDS = sizeof(dt_scalar) / sizeof(int64_t),
    MOST_WORDS = DT_MAX_PARAMETERS * (SCALAR_WORDS + DT_MAX_DIMS)
};

/* The details of the work. Only the words that are in use count. */
typedef struct packed_call {
    const dt_op *op;
    dt_typing typing;
    unsigned tensors;          /* a mask of the arguments that are among the work's */
    int64_t words[MOST_WORDS]; /* the scalars of the others, and then the lists */
} packed_call;

/* A launch, and what it points to. */
typedef struct unpacked_call {
    dt_launch launch;
    dt_call call;
    dt_operand arguments[DT_MAX_PARAMETERS];
    dt_element elements[DT_MAX_PARAMETERS];
} unpacked_call;

static void unpack(const dt_work *work, unpacked_call *u) {
    const packed_call *packed = work->details;
    const dt_op *op = packed->op;
    const int64_t *words = packed->words;
    dt_tensor *const *next = work->tensors + op->result_count;
    bool has_lists = false;
    for (int i = 0; i < op->parameter_count; i++) {
        dt_operand *argument = &u->arguments[i];
        argument->tensor = packed->tensors >> i & 1 ? *next++ : NULL;
        u->launch.pieces[i] = NULL;
        if (!(packed->tensors >> i & 1)) {
            memcpy(&argument->scalar, words, sizeof argument->scalar);
            words += SCALAR_WORDS;
            has_lists |= op->parameters[i].type == DT_TYPE_INTEGERS;
        }
    }
    if (has_lists) {
        dt_lists_restore(op, u->arguments, words);
    }
    u->call = (dt_call){.op = op, .count = op->parameter_count, .arguments = u->arguments};
    u->launch.call = &u->call;
    u->launch.math = packed->typing.math;
}

/* ---- Running ---- */

static void point_at_memory(const dt_work *work, unpacked_call *u) {
    dt_launch *launch = &u->launch;
    const dt_op *op = u->call.op;
    launch->device = work->tensors[0]->storage->device;
    launch->result_piece = dt_tensor_piece(work->tensors[0]);
    for (int i = 0; i < op->result_count; i++) {
        dt_tensor_array(work->tensors[i], &launch->results[i]);
    }
    for (int i = 0; i < op->parameter_count; i++) {
        const dt_operand *argument = &u->arguments[i];
        if (argument->tensor) {
            dt_tensor_array(argument->tensor, &launch->inputs[i]);
            launch->pieces[i] = dt_tensor_piece(argument->tensor);
        } else if (dt_is_operand(&op->parameters[i]) && dt_is_given(argument)) {
            u->elements[i] = dt_scalar_pack(argument->scalar, launch->math);
            launch->inputs[i] =
                (dt_array){.data = &u->elements[i], .dtype = launch->math, .immediate = true};
        }
    }
}

/* The host can read a CPU's memory at no cost, so there an attribute is always a number. `waiting`
 * says whether one is still a tensor. A rank outside the mesh holds no value. */
static dt_status read_attributes(const dt_work *work, unpacked_call *u, bool *waiting) {
    const dt_op *op = u->call.op;
    bool changed = false;
    *waiting = false;
    for (int i = 0; i < op->parameter_count; i++) {
        dt_operand *argument = &u->arguments[i];
        if (argument->tensor && op->parameters[i].run_time &&
            argument->tensor->spec->device == DT_DEVICE_CPU && u->launch.pieces[i]->numel > 0) {
            const dt_array *value = &u->launch.inputs[i];
            *argument = (dt_operand){.scalar = dt_scalar_unpack(value->data, value->dtype)};
            u->launch.pieces[i] = NULL;
            changed = true;
        }
        if (op->parameters[i].type == DT_TYPE_INTEGERS) { /* how a fast kernel gets a list */
            u->launch.inputs[i] = (dt_array){argument->data,
                                             DT_INT64,
                                             .ndim = 1,
                                             .immediate = true,
                                             .shape = {argument->scalar.integer},
                                             .stride = {1}};
        }
        *waiting |= argument->tensor && op->parameters[i].run_time;
        u->launch.numbers[i] = argument->tensor ? dt_none().scalar : argument->scalar;
    }
    const packed_call *packed = work->details;
    return changed && op->check_numbers ? op->check_numbers(&u->call, &packed->typing) : DT_OK;
}

static const dt_fast_kernel *find_fast_kernel(const dt_launch *launch, bool waiting) {
    const dt_fast_kernel *kernel = dt_config.fast_kernels ? *launch->device->fast_kernels : NULL;
    const char *name = launch->call->op->name;
    while (kernel && (kernel->op[0] != name[0] || strcmp(kernel->op, name) != 0 ||
                      !(kernel->accepts ? kernel->accepts(launch) : !waiting))) {
        kernel = kernel->next;
    }
    return kernel;
}

/* This rank's piece as a plain tensor, on a storage that no other part of the runtime knows. */
static dt_operand plain_piece(dt_chain *c, const dt_tensor *tensor, dt_storage *storage) {
    const dt_spec *spec = tensor->spec;
    dt_spec draft = {.device = spec->device, .dtype = spec->dtype, .ndim = spec->ndim};
    memcpy(draft.shape, dt_tensor_piece(tensor)->shape, (size_t)spec->ndim * sizeof *draft.shape);
    *storage = (dt_storage){.device = tensor->storage->device,
                            .data = tensor->storage->data,
                            .references = 1,
                            .serial = UINT64_MAX};
    dt_tensor piece = {.storage = storage, .offset = tensor->offset};
    memcpy(piece.stride, tensor->stride, sizeof piece.stride);
    memcpy(piece.global_stride, tensor->stride, sizeof piece.stride);
    return dt_chain_alias(c, &piece, &draft);
}

static dt_status run_fallback(const dt_work *work, unpacked_call *u) {
    const dt_op *op = u->call.op;
    const dt_recorder *recorder = dt_context.recorder;
    uint32_t effects = dt_context.effects; /* it writes only to its own tensors */
    dt_storage storages[DT_MAX_PARAMETERS];
    dt_operand results[DT_MAX_RESULTS] = {0};
    dt_chain c = {0};
    dt_context.recorder = NULL;
    for (int i = 0; i < op->parameter_count; i++) {
        if (u->arguments[i].tensor) {
            u->arguments[i] = plain_piece(&c, u->arguments[i].tensor, &storages[i]);
        }
    }
    if (c.status == DT_OK) {
        op->fallback(&c, &u->call, &u->launch, results);
    }
    for (int i = 0; c.status == DT_OK && i < op->result_count; i++) {
        /* It has none for a result that it wrote to the launch's array itself. */
        c.status = results[i].tensor ? dt_copy_piece(results[i].tensor, work->tensors[i]) : DT_OK;
    }
    dt_context.recorder = recorder;
    dt_context.effects = effects;
    return dt_chain_end(&c, dt_none(), NULL);
}

static dt_status run(const dt_work *work) {
    const dt_op *op = ((const packed_call *)work->details)->op;
    int64_t elements = 0;
    for (int i = 0; i < op->result_count; i++) {
        elements += dt_tensor_piece(work->tensors[i])->numel;
    }
    if (elements == 0 && op->kernel) {
        return DT_OK;
    }
    unpacked_call u;
    unpack(work, &u);
    point_at_memory(work, &u);
    if (op->kernel) {
        return op->kernel(&u.launch);
    }
    bool waiting;
    DT_TRY(read_attributes(work, &u, &waiting));
    if (elements == 0) { /* only now, so that every rank refuses a bad attribute */
        return DT_OK;
    }
    const dt_fast_kernel *kernel = find_fast_kernel(&u.launch, waiting);
    return kernel ? kernel->run(&u.launch) : run_fallback(work, &u);
}

static double bytes_of(const dt_spec *spec, int64_t elements) {
    return (double)elements * dt_dtype_size(spec->dtype);
}

static void describe_array(const dt_spec *spec, const dt_piece *piece, dt_array *array) {
    array->dtype = spec->dtype;
    array->ndim = (int16_t)piece->ndim;
    memcpy(array->shape, piece->shape, sizeof array->shape);
}

static dt_demand demand_of_primitive(const dt_work *work, const dt_spec *const *specs,
                                     const dt_piece *pieces) {
    const packed_call *packed = work->details;
    const dt_op *op = packed->op;
    unpacked_call u = {0};
    for (int i = 0; i < DT_MAX_PARAMETERS; i++) {
        u.arguments[i] = dt_none(); /* which a tensor stays, since a priced work has only pieces */
    }
    unpack(work, &u);
    u.launch.device = dt_device_of(specs[0]->device);
    dt_demand demand = {.launches = 1, .arithmetic = DT_ARITHMETIC_PRODUCT};
    int next = 0;
    for (; next < op->result_count; next++) {
        describe_array(specs[next], &pieces[next], &u.launch.results[next]);
        demand.bytes += bytes_of(specs[next], pieces[next].numel);
    }
    for (int i = 0; i < u.call.count; i++) {
        if (packed->tensors >> i & 1) {
            int64_t most = op->looks_up && i == 0 ? pieces->numel : INT64_MAX;
            u.launch.pieces[i] = &pieces[next];
            describe_array(specs[next], &pieces[next], &u.launch.inputs[i]);
            demand.bytes += bytes_of(specs[next], dt_min(pieces[next].numel, most));
            next++;
        }
    }
    demand.flops = op->flops ? op->flops(&u.launch) : 0;
    demand.dtype = u.launch.inputs[0].dtype;
    if (op->adjust_demand) {
        op->adjust_demand(&u.launch, &demand);
    }
    return demand;
}

/* A reshard that is priced as a kernel reads only the part that it keeps. */
dt_demand dt_work_demand(const dt_work *work, const dt_spec *const *specs, const dt_piece *pieces) {
    if (work->run == run) {
        return demand_of_primitive(work, specs, pieces);
    }
    dt_demand demand = {.launches = !work->joins_next};
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        if (specs[i]) {
            int64_t most = work->kind == DT_WORK_TRANSFER ? pieces->numel : INT64_MAX;
            demand.bytes += bytes_of(specs[i], dt_min(pieces[i].numel, most)) *
                            ((work->reads & work->writes) >> i & 1 ? 2 : 1);
        }
    }
    return demand;
}

bool dt_work_is_positional(const dt_work *work) {
    return work->run == run && ((const packed_call *)work->details)->op->positional;
}

bool dt_work_is_on_host(const dt_work *work) {
    return work->run == run && ((const packed_call *)work->details)->op->on_host;
}

bool dt_work_is_elementwise(const dt_work *work) {
    const dt_op *op = work->run == run ? ((const packed_call *)work->details)->op : NULL;
    return op && op->kernel && op->signature && !op->signature[strspn(op->signature, ".,->")];
}

bool dt_work_may_fuse(const dt_work *work) {
    return dt_work_is_elementwise(work) ||
           (work->run == run && ((const packed_call *)work->details)->op->sides);
}

/* A fallback needs real tensors, and only a number can decide now whether it would run. */
unsigned dt_work_sides(const dt_work *work) {
    unpacked_call u;
    unpack(work, &u);
    point_at_memory(work, &u);
    const dt_op *op = u.call.op;
    bool suits = !(work->reads & work->writes);
    for (int i = 0; i < op->parameter_count; i++) {
        suits = suits && !(u.arguments[i].tensor && op->parameters[i].run_time);
    }
    bool waiting;
    suits = suits && (op->kernel || (read_attributes(work, &u, &waiting) == DT_OK &&
                                     find_fast_kernel(&u.launch, waiting)));
    return suits ? op->sides(&u.launch) & u.launch.device->fused_sides(op->name, &u.launch) : 0;
}

uint64_t dt_work_hash_attributes(const dt_work *work) {
    if (work->run != run) {
        return 0;
    }
    const packed_call *packed = work->details;
    const int64_t *words = packed->words;
    uint64_t hash = 1;
    for (int i = 0; i < packed->op->parameter_count; i++) {
        if (!(packed->tensors >> i & 1)) {
            dt_scalar scalar;
            memcpy(&scalar, words, sizeof scalar);
            hash = dt_mix_scalar(hash, scalar);
            words += SCALAR_WORDS;
        }
    }
    return dt_hash(words, work->detail_bytes - (size_t)((char *)words - (char *)packed), hash);
}

/* ---- Packing ---- */

/* Every rank has a number or a plain tensor, but only one may count it in a Partial. Gives true if
 * `value` takes the operand's place. */
static bool takes_number(const dt_call *call, const dt_decision *decision, int position,
                         const dt_tensor *input, dt_scalar *value) {
    *value = call->arguments[position].scalar;
    if (call->op->parameters[position].type != DT_TYPE_OPERAND) {
        return !input;
    }
    bool padded = (input || value->kind != DT_KIND_NONE) &&
                  dt_holds_padding(decision->inputs[position], value);
    const dt_typing *typing = &decision->typing;
    if (!input && dt_is_half(typing->common) && typing->out == DT_BOOL) {
        /* So that a half-precision 0.1 equals the number 0.1. */
        dt_element rounded = dt_scalar_pack(*value, typing->common);
        *value = dt_scalar_unpack(&rounded, typing->common);
    }
    return padded || !input;
}

dt_status dt_launch_primitive(const dt_call *call, const dt_decision *decision,
                              dt_tensor *const *inputs, dt_tensor *const *results) {
    const dt_op *op = call->op;
    packed_call packed;
    packed.op = op;
    packed.typing = decision->typing;
    packed.tensors = 0;
    int count = op->result_count;
    dt_work work = {DT_WORK_KERNEL, op->name, run, .writes = (uint16_t)((1U << count) - 1),
                    .details = &packed};
    work.reads = (uint16_t)(~work.writes | decision->in_place);
    memcpy((void *)work.tensors, (const void *)results, (size_t)count * sizeof(dt_tensor *));
    int64_t *words = packed.words;
    for (int i = 0; i < call->count; i++) {
        dt_scalar value;
        if ((!inputs[i] || !inputs[i]->spec->mesh) &&
            takes_number(call, decision, i, inputs[i], &value)) {
            memcpy(words, &value, sizeof value);
            words += SCALAR_WORDS;
        } else {
            packed.tensors |= 1U << i;
            work.tensors[count++] = inputs[i];
        }
    }
    if (words != packed.words) {
        dt_lists_store(call, words);
        words += dt_lists_length(call);
    }
    work.detail_bytes = (size_t)((char *)words - (char *)&packed);
    return dt_perform(&work);
}
