/* Reversing and rotating dims. The result has x's layout, and each block of x moves straight to its
 * place in it. */
#include <stdlib.h>

#include "dispatch/assign.h"
#include "dispatch/derivative.h"
#include "dispatch/views.h"
#include "ops/indexing/ids.h"
#include "ops/indexing/local_lookups.h"
#include "tensor/identity.h"

typedef struct rearrangement {
    dt_tensor *x;
    dt_tensor *out;
    unsigned flipped;
    int64_t shifts[DT_MAX_DIMS]; /* from 0 to the size - 1 */
    dt_selector from[DT_MAX_DIMS];
    dt_selector to[DT_MAX_DIMS];
} rearrangement;

/* Along each of these dims, one rank holds all of x. */
static dt_operand reverse_on_rank(dt_chain *c, dt_operand x, unsigned dims) {
    for (; x.tensor && dims; dims &= dims - 1) {
        int dim = __builtin_ctz(dims);
        dt_spec vector = dt_vector_like(x.tensor->spec, dim, x.tensor->spec->shape[dim]);
        x = dt_chain_take_held(c, x, dim, dt_chain_arange(c, &vector, 0, vector.shape[0] - 1, -1));
    }
    return x;
}

/* A window keeps every element where it is. So does a slice that lies on one rank. */
static dt_status move_block(const rearrangement *r) {
    int ndim = (int)r->x->spec->ndim;
    dt_chain c = {0};
    dt_tensor *made = NULL;
    dt_status status = r->flipped ? dt_view_select(r->x, r->from, ndim, false, &made)
                                  : dt_view_window(r->x, r->from, ndim, &made);
    dt_operand block = reverse_on_rank(&c, dt_chain_adopt(&c, status, &made), r->flipped);
    if (c.status == DT_OK) {
        c.status = dt_assign(r->out, r->to, ndim, &block);
    }
    return dt_chain_end(&c, block, NULL);
}

/* The end of the range that starts at `lo` on some rank. */
static dt_status end_of_range(const dt_spec *spec, int dim, int64_t lo, int64_t *hi) {
    dt_spec vector = dt_vector_like(spec, dim, spec->shape[dim]);
    dt_status status = DT_OK;
    *hi = spec->shape[dim];
    for (int position = 0; spec->mesh && status == DT_OK && position < spec->mesh->size;
         position++) {
        dt_piece piece;
        status = dt_piece_init(&piece, &vector, position);
        int64_t skipped = 0;
        int64_t i = status == DT_OK ? dt_piece_skip(&piece, 0, lo, true, &skipped) : 0;
        for (; status == DT_OK && i < piece.count[0] && piece.ranges[0][i].lo <= lo; i++) {
            *hi = piece.ranges[0][i].lo == lo ? piece.ranges[0][i].hi : *hi;
        }
        dt_piece_destroy(&piece);
    }
    return status;
}

/* A flipped dim is cut into the ranks' ranges, and a rolled one where it wraps around. */
static dt_status move_blocks(rearrangement *r, int dim) { // NOLINT(misc-no-recursion)
    const dt_spec *spec = r->x->spec;
    if (dim == spec->ndim) {
        return move_block(r);
    }
    int64_t size = spec->shape[dim];
    for (int64_t lo = 0, hi = 0; lo < size; lo = hi) {
        int64_t start = (lo + r->shifts[dim]) % size;
        hi = lo + size - dt_max(lo, start);
        if (r->flipped >> dim & 1) {
            DT_TRY(end_of_range(spec, dim, lo, &hi));
            start = size - hi;
        }
        r->from[dim] = (dt_selector){lo, hi, 1};
        r->to[dim] = (dt_selector){start, start + hi - lo, 1};
        DT_TRY(move_blocks(r, dim + 1));
    }
    return DT_OK;
}

static dt_status rearrange(rearrangement *r, dt_tensor **result) {
    DT_TRY(dt_tensor_new(r->x->spec, &r->out));
    dt_tensor_set_identity(r->out, dt_identity_with(r->x, r->flipped));
    return dt_tensor_yield(move_blocks(r, 0), r->out, result);
}

static dt_status flip(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    rearrangement r = {.x = call->arguments[0].tensor};
    const int64_t *dims;
    bool is_cut = false;
    for (int i = dt_list_of(call, "dims", &dims) - 1; i >= 0; i--) {
        int dim;
        DT_TRY(dt_check_dim(dims[i], dt_max(spec->ndim, 1), &dim));
        if (r.flipped >> dim & 1) {
            return dt_invalid("dim %d is listed twice", dim);
        }
        r.flipped |= 1U << dim;
        is_cut |= dt_axes_cutting(spec, dim) != 0;
    }
    r.flipped &= (1U << spec->ndim) - 1;
    if (is_cut || !r.flipped) {
        return rearrange(&r, result);
    }
    dt_chain c = {0};
    return dt_chain_end(&c, reverse_on_rank(&c, call->arguments[0], r.flipped), result);
}

