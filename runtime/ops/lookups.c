/* Lookups by id, and their reverses, which add at ids. When the table is sharded, each rank looks
 * up the ids that it holds, and the result is a Partial sum. */
#include "dispatch/derivative.h"
#include "dispatch/steps.h"

static dt_status moving(const dt_spec *values, const dt_spec *ids, dt_typing *typing) {
    *typing = (dt_typing){values->dtype, values->dtype, values->dtype};
    return dt_check_ids(ids);
}

static dt_status values_then_ids(const dt_call *call, dt_typing *typing) {
    return moving(dt_input(call, 0), dt_argument_of(call, "ids")->tensor->spec, typing);
}

/* The row `name` adds the gradient at the ids, straight into the table's shards. */
static void add_at_ids(dt_backward *b, const char *name, int table, int64_t dim) {
    const dt_spec *spec = b->specs[table];
    dim += dim < 0 ? spec->ndim : 0;
    dt_operand outline = dt_chain_outline(b->chain, spec, (int)dim, spec->shape[dim]);
    b->grads[table] = DT_DO_WIDE(b->chain, name, b->grad, *dt_argument_of(b->call, "ids"), outline,
                                 dt_whole(dim));
}

/* ---- Slices ---- */

static dt_status embedding_typing(const dt_call *call, dt_typing *typing) {
    return moving(dt_input(call, 1), dt_input(call, 0), typing);
}

static dt_status embedding(dt_launch *work) {
    return work->device->take(work->results, &work->inputs[1], &work->inputs[0], 0,
                              work->pieces[1]);
}

static void embedding_derivative(dt_backward *b) {
    add_at_ids(b, "put", 1, 0);
}

/* "abc,z->azc" */
static dt_status index_select_signature(const dt_call *call, dt_text *text) {
    const dt_spec *table = dt_input(call, 0);
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), table->ndim, &dim));
    dt_add_factors(text, 'a', (int)table->ndim);
    dt_text_add(text, ",z->");
    dt_add_factors_except(text, table, dim, 'z');
    return DT_OK;
}

static dt_status index_select(dt_launch *work) {
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(work->call, "dim"), work->inputs[0].ndim, &dim));
    return work->device->take(work->results, &work->inputs[0], &work->inputs[2], dim,
                              work->pieces[0]);
}

static void index_select_derivative(dt_backward *b) {
    add_at_ids(b, "put", 0, dt_integer_of(b->call, "dim"));
}

/* Values, ids and an outline: "abcd,bc,vZ->avd". */
static dt_status put_signature(const dt_call *call, dt_text *text) {
    int ndim = (int)dt_input(call, 0)->ndim;
    int first = (int)dt_integer_of(call, "dim");
    int end = first + (int)dt_input(call, 1)->ndim;
    dt_add_factors(text, 'a', ndim);
    dt_text_add(text, ",");
    dt_add_factors(text, (char)('a' + first), end - first);
    dt_text_add(text, ",vZ->");
    dt_add_factors(text, 'a', first);
    dt_text_add(text, "v");
    dt_add_factors(text, (char)('a' + end), ndim - end);
    return DT_OK;
}

static dt_status put(dt_launch *work) {
    return work->device->put(work->results, &work->inputs[0], &work->inputs[1],
                             (int)dt_integer_of(work->call, "dim"), work->result_piece);
}

/* ---- Single elements. The primitives take a dim that counts from 0 ---- */

/* "abc,azc->azc" */
static dt_status gather_signature(const dt_call *call, dt_text *text) {
    const dt_spec *table = dt_input(call, 0);
    dt_text ids = {""};
    dt_add_factors_except(&ids, table, (int)dt_integer_of(call, "dim"), 'z');
    dt_add_factors(text, 'a', (int)table->ndim);
    dt_text_add(text, ",%s->%s", ids.chars, ids.chars);
    return DT_OK;
}

static dt_status gather_elements(dt_launch *work) {
    return work->device->gather(work->results, &work->inputs[0], &work->inputs[1],
                                (int)dt_integer_of(work->call, "dim"), work->pieces[0]);
}

static void gather_derivative(dt_backward *b) {
    add_at_ids(b, "scatter", 0, dt_integer_of(b->call, "dim"));
}

