/* Quantized matrices: making them, reading them, and multiplying by them. See device/quantized.h.
 *
 * The public ops split dims into tiles and blocks, which are factors of the primitives. So a
 * quantized matrix is sharded by either, and no cut falls inside a block. */
#include "ops/products/quantized.h"

#include <inttypes.h>

#include "dispatch/derivative.h"
#include "ops/indexing/ids.h"
#include "ops/indexing/value_checks.h"

enum {
    INT8_FORMAT,
    INT4_FORMAT
};

dt_operand dt_chain_reshape_end(dt_chain *c, dt_operand x, int count, dt_operand sizes) {
    if (!x.tensor) {
        return x;
    }
    int64_t shape[2 * DT_MAX_DIMS];
    int64_t kept = x.tensor->spec->ndim - count;
    memcpy(shape, x.tensor->spec->shape, (size_t)kept * sizeof *shape);
    memcpy(shape + kept, sizes.data, (size_t)sizes.scalar.integer * sizeof *shape);
    return dt_chain_reshape(c, x, kept + sizes.scalar.integer, shape);
}

/* Fills the last tile of dim 0 with zeros. */
static dt_operand pad_rows(dt_chain *c, dt_operand x) {
    dt_spec zeros = dt_spec_replicated(x.tensor->spec, ~0U);
    zeros.shape[0] = -zeros.shape[0] & (DT_TILE_ROWS - 1);
    return zeros.shape[0] ? dt_chain_cat(c, x, dt_chain_full(c, &zeros, dt_integer(0)), 0) : x;
}

/* ---- Making ---- */

/* The weights are [..., tile, row, block, codes in a byte, group, 4]. */
static dt_status packing_typing(const dt_call *call, dt_typing *typing) {
    const dt_spec *weights = dt_input(call, 0);
    *typing = (dt_typing){weights->dtype, DT_FLOAT32,
                          weights->shape[weights->ndim - 3] == 2 ? DT_UINT8 : DT_INT8};
    return DT_OK;
}

static dt_operand nearest_codes(dt_chain *c, dt_operand exact, const dt_scale_search *search) {
    return DT_DO(c, "clamp", DT_DO(c, "round", exact), dt_number(search->lowest),
                 dt_number(search->highest));
}

/* For weights with a block as their last dim, which stays with size 1. */
static dt_operand search_scales(dt_chain *c, dt_operand w, const dt_scale_search *search) {
    dt_operand least = dt_number(DT_LEAST_MAGNITUDE);
    dt_operand peak = DT_EVALUATE(c,
                                  "high = max(w, [-1], 1); low = min(w, [-1], 1);"
                                  "where(high >= -low, maximum(high, least), low)",
                                  w, least);
    dt_operand best_gain = dt_number(-1);
    dt_operand best = dt_number(NAN);
    for (int i = 0; i < search->tries; i++) {
        dt_operand reach = dt_number(search->first_reach + (float)i * search->step);
        dt_operand q = DT_EVALUATE(c, "w * (reach / peak)", w, reach, peak);
        q = nearest_codes(c, q, search);
        dt_operand fit = DT_EVALUATE(c, "sum(w * q, [-1], 1)", w, q);
        dt_operand scale = DT_EVALUATE(c, "fit / maximum(sum(q * q, [-1], 1), 1)", fit, q);
        dt_operand gain = DT_DO(c, "mul", fit, scale);
        best = DT_EVALUATE(c, "where(gain > best_gain, scale, best)", gain, best_gain, scale, best);
        best_gain = DT_DO(c, "maximum", gain, best_gain);
        dt_chain_drop(c, q);
    }
    return dt_chain_cast(c, dt_chain_cast(c, best, DT_FLOAT16), DT_FLOAT32);
}

