/* Links: ordered, non-blocking streams of bounded frames between two ranks. A transport only moves
 * bytes. Frames are filled and read in place, so packing and reducing need no other buffer. */
#ifndef DT_COMM_LINK_H
#define DT_COMM_LINK_H

#include "comm/world_mpi.h"

/* What a frame's data is. Only the window's frames are ever direct. */
enum {
    DT_FRAME_PACKED,
    DT_FRAME_DIRECT, /* where the chunk lies in the sender's memory */
    DT_FRAME_REVOKED /* the same, but the sender has failed, and may have reused that memory */
};

/* What a rank believes that it is doing. The text is in a message's first frame only. It is read
 * only in a dispute, so it comes first, where it keeps off the cache line that the reader polls. */
typedef struct dt_frame {
    char text[DT_MAX_CALL_TEXT];
    uint64_t transport; /* the link's own word */
    uint32_t sequence;  /* of the message, between these two ranks */
    _Atomic uint32_t form;
    uint64_t digest;
    uint64_t identity;
    uint64_t site;
    char data[]; /* aligned to a cache line */
} dt_frame;

_Static_assert(offsetof(dt_frame, data) == sizeof(dt_frame),
               "a chunk's frame ends where it starts");

/* `reserve` and `peek` give NULL when they would have to wait. */
typedef struct dt_transport {
    dt_status (*reserve)(int peer, size_t data_bytes, dt_frame **frame);
    dt_status (*send)(int peer, size_t data_bytes);
    dt_status (*flush)(int peer, bool *done); /* whether frames need no more calls to arrive */
    dt_status (*peek)(int peer, const dt_frame **frame);
    dt_status (*consume)(int peer);
} dt_transport;

enum {
    DT_LINK_DEPTH = 4
}; /* frames in flight, each way; messages may have more */

static inline size_t dt_frame_stride(size_t capacity) {
    return sizeof(dt_frame) + (capacity + 63) / 64 * 64;
}

extern const dt_transport dt_message_transport;
dt_status dt_messages_open(MPI_Comm world);
void dt_messages_close(void);

extern const dt_transport dt_window_transport;

/* The largest capacity up to `wanted` for which a host's rings fit its shared memory, or 0. */
size_t dt_window_fit(int host_ranks, size_t wanted);

/* Collective over the ranks of a host. If the window cannot be had, it reaches no peer. */
dt_status dt_window_open(MPI_Comm host);
bool dt_window_reaches(int peer);

/* A direct frame is flushed only when it has been read. This revokes those that have not. */
void dt_window_revoke(void);
void dt_window_close(void);

#endif
