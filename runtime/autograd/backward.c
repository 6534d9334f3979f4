/* Nodes take their turns from youngest to oldest, which is the same order on every rank, whatever
 * local work they did in between. A leaf takes its turn as soon as its last user has. */
#include "autograd/backward.h"

#include "autograd/buckets.h"
#include "autograd/flow.h"
#include "autograd/gradient.h"
#include "autograd/leaves.h"
#include "autograd/local.h"
#include "autograd/prefetch.h"
#include "autograd/record.h"
#include "base/context.h"
#include "ops/products/scaled_product.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"

typedef struct slot {
    dt_node *node;
    int64_t first_edge; /* where the slots of its inputs are listed */
    int64_t users;      /* edges from nodes that have not had their turn */
    bool reached;       /* by a gradient */
    DT_LIST(dt_flow) flows;
    int64_t expected; /* flows that the node whose turn it is has made room for */

    /* The first `examined` flows have been summed into the first `distinct`. */
    int64_t examined;
    int64_t distinct;
} slot;

struct dt_pass {
    DT_LIST(slot) slots;
    DT_LIST(int64_t) edges;
    int64_t turn;
    bool untidy; /* what the previous node sent is still to be summed and reduced */
    int tidied;  /* how many of its inputs that has been done for */
    bool retain;
    bool collected; /* since the script last ran, so that there is no more garbage */
    dt_reducer reducer;
    dt_prefetcher prefetcher;
};

/* ---- Listing the nodes ---- */

static dt_status check_node(const dt_node *node) {
    DT_TRY(dt_record_check_passable(node));
    if (node->spent) {
        return dt_invalid("an earlier backward has freed what %s needs; run the forward again, or "
                          "give that backward {retain_graph = true}",
                          dt_node_name(node));
    }
    for (int i = 0; i < node->saved_count; i++) {
        DT_TRY(dt_saved_check(&node->saved[i], dt_node_name(node)));
    }
    return DT_OK;
}

static dt_status visit(dt_pass *pass, dt_node *node) {
    if (node && node->slot < 0) {
        DT_TRY(check_node(node));
        DT_TRY(DT_LIST_ADD(&pass->slots, (slot){.node = node}));
        dt_node_retain(node)->slot = 0;
    }
    return DT_OK;
}

static int younger_first(const void *a, const void *b) {
    return ((const slot *)a)->node->birth > ((const slot *)b)->node->birth ? -1 : 1;
}

static dt_status list_nodes(dt_pass *pass, dt_node *root) {
    DT_TRY(check_node(root));
    DT_TRY(DT_LIST_ADD(&pass->slots, (slot){.node = root}));
    dt_node_retain(root)->slot = 0;
    for (int64_t i = 0; i < pass->slots.count; i++) {
        const dt_node *node = pass->slots.items[i].node;
        for (int j = 0; j < node->count; j++) {
            DT_TRY(visit(pass, node->inputs[j].node));
        }
    }
    slot *slots = pass->slots.items;
    qsort(slots, (size_t)pass->slots.count, sizeof *slots, younger_first);
    for (int64_t i = 0; i < pass->slots.count; i++) {
        slots[i].node->slot = i;
    }
    for (slot *s = slots; s < slots + pass->slots.count; s++) {
        dt_reducer_note(&pass->reducer, s->node);
        DT_TRY(dt_prefetcher_add(&pass->prefetcher, s->node, s - slots));
        s->first_edge = pass->edges.count;
        for (int j = 0; j < s->node->count; j++) {
            const dt_node *input = s->node->inputs[j].node;
            DT_TRY(DT_LIST_ADD(&pass->edges, input ? input->slot : -1));
            if (input) {
                slots[input->slot].users++;
            }
        }
    }
    return DT_OK;
}

static slot *input_of(const dt_pass *pass, const slot *s, int index) {
    int64_t position = pass->edges.items[s->first_edge + index];
    return position < 0 ? NULL : &pass->slots.items[position];
}

/* Whether `grad` can be the gradient of a tensor like `spec`. */
static dt_status check_gradient(const dt_spec *grad, const dt_spec *spec, const char *whose) {
    if (grad->ndim != spec->ndim || memcmp(grad->shape, spec->shape, sizeof spec->shape) != 0 ||
        dt_dtype_kind(grad->dtype) != DT_KIND_FLOAT) {
        return dt_invalid("the gradient of %s must be floats of shape %s, not %s %s", whose,
                          dt_shape_text_of(spec).chars, dt_dtype_name(grad->dtype),
                          dt_shape_text_of(grad).chars);
    }
    if (grad->mesh != spec->mesh || grad->device != spec->device) {
        return dt_invalid("the gradient of %s must be %s%s, like that tensor", whose,
                          spec->mesh ? "distributed on " : "plain and on the ",
                          spec->mesh ? dt_mesh_text(spec->mesh).chars
                                     : dt_device_of(spec->device)->name);
    }
    return DT_OK;
}

