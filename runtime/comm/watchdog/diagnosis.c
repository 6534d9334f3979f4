/* The coordinator's messages: a headline, what each group of ranks was doing, and the way out. */
#include "comm/watchdog/diagnosis.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/settings.h"

/* Groups are listed while this much is left, which holds one more and the advice. */
enum {
    RESERVE = 1100
};

__attribute__((format(printf, 2, 3))) static void add(char *text, const char *format, ...) {
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, DT_MAX_DIAGNOSIS - used, format, arguments);
    va_end(arguments);
}

/* ---- Sets of ranks ---- */

typedef struct rank_list {
    dt_text text;
    int count;
    int first; /* of the run that is not in the text yet */
    int last;
} rank_list;

static void close_run(rank_list *list) {
    if (list->count > 0) {
        dt_text_add(&list->text, "%s%d", list->text.chars[0] ? ", " : "", list->first);
    }
    if (list->last > list->first) {
        dt_text_add(&list->text, "%s%d", list->last > list->first + 1 ? "-" : ", ", list->last);
    }
}

/* In ascending order. */
static void list_rank(rank_list *list, int rank) {
    if (list->count == 0 || rank != list->last + 1) {
        close_run(list);
        list->first = rank;
    }
    list->last = rank;
    list->count++;
}

/* "rank 2" or "ranks 0, 1, 4-7". */
static dt_text name_ranks(rank_list list) {
    close_run(&list);
    dt_text text = {""};
    dt_text_add(&text, "rank%s %.120s%s", list.count == 1 ? "" : "s", list.text.chars,
                strlen(list.text.chars) > 120 ? "..." : "");
    return text;
}

static void list_awaited(const dt_report *report, rank_list *list) {
    for (int64_t i = 0; i < report->peer_count; i++) {
        if (report->peers[i].needed) {
            list_rank(list, (int)report->peers[i].rank);
        }
    }
}

static void clear_marks(dt_rank_state *all) {
    for (int rank = 0; rank < dt_world.size; rank++) {
        all[rank].marked = false;
    }
}

/* ---- Silence ---- */

dt_text dt_word_silence(dt_rank_state *all) {
    dt_text text = {""};
    clear_marks(all);
    for (int first = 0; first < dt_world.size; first++) {
        if (!all[first].silent || all[first].marked) {
            continue;
        }
        rank_list ranks = {0};
        bool host_answers = false;
        for (int rank = 0; rank < dt_world.size; rank++) {
            if (strcmp(all[rank].host, all[first].host) == 0) {
                host_answers |= !all[rank].silent;
                all[rank].marked = true;
                if (all[rank].silent) {
                    list_rank(&ranks, rank);
                }
            }
        }
        const char *be = ranks.count == 1 ? "is" : "are";
        dt_text_add(&text, "%s%s on host %s %s %s", text.chars[0] ? "; " : "",
                    name_ranks(ranks).chars, all[first].host, be,
                    host_answers ? "stopped or frozen (no heartbeat)"
                                 : "unreachable (no heartbeat from that host)");
    }
    return text;
}

/* ---- Groups ---- */

typedef struct scene {
    dt_rank_state *all;
    const dt_report *dispute; /* or NULL */
} scene;

/* A rank may have posted a transfer and run on, and then only its peer knows what that was.
 */
static const char *deed_of(const scene *s, int rank) {
    const dt_rank_state *state = &s->all[rank];
    if (s->dispute && rank == s->dispute->other_rank &&
        !(state->report && state->report->stage == DT_STAGE_DISPUTED)) {
        return s->dispute->other_text;
    }
    return state->report ? state->report->text : "busy with other work";
}

static const char *where_of(const dt_rank_state *state) {
    return state->report && state->place ? state->place->where : "";
}

static bool is_about_tensors(const scene *s) {
    return s->dispute && s->dispute->difference == DT_DIFFERENT_TENSOR;
}

static bool alike(const scene *s, int a, int b) {
    const dt_rank_state *one = &s->all[a];
    const dt_rank_state *other = &s->all[b];
    bool other_tensor = is_about_tensors(s) && one->report && other->report &&
                        one->report->identity != other->report->identity;
    return !other_tensor && strcmp(deed_of(s, a), deed_of(s, b)) == 0 &&
           strcmp(where_of(one), where_of(other)) == 0;
}

static void add_group(const scene *s, int first, char *text) {
    rank_list ranks = {0};
    for (int rank = 0; rank < dt_world.size; rank++) {
        if (!s->all[rank].marked && alike(s, first, rank)) {
            s->all[rank].marked = true;
            list_rank(&ranks, rank);
        }
    }
    const dt_rank_state *state = &s->all[first];
    add(text, "\n  %s: %s", name_ranks(ranks).chars, deed_of(s, first));
    rank_list awaited = {0};
    if (state->report && !s->dispute) {
        list_awaited(state->report, &awaited);
    }
    const char *where = where_of(state);
    add(text, "%s%s", *where || awaited.count ? "\n    " : "", where);
    if (awaited.count > 0) {
        add(text, "%s", *where ? ", " : "");
        if (ranks.count > 1) {
            add(text, "rank %d ", first);
        }
        add(text, "waiting for %s", name_ranks(awaited).chars);
    }
}

