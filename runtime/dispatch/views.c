/* Views: the same change is made to the local strides and to the global ones. */
#include "dispatch/views.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "layout/cuts.h"
#include "layout/reshape.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"

static dt_status rearranged_spec(const dt_spec *from, int ndim, const int64_t *shape,
                                 const int *sources, const dt_spec **result) {
    bool same = ndim == from->ndim;
    for (int d = 0; same && d < ndim; d++) {
        same = sources[d] == d && shape[d] == from->shape[d];
    }
    if (same) {
        *result = from;
        return DT_OK;
    }
    dt_spec draft = *from;
    draft.ndim = ndim;
    memcpy(draft.shape, shape, (size_t)ndim * sizeof *shape);
    for (int axis = 0; axis < dt_spec_axes(from); axis++) {
        for (int d = 0; dt_is_sharded(from->placements[axis]) && d < ndim; d++) {
            if (from->placements[axis].dim == sources[d]) {
                draft.placements[axis].dim = d;
            }
        }
    }
    return dt_spec_intern(&draft, result);
}

/* A view whose dims are picked from the base's by `sources`, in which -1 makes a new one. Every dim
 * that is cut must be among them. */
static dt_status rearrange(const dt_tensor *base, int ndim, const int64_t *shape,
                           const int *sources, dt_tensor **result) {
    const dt_spec *spec;
    DT_TRY(rearranged_spec(base->spec, ndim, shape, sources, &spec));
    DT_TRY(dt_tensor_alias(base, spec, result));
    uint64_t order = dt_facts(base->spec)->entry.hash;
    for (int d = 0; d < ndim; d++) {
        int from = sources[d];
        (*result)->stride[d] = from < 0 ? 0 : base->stride[from];
        (*result)->global_stride[d] = from < 0 ? 0 : base->global_stride[from];
        order = dt_mix(order, (uint64_t)from + DT_MAX_DIMS);
    }
    dt_tensor_mix_identity(*result, order);
    return DT_OK;
}

/* The same value in another layout: an alias if every rank has its piece already. */
static dt_status relaid(dt_tensor *base, const dt_spec *draft, dt_tensor **result) {
    if (memcmp(draft, base->spec, sizeof *draft) == 0) {
        *result = dt_tensor_retain(base);
        return DT_OK;
    }
    const dt_spec *spec;
    bool same;
    DT_TRY(dt_spec_intern(draft, &spec));
    DT_TRY(dt_same_ownership(base->spec, spec, &same));
    return same ? dt_tensor_alias(base, spec, result) : dt_tensor_mirror(base, spec, result);
}

/* Puts the base in the layout `draft`, and then picks dims from it. */
static dt_status relay_and_rearrange(dt_tensor *base, const dt_spec *draft, int ndim,
                                     const int64_t *shape, const int *sources, dt_tensor **result) {
    dt_tensor *ready;
    DT_TRY(relaid(base, draft, &ready));
    dt_status status = rearrange(ready, ndim, shape, sources, result);
    dt_tensor_release(ready);
    return status;
}

dt_status dt_view_permute(dt_tensor *base, const int *order, dt_tensor **result) {
    int64_t shape[DT_MAX_DIMS];
    int ndim = (int)base->spec->ndim;
    for (int d = 0; d < ndim; d++) {
        shape[d] = base->spec->shape[order[d]];
    }
    return rearrange(base, ndim, shape, order, result);
}

dt_status dt_view_expand(dt_tensor *base, int ndim, const int64_t *shape, dt_tensor **result) {
    const dt_spec *spec = base->spec;
    int added = ndim - (int)spec->ndim;
    int64_t sizes[DT_MAX_DIMS];
    int sources[DT_MAX_DIMS];
    unsigned gathered = 0;
    bool fits = added >= 0;
    for (int d = 0; fits && d < ndim; d++) {
        int64_t had = d < added ? 1 : spec->shape[d - added];
        sizes[d] = shape[d] == -1 && d >= added ? had : shape[d];
        fits = sizes[d] >= 0 && (had == 1 || had == sizes[d]);
        sources[d] = d >= added && had == sizes[d] ? d - added : -1;
        gathered |= d >= added && had != sizes[d] ? dt_axes_cutting(spec, d - added) : 0;
    }
    if (!fits) {
        return dt_invalid("cannot expand shape %s to %s: only dims of size 1 can grow",
                          dt_shape_text_of(spec).chars, dt_shape_text(ndim, shape).chars);
    }
    dt_spec draft = dt_spec_replicated(spec, gathered);
    return relay_and_rearrange(base, &draft, ndim, sizes, sources, result);
}

