/* Running plans on a device's fabric. The host only compares signatures and enqueues: packing,
 * communicating and unpacking all run on the communication stream. */
#include <stdlib.h>

#include "comm/communicators.h"
#include "tensor/carriers.h"
#include "tensor/region.h"
#include "tensor/transfer.h"

/* Dense memory for the fabric: a stretch of a tensor if there is one, or else scratch. */
typedef struct buffer {
    char *data;
    size_t scratch_bytes;
} buffer;

/* One step of a plan, or the whole of an all-reduce. */
typedef struct leg {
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
} leg;

typedef enum side {
    INPUT,
    OUTPUT
} side;

static size_t region_bytes(const leg *l, const dt_region *region) {
    return (size_t)region->numel * l->element_bytes;
}

static int position_of(const leg *l, int32_t rank) {
    return l->step->collective.group->positions[rank];
}

static dt_status take_scratch(const leg *l, size_t bytes, buffer *result) {
    DT_TRY(l->device->allocate(bytes, (void **)&result->data));
    result->scratch_bytes = bytes;
    return DT_OK;
}

static dt_status pack(const leg *l, const dt_region *region, char *data) {
    return dt_region_pack(region, l->from, &(dt_cursor){0}, region_bytes(l, region), data);
}

/* ---- Sends and receives ---- */

static int remote_terms(const dt_step *step, const dt_receive *receive) {
    return step->terms - (receive->own.numel > 0);
}

/* Terms start at multiples of 256 bytes, so that kernels can use their widest loads. */
static size_t term_bytes(const leg *l, const dt_receive *receive) {
    return (region_bytes(l, &receive->region) + 255) / 256 * 256;
}

static dt_status prepare_pairs(leg *l) {
    const dt_step *step = l->step;
    buffer *next = l->buffers;
    for (const dt_send *send = step->sends; send < step->sends + step->send_count; send++, next++) {
        next->data = dt_region_address(&send->region, l->from);
        if (!next->data) {
            DT_TRY(take_scratch(l, region_bytes(l, &send->region), next));
        }
    }
    for (int i = 0; i < step->receive_count; i++, next++) {
        const dt_receive *receive = &step->receives[i];
        size_t remote = (size_t)remote_terms(step, receive);
        next->data = step->terms == 1 && remote ? dt_region_address(&receive->region, l->to) : NULL;
        if (remote && !next->data) {
            DT_TRY(take_scratch(l, remote * term_bytes(l, receive), next));
        }
    }
    return DT_OK;
}

/* Points `chunks` at where each term of a receive arrives, with NULL for this rank's own. */
static void find_terms(const leg *l, int index) {
    const dt_receive *receive = &l->step->receives[index];
    const char *next = l->buffers[l->step->send_count + index].data;
    for (int term = 0; term < l->step->terms; term++) {
        l->chunks[term] = NULL;
        if (receive->ranks[term] != dt_world.rank) {
            l->chunks[term] = next;
            next += term_bytes(l, receive);
        }
    }
}

static dt_status post_pairs(const leg *l) {
    const dt_step *step = l->step;
    const dt_fabric *fabric = l->device->fabric;
    for (int i = 0; i < step->send_count; i++) {
        DT_TRY(fabric->send(l->among, position_of(l, step->sends[i].rank), l->buffers[i].data,
                            region_bytes(l, &step->sends[i].region)));
    }
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        find_terms(l, i);
        for (int term = 0; term < step->terms; term++) {
            if (l->chunks[term]) {
                DT_TRY(fabric->receive(l->among, position_of(l, receive->ranks[term]),
                                       (void *)l->chunks[term], region_bytes(l, &receive->region)));
            }
        }
    }
    return DT_OK;
}

static dt_status run_pairs(const leg *l) {
    const dt_step *step = l->step;
    const dt_fabric *fabric = l->device->fabric;
    DT_TRY(dt_step_pad(step, l->to));
    for (int i = 0; i < step->send_count; i++) {
        if (l->buffers[i].scratch_bytes) {
            DT_TRY(pack(l, &step->sends[i].region, l->buffers[i].data));
        }
    }
    if (dt_step_communicates(step)) {
        DT_TRY(fabric->open_group());
        DT_TRY(fabric->close_group(l->among, post_pairs(l)));
    }
    for (int i = 0; i < step->receive_count; i++) {
        const dt_receive *receive = &step->receives[i];
        const buffer *arrived = &l->buffers[step->send_count + i];
        if (arrived->scratch_bytes || !arrived->data) {
            find_terms(l, i);
            DT_TRY(dt_step_unpack(step, receive, l->from, l->to, &(dt_cursor){0},
                                  region_bytes(l, &receive->region), l->chunks, l->terms));
        }
    }
    return DT_OK;
}

/* ---- Collectives. Each side is a row of equal parts, and each part is a region. ---- */

