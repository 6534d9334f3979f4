/* The pool of threads that share large work. */
#ifndef DT_DEVICE_CPU_THREADS_H
#define DT_DEVICE_CPU_THREADS_H

#include "base/status.h"

enum {
    /* Work is counted in bytes of memory traffic, or whatever takes as long. Less than this is
     * not worth waking a thread for. */
    DT_PARALLEL_WORK = 512 * 1024,
    DT_COLD_BYTE = 3, /* the work in a byte that no cache holds, as of a weight in decoding */
    DT_WORKSPACE_BYTES = 8 << 20
};

/* Does items [begin, end). It must not fail, allocate or start other tasks, and its results must
 * not depend on where the range was cut. No two running tasks have the same `thread`. */
typedef void dt_cpu_task(const void *context, int thread, int64_t begin, int64_t end);

dt_status dt_cpu_start_threads(int count);

/* Returns once the task has covered [0, count). `cost` is the work in one item. */
void dt_cpu_parallel(dt_cpu_task *task, const void *context, int64_t count, int64_t cost);

/* Has dt_cpu_parallel call `poll` between items, on the calling thread and a few times in a
 * millisecond if the items are that short. That is how transfers advance during a kernel. `poll`
 * may run kernels itself, which then stay on its thread. NULL stops it. Gives the previous one. */
typedef void dt_cpu_poll(void);
dt_cpu_poll *dt_cpu_set_poll(dt_cpu_poll *poll);

/* A task whose items are long calls this as it goes, so that polls come within them too. Its
 * workspace may be overwritten. */
void dt_cpu_report_work(int thread, int64_t work);

/* How many threads dt_cpu_parallel would use; a task's `thread` is below that. */
int dt_cpu_threads_for(int64_t count, int64_t cost);

/* Into how many equal parts to cut work that reads long streams: one for each thread, unless it has
 * megabytes. Finer parts then cost nothing, and even out the threads' speeds. */
int64_t dt_cpu_count_streams(int64_t count, int64_t cost);

/* DT_WORKSPACE_BYTES that belong to a thread, and cost nothing until they are touched.
 * What a task leaves there does not last until its next range. */
char *dt_cpu_workspace(int thread);

#endif