/* ---- Selecting ---- */

static int64_t clamp_bound(int64_t bound, int64_t size) {
    return bound < 0 ? dt_max(bound + size, 0) : dt_min(bound, size);
}

static dt_status bounds(dt_selector selector, int dim, int64_t size, dt_range *range) {
    if (selector.step < 0) {
        return dt_invalid("a step must be positive, not %" PRId64, selector.step);
    }
    if (selector.step == 0 && (selector.lo < -size || selector.lo >= size)) {
        return dt_invalid("index %" PRId64 " is out of range for dim %d, of size %" PRId64
                          " (indices count from 0)",
                          selector.lo, dim, size);
    }
    range->lo = clamp_bound(selector.lo, size);
    range->hi =
        selector.step == 0 ? range->lo + 1 : dt_max(clamp_bound(selector.hi, size), range->lo);
    return DT_OK;
}

dt_status dt_view_window(dt_tensor *base, const dt_selector *selectors, int count,
                         dt_tensor **result) {
    dt_spec draft = *base->spec;
    if (count > draft.ndim) {
        return dt_invalid("too many indices: %d for a tensor of shape %s", count,
                          dt_shape_text((int)draft.ndim, draft.shape).chars);
    }
    int64_t offset = 0;
    uint64_t place = 0;
    for (int d = 0; d < count; d++) {
        dt_range range;
        DT_TRY(bounds(selectors[d], d, draft.shape[d], &range));
        draft.margins[d] = (dt_margins){range.lo, draft.shape[d] - range.hi};
        draft.shape[d] = range.hi - range.lo;
        offset += dt_piece_count_below(dt_tensor_piece(base), d, range.lo) * base->stride[d];
        place = dt_mix(place, (uint64_t)range.lo);
    }
    const dt_spec *spec;
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_alias(base, spec, result));
    (*result)->offset += offset;
    dt_tensor_mix_identity(*result, dt_facts(spec)->entry.hash + place);
    return DT_OK;
}

dt_status dt_selectors_of(const dt_call *call, int64_t ndim, dt_selector selectors[DT_MAX_DIMS],
                          int *count) {
    const dt_operand *listed = dt_argument_of(call, "selectors");
    if (listed) {
        int64_t entries = listed->scalar.integer;
        *count = (int)(entries / 3);
        if (entries % 3 != 0 || *count > DT_MAX_DIMS) {
            return dt_invalid("selectors are lo, hi and step for up to %d dims", DT_MAX_DIMS);
        }
        for (int d = 0; d < *count; d++) {
            selectors[d] = ((const dt_selector *)listed->data)[d];
        }
        return DT_OK;
    }
    const dt_operand *given = call->arguments; /* x, dim, and index or lo, hi and step */
    bool is_range = call->count > 3;
    if (is_range && given[4].scalar.integer < 1) {
        return dt_invalid("the step must be positive");
    }
    int dim;
    DT_TRY(dt_check_dim(given[1].scalar.integer, ndim, &dim));
    for (int d = 0; d < dim; d++) {
        selectors[d] = (dt_selector){0, INT64_MAX, 1};
    }
    selectors[dim] = (dt_selector){given[2].scalar.integer, is_range ? given[3].scalar.integer : 0,
                                   is_range ? given[4].scalar.integer : 0};
    *count = dim + 1;
    return DT_OK;
}

