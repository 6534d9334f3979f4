/* Tensors on memory that other code owns, and tensor memory that other code uses. */
#ifndef DT_TENSOR_SHARING_H
#define DT_TENSOR_SHARING_H

#include "tensor/tensor.h"

/* A storage's memory that is not from its device's allocator. */
typedef struct dt_loan {
    void (*release)(void *owner); /* or NULL */
    void *owner;
    const char *unwritable; /* the reason, or NULL */
    struct dt_loan *next;
} dt_loan;

/* A plain tensor on the memory. Its loan has no `release` yet, so that a later failure calls none.
 */
dt_status dt_tensor_borrow(const dt_external *memory, dt_tensor **result);

/* For a storage that has died. A GPU may still be using the memory, so there the loan waits. */
void dt_loan_end(dt_storage *storage);

/* Whether a write to one may change the other. Two loans can be of the same memory. */
static inline bool dt_storages_overlap(const dt_storage *a, const dt_storage *b) {
    return a == b || ((a->loan || b->loan) && (uintptr_t)a->data < (uintptr_t)b->data + b->bytes &&
                      (uintptr_t)b->data < (uintptr_t)a->data + a->bytes);
}

static inline dt_status dt_storage_check_writable(const dt_storage *storage) {
    return storage->loan && storage->loan->unwritable
               ? dt_invalid("cannot write to this tensor, because %s; clone() it first",
                            storage->loan->unwritable)
               : DT_OK;
}

/* Fails unless the tensor's memory is its own to show, and then waits until nothing uses it. */
dt_status dt_tensor_expose(const dt_tensor *tensor);

/* Counts a write that other code has made. */
dt_status dt_tensor_note_write(dt_tensor *tensor);

/* Other code's reference to a tensor, at the start of a block from malloc. */
typedef struct dt_lease {
    dt_tensor *tensor;
    struct dt_lease *next;
} dt_lease;

/* The lease takes the tensor's memory as it is now, without its history. */
dt_status dt_lease_begin(dt_lease *lease, const dt_tensor *tensor);

/* Frees the block. Any thread may call it, at any time. */
void dt_lease_end(dt_lease *lease);

/* Completes the loans and leases that have ended, waiting for the GPU if it must. */
dt_status dt_sharing_settle(void);

#endif
