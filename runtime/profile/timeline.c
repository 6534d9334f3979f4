/* Timing work as it is done, and bringing the ranks' records together at the end. */
#include "profile/timeline.h"

#include <pthread.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/context.h"
#include "base/list.h"
#include "comm/comm.h"
#include "comm/exchange.h"
#include "comm/postmortem.h"
#include "io/agree.h"
#include "profile/trace_file.h"
#include "reshard/route.h"
#include "tensor/transfer.h"

enum {
    MOST_EVENTS = 1 << 20, /* of a rank; later ones count only in the table */
    TABLE_ROWS = 12
};

typedef dt_trace_row row;
typedef dt_trace_event event;
typedef DT_LIST(row) row_list;

static struct {
    bool running;
    char *path; /* absolute, since the script may change its folder */
    double origin;
    double waited; /* during the present work */

    /* The thread of comm/postmortem.h reads the rest too. */
    pthread_mutex_t lock;
    row_list rows;
    DT_LIST(event) events;
    const char *present_name; /* NULL between works */
    event present;
} timeline = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* ---- Recording ---- */

static dt_status find_row(row_list *rows, const char *name, int64_t kind, row **found) {
    for (*found = rows->items; *found < rows->items + rows->count; ++*found) {
        if ((*found)->category == kind && strcmp((*found)->name, name) == 0) {
            return DT_OK;
        }
    }
    DT_TRY(DT_LIST_ADD(rows, (row){.category = kind}));
    *found = &rows->items[rows->count - 1];
    snprintf((*found)->name, sizeof(*found)->name, "%s", name);
    return DT_OK;
}

/* `own` is the time that no other event covers. The caller holds the lock. */
static dt_status record(const char *name, dt_trace_category kind, event made, double own) {
    row *total;
    DT_TRY(find_row(&timeline.rows, name, kind, &total));
    total->calls++;
    total->seconds += own;
    total->bytes += made.bytes;
    made.row = (int32_t)(total - timeline.rows.items);
    made.start -= timeline.origin;
    bool fits = timeline.events.count < MOST_EVENTS || kind == DT_TRACE_UNFINISHED;
    return fits ? DT_LIST_ADD(&timeline.events, made) : DT_OK;
}

/* The caller holds the lock. */
static void record_unfinished(void) {
    if (timeline.present_name) {
        timeline.present.seconds = dt_seconds() - timeline.present.start;
        (void)record(timeline.present_name, DT_TRACE_UNFINISHED, timeline.present, 0);
    }
    timeline.present_name = NULL;
}

static void observe_wait(double start, double seconds) {
    if (seconds < 1e-6) { /* which is no more than looking twice */
        return;
    }
    timeline.waited += seconds;
    pthread_mutex_lock(&timeline.lock);
    (void)record("waiting", DT_TRACE_WAIT, (event){.start = start, .seconds = seconds}, seconds);
    pthread_mutex_unlock(&timeline.lock);
}

/* A device is waited for, or the time would be that of launching the work. */
static dt_status run_to_end(const dt_work *work, bool moves) {
    DT_TRY(work->run(work));
    bool is_async = moves && !dt_mode_of(work)->wait;
    return is_async ? DT_OK : work->tensors[0]->storage->device->synchronize();
}

