/* Steps and checks that the formulas of several families share. */
#include "dispatch/steps.h"

#include "dispatch/decide.h"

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

dt_status dt_float_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    for (int i = 0; i < call->count; i++) {
        if (call->arguments[i].tensor && dt_is_operand(&call->op->parameters[i])) {
            DT_TRY(dt_check_floats(dt_input(call, i)));
        }
    }
    *typing = (dt_typing){dtype, dt_math_dtype(dtype), dtype};
    return DT_OK;
}

dt_status dt_moving_typing(const dt_call *call, dt_typing *typing) {
    dt_dtype dtype = dt_input(call, 0)->dtype;
    *typing = (dt_typing){dtype, dtype, dtype};
    return DT_OK;
}

dt_status dt_listed_dims(const dt_spec *spec, const dt_call *call, unsigned *dims) {
    const int64_t *listed;
    int count = dt_list_of(call, "dim", &listed);
    *dims = count ? 0 : ~0U;
    for (int i = 0; i < count; i++) {
        int dim;
        DT_TRY(dt_check_dim(listed[i], dt_max(spec->ndim, 1), &dim));
        if (*dims >> dim & 1) {
            return dt_invalid("dim %d is listed twice", dim);
        }
        *dims |= 1U << dim;
    }
    *dims &= (1U << spec->ndim) - 1;
    return DT_OK;
}

dt_status dt_named_dim(const dt_spec *spec, const dt_call *call, int *dim) {
    return dt_check_dim(dt_integer_of(call, "dim"), dt_max(spec->ndim, 1), dim);
}

