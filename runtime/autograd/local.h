/* Gradients at the border between distributed and plain tensors.
 *
 * Local code cannot tell what its gradients mean, so each carries its `dt_partial_axes`. One that
 * entered through a Shard or Partial axis is a summand: the other ranks of that axis hold the rest.
 * One that entered through a Replicate axis is whole. Gradients with different partial axes are
 * kept apart until they leave local code, where those axes give their layout. */
#ifndef DT_AUTOGRAD_LOCAL_H
#define DT_AUTOGRAD_LOCAL_H

#include "autograd/node.h"
#include "dispatch/chain.h"

/* All zeros is whole on every rank of the job, and is also right for a distributed gradient. */
typedef struct dt_partial_axes {
    const dt_mesh *mesh;
    unsigned summed; /* the axes on which it is a summand */
    bool unknown;
} dt_partial_axes;

static inline bool dt_same_partial_axes(dt_partial_axes a, dt_partial_axes b) {
    return a.mesh == b.mesh && a.summed == b.summed && a.unknown == b.unknown;
}

/* Records that `piece`, a new tensor, is this rank's part of `whole`, or stands in for it outside
 * the mesh. `declared` is the layout of the piece's gradients, or NULL. */
dt_status dt_record_to_local(dt_tensor *whole, dt_tensor *piece, const dt_placement *declared);

/* The reverse. `anchors` are results of the function above. They join the graph whether or not this
 * rank's piece came from them, so that ranks whose local code differs still meet in backward. */
dt_status dt_record_from_local(dt_tensor *piece, dt_tensor *whole, const dt_placement *declared,
                               const dt_operand *anchors, int anchor_count);

/* The backward of each. `grad` may have no tensor for an anchor. */
dt_operand dt_gradient_of_whole(dt_chain *c, const dt_node *to_local, dt_operand grad,
                                dt_partial_axes partial);
dt_operand dt_gradient_of_piece(dt_chain *c, const dt_node *from_local, dt_operand grad,
                                dt_partial_axes *partial);

/* For a plain 0-d operand of a distributed op, which counts as replicated. */
dt_operand dt_gradient_of_plain(dt_chain *c, const dt_spec *plain, dt_operand grad,
                                dt_partial_axes *partial);

#endif
