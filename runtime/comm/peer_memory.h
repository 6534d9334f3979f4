/* Views of the blocks that the other ranks of this host have shared: see device/cpu/sharing.h. */
#ifndef DT_COMM_PEER_MEMORY_H
#define DT_COMM_PEER_MEMORY_H

#include "comm/world_mpi.h"

/* Collective over the `size` ranks of a host, whose world ranks are `ranks`. Either each of them
 * gets a view of every other, or none gets any. */
dt_status dt_peer_memory_open(MPI_Comm host, int size, const int32_t *ranks);
void dt_peer_memory_close(void);

/* The start of a rank's file, for reading, or NULL. That rank then has this one's too. */
const char *dt_peer_memory(int rank);

#endif
