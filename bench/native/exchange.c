/* The floor of the four reshards. Both inputs lie in a shared window, and each rank writes its
 * result straight from them into a buffer that is made beforehand. Nothing is packed or staged. */
#include "native.h"
#include "vector.h"

#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>

enum {
    PAGE = 4096,
    SPINS = 1 << 14
};

/* A rank's part of the window. */
typedef struct {
    atomic_long meetings;
    _Alignas(PAGE) float input[];
} Part;

static Reshard reshard;
static MPI_Win window = MPI_WIN_NULL;
static Part *parts[2];
static long meetings;

static void meet(void) {
    atomic_store_explicit(&parts[rank]->meetings, ++meetings, memory_order_release);
    for (long spins = 0; atomic_load(&parts[1 - rank]->meetings) < meetings; spins++) {
        if (spins > SPINS) {
            sched_yield();
        }
    }
}

static void write_output(bool past_cache) {
    const float *first = parts[0]->input;
    const float *second = parts[1]->input;
    size_t count = reshard.output_count;
    size_t half = reshard.side / 2;
    switch (reshard.kind) {
    case ALL_GATHER:
        copy_floats(reshard.output, first, count / 2, past_cache);
        copy_floats(reshard.output + count / 2, second, count / 2, past_cache);
        break;
    case ALL_REDUCE:
        add_floats(reshard.output, first, second, count, past_cache);
        break;
    case REDUCE_SCATTER:
        add_floats(reshard.output, first + rank * count, second + rank * count, count, past_cache);
        break;
    case ALL_TO_ALL:
        for (size_t row = 0; row < reshard.side; row++) {
            const float *source =
                row < half ? first + row * reshard.side : second + (row - half) * reshard.side;
            copy_floats(reshard.output + row * half, source + rank * half, half, past_cache);
        }
        break;
    }
}

/* The first meeting says that the inputs are ready, and the second that they may change again. */
static void run(int way) {
    meet();
    write_output(way == 1);
    meet();
}

static bool take_result(void) {
    return take_output(&reshard);
}

static void open_window(void) {
    if (window != MPI_WIN_NULL) {
        MPI_Win_free(&window);
    }
    MPI_Aint bytes = (MPI_Aint)(PAGE + sizeof(Part) + reshard.input_count * sizeof(float));
    char *start;
    MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &start, &window);
    for (int owner = 0; owner < 2; owner++) {
        int unit;
        MPI_Win_shared_query(window, owner, &bytes, &unit, &start);
        parts[owner] = (Part *)(start + -(uintptr_t)start % PAGE);
    }
    meetings = 0;
    atomic_store(&parts[rank]->meetings, 0);
    MPI_Barrier(MPI_COMM_WORLD);
}

Work prepare_exchange(const char *name) {
    reshard = parse_reshard(name);
    open_window();
    fill_input(&reshard, parts[rank]->input);
    return (Work){2, run, take_result, 1};
}
