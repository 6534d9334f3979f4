/* Checking that a program fits a call, pointing it at that call's memory, and running its tasks. */
#include "ir/replay.h"

#include "autograd/leaves.h"
#include "autograd/record.h"
#include "base/context.h"
#include "comm/comm.h"
#include "ir/cuda_graphs.h"
#include "ir/inputs.h"
#include "ir/memory.h"
#include "ir/trace.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

static dt_node *leaf_of(const dt_leaf_use *use, dt_tensor *const *arguments) {
    return use->argument < 0 ? use->leaf : (dt_node *)arguments[use->argument]->history;
}

/* ---- Fitting ---- */

bool dt_find_twins(dt_program *program, bool noting) {
    dt_buffer *buffers = program->buffers.items;
    bool same = true;
    bool has_external = false;
    for (dt_role role = DT_CAPTURED; role >= DT_BOUND; role--) {
        for (int32_t i = 0; i < program->buffers.count; i++) {
            if (buffers[i].role != role) {
                continue;
            }
            dt_storage *origin = dt_tensor_origin(buffers[i].anchor)->storage;
            buffers[i].twin = noting ? origin->mark - 1 : buffers[i].twin;
            same = same && buffers[i].twin == origin->mark - 1 &&
                   (noting || buffers[i].holds_leaf == origin->holds_leaf);
            if (noting && role == DT_CAPTURED) { /* which the function may have made a leaf */
                buffers[i].holds_leaf = origin->holds_leaf;
            }
            origin->mark = origin->mark ? origin->mark : i + 1;
            has_external |= origin->external != NULL;
        }
    }
    for (int32_t i = 0; i < program->buffers.count; i++) {
        if (buffers[i].role >= DT_BOUND) {
            dt_tensor_origin(buffers[i].anchor)->storage->mark = 0;
        }
    }
    program->has_external |= noting && has_external;
    return same && has_external <= program->has_external;
}

void dt_unbind(dt_program *program) {
    for (int64_t i = 0; i < program->buffers.count; i++) {
        dt_buffer *buffer = &program->buffers.items[i];
        if (buffer->anchor && buffer->role != DT_CAPTURED) {
            dt_tensor_release(buffer->anchor);
            buffer->anchor = NULL;
        }
    }
}

/* The anchor's offset becomes how far the tensor lies from where the first one did. */
static dt_status bind_view(dt_program *program, const dt_view *view, const dt_tensor *tensor,
                           bool *fits) {
    if (!view->spec || !tensor) {
        *fits = *fits && !view->spec && !tensor;
        return DT_OK;
    }
    dt_buffer *buffer = &program->buffers.items[view->buffer];
    *fits = *fits && tensor->spec == view->spec &&
            buffer->mirrored == (tensor->storage->mirror != NULL) &&
            memcmp(tensor->stride, view->stride, (size_t)view->spec->ndim * sizeof(int64_t)) == 0;
    DT_TRY(dt_tensor_alias(tensor, tensor->spec, &buffer->anchor));
    buffer->anchor->offset -= view->offset;
    return DT_OK;
}

static dt_status bind_all(dt_program *program, dt_tensor *const *arguments, bool *fits) {
    *fits = program->unsynced == dt_unsynced_count() &&
            program->recorded_gradients == dt_record_is_enabled();
    for (int64_t i = 0; *fits && i < program->arguments.count; i++) {
        const dt_argument_use *use = &program->arguments.items[i];
        size_t bytes = (size_t)use->view.spec->ndim * sizeof(int64_t);
        *fits = use->tracking == dt_tracking_of(arguments[i]) &&
                memcmp(use->global_stride, arguments[i]->global_stride, bytes) == 0;
        DT_TRY(bind_view(program, &use->view, arguments[i], fits));
    }
    for (int64_t i = 0; *fits && i < program->leaves.count; i++) {
        const dt_leaf_use *use = &program->leaves.items[i];
        const dt_node *leaf = leaf_of(use, arguments);
        *fits = leaf && leaf->kind == DT_NODE_LEAF;
        if (*fits && use->read) {
            DT_TRY(bind_view(program, &use->before, leaf->leaf.grad, fits));
        }
    }
    return DT_OK;
}

