/* Windows along one dim: a halo, and then a lookup on each rank by a table of its own taps. */
#include "ops/images/windows.h"

#include <stdlib.h>

#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/images/halo.h"
#include "tensor/identity.h"
#include "tensor/work.h"

/* ---- The primitives. Ids count from the start of a piece, and its length names nothing. ---- */

enum {
    VALUES,
    IDS,
    DIM,
    OUTLINE
};

/* "ab@d,K@->abK@d", and for the reverse "abK@d,K@,@Z->ab@d". */
static dt_status signature(const dt_call *call, dt_text *text) {
    bool reverse = call->count > OUTLINE;
    int dim = (int)dt_integer_of(call, "dim");
    int later = (int)dt_input(call, VALUES)->ndim - reverse - dim - 1;
    for (int result = 0; result <= 1; result++) {
        dt_add_factors(text, 'a', dim);
        dt_text_add(text, result == reverse ? "@" : "K@");
        dt_add_factors(text, (char)('a' + dim + 1), later);
        dt_text_add(text, "%s", result ? "" : reverse ? ",K@,@Z->" : ",K@->");
    }
    return DT_OK;
}

/* Describes an array as all but the last slice of a longer one. */
static void as_piece(const dt_array *array, int dim, dt_piece *piece) {
    *piece = (dt_piece){.ndim = array->ndim, .numel = dt_product(array->ndim, array->shape)};
    for (int d = 0; d < array->ndim; d++) {
        piece->shape[d] = array->shape[d];
        piece->global[d] = array->shape[d] + (d == dim);
        piece->count[d] = array->shape[d] > 0;
        piece->single[d] = (dt_range){0, array->shape[d]};
        piece->ranges[d] = &piece->single[d];
    }
}

static dt_status take_taps(dt_launch *work) {
    int dim = (int)dt_integer_of(work->call, "dim");
    dt_piece piece;
    as_piece(&work->inputs[VALUES], dim, &piece);
    return work->device->take(work->results, &work->inputs[VALUES], &work->inputs[IDS], dim,
                              &piece);
}

static dt_status put_taps(dt_launch *work) {
    int dim = (int)dt_integer_of(work->call, "dim");
    dt_piece piece;
    as_piece(work->results, dim, &piece);
    return work->device->put(work->results, &work->inputs[VALUES], &work->inputs[IDS], dim, &piece);
}

static void derive_take(dt_backward *b) {
    const dt_operand *in = b->call->arguments;
    const dt_spec *table = b->specs[VALUES];
    int dim = (int)in[DIM].scalar.integer;
    dt_operand grad = dt_chain_recut(b->chain, b->grad, dim + 1, b->specs[IDS], 1);
    b->grads[VALUES] = DT_DO_WIDE(b->chain, "put_taps", grad, in[IDS], in[DIM],
                                  dt_chain_outline(b->chain, table, dim, table->shape[dim]));
}

static void derive_put(dt_backward *b) {
    const dt_operand *in = b->call->arguments;
    int dim = (int)in[DIM].scalar.integer;
    dt_operand grad = dt_chain_recut(b->chain, b->grad, dim, b->specs[OUTLINE], 0);
    b->grads[VALUES] = DT_DO(b->chain, "take_taps", grad, in[IDS], in[DIM]);
}

/* ---- Tables ---- */

static dt_status upload(const dt_work *work) {
    const dt_storage *storage = work->tensors[0]->storage;
    return storage->bytes ? storage->device->upload(storage->data, work->details, storage->bytes)
                          : DT_OK;
}

/* A replicated [taps, count] tensor with no values yet, and in *host the memory to make them in. */
static dt_operand new_table(dt_chain *c, const dt_spec *like, dt_dtype dtype, const dt_windows *w,
                            void **host) {
    dt_spec draft = {like->mesh, like->device, dtype, .ndim = 2, .shape = {w->taps, w->count}};
    dt_operand table = dt_chain_new(c, &draft);
    *host = table.tensor ? calloc((size_t)(w->taps * w->count) + 1, sizeof(dt_element)) : NULL;
    c->status = *host || c->status != DT_OK ? c->status : dt_no_memory();
    return table;
}

