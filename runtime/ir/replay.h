/* Calling a program again. */
#ifndef DT_IR_REPLAY_H
#define DT_IR_REPLAY_H

#include "ir/program.h"

/* Looks at the programs of one function, newest first, of which those in the mask `eligible` suit
 * the script. Gives the index of the one that all ranks will replay, or -1 if all record another.
 */
dt_status dt_program_choose(dt_program *const *programs, int program_count, uint32_t eligible,
                            dt_tensor *const *arguments, int count, int32_t *chosen);

/* The arguments must fit. `results` has room for all. */
dt_status dt_program_replay(dt_program *program, dt_tensor *const *arguments, dt_tensor **results);

/* For a program whose bound buffers have their anchors: whether they share memory, with each other
 * and with captured ones, as they did at first. With `noting`, this is that first time. */
bool dt_find_twins(dt_program *program, bool noting);

/* Releases the anchors that last only for a call. */
void dt_unbind(dt_program *program);

#endif
