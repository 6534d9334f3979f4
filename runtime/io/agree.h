/* Turning a failure on one rank into the same error on all. */
#ifndef DT_IO_AGREE_H
#define DT_IO_AGREE_H

#include "layout/mesh.h"

/* Gives every rank of a mesh (NULL for the whole job) the status and the text of the first that has
 * failed. `what` is the signature. */
dt_status dt_agree(const dt_mesh *mesh, const char *what, dt_status mine);

#endif
