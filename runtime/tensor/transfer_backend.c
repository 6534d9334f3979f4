/* Running plans on a device's collective backend. The host only signs and enqueues:
 * packing, communicating and unpacking all run on the communication stream. */
#include <stdlib.h>

#include "comm/communicators.h"
#include "comm/signing.h"
#include "tensor/region.h"
#include "tensor/transfer.h"
#include "tensor/transfer_paths.h"

/* Dense memory for the backend: a stretch of a tensor if there is one, or else scratch. */
typedef struct buffer {
    char *data;
    size_t scratch_bytes;
} buffer;

/* One step of a plan, or the whole of an all-reduce. */
typedef struct device_step {
    const dt_step *step;
    const dt_tensor *from;
    const dt_tensor *to;
    const dt_device *device;
    dt_collective_kind kind;
    dt_communicator *among;
    size_t element_bytes;
    buffer *buffers; /* of the sends and then the receives; for a collective, of its two sides */
    const void **chunks;
    dt_array *terms;
} device_step;

typedef enum side {
    INPUT,
    OUTPUT
} side;

static size_t region_bytes(const device_step *s, const dt_region *region) {
    return (size_t)region->numel * s->element_bytes;
}

static int position_of(const device_step *s, int32_t rank) {
    return s->step->collective.group->positions[rank];
}

static dt_status take_scratch(const device_step *s, size_t bytes, buffer *result) {
    DT_TRY(s->device->allocate(bytes, (void **)&result->data));
    result->scratch_bytes = bytes;
    return DT_OK;
}

static dt_status pack(const device_step *s, const dt_region *region, char *data) {
    return dt_region_pack(region, s->from, &(dt_cursor){0}, region_bytes(s, region), data);
}

/* ---- Sends and receives ---- */

static int remote_terms(const dt_step *step, const dt_receive *receive) {
    return step->terms - (receive->own.numel > 0);
}

/* Terms start at multiples of 256 bytes, so that kernels can use their widest loads. */
static size_t term_bytes(const device_step *s, const dt_receive *receive) {
    return (region_bytes(s, &receive->region) + 255) / 256 * 256;
}

static dt_status prepare_pairs(device_step *s) {
    const dt_step *step = s->step;
    buffer *next = s->buffers;
    for (const dt_send *send = step->sends; send < step->sends + step->send_count; send++, next++) {
        next->data = dt_region_address(&send->region, s->from);
        if (!next->data) {
            DT_TRY(take_scratch(s, region_bytes(s, &send->region), next));
        }
    }
    for (int i = 0; i < step->receive_count; i++, next++) {
        const dt_receive *receive = &step->receives[i];
        size_t remote = (size_t)remote_terms(step, receive);
        next->data = step->terms == 1 && remote ? dt_region_address(&receive->region, s->to) : NULL;
        if (remote && !next->data) {
            DT_TRY(take_scratch(s, remote * term_bytes(s, receive), next));
        }
    }
    return DT_OK;
}

/* Points `chunks` at where each term of a receive arrives, with NULL for this rank's own. */
static void find_terms(const device_step *s, int index) {
    const dt_receive *receive = &s->step->receives[index];
    const char *next = s->buffers[s->step->send_count + index].data;
    for (int term = 0; term < s->step->terms; term++) {
        s->chunks[term] = NULL;
        if (receive->ranks[term] != dt_world.rank) {
            s->chunks[term] = next;
            next += term_bytes(s, receive);
        }
    }
}

static dt_status post_pairs(const device_step *s) {
    const dt_step *step = s->step;
    const dt_collective_backend *backend = s->device->backend;
    for (int i = 0; i < step->send_count; i++) {
        DT_TRY(backend->send(s->among, position_of(s, step->sends[i].rank), s->buffers[i].data,
                             region_bytes(s, &step->sends[i].region)));
    }
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        find_terms(s, i);
        for (int term = 0; term < step->terms; term++) {
            if (s->chunks[term]) {
                DT_TRY(backend->receive(s->among, position_of(s, receive->ranks[term]),
                                        (void *)s->chunks[term],
                                        region_bytes(s, &receive->region)));
            }
        }
    }
    return DT_OK;
}

