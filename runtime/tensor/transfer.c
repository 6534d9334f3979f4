/* Choosing how a value travels, and keeping track of those that are on their way. */
#include "tensor/transfer.h"

#include <stdlib.h>

#include "base/context.h"
#include "comm/exchange.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/transfer_paths.h"

dt_traffic dt_tensor_traffic;

/* A transfer that has been started. With neither links nor a batch, it is over already. */
typedef struct started_transfer {
    struct started_transfer *next;
    dt_tensor *from;
    dt_tensor *to;
    dt_link_transfer *links;
    dt_tensor *host_copy; /* takes the links' data on the CPU, if `to` is on another device */
    dt_batch batch;
    bool agreed; /* as in dt_work */
} started_transfer;

/* Those that nobody waited for, oldest first, which is nearly the order in which they arrive. One
 * that failed stays, so that its result can never be read. */
static started_transfer *in_flight;
static started_transfer **in_flight_end = &in_flight;

enum {
    MOST_POLLED = 64 /* of those that have not arrived */
};

dt_signature dt_transfer_signature(const dt_plan *plan, const dt_tensor *from) {
    /* A rank outside the source's mesh may have skipped the calls that its identity comes from. */
    uint64_t identity = from->spec->mesh->home < 0 ? 0 : dt_tensor_identity(from);
    return (dt_signature){plan->entry.hash, identity, plan->text.chars};
}

void dt_count_transfer(const dt_plan *plan) {
    int64_t bytes = 0;
    for (const dt_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        dt_tensor_traffic.bytes_sent += step->bytes_sent;
        dt_tensor_traffic.bytes_received += step->bytes_received;
        bytes += step->bytes_sent + step->bytes_received;
    }
    dt_tensor_traffic.collectives += bytes > 0;
    dt_context.effects += bytes > 0;
}

static dt_status copy_piece(const dt_work *work) {
    const dt_tensor *to = work->tensors[0];
    dt_array source;
    dt_array out;
    dt_tensor_array(work->tensors[1], &source);
    dt_tensor_array(to, &out);
    return dt_tensor_piece(to)->numel ? to->storage->device->copy(&out, &source) : DT_OK;
}

static const dt_work copying = {DT_WORK_COPY, "copy", copy_piece, .reads = 2, .writes = 1};

dt_status dt_copy_piece(const dt_tensor *from, const dt_tensor *to) {
    dt_work work = copying;
    work.tensors[0] = (dt_tensor *)to;
    work.tensors[1] = (dt_tensor *)from;
    return dt_perform(&work);
}

/* ---- Starting ---- */

/* The links carry the move between the same layouts on the CPU. */
static dt_status start_through_host(started_transfer *t) {
    const dt_spec *from;
    const dt_spec *to;
    DT_TRY(dt_spec_on(t->from->spec, DT_DEVICE_CPU, &from));
    DT_TRY(dt_spec_on(t->to->spec, DT_DEVICE_CPU, &to));
    if (from == to) {
        return dt_copy_across(t->from, t->to);
    }
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, dt_world.rank, &plan));
    if (to != t->to->spec) {
        DT_TRY(dt_tensor_new(to, &t->host_copy));
    }
    dt_tensor *out = t->host_copy ? t->host_copy : t->to;
    if (from == t->from->spec) {
        return dt_links_start(plan, t->from, out, &t->links);
    }
    dt_tensor *source;
    DT_TRY(dt_tensor_new(from, &source));
    dt_tensor_set_identity(source, dt_tensor_identity(t->from));
    dt_status status = dt_copy_across(t->from, source);
    if (status == DT_OK) {
        status = dt_links_start(plan, source, out, &t->links);
    }
    dt_tensor_release(source);
    return status;
}

