/* Calling a program again. */
#ifndef DT_IR_REPLAY_H
#define DT_IR_REPLAY_H

#include "ir/program.h"

typedef enum dt_fit {
    DT_FIT_NONE,   /* its distributed arguments were different, which all ranks can tell */
    DT_FIT_GLOBAL, /* they were alike, but something differs on this rank */
    DT_FIT_WHOLE
} dt_fit;

dt_status dt_program_fit(dt_program *program, dt_tensor *const *arguments, int count, bool eligible,
                         dt_fit *fit);

/* Each rank of `latest`'s group gives the mask of its programs that fit, and gets that of
 * those which fit on all. If none does, or if their inputs differ, it is 0, and all record another.
 */
dt_status dt_program_agree(const dt_program *latest, dt_program *const *programs,
                           dt_tensor *const *arguments, int count, uint32_t *fitting);

/* The arguments must fit. `results` has room for all. */
dt_status dt_program_replay(dt_program *program, dt_tensor *const *arguments, dt_tensor **results);

/* For a program whose bound buffers have their anchors: whether they share memory, with each other
 * and with captured ones, as they did at first. With `noting`, this is that first time. */
bool dt_find_twins(dt_program *program, bool noting);

/* Releases the anchors that last only for a call. */
void dt_unbind(dt_program *program);

#endif
