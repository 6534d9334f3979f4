/* Steps and checks that the formulas of several families share. */
#include "ops/steps.h"

#include "ops/decide.h"

dt_status dt_check_floats(const dt_spec *spec) {
    if (dt_dtype_kind(spec->dtype) != DT_KIND_FLOAT) {
        return dt_invalid("needs floating-point values, not %s; cast with to(\"float32\")",
                          dt_dtype_name(spec->dtype));
    }
    return DT_OK;
}

dt_status dt_check_ids(const dt_spec *spec) {
    if (dt_dtype_kind(spec->dtype) != DT_KIND_INTEGER) {
        return dt_invalid("ids must be integers, not %s; make them with {dtype = \"int64\"}",
                          dt_dtype_name(spec->dtype));
    }
    return DT_OK;
}

dt_status dt_listed_dims(const dt_spec *spec, const dt_attributes *attributes, unsigned *dims) {
    *dims = attributes->count ? 0 : ~0U;
    for (int i = 0; i < attributes->count; i++) {
        int dim;
        DT_TRY(dt_check_dim(attributes->ints[i], dt_max(spec->ndim, 1), &dim));
        if (*dims >> dim & 1) {
            return dt_invalid("dim %d is listed twice", dim);
        }
        *dims |= 1U << dim;
    }
    *dims &= (1U << spec->ndim) - 1;
    return DT_OK;
}

dt_status dt_named_dim(const dt_spec *spec, const dt_attributes *attributes, int *dim) {
    return dt_check_dim(attributes->ints[0], dt_max(spec->ndim, 1), dim);
}

dt_attributes dt_keeping(unsigned dims) {
    dt_attributes kept = {.flag = 1};
    for (; dims; dims &= dims - 1) {
        kept.ints[kept.count++] = __builtin_ctz(dims);
    }
    return kept;
}

int64_t dt_count_along(const dt_spec *spec, unsigned dims) {
    int64_t count = 1;
    for (int d = 0; d < spec->ndim; d++) {
        count *= dims >> d & 1 ? spec->shape[d] : 1;
    }
    return count;
}

int64_t dt_pieces_along(const dt_spec *spec, int dim) {
    unsigned axes = spec->mesh && dt_facts(spec)->numel > 0 ? dt_axes_cutting(spec, dim) : 0;
    int64_t pieces = 1;
    for (int axis = 0; axes >> axis; axis++) {
        pieces *= axes >> axis & 1 ? spec->mesh->grid.shape[axis] : 1;
    }
    return pieces;
}

void dt_add_factors_except(dt_text *text, const dt_spec *spec, int dim, char letter) {
    for (int d = 0; d < spec->ndim; d++) {
        dt_add_factors(text, (char)(d == dim ? letter : 'a' + d), 1);
    }
}

dt_operand dt_chain_widen(dt_chain *chain, dt_operand x) {
    return x.tensor ? dt_chain_cast(chain, x, dt_math_dtype(x.tensor->spec->dtype)) : x;
}

dt_operand dt_chain_slice(dt_chain *chain, dt_operand x, int dim, int64_t lo, int64_t hi) {
    return DT_DO_WITH(chain, "slice", DT_INTS(dim, lo, hi, 1), x);
}

dt_operand dt_chain_replicate(dt_chain *chain, dt_operand x, unsigned axes) {
    if (!x.tensor || !axes) {
        return x;
    }
    dt_spec draft = dt_spec_replicated(x.tensor->spec, axes);
    return dt_chain_move(chain, x, &draft);
}

dt_operand dt_chain_reduce(dt_chain *chain, const char *name, dt_operand x, unsigned dims) {
    dt_attributes kept = dt_keeping(dims);
    unsigned axes = 0;
    for (int i = 0; x.tensor && i < kept.count; i++) {
        axes |= dt_axes_cutting(x.tensor->spec, (int)kept.ints[i]);
    }
    return dt_chain_replicate(chain, DT_DO_WITH(chain, name, &kept, x), axes);
}

static dt_operand reshape_reduced(dt_chain *chain, dt_operand x, const dt_spec *from, unsigned dims,
                                  bool keep) {
    int64_t shape[DT_MAX_DIMS];
    int ndim = 0;
    for (int d = 0; d < from->ndim; d++) {
        if (keep || !(dims >> d & 1)) {
            shape[ndim++] = dims >> d & 1 ? 1 : from->shape[d];
        }
    }
    return dt_chain_reshape(chain, x, ndim, shape);
}

dt_operand dt_chain_keep_dims(dt_chain *chain, dt_operand x, const dt_spec *from, unsigned dims) {
    return reshape_reduced(chain, x, from, dims, true);
}

dt_operand dt_chain_drop_dims(dt_chain *chain, dt_operand x, const dt_spec *from, unsigned dims) {
    return reshape_reduced(chain, x, from, dims, false);
}

/* A NaN equals nothing, but it is the extreme wherever there is one. */
dt_operand dt_chain_share_among_ties(dt_chain *chain, dt_operand x, dt_operand extreme,
                                     dt_operand grad, unsigned dims) {
    dt_operand equal = DT_DO(chain, "eq", x, extreme);
    dt_operand tied = DT_DO(chain, "logical_or", equal, DT_DO(chain, "isnan", x));
    dt_operand share = DT_DO(chain, "div", grad, dt_chain_reduce(chain, "sum", tied, dims));
    return DT_DO(chain, "where", tied, share, dt_whole(0));
}

dt_operand dt_chain_outline(dt_chain *chain, const dt_spec *like, int dim, int64_t size) {
    dt_spec draft = {
        .mesh = like->mesh, .device = like->device, .dtype = DT_BOOL, .ndim = 2, .shape = {size}};
    for (int axis = 0; axis < dt_spec_axes(like); axis++) {
        dt_placement had = like->placements[axis];
        bool cuts = dt_is_sharded(had) && had.dim == dim;
        draft.placements[axis] = cuts ? dt_cut(0, had.parts) : dt_replicate();
    }
    return dt_chain_full(chain, &draft, dt_integer(0));
}

void dt_chain_align(dt_chain *chain, const char *name, const dt_attributes *attributes,
                    dt_operand *operands, int count) {
    if (chain->status != DT_OK || !operands[0].tensor->spec->mesh) {
        return;
    }
    dt_call call = {
        .op = dt_op_find(name), .count = count, .operands = operands, .attributes = attributes};
    const dt_decision *decision = NULL;
    chain->status = dt_decide(&call, false, &decision);
    for (int i = 0; chain->status == DT_OK && i < count; i++) {
        operands[i] = dt_chain_move(chain, operands[i], decision->inputs[i]);
    }
}