static dt_status pack_pairs(const device_step *s) {
    const dt_step *step = s->step;
    DT_TRY(dt_step_pad(step, s->to));
    for (int i = 0; i < step->send_count; i++) {
        if (s->buffers[i].scratch_bytes) {
            DT_TRY(pack(s, &step->sends[i].region, s->buffers[i].data));
        }
    }
    return DT_OK;
}

static dt_status unpack_pairs(const device_step *s) {
    const dt_step *step = s->step;
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        const buffer *arrived = &s->buffers[step->send_count + i];
        if (arrived->scratch_bytes || !arrived->data) {
            find_terms(s, i);
            DT_TRY(dt_step_unpack(step, receive, s->from, s->to, &(dt_cursor){0},
                                  region_bytes(s, &receive->region), s->chunks, NULL, s->terms));
        }
    }
    return DT_OK;
}

/* ---- Collectives. Each side is a row of equal parts, and each part is a region. ---- */

static int part_count(const device_step *s, side which) {
    const dt_collective *collective = &s->step->collective;
    if (which == OUTPUT) {
        return s->step->receive_count;
    }
    return s->kind == DT_BROADCAST        ? collective->root == collective->group->home
           : s->kind == DT_REDUCE_SCATTER ? collective->group->size
                                          : 1;
}

/* A part's region, and its offset in the row. A long row is in the order of the group. */
static const dt_region *part(const device_step *s, side which, int index, size_t *offset) {
    const dt_step *step = s->step;
    const dt_region *region = &step->receives[0].own;
    int32_t rank = dt_world.rank;
    if (which == OUTPUT) {
        region = &step->receives[index].region;
        rank = step->receives[index].ranks[0];
    } else if (index < step->send_count) {
        region = &step->sends[index].region;
        rank = step->sends[index].rank;
    }
    *offset = part_count(s, which) > 1 ? (size_t)position_of(s, rank) * region_bytes(s, region) : 0;
    return region;
}

static dt_status prepare_side(device_step *s, side which) {
    int count = part_count(s, which);
    uintptr_t start = 0;
    for (int i = 0; i < count; i++) {
        size_t offset;
        const dt_region *region = part(s, which, i, &offset);
        char *address = dt_region_address(region, which == INPUT ? s->from : s->to);
        if (!address || (i > 0 && (uintptr_t)address - offset != start)) {
            return take_scratch(s, (size_t)count * region_bytes(s, region), &s->buffers[which]);
        }
        start = (uintptr_t)address - offset;
        s->buffers[which].data = offset == 0 ? address : s->buffers[which].data;
    }
    return DT_OK;
}

static dt_status call_collective(const device_step *s) {
    char *out = s->buffers[OUTPUT].data;
    char *in = s->buffers[INPUT].data;
    const dt_step *step = s->step;
    const dt_collective_backend *backend = s->device->backend;
    size_t count = (size_t)step->collective.count;
    switch (s->kind) {
    case DT_BROADCAST: /* only the root has an input, and it may have no use for an output */
        return backend->broadcast(s->among, step->collective.root, out ? out : in, in ? in : out,
                                  count * s->element_bytes);
    case DT_ALL_GATHER:
        return backend->all_gather(s->among, out, in, count * s->element_bytes);
    case DT_REDUCE_SCATTER:
        return backend->reduce_scatter(s->among, step->reduction, step->to->dtype, out, in, count);
    default:
        return backend->all_reduce(s->among, step->reduction, step->to->dtype, out, in, count);
    }
}

