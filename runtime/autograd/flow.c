/* Summing the gradients that reach a node. */
#include "autograd/flow.h"

#include "autograd/gradient.h"
#include "dispatch/views.h"

dt_status dt_flow_replace(dt_flow *flow, dt_chain *c, dt_operand value) {
    dt_tensor *old = flow->grad;
    DT_TRY(dt_chain_end(c, value, &flow->grad));
    dt_tensor_release(old);
    return DT_OK;
}

dt_status dt_flow_add(dt_flow *sum, dt_flow *term, bool rounds_next) {
    if (!sum->grad) {
        *sum = *term;
        term->grad = NULL;
    } else if (term->grad) {
        dt_chain c = {0};
        dt_operand a = dt_of(sum->grad);
        dt_operand b = dt_of(term->grad);
        bool narrow = rounds_next && sum->grad->spec->dtype == DT_BFLOAT16;
        DT_TRY(
            dt_flow_replace(sum, &c, narrow ? DT_DO(&c, "add", a, b) : dt_gradient_add(&c, a, b)));
        sum->writable = true;
        sum->filled = (dt_extent){0};
    }
    return DT_OK;
}

static dt_extent extent_of(const dt_spec *spec, int64_t dim, dt_selector selector) {
    int64_t size = spec->shape[dim];
    int64_t lo = selector.lo < 0 ? dt_max(selector.lo + size, 0) : selector.lo;
    int64_t hi = selector.hi < 0 ? dt_max(selector.hi + size, 0) : selector.hi;
    hi = selector.step == 0 ? lo + 1 : dt_min(hi, size);
    return lo == 0 && hi == size ? (dt_extent){0} : (dt_extent){dim, lo, hi};
}

/* The first dim that leaves something out is enough to tell the pieces of a split apart. */
dt_extent dt_extent_taken(const dt_node *node) {
    const dt_spec *spec = node->inputs[0].spec;
    dt_operand arguments[DT_MAX_PARAMETERS];
    dt_call call = dt_node_call(node, arguments);
    dt_selector selectors[DT_MAX_DIMS];
    int count = 0;
    dt_extent taken = {0};
    (void)dt_selectors_of(&call, spec->ndim, selectors, &count); /* forward has checked them */
    for (int d = 0; d < count && taken.hi == 0; d++) {
        taken = extent_of(spec, d, selectors[d]);
    }
    return taken;
}

static bool lie_apart(dt_extent a, dt_extent b) {
    return a.hi > 0 && b.hi > 0 && a.dim == b.dim && (a.hi <= b.lo || b.hi <= a.lo);
}

static dt_status widen(dt_flow *flow) {
    if (!dt_is_half(flow->grad->spec->dtype)) {
        return DT_OK;
    }
    dt_chain c = {0};
    return dt_flow_replace(flow, &c, dt_gradient_widen(&c, dt_of(flow->grad)));
}

dt_status dt_flow_prepare_part(dt_flow *sum, dt_flow *term, dt_extent part) {
    if (lie_apart(sum->filled, part) && sum->grad->spec->dtype == term->grad->spec->dtype) {
        return DT_OK;
    }
    DT_TRY(widen(sum));
    return widen(term);
}

void dt_flow_note_part(dt_flow *sum, dt_extent part) {
    dt_extent had = sum->filled;
    dt_extent both = {had.dim, dt_min(had.lo, part.lo), dt_max(had.hi, part.hi)};
    sum->filled = lie_apart(had, part) ? both : (dt_extent){0};
}
