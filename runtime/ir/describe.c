/* A program as text, one value to a line. */
#include <inttypes.h>
#include <stdio.h>

#include "base/hash.h"
#include "comm/comm.h"
#include "ir/call_text.h"
#include "ir/fusion.h"
#include "ir/schedule.h"
#include "reshard/plan.h"
#include "reshard/route.h"

typedef struct value {
    dt_entry entry;
    dt_view view;
    int64_t number;
} value;

typedef struct printer {
    const dt_program *program;
    FILE *out;
    dt_stage stage;
    int32_t rank;
    const dt_mesh *mesh; /* of the first distributed value; values on others name theirs */
    dt_table values;
    int64_t *first; /* by buffer, the number of its first value, or -1 */
    int64_t numbered;
} printer;

static uint64_t hash_of(const dt_view *view) {
    uint64_t place = dt_mix(dt_mix(dt_facts(view->spec)->entry.hash, (uint64_t)view->buffer),
                            (uint64_t)view->offset);
    return dt_hash(view->stride, (size_t)view->spec->ndim * sizeof *view->stride, place);
}

static value *find(const printer *p, const dt_view *view) {
    dt_entry *entry = dt_table_chain(&p->values, hash_of(view));
    while (entry && !dt_same_view(&((value *)entry)->view, view)) {
        entry = entry->next;
    }
    return (value *)entry;
}

static dt_status remember(printer *p, const dt_view *view, int64_t number) {
    value *known = find(p, view);
    if (known) {
        known->number = number;
        return DT_OK;
    }
    known = malloc(sizeof *known);
    if (!known) {
        return dt_no_memory();
    }
    *known = (value){{NULL, hash_of(view)}, *view, number};
    if (view->buffer >= 0 && p->first[view->buffer] < 0) {
        p->first[view->buffer] = number;
    }
    dt_status status = dt_table_insert(&p->values, &known->entry);
    if (status != DT_OK) {
        free(known);
    }
    return status;
}

static void print_type(printer *p, const dt_spec *spec) {
    fprintf(p->out, " %s%s", dt_dtype_name(spec->dtype), dt_shape_text_of(spec).chars);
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
    int64_t base = view->buffer < 0 ? -1 : p->first[view->buffer];
    dt_role role = view->buffer < 0 ? DT_CAPTURED : p->program->buffers.items[view->buffer].role;
    fprintf(p->out, "%%%" PRId64 " = ", *number);
    if (base >= 0) {
        fprintf(p->out, "view %%%" PRId64, base);
    } else if (view->buffer >= 0 && view->buffer < p->program->arguments.count) {
        fprintf(p->out, "argument %d", view->buffer + 1);
    } else {
        const char *own = p->stage == DT_TRACED ? "intermediate" : "empty";
        fputs(role == DT_BOUND ? "gradient" : role == DT_CAPTURED ? "captured" : own, p->out);
    }
    fputs(" :", p->out);
    print_type(p, view->spec);
    fputc('\n', p->out);
    return remember(p, view, *number);
}

static dt_status print_traffic(const printer *p, const dt_spec *from, const dt_spec *to) {
    dt_plan *plan;
    dt_traffic through_leaders;
    DT_TRY(dt_count_through_leaders(from, to, p->rank, &through_leaders));
    DT_TRY(dt_spec_on(from, DT_DEVICE_CPU, &from));
    DT_TRY(dt_spec_on(to, DT_DEVICE_CPU, &to));
    DT_TRY(dt_plan_for(from, to, p->rank, &plan));
    int64_t sent = through_leaders.bytes_sent;
    int64_t received = through_leaders.bytes_received;
    for (int i = 0; !through_leaders.collectives && i < plan->step_count; i++) {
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
        fputs(next->implicit ? "; inserted" : "", p->out);
        const dt_transfer_mode *mode = dt_mode_of(&next->work);
        fputs(mode->joins_next ? "; in a bucket with the next"
              : mode->wait     ? ""
                               : "; async",
              p->out);
        DT_TRY(p->stage == DT_TRACED ? DT_OK : print_traffic(p, next->views[1].spec, made->spec));
    }
    if (p->stage == DT_LOWERED && p->rank == dt_world.rank && is_new && buffer->bytes &&
        buffer->role == DT_TEMPORARY && !p->program->schedule->on_demand) {
        fprintf(p->out, "; at %zu", buffer->place);
    }
    return DT_OK;
}

/* Starts a line: "%3, %4 = " for new values, or "%3 <- " for one that is written into. */
static dt_status print_results(printer *p, const dt_view *views, int results, bool is_new) {
    for (int i = 0; !is_new && i < results; i++) {
        int64_t number;
        DT_TRY(views[i].spec ? name(p, &views[i], &number) : DT_OK);
    }
    int shown = 0;
    for (int i = 0; i < results; i++) {
        if (views[i].spec) {
            bool is_alias = p->stage == DT_TRACED && find(p, &views[i]);
            DT_TRY(is_new && !is_alias ? remember(p, &views[i], p->numbered++) : DT_OK);
            fprintf(p->out, "%s%%%" PRId64, shown++ ? ", " : "", find(p, &views[i])->number);
        }
    }
    fputs(!shown ? "" : is_new ? " = " : " <- ", p->out);
    return DT_OK;
}

