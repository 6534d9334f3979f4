/* Running plans on links. Data is packed straight into a link's frames, and unpacked or reduced
 * straight out of them, so a step needs no memory besides its result. The members of a bucket
 * follow each other in one message for each peer. What lies in a shared block is not packed at all:
 * a frame lists its places, and the receiver copies or reduces it from there. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "device/cpu/cpu.h"
#include "device/cpu/sharing.h"
#include "tensor/region.h"
#include "tensor/transfer_paths.h"

enum {
    SMALLEST_DIRECT =
        128 << 10, /* bytes to one rank: less does not repay the wait for its reader */
    LARGE_PIECE = 16 << 20,
    SMALLEST_STREAMED = 256 << 10,
    BYTES_PER_PLACE = 512 /* smaller blocks are packed */
};

/* A member's plan, and the tensors before, between and after its steps. */
typedef struct route {
    dt_plan *plan;
    dt_tensor *tensors[3];
    const dt_storage *cold; /* the result, if it is best written past the caches */
} route;

/* One send or receive of a member's step. */
typedef struct part {
    struct part *next;
    const route *route;
    int index;
    size_t left;    /* bytes */
    int64_t offset; /* of a send's piece in this rank's shared file, or DT_NOT_SHARED */
} part;

/* The parts that go to one rank, or that come from one set of ranks. */
typedef struct message {
    part *first; /* that is not finished */
    part *last;
    const int32_t *ranks;
    bool incoming;
    size_t bytes;
    dt_cursor cursor;
} message;

/* The first steps of all members, or the second steps of those that have two. */
typedef struct stage {
    int number;
    int message_count;
    int term_count;
    bool points; /* whether any of its sends is from a shared block */
    message *messages;
    dt_array *terms;
    const void **chunks;
    dt_exchange exchange;
} stage;

/* One allocation, which the lists follow. */
struct dt_link_transfer {
    int route_count; /* made so far */
    int stage_count; /* likewise */
    route *routes;
    stage stages[2];
    dt_text text;
    size_t bytes; /* of the allocation */
};

/* The allocation of a transfer that is over, for the next one: malloc is slow at this size. */
static dt_link_transfer *spare;

/* Takes at most `bytes` from the message's first unfinished part. */
static const part *take(message *m, size_t *bytes) {
    while (m->first->left == 0) {
        m->first = m->first->next;
        m->cursor = (dt_cursor){0};
    }
    *bytes = *bytes < m->first->left ? *bytes : m->first->left;
    m->first->left -= *bytes;
    return m->first;
}

static dt_status pack(void *context, int index, size_t offset, size_t bytes, void *chunk) {
    (void)offset;
    const stage *s = context;
    message *m = &s->messages[index];
    for (size_t done = 0; done < bytes;) {
        size_t length = bytes - done;
        const part *p = take(m, &length);
        DT_TRY(dt_region_pack(&p->route->plan->steps[s->number].sends[p->index].region,
                              p->route->tensors[s->number], &m->cursor, length,
                              (char *)chunk + done));
        done += length;
    }
    return DT_OK;
}

/* A chunk is direct only if all of it can be. So this looks ahead, and takes it only then. */
static bool point(void *context, int index, size_t bytes, void *chunk) {
    const stage *s = context;
    message *m = &s->messages[index];
    dt_place *places = chunk;
    const dt_place *end = places + bytes / BYTES_PER_PLACE;
    dt_cursor cursor = m->cursor;
    const part *p = m->first;
    for (size_t left = bytes; left > 0; p = p->next) {
        size_t length = left < p->left ? left : p->left;
        cursor = p == m->first ? cursor : (dt_cursor){0};
        if (length > 0 &&
            (p->offset == DT_NOT_SHARED ||
             !dt_region_point(&p->route->plan->steps[s->number].sends[p->index].region,
                              p->route->tensors[s->number], p->offset, &cursor, length, &places,
                              end))) {
            return false;
        }
        left -= length;
    }
    while (bytes > 0) {
        size_t length = bytes;
        take(m, &length);
        bytes -= length;
    }
    m->cursor = cursor;
    return true;
}

