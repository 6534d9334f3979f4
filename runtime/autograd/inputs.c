/* Noting the older memory that a recomputed function uses, and undoing its writes to that. */
#include "autograd/inputs.h"

#include <stdlib.h>

#include "tensor/transfer.h"

typedef struct versions {
    uint64_t all;
    uint64_t local;
    dt_writes hash; /* of the writes, which identities include */
} versions;

typedef struct dt_input {
    dt_tensor *tensor; /* any one on the storage */
    versions found;    /* by the first run */
    uint64_t left;     /* the version after that run */
    versions present;  /* while it is rewound */
    uint32_t rewrites;
    bool written;
    bool copied_whole; /* so later writes do no harm */
} dt_input;

typedef struct dt_overwritten {
    dt_tensor *target;
    dt_tensor *before;
    dt_tensor *present; /* while it is rewound */
} dt_overwritten;

static versions get_versions(const dt_storage *storage) {
    return (versions){storage->version, storage->local_version, storage->writes};
}

static void set_versions(dt_storage *storage, versions wanted) {
    storage->version = wanted.all;
    storage->local_version = wanted.local;
    storage->writes = wanted.hash;
}

static dt_status find_input(dt_inputs *inputs, const dt_tensor *tensor, dt_input **result) {
    const dt_storage *storage = tensor->storage;
    for (int64_t i = inputs->storages.count - 1; i >= 0; i--) {
        if (inputs->storages.items[i].tensor->storage == storage) {
            *result = &inputs->storages.items[i];
            return DT_OK;
        }
    }
    dt_input input = {
        .found = get_versions(storage), .left = storage->version, .rewrites = storage->rewrites};
    DT_TRY(DT_LIST_RESERVE(&inputs->storages, 1));
    DT_TRY(dt_tensor_alias(tensor, tensor->spec, &input.tensor));
    *result = &inputs->storages.items[inputs->storages.count++];
    **result = input;
    return DT_OK;
}

static bool fills_storage(const dt_tensor *tensor) {
    int64_t bytes = dt_tensor_piece(tensor)->numel * dt_dtype_size(tensor->spec->dtype);
    return (size_t)bytes == tensor->storage->bytes;
}

dt_status dt_inputs_note(dt_inputs *inputs, const dt_tensor *tensor, bool writing) {
    dt_input *input;
    DT_TRY(find_input(inputs, tensor, &input));
    if (!writing || input->copied_whole) {
        return DT_OK;
    }
    dt_overwritten entry = {0};
    DT_TRY(DT_LIST_RESERVE(&inputs->overwritten, 1));
    DT_TRY(dt_tensor_alias(tensor, tensor->spec, &entry.target));
    dt_status status = dt_tensor_move(entry.target, tensor->spec, true, &entry.before);
    if (status != DT_OK) {
        dt_tensor_release(entry.target);
        return status;
    }
    inputs->overwritten.items[inputs->overwritten.count++] = entry;
    input->written = true;
    input->copied_whole = fills_storage(tensor);
    return DT_OK;
}

void dt_inputs_seal(dt_inputs *inputs) {
    for (int64_t i = 0; i < inputs->storages.count; i++) {
        dt_input *input = &inputs->storages.items[i];
        input->left = input->written ? input->tensor->storage->version : input->left;
    }
}

bool dt_inputs_have_new_history(const dt_inputs *inputs) {
    for (int64_t i = 0; i < inputs->storages.count; i++) {
        const dt_input *input = &inputs->storages.items[i];
        if (input->tensor->storage->rewrites != input->rewrites) {
            return true;
        }
    }
    return false;
}

const dt_tensor *dt_inputs_find_changed(const dt_inputs *inputs) {
    for (int64_t i = 0; i < inputs->storages.count; i++) {
        const dt_input *input = &inputs->storages.items[i];
        if (!input->copied_whole && input->tensor->storage->version != input->left) {
            return input->tensor;
        }
    }
    return NULL;
}

static dt_status put_back(dt_tensor *values, dt_tensor *target) {
    DT_TRY(dt_transfers_finish(target->storage, true));
    return dt_transfer(values, target, true);
}

/* The versions go back with the values, so that the second run's writes count as the first's did,
 * and mirrors and saved values are right about which they have seen. */
dt_status dt_inputs_rewind(dt_inputs *inputs) {
    dt_overwritten *entries = inputs->overwritten.items;
    for (int64_t i = 0; i < inputs->overwritten.count; i++) {
        dt_tensor *target = entries[i].target;
        DT_TRY(dt_tensor_move(target, target->spec, true, &entries[i].present));
    }
    inputs->rewound = true;
    for (int64_t i = 0; i < inputs->storages.count; i++) {
        dt_input *input = &inputs->storages.items[i];
        input->present = get_versions(input->tensor->storage);
        set_versions(input->tensor->storage, input->found);
    }
    for (int64_t i = inputs->overwritten.count - 1; i >= 0; i--) {
        DT_TRY(put_back(entries[i].before, entries[i].target));
    }
    return DT_OK;
}

dt_status dt_inputs_return(dt_inputs *inputs) {
    dt_status status = DT_OK;
    for (int64_t i = 0; i < inputs->overwritten.count; i++) {
        dt_overwritten *entry = &inputs->overwritten.items[i];
        if (inputs->rewound && status == DT_OK) {
            status = put_back(entry->present, entry->target);
        }
        dt_tensor_release(entry->present);
        entry->present = NULL;
    }
    for (int64_t i = 0; inputs->rewound && i < inputs->storages.count; i++) {
        const dt_input *input = &inputs->storages.items[i];
        if (input->written) {
            set_versions(input->tensor->storage, input->present);
        }
    }
    inputs->rewound = false;
    return status;
}

void dt_inputs_clear(dt_inputs *inputs) {
    for (int64_t i = 0; i < inputs->storages.count; i++) {
        dt_tensor_release(inputs->storages.items[i].tensor);
    }
    for (int64_t i = 0; i < inputs->overwritten.count; i++) {
        dt_tensor_release(inputs->overwritten.items[i].target);
        dt_tensor_release(inputs->overwritten.items[i].before);
    }
    free(inputs->storages.items);
    free(inputs->overwritten.items);
    *inputs = (dt_inputs){0};
}
