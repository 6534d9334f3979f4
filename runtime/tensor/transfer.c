/* Choosing how a value travels, and keeping track of those that are on their way. */
#include "tensor/transfer.h"

#include <stdlib.h>

#include "base/context.h"
#include "base/list.h"
#include "comm/exchange.h"
#include "comm/hosts.h"
#include "tensor/coherence.h"
#include "tensor/identity.h"
#include "tensor/transfer_paths.h"

dt_traffic dt_tensor_traffic;

/* A transfer that has been started. With neither an exchange nor a batch, it is over already. */
typedef struct started_transfer {
    struct started_transfer *next;
    DT_LIST(dt_member) members;
    dt_link_transfer *links;     /* in a job on one host */
    dt_hosts_transfer *hosts;    /* in any other */
    const dt_exchange *exchange; /* the last of either */
    dt_batch batch;
    bool agreed; /* as in dt_work */
} started_transfer;

/* The bucket whose last member is still to come. */
static started_transfer *filling;

/* Those that nobody waited for, oldest first, which is nearly the order in which they arrive. One
 * that failed stays, so that its result can never be read. */
static started_transfer *in_flight;
static started_transfer **in_flight_end = &in_flight;

enum {
    MOST_POLLED = 64 /* of those that have not arrived */
};

dt_signature dt_transfer_signature(const dt_member *members, int count, dt_text *text) {
    dt_signature signature = {members->plan->entry.hash + members->may_round,
                              dt_tensor_identity(members->from), members->plan->text.chars};
    for (int i = 1; i < count; i++) {
        signature.digest =
            dt_mix(signature.digest, members[i].plan->entry.hash + members[i].may_round);
        signature.identity = dt_mix(signature.identity, dt_tensor_identity(members[i].from));
    }
    if (count > 1) {
        text->chars[0] = '\0';
        dt_text_add(text, "%s, in a bucket of %d", signature.text, count);
        signature.text = text->chars;
    }
    /* A rank outside the source's mesh may have skipped the calls that its identity comes from. */
    const dt_mesh *mesh = members->from->spec->mesh;
    signature.identity = mesh && mesh->home < 0 ? 0 : signature.identity;
    return signature;
}

