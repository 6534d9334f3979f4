/* Saving a checkpoint.
 *
 * The ranks agree on who stores what, rank 0 makes a generation, each rank writes its part, and
 * rank 0 commits. The last two steps need no messages, since rank 0 learns from the receipts that
 * the parts are on the disk. So an async save runs them on a thread, and completes by itself. That
 * thread touches only the saver's own memory and files. A rank that has failed, and so cannot
 * talk to the others, learns the outcome from the folder too. */
#include "io/checkpoint/save.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "base/clock.h"
#include "base/context.h"
#include "base/settings.h"
#include "comm/comm.h"
#include "io/agree.h"
#include "io/checkpoint/part.h"
#include "io/file.h"

enum {
    MAX_TEXT = 2048,
    LONGEST_PAUSE_MS = 100
};

/* What the ranks have told each other about the parts. */
enum {
    UNKNOWN,
    ALL_WRITTEN,
    FAILED
};

/* A status with its text, to pass between threads. */
typedef struct outcome {
    dt_status status;
    char text[MAX_TEXT];
} outcome;

typedef struct saver {
    char what[MAX_TEXT]; /* the signature */
    dt_job job;
    dt_folder folder;
    dt_part part;
    json_t *entries;
    atomic_int parts;

    bool threaded;
    pthread_t thread;
    sem_t has_written; /* after which `written` may be read */
    outcome written;
    atomic_bool has_ended; /* after which `committed` may be read */
    outcome committed;
} saver;

static saver *unfinished;
static outcome dropped; /* an async save that was lost when communication failed */

static void note(outcome *result, dt_status status) {
    result->status = status;
    snprintf(result->text, sizeof result->text, "%s", status == DT_OK ? "" : dt_last_error());
}

static dt_status recall(const outcome *result) {
    return result->status == DT_OK ? DT_OK : dt_fail(result->status, "%s", result->text);
}

static void pause_for(int64_t milliseconds) {
    nanosleep(&(struct timespec){.tv_nsec = milliseconds * 1000000}, NULL);
}

/* ---- Committing, on rank 0 ---- */

static dt_status await_part(saver *save, int rank, json_t *files) {
    for (int64_t pause = 1;; pause = dt_min(2 * pause, LONGEST_PAUSE_MS)) {
        int parts = atomic_load(&save->parts);
        bool collected;
        DT_TRY(dt_part_collect(&save->folder, rank, files, save->entries, &collected));
        if (collected) {
            return DT_OK;
        }
        if (parts != UNKNOWN) {
            return dt_in_generation(&save->folder, dt_receipt_name(rank).chars,
                                    dt_bad_file("rank 0 does not see what rank %d wrote", rank));
        }
        if (dt_part_has_failed(&save->folder, rank)) {
            return dt_bad_file("rank %d could not write its part", rank);
        }
        pause_for(pause);
    }
}

/* The old checkpoint is given up only for a manifest that is known to parse. */
static dt_status write_manifest(saver *save, const json_t *files) {
    char *text = NULL;
    size_t bytes;
    dt_manifest parsed = {0};
    dt_status status =
        dt_manifest_format(save->folder.generation, files, save->entries, &text, &bytes);
    if (status == DT_OK) {
        status = dt_manifest_parse(text, bytes, &parsed);
    }
    dt_manifest_destroy(&parsed);
    status = dt_in_file(save->folder.path, status);
    if (status == DT_OK) {
        status = dt_folder_commit(&save->folder, save->job.size, text, bytes);
    }
    free(text);
    return status;
}

static dt_status commit(saver *save) {
    if (save->job.rank != 0) {
        return DT_OK;
    }
    json_t *files = json_array();
    dt_status status = files ? DT_OK : dt_no_memory();
    for (int rank = 0; status == DT_OK && rank < save->job.size; rank++) {
        status = await_part(save, rank, files);
    }
    if (status == DT_OK) {
        status = write_manifest(save, files);
    }
    json_decref(files);
    if (status == DT_OK) {
        dt_folder_close(&save->folder); /* which lets other jobs save */
    }
    return status;
}

/* ---- The steps ---- */

static dt_status enter_generation(saver *save, const char *path, const char *generation) {
    dt_status status = dt_folder_open(&save->folder, path);
    if (status == DT_OK) {
        status = dt_folder_enter(&save->folder, generation);
    }
    return status == DT_OK ? DT_OK
                           : dt_fail(status,
                                     "rank %d does not see the folder that rank 0 made, and "
                                     "all ranks must share it: %s",
                                     save->job.rank, dt_last_error());
}

static dt_status open_generation(saver *save, const char *path) {
    bool leads = save->job.rank == 0;
    dt_name *names = calloc((size_t)save->job.size, sizeof *names);
    dt_status status = names ? DT_OK : dt_no_memory();
    dt_name mine = {""};
    if (status == DT_OK && leads) {
        status = dt_folder_claim(&save->folder, path, save->job.size);
    }
    if (status == DT_OK && leads) {
        snprintf(mine.chars, sizeof mine.chars, "%s", save->folder.generation);
    }
    status = dt_agree(NULL, save->what, status);
    if (status == DT_OK) {
        status = dt_comm_all_gather(NULL, save->what, &mine, sizeof mine, names);
    }
    if (status == DT_OK && names) {
        status = dt_agree(NULL, save->what,
                          leads ? DT_OK : enter_generation(save, path, names[0].chars));
    }
    free(names);
    return status;
}

