/* A handle is a slot's index and its generation, which changes when the slot is freed. */
#include "tensor/handle.h"

#include <stdlib.h>

typedef struct slot {
    dt_tensor *tensor;
    uint32_t generation; /* from 1, so that no handle is 0 */
    uint32_t older;      /* in the ring; of an empty slot, the next empty one */
    uint32_t younger;
    bool adopted;
    bool spared;
    int64_t birth; /* 0 outside the ring */
} slot;

static slot *slots;
static uint32_t slot_count;
static uint32_t first_free; /* slot_count when there is none */

/* Slot 0 is never given out. It closes a ring of those that a scope may free, by birth. */
enum {
    RING = 0
};

static int64_t births;
static int64_t adopted;
static int64_t most_adopted = INT64_MAX;

static dt_status grow(void) {
    uint32_t had = slot_count;
    uint32_t count = had ? 2 * had : 1024;
    slot *grown = count <= INT32_MAX ? realloc(slots, count * sizeof *grown) : NULL;
    if (!grown) {
        return dt_no_memory();
    }
    for (uint32_t i = had; i < count; i++) {
        grown[i] = (slot){.generation = 1, .older = i == RING ? RING : i + 1};
    }
    first_free = had ? had : RING + 1;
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
    first_free = taken->older;
    taken->tensor = tensor;
    return DT_OK;
}

static uint32_t slot_of(dt_handle handle) {
    uint32_t index = (uint32_t)handle;
    return index < slot_count && slots[index].generation == handle >> 32 && slots[index].tensor
               ? index
               : 0;
}

double dt_handle_slot(dt_handle handle) {
    return slot_of(handle);
}

dt_status dt_handle_get(dt_handle handle, dt_tensor **result) {
    uint32_t index = slot_of(handle);
    if (!index) {
        return dt_fail(DT_ERROR_HANDLE, "the tensor was freed, by x:free() or at the end of its "
                                        "dt.scope; return it from the scope, or dt.keep it");
    }
    *result = slots[index].tensor;
    return DT_OK;
}

dt_handle dt_handle_next(dt_handle handle) {
    for (uint32_t index = (uint32_t)handle + 1; index < slot_count; index++) {
        if (slots[index].tensor) {
            return (dt_handle)slots[index].generation << 32 | index;
        }
    }
    return 0;
}

static void leave_ring(slot *own) {
    if (own->birth) {
        slots[own->older].younger = own->younger;
        slots[own->younger].older = own->older;
        own->birth = 0;
    }
}

static void empty(uint32_t index) {
    slot *own = &slots[index];
    dt_tensor *freed = own->tensor;
    leave_ring(own);
    adopted -= own->adopted;
    own->adopted = false;
    own->tensor = NULL;
    /* A slot whose generations have run out is retired, so that an old handle stays dead. */
    if (++own->generation != 0) {
        own->older = first_free;
        first_free = index;
    }
    dt_tensor_release(freed);
}

dt_status dt_free(dt_handle tensor) {
    dt_tensor *freed;
    DT_TRY(dt_handle_get(tensor, &freed));
    empty((uint32_t)tensor);
    return DT_OK;
}

/* ---- Handles that a collected language owns ---- */

double dt_handle_adopt(dt_handle handle) {
    uint32_t index = (uint32_t)handle;
    slots[index].adopted = true;
    slots[index].spared = false;
    slots[index].birth = ++births;
    slots[index].older = slots[RING].older;
    slots[index].younger = RING;
    slots[slots[RING].older].younger = index;
    slots[RING].older = index;
    dt_tensor_memory.pressure |= ++adopted >= most_adopted;
    return index;
}

int32_t dt_handle_slots(void) {
    return (int32_t)slot_count;
}

void dt_handle_abandon(int32_t index) {
    if (slots[index].adopted) {
        empty((uint32_t)index);
    }
}

/* Even tensors with no data cost memory that the collector cannot see, and the longer dead ones
 * wait, the colder that is when it is used again. */
void dt_handles_allow_growth(int64_t bytes) {
    enum {
        BYTES_EACH = 1024,
        MOST_MORE = 1 << 18
    };
    most_adopted = 2 * adopted + dt_min(bytes / BYTES_EACH, MOST_MORE);
}

dt_status dt_handle_keep(dt_handle handle) {
    dt_tensor *kept;
    DT_TRY(dt_handle_get(handle, &kept));
    leave_ring(&slots[(uint32_t)handle]);
    return DT_OK;
}

double dt_scope_begin(void) {
    return (double)births;
}

void dt_scope_spare(double start, dt_handle handle) {
    uint32_t index = slot_of(handle);
    if (index && slots[index].birth > (int64_t)start) {
        slots[index].spared = true;
    }
}

void dt_scope_end(double start) {
    uint32_t index = slots ? slots[RING].older : RING;
    while (index != RING && slots[index].birth > (int64_t)start) {
        uint32_t older = slots[index].older;
        if (slots[index].spared) {
            slots[index].spared = false;
        } else {
            empty(index);
        }
        index = older;
    }
}
