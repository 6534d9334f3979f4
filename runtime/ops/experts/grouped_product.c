/* grouped_matmul: each group of consecutive rows meets a matrix of its own. A rank multiplies the
 * rows that it has by the matrices that it has, so the rows are first sent to their matrices. */
#include "ops/experts/grouped_product.h"

#include <inttypes.h>

#include "base/context.h"
#include "base/list.h"
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/experts/routing.h"
#include "tensor/host_copy.h"
#include "tensor/work.h"

dt_status dt_check_ends(const int64_t *ends, int64_t groups, int64_t rows) {
    for (int64_t i = 0; i < groups; i++) {
        if (ends[i] < (i ? ends[i - 1] : 0) || (i == groups - 1 && ends[i] != rows)) {
            return dt_invalid("the ends of the groups must ascend from 0 to the %" PRId64
                              " rows, but entry %" PRId64 " is %" PRId64,
                              rows, i, ends[i]);
        }
    }
    return DT_OK;
}

dt_range dt_rows_of_group(const dt_piece *groups, const dt_piece *rows, const int64_t *ends,
                          int64_t local) {
    int64_t index = dt_piece_global_index(groups, 0, local);
    return (dt_range){dt_piece_count_below(rows, 0, index ? ends[index - 1] : 0),
                      dt_piece_count_below(rows, 0, ends[index])};
}

/* ---- The kernels. Their operands are rows or matrices, the ends, and rows ---- */

enum {
    ENDS = 1,
    ROWS
};

/* The products of a launch. Each array holds the matrices of all groups, in its last two dims. */
typedef struct products {
    const dt_device *device;
    dt_array out, a, b;
    DT_LIST(dt_product_group) groups; /* that have rows */
} products;

static dt_array matrix_at(const dt_array *all, int64_t offset, int64_t rows, int64_t columns) {
    return (dt_array){(char *)all->data + offset * dt_dtype_size(all->dtype), all->dtype, .ndim = 2,
                      .shape = {rows, columns},
                      .stride = {all->stride[all->ndim - 2], all->stride[all->ndim - 1]}};
}

static dt_status run_products(const products *p) {
    const dt_product_group *groups = p->groups.items;
    int64_t n = p->out.shape[p->out.ndim - 1];
    bool done = false;
    if (!groups) {
        return DT_OK;
    }
    if (p->device->grouped_matmul) {
        DT_TRY(
            p->device->grouped_matmul(&p->out, &p->a, &p->b, groups, (int)p->groups.count, &done));
    }
    for (int64_t i = 0; !done && i < p->groups.count; i++) {
        dt_array out = matrix_at(&p->out, groups[i].out, groups[i].m, n);
        dt_array a = matrix_at(&p->a, groups[i].a, groups[i].m, groups[i].k);
        dt_array b = matrix_at(&p->b, groups[i].b, groups[i].k, n);
        DT_TRY(p->device->matmul(&out, &a, &b, NULL));
    }
    return DT_OK;
}

/* A group's rows are m if the result is rows, and k if it is a matrix for each group. */
static dt_status list_groups(products *p, const dt_piece *groups, const dt_piece *rows,
                             const int64_t *ends) {
    DT_TRY(dt_check_ends(ends, groups->global[0], rows->global[0]));
    bool contracts = p->out.ndim == 3;
    for (int64_t i = 0; i < groups->shape[0]; i++) {
        dt_range own = dt_rows_of_group(groups, rows, ends, i);
        int64_t first = own.lo;
        int64_t count = own.hi - own.lo;
        dt_product_group group =
            contracts ? (dt_product_group){i * p->out.stride[0], first * p->a.stride[1],
                                           first * p->b.stride[0], p->a.shape[0], count}
                      : (dt_product_group){first * p->out.stride[0], first * p->a.stride[0],
                                           i * p->b.stride[0], count, p->a.shape[1]};
        DT_TRY(group.m && group.k ? DT_LIST_ADD(&p->groups, group) : DT_OK);
    }
    bool has_empty_sums = contracts ? p->groups.count < groups->shape[0] : p->a.shape[1] == 0;
    return has_empty_sums ? p->device->fill(&p->out, (dt_element){0}) : DT_OK;
}

