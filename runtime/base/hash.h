/* Hashes that are the same in every process, so that ranks can compare them. */
#ifndef DT_BASE_HASH_H
#define DT_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

uint64_t dt_hash(const void *data, size_t bytes, uint64_t seed);

/* Folds one more word into a hash. The order of the words matters. */
static inline uint64_t dt_mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ (hash >> 29)) * 0x9e3779b97f4a7c15U + word;
    return (hash ^ (hash >> 32)) * 0xd6e8feb86659fd93U;
}

#endif