dt_operand dt_dims_list(unsigned dims, int64_t room[DT_MAX_DIMS]) {
    int count = 0;
    for (; dims; dims &= dims - 1) {
        room[count++] = __builtin_ctz(dims);
    }
    return dt_list(count, room);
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

void dt_copy_cuts(dt_spec *draft, int dim, const dt_spec *like, int like_dim) {
    for (unsigned axes = dt_axes_cutting(like, like_dim); axes; axes &= axes - 1) {
        dt_placement cut = like->placements[__builtin_ctz(axes)];
        draft->placements[__builtin_ctz(axes)] = dt_cut_like(cut, dim, cut.parts);
    }
}

void dt_add_factors(dt_text *text, char first, int count) {
    for (int i = 0; i < count; i++) {
        dt_text_add(text, "%c", first + i);
    }
}

void dt_add_factors_except(dt_text *text, const dt_spec *spec, int dim, char letter) {
    for (int d = 0; d < spec->ndim; d++) {
        dt_add_factors(text, (char)(d == dim ? letter : 'a' + d), 1);
    }
}

void dt_chain_update(dt_chain *chain, const char *name, dt_call call) {
    const dt_op *op = dt_op_find(name);
    dt_operand arguments[DT_MAX_PARAMETERS];
    memcpy(arguments, call.arguments, (size_t)call.count * sizeof *arguments);
    dt_fill_defaults(op, arguments, call.count);
    if (chain->status == DT_OK) {
        chain->status =
            dt_dispatch_in_place(&(dt_call){op, op->parameter_count, .arguments = arguments});
    }
}

dt_operand dt_chain_widen(dt_chain *chain, dt_operand x) {
    return x.tensor ? dt_chain_cast(chain, x, dt_math_dtype(x.tensor->spec->dtype)) : x;
}

dt_operand dt_chain_slice(dt_chain *chain, dt_operand x, int dim, int64_t lo, int64_t hi) {
    return DT_DO(chain, "slice", x, dt_whole(dim), dt_whole(lo), dt_whole(hi));
}

dt_operand dt_chain_transpose(dt_chain *chain, dt_operand x) {
    return DT_DO(chain, "transpose", x, dt_whole(-2), dt_whole(-1));
}

dt_operand dt_chain_cat(dt_chain *chain, dt_operand a, dt_operand b, int64_t dim) {
    return DT_DO(chain, "cat", dt_none(), dt_whole(dim), a, b);
}

dt_operand dt_chain_arange(dt_chain *chain, const dt_spec *like, int dim, int64_t first,
                           int64_t step) {
    dt_spec draft = dt_spec_replicated(like, ~dt_axes_cutting(like, dim));
    draft.dtype = DT_INT64;
    for (int d = 0; d < draft.ndim; d++) {
        draft.shape[d] = d == dim ? draft.shape[d] : 1;
    }
    dt_pattern steps = {.kind = DT_PATTERN_ARANGE, .a = dt_integer(first), .b = dt_integer(step)};
    const dt_spec *spec = dt_chain_intern(chain, &draft);
    dt_tensor *made = NULL;
    return dt_chain_adopt(chain, spec ? dt_generate(spec, &steps, &made) : chain->status, &made);
}

dt_operand dt_chain_draw(dt_chain *chain, const dt_call *call, const dt_spec *draft,
                         dt_pattern_kind kind) {
    dt_pattern pattern = {.kind = kind, .a = dt_real(0), .b = dt_real(1)};
    dt_generator *generator = dt_argument_of(call, "generator")->data;
    const dt_spec *spec = dt_chain_intern(chain, draft);
    dt_tensor *made = NULL;
    return dt_chain_adopt(chain, spec ? dt_draw(spec, pattern, generator, &made) : chain->status,
                          &made);
}

dt_operand dt_chain_tile(dt_chain *chain, dt_operand x, int dim, int64_t times, bool each_slice) {
    x = DT_DO(chain, "unsqueeze", x, dt_whole(dim + each_slice));
    if (!x.tensor) {
        return x;
    }
    dt_spec draft = *x.tensor->spec;
    draft.shape[dim + each_slice] = times;
    x = DT_DO(chain, "clone", DT_DO(chain, "expand", x, dt_list(draft.ndim, draft.shape)));
    return DT_DO(chain, "flatten", x, dt_whole(dim), dt_whole(dim + 1));
}

dt_operand dt_chain_cut_like(dt_chain *chain, dt_operand x, int dim, const dt_spec *like,
                             int like_dim) {
    if (!x.tensor) {
        return x;
    }
    dt_spec draft = dt_spec_gathered(x.tensor->spec, dim);
    dt_copy_cuts(&draft, dim, like, like_dim);
    return dt_chain_move(chain, x, &draft);
}

dt_operand dt_chain_replicate(dt_chain *chain, dt_operand x, unsigned axes) {
    if (!x.tensor || !axes) {
        return x;
    }
    dt_spec draft = dt_spec_replicated(x.tensor->spec, axes);
    return dt_chain_move(chain, x, &draft);
}

dt_operand dt_chain_reduce(dt_chain *chain, const char *name, dt_operand x, unsigned dims) {
    int64_t listed[DT_MAX_DIMS];
    dt_operand list = dt_dims_list(dims, listed);
    unsigned axes = 0;
    for (int i = 0; x.tensor && i < list.scalar.integer; i++) {
        axes |= dt_axes_cutting(x.tensor->spec, (int)listed[i]);
    }
    return dt_chain_replicate(chain, DT_DO(chain, name, x, list, dt_whole(true)), axes);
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
    dt_copy_cuts(&draft, 0, like, dim);
    return dt_chain_full(chain, &draft, dt_integer(0));
}

void dt_chain_align(dt_chain *chain, const char *name, dt_operand *arguments) {
    if (chain->status != DT_OK || !arguments[0].tensor->spec->mesh) {
        return;
    }
    const dt_op *op = dt_op_find(name);
    const dt_decision *decision = NULL;
    chain->status =
        dt_decide(&(dt_call){.op = op, .count = op->parameter_count, .arguments = arguments}, false,
                  &decision);
    for (int i = 0; chain->status == DT_OK && i < op->parameter_count; i++) {
        if (arguments[i].tensor && arguments[i].tensor->spec->mesh) {
            arguments[i] = dt_chain_move(chain, arguments[i], decision->inputs[i]);
        }
    }
}