/* Frees the host's copy. */
static void send_table(dt_chain *c, dt_operand table, void *host) {
    if (host && c->status == DT_OK) {
        const dt_spec_facts *facts = dt_facts(table.tensor->spec);
        size_t bytes = (size_t)(facts->numel * dt_dtype_size(facts->spec.dtype));
        dt_tensor_set_identity(table.tensor, dt_hash(host, bytes, facts->entry.hash));
        c->status = dt_perform(&(dt_work){DT_WORK_UPLOAD,
                                          "taps",
                                          upload,
                                          {table.tensor},
                                          .writes = 1,
                                          .details = host,
                                          .detail_bytes = bytes});
    }
    free(host);
}

/* The range that a piece's windows read. */
static dt_range span(const dt_windows *w, const int64_t *ids, dt_range windows) {
    dt_range read = {INT64_MAX, INT64_MIN};
    for (const int64_t *row = ids; row < ids + w->taps * w->count; row += w->count) {
        for (int64_t i = windows.lo; i < windows.hi; i++) {
            if (row[i] != DT_NO_TAP) {
                read = (dt_range){dt_min(read.lo, row[i]), dt_max(read.hi, row[i] + 1)};
            }
        }
    }
    return read.lo < read.hi ? read : (dt_range){0, 0};
}

/* What each piece reads of the input. If all of them hold that, it is all that they hold, which
 * spares a copy. */
static dt_ranges find_ranges(dt_chain *c, const dt_windows *w, const int64_t *ids,
                             const dt_spec *input, dt_ranges results) {
    dt_ranges ranges = dt_chain_ranges(c, input, w->dim);
    bool held = true;
    for (int i = 0; held && i < ranges.count && i < results.count; i++) {
        dt_range read = span(w, ids, results.of[i]);
        held = read.lo == read.hi || (read.lo >= ranges.of[i].lo && read.hi <= ranges.of[i].hi);
    }
    for (int i = 0; !held && i < ranges.count && i < results.count; i++) {
        ranges.of[i] = span(w, ids, results.of[i]);
    }
    return ranges;
}

/* The ids for the primitives, which are cut along their windows as `result` is. They count in the
 * halo of `ranges`, which the caller frees. */
static dt_operand make_ids(dt_chain *c, const dt_windows *w, const dt_spec *input,
                           const dt_spec *result, dt_ranges *ranges) {
    void *host;
    dt_operand table = new_table(c, input, DT_INT64, w, &host);
    int64_t *ids = host;
    for (int64_t i = 0; ids && i < w->taps * w->count; i++) {
        ids[i] = w->tap(w, i % w->count, i / w->count).index;
    }
    dt_ranges results = dt_chain_ranges(c, result, w->dim);
    *ranges = ids ? find_ranges(c, w, ids, input, results) : (dt_ranges){0};
    for (int piece = 0; piece < ranges->count && piece < results.count; piece++) {
        dt_range read = ranges->of[piece];
        for (int64_t *row = ids; row < ids + w->taps * w->count; row += w->count) {
            for (int64_t i = results.of[piece].lo; i < results.of[piece].hi; i++) {
                row[i] = (row[i] == DT_NO_TAP ? read.hi : row[i]) - read.lo;
            }
        }
    }
    free(results.of);
    send_table(c, table, host);
    return dt_chain_recut(c, table, 1, result, w->dim);
}

/* ---- Steps ---- */

dt_tap dt_sliding_tap(const dt_windows *windows, int64_t window, int64_t tap) {
    return (dt_tap){window * windows->stride - windows->padding + tap * windows->dilation, 1};
}

static bool is_whole_dim(const dt_windows *w) {
    bool whole = w->count == 1 && w->taps == w->size;
    for (int64_t tap = 0; whole && tap < w->taps; tap++) {
        whole = w->tap(w, 0, tap).index == tap;
    }
    return whole;
}