static void pack_by_formulas(dt_chain *c, const dt_call *call, const dt_launch *launch,
                             dt_operand *results) {
    const dt_array *codes = &launch->results[0];
    const dt_array *stored = &launch->results[1];
    bool narrow = codes->dtype == DT_UINT8;
    dt_scale_search search = dt_scale_search_for(narrow ? 4 : 8);
    dt_operand w = dt_chain_cast(c, call->arguments[0], DT_FLOAT32);
    w = DT_EVALUATE(c, "flatten(flatten(w, 0, -6), -3)", w); /* [tile, row, block, column] */
    dt_operand scales = search_scales(c, w, &search);
    dt_operand q = DT_EVALUATE(c, "where(abs(scales) > 0, w / scales, 0)", w, scales);
    q = nearest_codes(c, q, &search);
    if (narrow) {
        q = DT_DO(c, "add", q, dt_whole(DT_INT4_OFFSET));
        q = dt_chain_reshape_end(c, q, 1, DT_INTS(2, DT_BLOCK_COLUMNS / 2));
        q = DT_EVALUATE(c, "select(q, 3, 0) + 16 * select(q, 3, 1)", q);
    }
    q = dt_chain_reshape_end(c, dt_chain_cast(c, q, codes->dtype), 1,
                             DT_INTS(codes->shape[codes->ndim - 3], DT_GROUP_COLUMNS));
    q = DT_DO(c, "permute", q, DT_INTS(0, 2, 3, 1, 4));
    scales = DT_EVALUATE(c, "transpose(select(scales, 3, 0), 1, 2)", scales);
    results[0] = dt_chain_reshape(c, q, codes->ndim, codes->shape);
    results[1] = dt_chain_reshape(c, scales, stored->ndim, stored->shape);
}

static dt_status quantize(const dt_call *call, dt_tensor **results) {
    const dt_spec *weight = dt_input(call, 0);
    DT_TRY(dt_check_floats(weight));
    const int64_t *matrix = weight->shape + (weight->ndim == 3);
    bool is_stack = weight->ndim == 3 && matrix[0] % DT_TILE_ROWS == 0;
    if ((weight->ndim != 2 && !is_stack) || matrix[1] % DT_BLOCK_COLUMNS != 0) {
        return dt_invalid("the weight must be [out, in] with `in` a multiple of %d, or a stack of "
                          "such with `out` one too, but its shape is %s",
                          DT_BLOCK_COLUMNS, dt_shape_text_of(weight).chars);
    }
    int64_t in_byte = dt_integer_of(call, "format") == INT4_FORMAT ? 2 : 1;
    dt_chain c = {0};
    dt_operand w = dt_chain_detach(&c, call->arguments[0]);
    w = dt_chain_reshape_end(&c, w.tensor && !is_stack ? pad_rows(&c, w) : w, 2,
                             DT_INTS(dt_ceil_div(matrix[0], DT_TILE_ROWS), DT_TILE_ROWS,
                                     matrix[1] / DT_BLOCK_COLUMNS, in_byte,
                                     DT_BLOCK_GROUPS / in_byte, DT_GROUP_COLUMNS));
    dt_operand packed[2] = {0};
    DT_DO_ALL(&c, packed, "pack_tiles", w);
    packed[1] = dt_chain_cast(&c, packed[1], DT_FLOAT16);
    return dt_chain_end_all(&c, packed, 2, results);
}

/* ---- Reading ---- */

dt_status dt_check_quantized(const dt_call *call, bool is_stack) {
    const dt_spec *codes = dt_argument_of(call, "codes")->tensor->spec;
    const dt_spec *scales = dt_argument_of(call, "scales")->tensor->spec;
    const int64_t block[] = {codes->dtype == DT_INT8 ? DT_BLOCK_GROUPS : DT_BLOCK_GROUPS / 2,
                             DT_TILE_ROWS, DT_GROUP_COLUMNS};
    int outer = 2 + is_stack; /* the dims before those of a block */
    if ((codes->dtype != DT_INT8 && codes->dtype != DT_UINT8) || scales->dtype != DT_FLOAT16 ||
        scales->ndim != outer + 1 || scales->shape[outer] != DT_TILE_ROWS ||
        codes->ndim != outer + DT_COUNT(block) ||
        memcmp(codes->shape, scales->shape, (size_t)outer * sizeof *block) != 0 ||
        memcmp(codes->shape + outer, block, sizeof block) != 0) {
        return dt_invalid("needs the codes and scales that dt.quantize gives for a %s, but got %s "
                          "%s and %s %s",
                          is_stack ? "stack" : "matrix", dt_dtype_name(codes->dtype),
                          dt_shape_text_of(codes).chars, dt_dtype_name(scales->dtype),
                          dt_shape_text_of(scales).chars);
    }
    return dt_check_mesh(call);
}

