/* Pruning a program to this rank, and placing its buffers. */
#include "ir/schedule.h"

#include "comm/comm.h"
#include "ir/cuda_graphs.h"
#include "ir/first_fit.h"
#include "ir/memory.h"
#include "tensor/bucket.h"

enum {
    ALIGNMENT = 256,
    CACHE_LINE = 64,

    /* The bytes that one block may cost. It saves allocating, and graphs need fixed addresses. */
    WASTE = 16 << 10,
    WASTE_FOR_GRAPHS = 1 << 30
};

/* An async transfer. */
typedef struct started {
    const dt_instruction *transfer; /* NULL once it has been waited for */
    int64_t earlier_reader;         /* of the same source */
} started;

/* The latest async transfers to and from some memory. Here and above, 0 is none and n is the n-th.
 */
typedef struct traffic {
    int64_t writer;
    int64_t reader;
} traffic;

/* The latest bucket that reduces, of one kind. */
typedef struct reduction {
    dt_bucket_kind kind;
    int32_t bucket;
    int64_t first; /* its members, as started transfers */
    int64_t last;
} reduction;

typedef struct scheduling {
    dt_program *program;
    dt_schedule *schedule;
    int64_t *slot_of; /* by buffer; -1 before its first use */
    int64_t draws;
    int64_t position; /* of the instruction in hand */
    int64_t *waits;   /* see dt_find_waits; or NULL */
    DT_LIST(started) started;
    DT_LIST(reduction) reductions;
    traffic *traffic;           /* by overlap class */
    DT_LIST(int64_t) comparing; /* the tasks that compare streams */
} scheduling;

static void note_use(dt_slot *slot, const dt_view *view) {
    const dt_piece *piece = &dt_facts(view->spec)->local;
    int64_t size = dt_dtype_size(view->spec->dtype);
    dt_range bytes = {view->offset * size, (view->offset + 1) * size};
    for (int d = 0; d < piece->ndim; d++) {
        bytes.hi += (piece->shape[d] - 1) * view->stride[d] * size;
    }
    if (piece->numel > 0) {
        slot->used.lo = slot->used.hi ? dt_min(slot->used.lo, bytes.lo) : bytes.lo;
        slot->used.hi = dt_max(slot->used.hi, bytes.hi);
    }
}

/* The lists of slots and tensors never grow, so pointers into them last. */
static dt_tensor *make_tensor(scheduling *s, const dt_view *view, bool refills) {
    dt_schedule *schedule = s->schedule;
    const dt_buffer *buffer = &s->program->buffers.items[view->buffer];
    int64_t *index = &s->slot_of[view->buffer];
    if (*index < 0 || refills) {
        *index = schedule->slots.count++;
        schedule->slots.items[*index] =
            (dt_slot){.storage = {.device = buffer->device,
                                  .bytes = buffer->bytes,
                                  .references = 1,
                                  .serial = UINT64_MAX}, /* so that it never counts as lost */
                      .buffer = view->buffer,
                      .first = schedule->tasks.count};
    }
    dt_slot *slot = &schedule->slots.items[*index];
    slot->last = schedule->tasks.count;
    note_use(slot, view);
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

static dt_status add_wait(scheduling *s, int64_t number) {
    const dt_instruction *transfer = number ? s->started.items[number - 1].transfer : NULL;
    if (!transfer) {
        return DT_OK;
    }
    s->started.items[number - 1].transfer = NULL;
    if (s->waits) {
        s->waits[transfer - s->program->folded.items] = s->position;
    }
    dt_task wait = {.work.kind = DT_WORK_TRANSFER};
    wait.work.tensors[0] = make_tensor(s, &transfer->views[0], false);
    wait.work.tensors[1] = make_tensor(s, &transfer->views[1], false);
    return DT_LIST_ADD(&s->schedule->tasks, wait);
}

static traffic *traffic_of(const scheduling *s, const dt_view *view) {
    return &s->traffic[dt_overlap_class(s->program, view->buffer)];
}

/* Waits for the transfers that write what an instruction touches, or read what it writes. */
static dt_status add_waits(scheduling *s, const dt_instruction *next) {
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        if (!next->views[i].spec) {
            continue;
        }
        traffic *t = traffic_of(s, &next->views[i]);
        DT_TRY(add_wait(s, t->writer));
        while ((next->work.writes >> i & 1) && t->reader) {
            DT_TRY(add_wait(s, t->reader));
            t->reader = s->started.items[t->reader - 1].earlier_reader;
        }
    }
    return DT_OK;
}

