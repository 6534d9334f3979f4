/* The parts of a program, and the questions that passes ask of them. */
#include "ir/program.h"

#include "comm/comm.h"
#include "ir/fusion.h"
#include "ir/schedule.h"
#include "tensor/transfer.h"

void dt_program_retire(dt_program *program) {
    dt_schedule_destroy(program);
    dt_free_fusions(program);
    for (int64_t i = 0; i < program->buffers.count; i++) {
        dt_tensor_release(program->buffers.items[i].anchor);
        dt_tensor_release(program->buffers.items[i].borrower);
    }
    dt_ir_destroy(&program->graph);
    for (int64_t i = 0; i < program->leaves.count; i++) {
        dt_node_release(program->leaves.items[i].leaf);
        dt_tensor_release(program->leaves.items[i].object);
    }
    free(program->buffers.items);
    free(program->traced.items);
    free(program->folded.items);
    free(program->results.items);
    free(program->leaves.items);
    free(program->streams.items);
    free(program->shared.items);
    free(program->leftovers.items);
    free((void *)program->updates.items);
    dt_program rest = {.group = program->group, .name = program->name};
    rest.arguments = program->arguments;
    rest.specs = program->specs;
    *program = rest;
}

void dt_program_destroy(dt_program *program) {
    if (!program) {
        return;
    }
    dt_program_retire(program);
    for (int64_t i = 0; i < program->specs.count; i++) {
        dt_spec_release(program->specs.items[i]);
    }
    free(program->arguments.items);
    free((void *)program->specs.items);
    free(program);
}

#define BYTES_OF(list) ((size_t)(list).count * sizeof *(list).items)

size_t dt_program_bytes(const dt_program *program) {
    const dt_schedule *schedule = program->schedule;
    /* `folded` starts as a copy of `traced`, and keeps that room. */
    size_t bytes = BYTES_OF(program->buffers) + 2 * BYTES_OF(program->traced);
    for (int64_t i = 0; i < program->folded.count; i++) {
        const dt_work *work = &program->folded.items[i].work;
        bytes += dt_fused_name(work, 0) ? work->detail_bytes : 0;
    }
    for (int64_t i = 0; i < program->graph.operations.count; i++) {
        bytes += program->graph.operations.items[i]->bytes;
    }
    return schedule ? bytes + BYTES_OF(schedule->tasks) + BYTES_OF(schedule->slots) +
                          BYTES_OF(schedule->tensors)
                    : bytes;
}

dt_status dt_program_add_buffer(dt_program *program, dt_buffer buffer, int32_t *index) {
    *index = (int32_t)program->buffers.count;
    return DT_LIST_ADD(&program->buffers, buffer);
}

dt_status dt_program_hold_spec(dt_program *program, const dt_spec *spec) {
    return DT_LIST_ADD(&program->specs, dt_spec_retain(spec));
}

dt_view dt_dense_view(const dt_spec *spec, int32_t buffer) {
    dt_view view = {.spec = spec, .buffer = buffer};
    memcpy(view.stride, dt_facts(spec)->local_stride, sizeof view.stride);
    return view;
}

bool dt_view_is_whole(const dt_program *program, const dt_view *view) {
    const dt_piece *piece = &dt_facts(view->spec)->local;
    return !dt_has_margins(view->spec) && dt_is_dense(piece->ndim, piece->shape, view->stride) &&
           (size_t)(piece->numel * dt_dtype_size(view->spec->dtype)) ==
               program->buffers.items[view->buffer].bytes;
}

bool dt_same_view(const dt_view *a, const dt_view *b) {
    return a->spec == b->spec && a->buffer == b->buffer && a->offset == b->offset &&
           memcmp(a->stride, b->stride, (size_t)a->spec->ndim * sizeof *a->stride) == 0;
}

bool dt_touches(const dt_program *program, const dt_instruction *instruction, unsigned mask,
                int32_t buffer) {
    const dt_buffer *buffers = program->buffers.items;
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        const dt_view *view = &instruction->views[i];
        if ((mask >> i & 1) && view->spec &&
            (view->buffer == buffer ||
             (buffers[buffer].role >= DT_BOUND && buffers[view->buffer].role >= DT_BOUND))) {
            return true;
        }
    }
    return false;
}

bool dt_refills(const dt_program *program, const dt_instruction *instruction) {
    const dt_view *view = instruction->views;
    const dt_buffer *buffer = view->spec ? &program->buffers.items[view->buffer] : NULL;
    return buffer && buffer->evictable && buffer->role == DT_TEMPORARY &&
           instruction->work.kind <= DT_WORK_TRANSFER &&
           !dt_touches(program, instruction, instruction->work.reads, view->buffer) &&
           dt_view_is_whole(program, view);
}

bool dt_may_overlap(const dt_program *program, int32_t a, int32_t b) {
    const dt_buffer *x = &program->buffers.items[a];
    const dt_buffer *y = &program->buffers.items[b];
    if (x->role < DT_BOUND || y->role < DT_BOUND) {
        return a == b;
    }
    return program->has_external || (x->twin < 0 ? a : x->twin) == (y->twin < 0 ? b : y->twin);
}

bool dt_depends_on_transfer(const dt_program *program, const dt_instruction *instruction,
                            const dt_instruction *transfer) {
    return dt_touches(program, instruction, ~0U, transfer->views[0].buffer) ||
           dt_touches(program, instruction, instruction->work.writes, transfer->views[1].buffer);
}

bool dt_concerns(const dt_instruction *instruction, int32_t rank) {
    bool local = true;
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        const dt_mesh *mesh = instruction->views[i].spec ? instruction->views[i].spec->mesh : NULL;
        if (mesh && mesh->positions[rank] >= 0) {
            return true;
        }
        local = local && !mesh;
    }
    return local;
}

dt_instruction dt_move_instruction(dt_view from, dt_view to, bool wait) {
    return (dt_instruction){.work = dt_move_work(from.spec, to.spec, wait), .views = {to, from}};
}
