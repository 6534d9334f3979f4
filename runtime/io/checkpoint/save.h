/* Saving a checkpoint. Every rank of the job makes these calls, and all get the same outcome. */
#ifndef DT_IO_CHECKPOINT_SAVE_H
#define DT_IO_CHECKPOINT_SAVE_H

#include "io/checkpoint/save_plan.h"

/* With `async` it returns once it has copied the data, and dt_checkpoint_finish gives the outcome.
 * No other save may be unfinished. The items are reordered. */
dt_status dt_checkpoint_store(const char *path, dt_item *items, int64_t count, bool async);

/* Waits for the async save, if there is one. */
dt_status dt_checkpoint_finish(void);

/* The same for a rank that has failed and is about to exit. It does not communicate, waits no
 * longer than the timeout, and fails if a save was dropped. */
dt_status dt_checkpoint_finish_alone(void);

#endif