/* The same, and gives the number of rows that count. */
static dt_status check_rows(const dt_call *call, bool is_stack, int64_t *rows) {
    DT_TRY(dt_check_quantized(call, is_stack));
    const dt_operand *given = dt_argument_of(call, "rows");
    int64_t most = dt_argument_of(call, "codes")->tensor->spec->shape[is_stack] * DT_TILE_ROWS;
    *rows = dt_is_given(given) ? given->scalar.integer : most;
    if (*rows < 0 || *rows > most || *rows <= most - DT_TILE_ROWS) {
        return dt_invalid("rows is %" PRId64 ", but these codes are of a matrix with %" PRId64
                          " to %" PRId64,
                          *rows, dt_max(most - DT_TILE_ROWS + 1, 0), most);
    }
    return DT_OK;
}

/* Codes [..., block, group, 4] and scales [..., block] as weights [..., column]. */
static dt_operand decode(dt_chain *c, dt_operand codes, dt_operand scales) {
    if (c->status != DT_OK) {
        return codes;
    }
    const dt_spec *spec = codes.tensor->spec;
    dt_operand q = dt_chain_cast(c, codes, DT_FLOAT32);
    if (spec->dtype == DT_UINT8) {
        dt_operand high = DT_EVALUATE(c, "floor(q / 16)", q);
        q = dt_chain_cat(c, DT_EVALUATE(c, "q - 16 * high", q, high), high, spec->ndim - 2);
        q = DT_DO(c, "sub", q, dt_whole(DT_INT4_OFFSET));
    }
    scales = dt_chain_cast(c, scales, DT_FLOAT32);
    dt_operand w = DT_EVALUATE(c, "q * unsqueeze(unsqueeze(scales, -1), -1)", q, scales);
    return dt_chain_reshape_end(c, w, 3, DT_INTS(spec->shape[spec->ndim - 3] * DT_BLOCK_COLUMNS));
}

dt_operand dt_chain_dequantize(dt_chain *c, dt_operand codes, dt_operand scales) {
    /* The dim of the rows moves to just after that of the tiles. */
    codes = DT_EVALUATE(c, "transpose(transpose(codes, -2, -3), -3, -4)", codes);
    dt_operand w = decode(c, codes, DT_EVALUATE(c, "transpose(scales, -1, -2)", scales));
    return DT_EVALUATE(c, "flatten(w, -3, -2)", w);
}

static dt_status dequantize(const dt_call *call, dt_tensor **result) {
    bool is_stack = dt_input(call, 1)->ndim == 4;
    int64_t rows;
    DT_TRY(check_rows(call, is_stack, &rows));
    dt_chain c = {0};
    dt_operand scales = dt_chain_detach(&c, call->arguments[1]);
    dt_operand w = dt_chain_dequantize(&c, call->arguments[0], scales);
    w = rows % DT_TILE_ROWS ? dt_chain_slice(&c, w, is_stack, 0, rows) : w;
    return dt_chain_end(&c, w, result);
}

/* Of a table [tile, place, row, ...] whose places are dims 1 to row_dim - 1, all the places of the
 * rows that the ids name: [id, place, ...]. */
static dt_operand take_rows(dt_chain *c, dt_operand table, int row_dim, dt_operand ids) {
    const dt_spec *spec = table.tensor->spec;
    dt_spec vector = dt_vector_like(spec, -1, dt_product(row_dim - 1, spec->shape + 1));
    dt_operand places = dt_chain_arange(c, &vector, 0, 0, DT_TILE_ROWS);
    dt_operand count = dt_whole(vector.shape[0]);
    dt_operand height = dt_whole(DT_TILE_ROWS);
    dt_operand first = DT_EVALUATE(c, "row = remainder(ids, height); (ids - row) * count + row",
                                   ids, height, count);
    dt_operand flat = DT_DO(c, "flatten", table, dt_whole(0), dt_whole(row_dim));
    dt_operand found =
        DT_EVALUATE(c, "take_slices(flat, 0, unsqueeze(first, -1) + places)", flat, first, places);
    return dt_chain_reduce_partials(c, found);
}

