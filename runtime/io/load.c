/* Making a tensor from an array in a file.
 *
 * A piece is a series of runs of consecutive bytes. They are visited in the file's order, packed
 * into the staging block, decoded there, and sent to the device whenever the block is full. */
#include "io/load.h"

#include <stdlib.h>
#include <string.h>

#include "io/staging.h"
#include "tensor/transfer.h"

/* Runs less than a page apart are read in one call: the system fetches those pages anyway. */
enum {
    MAX_GAP = 4096,
    WINDOW_BYTES = 128 << 10,
    MAX_RUNS = 4096
};

/* One dim of the piece. */
typedef struct extent {
    const dt_range *ranges;
    int64_t count;
    int64_t step; /* bytes between neighbouring indices in the file */
} extent;

typedef struct loader {
    const dt_input *input;
    const dt_stored *stored;
    int ndim;
    extent dims[DT_MAX_DIMS]; /* the slowest in the file comes first */
    dt_staging staging;
    int64_t filled;  /* bytes of the staging block that have been read */
    int64_t claimed; /* those, and the bytes of the runs that wait */
    int waiting;
    dt_range runs[MAX_RUNS];
    char window[WINDOW_BYTES];
} loader;

static void swap_bytes(char *data, int64_t bytes, int word) {
    for (char *low = data; low < data + bytes; low += word) {
        for (int i = 0; i < word / 2; i++) {
            char kept = low[i];
            low[i] = low[word - 1 - i];
            low[word - 1 - i] = kept;
        }
    }
}

/* Doubles the width of unsigned integers in place, from the last so that none is overwritten. */
static inline void widen(char *data, int64_t count, size_t narrow) {
    for (size_t i = (size_t)count; i-- > 0;) {
        uint64_t value = 0;
        memcpy(&value, data + i * narrow, narrow);
        memcpy(data + i * 2 * narrow, &value, 2 * narrow);
    }
}

/* Turns a file's elements into the host's. */
static void decode(const dt_stored *stored, char *data, int64_t count) {
    if (stored->big_endian) {
        int word = stored->dtype == DT_COMPLEX64 ? 4 : stored->element_bytes;
        swap_bytes(data, count * stored->element_bytes, word);
    }
    if (stored->dtype == DT_BOOL) {
        for (int64_t i = 0; i < count; i++) {
            data[i] = (char)(data[i] != 0);
        }
    } else if (stored->dtype == DT_INT32 && stored->element_bytes == 2) {
        widen(data, count, 2);
    } else if (stored->dtype == DT_INT64 && stored->element_bytes == 4) {
        widen(data, count, 4);
    }
}

static dt_status read_waiting(loader *load) {
    int64_t start = load->runs[0].lo;
    size_t span = (size_t)(load->runs[load->waiting - 1].hi - start);
    char *to = load->staging.host + load->filled;
    if (load->waiting == 1) {
        DT_TRY(dt_input_read(load->input, start, span, to));
    } else {
        DT_TRY(dt_input_read(load->input, start, span, load->window));
        for (const dt_range *run = load->runs; run < load->runs + load->waiting; run++) {
            memcpy(to, load->window + (run->lo - start), (size_t)(run->hi - run->lo));
            to += run->hi - run->lo;
        }
    }
    load->filled = load->claimed;
    load->waiting = 0;
    return DT_OK;
}

static dt_status finish_block(loader *load) {
    DT_TRY(read_waiting(load));
    decode(load->stored, load->staging.host, load->staging.count);
    DT_TRY(dt_staging_upload(&load->staging));
    dt_staging_advance(&load->staging);
    load->filled = 0;
    load->claimed = 0;
    return DT_OK;
}

static bool can_join(const loader *load, dt_range run) {
    return load->waiting < MAX_RUNS && run.lo - load->runs[load->waiting - 1].hi < MAX_GAP &&
           run.hi - load->runs[0].lo <= WINDOW_BYTES;
}

