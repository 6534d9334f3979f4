/* Turning rounds into exchanges, and doing what their messages say. */
#include "comm/hierarchy.h"

#include "base/hash.h"
#include "comm/leaders.h"
#include "device/cpu/cpu.h"

/* How far this rank has given, or taken. In each slice it goes through the sections in order. */
typedef struct walk {
    int64_t entered; /* sections */
    int section;
    dt_byte_range left; /* of that, in this slice */
} walk;

struct dt_hierarchical {
    const dt_team_call *call;
    dt_stream stream;
    dt_rounds rounds;
    walk giving;
    walk taking;
    dt_leaders_calls *in_mpi; /* or NULL */
    const dt_message *next_in_mpi;

    /* A leader's buffer, in which room for one chunk and for a list of terms follows the data. */
    char *staging;
    size_t allocated;
    char *scratch;
    dt_array *terms;

    int exchange_count; /* described so far */
    dt_exchange exchanges[];
};

/* ---- Moving ---- */

static bool uses_section(const dt_team_call *call, int section, bool gives) {
    bool is_own = section == dt_section_taken(call, call->member.index);
    return call->terms ? gives || is_own : gives == is_own;
}

/* Passes at most `bytes`, which all lie in w->section. */
static dt_byte_range step(const dt_hierarchical *h, walk *w, size_t bytes) {
    int sections = h->call->member.team->size;
    for (; w->left.bytes == 0; w->entered++) {
        w->section = (int)(w->entered % sections);
        if (uses_section(h->call, w->section, w == &h->giving)) {
            w->left =
                dt_slice_of(&h->rounds, (int)(w->entered / sections), h->call->sizes[w->section]);
        }
    }
    dt_byte_range passed = {w->left.start, bytes < w->left.bytes ? bytes : w->left.bytes};
    w->left = (dt_byte_range){passed.start + passed.bytes, w->left.bytes - passed.bytes};
    return passed;
}

static dt_status give(dt_hierarchical *h, size_t bytes, char *chunk) {
    for (size_t done = 0; done < bytes;) {
        dt_byte_range span = step(h, &h->giving, bytes - done);
        DT_TRY(h->stream.give(h->stream.context, h->giving.section, span, chunk + done));
        done += span.bytes;
    }
    return DT_OK;
}

static dt_status take(dt_hierarchical *h, size_t bytes, const char *chunk) {
    for (size_t done = 0; done < bytes;) {
        dt_byte_range span = step(h, &h->taking, bytes - done);
        DT_TRY(h->stream.take(h->stream.context, h->taking.section, span, chunk + done));
        done += span.bytes;
    }
    return DT_OK;
}

/* Where a message's bytes from `offset` on are staged. Cuts *bytes short at the message's gap. */
static char *staged(const dt_hierarchical *h, const dt_message *m, size_t offset, size_t *bytes) {
    if (offset >= m->gap.start) {
        return h->staging + m->at + m->gap.bytes + offset;
    }
    *bytes = *bytes < m->gap.start - offset ? *bytes : m->gap.start - offset;
    return h->staging + m->at + offset;
}

static dt_status fill(void *context, int index, size_t offset, size_t bytes, void *chunk) {
    dt_hierarchical *h = context;
    const dt_message *m = &h->rounds.messages.items[index];
    if (m->action == DT_SEND_GIVEN) {
        return give(h, bytes, chunk);
    }
    for (size_t done = 0, length; done < bytes; done += length) {
        length = bytes - done;
        const char *from = staged(h, m, offset + done, &length);
        memcpy((char *)chunk + done, from, length);
    }
    return DT_OK;
}

/* For DT_STAGE and DT_TAKE. The chunk is NULL if this rank is the sender. */
static dt_status receive(dt_hierarchical *h, const dt_message *m, size_t offset, size_t bytes,
                         const char *chunk) {
    if (chunk && m->action == DT_TAKE) {
        return take(h, bytes, chunk);
    }
    for (size_t done = 0, length; done < bytes; done += length) {
        length = bytes - done;
        char *place = staged(h, m, offset + done, &length);
        if (chunk) {
            memcpy(place, chunk + done, length);
        } else {
            DT_TRY(m->action == DT_TAKE ? take(h, length, place) : give(h, length, place));
        }
    }
    return DT_OK;
}

