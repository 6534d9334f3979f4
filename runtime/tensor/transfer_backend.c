/* Running plans on a device's collective backend. The host only compares signatures and enqueues:
 * packing, communicating and unpacking all run on the communication stream. */
#include <stdlib.h>

#include "comm/communicators.h"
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

static dt_status run_pairs(const device_step *s) {
    const dt_step *step = s->step;
    const dt_collective_backend *backend = s->device->backend;
    DT_TRY(dt_step_pad(step, s->to));
    for (int i = 0; i < step->send_count; i++) {
        if (s->buffers[i].scratch_bytes) {
            DT_TRY(pack(s, &step->sends[i].region, s->buffers[i].data));
        }
    }
    if (dt_step_communicates(step)) {
        DT_TRY(backend->open_group());
        DT_TRY(backend->close_group(s->among, post_pairs(s)));
    }
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        const buffer *arrived = &s->buffers[step->send_count + i];
        if (arrived->scratch_bytes || !arrived->data) {
            find_terms(s, i);
            DT_TRY(dt_step_unpack(step, receive, s->from, s->to, &(dt_cursor){0},
                                  region_bytes(s, &receive->region), s->chunks, s->terms));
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

static dt_status call_collective(const device_step *s, char *out, char *in) {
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

static dt_status run_collective(const device_step *s) {
    const buffer *in = &s->buffers[INPUT];
    const buffer *out = &s->buffers[OUTPUT];
    size_t offset;
    for (int i = 0; in->scratch_bytes && i < part_count(s, INPUT); i++) {
        const dt_region *region = part(s, INPUT, i, &offset);
        DT_TRY(pack(s, region, in->data + offset));
    }
    DT_TRY(call_collective(s, out->data, in->data));
    for (int i = 0; out->scratch_bytes && i < part_count(s, OUTPUT); i++) {
        const dt_region *region = part(s, OUTPUT, i, &offset);
        DT_TRY(dt_region_unpack(region, s->to, out->data + offset));
    }
    return DT_OK;
}

/* ---- Steps ---- */

/* The backend sums in an order of its own, which may differ from group to group. That would part
 * replicas, unless there are only two terms or the type does not round. */
static dt_collective_kind usable_kind(const dt_collective_backend *backend, const dt_step *step) {
    const dt_collective *collective = &step->collective;
    dt_dtype dtype = step->to->dtype;
    bool parts_replicas =
        collective->repeated && step->terms > 2 && dt_dtype_kind(dtype) >= DT_KIND_FLOAT;
    bool usable =
        step->terms == 1 || (backend->can_reduce(step->reduction, dtype) && !parts_replicas);
    return usable ? collective->kind : DT_SEND_RECEIVE;
}

static int buffer_count(const device_step *s) {
    return s->kind == DT_SEND_RECEIVE ? s->step->send_count + s->step->receive_count : 2;
}

/* Destroy the step afterwards, whether or not this succeeds. */
static dt_status prepare(device_step *s, const dt_step *step, const dt_tensor *from,
                         const dt_tensor *to) {
    const dt_device *device = to->storage->device;
    *s = (device_step){.step = step,
                       .from = from,
                       .to = to,
                       .device = device,
                       .kind = usable_kind(device->backend, step),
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

typedef struct device_transfer {
    device_step steps[2];
    int step_count;
    dt_tensor *middle;
    bool agreed; /* as in dt_work */
} device_transfer;

/* Does everything that can run out of memory, before any rank is told anything. */
static dt_status prepare_transfer(device_transfer *t, const dt_plan *plan, const dt_tensor *from,
                                  const dt_tensor *to) {
    const dt_step *shortcut = plan->all_reduce;
    if (shortcut && usable_kind(to->storage->device->backend, shortcut) == DT_ALL_REDUCE) {
        return prepare(&t->steps[t->step_count++], shortcut, from, to);
    }
    if (plan->step_count == 2) {
        DT_TRY(dt_tensor_new(plan->steps[0].to, &t->middle));
        DT_TRY(prepare(&t->steps[t->step_count++], &plan->steps[0], from, t->middle));
        from = t->middle;
    }
    return prepare(&t->steps[t->step_count++], &plan->steps[plan->step_count - 1], from, to);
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

/* A collective involves its whole group, and anything else only the ranks that swap data. */
static void add_peers(const device_step *s, dt_exchange *exchange) {
    const dt_step *step = s->step;
    const dt_mesh *group = step->collective.group;
    for (int position = 0; s->kind != DT_SEND_RECEIVE && position < group->size; position++) {
        dt_exchange_greet(exchange, group->ranks[position]);
    }
    for (int i = 0; i < step->send_count; i++) {
        dt_exchange_greet(exchange, step->sends[i].rank);
    }
    for (int i = 0; i < step->receive_count; i++) {
        for (int term = 0; term < step->terms; term++) {
            dt_exchange_greet(exchange, step->receives[i].ranks[term]);
        }
    }
}

static dt_status compare_signatures(const device_transfer *t, int most_peers,
                                    const dt_signature *signature) {
    dt_exchange exchange;
    DT_TRY(dt_exchange_init(&exchange, most_peers));
    exchange.signature = *signature;
    for (const device_step *s = t->steps; s < t->steps + t->step_count; s++) {
        add_peers(s, &exchange);
    }
    dt_exchange_post(&exchange);
    dt_status status = dt_exchange_wait(&exchange);
    dt_exchange_destroy(&exchange);
    return status;
}

/* What ranks do on the host before they enqueue anything. */
static dt_status meet(device_transfer *t, const dt_plan *plan, const dt_tensor *from) {
    dt_signature signature = dt_transfer_signature(plan, from);
    if (!t->agreed) {
        DT_TRY(compare_signatures(t, plan->group->size, &signature));
    }
    dt_count_transfer(plan);
    for (device_step *s = t->steps; s < t->steps + t->step_count; s++) {
        const dt_mesh *group = s->step->collective.group;
        if (group) {
            DT_TRY(dt_communicator_for(s->device->backend, group, &signature, &s->among));
        }
    }
    return DT_OK;
}

static dt_status run_steps(const device_transfer *t) {
    for (const device_step *s = t->steps; s < t->steps + t->step_count; s++) {
        DT_TRY(s->kind == DT_SEND_RECEIVE ? run_pairs(s) : run_collective(s));
    }
    return DT_OK;
}

static bool communicates(const dt_plan *plan) {
    return dt_step_communicates(&plan->steps[0]) ||
           dt_step_communicates(&plan->steps[plan->step_count - 1]);
}

static dt_status share_a_device(const dt_plan *plan, const dt_tensor *from, bool *shared) {
    dt_signature signature = dt_transfer_signature(plan, from);
    *shared = false;
    return plan->group ? dt_ranks_share_a_device(from->storage->device->backend, plan->group,
                                                 &signature, shared)
                       : DT_OK;
}

dt_status dt_backend_is_blocked(dt_plan *plan, const dt_tensor *from, bool *blocked) {
    DT_TRY(dt_plan_find_collectives(plan));
    DT_TRY(share_a_device(plan, from, blocked));
    *blocked = *blocked && communicates(plan);
    return DT_OK;
}

static dt_status run_transfer(device_transfer *t, const dt_plan *plan, const dt_tensor *from,
                              const dt_tensor *to, dt_batch *batch) {
    bool shared;
    DT_TRY(share_a_device(plan, from, &shared));
    DT_TRY(prepare_transfer(t, plan, from, to));
    if (plan->group && !shared) {
        DT_TRY(meet(t, plan, from));
    }
    if (!communicates(plan)) {
        return run_steps(t);
    }
    const dt_collective_backend *backend = to->storage->device->backend;
    DT_TRY(backend->begin(plan->text.chars));
    dt_status status = run_steps(t);
    destroy_transfer(t); /* inside the batch, so that its memory is not reused too soon */
    return backend->end(status, batch);
}

dt_status dt_backend_start(dt_plan *plan, const dt_tensor *from, const dt_tensor *to, bool agreed,
                           dt_batch *batch) {
    device_transfer t = {.agreed = agreed};
    *batch = 0;
    dt_status status = run_transfer(&t, plan, from, to, batch);
    destroy_transfer(&t);
    return status;
}
