/* The pass that chooses what to fuse. A kernel is put off until an instruction reads its result,
 * and then joins that one if it can (ir/fusion.h).
 *
 * Transfers stay in their order, so each rank may decide alone. The most memory that the program
 * has in use never rises. */
#include "ir/fusion.h"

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

typedef struct fusing {
    dt_program *program;
    dt_instruction *code; /* one that has joined a later one has no `run` */
    int64_t now;
    life *lives;   /* by buffer */
    int64_t *live; /* by position: the bytes that the call's own buffers take */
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

/* An evictable buffer has several lives, of which fusing changes none much. */
static int64_t own_bytes(const fusing *f, int32_t buffer) {
    const dt_buffer *of = &f->program->buffers.items[buffer];
    return of->role <= DT_OUTPUT && !of->evictable ? (int64_t)of->bytes : 0;
}

static void measure_lives(fusing *f, int64_t count) {
    const dt_program *program = f->program;
    for (int32_t i = 0; i < program->buffers.count; i++) {
        bool outlasts = program->buffers.items[i].role != DT_TEMPORARY;
        f->lives[i] = (life){count, outlasts ? count : -1};
    }
    for (int64_t position = 0; position < count; position++) {
        EACH_VIEW (view, &f->code[position]) {
            life *of = &f->lives[view->buffer];
            *of = (life){dt_min(of->first, position), dt_max(of->last, position)};
        }
    }
    for (int32_t i = 0; i < program->buffers.count; i++) {
        if (f->lives[i].first < count) {
            f->live[f->lives[i].first] += own_bytes(f, i);
            f->live[f->lives[i].last + 1] -= own_bytes(f, i);
        }
    }
    for (int64_t position = 0; position < count; position++) {
        f->live[position] += position ? f->live[position - 1] : 0;
        f->peak = dt_max(f->peak, f->live[position]);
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
    memcpy(live, f->live + from, (size_t)(distance + 1) * sizeof *live);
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
    memcpy(f->live + from, live, (size_t)(distance + 1) * sizeof *live);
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
        if (sees_writes(f, moved, passed, ~0U) || sees_writes(f, passed, moved, ~0U)) {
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
    DT_TRY(dt_find_fusible(f->program, f->now, present->members));
    present->count = present->members[0] != NULL;
    for (int64_t from = f->now - 1;
         present->count && from > dt_max(f->now - REACH, -1) && !is_async(&f->code[from]); from--) {
        DT_TRY(try_joining(f, from));
    }
    return DT_OK;
}

dt_status dt_fuse(dt_program *program) {
    dt_code *code = &program->folded;
    fusing f = {program, code->items,
                .lives = calloc((size_t)program->buffers.count + 1, sizeof(life)),
                .live = calloc((size_t)code->count + 2, sizeof(int64_t))};
    dt_status status = f.lives && f.live ? DT_OK : dt_no_memory();
    if (f.lives && f.live) {
        measure_lives(&f, code->count);
        for (; status == DT_OK && f.now < code->count; f.now++) {
            status = fuse_into_next(&f);
        }
    }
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
    free(f.live);
    return status;
}

void dt_free_fusions(dt_program *program) {
    for (int64_t i = 0; i < program->folded.count; i++) {
        drop(&program->folded.items[i]);
    }
}