/* ---- Reducing ---- */

/* The CPU's `combine` converts its inputs, so they need not have the result's dtype. */
static dt_array row(const void *data, dt_dtype dtype, size_t count) {
    return (dt_array){(void *)data, dtype, .ndim = 1, .shape = {(int64_t)count}, .stride = {1}};
}

static dt_status stage_subtotal(dt_hierarchical *h, const dt_message *m, size_t offset,
                                size_t bytes, const void *const *chunks) {
    const dt_reduction_order *order = h->call->terms;
    size_t size = (size_t)dt_dtype_size(order->dtype);
    DT_TRY(give(h, bytes, h->scratch));
    for (int i = 0; i < m->count; i++) {
        h->terms[i] = row(chunks[i] ? chunks[i] : h->scratch, order->dtype, bytes / size);
    }
    dt_array out = row(h->staging + m->at + offset / size * (size_t)dt_dtype_size(order->wide),
                       order->wide, bytes / size);
    return dt_cpu_combine(order->reduction == DT_AVG ? DT_SUM : order->reduction, 1, &out, h->terms,
                          m->count);
}

/* For DT_STAGE_TOTAL and DT_STAGE_GATHERED. This is the only rounding to the result's dtype. */
static dt_status stage_total(const dt_hierarchical *h, const dt_message *m, size_t offset,
                             size_t bytes, const void *const *chunks) {
    const dt_reduction_order *order = h->call->terms;
    const dt_team *team = h->call->member.team;
    size_t size = (size_t)dt_dtype_size(order->wide);
    int count = order->by_host ? team->host_count : team->size;
    for (int i = 0; i < count; i++) {
        const void *term = h->staging + m->own + offset;
        if (m->action == DT_STAGE_GATHERED) {
            term = (const char *)term + m->bytes * (size_t)(order->by_host ? i : team->indices[i]);
        } else if (chunks[i]) {
            term = chunks[i];
        }
        h->terms[i] = row(term, order->wide, bytes / size);
    }
    dt_array out = row(h->staging + m->at + offset / size * (size_t)dt_dtype_size(order->dtype),
                       order->dtype, bytes / size);
    if (order->reduction != DT_AVG || !order->by_host) {
        return dt_cpu_combine(order->reduction, order->divisor, &out, h->terms, count);
    }
    dt_array fraction[] = {row(h->scratch, DT_FLOAT64, bytes / size),
                           row(&(double){(double)order->divisor}, DT_FLOAT64, bytes / size)};
    fraction[1].stride[0] = 0;
    DT_TRY(dt_cpu_combine(DT_SUM, 1, fraction, h->terms, count));
    return dt_cpu_map(DT_FORMULA_div, DT_FLOAT64, &out, fraction);
}

static dt_status drain(void *context, int index, size_t offset, size_t bytes,
                       const void *const *chunks) {
    dt_hierarchical *h = context;
    const dt_message *m = &h->rounds.messages.items[index];
    switch (m->action) {
    case DT_STAGE_SUBTOTAL:
        return stage_subtotal(h, m, offset, bytes, chunks);
    case DT_STAGE_TOTAL:
    case DT_STAGE_GATHERED:
        return stage_total(h, m, offset, bytes, chunks);
    default:
        return receive(h, m, offset, bytes, chunks[0]);
    }
}

static dt_status drive_mpi(void *context, bool *done) {
    dt_hierarchical *h = context;
    while (h->next_in_mpi->action != DT_CALL_MPI) {
        h->next_in_mpi++;
    }
    DT_TRY(dt_leaders_advance(h->in_mpi, h->next_in_mpi->bounds, h->next_in_mpi->root, done));
    h->next_in_mpi += *done;
    return DT_OK;
}

/* ---- Describing ---- */

static dt_status allocate_staging(dt_hierarchical *h) {
    size_t data = (h->rounds.staging_bytes + 63) / 64 * 64;
    size_t scratch = data < dt_setup.frame_capacity ? data : dt_setup.frame_capacity;
    size_t bytes = data + scratch + (size_t)h->call->member.team->size * sizeof(dt_array);
    DT_TRY(dt_cpu_allocate(bytes, (void **)&h->staging));
    h->allocated = bytes;
    h->scratch = h->staging + data;
    h->terms = (dt_array *)(h->scratch + scratch);
    return DT_OK;
}

