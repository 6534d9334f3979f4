/* The private entry points for the REPL. */
#ifndef DT_API_PRIVATE_PROMPT_H
#define DT_API_PRIVATE_PROMPT_H

#include "api/private.h"

/* From now on SIGINT calls `set_hook(state, hook, mask, 1)`, which must be safe in a signal
 * handler, as lua_sethook is. SIGUSR1 does that and calls dt_interrupt. */
DT_API void dt_hook_on_interrupt(int (*set_hook)(void *, void *, int, int), void *state, void *hook,
                                 int mask);

/* Gives 0 from a failed exchange until the next epoch. */
DT_API int32_t dt_can_communicate(void);

#endif
