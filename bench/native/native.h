/* What the works of the benchmark's C program share. */
#ifndef BENCH_NATIVE_H
#define BENCH_NATIVE_H

#include <stdbool.h>
#include <stddef.h>

/* A work that is ready to time. It may know several ways to its result; the fastest is reported. */
typedef struct {
    int ways;
    void (*run)(int way);
    bool (*take_result)(void); /* whether the result is right; clears it for the next way */
    double scale;              /* of the time that is reported to that of a run */
} Work;

typedef enum {
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    ALL_TO_ALL
} Kind;

/* A square of float32 on 2 ranks, with this rank's piece before and after. */
typedef struct {
    Kind kind;
    size_t side;
    size_t input_count;
    size_t output_count;
    float *output;
} Reshard;

extern int rank;
extern int ranks;

_Noreturn void fail(const char *work, const char *problem);

/* Zeroed memory, in huge pages if there are any. It lasts until the work ends. */
float *allocate(size_t count);

/* Reads a name such as "all-gather:512". */
Reshard parse_reshard(const char *name);
void fill_input(const Reshard *reshard, float *input);
bool take_output(const Reshard *reshard);

Work prepare_mpi(const char *name);
Work prepare_exchange(const char *name);
Work prepare_copy(const char *name);
Work prepare_read(const char *name);
Work prepare_products(const char *name);

#endif
