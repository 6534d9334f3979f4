/* Checking, interning and describing specs. */
#include "layout/spec.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/cache.h"
#include "base/hash.h"
#include "layout/cuts.h"
#include "layout/sizes.h"

/* Byte counts, and sums of a few of them, stay far from overflow. */
#define MAX_ELEMENTS ((int64_t)1 << 56)

static dt_table specs;

unsigned dt_axes_of_kind(const dt_spec *spec, int kind) {
    unsigned axes = 0;
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        axes |= (unsigned)(spec->placements[axis].kind == kind) << axis;
    }
    return axes;
}

unsigned dt_sharded_axes(const dt_spec *spec) {
    unsigned uncut = dt_axes_of_kind(spec, DT_REPLICATE) | dt_axes_of_kind(spec, DT_PARTIAL);
    return ((1U << dt_spec_axes(spec)) - 1) & ~uncut;
}

unsigned dt_axes_cutting(const dt_spec *spec, int dim) {
    unsigned axes = 0;
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        dt_placement placement = spec->placements[axis];
        axes |= (unsigned)(dt_is_sharded(placement) && placement.dim == dim) << axis;
    }
    return axes;
}

bool dt_spec_varies(const dt_spec *spec) {
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        if (spec->placements[axis].kind != DT_REPLICATE && spec->mesh->grid.shape[axis] > 1) {
            return true;
        }
    }
    return false;
}

dt_spec dt_spec_replicated(const dt_spec *spec, unsigned axes) {
    dt_spec result = *spec;
    for (int axis = 0; axis < DT_MAX_AXES; axis++) {
        if (axes >> axis & 1) {
            result.placements[axis] = dt_replicate();
        }
    }
    return result;
}

bool dt_partials_commute(const dt_spec *spec) {
    unsigned seen = 0;
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        dt_placement placement = spec->placements[axis];
        if (placement.kind == DT_PARTIAL) {
            seen |= 1U << (placement.reduction == DT_AVG ? DT_SUM : placement.reduction);
        }
    }
    return (seen & (seen - 1)) == 0;
}

dt_status dt_check_dim(int64_t dim, int64_t ndim, int *result) {
    if (ndim == 0) {
        return dt_invalid("dim %" PRId64 " is out of range: the tensor has no dims", dim);
    }
    if (dim < -ndim || dim >= ndim) {
        return dt_invalid("dim %" PRId64 " is out of range (%" PRId64 " to %" PRId64
                          "); dims count from 0",
                          dim, -ndim, ndim - 1);
    }
    *result = (int)(dim < 0 ? dim + ndim : dim);
    return DT_OK;
}

static dt_status check_placement(dt_placement given, const dt_spec *spec, dt_placement *result) {
    if (given.kind < DT_REPLICATE || given.kind > DT_SIZED_SHARD) {
        return dt_invalid("%d is not a kind of placement", given.kind);
    }
    if (dt_is_sharded(given)) {
        int dim;
        if (dt_check_dim(given.dim, spec->ndim, &dim) != DT_OK) {
            return dt_invalid("cannot shard dim %d of a tensor of shape %s; dims count from 0",
                              given.dim, dt_shape_text_of(spec).chars);
        }
        bool sized = given.kind == DT_SIZED_SHARD;
        bool strided = given.kind == DT_STRIDED_SHARD || (sized && given.parts > 1);
        if (strided && (given.parts < 1 || given.parts > DT_MAX_PARTS)) {
            return dt_invalid("a StridedShard has 1 to %d parts, not %d", DT_MAX_PARTS,
                              given.parts);
        }
        if (sized && !dt_sizes_of(given.sizes)) {
            return dt_invalid("%d names no sizes; make them with dt_sizes_create", given.sizes);
        }
        *result = (dt_placement){
            given.kind, dim, strided ? given.parts : 0, {.sizes = sized ? given.sizes : 0}};
    } else if (given.kind == DT_PARTIAL) {
        if (given.reduction < 0 || given.reduction >= DT_REDUCTION_COUNT) {
            return dt_invalid("%d is not a reduction", given.reduction);
        }
        if (spec->dtype == DT_COMPLEX64 &&
            (given.reduction == DT_MAX || given.reduction == DT_MIN)) {
            return dt_invalid("complex64 values have no order, so they cannot be Partial(%s)",
                              dt_reduction_name(given.reduction));
        }
        *result = dt_partial(given.reduction);
    }
    return DT_OK;
}

