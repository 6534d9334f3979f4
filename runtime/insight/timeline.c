/* Timing work as it is done, and bringing the ranks' records to rank 0 at the end. */
#include "insight/timeline.h"

#include <errno.h>
#include <stdio.h>

#include "base/list.h"
#include "comm/exchange.h"
#include "io/agree.h"
#include "plan/route.h"
#include "tensor/transfer.h"

enum {
    MOST_EVENTS = 1 << 20, /* of a rank; later ones count only in the table */
    TABLE_ROWS = 12
};

typedef enum category {
    OP,
    COLLECTIVE,
    WAIT
} category;

static const char *const CATEGORIES[] = {"op", "collective", "wait"};

/* Plain data, which travels as it is. */
typedef struct row {
    char name[32];
    int64_t category;
    double calls;
    double seconds;
    double bytes;
} row;

typedef struct event {
    int32_t row;
    int32_t ndim;
    double start;
    double seconds;
    double bytes;
    int64_t shape[DT_MAX_DIMS];
} event;

typedef DT_LIST(row) row_list;

static struct {
    bool running;
    FILE *file;
    double origin;
    double waited; /* during the present work */
    row_list rows;
    DT_LIST(event) events;
} timeline;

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

/* `own` is the time that no other event covers. */
static dt_status record(const char *name, category kind, event made, double own) {
    row *total;
    DT_TRY(find_row(&timeline.rows, name, kind, &total));
    total->calls++;
    total->seconds += own;
    total->bytes += made.bytes;
    made.row = (int32_t)(total - timeline.rows.items);
    made.start -= timeline.origin;
    return timeline.events.count < MOST_EVENTS ? DT_LIST_ADD(&timeline.events, made) : DT_OK;
}

static void observe_wait(double start, double seconds) {
    if (seconds < 1e-6) { /* which is no more than looking twice */
        return;
    }
    timeline.waited += seconds;
    (void)record("waiting", WAIT, (event){.start = start, .seconds = seconds}, seconds);
}

/* A device is waited for, or the time would be that of launching the work. */
static dt_status observe_work(const dt_work *work) {
    if (work->kind == DT_WORK_VIEW) {
        return DT_OK;
    }
    const dt_spec *spec = work->tensors[0]->spec;
    bool moves = work->kind == DT_WORK_TRANSFER && spec->mesh;
    dt_traffic before = dt_tensor_traffic;
    event made = {.ndim = (int32_t)spec->ndim, .start = dt_seconds()};
    timeline.waited = 0;
    DT_TRY(work->run(work));
    if (!moves || *(const bool *)work->details) {
        DT_TRY(work->tensors[0]->storage->device->synchronize());
    }
    made.seconds = dt_seconds() - made.start;
    made.bytes = (double)(dt_tensor_traffic.bytes_received - before.bytes_received);
    memcpy(made.shape, spec->shape, sizeof made.shape);
    moves = moves && dt_tensor_traffic.collectives > before.collectives;
    if (!moves && dt_tensor_piece(work->tensors[0])->numel == 0) {
        return DT_OK;
    }
    return record(moves ? dt_route_name(work->tensors[1]->spec, spec) : work->name,
                  moves ? COLLECTIVE : OP, made, made.seconds - timeline.waited);
}

dt_status dt_timeline_start(const char *path) {
    timeline.file = dt_world.rank == 0 ? fopen(path, "we") : NULL;
    DT_TRY(dt_agree(
        NULL, "the start of --trace",
        dt_world.rank > 0 || timeline.file
            ? DT_OK
            : dt_fail(DT_ERROR_FILE, "cannot write the trace to %s: %s", path, strerror(errno))));
    timeline.origin = dt_seconds();
    timeline.running = true;
    dt_work_observer = observe_work;
    dt_wait_observer = observe_wait;
    return DT_OK;
}

/* ---- On rank 0 ---- */