static dt_status pack_collective(const device_step *s) {
    const buffer *in = &s->buffers[INPUT];
    size_t offset;
    for (int i = 0; in->scratch_bytes && i < part_count(s, INPUT); i++) {
        const dt_region *region = part(s, INPUT, i, &offset);
        DT_TRY(pack(s, region, in->data + offset));
    }
    return DT_OK;
}

static dt_status unpack_collective(const device_step *s) {
    const buffer *out = &s->buffers[OUTPUT];
    size_t offset;
    for (int i = 0; out->scratch_bytes && i < part_count(s, OUTPUT); i++) {
        const dt_region *region = part(s, OUTPUT, i, &offset);
        DT_TRY(dt_region_unpack(region, s->to, out->data + offset));
    }
    return DT_OK;
}

/* ---- Steps ---- */

/* The backend sums in an order of its own, which may differ from group to group. That would part
 * replicas, unless there are only two terms or the type does not round. */
static dt_collective_kind usable_kind(const dt_member *m, const dt_step *step) {
    const dt_collective_backend *backend = m->to->storage->device->backend;
    const dt_collective *collective = &step->collective;
    dt_dtype dtype = step->to->dtype;
    bool parts_replicas =
        collective->repeated && step->terms > 2 && dt_dtype_kind(dtype) >= DT_KIND_FLOAT;
    bool usable = step->terms == 1 ||
                  (backend->can_reduce(step->reduction, dtype, m->may_round) && !parts_replicas);
    return usable ? collective->kind : DT_SEND_RECEIVE;
}

static int buffer_count(const device_step *s) {
    return s->kind == DT_SEND_RECEIVE ? s->step->send_count + s->step->receive_count : 2;
}

/* Destroy the step afterwards, whether or not this succeeds. */
static dt_status prepare(device_step *s, const dt_member *m, const dt_step *step,
                         const dt_tensor *from, const dt_tensor *to) {
    const dt_device *device = to->storage->device;
    *s = (device_step){.step = step,
                       .from = from,
                       .to = to,
                       .device = device,
                       .kind = usable_kind(m, step),
                       .element_bytes = (size_t)dt_dtype_size(step->to->dtype)};
    s->buffers = calloc(1, (size_t)buffer_count(s) * sizeof(buffer) +
                               (size_t)step->terms * (sizeof(void *) + sizeof(dt_array)));
    if (!s->buffers) {
        return dt_no_memory();
    }
    s->chunks = (const void **)(s->buffers + buffer_count(s));
    s->terms = (dt_array *)(s->chunks + step->terms);
    if (s->kind == DT_SEND_RECEIVE) {
        return prepare_pairs(s);
    }
    DT_TRY(prepare_side(s, INPUT));
    return prepare_side(s, OUTPUT);
}

/* Of one member. */
typedef struct device_transfer {
    device_step steps[2];
    int step_count;
    dt_tensor *middle;
} device_transfer;

/* Does everything that can run out of memory, before any rank is told anything. */
static dt_status prepare_transfer(device_transfer *t, const dt_member *m) {
    const dt_plan *plan = m->plan;
    const dt_tensor *from = m->from;
    const dt_step *shortcut = plan->all_reduce;
    if (shortcut && usable_kind(m, shortcut) == DT_ALL_REDUCE) {
        return prepare(&t->steps[t->step_count++], m, shortcut, from, m->to);
    }
    if (plan->step_count == 2) {
        DT_TRY(dt_tensor_new(plan->steps[0].to, &t->middle));
        DT_TRY(prepare(&t->steps[t->step_count++], m, &plan->steps[0], from, t->middle));
        from = t->middle;
    }
    return prepare(&t->steps[t->step_count++], m, &plan->steps[plan->step_count - 1], from, m->to);
}

static void destroy_transfer(device_transfer *t) {
    for (device_step *s = t->steps; s < t->steps + t->step_count; s++) {
        for (int i = 0; s->buffers && i < buffer_count(s); i++) {
            if (s->buffers[i].scratch_bytes) {
                s->device->release(s->buffers[i].data, s->buffers[i].scratch_bytes);
            }
        }
        free(s->buffers);
    }
    dt_tensor_release(t->middle);
    *t = (device_transfer){0};
}

