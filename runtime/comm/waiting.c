/* Waiting for other ranks: cheaply at first, then telling the coordinator, and never for ever. */
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "base/context.h"
#include "base/settings.h"
#include "comm/comm.h"
#include "comm/leaders.h"
#include "comm/link.h"
#include "comm/progress.h"
#include "comm/watchdog/watchdog.h"
#include "device/cpu/threads.h"

static const double REPORT_AFTER = 0.1; /* seconds */

static volatile sig_atomic_t interrupted;
static int64_t wait_count;

void dt_interrupt(void) {
    interrupted = 1;
}

typedef struct wait_state {
    int spins;
    dt_stage reported;
    double latest;
    double waited;
    double excused;    /* the part of that until a download ended */
    double idle_since; /* for the observer */
} wait_state;

/* Yields the core, and later sleeps for 1% of the wait so far. Time for which the process was
 * stopped, as by Ctrl-Z, hardly counts. */
static void pause_for_others(wait_state *wait) {
    if (wait->waited < 0.01) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = (long)(1e7 * fmin(wait->waited, 0.5))}, NULL);
    }
    double now = dt_seconds();
    wait->waited += wait->latest > 0 ? fmin(now - wait->latest, 0.25) : 0;
    wait->latest = now;
    wait->excused = dt_watchdog_any_rank_downloads() ? wait->waited : wait->excused;
}

static bool has_expired(const wait_state *wait) {
    return wait->waited - wait->excused > dt_config.timeout && !dt_context.unlimited_waits;
}

/* ---- Exchanges ---- */

/* The error that is set here stands only if the coordinator does not answer. */
static dt_status time_out(const dt_exchange *exchange) {
    const dt_report *report = dt_exchange_report(exchange, DT_STAGE_EXPIRED);
    dt_watchdog_report(report);
    dt_text late = {""};
    int count = 0;
    for (const dt_peer_progress *peer = report->peers; peer < report->peers + report->peer_count;
         peer++) {
        if (peer->needed) {
            dt_text_add(&late, "%s%d", count++ ? ", " : "", (int)peer->rank);
        }
    }
    return dt_watchdog_await_diagnosis(
        dt_fail(DT_ERROR_TIMEOUT, "rank %d waited %g s for rank%s %s in: %s", dt_world.rank,
                dt_config.timeout, count == 1 ? "" : "s", late.chars, report->text));
}

/* Spins while the answer may be microseconds away. */
static dt_status idle(const dt_exchange *exchange, wait_state *wait) {
    enum {
        SPINS = 500
    };
    if (interrupted) {
        interrupted = 0;
        return dt_fail(DT_ERROR_INTERRUPTED, "interrupted in: %s", exchange->signature.text);
    }
    if (!dt_setup.oversubscribed && wait->spins < SPINS) {
        wait->spins++;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        return DT_OK;
    }
    if (has_expired(wait)) {
        return time_out(exchange);
    }
    bool slow = wait->waited - wait->excused > dt_config.warn_after && !dt_context.unlimited_waits;
    dt_stage stage = slow                          ? DT_STAGE_SLOW
                     : wait->waited > REPORT_AFTER ? DT_STAGE_WAITING
                                                   : DT_STAGE_NONE;
    if (stage > wait->reported) {
        wait->reported = stage;
        dt_watchdog_report(dt_exchange_report(exchange, stage));
    }
    pause_for_others(wait);
    return DT_OK;
}

static dt_status take_turn(const dt_exchange *exchange, wait_state *wait) {
    if (dt_watchdog_has_diagnosis()) {
        return dt_watchdog_fail();
    }
    bool moved = false;
    dt_status status = dt_exchanges_advance(&moved);
    if (status == DT_ERROR_MISMATCH) {
        dt_watchdog_report(dt_exchange_report(exchange, DT_STAGE_DISPUTED));
        return dt_watchdog_await_diagnosis(status);
    }
    if (dt_context.observers.wait && moved == (wait->idle_since > 0)) {
        double now = dt_seconds();
        if (moved) {
            dt_context.observers.wait(wait->idle_since, now - wait->idle_since);
        }
        wait->idle_since = now;
    }
    if (!moved) {
        return status == DT_OK ? idle(exchange, wait) : status;
    }
    if (wait->reported) {
        dt_watchdog_resume();
    }
    *wait = (wait_state){0};
    return status;
}