static bool has_same_distributed(const dt_program *program, dt_tensor *const *arguments,
                                 int count) {
    const dt_argument_use *uses = program->arguments.items;
    int64_t had = 0;
    for (int given = 0;; given++, had++) {
        while (had < program->arguments.count && !uses[had].view.spec->mesh) {
            had++;
        }
        while (given < count && !arguments[given]->spec->mesh) {
            given++;
        }
        if (had >= program->arguments.count || given >= count) {
            return had >= program->arguments.count && given >= count;
        }
        if (uses[had].view.spec != arguments[given]->spec) {
            return false;
        }
    }
}

/* Leaves the program bound, so that its inputs can be compared. */
static dt_status try_program(dt_program *program, dt_tensor *const *arguments, int count,
                             bool *fits) {
    *fits = count == program->arguments.count;
    DT_TRY(*fits ? bind_all(program, arguments, fits) : DT_OK);
    *fits = *fits && dt_find_twins(program, false);
    return DT_OK;
}

/* Of the arguments that all the ranks of a mesh hold. */
static uint64_t name_arguments(const dt_mesh *mesh, dt_tensor *const *arguments, int64_t count) {
    uint64_t name = 0;
    for (int64_t i = 0; i < count; i++) {
        const dt_mesh *own = arguments[i]->spec->mesh;
        bool held = own && own->size >= mesh->size;
        for (int position = 0; held && own != mesh && position < mesh->size; position++) {
            held = own->positions[mesh->ranks[position]] >= 0;
        }
        name = held ? dt_mix(name + 1, dt_tensor_identity(arguments[i])) : name;
    }
    return name;
}

/* ---- Agreeing ---- */

/* What a rank tells the others before a call. */
typedef struct proposal {
    uint64_t fitting; /* a mask of the programs */
    uint64_t name;
    uint64_t balance; /* of the inputs of the first that fits */
} proposal;

/* Leaves in `mine` the programs that fit on all ranks, and the sum of the balances. That sum counts
 * only if `unanimous`: if all ranks had the same program first. */
static dt_status compare_proposals(const dt_mesh *group, proposal *mine, bool *unanimous) {
    static DT_LIST(proposal) received;
    DT_TRY(DT_LIST_RESERVE(&received, group->size));
    proposal *all = received.items;
    DT_TRY(dt_comm_all_gather(group, "a captured program", mine, sizeof *mine, all));
    uint64_t first = mine->fitting & -mine->fitting;
    mine->balance = 0;
    *unanimous = true;
    for (int i = 0; i < group->size; i++) {
        *unanimous = *unanimous && (all[i].fitting & -all[i].fitting) == first;
        mine->fitting &= all[i].fitting;
        mine->balance += all[i].balance;
        if (all[i].name != all->name) {
            return dt_fail(DT_ERROR_MISMATCH,
                           "ranks %d and %d disagree: they called different captured programs, "
                           "or gave one different tensors",
                           group->ranks[0], group->ranks[i]);
        }
    }
    return DT_OK;
}

/* Each rank of `latest`'s group gives the mask of its programs that fit, and gets that of those
 * which fit on all. It is 0 if their inputs differ. */
static dt_status agree(const dt_program *latest, dt_program *const *programs,
                       dt_tensor *const *arguments, int count, uint32_t *fitting) {
    const dt_mesh *group = latest->group;
    if (!group) {
        return DT_OK;
    }
    proposal mine = {*fitting, dt_mix(latest->name, name_arguments(group, arguments, count)), 0};
    bool unanimous;
    bool reading = false;
    for (;;) {
        if (mine.fitting) {
            DT_TRY(
                dt_balance_inputs(programs[__builtin_ctzll(mine.fitting)], reading, &mine.balance));
        }
        DT_TRY(compare_proposals(group, &mine, &unanimous));
        if (!mine.fitting || (unanimous && (reading || mine.balance == 0))) {
            break;
        }
        reading = unanimous; /* inputs that were made in different ways may still be equal */
    }
    /* With inputs that differ, the function runs again, and an eager call says which and where. */
    *fitting = mine.balance == 0 ? (uint32_t)mine.fitting : 0;
    return DT_OK;
}

