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
        fail(outcome, DT_FAILED, 1, "the process was killed", "");
    }
}

/* Appends "rank 2" or "ranks 0, 1, 4-7". */
static void name_ranks(const bool *chosen, int ranks, int count, dt_buffer *text) {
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

void dt_outcome_explain(const dt_outcome *outcomes, int ranks, int first, dt_buffer *text) {
    const dt_outcome *cause = &outcomes[first];
    bool *same = dt_allocate((size_t)ranks, sizeof *same);
    bool *other = dt_allocate((size_t)ranks, sizeof *other);
    int same_count = 0;
    int other_count = 0;
    int exit_count = 0;
    for (int rank = 0; rank < ranks; rank++) {
        const dt_outcome *outcome = &outcomes[rank];
        if (dt_outcome_failed(outcome)) {
            same[rank] = strcmp(outcome->message, cause->message) == 0;
            other[rank] = !same[rank];
            same_count += same[rank];
            other_count += other[rank];
            exit_count += outcome->fate == DT_EXITED && outcome->status == cause->status;
        }
    }
    /* A script that leaves with one status on every rank has said all that it wants to. */
    if (exit_count < ranks) {
        dt_append_format(text, "dtlua: ");
        if (same_count < ranks) {
            name_ranks(same, ranks, same_count, text);
            dt_append_format(text, ": ");
        }
        dt_append_format(text, "%s\n%s", cause->message, cause->callers);
        if (other_count > 0) {
            dt_append_format(text, "  (");
            name_ranks(other, ranks, other_count, text);
            dt_append_format(text, " then failed too)\n");
        }
    }
    free(same);
    free(other);
}
