/* Links between the ranks of one host: a ring of frames per sender and receiver, in an MPI
 * shared-memory window. A ring is small enough to stay in the cache while a tensor streams by. */
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/statvfs.h>

#include "base/clock.h"
#include "comm/link.h"
#include "comm/peer_memory.h"
#include "comm/stores.h"
#include "device/cpu/cpu.h"
#include "device/cpu/move.h"

enum {
    RING_HEADER = 128,        /* the receiver's count, away from lines that the sender writes */
    SMALLEST_USEFUL = 4096,   /* below this capacity, messages are faster */
    WINDOW_LIMIT = 256 << 20, /* per host */
    SMALL_FRAME = 8 << 10,
    LARGE_FRAME = 32 << 10, /* from here it matters how a frame is written */
    PAGE = 4096
};

/* A frame is ready when the low half of its `transport` word holds its number, counted from 1. The
 * high half tells how many frames its sender has consumed, which spares the receiver a look at the
 * other ring's count. All counts wrap around. */
typedef struct window_link {
    char *out;
    char *in;
    uint32_t sent;
    uint32_t known_consumed; /* by the peer */
    uint32_t consumed;
    bool is_being_read; /* this rank's memory, through direct frames */
    dt_stores stores;
} window_link;

static MPI_Win window = MPI_WIN_NULL;
static window_link *links; /* by world rank */
static size_t frame_stride;
static double reserved_at; /* when the large frame that is being filled was handed out */

static size_t ring_bytes(size_t capacity) {
    return RING_HEADER + DT_LINK_DEPTH * dt_frame_stride(capacity);
}

static dt_frame *frame_at(char *ring, uint32_t number) {
    return (dt_frame *)(ring + RING_HEADER + number % DT_LINK_DEPTH * frame_stride);
}

static _Atomic uint64_t *shared(void *word) {
    return word;
}

static uint32_t count_unread(window_link *link) {
    link->known_consumed = (uint32_t)atomic_load_explicit(shared(link->out), memory_order_acquire);
    return link->sent - link->known_consumed;
}

static bool has_room(const window_link *link) {
    return link->sent - link->known_consumed < DT_LINK_DEPTH;
}

static dt_status reserve(int peer, size_t data_bytes, dt_frame **frame) {
    window_link *link = &links[peer];
    bool room = has_room(link) || count_unread(link) < DT_LINK_DEPTH;
    *frame = room ? frame_at(link->out, link->sent) : NULL;
    if (room && data_bytes >= LARGE_FRAME) {
        dt_cpu_write_past_caches((*frame)->data,
                                 dt_stores_stream_next(&link->stores) ? data_bytes : 0);
        reserved_at = dt_seconds();
    }
    return DT_OK;
}

/* The reader's cache still has the lines of the next frame. After a small one, as many of those are
 * taken back while this rank waits for the answer. */
static dt_status send_frame(int peer, size_t data_bytes) {
    window_link *link = &links[peer];
    dt_frame *frame = frame_at(link->out, link->sent++);
    link->is_being_read |= frame->form == DT_FRAME_DIRECT;
    atomic_store_explicit(shared(&frame->transport), (uint64_t)link->consumed << 32 | link->sent,
                          memory_order_release);
    if (data_bytes <= SMALL_FRAME && has_room(link)) {
        dt_cpu_prefetch_to_write(frame_at(link->out, link->sent)->data, data_bytes);
    }
    if (data_bytes >= LARGE_FRAME) {
        dt_stores_note(&link->stores, (dt_seconds() - reserved_at) / (double)data_bytes);
    }
    return DT_OK;
}

static dt_status flush(int peer, bool *done) {
    window_link *link = &links[peer];
    link->is_being_read = link->is_being_read && count_unread(link) > 0;
    *done = !link->is_being_read;
    return DT_OK;
}

static dt_status peek(int peer, const dt_frame **frame) {
    window_link *link = &links[peer];
    dt_frame *next = frame_at(link->in, link->consumed);
    uint64_t word = atomic_load_explicit(shared(&next->transport), memory_order_acquire);
    *frame = (uint32_t)word == link->consumed + 1 ? next : NULL;
    if (*frame && (int32_t)((uint32_t)(word >> 32) - link->known_consumed) > 0) {
        link->known_consumed = (uint32_t)(word >> 32);
    }
    return DT_OK;
}

