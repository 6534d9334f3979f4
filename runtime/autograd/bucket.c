/* The ranks that sum a gradient hold the same piece of it, however its other axes cut it. So they
 * lay their pieces end to end, and all-reduce that as one vector on a mesh of their own. */
#include "autograd/bucket.h"

#include "base/hash.h"
#include "comm/comm.h"
#include "ops/chain.h"
#include "tensor/coherence.h"
#include "tensor/transfer.h"

/* A fabric's order of summing may differ between groups. So where that matters, a bucket's mesh
 * also has the axes on which other groups hold the same terms, and the plan keeps them equal. */
static unsigned replica_axes(const dt_spec *spec, unsigned axes) {
    int terms = 1;
    unsigned others = 0;
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        int size = spec->mesh->grid.shape[axis];
        terms *= axes >> axis & 1 ? size : 1;
        others |= (unsigned)(size > 1 && spec->placements[axis].kind == DT_REPLICATE) << axis;
    }
    return terms > 2 && dt_device_of(spec->device)->fabric ? others : 0;
}

static bool belongs(const dt_delivery *delivery, const dt_spec *first, unsigned axes) {
    const dt_spec *spec = delivery->grad->spec;
    return delivery->waiting == axes && spec->mesh == first->mesh && spec->dtype == first->dtype &&
           replica_axes(spec, axes) == replica_axes(first, axes);
}

/* The ranks that differ from this one on `axes` only, then with a second axis for `replicas` if
 * there are any. Outside the mesh, those of the first rank. */
static dt_status group_of(const dt_mesh *mesh, unsigned axes, unsigned replicas,
                          const dt_mesh **group) {
    int32_t *ranks = malloc((size_t)mesh->size * sizeof *ranks);
    if (!ranks) {
        return dt_no_memory();
    }
    int32_t shape[] = {0, -1};
    int count = 0;
    unsigned all = (1U << mesh->grid.ndim) - 1;
    for (int term = 0; term < mesh->size; term++) {
        if (!dt_mesh_aligned(mesh, term, (int)dt_max(mesh->home, 0), all & ~axes)) {
            continue;
        }
        shape[0]++;
        for (int position = 0; position < mesh->size; position++) {
            if (dt_mesh_aligned(mesh, position, term, all & ~replicas)) {
                ranks[count++] = mesh->ranks[position];
            }
        }
    }
    dt_status status = dt_mesh_intern(dt_world, replicas ? 2 : 1, shape, ranks, count, NULL,
                                      mesh->grid.device, group);
    free(ranks);
    return status;
}

static dt_status view_at(const dt_tensor *flat, const dt_spec *spec, int64_t offset,
                         dt_tensor **view) {
    DT_TRY(dt_tensor_alias(flat, spec, view));
    (*view)->offset = offset;
    memcpy((*view)->stride, dt_facts(spec)->local_stride, sizeof flat->stride);
    memcpy((*view)->global_stride, dt_facts(spec)->stride, sizeof flat->stride);
    return DT_OK;
}

static dt_status pack(const dt_delivery *deliveries, int64_t count, dt_tensor *flat) {
    int64_t offset = 0;
    for (const dt_delivery *next = deliveries; next < deliveries + count; next++) {
        if (belongs(next, deliveries->grad->spec, deliveries->waiting)) {
            dt_tensor *view;
            DT_TRY(dt_tensor_read(next->grad));
            DT_TRY(view_at(flat, next->grad->spec, offset, &view));
            dt_status status = dt_copy_piece(next->grad, view);
            dt_tensor_release(view);
            DT_TRY(status);
            offset += dt_tensor_piece(next->grad)->numel;
            flat->identity = dt_mix(flat->identity + 1, next->grad->identity);
        }
    }
    return DT_OK;
}

static dt_status unpack(dt_delivery *deliveries, int64_t count, const dt_tensor *sums) {
    const dt_spec first = *deliveries->grad->spec;
    unsigned axes = deliveries->waiting;
    int64_t offset = 0;
    for (dt_delivery *next = deliveries; next < deliveries + count; next++) {
        if (belongs(next, &first, axes)) {
            dt_spec draft = dt_spec_replicated(next->grad->spec, axes);
            const dt_spec *spec;
            dt_tensor *view;
            DT_TRY(dt_spec_intern(&draft, &spec));
            DT_TRY(view_at(sums, spec, offset, &view));
            view->identity = next->grad->identity;
            offset += dt_tensor_piece(view)->numel;
            dt_tensor_release(next->grad);
            next->grad = view;
            next->waiting = 0;
        }
    }
    return DT_OK;
}

dt_status dt_bucket_reduce(dt_delivery *deliveries, int64_t count) {
    const dt_spec *first = deliveries->grad->spec;
    int64_t length = 0;
    for (const dt_delivery *next = deliveries; next < deliveries + count; next++) {
        length +=
            belongs(next, first, deliveries->waiting) ? dt_tensor_piece(next->grad)->numel : 0;
    }
    const dt_mesh *group;
    const dt_spec *terms_spec;
    const dt_spec *sums_spec;
    dt_placement partial[] = {dt_partial(DT_SUM), dt_replicate()};
    DT_TRY(group_of(first->mesh, deliveries->waiting, replica_axes(first, deliveries->waiting),
                    &group));
    DT_TRY(dt_spec_create(group, partial, 0, first->dtype, 1, &length, &terms_spec));
    DT_TRY(dt_spec_create(group, NULL, 0, first->dtype, 1, &length, &sums_spec));
    dt_tensor *terms;
    dt_tensor *sums = NULL;
    DT_TRY(dt_tensor_new(terms_spec, &terms));
    dt_status status = pack(deliveries, count, terms);
    if (status == DT_OK) {
        status = dt_tensor_move(terms, sums_spec, false, &sums);
    }
    if (status == DT_OK) {
        status = unpack(deliveries, count, sums);
    }
    dt_tensor_release(terms);
    dt_tensor_release(sums);
    return status;
}
