/* Times what one rank does to plan moves in a job of any size, for growth.lua. Planning is pure, so
 * this is one process. It prints the seconds and the bytes that the plans hold.
 *
 *     bench-growth-plans RANKS */
#include <malloc.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "reshard/plan.h"

enum {
    ROUNDS = 20,
    RANK = 1,
    INNER = 8 /* ranks on the second axis of the 2-D mesh */
};

static void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "bench-growth-plans: %s\n", what);
        exit(1);
    }
}

static void check(dt_status status) {
    require(status == DT_OK, dt_last_error());
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd);
}

/* Plans the move of a matrix of bytes, in which this rank must receive `expected` of them. */
static void plan_move(const dt_mesh *mesh, int64_t rows, int64_t columns, const dt_placement *from,
                      const dt_placement *to, int64_t expected) {
    const int64_t shape[] = {rows, columns};
    const dt_spec *source;
    const dt_spec *goal;
    dt_plan *plan;
    check(dt_spec_create(mesh, from, DT_DEVICE_CPU, DT_UINT8, 2, shape, &source));
    check(dt_spec_create(mesh, to, DT_DEVICE_CPU, DT_UINT8, 2, shape, &goal));
    check(dt_plan_for(source, goal, RANK, &plan));
    check(dt_plan_find_collectives(plan));
    int64_t received = 0;
    for (int i = 0; i < plan->step_count; i++) {
        received += plan->steps[i].bytes_received;
    }
    require(received == expected, "a plan receives the wrong number of bytes");
}

/* Each round has meshes of its own, so it finds nothing in a cache. */
static void plan_all(int32_t ranks, int round) {
    char name[16];
    snprintf(name, sizeof name, "round%d", round);
    const char *names[] = {name, "inner"};
    dt_job job = {RANK, ranks};
    const dt_mesh *line;
    const dt_mesh *grid;
    check(dt_mesh_intern(job, 1, (int32_t[]){-1}, NULL, 0, names, DT_DEVICE_CPU, &line));
    check(dt_mesh_intern(job, 2, (int32_t[]){-1, INNER}, NULL, 0, names, DT_DEVICE_CPU, &grid));

    dt_placement rows = dt_cut(0, 1);
    dt_placement columns = dt_cut(1, 1);
    dt_placement terms = dt_partial(DT_SUM);
    dt_placement whole = dt_replicate();
    int64_t n = ranks;
    plan_move(line, n, n, &rows, &whole, (n - 1) * n);
    plan_move(line, n, n, &terms, &whole, 2 * (n - 1) * n);
    plan_move(line, n, n, &terms, &rows, (n - 1) * n);
    plan_move(line, n, n, &rows, &columns, n - 1);
    plan_move(line, n + 1, n + 1, &rows, &columns, 2 * (n - 1)); /* half the ranks hold nothing */
    plan_move(grid, n, n, (dt_placement[]){rows, terms}, (dt_placement[]){columns, rows},
              INNER * n); /* the other terms of one row, and then its whole piece */
}

int main(int argc, char **argv) {
    long ranks = argc == 2 ? strtol(argv[1], NULL, 10) : 0;
    require(ranks > 0 && ranks <= 1 << 20 && ranks % (long)(INNER * INNER) == 0,
            "give the number of ranks, a multiple of 64");
    double least = INFINITY;
    double bytes = 0;
    for (int round = 0; round < ROUNDS; round++) {
        double before = heap_bytes();
        double start = now();
        plan_all((int32_t)ranks, round);
        least = fmin(least, now() - start);
        bytes = heap_bytes() - before;
        dt_plans_sweep();
    }
    printf("result %.9g %.0f\n", least, bytes);
    return 0;
}