static dt_status consume(int peer) {
    window_link *link = &links[peer];
    atomic_store_explicit(shared(link->in), ++link->consumed, memory_order_release);
    return DT_OK;
}

const dt_transport dt_window_transport = {reserve, send_frame, flush, peek, consume};

void dt_window_revoke(void) {
    for (int peer = 0; links && peer < dt_world.size; peer++) {
        for (uint32_t number = 0; links[peer].is_being_read && number < DT_LINK_DEPTH; number++) {
            dt_frame *frame = frame_at(links[peer].out, number);
            if (frame->form == DT_FRAME_DIRECT) {
                frame->form = DT_FRAME_REVOKED;
            }
        }
        links[peer].is_being_read = false;
    }
    atomic_thread_fence(memory_order_seq_cst); /* before any write to what they point at */
}

/* Touching a page that /dev/shm has no room for kills the process, so the window takes at most a
 * quarter of what is free. Containers often have only 64 MiB, which Open MPI needs too. */
size_t dt_window_fit(int host_ranks, size_t wanted) {
    struct statvfs space;
    if (statvfs("/dev/shm", &space) != 0) {
        return 0;
    }
    size_t budget = space.f_bavail / 4 * space.f_frsize;
    budget = budget < WINDOW_LIMIT ? budget : WINDOW_LIMIT;
    size_t capacity = wanted;
    while (ring_bytes(capacity) * (size_t)host_ranks * (size_t)host_ranks > budget) {
        capacity = capacity / 16 * 8;
        if (capacity < SMALLEST_USEFUL) {
            return 0;
        }
    }
    return capacity;
}

/* The rings that a rank reads lie in its part of the window, by the sender's rank on the host. */
static dt_status ring_of(int receiver, int sender, char **ring) {
    MPI_Aint bytes;
    int unit;
    char *part;
    DT_TRY(dt_mpi(MPI_Win_shared_query(window, receiver, &bytes, &unit, &part)));
    part += -(uintptr_t)part % PAGE; /* mappings start on a page, so every rank rounds alike */
    *ring = part + (size_t)sender * ring_bytes(dt_setup.frame_capacity);
    return DT_OK;
}

static dt_status connect_links(MPI_Comm host, int size, int32_t *ranks) {
    int me;
    DT_TRY(dt_mpi(MPI_Comm_rank(host, &me)));
    DT_TRY(dt_mpi(MPI_Allgather(&dt_world.rank, 1, MPI_INT32_T, ranks, 1, MPI_INT32_T, host)));
    for (int other = 0; other < size; other++) {
        window_link *link = &links[ranks[other]];
        DT_TRY(ring_of(other, me, &link->out));
        DT_TRY(ring_of(me, other, &link->in));
        atomic_store(shared(link->in), 0);
        for (uint32_t number = 0; number < DT_LINK_DEPTH; number++) {
            atomic_store(shared(&frame_at(link->in, number)->transport), 0);
        }
    }
    return dt_peer_memory_open(host, size, ranks); /* which no rank leaves before all have come */
}

dt_status dt_window_open(MPI_Comm host) {
    int size;
    DT_TRY(dt_mpi(MPI_Comm_size(host, &size)));
    frame_stride = dt_frame_stride(dt_setup.frame_capacity);
    MPI_Aint bytes = (MPI_Aint)((size_t)size * ring_bytes(dt_setup.frame_capacity) + PAGE);
    void *base;
    int made =
        MPI_Win_allocate_shared(bytes, 1, MPI_INFO_NULL, host, &base, &window) == MPI_SUCCESS;
    DT_TRY(dt_mpi(MPI_Allreduce(MPI_IN_PLACE, &made, 1, MPI_INT, MPI_LAND, host)));
    if (!made) {
        window = MPI_WIN_NULL; /* freeing it would wait for the ranks that have none */
        return DT_OK;
    }
    links = calloc((size_t)dt_world.size, sizeof *links);
    int32_t *ranks = malloc((size_t)size * sizeof *ranks);
    dt_status status = links && ranks ? connect_links(host, size, ranks) : dt_no_memory();
    free(ranks);
    return status;
}

bool dt_window_reaches(int peer) {
    return links && links[peer].in;
}

void dt_window_close(void) {
    if (window != MPI_WIN_NULL) {
        MPI_Win_free(&window);
    }
    dt_peer_memory_close();
    free(links);
    links = NULL;
}