void dt_count_transfer(const dt_plan *plan, bool last) {
    static int64_t bytes; /* of the members so far */
    for (const dt_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        dt_tensor_traffic.bytes_sent += step->bytes_sent;
        dt_tensor_traffic.bytes_received += step->bytes_received;
        bytes += step->bytes_sent + step->bytes_received;
    }
    if (last) {
        dt_tensor_traffic.collectives += bytes > 0;
        dt_context.effects += bytes > 0;
        bytes = 0;
    }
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

static dt_member *end_of(const started_transfer *t) {
    return t->members.items + t->members.count;
}

/* Gives a member copies on the CPU of those of its tensors that are elsewhere. */
static dt_status use_host(dt_member *m) {
    const dt_spec *from;
    const dt_spec *to;
    DT_TRY(dt_spec_on(m->from->spec, DT_DEVICE_CPU, &from));
    DT_TRY(dt_spec_on(m->to->spec, DT_DEVICE_CPU, &to));
    DT_TRY(dt_plan_for(from, to, dt_world.rank, &m->plan));
    DT_TRY(to == m->to->spec ? DT_OK : dt_tensor_new(to, &m->target));
    if (from == m->from->spec) {
        return DT_OK;
    }
    DT_TRY(dt_tensor_new(from, &m->source));
    return dt_copy_across(m->from, m->source);
}

static dt_status start_on_links(started_transfer *t) {
    if (dt_hosts.count > 1) {
        DT_TRY(dt_hosts_start(t->members.items, (int)t->members.count, &t->hosts));
        t->exchange = dt_hosts_last_exchange(t->hosts);
    } else {
        DT_TRY(dt_links_start(t->members.items, (int)t->members.count, &t->links));
        t->exchange = dt_links_last_exchange(t->links);
    }
    return DT_OK;
}

/* The links carry the move between the same layouts on the CPU. */
static dt_status start_through_host(started_transfer *t) {
    dt_observer observer = dt_context.observers.work; /* which has seen the transfer as a whole */
    dt_context.observers.work = NULL;
    dt_status status = DT_OK;
    for (dt_member *m = t->members.items; m < end_of(t); m++) {
        status = status == DT_OK ? use_host(m) : status;
    }
    dt_context.observers.work = observer;
    DT_TRY(status);
    return start_on_links(t);
}

static dt_status start(started_transfer *t) {
    dt_member *members = t->members.items;
    int count = (int)t->members.count;
    const dt_spec *to = members->to->spec;
    if (members->from->spec->device != to->device) {
        const dt_spec *arrived;
        DT_TRY(dt_spec_on(members->from->spec, to->device, &arrived));
        return arrived == to ? dt_copy_across(members->from, members->to) : start_through_host(t);
    }
    for (dt_member *m = t->members.items; m < end_of(t); m++) {
        DT_TRY(dt_plan_for(m->from->spec, m->to->spec, dt_world.rank, &m->plan));
    }
    if (to->device == DT_DEVICE_CPU) {
        return start_on_links(t);
    }
    bool blocked;
    DT_TRY(dt_backend_is_blocked(members, count, &blocked));
    return blocked ? start_through_host(t) : dt_backend_start(members, count, t->agreed, &t->batch);
}

/* ---- Finishing ---- */

static const dt_collective_backend *backend_of(const started_transfer *t) {
    return t->members.items->to->storage->device->backend;
}

/* Whatever is asked of the device after this sees the result. */
static dt_status wait_for(const started_transfer *t) {
    if (!t->exchange) {
        return t->batch ? backend_of(t)->join(t->batch) : DT_OK;
    }
    dt_status status = dt_exchange_wait(t->exchange);
    dt_observer observer = dt_context.observers.work; /* which has seen the transfer as a whole */
    dt_context.observers.work = NULL;
    for (dt_member *m = t->members.items; m < end_of(t); m++) {
        status = status == DT_OK && m->target != m->to ? dt_copy_across(m->target, m->to) : status;
    }
    dt_context.observers.work = observer;
    return status;
}

static bool has_arrived(const started_transfer *t) {
    return t->exchange ? !t->exchange->unfinished : t->batch <= backend_of(t)->last_finished();
}

static void release_buffers(const started_transfer *t) {
    if (t->links) {
        dt_links_destroy(t->links);
    }
    if (t->hosts) {
        dt_hosts_destroy(t->hosts);
    }
    for (dt_member *m = t->members.items; m < end_of(t); m++) {
        dt_tensor_release(m->source == m->from ? NULL : m->source);
        dt_tensor_release(m->target == m->to ? NULL : m->target);
    }
}

static void destroy_transfer(started_transfer *t) {
    release_buffers(t);
    for (dt_member *m = t->members.items; m < end_of(t); m++) {
        m->from->storage->transfers--;
        m->to->storage->transfers--;
        m->to->storage->incoming--;
        dt_tensor_release(m->from);
        dt_tensor_release(m->to);
    }
    free(t->members.items);
    free(t);
}

static void remove_transfer(started_transfer **link) {
    started_transfer *t = *link;
    *link = t->next;
    in_flight_end = *link ? in_flight_end : link;
    destroy_transfer(t);
}

static void lose(dt_storage *storage) {
    storage->transfers += !storage->lost;
    storage->lost = true;
}

void dt_storage_outdate(dt_storage *storage) {
    lose(storage);
    storage->outdated = true;
}

/* ---- Transfers that nobody waits for ---- */

static void drop_filling(void) {
    if (filling) {
        destroy_transfer(filling);
        filling = NULL;
    }
}

static dt_status add_member(dt_member member, bool agreed) {
    filling = filling ? filling : calloc(1, sizeof *filling);
    if (!filling || DT_LIST_ADD(&filling->members, member) != DT_OK) {
        drop_filling();
        return dt_no_memory();
    }
    filling->agreed = agreed;
    dt_tensor_retain(member.from)->storage->transfers++;
    dt_tensor_retain(member.to)->storage->transfers++;
    member.to->storage->incoming++;
    return DT_OK;
}

static dt_status start_filled(void) {
    started_transfer *t = filling;
    filling = NULL;
    dt_status status = start(t);
    if (status != DT_OK || !(t->exchange || t->batch)) {
        destroy_transfer(t);
        return status;
    }
    *in_flight_end = t;
    in_flight_end = &t->next;
    if (t->exchange) {
        dt_exchanges_poll_in_kernels();
        dt_transfers_poll();
    }
    return DT_OK;
}

/* ---- As work ---- */

static dt_status transfer(const dt_work *work) {
    const dt_transfer_mode *mode = dt_mode_of(work);
    dt_tensor *to = work->tensors[0];
    dt_tensor *from = work->tensors[1];
    dt_member member = {from, to, from, to, NULL, mode->may_round};
    if (!mode->bucketed) {
        drop_filling(); /* which only an error can have left */
    }
    if (!mode->wait) {
        DT_TRY(add_member(member, work->agreed));
        return mode->joins_next ? DT_OK : start_filled();
    }
    started_transfer t = {.members = {.items = &member, .count = 1}, .agreed = work->agreed};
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

/* A work points at its details, so each mode has a lasting copy. */
static dt_work transfer_work(dt_transfer_mode mode) {
    static dt_transfer_mode modes[2][2][2][2];
    dt_transfer_mode *lasting = &modes[mode.wait][mode.bucketed][mode.joins_next][mode.may_round];
    *lasting = mode;
    return (dt_work){DT_WORK_TRANSFER,
                     "reshard",
                     transfer,
                     .reads = 2,
                     .writes = 1,
                     .details = lasting,
                     .detail_bytes = sizeof mode};
}

dt_work dt_move_work(const dt_spec *from, const dt_spec *to, bool wait) {
    return from == to ? copying : transfer_work((dt_transfer_mode){.wait = wait});
}

dt_work dt_member_work(bool last, bool may_round) {
    return transfer_work(
        (dt_transfer_mode){.bucketed = true, .joins_next = !last, .may_round = may_round});
}

void dt_allow_rounding(dt_work *work, bool allowed) {
    if (work->kind == DT_WORK_TRANSFER) {
        dt_transfer_mode mode = *dt_mode_of(work);
        mode.may_round = allowed;
        work->details = transfer_work(mode).details;
    }
}

static dt_status perform_move(dt_work *work, dt_tensor *from, dt_tensor *to) {
    DT_TRY(dt_context.observers.transfer ? dt_context.observers.transfer(from, to) : DT_OK);
    work->tensors[0] = to;
    work->tensors[1] = from;
    return dt_perform(work);
}

dt_status dt_transfer(dt_tensor *from, dt_tensor *to, bool wait) {
    dt_work work = dt_move_work(from->spec, to->spec, wait);
    return perform_move(&work, from, to);
}

static bool uses(const started_transfer *t, const dt_storage *storage, bool reading) {
    for (dt_member *m = t->members.items; m < end_of(t); m++) {
        if (m->to->storage == storage || (reading && m->from->storage == storage)) {
            return true;
        }
    }
    return false;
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
    DT_TRY(*awaited && filling && uses(filling, storage, readers) ? start_filled() : DT_OK);
    for (started_transfer **link = &in_flight; *awaited && *link;) {
        const started_transfer *t = *link;
        if (uses(t, storage, readers)) {
            DT_TRY(wait_for(t));
            remove_transfer(link);
        } else {
            link = &(*link)->next;
        }
    }
    return DT_OK;
}

dt_status dt_transfers_finish_all(void) {
    drop_filling();
    while (in_flight) {
        DT_TRY(wait_for(in_flight));
        remove_transfer(&in_flight);
    }
    return DT_OK;
}

void dt_transfers_drop(bool backend_intact) {
    drop_filling();
    while (in_flight) {
        if (!has_arrived(in_flight) || wait_for(in_flight) != DT_OK) {
            for (dt_member *m = in_flight->members.items; m < end_of(in_flight); m++) {
                lose(m->to->storage);
            }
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
    bool device_is_behind = false; /* batches finish in order, and asking costs a call of CUDA */
    for (started_transfer **link = &in_flight; *link && waiting < MOST_POLLED;) {
        if (((*link)->exchange || !device_is_behind) && has_arrived(*link) &&
            wait_for(*link) == DT_OK) {
            remove_transfer(link);
        } else {
            device_is_behind |= !(*link)->exchange;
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
        dt_member member = {.from = tensor};
        DT_TRY(dt_plan_for(tensor->spec, moved->spec, dt_world.rank, &member.plan));
        dt_signature signature = dt_transfer_signature(&member, 1, NULL);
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

dt_status dt_tensor_move_rounding(dt_tensor *tensor, const dt_spec *spec, dt_tensor **result) {
    DT_TRY(dt_tensor_read(tensor));
    dt_tensor *moved;
    DT_TRY(dt_tensor_new(spec, &moved));
    dt_tensor_set_identity(moved, dt_tensor_identity(tensor));
    dt_work work = dt_move_work(tensor->spec, spec, true);
    dt_allow_rounding(&work, true);
    return dt_tensor_yield(perform_move(&work, tensor, moved), moved, result);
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
