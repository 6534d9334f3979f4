/* Entry points for the tape. */
#include <stdlib.h>

#include "api/entry.h"
#include "api/private_gradients.h"
#include "autograd/backward.h"
#include "autograd/leaves.h"
#include "autograd/local.h"
#include "autograd/record.h"
#include "tensor/coherence.h"

_Static_assert((int)DT_BACKWARD_ANSWER == (int)DT_NEED_ANSWER,
               "the private header's numbers are the runtime's");

/* The handle 0 gives NULL. */
static dt_status get_optional(dt_handle handle, dt_tensor **tensor) {
    *tensor = NULL;
    return handle ? dt_handle_get(handle, tensor) : DT_OK;
}

/* The caller frees the operands, also after a failure. */
static dt_status get_operands(const dt_argument *arguments, int count, dt_operand **operands) {
    *operands = calloc((size_t)count + 1, sizeof **operands);
    if (!*operands) {
        return dt_no_memory();
    }
    for (int i = 0; i < count; i++) {
        DT_TRY(dt_argument_operand(&arguments[i], &(*operands)[i]));
    }
    return DT_OK;
}

/* ---- Tensors ---- */

dt_status dt_get_tracking(dt_handle tensor, int32_t *tracking) {
    dt_tensor *x;
    DT_TRY(dt_handle_get(tensor, &x));
    const dt_node *node = dt_node_of(x);
    *tracking = !node                        ? DT_UNTRACKED
                : node->kind == DT_NODE_LEAF ? DT_TRACKED_LEAF
                                             : DT_TRACKED_RESULT;
    return DT_OK;
}

dt_status dt_set_requires_grad(dt_handle tensor, int32_t required) {
    dt_tensor *x;
    DT_TRY(dt_handle_get(tensor, &x));
    return dt_require_grad(x, required);
}

dt_status dt_make_detached(dt_handle tensor, dt_handle *result) {
    dt_tensor *x;
    dt_tensor *detached = NULL;
    DT_TRY(dt_handle_get(tensor, &x));
    return dt_publish(dt_detach(x, &detached), &detached, result);
}

dt_status dt_make_handle(dt_handle tensor, dt_handle *result) {
    dt_tensor *x;
    DT_TRY(dt_handle_get(tensor, &x));
    return dt_handle_new(dt_tensor_retain(x), result);
}

dt_status dt_compare_grad(dt_handle tensor, dt_handle known, int32_t *comparison) {
    dt_tensor *x;
    dt_tensor *named = NULL;
    DT_TRY(dt_handle_get(tensor, &x));
    bool same = get_optional(known, &named) == DT_OK && named == dt_grad_of(x);
    *comparison = !dt_grad_of(x) ? DT_GRAD_NONE : same ? DT_GRAD_KNOWN : DT_GRAD_OTHER;
    return DT_OK;
}

dt_status dt_get_grad(dt_handle tensor, dt_handle *result) {
    dt_tensor *x;
    DT_TRY(dt_handle_get(tensor, &x));
    return dt_grad_of(x) ? dt_handle_new(dt_tensor_retain(dt_grad_of(x)), result)
                         : dt_invalid("the tensor has no gradient");
}

dt_status dt_replace_grad(dt_handle tensor, dt_handle grad) {
    dt_tensor *x;
    dt_tensor *given;
    DT_TRY(dt_handle_get(tensor, &x));
    DT_TRY(get_optional(grad, &given));
    return dt_set_grad(x, given);
}

dt_status dt_reduce_gradient(dt_handle tensor, int32_t axis, dt_dtype dtype) {
    dt_tensor *x;
    DT_TRY(dt_handle_get(tensor, &x));
    if (axis < 0 || axis >= dt_spec_axes(x->spec)) {
        return dt_invalid("the tensor's mesh has no axis %d", axis);
    }
    if (dt_node_of(x)) {
        dt_node_of(x)->reduce_axes |= 1U << axis;
        dt_node_of(x)->reduce_dtype = dtype;
    }
    return DT_OK;
}

/* ---- Recording ---- */

int32_t dt_enable_grad(int32_t enabled) {
    return dt_record_enable(enabled);
}

dt_status dt_track_piece(dt_handle whole, dt_handle piece, const dt_placement *declared) {
    dt_tensor *from;
    dt_tensor *to;
    DT_TRY(dt_handle_get(whole, &from));
    DT_TRY(dt_handle_get(piece, &to));
    return dt_record_to_local(from, to, declared);
}

