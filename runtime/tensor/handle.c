/* A handle is a slot's index and its generation, which changes when the slot is freed. */
#include "tensor/handle.h"

#include <stdlib.h>

typedef struct slot {
    dt_tensor *tensor;
    uint32_t generation; /* from 1, so that no handle is 0 */
    uint32_t next_free;
} slot;

static slot *slots;
static uint32_t slot_count;
static uint32_t first_free; /* slot_count when there is none */

static dt_status grow(void) {
    uint32_t count = slot_count ? 2 * slot_count : 1024;
    slot *grown = count > slot_count ? realloc(slots, count * sizeof *grown) : NULL;
    if (!grown) {
        return dt_no_memory();
    }
    for (uint32_t i = slot_count; i < count; i++) {
        grown[i] = (slot){NULL, 1, i + 1};
    }
    slots = grown;
    slot_count = count;
    return DT_OK;
}

dt_status dt_handle_new(dt_tensor *tensor, dt_handle *result) {
    if (first_free == slot_count && grow() != DT_OK) {
        dt_tensor_release(tensor);
        return DT_ERROR_MEMORY;
    }
    slot *taken = &slots[first_free];
    *result = (dt_handle)taken->generation << 32 | first_free;
    first_free = taken->next_free;
    taken->tensor = tensor;
    return DT_OK;
}

dt_status dt_handle_get(dt_handle handle, dt_tensor **result) {
    uint32_t index = (uint32_t)handle;
    if (index >= slot_count || slots[index].generation != handle >> 32 || !slots[index].tensor) {
        return dt_fail(DT_ERROR_HANDLE, "the tensor was freed, by x:free() or at the end of its "
                                        "dt.scope; return it from the scope, or dt.keep it");
    }
    *result = slots[index].tensor;
    return DT_OK;
}

dt_handle dt_handle_next(dt_handle handle) {
    for (uint32_t index = handle ? (uint32_t)handle + 1 : 0; index < slot_count; index++) {
        if (slots[index].tensor) {
            return (dt_handle)slots[index].generation << 32 | index;
        }
    }
    return 0;
}

dt_status dt_free(dt_handle tensor) {
    dt_tensor *freed;
    DT_TRY(dt_handle_get(tensor, &freed));
    dt_tensor_release(freed);
    slot *emptied = &slots[(uint32_t)tensor];
    emptied->tensor = NULL;
    /* A slot whose generations have run out is retired, so that an old handle stays dead. */
    if (++emptied->generation != 0) {
        emptied->next_free = first_free;
        first_free = (uint32_t)tensor;
    }
    return DT_OK;
}