/* The later axes are still replicated. */
static dt_status check_sizes(const dt_spec *spec, int axis) {
    dt_placement cut = spec->placements[axis];
    int count = cut.kind == DT_SIZED_SHARD ? dt_sizes_of(cut.sizes)->count : 0;
    int pieces = 1;
    for (unsigned axes = count ? dt_axes_cutting(spec, cut.dim) : 0; axes; axes &= axes - 1) {
        pieces *= spec->mesh->grid.shape[__builtin_ctz(axes)];
    }
    if (count > 0 && count != pieces && count != (int64_t)pieces * cut.parts &&
        count != spec->mesh->grid.shape[axis]) {
        return dt_invalid(
            "%s has %d sizes, but axis %d of %s makes %d pieces; give that many, or no "
            "sizes for even pieces",
            dt_placement_text(cut).chars, count, axis, dt_mesh_text(spec->mesh).chars, pieces);
    }
    return DT_OK;
}

dt_status dt_spec_create(const dt_mesh *mesh, const dt_placement *placements, dt_device_kind device,
                         dt_dtype dtype, int64_t ndim, const int64_t *shape,
                         const dt_spec **result) {
    DT_TRY(dt_check_dtype(dtype));
    if (ndim < 0 || ndim > DT_MAX_DIMS) {
        return dt_invalid("a tensor has at most %d dims, not %" PRId64, DT_MAX_DIMS, ndim);
    }
    dt_spec draft = {
        .mesh = mesh, .device = mesh ? mesh->grid.device : device, .dtype = dtype, .ndim = ndim};
    for (int d = 0; d < ndim; d++) {
        draft.shape[d] = shape[d];
    }
    for (int axis = 0; placements && axis < dt_spec_axes(&draft); axis++) {
        DT_TRY(check_placement(placements[axis], &draft, &draft.placements[axis]));
        DT_TRY(check_sizes(&draft, axis));
    }
    if (!dt_partials_commute(&draft)) {
        return dt_invalid("%s mixes reductions whose order would matter; only sum and avg mix",
                          dt_placements_text(&draft).chars);
    }
    return dt_spec_intern(&draft, result);
}

static dt_status check_shape(int ndim, const int64_t *shape) {
    int64_t span = 1; /* an empty tensor needs strides too */
    for (int d = 0; d < ndim; d++) {
        if (shape[d] < 0) {
            return dt_invalid("shape %s has a negative size", dt_shape_text(ndim, shape).chars);
        }
        if (__builtin_mul_overflow(span, dt_max(shape[d], 1), &span) || span > MAX_ELEMENTS) {
            return dt_invalid("shape %s is too large: its size overflows",
                              dt_shape_text(ndim, shape).chars);
        }
    }
    return DT_OK;
}

static void hold_sizes(const dt_spec *spec, int change) {
    for (unsigned axes = dt_axes_of_kind(spec, DT_SIZED_SHARD); axes; axes &= axes - 1) {
        dt_sizes_of(spec->placements[__builtin_ctz(axes)].sizes)->references += change;
    }
}

static bool discard(dt_entry *entry) {
    dt_spec_facts *facts = (dt_spec_facts *)entry;
    if (facts->references > 0) {
        return false;
    }
    hold_sizes(&facts->spec, -1);
    dt_caches.bytes -= sizeof *facts + dt_piece_bytes(&facts->local);
    dt_piece_destroy(&facts->local);
    free(facts);
    return true;
}

static dt_status add(const dt_spec *spec, uint64_t hash, const dt_spec **result) {
    int ndim = (int)spec->ndim;

    dt_spec_facts *facts = calloc(1, sizeof *facts);
    if (!facts) {
        return dt_no_memory();
    }
    facts->entry.hash = hash;
    facts->spec = *spec;
    hold_sizes(spec, 1);
    facts->numel = dt_product(ndim, spec->shape);
    dt_status status = dt_piece_init(&facts->local, spec, spec->mesh ? spec->mesh->home : 0);
    dt_caches.bytes += sizeof *facts + dt_piece_bytes(&facts->local);
    if (status == DT_OK) {
        status = dt_table_insert(&specs, &facts->entry);
    }
    if (status != DT_OK) {
        discard(&facts->entry);
        return status;
    }
    dt_dense_strides(ndim, spec->shape, facts->stride);
    dt_dense_strides(ndim, facts->local.shape, facts->local_stride);
    *result = &facts->spec;
    return DT_OK;
}

static uint64_t fold(uint64_t hash, uint64_t word) {
    return hash * 0x9e3779b97f4a7c15U + word;
}

static bool is_spec_of(const dt_spec *known, const dt_spec *draft, unsigned margined) {
    bool same = known->mesh == draft->mesh && known->device == draft->device &&
                known->dtype == draft->dtype && known->ndim == draft->ndim;
    for (int axis = 0; same && axis < dt_spec_axes(known); axis++) {
        same =
            memcmp(&known->placements[axis], &draft->placements[axis], sizeof(dt_placement)) == 0;
    }
    for (int d = 0; same && d < known->ndim; d++) {
        same = known->shape[d] == draft->shape[d] &&
               (margined >> d & 1
                    ? memcmp(&known->margins[d], &draft->margins[d], sizeof(dt_margins)) == 0
                    : !dt_has_margin(known, d));
    }
    return same;
}

