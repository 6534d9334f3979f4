/* Backward: running the tape from a root to the leaves. C never calls the script, so a pass stops
 * when it needs something of it, and is resumed. */
#ifndef DT_AUTOGRAD_BACKWARD_H
#define DT_AUTOGRAD_BACKWARD_H

#include "autograd/node.h"

typedef struct dt_pass dt_pass;

typedef enum dt_need {
    DT_NEED_NOTHING,    /* the pass is complete */
    DT_NEED_COLLECTION, /* of dead tensors */
    DT_NEED_REPLAY,     /* run the callback, and then call dt_replay_close */
    DT_NEED_ANSWER      /* run the callback on the question, and give dt_pass_answer its results */
} dt_need;

/* `grad` may be NULL for a root of one element. */
dt_status dt_pass_open(dt_tensor *root, dt_tensor *grad, bool sync, bool retain, bool atomic,
                       dt_pass **result);
dt_status dt_pass_resume(dt_pass *pass, dt_need *need, int64_t *callback);
void dt_pass_close(dt_pass *pass);

/* The gradients of a custom op's results, and then the tensors that it saved. Gives NULL in place
 * of those that are not there. */
dt_status dt_pass_question(dt_pass *pass, int index, dt_tensor **result);

/* A gradient, or no tensor, for each of the custom op's arguments. */
dt_status dt_pass_answer(dt_pass *pass, const dt_operand *grads);

#endif
