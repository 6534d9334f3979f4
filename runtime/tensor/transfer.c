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
typedef struct flight {
    struct flight *next;
    dt_tensor *from;
    dt_tensor *to;
    dt_link_transfer *links;
    dt_tensor *stand_in; /* takes the links' data on the CPU, if `to` is on another device */
    dt_batch batch;
    bool agreed; /* as in dt_work */
} flight;

/* Those that nobody waited for. One that failed stays, so that its result can never be read. */
static flight *in_flight;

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
static dt_status start_through_host(flight *f) {
    const dt_spec *from;
    const dt_spec *to;
    DT_TRY(dt_spec_on(f->from->spec, DT_DEVICE_CPU, &from));
    DT_TRY(dt_spec_on(f->to->spec, DT_DEVICE_CPU, &to));
    if (from == to) {
        return dt_copy_across(f->from, f->to);
    }
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, dt_world.rank, &plan));
    if (to != f->to->spec) {
        DT_TRY(dt_tensor_new(to, &f->stand_in));
    }
    dt_tensor *out = f->stand_in ? f->stand_in : f->to;
    if (from == f->from->spec) {
        return dt_links_start(plan, f->from, out, &f->links);
    }
    dt_tensor *source;
    DT_TRY(dt_tensor_new(from, &source));
    dt_tensor_set_identity(source, dt_tensor_identity(f->from));
    dt_status status = dt_copy_across(f->from, source);
    if (status == DT_OK) {
        status = dt_links_start(plan, source, out, &f->links);
    }
    dt_tensor_release(source);
    return status;
}

static dt_status start(flight *f) {
    const dt_spec *from = f->from->spec;
    const dt_spec *to = f->to->spec;
    if (from->device != to->device) {
        return start_through_host(f);
    }
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, dt_world.rank, &plan));
    if (to->device == DT_DEVICE_CPU) {
        return dt_links_start(plan, f->from, f->to, &f->links);
    }
    bool blocked;
    DT_TRY(dt_backend_is_blocked(plan, f->from, &blocked));
    return blocked ? start_through_host(f)
                   : dt_backend_start(plan, f->from, f->to, f->agreed, &f->batch);
}

/* ---- Finishing ---- */

/* Whatever is asked of the device after this sees the result. */
static dt_status land(const flight *f) {
    if (f->links) {
        DT_TRY(dt_exchange_wait(dt_links_last_exchange(f->links)));
        dt_observer observer =
            dt_context.observers.work; /* which has seen the transfer as a whole */
        dt_context.observers.work = NULL;
        dt_status status = f->stand_in ? dt_copy_across(f->stand_in, f->to) : DT_OK;
        dt_context.observers.work = observer;
        return status;
    }
    return f->batch ? f->to->storage->device->backend->join(f->batch) : DT_OK;
}

static bool has_arrived(const flight *f) {
    return f->links ? !dt_links_last_exchange(f->links)->unfinished
                    : f->batch <= f->to->storage->device->backend->last_finished();
}

static void unload(const flight *f) {
    if (f->links) {
        dt_links_destroy(f->links);
    }
    dt_tensor_release(f->stand_in);
}

static void remove_flight(flight **link) {
    flight *f = *link;
    *link = f->next;
    unload(f);
    f->from->storage->transfers--;
    f->to->storage->transfers--;
    dt_tensor_release(f->from);
    dt_tensor_release(f->to);
    free(f);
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
    flight *f = malloc(sizeof *f);
    if (!f) {
        return dt_no_memory();
    }
    *f = (flight){.next = in_flight,
                  .from = dt_tensor_retain(from),
                  .to = dt_tensor_retain(to),
                  .agreed = agreed};
    from->storage->transfers++;
    to->storage->transfers++;
    in_flight = f;
    dt_status status = start(f);
    if (status != DT_OK || !(f->links || f->batch)) {
        remove_flight(&in_flight);
    } else if (f->links) {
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
    flight f = {.from = from, .to = to, .agreed = work->agreed};
    dt_status status = start(&f);
    if (status == DT_OK) {
        status = land(&f);
        if (status != DT_OK) {
            lose(to->storage);
        }
    }
    unload(&f);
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
    for (flight **link = &in_flight; storage->transfers && *link;) {
        const flight *f = *link;
        if (f->to->storage == storage || (readers && f->from->storage == storage)) {
            DT_TRY(land(f));
            remove_flight(link);
        } else {
            link = &(*link)->next;
        }
    }
    return DT_OK;
}

dt_status dt_transfers_finish_all(void) {
    while (in_flight) {
        DT_TRY(land(in_flight));
        remove_flight(&in_flight);
    }
    return DT_OK;
}

void dt_transfers_drop(bool backend_intact) {
    while (in_flight) {
        if (!has_arrived(in_flight) || land(in_flight) != DT_OK) {
            lose(in_flight->to->storage);
        }
        remove_flight(&in_flight);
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
    for (flight **link = &in_flight; *link;) {
        if (has_arrived(*link) && land(*link) == DT_OK) {
            remove_flight(link);
        } else {
            link = &(*link)->next;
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
