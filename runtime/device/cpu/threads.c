/* The pool of threads that share large work.
 *
 * The caller opens a job and works on it too. It waits only for threads that have joined, so one
 * that is asleep or has no core delays nothing. */
#include "device/cpu/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <time.h>

#include "base/numbers.h"

enum {
    MOST_THREADS = 64,        /* OpenBLAS is commonly built with buffers for this many callers */
    POLL_WORK = 2 << 20,      /* between two polls: a few tenths of a millisecond */
    MOST_POLLS = 64,          /* after one long item */
    SPIN_NANOSECONDS = 200000 /* bridges the gaps between a model's kernels; then threads sleep */
};

static struct {
    dt_cpu_task *task;
    const void *context;
    int64_t count;
    int64_t cost;
    int64_t smallest_share;
    int threads;
    _Alignas(64) _Atomic int64_t next;
    _Alignas(64) atomic_int joined;
    atomic_bool open;
    _Alignas(64) atomic_uint generation;
} job;

static int thread_count = 1;
static char *workspaces;
static atomic_int sleepers;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t new_job = PTHREAD_COND_INITIALIZER;

/* Only the calling thread uses these. */
static struct {
    dt_cpu_poll *poll;
    int64_t work; /* since the last poll, so that a run of short kernels polls too */
    bool running;
} polling;

dt_cpu_poll *dt_cpu_set_poll(dt_cpu_poll *poll) {
    dt_cpu_poll *previous = polling.poll;
    polling.poll = poll;
    return previous;
}

/* One poll moves only a few frames, so long work is followed by as many as its time is worth. */
void dt_cpu_report_work(int thread, int64_t work) {
    if (thread != 0 || !polling.poll || polling.running) {
        return;
    }
    polling.work = dt_min(polling.work + work, (int64_t)MOST_POLLS * POLL_WORK);
    polling.running = true;
    for (; polling.work >= POLL_WORK && polling.poll; polling.work -= POLL_WORK) {
        polling.poll();
    }
    polling.running = false;
}

/* Does a range on the calling thread, in parts with polls between them. */
static void run_and_poll(dt_cpu_task *task, const void *context, int64_t begin, int64_t end,
                         int64_t cost) {
    cost = dt_min(dt_max(cost, 1), (int64_t)MOST_POLLS * POLL_WORK);
    while (begin < end && polling.poll) {
        int64_t items = dt_min(dt_ceil_div(POLL_WORK, cost), end - begin);
        task(context, 0, begin, begin + items);
        begin += items;
        dt_cpu_report_work(0, items * cost);
    }
    if (begin < end) {
        task(context, 0, begin, end);
    }
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(unsigned spins) {
    if (spins % 64 == 0) {
        sched_yield();
    }
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

/* Shares start long, which suits streaming, and shrink so that the threads finish together. */
static void work(int thread) {
    int64_t begin = atomic_load(&job.next);
    while (begin < job.count) {
        int64_t share =
            dt_max((job.count - begin) / (2 * (int64_t)job.threads), job.smallest_share);
        int64_t end = dt_min(begin + share, job.count);
        if (!atomic_compare_exchange_weak(&job.next, &begin, end)) {
            continue;
        }
        if (thread == 0) {
            run_and_poll(job.task, job.context, begin, end, job.cost);
        } else {
            job.task(job.context, thread, begin, end);
        }
        begin = atomic_load(&job.next);
    }
}

static void wait_for_job(unsigned seen) {
    int64_t deadline = nanoseconds() + SPIN_NANOSECONDS;
    for (unsigned spins = 1; atomic_load(&job.generation) == seen; spins++) {
        relax(spins);
        if (spins % 64 == 0 && nanoseconds() > deadline) {
            pthread_mutex_lock(&lock);
            sleepers++;
            while (atomic_load(&job.generation) == seen) {
                pthread_cond_wait(&new_job, &lock);
            }
            sleepers--;
            pthread_mutex_unlock(&lock);
        }
    }
}

static void *serve(void *workspace) {
    int thread = (int)(((char *)workspace - workspaces) / DT_WORKSPACE_BYTES);
    for (unsigned seen = 0;;) {
        wait_for_job(seen);
        seen = atomic_load(&job.generation);
        /* Join first and look second: the caller closes first and counts second. */
        job.joined++;
        if (atomic_load(&job.open) && thread < job.threads) {
            work(thread);
        }
        job.joined--;
    }
    return NULL;
}

dt_status dt_cpu_start_threads(int count) {
    if (workspaces) {
        return DT_OK;
    }
    count = (int)dt_min(dt_max(count, 1), MOST_THREADS);
    void *memory = mmap(NULL, (size_t)count * DT_WORKSPACE_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) {
        return dt_no_memory();
    }
    workspaces = memory;

    /* Signals belong to the caller's thread. If the system refuses a thread, we go without it. */
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    while (thread_count < count &&
           pthread_create(&thread, NULL, serve, dt_cpu_workspace(thread_count)) == 0) {
        pthread_detach(thread);
        thread_count++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return DT_OK;
}

char *dt_cpu_workspace(int thread) {
    return workspaces + (size_t)thread * DT_WORKSPACE_BYTES;
}

int dt_cpu_threads_for(int64_t count, int64_t cost) {
    double worthwhile = (double)count * (double)cost * (2.0 / DT_PARALLEL_WORK);
    int threads = worthwhile < thread_count ? (int)worthwhile : thread_count;
    return (int)dt_max(dt_min(threads, count), 1);
}

void dt_cpu_parallel(dt_cpu_task *task, const void *context, int64_t count, int64_t cost) {
    int threads = dt_cpu_threads_for(count, cost);
    if (polling.running || (threads == 1 && !polling.poll)) {
        task(context, 0, 0, count);
        return;
    }
    if (threads == 1) {
        run_and_poll(task, context, 0, count, cost);
        return;
    }
    job.task = task;
    job.context = context;
    job.count = count;
    job.cost = cost;
    job.smallest_share = dt_ceil_div(DT_PARALLEL_WORK / 8, cost);
    job.threads = threads;
    atomic_store(&job.next, 0);
    atomic_store(&job.open, true);
    job.generation++;
    if (atomic_load(&sleepers) > 0) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&new_job);
        pthread_mutex_unlock(&lock);
    }
    work(0);
    atomic_store(&job.open, false);
    for (unsigned spins = 1; atomic_load(&job.joined) > 0; spins++) {
        relax(spins);
    }
}
