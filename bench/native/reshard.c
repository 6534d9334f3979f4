/* The operands and the expected results of the four reshards, as in dtlua_reshards.lua. */
#include "native.h"

#include <stdio.h>
#include <string.h>

static const char *const NAMES[] = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all"};

static bool is_sum(Kind kind) {
    return kind == ALL_REDUCE || kind == REDUCE_SCATTER;
}

Reshard parse_reshard(const char *name) {
    char word[32];
    size_t side;
    if (ranks != 2 || sscanf(name, "%31[^:]:%zu", word, &side) != 2 || side % 32 != 0) {
        fail(name, "needs 2 ranks, and a side that is a multiple of 32");
    }
    for (Kind kind = ALL_GATHER; kind <= ALL_TO_ALL; kind++) {
        if (strcmp(word, NAMES[kind]) == 0) {
            size_t whole = side * side;
            size_t input_count = is_sum(kind) ? whole : whole / 2;
            size_t output_count = kind == ALL_GATHER || kind == ALL_REDUCE ? whole : whole / 2;
            return (Reshard){kind, side, input_count, output_count, allocate(output_count)};
        }
    }
    fail(name, "is not a known work");
}

/* The whole tensor counts from 0. */
void fill_input(const Reshard *reshard, float *input) {
    for (size_t i = 0; i < reshard->input_count; i++) {
        if (is_sum(reshard->kind)) {
            input[i] = rank == 0 ? (float)i - 3 : 3;
        } else {
            input[i] = (float)(rank * reshard->input_count + i);
        }
    }
}

static size_t place_in_whole(const Reshard *reshard, size_t index) {
    size_t half = reshard->side / 2;
    if (reshard->kind == ALL_TO_ALL) {
        return index / half * reshard->side + rank * half + index % half;
    }
    return reshard->kind == REDUCE_SCATTER ? rank * reshard->output_count + index : index;
}

bool take_output(const Reshard *reshard) {
    bool right = true;
    for (size_t i = 0; i < reshard->output_count; i++) {
        right &= reshard->output[i] == (float)place_in_whole(reshard, i);
        reshard->output[i] = -1;
    }
    return right;
}
