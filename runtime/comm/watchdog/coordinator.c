/* Hearing the ranks, finding cycles of waits, and deciding when communication has to end. */
#include "comm/watchdog/coordinator.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/settings.h"
#include "comm/watchdog/diagnosis.h"

/* How long the ranks have to say what they wait in, and then where. Neither is used up if all do.
 */
static const double REPORT_SECONDS = 0.75;
static const double PLACE_SECONDS = 2;

typedef enum phase {
    CALM,
    TAKING_REPORTS,
    TAKING_PLACES,
    CLOSED
} phase;

static dt_rank_state *states;
static int *path; /* scratch, one per rank */
static dt_text silence;
static bool warned_of_silence;
static int speaker = -1;
static double downloading_until;

/* The state of one epoch. */
static struct incident {
    uint64_t epoch;
    phase phase;
    double deadline;
    dt_trouble trouble;
    int cause;
    bool has_news;
    bool warned;
} incident;

dt_status dt_coordinator_open(char **hosts) {
    size_t ranks = (size_t)dt_world.size;
    states = calloc(ranks, sizeof *states);
    path = calloc(ranks, sizeof *path);
    *hosts = calloc(ranks, DT_MAX_HOST);
    if (!states || !path || !*hosts) {
        return dt_no_memory();
    }
    for (size_t rank = 0; rank < ranks; rank++) {
        states[rank].host = *hosts + rank * DT_MAX_HOST;
    }
    return DT_OK;
}

double dt_silence_seconds(void) {
    return fmax(0.5, fmin(5, fmin(dt_config.warn_after, dt_config.timeout) / 2));
}

dt_text dt_coordinator_absence(void) {
    dt_text text = {""};
    bool near = strcmp(states[0].host, states[dt_world.rank].host) == 0;
    dt_rank_state *view = calloc((size_t)dt_world.size, sizeof *view);
    for (int rank = 0; view && rank < dt_world.size; rank++) {
        view[rank].host = states[rank].host;
        view[rank].silent = near ? rank == 0 : strcmp(view[rank].host, view[0].host) == 0;
    }
    if (view) {
        text = dt_word_silence(view);
    }
    free(view);
    return text;
}

/* ---- Who waits for whom ---- */

static int by_rank(const void *rank, const void *standing) {
    return (int)(*(const int64_t *)rank - ((const dt_peer_progress *)standing)->rank);
}

/* Whether `rank` needs a message that a peer will not start before its own wait is over. That
 * orders the ends of the two reported waits, however old either report is. So a cycle of these
 * cannot come from stale reports: it proves that none of its waits can end. */
static bool outlasts(int64_t rank, const dt_peer_progress *need) {
    const dt_report *other = states[need->rank].report;
    if (!other || need->needed == 0) {
        return false;
    }
    const dt_peer_progress *offer =
        bsearch(&rank, other->peers, (size_t)other->peer_count, sizeof *offer, by_rank);
    return (offer ? offer->offered : 0) < need->needed;
}

/* A marked rank that this one outlasts, or -1. */
static int next_in_cycle(int rank) {
    const dt_report *report = states[rank].report;
    for (int64_t i = 0; i < report->peer_count; i++) {
        if (states[report->peers[i].rank].marked && outlasts(rank, &report->peers[i])) {
            return (int)report->peers[i].rank;
        }
    }
    return -1;
}

/* Gives a rank of a cycle, or -1. It walks depth first, and unmarks the ranks that lead nowhere. */
static int find_cycle(void) {
    for (int rank = 0; rank < dt_world.size; rank++) {
        states[rank].marked = states[rank].report != NULL;
        states[rank].involved = false;
    }
    for (int start = 0; start < dt_world.size; start++) {
        path[0] = start;
        for (int depth = states[start].marked; depth > 0;) {
            int rank = path[depth - 1];
            int next = next_in_cycle(rank);
            states[rank].involved = states[rank].marked = next >= 0;
            if (next < 0) {
                depth--;
            } else if (states[next].involved) {
                return next;
            } else {
                path[depth++] = next;
            }
        }
    }
    return -1;
}

/* Involves a rank, those that it waits for, those that they wait for, and so on. */
static void involve(int first) {
    for (int rank = 0; rank < dt_world.size; rank++) {
        states[rank].involved = rank == first;
    }
    path[0] = first;
    for (int count = 1; count > 0;) {
        const dt_report *report = states[path[--count]].report;
        for (int64_t i = 0; report && i < report->peer_count; i++) {
            dt_rank_state *peer = &states[report->peers[i].rank];
            if (report->peers[i].needed && !peer->involved) {
                peer->involved = true;
                path[count++] = (int)report->peers[i].rank;
            }
        }
    }
}

/* ---- Deciding ---- */

static void announce(dt_note_kind kind, dt_status status, const char *text) {
    for (int rank = 0; rank < dt_world.size; rank++) {
        dt_note_send(rank, &(dt_note){kind, status, incident.epoch}, text, strlen(text) + 1);
    }
}

static void announce_diagnosis(dt_note_kind kind) {
    char text[DT_MAX_DIAGNOSIS];
    involve(incident.cause);
    dt_word_diagnosis(states, incident.trouble, incident.cause, text);
    announce(kind, incident.trouble == DT_TROUBLE_TIMEOUT ? DT_ERROR_TIMEOUT : DT_ERROR_MISMATCH,
             text);
}