static dt_status unpack(void *context, int index, size_t offset, size_t bytes,
                        const void *const *chunks) {
    (void)offset;
    const stage *s = context;
    message *m = &s->messages[index];
    for (int term = 0; term < s->term_count; term++) {
        s->chunks[term] = chunks[term];
    }
    for (size_t done = 0; done < bytes;) {
        size_t length = bytes - done;
        const part *p = take(m, &length);
        const dt_step *step = &p->route->plan->steps[s->number];
        dt_tensor *const *tensors = p->route->tensors + s->number;
        const dt_storage *cold = p->route->cold;
        dt_cpu_write_past_caches(cold ? cold->data : NULL, cold ? cold->bytes : 0);
        DT_TRY(dt_step_unpack(step, &step->receives[p->index], tensors[0], tensors[1], &m->cursor,
                              length, s->chunks, dt_exchange_chunk_memories(), s->terms));
        done += length;
    }
    dt_cpu_write_past_caches(NULL, 0);
    return DT_OK;
}

/* ---- Describing ---- */

/* By rank and direction, where its message may be in the stage that is being described. */
static int *places;

/* Members reduce over the same axes, so two receives have the same ranks or none in common. */
static void add_part(stage *s, part *p, const int32_t *ranks, bool incoming) {
    int *place = &places[2 * ranks[0] + incoming];
    message *m = &s->messages[*place < s->message_count ? *place : 0];
    if (s->message_count > 0 && m->ranks[0] == ranks[0] && m->incoming == incoming) {
        m->last = m->last->next = p;
        m->bytes += p->left;
        return;
    }
    *place = s->message_count++;
    s->messages[*place] = (message){p, p, ranks, incoming, .bytes = p->left};
}

static bool may_point(const dt_send *send, size_t element_size) {
    return (size_t)send->region.numel * element_size >= SMALLEST_DIRECT &&
           dt_exchange_may_point(send->rank);
}

/* Gives the `offset` of the sends that may point.
 *
 * A temporary that fits the caches is better packed. Its memory is soon written again, and each
 * line would first have to be taken back from the reader: between cores that share no cache, that
 * costs more than the copy. So a smaller piece must earn its sharing by itself, and the storages of
 * a replay, which have no serial number, never do. */
static int64_t offer(const dt_step *step, const dt_tensor *source, size_t element_size) {
    size_t bytes = 0;
    for (const dt_send *send = step->sends; send < step->sends + step->send_count; send++) {
        bytes += may_point(send, element_size) ? (size_t)send->region.numel * element_size : 0;
    }
    const dt_storage *storage = source->storage;
    bool large = (size_t)dt_tensor_piece(source)->numel * element_size >= LARGE_PIECE;
    if (bytes == 0 || (!large && storage->serial == UINT64_MAX)) {
        return DT_NOT_SHARED;
    }
    return dt_sharing_offer(storage->data + (size_t)source->offset * element_size, bytes,
                            large ? UINT64_MAX : storage->serial);
}

static void add_parts(stage *s, const route *r, part **room) {
    const dt_step *step = &r->plan->steps[s->number];
    size_t size = (size_t)dt_dtype_size(step->to->dtype);
    int64_t offset = offer(step, r->tensors[s->number], size);
    s->points |= offset != DT_NOT_SHARED;
    for (int i = 0; i < step->send_count; i++) {
        **room = (part){NULL, r, i, (size_t)step->sends[i].region.numel * size,
                        may_point(&step->sends[i], size) ? offset : DT_NOT_SHARED};
        add_part(s, (*room)++, &step->sends[i].rank, false);
    }
    for (int i = 0; i < step->receive_count; i++) {
        **room = (part){NULL, r, i, (size_t)step->receives[i].region.numel * size, DT_NOT_SHARED};
        add_part(s, (*room)++, step->receives[i].ranks, true);
    }
}

static dt_status describe_stage(stage *s, const dt_signature *signature) {
    dt_exchange *exchange = &s->exchange;
    int peers = 0;
    for (int i = 0; i < s->message_count; i++) {
        peers += s->messages[i].incoming ? s->term_count : 1;
    }
    DT_TRY(dt_exchange_init(exchange, peers));
    exchange->signature = *signature;
    exchange->signature.digest = dt_mix(signature->digest, (uint64_t)s->number);
    exchange->fill = pack;
    exchange->point = s->points ? point : NULL;
    exchange->drain = unpack;
    exchange->context = s;
    for (int i = 0; i < s->message_count; i++) {
        const message *m = &s->messages[i];
        if (m->incoming) {
            dt_exchange_receive(exchange, i, m->ranks, s->term_count, m->bytes);
        } else {
            dt_exchange_send(exchange, i, m->ranks[0], m->bytes);
        }
    }
    return DT_OK;
}

