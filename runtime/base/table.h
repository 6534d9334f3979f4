/* A hash table of records that start with a dt_entry. It interns values and caches decisions. */
#ifndef DT_BASE_TABLE_H
#define DT_BASE_TABLE_H

#include <stdbool.h>

#include "base/status.h"

typedef struct dt_entry {
    struct dt_entry *next;
    uint64_t hash;
} dt_entry;

/* All zeros is an empty table. */
typedef struct dt_table {
    dt_entry **buckets;
    size_t size; /* a power of two */
    size_t count;
} dt_table;

/* The chain that holds every entry with this hash, among others. */
static inline dt_entry *dt_table_chain(const dt_table *table, uint64_t hash) {
    return table->size ? table->buckets[hash & (table->size - 1)] : NULL;
}

dt_status dt_table_insert(dt_table *table, dt_entry *entry);

/* Removes the entries for which `discard` returns true. It may free them. */
void dt_table_sweep(dt_table *table, bool (*discard)(dt_entry *entry));

/* Frees the table, and its entries, each of which is a block from malloc. */
void dt_table_destroy(dt_table *table);

#endif
