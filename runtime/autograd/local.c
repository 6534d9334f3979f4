/* Turning distributed gradients into local ones with their partial axes, and back. */
#include "autograd/local.h"

#include <stdlib.h>
#include <string.h>

#include "autograd/gradient.h"
#include "autograd/record.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "tensor/border.h"
#include "tensor/identity.h"
#include "tensor/replica_writes.h"
#include "tensor/replicas.h"

/* Axes of one rank need no care: there a summand is the whole. */
static unsigned wide_axes(const dt_mesh *mesh) {
    unsigned axes = 0;
    for (int axis = 0; axis < mesh->grid.ndim; axis++) {
        axes |= (unsigned)(mesh->grid.shape[axis] > 1) << axis;
    }
    return axes;
}

static dt_partial_axes partial_on(const dt_mesh *mesh, unsigned summed) {
    summed &= wide_axes(mesh);
    return (dt_partial_axes){summed || mesh->size < dt_world.size ? mesh : NULL, summed, false};
}

static dt_operand zero_gradient(dt_chain *c, const dt_spec *piece) {
    dt_spec layout = *piece;
    layout.dtype = dt_gradient_dtype(piece->dtype);
    return dt_chain_full(c, &layout, dt_real(0));
}

/* ---- Recording ---- */

static dt_status declare(const dt_spec *whole, const dt_placement *placements,
                         const dt_spec **result) {
    *result = NULL;
    if (!placements || !whole->mesh) {
        return DT_OK;
    }
    DT_TRY(dt_spec_create(whole->mesh, placements, 0, whole->dtype, whole->ndim, whole->shape,
                          result));
    dt_spec draft = **result;
    for (int axis = 0; axis < dt_spec_axes(whole); axis++) {
        dt_placement had = whole->placements[axis];
        dt_placement given = draft.placements[axis];
        if (had.kind == DT_SIZED_SHARD && dt_same_placement(given, dt_cut(had.dim, had.parts))) {
            draft.placements[axis] = had; /* the sizes need not be repeated */
        } else if ((dt_is_sharded(had) || dt_is_sharded(given)) && !dt_same_placement(had, given)) {
            return dt_invalid("grad_placements %s must cut the gradient as %s cuts the value, "
                              "since a piece and its gradient have one shape",
                              dt_placements_text(*result).chars, dt_placements_text(whole).chars);
        }
        if (given.kind == DT_PARTIAL && given.reduction != DT_SUM && given.reduction != DT_AVG) {
            return dt_invalid("a Partial in grad_placements must be a sum or an average");
        }
    }
    return dt_spec_intern(&draft, result);
}

static dt_status add_border(dt_node_kind kind, const dt_operand *inputs, int count,
                            dt_tensor *result, const dt_placement *placements) {
    const dt_spec *declared;
    bool needed;
    dt_node *node;
    DT_TRY(declare(kind == DT_NODE_TO_LOCAL ? inputs->tensor->spec : result->spec, placements,
                   &declared));
    DT_TRY(dt_record_needed(inputs, count, &needed));
    if (!needed || dt_dtype_kind(result->spec->dtype) != DT_KIND_FLOAT) {
        return DT_OK;
    }
    DT_TRY(dt_node_new(kind, result->spec, inputs, count, 0, &node));
    node->border.declared = declared ? dt_spec_retain(declared) : NULL;
    for (int i = 1; i < count; i++) {
        if (node->inputs[i].node && node->inputs[i].node->kind == DT_NODE_TO_LOCAL) {
            node->inputs[i].node->border.anchored = true;
        }
    }
    dt_node_attach(node, result);
    return DT_OK;
}

dt_status dt_record_to_local(dt_tensor *whole, dt_tensor *piece, const dt_placement *declared) {
    dt_operand input = dt_of(whole);
    return add_border(DT_NODE_TO_LOCAL, &input, 1, piece, declared);
}

