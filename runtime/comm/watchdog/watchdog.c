/* A rank's watchdog: its thread, and what it has heard from the coordinator. */
#include "comm/watchdog/watchdog.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/settings.h"
#include "base/thread.h"
#include "comm/watchdog/coordinator.h"

static const double TICK_SECONDS = 0.025;
static const double ANSWER_SECONDS = 3; /* more than the coordinator ever takes */

static uint64_t epoch = 1; /* only the main thread uses it */
static pthread_t thread;
static pid_t owner; /* the process that has the thread, or 0 */
static bool diagnosis_is_fresh;

/* What the two threads share. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t stop_signal = PTHREAD_COND_INITIALIZER;
static bool stopping;
static dt_status diagnosis_status;
static char diagnosis[DT_MAX_DIAGNOSIS];
static dt_text silence;
static _Atomic bool coordinator_is_silent;
static _Atomic uint64_t diagnosed_epoch; /* the latest that has a diagnosis */
static _Atomic uint64_t located_epoch;
static _Atomic int speaker = -1;
static _Atomic bool is_downloading;
static _Atomic bool any_rank_downloads;
static void (*_Atomic at_each_tick)(void);

static void tell_coordinator(dt_note_kind kind, const void *body, size_t bytes) {
    if (owner) {
        dt_note_send(0, &(dt_note){.kind = kind, .epoch = epoch}, body, bytes);
    }
}

/* ---- The thread ---- */

typedef struct heartbeat {
    double now; /* leaves out the time for which this process was stopped, as by Ctrl-Z */
    double echoed;
    bool beating; /* whether a beat awaits its echo */
    bool warned;
} heartbeat;

static void hear_coordinator(heartbeat *own, const dt_note *note) {
    pthread_mutex_lock(&lock);
    if (note->kind == DT_NOTE_ECHO) {
        *own = (heartbeat){.now = own->now, .echoed = own->now};
        any_rank_downloads = note->value;
        snprintf(silence.chars, sizeof silence.chars, "%s", note->body);
    } else if (note->kind == DT_NOTE_SPEAKER) {
        speaker = note->value;
    } else if (note->epoch >= diagnosed_epoch) {
        diagnosis_status = note->value;
        snprintf(diagnosis, sizeof diagnosis, "%s", note->body);
        located_epoch = note->kind == DT_NOTE_LOCATED ? note->epoch : located_epoch;
        diagnosed_epoch = note->epoch;
    }
    pthread_mutex_unlock(&lock);
}

static void hear_notes(heartbeat *own) {
    int rank;
    for (dt_note *note; (note = dt_note_receive(&rank)); free(note)) {
        if (note->kind < DT_NOTE_ECHO) {
            dt_coordinator_hear(rank, note, own->now);
        } else {
            hear_coordinator(own, note);
        }
    }
}

/* The last rank speaks for a silent coordinator, since it is on another host if any rank is. */
static void beat(heartbeat *own) {
    double quiet = own->now - own->echoed;
    if (!own->beating && quiet >= dt_silence_seconds() / 5) {
        own->beating = true;
        dt_note_send(0, &(dt_note){.kind = DT_NOTE_BEAT, .value = is_downloading}, NULL, 0);
    }
    coordinator_is_silent = quiet > dt_silence_seconds();
    if (coordinator_is_silent && quiet > dt_config.warn_after && !own->warned &&
        dt_world.rank == dt_world.size - 1) {
        own->warned = true;
        fprintf(stderr, "dtlua: warning: %s\n", dt_coordinator_absence().chars);
    }
}

/* Gives false when the thread is to end. */
static bool rest(void) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_nsec += (long)(TICK_SECONDS * 1e9);
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    pthread_mutex_lock(&lock);
    if (!stopping) {
        pthread_cond_clockwait(&stop_signal, &lock, CLOCK_MONOTONIC, &until);
    }
    bool going_on = !stopping;
    pthread_mutex_unlock(&lock);
    return going_on;
}

static void *watch(void *unused) {
    heartbeat own = {0};
    for (double before = dt_seconds(); rest();) {
        double now = dt_seconds();
        own.now += fmin(now - before, 10 * TICK_SECONDS);
        before = now;
        hear_notes(&own);
        if (dt_world.rank == 0) {
            dt_coordinator_tick(own.now);
        }
        beat(&own);
        dt_notes_free_sent();
        if (at_each_tick) {
            at_each_tick();
        }
    }
    return unused;
}