static dt_status add_route(dt_link_transfer *t, const dt_member *member) {
    dt_plan *plan = member->plan;
    route *r = &t->routes[t->route_count++];
    *r = (route){.plan = plan, .tensors = {dt_tensor_retain(member->source)}};
    r->tensors[plan->step_count] = dt_tensor_retain(member->target);
    const dt_storage *result = member->target->storage;
    r->cold = result->bytes >= SMALLEST_STREAMED && dt_cpu_take_cold(result->data) ? result : NULL;
    plan->references++;
    DT_TRY(plan->step_count == 2 ? dt_tensor_new(plan->steps[0].to, &r->tensors[1]) : DT_OK);
    for (int i = 0; i < plan->step_count; i++) {
        DT_TRY(dt_step_pad(&plan->steps[i], r->tensors[i + 1]));
    }
    return DT_OK;
}

void dt_links_destroy(dt_link_transfer *transfer) {
    for (int i = 0; i < transfer->stage_count; i++) {
        dt_exchange_destroy(&transfer->stages[i].exchange);
    }
    for (route *r = transfer->routes; r < transfer->routes + transfer->route_count; r++) {
        for (int i = 0; i <= r->plan->step_count; i++) {
            dt_tensor_release(r->tensors[i]);
        }
        r->plan->references--;
    }
    free(spare);
    spare = transfer;
}

/* The lengths of a transfer's lists. */
typedef struct sizes {
    int stages;
    int terms[2];
    size_t parts;
    size_t messages; /* at most */
} sizes;

static sizes measure(const dt_member *members, int count) {
    sizes found = {0};
    for (const dt_member *member = members; member < members + count; member++) {
        for (int i = 0; i < member->plan->step_count; i++) {
            const dt_step *step = &member->plan->steps[i];
            found.stages = i < found.stages ? found.stages : i + 1;
            found.terms[i] = step->terms;
            found.parts += (size_t)(step->send_count + step->receive_count);
        }
    }
    found.messages = (size_t)dt_min((int64_t)found.parts, 4LL * dt_world.size);
    return found;
}

static dt_status describe(dt_link_transfer *t, const dt_member *members, int count,
                          const sizes *size) {
    t->routes = (route *)(t + 1);
    part *parts = (part *)(t->routes + count);
    message *messages = (message *)(parts + size->parts);
    dt_array *terms = (dt_array *)(messages + size->messages);
    for (int i = 0; i < count; i++) {
        DT_TRY(add_route(t, &members[i]));
    }
    dt_signature signature = dt_transfer_signature(members, count, &t->text);
    for (int number = 0; number < size->stages; number++) {
        stage *s = &t->stages[t->stage_count++];
        s->number = number;
        s->message_count = 0;
        s->term_count = size->terms[number];
        s->points = false;
        s->messages = messages;
        s->terms = terms;
        s->chunks = (const void **)(terms + size->terms[0]);
        for (const route *r = t->routes; r < t->routes + count; r++) {
            if (number < r->plan->step_count) {
                add_parts(s, r, &parts);
            }
        }
        messages += s->message_count;
        DT_TRY(describe_stage(s, &signature));
        s->exchange.after = number > 0 ? &t->stages[0].exchange : NULL;
    }
    return DT_OK;
}

static dt_link_transfer *allocate_transfer(size_t bytes) {
    dt_link_transfer *t = spare;
    if (t && t->bytes >= bytes) {
        spare = NULL;
    } else if ((t = malloc(bytes))) {
        t->bytes = bytes;
    }
    return t;
}

/* Does everything that can run out of memory, before any rank is told anything. */
dt_status dt_links_start(const dt_member *members, int count, dt_link_transfer **result) {
    sizes size = measure(members, count);
    places = places ? places : calloc(2 * (size_t)dt_world.size, sizeof *places);
    dt_link_transfer *t =
        allocate_transfer(sizeof *t + (size_t)count * sizeof(route) + size.parts * sizeof(part) +
                          size.messages * sizeof(message) +
                          (size_t)size.terms[0] * (sizeof(dt_array) + sizeof(void *)));
    if (!t || !places) {
        free(t);
        return dt_no_memory();
    }
    t->route_count = t->stage_count = 0;
    dt_status status = describe(t, members, count, &size);
    if (status != DT_OK) {
        dt_links_destroy(t);
        return status;
    }
    for (int i = 0; i < t->stage_count; i++) {
        dt_exchange_post(&t->stages[i].exchange);
    }
    for (int i = 0; i < count; i++) {
        dt_count_transfer(members[i].plan, i == count - 1);
    }
    *result = t;
    return DT_OK;
}

const dt_exchange *dt_links_last_exchange(const dt_link_transfer *transfer) {
    return &transfer->stages[transfer->stage_count - 1].exchange;
}
