/* Keeping the runtime's exit handler ahead of those of its libraries. */
#include "base/exit.h"

#include <stdlib.h>

static void (*current)(int status, void *unused);

dt_status dt_set_exit_handler(void (*handler)(int status, void *unused)) {
    current = handler;
    return dt_renew_exit_handler();
}

dt_status dt_renew_exit_handler(void) {
    return !current || on_exit(current, NULL) == 0 ? DT_OK : dt_no_memory();
}