/* Whether each rank holds one range of a dim, and those follow each other. */
static bool lies_in_order(const dt_spec *spec, int dim) {
    bool in_order = true;
    for (unsigned axes = dt_axes_cutting(spec, dim); axes; axes &= axes - 1) {
        in_order = in_order && spec->placements[__builtin_ctz(axes)].parts <= 1;
    }
    return in_order;
}

/* Of a dim that lies in order, each rank keeps the multiples of `step` that it has. */
static dt_status keep_multiples(dt_spec *draft, int dim, int64_t step) {
    dt_runs runs = {0};
    int64_t *lengths = calloc((size_t)draft->mesh->size, sizeof *lengths);
    dt_status status = lengths ? dt_runs_of(draft, dim, &runs) : dt_no_memory();
    for (int64_t i = 0; status == DT_OK && i < runs.count; i++) {
        dt_run run = runs.items[i];
        lengths[run.position] =
            dt_ceil_div(run.start + run.length, step) - dt_ceil_div(run.start, step);
    }
    status = status == DT_OK ? dt_cut_to_lengths(draft, dim, lengths) : status;
    free(runs.items);
    free(lengths);
    return status;
}

/* Takes every step-th index of a dim. */
static dt_status thin_out(const dt_tensor *base, int dim, int64_t step, dt_tensor **result) {
    dt_spec draft = *base->spec;
    const dt_spec *spec;
    DT_TRY(dt_axes_cutting(&draft, dim) ? keep_multiples(&draft, dim, step) : DT_OK);
    draft.shape[dim] = dt_ceil_div(base->spec->shape[dim], step);
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_alias(base, spec, result));
    const dt_piece *piece = dt_tensor_piece(*result);
    if (piece->numel > 0) {
        int64_t skipped = piece->ranges[dim]->lo * step - dt_tensor_piece(base)->ranges[dim]->lo;
        (*result)->offset += skipped * base->stride[dim];
    }
    (*result)->stride[dim] *= step;
    (*result)->global_stride[dim] *= step;
    dt_tensor_mix_identity(*result, dt_mix((uint64_t)dim, (uint64_t)step));
    return DT_OK;
}

/* The same elements without margins, and without the dims that an index drops. */
static dt_status close_window(dt_tensor *window, const dt_selector *selectors, int count, bool even,
                              dt_tensor **result) {
    dt_spec draft = *window->spec;
    int64_t shape[DT_MAX_DIMS];
    int sources[DT_MAX_DIMS];
    int ndim = 0;
    for (int d = 0; d < draft.ndim; d++) {
        int64_t step = d < count ? dt_min(selectors[d].step, dt_max(draft.shape[d], 1)) : 1;
        if (step == 0 || (step > 1 && !lies_in_order(&draft, d))) {
            draft = dt_spec_replicated(&draft, dt_axes_cutting(&draft, d));
            draft.margins[d] = (dt_margins){0, 0};
        } else if (dt_has_margin(&draft, d)) {
            DT_TRY(dt_drop_margins(&draft, d, even));
        }
        if (step != 0) {
            shape[ndim] = draft.shape[d];
            sources[ndim++] = d;
        }
    }
    return relay_and_rearrange(window, &draft, ndim, shape, sources, result);
}

dt_status dt_view_select(dt_tensor *base, const dt_selector *selectors, int count, bool even,
                         dt_tensor **result) {
    dt_tensor *window;
    DT_TRY(dt_view_window(base, selectors, count, &window));
    dt_status status = close_window(window, selectors, count, even, result);
    dt_tensor_release(window);
    int dim = 0; /* of the result, which lacks those that an index drops */
    for (int d = 0; status == DT_OK && d < count; d++) {
        if (selectors[d].step > 1 && (*result)->spec->shape[dim] > 1) {
            dt_tensor *dense = *result;
            status =
                thin_out(dense, dim, dt_min(selectors[d].step, dense->spec->shape[dim]), result);
            dt_tensor_release(dense);
        }
        dim += selectors[d].step > 0;
    }
    return status;
}

/* ---- Reshaping ---- */