static dt_status observe_work(const dt_work *work) {
    if (work->kind == DT_WORK_VIEW ||
        (work->kind == DT_WORK_TRANSFER && dt_mode_of(work)->joins_next)) {
        return work->run(work); /* a bucket is one event, at its last member */
    }
    const dt_spec *spec = work->tensors[0]->spec;
    bool moves = work->kind == DT_WORK_TRANSFER && spec->mesh && work->tensors[1]->spec->mesh;
    const char *name = moves ? dt_route_name(work->tensors[1]->spec, spec) : work->name;
    dt_traffic before = dt_tensor_traffic;
    event made = {.ndim = (int32_t)spec->ndim, .start = dt_seconds()};
    memcpy(made.shape, spec->shape, sizeof made.shape);
    timeline.waited = 0;
    pthread_mutex_lock(&timeline.lock);
    timeline.present_name = name;
    timeline.present = made;
    pthread_mutex_unlock(&timeline.lock);

    dt_status status = run_to_end(work, moves);
    made.seconds = dt_seconds() - made.start;
    made.bytes = (double)(dt_tensor_traffic.bytes_received - before.bytes_received);
    moves = moves && dt_tensor_traffic.collectives > before.collectives;
    pthread_mutex_lock(&timeline.lock);
    if (status != DT_OK) {
        record_unfinished();
    } else if (moves || dt_tensor_piece(work->tensors[0])->numel > 0) {
        status = record(moves ? name : work->name, moves ? DT_TRACE_COLLECTIVE : DT_TRACE_OP, made,
                        made.seconds - timeline.waited);
    }
    timeline.present_name = NULL;
    pthread_mutex_unlock(&timeline.lock);
    return status;
}

static void *copy_record(size_t *bytes) {
    pthread_mutex_lock(&timeline.lock);
    record_unfinished();
    int64_t rows = timeline.rows.count;
    int64_t events = timeline.events.count;
    *bytes = dt_trace_record_bytes(rows, events);
    dt_trace_record *copy = malloc(*bytes);
    if (copy) {
        *copy = (dt_trace_record){rows, events};
    }
    if (copy && events > 0) {
        memcpy(copy->rows, timeline.rows.items, (size_t)rows * sizeof(row));
        memcpy(copy->rows + rows, timeline.events.items, (size_t)events * sizeof(event));
    }
    pthread_mutex_unlock(&timeline.lock);
    return copy;
}

static dt_status in_trace(const char *path, dt_status status) {
    return status == DT_OK
               ? DT_OK
               : dt_fail(DT_ERROR_FILE, "cannot write the trace to %s: %s", path, dt_last_error());
}

/* ---- The end of a job that has failed ---- */

static void write_after_failure(int32_t rank, const void *given) {
    static dt_trace_file file;
    static dt_status status;
    if (rank == 0) {
        status = dt_trace_file_open(&file, timeline.path);
    }
    if (status == DT_OK) {
        dt_trace_file_add(&file, rank, given);
    }
    if (rank == dt_world.size - 1) {
        if (in_trace(timeline.path, status == DT_OK ? dt_trace_file_commit(&file) : status)) {
            dprintf(STDERR_FILENO, "dtlua: %s\n", dt_last_error());
        }
        dt_trace_file_close(&file);
    }
}

dt_status dt_timeline_start(const char *path) {
    char *folder = path[0] == '/' ? NULL : getcwd(NULL, 0);
    timeline.path = folder ? dt_path_join(folder, path) : strdup(path);
    free(folder);
    dt_status status = !timeline.path       ? dt_no_memory()
                       : dt_world.rank == 0 ? in_trace(path, dt_trace_file_check(path))
                                            : DT_OK;
    DT_TRY(dt_agree(NULL, "the start of --trace", status));
    timeline.origin = dt_seconds();
    timeline.running = true;
    dt_context.observers.work = observe_work;
    dt_context.observers.wait = observe_wait;
    return dt_postmortem_start(&(dt_postmortem){copy_record, write_after_failure});
}

/* ---- The table ---- */

static int slower_first(const void *a, const void *b) {
    return ((const row *)a)->seconds > ((const row *)b)->seconds ? -1 : 1;
}

static void print_row(const row *total, double whole) {
    double ranks = dt_world.size;
    fprintf(stderr, "%-18s %10.0f %11.3f %6.1f%% %12s\n", total->name, total->calls / ranks,
            1e3 * total->seconds / ranks, 100 * total->seconds / ranks / whole,
            total->bytes > 0 ? dt_bytes_text(total->bytes / ranks).chars : "");
}