dt_status dt_track_whole(dt_handle piece, dt_handle whole, const dt_placement *declared,
                         const dt_argument *anchors, int32_t anchor_count) {
    dt_tensor *from;
    dt_tensor *to;
    dt_operand *operands;
    DT_TRY(dt_handle_get(piece, &from));
    DT_TRY(dt_handle_get(whole, &to));
    dt_status status = get_operands(anchors, anchor_count, &operands);
    if (status == DT_OK) {
        status = dt_record_from_local(from, to, declared, operands, anchor_count);
    }
    free(operands);
    return status;
}

dt_status dt_tracks_any(const dt_argument *values, int32_t count, int32_t *tracks) {
    dt_operand *operands;
    bool needed = false;
    dt_status status = get_operands(values, count, &operands);
    if (status == DT_OK) {
        status = dt_record_needed(operands, count, &needed);
    }
    free(operands);
    *tracks = needed;
    return status;
}

dt_status dt_track_custom(int64_t callback, dt_argument *values, int32_t argument_count,
                          int32_t saved_count, int32_t result_count) {
    int first = argument_count + saved_count;
    dt_operand *operands;
    dt_status status = get_operands(values, first + result_count, &operands);
    int made = status == DT_OK ? result_count : 0;
    if (status == DT_OK) {
        status = dt_record_custom(callback, operands, argument_count, operands + argument_count,
                                  saved_count, operands + first, result_count);
    }
    for (int i = first; i < first + made; i++) {
        values[i].tensor = 0;
        if (status != DT_OK) {
            dt_tensor_release(operands[i].tensor);
        } else if (operands[i].tensor) {
            status = dt_handle_new(operands[i].tensor, &values[i].tensor);
        }
    }
    free(operands);
    return status;
}

dt_status dt_begin_recompute(int64_t callback) {
    return dt_replay_open(callback);
}

dt_status dt_select_recompute(int32_t products, int32_t collectives, const dt_op *const *ops,
                              int32_t count) {
    return dt_replay_select(products, collectives, ops, count);
}

dt_status dt_rewind_recompute(void) {
    return dt_replay_rewind();
}

int32_t dt_recompute_rewrote(void) {
    return dt_replay_rewrote();
}

dt_status dt_agree_recompute(int32_t keep, int32_t *any_keeps) {
    bool any;
    DT_TRY(dt_replay_agree(keep, &any));
    *any_keeps = any;
    return DT_OK;
}

dt_status dt_end_recompute(int32_t finished, int32_t keep) {
    return dt_replay_close(finished, keep);
}

double dt_next_dropped_callback(void) {
    return (double)dt_callback_take_released();
}

/* ---- Backward ---- */

dt_status dt_backward_open(dt_backward_state *state, dt_handle root, dt_handle grad, int32_t sync,
                           int32_t retain, int32_t atomic) {
    dt_tensor *x;
    dt_tensor *given;
    DT_TRY(dt_handle_get(root, &x));
    DT_TRY(get_optional(grad, &given));
    return dt_pass_open(x, given, sync, retain, atomic, &state->pass);
}

dt_status dt_backward_resume(dt_backward_state *state) {
    dt_need need = DT_NEED_NOTHING;
    int64_t callback = 0;
    dt_status status = dt_pass_resume(state->pass, &need, &callback);
    state->need = (int32_t)need;
    state->callback = (double)callback;
    dt_trim_caches();
    return status;
}

dt_status dt_backward_question(dt_backward_state *state, int32_t index, dt_handle *result) {
    dt_tensor *value = NULL;
    DT_TRY(dt_pass_question(state->pass, index, &value));
    return value ? dt_handle_new(value, result) : dt_invalid("there is no such value");
}

dt_status dt_backward_answer(dt_backward_state *state, const dt_argument *grads, int32_t count) {
    dt_operand *operands;
    dt_status status = get_operands(grads, count, &operands);
    if (status == DT_OK) {
        status = dt_pass_answer(state->pass, operands);
    }
    free(operands);
    return status;
}

void dt_backward_close(dt_backward_state *state) {
    dt_pass_close(state->pass);
    state->pass = NULL;
}

int32_t dt_reached_meshes(const dt_mesh *const **meshes) {
    return dt_latest_meshes(meshes);
}