/* A bucket of gradients waits for the one before it, as in backward. Otherwise nothing would until
 * the optimizer's step, and all whole gradients would be alive together. */
static dt_status wait_for_reduction(scheduling *s, const dt_instruction *member) {
    reduction next = {.bucket = member->bucket, .first = s->started.count + 1};
    if (!dt_find_bucket_kind(member->views[1].spec, member->views[0].spec, &next.kind) ||
        !next.kind.reduced) {
        return DT_OK;
    }
    next.last = next.first;
    for (reduction *r = s->reductions.items; r < s->reductions.items + s->reductions.count; r++) {
        if (memcmp(&r->kind, &next.kind, sizeof next.kind) == 0) {
            for (; r->bucket != next.bucket && r->first <= r->last; r->first++) {
                DT_TRY(add_wait(s, r->first));
            }
            next.first = r->bucket == next.bucket ? r->first : next.first;
            *r = next;
            return DT_OK;
        }
    }
    return DT_LIST_ADD(&s->reductions, next);
}

static dt_status note_start(scheduling *s, const dt_instruction *transfer) {
    traffic *source = traffic_of(s, &transfer->views[1]);
    DT_TRY(DT_LIST_ADD(&s->started, ((started){transfer, source->reader})));
    source->reader = traffic_of(s, &transfer->views[0])->writer = s->started.count;
    return DT_OK;
}

static dt_status describe_draw(scheduling *s, dt_task *task) {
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
    for (int64_t i = 0; task->compares_streams && i < s->comparing.count; i++) {
        const dt_task *other = &s->schedule->tasks.items[s->comparing.items[i]];
        task->compares_streams =
            other->stream != task->stream ||
            other->work.tensors[0]->spec->mesh != task->work.tensors[0]->spec->mesh;
    }
    return task->compares_streams ? DT_LIST_ADD(&s->comparing, s->schedule->tasks.count) : DT_OK;
}

dt_status dt_next_drawing(const dt_program *program, const dt_task *task, dt_drawing *drawing) {
    *drawing = *(const dt_drawing *)task->work.details;
    if (task->stream >= 0) {
        drawing->pattern.seed = drawing->generator->seed;
        drawing->pattern.offset = drawing->generator->offset + task->draw;
    }
    return task->compares_streams
               ? dt_check_streams_agree(task->work.tensors[0]->spec->mesh,
                                        program->streams.items[task->stream].generator)
               : DT_OK;
}

