/* Values that backward needs: kept, or made again by replaying the code that made them. */
#ifndef DT_AUTOGRAD_SAVED_H
#define DT_AUTOGRAD_SAVED_H

#include "dispatch/op.h"

/* Names a function of the script, which C never calls: it asks for that by number. */
typedef struct dt_callback dt_callback;

dt_status dt_callback_new(int64_t number, dt_callback **result);
int64_t dt_callback_number(const dt_callback *callback);
void dt_callback_release(dt_callback *callback);

/* A number that nothing will ask for again, or 0. Each is given once. */
int64_t dt_callback_take_released(void);

/* A stretch of the script whose own tensors are not kept. */
typedef struct dt_replay dt_replay;

typedef struct dt_saved {
    dt_tensor *tensor; /* NULL while it awaits its replay */
    uint64_t version;  /* of its origin's storage */
    dt_replay *replay;
    int64_t index; /* among the values that the stretch saves */
} dt_saved;

static inline bool dt_saved_exists(const dt_saved *saved) {
    return saved->tensor || saved->replay;
}

dt_status dt_saved_set(const dt_tensor *tensor, dt_saved *saved);
void dt_saved_clear(dt_saved *saved);

/* Fails if the value, or one that its replay reads, has been written since. */
dt_status dt_saved_check(const dt_saved *saved, const char *user);

/* Gives the replay that must run before the value can be had, or else NULL. */
dt_replay *dt_saved_fetch(dt_saved *saved);

/* Stretches nest. One is opened for its first run, and reopened for its replay. */
dt_status dt_replay_open(int64_t callback);
void dt_replay_reopen(dt_replay *replay);
int64_t dt_replay_callback(const dt_replay *replay);

/* After opening: which results the first run keeps for the replay. See selection.h. */
dt_status dt_replay_select(bool products, bool collectives, const dt_op *const *ops, int count);

/* After reopening: gives older tensors that the first run wrote the values that it found in them,
 * until the stretch is closed. */
dt_status dt_replay_rewind(void);

/* Whether the first run has given an older tensor a new history, which a replay cannot do again. */
bool dt_replay_rewrote(void);

/* Before a first run is closed: whether any rank of the meshes that it used must keep its values.
 * All then do, since a replay on only some of them would make calls that the others do not. */
dt_status dt_replay_agree(bool keep, bool *any_keeps);

/* With `keep`, the values of a first run stay, and there will be no replay. */
dt_status dt_replay_close(bool finished, bool keep);

#endif
