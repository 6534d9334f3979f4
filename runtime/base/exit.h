/* The one function that the runtime runs when the process exits. */
#ifndef DT_BASE_EXIT_H
#define DT_BASE_EXIT_H

#include "base/status.h"

/* The handler gets the exit status, and may be called several times. */
dt_status dt_set_exit_handler(void (*handler)(int status, void *unused));

/* Exit handlers run last to first. Call this after starting a library that the handler needs, so
 * that it runs before the library's own. */
dt_status dt_renew_exit_handler(void);

#endif