dt_status dt_record_from_local(dt_tensor *piece, dt_tensor *whole, const dt_placement *declared,
                               const dt_operand *anchors, int anchor_count) {
    dt_operand *inputs = malloc((size_t)(anchor_count + 1) * sizeof *inputs);
    if (!inputs) {
        return dt_no_memory();
    }
    inputs[0] = dt_of(piece);
    for (int i = 0; i < anchor_count; i++) {
        inputs[i + 1] = anchors[i];
    }
    dt_status status = add_border(DT_NODE_FROM_LOCAL, inputs, anchor_count + 1, whole, declared);
    free(inputs);
    return status;
}

/* ---- Leaving local code ---- */

static dt_status ask(const dt_spec *whole, const char *why) {
    return dt_invalid(
        "cannot tell what the gradient of a piece of a %s tensor of shape %s means: %s. Give "
        "grad_placements to to_local or full_tensor, or in_grad_placements to local_map: Partial() "
        "where the ranks' gradients add up, Replicate() where each has the whole, and the "
        "tensor's own placement where it is cut",
        dt_placements_text(whole).chars, dt_shape_text_of(whole).chars, why);
}

/* `partial` as axes of `mesh`. Another mesh says something only if it treats all its ranks alike.
 */
static bool translate(dt_partial_axes partial, const dt_mesh *mesh, unsigned *summed) {
    *summed = partial.summed;
    if (!partial.mesh || partial.mesh == mesh) {
        return true;
    }
    for (int position = 0; position < mesh->size; position++) {
        if (partial.mesh->positions[mesh->ranks[position]] < 0) {
            return false;
        }
    }
    *summed = partial.summed ? wide_axes(mesh) : 0;
    return !partial.summed ||
           (partial.summed == wide_axes(partial.mesh) && partial.mesh->size == mesh->size);
}

/* Sets the gradient's placements. On the axes in *alike, the ranks must turn out to agree. */
static dt_status infer(const dt_spec *whole, dt_partial_axes partial, dt_spec *layout,
                       unsigned *alike) {
    unsigned wide = wide_axes(whole->mesh);
    unsigned summed = 0;
    if (wide && partial.unknown) {
        return ask(whole, "backward began at a plain tensor that differs between ranks, or passed "
                          "a custom_op from distributed tensors to plain ones");
    }
    if (!translate(partial, whole->mesh, &summed)) {
        return ask(whole, "it comes from a result on another mesh");
    }
    for (int axis = 0; wide >> axis; axis++) {
        dt_placement had = whole->placements[axis];
        if (!(wide >> axis & 1)) {
            continue;
        }
        if (had.kind == DT_REPLICATE) {
            layout->placements[axis] = summed >> axis & 1 ? dt_partial(DT_SUM) : had;
        } else if (!(summed >> axis & 1)) {
            return ask(whole, "a result that is the same on every rank depends on the piece");
        } else if (had.kind == DT_PARTIAL) {
            *alike |= 1U << axis;
        }
    }
    return DT_OK;
}

/* Each term of a sum has the gradient of the sum; each of an average, that over their number. */
static double terms_averaged(dt_chain *c, const dt_spec *whole) {
    double terms = 1;
    for (int axis = 0; axis < dt_spec_axes(whole); axis++) {
        dt_placement had = whole->placements[axis];
        int ranks = whole->mesh->grid.shape[axis];
        if (had.kind != DT_PARTIAL || had.reduction == DT_SUM || ranks == 1) {
            continue;
        }
        if (had.reduction != DT_AVG && c->status == DT_OK) {
            c->status = dt_invalid("gradients do not pass between a Partial(%s) and its local "
                                   "terms; shard the terms and reduce them with an op instead",
                                   dt_reduction_name(had.reduction));
        }
        terms *= ranks;
    }
    return terms;
}

/* Local code that is linear in a Partial's terms gives them all one gradient. Any other code is not
 * a function of the global value, so there is no right answer. */
static dt_status check_alike(dt_tensor *grad, const dt_spec *whole, const dt_spec *layout) {
    dt_tensor *checked = NULL;
    dt_status status = dt_tensor_from_local(grad, layout->mesh, layout->placements, layout->shape,
                                            NULL, true, &checked);
    dt_tensor_release(checked);
    return status == DT_ERROR_ARGUMENT ? ask(whole, "its terms got different gradients") : status;
}

