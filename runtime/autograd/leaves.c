/* A leaf's gradient: reducing it once per backward, and adding it to what the leaf has. */
#include "autograd/leaves.h"

#include "autograd/buckets.h"
#include "autograd/gradient.h"
#include "autograd/record.h"
#include "base/context.h"
#include "dispatch/chain.h"
#include "dispatch/redistribute.h"
#include "tensor/coherence.h"

/* The leaves that backward left Partial or in float32. They are retained, so that all ranks keep
 * the same list whenever their collectors run. */
static DT_LIST(dt_node *) unsynced;

static bool some_use_float16;

bool dt_some_leaf_uses_float16(void) {
    return some_use_float16;
}

static void note_float16(dt_node *leaf, bool uses) {
    leaf->leaf.float16 |= uses;
    some_use_float16 |= uses;
}

static dt_tensor *grad_of(dt_node *leaf, bool reading) {
    if (dt_context.observers.leaf) {
        dt_context.observers.leaf(leaf, reading);
    }
    return leaf->leaf.grad;
}

static dt_status make_leaf(dt_tensor *tensor, dt_node **leaf) {
    if (dt_dtype_kind(tensor->spec->dtype) != DT_KIND_FLOAT) {
        return dt_invalid("only floating-point tensors have gradients, and this one is %s",
                          dt_dtype_name(tensor->spec->dtype));
    }
    *leaf = (dt_node *)tensor->history;
    if (!*leaf) {
        DT_TRY(dt_node_new(DT_NODE_LEAF, tensor->spec, NULL, 0, 0, leaf));
        (*leaf)->leaf.frozen = true;
        (*leaf)->leaf.serial = tensor->storage->serial;
        (*leaf)->leaf.binding = tensor->binding;
        note_float16(*leaf, tensor->spec->dtype == DT_FLOAT16);
        dt_node_attach(*leaf, tensor);
    }
    return (*leaf)->kind == DT_NODE_LEAF
               ? DT_OK
               : dt_invalid("the tensor is not a leaf, but was computed from one; detach() it");
}

dt_status dt_require_grad(dt_tensor *tensor, bool required) {
    if (required == (dt_node_of(tensor) != NULL)) {
        return DT_OK;
    }
    dt_node *leaf;
    DT_TRY(make_leaf(tensor, &leaf));
    leaf->leaf.frozen = !required;
    dt_tensor_origin(tensor)->storage->holds_leaf = required;
    dt_record_start();
    return DT_OK;
}

static dt_node *leaf_of(const dt_tensor *tensor) {
    dt_node *node = (dt_node *)tensor->history;
    return node && node->kind == DT_NODE_LEAF ? node : NULL;
}

dt_tensor *dt_grad_of(const dt_tensor *tensor) {
    return leaf_of(tensor) ? grad_of(leaf_of(tensor), true) : NULL;
}

bool dt_leaf_uses_float16(const dt_tensor *tensor) {
    return leaf_of(tensor) && leaf_of(tensor)->leaf.float16;
}

static dt_text spec_text(const dt_spec *spec) {
    dt_text text = {""};
    dt_text_add(&text, "%s %s on %s", dt_dtype_name(spec->dtype), dt_shape_text_of(spec).chars,
                spec->mesh ? dt_mesh_text(spec->mesh).chars : dt_device_of(spec->device)->name);
    return text;
}

dt_status dt_set_grad(dt_tensor *tensor, dt_tensor *grad) {
    if (grad == (leaf_of(tensor) ? grad_of(leaf_of(tensor), false) : NULL)) {
        return DT_OK;
    }
    if (grad) {
        dt_spec given = dt_spec_replicated(grad->spec, ~0U);
        dt_spec needed = dt_spec_replicated(tensor->spec, ~0U);
        if (dt_is_half(needed.dtype) && given.dtype == DT_FLOAT32) {
            needed.dtype = DT_FLOAT32; /* as backward may leave it */
        }
        if (memcmp(&given, &needed, sizeof given) != 0) {
            return dt_invalid("the gradient is %s, but the tensor is %s", spec_text(&given).chars,
                              spec_text(&needed).chars);
        }
        if (grad->history || grad == tensor) {
            return dt_invalid("a gradient cannot have gradients of its own; detach() it");
        }
    }
    dt_node *leaf;
    DT_TRY(make_leaf(tensor, &leaf));
    (void)grad_of(leaf, false); /* for the observer, if the leaf is new */
    dt_node_set_grad(leaf, grad);
    return DT_OK;
}