static dt_status start(started_transfer *t) {
    const dt_spec *from = t->from->spec;
    const dt_spec *to = t->to->spec;
    if (from->device != to->device) {
        return start_through_host(t);
    }
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, dt_world.rank, &plan));
    if (to->device == DT_DEVICE_CPU) {
        return dt_links_start(plan, t->from, t->to, &t->links);
    }
    bool blocked;
    DT_TRY(dt_backend_is_blocked(plan, t->from, &blocked));
    return blocked ? start_through_host(t)
                   : dt_backend_start(plan, t->from, t->to, t->agreed, &t->batch);
}

/* ---- Finishing ---- */

/* Whatever is asked of the device after this sees the result. */
static dt_status wait_for(const started_transfer *t) {
    if (t->links) {
        DT_TRY(dt_exchange_wait(dt_links_last_exchange(t->links)));
        dt_observer observer =
            dt_context.observers.work; /* which has seen the transfer as a whole */
        dt_context.observers.work = NULL;
        dt_status status = t->host_copy ? dt_copy_across(t->host_copy, t->to) : DT_OK;
        dt_context.observers.work = observer;
        return status;
    }
    return t->batch ? t->to->storage->device->backend->join(t->batch) : DT_OK;
}

static bool has_arrived(const started_transfer *t) {
    return t->links ? !dt_links_last_exchange(t->links)->unfinished
                    : t->batch <= t->to->storage->device->backend->last_finished();
}

static void release_buffers(const started_transfer *t) {
    if (t->links) {
        dt_links_destroy(t->links);
    }
    dt_tensor_release(t->host_copy);
}

static void remove_transfer(started_transfer **link) {
    started_transfer *t = *link;
    *link = t->next;
    in_flight_end = *link ? in_flight_end : link;
    release_buffers(t);
    t->from->storage->transfers--;
    t->to->storage->transfers--;
    t->to->storage->incoming--;
    dt_tensor_release(t->from);
    dt_tensor_release(t->to);
    free(t);
}

static void lose(dt_storage *storage) {
    storage->transfers += !storage->lost;
    storage->lost = true;
}

void dt_storage_outdate(dt_storage *storage) {
    lose(storage);
    storage->outdated = true;
}

static dt_status start_async(dt_tensor *from, dt_tensor *to, bool agreed) {
    started_transfer *t = malloc(sizeof *t);
    if (!t) {
        return dt_no_memory();
    }
    *t = (started_transfer){
        .from = dt_tensor_retain(from), .to = dt_tensor_retain(to), .agreed = agreed};
    from->storage->transfers++;
    to->storage->transfers++;
    to->storage->incoming++;
    started_transfer **link = in_flight_end;
    *link = t;
    in_flight_end = &t->next;
    dt_status status = start(t);
    if (status != DT_OK || !(t->links || t->batch)) {
        remove_transfer(link);
    } else if (t->links) {
        dt_exchanges_poll_in_kernels();
        dt_transfers_poll();
    }
    return status;
}

static dt_status transfer(const dt_work *work) {
    dt_tensor *to = work->tensors[0];
    dt_tensor *from = work->tensors[1];
    if (!*(const bool *)work->details) {
        return start_async(from, to, work->agreed);
    }
    started_transfer t = {.from = from, .to = to, .agreed = work->agreed};
    dt_status status = start(&t);
    if (status == DT_OK) {
        status = wait_for(&t);
        if (status != DT_OK) {
            lose(to->storage);
        }
    }
    release_buffers(&t);
    return status;
}

dt_work dt_move_work(const dt_spec *from, const dt_spec *to, bool wait) {
    static const bool waiting[] = {false, true};
    return from == to ? copying
                      : (dt_work){DT_WORK_TRANSFER,
                                  "reshard",
                                  transfer,
                                  .reads = 2,
                                  .writes = 1,
                                  .details = &waiting[wait],
                                  .detail_bytes = sizeof(bool)};
}

dt_status dt_transfer(dt_tensor *from, dt_tensor *to, bool wait) {
    dt_work work = dt_move_work(from->spec, to->spec, wait);
    work.tensors[0] = to;
    work.tensors[1] = from;
    return dt_perform(&work);
}