dt_status dt_program_choose(dt_program *const *programs, int program_count, uint32_t eligible,
                            dt_tensor *const *arguments, int count, int32_t *chosen) {
    const dt_program *latest = NULL; /* with these distributed arguments, so on all ranks alike */
    uint32_t tried = 0;
    uint32_t fitting = 0;
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < program_count; i++) {
        if (!has_same_distributed(programs[i], arguments, count)) {
            continue;
        }
        latest = latest ? latest : programs[i];
        if (eligible >> i & 1) {
            bool fits;
            status = try_program(programs[i], arguments, count, &fits);
            tried |= 1U << i;
            fitting |= (uint32_t)fits << i;
        }
    }
    if (status == DT_OK && latest) {
        status = agree(latest, programs, arguments, count, &fitting);
    }
    for (; tried; tried &= tried - 1) {
        dt_unbind(programs[__builtin_ctz(tried)]);
    }
    *chosen = fitting ? __builtin_ctz(fitting) : -1;
    return status;
}

/* The settings are read after the program is chosen, so they are compared apart. */
static dt_status compare_updates(const dt_program *program) {
    if (!program->optimizes) {
        return DT_OK;
    }
    proposal mine = {.balance = dt_balance_updates(program)};
    bool unanimous;
    DT_TRY(compare_proposals(program->group, &mine, &unanimous));
    return mine.balance == 0
               ? DT_OK
               : dt_invalid("ranks disagree about the settings of an optimizer, such as its rate, "
                            "or about its count of steps; give every rank the same numbers");
}

/* ---- Running ---- */

/* The gradients that a call replaces unread would only add to its peak. */
static void drop_old_gradients(const dt_program *program, dt_tensor *const *arguments) {
    for (int64_t i = 0; i < program->leaves.count; i++) {
        if (!program->leaves.items[i].read) {
            dt_node_set_grad(leaf_of(&program->leaves.items[i], arguments), NULL);
        }
    }
}

static dt_status run_task(const dt_program *program, const dt_task *task) {
    if (!task->work.run) {
        return dt_transfers_finish(task->work.tensors[0]->storage, false);
    }
    if (task->work.kind != DT_WORK_DRAW) {
        return dt_perform(&task->work);
    }
    dt_drawing drawing;
    DT_TRY(dt_next_drawing(program, task, &drawing));
    dt_work work = task->work;
    work.details = &drawing;
    return dt_perform(&work);
}

/* The first replay warms the kernels up, and the second records them. */
static dt_status run_tasks(dt_program *program) {
    dt_schedule *schedule = program->schedule;
    bool uses_graphs = schedule->calls > 0 && !schedule->moved && !dt_context.observers.work;
    int64_t provided = 0;
    for (int64_t i = 0; i < schedule->tasks.count;) {
        dt_task *task = &schedule->tasks.items[i];
        int64_t launched = 0;
        dt_prefetch_tasks(schedule, i);
        DT_TRY(schedule->on_demand ? dt_provide_on_demand(program, i, &provided) : DT_OK);
        DT_TRY(task->span && uses_graphs ? dt_launch_span(program, task, &launched) : DT_OK);
        DT_TRY(launched ? DT_OK : run_task(program, task));
        if (schedule->on_demand) {
            dt_return_on_demand(task);
        }
        i += dt_max(launched, 1);
    }
    return dt_copy_results(program);
}

/* ---- What a call leaves behind ---- */

/* Reads the arguments once per mesh, however many results there are. */
static dt_status find_name(const dt_program *program, const dt_mesh *mesh,
                           dt_tensor *const *arguments, uint64_t *name) {
    dt_schedule *schedule = program->schedule;
    for (int64_t i = 0; i < schedule->names.count; i++) {
        if (schedule->names.items[i].mesh == mesh) {
            *name = schedule->names.items[i].name;
            return DT_OK;
        }
    }
    *name = name_arguments(mesh, arguments, program->arguments.count);
    return DT_LIST_ADD(&schedule->names, ((dt_arguments_name){mesh, *name}));
}