static dt_status add_run(loader *load, int64_t lo, int64_t hi) {
    while (lo < hi) {
        int64_t block_bytes = load->staging.count * load->stored->element_bytes;
        dt_range run = {lo, dt_min(hi, lo + block_bytes - load->claimed)};
        if (load->waiting > 0 && !can_join(load, run)) {
            DT_TRY(read_waiting(load));
        }
        load->runs[load->waiting++] = run;
        load->claimed += run.hi - run.lo;
        if (load->claimed == block_bytes) {
            DT_TRY(finish_block(load));
        }
        lo = run.hi;
    }
    return DT_OK;
}

static dt_status add_runs(loader *load, int dim, int64_t offset) {
    const extent *along = &load->dims[dim];
    for (const dt_range *range = along->ranges; range < along->ranges + along->count; range++) {
        if (dim == load->ndim - 1) {
            DT_TRY(
                add_run(load, offset + range->lo * along->step, offset + range->hi * along->step));
            continue;
        }
        for (int64_t index = range->lo; index < range->hi; index++) {
            DT_TRY(add_runs(load, dim + 1, offset + index * along->step));
        }
    }
    return DT_OK;
}

/* Puts the piece's dims, and those of its array, in the file's order. The last dims that the piece
 * holds whole are left out, which makes them part of every run. */
static void order_dims(loader *load, const dt_tensor *tensor, dt_array *array) {
    const dt_piece *piece = dt_tensor_piece(tensor);
    dt_tensor_array(tensor, array);
    int64_t step = load->stored->element_bytes;
    load->ndim = 0;
    for (int at = piece->ndim - 1; at >= 0; at--) {
        int d = load->stored->column_major ? piece->ndim - 1 - at : at;
        array->shape[at] = piece->shape[d];
        array->stride[at] = tensor->stride[d];
        load->dims[at] = (extent){piece->ranges[d], piece->count[d], step};
        step *= piece->global[d];
        if (load->ndim == 0 && piece->shape[d] < piece->global[d]) {
            load->ndim = at + 1;
        }
    }
}

static dt_status read_piece(const dt_input *input, const dt_stored *stored, dt_tensor *tensor) {
    int64_t numel = dt_tensor_piece(tensor)->numel;
    if (numel == 0) {
        return DT_OK;
    }
    loader *load = malloc(sizeof *load);
    if (!load) {
        return dt_no_memory();
    }
    load->input = input;
    load->stored = stored;
    load->filled = 0;
    load->claimed = 0;
    load->waiting = 0;
    dt_array array;
    order_dims(load, tensor, &array);
    dt_status status =
        dt_staging_open(&load->staging, tensor->storage->device, &array, stored->dtype);
    if (status == DT_OK) {
        int64_t start = stored->offset;
        status = load->ndim == 0 ? add_run(load, start, start + numel * stored->element_bytes)
                                 : add_runs(load, 0, start);
    }
    dt_staging_close(&load->staging);
    free(load);
    return status;
}

dt_status dt_load(const dt_input *input, const dt_stored *stored, const dt_load_options *options,
                  dt_tensor **result) {
    const dt_spec *spec;
    DT_TRY(dt_spec_create(options->mesh, options->placements, options->device,
                          options->dtype == -1 ? stored->dtype : options->dtype, stored->ndim,
                          stored->shape, &spec));
    /* A file holds values, not terms, so Partial axes are made from replicated ones. */
    dt_spec draft = dt_spec_replicated(spec, dt_axes_of_kind(spec, DT_PARTIAL));
    const dt_spec *value_spec;
    DT_TRY(dt_spec_intern(&draft, &value_spec));
    dt_tensor *value;
    DT_TRY(dt_tensor_new(value_spec, &value));
    dt_status status = read_piece(input, stored, value);
    if (status == DT_OK) {
        status = dt_tensor_as(value, spec, result);
    }
    dt_tensor_release(value);
    if (status == DT_OK && spec->mesh) {
        dt_tensor_name(*result);
    }
    return status;
}
