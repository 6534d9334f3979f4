/* What the Lua layer needs of the tape. It becomes FFI declarations, like private.h. */
#ifndef DT_API_PRIVATE_GRADIENTS_H
#define DT_API_PRIVATE_GRADIENTS_H

#include "api/private.h"

/* ---- Tensors ---- */

enum {
    DT_UNTRACKED,
    DT_TRACKED_LEAF,
    DT_TRACKED_RESULT
};

DT_API dt_status dt_get_tracking(dt_handle tensor, int32_t *tracking);
DT_API dt_status dt_set_requires_grad(dt_handle tensor, int32_t required);
DT_API dt_status dt_make_detached(dt_handle tensor, dt_handle *result);

/* Another handle for the very same tensor. */
DT_API dt_status dt_make_handle(dt_handle tensor, dt_handle *result);

enum {
    DT_GRAD_NONE,
    DT_GRAD_KNOWN,
    DT_GRAD_OTHER
};

/* Whether there is a gradient, and whether `known`, which may be stale, names it. */
DT_API dt_status dt_compare_grad(dt_handle tensor, dt_handle known, int32_t *comparison);
DT_API dt_status dt_get_grad(dt_handle tensor, dt_handle *result);

/* A `grad` of 0 removes it. */
DT_API dt_status dt_replace_grad(dt_handle tensor, dt_handle grad);

/* Has the tensor's gradient reduced on a mesh axis, once all its uses are summed. Its terms are
 * sent in `dtype`, if that is a float. */
DT_API dt_status dt_reduce_gradient(dt_handle tensor, int32_t axis, dt_dtype dtype);

/* ---- Fully sharded parameters: see tensor/unit.h. A unit is named by a tensor on it. ---- */

typedef struct dt_sharded_parameter {
    dt_handle tensor;
    uint32_t axes; /* that it is gathered on, as a mask */
    dt_dtype dtype;
} dt_sharded_parameter;

/* Holds a unit of the parameters. `earlier`, which may be 0, is one to use again if it has them. */
DT_API dt_status dt_hold_unit(const dt_sharded_parameter *parameters, int32_t count,
                              dt_handle earlier, int32_t keep, dt_handle *result);
DT_API dt_status dt_release_unit(dt_handle unit);

/* A unit's parameter, gathered. Gradients with one `bucket` number are reduce-scattered together,
 * in `reduce_dtype` if that is a float. */
DT_API dt_status dt_unshard(dt_handle parameter, dt_handle unit, int32_t index, uint32_t bucket,
                            dt_dtype reduce_dtype, dt_handle *result);

/* The meshes of the leaves that the latest backward reached, with NULL for plain ones. */
DT_API int32_t dt_reached_meshes(const dt_mesh *const **meshes);

/* ---- Recording ---- */

/* Gives the previous setting. */
DT_API int32_t dt_enable_grad(int32_t enabled);

/* These follow dt_to_local and dt_wrap_local: see autograd/local.h. */
DT_API dt_status dt_track_piece(dt_handle whole, dt_handle piece, const dt_placement *declared);
DT_API dt_status dt_track_whole(dt_handle piece, dt_handle whole, const dt_placement *declared,
                                const dt_argument *anchors, int32_t anchor_count);

DT_API dt_status dt_tracks_any(const dt_argument *values, int32_t count, int32_t *tracks);

/* `values` holds the arguments, the saved values and the results. Each result that takes a gradient
 * is replaced by the handle of a tensor that has one, and the others by 0. */
DT_API dt_status dt_track_custom(int64_t callback, dt_argument *values, int32_t argument_count,
                                 int32_t saved_count, int32_t result_count);

DT_API dt_status dt_begin_recompute(int64_t callback);

/* See dt_replay_select, dt_replay_rewind, dt_replay_rewrote, dt_replay_agree and dt_replay_close.
 */
DT_API dt_status dt_select_recompute(int32_t products, int32_t collectives,
                                     const struct dt_op *const *ops, int32_t count);
DT_API dt_status dt_rewind_recompute(void);
DT_API int32_t dt_recompute_rewrote(void);
DT_API dt_status dt_agree_recompute(int32_t keep, int32_t *any_keeps);
DT_API dt_status dt_end_recompute(int32_t finished, int32_t keep);

/* The number of a callback that the tape has dropped, or 0. */
DT_API double dt_next_dropped_callback(void);

/* ---- Backward: see autograd/backward.h ---- */

enum {
    DT_BACKWARD_DONE,
    DT_BACKWARD_COLLECT,
    DT_BACKWARD_REPLAY,
    DT_BACKWARD_ANSWER
};

typedef struct dt_backward_state {
    struct dt_pass *pass;
    int32_t need;
    double callback;
} dt_backward_state;

DT_API dt_status dt_backward_open(dt_backward_state *state, dt_handle root, dt_handle grad,
                                  int32_t sync, int32_t retain, int32_t atomic);
DT_API dt_status dt_backward_resume(dt_backward_state *state);
DT_API dt_status dt_backward_question(dt_backward_state *state, int32_t index, dt_handle *result);
DT_API dt_status dt_backward_answer(dt_backward_state *state, const dt_argument *grads,
                                    int32_t count);
DT_API void dt_backward_close(dt_backward_state *state);

#endif
