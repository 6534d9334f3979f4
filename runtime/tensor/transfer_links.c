/* Running plans on links. Data is packed straight into a link's frames, and unpacked or reduced
 * straight out of them, so a step needs no memory besides its result. */
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "tensor/region.h"
#include "tensor/transfer_paths.h"

typedef struct stage {
    const dt_step *step;
    dt_tensor *from;
    dt_tensor *to;
    dt_cursor *cursors; /* of the sends, then of the receives */
    dt_array *terms;
    dt_exchange exchange;
} stage;

/* One allocation, which the stages' cursors and terms follow. */
struct dt_link_transfer {
    dt_plan *plan;
    int stage_count; /* made so far */
    stage stages[2];
};

static dt_status pack(void *context, int index, size_t offset, size_t bytes, void *chunk) {
    (void)offset;
    stage *s = context;
    return dt_region_pack(&s->step->sends[index].region, s->from, &s->cursors[index], bytes, chunk);
}

static dt_status unpack(void *context, int index, size_t offset, size_t bytes,
                        const void *const *chunks) {
    (void)offset;
    stage *s = context;
    const dt_step *step = s->step;
    return dt_step_unpack(step, &step->receives[index], s->from, s->to,
                          &s->cursors[step->send_count + index], bytes, chunks, s->terms);
}

static dt_status describe_stage(stage *s, const dt_signature *signature) {
    const dt_step *step = s->step;
    size_t size = (size_t)dt_dtype_size(step->to->dtype);
    dt_exchange *exchange = &s->exchange;
    DT_TRY(dt_exchange_init(exchange, step->send_count + step->receive_count * step->terms));
    exchange->signature = *signature;
    exchange->fill = pack;
    exchange->drain = unpack;
    exchange->context = s;
    for (int i = 0; i < step->send_count; i++) {
        dt_exchange_send(exchange, i, step->sends[i].rank,
                         (size_t)step->sends[i].region.numel * size);
    }
    for (int i = 0; i < step->receive_count; i++) {
        dt_exchange_receive(exchange, i, step->receives[i].ranks, step->terms,
                            (size_t)step->receives[i].region.numel * size);
    }
    return dt_step_pad(step, s->to);
}

void dt_links_destroy(dt_link_transfer *transfer) {
    for (stage *s = transfer->stages; s < transfer->stages + transfer->stage_count; s++) {
        dt_exchange_destroy(&s->exchange);
        dt_tensor_release(s->from);
        dt_tensor_release(s->to);
    }
    transfer->plan->references--;
    free(transfer);
}

static size_t cursor_bytes(const dt_step *step) {
    return (size_t)(step->send_count + step->receive_count) * sizeof(dt_cursor);
}

static dt_status add_stages(dt_link_transfer *t, dt_tensor *from, dt_tensor *middle,
                            dt_tensor *to) {
    const dt_plan *plan = t->plan;
    dt_signature signature = dt_transfer_signature(plan, from);
    char *room = (char *)(t + 1);
    for (int i = 0; i < plan->step_count; i++) {
        stage *s = &t->stages[t->stage_count++];
        s->step = &plan->steps[i];
        s->from = dt_tensor_retain(middle && i == 1 ? middle : from);
        s->to = dt_tensor_retain(middle && i == 0 ? middle : to);
        s->cursors = memset(room, 0, cursor_bytes(s->step));
        s->terms = (dt_array *)(room + cursor_bytes(s->step));
        room = (char *)(s->terms + s->step->terms);
        signature.digest = dt_mix(plan->entry.hash, (uint64_t)i);
        DT_TRY(describe_stage(s, &signature));
        s->exchange.after = i > 0 ? &t->stages[i - 1].exchange : NULL;
    }
    return DT_OK;
}

/* Does everything that can run out of memory, before any rank is told anything. */
static dt_status prepare(dt_plan *plan, dt_tensor *from, dt_tensor *to, dt_link_transfer **result) {
    size_t bytes = sizeof(dt_link_transfer);
    for (const dt_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        bytes += cursor_bytes(step) + (size_t)step->terms * sizeof(dt_array);
    }
    dt_tensor *middle = NULL;
    if (plan->step_count == 2) {
        DT_TRY(dt_tensor_new(plan->steps[0].to, &middle));
    }
    dt_link_transfer *t = malloc(bytes);
    dt_status status = t ? DT_OK : dt_no_memory();
    if (t) {
        t->plan = plan;
        t->stage_count = 0;
        plan->references++;
        status = add_stages(t, from, middle, to);
        if (status == DT_OK) {
            *result = t;
        } else {
            dt_links_destroy(t);
        }
    }
    dt_tensor_release(middle);
    return status;
}

dt_status dt_links_start(dt_plan *plan, dt_tensor *from, dt_tensor *to, dt_link_transfer **result) {
    DT_TRY(prepare(plan, from, to, result));
    for (int i = 0; i < plan->step_count; i++) {
        dt_exchange_post(&(*result)->stages[i].exchange);
    }
    dt_count_transfer(plan);
    return DT_OK;
}

const dt_exchange *dt_links_last_exchange(const dt_link_transfer *transfer) {
    return &transfer->stages[transfer->stage_count - 1].exchange;
}