static void print_table(row_list *totals, double whole, bool cut) {
    row other = {.name = "other ops"};
    row outside = {.name = "Lua and the rest", .seconds = whole * dt_world.size};
    if (totals->count > 0) {
        qsort(totals->items, (size_t)totals->count, sizeof(row), slower_first);
    }
    fprintf(stderr, "%-18s %10s %11s %7s %12s\n", "Mean of a rank", "calls", "ms", "time",
            "received");
    for (int64_t i = 0; i < totals->count; i++) {
        const row *total = &totals->items[i];
        outside.seconds -= total->seconds;
        if (i < TABLE_ROWS || total->category != DT_TRACE_OP) {
            print_row(total, whole);
        } else {
            other.calls += total->calls;
            other.seconds += total->seconds;
        }
    }
    if (other.calls > 0) {
        print_row(&other, whole);
    }
    print_row(&outside, whole);
    if (cut) {
        fprintf(stderr, "The file holds only the first %d events of each rank.\n", MOST_EVENTS);
    }
}

/* ---- The end of a job that has gone well: rank 0 hears one rank at a time ---- */

typedef struct summary {
    dt_trace_file file;
    row_list totals;
    bool cut;
} summary;

static dt_status take_record(summary *all, int32_t rank, const dt_trace_record *given) {
    for (const row *next = given->rows; next < given->rows + given->row_count; next++) {
        row *total;
        DT_TRY(find_row(&all->totals, next->name, next->category, &total));
        total->calls += next->calls;
        total->seconds += next->seconds;
        total->bytes += next->bytes;
    }
    all->cut = all->cut || given->event_count >= MOST_EVENTS;
    dt_trace_file_add(&all->file, rank, given);
    return DT_OK;
}

/* Called by that rank with its record, and by rank 0 with NULL. */
static dt_status pass_record(summary *all, int32_t rank, const void *own, size_t bytes) {
    const dt_mesh *pair;
    DT_TRY(dt_mesh_intern(dt_world, 1, (int32_t[]){2}, (int32_t[]){0, rank}, 2, NULL, DT_DEVICE_CPU,
                          &pair));
    char *parts = calloc(3, bytes); /* rank 0's blank, and then what the two have given */
    if (!parts) {
        return dt_no_memory();
    }
    dt_status status =
        dt_comm_all_gather(pair, "the end of the program", own ? own : parts, bytes, parts + bytes);
    if (status == DT_OK && !own) {
        status = take_record(all, rank, (const dt_trace_record *)(parts + 2 * bytes));
    }
    free(parts);
    return status;
}

static dt_status write_all(const dt_trace_record *own, const size_t *sizes) {
    double whole = dt_seconds() - timeline.origin;
    summary all = {0};
    dt_status status = in_trace(timeline.path, dt_trace_file_open(&all.file, timeline.path));
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        status = rank ? pass_record(&all, rank, NULL, sizes[rank]) : take_record(&all, 0, own);
    }
    if (status == DT_OK) {
        print_table(&all.totals, whole, all.cut);
        status = in_trace(timeline.path, dt_trace_file_commit(&all.file));
    }
    dt_trace_file_close(&all.file);
    free(all.totals.items);
    return status;
}

dt_status dt_timeline_finish(void) {
    if (!timeline.running) {
        return DT_OK;
    }
    timeline.running = false;
    dt_context.observers.work = NULL;
    dt_context.observers.wait = NULL;
    size_t bytes;
    dt_trace_record *own = copy_record(&bytes);
    size_t *sizes = malloc((size_t)dt_world.size * sizeof *sizes);
    dt_status status = own && sizes ? dt_comm_all_gather(NULL, "the end of the program", &bytes,
                                                         sizeof bytes, sizes)
                                    : dt_no_memory();
    if (status == DT_OK) {
        dt_postmortem_stop(); /* every script has ended well */
        status =
            dt_world.rank ? pass_record(NULL, dt_world.rank, own, bytes) : write_all(own, sizes);
    }
    free(sizes);
    free(own);
    return status;
}