/* ---- The reducer ---- */

/* Whether the leaf's gradient lacks the layout or dtype that an ordinary backward gives it. */
static bool is_behind(const dt_node *leaf) {
    if (!leaf->leaf.grad) {
        return false;
    }
    const dt_spec *grad = leaf->leaf.grad->spec;
    return grad->dtype != dt_gradient_dtype(leaf->spec->dtype) ||
           memcmp(grad->placements, leaf->spec->placements, sizeof grad->placements) != 0;
}

/* The leaf's layout, except on the axes whose reduction is put off. Half types are float32 while
 * later backwards are still to add to them. */
static dt_spec layout_for_now(const dt_reducer *reducer, const dt_spec *leaf, const dt_spec *grad,
                              unsigned *put_off) {
    dt_spec layout = *leaf;
    layout.dtype = dt_gradient_dtype(leaf->dtype);
    *put_off = 0;
    for (int axis = 0; !dt_axes_of_kind(leaf, DT_PARTIAL) && axis < dt_spec_axes(leaf); axis++) {
        dt_placement had = grad->placements[axis];
        if (dt_same_placement(had, dt_partial(DT_SUM)) &&
            (!reducer->sync || leaf->placements[axis].kind == DT_REPLICATE)) {
            layout.placements[axis] = had;
            layout.dtype = grad->dtype;
            *put_off |= 1U << axis;
        }
    }
    layout.dtype = reducer->sync ? layout.dtype : dt_math_dtype(layout.dtype);
    return layout;
}

/* Nobody else may see writes to a leaf's gradient, and it must not pin other memory. */
static bool stands_alone(const dt_tensor *grad) {
    const dt_spec_facts *facts = dt_facts(grad->spec);
    return grad->references == 1 && grad->storage->references == 1 && !grad->storage->mirror &&
           !grad->storage->external &&
           grad->storage->bytes ==
               (size_t)(facts->local.numel * dt_dtype_size(grad->spec->dtype)) &&
           dt_is_dense(facts->local.ndim, facts->local.shape, grad->stride) &&
           dt_is_dense(facts->local.ndim, grad->spec->shape, grad->global_stride);
}

/* The terms of a gradient, in the dtype that they are sent in. */
static dt_operand terms_to_send(dt_chain *c, const dt_node *leaf, dt_tensor *grad) {
    dt_dtype dtype = dt_gradient_dtype(leaf->spec->dtype);
    if (dt_dtype_kind(leaf->reduce_dtype) == DT_KIND_FLOAT) {
        dtype = leaf->reduce_dtype;
    } else if (dt_dtype_size(dtype) <= dt_dtype_size(grad->spec->dtype)) {
        return dt_of(grad);
    }
    dt_tensor *terms = NULL;
    return dt_chain_adopt(c, dt_cast_terms(grad, dtype, &terms), &terms);
}

static dt_status add_pending(dt_reducer *reducer, dt_node *leaf, dt_tensor *grad, bool replaces) {
    DT_TRY(DT_LIST_RESERVE(&reducer->pending, 1));
    dt_chain c = {0};
    unsigned partial = reducer->sync && !dt_axes_of_kind(leaf->spec, DT_PARTIAL)
                           ? dt_axes_of_kind(grad->spec, DT_PARTIAL)
                           : 0;
    dt_operand ready = partial ? terms_to_send(&c, leaf, grad) : dt_of(grad);
    if (!ready.tensor) {
        return dt_chain_end(&c, ready, NULL);
    }
    unsigned put_off;
    dt_spec layout = layout_for_now(reducer, leaf->spec, ready.tensor->spec, &put_off);
    dt_pending_grad entry = {leaf, .waiting = reducer->sync ? put_off : 0, .replaces = replaces};
    if (partial & ~put_off) {
        layout.dtype = ready.tensor->spec->dtype;
        entry.shards = dt_chain_intern(&c, &layout);
    } else {
        ready = dt_chain_move(&c, ready, &layout);
    }
    if (ready.tensor && !partial && !stands_alone(ready.tensor)) {
        ready = DT_DO(&c, "clone", ready);
    }
    DT_TRY(dt_chain_end(&c, ready, &entry.grad));
    dt_node_retain(leaf);
    dt_buckets_add(reducer, entry);
    return DT_OK;
}

