/* Copies of a tensor side by side. */
#include <inttypes.h>

#include "dispatch/steps.h"
#include "tensor/coherence.h"

/* The counts apply to the last dims. The copies of a sharded dim stay where they are, as the parts
 * of a StridedShard. */
static dt_status tile(const dt_call *call, dt_tensor **result) {
    const int64_t *times = call->arguments[1].data;
    int count = (int)call->arguments[1].scalar.integer;
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    for (int i = 1; i <= count && x.tensor; i++) {
        x = x.tensor->spec->ndim < i ? DT_DO(&c, "unsqueeze", x, dt_whole(0)) : x;
        if (times[count - i] < 0) {
            c.status = dt_invalid("cannot repeat a dim %" PRId64 " times", times[count - i]);
        } else if (times[count - i] != 1 && x.tensor) {
            x = dt_chain_tile(&c, x, (int)x.tensor->spec->ndim - i, times[count - i], false);
        }
    }
    bool is_new = x.tensor && dt_tensor_origin(x.tensor)->storage !=
                                  dt_tensor_origin(call->arguments[0].tensor)->storage;
    return dt_chain_end(&c, is_new ? x : DT_DO(&c, "clone", x), result);
}

static dt_status repeat(const dt_call *call, dt_tensor **result) {
    if (call->arguments[1].scalar.integer < dt_input(call, 0)->ndim) {
        return dt_invalid("needs a count for each dim of shape %s, but got %d; tile takes fewer",
                          dt_shape_text_of(dt_input(call, 0)).chars,
                          (int)call->arguments[1].scalar.integer);
    }
    return tile(call, result);
}

static dt_status kron(const dt_call *call, dt_tensor **result) {
    int ndim = (int)dt_max(dt_input(call, 0)->ndim, dt_input(call, 1)->ndim);
    if (2 * ndim > DT_MAX_DIMS) {
        return dt_invalid("takes at most %d dims, not %d", DT_MAX_DIMS / 2, ndim);
    }
    int64_t spread[2][DT_MAX_DIMS]; /* [a, 1, b, 1] and [1, c, 1, d] */
    int64_t shape[DT_MAX_DIMS];
    for (int d = 0; d < ndim; d++) {
        for (int i = 0; i < 2; i++) {
            int own = d - ndim + (int)dt_input(call, i)->ndim;
            spread[i][2 * d + i] = own < 0 ? 1 : dt_input(call, i)->shape[own];
            spread[i][2 * d + 1 - i] = 1;
        }
        shape[d] = (int64_t)((uint64_t)spread[0][2L * d] * (uint64_t)spread[1][2 * d + 1]);
    }
    dt_chain c = {0};
    dt_operand a = dt_chain_reshape(&c, call->arguments[0], 2L * ndim, spread[0]);
    dt_operand b = dt_chain_reshape(&c, call->arguments[1], 2L * ndim, spread[1]);
    return dt_chain_end(&c, dt_chain_reshape(&c, DT_DO(&c, "mul", a, b), ndim, shape), result);
}

static dt_op rows[] = {
    {.name = "repeat",
     .doc = "Copies of x side by side, so many along each dim. More counts than dims add dims in "
            "front. `repeat` is a word of Lua, so write `x[\"repeat\"](x, 2, 3)`, or use `tile`.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGERS("repeats")),
     .compose = repeat},
    {.name = "tile",
     .doc = "The same as `repeat`, but fewer counts than dims apply to the last dims.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGERS("repeats")),
     .compose = tile},
    {.name = "kron",
     .doc = "The Kronecker product: a copy of y for each element of x, times that element.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("y")),
     .compose = kron},
};

DT_OPS("construction", rows)
