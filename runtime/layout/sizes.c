/* Interning lists of sizes. */
#include "layout/sizes.h"

#include "base/cache.h"
#include "base/hash.h"
#include "base/list.h"

static dt_table lists;
static DT_LIST(dt_size_list *) by_id; /* from the id 1 on */
static int64_t first_free;            /* no slot of by_id before it is free */

static size_t bytes_of(int32_t count) {
    return sizeof(dt_size_list) + ((size_t)count + 1) * sizeof(int64_t);
}

static bool is_list_of(const dt_size_list *list, int32_t count, const int64_t *sizes,
                       int64_t block) {
    bool same = list->count == count && list->block == block;
    for (int32_t i = 0; same && i < count; i++) {
        same = list->starts[i + 1] - list->starts[i] == sizes[i];
    }
    return same;
}

static dt_status add(uint64_t hash, int32_t count, const int64_t *sizes, int64_t block,
                     dt_sizes *result) {
    while (first_free < by_id.count && by_id.items[first_free]) {
        first_free++;
    }
    DT_TRY(first_free < by_id.count ? DT_OK : DT_LIST_ADD(&by_id, NULL));
    dt_size_list *list = malloc(bytes_of(count));
    if (!list) {
        return dt_no_memory();
    }
    *list = (dt_size_list){
        .entry.hash = hash, .id = (dt_sizes)first_free + 1, .count = count, .block = block};
    list->starts[0] = 0;
    for (int32_t i = 0; i < count; i++) {
        list->starts[i + 1] = list->starts[i] + sizes[i];
    }
    if (dt_table_insert(&lists, &list->entry) != DT_OK) {
        free(list);
        return DT_ERROR_MEMORY;
    }
    dt_caches.bytes += bytes_of(count);
    by_id.items[first_free] = list;
    *result = list->id;
    return DT_OK;
}

dt_status dt_sizes_intern(int32_t count, const int64_t *sizes, int64_t block, dt_sizes *result) {
    uint64_t hash = dt_mix((uint64_t)count, (uint64_t)block);
    for (int32_t i = 0; i < count; i++) {
        hash = dt_mix(hash, (uint64_t)sizes[i]);
    }
    hash ^= hash >> 32;
    for (dt_entry *entry = dt_table_chain(&lists, hash); entry; entry = entry->next) {
        const dt_size_list *known = (const dt_size_list *)entry;
        if (entry->hash == hash && is_list_of(known, count, sizes, block)) {
            *result = known->id;
            return DT_OK;
        }
    }
    return add(hash, count, sizes, block, result);
}

dt_size_list *dt_sizes_of(dt_sizes id) {
    return id > 0 && id <= by_id.count ? by_id.items[id - 1] : NULL;
}

static bool discard(dt_entry *entry) {
    dt_size_list *list = (dt_size_list *)entry;
    if (list->references > 0 || list->handed_out > 0) {
        return false;
    }
    by_id.items[list->id - 1] = NULL;
    dt_caches.bytes -= bytes_of(list->count);
    free(list);
    return true;
}

void dt_sizes_sweep(void) {
    dt_table_sweep(&lists, discard);
    first_free = 0;
}
