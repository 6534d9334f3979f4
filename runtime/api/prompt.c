/* Entry points for the REPL, whose signal handler cannot be written in Lua. */
#include <signal.h>

#include "api/private_prompt.h"
#include "comm/progress.h"

static struct {
    int (*set_hook)(void *, void *, int, int);
    void *state;
    void *hook;
    int mask;
} interpreter;

static void on_signal(int number) {
    interpreter.set_hook(interpreter.state, interpreter.hook, interpreter.mask, 1);
    if (number == SIGUSR1) {
        dt_interrupt();
    }
}

void dt_hook_on_interrupt(int (*set_hook)(void *, void *, int, int), void *state, void *hook,
                          int mask) {
    interpreter.set_hook = set_hook;
    interpreter.state = state;
    interpreter.hook = hook;
    interpreter.mask = mask;
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGUSR1, &action, NULL);
}

int32_t dt_can_communicate(void) {
    return dt_exchanges_failure == DT_OK;
}
