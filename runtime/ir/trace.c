/* Recording the graph of a program, and turning storage into its buffers. */
#include "ir/trace.h"

#include "autograd/leaves.h"
#include "autograd/record.h"
#include "base/context.h"
#include "dispatch/chain.h"
#include "ir/inputs.h"
#include "ir/replay.h"
#include "ir/schedule.h"
#include "tensor/coherence.h"
#include "tensor/handle.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"

/* A table from the entry's hash, which is an exact key, to an index. */
typedef struct indexed {
    dt_entry entry;
    int32_t index;
} indexed;

/* -1 if there is none. */
static int32_t look_up(const dt_table *table, uint64_t key) {
    const dt_entry *entry = dt_table_chain(table, key);
    while (entry && entry->hash != key) {
        entry = entry->next;
    }
    return entry ? ((const indexed *)entry)->index : -1;
}

static dt_status insert(dt_table *table, uint64_t key, int64_t index) {
    indexed *added = malloc(sizeof *added);
    if (!added) {
        return dt_no_memory();
    }
    *added = (indexed){{NULL, key}, (int32_t)index};
    dt_status status = dt_table_insert(table, &added->entry);
    if (status != DT_OK) {
        free(added);
    }
    return status;
}

static struct {
    dt_program *program;
    dt_observer outer;
    dt_table buffers;        /* by the serial number of a storage */
    dt_table leaves;         /* those of the program, by the birth of their node */
    dt_table leaf_arguments; /* likewise, the first argument that is each */
    DT_LIST(dt_range) spans; /* the serial numbers of the storage that it has made */
    DT_LIST(dt_tensor *) arguments;
    DT_LIST(dt_replica_check) checks;
    uint32_t bindings; /* that it has used up */
    dt_status failure; /* of an observer that cannot report one */
} trace;

/* A bound tensor and its views are marked with this, plus the number of their buffer. */
static uint32_t first_binding = 1;

static bool is_own(uint64_t serial) {
    for (int64_t i = trace.spans.count - 1; i >= 0; i--) {
        if ((int64_t)serial >= trace.spans.items[i].lo) {
            return (int64_t)serial < trace.spans.items[i].hi;
        }
    }
    return false;
}

/* The arguments have the first buffers. */
static bool is_argument(uint32_t binding) {
    return binding - first_binding < trace.arguments.count;
}

static dt_buffer describe_storage(const dt_tensor *tensor, dt_role role) {
    const dt_storage *storage = tensor->storage;
    return (dt_buffer){.role = role,
                       .device = storage->device,
                       .bytes = storage->bytes,
                       .twin = -1,
                       .mirrored = storage->mirror != NULL,
                       .holds_leaf = dt_tensor_origin(tensor)->storage->holds_leaf};
}

static dt_status add_buffer(const dt_tensor *tensor, int32_t *index) {
    bool own = is_own(tensor->storage->serial);
    DT_TRY(dt_program_add_buffer(
        trace.program, describe_storage(tensor, own ? DT_TEMPORARY : DT_CAPTURED), index));
    if (!own) {
        DT_TRY(dt_tensor_alias(tensor, tensor->spec, &trace.program->buffers.items[*index].anchor));
    }
    return insert(&trace.buffers, tensor->storage->serial, *index);
}

/* The tensor's buffer, or -1 if it has none yet. */
static int32_t known_buffer(const dt_tensor *tensor) {
    uint32_t binding = tensor->binding - first_binding;
    return binding < trace.bindings ? (int32_t)binding
                                    : look_up(&trace.buffers, tensor->storage->serial);
}

static dt_status find_buffer(const dt_tensor *tensor, int32_t *index) {
    *index = known_buffer(tensor);
    return *index >= 0 ? DT_OK : add_buffer(tensor, index);
}

static dt_status make_view(const dt_tensor *tensor, dt_view *view) {
    *view = (dt_view){
        .spec = tensor->spec, .identity = dt_tensor_identity(tensor), .offset = tensor->offset};
    memcpy(view->stride, tensor->stride, (size_t)tensor->spec->ndim * sizeof *view->stride);
    DT_TRY(find_buffer(tensor, &view->buffer));
    dt_buffer *buffer = &trace.program->buffers.items[view->buffer];
    buffer->evictable |= tensor->storage->mirror && tensor->storage->mirror->evictable;
    if (!buffer->mesh) {
        buffer->mesh = tensor->spec->mesh;
        buffer->label = tensor->label;
    }
    return dt_program_hold_spec(trace.program, tensor->spec);
}

