/* Keeping values for backward, noticing writes to them, and collecting them from a replay. */
#include "autograd/saved.h"

#include <stdlib.h>
#include <string.h>

#include "autograd/inputs.h"
#include "autograd/selection.h"
#include "base/context.h"
#include "base/list.h"
#include "comm/comm.h"
#include "tensor/coherence.h"

struct dt_callback {
    int64_t number;
    dt_callback *next;
};

static dt_callback *released;

dt_status dt_callback_new(int64_t number, dt_callback **result) {
    dt_callback *callback = malloc(sizeof *callback);
    if (!callback) {
        return dt_no_memory();
    }
    callback->number = number;
    *result = callback;
    return DT_OK;
}

int64_t dt_callback_number(const dt_callback *callback) {
    return callback->number;
}

void dt_callback_release(dt_callback *callback) {
    if (callback) {
        callback->next = released;
        released = callback;
    }
}

int64_t dt_callback_take_released(void) {
    dt_callback *callback = released;
    if (!callback) {
        return 0;
    }
    int64_t number = callback->number;
    released = callback->next;
    free(callback);
    return number;
}

/* The n-th value that a stretch saves. A replay must save the same ones, in the same order. */
typedef struct place {
    const dt_spec *spec;
    bool awaited; /* a node lacks it */
    dt_saved made;
} place;

struct dt_replay {
    int64_t references;
    dt_callback *callback;
    dt_replay *outer;
    uint64_t start; /* storage with a lower serial number is older than the first run */
    int64_t next;   /* the place that a replay fills next; -1 in the first run */
    DT_LIST(place) places;
    dt_inputs inputs;
    dt_selection selection;
    DT_LIST(const dt_mesh *) meshes; /* of the tensors that the first run has used */
};

static dt_replay *innermost;

static dt_status keep(const dt_tensor *tensor, dt_saved *saved) {
    saved->version = dt_tensor_origin(tensor)->storage->version;
    return dt_tensor_alias(tensor, tensor->spec, &saved->tensor);
}

static void release_replay(dt_replay *replay) {
    if (--replay->references > 0) {
        return;
    }
    for (int64_t i = 0; i < replay->places.count; i++) {
        dt_spec_release(replay->places.items[i].spec);
        dt_tensor_release(replay->places.items[i].made.tensor);
    }
    dt_inputs_clear(&replay->inputs);
    dt_selection_clear(&replay->selection);
    dt_callback_release(replay->callback);
    free(replay->places.items);
    free((void *)replay->meshes.items);
    free(replay);
}

static dt_status diverged(void) {
    return dt_invalid("the function given to dt.recompute ran other ops the second time; it must "
                      "depend only on its arguments, on parameters and on random draws");
}

/* The nodes of a replay are thrown away, so only the place gets the value. */
static dt_status collect(dt_replay *replay, const dt_tensor *tensor) {
    if (replay->next >= replay->places.count ||
        replay->places.items[replay->next].spec != tensor->spec) {
        return diverged();
    }
    place *next = &replay->places.items[replay->next++];
    return next->awaited && !next->made.tensor ? keep(tensor, &next->made) : DT_OK;
}

dt_status dt_saved_set(const dt_tensor *tensor, dt_saved *saved) {
    dt_replay *replay = innermost;
    if (!replay) {
        return keep(tensor, saved);
    }
    if (replay->next >= 0) {
        DT_TRY(collect(replay, tensor));
        return keep(tensor, saved);
    }
    /* A gathered parameter takes no memory, and shows backward what to prefetch. */
    bool own = tensor->storage->serial >= replay->start &&
               !(tensor->storage->mirror && tensor->storage->mirror->unit);
    DT_TRY(DT_LIST_ADD(&replay->places, ((place){.spec = tensor->spec, .awaited = own})));
    dt_spec_retain(tensor->spec);
    if (!own) {
        return keep(tensor, saved);
    }
    DT_TRY(
        keep(tensor, &replay->places.items[replay->places.count - 1].made)); /* until it closes */
    replay->references++;
    *saved = (dt_saved){.replay = replay, .index = replay->places.count - 1};
    return DT_OK;
}

void dt_saved_clear(dt_saved *saved) {
    dt_tensor_release(saved->tensor);
    if (saved->replay) {
        place *own = &saved->replay->places.items[saved->index];
        dt_tensor_release(own->made.tensor);
        own->made.tensor = NULL;
        own->awaited = false;
        release_replay(saved->replay);
    }
    *saved = (dt_saved){0};
}

static dt_status changed(const dt_spec *spec, const char *user) {
    return dt_invalid("a %s tensor of shape %s, which %s needs for its gradient, has been changed "
                      "in place since; change a clone() of it, or do so after backward",
                      dt_dtype_name(spec->dtype), dt_shape_text_of(spec).chars, user);
}

dt_status dt_saved_check(const dt_saved *saved, const char *user) {
    const dt_tensor *input = saved->replay ? dt_inputs_find_changed(&saved->replay->inputs) : NULL;
    if (input) {
        return changed(input->spec, "dt.recompute");
    }
    return saved->tensor && dt_tensor_origin(saved->tensor)->storage->version != saved->version
               ? changed(saved->tensor->spec, user)
               : DT_OK;
}