dt_status dt_watchdog_start(void) {
    bool opened;
    DT_TRY(dt_notes_open(&opened));
    if (!opened) {
        return DT_OK;
    }
    char *hosts;
    DT_TRY(dt_coordinator_open(&hosts));
    DT_TRY(dt_notes_gather_hosts(hosts));
    DT_TRY(dt_thread_start(watch, &thread));
    owner = getpid();
    return DT_OK;
}

/* Notes that are still on their way keep their memory, and the channel stays for them. */
void dt_watchdog_stop(void) {
    if (owner == getpid()) {
        pthread_mutex_lock(&lock);
        stopping = true;
        pthread_cond_signal(&stop_signal);
        pthread_mutex_unlock(&lock);
        pthread_join(thread, NULL);
    }
    owner = 0;
}

/* ---- For the main thread ---- */

static void await(bool (*has_answer)(void)) {
    double deadline = dt_seconds() + ANSWER_SECONDS;
    while (owner && !has_answer() && !coordinator_is_silent && dt_seconds() < deadline) {
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    }
}

bool dt_watchdog_call_at_each_tick(void (*function)(void)) {
    at_each_tick = function;
    return owner != 0;
}

void dt_watchdog_report(const dt_report *report) {
    tell_coordinator(DT_NOTE_REPORT, report, dt_report_bytes(report->peer_count));
}

void dt_watchdog_resume(void) {
    tell_coordinator(DT_NOTE_RESUMED, NULL, 0);
}

void dt_watchdog_set_downloading(bool downloading) {
    is_downloading = downloading;
}

bool dt_watchdog_any_rank_downloads(void) {
    return any_rank_downloads && !coordinator_is_silent;
}

void dt_watchdog_start_epoch(void) {
    epoch++;
    dt_watchdog_resume();
}

bool dt_watchdog_has_diagnosis(void) {
    return atomic_load_explicit(&diagnosed_epoch, memory_order_relaxed) >= epoch;
}

dt_status dt_watchdog_fail(void) {
    pthread_mutex_lock(&lock);
    dt_status status = dt_fail(diagnosis_status, "%s", diagnosis);
    pthread_mutex_unlock(&lock);
    diagnosis_is_fresh = true;
    return status;
}

dt_status dt_watchdog_await_diagnosis(dt_status status) {
    await(dt_watchdog_has_diagnosis);
    return dt_watchdog_has_diagnosis() ? dt_watchdog_fail() : status;
}

static bool is_located(void) {
    return located_epoch >= epoch;
}

static void add_silence(void) {
    pthread_mutex_lock(&lock);
    dt_text text = coordinator_is_silent ? dt_coordinator_absence() : silence;
    pthread_mutex_unlock(&lock);
    if (text.chars[0] && !strstr(dt_last_error(), text.chars)) {
        dt_set_error("%s\n  %s", dt_last_error(), text.chars);
    }
}

void dt_watchdog_explain(dt_status status, const char *where, const char *advice) {
    if (diagnosis_is_fresh && dt_watchdog_has_diagnosis()) {
        dt_place place = {"", ""};
        snprintf(place.where, sizeof place.where, "%s", where);
        snprintf(place.advice, sizeof place.advice, "%s", advice);
        tell_coordinator(DT_NOTE_PLACE, &place, sizeof place);
        await(is_located);
        (void)dt_watchdog_fail();
    } else if (status == DT_ERROR_TIMEOUT && !dt_watchdog_has_diagnosis()) {
        add_silence();
    }
    diagnosis_is_fresh = false;
}

void dt_watchdog_raise_alarm(const char *text) {
    char cut[DT_MAX_DIAGNOSIS / 2];
    snprintf(cut, sizeof cut, "%s", text);
    tell_coordinator(DT_NOTE_ALARM, cut, strlen(cut) + 1);
}

static bool has_speaker(void) {
    return speaker >= 0;
}

bool dt_watchdog_claim_last_word(void) {
    tell_coordinator(DT_NOTE_CLAIM, NULL, 0);
    await(has_speaker);
    return !has_speaker() || speaker == dt_world.rank;
}
