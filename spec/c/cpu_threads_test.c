/* Starting the CPU device, and its pool with more threads than most test machines have cores. */
#include <stdatomic.h>
#include <time.h>

#include "cpu_support.h"
#include "device/cpu/threads.h"

enum {
    THREADS = 5,
    MOST_ITEMS = 300
};

static int visits[MOST_ITEMS];
static atomic_int busy[THREADS];
static atomic_int faults;
static atomic_int helped;

static void pause_for(long microseconds) {
    nanosleep(&(struct timespec){0, microseconds * 1000}, NULL);
}

/* The context is how many threads the pool has promised not to exceed. */
static void visit(const void *context, int thread, int64_t begin, int64_t end) {
    faults += thread >= *(const int *)context || busy[thread]++ != 0;
    helped += thread != 0;
    if (end - begin == 7) {
        pause_for(50); /* lets the others in, even on one core */
    }
    for (int64_t i = begin; i < end; i++) {
        visits[i]++;
    }
    busy[thread]--;
}

static void every_item_is_done_once(void) {
    for (int trial = 0; trial < trials(500); trial++) {
        int count = 1 + random_below(MOST_ITEMS);
        int64_t cost = (int64_t)1 << random_below(20);
        int threads = dt_cpu_threads_for(count, cost);
        memset(visits, 0, sizeof visits);
        dt_cpu_parallel(visit, &threads, count, cost);
        for (int i = 0; i < MOST_ITEMS; i++) {
            CHECK(visits[i] == (i < count), "item %d of %d was done %d times", i, count, visits[i]);
        }
        if (trial % 100 == 0) {
            pause_for(2000); /* the threads fall asleep */
        }
    }
    CHECK(faults == 0, "a thread number was shared or out of range");
    CHECK(helped > 0, "the pool's threads did no work");
    CHECK(dt_cpu_threads_for(1000, 16) == 1, "small work would wake threads");
}

static int polls;
static int64_t done_in_polls;

static void count_items(const void *context, int thread, int64_t begin, int64_t end) {
    (void)context;
    faults += thread != 0;
    done_in_polls += end - begin;
}

/* Runs a kernel that would wake the threads, as filling a frame may. */
static void poll(void) {
    faults += busy[0];
    polls++;
    dt_cpu_parallel(count_items, NULL, 100, 1 << 20);
}

static void polls_come_between_items(void) {
    int threads = THREADS;
    memset(visits, 0, sizeof visits);
    dt_cpu_set_poll(poll);
    for (int i = 0; i < 100; i++) { /* too short for a poll or a thread each */
        dt_cpu_parallel(visit, &threads, 1, 1 << 17);
    }
    CHECK(polls >= 5 && polls < 50, "short kernels polled %d times", polls);
    dt_cpu_parallel(visit, &threads, MOST_ITEMS, 1 << 24);
    for (int i = 1; i < MOST_ITEMS; i++) {
        CHECK(visits[i] == 1, "item %d was done %d times", i, visits[i]);
    }
    CHECK(faults == 0 && done_in_polls == 100LL * polls, "a poll's kernel went wrong");
    dt_cpu_set_poll(NULL);
    polls = 0;
    dt_cpu_parallel(visit, &threads, MOST_ITEMS, 1 << 24);
    CHECK(polls == 0, "polling did not stop");
}

static void idle_threads_sleep(void) {
    pause_for(50000);
    clock_t before = clock();
    pause_for(200000);
    double seconds = (double)(clock() - before) / CLOCKS_PER_SEC;
    CHECK(seconds < 0.02, "idle threads used %g s of 0.2 s", seconds);
}

int main(void) {
    setenv("DTLUA_CPU_ISA", "sse9", 1);
    CHECK(cpu->start(1) == DT_ERROR_ARGUMENT && strstr(dt_last_error(), "sse9"),
          "an unknown instruction set was accepted");
    unsetenv("DTLUA_CPU_ISA");
    SUCCEEDS(cpu->start(THREADS));
    every_item_is_done_once();
    polls_come_between_items();
    idle_threads_sleep();
    return failures > 0;
}