/* Values, ids and an outline: "abc,abc,vZ->avc". */
static dt_status scatter_signature(const dt_call *call, dt_text *text) {
    const dt_spec *values = dt_input(call, 0);
    dt_text dims = {""};
    dt_add_factors(&dims, 'a', (int)values->ndim);
    dt_text_add(text, "%s,%s,vZ->", dims.chars, dims.chars);
    dt_add_factors_except(text, values, (int)dt_integer_of(call, "dim"), 'v');
    return DT_OK;
}

static dt_status scatter(dt_launch *work) {
    return work->device->scatter(work->results, &work->inputs[0], &work->inputs[1],
                                 (int)dt_integer_of(work->call, "dim"), work->result_piece);
}

static void scatter_derivative(dt_backward *b) {
    b->grads[0] = DT_DO(b->chain, "gather_elements", b->grad, b->call->arguments[1],
                        *dt_argument_of(b->call, "dim"));
}

/* As in PyTorch, the ids may be smaller than x, except along `free_dim`, where any size will do. */
static dt_status check_covers(const dt_spec *x, const dt_spec *ids, int free_dim) {
    bool fits = dt_max(x->ndim, 1) == dt_max(ids->ndim, 1);
    for (int d = 0; fits && d < dt_max(x->ndim, 1); d++) {
        fits = d == free_dim || (ids->ndim ? ids->shape[d] : 1) <= (x->ndim ? x->shape[d] : 1);
    }
    if (!fits) {
        return dt_invalid(
            "ids of shape %s do not fit a tensor of shape %s: they need as many dims, "
            "and no larger ones%s",
            dt_shape_text((int)ids->ndim, ids->shape).chars,
            dt_shape_text((int)x->ndim, x->shape).chars,
            free_dim < 0 ? "" : " except the one that they index");
    }
    return DT_OK;
}

static dt_operand with_a_dim(dt_chain *c, dt_operand x) {
    int64_t one = 1;
    return x.tensor && x.tensor->spec->ndim == 0 ? dt_chain_reshape(c, x, 1, &one) : x;
}

/* The part of x that the ids cover. */
static dt_operand covered(dt_chain *c, dt_operand x, const dt_spec *ids, int free_dim) {
    x = with_a_dim(c, x);
    for (int d = 0; x.tensor && d < x.tensor->spec->ndim; d++) {
        int64_t size = ids->ndim ? ids->shape[d] : 1;
        if (d != free_dim && size < x.tensor->spec->shape[d]) {
            x = dt_chain_slice(c, x, d, 0, size);
        }
    }
    return x;
}

/* The reverse: zeros at the ends of the dims where x is smaller than `shape`. */
static dt_operand padded(dt_chain *c, dt_operand x, const int64_t *shape) {
    for (int d = 0; x.tensor && d < x.tensor->spec->ndim; d++) {
        dt_spec draft = dt_spec_replicated(x.tensor->spec, dt_axes_cutting(x.tensor->spec, d));
        draft.shape[d] = shape[d] - draft.shape[d];
        if (draft.shape[d] > 0) {
            x = dt_chain_cat(c, x, dt_chain_full(c, &draft, dt_integer(0)), d);
        }
    }
    return x;
}

enum {
    IDS = 2,
    SOURCE
};

static dt_status gather(const dt_call *call, dt_tensor **result) {
    const dt_spec *ids = dt_input(call, IDS);
    int dim;
    DT_TRY(dt_named_dim(dt_input(call, 0), call, &dim));
    DT_TRY(check_covers(dt_input(call, 0), ids, dim));
    dt_chain c = {0};
    dt_operand table = covered(&c, call->arguments[0], ids, dim);
    dt_operand found =
        DT_DO(&c, "gather_elements", table, with_a_dim(&c, call->arguments[IDS]), dt_whole(dim));
    return dt_chain_end(&c, dt_chain_reshape(&c, found, ids->ndim, ids->shape), result);
}

