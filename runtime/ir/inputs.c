/* Finding the inputs that ranks must share, and hashing them. */
#include "ir/inputs.h"

#include "dispatch/factory.h"
#include "tensor/identity.h"
#include "tensor/replicas.h"

/* ---- Finding them ---- */

/* Only an input that `may_repeat` is looked for among the others. */
static dt_status add_input(dt_program *program, dt_shared_input input, bool may_repeat) {
    for (int64_t i = program->shared.count - 1; may_repeat && i >= 0; i--) {
        const dt_shared_input *known = &program->shared.items[i];
        if (known->mesh == input.mesh && known->axes == input.axes &&
            known->generator == input.generator &&
            (input.generator || dt_same_view(&known->view, &input.view))) {
            return DT_OK;
        }
    }
    return DT_LIST_ADD(&program->shared, input);
}

static dt_status need(dt_program *program, const dt_replica_check *check, const dt_view *view,
                      bool *needed) {
    const dt_argument_use *arguments = program->arguments.items;
    int32_t index = view->buffer;
    bool seen = needed[index];
    needed[index] = true;
    if (index < program->arguments.count && !arguments[index].view.spec->mesh) {
        view = &arguments[index].view;
    } else if (index < program->arguments.count || program->buffers.items[index].role < DT_BOUND) {
        return DT_OK;
    }
    return add_input(program, (dt_shared_input){check->mesh, check->axes, .view = *view}, seen);
}

/* Work on distributed tensors ends the search, since their identities are compared. */
static dt_status follow(dt_program *program, const dt_replica_check *check,
                        const dt_instruction *instruction, bool *needed) {
    const dt_view *views = instruction->views;
    bool matters = false;
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        matters |= views[i].spec && !views[i].spec->mesh && (instruction->work.writes >> i & 1) &&
                   needed[views[i].buffer];
    }
    for (int i = 0; matters && i < DT_WORK_TENSORS; i++) {
        if (views[i].spec && (instruction->work.reads >> i & 1)) {
            DT_TRY(need(program, check, &views[i], needed));
        }
    }
    if (!matters || instruction->work.kind != DT_WORK_DRAW) {
        return DT_OK;
    }
    const dt_drawing *drawing = instruction->work.details;
    return add_input(program,
                     (dt_shared_input){check->mesh, check->axes, .generator = drawing->generator},
                     true);
}

static bool same_replicas(const dt_replica_check *a, const dt_replica_check *b) {
    return a->mesh == b->mesh && a->axes == b->axes;
}

/* One walk back through the program serves all the checks with the replicas of the last one. */
static dt_status walk_back(dt_program *program, const dt_replica_check *checks, int64_t last,
                           bool *needed, bool *done) {
    int64_t next = last;
    for (int64_t position = checks[last].position; position >= 0; position--) {
        for (; next >= 0 && checks[next].position == position; next--) {
            if (same_replicas(&checks[next], &checks[last])) {
                done[next] = true;
                DT_TRY(need(program, &checks[last], &checks[next].view, needed));
            }
        }
        if (position > 0) {
            DT_TRY(follow(program, &checks[last], &program->traced.items[position - 1], needed));
        }
    }
    return DT_OK;
}

dt_status dt_find_shared_inputs(dt_program *program, const dt_replica_check *checks,
                                int64_t count) {
    size_t buffers = (size_t)program->buffers.count;
    bool *needed = calloc(buffers + (size_t)count + 1, sizeof *needed);
    if (!needed) {
        return dt_no_memory();
    }
    bool *done = needed + buffers;
    dt_status status = DT_OK;
    for (int64_t last = count - 1; status == DT_OK && last >= 0; last--) {
        if (!done[last]) {
            memset(needed, 0, buffers);
            status = walk_back(program, checks, last, needed, done);
        }
    }
    free(needed);
    return status;
}

/* ---- Hashing them ---- */

/* The ranks that must share a word stand in a ring. Each adds a hash of the word and its own
 * position, and takes away one of the word and the next position. So equal words cancel. dt_mix
 * will not do: for neighbouring positions its results differ by one of only a few values. */
