/* Pruning a program to this rank, and placing its buffers. */
#include "ir/schedule.h"

#include "comm/comm.h"
#include "dispatch/factory.h"

enum {
    ALIGNMENT = 256,
    SHORTEST_GRAPH = 4
};

typedef struct scheduling {
    dt_program *program;
    dt_schedule *schedule;
    int64_t *slot_of; /* by buffer; -1 before its first use */
    int64_t draws;
    DT_LIST(const dt_instruction *) in_flight;
} scheduling;

/* The lists of slots and tensors never grow, so pointers into them last. */
static dt_tensor *make_tensor(scheduling *s, const dt_view *view, bool replaces) {
    dt_schedule *schedule = s->schedule;
    const dt_buffer *buffer = &s->program->buffers.items[view->buffer];
    int64_t *index = &s->slot_of[view->buffer];
    if (*index < 0 || (replaces && buffer->role == DT_TEMPORARY)) {
        *index = schedule->slots.count++;
        schedule->slots.items[*index] = (dt_slot){
            .storage = {.device = buffer->device, .bytes = buffer->bytes, .references = 1},
            .buffer = view->buffer,
            .first = schedule->tasks.count};
    }
    dt_slot *slot = &schedule->slots.items[*index];
    slot->last = schedule->tasks.count;
    dt_tensor *tensor = &schedule->tensors.items[schedule->tensors.count++];
    *tensor = (dt_tensor){.spec = view->spec,
                          .storage = &slot->storage,
                          .references = 1,
                          .label = view->identity,
                          .offset = view->offset};
    memcpy(tensor->stride, view->stride, sizeof tensor->stride);
    memcpy(tensor->global_stride, dt_facts(view->spec)->stride, sizeof tensor->stride);
    return tensor;
}

/* Waits for the transfers that the next instruction depends on, or for all if there is none. */
static dt_status land_transfers(scheduling *s, const dt_instruction *next) {
    int64_t kept = 0;
    for (int64_t i = 0; i < s->in_flight.count; i++) {
        const dt_view *views = s->in_flight.items[i]->views;
        if (next && !dt_depends_on_transfer(s->program, next, s->in_flight.items[i])) {
            s->in_flight.items[kept++] = s->in_flight.items[i];
            continue;
        }
        dt_task wait = {.work.kind = DT_WORK_TRANSFER};
        wait.work.tensors[0] = make_tensor(s, &views[0], false);
        wait.work.tensors[1] = make_tensor(s, &views[1], false);
        DT_TRY(DT_LIST_ADD(&s->schedule->tasks, wait));
    }
    s->in_flight.count = kept;
    return DT_OK;
}

static void describe_draw(const scheduling *s, dt_task *task) {
    const dt_drawing *drawing = task->work.details;
    const dt_stream_use *streams = s->program->streams.items;
    task->stream = -1;
    for (int32_t i = 0; i < s->program->streams.count; i++) {
        if (streams[i].generator == drawing->generator && s->draws < streams[i].seeded_at) {
            task->stream = i;
            task->draw = drawing->pattern.offset - streams[i].start;
        }
    }
    task->compares_streams = task->stream >= 0;
    const dt_task *first = s->schedule->tasks.items;
    for (int64_t i = 0; task->compares_streams && i < s->schedule->tasks.count; i++) {
        task->compares_streams =
            !first[i].compares_streams || first[i].stream != task->stream ||
            first[i].work.tensors[0]->spec->mesh != task->work.tensors[0]->spec->mesh;
    }
}

static dt_status add_task(scheduling *s, const dt_instruction *instruction) {
    DT_TRY(land_transfers(s, instruction));
    dt_task task = {.work = instruction->work};
    task.work.agreed = true;
    for (int i = DT_WORK_TENSORS - 1; i >= 0; i--) {
        const dt_view *view = &instruction->views[i];
        if (view->spec) {
            /* An evictable tensor is gathered twice, and takes no memory in between. */
            bool replaces =
                s->program->buffers.items[view->buffer].evictable && i == 0 &&
                instruction->work.kind <= DT_WORK_TRANSFER &&
                !dt_touches(s->program, instruction, instruction->work.reads, view->buffer) &&
                dt_view_is_whole(s->program, view);
            task.work.tensors[i] = make_tensor(s, view, replaces);
        }
    }
    if (task.work.kind == DT_WORK_DRAW) {
        describe_draw(s, &task);
    }
    if (task.work.kind == DT_WORK_TRANSFER && !dt_waits(instruction)) {
        DT_TRY(DT_LIST_ADD(&s->in_flight, instruction));
    }
    return DT_LIST_ADD(&s->schedule->tasks, task);
}

static dt_status list_tasks(scheduling *s) {
    const dt_code *code = &s->program->folded;
    DT_TRY(DT_LIST_RESERVE(&s->schedule->slots, s->program->buffers.count + code->count));
    int64_t views = 0;
    for (int64_t i = 0; i < code->count; i++) {
        for (int j = 0; j < DT_WORK_TENSORS; j++) {
            views += code->items[i].views[j].spec != NULL;
        }
        views += code->items[i].work.kind == DT_WORK_TRANSFER ? 2 : 0;
    }
    DT_TRY(DT_LIST_RESERVE(&s->schedule->tensors, views));
    for (int64_t i = 0; i < code->count; i++) {
        if (dt_concerns(&code->items[i], dt_world.rank)) {
            DT_TRY(add_task(s, &code->items[i]));
        }
        s->draws += code->items[i].work.kind == DT_WORK_DRAW;
    }
    return land_transfers(s, NULL);
}

