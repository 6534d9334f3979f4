/* Copies of a tensor that are written, added to or reduced at ids. Of equal ids in a write, the
 * last wins. */
#include <inttypes.h>

#include "dispatch/derivative.h"
#include "ops/indexing/ids.h"

enum {
    X,
    DIM,
    IDS,
    SOURCE
};

/* In the order of the choices of "reduce". */
typedef enum combination {
    SUM,
    PRODUCT,
    MEAN,
    LARGEST,
    SMALLEST,
    LAST
} combination;

/* All have one number of dims, and differ only along `dim`. The source has the shape of the ids. */
typedef struct writes {
    dt_operand x;
    dt_operand dim;
    dt_operand ids;
    dt_operand source;
    dt_operand outline; /* of x's dim */
} writes;

static dt_status check_source(const dt_call *call) {
    DT_TRY(dt_check_mesh(call));
    return dt_check_source_dtype(dt_input(call, X), dt_input(call, SOURCE));
}

/* A dtype in which the kernels add, and lose no digits. */
static dt_operand for_sums(dt_chain *c, dt_operand x) {
    dt_dtype dtype = x.tensor ? x.tensor->spec->dtype : DT_BOOL;
    if (c->status == DT_OK && dtype == DT_COMPLEX64) {
        c->status = dt_invalid("does not take complex64");
    }
    return dt_chain_cast(c, x, dtype == DT_BOOL ? DT_INT64 : dt_math_dtype(dtype));
}

static dt_operand ones_like(dt_chain *c, dt_operand ids) {
    if (!ids.tensor) {
        return ids;
    }
    dt_spec draft = dt_spec_reduced(ids.tensor->spec);
    draft.dtype = DT_INT64;
    return dt_chain_full(c, &draft, dt_integer(1));
}

/* ---- Single elements ---- */

static dt_operand at_ids(dt_chain *c, const char *name, dt_operand values, const writes *w) {
    return DT_DO(c, name, values, w->ids, w->outline, w->dim);
}

/* Left to itself, dispatch would move nothing at first, and make a Partial as large as all of x.
 * Ids that are no more than x's elements go to its pieces instead. */
static dt_operand move_to_pieces(dt_chain *c, dt_operand ids, const dt_spec *x, int dim) {
    if (!ids.tensor || !dt_sharded_axes(x) || ids.tensor->spec->shape[dim] > x->shape[dim]) {
        return ids;
    }
    dt_spec draft = dt_spec_replicated(x, dt_axes_cutting(x, dim) | dt_axes_of_kind(x, DT_PARTIAL));
    draft.shape[dim] = ids.tensor->spec->shape[dim];
    draft.dtype = ids.tensor->spec->dtype;
    return dt_chain_move(c, ids, &draft);
}

/* Each element finds the place of the last id that names it, and reads the source there. */
static dt_operand write_last(dt_chain *c, const writes *w) {
    const dt_spec *ids = w->ids.tensor->spec;
    dt_operand x = w->x;
    dt_operand dim = w->dim;
    dt_operand source = w->source;
    if (ids->shape[dim.scalar.integer] == 0) {
        return dt_chain_cat(c, x, source, dim.scalar.integer);
    }
    dt_operand places = DT_DO(c, "expand", dt_chain_arange(c, ids, (int)dim.scalar.integer, 0, 1),
                              dt_list(ids->ndim, ids->shape));
    dt_operand last = DT_DO(c, "scatter_maxima", places, w->ids, w->outline, dim, dt_whole(true));
    return DT_EVALUATE(c, "at = last; where(at < 0, x, gather(source, dim, maximum(at, 0)))", last,
                       x, source, dim);
}

static dt_operand combine(dt_chain *c, const writes *w, combination how, bool include_self) {
    static const dt_reduction reductions[] = {DT_SUM, DT_PRODUCT, DT_SUM, DT_MAX, DT_MIN};
    dt_operand x = how >= LARGEST ? w->x : for_sums(c, w->x);
    dt_operand source = how >= LARGEST ? w->source : for_sums(c, w->source);
    dt_operand counts = dt_none();
    if (how == MEAN || !include_self) {
        counts = dt_chain_reduce_partials(c, at_ids(c, "scatter_sums", ones_like(c, w->ids), w));
    }
    if (c->status != DT_OK || !x.tensor) {
        return x;
    }
    dt_dtype dtype = x.tensor->spec->dtype;
    if (!include_self) {
        dt_operand identity = {.scalar = dt_identity(reductions[how], dtype)};
        x = DT_EVALUATE(c, "masked_fill(x, counts > 0, identity)", x, counts, identity);
    }
    if (how >= LARGEST) {
        return DT_DO(c, "scatter_extremes", x, w->dim, w->ids, source, dt_whole(how == LARGEST));
    }
    if (how == PRODUCT) {
        return DT_DO(c, "mul", x, at_ids(c, "scatter_products", source, w));
    }
    dt_operand total = DT_DO(c, "add", x, at_ids(c, "scatter_sums", source, w));
    if (how == SUM) {
        return total;
    }
    counts = DT_DO(c, include_self ? "add" : "maximum", counts, dt_whole(1));
    return DT_DO(c, dt_dtype_kind(dtype) == DT_KIND_FLOAT ? "div" : "floor_divide", total, counts);
}

