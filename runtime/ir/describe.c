/* A program as text, one value to a line. */
#include <inttypes.h>
#include <stdio.h>

#include "comm/comm.h"
#include "ir/program.h"
#include "ir/schedule.h"
#include "reshard/plan.h"
#include "reshard/route.h"

typedef struct value {
    dt_view view;
    int64_t number;
    int64_t older; /* the previous value on its buffer, or -1 */
} value;

typedef struct printer {
    const dt_program *program;
    FILE *out;
    dt_stage stage;
    int32_t rank;
    const dt_mesh *mesh; /* of the first distributed value; values on others name theirs */
    DT_LIST(value) values;
    int64_t *latest; /* by buffer */
    int64_t numbered;
} printer;

static const value *find(const printer *p, const dt_view *view) {
    int64_t i = p->latest[view->buffer];
    while (i >= 0 && !dt_same_view(&p->values.items[i].view, view)) {
        i = p->values.items[i].older;
    }
    return i < 0 ? NULL : &p->values.items[i];
}

static dt_status remember(printer *p, const dt_view *view, int64_t number) {
    DT_TRY(DT_LIST_ADD(&p->values, ((value){*view, number, p->latest[view->buffer]})));
    p->latest[view->buffer] = p->values.count - 1;
    return DT_OK;
}

static void print_type(printer *p, const dt_spec *spec) {
    fprintf(p->out, " : %s%s", dt_dtype_name(spec->dtype),
            dt_shape_text((int)spec->ndim, spec->shape).chars);
    if (!spec->mesh) {
        fputs(" local", p->out);
        return;
    }
    fprintf(p->out, " %s", dt_placements_text(spec).chars);
    if (spec->mesh != p->mesh) {
        fprintf(p->out, " on %s", dt_mesh_text(spec->mesh).chars);
    }
    p->mesh = p->mesh ? p->mesh : spec->mesh;
}

/* Gives a view's number, after a line that introduces it if it has none yet. */
static dt_status name(printer *p, const dt_view *view, int64_t *number) {
    const value *known = find(p, view);
    *number = known ? known->number : p->numbered++;
    if (known) {
        return DT_OK;
    }
    int64_t base = p->latest[view->buffer];
    while (base >= 0 && p->values.items[base].older >= 0) {
        base = p->values.items[base].older;
    }
    dt_role role = p->program->buffers.items[view->buffer].role;
    fprintf(p->out, "%%%" PRId64 " = ", *number);
    if (base >= 0) {
        fprintf(p->out, "view %%%" PRId64, p->values.items[base].number);
    } else if (view->buffer < p->program->arguments.count) {
        fprintf(p->out, "argument %d", view->buffer + 1);
    } else {
        fputs(role == DT_BOUND ? "gradient" : role == DT_CAPTURED ? "captured" : "empty", p->out);
    }
    print_type(p, view->spec);
    fputc('\n', p->out);
    return remember(p, view, *number);
}

static dt_status print_traffic(const printer *p, const dt_spec *from, const dt_spec *to) {
    dt_plan *plan;
    DT_TRY(dt_spec_on(from, DT_DEVICE_CPU, &from));
    DT_TRY(dt_spec_on(to, DT_DEVICE_CPU, &to));
    DT_TRY(dt_plan_for(from, to, p->rank, &plan));
    int64_t sent = 0;
    int64_t received = 0;
    for (int i = 0; i < plan->step_count; i++) {
        sent += plan->steps[i].bytes_sent;
        received += plan->steps[i].bytes_received;
    }
    fprintf(p->out, "; sends %" PRId64 " bytes, receives %" PRId64 " bytes", sent, received);
    return DT_OK;
}

static dt_status print_notes(const printer *p, const dt_instruction *next, bool is_new) {
    const dt_view *made = &next->views[0];
    const dt_buffer *buffer = &p->program->buffers.items[made->buffer];
    if (next->work.kind == DT_WORK_TRANSFER && made->spec->mesh) {
        if (next->members) {
            fprintf(p->out, "; %d merged", next->members);
        }
        fputs(next->implicit ? "; inserted" : "", p->out);
        fputs(dt_waits(next) ? "" : "; async", p->out);
        DT_TRY(p->stage == DT_TRACED ? DT_OK : print_traffic(p, next->views[1].spec, made->spec));
    }
    if (p->stage == DT_LOWERED && p->rank == dt_world.rank && is_new && buffer->bytes &&
        buffer->role == DT_TEMPORARY) {
        fprintf(p->out, "; at %zu", buffer->place);
    }
    return DT_OK;
}

