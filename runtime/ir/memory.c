/* The memory of a replay: its arenas, its outputs, and what is copied in and out for CUDA graphs.
 */
#include "ir/memory.h"

#include "comm/signing.h"
#include "ir/cuda_graphs.h"
#include "tensor/coherence.h"
#include "tensor/interop.h"

static dt_device_kind kind_of(const dt_device *device) {
    dt_device_kind kind = 0;
    while (dt_device_of(kind) != device) {
        kind++;
    }
    return kind;
}

static dt_storage *block_of(const dt_schedule *schedule, const dt_device *device) {
    const dt_tensor *block = schedule->arenas[kind_of(device)].block;
    return block ? block->storage : NULL;
}

static char *place_of(const dt_schedule *schedule, const dt_slot *slot) {
    const dt_storage *block = block_of(schedule, slot->storage.device);
    return block ? block->data + slot->place : NULL;
}

static dt_status find_bytes_spec(dt_device_kind device, size_t count, const dt_spec **spec) {
    return dt_spec_create(NULL, NULL, device, DT_UINT8, 1, (int64_t[]){(int64_t)count}, spec);
}

static dt_status provide_arenas(dt_schedule *schedule) {
    for (dt_device_kind device = 0; device < DT_DEVICE_COUNT; device++) {
        dt_arena *arena = &schedule->arenas[device];
        if (arena->bytes && !arena->on_demand) {
            if (!arena->block) {
                const dt_spec *spec;
                DT_TRY(find_bytes_spec(device, arena->bytes, &spec));
                DT_TRY(dt_tensor_new_vacant(spec, &arena->block));
            }
            DT_TRY(dt_storage_allocate(arena->block->storage));
        }
    }
    return DT_OK;
}

static dt_status make_output(dt_program *program, dt_buffer *buffer) {
    dt_device_kind device = kind_of(buffer->device);
    const dt_arena *arena = &program->schedule->arenas[device];
    if (!buffer->spec) {
        const dt_spec *spec;
        DT_TRY(find_bytes_spec(device, buffer->bytes, &spec));
        DT_TRY(dt_program_hold_spec(program, spec));
        buffer->spec = spec;
    }
    DT_TRY(dt_tensor_new_vacant(buffer->spec, &buffer->anchor));
    if (buffer->resident && buffer->holds_gradient) {
        dt_storage_borrow(buffer->anchor->storage, arena->block, buffer->place);
        buffer->borrower = dt_tensor_retain(buffer->anchor);
    }
    return buffer->bytes && arena->on_demand ? DT_OK : dt_storage_allocate(buffer->anchor->storage);
}

dt_status dt_evict_gradients(dt_program *program) {
    for (int64_t i = 0; i < program->buffers.count; i++) {
        dt_buffer *buffer = &program->buffers.items[i];
        dt_storage *storage = buffer->borrower ? buffer->borrower->storage : NULL;
        if (storage && storage->references > 1) {
            DT_TRY(storage->transfers && !storage->lost ? dt_transfers_finish(storage, true)
                                                        : DT_OK);
            DT_TRY(dt_storage_stop_borrowing(storage));
        }
        dt_tensor_release(buffer->borrower);
        buffer->borrower = NULL;
    }
    return DT_OK;
}

/* Where a slot's memory starts, apart from any copy in the arena. */
static char *address_of(const dt_program *program, const dt_slot *slot) {
    const dt_buffer *buffer = &program->buffers.items[slot->buffer];
    const dt_tensor *anchor = buffer->anchor;
    if (!anchor || (buffer->role == DT_OUTPUT && buffer->resident)) {
        return place_of(program->schedule, slot);
    }
    int64_t shift =
        buffer->role == DT_BOUND ? anchor->offset * dt_dtype_size(anchor->spec->dtype) : 0;
    return anchor->storage->data ? anchor->storage->data + shift : NULL;
}

/* Memory that other code knows may be under several storages, so an argument there is not copied if
 * the call writes to any such memory. */
