/* The pass that chooses what to fuse. A kernel is put off until an instruction reads its result,
 * and then joins that one if it can (ir/fusion.h).
 *
 * Transfers stay in their order, so each rank may decide alone. The most memory that the program
 * has in use never rises. */
#include "ir/fusion.h"
#include "ir/schedule.h"

enum {
    REACH = 32 /* how many instructions a kernel may be put off by, at a time */
};

/* The members of an instruction, in the program's order. One that cannot be fused has none. */
typedef struct group {
    int count;
    dt_fusible *members[DT_MOST_MEMBERS];
} group;

/* The positions between which a buffer is in use. */
typedef struct life {
    int64_t first;
    int64_t last;
} life;

/* What is known of a position. */
typedef struct moment {
    int64_t live;     /* the bytes that the call's own buffers take */
    int64_t eviction; /* of a refill: the position where that life ends */
    bool waits;       /* for an async transfer, whose source lives until then */
} moment;

typedef struct fusing {
    dt_program *program;
    dt_instruction *code; /* one that has joined a later one has no `run` */
    int64_t now;
    life *lives; /* by buffer; of an evictable one, the present life */
    moment *moments;
    int64_t peak;
    group groups[REACH]; /* of the latest positions */
} fusing;

#define EACH_VIEW(view, instruction)                            \
    for (const dt_view *view = (instruction)->views;            \
         view < (instruction)->views + DT_WORK_TENSORS; view++) \
        if (view->spec)

static group *group_at(fusing *f, int64_t position) {
    return &f->groups[position % REACH];
}

/* ---- Memory ---- */

static int64_t own_bytes(const fusing *f, int32_t buffer) {
    const dt_buffer *of = &f->program->buffers.items[buffer];
    return of->role <= DT_OUTPUT ? (int64_t)of->bytes : 0;
}

/* Until they are summed, `live` holds the changes. */
static void add_life(fusing *f, int32_t buffer) {
    life of = f->lives[buffer];
    if (of.first <= of.last) {
        f->moments[of.first].live += own_bytes(f, buffer);
        f->moments[of.last + 1].live -= own_bytes(f, buffer);
    }
}

static void measure_lives(fusing *f, const int64_t *waits, int64_t count) {
    const dt_program *program = f->program;
    for (int32_t i = 0; i < program->buffers.count; i++) {
        bool outlasts = program->buffers.items[i].role != DT_TEMPORARY;
        f->lives[i] = (life){count + 1, outlasts ? count : -1};
    }
    for (int64_t position = count - 1; position >= 0; position--) {
        EACH_VIEW (view, &f->code[position]) {
            life *of = &f->lives[view->buffer];
            *of = (life){position, dt_max(of->last, dt_max(position, waits[position] - 1))};
        }
        f->moments[waits[position]].waits |= waits[position] > 0;
        if (dt_refills(program, &f->code[position])) {
            int32_t buffer = f->code[position].views->buffer;
            add_life(f, buffer);
            f->moments[position].eviction = f->lives[buffer].last;
            f->lives[buffer] = (life){count + 1, -1};
        }
    }
    for (int32_t i = 0; i < program->buffers.count; i++) {
        add_life(f, i);
    }
    for (int64_t position = 0; position < count; position++) {
        f->moments[position].live += position ? f->moments[position - 1].live : 0;
        f->peak = dt_max(f->peak, f->moments[position].live);
    }
}

static const dt_view *first_use(const dt_instruction *instruction, int32_t buffer) {
    EACH_VIEW (view, instruction) {
        if (view->buffer == buffer) {
            return view;
        }
    }
    return NULL;
}

/* Moves the lives of an instruction's buffers as it joins the present one, if the peak allows. */
static bool move_lives(fusing *f, int64_t from, const dt_instruction *fused) {
    int64_t distance = f->now - from;
    int64_t live[REACH];
    for (int64_t i = 0; i <= distance; i++) {
        live[i] = f->moments[from + i].live;
    }
    EACH_VIEW (view, &f->code[from]) {
        life of = f->lives[view->buffer];
        int64_t bytes =
            first_use(&f->code[from], view->buffer) == view ? own_bytes(f, view->buffer) : 0;
        for (int64_t i = 0; i <= distance; i++) {
            bool was = from + i <= of.last;
            bool is = of.first < from || (i == distance && first_use(fused, view->buffer));
            live[i] += (is - was) * bytes;
        }
    }
    for (int64_t i = 0; i <= distance; i++) {
        if (live[i] > f->peak) {
            return false;
        }
    }
    for (int64_t i = 0; i <= distance; i++) {
        f->moments[from + i].live = live[i];
    }
    f->moments[f->now].waits |= f->moments[from].waits;
    EACH_VIEW (view, &f->code[from]) {
        life *of = &f->lives[view->buffer];
        *of = (life){of->first == from ? f->now : of->first, dt_max(of->last, f->now)};
    }
    return true;
}

/* ---- Joining ---- */

