/* The identities of new tensors, and of those that are written. */
#include "tensor/identity.h"

#include "base/context.h"
#include "tensor/replica_writes.h"

void dt_tensor_name(dt_tensor *tensor, uint64_t source) {
    const dt_mesh *mesh = tensor->spec->mesh;
    uint64_t identity = source ? dt_mix(dt_facts(tensor->spec)->entry.hash, source) : 0;
    if (mesh) {
        identity = dt_mix(dt_mix(mesh->entry.hash, ++*mesh->tensors_made), identity);
        dt_context.effects++;
    }
    dt_tensor_set_identity(tensor, identity);
}

dt_status dt_identity_after_write(dt_tensor *tensor, uint64_t identity) {
    dt_storage *origin = dt_tensor_origin(tensor)->storage;
    const dt_mesh *mesh = tensor->spec->mesh;
    if (identity && mesh == origin->mesh) {
        dt_shift_identities(origin, identity - dt_tensor_identity(tensor));
    } else if (identity && mesh) {
        dt_tensor_set_identity(tensor, identity);
        origin->opaque = true;
    } else {
        origin->opaque |= !origin->replicated;
    }
    return origin->replicated || origin->exposed ? dt_count_replica_write(tensor, identity) : DT_OK;
}

static uint64_t bits_of(double value) {
    uint64_t bits = 1;
    if (value == value) { /* NaN comes in several patterns */
        value += 0.0;     /* and so does zero */
        memcpy(&bits, &value, sizeof bits);
    }
    return bits;
}

uint64_t dt_mix_scalar(uint64_t hash, dt_scalar value) {
    if (value.kind < DT_KIND_FLOAT) {
        return dt_mix(hash, (uint64_t)value.integer);
    }
    hash = dt_mix(hash, bits_of(value.real));
    return value.kind == DT_KIND_COMPLEX ? dt_mix(hash, bits_of(value.imag)) : hash;
}
