/* The diagonals of matrices: viewing one, and putting values on one. */
#include "dispatch/derivative.h"
#include "dispatch/steps.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"

/* Element i of a diagonal has the index i in the dim `along`, and i + offset in the dim `across`.
 */
typedef struct diagonal {
    int along;
    int across;
    int64_t offset; /* not negative */
} diagonal;

static dt_status read_diagonal(const dt_call *call, int64_t ndim, diagonal *line) {
    int rows;
    int columns;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim1"), ndim, &rows));
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim2"), ndim, &columns));
    int64_t offset = dt_integer_of(call, "offset");
    *line = offset >= 0 ? (diagonal){rows, columns, offset} : (diagonal){columns, rows, -offset};
    return rows != columns ? DT_OK : dt_invalid("needs two dims, but both are dim %d", rows);
}

static int64_t length_of(const dt_spec *spec, diagonal line) {
    return dt_max(dt_min(spec->shape[line.along], spec->shape[line.across] - line.offset), 0);
}

/* The dims of a diagonal's values are the other dims of the matrices, and then its own. */
static int position_of(diagonal line, int ndim, int dim) {
    return dim == line.along    ? ndim - 2
           : dim == line.across ? ndim - 1
                                : dim - (dim > line.along) - (dim > line.across);
}

/* ---- The view ---- */

/* The axes that must be gathered before each rank's rows hold one stretch of the diagonal. */
static unsigned axes_to_gather(const dt_spec *spec, diagonal line) {
    unsigned along = dt_axes_cutting(spec, line.along);
    bool strided = false;
    for (int axis = 0; along >> axis; axis++) {
        strided |= (along >> axis & 1) && spec->placements[axis].parts > 1;
    }
    return dt_axes_cutting(spec, line.across) | (strided ? along : 0);
}

/* Of square matrices whose dim `across` is whole. */
static dt_status view_main_diagonal(const dt_tensor *base, diagonal line, dt_tensor **result) {
    int ndim = (int)base->spec->ndim;
    dt_spec draft = *base->spec;
    for (int d = 0; d < ndim; d++) {
        draft.shape[position_of(line, ndim, d)] = d == line.across ? 0 : base->spec->shape[d];
    }
    for (int axis = 0; axis < dt_spec_axes(&draft); axis++) {
        dt_placement *cut = &draft.placements[axis];
        cut->dim = dt_is_sharded(*cut) ? position_of(line, ndim, cut->dim) : cut->dim;
    }
    draft.ndim--;
    const dt_spec *spec;
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_alias(base, spec, result));
    dt_tensor *view = *result;
    for (int d = 0; d < ndim; d++) {
        view->stride[position_of(line, ndim, d)] = base->stride[d];
        view->global_stride[position_of(line, ndim, d)] = base->global_stride[d];
    }
    view->stride[ndim - 2] += base->stride[line.across];
    view->global_stride[ndim - 2] += base->global_stride[line.across];
    const dt_piece *piece = dt_tensor_piece(base);
    view->offset += piece->numel ? piece->ranges[line.along]->lo * base->stride[line.across] : 0;
    dt_tensor_mix_identity(view, dt_mix(dt_facts(base->spec)->entry.hash,
                                        (uint64_t)line.along * DT_MAX_DIMS + line.across));
    return DT_OK;
}

static dt_status view_diagonal(const dt_call *call, dt_tensor **result) {
    diagonal line;
    DT_TRY(read_diagonal(call, dt_input(call, 0)->ndim, &line));
    int64_t length = length_of(dt_input(call, 0), line);
    dt_chain c = {0};
    dt_operand square = dt_chain_slice(&c, call->arguments[0], line.along, 0, length);
    square = dt_chain_slice(&c, square, line.across, line.offset, line.offset + length);
    dt_tensor *made = NULL;
    if (square.tensor && !dt_axes_cutting(square.tensor->spec, line.along)) {
        line = (diagonal){line.across, line.along, 0};
    }
    unsigned axes = square.tensor ? axes_to_gather(square.tensor->spec, line) : 0;
    if (axes) {
        dt_spec draft = dt_spec_replicated(square.tensor->spec, axes);
        const dt_spec *spec = dt_chain_intern(&c, &draft);
        square = dt_chain_adopt(&c, spec ? dt_tensor_mirror(square.tensor, spec, &made) : c.status,
                                &made);
    }
    dt_status status = square.tensor ? view_main_diagonal(square.tensor, line, &made) : c.status;
    return dt_chain_end(&c, dt_chain_adopt(&c, status, &made), result);
}

/* ---- Putting values ---- */

static const dt_operand zero = {.scalar.kind = DT_KIND_BOOL}; /* which changes no dtype */

static dt_operand pad_last_dim(dt_chain *c, dt_operand x, int64_t size) {
    const dt_spec *spec = x.tensor->spec;
    int last = (int)spec->ndim - 1;
    dt_spec draft = dt_spec_gathered(spec, last);
    draft.shape[last] = size - spec->shape[last];
    return draft.shape[last] ? dt_chain_cat(c, x, dt_chain_full(c, &draft, dt_real(0)), last) : x;
}