static uint64_t ring_term(const dt_mesh *mesh, unsigned axes, uint64_t word) {
    if (!mesh || mesh->home < 0) {
        return 0;
    }
    int next = mesh->home;
    for (int axis = mesh->grid.ndim - 1; axis >= 0; axis--) {
        int coordinate = dt_mesh_coordinate(mesh, mesh->home, axis);
        if ((axes >> axis & 1) && coordinate + 1 < mesh->grid.shape[axis]) {
            next += mesh->step[axis];
            break;
        }
        next -= axes >> axis & 1 ? coordinate * mesh->step[axis] : 0;
    }
    word = dt_mix(mesh->entry.hash, word);
    return dt_hash(&word, sizeof word, (uint64_t)mesh->home) -
           dt_hash(&word, sizeof word, (uint64_t)next);
}

/* An older tensor, whose values are read again only after a write; or a leaf's gradient, which may
 * be another tensor at each call. */
static dt_status hash_captured(const dt_program *program, dt_shared_input *input) {
    const dt_buffer *buffer = &program->buffers.items[input->view.buffer];
    bool bound = buffer->role == DT_BOUND;
    dt_tensor view = *buffer->anchor;
    const dt_storage *origin = dt_tensor_origin(&view)->storage;
    if (origin->mesh && !origin->opaque) { /* a distributed tensor's piece */
        input->hash = 0;
        return DT_OK;
    }
    if (!bound && input->hash && input->version == origin->version && !origin->external) {
        return DT_OK;
    }
    view.spec = input->view.spec;
    view.offset = input->view.offset + (bound ? view.offset : 0);
    memcpy(view.stride, input->view.stride, sizeof view.stride);
    input->version = origin->version;
    return dt_fingerprint(&view, dt_tensor_identity(&view), input->mesh, &input->hash);
}

static dt_status hash_input(const dt_program *program, dt_tensor *const *arguments,
                            dt_shared_input *input) {
    if (input->generator) {
        input->hash = dt_mix(input->generator->seed + 1, input->generator->offset);
        return DT_OK;
    }
    if (input->view.buffer >= program->arguments.count) {
        return hash_captured(program, input);
    }
    dt_tensor *argument = arguments[input->view.buffer];
    return dt_fingerprint(argument, dt_tensor_identity(argument), input->mesh, &input->hash);
}

dt_status dt_balance_inputs(dt_program *program, dt_tensor *const *arguments, uint64_t *balance) {
    *balance = 0;
    for (int64_t i = 0; i < program->buffers.count; i++) {
        const dt_buffer *buffer = &program->buffers.items[i];
        if (buffer->role == DT_BOUND && buffer->anchor) {
            *balance +=
                ring_term(buffer->anchor->spec->mesh, ~0U, dt_tensor_identity(buffer->anchor));
        } else if (buffer->role == DT_CAPTURED && buffer->mesh) {
            const dt_storage *origin = dt_tensor_origin(buffer->anchor)->storage;
            uint64_t writes = origin->mesh == buffer->mesh ? origin->writes : 0;
            *balance += ring_term(buffer->mesh, ~0U, buffer->label + writes);
        }
    }
    uint64_t place = 0; /* among the inputs of the same ranks, which stand together */
    for (int64_t i = 0; i < program->shared.count; i++) {
        dt_shared_input *input = &program->shared.items[i];
        place =
            i > 0 && input[-1].mesh == input->mesh && input[-1].axes == input->axes ? place + 1 : 0;
        DT_TRY(hash_input(program, arguments, input));
        *balance += ring_term(input->mesh, input->axes, dt_mix(input->hash, place));
    }
    return DT_OK;
}

uint64_t dt_balance_updates(const dt_program *program) {
    uint64_t balance = 0;
    for (int64_t i = 0; i < program->traced.count; i++) {
        const dt_instruction *step = &program->traced.items[i];
        if (step->work.kind == DT_WORK_UPDATE) {
            uint64_t settings = dt_hash(step->work.details, sizeof(dt_update), 0);
            balance += ring_term(step->views[0].spec->mesh, ~0U,
                                 dt_mix(settings, step->views[0].identity));
        }
    }
    return balance;
}
