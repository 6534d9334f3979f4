/* The cache of decisions. */
#include "dispatch/decide.h"

#include <stdlib.h>
#include <string.h>

#include "base/cache.h"
#include "base/hash.h"
#include "layout/reshape.h"
#include "reshard/plan.h"

/* All that decides a call. Each argument gives a word: its spec, its value, or its kind if the
 * value does not decide. The entries of a list follow that word. */
typedef struct key {
    int length;
    uint64_t words[DT_MAX_PARAMETERS * (1 + DT_MAX_DIMS)];
} key;

typedef struct record {
    dt_entry entry;
    const dt_op *op;
    bool in_place;
    dt_decision decision;
    int length;
    uint64_t words[];
} record;

static dt_table decisions;

/* A spec stands for itself by its address, or for other ranks too by its hash. */
static inline void make_key(const dt_call *call, bool by_hash, key *k) {
    uint64_t *next = k->words;
    for (int i = 0; i < call->count; i++) {
        const dt_operand *argument = &call->arguments[i];
        const dt_parameter *parameter = &call->op->parameters[i];
        if (argument->tensor) {
            const dt_spec *spec = argument->tensor->spec;
            *next++ = by_hash ? dt_facts(spec)->entry.hash : (uintptr_t)spec;
        } else if (!dt_decides(parameter)) {
            *next++ = argument->scalar.kind;
        } else if (parameter->type == DT_TYPE_REAL) {
            memcpy(next++, &(double){dt_scalar_real(argument->scalar)}, sizeof(double));
        } else {
            *next++ = dt_is_given(argument) ? (uint64_t)argument->scalar.integer : 1ULL << 63;
            for (int j = 0; parameter->type == DT_TYPE_INTEGERS && j < argument->scalar.integer;
                 j++) {
                *next++ = ((const uint64_t *)argument->data)[j];
            }
        }
    }
    k->length = (int)(next - k->words);
}

static uint64_t label_of(const dt_call *call) {
    key k;
    make_key(call, true, &k);
    return dt_hash(k.words, (size_t)k.length * sizeof *k.words,
                   dt_hash(call->op->name, strlen(call->op->name), 0));
}

static dt_status add(const dt_call *call, bool in_place, const key *k, uint64_t hash,
                     const dt_decision **result) {
    size_t bytes = (size_t)k->length * sizeof *k->words;
    record *made = malloc(sizeof *made + bytes);
    if (!made) {
        return dt_no_memory();
    }
    *made = (record){.entry.hash = hash, .op = call->op, .in_place = in_place, .length = k->length};
    memcpy(made->words, k->words, bytes);
    dt_status status = dt_propagate(call, in_place, &made->decision);
    if (status == DT_OK) {
        status = dt_table_insert(&decisions, &made->entry);
    }
    if (status != DT_OK) {
        free(made);
        return status;
    }
    dt_caches.bytes += sizeof *made + bytes;
    made->decision.label = label_of(call);
    *result = &made->decision;
    return DT_OK;
}

static bool has_key(const record *known, const key *k) {
    bool same = known->length == k->length;
    for (int i = 0; same && i < k->length; i++) {
        same = known->words[i] == k->words[i];
    }
    return same;
}

dt_status dt_decide(const dt_call *call, bool in_place, const dt_decision **result) {
    key k;
    make_key(call, false, &k);
    uint64_t hash = (uintptr_t)call->op + in_place;
    for (int i = 0; i < k.length; i++) {
        hash = dt_mix(hash, k.words[i]);
    }
    hash ^= hash >> 32;
    for (dt_entry *entry = dt_table_chain(&decisions, hash); entry; entry = entry->next) {
        const record *known = (const record *)entry;
        if (entry->hash == hash && known->op == call->op && known->in_place == in_place &&
            has_key(known, &k)) {
            *result = &known->decision;
            return DT_OK;
        }
    }
    return add(call, in_place, &k, hash, result);
}

static bool discard(dt_entry *entry) {
    dt_caches.bytes -= sizeof(record) + (size_t)((record *)entry)->length * sizeof(uint64_t);
    free(entry);
    return true;
}

/* Decisions do not retain their specs, so they all go whenever specs do. */
void dt_trim_caches(void) {
    if (dt_caches_are_full()) {
        dt_table_sweep(&decisions, discard);
        dt_reshapes_sweep();
        dt_plans_sweep();
        dt_specs_sweep();
        dt_caches.in_use = dt_caches.bytes;
    }
}