static dt_status bind_tensor(dt_tensor *tensor, dt_view *view) {
    int32_t buffer;
    DT_TRY(dt_program_add_buffer(trace.program, describe_storage(tensor, DT_BOUND), &buffer));
    DT_TRY(dt_tensor_alias(tensor, tensor->spec, &trace.program->buffers.items[buffer].anchor));
    tensor->binding = first_binding + (uint32_t)buffer;
    trace.bindings = (uint32_t)buffer + 1;
    return make_view(tensor, view);
}

/* ---- Observers ---- */

static dt_status note_write(const dt_view *view) {
    dt_buffer *buffer = &trace.program->buffers.items[view->buffer];
    if (buffer->role == DT_BOUND && buffer->mirrored) {
        return dt_invalid("inside dt.capture, neither an argument that is a copied view nor its "
                          "base can be written; pass the base, or a clone() of the view");
    }
    buffer->written = true;
    buffer->written_alone |= !view->spec->mesh;
    buffer->written_together |= view->spec->mesh != NULL;
    return DT_OK;
}

static dt_status observe_work(const dt_work *work) {
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        dt_view view;
        if (work->tensors[i]) {
            DT_TRY(make_view(work->tensors[i], &view));
            DT_TRY(work->writes >> i & 1 ? note_write(&view) : DT_OK);
        }
    }
    DT_TRY(trace.outer ? trace.outer(work) : work->run(work));
    trace.program->draws += work->kind == DT_WORK_DRAW;
    trace.failure =
        trace.failure == DT_OK ? dt_ir_add_work(&trace.program->graph, work) : trace.failure;
    return trace.failure;
}

static dt_status add_leaf(dt_node *leaf, bool reading) {
    dt_program *program = trace.program;
    dt_leaf_use use = {leaf, look_up(&trace.leaf_arguments, leaf->birth), .read = reading};
    DT_TRY(DT_LIST_RESERVE(&program->leaves, 1));
    if (reading && leaf->leaf.grad) {
        DT_TRY(bind_tensor(leaf->leaf.grad, &use.before));
        use.object = dt_tensor_retain(leaf->leaf.grad);
    }
    dt_node_retain(leaf);
    program->leaves.items[program->leaves.count++] = use;
    return insert(&trace.leaves, leaf->birth, program->leaves.count - 1);
}

/* The leaves that the function makes of its own tensors, or of its arguments, end with the call. */
static void observe_leaf(dt_node *leaf, bool reading) {
    if (trace.failure == DT_OK && look_up(&trace.leaves, leaf->birth) < 0 &&
        !is_own(leaf->leaf.serial) && !is_argument(leaf->leaf.binding)) {
        trace.failure = add_leaf(leaf, reading);
    }
}

static void observe_replica(const dt_tensor *plain, const dt_mesh *mesh, unsigned axes) {
    dt_replica_check check = {
        .mesh = mesh, .axes = axes, .position = trace.program->graph.work_count};
    trace.failure = trace.failure == DT_OK ? make_view(plain, &check.view) : trace.failure;
    trace.failure = trace.failure == DT_OK ? DT_LIST_ADD(&trace.checks, check) : trace.failure;
}

dt_status dt_trace_stream(dt_generator *generator, bool seeding) {
    dt_program *program = trace.program;
    int64_t i = 0;
    while (i < program->streams.count && program->streams.items[i].generator != generator) {
        i++;
    }
    if (i == program->streams.count) {
        dt_stream_use use = {generator, generator->offset, .seeded_at = INT64_MAX};
        DT_TRY(DT_LIST_ADD(&program->streams, use));
    }
    if (seeding) {
        program->streams.items[i].seeded_at =
            dt_min(program->streams.items[i].seeded_at, program->draws);
    }
    return DT_OK;
}

/* ---- Starting and stopping ---- */

void dt_trace_resume(void) {
    trace.spans.items[trace.spans.count++] =
        (dt_range){(int64_t)dt_tensor_memory.storages_made, INT64_MAX};
    trace.outer = dt_context.observers.work;
    dt_context.observers.work = observe_work;
    dt_context.observers.leaf = observe_leaf;
    dt_context.observers.replica = observe_replica;
    dt_context.capturing = true;
    dt_ir_record(&trace.program->graph);
}

static void stop_observing(void) {
    if (dt_context.capturing) {
        trace.spans.items[trace.spans.count - 1].hi = (int64_t)dt_tensor_memory.storages_made;
        dt_context.observers.work = trace.outer;
        dt_context.observers.leaf = NULL;
        dt_context.observers.replica = NULL;
        dt_context.capturing = false;
        dt_ir_record(NULL);
    }
}

