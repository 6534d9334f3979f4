/* Which ranks a step joins, and whether it is a collective that a library can run as one call.
 * Every member of a group reaches the same answers, from the two specs alone. */
#ifndef DT_RESHARD_COLLECTIVE_H
#define DT_RESHARD_COLLECTIVE_H

#include "layout/spec.h"

typedef enum dt_collective_kind {
    DT_SEND_RECEIVE, /* anything else, such as uneven pieces */
    DT_BROADCAST,
    DT_ALL_GATHER,
    DT_REDUCE_SCATTER,
    DT_ALL_REDUCE
} dt_collective_kind;

typedef struct dt_collective {
    const dt_mesh *group; /* 1-D, with ascending ranks; NULL if nothing moves between them */
    dt_collective_kind kind;
    int root;      /* of a broadcast, as a position of the group */
    int64_t count; /* the elements in one member's part */
    bool repeated; /* other groups reduce the same terms, and must get the same bits */
} dt_collective;

/* The axes of from's mesh along which a step may move data: all of them if it changes the mesh. */
unsigned dt_moving_axes(const dt_spec *from, const dt_spec *to);

/* The ranks that differ from `rank` only on those axes, or all those of both meshes if they are
 * two. NULL if the rank is in neither. */
dt_status dt_group_along(const dt_spec *from, const dt_spec *to, unsigned axes, int32_t rank,
                         const dt_mesh **group);

/* For the move as one step, even if its plan has two. */
dt_status dt_collective_find(const dt_spec *from, const dt_spec *to, int32_t rank,
                             dt_collective *result);

#endif
