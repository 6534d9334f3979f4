/* Finding the elements at given places of the sorted order. A sharded dim is not gathered for that:
 * the ranks find each value bit by bit, and exchange one count for each bit. */
#include "ops/indexing/ids.h"

enum {
    MOST_SEARCHES = 16, /* for more places, a sort moves less */
    SHORTEST_DIM = 64   /* and so it does for fewer elements */
};

/* The value that an int64 key stands for, in x's math dtype. Keys and values ascend together, since
 * floats of one sign ascend with their bits. */
static dt_operand value_of(dt_chain *c, dt_operand key, dt_dtype dtype) {
    if (dt_dtype_kind(dtype) != DT_KIND_FLOAT) {
        return key;
    }
    bool is_double = dtype == DT_FLOAT64;
    dt_operand infinity = dt_whole(is_double ? 0x7ffLL << 52 : 0xffLL << 23);
    dt_operand bits = DT_EVALUATE(c, "abs(clamp(key, -infinity, infinity))", key, infinity);
    bits = dt_chain_cast(c, bits, is_double ? DT_INT64 : DT_INT32);
    if (!bits.tensor) {
        return bits;
    }
    dt_spec draft = *bits.tensor->spec;
    draft.dtype = dt_math_dtype(dtype);
    dt_operand size = dt_chain_alias(c, bits.tensor, &draft);
    return DT_EVALUATE(c, "where(key < 0, -size, size)", key, size);
}

/* How many elements are true. The mask is released, since it is as large as x. */
static dt_operand count(dt_chain *c, dt_operand mask, int dim) {
    dt_operand total = dt_chain_reduce(c, "sum", mask, 1U << dim);
    dt_chain_drop(c, mask);
    return total;
}

/* The largest value that has at most `place` elements below it. */
static dt_operand search_value(dt_chain *c, dt_operand x, int dim, dt_operand place) {
    dt_dtype dtype = x.tensor->spec->dtype;
    int bits = dt_dtype_size(dtype) == 8 ? 64 : 32;
    dt_operand lowest = dt_whole(bits == 64 ? INT64_MIN : INT32_MIN);
    dt_operand zero = DT_EVALUATE(c, "place * 0", place);
    dt_operand key = DT_DO(c, "add", zero, lowest);
    for (int bit = bits - 1; bit >= 0; bit--) {
        dt_operand trial = bit == bits - 1 ? zero : DT_DO(c, "add", key, dt_whole(1LL << bit));
        dt_operand below = count(c, DT_DO(c, "lt", x, value_of(c, trial, dtype)), dim);
        key = DT_EVALUATE(c, "where(below <= place, trial, key)", below, place, trial, key);
    }
    return value_of(c, key, dtype);
}

/* Equal elements keep their order, and NaN comes last. The index is found bit by bit too, since a
 * running count of the ties would move those of a strided dim. */
static dt_status search_index(dt_operand x, int dim, dt_operand place, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand value = search_value(&c, x, dim, place);
    dt_operand numbers = count(&c, DT_DO(&c, "eq", x, x), dim);
    dt_operand below = count(&c, DT_DO(&c, "lt", x, value), dim);
    dt_operand past = DT_DO(&c, "ge", place, numbers);
    dt_operand earlier =
        DT_EVALUATE(&c, "place - where(past, numbers, below)", place, past, numbers, below);
    dt_operand ties = DT_EVALUATE(&c, "where(past, x != x, x == value)", past, x, value);
    dt_operand at = dt_chain_arange(&c, x.tensor->spec, dim, 0, 1);
    dt_operand index = DT_EVALUATE(&c, "place * 0", place);
    for (int bit = 63 - __builtin_clzll((uint64_t)x.tensor->spec->shape[dim]); bit >= 0; bit--) {
        dt_operand trial = DT_DO(&c, "add", index, dt_whole(1LL << bit));
        dt_operand before = count(&c, DT_EVALUATE(&c, "ties & at < trial", ties, at, trial), dim);
        index = DT_EVALUATE(&c, "where(before <= earlier, trial, index)", before, earlier, trial,
                            index);
    }
    return dt_chain_end(&c, index, result);
}

/* gather(argsort(x, dim), dim, places), for a dim that counts from 0. */
static dt_status nth_indices(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand x = dt_chain_reduce_partials(&c, dt_chain_detach(&c, call->arguments[0]));
    dt_operand along = call->arguments[1];
    dt_operand places = call->arguments[2];
    int dim = (int)along.scalar.integer;
    int64_t searches = places.tensor->spec->shape[dim];
    if (!x.tensor || dt_pieces_along(x.tensor->spec, dim) == 1 || searches == 0 ||
        searches > MOST_SEARCHES || x.tensor->spec->shape[dim] < SHORTEST_DIM) {
        return dt_chain_end(
            &c, DT_EVALUATE(&c, "gather(argsort(x, along), along, places)", x, along, places),
            result);
    }
    dt_spec draft = dt_spec_gathered(x.tensor->spec, dim);
    draft.dtype = DT_INT64;
    draft.shape[dim] = searches;
    places = dt_chain_move(&c, places, &draft);
    dt_operand found[2 + MOST_SEARCHES] = {dt_none(), along};
    for (int i = 0; i < searches; i++) {
        dt_operand place = dt_chain_slice(&c, places, dim, i, i + 1);
        dt_tensor *made = NULL;
        found[2 + i] =
            dt_chain_adopt(&c, place.tensor ? search_index(x, dim, place, &made) : c.status, &made);
    }
    dt_call join = {.count = 2 + (int)searches, .arguments = found};
    return dt_chain_end(&c, dt_chain_run(&c, "cat", join, NULL), result);
}

static dt_op rows[] = {
    {.name = "nth_indices",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_INTEGER("dim"), DT_TENSOR("places")),
     .compose = nth_indices},
};

DT_OPS("order", rows)