static dt_status seed(dt_pass *pass, dt_tensor *root, dt_tensor *given) {
    const dt_spec *spec = root->spec;
    if (!given && dt_facts(spec)->numel != 1) {
        return dt_invalid("a root of shape %s needs its gradient as an argument; or reduce it to "
                          "one element first, as with sum()",
                          dt_shape_text_of(spec).chars);
    }
    dt_chain c = {0};
    dt_operand grad = dt_chain_detach(&c, dt_of(given));
    if (!given || (spec->mesh && spec->ndim == 0 && given->spec->ndim == 0 && !given->spec->mesh)) {
        dt_spec layout = dt_spec_replicated(spec, ~0U);
        layout.dtype = dt_gradient_dtype(spec->dtype);
        dt_operand one = dt_chain_full(&c, &layout, dt_real(1));
        if (one.tensor) {
            dt_tensor_mix_identity(one.tensor, spec->mesh ? dt_tensor_identity(root) : 0);
        }
        grad = given ? DT_DO(&c, "mul", one, grad) : one;
    }
    if (c.status == DT_OK && grad.tensor) {
        c.status = check_gradient(grad.tensor->spec, spec, "the root");
    }
    bool varies = root->storage->varies || (given && given->storage->varies);
    dt_flow first = {.partial.unknown = !spec->mesh && varies};
    slot *s = pass->slots.items;
    c.status = c.status == DT_OK ? DT_LIST_RESERVE(&s->flows, 1) : c.status;
    DT_TRY(dt_chain_end(&c, grad, &first.grad));
    s->flows.items[s->flows.count++] = first;
    s->reached = true;
    return DT_OK;
}

dt_status dt_pass_open(dt_tensor *root, dt_tensor *grad, bool sync, bool retain, bool atomic,
                       dt_pass **result) {
    bool recording = dt_record_enable(true);
    bool needed = false;
    dt_operand operand = dt_of(root);
    dt_status status = dt_record_needed(&operand, 1, &needed);
    dt_record_enable(false);
    if (status == DT_OK && !needed) {
        status = dt_invalid("the tensor depends on none that requires a gradient; make those with "
                            "{requires_grad = true}, and compute this one outside dt.no_grad");
    }
    dt_pass *pass = status == DT_OK ? calloc(1, sizeof *pass) : NULL;
    if (pass) {
        dt_context.backward_depth++;
        pass->retain = retain;
        pass->reducer.atomic = atomic;
        pass->reducer.sync = pass->prefetcher.ends_keeping = sync;
        status = list_nodes(pass, dt_node_of(root));
        for (int64_t i = 0; i < pass->slots.count; i++) {
            pass->slots.items[i].node->slot = -1;
        }
        status = status == DT_OK ? seed(pass, root, grad) : status;
    } else if (status == DT_OK) {
        status = dt_no_memory();
    }
    dt_record_enable(recording);
    if (status == DT_OK) {
        *result = pass;
    } else {
        dt_pass_close(pass);
    }
    return status;
}

void dt_pass_close(dt_pass *pass) {
    if (!pass) {
        return;
    }
    for (slot *s = pass->slots.items; s < pass->slots.items + pass->slots.count; s++) {
        for (int64_t i = 0; i < s->flows.count; i++) {
            dt_tensor_release(s->flows.items[i].grad);
        }
        free(s->flows.items);
        dt_node_release(s->node);
    }
    dt_prefetcher_destroy(&pass->prefetcher);
    dt_reducer_destroy(&pass->reducer);
    free(pass->slots.items);
    free(pass->edges.items);
    free(pass);
    dt_context.backward_depth--;
}

/* ---- Steps. Each changes the pass only once it cannot fail, so that it can be repeated. ---- */

static void remove_flow(slot *s, int64_t index) {
    dt_tensor_release(s->flows.items[index].grad);
    s->examined = s->distinct = 0;
    s->flows.count--;
    memmove(s->flows.items + index, s->flows.items + index + 1,
            (size_t)(s->flows.count - index) * sizeof(dt_flow));
}

