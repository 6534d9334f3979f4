/* Copying what stored pieces share with this rank's pieces.
 *
 * A stored piece is read in rows: the indices of its first dim for which one fits in a block. Rows
 * that the tensor has no part in are skipped. The others are copied straight from the reader's
 * window, as many at a time as it holds. */
#include "io/checkpoint/fetch.h"

#include "io/narrowing.h"

/* Indices that both pieces hold along a dim, by their place in each. */
typedef struct span {
    int64_t from;
    int64_t to;
    int64_t length;
} span;

typedef DT_LIST(span) span_list;

typedef struct walk {
    dt_fetches *fetches;
    const dt_fetch *fetch;
    bool write;
    int row_dim;
    dt_array from; /* the stored piece, which has no address */
    dt_array to;
    span_list spans[DT_MAX_DIMS];
} walk;

/* With no list, it stops at the first. */
static dt_status find_spans(const dt_fetch *fetch, int dim, span_list *list, bool *any) {
    const dt_piece *wanted = dt_tensor_piece(fetch->tensor);
    const dt_range *a = fetch->piece->ranges[dim];
    const dt_range *b = wanted->ranges[dim];
    const dt_range *a_end = a + fetch->piece->count[dim];
    const dt_range *b_end = b + wanted->count[dim];
    int64_t a_before = 0;
    int64_t b_before = 0;
    *any = false;
    while (a < a_end && b < b_end && (list || !*any)) {
        int64_t lo = dt_max(a->lo, b->lo);
        span shared = {a_before + lo - a->lo, b_before + lo - b->lo, dt_min(a->hi, b->hi) - lo};
        if (shared.length > 0) {
            *any = true;
            DT_TRY(list ? DT_LIST_ADD(list, shared) : DT_OK);
        }
        if (a->hi <= b->hi) {
            a_before += a->hi - a->lo;
            a++;
        } else {
            b_before += b->hi - b->lo;
            b++;
        }
    }
    return DT_OK;
}

static dt_status add_piece(dt_fetches *fetches, dt_fetch fetch) {
    bool overlaps = dt_tensor_piece(fetch.tensor)->numel > 0;
    for (int d = 0; overlaps && d < fetch.entry->ndim; d++) {
        DT_TRY(find_spans(&fetch, d, NULL, &overlaps));
    }
    if (!overlaps) {
        return DT_OK;
    }
    if (fetch.tensor->spec->device != DT_DEVICE_CPU && !fetches->scratch) {
        fetches->device = fetch.tensor->storage->device;
        DT_TRY(fetches->device->allocate(fetches->reader->window_bytes, &fetches->scratch));
    }
    DT_TRY(dt_reader_locate(fetches->reader, fetch.entry, fetch.piece, &fetch.offset));
    return DT_LIST_ADD(&fetches->list, fetch);
}

static dt_status in_entry(const dt_manifest_entry *entry, dt_status status) {
    return status == DT_OK ? DT_OK : dt_fail(status, "%.200s: %s", entry->key, dt_last_error());
}

dt_status dt_fetches_add(dt_fetches *fetches, const dt_manifest_entry *entry,
                         const dt_tensor *tensor) {
    for (int64_t p = 0; p < entry->piece_count; p++) {
        DT_TRY(
            in_entry(entry, add_piece(fetches, (dt_fetch){entry, &entry->pieces[p], 0, tensor})));
    }
    return DT_OK;
}

static int64_t step_bytes(const dt_array *array, int dim) {
    return array->stride[dim] * dt_dtype_size(array->dtype);
}

/* The dims before `dim` have their shapes already. */
static dt_status copy_boxes(walk *w, int dim, const char *from, char *to) {
    if (dim == w->to.ndim) {
        w->from.data = (void *)from;
        w->to.data = to;
        return w->fetch->tensor->storage->device->copy(&w->to, &w->from);
    }
    for (int64_t i = 0; i < w->spans[dim].count; i++) {
        span shared = w->spans[dim].items[i];
        w->from.shape[dim] = w->to.shape[dim] = shared.length;
        DT_TRY(copy_boxes(w, dim + 1, from + shared.from * step_bytes(&w->from, dim),
                          to + shared.to * step_bytes(&w->to, dim)));
    }
    return DT_OK;
}

