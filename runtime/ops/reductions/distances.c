/* Lengths of vectors, and the distances and angles between them. */
#include "ops/expression_rows.h"

static dt_status check_p(const dt_call *call) {
    double p = dt_real_of(call, "p");
    return p >= 0 ? DT_OK : dt_invalid("p must be 0 or more, not %g", p);
}

static dt_status of_point_sets(const dt_call *call, dt_typing *typing) {
    const dt_spec *a = dt_input(call, 0);
    const dt_spec *b = dt_input(call, 1);
    if (a->ndim < 2 || b->ndim < 2 || a->shape[a->ndim - 1] != b->shape[b->ndim - 1]) {
        return dt_invalid(
            "shapes %s and %s do not fit; they need to be [..., m, d] and [..., n, d]",
            dt_shape_text_of(a).chars, dt_shape_text_of(b).chars);
    }
    DT_TRY(check_p(call));
    return dt_floating_typing(call, typing);
}

#define DIM(number) DT_INTEGER("dim", DT_EITHER, .initial = (number))
#define A_AND_B DT_TENSOR("a"), DT_TENSOR("b")

/* clang-format off */
static dt_expression_row guards[] = {
    /* For a bound that only keeps a divisor from 0, and must not stop its gradient. */
    {DT_ROW(at_least, dt_floating_typing, NULL, DT_OPERAND("x"), DT_REAL("least")),
     .value = "maximum(x, least)",
     .gradients = {"grad"}},
};

static dt_expression_row of_pairs[] = {
    {DT_ROW(dist, dt_floating_typing, "The p-norm of a - b.", A_AND_B, DT_SETTING("p", 2)),
     .value = "norm(a - b, none, 0, p)"},
    {DT_ROW(pairwise_distance, dt_floating_typing, "The p-norm of a - b + eps along the last dim.",
            A_AND_B, DT_SETTING("p", 2), DT_SETTING("eps", 1e-6),
            DT_BOOLEAN("keepdim", .keyword = true)),
     .value = "norm(a - b + eps, [-1], keepdim, p)"},
    /* `where` broadcasts each to the other's shape, which a length along such a dim must count. */
    {DT_ROW(cosine_similarity, dt_floating_typing,
            "The cosine between the vectors along a dim. No length counts as less than eps.",
            A_AND_B, DIM(1), DT_SETTING("eps", 1e-8)),
     .value = "u = where(1 > 0, a, detach(b)); v = where(1 > 0, b, detach(a));"
              "sum(u / at_least(norm(u, [dim], 1), eps) * (v / at_least(norm(v, [dim], 1), eps)),"
              "    [dim])"},
};

static dt_expression_row of_sets[] = {
    {DT_ROW(normalize, dt_floating_typing,
            "x divided by its p-norm along a dim, or by eps where that is larger.",
            DT_TENSOR("x"), DT_SETTING("p", 2), DIM(1), DT_SETTING("eps", 1e-12)),
     .value = "x / clamp_min(norm(x, [dim], 1, p), eps)"},
    {DT_ROW(cdist_by_differences, of_point_sets, NULL, A_AND_B, DT_REAL("p")),
     .value = "norm(unsqueeze(a, -2) - unsqueeze(b, -3), [-1], 0, p)"},
    /* The inner `where` keeps the root's infinite slope at 0 out of the gradient. */
    {DT_ROW(cdist_by_products, of_point_sets, NULL, A_AND_B, DT_REAL("p")),
     .value = "rows = sum(a^2, [-1], 1); columns = unsqueeze(sum(b^2, [-1]), -2);"
              "squares = rows - 2 * matmul(a, transpose(b, -1, -2)) + columns;"
              "where(squares <= 0, 0, sqrt(where(squares <= 0, 1, squares)))"},
};
/* clang-format on */

DT_ELEMENTWISE_OPS("network", guards)
DT_ELEMENTWISE_OPS("network", of_pairs)
DT_EXPRESSION_OPS("network", of_sets)

enum {
    FEW_POINTS = 25 /* PyTorch's bound, up to which it prefers accuracy to speed */
};