dt_status dt_trace_pause(void) {
    DT_TRY(DT_LIST_RESERVE(&trace.spans, 1));
    stop_observing();
    return DT_OK;
}

void dt_trace_abandon(void) {
    stop_observing();
    dt_record_fence(false);
    dt_program_destroy(trace.program);
    dt_table_destroy(&trace.buffers);
    dt_table_destroy(&trace.leaf_arguments);
    dt_table_destroy(&trace.leaves);
    for (int64_t i = 0; i < trace.arguments.count; i++) {
        dt_tensor_release(trace.arguments.items[i]);
    }
    first_binding += trace.bindings;
    free(trace.spans.items);
    free(trace.checks.items);
    free((void *)trace.arguments.items);
    memset(&trace, 0, sizeof trace);
}

static dt_status add_argument(const dt_tensor *given) {
    dt_tensor *alias;
    dt_argument_use use = {.tracking = dt_tracking_of(given)};
    memcpy(use.global_stride, given->global_stride, sizeof use.global_stride);
    DT_TRY(dt_tensor_read(given));
    DT_TRY(DT_LIST_RESERVE(&trace.arguments, 1));
    DT_TRY(dt_tensor_alias(given, given->spec, &alias));
    trace.arguments.items[trace.arguments.count++] = alias;
    alias->history = given->history ? &dt_node_retain((dt_node *)given->history)->history : NULL;
    const dt_node *node = (const dt_node *)given->history;
    if (node && look_up(&trace.leaf_arguments, node->birth) < 0) {
        DT_TRY(insert(&trace.leaf_arguments, node->birth, trace.arguments.count - 1));
    }
    DT_TRY(bind_tensor(alias, &use.view));
    return DT_LIST_ADD(&trace.program->arguments, use);
}

dt_status dt_trace_begin(dt_tensor **arguments, int count) {
    trace.program = calloc(1, sizeof *trace.program);
    dt_status status = trace.program ? DT_LIST_RESERVE(&trace.spans, 1) : dt_no_memory();
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = add_argument(arguments[i]);
    }
    if (status != DT_OK) {
        dt_trace_abandon();
        return status;
    }
    for (int i = 0; i < count; i++) {
        arguments[i] = dt_tensor_retain(trace.arguments.items[i]);
    }
    trace.program->graph = (dt_ir){.buffer_of = known_buffer, .replayable = true};
    trace.program->unsynced = dt_unsynced_count();
    trace.program->recorded_gradients = dt_record_is_enabled();
    dt_record_fence(true);
    dt_trace_resume();
    return DT_OK;
}

/* ---- Ending ---- */

static dt_status make_export(const dt_tensor *tensor, dt_export *given) {
    DT_TRY(dt_tensor_read(tensor));
    DT_TRY(make_view(tensor, &given->view));
    memcpy(given->global_stride, tensor->global_stride, sizeof given->global_stride);
    given->varies = tensor->storage->varies;
    dt_buffer *buffer = &trace.program->buffers.items[given->view.buffer];
    buffer->role = buffer->role == DT_TEMPORARY ? DT_OUTPUT : buffer->role;
    return DT_OK;
}

static dt_status finish_leaf(dt_leaf_use *use) {
    const dt_tensor *grad = use->leaf->leaf.grad;
    if (grad) {
        DT_TRY(make_export(grad, &use->after));
    }
    use->same_object = grad && grad == use->object;
    use->changed = !use->read || grad != use->object ||
                   (grad && !dt_same_view(&use->before, &use->after.view));
    dt_tensor_release(use->object);
    use->object = NULL;
    return DT_OK;
}

/* A result shares no memory with anything that a later call may write. */
static dt_status add_result(dt_tensor *given, dt_tensor **result) {
    dt_export made = {.tracked = dt_node_of(given) != NULL};
    int32_t buffer;
    DT_TRY(find_buffer(given, &buffer));
    bool shared = trace.program->buffers.items[buffer].role >= DT_BOUND || given->storage->mirror ||
                  trace.program->buffers.items[buffer].holds_gradient;
    dt_chain c = {0};
    dt_operand own = dt_chain_detach(&c, dt_of(given));
    own = shared ? DT_DO(&c, "clone", own) : own;
    if (c.status == DT_OK) {
        c.status = make_export(own.tensor, &made);
    }
    if (c.status == DT_OK) {
        c.status = made.tracked ? dt_record_seal(own.tensor) : DT_OK;
    }
    if (c.status == DT_OK) {
        c.status = DT_LIST_ADD(&trace.program->results, made);
    }
    return dt_chain_end(&c, own, result);
}