/* First fit, in the order of birth. `alive` is sorted by place. */
static void place_slots(dt_program *program, dt_device_kind device, dt_slot **alive) {
    dt_schedule *schedule = program->schedule;
    dt_arena *arena = &schedule->arenas[device];
    int64_t count = 0;
    for (int64_t n = 0; n < schedule->slots.count; n++) {
        dt_slot *slot = &schedule->slots.items[n];
        dt_buffer *buffer = &program->buffers.items[slot->buffer];
        if (buffer->role != DT_TEMPORARY || !buffer->bytes ||
            buffer->device != dt_device_of(device)) {
            continue;
        }
        int64_t kept = 0;
        for (int64_t i = 0; i < count; i++) {
            if (alive[i]->last >= slot->first) {
                alive[kept++] = alive[i];
            }
        }
        int64_t at = 0;
        for (; at < kept && slot->place + buffer->bytes > alive[at]->place; at++) {
            size_t end = alive[at]->place + alive[at]->storage.bytes;
            slot->place = (end + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        }
        memmove((void *)(alive + at + 1), (void *)(alive + at),
                (size_t)(kept - at) * sizeof(dt_slot *));
        alive[at] = slot;
        count = kept + 1;
        buffer->place = slot->place;
        arena->bytes =
            (size_t)dt_max((int64_t)arena->bytes, (int64_t)(slot->place + buffer->bytes));
    }
    arena->storage = (dt_storage){.device = dt_device_of(device), .bytes = arena->bytes};
}

/* Its kernels and addresses are the same at every call. */
static bool is_steady(const dt_program *program, const dt_task *task, const dt_device *device) {
    bool steady = task->work.kind <= DT_WORK_COPY;
    for (int i = 0; steady && i < DT_WORK_TENSORS; i++) {
        const dt_slot *slot =
            task->work.tensors[i] ? (dt_slot *)task->work.tensors[i]->storage : NULL;
        const dt_buffer *buffer = slot ? &program->buffers.items[slot->buffer] : NULL;
        steady = !buffer ||
                 (buffer->device == device && (buffer->role == DT_TEMPORARY ||
                                               (buffer->role == DT_CAPTURED && !buffer->mirrored)));
    }
    return steady;
}

static void find_graphs(dt_program *program, dt_device_kind device) {
    dt_schedule *schedule = program->schedule;
    int64_t first = 0;
    for (int64_t i = 0; i <= schedule->tasks.count; i++) {
        if (i < schedule->tasks.count &&
            is_steady(program, &schedule->tasks.items[i], dt_device_of(device))) {
            continue;
        }
        if (i - first >= SHORTEST_GRAPH) {
            schedule->tasks.items[first].span = (int32_t)(i - first);
            schedule->arenas[device].lasting = true;
        }
        first = i + 1;
    }
}

dt_status dt_schedule_create(dt_program *program) {
    size_t buffers = (size_t)program->buffers.count + 1;
    scheduling s = {.program = program,
                    .schedule = program->schedule = calloc(1, sizeof(dt_schedule)),
                    .slot_of = malloc(buffers * sizeof(int64_t))};
    dt_slot **alive =
        (dt_slot **)calloc(buffers + (size_t)program->folded.count, sizeof(dt_slot *));
    dt_status status = s.schedule && s.slot_of && alive ? DT_OK : dt_no_memory();
    if (status == DT_OK) {
        memset(s.slot_of, -1, buffers * sizeof(int64_t));
        status = list_tasks(&s);
    }
    for (dt_device_kind device = 0; status == DT_OK && device < DT_DEVICE_COUNT; device++) {
        if (dt_device_of(device)) {
            place_slots(program, device, alive);
        }
        if (dt_device_of(device) && dt_device_of(device)->graphs) {
            find_graphs(program, device);
        }
    }
    free((void *)alive);
    free(s.slot_of);
    free((void *)s.in_flight.items);
    return status;
}

void dt_schedule_destroy(dt_schedule *schedule) {
    if (!schedule) {
        return;
    }
    /* A transfer that failed is never removed, and still points at its tensors. */
    for (int64_t i = 0; i < schedule->slots.count; i++) {
        if (schedule->slots.items[i].storage.transfers) {
            return;
        }
    }
    for (int64_t i = 0; i < schedule->tasks.count; i++) {
        const dt_task *task = &schedule->tasks.items[i];
        if (task->graph) {
            task->work.tensors[0]->storage->device->graphs->destroy(task->graph);
        }
    }
    for (int device = 0; device < DT_DEVICE_COUNT; device++) {
        dt_storage_vacate(&schedule->arenas[device].storage);
    }
    free(schedule->tasks.items);
    free(schedule->slots.items);
    free(schedule->tensors.items);
    free(schedule);
}