dt_operand dt_chain_windows(dt_chain *c, dt_operand x, const dt_windows *windows) {
    int dim = windows->dim;
    if (is_whole_dim(windows)) { /* its taps stay where they are, to be reduced there */
        return DT_DO(c, "unsqueeze", x, dt_whole(dim + 1));
    }
    x = dt_chain_unstride(c, x, dim);
    if (!x.tensor) {
        return x;
    }
    dt_spec result = dt_resized(x.tensor->spec, dim, windows->count);
    dt_ranges ranges;
    dt_operand ids = make_ids(c, windows, x.tensor->spec, &result, &ranges);
    dt_operand halo = dt_chain_halo(c, x, dim, ranges, (dt_operand){.scalar = windows->fill});
    free(ranges.of);
    return DT_DO(c, "take_taps", halo, ids, dt_whole(dim));
}

dt_operand dt_chain_sum_at_taps(dt_chain *c, dt_operand values, const dt_windows *windows) {
    int dim = windows->dim;
    values = dt_chain_unstride(c, values, dim + 1);
    if (!values.tensor) {
        return values;
    }
    const dt_spec *given = values.tensor->spec;
    dt_spec like = {given->mesh, given->device, .ndim = dim + 1};
    like.shape[dim] = windows->count;
    dt_copy_cuts(&like, dim, given, dim + 1);
    dt_spec whole = dt_resized(&like, dim, windows->size);
    dt_ranges ranges;
    dt_operand ids = make_ids(c, windows, &whole, &like, &ranges);
    dt_spec halo = dt_chain_cut_to(c, &like, dim, ranges);
    dt_operand sums = DT_DO(c, "put_taps", values, ids, dt_whole(dim),
                            dt_chain_outline(c, &halo, dim, halo.shape[dim]));
    sums = dt_chain_sum_halo(c, sums, dim, ranges, &whole);
    free(ranges.of);
    return sums;
}

dt_operand dt_chain_tap_weights(dt_chain *c, dt_operand x, const dt_windows *windows) {
    if (!x.tensor) {
        return x;
    }
    const dt_spec *like = x.tensor->spec;
    int size = dt_dtype_size(like->dtype);
    void *host;
    dt_operand table = new_table(c, like, like->dtype, windows, &host);
    for (int64_t i = 0; host && i < windows->taps * windows->count; i++) {
        double weight = windows->tap(windows, i % windows->count, i / windows->count).weight;
        dt_element packed = dt_scalar_pack(dt_real(weight), like->dtype);
        memcpy((char *)host + i * size, &packed, (size_t)size);
    }
    send_table(c, table, host);
    for (int d = windows->dim + 1; d < like->ndim; d++) {
        table = DT_DO(c, "unsqueeze", table, dt_whole(-1));
    }
    return table;
}

dt_operand dt_chain_window_sums(dt_chain *c, dt_operand x, const dt_windows *windows, bool weighs) {
    dt_operand terms = dt_chain_windows(c, x, windows);
    if (weighs) {
        dt_operand values = terms;
        terms = DT_DO(c, "mul", values, dt_chain_tap_weights(c, x, windows));
        dt_chain_drop(c, values);
    }
    dt_operand sums = DT_DO(c, "sum", terms, DT_INTS(windows->dim));
    dt_chain_drop(c, terms);
    return sums;
}

dt_operand dt_chain_pick(dt_chain *c, dt_operand x, const dt_windows *windows) {
    dt_operand picked = dt_chain_windows(c, x, windows);
    picked = is_whole_dim(windows) ? DT_DO(c, "clone", picked) : picked;
    return DT_DO(c, "squeeze", picked, dt_whole(windows->dim));
}

#define AT_TAPS DT_TENSOR("values"), DT_TENSOR("ids"), DT_INTEGER("dim")

static dt_op rows[] = {
    {.name = "take_taps",
     .parameters = DT_PARAMETERS(AT_TAPS),
     .write_signature = signature,
     .typing = dt_moving_typing,
     .kernel = take_taps,
     .exact = true,
     .derivative = derive_take,
     .saves = {1 << IDS}},
    {.name = "put_taps",
     .parameters = DT_PARAMETERS(AT_TAPS, DT_TENSOR("outline")),
     .write_signature = signature,
     .typing = dt_moving_typing,
     .kernel = put_taps,
     .derivative = derive_put,
     .saves = {1 << IDS}},
};

DT_OPS("convolution", rows)