static dt_status add_task(scheduling *s, const dt_instruction *instruction) {
    DT_TRY(add_waits(s, instruction));
    DT_TRY(instruction->bucket ? wait_for_reduction(s, instruction) : DT_OK);
    dt_task task = {.work = instruction->work};
    task.work.agreed = true;
    for (int i = DT_WORK_TENSORS - 1; i >= 0; i--) {
        const dt_view *view = &instruction->views[i];
        if (view->spec) {
            task.work.tensors[i] =
                make_tensor(s, view, i == 0 && dt_refills(s->program, instruction));
        }
    }
    if (task.work.kind == DT_WORK_DRAW) {
        DT_TRY(describe_draw(s, &task));
    }
    if (task.work.kind == DT_WORK_TRANSFER && !dt_waits(instruction)) {
        DT_TRY(note_start(s, instruction));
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
    for (; s->position < code->count; s->position++) {
        const dt_instruction *next = &code->items[s->position];
        DT_TRY(dt_concerns(next, dt_world.rank) ? add_task(s, next) : DT_OK);
        s->draws += next->work.kind == DT_WORK_DRAW;
    }
    for (int64_t number = 1; number <= s->started.count; number++) {
        DT_TRY(add_wait(s, number));
    }
    return DT_OK;
}

/* The passes may have taken members out of a batch, or put other tasks between them. */
static void join_batches(const dt_schedule *schedule) {
    dt_task *tasks = schedule->tasks.items;
    for (int64_t i = 0; i + 1 < schedule->tasks.count; i++) {
        tasks[i].work.joins_next =
            tasks[i].work.batch && tasks[i].work.batch == tasks[i + 1].work.batch;
    }
}

static bool has_role(const dt_program *program, const dt_slot *slot, const dt_device *device,
                     dt_role role) {
    return program->buffers.items[slot->buffer].role == role && slot->storage.bytes &&
           slot->storage.device == device;
}

static bool is_copied_in(const dt_program *program, const dt_slot *slot, const dt_device *device) {
    return program->buffers.items[slot->buffer].resident &&
           has_role(program, slot, device, DT_BOUND);
}

/* A batch uses its members' memory when it ends. */
static void link_endings(const dt_program *program, const dt_device *device) {
    dt_schedule *schedule = program->schedule;
    for (int64_t n = 0; n < schedule->slots.count; n++) {
        dt_slot *slot = &schedule->slots.items[n];
        if (has_role(program, slot, device, DT_TEMPORARY) || is_copied_in(program, slot, device)) {
            while (schedule->tasks.items[slot->last].work.joins_next) {
                slot->last++;
            }
            slot->next_ending = schedule->tasks.items[slot->last].ending;
            schedule->tasks.items[slot->last].ending = slot;
        }
    }
}

/* Of a device's temporaries and outputs. */
typedef struct demand {
    int64_t live;
    int64_t peak;
    int64_t outputs;
} demand;

static void add_block(dt_program *program, dt_slot *slot, size_t bytes, dt_placed_block **alive,
                      dt_placed_block *block, dt_arena *arena) {
    dt_first_fit_add(alive, block, bytes + -bytes % ALIGNMENT);
    program->buffers.items[slot->buffer].place = slot->place = block->start;
    arena->bytes = (size_t)dt_max((int64_t)arena->bytes, (int64_t)(slot->place + bytes));
}

/* First fit, in the order of birth, which for the copies of arguments is before any task. `blocks`
 * has one for each slot. */
static demand fit_slots(dt_program *program, dt_device_kind kind, dt_placed_block *blocks) {
    dt_schedule *schedule = program->schedule;
    dt_arena *arena = &schedule->arenas[kind];
    const dt_device *device = dt_device_of(kind);
    const dt_buffer *buffers = program->buffers.items;
    dt_slot *slots = schedule->slots.items;
    dt_placed_block *alive = NULL;
    demand needed = {0};
    int64_t task = 0;
    for (dt_slot *slot = slots; slot < slots + schedule->slots.count; slot++) {
        if (is_copied_in(program, slot, device)) {
            add_block(program, slot, (size_t)(slot->used.hi - slot->used.lo), &alive,
                      &blocks[slot - slots], arena);
        }
    }
    for (dt_slot *slot = slots; slot < slots + schedule->slots.count; slot++) {
        for (; task < slot->first; task++) {
            for (const dt_slot *over = schedule->tasks.items[task].ending; over;
                 over = over->next_ending) {
                if (over->storage.device == device) {
                    dt_first_fit_remove(&alive, &blocks[over - slots]);
                    needed.live -=
                        buffers[over->buffer].resident ? 0 : (int64_t)over->storage.bytes;
                }
            }
        }
        const dt_buffer *buffer = &buffers[slot->buffer];
        bool is_output = has_role(program, slot, device, DT_OUTPUT);
        if (!is_output && !has_role(program, slot, device, DT_TEMPORARY)) {
            continue;
        }
        if (!is_output || buffer->resident) {
            add_block(program, slot, buffer->bytes, &alive, &blocks[slot - slots], arena);
        }
        if (is_output && !(buffer->resident && buffer->holds_gradient)) {
            needed.outputs += (int64_t)buffer->bytes;
        }
        needed.live += (int64_t)buffer->bytes;
        needed.peak = dt_max(needed.peak, needed.live);
    }
    return needed;
}

static dt_status place_slots(dt_program *program, dt_device_kind kind) {
    dt_schedule *schedule = program->schedule;
    dt_arena *arena = &schedule->arenas[kind];
    const dt_device *device = dt_device_of(kind);
    DT_TRY(device->graphs ? dt_find_spans(program, kind) : DT_OK);
    link_endings(program, device);
    dt_placed_block *blocks = malloc((size_t)(schedule->slots.count + 1) * sizeof *blocks);
    if (!blocks) {
        return dt_no_memory();
    }
    demand needed = fit_slots(program, kind, blocks);
    free(blocks);
    int64_t waste = (int64_t)arena->bytes + needed.outputs - needed.peak;
    arena->on_demand = waste > (device->graphs ? WASTE_FOR_GRAPHS : WASTE);
    arena->bytes = arena->on_demand ? (size_t)needed.peak : arena->bytes;
    if (arena->on_demand && device->graphs) {
        dt_remove_spans(program);
    }
    for (int64_t n = 0; arena->on_demand && n < schedule->slots.count; n++) {
        dt_slot *slot = &schedule->slots.items[n];
        slot->on_demand |= has_role(program, slot, device, DT_TEMPORARY) ||
                           has_role(program, slot, device, DT_OUTPUT);
    }
    schedule->on_demand |= arena->on_demand;
    return DT_OK;
}

static dt_status make_tasks(dt_program *program, dt_schedule *schedule, int64_t *waits) {
    size_t buffers = (size_t)program->buffers.count + 1;
    scheduling s = {.program = program,
                    .schedule = schedule,
                    .waits = waits,
                    .slot_of = malloc(buffers * sizeof(int64_t)),
                    .traffic = calloc(buffers, sizeof(traffic))};
    dt_status status = s.schedule && s.slot_of && s.traffic ? DT_OK : dt_no_memory();
    if (status == DT_OK) {
        memset(s.slot_of, -1, buffers * sizeof(int64_t));
        status = list_tasks(&s);
    }
    free(s.traffic);
    free(s.slot_of);
    free(s.started.items);
    free(s.reductions.items);
    free(s.comparing.items);
    return status;
}

static void free_tasks(const dt_schedule *schedule) {
    free(schedule->tasks.items);
    free(schedule->slots.items);
    free(schedule->tensors.items);
}

dt_status dt_find_waits(dt_program *program, int64_t *waits) {
    dt_schedule draft = {0};
    dt_status status = make_tasks(program, &draft, waits);
    free_tasks(&draft);
    return status;
}

dt_status dt_schedule_create(dt_program *program) {
    program->schedule = calloc(1, sizeof(dt_schedule));
    DT_TRY(make_tasks(program, program->schedule, NULL));
    join_batches(program->schedule);
    for (dt_device_kind device = 0; device < DT_DEVICE_COUNT; device++) {
        DT_TRY(dt_device_of(device) ? place_slots(program, device) : DT_OK);
    }
    return DT_OK;
}

/* Each link of the chain from a task to its storages is fetched one task before the next link. */
void dt_prefetch_tasks(const dt_schedule *schedule, int64_t present) {
    if (present + 3 >= schedule->tasks.count) {
        return;
    }
    const dt_task *ahead = &schedule->tasks.items[present];
    for (size_t at = 0; at < sizeof *ahead; at += CACHE_LINE) {
        __builtin_prefetch((const char *)&ahead[3] + at);
    }
    __builtin_prefetch(ahead[2].work.details);
    for (int i = 0; i < DT_WORK_TENSORS && ahead[2].work.tensors[i]; i++) {
        for (size_t at = 0; at < sizeof(dt_tensor); at += CACHE_LINE) {
            __builtin_prefetch((const char *)ahead[2].work.tensors[i] + at);
        }
    }
    for (int i = 0; i < DT_WORK_TENSORS && ahead[1].work.tensors[i]; i++) {
        __builtin_prefetch(ahead[1].work.tensors[i]->storage);
        __builtin_prefetch(dt_tensor_piece(ahead[1].work.tensors[i]));
    }
}

void dt_schedule_destroy(dt_program *program) {
    dt_schedule *schedule = program->schedule;
    if (!schedule) {
        return;
    }
    (void)dt_evict_gradients(program); /* one that cannot move keeps the arena alive */
    /* A transfer that failed is never removed, and still points at its tensors. */
    for (int64_t i = 0; i < schedule->slots.count; i++) {
        if (schedule->slots.items[i].storage.transfers) {
            return;
        }
    }
    dt_remove_spans(program);
    for (int device = 0; device < DT_DEVICE_COUNT; device++) {
        dt_tensor_release(schedule->arenas[device].block);
    }
    free_tasks(schedule);
    free(schedule->names.items);
    free(schedule);
}
