/* Turning a sharded dim into blocks, and back. */
#include "ops/blocks.h"

int64_t dt_block_length(const dt_spec *spec, int dim) {
    int64_t pieces = dt_pieces_along(spec, dim);
    return pieces > 1 && spec->ndim < DT_MAX_DIMS ? dt_ceil_div(spec->shape[dim], pieces) : 0;
}

dt_operand dt_chain_margin(dt_chain *c, dt_operand x, int dim, int64_t length, dt_scalar value) {
    if (!x.tensor) {
        return x;
    }
    const dt_spec *spec = x.tensor->spec;
    dt_spec draft =
        dt_spec_replicated(spec, dt_axes_cutting(spec, dim) | dt_axes_of_kind(spec, DT_PARTIAL));
    draft.shape[dim] = length;
    return dt_chain_full(c, &draft, value);
}

dt_operand dt_chain_into_blocks(dt_chain *c, dt_operand x, int dim, dt_scalar padding) {
    if (!x.tensor) {
        return x;
    }
    dt_spec draft = *x.tensor->spec;
    int64_t pieces = dt_pieces_along(x.tensor->spec, dim);
    int64_t length = dt_block_length(x.tensor->spec, dim);
    for (unsigned axes = dt_axes_cutting(&draft, dim); axes; axes &= axes - 1) {
        draft.placements[__builtin_ctz(axes)] = dt_cut(dim, 1);
    }
    x = dt_chain_move(c, x, &draft);
    int64_t missing = pieces * length - draft.shape[dim];
    if (missing > 0) {
        x = dt_chain_cat(c, x, dt_chain_margin(c, x, dim, missing, padding), dim);
    }
    memmove(draft.shape + dim + 1, draft.shape + dim, (size_t)(draft.ndim - dim) * sizeof(int64_t));
    draft.shape[dim] = pieces;
    draft.shape[dim + 1] = length;
    return dt_chain_reshape(c, x, draft.ndim + 1, draft.shape);
}

dt_operand dt_chain_out_of_blocks(dt_chain *c, dt_operand blocks, int dim) {
    return DT_DO(c, "flatten", blocks, dt_whole(dim), dt_whole(dim + 1));
}

dt_operand dt_chain_every_block(dt_chain *c, dt_operand blocks, int dim) {
    return blocks.tensor ? dt_chain_replicate(c, blocks, dt_axes_cutting(blocks.tensor->spec, dim))
                         : blocks;
}