static void greet_group(const dt_mesh *group, dt_exchange *exchange) {
    for (int position = 0; group && position < group->size; position++) {
        dt_exchange_greet(exchange, group->ranks[position]);
    }
}

/* A collective involves its whole group, and anything else only the ranks that swap data. */
static void add_peers(const device_step *s, dt_exchange *exchange) {
    const dt_step *step = s->step;
    greet_group(s->kind == DT_SEND_RECEIVE ? NULL : step->collective.group, exchange);
    for (int i = 0; i < step->send_count; i++) {
        dt_exchange_greet(exchange, step->sends[i].rank);
    }
    for (int i = 0; i < step->receive_count; i++) {
        for (int term = 0; term < step->terms; term++) {
            dt_exchange_greet(exchange, step->receives[i].ranks[term]);
        }
    }
}

/* ---- All members together ---- */

typedef struct device_bucket {
    const dt_member *members;
    device_transfer *transfers;
    int count;
    dt_signature signature;
    dt_text text;
} device_bucket;

/* In two steps, a rank gets data by way of others, so it compares with all of the plan's ranks. */
static dt_status sign(const device_bucket *b) {
    int64_t most_peers = 0;
    bool writes_exposed = false;
    for (int i = 0; i < b->count; i++) {
        writes_exposed |= b->members[i].to->storage->exposed;
        most_peers += b->members[i].plan->group ? b->members[i].plan->group->size : 0;
    }
    dt_exchange *exchange;
    DT_TRY(dt_signing_begin(&b->signature, (int)dt_min(most_peers, dt_world.size), &exchange));
    for (int i = 0; i < b->count; i++) {
        if (b->members[i].plan->step_count == 2) {
            greet_group(b->members[i].plan->group, exchange);
        } else {
            add_peers(b->transfers[i].steps, exchange);
        }
    }
    DT_TRY(dt_signing_end(exchange));
    return writes_exposed ? dt_signing_confirm() : DT_OK; /* see dt_confirm_exposed_writes */
}

/* What ranks do on the host before they enqueue anything. */
static dt_status meet(const device_bucket *b, bool agreed) {
    DT_TRY(agreed ? DT_OK : sign(b));
    for (int i = 0; i < b->count; i++) {
        dt_count_transfer(b->members[i].plan, i == b->count - 1);
    }
    for (device_transfer *t = b->transfers; t < b->transfers + b->count; t++) {
        for (device_step *s = t->steps; s < t->steps + t->step_count; s++) {
            const dt_mesh *group = s->step->collective.group;
            DT_TRY(group ? dt_communicator_for(s->device->backend, group, &b->signature, &s->among)
                         : DT_OK);
        }
    }
    return DT_OK;
}

/* NULL if the member has no such step, or its step calls the backend for nothing. */
static const device_step *calling_step(const device_bucket *b, int member, int number) {
    const device_transfer *t = &b->transfers[member];
    const device_step *s = number < t->step_count ? &t->steps[number] : NULL;
    return s && (s->kind != DT_SEND_RECEIVE || dt_step_communicates(s->step)) ? s : NULL;
}

/* Makes one group of the calls from member *next on, as far as they have one communicator. */
static dt_status call_group(const device_bucket *b, int number, int *next) {
    const device_step *first = calling_step(b, *next, number);
    const dt_collective_backend *backend = first->device->backend;
    DT_TRY(backend->open_group());
    dt_status status = DT_OK;
    for (; status == DT_OK && *next < b->count; ++*next) {
        const device_step *s = calling_step(b, *next, number);
        if (s && s->among != first->among) {
            break;
        }
        if (s) {
            status = s->kind == DT_SEND_RECEIVE ? post_pairs(s) : call_collective(s);
        }
    }
    return backend->close_group(first->among, status);
}

