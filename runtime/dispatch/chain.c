/* The steps of a chain. */
#include "dispatch/chain.h"

#include <string.h>

#include "dispatch/assign.h"
#include "tensor/identity.h"

static const dt_operand nothing;

dt_operand dt_chain_adopt(dt_chain *chain, dt_status status, dt_tensor *const *made) {
    if (status != DT_OK) {
        chain->status = chain->status == DT_OK ? status : chain->status;
        return nothing;
    }
    if (chain->status == DT_OK) {
        chain->status = DT_LIST_ADD(&chain->made, *made);
    }
    if (chain->status != DT_OK) {
        dt_tensor_release(*made);
        return nothing;
    }
    return dt_of(*made);
}

dt_operand dt_chain_run(dt_chain *chain, const char *name, dt_call call, dt_operand *results) {
    dt_tensor *made[DT_MAX_RESULTS] = {NULL};
    dt_status status = chain->status == DT_OK ? dt_dispatch_named(name, call, made) : chain->status;
    dt_operand first = dt_chain_adopt(chain, status, made);
    for (int i = 0; status == DT_OK && i < DT_MAX_RESULTS && made[i]; i++) {
        dt_operand result = i == 0 ? first : dt_chain_adopt(chain, status, &made[i]);
        if (results) {
            results[i] = result;
        }
    }
    return first;
}

dt_operand dt_chain_repeat(dt_chain *chain, const dt_call *call, dt_operand first) {
    dt_operand arguments[DT_MAX_PARAMETERS];
    memcpy(arguments, call->arguments, (size_t)call->count * sizeof *arguments);
    arguments[0] = first;
    return dt_chain_run(chain, call->op->name,
                        (dt_call){.count = call->count, .arguments = arguments}, NULL);
}

dt_operand dt_chain_cast(dt_chain *chain, dt_operand x, dt_dtype dtype) {
    if (!x.tensor || x.tensor->spec->dtype == dtype) {
        return x;
    }
    return DT_DO(chain, "to", x, dt_whole(dtype));
}

dt_operand dt_chain_reshape(dt_chain *chain, dt_operand x, int64_t ndim, const int64_t *shape) {
    size_t bytes = (size_t)ndim * sizeof *shape;
    if (!x.tensor ||
        (x.tensor->spec->ndim == ndim && memcmp(x.tensor->spec->shape, shape, bytes) == 0)) {
        return x;
    }
    return DT_DO(chain, "reshape", x, dt_list(ndim, shape));
}

const dt_spec *dt_chain_intern(dt_chain *chain, const dt_spec *draft) {
    const dt_spec *spec = NULL;
    if (chain->status == DT_OK) {
        chain->status = dt_spec_intern(draft, &spec);
    }
    return spec;
}

dt_operand dt_chain_move(dt_chain *chain, dt_operand x, const dt_spec *draft) {
    if (!x.tensor || memcmp(x.tensor->spec, draft, sizeof *draft) == 0) {
        return x;
    }
    return dt_chain_run(chain, "redistribute",
                        (dt_call){.goal = dt_chain_intern(chain, draft), DT_ARGUMENTS(x)}, NULL);
}

dt_operand dt_chain_reduce_partials(dt_chain *chain, dt_operand x) {
    if (!x.tensor) {
        return x;
    }
    const dt_spec *spec = x.tensor->spec;
    dt_spec draft = dt_spec_reduced(spec);
    return dt_chain_move(chain, x, &draft);
}

dt_operand dt_chain_detach(dt_chain *chain, dt_operand x) {
    if (!x.tensor) {
        return x;
    }
    dt_tensor *alias = NULL;
    return dt_chain_adopt(chain, dt_tensor_alias(x.tensor, x.tensor->spec, &alias), &alias);
}

dt_operand dt_chain_new(dt_chain *chain, const dt_spec *draft) {
    const dt_spec *spec = dt_chain_intern(chain, draft);
    dt_tensor *made = NULL;
    return spec ? dt_chain_adopt(chain, dt_tensor_new(spec, &made), &made) : nothing;
}

dt_operand dt_chain_alias(dt_chain *chain, const dt_tensor *x, const dt_spec *draft) {
    const dt_spec *spec = dt_chain_intern(chain, draft);
    dt_tensor *made = NULL;
    return spec ? dt_chain_adopt(chain, dt_tensor_alias(x, spec, &made), &made) : nothing;
}

dt_operand dt_chain_full(dt_chain *chain, const dt_spec *draft, dt_scalar value) {
    dt_operand full = dt_chain_new(chain, draft);
    if (full.tensor) {
        uint64_t hash = dt_facts(full.tensor->spec)->entry.hash;
        dt_tensor_set_identity(full.tensor, dt_mix_scalar(hash, value));
        chain->status = dt_fill(full.tensor, value);
    }
    return full;
}

void dt_chain_drop(dt_chain *chain, dt_operand x) {
    for (int64_t i = chain->made.count - 1; i >= 0; i--) {
        if (chain->made.items[i] == x.tensor) {
            dt_tensor_release(x.tensor);
            chain->made.items[i] = chain->made.items[--chain->made.count];
            return;
        }
    }
}

dt_status dt_chain_end(dt_chain *chain, dt_operand value, dt_tensor **result) {
    return dt_chain_end_all(chain, &value, result != NULL, result);
}

dt_status dt_chain_end_all(dt_chain *chain, const dt_operand *values, int count,
                           dt_tensor **results) {
    for (int i = 0; chain->status == DT_OK && i < count; i++) {
        results[i] = dt_tensor_retain(values[i].tensor);
    }
    for (int64_t i = 0; i < chain->made.count; i++) {
        dt_tensor_release(chain->made.items[i]);
    }
    free((void *)chain->made.items);
    *chain = (dt_chain){.status = chain->status};
    return chain->status;
}