static dt_operand outline_of(dt_chain *c, const dt_spec *x, int dim) {
    return dt_chain_outline(c, x, dim, x->ndim ? x->shape[dim] : 1);
}

static dt_status scatter_extremes(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    const dt_operand *in = call->arguments;
    bool largest = dt_integer_of(call, "largest");
    dt_operand outline = outline_of(&c, dt_input(call, X), (int)in[DIM].scalar.integer);
    dt_operand extremes = DT_DO(&c, largest ? "scatter_maxima" : "scatter_minima", in[SOURCE],
                                in[IDS], outline, in[DIM]);
    return dt_chain_end(&c, DT_DO(&c, largest ? "maximum" : "minimum", in[X], extremes), result);
}

/* Ties share the gradient. A NaN equals nothing, but it is the extreme wherever there is one. */
static void extremes_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand x = b->call->arguments[X];
    dt_operand dim = b->call->arguments[DIM];
    dt_operand ids = b->call->arguments[IDS];
    dt_operand source = b->call->arguments[SOURCE];
    dt_operand result = b->result;
    dt_operand own = DT_EVALUATE(c, "x == result | isnan(x)", x, result);
    dt_operand tied = DT_EVALUATE(c, "source == gather(result, dim, ids) | isnan(source)", source,
                                  result, dim, ids);
    dt_operand ties = DT_DO(c, "scatter_sums", dt_chain_cast(c, tied, DT_INT64), ids,
                            outline_of(c, b->specs[X], (int)dim.scalar.integer), dim);
    dt_operand share = DT_DO(c, "div", b->grad, DT_DO(c, "add", ties, own));
    if (b->wanted[X]) {
        b->grads[X] = DT_EVALUATE(c, "where(own, share, 0)", own, share);
    }
    if (b->wanted[SOURCE]) {
        b->grads[SOURCE] =
            DT_EVALUATE(c, "where(tied, gather(share, dim, ids), 0)", tied, share, dim, ids);
    }
}

/* A copy of x with `part` at the start of every dim. */
static dt_operand pasted(dt_chain *c, dt_operand x, dt_operand part) {
    const dt_spec *spec = x.tensor->spec;
    if (!part.tensor || dt_facts(part.tensor->spec)->numel == dt_facts(spec)->numel) {
        return dt_chain_reshape(c, dt_facts(spec)->numel ? part : DT_DO(c, "clone", x), spec->ndim,
                                spec->shape);
    }
    dt_selector selectors[DT_MAX_DIMS];
    for (int d = 0; d < spec->ndim; d++) {
        selectors[d] = (dt_selector){0, part.tensor->spec->shape[d], 1};
    }
    dt_operand copy = DT_DO(c, "clone", x);
    dt_operand window = dt_list(3 * spec->ndim, (const int64_t *)selectors);
    DT_DO_IN_PLACE(c, "assign", copy, part, window);
    return copy;
}

static dt_operand scattered(dt_chain *c, writes w, combination how, bool include_self) {
    if (c->status != DT_OK) {
        return w.x;
    }
    int dim = (int)w.dim.scalar.integer;
    dt_operand whole = w.x;
    const dt_spec *ids = w.ids.tensor->spec;
    w.x = dt_chain_covered(c, whole, ids, dim);
    w.source = dt_chain_covered(c, w.source, ids, -1);
    w.ids = dt_chain_with_a_dim(c, w.ids);
    w.outline = outline_of(c, whole.tensor->spec, dim);
    if (w.x.tensor && (how != SUM || !include_self)) {
        w.ids = move_to_pieces(c, w.ids, w.x.tensor->spec, dim);
        w.source = move_to_pieces(c, w.source, w.x.tensor->spec, dim);
    }
    if (c->status != DT_OK) {
        return w.x;
    }
    dt_operand part = how == LAST ? write_last(c, &w) : combine(c, &w, how, include_self);
    return pasted(c, whole, dt_chain_cast(c, part, whole.tensor->spec->dtype));
}