static dt_status give_out(const dt_program *program, const dt_export *given,
                          dt_tensor *const *arguments, dt_tensor **result) {
    const dt_view *view = &given->view;
    const dt_buffer *buffer = &program->buffers.items[view->buffer];
    uint64_t name = 0;
    DT_TRY(view->spec->mesh ? find_name(program, view->spec->mesh, arguments, &name) : DT_OK);
    /* No task has used an output that the function left unset. */
    DT_TRY(buffer->role == DT_OUTPUT ? dt_storage_allocate(buffer->anchor->storage) : DT_OK);
    DT_TRY(dt_tensor_alias(buffer->anchor, view->spec, result));
    dt_tensor *made = *result;
    made->offset = view->offset + (buffer->role == DT_BOUND ? buffer->anchor->offset : 0);
    memcpy(made->stride, view->stride, sizeof made->stride);
    memcpy(made->global_stride, given->global_stride, sizeof made->global_stride);
    made->storage->varies |= given->varies;
    const dt_mesh *mesh = view->spec->mesh;
    made->storage->mesh = made->storage->mesh ? made->storage->mesh : mesh;
    dt_tensor_set_identity(
        made, mesh ? dt_mix(dt_mix(view->identity, program->schedule->calls), name) : 0);
    return given->tracked ? dt_record_seal(made) : DT_OK;
}

static dt_status leave_gradients(const dt_program *program, dt_tensor *const *arguments) {
    for (int64_t i = 0; i < program->leaves.count; i++) {
        const dt_leaf_use *use = &program->leaves.items[i];
        dt_tensor *grad = NULL;
        dt_status status = use->changed && use->after.view.spec
                               ? give_out(program, &use->after, arguments, &grad)
                               : DT_OK;
        if (status == DT_OK && use->changed) {
            status = dt_leaf_take(leaf_of(use, arguments), grad, use->same_object);
        }
        dt_tensor_release(grad);
        DT_TRY(status);
    }
    dt_unsynced_prune();
    return DT_OK;
}

/* Gives true if a write may have reached replicas through another tensor. */
static bool note_changes(const dt_program *program) {
    bool reaches_replicas = false;
    for (int64_t i = 0; i < program->buffers.count; i++) {
        const dt_buffer *buffer = &program->buffers.items[i];
        if (buffer->role >= DT_BOUND && buffer->written) {
            buffer->anchor->storage->version++;
            dt_storage *origin = dt_tensor_origin(buffer->anchor)->storage;
            if (buffer->written_together) { /* from inputs that were compared */
                dt_shift_identities(origin, dt_mix(program->name + 1, program->schedule->calls));
            }
            origin->opaque |= buffer->written_alone && !origin->replicated;
            reaches_replicas |= dt_may_reach_replicas(buffer);
            buffer->anchor->storage->local_version += buffer->written_alone;
        }
    }
    for (int64_t i = 0; i < program->streams.count; i++) {
        const dt_stream_use *use = &program->streams.items[i];
        dt_generator moved = {use->generator->seed,
                              use->generator->offset + (use->end.offset - use->start)};
        *use->generator = use->seeded_at == INT64_MAX ? moved : use->end;
    }
    return reaches_replicas;
}

static dt_status replay(dt_program *program, dt_tensor *const *arguments, dt_tensor **results) {
    bool fits;
    DT_TRY(dt_outdate_leftovers(program));
    DT_TRY(bind_all(program, arguments, &fits));
    if (!fits) {
        return dt_invalid("a schedule or hook has changed what the program was called with");
    }
    drop_old_gradients(program, arguments);
    DT_TRY(dt_provide_memory(program));
    DT_TRY(compare_updates(program));
    uint64_t written = 1;
    DT_TRY(program->shared.count ? dt_hash_written_inputs(program, &written) : DT_OK);
    dt_context.effects++;
    dt_status status = run_tasks(program);
    if (note_changes(program) && status == DT_OK) {
        status = dt_count_replayed_writes(program, written);
    }
    program->schedule->calls++;
    program->schedule->names.count = 0;
    if (status != DT_OK) {
        /* Transfers in flight must not outlive the memory that they use. */
        dt_text why = {""};
        dt_text_add(&why, "%s", dt_last_error());
        return dt_transfers_finish_all() == DT_OK ? dt_fail(status, "%s", why.chars) : status;
    }
    for (int64_t i = 0; i < program->results.count; i++) {
        DT_TRY(give_out(program, &program->results.items[i], arguments, &results[i]));
    }
    return leave_gradients(program, arguments);
}

dt_status dt_program_replay(dt_program *program, dt_tensor *const *arguments, dt_tensor **results) {
    memset((void *)results, 0, (size_t)program->results.count * sizeof(dt_tensor *));
    dt_status status = replay(program, arguments, results);
    for (int64_t i = 0; status != DT_OK && i < program->results.count; i++) {
        dt_tensor_release(results[i]);
    }
    dt_return_memory(program, status != DT_OK);
    dt_unbind(program);
    return status;
}