static dt_status list_instructions(dt_program *program) {
    const dt_ir *graph = &program->graph;
    DT_TRY(DT_LIST_RESERVE(&program->traced, graph->work_count));
    int32_t bucket = 1;
    for (int64_t node = 0; node < graph->nodes.count; node++) {
        const dt_ir_operation *operation = dt_ir_operation_at(graph, node);
        if (operation->kind == DT_IR_WORK) {
            dt_instruction *next = &program->traced.items[program->traced.count++];
            *next = (dt_instruction){dt_ir_work(operation), .implicit = operation->implicit};
            dt_ir_views(graph, node, next->views);
            if (next->work.kind == DT_WORK_TRANSFER && dt_mode_of(&next->work)->bucketed) {
                next->bucket = bucket;
                bucket += !dt_mode_of(&next->work)->joins_next;
            }
            DT_TRY(next->work.kind == DT_WORK_UPDATE
                       ? DT_LIST_ADD(&program->updates, (struct dt_updating *)next->work.details)
                       : DT_OK);
        }
    }
    return DT_OK;
}

static dt_status list_leftovers(dt_program *program) {
    dt_find_changes(program);
    for (dt_handle handle = dt_handle_next(0); handle; handle = dt_handle_next(handle)) {
        dt_tensor *tensor;
        DT_TRY(dt_handle_get(handle, &tensor));
        int32_t index = known_buffer(tensor);
        const dt_buffer *buffer = index < 0 ? NULL : &program->buffers.items[index];
        if (buffer && buffer->changes &&
            (buffer->role <= DT_OUTPUT || is_argument(tensor->binding)) &&
            !buffer->holds_gradient) {
            DT_TRY(DT_LIST_ADD(&program->leftovers, ((dt_leftover){handle, index})));
        }
    }
    return DT_OK;
}

static dt_status compile(dt_program *program, dt_passes passes) {
    bool fold = passes.fold;
    bool merge = passes.merge;
    DT_TRY(dt_find_process_group(program));
    for (;;) {
        program->folded.count = 0;
        DT_TRY(DT_LIST_RESERVE(&program->folded, program->traced.count));
        for (int64_t i = 0; i < program->traced.count; i++) {
            if (program->traced.items[i].work.kind != DT_WORK_VIEW) {
                program->folded.items[program->folded.count++] = program->traced.items[i];
            }
        }
        bool agreed = true;
        DT_TRY(fold ? dt_fold(program) : DT_OK);
        DT_TRY(merge ? dt_merge(program) : DT_OK);
        dt_close_buckets(&program->folded);
        DT_TRY(dt_process_group_agrees(program, &agreed));
        if (agreed || !(fold || merge)) {
            DT_TRY(passes.fuse ? dt_fuse(program) : DT_OK);
            return dt_schedule_create(program);
        }
        /* The ranks' local code differs so that they came to different transfers. */
        fold = fold && merge;
        merge = false;
    }
}

static dt_status finish(dt_tensor **given, dt_tensor **results, int count, dt_passes passes) {
    dt_program *program = trace.program;
    DT_TRY(trace.failure);
    for (int64_t i = 0; i < program->leaves.count; i++) {
        DT_TRY(finish_leaf(&program->leaves.items[i]));
        const dt_view *gradient = &program->leaves.items[i].after.view;
        if (gradient->spec) {
            program->buffers.items[gradient->buffer].holds_gradient = true;
        }
    }
    for (int i = 0; i < count; i++) {
        DT_TRY(add_result(given[i], &results[i]));
    }
    stop_observing();
    for (int64_t i = 0; i < program->streams.count; i++) {
        program->streams.items[i].end = *program->streams.items[i].generator;
    }
    DT_TRY(list_instructions(program));
    DT_TRY(list_leftovers(program));
    DT_TRY(dt_find_shared_inputs(program, trace.checks.items, trace.checks.count));
    dt_find_twins(program, true);
    dt_unbind(program);
    return compile(program, passes);
}

dt_status dt_trace_end(dt_tensor **results, int count, dt_passes passes, dt_program **program) {
    dt_tensor **made = (dt_tensor **)calloc((size_t)count + 1, sizeof(dt_tensor *));
    bool recording = dt_record_enable(false);
    dt_status status = made ? finish(results, made, count, passes) : dt_no_memory();
    dt_record_enable(recording);
    for (int i = 0; made && i < count; i++) {
        dt_tensor_yield(status, made[i], &results[i]);
    }
    free((void *)made);
    if (status == DT_OK) {
        *program = trace.program;
        trace.program = NULL;
    }
    dt_trace_abandon();
    return status;
}
