/* What became of each rank, and the one message and exit status that this adds up to. */
#include "outcome.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

static char *copy(const char *text) {
    size_t size = strlen(text) + 1;
    return memcpy(dt_allocate(size, 1), text, size);
}

static void fail(dt_outcome *outcome, dt_fate fate, int status, const char *message,
                 const char *callers) {
    if (!dt_outcome_failed(outcome)) {
        outcome->fate = fate;
        outcome->status = status;
        outcome->message = copy(message);
        outcome->callers = copy(callers);
    }
}

static void record_end(dt_outcome *outcome, int status) {
    outcome->ended = true;
    char message[160];
    if (WIFSIGNALED(status)) {
        int number = WTERMSIG(status);
        outcome->swept = number == SIGTERM && !dt_outcome_failed(outcome);
        snprintf(message, sizeof message, "killed by signal %d (%s)", number,
                 number == SIGKILL ? "by hand, or for want of memory" : strsignal(number));
    } else if (status != 0 || outcome->fate != DT_DONE) {
        snprintf(message, sizeof message, "the process ended unexpectedly, with status %d",
                 WEXITSTATUS(status));
    } else {
        return;
    }
    fail(outcome, DT_FAILED, 1, message, "");
}

/* The text of a packet that starts with this word, or NULL. */
static const char *after(const char *word, const char *packet) {
    size_t size = strlen(word);
    return strncmp(packet, word, size) == 0 && packet[size] == ' ' ? packet + size + 1 : NULL;
}

void dt_outcome_record(dt_outcome *outcome, const char *packet, size_t size) {
    const char *error = after("error", packet);
    const char *exited = after("exit", packet);
    const char *ended = after("ended", packet);
    if (error) {
        size_t callers = strlen(packet) + 1;
        fail(outcome, DT_FAILED, 1, error, callers < size ? packet + callers : "");
    } else if (exited) {
        char *message = NULL;
        int status = (int)strtol(exited, &message, 10);
        fail(outcome, DT_EXITED, status, message + strspn(message, " "), "");
    } else if (ended) {
        record_end(outcome, (int)strtol(ended, NULL, 10));
    } else if (after("done", packet) && outcome->fate == DT_RUNNING) {
        outcome->fate = DT_DONE;
    }
}

void dt_outcome_disconnect(dt_outcome *outcome) {
    if (!outcome->ended) {
        outcome->ended = true;
        outcome->swept = !dt_outcome_failed(outcome);
        fail(outcome, DT_FAILED, 1, "the process was killed", "");
    }
}

/* Appends "rank 2" or "ranks 0, 1, 4-7". */
static void name_ranks(const bool *chosen, int ranks, dt_buffer *text) {
    int count = 0;
    for (int rank = 0; rank < ranks; rank++) {
        count += chosen[rank];
    }
    const char *separator = count == 1 ? "rank " : "ranks ";
    for (int rank = 0; rank < ranks; rank++) {
        if (!chosen[rank]) {
            continue;
        }
        dt_append_format(text, "%s%d", separator, rank);
        separator = ", ";
        int last = rank;
        while (last + 1 < ranks && chosen[last + 1]) {
            last++;
        }
        if (last > rank + 1) {
            dt_append_format(text, "-%d", last);
            rank = last;
        }
    }
}

/* The length of the "train.lua:14" that a message starts with, or 0. */
static int place_length(const char *message) {
    for (const char *next = message; *next && *next != '\n'; next++) {
        size_t digits = *next == ':' ? strspn(next + 1, "0123456789") : 0;
        if (digits > 0 && next[digits + 1] == ':') {
            return (int)(next + digits + 1 - message);
        }
    }
    return 0;
}

/* Says where the `others` failed, one line per place, and clears that list. */
static void list_others(const dt_outcome *outcomes, int ranks, bool *others, dt_buffer *text) {
    bool *alike = dt_allocate((size_t)ranks, sizeof *alike);
    for (int first = 0; first < ranks; first++) {
        if (!others[first]) {
            continue;
        }
        const char *place = outcomes[first].message;
        int length = place_length(place);
        for (int rank = 0; rank < ranks; rank++) {
            const char *message = outcomes[rank].message;
            alike[rank] = others[rank] && place_length(message) == length &&
                          strncmp(message, place, (size_t)length) == 0;
            others[rank] &= !alike[rank];
        }
        dt_append_format(text, "  (");
        name_ranks(alike, ranks, text);
        dt_append_format(text, " failed too%s%.*s)\n", length > 0 ? ", at " : "", length, place);
    }
    free(alike);
}

/* A diagnosis is the same on all ranks after its first line, and says itself where each one was. */
static bool same_diagnosis(const dt_outcome *one, const dt_outcome *other) {
    const char *first = strstr(one->message, "\n  rank");
    const char *second = strstr(other->message, "\n  rank");
    return first && second && strcmp(first, second) == 0;
}

/* Open MPI 5 ends the other ranks as soon as one dies. They are not worth naming. */
void dt_outcome_explain(const dt_outcome *outcomes, int ranks, int first, dt_buffer *text) {
    const dt_outcome *cause = &outcomes[first];
    bool *same = dt_allocate((size_t)ranks, sizeof *same);
    bool *others = dt_allocate((size_t)ranks, sizeof *others);
    bool all_same = true;
    bool all_exited = true;
    for (int rank = 0; rank < ranks; rank++) {
        const dt_outcome *outcome = &outcomes[rank];
        same[rank] = dt_outcome_failed(outcome) && strcmp(outcome->message, cause->message) == 0;
        others[rank] = dt_outcome_failed(outcome) && !same[rank] && !outcome->swept &&
                       !same_diagnosis(outcome, cause);
        all_same &= same[rank];
        all_exited &= outcome->fate == DT_EXITED && outcome->status == cause->status;
    }
    /* A script that leaves with one status on every rank has said all that it wants to. */
    if (!all_exited) {
        dt_append_format(text, "dtlua: ");
        if (!all_same) {
            name_ranks(same, ranks, text);
            dt_append_format(text, ": ");
        }
        dt_append_format(text, "%s\n%s", cause->message, cause->callers);
        list_others(outcomes, ranks, others, text);
    }
    free(same);
    free(others);
}
