/* The pool of threads that share large work.
 *
 * The caller opens a job and works on it too. It waits only for items that a thread has claimed, so
 * one that is asleep or has no core delays nothing.
 *
 * A job of decoding takes a few microseconds, and a cache line up to a quarter of one to pass
 * between cores. So a job is one line, and what is done of it another. */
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
    MOST_THREADS = 64,   /* OpenBLAS is commonly built with buffers for this many callers */
    POLL_WORK = 2 << 20, /* between two polls: a few tenths of a millisecond */
    MOST_POLLS = 64,     /* after one long item */
    LONGEST_STREAM = 8 << 20,
    YIELD_AFTER = 20000, /* nanoseconds of waiting; sooner, a yield would delay the next job */
    SLEEP_AFTER = 200000 /* bridges the gaps between a model's kernels */
};

/* Items are numbered on from job to job. So `next` never repeats, and a thread that moves it on
 * from below the `end` that it read knows that all else it read is of that same job. */
static struct {
    _Alignas(64) _Atomic int64_t next;
    _Atomic int64_t end; /* raising it opens a job */
    _Atomic int64_t smallest_share;
    _Atomic int64_t threads;
    int64_t first;
    dt_cpu_task *task;
    const void *context;
    _Alignas(64) _Atomic int64_t helped; /* items that the other threads have done, in all jobs */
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

typedef struct spinner {
    unsigned spins;
    int64_t start;
} spinner;

/* Waits for a moment. Gives true if the wait has become long enough to sleep. */
static bool spin(spinner *s) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    if (++s->spins % 64 != 0) {
        return false;
    }
    int64_t now = nanoseconds();
    s->start = s->start ? s->start : now;
    if (now - s->start > YIELD_AFTER) {
        sched_yield();
    }
    return now - s->start > SLEEP_AFTER;
}

/* Shares start long, which suits streaming, and shrink so that the threads finish together. */
static int64_t share_of(int64_t left) {
    return dt_min(dt_max(left / (2 * job.threads), job.smallest_share), left);
}

/* Claims a share of the job that has this end. Gives its size, which is 0 if none is left. */
static int64_t claim(int thread, int64_t end, int64_t *begin) {
    for (*begin = job.next; *begin < end && thread < job.threads;) {
        int64_t share = share_of(end - *begin);
        if (atomic_compare_exchange_weak(&job.next, begin, *begin + share)) {
            *begin -= job.first;
            return share;
        }
    }
    return 0;
}

static void wait_for_job(int64_t last_end) {
    for (spinner s = {0}; job.end == last_end;) {
        if (spin(&s)) {
            pthread_mutex_lock(&lock);
            sleepers++;
            while (job.end == last_end) {
                pthread_cond_wait(&new_job, &lock);
            }
            sleepers--;
            pthread_mutex_unlock(&lock);
        }
    }
}

static void *serve(void *workspace) {
    int thread = (int)(((char *)workspace - workspaces) / DT_WORKSPACE_BYTES);
    for (int64_t end = 0;;) {
        wait_for_job(end);
        end = job.end;
        int64_t done = 0;
        for (int64_t begin, share; (share = claim(thread, end, &begin)) > 0; done += share) {
            job.task(job.context, thread, begin, begin + share);
        }
        if (done > 0) {
            job.helped += done;
        }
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

int64_t dt_cpu_count_streams(int64_t count, int64_t cost) {
    int64_t threads = dt_cpu_threads_for(count, cost);
    return threads * dt_max(dt_ceil_div(count * cost, threads * LONGEST_STREAM), 1);
}

/* Gives the size of the first share, which the caller has then claimed. */
static int64_t open_job(dt_cpu_task *task, const void *context, int64_t count, int64_t cost) {
    job.task = task;
    job.context = context;
    job.first = job.end;
    atomic_store_explicit(&job.threads, dt_cpu_threads_for(count, cost), memory_order_relaxed);
    atomic_store_explicit(&job.smallest_share, dt_ceil_div(DT_PARALLEL_WORK / 8, cost),
                          memory_order_relaxed);
    int64_t share = share_of(count);
    atomic_store_explicit(&job.next, job.first + share, memory_order_relaxed);
    job.end = job.first + count;
    if (sleepers > 0) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&new_job);
        pthread_mutex_unlock(&lock);
    }
    return share;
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
    int64_t awaited = job.helped + count;
    int64_t share = open_job(task, context, count, cost);
    for (int64_t begin = 0; share > 0; share = claim(0, job.end, &begin)) {
        run_and_poll(task, context, begin, begin + share, cost);
        awaited -= share;
    }
    for (spinner s = {0}; job.helped != awaited;) {
        spin(&s);
    }
}
