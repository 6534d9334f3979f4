/* Writing slices at ids, as into a KV cache. The ids and the source are whole along the dim, so
 * where x is cut along it, each rank writes the slices that it holds. Of equal ids the last wins.
 */
#include <inttypes.h>

#include "dispatch/derivative.h"
#include "ops/indexing/ids.h"

enum {
    X,
    DIM,
    IDS,
    SOURCE
};

static dt_status typing(const dt_call *call, dt_typing *result) {
    const dt_operand *ids = &call->arguments[IDS];
    dt_dtype dtype = dt_input(call, X)->dtype;
    DT_TRY(dt_check_source_dtype(dt_input(call, X), dt_input(call, SOURCE)));
    if (!ids->tensor && ids->scalar.kind != DT_KIND_INTEGER) {
        return dt_invalid("ids must be a whole number, or a tensor of integers");
    }
    *result = (dt_typing){dtype, DT_INT64, dtype}; /* the only number among the operands is an id */
    return ids->tensor ? dt_check_ids(ids->tensor->spec) : DT_OK;
}

/* "abc,Z,aZc->abc", or "abc,,aZc->abc" for a single id. */
static dt_status signature(const dt_call *call, dt_text *text) {
    const dt_spec *x = dt_input(call, X);
    const dt_spec *source = dt_input(call, SOURCE);
    bool is_list = call->arguments[IDS].tensor && dt_input(call, IDS)->ndim > 0;
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), x->ndim, &dim));
    if (!is_list && source->ndim == x->ndim && source->shape[dim] != 1) {
        return dt_invalid("one id takes a source of size 1 in dim %d, not %" PRId64
                          "; give a 1-D tensor with an id for each slice",
                          dim, source->shape[dim]);
    }
    dt_add_factors(text, 'a', (int)x->ndim);
    dt_text_add(text, is_list ? ",Z," : ",,");
    dt_add_factors_except(text, x, dim, 'Z');
    dt_text_add(text, "->");
    dt_add_factors(text, 'a', (int)x->ndim);
    return DT_OK;
}

/* ---- As formulas ---- */

/* Int64 vectors, which are whole on every rank. */
typedef struct writes {
    int dim;
    dt_operand ids;
    dt_operand places;  /* 1, 2, ... for each id */
    dt_operand writers; /* for each slice of x, the place of the last id that names it, or 0 */
} writes;

static writes find_writes(dt_chain *c, const dt_call *call, const dt_spec *source,
                          const int64_t *shape_of_x) {
    writes w = {.dim = (int)((dt_integer_of(call, "dim") + source->ndim) % source->ndim)};
    dt_spec vector = dt_vector_like(source, -1, source->shape[w.dim]);
    w.places = dt_chain_arange(c, &vector, 0, 1, 1);
    w.ids = DT_DO(c, "add", dt_chain_full(c, &vector, dt_integer(0)), call->arguments[IDS]);
    w.ids = dt_chain_move(c, w.ids, &vector);
    dt_operand outline = dt_chain_outline(c, source, -1, shape_of_x[w.dim]);
    w.writers = DT_DO(c, "scatter_maxima", w.places, w.ids, outline, dt_whole(0), dt_whole(true));
    w.writers = DT_DO(c, "maximum", w.writers, dt_whole(0));
    return w;
}

/* It passes over the whole piece, where a fast kernel touches only the slices that it writes. */
static void choose_slices(dt_chain *c, const dt_call *call, const dt_launch *launch,
                          dt_operand *results) {
    const dt_operand *in = call->arguments;
    const dt_piece *piece = launch->result_piece;
    writes w = find_writes(c, call, dt_input(call, SOURCE), piece->global);
    if (dt_input(call, SOURCE)->shape[w.dim] == 0) {
        results[0] = DT_DO(c, "clone", in[X]);
        return;
    }
    dt_operand held = dt_chain_slice(c, w.writers, 0, 0, 0);
    for (int64_t i = 0; i < piece->count[w.dim]; i++) {
        dt_range range = piece->ranges[w.dim][i];
        held = dt_chain_cat(c, held, dt_chain_slice(c, w.writers, 0, range.lo, range.hi), 0);
    }
    dt_operand rows = DT_DO(c, "maximum", DT_DO(c, "sub", held, dt_whole(1)), dt_whole(0));
    dt_operand written = dt_chain_along(c, DT_DO(c, "gt", held, dt_whole(0)), w.dim, piece->ndim);
    results[0] = DT_DO(c, "where", written,
                       DT_DO(c, "index_select", in[SOURCE], dt_whole(w.dim), rows), in[X]);
}

static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_spec *x = b->specs[X];
    writes w = find_writes(c, b->call, b->specs[SOURCE], x->shape);
    if (b->wanted[X]) {
        dt_operand kept = dt_chain_along(c, DT_DO(c, "eq", w.writers, dt_whole(0)), w.dim, x->ndim);
        b->grads[X] = DT_DO(c, "where", kept, b->grad, dt_whole(0));
    }
    if (b->wanted[SOURCE]) {
        dt_operand writer = DT_DO(c, "index_select", w.writers, dt_whole(0), w.ids);
        dt_operand used = dt_chain_along(c, DT_DO(c, "eq", writer, w.places), w.dim, x->ndim);
        dt_operand slices = DT_DO(c, "index_select", b->grad, dt_whole(w.dim), w.ids);
        b->grads[SOURCE] = DT_DO(c, "where", used, slices, dt_whole(0));
    }
}

static dt_op rows[] = {
    {.name = "index_copy",
     .doc = "A copy of x in which slice ids[i] of a dim is slice i of the source. If ids repeat, "
            "the last wins. In place, as on a KV cache, only those slices are written.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"),
                                 DT_OPERAND("ids", .doc = "1-D, or one id as a number or 0-d"),
                                 DT_TENSOR("source", .doc = "x's shape, with a slice for each id")),
     .in_place = true,
     .domain = "ids",
     .write_signature = signature,
     .typing = typing,
     .fallback = choose_slices,
     .passes = DT_ANY_REDUCTION,
     .joins = 1 << X | 1 << SOURCE,
     .exact = true,
     .derivative = derivative,
     .any_precision = true,
     .saves = {[X] = 1 << IDS, [SOURCE] = 1 << IDS}},
};

DT_OPS("lookup", rows)