static dt_status take_turns(const dt_exchange *exchange) {
    wait_state wait = {0};
    wait_count += exchange->unfinished != 0;
    while (exchange->unfinished) {
        if (dt_exchanges_failure() != DT_OK) {
            return dt_fail(dt_exchanges_failure(), "cannot communicate after an earlier error: %s",
                           dt_exchanges_failure_text());
        }
        dt_status status = take_turn(exchange, &wait);
        if (status != DT_OK) {
            dt_exchanges_give_up(status);
            return status;
        }
    }
    return DT_OK;
}

dt_status dt_exchange_wait(const dt_exchange *exchange) {
    dt_exchanges_lock();
    dt_status status = take_turns(exchange);
    dt_exchanges_unlock();
    return status;
}

int64_t dt_exchange_wait_count(void) {
    return wait_count;
}

/* A turn moves one frame of each link, so a poll takes enough turns to fill and empty one. A
 * dispute is left for the wait, which can have it explained. */
static dt_status poll_links(void) {
    bool moved = true;
    dt_status status = DT_OK;
    dt_exchanges_lock();
    for (int turn = 0; status == DT_OK && moved && turn < 2 * DT_LINK_DEPTH; turn++) {
        moved = false;
        status = dt_exchanges_advance(&moved);
    }
    if (status != DT_OK && status != DT_ERROR_MISMATCH) {
        dt_exchanges_give_up(status);
    }
    dt_exchanges_unlock();
    return status;
}

void dt_exchanges_poll(void) {
    (void)poll_links();
}

bool dt_exchanges_can_be_left(void) {
    return poll_links() == DT_OK && dt_exchanges_failure() == DT_OK &&
           !dt_watchdog_has_diagnosis() && !dt_exchanges_carry_data();
}

/* On the watchdog's thread, which must soon get back to its heartbeat. A signature leaves only when
 * the one before it has been answered, so this stays while answers keep coming. A failure is left
 * for the script's next wait. */
static void serve_signatures(void) {
    double start = dt_seconds();
    double patience = 0;
    do {
        bool moved = false;
        if (!dt_exchanges_try_lock()) {
            return;
        }
        (void)dt_exchanges_advance_signatures(&moved);
        dt_exchanges_unlock();
        patience = moved ? fmin(dt_seconds() - start + 0.002, 0.02) : patience;
        nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL);
    } while (dt_seconds() - start < patience);
}

bool dt_exchanges_serve_in_background(void) {
    static bool served;
    if (!served) {
        dt_exchanges_share();
        served = dt_watchdog_call_at_each_tick(serve_signatures);
    }
    return served;
}

void dt_exchanges_poll_in_kernels(void) {
    dt_cpu_set_poll(dt_exchanges_poll);
}

bool dt_exchanges_attend(void) {
    if (dt_watchdog_has_diagnosis() && dt_exchanges_failure() == DT_OK) {
        dt_exchanges_give_up(dt_watchdog_fail());
        return true;
    }
    dt_exchanges_poll();
    bool ended = interrupted;
    if (ended) {
        interrupted = 0;
    }
    return ended;
}

/* ---- Epochs ---- */

/* Ranks tell each other how many frames they have sent, and drop those that they have not read. */
static dt_status empty_links(uint64_t *sent, uint64_t *coming) {
    wait_state wait = {0};
    bool met = false;
    bool emptied = false;
    dt_exchanges_count_frames(sent);
    while (!emptied) {
        if (has_expired(&wait)) {
            return dt_fail(DT_ERROR_TIMEOUT, "rank %d waited %g s for the others to start again",
                           dt_world.rank, dt_config.timeout);
        }
        pause_for_others(&wait);
        DT_TRY(met ? dt_exchanges_discard(coming, &emptied)
                   : dt_comm_swap_words(sent, coming, &met));
    }
    return DT_OK;
}

dt_status dt_comm_start_epoch(void) {
    static uint64_t *frames; /* MPI may still use it after a failure */
    frames = frames ? frames : calloc(2 * (size_t)dt_world.size, sizeof *frames);
    if (!frames) {
        return dt_no_memory();
    }
    dt_exchanges_give_up(dt_fail(DT_ERROR_TRANSPORT, "the ranks could not start again"));
    DT_TRY(empty_links(frames, frames + dt_world.size));
    dt_exchanges_reopen();
    dt_leaders_retire();
    dt_watchdog_start_epoch();
    interrupted = 0;
    return DT_OK;
}
