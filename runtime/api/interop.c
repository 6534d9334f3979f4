/* Entry points that share memory through plain pointers. */
#include <stdlib.h>

#include "api/entry.h"
#include "api/private_interop.h"
#include "autograd/node.h"
#include "tensor/interop.h"

typedef struct ticket_stub {
    double ticket;
    struct ticket_stub *next;
} ticket_stub;

static ticket_stub *handed_in;

dt_status dt_from_pointer(const dt_external *memory, dt_handle *result) {
    dt_tensor *tensor = NULL;
    DT_TRY(dt_init());
    DT_TRY(dt_publish(dt_tensor_import(memory, &tensor), &tensor, result));
    tensor->storage->external->release = memory->release;
    tensor->storage->external->owner = memory->owner;
    return DT_OK;
}

dt_status dt_handle_expose(dt_handle handle, dt_tensor **tensor) {
    DT_TRY(dt_handle_get(handle, tensor));
    if (dt_node_of(*tensor)) {
        return dt_invalid("the tensor requires a gradient, which cannot pass through shared "
                          "memory; detach() it first");
    }
    return dt_tensor_expose(*tensor);
}

dt_status dt_to_pointer(dt_handle tensor, void **data, int64_t *stride) {
    dt_tensor *source;
    dt_array array;
    DT_TRY(dt_handle_expose(tensor, &source));
    dt_tensor_array(source, &array);
    *data = array.data;
    memcpy(stride, array.stride, (size_t)array.ndim * sizeof *stride);
    return DT_OK;
}

dt_status dt_mark_written(dt_handle tensor) {
    dt_tensor *written;
    DT_TRY(dt_handle_get(tensor, &written));
    return dt_tensor_note_write(written);
}

static void hand_in(void *owner) {
    ticket_stub *stub = owner;
    stub->next = handed_in;
    handed_in = stub;
}

dt_status dt_import_memory(const dt_external *memory, double ticket, dt_handle *result) {
    ticket_stub *stub = malloc(sizeof *stub);
    if (!stub) {
        return dt_no_memory();
    }
    stub->ticket = ticket;
    dt_external ticketed = *memory;
    ticketed.release = hand_in;
    ticketed.owner = stub;
    dt_status status = dt_from_pointer(&ticketed, result);
    if (status != DT_OK) {
        free(stub);
    }
    return status;
}

double dt_next_ticket(void) {
    ticket_stub *stub = handed_in;
    if (!stub) {
        return 0;
    }
    double ticket = stub->ticket;
    handed_in = stub->next;
    free(stub);
    return ticket;
}
