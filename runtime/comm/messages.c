/* Links over MPI messages. Frames are small, so MPI's int counts limit no transfer. */
#include <stdlib.h>

#include "base/numbers.h"
#include "comm/link.h"

/* A frame takes a round trip between the two MPI libraries, and a rank that computes calls its own
 * only every few milliseconds. So a link needs many frames in flight, unless a rank has many links.
 */
enum {
    MOST_DEPTH = 32,
    FRAMES_PER_RANK = 256
};

/* Buffers are used in turn. Receives stay posted, and MPI matches them in order. */
typedef struct message_link {
    MPI_Request sends[MOST_DEPTH];
    MPI_Request receives[MOST_DEPTH];
    int next_send;
    int next_receive;
    char *buffers;
} message_link;

static MPI_Comm communicator;
static message_link *links;
static int depth;

static dt_frame *buffer(const message_link *link, bool incoming, int slot) {
    size_t index = (size_t)slot + (incoming ? (size_t)depth : 0);
    return (dt_frame *)(link->buffers + index * dt_frame_stride(dt_setup.frame_capacity));
}

static dt_status post_receive(int peer, int slot) {
    message_link *link = &links[peer];
    return dt_mpi(MPI_Irecv(buffer(link, true, slot),
                            (int)(sizeof(dt_frame) + dt_setup.frame_capacity), MPI_BYTE, peer, 0,
                            communicator, &link->receives[slot]));
}

/* A link gets its buffers when it is first used. */
static dt_status connect_link(int peer) {
    message_link *link = &links[peer];
    if (link->buffers) {
        return DT_OK;
    }
    link->buffers = aligned_alloc(64, dt_frame_stride(dt_setup.frame_capacity) * 2 * (size_t)depth);
    if (!link->buffers) {
        return dt_no_memory();
    }
    for (int slot = 0; slot < depth; slot++) {
        link->sends[slot] = MPI_REQUEST_NULL;
        DT_TRY(post_receive(peer, slot));
    }
    return DT_OK;
}

static dt_status reserve(int peer, size_t data_bytes, dt_frame **frame) {
    (void)data_bytes;
    DT_TRY(connect_link(peer));
    message_link *link = &links[peer];
    int done;
    DT_TRY(dt_mpi(MPI_Test(&link->sends[link->next_send], &done, MPI_STATUS_IGNORE)));
    *frame = done ? buffer(link, false, link->next_send) : NULL;
    return DT_OK;
}

static dt_status send_frame(int peer, size_t data_bytes) {
    message_link *link = &links[peer];
    int slot = link->next_send;
    link->next_send = (slot + 1) % depth;
    return dt_mpi(MPI_Isend(buffer(link, false, slot), (int)(sizeof(dt_frame) + data_bytes),
                            MPI_BYTE, peer, 0, communicator, &link->sends[slot]));
}

static dt_status flush(int peer, bool *done) {
    int all;
    DT_TRY(dt_mpi(MPI_Testall(depth, links[peer].sends, &all, MPI_STATUSES_IGNORE)));
    *done = all;
    return DT_OK;
}

static dt_status peek(int peer, const dt_frame **frame) {
    DT_TRY(connect_link(peer));
    message_link *link = &links[peer];
    int done;
    DT_TRY(dt_mpi(MPI_Test(&link->receives[link->next_receive], &done, MPI_STATUS_IGNORE)));
    *frame = done ? buffer(link, true, link->next_receive) : NULL;
    return DT_OK;
}

static dt_status consume(int peer) {
    int slot = links[peer].next_receive;
    links[peer].next_receive = (slot + 1) % depth;
    return post_receive(peer, slot);
}

const dt_transport dt_message_transport = {reserve, send_frame, flush, peek, consume};

dt_status dt_messages_open(MPI_Comm world) {
    communicator = world;
    depth = (int)dt_max(dt_min(FRAMES_PER_RANK / dt_world.size, MOST_DEPTH), DT_LINK_DEPTH);
    links = calloc((size_t)dt_world.size, sizeof *links);
    return links ? DT_OK : dt_no_memory();
}

void dt_messages_close(void) {
    for (int peer = 0; links && peer < dt_world.size; peer++) {
        for (int slot = 0; links[peer].buffers && slot < depth; slot++) {
            if (links[peer].receives[slot] != MPI_REQUEST_NULL) {
                MPI_Cancel(&links[peer].receives[slot]);
                MPI_Wait(&links[peer].receives[slot], MPI_STATUS_IGNORE);
            }
        }
        free(links[peer].buffers);
    }
    free(links);
    links = NULL;
}
