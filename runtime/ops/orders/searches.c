/* Finding values in a sorted sequence. Where that is sharded, each rank counts its own elements
 * below a value, and the place is a Partial sum of those counts. */
#include "ops/indexing/ids.h"
#include "ops/indexing/value_checks.h"

enum {
    SEQUENCE,
    VALUES
};

static dt_status count_signature(const dt_call *call, dt_text *text) {
    dt_text_add(text, dt_input(call, SEQUENCE)->ndim == 1 ? "n,...->..." : "...n,...m->...m");
    return DT_OK;
}

static dt_status count_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, SEQUENCE)->dtype;
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), DT_INT64};
    return DT_OK;
}

/* A binary search of all values at once, which finds the bits of each count from the highest. NaN
 * is the largest, as in a sort. */
static void search(dt_chain *c, const dt_call *call, const dt_launch *launch, dt_operand *results) {
    dt_spec draft = *dt_input(call, VALUES);
    dt_operand sequence = call->arguments[SEQUENCE];
    dt_operand values = call->arguments[VALUES];
    dt_operand right = *dt_argument_of(call, "right");
    dt_operand is_shared = dt_whole(sequence.tensor->spec->ndim == 1);
    int64_t length = sequence.tensor->spec->shape[sequence.tensor->spec->ndim - 1];
    dt_operand end = dt_whole(length - 1);
    dt_operand is_nan = DT_DO(c, "isnan", values);
    (void)launch;
    draft.dtype = DT_INT64;
    dt_operand count = dt_chain_full(c, &draft, dt_integer(0));
    for (int bit = length ? 63 - __builtin_clzll(length) : -1; bit >= 0; bit--) {
        dt_operand skipped = dt_whole(((int64_t)1 << bit) - 1);
        dt_operand before = count;
        count = DT_EVALUATE(
            c,
            "last = minimum(count + skipped, end);"
            "seen = is_shared ? take_slices(sequence, 0, last) : gather(sequence, -1, last);"
            "where(right ? seen <= values | is_nan : seen < values | is_nan & seen == seen, last + "
            "1, count)",
            count, skipped, end, is_shared, sequence, right, values, is_nan);
        dt_chain_drop(c, before);
    }
    results[0] = count;
}

/* Both become tensors of one dtype, with no gradient. At least one is a tensor already. */
static void promote(dt_chain *c, dt_operand *a, dt_operand *b) {
    dt_operand *pair[] = {a, b};
    const dt_spec *like = (a->tensor ? a : b)->tensor->spec;
    dt_dtype dtype = like->dtype;
    for (int i = 0; i < 2; i++) {
        bool is_whole = pair[i]->scalar.kind < DT_KIND_FLOAT;
        like = pair[i]->tensor && pair[i]->tensor->spec->mesh ? pair[i]->tensor->spec : like;
        if (pair[i]->tensor) {
            dtype = dt_promote(dtype, pair[i]->tensor->spec->dtype);
        } else if (dt_dtype_kind(dtype) < DT_KIND_FLOAT) {
            dtype = is_whole ? DT_INT64 : DT_FLOAT32;
        }
    }
    if (c->status == DT_OK && dtype == DT_COMPLEX64) {
        c->status = dt_invalid("complex64 values have no order");
    }
    for (int i = 0; i < 2; i++) {
        dt_operand given = dt_chain_detach(c, *pair[i]);
        *pair[i] = given.tensor && given.tensor->spec->ndim > 0
                       ? dt_chain_cast(c, given, dtype)
                       : dt_chain_scalar(c, given, like, dtype);
    }
}

/* The ranks' counts add up to the answer of one rank only if the sequence is sorted. */
static dt_operand checked(dt_chain *c, dt_operand sequence) {
    int last = sequence.tensor ? (int)sequence.tensor->spec->ndim - 1 : 0;
    if (!sequence.tensor || dt_pieces_along(sequence.tensor->spec, last) == 1) {
        return sequence;
    }
    dt_operand before = DT_DO(c, "roll", sequence, DT_INTS(1), DT_INTS(last));
    dt_operand places = dt_chain_arange(c, sequence.tensor->spec, last, 0, 1);
    dt_operand ok = DT_EVALUATE(c, "before <= sequence | isnan(sequence) | places == 0", before,
                                sequence, places);
    return dt_chain_require(c, sequence, ok, before, DT_REQUIRE_SORTED);
}