dt_operand dt_gradient_of_whole(dt_chain *c, const dt_node *to_local, dt_operand grad,
                                dt_partial_axes partial) {
    const dt_spec *whole = to_local->inputs[0].spec;
    if (!whole->mesh) {
        return grad;
    }
    dt_spec layout = dt_spec_reduced(whole);
    if (!grad.tensor) {
        partial = partial_on(whole->mesh, partial.summed | ~dt_axes_of_kind(whole, DT_REPLICATE));
        grad = zero_gradient(c, to_local->spec);
    }
    unsigned alike = 0;
    double terms = to_local->border.declared ? 1 : terms_averaged(c, whole);
    if (to_local->border.declared) {
        layout = *to_local->border.declared;
    } else if (c->status == DT_OK) {
        c->status = infer(whole, partial, &layout, &alike);
    }
    if (c->status == DT_OK && alike && whole->mesh->home >= 0) {
        c->status = check_alike(grad.tensor, whole, &layout);
    }
    layout.dtype = dt_gradient_dtype(whole->dtype);
    const dt_spec *spec = dt_chain_intern(c, &layout);
    if (!spec) {
        return (dt_operand){0};
    }
    dt_tensor *piece = grad.tensor;
    dt_tensor *made = NULL;
    grad = dt_chain_adopt(c,
                          whole->mesh->home < 0 ? dt_tensor_new(spec, &made)
                                                : dt_tensor_alias(grad.tensor, spec, &made),
                          &made);
    if (grad.tensor) {
        memcpy(made->global_stride, dt_facts(spec)->stride, sizeof made->global_stride);
        c->status = dt_note_wrapped(made);
    }
    if (grad.tensor && c->status == DT_OK) {
        dt_tensor_set_identity(made, dt_facts(spec)->entry.hash);
        c->status = dt_require_equal_replicas(made, piece, "a gradient from local code");
    }
    return terms == 1 ? grad : DT_DO(c, "mul", grad, dt_number(terms));
}

/* ---- Entering local code ---- */

static dt_operand localize(dt_chain *c, const dt_spec *piece, dt_operand grad,
                           const dt_spec *layout) {
    grad = dt_chain_move(c, grad, layout);
    if (layout->mesh->home < 0) {
        return zero_gradient(c, piece);
    }
    dt_tensor *made = NULL;
    return grad.tensor ? dt_chain_adopt(c, dt_tensor_to_local(grad.tensor, &made), &made) : grad;
}

dt_operand dt_gradient_of_piece(dt_chain *c, const dt_node *from_local, dt_operand grad,
                                dt_partial_axes *partial) {
    const dt_spec *whole = from_local->spec;
    const dt_spec *declared = from_local->border.declared ? from_local->border.declared : whole;
    dt_spec layout = dt_spec_replicated(declared, dt_axes_of_kind(whole, DT_PARTIAL));
    layout.dtype = dt_gradient_dtype(whole->dtype);
    unsigned whole_axes =
        dt_axes_of_kind(whole, DT_REPLICATE) & dt_axes_of_kind(&layout, DT_REPLICATE);
    *partial = partial_on(whole->mesh, ~whole_axes);
    double terms = terms_averaged(c, whole);
    for (int axis = 0; axis < dt_spec_axes(whole); axis++) {
        if (layout.placements[axis].kind == DT_PARTIAL) {
            layout.placements[axis] = dt_partial(DT_SUM);
        }
    }
    grad = localize(c, from_local->inputs[0].spec, grad, &layout);
    return terms == 1 ? grad : DT_DO(c, "div", grad, dt_number(terms));
}

dt_operand dt_gradient_of_plain(dt_chain *c, const dt_spec *plain, dt_operand grad,
                                dt_partial_axes *partial) {
    dt_spec layout = dt_spec_replicated(grad.tensor->spec, ~0U);
    *partial = partial_on(layout.mesh, 0);
    return localize(c, plain, grad, &layout);
}
