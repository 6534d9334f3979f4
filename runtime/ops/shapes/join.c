/* cat and stack: each input moves into its window of the result. */
#include <stdlib.h>

#include "cost/cost.h"
#include "dispatch/derivative.h"
#include "dispatch/identify.h"
#include "dispatch/steps.h"
#include "dispatch/views.h"
#include "layout/cuts.h"
#include "tensor/coherence.h"
#include "tensor/transfer.h"

enum {
    FIRST = 2,        /* the position of the list's first entry */
    LAYOUTS_TRIED = 4 /* those of the first inputs */
};

static dt_status joined_spec(const dt_call *call, int dim, dt_spec *out) {
    const dt_spec *first = dt_input(call, FIRST);
    *out = dt_spec_replicated(first, ~0U);
    for (int i = FIRST + 1; i < call->count; i++) {
        const dt_spec *next = dt_input(call, i);
        bool fits = next->ndim == first->ndim;
        for (int d = 0; fits && d < first->ndim; d++) {
            fits = d == dim || next->shape[d] == first->shape[d];
        }
        if (!fits) {
            return dt_invalid("shapes %s and %s do not fit together along dim %d",
                              dt_shape_text_of(first).chars, dt_shape_text_of(next).chars, dim);
        }
        if (__builtin_add_overflow(out->shape[dim], next->shape[dim], &out->shape[dim])) {
            return dt_invalid("the result is too large: its size overflows");
        }
        out->dtype = dt_promote(out->dtype, next->dtype);
    }
    const dt_spec *checked;
    return dt_spec_intern(out, &checked);
}

static dt_status price(const dt_call *call, int dim, const dt_spec *out, double *seconds) {
    dt_spec window = *out;
    int64_t before = 0;
    *seconds = 0;
    for (int i = FIRST; i < call->count; i++) {
        const dt_spec *input = dt_input(call, i);
        window.shape[dim] = input->shape[dim];
        window.margins[dim] = (dt_margins){before, out->shape[dim] - before - input->shape[dim]};
        before += input->shape[dim];
        double cost;
        DT_TRY(dt_cost_reshard(input, &window, &cost));
        *seconds += cost;
    }
    return DT_OK;
}

/* Tries the inputs' own layouts, and each with one part per input: equal tensors that are sharded
 * on the joined dim make a StridedShard without moving. */
static dt_status choose_layout(const dt_call *call, int dim, dt_spec *out) {
    double least = INFINITY;
    dt_spec trial = *out;
    for (int i = FIRST; i < call->count && i < FIRST + LAYOUTS_TRIED && least > 0; i++) {
        const dt_spec *input = dt_input(call, i);
        unsigned cutting = dt_axes_cutting(input, dim);
        unsigned cast = input->dtype == out->dtype ? 0 : dt_axes_of_kind(input, DT_PARTIAL);
        memcpy(trial.placements, dt_spec_replicated(input, cast).placements,
               sizeof trial.placements);
        dt_cut_evenly(&trial, dim);
        double seconds;
        DT_TRY(price(call, dim, &trial, &seconds));
        if (seconds < least) {
            least = seconds;
            *out = trial;
        }
        bool usable = cutting && least > 0;
        for (int axis = 0; cutting >> axis; axis++) {
            int64_t parts = dt_max(input->placements[axis].parts, 1) * (call->count - FIRST);
            if (cutting >> axis & 1) {
                usable = usable && parts <= DT_MAX_PARTS;
                trial.placements[axis] =
                    dt_cut_like(input->placements[axis], dim, dt_min(parts, DT_MAX_PARTS));
            }
        }
        if (usable) {
            DT_TRY(price(call, dim, &trial, &seconds));
            *out = seconds == 0 ? trial : *out;
            least = seconds == 0 ? 0 : least;
        }
    }
    return DT_OK;
}

static dt_status place(dt_tensor *input, dt_tensor *out, int dim, int64_t at) {
    dt_selector selectors[DT_MAX_DIMS];
    for (int d = 0; d <= dim; d++) {
        selectors[d] = (dt_selector){0, INT64_MAX, 1};
    }
    selectors[dim] = (dt_selector){at, at + input->spec->shape[dim], 1};
    dt_tensor *cast;
    dt_tensor *window = NULL;
    DT_TRY(dt_tensor_read(input));
    DT_TRY(dt_cast(input, out->spec->dtype, &cast));
    dt_status status = dt_view_window(out, selectors, dim + 1, &window);
    if (status == DT_OK) {
        status = dt_transfer(cast, window, true);
    }
    dt_tensor_release(window);
    dt_tensor_release(cast);
    return status;
}