static int part_count(const leg *l, side which) {
    const dt_collective *collective = &l->step->collective;
    if (which == OUTPUT) {
        return l->step->receive_count;
    }
    return l->kind == DT_BROADCAST        ? collective->root == collective->group->home
           : l->kind == DT_REDUCE_SCATTER ? collective->group->size
                                          : 1;
}

/* A part's region, and its offset in the row. A long row is in the order of the group. */
static const dt_region *part(const leg *l, side which, int index, size_t *offset) {
    const dt_step *step = l->step;
    const dt_region *region = &step->receives[0].own;
    int32_t rank = dt_world.rank;
    if (which == OUTPUT) {
        region = &step->receives[index].region;
        rank = step->receives[index].ranks[0];
    } else if (index < step->send_count) {
        region = &step->sends[index].region;
        rank = step->sends[index].rank;
    }
    *offset = part_count(l, which) > 1 ? (size_t)position_of(l, rank) * region_bytes(l, region) : 0;
    return region;
}

static dt_status prepare_side(leg *l, side which) {
    int count = part_count(l, which);
    uintptr_t start = 0;
    for (int i = 0; i < count; i++) {
        size_t offset;
        const dt_region *region = part(l, which, i, &offset);
        char *address = dt_region_address(region, which == INPUT ? l->from : l->to);
        if (!address || (i > 0 && (uintptr_t)address - offset != start)) {
            return take_scratch(l, (size_t)count * region_bytes(l, region), &l->buffers[which]);
        }
        start = (uintptr_t)address - offset;
        l->buffers[which].data = offset == 0 ? address : l->buffers[which].data;
    }
    return DT_OK;
}

static dt_status call_collective(const leg *l, char *out, char *in) {
    const dt_step *step = l->step;
    const dt_fabric *fabric = l->device->fabric;
    size_t count = (size_t)step->collective.count;
    switch (l->kind) {
    case DT_BROADCAST: /* only the root has an input, and it may have no use for an output */
        return fabric->broadcast(l->among, step->collective.root, out ? out : in, in ? in : out,
                                 count * l->element_bytes);
    case DT_ALL_GATHER:
        return fabric->all_gather(l->among, out, in, count * l->element_bytes);
    case DT_REDUCE_SCATTER:
        return fabric->reduce_scatter(l->among, step->reduction, step->to->dtype, out, in, count);
    default:
        return fabric->all_reduce(l->among, step->reduction, step->to->dtype, out, in, count);
    }
}

static dt_status run_collective(const leg *l) {
    const buffer *in = &l->buffers[INPUT];
    const buffer *out = &l->buffers[OUTPUT];
    size_t offset;
    for (int i = 0; in->scratch_bytes && i < part_count(l, INPUT); i++) {
        const dt_region *region = part(l, INPUT, i, &offset);
        DT_TRY(pack(l, region, in->data + offset));
    }
    DT_TRY(call_collective(l, out->data, in->data));
    for (int i = 0; out->scratch_bytes && i < part_count(l, OUTPUT); i++) {
        const dt_region *region = part(l, OUTPUT, i, &offset);
        DT_TRY(dt_region_unpack(region, l->to, out->data + offset));
    }
    return DT_OK;
}

/* ---- Legs ---- */

/* The fabric sums in an order of its own, which may differ from group to group. That would part
 * replicas, unless there are only two terms or the type does not round. */
static dt_collective_kind usable_kind(const dt_fabric *fabric, const dt_step *step) {
    const dt_collective *collective = &step->collective;
    dt_dtype dtype = step->to->dtype;
    bool parts_replicas =
        collective->repeated && step->terms > 2 && dt_dtype_kind(dtype) >= DT_KIND_FLOAT;
    bool usable =
        step->terms == 1 || (fabric->can_reduce(step->reduction, dtype) && !parts_replicas);
    return usable ? collective->kind : DT_SEND_RECEIVE;
}

static int buffer_count(const leg *l) {
    return l->kind == DT_SEND_RECEIVE ? l->step->send_count + l->step->receive_count : 2;
}

/* Destroy the leg afterwards, whether or not this succeeds. */
static dt_status prepare(leg *l, const dt_step *step, const dt_tensor *from, const dt_tensor *to) {
    const dt_device *device = to->storage->device;
    *l = (leg){.step = step,
               .from = from,
               .to = to,
               .device = device,
               .kind = usable_kind(device->fabric, step),
               .element_bytes = (size_t)dt_dtype_size(step->to->dtype)};
    l->buffers = calloc(1, (size_t)buffer_count(l) * sizeof(buffer) +
                               (size_t)step->terms * (sizeof(void *) + sizeof(dt_array)));
    if (!l->buffers) {
        return dt_no_memory();
    }
    l->chunks = (const void **)(l->buffers + buffer_count(l));
    l->terms = (dt_array *)(l->chunks + step->terms);
    if (l->kind == DT_SEND_RECEIVE) {
        return prepare_pairs(l);
    }
    DT_TRY(prepare_side(l, INPUT));
    return prepare_side(l, OUTPUT);
}

