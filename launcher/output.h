/* Merges what the ranks write to one stream, so that no line holds text from two of them.
 *
 * All ranks write to the same socket, and the kernel labels each write with its process. So lines
 * come out in the order in which they were written: one printed before a barrier precedes one
 * printed after it.
 *
 * A line without its newline yet, such as a progress bar, is shown after a moment. That line is
 * then open: its writer's text passes straight through and the others' is held until it ends. */
#ifndef DT_LAUNCHER_OUTPUT_H
#define DT_LAUNCHER_OUTPUT_H

#include "system.h"

#include <signal.h>
#include <sys/types.h>

typedef struct dt_unfinished {
    dt_buffer text;
    double since;
} dt_unfinished;

typedef struct dt_output {
    int entrance; /* the end of the socket that the ranks write to */
    int source;   /* the end that is read here */
    int target;   /* the real stream */
    int error;    /* errno of the write that failed, after which text is dropped */
    int writers;
    int open;                  /* the writer whose line is open, or -1 */
    dt_unfinished *unfinished; /* per writer, the line that has not been shown */
    dt_buffer held;            /* whole lines that wait for the open one */
    double held_since;
} dt_output;

/* Names the writer, from 0, that a process counts as. */
typedef int dt_writer_of(pid_t process);

/* Once set, a write that a signal interrupts is given up. */
extern volatile sig_atomic_t dt_output_abandoned;

void dt_output_open(dt_output *output, int target, int writers);

/* Passes on some of what has arrived. Returns the time by which to call again, or INFINITY. */
double dt_output_pump(dt_output *output, dt_writer_of *writer_of);

/* Refuses further text, and passes on all that has arrived. */
void dt_output_finish(dt_output *output, dt_writer_of *writer_of);

/* Writes the launcher's own text, on a new line. */
void dt_output_say(dt_output *output, const dt_buffer *text);

#endif