static dt_status scatter_as(const dt_call *call, combination how, bool include_self,
                            dt_tensor **result) {
    const dt_spec *x = dt_input(call, X);
    const dt_spec *ids = dt_input(call, IDS);
    dt_operand source = call->arguments[SOURCE];
    bool is_value = call->op->parameters[SOURCE].type == DT_TYPE_OPERAND &&
                    (!source.tensor || source.tensor->spec->ndim == 0);
    int dim;
    DT_TRY(dt_named_dim(x, call, &dim));
    DT_TRY(dt_check_ids(ids));
    DT_TRY(is_value ? DT_OK : check_source(call));
    dt_chain c = {0};
    if (dt_facts(ids)->numel == 0 && ids->ndim != x->ndim) { /* these fit any tensor */
        return dt_chain_end(&c, DT_DO(&c, "clone", call->arguments[X]), result);
    }
    DT_TRY(dt_check_covers(x, ids, dim));
    DT_TRY(is_value ? DT_OK : dt_check_covers(source.tensor->spec, ids, -1));
    if (is_value) {
        source = DT_DO(&c, "expand", dt_chain_scalar(&c, source, x, x->dtype),
                       dt_list(ids->ndim, ids->shape));
    }
    writes w = {call->arguments[X], dt_whole(dim), call->arguments[IDS], .source = source};
    return dt_chain_end(&c, scattered(&c, w, how, include_self), result);
}

static dt_status scatter(const dt_call *call, dt_tensor **result) {
    static const combination choices[] = {LAST, SUM, PRODUCT};
    return scatter_as(call, choices[dt_integer_of(call, "reduce")], true, result);
}

static dt_status scatter_add(const dt_call *call, dt_tensor **result) {
    return scatter_as(call, SUM, true, result);
}

static dt_status scatter_reduce(const dt_call *call, dt_tensor **result) {
    return scatter_as(call, (combination)dt_integer_of(call, "reduce"),
                      dt_integer_of(call, "include_self"), result);
}

/* ---- Slices ---- */

static dt_status check_slices(const dt_call *call, bool has_source, int *dim) {
    const dt_spec *x = dt_input(call, X);
    const dt_spec *ids = dt_input(call, IDS);
    DT_TRY(dt_named_dim(x, call, dim));
    DT_TRY(dt_check_ids(ids));
    if (ids->ndim > 1) {
        return dt_invalid("ids must be 1-D, but their shape is %s", dt_shape_text_of(ids).chars);
    }
    if (!has_source) {
        return DT_OK;
    }
    const dt_spec *source = dt_input(call, SOURCE);
    dt_spec needed = *x;
    needed.shape[*dim] = dt_facts(ids)->numel;
    bool fits = dt_max(source->ndim, 1) == dt_max(x->ndim, 1);
    for (int d = 0; fits && d < dt_max(x->ndim, 1); d++) {
        fits = needed.shape[d] == (source->ndim ? source->shape[d] : 1);
    }
    if (!fits) {
        return dt_invalid("the source needs the shape %s, with a slice for each id, but has %s",
                          dt_shape_text((int)dt_max(x->ndim, 1), needed.shape).chars,
                          dt_shape_text_of(source).chars);
    }
    return check_source(call);
}

static dt_status index_add(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, X);
    int dim;
    DT_TRY(check_slices(call, true, &dim));
    double alpha = dt_real_of(call, "alpha");
    bool is_whole = alpha == floor(alpha) && fabs(alpha) <= 0x1p53;
    if (!is_whole && dt_dtype_kind(spec->dtype) < DT_KIND_FLOAT) {
        return dt_invalid("alpha must be a whole number for %s, not %g", dt_dtype_name(spec->dtype),
                          alpha);
    }
    dt_chain c = {0};
    dt_operand source = for_sums(&c, dt_chain_with_a_dim(&c, call->arguments[SOURCE]));
    if (alpha != 1) {
        source = DT_DO(&c, "mul", source, is_whole ? dt_whole((int64_t)alpha) : dt_number(alpha));
    }
    dt_operand sums = DT_DO(&c, "put_sums", source, dt_chain_with_a_dim(&c, call->arguments[IDS]),
                            outline_of(&c, spec, dim), dt_whole(dim));
    dt_operand total = DT_DO(&c, "add", for_sums(&c, call->arguments[X]),
                             dt_chain_reshape(&c, sums, spec->ndim, spec->shape));
    return dt_chain_end(&c, dt_chain_cast(&c, total, spec->dtype), result);
}

static dt_status index_reduce(const dt_call *call, dt_tensor **result) {
    const dt_spec *source = dt_input(call, SOURCE);
    int dim;
    DT_TRY(check_slices(call, true, &dim));
    dt_chain c = {0};
    dt_operand ids =
        dt_chain_along(&c, dt_chain_with_a_dim(&c, call->arguments[IDS]), dim, source->ndim);
    ids = source->ndim ? DT_DO(&c, "expand", ids, dt_list(source->ndim, source->shape)) : ids;
    writes w = {call->arguments[X], dt_whole(dim), ids, .source = call->arguments[SOURCE]};
    combination how = (combination)dt_integer_of(call, "reduce");
    return dt_chain_end(&c, scattered(&c, w, how, dt_integer_of(call, "include_self")), result);
}