dt_status dt_transfers_finish(const dt_storage *storage, bool readers) {
    if (storage->outdated) {
        return dt_invalid("this tensor was left behind by the first call of a captured function, "
                          "and later calls replay the ops without assigning it again; return it, "
                          "or update in place a tensor that was made before");
    }
    if (storage->lost ||
        (storage->serial < dt_tensor_memory.first_intact_serial && storage->device->backend)) {
        return dt_invalid("this tensor's values were lost when communication was cut short by an "
                          "earlier error or interrupt; make it again");
    }
    const int32_t *awaited = readers ? &storage->transfers : &storage->incoming;
    for (started_transfer **link = &in_flight; *awaited && *link;) {
        const started_transfer *t = *link;
        if (t->to->storage == storage || (readers && t->from->storage == storage)) {
            DT_TRY(wait_for(t));
            remove_transfer(link);
        } else {
            link = &(*link)->next;
        }
    }
    return DT_OK;
}

dt_status dt_transfers_finish_all(void) {
    while (in_flight) {
        DT_TRY(wait_for(in_flight));
        remove_transfer(&in_flight);
    }
    return DT_OK;
}

void dt_transfers_drop(bool backend_intact) {
    while (in_flight) {
        if (!has_arrived(in_flight) || wait_for(in_flight) != DT_OK) {
            lose(in_flight->to->storage);
        }
        remove_transfer(&in_flight);
    }
    if (!backend_intact) {
        dt_tensor_memory.first_intact_serial = dt_tensor_memory.storages_made;
    }
}

void dt_transfers_poll(void) {
    if (!in_flight) {
        return;
    }
    dt_exchanges_poll();
    int waiting = 0;
    for (started_transfer **link = &in_flight; *link && waiting < MOST_POLLED;) {
        if (has_arrived(*link) && wait_for(*link) == DT_OK) {
            remove_transfer(link);
        } else {
            link = &(*link)->next;
            waiting++;
        }
    }
}

/* The ranks of another mesh cannot know the tensor's identity, so they give their copy a new one.
 * That would hide a disagreement between senders who exchange no data, so those compare first. */
static dt_status move_to_other_mesh(dt_tensor *tensor, dt_tensor *moved, bool wait) {
    const dt_mesh *mesh = tensor->spec->mesh;
    if (mesh && mesh->home >= 0 && mesh->size > 1 && !dt_context.dry_run) {
        dt_plan *plan;
        DT_TRY(dt_plan_for(tensor->spec, moved->spec, dt_world.rank, &plan));
        dt_signature signature = dt_transfer_signature(plan, tensor);
        dt_context.effects++;
        DT_TRY(dt_comm_all_gather_signed(mesh, &signature, NULL, 0, NULL));
    }
    DT_TRY(dt_transfer(tensor, moved, wait));
    dt_tensor_name(moved, 0);
    return DT_OK;
}

dt_status dt_tensor_move(dt_tensor *tensor, const dt_spec *spec, bool wait, dt_tensor **result) {
    DT_TRY(dt_tensor_read(tensor));
    dt_tensor *moved;
    DT_TRY(dt_tensor_new(spec, &moved));
    if (!dt_same_grid(spec->mesh, tensor->spec->mesh)) {
        return dt_tensor_yield(move_to_other_mesh(tensor, moved, wait), moved, result);
    }
    dt_tensor_set_identity(moved, dt_tensor_identity(tensor));
    return dt_tensor_yield(dt_transfer(tensor, moved, wait), moved, result);
}

dt_status dt_tensor_as(dt_tensor *tensor, const dt_spec *spec, dt_tensor **result) {
    if (tensor->spec != spec) {
        return dt_tensor_move(tensor, spec, true, result);
    }
    DT_TRY(dt_tensor_read(tensor));
    *result = dt_tensor_retain(tensor);
    return DT_OK;
}

dt_status dt_tensor_on(dt_tensor *tensor, dt_device_kind device, dt_tensor **result) {
    const dt_spec *spec;
    DT_TRY(dt_spec_on(tensor->spec, device, &spec));
    return dt_tensor_as(tensor, spec, result);
}