static dt_status join(const dt_call *call, dt_tensor **result) {
    const dt_mesh *mesh;
    int dim;
    dt_spec draft;
    DT_TRY(dt_common_mesh(call, &mesh));
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), dt_input(call, FIRST)->ndim, &dim));
    DT_TRY(joined_spec(call, dim, &draft));
    if (mesh) {
        DT_TRY(choose_layout(call, dim, &draft));
    }
    const dt_spec *spec;
    dt_tensor *out;
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_new(spec, &out));
    dt_status status = DT_OK;
    uint64_t identity = dt_mix(dt_facts(spec)->entry.hash, (uint64_t)dim);
    int64_t at = 0;
    for (int i = FIRST; status == DT_OK && i < call->count; i++) {
        dt_tensor *input = call->arguments[i].tensor;
        identity = identity ? dt_mix(identity, dt_facts(input->spec)->entry.hash) : 0;
        status = dt_mix_operand(&call->arguments[i], mesh, &identity);
        status = status == DT_OK ? place(input, out, dim, at) : status;
        at += input->spec->shape[dim];
    }
    dt_tensor_set_identity(out, identity);
    return dt_tensor_yield(status, out, result);
}

static bool is_empty_vector(const dt_spec *spec) {
    return spec->ndim == 1 && spec->shape[0] == 0;
}

/* As in PyTorch, a tensor of shape [0] joins those of any shape, so that a cache can start as one.
 */
static dt_status cat(const dt_call *call, dt_tensor **result) {
    const dt_spec *model = NULL;
    bool has_empty = false;
    for (int i = FIRST; i < call->count; i++) {
        has_empty |= is_empty_vector(dt_input(call, i));
        model = dt_input(call, i)->ndim > 1 ? dt_input(call, i) : model;
    }
    if (!has_empty || !model) {
        return join(call, result);
    }
    int dim;
    DT_TRY(dt_check_dim(dt_integer_of(call, "dim"), model->ndim, &dim));
    dt_spec empty = *model;
    empty.shape[dim] = 0;
    dt_operand *parts = malloc((size_t)call->count * sizeof *parts);
    dt_chain c = {.status = parts ? DT_OK : dt_no_memory()};
    for (int i = 0; parts && i < call->count; i++) {
        bool grows = i >= FIRST && is_empty_vector(dt_input(call, i));
        parts[i] = grows ? dt_chain_reshape(&c, call->arguments[i], empty.ndim, empty.shape)
                         : call->arguments[i];
    }
    dt_operand joined =
        dt_chain_run(&c, "cat", (dt_call){.count = call->count, .arguments = parts}, NULL);
    free(parts);
    return dt_chain_end(&c, joined, result);
}

static dt_status stack(const dt_call *call, dt_tensor **result) {
    dt_operand *layers = malloc((size_t)call->count * sizeof *layers);
    if (!layers) {
        return dt_no_memory();
    }
    dt_chain c = {0};
    for (int i = 0; i < call->count; i++) {
        const dt_operand *given = &call->arguments[i];
        layers[i] =
            i < FIRST ? *given : DT_DO(&c, "unsqueeze", *given, *dt_argument_of(call, "dim"));
    }
    dt_operand joined =
        dt_chain_run(&c, "cat", (dt_call){.count = call->count, .arguments = layers}, NULL);
    free(layers);
    return dt_chain_end(&c, joined, result);
}

static void derive_cat(dt_backward *b) {
    int64_t ndim = b->grad.tensor->spec->ndim;
    int dim = (int)((dt_integer_of(b->call, "dim") + ndim) % ndim);
    int64_t at = 0;
    for (int i = FIRST; i < b->call->count; i++) {
        const dt_spec *spec = b->specs[i];
        int64_t size = is_empty_vector(spec) ? 0 : spec->shape[dim];
        if (b->wanted[i]) {
            dt_operand part = dt_chain_slice(b->chain, b->grad, dim, at, at + size);
            b->grads[i] = dt_chain_reshape(b->chain, part, spec->ndim, spec->shape);
        }
        at += size;
    }
}

static void derive_stack(dt_backward *b) {
    for (int i = FIRST; i < b->call->count; i++) {
        if (b->wanted[i]) {
            b->grads[i] = DT_DO(b->chain, "select", b->grad, *dt_argument_of(b->call, "dim"),
                                dt_whole(i - FIRST));
        }
    }
}

#define JOIN(op, others, text)                                                                \
    {                                                                                         \
        .name = #op, .aliases = (others), .doc = (text),                                      \
        .parameters = DT_PARAMETERS(DT_TENSORS("list"), DT_INTEGER("dim", .optional = true)), \
        .compose = op, .derivative = derive_##op, .any_precision = true                       \
    }

static dt_op rows[] = {JOIN(cat, "concat|concatenate", "Joins tensors along a dim."),
                       JOIN(stack, NULL, "Joins tensors along a new dim.")};

DT_OPS("shape", rows)
