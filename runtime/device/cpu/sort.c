/* Sorting rows. Elements become unsigned keys that compare as they should, and ranks come from
 * insertion if few are wanted, and from a radix sort otherwise. Both keep equals in order. */
#include "device/cpu/cpu.h"
#include "device/cpu/threads.h"
#include "device/cpu/walk.h"

enum {
    MOST_INSERTED = 64
};

typedef struct entry {
    uint64_t key;
    int64_t index;
} entry;

typedef struct sort_job {
    const dt_array *out;
    const dt_array *in;
    int dim;
    bool descending;
    dt_walk rows;
    entry *scratch; /* two rows for each thread */
} sort_job;

static void make_entries(const sort_job *job, entry *entries, const char *row) {
    const dt_array *in = job->in;
    bool floats = dt_dtype_kind(in->dtype) == DT_KIND_FLOAT;
    uint64_t flip = job->descending ? UINT64_MAX : 0;
    dt_cpu_move(entries, floats ? DT_FLOAT64 : DT_INT64, 2, row, in->dtype, in->stride[job->dim],
                in->shape[job->dim]);
    for (int64_t i = 0; i < in->shape[job->dim]; i++) {
        uint64_t bits = entries[i].key;
        entries[i] = (entry){(floats ? dt_float_key(bits) : dt_integer_key(bits)) ^ flip, i};
    }
}

static const entry *sort_by_insertion(entry *entries, int64_t count, int64_t wanted) {
    for (int64_t i = 1; i < count; i++) {
        entry next = entries[i];
        int64_t place = dt_min(i, wanted);
        for (; place > 0 && entries[place - 1].key > next.key; place--) {
            entries[place] = entries[place - 1];
        }
        entries[place] = next;
    }
    return entries;
}

/* Skips the bytes in which all keys agree, such as the low three of a widened float32. */
static const entry *sort_by_radix(entry *entries, entry *spare, int64_t count) {
    uint64_t differing = 0;
    for (int64_t i = 1; i < count; i++) {
        differing |= entries[i].key ^ entries[0].key;
    }
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(differing >> shift & 255)) {
            continue;
        }
        int64_t starts[257] = {0};
        for (int64_t i = 0; i < count; i++) {
            starts[(entries[i].key >> shift & 255) + 1]++;
        }
        for (int digit = 1; digit < 256; digit++) {
            starts[digit] += starts[digit - 1];
        }
        for (int64_t i = 0; i < count; i++) {
            spare[starts[entries[i].key >> shift & 255]++] = entries[i];
        }
        entry *sorted = spare;
        spare = entries;
        entries = sorted;
    }
    return entries;
}

static void sort_rows(const void *context, int thread, int64_t begin, int64_t end) {
    const sort_job *job = context;
    int64_t count = job->in->shape[job->dim];
    int64_t wanted = job->out->shape[job->dim];
    entry *entries = job->scratch + 2 * count * thread;
    dt_walker walker;
    dt_walker_init(&walker, &job->rows, begin);
    for (int64_t row = begin; row < end; row++) {
        make_entries(job, entries, dt_walker_address(&walker, job->in));
        const entry *sorted = wanted <= MOST_INSERTED
                                  ? sort_by_insertion(entries, count, wanted)
                                  : sort_by_radix(entries, entries + count, count);
        dt_cpu_move(dt_walker_address(&walker, job->out), DT_INT64, job->out->stride[job->dim],
                    &sorted->index, DT_INT64, 2, wanted);
        dt_walker_advance(&walker, 1);
    }
}

dt_status dt_cpu_sort(const dt_array *out, const dt_array *in, int dim, bool descending) {
    sort_job job = {.out = out, .in = in, .dim = dim, .descending = descending};
    dt_walk_init(&job.rows, ~(1U << dim), out, in, 1);
    int64_t cost = 128 * in->shape[dim];
    size_t bytes =
        (size_t)(2 * in->shape[dim] * dt_cpu_threads_for(job.rows.numel, cost)) * sizeof(entry);
    void *scratch = NULL;
    DT_TRY(dt_cpu_allocate(bytes, &scratch));
    job.scratch = scratch;
    dt_cpu_parallel(sort_rows, &job, job.rows.numel, cost);
    dt_cpu_release(scratch, bytes);
    return DT_OK;
}
