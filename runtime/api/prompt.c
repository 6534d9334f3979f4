/* Entry points for the REPL's recovery from an error. */
#include "api/private_prompt.h"
#include "comm/progress.h"
#include "tensor/handle.h"
#include "tensor/identity.h"

int32_t dt_can_communicate(void) {
    return dt_exchanges_failure() == DT_OK;
}

dt_status dt_get_identity(dt_handle tensor, uint64_t *identity) {
    dt_tensor *found;
    DT_TRY(dt_handle_get(tensor, &found));
    *identity = dt_tensor_identity(found);
    return DT_OK;
}

/* The storage's part is reset too, since later writes build on it. */
dt_status dt_reset_identity(dt_handle tensor, const char *seed, size_t bytes) {
    dt_tensor *found;
    DT_TRY(dt_handle_get(tensor, &found));
    uint64_t identity = dt_hash(seed, bytes, 0);
    dt_tensor_origin(found)->storage->writes = (dt_writes){.distributed = dt_mix(identity, 1)};
    dt_tensor_set_identity(found, identity);
    return DT_OK;
}