/* The ends are dense int64. On a GPU, grouped_matmul has left a copy of them on the host. */
static dt_status run_groups(const dt_launch *launch, const dt_piece *groups, dt_array a,
                            dt_array b) {
    products p = {launch->device, launch->results[0], .a = a, .b = b};
    const int64_t *ends = launch->inputs[ENDS].data;
    if (launch->device != &dt_cpu_device) {
        DT_TRY(dt_read_integers(launch->call->arguments[ENDS].tensor, &ends));
    }
    dt_status status = list_groups(&p, groups, launch->pieces[ROWS], ends);
    status = status == DT_OK ? run_products(&p) : status;
    free(p.groups.items);
    return status;
}

static dt_status multiply(dt_launch *launch) {
    return run_groups(launch, launch->pieces[0], launch->inputs[ROWS], launch->inputs[0]);
}

static dt_status contract(dt_launch *launch) {
    const dt_array *left = launch->inputs;
    dt_array transposed = {left->data, left->dtype, .ndim = 2,
                           .shape = {left->shape[1], left->shape[0]},
                           .stride = {left->stride[1], left->stride[0]}};
    return run_groups(launch, launch->result_piece, transposed, launch->inputs[ROWS]);
}

static dt_status typing(const dt_call *call, dt_typing *result) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    *result = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    if (dt_input(call, ROWS)->dtype != dtype) {
        return dt_invalid("the operands must have one dtype, not %s and %s; cast with to()",
                          dt_dtype_name(dt_input(call, ROWS)->dtype), dt_dtype_name(dtype));
    }
    return dt_check_floats(dt_input(call, 0));
}

static double flops(const dt_launch *launch) {
    const dt_array *matrices = launch->inputs->ndim == 3 ? launch->inputs : launch->results;
    return 2 * (double)launch->inputs[ROWS].shape[0] * (double)dt_product(2, matrices->shape + 1);
}

/* The matrices' gradient is made in their own order in memory, so that a transposed weight gets a
 * dense one. */
static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    dt_operand grad = dt_chain_cut_like(c, b->grad, 0, b->specs[ROWS], 0);
    if (b->wanted[ROWS]) {
        b->grads[ROWS] =
            DT_DO_WIDE(c, "grouped_product", dt_chain_transpose(c, in[0]), in[ENDS], grad);
    }
    if (b->wanted[0]) {
        dt_operand groups = dt_chain_outline(c, b->specs[0], 0, b->specs[0]->shape[0]);
        bool transposed = dt_integer_of(b->call, "transposed");
        dt_operand sums = DT_DO_WIDE(c, "grouped_contract", transposed ? grad : in[ROWS], in[ENDS],
                                     transposed ? in[ROWS] : grad, groups);
        b->grads[0] = transposed ? dt_chain_transpose(c, sums) : sums;
    }
}

/* ---- The op ---- */

static bool rows_fit(const dt_spec *rows, int64_t groups, int64_t inner) {
    return groups > 0 && (rows->ndim == 2 || (rows->ndim == 3 && rows->shape[0] == groups)) &&
           rows->shape[rows->ndim - 1] == inner;
}

dt_status dt_check_groups(const dt_spec *rows, const dt_tensor *ends, int64_t groups,
                          int64_t inner) {
    if (!rows_fit(rows, groups, inner)) {
        return dt_invalid("needs rows [n, %" PRId64 "] or [%" PRId64 ", n, %" PRId64
                          "], but got %s",
                          inner, groups, inner, dt_shape_text_of(rows).chars);
    }
    if (rows->ndim == 2 && (!ends || ends->spec->ndim != 1 || ends->spec->shape[0] != groups ||
                            dt_dtype_kind(ends->spec->dtype) != DT_KIND_INTEGER)) {
        return dt_invalid(
            "needs the end of each of the %" PRId64 " groups, as a vector of integers", groups);
    }
    return DT_OK;
}

static dt_status check_shapes(const dt_spec *x, const dt_spec *weight, const dt_tensor *ends) {
    if (weight->ndim != 3 || !rows_fit(x, weight->shape[0], weight->shape[1])) {
        return dt_invalid("needs rows [n, k] or [groups, n, k], and matrices [groups, k, m], but "
                          "got %s and %s",
                          dt_shape_text_of(x).chars, dt_shape_text_of(weight).chars);
    }
    return dt_check_groups(x, ends, weight->shape[0], weight->shape[1]);
}

