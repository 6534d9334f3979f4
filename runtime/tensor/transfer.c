/* Running plans. Data is packed straight into a link's frames, and unpacked or reduced straight out
 * of them, so a step needs no memory besides its result. */
#include "tensor/transfer.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "comm/exchange.h"
#include "tensor/coherence.h"
#include "tensor/region.h"

dt_traffic dt_tensor_traffic;

typedef struct stage {
    const dt_step *step;
    dt_tensor *from;
    dt_tensor *to;
    dt_cursor *cursors; /* of the sends, then of the receives */
    dt_array *terms;
    dt_exchange exchange;
} stage;

/* One allocation, which the stages' cursors and terms follow. */
typedef struct transfer {
    struct transfer *next;
    dt_plan *plan;
    int stage_count; /* made so far */
    stage stages[2];
} transfer;

/* Those that nobody waited for. One that failed stays, so that its result can never be read. */
static transfer *in_flight;

static dt_status pack(void *context, int index, size_t offset, size_t bytes, void *chunk) {
    (void)offset;
    stage *s = context;
    const dt_region *region = &s->step->sends[index].region;
    int size = dt_dtype_size(s->from->spec->dtype);
    for (size_t done = 0; done < bytes;) {
        dt_block block;
        dt_array source;
        dt_array packed;
        dt_region_next(region, (int)s->from->spec->ndim, &s->cursors[index],
                       (int64_t)(bytes - done) / size, &block);
        dt_block_in_tensor(&block, region, s->from, &source);
        dt_block_in_buffer(&source, (char *)chunk + done, &packed);
        DT_TRY(s->from->storage->device->copy(&packed, &source));
        done += (size_t)(block.numel * size);
    }
    return DT_OK;
}

static dt_status unpack(void *context, int index, size_t offset, size_t bytes,
                        const void *const *chunks) {
    (void)offset;
    stage *s = context;
    const dt_step *step = s->step;
    const dt_receive *receive = &step->receives[index];
    const dt_device *device = s->to->storage->device;
    int size = dt_dtype_size(s->to->spec->dtype);
    for (size_t done = 0; done < bytes;) {
        dt_block block;
        dt_array out;
        dt_region_next(&receive->region, (int)s->to->spec->ndim,
                       &s->cursors[step->send_count + index], (int64_t)(bytes - done) / size,
                       &block);
        dt_block_in_tensor(&block, &receive->region, s->to, &out);
        for (int i = 0; i < step->terms; i++) {
            if (chunks[i]) {
                dt_block_in_buffer(&out, (const char *)chunks[i] + done, &s->terms[i]);
            } else {
                dt_block_in_tensor(&block, &receive->own, s->from, &s->terms[i]);
            }
        }
        DT_TRY(step->terms == 1
                   ? device->copy(&out, s->terms)
                   : device->combine(step->reduction, step->divisor, &out, s->terms, step->terms));
        done += (size_t)(block.numel * size);
    }
    return DT_OK;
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
    if (!step->padded) {
        return DT_OK;
    }
    dt_array all;
    dt_tensor_array(s->to, &all);
    return s->to->storage->device->fill(
        &all, dt_scalar_pack(dt_identity(step->padding, all.dtype), all.dtype));
}

static void destroy(transfer *t) {
    for (stage *s = t->stages; s < t->stages + t->stage_count; s++) {
        dt_exchange_destroy(&s->exchange);
        s->from->storage->transfers--;
        s->to->storage->transfers--;
        dt_tensor_release(s->from);
        dt_tensor_release(s->to);
    }
    t->plan->references--;
    free(t);
}

static size_t cursor_bytes(const dt_step *step) {
    return (size_t)(step->send_count + step->receive_count) * sizeof(dt_cursor);
}