static void print_types(printer *p, const dt_view *views, int count) {
    for (int i = 0, shown = 0; i < count; i++) {
        if (views[i].spec) {
            fputs(shown++ ? "," : " :", p->out);
            print_type(p, views[i].spec);
        }
    }
}

static dt_status print_instruction(printer *p, const dt_instruction *next) {
    const dt_view *made = next->views;
    if (p->stage == DT_TRACED && next->implicit) {
        int64_t number;
        DT_TRY(name(p, &next->views[1], &number));
        return remember(p, made, number);
    }
    int results = 1;
    while ((next->work.writes & ~next->work.reads) >> results & 1) {
        results++;
    }
    bool is_new = next->work.kind == DT_WORK_VIEW ||
                  (p->first[made->buffer] < 0 && dt_view_is_whole(p->program, made) &&
                   p->program->buffers.items[made->buffer].role <= DT_OUTPUT);
    int64_t numbers[DT_WORK_TENSORS];
    for (int i = DT_WORK_TENSORS - 1; i >= results; i--) {
        DT_TRY(next->views[i].spec ? name(p, &next->views[i], &numbers[i]) : DT_OK);
    }
    DT_TRY(print_results(p, made, results, is_new));
    bool lowered =
        p->stage == DT_LOWERED && next->work.kind == DT_WORK_TRANSFER && made->spec->mesh;
    fputs(lowered ? dt_route_name(next->views[1].spec, made->spec) : next->work.name, p->out);
    for (int i = 0; dt_fused_name(&next->work, i); i++) {
        fprintf(p->out, "%s%s%s", i ? ", " : "(", dt_fused_name(&next->work, i),
                dt_fused_name(&next->work, i + 1) ? "" : ")");
    }
    for (int i = results, shown = 0; i < DT_WORK_TENSORS; i++) {
        if (next->views[i].spec) {
            fprintf(p->out, "%s%%%" PRId64, shown++ ? ", " : " ", numbers[i]);
        }
    }
    print_types(p, made, results);
    return print_notes(p, next, is_new);
}

/* ---- Calls ---- */

static dt_status print_call(printer *p, const dt_ir_operation *operation, const dt_view *views,
                            dt_operand *room, int64_t *numbers) {
    int results = operation->result_count;
    for (int i = results; i < operation->view_count; i++) {
        numbers[i] = -1;
        DT_TRY(views[i].spec ? name(p, &views[i], &numbers[i]) : DT_OK);
    }
    bool is_derivative = operation->call == DT_CALL_DERIVATIVE;
    bool has_added = is_derivative && operation->op->accumulates && views->spec && find(p, views);
    DT_TRY(print_results(p, views, results, operation->call != DT_CALL_IN_PLACE && !has_added));
    dt_call call = dt_ir_call(operation, room);
    if (is_derivative) {
        fprintf(p->out, "derivative of %s %%%" PRId64, call.op->name, numbers[results]);
        if (numbers[results + 1] >= 0) {
            fprintf(p->out, ", result=%%%" PRId64, numbers[results + 1]);
        }
    } else {
        fputs(call.op->name, p->out);
    }
    dt_print_arguments(p->out, &call, numbers + results + dt_ir_given(operation->call),
                       is_derivative);
    print_types(p, views, results);
    return DT_OK;
}

static dt_status print_node(printer *p, int64_t node) {
    const dt_ir_operation *operation = dt_ir_operation_at(&p->program->graph, node);
    dt_status status;
    if (operation->kind == DT_IR_WORK) {
        dt_instruction next = {dt_ir_work(operation), .implicit = operation->implicit};
        dt_ir_views(&p->program->graph, node, next.views);
        status = print_instruction(p, &next);
    } else {
        size_t count = (size_t)operation->view_count;
        dt_view *views = malloc(count * (sizeof(dt_view) + sizeof(dt_operand) + sizeof(int64_t)));
        if (!views) {
            return dt_no_memory();
        }
        dt_operand *room = (dt_operand *)(views + count);
        dt_ir_views(&p->program->graph, node, views);
        status = print_call(p, operation, views, room, (int64_t *)(room + count));
        free(views);
    }
    if (!operation->implicit) {
        fprintf(p->out, operation->site ? "; %s\n" : "\n",
                operation->site ? operation->site->line : "");
    }
    return status;
}

/* ---- The whole ---- */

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
    for (int64_t i = 0; p->stage == DT_TRACED && i < program->graph.nodes.count; i++) {
        DT_TRY(dt_ir_operation_at(&program->graph, i)->inner ? DT_OK : print_node(p, i));
    }
    for (int64_t i = 0; p->stage != DT_TRACED && i < code->count; i++) {
        if (p->stage != DT_LOWERED || dt_concerns(&code->items[i], p->rank)) {
            DT_TRY(print_instruction(p, &code->items[i]));
            fputc('\n', p->out);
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
            fprintf(p->out, "temporaries%s take %zu bytes of %s memory\n",
                    arena->on_demand ? " and outputs, made on demand," : "", arena->bytes,
                    dt_device_of(device)->name);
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
    printer p = {program, open_memstream(&written, &length), stage, rank, .first = malloc(bytes)};
    dt_status status = p.out && p.first ? DT_OK : dt_no_memory();
    if (status == DT_OK) {
        memset(p.first, -1, bytes);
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
    free(p.first);
    dt_table_destroy(&p.values);
    if (status == DT_OK) {
        written[length - 1] = '\0';
        *text = written;
    } else {
        free(written);
    }
    return status;
}
