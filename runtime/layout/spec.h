/* Specs: everything that all ranks know about a tensor. */
#ifndef DT_LAYOUT_SPEC_H
#define DT_LAYOUT_SPEC_H

#include "base/dtype.h"
#include "base/numbers.h"
#include "layout/mesh.h"
#include "layout/piece.h"

enum {
    DT_MAX_PARTS = 1 << 16
}; /* of a StridedShard */

/* Makes a dim a part of a longer one, which is what the placements cut. x[{{2, 5}}] of 8 items
 * on two ranks has the margins 2 and 3, so that the ranks hold two items and one. */
typedef struct dt_margins {
    int64_t before;
    int64_t after;
} dt_margins;

/* A spec is a plain value, and unused entries are zero. Once interned it is immutable, equal specs
 * are the same pointer, and it has a dt_spec_facts. Tensors and plans hold only interned specs. */
typedef struct dt_spec {
    const dt_mesh *mesh; /* NULL for a plain tensor */
    dt_device_kind device;
    dt_dtype dtype;
    int64_t ndim;
    int64_t shape[DT_MAX_DIMS];
    dt_placement placements[DT_MAX_AXES];
    dt_margins margins[DT_MAX_DIMS];
} dt_spec;

typedef struct dt_spec_facts {
    dt_entry entry; /* the hash is the same on every rank */
    int64_t references;
    int64_t numel;
    int64_t stride[DT_MAX_DIMS];       /* row-major */
    int64_t local_stride[DT_MAX_DIMS]; /* likewise, of `local` */
    dt_piece local;                    /* what this process holds */
    dt_spec spec;
} dt_spec_facts;

static inline dt_spec_facts *dt_facts(const dt_spec *interned) {
    return (dt_spec_facts *)((char *)interned - offsetof(dt_spec_facts, spec));
}

static inline int dt_spec_axes(const dt_spec *spec) {
    return spec->mesh ? spec->mesh->grid.ndim : 0;
}

static inline bool dt_is_sharded(dt_placement placement) {
    return placement.kind != DT_REPLICATE && placement.kind != DT_PARTIAL;
}

/* A cut into one part is a Shard. */
static inline dt_placement dt_cut(int dim, int64_t parts) {
    return parts > 1 ? (dt_placement){.kind = DT_STRIDED_SHARD, .dim = dim, .parts = (int32_t)parts}
                     : (dt_placement){.kind = DT_SHARD, .dim = dim};
}

/* The same cut, with its sizes if it has any, of another dim and number of parts. */
static inline dt_placement dt_cut_like(dt_placement cut, int dim, int64_t parts) {
    dt_placement result = dt_cut(dim, parts);
    result.kind = cut.kind == DT_SIZED_SHARD ? cut.kind : result.kind;
    result.sizes = cut.sizes;
    return result;
}

static inline dt_placement dt_partial(dt_reduction reduction) {
    return (dt_placement){.kind = DT_PARTIAL, .reduction = reduction};
}

static inline dt_placement dt_replicate(void) {
    return (dt_placement){.kind = DT_REPLICATE};
}

static inline bool dt_same_placement(dt_placement a, dt_placement b) {
    return a.kind == b.kind && a.dim == b.dim && a.parts == b.parts && a.sizes == b.sizes;
}

/* Bit masks of mesh axes: those with a kind of placement, that cut any dim, and that cut one. */
unsigned dt_axes_of_kind(const dt_spec *spec, int kind);
unsigned dt_sharded_axes(const dt_spec *spec);
unsigned dt_axes_cutting(const dt_spec *spec, int dim);

/* Whether the ranks of the mesh hold different things. */
bool dt_spec_varies(const dt_spec *spec);

/* The same value, replicated on the axes in a bit mask. */
dt_spec dt_spec_replicated(const dt_spec *spec, unsigned axes);

/* The same value, with no Partial axes. */
static inline dt_spec dt_spec_reduced(const dt_spec *spec) {
    return dt_spec_replicated(spec, dt_axes_of_kind(spec, DT_PARTIAL));
}

/* The same value, with one dim whole on every rank. */
static inline dt_spec dt_spec_gathered(const dt_spec *spec, int dim) {
    return dt_spec_replicated(spec, dt_axes_cutting(spec, dim));
}

/* Whether the Partial axes can be reduced in any order: only sum and avg mix. */
bool dt_partials_commute(const dt_spec *spec);

/* Turns a negative dim into a positive one. */
dt_status dt_check_dim(int64_t dim, int64_t ndim, int *result);

/* Makes and checks a spec from what a user gave. `mesh` and `placements` may be NULL. */
dt_status dt_spec_create(const dt_mesh *mesh, const dt_placement *placements, dt_device_kind device,
                         dt_dtype dtype, int64_t ndim, const int64_t *shape,
                         const dt_spec **result);

/* Checks the shape, resolves sizes (see cuts.h) and interns. The result lasts until the next sweep,
 * unless it is retained. */
dt_status dt_spec_intern(const dt_spec *draft, const dt_spec **result);

/* The same layout on a device, interned. */
dt_status dt_spec_on(const dt_spec *spec, dt_device_kind device, const dt_spec **result);

static inline const dt_spec *dt_spec_retain(const dt_spec *spec) {
    dt_facts(spec)->references++;
    return spec;
}

static inline void dt_spec_release(const dt_spec *spec) {
    dt_facts(spec)->references--;
}

void dt_specs_sweep(void);

/* "Shard(0, sizes=[1, 3])", and "[Shard(0), Partial(sum)]" */
dt_text dt_placement_text(dt_placement placement);
dt_text dt_placements_text(const dt_spec *spec);

static inline dt_text dt_shape_text_of(const dt_spec *spec) {
    return dt_shape_text((int)spec->ndim, spec->shape);
}

static inline bool dt_has_margin(const dt_spec *spec, int dim) {
    return (spec->margins[dim].before | spec->margins[dim].after) != 0;
}

bool dt_has_margins(const dt_spec *spec);

#endif