static dt_status add_stages(transfer *t, dt_tensor *from, dt_tensor *middle, dt_tensor *to) {
    const dt_plan *plan = t->plan;
    /* A rank outside the source's mesh may have skipped the calls that its identity comes from. */
    dt_signature signature = {0, from->spec->mesh->home < 0 ? 0 : from->identity, plan->text.chars};
    char *room = (char *)(t + 1);
    for (int i = 0; i < plan->step_count; i++) {
        stage *s = &t->stages[t->stage_count++];
        s->step = &plan->steps[i];
        s->from = dt_tensor_retain(middle && i == 1 ? middle : from);
        s->to = dt_tensor_retain(middle && i == 0 ? middle : to);
        s->from->storage->transfers++;
        s->to->storage->transfers++;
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
static dt_status prepare(dt_plan *plan, dt_tensor *from, dt_tensor *to, transfer **result) {
    size_t bytes = sizeof(transfer);
    for (const dt_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        bytes += cursor_bytes(step) + (size_t)step->terms * sizeof(dt_array);
    }
    dt_tensor *middle = NULL;
    if (plan->step_count == 2) {
        DT_TRY(dt_tensor_new(plan->steps[0].to, &middle));
    }
    transfer *t = malloc(bytes);
    dt_status status = t ? DT_OK : dt_no_memory();
    if (t) {
        t->next = NULL;
        t->plan = plan;
        t->stage_count = 0;
        plan->references++;
        status = add_stages(t, from, middle, to);
        if (status == DT_OK) {
            *result = t;
        } else {
            destroy(t);
        }
    }
    dt_tensor_release(middle);
    return status;
}

static void post(transfer *t) {
    int64_t bytes = 0;
    for (stage *s = t->stages; s < t->stages + t->stage_count; s++) {
        dt_exchange_post(&s->exchange);
        dt_tensor_traffic.bytes_sent += s->step->bytes_sent;
        dt_tensor_traffic.bytes_received += s->step->bytes_received;
        bytes += s->step->bytes_sent + s->step->bytes_received;
    }
    dt_tensor_traffic.collectives += bytes > 0;
    dt_effects += bytes > 0;
}

static const stage *last_stage(const transfer *t) {
    return &t->stages[t->stage_count - 1];
}

dt_status dt_copy_piece(const dt_tensor *from, const dt_tensor *to) {
    dt_array source;
    dt_array out;
    dt_tensor_array(from, &source);
    dt_tensor_array(to, &out);
    return dt_tensor_piece(to)->numel ? to->storage->device->copy(&out, &source) : DT_OK;
}

dt_status dt_transfer(dt_tensor *from, dt_tensor *to, bool wait) {
    if (from->spec == to->spec) {
        return dt_copy_piece(from, to);
    }
    dt_plan *plan;
    transfer *t;
    DT_TRY(dt_plan_for(from->spec, to->spec, dt_world.rank, &plan));
    DT_TRY(prepare(plan, from, to, &t));
    post(t);
    if (!wait) {
        t->next = in_flight;
        in_flight = t;
        dt_transfers_poll();
        return DT_OK;
    }
    dt_status status = dt_exchange_wait(&last_stage(t)->exchange);
    destroy(t);
    return status;
}

static void destroy_finished(void) {
    for (transfer **link = &in_flight; *link;) {
        transfer *t = *link;
        if (last_stage(t)->exchange.unfinished) {
            link = &t->next;
        } else {
            *link = t->next;
            destroy(t);
        }
    }
}

dt_status dt_transfers_finish(const dt_storage *storage, bool readers) {
    if (!storage->transfers) {
        return DT_OK;
    }
    for (const transfer *t = in_flight; t; t = t->next) {
        if (last_stage(t)->to->storage == storage ||
            (readers && t->stages[0].from->storage == storage)) {
            DT_TRY(dt_exchange_wait(&last_stage(t)->exchange));
        }
    }
    destroy_finished();
    return DT_OK;
}

dt_status dt_transfers_finish_all(void) {
    while (in_flight) {
        DT_TRY(dt_transfers_finish(last_stage(in_flight)->to->storage, false));
    }
    return DT_OK;
}

void dt_transfers_poll(void) {
    if (in_flight) {
        dt_exchanges_poll();
        destroy_finished();
    }
}

dt_status dt_tensor_move(dt_tensor *tensor, const dt_spec *spec, bool wait, dt_tensor **result) {
    DT_TRY(dt_tensor_read(tensor));
    dt_tensor *moved;
    DT_TRY(dt_tensor_new(spec, &moved));
    dt_status status = dt_transfer(tensor, moved, wait);
    if (spec->mesh == tensor->spec->mesh) {
        moved->identity = tensor->identity;
    } else if (status == DT_OK) {
        dt_tensor_name(moved);
    }
    return dt_tensor_yield(status, moved, result);
}

dt_status dt_tensor_as(dt_tensor *tensor, const dt_spec *spec, dt_tensor **result) {
    if (tensor->spec != spec) {
        return dt_tensor_move(tensor, spec, true, result);
    }
    DT_TRY(dt_tensor_read(tensor));
    *result = dt_tensor_retain(tensor);
    return DT_OK;
}
