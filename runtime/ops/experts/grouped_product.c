/* grouped_matmul: each group of consecutive rows meets a matrix of its own. A rank multiplies the
 * rows that it has by the matrices that it has, so the rows are first sent to their matrices. */
#include <inttypes.h>

#include "base/context.h"
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/experts/routing.h"
#include "tensor/border.h"
#include "tensor/work.h"

static dt_status check_ends(const int64_t *ends, int64_t groups, int64_t rows) {
    for (int64_t i = 0; i < groups; i++) {
        if (ends[i] < (i ? ends[i - 1] : 0) || (i == groups - 1 && ends[i] != rows)) {
            return dt_invalid("the ends of the groups must ascend from 0 to the %" PRId64
                              " rows, but entry %" PRId64 " is %" PRId64,
                              rows, i, ends[i]);
        }
    }
    return DT_OK;
}

/* ---- The kernels. Their operands are rows or matrices, the ends, and rows ---- */

enum {
    ENDS = 1,
    ROWS
};

static dt_array rows_in(const dt_array *all, dt_range range) {
    dt_array part = *all;
    part.shape[0] = range.hi - range.lo;
    part.data = (char *)all->data + range.lo * all->stride[0] * dt_dtype_size(all->dtype);
    return part;
}

static dt_array matrix_at(const dt_array *all, int64_t index) {
    return (dt_array){(char *)all->data + index * all->stride[0] * dt_dtype_size(all->dtype),
                      all->dtype, .ndim = 2, .shape = {all->shape[1], all->shape[2]},
                      .stride = {all->stride[1], all->stride[2]}};
}

/* Calls `step` with the local index of each group in `groups`, and with its local rows. */
static dt_status each_group(dt_launch *launch, const dt_piece *groups,
                            dt_status (*step)(const dt_launch *, int64_t, dt_range)) {
    const dt_piece *rows = launch->pieces[ROWS];
    size_t bytes = (size_t)groups->global[0] * sizeof(int64_t);
    int64_t *ends = malloc(bytes);
    dt_status status =
        ends ? launch->device->download(ends, launch->inputs[ENDS].data, bytes) : dt_no_memory();
    status = status == DT_OK ? check_ends(ends, groups->global[0], rows->global[0]) : status;
    for (int64_t i = 0; status == DT_OK && i < groups->shape[0]; i++) {
        int64_t group = dt_piece_global_index(groups, 0, i);
        status = step(launch, i,
                      (dt_range){dt_piece_count_below(rows, 0, group ? ends[group - 1] : 0),
                                 dt_piece_count_below(rows, 0, ends[group])});
    }
    free(ends);
    return status;
}

static dt_status multiply_group(const dt_launch *launch, int64_t group, dt_range range) {
    dt_array out = rows_in(launch->results, range);
    dt_array rows = rows_in(&launch->inputs[ROWS], range);
    dt_array matrix = matrix_at(launch->inputs, group);
    return range.hi > range.lo ? launch->device->matmul(&out, &rows, &matrix, NULL) : DT_OK;
}

static dt_status contract_group(const dt_launch *launch, int64_t group, dt_range range) {
    dt_array out = matrix_at(launch->results, group);
    dt_array left = rows_in(launch->inputs, range);
    dt_array right = rows_in(&launch->inputs[ROWS], range);
    left = (dt_array){left.data, left.dtype, .ndim = 2, .shape = {left.shape[1], left.shape[0]},
                      .stride = {left.stride[1], left.stride[0]}};
    return launch->device->matmul(&out, &left, &right, NULL);
}

static dt_status multiply(dt_launch *launch) {
    return each_group(launch, launch->pieces[0], multiply_group);
}

static dt_status contract(dt_launch *launch) {
    return each_group(launch, launch->result_piece, contract_group);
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

static dt_status check_shapes(const dt_spec *x, const dt_spec *weight, const dt_tensor *ends) {
    bool is_batched = x->ndim == 3;
    if (weight->ndim != 3 || weight->shape[0] == 0 || (!is_batched && x->ndim != 2) ||
        x->shape[x->ndim - 1] != weight->shape[1] ||
        (is_batched && x->shape[0] != weight->shape[0])) {
        return dt_invalid("needs rows [n, k] or [groups, n, k], and matrices [groups, k, m], but "
                          "got %s and %s",
                          dt_shape_text_of(x).chars, dt_shape_text_of(weight).chars);
    }
    if (!is_batched &&
        (!ends || ends->spec->ndim != 1 || ends->spec->shape[0] != weight->shape[0] ||
         dt_dtype_kind(ends->spec->dtype) != DT_KIND_INTEGER)) {
        return dt_invalid("needs the end of each of the %" PRId64
                          " groups, as a vector of integers",
                          weight->shape[0]);
    }
    return DT_OK;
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
    int64_t *values = malloc((size_t)weight->shape[0] * sizeof *values);
    dt_status status = values ? dt_tensor_download(ends, values) : dt_no_memory();
    status = status == DT_OK ? check_ends(values, weight->shape[0], rows->shape[0]) : status;
    status = status == DT_OK ? dt_lay_with_experts(rows, weight, values) : status;
    free(values);
    return status;
}

static dt_status grouped_matmul(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    DT_TRY(check_shapes(dt_input(call, 0), dt_input(call, 1), in[2].tensor));
    DT_TRY(dt_check_mesh(call));
    dt_chain c = {0};
    dt_spec rows = *dt_input(call, 0);
    if (rows.ndim == 3) {
        return dt_chain_end(&c, DT_DO(&c, "matmul", in[0], in[1]), result);
    }
    dt_operand ends = dt_chain_replicate(&c, dt_chain_cast(&c, in[2], DT_INT64), ~0U);
    ends = DT_DO(&c, "clone", ends); /* which is dense */
    c.status = c.status == DT_OK ? find_layout(ends.tensor, dt_input(call, 1), &rows) : c.status;
    const dt_spec *spec = dt_chain_intern(&c, &rows);
    dt_operand x = spec ? dt_chain_move(&c, in[0], spec) : in[0];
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
