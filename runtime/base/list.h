/* Growing arrays. A list starts as zeros, and its owner frees `items`. */
#ifndef DT_BASE_LIST_H
#define DT_BASE_LIST_H

#include <stdlib.h>
#include <string.h>

#include "base/status.h"

#define DT_LIST(T)        \
    struct {              \
        T *items;         \
        int64_t count;    \
        int64_t capacity; \
    }

/* `items` is the address of the list's pointer. */
static inline dt_status dt_list_grow(void *items, int64_t *capacity, int64_t needed, size_t size) {
    if (needed <= *capacity) {
        return DT_OK;
    }
    void *memory;
    memcpy((void *)&memory, items, sizeof memory);
    memory = realloc(memory, 2 * (size_t)needed * size);
    if (!memory) {
        return dt_no_memory();
    }
    memcpy(items, (const void *)&memory, sizeof memory);
    *capacity = 2 * needed;
    return DT_OK;
}

/* Both give a status. After a reservation, adding that many more cannot fail. */
#define DT_LIST_RESERVE(list, more)                                                 \
    dt_list_grow((void *)&(list)->items, &(list)->capacity, (list)->count + (more), \
                 sizeof(__typeof__(*(list)->items)))
#define DT_LIST_ADD(list, item)                                                           \
    (DT_LIST_RESERVE(list, 1) == DT_OK ? ((list)->items[(list)->count++] = (item), DT_OK) \
                                       : DT_ERROR_MEMORY)

#endif
