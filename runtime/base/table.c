/* A chained hash table that doubles when it is full. */
#include "base/table.h"

#include <stdlib.h>

static void link_entry(dt_table *table, dt_entry *entry) {
    dt_entry **bucket = &table->buckets[entry->hash & (table->size - 1)];
    entry->next = *bucket;
    *bucket = entry;
}

static dt_status grow(dt_table *table) {
    dt_table old = *table;
    size_t size = old.size ? 2 * old.size : 64;
    dt_entry **buckets = calloc(size, sizeof(dt_entry *));
    if (!buckets) {
        return dt_no_memory();
    }
    table->buckets = buckets;
    table->size = size;
    for (size_t i = 0; i < old.size; i++) {
        while (old.buckets[i]) {
            dt_entry *entry = old.buckets[i];
            old.buckets[i] = entry->next;
            link_entry(table, entry);
        }
    }
    free(old.buckets);
    return DT_OK;
}

dt_status dt_table_insert(dt_table *table, dt_entry *entry) {
    if (table->count == table->size) {
        DT_TRY(grow(table));
    }
    link_entry(table, entry);
    table->count++;
    return DT_OK;
}

void dt_table_sweep(dt_table *table, bool (*discard)(dt_entry *entry)) {
    for (size_t i = 0; i < table->size; i++) {
        dt_entry **link = &table->buckets[i];
        while (*link) {
            dt_entry *next = (*link)->next;
            if (discard(*link)) {
                *link = next;
                table->count--;
            } else {
                link = &(*link)->next;
            }
        }
    }
}

static bool discard(dt_entry *entry) {
    free(entry);
    return true;
}

void dt_table_destroy(dt_table *table) {
    dt_table_sweep(table, discard);
    free((void *)table->buckets);
    *table = (dt_table){0};
}