static dt_status check_scatter(const dt_call *call, int *dim) {
    const dt_spec *x = dt_input(call, 0);
    const dt_spec *source = dt_input(call, SOURCE);
    const dt_mesh *mesh;
    DT_TRY(dt_common_mesh(call, &mesh));
    DT_TRY(dt_named_dim(x, call, dim));
    if (x->dtype != source->dtype) {
        return dt_invalid("the source must have the tensor's dtype, %s, not %s; cast with to()",
                          dt_dtype_name(x->dtype), dt_dtype_name(source->dtype));
    }
    if (x->dtype == DT_BOOL || x->dtype == DT_COMPLEX64) {
        return dt_invalid("does not take %s", dt_dtype_name(x->dtype));
    }
    DT_TRY(check_covers(x, dt_input(call, IDS), *dim));
    return check_covers(source, dt_input(call, IDS), -1);
}

static dt_status scatter_add(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    int dim;
    DT_TRY(check_scatter(call, &dim));
    dt_chain c = {0};
    dt_operand source =
        dt_chain_widen(&c, covered(&c, call->arguments[SOURCE], dt_input(call, IDS), -1));
    dt_operand ids = with_a_dim(&c, call->arguments[IDS]);
    dt_operand outline = dt_chain_outline(&c, spec, dim, spec->ndim ? spec->shape[dim] : 1);
    dt_operand sums = DT_DO(&c, "scatter", source, ids, outline, dt_whole(dim));
    sums = dt_chain_reshape(&c, padded(&c, sums, spec->shape), spec->ndim, spec->shape);
    dt_operand total = DT_DO(&c, "add", dt_chain_widen(&c, call->arguments[0]), sums);
    return dt_chain_end(&c, dt_chain_cast(&c, total, spec->dtype), result);
}

#define X_DIM_IDS(text) DT_TENSOR("x"), DT_INTEGER("dim"), DT_TENSOR("ids", .doc = (text))
#define LOOKUP(table) .passes = DT_ANY_REDUCTION, .scales = 1 << (table), .exact = true
#define REVERSE                                                                              \
    .parameters = DT_PARAMETERS(DT_TENSOR("values"), DT_TENSOR("ids"), DT_TENSOR("outline"), \
                                DT_INTEGER("dim")),                                          \
    .typing = values_then_ids, .passes = DT_LINEAR, .scales = 1

static dt_op rows[] = {
    {.name = "embedding",
     .doc = "The rows of `weight` that the ids name.",
     .parameters = DT_PARAMETERS(DT_TENSOR("ids"), DT_TENSOR("weight", .doc = "[count, width]")),
     .domain = "ids",
     .signature = "...,vd->...d",
     .typing = embedding_typing,
     .kernel = embedding,
     LOOKUP(1),
     .derivative = embedding_derivative,
     .saves = {0, 1}},
    {.name = "index_select",
     .doc = "The slices of a dim that the ids name, in their order.",
     .parameters = DT_PARAMETERS(X_DIM_IDS("1-D")),
     .domain = "ids",
     .write_signature = index_select_signature,
     .typing = values_then_ids,
     .kernel = index_select,
     LOOKUP(0),
     .derivative = index_select_derivative,
     .saves = {1 << IDS}},
    {.name = "gather",
     .doc = "For a matrix and dim 1, result[i][j] is x[i][ids[i][j]].",
     .parameters = DT_PARAMETERS(X_DIM_IDS("with as many dims as x")),
     .domain = "ids",
     .compose = gather},
    {.name = "scatter_add",
     .doc = "For a matrix and dim 1, a copy of x with each source[i][j] added to its element "
            "[i][ids[i][j]].",
     .parameters = DT_PARAMETERS(X_DIM_IDS("with as many dims as x"), DT_TENSOR("source")),
     .domain = "ids",
     .compose = scatter_add},
    {.name = "gather_elements",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("ids"), DT_INTEGER("dim")),
     .write_signature = gather_signature,
     .typing = values_then_ids,
     .kernel = gather_elements,
     LOOKUP(0),
     .derivative = gather_derivative,
     .saves = {2}},
    {.name = "put", REVERSE, .write_signature = put_signature, .kernel = put},
    {.name = "scatter",
     REVERSE,
     .write_signature = scatter_signature,
     .kernel = scatter,
     .derivative = scatter_derivative,
     .saves = {2}},
};

DT_OPS("lookup", rows)
