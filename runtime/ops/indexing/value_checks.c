/* Only the lookup kernels can report bad data without a wait, so these checks look up zeros. */
#include "ops/indexing/value_checks.h"

#include "ops/indexing/ids.h"

static dt_operand look_up_zeros(dt_chain *c, dt_operand ids, int64_t size) {
    if (!ids.tensor) {
        return ids;
    }
    dt_spec one = dt_vector_like(ids.tensor->spec, -1, 1);
    dt_operand zeros = DT_DO(c, "expand", dt_chain_full(c, &one, dt_integer(0)), DT_INTS(size));
    return DT_DO(c, "take_slices", zeros, dt_whole(0), ids);
}

dt_operand dt_chain_check_ids(dt_chain *c, dt_operand ids, int64_t size) {
    ids = dt_chain_reduce_partials(c, ids);
    return DT_DO(c, "add", look_up_zeros(c, ids, size), ids);
}

static dt_status wrap_ids(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    int64_t size = dt_integer_of(call, "size");
    dt_operand ids = dt_chain_wrap_ids(&c, call->arguments[0], size);
    return dt_chain_end(&c, dt_chain_check_ids(&c, ids, size), result);
}

static const char *const requirements[] = {
    [DT_REQUIRE_PROBABILITY] = "a probability must be from 0 to 1, but one is",
    [DT_REQUIRE_WEIGHTS] =
        "the weights of a row must be finite, not negative and not all 0; take "
        "the softmax of logits first. The largest, or NaN if one is negative, is",
    [DT_REQUIRE_CHOICES] = "without replacement, a row needs a positive weight for each sample, "
                           "but the number of those in one row is",
    [DT_REQUIRE_DEVIATION] = "a standard deviation must be 0 or more, but one is",
    [DT_REQUIRE_SORTED] = "the sequence must ascend, so sort it first; it falls after",
    [DT_REQUIRE_ENOUGH_VALUES] =
        "the source has too few values for the mask, whose true elements or rows number",
    [DT_REQUIRE_ALL_VALUES] = "there must be one value, or one for each true element of the mask, "
                              "and those number",
    [DT_REQUIRE_OUTPUT_SIZE] = "output_size must be the sum of the repeats, which is",
    [DT_REQUIRE_REPEATS] = "repeats must be 0 or more, but one is",
    [DT_REQUIRE_FINITE_RANGE] = "the range must be finite, so give min and max; its width is",
    [DT_REQUIRE_QUANTILE] = "q must be from 0 to 1, but it has",
    [DT_REQUIRE_OFFSETS] = "offsets must ascend from 0 and stay within the ids, but one is",
};

/* Only the CPU reports a bad id at once, so only there does this come to read a value. */
static void require(dt_chain *c, const dt_call *call, const dt_launch *launch,
                    dt_operand *results) {
    dt_operand ok = call->arguments[1];
    dt_chain lookup = {0};
    look_up_zeros(&lookup, dt_chain_cast(c, DT_EVALUATE(c, "!all(ok)", ok), DT_INT64), 1);
    dt_status status = dt_chain_end(&lookup, dt_none(), NULL);
    results[0] = call->arguments[0];
    if (c->status == DT_OK && status == DT_ERROR_ARGUMENT) {
        dt_operand found = dt_chain_cast(c, call->arguments[2], DT_FLOAT64);
        found = DT_EVALUATE(c, "max(where(ok, -inf, found))", ok, found);
        double value = 0;
        if (found.tensor &&
            launch->device->download(&value, found.tensor->storage->data, sizeof value) == DT_OK) {
            status = dt_invalid("%s %.9g", requirements[dt_integer_of(call, "requirement")], value);
        }
    }
    c->status = c->status == DT_OK ? status : c->status;
}

dt_operand dt_chain_require(dt_chain *c, dt_operand x, dt_operand ok, dt_operand found,
                            dt_requirement requirement) {
    return DT_DO(c, "require", dt_chain_detach(c, x), ok, dt_chain_detach(c, found),
                 dt_whole(requirement));
}

static dt_op rows[] = {
    {.name = "wrap_ids",
     .parameters = DT_PARAMETERS(DT_TENSOR("ids"), DT_INTEGER("size")),
     .compose = wrap_ids},
    {.name = "require",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("x"), DT_TENSOR("ok"), DT_TENSOR("found"),
         DT_CHOICE("requirement",
                   .choices = "probability|weights|choices|deviation|sorted|enough values|all "
                              "values|output size|repeats|finite range|quantile|offsets")),
     .signature = "...,...,...->...",
     .typing = dt_moving_typing,
     .fallback = require},
};

DT_OPS("lookup", rows)