static void write_events(int32_t rank, const row *rows, const event *events, int64_t count) {
    FILE *out = timeline.file;
    fprintf(out,
            "%s{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%d,\"tid\":0,\"args\":{\"name\":"
            "\"rank %d\"}}",
            rank ? ",\n" : "{\"traceEvents\":[\n", rank, rank);
    for (const event *next = events; next < events + count; next++) {
        const row *kind = &rows[next->row];
        fprintf(out,
                ",\n{\"ph\":\"X\",\"name\":\"%s\",\"cat\":\"%s\",\"pid\":%d,\"tid\":0,\"ts\":%.3f,"
                "\"dur\":%.3f",
                kind->name, CATEGORIES[kind->category], rank, next->start * 1e6,
                next->seconds * 1e6);
        if (kind->category != WAIT) {
            fprintf(out, ",\"args\":{\"shape\":%s", dt_shape_text(next->ndim, next->shape).chars);
            fprintf(out, kind->category == OP ? "}" : ",\"bytes_received\":%.0f}", next->bytes);
        }
        fputc('}', out);
    }
}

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
        if (i < TABLE_ROWS || total->category != OP) {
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

static dt_status take_record(int32_t rank, const char *record_bytes, const int64_t *counts,
                             row_list *totals) {
    const row *rows = (const row *)record_bytes;
    for (int64_t i = 0; i < counts[0]; i++) {
        row *total;
        DT_TRY(find_row(totals, rows[i].name, rows[i].category, &total));
        total->calls += rows[i].calls;
        total->seconds += rows[i].seconds;
        total->bytes += rows[i].bytes;
    }
    write_events(rank, rows, (const event *)(rows + counts[0]), counts[1]);
    return DT_OK;
}

/* ---- Collecting, from one rank at a time ---- */

static size_t record_size(const int64_t *counts) {
    return (size_t)counts[0] * sizeof(row) + (size_t)counts[1] * sizeof(event);
}

static dt_status collect(int32_t rank, const int64_t *counts, row_list *totals) {
    size_t size = record_size(counts);
    char *own = calloc(3, size + 1);
    if (!own) {
        return dt_no_memory();
    }
    if (rank == dt_world.rank && size > 0) {
        memcpy(own, timeline.rows.items, (size_t)counts[0] * sizeof(row));
        memcpy(own + (size_t)counts[0] * sizeof(row), timeline.events.items,
               (size_t)counts[1] * sizeof(event));
    }
    const dt_mesh *pair;
    dt_status status = rank ? dt_mesh_intern(dt_world, 1, (int32_t[]){2}, (int32_t[]){0, rank}, 2,
                                             NULL, DT_DEVICE_CPU, &pair)
                            : DT_OK;
    if (status == DT_OK && rank) {
        status = dt_comm_share(pair, "the end of the program", own, size, own + size);
    }
    if (status == DT_OK && dt_world.rank == 0) {
        status = take_record(rank, rank ? own + 2 * size : own, counts, totals);
    }
    free(own);
    return status;
}

dt_status dt_timeline_finish(void) {
    if (!timeline.running) {
        return DT_OK;
    }
    int64_t *counts = malloc(2 * (size_t)dt_world.size * sizeof *counts);
    int64_t mine[] = {timeline.rows.count, timeline.events.count};
    timeline.running = false;
    dt_work_observer = NULL;
    dt_wait_observer = NULL;
    dt_status status =
        counts ? dt_comm_share(NULL, "the end of the program", mine, sizeof mine, counts)
               : dt_no_memory();
    double whole = dt_seconds() - timeline.origin;
    row_list totals = {0};
    bool cut = false;
    for (int32_t rank = 0; status == DT_OK && rank < dt_world.size; rank++) {
        const int64_t *own = counts + 2 * (size_t)rank;
        cut = cut || own[1] == MOST_EVENTS;
        status = dt_world.rank == 0 || dt_world.rank == rank ? collect(rank, own, &totals) : DT_OK;
    }
    if (status == DT_OK && timeline.file) {
        fputs("\n]}\n", timeline.file);
        print_table(&totals, whole, cut);
        if (ferror(timeline.file) | fclose(timeline.file)) {
            status = dt_fail(DT_ERROR_FILE, "cannot write the trace: %s", strerror(errno));
        }
    }
    free(counts);
    free(totals.items);
    return status;
}