/* Matrices of `along` by `across` elements, with `values` on a diagonal and `rest` elsewhere. */
static dt_operand put_diagonal(dt_chain *c, dt_operand values, diagonal line, int64_t along,
                               int64_t across, dt_operand rest) {
    if (!values.tensor) {
        return values;
    }
    int ndim = (int)values.tensor->spec->ndim + 1;
    int64_t order[DT_MAX_DIMS + 1];
    for (int d = 0; d < ndim; d++) {
        order[d] = position_of(line, ndim, d);
    }
    dt_operand column = DT_DO(c, "unsqueeze", pad_last_dim(c, values, along), dt_whole(-1));
    column = DT_DO(c, "permute", column, dt_list(ndim, order));
    if (!column.tensor) {
        return column;
    }
    const dt_spec *spec = column.tensor->spec;
    dt_spec whole = dt_spec_gathered(spec, line.across);
    whole.shape[line.across] = across;
    dt_operand chosen = DT_DO(c, "eq", dt_chain_arange(c, &whole, line.along, line.offset, 1),
                              dt_chain_arange(c, &whole, line.across, 0, 1));
    return DT_DO(c, "where", chosen, column, rest);
}

static void derive_diagonal(dt_backward *b) {
    const dt_spec *spec = b->specs[0];
    diagonal line;
    if (read_diagonal(b->call, spec->ndim, &line) == DT_OK) {
        b->grads[0] = put_diagonal(b->chain, b->grad, line, spec->shape[line.along],
                                   spec->shape[line.across], zero);
    }
}

static dt_status diag_embed(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    diagonal line;
    if (spec->ndim == 0) {
        return dt_invalid("needs at least 1 dim, but the tensor has none");
    }
    DT_TRY(read_diagonal(call, spec->ndim + 1, &line));
    int64_t size = spec->shape[spec->ndim - 1] + line.offset;
    dt_chain c = {0};
    return dt_chain_end(&c, put_diagonal(&c, call->arguments[0], line, size, size, zero), result);
}

static dt_status diagonal_scatter(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    const dt_spec *source = dt_input(call, 1);
    diagonal line;
    DT_TRY(read_diagonal(call, spec->ndim, &line));
    int ndim = (int)spec->ndim;
    int64_t shape[DT_MAX_DIMS];
    for (int d = 0; d < ndim; d++) {
        shape[position_of(line, ndim, d)] =
            d == line.along ? length_of(spec, line) : spec->shape[d];
    }
    if (source->ndim != ndim - 1 || memcmp(source->shape, shape, (ndim - 1) * sizeof *shape) != 0) {
        return dt_invalid("the source has shape %s, but the diagonal has %s",
                          dt_shape_text_of(source).chars, dt_shape_text(ndim - 1, shape).chars);
    }
    dt_chain c = {0};
    dt_operand values = dt_chain_cast(&c, call->arguments[1], spec->dtype);
    return dt_chain_end(&c,
                        put_diagonal(&c, values, line, spec->shape[line.along],
                                     spec->shape[line.across], call->arguments[0]),
                        result);
}

/* ---- Short forms ---- */

static dt_status diag(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    if (spec->ndim != 1 && spec->ndim != 2) {
        return dt_invalid("needs a vector or a matrix, not shape %s", dt_shape_text_of(spec).chars);
    }
    dt_chain c = {0};
    const dt_operand *given = call->arguments;
    dt_operand made = spec->ndim == 1
                          ? DT_DO(&c, "diag_embed", given[0], given[1])
                          : DT_DO(&c, "clone", DT_DO(&c, "diagonal", given[0], given[1]));
    return dt_chain_end(&c, made, result);
}

static dt_status diagflat(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand flat = DT_DO(&c, "flatten", call->arguments[0]);
    return dt_chain_end(&c, DT_DO(&c, "diag_embed", flat, call->arguments[1]), result);
}

static dt_status trace(const dt_call *call, dt_tensor **result) {
    const dt_spec *spec = dt_input(call, 0);
    if (spec->ndim != 2) {
        return dt_invalid("needs a matrix, not shape %s", dt_shape_text_of(spec).chars);
    }
    dt_chain c = {0};
    return dt_chain_end(&c, DT_DO(&c, "sum", DT_DO(&c, "diagonal", call->arguments[0])), result);
}

#define OFFSET(name) \
    DT_INTEGER(name, DT_EITHER, .doc = "above the main diagonal, or below it if negative")
#define DIAGONAL(first, second)                                          \
    OFFSET("offset"), DT_INTEGER("dim1", DT_EITHER, .initial = (first)), \
        DT_INTEGER("dim2", DT_EITHER, .initial = (second))

static dt_op views[] = {
    {.name = "diagonal",
     .doc = "A view of a diagonal of two dims, which go away. It is the last dim of the result.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DIAGONAL(0, 1)),
     .compose = view_diagonal,
     .derivative = derive_diagonal,
     .any_precision = true},
};

static dt_op rows[] = {
    {.name = "diag_embed",
     .doc = "Square matrices of zeros, with the last dim of x on a diagonal.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DIAGONAL(-2, -1)),
     .compose = diag_embed},
    {.name = "diagonal_scatter",
     .doc = "A copy of x with `source` on a diagonal.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("source"), DIAGONAL(0, 1)),
     .compose = diagonal_scatter},
    {.name = "diag",
     .doc = "A matrix with a vector on a diagonal, or a copy of a matrix's diagonal.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), OFFSET("diagonal")),
     .compose = diag},
    {.name = "diagflat",
     .doc = "A matrix with all the elements of x on a diagonal.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), OFFSET("offset")),
     .compose = diagflat},
    {.name = "trace",
     .doc = "The sum of a matrix's diagonal.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x")),
     .compose = trace},
};

__attribute__((constructor)) static void add_views(void) {
    dt_add_ops("shape", views, DT_COUNT(views));
}

DT_OPS("construction", rows)