static void flip_derivative(dt_backward *b) {
    b->grads[0] = dt_chain_repeat(b->chain, b->call, b->grad);
}

static dt_status roll(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    const int64_t *shifts;
    const int64_t *dims;
    int count = dt_list_of(call, "shifts", &shifts);
    int listed = dt_list_of(call, "dims", &dims);
    if (count != dt_max(listed, 1)) {
        return dt_invalid("needs a shift for each dim, or one and no dim, but got %d and %d", count,
                          listed);
    }
    if (listed == 0) {
        dt_chain c = {0};
        dt_operand flat = DT_DO(&c, "flatten", call->arguments[0]);
        flat = DT_DO(&c, "roll", flat, call->arguments[1], DT_INTS(0));
        return dt_chain_end(&c, dt_chain_reshape(&c, flat, spec->ndim, spec->shape), result);
    }
    rearrangement r = {.x = call->arguments[0].tensor};
    for (int i = 0; i < count; i++) {
        int dim;
        DT_TRY(dt_check_dim(dims[i], dt_max(spec->ndim, 1), &dim));
        int64_t size = dt_max(spec->shape[dim], 1);
        r.shifts[dim] = (r.shifts[dim] + shifts[i] % size + size) % size;
    }
    return rearrange(&r, result);
}

static void roll_derivative(dt_backward *b) {
    const int64_t *shifts;
    int64_t back[DT_MAX_DIMS];
    int count = dt_list_of(b->call, "shifts", &shifts);
    for (int i = 0; i < count; i++) {
        back[i] = -shifts[i];
    }
    b->grads[0] = DT_DO(b->chain, "roll", b->grad, dt_list(count, back), b->call->arguments[2]);
}

static dt_status flip_one(const dt_call *call, int dim, dt_tensor **result) {
    if (dt_input(call, 0)->ndim <= dim) {
        return dt_invalid("needs %d or more dims, but the tensor has %d", dim + 1,
                          (int)dt_input(call, 0)->ndim);
    }
    return dt_dispatch_named("flip", (dt_call){DT_ARGUMENTS(call->arguments[0], DT_INTS(dim))},
                             result);
}

static dt_status flipud(const dt_call *call, dt_tensor **result) {
    return flip_one(call, 0, result);
}

static dt_status fliplr(const dt_call *call, dt_tensor **result) {
    return flip_one(call, 1, result);
}

static dt_status rot90(const dt_call *call, dt_tensor **result) {
    const int64_t *dims;
    int count = dt_list_of(call, "dims", &dims);
    int a = 0;
    int b = 0;
    if (count == 0 || count == 2) {
        DT_TRY(dt_check_dim(count ? dims[0] : 0, dt_input(call, 0)->ndim, &a));
        DT_TRY(dt_check_dim(count ? dims[1] : 1, dt_input(call, 0)->ndim, &b));
    }
    if (a == b) {
        return dt_invalid("dims must be two different dims");
    }
    int64_t turns = (dt_integer_of(call, "k") % 4 + 4) % 4;
    int64_t flipped[] = {turns == 1 ? b : a, b};
    dt_chain c = {0};
    dt_operand x = DT_DO(&c, "flip", call->arguments[0], dt_list(turns == 3 ? 1 : turns, flipped));
    return dt_chain_end(&c, turns % 2 ? DT_DO(&c, "transpose", x, dt_whole(a), dt_whole(b)) : x,
                        result);
}

#define REORDER(op, text, ...) \
    .name = #op, .doc = (text), .parameters = DT_PARAMETERS(__VA_ARGS__), .compose = (op)

static dt_op rows[] = {
    {REORDER(flip, "A copy with these dims reversed.", DT_TENSOR("x"), DT_INTEGERS("dims")),
     .derivative = flip_derivative, .any_precision = true},
    {REORDER(flipud, "A copy with dim 0 reversed.", DT_TENSOR("x"))},
    {REORDER(fliplr, "A copy with dim 1 reversed.", DT_TENSOR("x"))},
    {REORDER(rot90, "A copy turned k times by 90 degrees, from the first dim towards the second.",
             DT_TENSOR("x"), DT_INTEGER("k", DT_EITHER, .initial = 1),
             DT_INTEGERS("dims", DT_EITHER, .doc = "by default {0, 1}"))},
    {REORDER(
         roll,
         "A copy with the elements shifted along dims. Those that leave at one end enter at the "
         "other.",
         DT_TENSOR("x"), DT_INTEGERS("shifts", DT_EITHER, .doc = "one, or a list"),
         DT_INTEGERS("dims", DT_EITHER,
                     .doc = "one, or a list; with none, x rolls as if flattened")),
     .derivative = roll_derivative, .any_precision = true},
};

DT_OPS("shape", rows)