static dt_status index_fill(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, X);
    dt_operand value = call->arguments[SOURCE];
    int dim;
    DT_TRY(check_slices(call, false, &dim));
    if (value.tensor && value.tensor->spec->ndim > 0) {
        return dt_invalid("a tensor as the value must be 0-d; see index_copy");
    }
    dt_chain c = {0};
    dt_operand ids = dt_chain_wrap_ids(&c, dt_chain_with_a_dim(&c, call->arguments[IDS]),
                                       spec->ndim ? spec->shape[dim] : 1);
    dt_operand counts =
        DT_DO(&c, "put_sums", ones_like(&c, ids), ids, outline_of(&c, spec, dim), dt_whole(0));
    dt_operand named = dt_chain_along(&c, DT_EVALUATE(&c, "counts > 0", counts), dim, spec->ndim);
    named = spec->ndim ? named : DT_DO(&c, "squeeze", named);
    return dt_chain_end(&c, DT_DO(&c, "masked_fill", call->arguments[X], named, value), result);
}

static dt_status put(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, X);
    int64_t count = dt_facts(dt_input(call, 1))->numel;
    if (count != dt_facts(dt_input(call, 2))->numel) {
        return dt_invalid("%" PRId64 " ids need as many values, but the source has %" PRId64, count,
                          dt_facts(dt_input(call, 2))->numel);
    }
    dt_chain c = {0};
    dt_operand ids = dt_chain_wrap_ids(&c, call->arguments[1], dt_facts(spec)->numel);
    dt_operand written = DT_DO(&c, dt_integer_of(call, "accumulate") ? "index_add" : "index_copy",
                               DT_DO(&c, "flatten", call->arguments[X]), dt_whole(0),
                               DT_DO(&c, "flatten", ids), DT_DO(&c, "flatten", call->arguments[2]));
    return dt_chain_end(&c, dt_chain_reshape(&c, written, spec->ndim, spec->shape), result);
}

#define WRITE(op, text, ...)                                                                  \
    {                                                                                         \
        .name = #op, .doc = (text), .parameters = DT_PARAMETERS(DT_TENSOR("x"), __VA_ARGS__), \
        .compose = (op), .in_place = true, .domain = "ids"                                    \
    }
#define ELEMENTS DT_INTEGER("dim"), DT_TENSOR("ids", .doc = "with as many dims as x")
#define SLICES DT_INTEGER("dim"), DT_TENSOR("ids", .doc = "1-D")
#define REDUCING                                                                    \
    DT_TENSOR("source"), DT_CHOICE("reduce", .choices = "sum|prod|mean|amax|amin"), \
        DT_BOOLEAN("include_self", .keyword = true, .initial = true,                \
                   .doc = "whether x's own value counts where an id names it")

static dt_op rows[] = {
    WRITE(scatter,
          "For a matrix and dim 1, a copy of x with each source[i][j] written to its element "
          "[i][ids[i][j]]. If ids repeat, the last wins.",
          ELEMENTS, DT_OPERAND("source", .doc = "a tensor, or one value for all the ids"),
          DT_CHOICE("reduce", .keyword = true, .choices = "none|add|multiply")),
    WRITE(scatter_add,
          "For a matrix and dim 1, a copy of x with each source[i][j] added to its element "
          "[i][ids[i][j]].",
          ELEMENTS, DT_TENSOR("source")),
    WRITE(scatter_reduce, "Like scatter, but the values that meet at an element are reduced.",
          ELEMENTS, REDUCING),
    WRITE(index_add, "A copy of x with slice i of the source, times alpha, added to slice ids[i].",
          SLICES, DT_TENSOR("source"), DT_REAL("alpha", .keyword = true, .initial = 1)),
    WRITE(index_reduce, "Like index_add, with any reduction.", SLICES, REDUCING),
    WRITE(index_fill, "A copy of x with the value in the slices that the ids name.", SLICES,
          DT_OPERAND("value")),
    WRITE(put, "A copy of x with the source at the row-major indices `ids`. The last one wins.",
          DT_TENSOR("ids"), DT_TENSOR("source"),
          DT_BOOLEAN("accumulate", DT_EITHER, .doc = "whether to add")),
    {.name = "scatter_extremes",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"), ELEMENTS, DT_TENSOR("source"), DT_BOOLEAN("largest")),
     .compose = scatter_extremes,
     .derivative = extremes_derivative,
     .saves = {[X] = 13 | DT_RESULT, [SOURCE] = 13 | DT_RESULT}},
};

DT_OPS("lookup", rows)