static dt_status point_slots(dt_program *program, bool writes_exposed) {
    dt_schedule *schedule = program->schedule;
    schedule->moved = false;
    for (dt_slot *slot = schedule->slots.items;
         slot < schedule->slots.items + schedule->slots.count; slot++) {
        if (slot->on_demand) {
            continue;
        }
        const dt_buffer *buffer = &program->buffers.items[slot->buffer];
        char *data = address_of(program, slot);
        if (buffer->role == DT_BOUND && buffer->resident &&
            !(writes_exposed && buffer->anchor->storage->exposed)) {
            char *copy = place_of(schedule, slot);
            DT_TRY(dt_copy_bytes(buffer->device, copy, data + slot->used.lo,
                                 (size_t)(slot->used.hi - slot->used.lo)));
            data = copy - slot->used.lo;
        }
        if (slot->in_graph && slot->storage.data != data && !schedule->moved) {
            schedule->moved = true;
            dt_drop_graphs(schedule);
        }
        slot->storage.data = data;
    }
    return DT_OK;
}

dt_status dt_provide_memory(dt_program *program) {
    dt_buffer *buffers = program->buffers.items;
    bool writes_exposed = false;
    DT_TRY(program->schedule->has_graphs ? dt_evict_gradients(program) : DT_OK);
    DT_TRY(provide_arenas(program->schedule));
    for (dt_buffer *buffer = buffers; buffer < buffers + program->buffers.count; buffer++) {
        if (buffer->role == DT_OUTPUT) {
            DT_TRY(make_output(program, buffer));
        } else if (buffer->role != DT_TEMPORARY) {
            DT_TRY(buffer->written ? dt_storage_check_writable(buffer->anchor->storage) : DT_OK);
            DT_TRY(dt_transfers_finish(buffer->anchor->storage, buffer->written));
            DT_TRY(dt_tensor_read(buffer->anchor));
            writes_exposed |= buffer->written && buffer->anchor->storage->exposed;
        }
    }
    DT_TRY(writes_exposed ? dt_signing_confirm() : DT_OK); /* see dt_confirm_exposed_writes */
    return point_slots(program, writes_exposed);
}

dt_status dt_copy_results(const dt_program *program) {
    const dt_schedule *schedule = program->schedule;
    for (int64_t i = 0; schedule->has_graphs && i < schedule->slots.count; i++) {
        const dt_slot *slot = &schedule->slots.items[i];
        const dt_buffer *buffer = &program->buffers.items[slot->buffer];
        if (buffer->role == DT_OUTPUT && buffer->resident && !buffer->holds_gradient) {
            DT_TRY(dt_copy_bytes(buffer->device, buffer->anchor->storage->data, slot->storage.data,
                                 buffer->bytes));
        }
    }
    return DT_OK;
}

dt_status dt_provide_on_demand(dt_program *program, int64_t task, int64_t *next) {
    dt_schedule *schedule = program->schedule;
    for (; *next < schedule->slots.count && schedule->slots.items[*next].first <= task; ++*next) {
        dt_slot *slot = &schedule->slots.items[*next];
        dt_buffer *buffer = &program->buffers.items[slot->buffer];
        if (slot->on_demand && buffer->role == DT_OUTPUT) {
            DT_TRY(dt_storage_allocate(buffer->anchor->storage));
            slot->storage.data = buffer->anchor->storage->data;
        } else if (slot->on_demand) {
            DT_TRY(dt_storage_allocate(&slot->storage));
        }
    }
    return DT_OK;
}

void dt_return_on_demand(const dt_task *task) {
    for (dt_slot *slot = task->ending; slot; slot = slot->next_ending) {
        if (slot->on_demand) {
            dt_storage_vacate(&slot->storage);
        }
    }
}

void dt_return_memory(dt_program *program, bool failed) {
    dt_schedule *schedule = program->schedule;
    for (int64_t i = 0; failed && i < schedule->tasks.count; i++) {
        dt_return_on_demand(&schedule->tasks.items[i]);
    }
    for (dt_arena *arena = schedule->arenas; arena < schedule->arenas + DT_DEVICE_COUNT; arena++) {
        if (arena->block && !arena->lasting) {
            dt_storage_vacate(arena->block->storage);
        }
    }
}