/* Whether the slot's last two flows are all that a derivative in bfloat16 still waits for. */
static bool rounds_next(const slot *s) {
    const dt_node *node = s->node;
    return s->users == 0 && s->distinct + s->flows.count - s->examined == 2 &&
           node->kind == DT_NODE_OP && !node->call.op->any_precision &&
           node->spec->dtype == DT_BFLOAT16;
}

/* Adds two flows that mean the same, if there are any. At a leaf all do. */
static dt_status merge_one(slot *s, bool *merged) {
    dt_flow *flows = s->flows.items;
    for (; !*merged && s->examined < s->flows.count; s->examined++) {
        dt_flow *next = &flows[s->examined];
        dt_flow *sum = flows;
        while (
            sum < flows + s->distinct && s->node->kind != DT_NODE_LEAF &&
            !(sum->output == next->output && dt_same_partial_axes(sum->partial, next->partial))) {
            sum++;
        }
        if (sum < flows + s->distinct) {
            DT_TRY(dt_flow_add(sum, next, rounds_next(s)));
            dt_tensor_release(next->grad);
            next->grad = NULL;
            *merged = true;
        } else {
            dt_flow moved = *next;
            next->grad = NULL;
            flows[s->distinct++] = moved;
        }
    }
    if (s->examined == s->flows.count) {
        s->flows.count = s->examined = s->distinct;
    }
    return DT_OK;
}

static bool accumulates(const dt_node *node) {
    return node->kind == DT_NODE_OP && node->call.op->accumulates;
}

static bool overwrites(const dt_node *node) {
    return node->kind == DT_NODE_OP && node->call.op->overwrites;
}

/* The gradient that the slot's first input has so far, if the node may add to it in place. */
static dt_flow *find_so_far(const dt_pass *pass, const slot *s, dt_partial_axes partial) {
    const slot *input = accumulates(s->node) ? input_of(pass, s, 0) : NULL;
    for (int64_t i = 0; input && i < input->flows.count; i++) {
        dt_flow *f = &input->flows.items[i];
        if (f->writable && (f->grad->spec->mesh || dt_same_partial_axes(f->partial, partial))) {
            return f;
        }
    }
    return NULL;
}

/* Hands each input its gradient, if it has one. */
static dt_status hand_on(dt_pass *pass, const slot *s, dt_chain *c, const dt_operand *grads,
                         dt_partial_axes partial) {
    const dt_node *node = s->node;
    dt_flow *flows = calloc((size_t)node->count + 1, sizeof *flows);
    c->status = c->status == DT_OK && !flows ? dt_no_memory() : c->status;
    for (int i = 0; c->status == DT_OK && i < node->count; i++) {
        const dt_spec *spec = node->inputs[i].spec;
        slot *input = input_of(pass, s, i);
        if (!input || !grads[i].tensor) {
            continue;
        }
        dt_chain own = {.status = DT_LIST_RESERVE(&input->flows, ++input->expected)};
        dt_operand grad = spec ? dt_gradient_unbroadcast(&own, grads[i], spec) : grads[i];
        flows[i].partial = spec && spec->mesh ? (dt_partial_axes){0} : partial;
        flows[i].output = node->kind == DT_NODE_OUTPUT ? node->output : 0;
        flows[i].writable = i == 0 && (accumulates(node) || overwrites(node));
        flows[i].filled = i == 0 && accumulates(node) ? dt_extent_taken(node) : (dt_extent){0};
        if (grad.tensor && grad.tensor->spec->mesh && spec && !spec->mesh) {
            grad = dt_gradient_of_plain(&own, spec, grad, &flows[i].partial);
        }
        if (grad.tensor && spec && !spec->mesh && grad.tensor->spec->device != spec->device) {
            grad = dt_chain_move(&own, grad, spec);
        }
        c->status = dt_chain_end(&own, grad, &flows[i].grad);
    }
    for (int i = 0; flows && i < node->count; i++) {
        slot *input = input_of(pass, s, i);
        if (input) {
            input->expected = 0;
        }
        if (input && flows[i].grad && c->status == DT_OK) {
            input->flows.items[input->flows.count++] = flows[i];
            input->reached = true;
        } else {
            dt_tensor_release(flows[i].grad);
        }
    }
    free(flows);
    return dt_chain_end(c, (dt_operand){0}, NULL);
}

/* Each anchor gets a flow with the result's partial axes, whether or not this rank's code used it.
 * So it has the same partial axes in the same order on all ranks, and its gradient gets one layout.
 */
