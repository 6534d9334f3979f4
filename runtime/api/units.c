/* Entry points for gathering fully sharded parameters. */
#include <stdlib.h>

#include "api/entry.h"
#include "api/private_gradients.h"
#include "autograd/prefetch.h"
#include "dispatch/chain.h"

static dt_status get_unit(dt_handle handle, dt_unit **unit) {
    dt_tensor *tensor;
    DT_TRY(dt_handle_get(handle, &tensor));
    *unit = dt_unit_of(tensor);
    return *unit ? DT_OK : dt_invalid("the tensor is not a gathered parameter");
}

static dt_status describe(const dt_sharded_parameter *given, dt_unit_member *member) {
    DT_TRY(dt_handle_get(given->tensor, &member->parameter));
    dt_spec goal = dt_spec_replicated(member->parameter->spec, given->axes);
    if (dt_dtype_kind(goal.dtype) == DT_KIND_FLOAT &&
        dt_dtype_kind(given->dtype) == DT_KIND_FLOAT) {
        goal.dtype = given->dtype;
    }
    return dt_spec_intern(&goal, &member->goal);
}

static dt_status find_unit(const dt_unit_member *members, int count, dt_handle earlier,
                           dt_tensor **result) {
    dt_unit *unit = dt_find_prefetched(members, count);
    DT_TRY(!unit && earlier ? get_unit(earlier, &unit) : DT_OK);
    return unit && dt_unit_has_members(unit, members, count)
               ? dt_tensor_alias(unit->copies[0], members->goal, result)
               : dt_unit_create(members, count, result);
}

dt_status dt_hold_unit(const dt_sharded_parameter *parameters, int32_t count, dt_handle earlier,
                       int32_t keep, dt_handle *result) {
    dt_unit_member *members = calloc((size_t)count, sizeof *members);
    if (!members) {
        return dt_no_memory();
    }
    dt_status status = DT_OK;
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = describe(&parameters[i], &members[i]);
    }
    dt_tensor *first = NULL;
    status = status == DT_OK ? find_unit(members, count, earlier, &first) : status;
    free(members);
    DT_TRY(status);
    dt_unit *unit = dt_unit_of(first);
    unit->kept = keep;
    return dt_publish(dt_tensor_yield(dt_unit_hold(unit), first, &first), &first, result);
}

dt_status dt_release_unit(dt_handle unit) {
    dt_unit *held;
    DT_TRY(get_unit(unit, &held));
    dt_unit_release(held);
    return DT_OK;
}

dt_status dt_unshard(dt_handle parameter, dt_handle unit, int32_t index, uint32_t bucket,
                     dt_dtype reduce_dtype, dt_handle *result) {
    dt_tensor *x;
    dt_unit *held;
    DT_TRY(dt_handle_get(parameter, &x));
    DT_TRY(get_unit(unit, &held));
    dt_node *node = dt_node_of(x);
    if (node && node->kind == DT_NODE_LEAF) {
        node->leaf.unit = bucket;
        node->leaf.unit_leaves = bucket ? held->leaves : 0;
        node->reduce_dtype = reduce_dtype;
    }
    dt_chain c = {0};
    dt_operand whole = DT_DO(&c, "unshard", dt_of(x), dt_of(held->copies[index]));
    dt_tensor *made = NULL;
    return dt_publish(dt_chain_end(&c, whole, &made), &made, result);
}