/* The ranks that are involved come first, since there may not be room for all. */
static void add_groups(const scene *s, bool with_bystanders, char *text) {
    dt_text silence = dt_word_silence(s->all);
    if (silence.chars[0]) {
        add(text, "\n  %s", silence.chars);
    }
    int left_out = 0;
    for (int rank = 0; rank < dt_world.size; rank++) {
        s->all[rank].marked = s->all[rank].silent || !(with_bystanders || s->all[rank].involved);
    }
    for (int i = 0; i < 2 * dt_world.size; i++) {
        int rank = i % dt_world.size;
        bool second_round = i >= dt_world.size;
        if (s->all[rank].marked || !(second_round || s->all[rank].involved)) {
            continue;
        }
        if (strlen(text) + RESERVE < DT_MAX_DIAGNOSIS) {
            add_group(s, rank, text);
        } else {
            left_out += second_round;
        }
    }
    if (left_out > 0) {
        add(text, "\n  and %d more rank%s", left_out, left_out == 1 ? "" : "s");
    }
}

/* ---- Messages ---- */

static bool waits_in_call(const dt_rank_state *state, const dt_report *call) {
    return state->report && !state->silent && strcmp(state->report->text, call->text) == 0;
}

/* A rank may wait for its leader, which waits in the same call for another. This lists those at the
 * ends of such chains, if there are any. */
static void list_late(dt_rank_state *all, int rank, rank_list *list) {
    const dt_report *call = all[rank].report;
    clear_marks(all);
    for (const dt_rank_state *state = all; state < all + dt_world.size; state++) {
        bool relays = state->involved && waits_in_call(state, call);
        for (int64_t i = 0; relays && i < state->report->peer_count; i++) {
            all[state->report->peers[i].rank].marked |= state->report->peers[i].needed > 0;
        }
    }
    for (int other = 0; other < dt_world.size; other++) {
        if (all[other].marked && !waits_in_call(&all[other], call)) {
            list_rank(list, other);
        }
    }
    if (list->count == 0) {
        list_awaited(call, list);
    }
}

static void add_wait(dt_rank_state *all, int rank, const char *verb, double seconds, char *text) {
    rank_list awaited = {0};
    list_late(all, rank, &awaited);
    add(text, "rank %d %s %g s for %s", rank, verb, seconds,
        awaited.count ? name_ranks(awaited).chars : "other ranks");
}

/* The advice of a rank that is the only one to have any, or NULL. */
static const char *lone_advice(const dt_rank_state *all) {
    const char *advice = NULL;
    int count = 0;
    for (const dt_rank_state *state = all; state < all + dt_world.size; state++) {
        if (state->report && state->place && state->place->advice[0]) {
            advice = state->place->advice;
            count++;
        }
    }
    return count == 1 ? advice : NULL;
}

static const struct {
    const char *headline;
    const char *advice;
} DISPUTES[] = {
    [DT_DIFFERENT_CALL] = {"ranks disagree about what comes next",
                           "Every rank of a mesh must make the same calls that communicate, in the "
                           "same order, also when only one needs the result."},
    [DT_DIFFERENT_TENSOR] = {"ranks disagree: they gave different tensors to the same call",
                             "Every rank of a mesh must make, change and use its tensors in the "
                             "same order, and with the same numbers. For values that differ by "
                             "rank, use dt.from_local."},
    [DT_DIFFERENT_SITE] = {"ranks disagree: they made the same call from different lines",
                           "--check requires that ranks which communicate do so from one line."},
};

void dt_word_diagnosis(dt_rank_state *all, dt_trouble trouble, int cause,
                       char text[DT_MAX_DIAGNOSIS]) {
    scene s = {all, trouble == DT_TROUBLE_DISPUTE ? all[cause].report : NULL};
    const char *advice = lone_advice(all);
    text[0] = '\0';
    if (trouble == DT_TROUBLE_TIMEOUT) {
        add_wait(all, cause, "waited", dt_config.timeout, text);
        advice = dt_word_silence(all).chars[0] ? NULL
                                               : "If that work is meant to take so long, "
                                                 "raise --timeout.";
    } else if (trouble == DT_TROUBLE_CYCLE) {
        add(text, "ranks wait for each other in a cycle");
        advice = advice ? advice
                        : "Ranks must make the calls that communicate in one order, also when "
                          "those are on different meshes.";
    } else {
        dt_difference difference = all[cause].report->difference;
        all[all[cause].report->other_rank].involved = true;
        add(text, "%s", DISPUTES[difference].headline);
        advice = advice && difference == DT_DIFFERENT_CALL ? advice : DISPUTES[difference].advice;
    }
    add_groups(&s, true, text);
    if (advice) {
        add(text, "\n%s", advice);
    }
}

void dt_word_warning(dt_rank_state *all, int cause, char text[DT_MAX_DIAGNOSIS]) {
    text[0] = '\0';
    add_wait(all, cause, "has waited", dt_config.warn_after, text);
    add(text, ", and gives up after %g s", dt_config.timeout);
    add_groups(&(scene){all, NULL}, false, text);
}
