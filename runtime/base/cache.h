/* The memory of the tables that only save work: specs, plans, decisions and the layouts of
 * reshapes. They refer to each other, so they share one budget and are swept together. */
#ifndef DT_BASE_CACHE_H
#define DT_BASE_CACHE_H

#include <stdbool.h>
#include <stddef.h>

#define DT_CACHE_BUDGET ((size_t)16 << 20)

/* Whoever adds or frees an entry counts its bytes, with all that it owns. */
typedef struct dt_cache_usage {
    size_t bytes;
    size_t in_use; /* what the latest sweep had to keep */
} dt_cache_usage;

extern dt_cache_usage dt_caches;

/* A sweep visits the entries in use too, so it waits until as much again has been added. */
static inline bool dt_caches_are_full(void) {
    return dt_caches.bytes > 2 * dt_caches.in_use + DT_CACHE_BUDGET;
}

#endif
