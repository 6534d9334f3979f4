/* The cache of decisions. A number's kind is in the key, but not its value. */
#include "ops/decide.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "layout/reshape.h"
#include "reshard/plan.h"

#define DECIDING_BYTES offsetof(dt_attributes, real)

typedef struct key {
    const dt_op *op;
    uintptr_t in_place;
    uintptr_t operands[DT_MAX_OPERANDS]; /* a spec's address, or one more than a number's kind */
} key;

typedef struct record {
    dt_entry entry;
    key key;
    dt_attributes attributes;
    dt_decision decision;
} record;

static dt_table decisions;

static uint64_t label_of(const dt_call *call) {
    uint64_t label = dt_hash(call->op->name, strlen(call->op->name),
                             dt_hash(call->attributes, DECIDING_BYTES, 0));
    for (int i = 0; i < call->count; i++) {
        label = dt_mix(label, call->operands[i].tensor ? dt_facts(dt_input(call, i))->entry.hash
                                                       : (uint64_t)call->operands[i].scalar.kind);
    }
    return label;
}

static dt_status add(const dt_call *call, const key *k, uint64_t hash, const dt_decision **result) {
    record *made = malloc(sizeof *made);
    if (!made) {
        return dt_no_memory();
    }
    *made = (record){.entry.hash = hash, .key = *k, .attributes = *call->attributes};
    dt_status status = dt_propagate(call, k->in_place, &made->decision);
    if (status == DT_OK) {
        status = dt_table_insert(&decisions, &made->entry);
    }
    if (status != DT_OK) {
        free(made);
        return status;
    }
    made->decision.label = label_of(call);
    *result = &made->decision;
    return DT_OK;
}

dt_status dt_decide(const dt_call *call, bool in_place, const dt_decision **result) {
    key k = {.op = call->op, .in_place = in_place};
    uint64_t hash = (uintptr_t)call->op + in_place;
    for (int i = 0; i < call->count; i++) {
        const dt_operand *operand = &call->operands[i];
        k.operands[i] =
            operand->tensor ? (uintptr_t)operand->tensor->spec : operand->scalar.kind + 1U;
        hash = dt_mix(hash, k.operands[i]);
    }
    for (int i = 0; i < call->attributes->count; i++) {
        hash = dt_mix(hash, (uint64_t)call->attributes->ints[i]);
    }
    hash ^= hash >> 32;
    for (dt_entry *entry = dt_table_chain(&decisions, hash); entry; entry = entry->next) {
        const record *known = (const record *)entry;
        if (entry->hash == hash && memcmp(&known->key, &k, sizeof k) == 0 &&
            memcmp(&known->attributes, call->attributes, DECIDING_BYTES) == 0) {
            *result = &known->decision;
            return DT_OK;
        }
    }
    return add(call, &k, hash, result);
}

static bool discard(dt_entry *entry) {
    free(entry);
    return true;
}

/* Decisions do not retain their specs, so they all go whenever specs do. */
void dt_trim_caches(void) {
    if (dt_table_is_due(&decisions) || dt_plans_need_sweep() || dt_specs_need_sweep() ||
        dt_reshapes_need_sweep()) {
        dt_table_sweep(&decisions, discard);
        dt_reshapes_sweep();
        dt_plans_sweep();
        dt_specs_sweep();
    }
}
