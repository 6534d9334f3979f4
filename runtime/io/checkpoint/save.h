/* Saving a checkpoint. Every rank of the job makes these calls, and all get the same outcome. */
#ifndef DT_IO_CHECKPOINT_SAVE_H
#define DT_IO_CHECKPOINT_SAVE_H

#include "io/checkpoint/roster.h"

/* With `async` it returns once it has copied the data, and dt_checkpoint_finish gives the outcome.
 * No other save may be unfinished. The items are reordered. */
dt_status dt_checkpoint_store(const char *path, dt_item *items, int64_t count, bool async);

/* Waits for the async save, if there is one. */
dt_status dt_checkpoint_finish(void);

#endif
