/* Random blocks get the places that a search through a map of bytes gives them. */
#include "ir/first_fit.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BLOCKS = 200,
    LARGEST = 20
};

static char taken[BLOCKS * LARGEST * LARGEST];

static size_t lowest_free(size_t bytes) {
    size_t start = 0;
    while (memchr(taken + start, 1, bytes)) {
        start++;
    }
    return start;
}

int main(void) {
    static dt_placed_block blocks[BLOCKS];
    static bool alive[BLOCKS];
    dt_placed_block *root = NULL;
    unsigned seed = 1;
    for (int turn = 0; turn < 20000; turn++) {
        int i = rand_r(&seed) % BLOCKS;
        dt_placed_block *block = &blocks[i];
        if (alive[i]) {
            dt_first_fit_remove(&root, block);
        } else {
            size_t bytes = 1 + (size_t)rand_r(&seed) % LARGEST;
            dt_first_fit_add(&root, block, bytes);
            if (block->start != lowest_free(bytes) || block->end != block->start + bytes) {
                printf("turn %d: %zu bytes went to %zu, not %zu\n", turn, bytes, block->start,
                       lowest_free(bytes));
                return 1;
            }
        }
        alive[i] = !alive[i];
        memset(taken + block->start, alive[i], block->end - block->start);
    }
    return 0;
}
