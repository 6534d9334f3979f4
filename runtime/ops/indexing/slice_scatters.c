/* Copies of a tensor in which a slice is replaced. */
#include "dispatch/steps.h"

static dt_status check_source(const dt_spec *source, const dt_spec *part) {
    bool fits = source->ndim == part->ndim &&
                memcmp(source->shape, part->shape, (size_t)part->ndim * sizeof *part->shape) == 0;
    return fits ? DT_OK
                : dt_invalid("the source has shape %s, but the part that it replaces has %s",
                             dt_shape_text_of(source).chars, dt_shape_text_of(part).chars);
}

/* The ids to write at are that slice, or that selection, of all the ids. */
static dt_status replace_part(const dt_call *call, bool is_slice, dt_tensor **result) {
    const dt_operand *given = call->arguments;
    dt_spec part = dt_spec_replicated(dt_input(call, 0), ~0U);
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), part.ndim, &dim));
    dt_chain c = {0};
    dt_operand ids = dt_chain_arange(&c, &part, dim, 0, 1);
    ids = is_slice ? DT_DO(&c, "slice", ids, given[2], given[3], given[4], given[5])
                   : DT_DO(&c, "select", ids, given[2], given[3]);
    ids = DT_DO(&c, "flatten", ids);
    dt_operand source = is_slice ? given[1] : DT_DO(&c, "unsqueeze", given[1], dt_whole(dim));
    if (c.status == DT_OK) {
        part.shape[dim] = ids.tensor->spec->shape[0];
        c.status = check_source(source.tensor->spec, &part);
    }
    source = dt_chain_cast(&c, source, part.dtype);
    return dt_chain_end(&c, DT_DO(&c, "index_copy", given[0], dt_whole(dim), ids, source), result);
}

static dt_status slice_scatter(const dt_call *call, dt_tensor **result) {
    return replace_part(call, true, result);
}

static dt_status select_scatter(const dt_call *call, dt_tensor **result) {
    return replace_part(call, false, result);
}

static dt_op rows[] = {
    {.name = "slice_scatter",
     .doc = "A copy of x with `source` in place of a `slice`.",
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("source"), DT_INTEGER("dim", DT_EITHER),
                                 DT_INTEGER("start", DT_EITHER),
                                 DT_INTEGER("end", DT_EITHER, .initial = 0x1p53),
                                 DT_INTEGER("step", DT_EITHER, .initial = 1)),
     .compose = slice_scatter},
    {.name = "select_scatter",
     .doc = "A copy of x with `source` in place of one index of a dim.",
     .parameters =
         DT_PARAMETERS(DT_TENSOR("x"), DT_TENSOR("source"), DT_INTEGER("dim"), DT_INTEGER("index")),
     .compose = select_scatter},
};

DT_OPS("construction", rows)