static dt_status cdist(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    const dt_spec *a = dt_input(call, 0);
    const dt_spec *b = dt_input(call, 1);
    DT_TRY(of_point_sets(call, &(dt_typing){0}));
    bool many = dt_max(a->shape[a->ndim - 2], b->shape[b->ndim - 2]) > FEW_POINTS;
    const bool by_mode[] = {many, true, false};
    bool multiplies = dt_real_of(call, "p") == 2 && by_mode[dt_integer_of(call, "compute_mode")];
    return dt_dispatch_named(multiplies ? "cdist_by_products" : "cdist_by_differences",
                             (dt_call){DT_ARGUMENTS(in[0], in[1], in[2])}, result);
}

/* Pair number k is that of the rows i and j. Counted from the end, the pairs of one i are the lines
 * of a triangle. */
static dt_status pdist(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    DT_TRY(dt_check_floats(spec));
    DT_TRY(check_p(call));
    if (spec->ndim != 2) {
        return dt_invalid("needs a matrix, not shape %s", dt_shape_text_of(spec).chars);
    }
    int64_t count = spec->shape[0] * (spec->shape[0] - 1) / 2;
    dt_spec pairs = {.mesh = spec->mesh, .device = spec->device, .ndim = 1, .shape = {count}};
    dt_chain c = {0};
    dt_operand k = dt_chain_arange(&c, &pairs, 0, count - 1, -1);
    dt_operand line = DT_EVALUATE(&c, "(float_power(8 * k + 1, 0.5) - 1) / 2", k);
    line = dt_chain_cast(&c, line, DT_INT64);
    dt_operand x = dt_chain_widen(&c, call->arguments[0]);
    dt_operand last = dt_whole(spec->shape[0] - 1);
    dt_operand p = call->arguments[1];
    dt_operand lengths =
        DT_EVALUATE(&c,
                    "i = last - line - 1; j = last - k + quotient(line * (line + 1), 2);"
                    "norm(embedding(i, x) - embedding(j, x), [1], 0, p)",
                    x, k, line, last, p);
    return dt_chain_end(&c, dt_chain_cast(&c, lengths, spec->dtype), result);
}

static dt_status renorm(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    dt_operand p = *dt_argument_of(call, "p");
    dt_operand most = *dt_argument_of(call, "maxnorm");
    int dim;
    DT_TRY(dt_check_floats(spec));
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), spec->ndim, &dim));
    if (spec->ndim < 2 || !(dt_scalar_real(p.scalar) > 0 && dt_scalar_real(most.scalar) >= 0)) {
        return dt_invalid("needs 2 dims or more, a positive p and a maxnorm of 0 or more, but got "
                          "%d, %g and %g",
                          (int)spec->ndim, dt_scalar_real(p.scalar), dt_scalar_real(most.scalar));
    }
    int64_t listed[DT_MAX_DIMS];
    dt_operand others = dt_dims_list(((1U << spec->ndim) - 1) & ~(1U << dim), listed);
    dt_chain c = {0};
    dt_operand x = dt_chain_widen(&c, dt_chain_reduce_partials(&c, call->arguments[0]));
    x = DT_EVALUATE(&c,
                    "size = norm(x, others, 1, p); x * where(size > most, most / (size + 1e-7), 1)",
                    x, others, p, most);
    return dt_chain_end(&c, dt_chain_cast(&c, x, spec->dtype), result);
}

static dt_op rows[] = {
    {.name = "cdist",
     .doc = "The distance from each row of a, [..., m, d], to each row of b, [..., n, d]. "
            "Unless p is 2, it holds all m * n * d differences at once.",
     .parameters = DT_PARAMETERS(
         A_AND_B, DT_SETTING("p", 2),
         DT_CHOICE("compute_mode", .keyword = true,
                   .choices = "use_mm_for_euclid_dist_if_necessary|use_mm_for_euclid_dist|"
                              "donot_use_mm_for_euclid_dist",
                   .doc = "whether p = 2 uses a matrix product, which is less accurate but does "
                          "not hold m * n * d differences. It is necessary above 25 rows")),
     .compose = cdist},
    {.name = "pdist",
     .doc = "The distances between the rows i < j of a matrix, ordered by i and then by j.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_SETTING("p", 2)),
     .compose = pdist},
    {.name = "renorm",
     .doc = "Scales down each slice of a dim whose p-norm is above `maxnorm`, to that norm.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"), DT_REAL("p"), DT_INTEGER("dim"), DT_REAL("maxnorm")),
     .compose = renorm,
     .in_place = true},
};

DT_OPS("network", rows)