static dt_status print_instruction(printer *p, const dt_instruction *next) {
    const dt_view *made = &next->views[0];
    int64_t numbers[DT_WORK_TENSORS];
    if (p->stage == DT_TRACED && next->implicit) {
        DT_TRY(name(p, &next->views[1], numbers));
        return remember(p, made, numbers[0]);
    }
    bool is_view = next->work.kind == DT_WORK_VIEW;
    bool is_new = is_view || (p->latest[made->buffer] < 0 && dt_view_is_whole(p->program, made) &&
                              p->program->buffers.items[made->buffer].role <= DT_OUTPUT);
    for (int i = DT_WORK_TENSORS - 1; i >= is_new; i--) {
        DT_TRY(next->views[i].spec ? name(p, &next->views[i], &numbers[i]) : DT_OK);
    }
    if (is_new) {
        numbers[0] = p->numbered++;
        DT_TRY(remember(p, made, numbers[0]));
    }
    bool lowered =
        p->stage == DT_LOWERED && next->work.kind == DT_WORK_TRANSFER && made->spec->mesh;
    fprintf(p->out, "%%%" PRId64 " %s %s", numbers[0], is_new ? "=" : "<-",
            lowered ? dt_route_name(next->views[1].spec, made->spec) : next->work.name);
    for (int i = 1, shown = 0; i < DT_WORK_TENSORS; i++) {
        if (next->views[i].spec) {
            fprintf(p->out, "%s%%%" PRId64, shown++ ? ", " : " ", numbers[i]);
        }
    }
    print_type(p, made->spec);
    DT_TRY(print_notes(p, next, is_new));
    fputc('\n', p->out);
    return DT_OK;
}

static bool is_shown(const printer *p, const dt_view *view) {
    return p->stage != DT_LOWERED || !view->spec->mesh || view->spec->mesh->positions[p->rank] >= 0;
}

static dt_status print_program(printer *p) {
    const dt_program *program = p->program;
    const dt_code *code = p->stage == DT_LOWERED ? &program->folded : &program->traced;
    int64_t number;
    for (int64_t i = 0; i < program->arguments.count; i++) {
        const dt_view *view = &program->arguments.items[i].view;
        DT_TRY(is_shown(p, view) ? name(p, view, &number) : DT_OK);
    }
    for (int64_t i = 0; i < code->count; i++) {
        if (p->stage != DT_LOWERED || dt_concerns(&code->items[i], p->rank)) {
            DT_TRY(print_instruction(p, &code->items[i]));
        }
    }
    for (int64_t i = 0; i < program->results.count; i++) {
        const dt_view *view = &program->results.items[i].view;
        if (is_shown(p, view)) {
            DT_TRY(name(p, view, &number));
            fprintf(p->out, "result %" PRId64 " is %%%" PRId64 "\n", i + 1, number);
        }
    }
    for (int device = 0; p->stage == DT_LOWERED && device < DT_DEVICE_COUNT; device++) {
        const dt_arena *arena = &program->schedule->arenas[device];
        if (arena->bytes && p->rank == dt_world.rank) {
            fprintf(p->out, "temporaries take %zu bytes of %s memory\n", arena->bytes,
                    arena->storage.device->name);
        }
    }
    return DT_OK;
}

dt_status dt_program_describe(const dt_program *program, dt_stage stage, int32_t rank,
                              char **text) {
    static const char *const stages[] = {"traced", "partitioned", "lowered"};
    char *written = NULL;
    size_t length;
    size_t bytes = ((size_t)program->buffers.count + 1) * sizeof(int64_t);
    printer p = {program, open_memstream(&written, &length), stage, rank, .latest = malloc(bytes)};
    p.values.capacity = program->buffers.count + 1;
    p.values.items = calloc((size_t)p.values.capacity, sizeof(value));
    dt_status status = p.out && p.latest && p.values.items ? DT_OK : dt_no_memory();
    if (status == DT_OK) {
        memset(p.latest, -1, bytes);
        fprintf(p.out, "%s program", stages[stage]);
        if (stage != DT_TRACED) {
            fprintf(p.out, stage == DT_LOWERED ? " of rank %d" : ", with the bytes of rank %d",
                    rank);
        }
        fputc('\n', p.out);
        status = print_program(&p);
    }
    if (p.out && fclose(p.out) != 0 && status == DT_OK) {
        status = dt_no_memory();
    }
    free(p.latest);
    free(p.values.items);
    if (status == DT_OK) {
        written[length - 1] = '\0';
        *text = written;
    } else {
        free(written);
    }
    return status;
}