/* Whether `b` uses, through the views in a mask, memory that `a` writes. */
static bool sees_writes(const fusing *f, const dt_instruction *a, const dt_instruction *b,
                        unsigned mask) {
    for (unsigned left = a->work.writes; left; left &= left - 1) {
        const dt_view *written = &a->views[__builtin_ctz(left)];
        EACH_VIEW (view, b) {
            if (written->spec && (mask >> (view - b->views) & 1) &&
                dt_may_overlap(f->program, written->buffer, view->buffer)) {
                return true;
            }
        }
    }
    return false;
}

static bool can_be_put_off(const fusing *f, int64_t from) {
    const dt_instruction *moved = &f->code[from];
    for (const dt_instruction *passed = moved + 1; passed < f->code + f->now; passed++) {
        if ((f->moments[from].waits && passed->work.run) || sees_writes(f, moved, passed, ~0U) ||
            sees_writes(f, passed, moved, ~0U)) {
            return false;
        }
    }
    return true;
}

static bool is_needed(const void *context, int32_t buffer) {
    const fusing *f = context;
    return f->lives[buffer].last > f->now;
}

static void unite(const group *a, const group *b, group *both) {
    int i = 0;
    int j = 0;
    for (both->count = 0; both->count < a->count + b->count; both->count++) {
        bool from_a =
            j == b->count || (i < a->count && a->members[i]->position < b->members[j]->position);
        both->members[both->count] = from_a ? a->members[i++] : b->members[j++];
    }
}

static void drop(dt_instruction *instruction) {
    if (dt_fused_name(&instruction->work, 0)) {
        free((void *)instruction->work.details);
    }
    *instruction = (dt_instruction){0};
}

static dt_status try_joining(fusing *f, int64_t from) {
    group *earlier = group_at(f, from);
    group *present = group_at(f, f->now);
    dt_instruction *reader = &f->code[f->now];
    if (!earlier->count || earlier->count + present->count > DT_MOST_MEMBERS ||
        !sees_writes(f, &f->code[from], reader, reader->work.reads) || !can_be_put_off(f, from)) {
        return DT_OK;
    }
    group both;
    dt_instruction fused;
    unite(earlier, present, &both);
    DT_TRY(dt_make_fusion(f->program, both.members, both.count, is_needed, f, &fused));
    if (!fused.work.run || !move_lives(f, from, &fused)) {
        drop(&fused);
        return DT_OK;
    }
    drop(&f->code[from]);
    drop(reader);
    *reader = fused;
    *present = both;
    earlier->count = 0;
    return DT_OK;
}

static void disband(group *g) {
    while (g->count > 0) {
        free(g->members[--g->count]);
    }
}

/* Kernels stay on their side of an async transfer, which was placed to overlap some of them. */
static bool is_async(const dt_instruction *instruction) {
    return instruction->work.kind == DT_WORK_TRANSFER && !dt_waits(instruction);
}

static dt_status fuse_into_next(fusing *f) {
    group *present = group_at(f, f->now);
    disband(present);
    if (dt_refills(f->program, &f->code[f->now])) {
        f->lives[f->code[f->now].views->buffer] = (life){f->now, f->moments[f->now].eviction};
        return DT_OK;
    }
    DT_TRY(dt_find_fusible(f->program, f->now, present->members));
    present->count = present->members[0] != NULL;
    for (int64_t from = f->now - 1;
         present->count && from > dt_max(f->now - REACH, -1) && !is_async(&f->code[from]); from--) {
        DT_TRY(try_joining(f, from));
    }
    return DT_OK;
}

static dt_status fuse_all(fusing *f, int64_t *waits) {
    const dt_code *code = &f->program->folded;
    bool has_async = false;
    for (int64_t i = 0; i < code->count; i++) {
        has_async |= is_async(&code->items[i]);
    }
    DT_TRY(has_async ? dt_find_waits(f->program, waits) : DT_OK);
    measure_lives(f, waits, code->count);
    for (; f->now < code->count; f->now++) {
        DT_TRY(fuse_into_next(f));
    }
    return DT_OK;
}

dt_status dt_fuse(dt_program *program) {
    dt_code *code = &program->folded;
    fusing f = {program, code->items,
                .lives = calloc((size_t)program->buffers.count + 1, sizeof(life)),
                .moments = calloc((size_t)code->count + 2, sizeof(moment))};
    int64_t *waits = calloc((size_t)code->count + 1, sizeof *waits);
    dt_status status = f.lives && f.moments && waits ? fuse_all(&f, waits) : dt_no_memory();
    int64_t kept = 0;
    for (int64_t i = 0; i < code->count; i++) {
        if (code->items[i].work.run) {
            code->items[kept++] = code->items[i];
        }
    }
    code->count = kept;
    for (int i = 0; i < REACH; i++) {
        disband(&f.groups[i]);
    }
    free(f.lives);
    free(f.moments);
    free(waits);
    return status;
}

void dt_free_fusions(dt_program *program) {
    for (int64_t i = 0; i < program->folded.count; i++) {
        drop(&program->folded.items[i]);
    }
}