/* The first steps of all members, or the second steps of those that have two. */
static dt_status run_steps(const device_bucket *b, int number) {
    for (const device_transfer *t = b->transfers; t < b->transfers + b->count; t++) {
        const device_step *s = &t->steps[number];
        if (number < t->step_count) {
            DT_TRY(s->kind == DT_SEND_RECEIVE ? pack_pairs(s) : pack_collective(s));
        }
    }
    for (int next = 0; next < b->count;) {
        if (calling_step(b, next, number)) {
            DT_TRY(call_group(b, number, &next));
        } else {
            next++;
        }
    }
    for (const device_transfer *t = b->transfers; t < b->transfers + b->count; t++) {
        const device_step *s = &t->steps[number];
        if (number < t->step_count) {
            DT_TRY(s->kind == DT_SEND_RECEIVE ? unpack_pairs(s) : unpack_collective(s));
        }
    }
    return DT_OK;
}

static dt_status run_both_steps(const device_bucket *b) {
    DT_TRY(run_steps(b, 0));
    return run_steps(b, 1);
}

static bool communicates(const device_bucket *b) {
    bool found = false;
    for (const dt_member *m = b->members; m < b->members + b->count; m++) {
        found = found || dt_step_communicates(&m->plan->steps[0]) ||
                dt_step_communicates(&m->plan->steps[m->plan->step_count - 1]);
    }
    return found;
}

/* `meets` says whether there are ranks to meet, each with a device of its own. */
static dt_status examine_groups(const device_bucket *b, bool *shared, bool *meets) {
    *shared = *meets = false;
    for (const dt_member *m = b->members; !*shared && m < b->members + b->count; m++) {
        if (m->plan->group) {
            DT_TRY(dt_ranks_share_a_device(m->from->storage->device->backend, m->plan->group,
                                           &b->signature, shared));
            *meets = !*shared;
        }
    }
    return DT_OK;
}

dt_status dt_backend_is_blocked(const dt_member *members, int count, bool *blocked) {
    device_bucket b = {.members = members, .count = count};
    b.signature = dt_transfer_signature(members, count, &b.text);
    for (int i = 0; i < count; i++) {
        DT_TRY(dt_plan_find_collectives(members[i].plan));
    }
    bool meets;
    DT_TRY(examine_groups(&b, blocked, &meets));
    *blocked = *blocked && communicates(&b);
    return DT_OK;
}

static void destroy_transfers(const device_bucket *b) {
    for (int i = 0; i < b->count; i++) {
        destroy_transfer(&b->transfers[i]);
    }
}

static dt_status run_bucket(const device_bucket *b, bool agreed, dt_batch *batch) {
    bool shared;
    bool meets;
    DT_TRY(examine_groups(b, &shared, &meets));
    for (int i = 0; i < b->count; i++) {
        DT_TRY(prepare_transfer(&b->transfers[i], &b->members[i]));
    }
    DT_TRY(meets ? meet(b, agreed) : DT_OK);
    if (!communicates(b)) {
        return run_both_steps(b);
    }
    const dt_collective_backend *backend = b->members->to->storage->device->backend;
    DT_TRY(backend->begin(b->signature.text));
    dt_status status = run_both_steps(b);
    destroy_transfers(b); /* inside the batch, so that their memory is not reused too soon */
    return backend->end(status, batch);
}

dt_status dt_backend_start(const dt_member *members, int count, bool agreed, dt_batch *batch) {
    device_bucket b = {members, calloc((size_t)count, sizeof(device_transfer)), .count = count};
    if (!b.transfers) {
        return dt_no_memory();
    }
    b.signature = dt_transfer_signature(members, count, &b.text);
    *batch = 0;
    dt_status status = run_bucket(&b, agreed, batch);
    destroy_transfers(&b);
    free(b.transfers);
    return status;
}
