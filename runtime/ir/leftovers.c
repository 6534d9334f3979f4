/* Tensors that a recording leaves in the script's variables. A replay assigns none of them, so
 * those that it would have given other values must not be used. Constants, such as a cached mask,
 * can be. */
#include "ir/program.h"
#include "tensor/handle.h"
#include "tensor/transfer.h"

void dt_find_changes(dt_program *program) {
    dt_buffer *buffers = program->buffers.items;
    for (dt_buffer *buffer = buffers; buffer < buffers + program->buffers.count; buffer++) {
        buffer->changes =
            buffer->role == DT_BOUND || (buffer->role == DT_CAPTURED && buffer->written);
    }
    for (int64_t index = 0; index < program->traced.count; index++) {
        const dt_instruction *next = &program->traced.items[index];
        bool changes = next->work.kind == DT_WORK_DRAW;
        for (int i = 0; i < DT_WORK_TENSORS; i++) {
            changes |= next->views[i].spec && (next->work.reads >> i & 1) &&
                       buffers[next->views[i].buffer].changes;
        }
        for (int i = 0; i < DT_WORK_TENSORS; i++) {
            if (next->views[i].spec && (next->work.writes >> i & 1)) {
                dt_buffer *written = &buffers[next->views[i].buffer];
                written->changes |= changes;
            }
        }
    }
}

/* An argument or a result of the first call shares its memory, and stays as it is. */
static dt_status outdate_alone(dt_tensor *tensor) {
    dt_tensor *blank;
    DT_TRY(dt_tensor_new(tensor->spec, &blank));
    dt_storage_vacate(blank->storage);
    dt_storage_outdate(blank->storage);
    dt_tensor_swap(tensor, blank);
    dt_tensor_release(blank);
    return DT_OK;
}

dt_status dt_outdate_leftovers(dt_program *program) {
    for (; program->leftovers.count > 0; program->leftovers.count--) {
        dt_leftover left = program->leftovers.items[program->leftovers.count - 1];
        dt_tensor *tensor;
        if (dt_handle_get(left.handle, &tensor) != DT_OK) {
            continue;
        }
        if (program->buffers.items[left.buffer].role == DT_TEMPORARY) {
            dt_storage_outdate(tensor->storage);
        } else {
            DT_TRY(outdate_alone(tensor));
        }
    }
    return DT_OK;
}