static void open_incident(dt_trouble trouble, int cause, double now) {
    if (incident.phase == CALM) {
        incident.phase = TAKING_REPORTS;
        incident.deadline = now + REPORT_SECONDS;
    }
    if (trouble > incident.trouble || (trouble == incident.trouble && cause < incident.cause)) {
        incident.trouble = trouble;
        incident.cause = cause;
    }
}

/* Once for as long as any wait is slow. */
static void warn_of_slowness(void) {
    int slow = 0;
    while (slow < dt_world.size &&
           !(states[slow].report && states[slow].report->stage == DT_STAGE_SLOW)) {
        slow++;
    }
    if (slow < dt_world.size && !incident.warned) {
        char text[DT_MAX_DIAGNOSIS];
        involve(slow);
        dt_word_warning(states, slow, text);
        fprintf(stderr, "dtlua: warning: %s\n", text);
        warned_of_silence = silence.chars[0] != '\0';
    }
    incident.warned = slow < dt_world.size;
}

/* A silent rank is worth a warning even if nobody waits for it on the links. */
static void listen_for_silence(double now) {
    double longest = 0;
    bool changed = false;
    for (dt_rank_state *state = states; state < states + dt_world.size; state++) {
        bool silent = now - state->heard > dt_silence_seconds();
        changed |= silent != state->silent;
        state->silent = silent;
        longest = fmax(longest, now - state->heard);
    }
    if (changed) {
        silence = dt_word_silence(states);
    }
    if (!silence.chars[0]) {
        warned_of_silence = false;
    } else if (longest > dt_config.warn_after && !warned_of_silence && incident.phase == CALM) {
        warned_of_silence = true;
        fprintf(stderr, "dtlua: warning: %s\n", silence.chars);
    }
}

static bool all_have_spoken(void) {
    for (const dt_rank_state *state = states; state < states + dt_world.size; state++) {
        bool awaited =
            incident.phase == TAKING_REPORTS ? !state->report : state->report && !state->place;
        if (awaited && !state->silent) {
            return false;
        }
    }
    return true;
}

void dt_coordinator_tick(double now) {
    listen_for_silence(now);
    if (incident.phase == CALM && incident.has_news) {
        incident.has_news = false;
        int member = find_cycle();
        if (member >= 0) {
            open_incident(DT_TROUBLE_CYCLE, member, now);
        } else {
            warn_of_slowness();
        }
    }
    bool taking = incident.phase == TAKING_REPORTS || incident.phase == TAKING_PLACES;
    if (taking && (now > incident.deadline || all_have_spoken())) {
        announce_diagnosis(incident.phase == TAKING_REPORTS ? DT_NOTE_DIAGNOSIS : DT_NOTE_LOCATED);
        incident.phase++;
        incident.deadline = now + PLACE_SECONDS;
    }
}

/* ---- Hearing ---- */

static void *copy_of(const void *data, size_t bytes) {
    void *copy = malloc(bytes);
    return copy ? memcpy(copy, data, bytes) : NULL;
}

/* A rank enters an epoch only when all have left the one before. */
static void enter_epoch(uint64_t epoch) {
    for (dt_rank_state *state = states; state < states + dt_world.size; state++) {
        free(state->report);
        free(state->place);
        state->report = NULL;
        state->place = NULL;
    }
    incident = (struct incident){.epoch = epoch};
}

/* NULL withdraws a report. The one that an incident rests on stays. */
static void hear_report(int rank, const dt_report *report, double now) {
    dt_report *kept = report ? copy_of(report, dt_report_bytes(report->peer_count)) : NULL;
    if (incident.phase > TAKING_REPORTS ||
        (!kept && incident.phase != CALM && rank == incident.cause)) {
        free(kept);
        return;
    }
    free(states[rank].report);
    states[rank].report = kept;
    incident.has_news = true;
    if (kept && kept->stage >= DT_STAGE_EXPIRED) {
        open_incident(kept->stage == DT_STAGE_EXPIRED ? DT_TROUBLE_TIMEOUT : DT_TROUBLE_DISPUTE,
                      rank, now);
    }
}

static void hear_about_epoch(int rank, const dt_note *note, double now) {
    if (note->kind == DT_NOTE_PLACE) {
        free(states[rank].place);
        states[rank].place = copy_of(note->body, sizeof(dt_place));
    } else if (note->kind != DT_NOTE_ALARM) {
        hear_report(rank, note->kind == DT_NOTE_REPORT ? (const dt_report *)note->body : NULL, now);
    } else if (incident.phase <= TAKING_REPORTS) {
        char text[DT_MAX_DIAGNOSIS];
        snprintf(text, sizeof text, "rank %d has failed: %s", rank, note->body);
        announce(DT_NOTE_LOCATED, DT_ERROR_INTERRUPTED, text);
        incident.phase = CLOSED;
    }
}

void dt_coordinator_hear(int rank, const dt_note *note, double now) {
    states[rank].heard = now;
    if (note->epoch > incident.epoch) {
        enter_epoch(note->epoch);
    }
    if (note->kind == DT_NOTE_BEAT) {
        downloading_until = note->value ? now + dt_silence_seconds() : downloading_until;
        dt_note_send(rank, &(dt_note){.kind = DT_NOTE_ECHO, .value = now < downloading_until},
                     silence.chars, strlen(silence.chars) + 1);
    } else if (note->kind == DT_NOTE_CLAIM) {
        speaker = speaker < 0 ? rank : speaker;
        dt_note_send(rank, &(dt_note){.kind = DT_NOTE_SPEAKER, .value = speaker}, NULL, 0);
    } else if (note->epoch == incident.epoch) {
        hear_about_epoch(rank, note, now);
    }
}
