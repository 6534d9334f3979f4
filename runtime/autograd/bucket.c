/* The gradients are copied into a bucket, whose sum they then become views of. */
#include "autograd/bucket.h"

#include "layout/bucket.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/transfer.h"

/* A backend's order of summing may differ between groups. The plan keeps replicas equal all the
 * same, if the bucket shows them. */
static bool belongs(const dt_pending_grad *entry, const dt_spec *first, unsigned axes) {
    const dt_spec *spec = entry->grad->spec;
    return entry->waiting == axes && spec->mesh == first->mesh && spec->dtype == first->dtype &&
           dt_axes_of_kind(spec, DT_REPLICATE) == dt_axes_of_kind(first, DT_REPLICATE);
}

static dt_status advance(const dt_spec *member, int64_t *offset) {
    int64_t room;
    DT_TRY(dt_largest_piece(member, &room));
    *offset += room;
    return DT_OK;
}

static dt_status view_at(const dt_tensor *flat, const dt_spec *spec, int64_t offset,
                         dt_tensor **view) {
    DT_TRY(dt_tensor_alias(flat, spec, view));
    (*view)->offset = offset;
    memcpy((*view)->stride, dt_facts(spec)->local_stride, sizeof flat->stride);
    memcpy((*view)->global_stride, dt_facts(spec)->stride, sizeof flat->stride);
    return DT_OK;
}

static dt_status pack(const dt_pending_grad *pending, int64_t count, dt_tensor *flat) {
    int64_t offset = 0;
    for (const dt_pending_grad *next = pending; next < pending + count; next++) {
        if (belongs(next, pending->grad->spec, pending->waiting)) {
            dt_tensor *view;
            DT_TRY(dt_tensor_read(next->grad));
            DT_TRY(view_at(flat, next->grad->spec, offset, &view));
            dt_status status = dt_copy_piece(next->grad, view);
            dt_tensor_release(view);
            DT_TRY(status);
            DT_TRY(advance(next->grad->spec, &offset));
            dt_tensor_mix_identity(flat, dt_tensor_identity(next->grad));
        }
    }
    return DT_OK;
}

static dt_status unpack(dt_pending_grad *pending, int64_t count, const dt_tensor *sums) {
    const dt_spec first = *pending->grad->spec;
    unsigned axes = pending->waiting;
    int64_t offset = 0;
    for (dt_pending_grad *next = pending; next < pending + count; next++) {
        if (belongs(next, &first, axes)) {
            dt_spec draft = dt_spec_replicated(next->grad->spec, axes);
            const dt_spec *spec;
            dt_tensor *view;
            DT_TRY(dt_spec_intern(&draft, &spec));
            DT_TRY(view_at(sums, spec, offset, &view));
            dt_tensor_set_identity(view, dt_tensor_identity(next->grad));
            dt_tensor_release(next->grad);
            next->grad = view;
            next->waiting = 0;
            DT_TRY(advance(spec, &offset));
        }
    }
    return DT_OK;
}

dt_status dt_bucket_reduce(dt_pending_grad *pending, int64_t count) {
    const dt_spec *first = pending->grad->spec;
    int64_t length = 0;
    for (const dt_pending_grad *next = pending; next < pending + count; next++) {
        DT_TRY(belongs(next, first, pending->waiting) ? advance(next->grad->spec, &length) : DT_OK);
    }
    const dt_spec *terms_spec;
    const dt_spec *sums_spec;
    dt_spec reduced = dt_spec_replicated(first, pending->waiting);
    DT_TRY(dt_bucket_spec(first, pending->waiting, 1, length, &terms_spec));
    DT_TRY(dt_bucket_spec(&reduced, pending->waiting, 1, length, &sums_spec));
    dt_tensor *terms;
    dt_tensor *sums = NULL;
    DT_TRY(dt_tensor_new(terms_spec, &terms));
    dt_status status = pack(pending, count, terms);
    if (status == DT_OK) {
        status = dt_tensor_move(terms, sums_spec, false, &sums);
    }
    if (status == DT_OK) {
        status = unpack(pending, count, sums);
    }
    dt_tensor_release(terms);
    dt_tensor_release(sums);
    return status;
}
