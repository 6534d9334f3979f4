/* Keeping values for backward, noticing writes to them, and collecting them from a replay. */
#include "autograd/saved.h"

#include <stdlib.h>

#include "base/list.h"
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
    DT_LIST(dt_saved) watched;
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
    for (int64_t i = 0; i < replay->watched.count; i++) {
        dt_tensor_release(replay->watched.items[i].tensor);
    }
    dt_callback_release(replay->callback);
    free(replay->places.items);
    free(replay->watched.items);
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
    bool own = tensor->storage->serial >= replay->start;
    DT_TRY(DT_LIST_ADD(&replay->places, ((place){.spec = tensor->spec, .awaited = own})));
    dt_spec_retain(tensor->spec);
    if (!own) {
        return keep(tensor, saved);
    }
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

static dt_status check_unchanged(const dt_saved *saved, const char *user) {
    if (!saved->tensor || dt_tensor_origin(saved->tensor)->storage->version == saved->version) {
        return DT_OK;
    }
    const dt_spec *spec = saved->tensor->spec;
    return dt_invalid("a %s tensor of shape %s, which %s needs for its gradient, has been changed "
                      "in place since; change a clone() of it, or do so after backward",
                      dt_dtype_name(spec->dtype), dt_shape_text((int)spec->ndim, spec->shape).chars,
                      user);
}

dt_status dt_saved_check(const dt_saved *saved, const char *user) {
    for (int64_t i = 0; saved->replay && i < saved->replay->watched.count; i++) {
        DT_TRY(check_unchanged(&saved->replay->watched.items[i], "dt.recompute"));
    }
    return check_unchanged(saved, user);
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

dt_status dt_replay_open(int64_t callback) {
    dt_replay *replay = calloc(1, sizeof *replay);
    if (!replay || dt_callback_new(callback, &replay->callback) != DT_OK) {
        free(replay);
        return dt_no_memory();
    }
    replay->start = dt_storages_made;
    dt_replay_reopen(replay);
    replay->next = -1;
    return DT_OK;
}

void dt_replay_reopen(dt_replay *replay) {
    replay->references++;
    replay->next = 0;
    replay->outer = innermost;
    innermost = replay;
}

dt_status dt_replay_close(bool finished) {
    dt_replay *replay = innermost;
    bool short_of_values = finished && replay->next >= 0 && replay->next < replay->places.count;
    innermost = replay->outer;
    release_replay(replay);
    return short_of_values ? diverged() : DT_OK;
}

int64_t dt_replay_callback(const dt_replay *replay) {
    return replay->callback->number;
}

static bool watches(const dt_replay *replay, const dt_storage *storage) {
    for (int64_t i = replay->watched.count - 1; i >= 0; i--) {
        if (replay->watched.items[i].tensor->storage == storage) {
            return true;
        }
    }
    return false;
}

dt_status dt_replay_watch(const dt_tensor *tensor) {
    for (dt_replay *replay = innermost; replay && replay->next < 0; replay = replay->outer) {
        const dt_tensor *origin = dt_tensor_origin(tensor);
        if (origin->storage->serial < replay->start && !watches(replay, origin->storage)) {
            DT_TRY(DT_LIST_ADD(&replay->watched, (dt_saved){0}));
            dt_status status = keep(origin, &replay->watched.items[replay->watched.count - 1]);
            replay->watched.count -= status != DT_OK;
            DT_TRY(status);
        }
    }
    return DT_OK;
}
