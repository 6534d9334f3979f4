/* Small agreements: every rank of a group learns a few bytes from every other. */
#include <string.h>

#include "base/hash.h"
#include "comm/exchange.h"

typedef struct sharing {
    const char *mine;
    char *all;
    size_t bytes;
} sharing;

static dt_status fill(void *context, int position, size_t offset, size_t bytes, void *chunk) {
    (void)position;
    memcpy(chunk, ((sharing *)context)->mine + offset, bytes);
    return DT_OK;
}

static dt_status drain(void *context, int position, size_t offset, size_t bytes,
                       const void *const *chunks) {
    sharing *shared = context;
    memcpy(shared->all + (size_t)position * shared->bytes + offset,
           chunks[0] ? chunks[0] : shared->mine + offset, bytes);
    return DT_OK;
}

dt_status dt_comm_share_signed(const dt_mesh *mesh, const dt_signature *signature, const void *mine,
                               size_t bytes, void *all) {
    sharing shared = {mine, all, bytes};
    dt_exchange exchange;
    DT_TRY(dt_exchange_init(&exchange, 2 * mesh->size));
    exchange.signature = *signature;
    exchange.fill = fill;
    exchange.drain = drain;
    exchange.context = &shared;
    for (int position = 0; position < mesh->size; position++) {
        if (position != mesh->home) {
            dt_exchange_send(&exchange, position, mesh->ranks[position], bytes);
        }
        dt_exchange_receive(&exchange, position, &mesh->ranks[position], 1, bytes);
    }
    dt_exchange_post(&exchange);
    dt_status status = dt_exchange_wait(&exchange);
    dt_exchange_destroy(&exchange);
    return status;
}

dt_status dt_comm_share(const dt_mesh *mesh, const char *what, const void *mine, size_t bytes,
                        void *all) {
    if (!mesh) {
        DT_TRY(dt_mesh_intern(dt_world, 1, &dt_world.size, NULL, 0, NULL, DT_DEVICE_CPU, &mesh));
    }
    if (mesh->home < 0) {
        return DT_OK;
    }
    dt_text text = {""};
    dt_text_add(&text, "%s on %s", what, dt_mesh_text(mesh).chars);
    dt_signature signature = {
        .digest = dt_hash(what, strlen(what), dt_mix(mesh->entry.hash, bytes)), .text = text.chars};
    return dt_comm_share_signed(mesh, &signature, mine, bytes, all);
}