static dt_status reach_anchors(dt_pass *pass, const slot *s, dt_partial_axes partial) {
    for (int i = 1; i < s->node->count; i++) {
        slot *anchor = input_of(pass, s, i);
        if (anchor && anchor->node->kind == DT_NODE_TO_LOCAL) {
            DT_TRY(DT_LIST_ADD(&anchor->flows, (dt_flow){.partial = partial}));
        }
    }
    return DT_OK;
}

/* Passes the slot's first flow through its node; or no flow, through an anchor. */
static dt_status pass_through(dt_pass *pass, slot *s) {
    const dt_node *node = s->node;
    dt_flow *f = s->flows.count ? s->flows.items : &(dt_flow){0};
    dt_chain c = {0};
    if (f->grad) {
        DT_TRY(dt_flow_replace(f, &c, dt_gradient_conform(&c, dt_of(f->grad), node)));
    }
    dt_flow *so_far = f->grad ? find_so_far(pass, s, f->partial) : NULL;
    if (so_far) {
        DT_TRY(dt_flow_prepare_part(so_far, f, dt_extent_taken(node)));
    }
    dt_operand *grads = calloc((size_t)node->count, sizeof *grads);
    if (!grads) {
        return dt_no_memory();
    }
    dt_partial_axes partial = f->partial;
    if (node->kind == DT_NODE_OP) {
        dt_tensor *own = overwrites(node) && f->writable ? f->grad : NULL;
        dt_gradient_derive(&c, node, dt_of(f->grad), so_far ? so_far->grad : own, grads);
        if (so_far && c.status == DT_OK && !grads[0].tensor) {
            dt_flow_note_part(so_far, dt_extent_taken(node));
        }
    } else if (node->kind == DT_NODE_TO_LOCAL) {
        grads[0] = dt_gradient_of_whole(&c, node, dt_of(f->grad), partial);
    } else if (node->kind == DT_NODE_FROM_LOCAL) {
        grads[0] = dt_gradient_of_piece(&c, node, dt_of(f->grad), &partial);
        c.status = c.status == DT_OK ? reach_anchors(pass, s, partial) : c.status;
    } else {
        grads[0] = dt_of(f->grad);
    }
    dt_status status = hand_on(pass, s, &c, grads, partial);
    free(grads);
    DT_TRY(status);
    if (s->flows.count) {
        remove_flow(s, 0);
    }
    s->reached = true;
    return DT_OK;
}

static dt_status reduce_leaf(dt_pass *pass, slot *s) {
    if (!s->node->leaf.frozen) {
        DT_TRY(dt_reducer_add(&pass->reducer, s->node, s->flows.items->grad));
    }
    remove_flow(s, 0);
    return DT_OK;
}

static dt_status end_turn(dt_pass *pass, slot *s) {
    dt_node *node = s->node;
    for (int i = 0; i < node->saved_count; i++) {
        if (node->saved[i].tensor) {
            DT_TRY(dt_tensor_evict(node->saved[i].tensor));
        }
    }
    if (!pass->retain) {
        dt_node_spend(node);
    }
    for (int i = 0; i < node->count; i++) {
        slot *input = input_of(pass, s, i);
        if (input) {
            input->users--;
        }
    }
    pass->turn++;
    pass->untidy = true;
    pass->tidied = 0;
    return DT_OK;
}

/* Sums what the previous node sent, so that gradients do not pile up, and passes leaves to the
 * reducer. */
static dt_status tidy_one(dt_pass *pass, bool *busy) {
    const slot *previous = &pass->slots.items[pass->turn - 1];
    while (!*busy && pass->tidied < previous->node->count) {
        slot *input = input_of(pass, previous, pass->tidied);
        if (input) {
            DT_TRY(merge_one(input, busy));
        }
        if (input && !*busy && input->node->kind == DT_NODE_LEAF && !input->users &&
            input->flows.count) {
            *busy = true;
            DT_TRY(reduce_leaf(pass, input));
        }
        pass->tidied += !*busy;
    }
    return DT_OK;
}

static dt_status take_turn(dt_pass *pass, slot *s, dt_need *need, int64_t *callback) {
    dt_node *node = s->node;
    if (s->flows.count == 0) {
        bool owes_zeros = node->kind == DT_NODE_TO_LOCAL && node->border.anchored && !s->reached;
        return owes_zeros ? pass_through(pass, s) : end_turn(pass, s);
    }
    if (node->kind == DT_NODE_LEAF) {
        return reduce_leaf(pass, s);
    }
    DT_TRY(check_node(node));
    for (int i = 0; i < node->saved_count; i++) {
        dt_replay *replay = dt_saved_fetch(&node->saved[i]);
        if (replay) {
            dt_replay_reopen(replay);
            *need = DT_NEED_REPLAY;
            *callback = dt_replay_callback(replay);
            return DT_OK;
        }
    }
    if (node->kind != DT_NODE_CUSTOM) {
        DT_TRY(check_node(node)); /* again, for what a replay made and then changed */
        return pass_through(pass, s);
    }
    *need = DT_NEED_ANSWER;
    *callback = dt_callback_number(node->custom.callback);
    return DT_OK;
}

