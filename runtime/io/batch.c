/* The order of an epoch: a keyed permutation that is computed for one place at a time.
 *
 * A Feistel network permutes the numbers of 2h bits, whatever its round function. Applying it again
 * until the result is below the number of samples permutes just those, in under four tries on
 * average. Saved positions refer to this order, so it must never change. */
#include "io/batch.h"

enum {
    ROUNDS = 8,
    MIN_HALF_BITS = 4 /* narrower networks favour some orders */
};

/* A step of the SplitMix64 generator. */
static uint64_t scramble(uint64_t word) {
    word += 0x9e3779b97f4a7c15U;
    word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9U;
    word = (word ^ (word >> 27)) * 0x94d049bb133111ebU;
    return word ^ (word >> 31);
}

static uint64_t permute(uint64_t number, int half_bits, uint64_t key) {
    uint64_t mask = (UINT64_C(1) << half_bits) - 1;
    uint64_t high = number >> half_bits;
    uint64_t low = number & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
        uint64_t mixed = high ^ (scramble(key ^ (round << 32 | low)) & mask);
        high = low;
        low = mixed;
    }
    return high << half_bits | low;
}

int64_t dt_batch_sample(const dt_batch *batch, int64_t row) {
    if (!batch->shuffle) {
        return batch->first + row;
    }
    int half_bits = MIN_HALF_BITS;
    while ((batch->samples - 1) >> half_bits >> half_bits > 0) {
        half_bits++;
    }
    uint64_t key = scramble(scramble((uint64_t)batch->seed) + (uint64_t)batch->epoch);
    uint64_t number = (uint64_t)(batch->first + row);
    do {
        number = permute(number, half_bits, key);
    } while (number >= (uint64_t)batch->samples);
    return (int64_t)number;
}
