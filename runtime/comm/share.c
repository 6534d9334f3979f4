/* Small agreements: every rank of a group learns a few bytes from every other. */
#include <string.h>

#include "base/hash.h"
#include "base/settings.h"
#include "comm/exchange.h"

typedef struct sharing {
    const char *mine;
    char *all;
    size_t bytes;
    const size_t *sizes; /* by position, in place of `bytes`; or NULL */
} sharing;

static size_t start_of(const sharing *shared, int position) {
    size_t start = (size_t)position * shared->bytes;
    for (int before = 0; shared->sizes && before < position; before++) {
        start += shared->sizes[before];
    }
    return start;
}

static dt_status fill(void *context, int position, size_t offset, size_t bytes, void *chunk) {
    (void)position;
    memcpy(chunk, ((sharing *)context)->mine + offset, bytes);
    return DT_OK;
}

static dt_status drain(void *context, int position, size_t offset, size_t bytes,
                       const void *const *chunks) {
    sharing *shared = context;
    memcpy(shared->all + start_of(shared, position) + offset,
           chunks[0] ? chunks[0] : shared->mine + offset, bytes);
    return DT_OK;
}

static dt_status share(const dt_mesh *mesh, const dt_signature *signature, sharing shared) {
    dt_exchange exchange;
    DT_TRY(dt_exchange_init(&exchange, 2 * mesh->size));
    exchange.signature = *signature;
    exchange.fill = fill;
    exchange.drain = drain;
    exchange.context = &shared;
    for (int position = 0; position < mesh->size; position++) {
        if (position != mesh->home) {
            dt_exchange_send(&exchange, position, mesh->ranks[position],
                             shared.sizes ? shared.sizes[mesh->home] : shared.bytes);
        }
        dt_exchange_receive(&exchange, position, &mesh->ranks[position], 1,
                            shared.sizes ? shared.sizes[position] : shared.bytes);
    }
    dt_exchange_post(&exchange);
    dt_status status = dt_exchange_wait(&exchange);
    dt_exchange_destroy(&exchange);
    return status;
}

dt_status dt_comm_share_signed(const dt_mesh *mesh, const dt_signature *signature, const void *mine,
                               size_t bytes, void *all) {
    return share(mesh, signature, (sharing){mine, all, bytes, NULL});
}

static dt_status share_named(const dt_mesh *mesh, const char *what, sharing shared) {
    if (!mesh) {
        DT_TRY(dt_mesh_intern(dt_world, 1, &dt_world.size, NULL, 0, NULL, DT_DEVICE_CPU, &mesh));
    }
    if (mesh->home < 0) {
        return DT_OK;
    }
    if (dt_dry_run) { /* every rank is taken to give what this one does */
        for (int position = 0; shared.bytes && position < mesh->size; position++) {
            memcpy(shared.all + start_of(&shared, position), shared.mine, shared.bytes);
        }
        return DT_OK;
    }
    dt_text text = {""};
    dt_text_add(&text, "%s on %s", what, dt_mesh_text(mesh).chars);
    dt_signature signature = {
        .digest = dt_hash(what, strlen(what), dt_mix(mesh->entry.hash, shared.bytes)),
        .text = text.chars};
    return share(mesh, &signature, shared);
}

dt_status dt_comm_share(const dt_mesh *mesh, const char *what, const void *mine, size_t bytes,
                        void *all) {
    return share_named(mesh, what, (sharing){mine, all, bytes, NULL});
}

dt_status dt_comm_share_uneven(const char *what, const void *mine, const size_t *sizes, void *all) {
    return share_named(NULL, what, (sharing){mine, all, 0, sizes});
}
