/* A primitive's work on this rank's pieces. */
#ifndef DT_DISPATCH_LAUNCH_H
#define DT_DISPATCH_LAUNCH_H

#include "cost/cost.h"
#include "dispatch/decide.h"
#include "tensor/work.h"

/* `inputs` has the call's tensors in the decided layouts, by position. The work's tensors are the
 * results, and then those inputs. */
dt_status dt_launch_primitive(const dt_call *call, const dt_decision *decision,
                              dt_tensor *const *inputs, dt_tensor *const *results);

/* The demand of any work on a rank that holds these pieces of its tensors. Both arrays go by the
 * work's positions, and a spec is NULL where that has no tensor. */
dt_demand dt_work_demand(const dt_work *work, const dt_spec *const *specs, const dt_piece *pieces);

/* Whether its FLOPs may differ between ranks whose pieces have the same shapes. */
bool dt_work_is_positional(const dt_work *work);

/* Whether it is a primitive whose row says `on_host`. */
bool dt_work_is_on_host(const dt_work *work);

/* Whether it is a primitive that is one call of its device's `map` or `copy`. */
bool dt_work_is_elementwise(const dt_work *work);

/* Whether it is that, or a primitive whose row has `sides`. */
bool dt_work_may_fuse(const dt_work *work);

/* The sides on which the latter takes a fused map. Its tensors need no memory. */
unsigned dt_work_sides(const dt_work *work);

/* A hash of the numbers and lists that a primitive's work was given; 0 for other work. */
uint64_t dt_work_hash_attributes(const dt_work *work);

#endif
