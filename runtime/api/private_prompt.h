/* The private entry points for the REPL. */
#ifndef DT_API_PRIVATE_PROMPT_H
#define DT_API_PRIVATE_PROMPT_H

#include "api/private.h"

/* From now on SIGINT and SIGUSR2 ask this rank to stop. They call `set_hook(state, hook, mask,
 * count)`, which must be safe in a signal handler, as lua_sethook is. SIGUSR1 also calls
 * dt_interrupt. This forgets any earlier request, so all ranks call it between the same lines. */
DT_API void dt_hook_on_interrupt(int (*set_hook)(void *, void *, int, int), void *state, void *hook,
                                 int mask);

/* Before that: maps the file through which the ranks compare their progress. See stopping.c. */
DT_API dt_status dt_open_progress(const char *path);

/* Whether this rank has left the code of the running line. */
DT_API void dt_set_line_ended(int32_t ended);

typedef enum dt_stop_advice {
    DT_GO_ON,
    DT_MAY_PAUSE, /* at the first place that is outside a library call */
    DT_MUST_STOP
} dt_stop_advice;

/* For the hook. It also sets how soon that runs again. */
DT_API dt_stop_advice dt_advise_stop(void);

/* Waits until all ranks have paused at one point, or until another is further on. Says whether to
 * stop. */
DT_API int32_t dt_pause_for_stop(void);

/* Gives 0 from a failed exchange until the next epoch. */
DT_API int32_t dt_can_communicate(void);

/* For :rescue. Setting it declares that the ranks' pieces belong together, whatever they hold. */
DT_API dt_status dt_get_identity(dt_handle tensor, uint64_t *identity);
DT_API dt_status dt_reset_identity(dt_handle tensor, const char *seed, size_t bytes);

#endif
