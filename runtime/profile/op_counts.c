/* Counting a dry run's memory and work. */
#include "profile/op_counts.h"

#include "base/context.h"
#include "base/hash.h"
#include "comm/comm.h"
#include "layout/bucket.h"
#include "reshard/plan.h"
#include "reshard/route.h"
#include "tensor/transfer_paths.h"

dt_op_counts dt_dry_counts;

typedef struct known_spec {
    dt_entry entry;
    const dt_spec *spec;
    int32_t number; /* from 1 */
} known_spec;

static dt_table known_specs;
static dt_table tallies;
static DT_LIST(dt_tally) unlabelled;
static DT_LIST(int64_t) unseen_bytes; /* by spec: how much more than this rank another may hold */

static dt_status number_of(const dt_spec *spec, int32_t *number) {
    uint64_t hash = dt_facts(spec)->entry.hash;
    for (dt_entry *entry = dt_table_chain(&known_specs, hash); entry; entry = entry->next) {
        if (((known_spec *)entry)->spec == spec) {
            *number = ((known_spec *)entry)->number;
            return DT_OK;
        }
    }
    int64_t largest;
    DT_TRY(dt_largest_piece(spec, &largest));
    DT_TRY(DT_LIST_ADD(&unseen_bytes,
                       (largest - dt_facts(spec)->local.numel) * dt_dtype_size(spec->dtype)));
    DT_TRY(DT_LIST_ADD(&dt_dry_counts.specs, dt_spec_retain(spec)));
    known_spec *known = malloc(sizeof *known);
    if (!known) {
        return dt_no_memory();
    }
    *number = (int32_t)dt_dry_counts.specs.count;
    *known = (known_spec){{NULL, hash}, spec, *number};
    return dt_table_insert(&known_specs, &known->entry);
}

/* Garbage on other meshes must start collections too, as it would on their ranks. */
static dt_status note_memory(dt_storage *storage, const dt_spec *spec, int change) {
    DT_TRY(spec ? number_of(spec, &storage->spec_number) : DT_OK);
    dt_memory *memory = &dt_tensor_memory;
    memory->unseen += change * unseen_bytes.items[storage->spec_number - 1];
    memory->pressure |= memory->live + memory->unseen > memory->limit;
    return DT_LIST_ADD(&dt_dry_counts.events, change * storage->spec_number);
}

static void observe_memory(dt_storage *storage, const dt_spec *spec, int change) {
    if (dt_dry_counts.failure == DT_OK) {
        dt_dry_counts.failure = note_memory(storage, spec, change);
    }
}

static dt_status count(const dt_tally *sample) {
    uint64_t hash = dt_hash(&sample->key, sizeof sample->key, 0);
    for (dt_entry *entry = dt_table_chain(&tallies, hash); entry; entry = entry->next) {
        if (entry->hash == hash &&
            memcmp(&((dt_tally *)entry)->key, &sample->key, sizeof sample->key) == 0) {
            ((dt_tally *)entry)->count++;
            return DT_OK;
        }
    }
    DT_TRY(DT_LIST_RESERVE(&dt_dry_counts.tallies, 1));
    dt_tally *tally = malloc(sizeof *tally);
    if (!tally) {
        return dt_no_memory();
    }
    *tally = (dt_tally){{NULL, hash}, sample->key, 1};
    dt_dry_counts.tallies.items[dt_dry_counts.tallies.count++] = tally;
    return dt_table_insert(&tallies, &tally->entry);
}

/* A move in two steps holds the tensor between them for a moment. */
static dt_status note_transfer(const dt_spec *from, const dt_spec *to) {
    dt_plan *plan;
    DT_TRY(dt_plan_for(from, to, dt_world.rank, &plan));
    dt_count_transfer(plan);
    dt_tensor *middle = NULL;
    DT_TRY(plan->step_count == 2 ? dt_tensor_new(plan->steps[0].to, &middle) : DT_OK);
    dt_tensor_release(middle);
    return DT_OK;
}

static dt_status observe_work(const dt_work *work) {
    if (work->kind == DT_WORK_VIEW) {
        return DT_OK;
    }
    dt_tally sample = {.key = {work->name, .kind = work->kind}};
    for (int i = 0; i < DT_WORK_TENSORS; i++) {
        sample.key.specs[i] = work->tensors[i] ? dt_spec_retain(work->tensors[i]->spec) : NULL;
    }
    const dt_spec **specs = sample.key.specs;
    if (work->kind != DT_WORK_TRANSFER || !specs[0]->mesh) {
        sample.key.kind = DT_WORK_KERNEL;
        return count(&sample);
    }
    for (int i = 0; i < 2 && specs[0]->device != specs[1]->device; i++) {
        DT_TRY(dt_spec_on(specs[i], DT_DEVICE_CPU, &specs[i]));
        dt_spec_retain(specs[i]);
    }
    DT_TRY(note_transfer(specs[1], specs[0]));
    sample.key.implicit = dt_context.implicit_work;
    dt_dry_counts.unlabelled++;
    return DT_LIST_ADD(&unlabelled, sample);
}

dt_status dt_op_counts_label(int64_t site) {
    for (int64_t i = 0; i < unlabelled.count; i++) {
        unlabelled.items[i].key.site = site;
        DT_TRY(count(&unlabelled.items[i]));
    }
    unlabelled.count = dt_dry_counts.unlabelled = 0;
    return dt_dry_counts.failure;
}

void dt_op_counts_open(void) {
    dt_context.observers.work = observe_work;
    dt_context.observers.memory = observe_memory;
}

int dt_op_counts_position(const dt_mesh *mesh, int32_t rank) {
    for (int64_t i = 0; mesh && i < dt_dry_counts.mesh_mappings.count; i++) {
        if (dt_dry_counts.mesh_mappings.items[i].mesh == mesh) {
            int32_t counterpart = dt_dry_counts.mesh_mappings.items[i].counterparts[rank];
            return counterpart < 0 ? -1 : mesh->positions[counterpart];
        }
    }
    return mesh ? mesh->positions[rank] : 0;
}