static dt_status step(dt_pass *pass, dt_need *need, int64_t *callback, bool *done) {
    bool busy;
    DT_TRY(dt_reducer_commit_ready(&pass->reducer, &busy));
    if (!busy && pass->untidy) {
        DT_TRY(tidy_one(pass, &busy));
        pass->untidy = busy;
    }
    if (busy) {
        return DT_OK;
    }
    DT_TRY(dt_prefetcher_advance(&pass->prefetcher, pass->turn));
    DT_TRY(pass->reducer.has_whole_unit ? dt_buckets_start_full(&pass->reducer, NULL) : DT_OK);
    return pass->turn < pass->slots.count
               ? take_turn(pass, &pass->slots.items[pass->turn], need, callback)
               : dt_reducer_finish(&pass->reducer, done);
}

dt_status dt_pass_resume(dt_pass *pass, dt_need *need, int64_t *callback) {
    bool recording = dt_record_enable(false);
    dt_status status = DT_OK;
    *need = DT_NEED_NOTHING;
    for (bool done = false; status == DT_OK && !done && *need == DT_NEED_NOTHING;) {
        uint32_t effects = dt_context.effects;
        status = step(pass, need, callback, &done);
        bool repeatable = status == DT_ERROR_MEMORY && effects == dt_context.effects;
        if (*need != DT_NEED_NOTHING) {
            pass->collected = false;
        } else if (!done && !pass->collected &&
                   (repeatable || (status == DT_OK && dt_tensor_memory.pressure))) {
            pass->collected = true;
            *need = DT_NEED_COLLECTION;
            status = DT_OK;
        }
    }
    dt_record_enable(recording);
    return status;
}

/* ---- Custom ops. Each question is about the flows that have the first one's partial axes. ---- */

dt_status dt_pass_question(dt_pass *pass, int index, dt_tensor **result) {
    const slot *s = &pass->slots.items[pass->turn];
    const dt_node *node = s->node;
    *result = NULL;
    if (index >= node->custom.count) {
        const dt_tensor *saved = node->saved[index - node->custom.count].tensor;
        return saved ? dt_detach(saved, result) : DT_OK;
    }
    const dt_spec *spec = node->custom.results[index];
    if (!spec) {
        return DT_OK;
    }
    /* A copy, since the script may write to it. */
    dt_chain c = {0};
    for (const dt_flow *f = s->flows.items; f < s->flows.items + s->flows.count; f++) {
        if (f->output == index && dt_same_partial_axes(f->partial, s->flows.items->partial)) {
            return dt_chain_end(&c, DT_DO(&c, "clone", dt_of(f->grad)), result);
        }
    }
    dt_spec layout = dt_spec_reduced(spec);
    layout.dtype = dt_gradient_dtype(spec->dtype);
    return dt_chain_end(&c, dt_chain_full(&c, &layout, dt_real(0)), result);
}

dt_status dt_pass_answer(dt_pass *pass, const dt_operand *grads) {
    slot *s = &pass->slots.items[pass->turn];
    const dt_node *node = s->node;
    for (int i = 0; i < node->count; i++) {
        if (node->inputs[i].node && grads[i].tensor) {
            dt_text whose = {""};
            dt_text_add(&whose, "argument %d of a custom_op", i + 1);
            DT_TRY(check_gradient(grads[i].tensor->spec, node->inputs[i].spec, whose.chars));
        }
    }
    dt_partial_axes asked = s->flows.items->partial;
    dt_partial_axes partial = asked;
    for (int i = 0; i < node->custom.count; i++) {
        partial.unknown |= node->custom.results[i] && node->custom.results[i]->mesh;
    }
    bool recording = dt_record_enable(false);
    dt_status status = hand_on(pass, s, &(dt_chain){0}, grads, partial);
    dt_record_enable(recording);
    for (int64_t i = s->flows.count - 1; status == DT_OK && i >= 0; i--) {
        if (dt_same_partial_axes(s->flows.items[i].partial, asked)) {
            remove_flow(s, i);
        }
    }
    return status;
}
