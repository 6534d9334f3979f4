/* Small agreements: every rank of a group learns a few bytes from every other. */
#include <string.h>

#include "base/context.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "comm/hierarchy.h"
#include "comm/signing.h"

typedef struct gathering {
    const char *mine;
    char *all;
    size_t bytes;
    const size_t *sizes; /* by position, in place of `bytes`; or NULL */
} gathering;

static size_t start_of(const gathering *gathered, int position) {
    size_t start = (size_t)position * gathered->bytes;
    for (int before = 0; gathered->sizes && before < position; before++) {
        start += gathered->sizes[before];
    }
    return start;
}

static size_t size_of(const gathering *gathered, int position) {
    return gathered->sizes ? gathered->sizes[position] : gathered->bytes;
}

/* ---- Through the leaders of hosts ---- */

typedef struct team_gathering {
    const gathering *gathered;
    const dt_mesh *mesh;
    const dt_team *team;
} team_gathering;

static dt_status give(void *context, int section, dt_byte_range span, void *chunk) {
    (void)section;
    memcpy(chunk, ((team_gathering *)context)->gathered->mine + span.start, span.bytes);
    return DT_OK;
}

static dt_status take(void *context, int section, dt_byte_range span, const void *chunk) {
    const team_gathering *g = context;
    size_t start = start_of(g->gathered, g->mesh->positions[g->team->ranks[section]]);
    memcpy(g->gathered->all + start + span.start, chunk, span.bytes);
    return DT_OK;
}

static dt_status gather_through_leaders(const dt_teams *teams, const dt_signature *signature,
                                        const gathering *gathered) {
    const dt_mesh *mesh = teams->mesh;
    size_t *sizes = malloc((size_t)mesh->size * sizeof *sizes);
    if (!sizes) {
        return dt_no_memory();
    }
    dt_team_call call = {teams->members[mesh->home], .sizes = sizes};
    team_gathering context = {gathered, mesh, call.member.team};
    for (int position = 0; position < mesh->size; position++) {
        sizes[teams->members[position].index] = size_of(gathered, position);
    }
    if (size_of(gathered, mesh->home) > 0) {
        memmove(gathered->all + start_of(gathered, mesh->home), gathered->mine,
                size_of(gathered, mesh->home));
    }
    dt_hierarchical *collective;
    dt_status status =
        dt_hierarchical_prepare(&call, signature, (dt_stream){give, take, &context}, &collective);
    if (status == DT_OK) {
        status = dt_exchange_wait(dt_hierarchical_post(collective, dt_signing_unconfirmed()));
        dt_hierarchical_destroy(collective);
    }
    free(sizes);
    return status;
}

/* ---- With a message for each peer ---- */

static dt_status fill(void *context, int position, size_t offset, size_t bytes, void *chunk) {
    (void)position;
    memcpy(chunk, ((gathering *)context)->mine + offset, bytes);
    return DT_OK;
}

static dt_status drain(void *context, int position, size_t offset, size_t bytes,
                       const void *const *chunks) {
    gathering *gathered = context;
    memcpy(gathered->all + start_of(gathered, position) + offset,
           chunks[0] ? chunks[0] : gathered->mine + offset, bytes);
    return DT_OK;
}

static dt_status all_gather(const dt_mesh *mesh, const dt_signature *signature,
                            gathering gathered) {
    if (dt_hosts.count > 1) {
        const dt_teams *teams;
        DT_TRY(dt_teams_along(mesh, (1U << mesh->grid.ndim) - 1, &teams));
        if (dt_teams_need_leaders(teams)) {
            return gather_through_leaders(teams, signature, &gathered);
        }
    }
    dt_exchange exchange;
    DT_TRY(dt_exchange_init(&exchange, 2 * mesh->size));
    exchange.signature = *signature;
    exchange.fill = fill;
    exchange.drain = drain;
    exchange.context = &gathered;
    exchange.after = dt_signing_unconfirmed(); /* a replay that is agreed here signs nothing more */
    for (int position = 0; position < mesh->size; position++) {
        if (position != mesh->home) {
            dt_exchange_send(&exchange, position, mesh->ranks[position],
                             size_of(&gathered, mesh->home));
        }
        dt_exchange_receive(&exchange, position, &mesh->ranks[position], 1,
                            size_of(&gathered, position));
    }
    dt_exchange_post(&exchange);
    dt_status status = dt_exchange_wait(&exchange);
    dt_exchange_destroy(&exchange);
    return status;
}

dt_status dt_comm_all_gather_signed(const dt_mesh *mesh, const dt_signature *signature,
                                    const void *mine, size_t bytes, void *all) {
    return all_gather(mesh, signature, (gathering){mine, all, bytes, NULL});
}

/* Wording a signature takes as long as the exchange, so the latest one is kept. */
static dt_signature sign(const dt_mesh *mesh, const char *what, size_t bytes) {
    static dt_signature latest;
    static dt_text text;
    uint64_t digest = dt_hash(what, strlen(what), dt_mix(mesh->entry.hash, bytes));
    if (digest != latest.digest || !latest.text) {
        text = (dt_text){""};
        dt_text_add(&text, "%s on %s", what, dt_mesh_text(mesh).chars);
        latest = (dt_signature){.digest = digest, .text = text.chars};
    }
    return latest;
}

static dt_status all_gather_named(const dt_mesh *mesh, const char *what, gathering gathered) {
    if (!mesh) {
        DT_TRY(dt_mesh_intern(dt_world, 1, &dt_world.size, NULL, 0, NULL, DT_DEVICE_CPU, &mesh));
    }
    if (mesh->home < 0) {
        return DT_OK;
    }
    if (dt_context.dry_run) { /* every rank is taken to give what this one does */
        for (int position = 0; gathered.bytes && position < mesh->size; position++) {
            memcpy(gathered.all + start_of(&gathered, position), gathered.mine, gathered.bytes);
        }
        return DT_OK;
    }
    dt_signature signature = sign(mesh, what, gathered.bytes);
    return all_gather(mesh, &signature, gathered);
}

dt_status dt_comm_all_gather(const dt_mesh *mesh, const char *what, const void *mine, size_t bytes,
                             void *all) {
    return all_gather_named(mesh, what, (gathering){mine, all, bytes, NULL});
}

dt_status dt_comm_all_gather_uneven(const char *what, const void *mine, const size_t *sizes,
                                    void *all) {
    return all_gather_named(NULL, what, (gathering){mine, all, 0, sizes});
}
