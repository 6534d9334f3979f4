/* The cast comes first, so that data travels in the new dtype, unless that would change the value.
 */
#include "ops/redistribute.h"

#include "ops/op.h"
#include "tensor/coherence.h"
#include "tensor/transfer.h"

/* Converts each rank's terms as they are, which is right only where no term is rounded. */
static dt_status widen_terms(dt_tensor *tensor, dt_dtype dtype, dt_tensor **result) {
    dt_spec draft = *tensor->spec;
    draft.dtype = dtype;
    const dt_spec *spec;
    dt_tensor *wide;
    DT_TRY(dt_tensor_read(tensor));
    DT_TRY(dt_spec_intern(&draft, &spec));
    DT_TRY(dt_tensor_new(spec, &wide));
    wide->identity = tensor->identity;
    return dt_tensor_yield(dt_copy_piece(tensor, wide), wide, result);
}

dt_status dt_convert(dt_tensor *tensor, const dt_spec *goal, bool wait, dt_tensor **result) {
    dt_dtype had = tensor->spec->dtype;
    bool widens = dt_dtype_kind(had) == DT_KIND_FLOAT &&
                  dt_dtype_kind(goal->dtype) == DT_KIND_FLOAT &&
                  dt_dtype_size(goal->dtype) > dt_dtype_size(had);
    dt_tensor *cast;
    DT_TRY(widens ? widen_terms(tensor, goal->dtype, &cast) : dt_cast(tensor, goal->dtype, &cast));
    dt_status status = dt_tensor_move(cast, goal, wait, result);
    dt_tensor_release(cast);
    return status;
}