static dt_status add_to(dt_tensor *sum, dt_tensor *grad) {
    return dt_execute_in_place(
        &(dt_call){.op = dt_op_find("add"), DT_ARGUMENTS(dt_of(sum), dt_of(grad))});
}

/* Whether the leaf's gradient already lies as its sum with `grad` should, until a later backward.
 */
static bool can_add_at_once(const dt_reducer *reducer, const dt_node *leaf, const dt_tensor *grad) {
    unsigned put_off;
    dt_spec layout = layout_for_now(reducer, leaf->spec, grad->spec, &put_off);
    const dt_spec *had = leaf->leaf.grad->spec;
    return !reducer->atomic && !reducer->sync && had->dtype == layout.dtype &&
           memcmp(had->placements, layout.placements, sizeof layout.placements) == 0;
}

static dt_status add_at_once(dt_reducer *reducer, dt_node *leaf, dt_tensor *grad) {
    DT_TRY(DT_LIST_RESERVE(&reducer->pending, 1));
    dt_chain c = {0};
    dt_spec layout = *leaf->leaf.grad->spec;
    if (!dt_axes_of_kind(&layout, DT_PARTIAL) && !dt_axes_of_kind(grad->spec, DT_PARTIAL)) {
        layout.dtype = grad->spec->dtype; /* only terms need a wide copy */
    }
    dt_operand ready = dt_chain_move(&c, dt_of(grad), &layout);
    c.status = ready.tensor ? add_to(leaf->leaf.grad, ready.tensor) : c.status;
    DT_TRY(dt_chain_end(&c, ready, NULL));
    dt_buckets_add(reducer, (dt_pending_grad){.leaf = dt_node_retain(leaf)});
    return DT_OK;
}

dt_status dt_reducer_add(dt_reducer *reducer, dt_node *leaf, dt_tensor *grad) {
    /* Ranks may differ in their local code, and must agree on this for a distributed leaf. */
    note_float16(leaf,
                 reducer->distributed_float16 || (reducer->plain_float16 && !leaf->spec->mesh));
    DT_TRY(dt_buckets_start_full(reducer, leaf));
    if (!grad_of(leaf, true) || (reducer->sync && !is_behind(leaf))) {
        return add_pending(reducer, leaf, grad, false);
    }
    if (can_add_at_once(reducer, leaf, grad)) {
        return add_at_once(reducer, leaf, grad);
    }
    dt_chain c = {0};
    dt_operand total = dt_gradient_add(&c, dt_of(grad), dt_of(leaf->leaf.grad));
    if (total.tensor) {
        c.status = add_pending(reducer, leaf, total.tensor, true);
    }
    return dt_chain_end(&c, total, NULL);
}

static bool has_mesh(const dt_reducer *reducer, const dt_mesh *mesh) {
    for (int64_t i = 0; i < reducer->meshes.count; i++) {
        if (reducer->meshes.items[i] == mesh) {
            return true;
        }
    }
    return false;
}

/* Marks the leaves that this backward has reached, and lists their meshes. */
static dt_status mark_reached(dt_reducer *reducer) {
    static uint64_t marks;
    uint64_t mark = ++marks;
    for (int64_t i = 0; i < reducer->pending.count; i++) {
        dt_node *leaf = reducer->pending.items[i].leaf;
        leaf->leaf.reached = mark;
        if (!has_mesh(reducer, leaf->spec->mesh)) {
            DT_TRY(DT_LIST_ADD(&reducer->meshes, leaf->spec->mesh));
        }
    }
    reducer->mark = mark;
    return DT_OK;
}

/* The next leaf of an earlier backward that this one missed. A backward on other meshes leaves it
 * alone, since the leaf's other ranks may not be making that one. */
static dt_node *find_unsynced(dt_reducer *reducer) {
    for (; reducer->searched < unsynced.count; reducer->searched++) {
        dt_node *leaf = unsynced.items[reducer->searched];
        if (leaf->leaf.reached != reducer->mark && is_behind(leaf) &&
            has_mesh(reducer, leaf->spec->mesh)) {
            return leaf;
        }
    }
    return NULL;
}

static dt_status round_and_wait(const dt_reducer *reducer, dt_pending_grad *entry) {
    if (!entry->grad) {
        return DT_OK;
    }
    DT_TRY(dt_tensor_read(entry->grad));
    if (reducer->sync) {
        dt_tensor *rounded;
        DT_TRY(dt_cast(entry->grad, dt_gradient_dtype(entry->leaf->spec->dtype), &rounded));
        dt_tensor_release(entry->grad);
        entry->grad = rounded;
    }
    return DT_OK;
}

