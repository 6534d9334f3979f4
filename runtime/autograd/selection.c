/* Standing between the tape and the execution of ops, in both runs of a dt.recompute. */
#include "autograd/selection.h"

#include "base/context.h"
#include "base/hash.h"
#include "cost/cost.h"
#include "dispatch/decide.h"
#include "tensor/coherence.h"

static dt_selection *current;

static bool is_named(const dt_op *op) {
    for (int64_t i = 0; i < current->ops.count; i++) {
        if (current->ops.items[i] == op) {
            return true;
        }
    }
    return false;
}

/* From the specs alone, so that all ranks keep the same calls. */
static dt_status note_move(const dt_spec *from, const dt_spec *to, bool *moves) {
    double seconds = 0;
    DT_TRY(!*moves && from->mesh && from != to ? dt_cost_reshard(from, to, &seconds) : DT_OK);
    *moves |= seconds > 0;
    return DT_OK;
}

/* Gives the label of a call that is to be kept, and 0 for any other. */
static dt_status select_call(const dt_call *call, uint64_t *label) {
    bool selected =
        current->named > 0 || is_named(call->op) || (current->products && call->op->flops);
    if (call->goal) {
        DT_TRY(current->collectives ? note_move(dt_input(call, 0), call->goal, &selected) : DT_OK);
        *label = dt_mix(dt_facts(dt_input(call, 0))->entry.hash, dt_facts(call->goal)->entry.hash);
    } else if (call->op->compose) { /* a product that launches its kernels between its transfers */
        selected |= current->collectives;
        *label = (uintptr_t)call->op;
        for (int i = 0; i < call->count; i++) {
            const dt_operand *argument = &call->arguments[i];
            *label =
                dt_mix(*label, argument->tensor ? dt_facts(argument->tensor->spec)->entry.hash : 0);
        }
    } else {
        const dt_decision *decision;
        DT_TRY(dt_decide(call, false, &decision));
        for (int i = 0; current->collectives && i < call->count; i++) {
            DT_TRY(call->arguments[i].tensor
                       ? note_move(dt_input(call, i), decision->inputs[i], &selected)
                       : DT_OK);
        }
        selected |= current->collectives && decision->reduced[0] && !call->wide;
        *label = dt_mix(decision->label, call->wide);
    }
    *label = selected ? *label | 1 : 0;
    return DT_OK;
}

static uint64_t source_of(const dt_call *call) {
    const dt_tensor *first = call->arguments[0].tensor;
    uint64_t serial = first ? dt_tensor_origin(first)->storage->serial : UINT64_MAX;
    return serial < current->start ? serial + 1 : 0;
}

static void forget(dt_kept *kept) {
    for (int i = 0; i < DT_MAX_RESULTS; i++) {
        dt_tensor_release(kept->results[i]);
        kept->results[i] = NULL;
    }
}

static void forget_if_written(dt_kept *kept) {
    for (int i = 0; i < DT_MAX_RESULTS; i++) {
        const dt_storage *storage = kept->results[i] ? kept->results[i]->storage : NULL;
        if (storage && (storage->version != kept->versions[i] || storage->exposed)) {
            forget(kept);
        }
    }
}

/* `to` gets none of them after a failure. */
static dt_status alias_all(dt_tensor *const *from, int count, dt_tensor **to) {
    dt_status status = DT_OK;
    dt_kept made = {0};
    for (int i = 0; status == DT_OK && i < count; i++) {
        status = dt_tensor_alias(from[i], from[i]->spec, &made.results[i]);
    }
    for (int i = 0; i < count; i++) {
        dt_tensor_yield(status, made.results[i], &to[i]);
    }
    return status;
}

static dt_status run_and_keep(const dt_call *call, dt_kept entry, dt_tensor **results) {
    int count = dt_result_count(call);
    DT_TRY(DT_LIST_RESERVE(&current->kept, 1));
    DT_TRY(dt_execute(call, results));
    if (alias_all(results, count, entry.results) == DT_OK) {
        for (int i = 0; i < count; i++) {
            entry.versions[i] = results[i]->storage->version;
        }
    }
    current->kept.items[current->kept.count++] = entry;
    return DT_OK;
}

/* A replay may make calls that the first run did not, as when it prepares a sharded weight again.
 * Those match no entry, and simply run. */
static dt_status reuse_or_run(const dt_call *call, dt_kept entry, dt_tensor **results) {
    dt_kept *kept =
        current->next < current->kept.count ? &current->kept.items[current->next] : NULL;
    if (!kept || kept->label != entry.label ||
        (kept->source && entry.source && kept->source != entry.source)) {
        return dt_execute(call, results);
    }
    forget_if_written(kept);
    DT_TRY(kept->results[0] ? alias_all(kept->results, dt_result_count(call), results)
                            : dt_execute(call, results));
    current->next++;
    return DT_OK;
}

static dt_status run_whole(const dt_call *call, dt_tensor **results) {
    dt_kept entry = {.source = source_of(call)};
    DT_TRY(select_call(call, &entry.label));
    if (!entry.label) {
        return dt_execute(call, results);
    }
    return current->next < 0 ? run_and_keep(call, entry, results)
                             : reuse_or_run(call, entry, results);
}

/* What a primitive runs inside differs between ranks and devices, so it is not looked at. Nor is
 * the gather of a sharded weight, whose memory FSDP takes back. */
static dt_status execute(const dt_call *call, dt_tensor **results) {
    dt_status status;
    if (call->op->compose && !call->goal && !call->op->flops) {
        bool named = is_named(call->op);
        current->named += named;
        status = dt_execute_row(call, results);
        current->named -= named;
    } else {
        dt_context.executor = NULL;
        status = call->goal && strcmp(call->op->name, "redistribute") != 0
                     ? dt_execute(call, results)
                     : run_whole(call, results);
        dt_context.executor = execute;
    }
    return status;
}

void dt_selection_use(dt_selection *selection) {
    current = selection;
    bool selects = current && (current->products || current->collectives || current->ops.count);
    dt_context.executor = selects ? execute : NULL;
}

void dt_selection_prune(dt_selection *selection) {
    for (int64_t i = 0; i < selection->kept.count; i++) {
        forget_if_written(&selection->kept.items[i]);
    }
}

void dt_selection_clear(dt_selection *selection) {
    for (int64_t i = 0; i < selection->kept.count; i++) {
        forget(&selection->kept.items[i]);
    }
    free(selection->kept.items);
    free((void *)selection->ops.items);
    *selection = (dt_selection){0};
}
