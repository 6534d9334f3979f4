/* grouped_matmul with a stack of quantized matrices. Each group that has rows is one product. */
#include <stdlib.h>

#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "ops/experts/grouped_product.h"
#include "ops/products/quantized.h"

/* The primitive's operands. The rows come last, since the result is cut as the last one is. */
enum {
    CODES,
    SCALES,
    ENDS,
    ROWS
};

static dt_status signature(const dt_call *call, dt_text *text) {
    bool has_ends = call->arguments[ENDS].tensor;
    dt_text_add(text, has_ends ? "#tbGRF,#tbR,E,@bK->@tR" : "etbGRF,etbR,,enbK->entR");
    return DT_OK;
}

static dt_status typing(const dt_call *call, dt_typing *result) {
    dt_dtype dtype = dt_input(call, ROWS)->dtype;
    *result = (dt_typing){dtype, DT_FLOAT32, dtype};
    return DT_OK;
}

static double flops(const dt_launch *launch) {
    return 2 * (double)dt_product(launch->results->ndim, launch->results->shape) *
           (double)launch->inputs[CODES].shape[2] * DT_BLOCK_COLUMNS;
}

/* Writes a product to the launch's result, from a row on. */
static dt_status store_rows(const dt_launch *launch, int64_t first, const dt_tensor *product) {
    dt_array from;
    dt_tensor_array(product, &from);
    dt_array to = from;
    to.dtype = launch->results->dtype;
    to.data = (char *)launch->results->data +
              first * from.shape[1] * DT_TILE_ROWS * dt_dtype_size(to.dtype);
    return launch->device->copy(&to, &from);
}

/* The caller frees them. */
static dt_status download_ends(const dt_launch *launch, int64_t **ends) {
    const dt_array *stored = &launch->inputs[ENDS];
    size_t bytes = (size_t)stored->shape[0] * sizeof **ends;
    *ends = malloc(bytes);
    DT_TRY(*ends ? launch->device->download(*ends, stored->data, bytes) : dt_no_memory());
    return dt_check_ends(*ends, stored->shape[0], launch->pieces[ROWS]->global[0]);
}

static void multiply_each(dt_chain *c, const dt_call *call, const dt_launch *launch,
                          dt_operand *results) {
    const dt_operand *in = call->arguments;
    const dt_piece *groups = launch->pieces[CODES];
    const dt_piece *rows = launch->pieces[ROWS];
    int64_t *ends = NULL;
    (void)results;
    c->status = in[ENDS].tensor ? download_ends(launch, &ends) : DT_OK;
    dt_operand x = dt_chain_cast(c, in[ROWS], DT_FLOAT32);
    x = in[ENDS].tensor ? x : DT_DO(c, "flatten", x, dt_whole(0), dt_whole(1));
    for (int64_t i = 0; c->status == DT_OK && i < groups->shape[0]; i++) {
        dt_range own = ends ? dt_rows_of_group(groups, rows, ends, i)
                            : (dt_range){i * rows->shape[1], (i + 1) * rows->shape[1]};
        if (own.lo < own.hi) {
            dt_operand y = DT_DO(c, "tiled_product", dt_chain_slice(c, x, 0, own.lo, own.hi),
                                 DT_DO(c, "select", in[CODES], dt_whole(0), dt_whole(i)),
                                 DT_DO(c, "select", in[SCALES], dt_whole(0), dt_whole(i)));
            c->status = y.tensor ? store_rows(launch, own.lo, y.tensor) : c->status;
            dt_chain_drop(c, y);
        }
    }
    free(ends);
}

static void derivative(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    const dt_spec *rows = b->specs[ROWS];
    dt_operand w = dt_chain_dequantize(c, in[CODES], in[SCALES]);
    w = dt_chain_cast(c, w, b->grad.tensor->spec->dtype);
    dt_operand grad = DT_DO(c, "flatten", b->grad, dt_whole(-2));
    grad = b->specs[ENDS] ? DT_DO_WIDE(c, "grouped_product", w, in[ENDS],
                                       dt_chain_cut_like(c, grad, 0, rows, 0))
                          : DT_DO_WIDE(c, "matmul", grad, w);
    b->grads[ROWS] = dt_chain_reshape(c, grad, rows->ndim, rows->shape);
}

static dt_status quantized_grouped_matmul(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    const dt_spec *codes = dt_input(call, 1);
    const int64_t *shape = codes->shape;
    DT_TRY(dt_check_quantized(call, true));
    DT_TRY(dt_check_floats(dt_input(call, 0)));
    DT_TRY(dt_check_groups(dt_input(call, 0), in[3].tensor, shape[0], shape[2] * DT_BLOCK_COLUMNS));
    dt_chain c = {0};
    dt_operand ends = dt_input(call, 0)->ndim == 2 ? in[3] : dt_none();
    dt_operand x = ends.tensor ? dt_chain_send_to_groups(&c, in[0], codes, &ends) : in[0];
    x = dt_chain_reshape_end(&c, x, 1, DT_INTS(shape[2], DT_BLOCK_COLUMNS));
    dt_operand y = DT_DO(&c, "grouped_tiled_product", in[1], dt_chain_detach(&c, in[2]), ends, x);
    return dt_chain_end(&c, dt_chain_reshape_end(&c, y, 2, DT_INTS(shape[1] * DT_TILE_ROWS)),
                        result);
}

static dt_op rows[] = {
    {.name = "quantized_grouped_matmul",
     .doc = "`quantized_linear` of each group of consecutive rows with its own matrix of a stack.",
     .parameters = DT_PARAMETERS(
         DT_TENSOR("rows", .doc = "[n, in], or [groups, n, in] if all groups have one size"),
         DT_TENSOR("codes"), DT_TENSOR("scales"),
         DT_TENSOR("ends", .optional = true, .doc = "[groups]: the row after each group's last")),
     .compose = quantized_grouped_matmul},
    {.name = "grouped_tiled_product",
     .parameters = DT_PARAMETERS(DT_TENSOR("codes"), DT_TENSOR("scales"),
                                 DT_TENSOR("ends", .optional = true), DT_TENSOR("rows")),
     .write_signature = signature,
     .typing = typing,
     .flops = flops,
     .adjust_demand = dt_price_as_float32,
     .fallback = multiply_each,
     .derivative = derivative,
     .saves = {[ROWS] = 1 << CODES | 1 << SCALES | 1 << ENDS}},
};

DT_OPS("product", rows)