/* Strides under which the same memory has the new shape, if there are any. Nothing is empty. */
static bool restride(int ndim, const int64_t *shape, const int64_t *stride, int new_ndim,
                     const int64_t *new_shape, int64_t *new_stride) {
    int64_t step = 1;
    int64_t run = 1; /* evenly spaced elements, `step` apart, that no new dim has taken yet */
    int old = ndim;
    for (int d = new_ndim - 1; d >= 0; d--) {
        while (run % new_shape[d] != 0 && old > 0) {
            if (shape[--old] == 1) {
                continue;
            }
            if (run > 1 && stride[old] != step * run) {
                return false;
            }
            step = run > 1 ? step : stride[old];
            run *= shape[old];
        }
        new_stride[d] = step;
        step *= new_shape[d];
        run /= new_shape[d];
    }
    return true;
}

static dt_status resolve_shape(const dt_spec *from, int ndim, const int64_t *shape, dt_spec *to) {
    int64_t numel = dt_facts(from)->numel;
    int64_t known = 1;
    int open = -1;
    bool fits = true;
    to->ndim = ndim;
    memset(to->shape, 0, sizeof to->shape);
    for (int d = 0; d < ndim; d++) {
        to->shape[d] = shape[d];
        if (shape[d] == -1 && open < 0) {
            open = d;
        } else {
            fits = fits && shape[d] >= 0 && !__builtin_mul_overflow(known, shape[d], &known);
        }
    }
    if (!fits || (open < 0 ? known != numel : known == 0 || numel % known != 0)) {
        return dt_invalid("cannot reshape %s, which has %" PRId64 " elements, to %s",
                          dt_shape_text_of(from).chars, numel, dt_shape_text(ndim, shape).chars);
    }
    if (open >= 0) {
        to->shape[open] = numel / known;
    }
    return DT_OK;
}

/* The spec after a reshape, and that which the base must have for it. */
static dt_status reshaped_spec(const dt_spec *from, int ndim, const int64_t *shape,
                               const dt_spec **result, const dt_spec **moved) {
    dt_spec draft = dt_spec_replicated(from, ~0U);
    DT_TRY(resolve_shape(from, ndim, shape, &draft));
    *moved = from;
    if (ndim == from->ndim && memcmp(draft.shape, from->shape, sizeof draft.shape) == 0) {
        *result = from;
        return DT_OK;
    }
    DT_TRY(dt_spec_intern(&draft, result)); /* which checks that the size does not overflow */
    return from->mesh ? dt_reshape_layout(from, *result, result, moved) : DT_OK;
}

dt_status dt_view_reshape(dt_tensor *base, int ndim, const int64_t *shape, dt_tensor **result) {
    const dt_spec *from = base->spec;
    const dt_spec *spec;
    const dt_spec *moved;
    DT_TRY(reshaped_spec(from, ndim, shape, &spec, &moved));
    bool lost = moved != from;
    const dt_spec_facts *facts = dt_facts(spec);
    int64_t stride[DT_MAX_DIMS] = {0};
    int64_t global_stride[DT_MAX_DIMS] = {0};
    bool global = facts->numel > 0 && restride((int)from->ndim, from->shape, base->global_stride,
                                               ndim, spec->shape, global_stride);
    bool local = !lost && facts->local.numel > 0 &&
                 restride((int)from->ndim, dt_tensor_piece(base)->shape, base->stride, ndim,
                          facts->local.shape, stride);
    if (lost || (facts->numel > 0 && !global) || (facts->local.numel > 0 && !local)) {
        dt_tensor *mirror;
        DT_TRY(dt_tensor_mirror(base, moved, &mirror));
        dt_status status = dt_tensor_alias(mirror, spec, result);
        dt_tensor_release(mirror);
        DT_TRY(status);
        local = false;
    } else {
        DT_TRY(dt_tensor_alias(base, spec, result));
    }
    memcpy((*result)->stride, local ? stride : facts->local_stride, sizeof stride);
    memcpy((*result)->global_stride, global ? global_stride : facts->stride, sizeof stride);
    return DT_OK;
}