dt_replay *dt_saved_fetch(dt_saved *saved) {
    if (!saved->replay) {
        return NULL;
    }
    dt_saved made = saved->replay->places.items[saved->index].made;
    if (!made.tensor) {
        return saved->replay;
    }
    dt_tensor_retain(made.tensor);
    dt_saved_clear(saved);
    *saved = made;
    return NULL;
}

static dt_status note_mesh(dt_replay *replay, const dt_mesh *mesh) {
    for (int64_t i = 0; i < replay->meshes.count; i++) {
        if (replay->meshes.items[i] == mesh) {
            return DT_OK;
        }
    }
    return mesh ? DT_LIST_ADD(&replay->meshes, mesh) : DT_OK;
}

/* Tells the stretches in their first run of the meshes and the older memory that they use. */
static dt_status observe_access(const dt_tensor *tensor, bool writing) {
    const dt_tensor *origin = dt_tensor_origin(tensor);
    dt_status status = DT_OK;
    dt_context.observers.access = NULL; /* the copy before a write is no part of the stretch */
    for (dt_replay *replay = innermost; status == DT_OK && replay && replay->next < 0;
         replay = replay->outer) {
        status = note_mesh(replay, tensor->spec->mesh);
        if (status == DT_OK && origin->storage->serial < replay->start) {
            status = dt_inputs_note(&replay->inputs, origin, writing);
        }
    }
    dt_context.observers.access = observe_access;
    return status;
}

static void make_innermost(dt_replay *replay) {
    innermost = replay;
    dt_context.observers.access = replay && replay->next < 0 ? observe_access : NULL;
    dt_selection_use(replay ? &replay->selection : NULL);
}

static void enter(dt_replay *replay, int64_t next) {
    replay->references++;
    replay->next = replay->selection.next = next;
    replay->outer = innermost;
    make_innermost(replay);
}

dt_status dt_replay_open(int64_t callback) {
    dt_replay *replay = calloc(1, sizeof *replay);
    if (!replay || dt_callback_new(callback, &replay->callback) != DT_OK) {
        free(replay);
        return dt_no_memory();
    }
    replay->start = dt_tensor_memory.storages_made;
    enter(replay, -1);
    return DT_OK;
}

dt_status dt_replay_select(bool products, bool collectives, const dt_op *const *ops, int count) {
    dt_selection *selection = &innermost->selection;
    for (int i = 0; i < count; i++) {
        DT_TRY(DT_LIST_ADD(&selection->ops, ops[i]));
    }
    selection->products = products;
    selection->collectives = collectives;
    selection->start = innermost->start;
    dt_selection_use(selection);
    return DT_OK;
}

void dt_replay_reopen(dt_replay *replay) {
    enter(replay, 0);
}

dt_status dt_replay_rewind(void) {
    return dt_inputs_rewind(&innermost->inputs);
}

bool dt_replay_rewrote(void) {
    return dt_inputs_have_new_history(&innermost->inputs);
}

static const char END_OF_FIRST_RUN[] = "the end of a dt.recompute";

/* The ranks that make the same call. One that is in none of its meshes has no part in it. */
static dt_status find_group(const dt_replay *replay, char *marks, const dt_mesh **group) {
    bool member = false;
    bool complete = false;
    for (int64_t i = 0; i < replay->meshes.count; i++) {
        const dt_mesh *mesh = replay->meshes.items[i];
        member |= mesh->home >= 0;
        complete |= mesh->size == dt_world.size;
        for (int position = 0; position < mesh->size; position++) {
            marks[mesh->ranks[position]] = 1;
        }
    }
    return member ? dt_comm_find_group(END_OF_FIRST_RUN, marks, complete, group) : DT_OK;
}

dt_status dt_replay_agree(bool keep, bool *any_keeps) {
    char *flags = calloc((size_t)dt_world.size, 1);
    const dt_mesh *group = NULL;
    dt_status status = flags ? find_group(innermost, flags, &group) : dt_no_memory();
    *any_keeps = keep;
    if (status == DT_OK && group) {
        status = dt_comm_all_gather(group, END_OF_FIRST_RUN, &(char){(char)keep}, 1, flags);
        *any_keeps = memchr(flags, 1, (size_t)group->size) != NULL;
    }
    free(flags);
    return status;
}

static void end_first_run(dt_replay *replay, bool keep) {
    if (keep) {
        dt_inputs_clear(&replay->inputs);
        dt_selection_clear(&replay->selection);
        return;
    }
    dt_selection_prune(&replay->selection);
    dt_inputs_seal(&replay->inputs);
    for (int64_t i = 0; i < replay->places.count; i++) {
        dt_tensor_release(replay->places.items[i].made.tensor);
        replay->places.items[i].made.tensor = NULL;
    }
}

dt_status dt_replay_close(bool finished, bool keep) {
    dt_replay *replay = innermost;
    dt_status status = DT_OK;
    if (replay->next < 0) {
        end_first_run(replay, keep);
    } else {
        status = dt_inputs_return(&replay->inputs);
    }
    bool short_of_values = finished && replay->next >= 0 && replay->next < replay->places.count;
    make_innermost(replay->outer);
    release_replay(replay);
    return short_of_values ? diverged() : status;
}

int64_t dt_replay_callback(const dt_replay *replay) {
    return replay->callback->number;
}
