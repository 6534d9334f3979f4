/* Finding the ranks that do some work together, when each knows only its own neighbours. */
#include <stdlib.h>

#include "base/numbers.h"
#include "comm/comm.h"

static dt_status mesh_of(const char *marks, const dt_mesh **mesh) {
    int32_t *ranks = malloc((size_t)dt_world.size * sizeof *ranks);
    if (!ranks) {
        return dt_no_memory();
    }
    int32_t size = 0;
    for (int32_t rank = 0; rank < dt_world.size; rank++) {
        if (marks[rank]) {
            ranks[size++] = rank;
        }
    }
    *mesh = NULL;
    dt_status status =
        size > 1 ? dt_mesh_intern(dt_world, 1, &size, ranks, size, NULL, DT_DEVICE_CPU, mesh)
                 : DT_OK;
    free(ranks);
    return status;
}

/* A breadth-first search, in which a rank swaps lists of neighbours with each rank that it finds.
 * Two ranks find each other in the same round, and pairs meet in ascending order, so none waits for
 * ever. `rounds` gets, for each rank found, one more than its distance. */
static dt_status search(const char *what, const char *neighbours, int *rounds, char *pair) {
    size_t size = (size_t)dt_world.size;
    for (size_t rank = 0; rank < size; rank++) {
        rounds[rank] = (int)rank == dt_world.rank ? 1 : 2 * neighbours[rank];
    }
    bool found = true;
    for (int round = 2; found; round++) {
        found = false;
        for (int32_t peer = 0; peer < dt_world.size; peer++) {
            if (rounds[peer] != round) {
                continue;
            }
            const dt_mesh *two;
            int32_t ranks[] = {(int32_t)dt_min(peer, dt_world.rank),
                               (int32_t)dt_max(peer, dt_world.rank)};
            DT_TRY(
                dt_mesh_intern(dt_world, 1, (int32_t[]){2}, ranks, 2, NULL, DT_DEVICE_CPU, &two));
            DT_TRY(dt_comm_all_gather(two, what, neighbours, size, pair));
            const char *theirs = pair + (peer > dt_world.rank ? size : 0);
            for (size_t rank = 0; rank < size; rank++) {
                rounds[rank] = rounds[rank] || !theirs[rank] ? rounds[rank] : round + 1;
            }
            found = true;
        }
    }
    return DT_OK;
}

dt_status dt_comm_find_group(const char *what, const char *neighbours, bool complete,
                             const dt_mesh **group) {
    if (complete) {
        return mesh_of(neighbours, group);
    }
    size_t size = (size_t)dt_world.size;
    char *marks = calloc(2, size);
    int *rounds = calloc(size, sizeof *rounds);
    dt_status status = marks && rounds ? search(what, neighbours, rounds, marks) : dt_no_memory();
    for (size_t rank = 0; status == DT_OK && rank < size; rank++) {
        marks[rank] = (char)(rounds[rank] != 0);
    }
    status = status == DT_OK ? mesh_of(marks, group) : status;
    free(marks);
    free(rounds);
    return status;
}