/* Where the ends cannot be read, rows that are cut as the matrices are count as in place. */
static dt_status find_layout(dt_tensor *ends, const dt_spec *weight, dt_spec *rows) {
    unsigned axes = dt_axes_cutting(weight, 0);
    bool is_cut = dt_pieces_along(weight, 0) > 1;
    if (dt_context.capturing && (is_cut || weight->device != DT_DEVICE_CPU)) {
        return dt_invalid("cannot read the ends of the groups inside dt.capture; give groups of "
                          "one size, as rows [groups, n, k]");
    }
    if (!is_cut || !dt_has_values(weight)) {
        for (axes &= ~dt_axes_cutting(rows, 0); axes; axes &= axes - 1) {
            rows->placements[__builtin_ctz(axes)] = dt_cut(0, 1);
        }
        return DT_OK;
    }
    const int64_t *values;
    DT_TRY(dt_read_integers(ends, &values));
    DT_TRY(dt_check_ends(values, weight->shape[0], rows->shape[0]));
    return dt_lay_with_experts(rows, weight, values);
}

/* A dense copy, which backward may keep. The host's copy of the values goes with it. */
static dt_operand clone_ends(dt_chain *c, dt_operand given) {
    dt_operand ends = DT_DO(c, "clone", given);
    if (ends.tensor && dt_has_values(ends.tensor->spec) && !dt_context.capturing) {
        const int64_t *values;
        c->status = dt_read_integers(given.tensor, &values);
        c->status = c->status == DT_OK ? dt_remember_integers(ends.tensor, values) : c->status;
    }
    return ends;
}

dt_operand dt_chain_send_to_groups(dt_chain *c, dt_operand rows, const dt_spec *matrices,
                                   dt_operand *ends) {
    dt_spec layout = *rows.tensor->spec;
    *ends = clone_ends(c, dt_chain_replicate(c, dt_chain_cast(c, *ends, DT_INT64), ~0U));
    c->status = c->status == DT_OK ? find_layout(ends->tensor, matrices, &layout) : c->status;
    const dt_spec *spec = dt_chain_intern(c, &layout);
    return spec ? dt_chain_move(c, rows, spec) : rows;
}

static dt_status grouped_matmul(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    DT_TRY(check_shapes(dt_input(call, 0), dt_input(call, 1), in[2].tensor));
    DT_TRY(dt_check_mesh(call));
    dt_chain c = {0};
    if (dt_input(call, 0)->ndim == 3) {
        return dt_chain_end(&c, DT_DO(&c, "matmul", in[0], in[1]), result);
    }
    dt_operand ends = in[2];
    dt_operand x = dt_chain_send_to_groups(&c, in[0], dt_input(call, 1), &ends);
    bool transposed = in[1].tensor->global_stride[1] < in[1].tensor->global_stride[2];
    return dt_chain_end(&c, DT_DO(&c, "grouped_product", in[1], ends, x, dt_whole(transposed)),
                        result);
}

static dt_op rows[] = {
    {.name = "grouped_matmul",
     .doc = "Multiplies each group of consecutive rows by its own matrix, as the experts of a "
            "mixture do.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("rows", .doc = "[n, k], or [groups, n, k] if all groups have one size"),
         DT_TENSOR("weight", .doc = "[groups, k, m]"),
         DT_TENSOR("ends", .optional = true, .doc = "[groups]: the row after each group's last")),
     .compose = grouped_matmul},
    {.name = "grouped_product",
     .parameters = DT_PARAMETERS(DT_TENSOR("weight"), DT_TENSOR("ends"), DT_TENSOR("rows"),
                                 DT_BOOLEAN("transposed", .hidden = true)),
     .signature = "#km,G,@k->@m",
     .typing = typing,
     .flops = flops,
     .kernel = multiply,
     .derivative = derivative,
     .saves = {1 << ENDS | 1 << ROWS, 0, 1 << 0 | 1 << ENDS}},
    {.name = "grouped_contract",
     .parameters = DT_PARAMETERS(DT_TENSOR("left"), DT_TENSOR("ends"), DT_TENSOR("right"),
                                 DT_TENSOR("outline")),
     .signature = "@k,G,@m,#Z->#km",
     .typing = typing,
     .flops = flops,
     .kernel = contract},
};

DT_OPS("product", rows)