/* Describes the round that starts at message *next, and moves that on to the following round. */
static dt_status describe_round(dt_hierarchical *h, const dt_signature *signature, int *next) {
    const dt_rounds *rounds = &h->rounds;
    const dt_message *messages = rounds->messages.items;
    int first = *next;
    int peers = 0;
    while (*next < rounds->messages.count && messages[*next].round == messages[first].round) {
        peers += messages[(*next)++].count;
    }
    dt_exchange *exchange = &h->exchanges[h->exchange_count++];
    DT_TRY(dt_exchange_init(exchange, peers));
    exchange->signature = *signature;
    exchange->signature.digest = dt_mix(dt_mix(signature->digest, 'h'), messages[first].round);
    exchange->fill = fill;
    exchange->drain = drain;
    exchange->context = h;
    for (int i = first; i < *next; i++) {
        const dt_message *m = &messages[i];
        if (m->action == DT_SEND_GIVEN || m->action == DT_SEND_STAGED) {
            dt_exchange_send(exchange, i, m->ranks[0], m->bytes);
        } else if (m->action != DT_CALL_MPI) {
            dt_exchange_receive(exchange, i, m->ranks, m->count, m->bytes);
        } else {
            exchange->drive = drive_mpi;
        }
    }
    return DT_OK;
}

dt_status dt_hierarchical_prepare(const dt_team_call *call, const dt_signature *signature,
                                  dt_stream stream, dt_hierarchical **result) {
    dt_rounds rounds;
    dt_hierarchical *h = dt_rounds_init(&rounds, call) == DT_OK
                             ? malloc(sizeof *h + (size_t)rounds.count * sizeof(dt_exchange))
                             : NULL;
    if (!h) {
        dt_rounds_destroy(&rounds);
        return dt_no_memory();
    }
    *h = (dt_hierarchical){call, stream, rounds, .next_in_mpi = rounds.messages.items};
    dt_status status = rounds.staging_bytes ? allocate_staging(h) : DT_OK;
    if (status == DT_OK && rounds.calls_of_mpi) {
        status = dt_leaders_prepare(call->member.team, h->staging, &h->in_mpi);
    }
    for (int next = 0; status == DT_OK && next < rounds.messages.count;) {
        status = describe_round(h, signature, &next);
    }
    if (status == DT_OK) {
        *result = h;
    } else {
        dt_hierarchical_destroy(h);
    }
    return status;
}

const dt_exchange *dt_hierarchical_post(dt_hierarchical *collective, const dt_exchange *after) {
    dt_exchange *exchanges = collective->exchanges;
    int count = collective->exchange_count;
    if (collective->in_mpi) {
        uint64_t ticket =
            dt_leaders_take_tickets(collective->in_mpi, collective->rounds.calls_of_mpi);
        for (dt_exchange *e = exchanges; e < exchanges + count; e++) {
            if (e->lane_count &&
                dt_hosts.of_rank[e->lanes->rank] != dt_hosts.of_rank[dt_world.rank]) {
                e->signature.digest = dt_mix(e->signature.digest, ticket);
            }
        }
        dt_messages_sent += collective->rounds.messages_in_mpi;
    }
    for (int i = 0; i < count; i++) {
        exchanges[i].after = i > 0 ? &exchanges[i - 1] : after;
        dt_exchange_post(&exchanges[i]);
    }
    return &exchanges[count - 1];
}

const dt_rounds *dt_hierarchical_rounds(const dt_hierarchical *collective) {
    return &collective->rounds;
}

void dt_hierarchical_destroy(dt_hierarchical *collective) {
    if (!collective) {
        return;
    }
    for (int i = 0; i < collective->exchange_count; i++) {
        dt_exchange_destroy(&collective->exchanges[i]);
    }
    if (dt_leaders_destroy(collective->in_mpi) && collective->allocated) {
        dt_cpu_release(collective->staging, collective->allocated);
    }
    dt_rounds_destroy(&collective->rounds);
    free(collective);
}
