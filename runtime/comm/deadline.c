/* The thread that ends the job when one call of the device's libraries outlasts the timeout. */
#include "comm/deadline.h"

#include <math.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/settings.h"
#include "base/thread.h"
#include "comm/postmortem.h"
#include "comm/watchdog/watchdog.h"

static const double TICK_SECONDS = 0.1;

static const dt_collective_backend *watched;

/* The main thread is blocked, so this one speaks for the rank. */
static _Noreturn void end_job(void) {
    dt_text call = {""};
    watched->find_open_call(&call);
    dt_set_error("rank %d was blocked inside CUDA for %g s, in %s\nEither another rank is slow and "
                 "--timeout "
                 "must be raised, or it cannot be reached; NCCL_DEBUG=WARN tells more.",
                 dt_world.rank, dt_config.timeout, call.chars);
    dt_watchdog_explain(DT_ERROR_TIMEOUT, "", "");
    if (!dt_watchdog_claim_last_word()) {
        sleep(10); /* another rank is ending the job */
    }
    dprintf(STDERR_FILENO, "dtlua: %s\n", dt_last_error());
    dt_postmortem_run();
    _exit(1); /* exit handlers would call the device */
}

/* Time for which the process was stopped, as by Ctrl-Z, hardly counts. */
static void *watch(void *unused) {
    (void)unused;
    uint64_t previous = 0;
    double blocked = 0;
    while (blocked <= dt_config.timeout) {
        double before = dt_seconds();
        nanosleep(&(struct timespec){.tv_nsec = (long)(TICK_SECONDS * 1e9)}, NULL);
        uint64_t call = watched->find_open_call(NULL);
        bool is_same = call != 0 && call == previous && !dt_watchdog_any_rank_downloads();
        blocked = is_same ? blocked + fmin(dt_seconds() - before, 5 * TICK_SECONDS) : 0;
        previous = call;
    }
    end_job();
}

dt_status dt_deadline_start(const dt_collective_backend *backend) {
    static bool started;
    if (!started) {
        pthread_t thread;
        watched = backend;
        DT_TRY(dt_thread_start(watch, &thread));
        pthread_detach(thread);
        started = true;
    }
    return DT_OK;
}
