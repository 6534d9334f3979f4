/* The sum, product, largest or smallest of the values that each id names. Where the ids are
 * sharded, each rank reduces its own, and the result is a Partial. */
#include "dispatch/derivative.h"
#include "ops/blocks.h"
#include "ops/indexing/ids.h"

enum {
    VALUES,
    IDS,
    OUTLINE,
    DIM
};

/* "abc,abc,vZ->avc" */
static dt_status signature(const dt_call *call, dt_text *text) {
    const dt_spec *values = dt_input(call, VALUES);
    dt_text dims = {""};
    dt_add_factors(&dims, 'a', (int)values->ndim);
    dt_text_add(text, "%s,%s,vZ->", dims.chars, dims.chars);
    dt_add_factors_except(text, values, (int)dt_integer_of(call, "dim"), 'v');
    return DT_OK;
}

static dt_status sums(dt_launch *work) {
    return work->device->scatter(work->results, &work->inputs[VALUES], &work->inputs[IDS],
                                 (int)dt_integer_of(work->call, "dim"), work->result_piece);
}

/* ---- The other reductions, from a sort and a sum ---- */

/* Each value takes in the one `step` before it, if their ids are equal. */
static dt_operand combine_neighbours(dt_chain *c, dt_reduction reduction, dt_operand values,
                                     dt_operand ids, dt_operand dim, dt_operand step) {
    dt_operand is_max = dt_whole(reduction == DT_MAX);
    dt_operand is_min = dt_whole(reduction == DT_MIN);
    dt_chain pass = {.status = c->status};
    dt_operand tail = DT_EVALUATE(&pass,
                                  "a = slice(values, dim, 0, -step); b = slice(values, dim, step);"
                                  "where(slice(ids, dim, 0, -step) == slice(ids, dim, step),"
                                  "is_max ? maximum(a, b) : is_min ? minimum(a, b) : a * b, b)",
                                  values, ids, dim, step, is_max, is_min);
    dt_operand head = DT_DO(&pass, "slice", values, dim, dt_whole(0), step);
    dt_tensor *made = NULL;
    dt_status status =
        dt_chain_end(&pass, dt_chain_cat(&pass, head, tail, dim.scalar.integer), &made);
    dt_chain_drop(c, values);
    return dt_chain_adopt(c, status, &made);
}

/* For each element of the result, the place from 1 of the last of the sorted ids that names it, or
 * 0. The kernel is called directly, since it knows which indices the result's piece holds. */
static dt_operand last_places(dt_chain *c, const dt_launch *launch, dt_operand ids, int dim) {
    if (c->status != DT_OK) {
        return ids;
    }
    dt_spec draft = *ids.tensor->spec;
    dt_operand next = dt_chain_cat(c, dt_chain_slice(c, ids, dim, 1, draft.shape[dim]),
                                   dt_chain_margin(c, ids, dim, 1, dt_integer(-1)), dim);
    dt_operand places = dt_chain_arange(c, &draft, dim, 1, 1);
    places = DT_EVALUATE(c, "places * (ids != next)", places, ids, next);
    memcpy(draft.shape, launch->result_piece->shape, (size_t)draft.ndim * sizeof *draft.shape);
    dt_operand last = dt_chain_full(c, &draft, dt_integer(0));
    if (c->status == DT_OK) {
        dt_array arrays[3];
        dt_tensor_array(last.tensor, &arrays[0]);
        dt_tensor_array(places.tensor, &arrays[1]);
        dt_tensor_array(ids.tensor, &arrays[2]);
        c->status =
            launch->device->scatter(arrays, arrays + 1, arrays + 2, dim, launch->result_piece);
    }
    return last;
}

/* Sorting brings equal ids together, and steps that double leave each run's result at its end. */
static void reduce_runs(dt_chain *c, const dt_call *call, const dt_launch *launch,
                        dt_operand *results) {
    dt_spec draft = *dt_input(call, VALUES);
    dt_operand dim = call->arguments[DIM];
    dt_operand identity = {.scalar = dt_identity(call->op->reduction, draft.dtype)};
    int64_t count = draft.shape[dim.scalar.integer];
    if (count == 0) {
        draft.shape[dim.scalar.integer] = launch->result_piece->shape[dim.scalar.integer];
        results[0] = dt_chain_full(c, &draft, identity.scalar);
        return;
    }
    dt_operand sorted[2] = {0};
    DT_DO_ALL(c, sorted, "sort", dt_chain_cast(c, call->arguments[IDS], DT_INT64), dim);
    dt_operand values = DT_DO(c, "gather", call->arguments[VALUES], dim, sorted[1]);
    for (int64_t step = 1; step < count && !dt_integer_of(call, "ascending"); step *= 2) {
        values = combine_neighbours(c, call->op->reduction, values, sorted[0], dim, dt_whole(step));
    }
    dt_operand last = last_places(c, launch, sorted[0], (int)dim.scalar.integer);
    results[0] = DT_EVALUATE(
        c, "masked_fill(gather(values, dim, maximum(last - 1, 0)), last == 0, identity)", values,
        dim, last, identity);
}

/* ---- Derivatives ---- */

static void sums_derivative(dt_backward *b) {
    b->grads[VALUES] = DT_DO(b->chain, "gather_elements", b->grad, b->call->arguments[DIM],
                             b->call->arguments[IDS]);
}

/* The product of a value's neighbours is 0 if they have a zero, and otherwise comes from that of
 * all those that are not zero. */
static void products_derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    dt_operand values = b->call->arguments[VALUES];
    dt_operand ids = b->call->arguments[IDS];
    dt_operand dim = b->call->arguments[DIM];
    dt_operand outline = b->call->arguments[OUTLINE];
    dt_operand zero = dt_chain_cast(c, DT_EVALUATE(c, "values == 0", values), DT_INT64);
    dt_operand grad = b->grad;
    b->grads[VALUES] =
        DT_EVALUATE(c,
                    "factors = masked_fill(values, zero == 1, 1);"
                    "zeros = gather(scatter_sums(zero, ids, outline, dim), dim, ids);"
                    "all = gather(scatter_products(factors, ids, outline, dim), dim, ids);"
                    "gather(grad, dim, ids) * where(zeros == zero, all / factors, 0)",
                    values, ids, dim, outline, zero, grad);
}

/* With `ascending`, the values are known to grow along the dim, so the last is the largest. */
#define AT_IDS(op, how)                                                                        \
    .name = #op, .reduction = (how), .write_signature = signature, .typing = dt_lookup_typing, \
    .parameters = DT_PARAMETERS(DT_TENSOR("values"), DT_TENSOR("ids"), DT_TENSOR("outline"),   \
                                DT_INTEGER("dim"), DT_BOOLEAN("ascending", .hidden = true))

static dt_op rows[] = {
    {AT_IDS(scatter_sums, DT_SUM), .kernel = sums, .passes = DT_LINEAR, .scales = 1,
     .derivative = sums_derivative, .saves = {1 << IDS}},
    {AT_IDS(scatter_products, DT_PRODUCT), .fallback = reduce_runs,
     .derivative = products_derivative, .saves = {7}},
    {AT_IDS(scatter_maxima, DT_MAX), .fallback = reduce_runs, .exact = true},
    {AT_IDS(scatter_minima, DT_MIN), .fallback = reduce_runs, .exact = true},
};

DT_OPS("lookup", rows)