static void *write_in_background(void *context) {
    saver *save = context;
    dt_status status = dt_part_write(&save->part, &save->folder);
    note(&save->written, status);
    sem_post(&save->has_written);
    note(&save->committed, status == DT_OK ? commit(save) : status);
    if (save->committed.status != DT_OK) {
        dt_part_report_failure(&save->folder, save->job.rank);
    }
    atomic_store(&save->has_ended, true);
    return NULL;
}

/* Signals stay with the script's thread. */
static dt_status start_thread(saver *save) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sem_init(&save->has_written, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    save->threaded = pthread_create(&save->thread, NULL, write_in_background, save) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return save->threaded ? DT_OK : dt_fail(DT_ERROR_MEMORY, "cannot start a thread");
}

static dt_status begin(saver *save, const char *path, dt_item *items, int64_t count, bool async) {
    DT_TRY(dt_plan_save(save->what, items, count, save->entries));
    dt_status status = dt_part_init(&save->part, save->job.rank, items, count);
    if (status == DT_OK && async) {
        status = dt_part_snapshot(&save->part);
    }
    DT_TRY(dt_agree(NULL, save->what, status));
    DT_TRY(open_generation(save, path));
    /* A failure from here on is told when the ranks next meet. */
    status = async ? start_thread(save) : dt_part_write(&save->part, &save->folder);
    if (!save->threaded) {
        note(&save->written, status);
    }
    if (async && !save->threaded) {
        dt_part_report_failure(&save->folder, save->job.rank);
    }
    return DT_OK;
}

static dt_status poll_outcome(const saver *save, bool *complete) {
    *complete = false;
    if (!save->threaded) {
        return recall(&save->written);
    }
    if (!atomic_load(&save->has_ended)) {
        return DT_OK;
    }
    DT_TRY(recall(&save->committed));
    if (save->job.rank == 0) {
        *complete = true;
        return DT_OK;
    }
    return dt_part_has_failed(&save->folder, 0)
               ? dt_bad_file("another rank could not write its part")
               : dt_folder_poll_commit(&save->folder, complete);
}

/* Waits for an async save with no messages, and notes it if it is dropped. */
static void await_alone(const saver *save) {
    double deadline = dt_seconds() + dt_config.timeout;
    bool complete;
    dt_status status = poll_outcome(save, &complete);
    for (int64_t pause = 1; status == DT_OK && !complete;
         pause = dt_min(2 * pause, LONGEST_PAUSE_MS)) {
        pause_for(pause);
        status = dt_seconds() < deadline
                     ? poll_outcome(save, &complete)
                     : dt_bad_file("it had not finished after %g s", dt_config.timeout);
    }
    if (status != DT_OK) {
        note(&dropped,
             dt_fail(status, "the async save of the checkpoint \"%.1000s\" was dropped: %s",
                     save->folder.path, dt_last_error()));
    }
}

static dt_status conclude(saver *save) {
    while (save->threaded && sem_wait(&save->has_written) != 0) {
    }
    dt_status status = dt_agree(NULL, save->what, recall(&save->written));
    if (save->threaded && (status == DT_ERROR_MISMATCH || status == DT_ERROR_TRANSPORT)) {
        /* The ranks cannot talk, but their threads may still complete the save. */
        outcome failure;
        note(&failure, status);
        await_alone(save);
        status = recall(&failure);
    }
    atomic_store(&save->parts, status == DT_OK ? ALL_WRITTEN : FAILED);
    if (save->threaded) {
        pthread_join(save->thread, NULL);
        sem_destroy(&save->has_written);
    }
    if (status != DT_OK) {
        return status;
    }
    return dt_agree(NULL, save->what, save->threaded ? recall(&save->committed) : commit(save));
}

static void destroy(saver *save) {
    dt_folder_close(&save->folder);
    dt_part_destroy(&save->part);
    json_decref(save->entries);
    free(save);
}

dt_status dt_checkpoint_store(const char *path, dt_item *items, int64_t count, bool async) {
    if (unfinished) {
        return dt_invalid("an async save has not been waited for");
    }
    saver *save = malloc(sizeof *save);
    if (!save) {
        return dt_no_memory();
    }
    *save = (saver){.job = dt_world, .folder = DT_CLOSED_FOLDER, .entries = json_object()};
    snprintf(save->what, sizeof save->what, "saving the checkpoint \"%s\"%s", path,
             async ? " in the background" : "");
    dt_context.effects++;
    dropped.status = DT_OK;
    dt_status status = begin(save, path, items, count, async);
    for (int64_t i = 0; i < count; i++) {
        dt_tensor_release(items[i].value);
    }
    if (status != DT_OK) {
        destroy(save);
        return status;
    }
    unfinished = save;
    return async ? DT_OK : dt_checkpoint_finish();
}

dt_status dt_checkpoint_finish(void) {
    if (!unfinished) {
        return DT_OK;
    }
    dt_status status = conclude(unfinished);
    destroy(unfinished);
    unfinished = NULL;
    return status;
}

dt_status dt_checkpoint_finish_alone(void) {
    if (unfinished) {
        await_alone(unfinished);
        /* A thread that is stuck keeps its saver, until the process ends in a moment. */
        if (unfinished->threaded && atomic_load(&unfinished->has_ended)) {
            pthread_join(unfinished->thread, NULL);
            destroy(unfinished);
        }
        unfinished = NULL;
    }
    dt_status status = recall(&dropped);
    dropped.status = DT_OK;
    return status;
}