dt_status dt_leaf_take(dt_node *leaf, dt_tensor *grad, bool in_place) {
    DT_TRY(DT_LIST_RESERVE(&unsynced, 1));
    if (in_place && leaf->leaf.grad) {
        dt_tensor_swap(leaf->leaf.grad, grad);
    } else {
        dt_node_set_grad(leaf, grad);
    }
    if (is_behind(leaf) && !leaf->leaf.unsynced) {
        leaf->leaf.unsynced = true;
        unsynced.items[unsynced.count++] = dt_node_retain(leaf);
    }
    return DT_OK;
}

static dt_status commit(dt_pending_grad *entry) {
    dt_tensor *had = entry->leaf->leaf.grad;
    if (!entry->grad) {
        return DT_OK;
    }
    DT_TRY(!had || entry->replaces ? dt_leaf_take(entry->leaf, entry->grad, true)
                                   : add_to(had, entry->grad));
    dt_tensor_release(entry->grad);
    entry->grad = NULL;
    return DT_OK;
}

/* A gradient that needs an all-reduce is ready when the bucket after its own has started. */
dt_status dt_reducer_commit_ready(dt_reducer *reducer, bool *busy) {
    bool is_summed = reducer->seen_summed < reducer->summed;
    int64_t *seen = is_summed ? &reducer->seen_summed : &reducer->seen_scattered;
    *busy = !reducer->atomic && (is_summed || *seen < reducer->scattered);
    if (!*busy) {
        return DT_OK;
    }
    dt_pending_grad *entry = &reducer->pending.items[*seen];
    if (entry->leaf->leaf.grad && (is_summed || (*seen >= reducer->summing && !entry->waiting))) {
        DT_TRY(round_and_wait(reducer, entry));
        DT_TRY(commit(entry));
    }
    ++*seen;
    return DT_OK;
}

int64_t dt_unsynced_count(void) {
    dt_unsynced_prune();
    return unsynced.count;
}

void dt_unsynced_prune(void) {
    int64_t kept = 0;
    for (int64_t i = 0; i < unsynced.count; i++) {
        dt_node *leaf = unsynced.items[i];
        leaf->leaf.unsynced = is_behind(leaf);
        if (leaf->leaf.unsynced) {
            unsynced.items[kept++] = leaf;
        } else {
            dt_node_release(leaf);
        }
    }
    unsynced.count = kept;
}

static DT_LIST(const dt_mesh *) latest_meshes;

int32_t dt_latest_meshes(const dt_mesh *const **meshes) {
    *meshes = latest_meshes.items;
    return (int32_t)latest_meshes.count;
}

dt_status dt_reducer_finish(dt_reducer *reducer, bool *done) {
    if (!reducer->mark) {
        DT_TRY(mark_reached(reducer));
        latest_meshes.count = 0;
        for (int64_t i = 0; i < reducer->meshes.count; i++) {
            DT_TRY(DT_LIST_ADD(&latest_meshes, reducer->meshes.items[i]));
        }
    }
    dt_node *behind = reducer->sync ? find_unsynced(reducer) : NULL;
    if (behind) {
        DT_TRY(dt_buckets_start_full(reducer, behind));
        DT_TRY(add_pending(reducer, behind, grad_of(behind, true), true));
        behind->leaf.reached = reducer->mark;
        return DT_OK;
    }
    DT_TRY(dt_buckets_start_all(reducer));
    for (int64_t i = 0; i < reducer->pending.count; i++) {
        DT_TRY(round_and_wait(reducer, &reducer->pending.items[i]));
    }
    DT_TRY(DT_LIST_RESERVE(&unsynced, reducer->pending.count));
    dt_context.effects++;
    for (int64_t i = 0; i < reducer->pending.count; i++) {
        DT_TRY(commit(&reducer->pending.items[i]));
    }
    dt_unsynced_prune();
    *done = true;
    return DT_OK;
}

void dt_reducer_destroy(dt_reducer *reducer) {
    for (int64_t i = 0; i < reducer->pending.count; i++) {
        const dt_pending_grad *entry = &reducer->pending.items[i];
        dt_node_release(entry->leaf);
        dt_tensor_release(entry->grad);
        dt_tensor_release(entry->terms);
        if (entry->shards) {
            dt_spec_release(entry->shards);
        }
    }
    free(reducer->pending.items);
    free((void *)reducer->meshes.items);
}
