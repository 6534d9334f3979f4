/* Recycles small records of one size, which ops make and drop too often for malloc. */
#ifndef DT_BASE_POOL_H
#define DT_BASE_POOL_H

#include <stdlib.h>

#ifdef __SANITIZE_ADDRESS__
enum {
    DT_POOL_BYTES = 0
}; /* so that a use after free is seen */
#else
enum {
    DT_POOL_BYTES = 16 << 20
};
#endif

typedef struct dt_pool {
    void **first;
    int count;
    int limit; /* how many of its records make DT_POOL_BYTES */
} dt_pool;

static inline void *dt_pool_take(dt_pool *pool, size_t bytes) {
    void **record = pool->first;
    if (!record) {
        pool->limit = (int)(DT_POOL_BYTES / bytes);
        return malloc(bytes);
    }
    pool->first = *record;
    pool->count--;
    return record;
}

static inline void dt_pool_give(dt_pool *pool, void *record) {
    if (pool->count >= pool->limit) {
        free(record);
        return;
    }
    *(void **)record = pool->first;
    pool->first = record;
    pool->count++;
}

#endif