static dt_status copy_rows(walk *w, int64_t rows, const char *from, char *to) {
    const dt_fetches *fetches = w->fetches;
    if (w->fetch->tensor->spec->device != DT_DEVICE_CPU) {
        size_t bytes = (size_t)(rows * step_bytes(&w->from, w->row_dim));
        DT_TRY(fetches->device->upload(fetches->scratch, from, bytes));
        from = fetches->scratch;
    }
    w->from.shape[w->row_dim] = w->to.shape[w->row_dim] = rows;
    return copy_boxes(w, w->row_dim + 1, from, to);
}

/* Parts of these rows may go to other ranks, which share the outcome anyway. */
static dt_status check_rows(const walk *w, int64_t rows, const char *from) {
    if (dt_check_fit(from, rows * w->from.stride[w->row_dim], w->from.dtype, w->to.dtype) !=
        DT_OK) {
        return dt_invalid("%s; it was saved as %s, so load it into a tensor of that dtype",
                          dt_last_error(), dt_dtype_name(w->from.dtype));
    }
    return DT_OK;
}

static dt_status read_dim(walk *w, int dim, int64_t offset, char *to) {
    int64_t step = step_bytes(&w->from, dim);
    for (int64_t i = 0; i < w->spans[dim].count; i++) {
        span shared = w->spans[dim].items[i];
        for (int64_t done = 0, rows = 1; done < shared.length; done += rows) {
            int64_t at = offset + (shared.from + done) * step;
            char *place = to + (shared.to + done) * step_bytes(&w->to, dim);
            if (dim < w->row_dim) {
                DT_TRY(read_dim(w, dim + 1, at, place));
                continue;
            }
            const char *data;
            int64_t bytes;
            DT_TRY(
                dt_reader_view(w->fetches->reader, w->fetch->piece->file, at, step, &data, &bytes));
            rows = dt_min(bytes / step, shared.length - done);
            DT_TRY(w->write ? copy_rows(w, rows, data, place) : check_rows(w, rows, data));
        }
    }
    return DT_OK;
}

static dt_status run_fetch(walk *w, const dt_fetch *fetch) {
    int ndim = fetch->entry->ndim;
    w->fetch = fetch;
    dt_tensor_array(fetch->tensor, &w->to);
    w->from = (dt_array){.dtype = fetch->entry->dtype, .stride = {1}};
    dt_dense_strides(ndim, fetch->piece->shape, w->from.stride);
    w->spans[0].count = 0;
    for (int d = 0; d < ndim; d++) {
        bool any;
        w->spans[d].count = 0;
        w->from.shape[d] = w->to.shape[d] = 1;
        DT_TRY(find_spans(fetch, d, &w->spans[d], &any));
    }
    if (ndim == 0) {
        w->to.stride[0] = 1;
        DT_TRY(DT_LIST_ADD(&w->spans[0], ((span){0, 0, 1})));
    }
    w->from.ndim = w->to.ndim = (int16_t)dt_max(ndim, 1);
    int64_t block_bytes = w->fetches->reader->manifest.files[fetch->piece->file].block_bytes;
    w->row_dim = 0;
    while (step_bytes(&w->from, w->row_dim) > block_bytes) {
        w->row_dim++;
    }
    return read_dim(w, 0, fetch->offset, w->to.data);
}

static int compare_places(const void *a, const void *b) {
    const dt_fetch *first = a;
    const dt_fetch *second = b;
    int64_t order = first->piece->file - second->piece->file;
    order = order ? order : first->offset - second->offset;
    return (order > 0) - (order < 0);
}

dt_status dt_fetches_run(dt_fetches *fetches, bool write) {
    if (fetches->list.count == 0) {
        return DT_OK;
    }
    qsort(fetches->list.items, (size_t)fetches->list.count, sizeof(dt_fetch), compare_places);
    walk w = {.fetches = fetches, .write = write};
    dt_status status = DT_OK;
    for (int64_t i = 0; status == DT_OK && i < fetches->list.count; i++) {
        status = in_entry(fetches->list.items[i].entry, run_fetch(&w, &fetches->list.items[i]));
    }
    for (int d = 0; d < DT_MAX_DIMS; d++) {
        free(w.spans[d].items);
    }
    return status;
}

void dt_fetches_destroy(dt_fetches *fetches) {
    if (fetches->scratch) {
        fetches->device->release(fetches->scratch, fetches->reader->window_bytes);
    }
    free(fetches->list.items);
    *fetches = (dt_fetches){.reader = fetches->reader};
}