static dt_status quantized_embedding(const dt_call *call, dt_tensor **result) {
    int64_t rows;
    DT_TRY(check_rows(call, false, &rows));
    DT_TRY(dt_check_ids(dt_input(call, 0)));
    const int64_t *shape = dt_input(call, 1)->shape;
    dt_chain c = {0};
    dt_operand ids = dt_chain_check_ids(&c, call->arguments[0], rows);
    dt_operand codes = take_rows(&c, call->arguments[1], 3, ids);
    dt_operand scales = dt_chain_detach(&c, take_rows(&c, call->arguments[2], 2, ids));
    codes = dt_chain_reshape_end(&c, codes, 2, DT_INTS(shape[1], shape[2], DT_GROUP_COLUMNS));
    return dt_chain_end(&c, decode(&c, codes, scales), result);
}

/* ---- Multiplying ---- */

static dt_status product_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, DT_TILED_X)->dtype;
    *typing = (dt_typing){dtype, DT_FLOAT32, dtype};
    return DT_OK;
}

static double product_flops(const dt_launch *launch) {
    return 2 * (double)dt_product(launch->results->ndim, launch->results->shape) *
           (double)launch->inputs[DT_TILED_CODES].shape[1] * DT_BLOCK_COLUMNS;
}

static void multiply_by_formulas(dt_chain *c, const dt_call *call, const dt_launch *launch,
                                 dt_operand *results) {
    const dt_operand *in = call->arguments;
    const dt_array *out = launch->results;
    dt_operand x = dt_chain_cast(c, in[DT_TILED_X], DT_FLOAT32);
    dt_operand least = dt_number(DT_LEAST_MAGNITUDE);
    x = DT_EVALUATE(c,
                    "m = maximum(max(abs(x), [-1], 1), least);"
                    "flatten(round(x / m * 127) * (m / 127), -2)",
                    x, least);
    dt_operand y =
        DT_DO(c, "linear", x, dt_chain_dequantize(c, in[DT_TILED_CODES], in[DT_TILED_SCALES]));
    y = dt_chain_reshape(c, y, out->ndim, out->shape);
    y = in[DT_TILED_BIAS].tensor ? DT_DO(c, "add", y, in[DT_TILED_BIAS]) : y;
    results[0] = dt_chain_cast(c, y, out->dtype);
}

/* The rounding of x counts as having slope 1. */
static void derive_product(dt_backward *b) {
    dt_chain *c = b->chain;
    const dt_operand *in = b->call->arguments;
    const dt_spec *x = b->specs[DT_TILED_X];
    if (b->wanted[DT_TILED_X]) {
        dt_operand w = dt_chain_dequantize(c, in[DT_TILED_CODES], in[DT_TILED_SCALES]);
        dt_operand grad = DT_DO(c, "flatten", b->grad, dt_whole(-2));
        w = dt_chain_cast(c, w, b->grad.tensor->spec->dtype);
        b->grads[DT_TILED_X] =
            dt_chain_reshape(c, DT_DO_WIDE(c, "matmul", grad, w), x->ndim, x->shape);
    }
    if (b->wanted[DT_TILED_BIAS]) {
        b->grads[DT_TILED_BIAS] = b->grad;
    }
}

static dt_status check_input(const dt_call *call, int64_t rows, int64_t columns) {
    const dt_spec *x = dt_input(call, DT_TILED_X);
    const dt_tensor *bias = call->arguments[DT_TILED_BIAS].tensor;
    DT_TRY(dt_check_floats(x));
    if (x->ndim == 0 || x->shape[x->ndim - 1] != columns) {
        return dt_invalid("the weight takes %" PRId64 " features, but x has the shape %s", columns,
                          dt_shape_text_of(x).chars);
    }
    if (bias &&
        (bias->spec->dtype != x->dtype || bias->spec->ndim != 1 || bias->spec->shape[0] != rows)) {
        return dt_invalid("the bias must be %s [%" PRId64 "], but is %s %s",
                          dt_dtype_name(x->dtype), rows, dt_dtype_name(bias->spec->dtype),
                          dt_shape_text_of(bias->spec).chars);
    }
    return DT_OK;
}