static dt_status find_places(const dt_call *call, dt_operand sequence, dt_operand values,
                             bool right, dt_tensor **result) {
    const dt_spec *rows = sequence.tensor->spec;
    const dt_spec *sought = values.tensor ? values.tensor->spec : &(const dt_spec){0};
    const dt_operand *sorter = dt_argument_of(call, "sorter");
    DT_TRY(dt_check_mesh(call));
    if (rows->ndim != 1 &&
        (rows->ndim == 0 || rows->ndim != sought->ndim ||
         memcmp(rows->shape, sought->shape, (size_t)(rows->ndim - 1) * sizeof(int64_t)) != 0)) {
        return dt_invalid("the sequence must be 1-D, or have the shape of the values but for its "
                          "last dim; they have %s and %s",
                          dt_shape_text_of(rows).chars, dt_shape_text_of(sought).chars);
    }
    if (sorter && sorter->tensor &&
        memcmp(sorter->tensor->spec->shape, rows->shape, sizeof rows->shape) != 0) {
        return dt_invalid("the sorter must have the sequence's shape, %s",
                          dt_shape_text_of(rows).chars);
    }
    dt_chain c = {0};
    promote(&c, &sequence, &values);
    sequence =
        sorter && sorter->tensor ? DT_DO(&c, "gather", sequence, dt_whole(-1), *sorter) : sequence;
    dt_operand places = DT_DO(&c, "count_below", checked(&c, sequence), values, dt_whole(right));
    bool narrow = dt_integer_of(call, "out_int32");
    return dt_chain_end(&c, dt_chain_cast(&c, places, narrow ? DT_INT32 : DT_INT64), result);
}

static dt_status searchsorted(const dt_call *call, dt_tensor **result) {
    const dt_operand *side = dt_argument_of(call, "side");
    bool right = dt_integer_of(call, "right");
    if (right && dt_is_given(side) && side->scalar.integer == 0) {
        return dt_invalid("side is \"left\", but right is true; give only one of them");
    }
    return find_places(call, call->arguments[0], call->arguments[1],
                       dt_is_given(side) ? side->scalar.integer : right, result);
}

static dt_status bucketize(const dt_call *call, dt_tensor **result) {
    if (dt_input(call, 1)->ndim != 1) {
        return dt_invalid("the boundaries must be 1-D, but have %d dims",
                          (int)dt_input(call, 1)->ndim);
    }
    return find_places(call, call->arguments[1], call->arguments[0], dt_integer_of(call, "right"),
                       result);
}

static dt_status isin(const dt_call *call, dt_tensor **result) {
    DT_TRY(dt_check_mesh(call));
    dt_chain c = {0};
    dt_operand x = call->arguments[0];
    dt_operand set = call->arguments[1];
    promote(&c, &x, &set);
    dt_operand last = dt_whole(set.tensor ? dt_facts(set.tensor->spec)->numel - 1 : 0);
    dt_operand invert = *dt_argument_of(call, "invert");
    dt_operand found =
        DT_EVALUATE(&c,
                    "sorted = sort(flatten(set)); at = count_below(sorted, x);"
                    "found = last < 0 ? at < 0 : take_slices(sorted, 0, minimum(at, last)) == x;"
                    "invert ? !found : found",
                    set, x, last, invert);
    return dt_chain_end(&c, found, result);
}

#define PLACE_OPTIONS                                                                     \
    DT_BOOLEAN("right", .keyword = true, .doc = "whether equal elements count as below"), \
        DT_BOOLEAN("out_int32", .keyword = true)

static dt_op rows[] = {
    {.name = "searchsorted",
     .doc = "For each value, how many elements of an ascending sequence are below it.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("sequence", .doc = "1-D, or with a row for each row of the values"),
         DT_OPERAND("values"), PLACE_OPTIONS,
         DT_CHOICE("side", .keyword = true, .choices = "left|right", .initial = NAN),
         DT_TENSOR("sorter", .keyword = true, .doc = "the indices that sort the sequence")),
     .compose = searchsorted},
    {.name = "bucketize",
     .doc = "For each element, how many of the ascending boundaries are below it.",
     .parameters = DT_PARAMETERS(DT_OPERAND("x"), DT_TENSOR("boundaries"), PLACE_OPTIONS),
     .compose = bucketize},
    {.name = "isin",
     .doc = "Which elements of x equal some element of the set, as bool.",
     .parameters =
         DT_PARAMETERS(DT_OPERAND("x"), DT_OPERAND("set"), DT_BOOLEAN("invert", .keyword = true),
                       DT_BOOLEAN("assume_unique", .keyword = true, .doc = "changes nothing")),
     .compose = isin},
    {.name = "count_below",
     .parameters = DT_PARAMETERS(DT_TENSOR("sequence"), DT_TENSOR("values"),
                                 DT_BOOLEAN("right", .optional = true)),
     .write_signature = count_signature,
     .typing = count_typing,
     .fallback = search},
};

DT_OPS("order", rows)