/* Every view comes here, and a spec is large and mostly unused, so only a new one is copied. */
dt_status dt_spec_intern(const dt_spec *draft, const dt_spec **result) {
    uint64_t hash = fold(draft->mesh ? draft->mesh->entry.hash : 0,
                         (uint64_t)draft->ndim << 32 | draft->device << 16 | draft->dtype);
    for (int axis = 0; axis < dt_spec_axes(draft); axis++) {
        dt_placement p = draft->placements[axis];
        uint64_t detail =
            p.kind == DT_SIZED_SHARD ? dt_sizes_of(p.sizes)->entry.hash : (uint64_t)p.reduction;
        hash = fold(hash, ((uint64_t)p.parts << 32 | p.dim << 16 | p.kind) + (detail << 8));
    }
    unsigned margined = 0; /* margins count only where an axis cuts the dim */
    for (int d = 0; d < draft->ndim; d++) {
        hash = fold(hash, (uint64_t)draft->shape[d]);
        if (dt_has_margin(draft, d) && dt_axes_cutting(draft, d)) {
            margined |= 1U << d;
            hash = dt_mix(dt_mix(hash, (uint64_t)draft->margins[d].before),
                          (uint64_t)draft->margins[d].after);
        }
    }
    hash = dt_mix(hash, margined);
    hash ^= hash >> 32;
    for (dt_entry *entry = dt_table_chain(&specs, hash); entry; entry = entry->next) {
        const dt_spec *known = &((dt_spec_facts *)entry)->spec;
        if (entry->hash == hash && is_spec_of(known, draft, margined)) {
            *result = known;
            return DT_OK;
        }
    }
    dt_spec spec = *draft;
    for (int d = 0; d < DT_MAX_DIMS; d++) {
        spec.shape[d] = d < spec.ndim ? spec.shape[d] : 0;
        spec.margins[d] = margined >> d & 1 ? spec.margins[d] : (dt_margins){0, 0};
    }
    DT_TRY(check_shape((int)spec.ndim, spec.shape));
    DT_TRY(dt_resolve_sizes(&spec));
    bool resolved = memcmp(spec.placements, draft->placements, sizeof spec.placements) == 0;
    return resolved ? add(&spec, hash, result) : dt_spec_intern(&spec, result);
}

dt_status dt_spec_on(const dt_spec *spec, dt_device_kind device, const dt_spec **result) {
    dt_spec draft = *spec;
    draft.device = device;
    if (spec->mesh) {
        DT_TRY(dt_mesh_on(spec->mesh, device, &draft.mesh));
    }
    return dt_spec_intern(&draft, result);
}

void dt_specs_sweep(void) {
    dt_table_sweep(&specs, discard);
    dt_sizes_sweep();
}

enum {
    SIZES_SHOWN = 16
};

static void add_sizes(dt_text *text, const dt_size_list *list) {
    if (list->block > 0) {
        dt_text_add(text, ", block=%" PRId64, list->block);
        return;
    }
    for (int i = 0; i < dt_min(list->count, SIZES_SHOWN); i++) {
        dt_text_add(text, "%s%" PRId64, i ? ", " : ", sizes=[",
                    list->starts[i + 1] - list->starts[i]);
    }
    dt_text_add(text, list->count > SIZES_SHOWN ? ", ...]" : "]");
}

dt_text dt_placement_text(dt_placement placement) {
    dt_text text = {""};
    if (placement.kind == DT_PARTIAL) {
        dt_text_add(&text, "Partial(%s", dt_reduction_name(placement.reduction));
    } else if (placement.kind == DT_REPLICATE) {
        dt_text_add(&text, "Replicate(");
    } else if (placement.parts > 0) {
        dt_text_add(&text, "StridedShard(%d, %d", placement.dim, placement.parts);
    } else {
        dt_text_add(&text, "Shard(%d", placement.dim);
    }
    if (placement.kind == DT_SIZED_SHARD) {
        add_sizes(&text, dt_sizes_of(placement.sizes));
    }
    dt_text_add(&text, ")");
    return text;
}

dt_text dt_placements_text(const dt_spec *spec) {
    dt_text text = {"["};
    for (int axis = 0; axis < dt_spec_axes(spec); axis++) {
        dt_text_add(&text, "%s%s", axis ? ", " : "",
                    dt_placement_text(spec->placements[axis]).chars);
    }
    dt_text_add(&text, "]");
    return text;
}

bool dt_has_margins(const dt_spec *spec) {
    static const dt_margins none[DT_MAX_DIMS];
    return memcmp(spec->margins, none, sizeof none) != 0;
}