static dt_status quantized_linear(const dt_call *call, dt_tensor **result) {
    const dt_operand *in = call->arguments;
    const int64_t *shape = dt_input(call, DT_TILED_CODES)->shape;
    int64_t rows;
    DT_TRY(check_rows(call, false, &rows));
    DT_TRY(check_input(call, rows, shape[1] * DT_BLOCK_COLUMNS));
    dt_chain c = {0};
    dt_operand bias = in[DT_TILED_BIAS];
    if (bias.tensor) {
        bias = dt_chain_reshape_end(&c, pad_rows(&c, bias), 1, DT_INTS(shape[0], DT_TILE_ROWS));
    }
    dt_operand x = dt_chain_reshape_end(&c, in[DT_TILED_X], 1, DT_INTS(shape[1], DT_BLOCK_COLUMNS));
    dt_operand y =
        DT_DO(&c, "tiled_product", x, in[DT_TILED_CODES], dt_chain_detach(&c, in[DT_TILED_SCALES]),
              bias, *dt_argument_of(call, "scatter_axis"), *dt_argument_of(call, "scatter_dim"),
              *dt_argument_of(call, "reduce_dtype"));
    y = dt_chain_reshape_end(&c, y, 2, DT_INTS(shape[0] * DT_TILE_ROWS));
    int last = (int)dt_input(call, DT_TILED_X)->ndim - 1;
    return dt_chain_end(&c, rows % DT_TILE_ROWS ? dt_chain_slice(&c, y, last, 0, rows) : y, result);
}

#define MATRIX DT_TENSOR("codes"), DT_TENSOR("scales")
#define ROWS                                            \
    DT_INTEGER("rows", .keyword = true, .initial = NAN, \
               .doc = "of the matrix, if that is not a multiple of 32")
#define REDUCING                                                \
    DT_INTEGER("scatter_axis", .hidden = true, .initial = NAN), \
        DT_INTEGER("scatter_dim", .hidden = true),              \
        DT_DTYPE("reduce_dtype", .hidden = true, .initial = NAN)

static unsigned takes_epilogue(const dt_launch *launch) {
    (void)launch;
    return DT_EPILOGUE;
}

static dt_op rows[] = {
    {.name = "quantize",
     .doc = "A matrix as integer codes, and a float16 scale for each 32 weights of a row.",
     .parameters = DT_PARAMETERS(DT_TENSOR("weight", .doc = "[out, in], or a stack of such"),
                                 DT_CHOICE("format", .choices = "int8|int4")),
     .results = {{"codes"}, {"scales"}},
     .compose = quantize},
    {.name = "dequantize",
     .doc = "The float32 matrix that the results of `quantize` stand for.",
     .parameters = DT_PARAMETERS(MATRIX, ROWS),
     .compose = dequantize},
    {.name = "quantized_embedding",
     .doc = "The rows of a quantized matrix that the ids name, as float32.",
     .parameters = DT_PARAMETERS(DT_TENSOR("ids"), MATRIX, ROWS),
     .domain = "ids",
     .compose = quantized_embedding},
    {.name = "quantized_linear",
     .doc = "`linear` with a quantized weight. Each 32 features of x are first rounded to 8 bits.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x", .doc = "[..., in]"), MATRIX,
                       DT_TENSOR("bias", .optional = true, .doc = "[out]"), ROWS, REDUCING),
     .compose = quantized_linear},
    {.name = "pack_tiles",
     .parameters = DT_PARAMETERS(DT_TENSOR("weights")),
     .results = {{"codes"}, {"scales", .wide = true}},
     .signature = "...tRbHGF->...tbGRF,...tbR",
     .typing = packing_typing,
     .fallback = pack_by_formulas},
    {.name = "tiled_product",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"), MATRIX, DT_TENSOR("bias", .optional = true), REDUCING),
     .signature = "...bK,tbGRF,tbR,tR->...tR",
     .typing = product_typing,
     .flops = product_flops,
     .adjust_demand = dt_price_as_float32,
     .fallback = multiply_by_formulas,
     .sides = takes_epilogue,
     .joins = 1 << DT_TILED_BIAS,
     .derivative = derive_product,
     .saves = {[DT_TILED_X] = 1 << DT_TILED_CODES | 1 << DT_TILED_SCALES}},
};

DT_OPS("product", rows)