typedef struct journey {
    leg legs[2];
    int leg_count;
    dt_tensor *middle;
} journey;

/* Does everything that can run out of memory, before any rank is told anything. */
static dt_status prepare_journey(journey *j, const dt_plan *plan, const dt_tensor *from,
                                 const dt_tensor *to) {
    const dt_step *shortcut = plan->all_reduce;
    if (shortcut && usable_kind(to->storage->device->fabric, shortcut) == DT_ALL_REDUCE) {
        return prepare(&j->legs[j->leg_count++], shortcut, from, to);
    }
    if (plan->step_count == 2) {
        DT_TRY(dt_tensor_new(plan->steps[0].to, &j->middle));
        DT_TRY(prepare(&j->legs[j->leg_count++], &plan->steps[0], from, j->middle));
        from = j->middle;
    }
    return prepare(&j->legs[j->leg_count++], &plan->steps[plan->step_count - 1], from, to);
}

static void destroy_journey(journey *j) {
    for (leg *l = j->legs; l < j->legs + j->leg_count; l++) {
        for (int i = 0; l->buffers && i < buffer_count(l); i++) {
            if (l->buffers[i].scratch_bytes) {
                l->device->release(l->buffers[i].data, l->buffers[i].scratch_bytes);
            }
        }
        free(l->buffers);
    }
    dt_tensor_release(j->middle);
    *j = (journey){0};
}

/* A collective involves its whole group, and anything else only the ranks that swap data. */
static void add_peers(const leg *l, dt_exchange *exchange) {
    const dt_step *step = l->step;
    const dt_mesh *group = step->collective.group;
    for (int position = 0; l->kind != DT_SEND_RECEIVE && position < group->size; position++) {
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

static dt_status compare_signatures(const journey *j, int most_peers,
                                    const dt_signature *signature) {
    dt_exchange exchange;
    DT_TRY(dt_exchange_init(&exchange, most_peers));
    exchange.signature = *signature;
    for (const leg *l = j->legs; l < j->legs + j->leg_count; l++) {
        add_peers(l, &exchange);
    }
    dt_exchange_post(&exchange);
    dt_status status = dt_exchange_wait(&exchange);
    dt_exchange_destroy(&exchange);
    return status;
}

/* What ranks do on the host before they enqueue anything. */
static dt_status meet(journey *j, const dt_plan *plan, const dt_tensor *from) {
    dt_signature signature = dt_transfer_signature(plan, from);
    if (!dt_transfers_agreed) {
        DT_TRY(compare_signatures(j, plan->group->size, &signature));
    }
    dt_count_transfer(plan);
    for (leg *l = j->legs; l < j->legs + j->leg_count; l++) {
        const dt_mesh *group = l->step->collective.group;
        if (group) {
            DT_TRY(dt_communicator_for(l->device->fabric, group, &signature, &l->among));
        }
    }
    return DT_OK;
}

static dt_status run_legs(const journey *j) {
    for (const leg *l = j->legs; l < j->legs + j->leg_count; l++) {
        DT_TRY(l->kind == DT_SEND_RECEIVE ? run_pairs(l) : run_collective(l));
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
    return plan->group ? dt_ranks_share_a_device(from->storage->device->fabric, plan->group,
                                                 &signature, shared)
                       : DT_OK;
}

dt_status dt_fabric_is_blocked(dt_plan *plan, const dt_tensor *from, bool *blocked) {
    DT_TRY(dt_plan_find_collectives(plan));
    DT_TRY(share_a_device(plan, from, blocked));
    *blocked = *blocked && communicates(plan);
    return DT_OK;
}

static dt_status travel(journey *j, const dt_plan *plan, const dt_tensor *from, const dt_tensor *to,
                        dt_batch *batch) {
    bool shared;
    DT_TRY(share_a_device(plan, from, &shared));
    DT_TRY(prepare_journey(j, plan, from, to));
    if (plan->group && !shared) {
        DT_TRY(meet(j, plan, from));
    }
    if (!communicates(plan)) {
        return run_legs(j);
    }
    const dt_fabric *fabric = to->storage->device->fabric;
    DT_TRY(fabric->begin(plan->text.chars));
    dt_status status = run_legs(j);
    destroy_journey(j); /* inside the batch, so that its memory is not reused too soon */
    return fabric->end(status, batch);
}

dt_status dt_fabric_start(dt_plan *plan, const dt_tensor *from, const dt_tensor *to,
                          dt_batch *batch) {
    journey j = {0};
    *batch = 0;
    dt_status status = travel(&j, plan, from, to, batch);
    destroy_journey(&j);
    return status;
}
