/* Advancing exchanges frame by frame, checking their signatures, and waiting for them. */
#include "comm/exchange.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/settings.h"
#include "comm/link.h"

/* Messages are numbered per peer. One may use a link only when those before it are through. */
typedef struct peer {
    const dt_transport *transport;
    uint64_t posted;
    uint64_t sending;
    uint64_t receiving;
    int lane; /* in the exchange being described, if that lane has this rank */
} peer;

static peer *peers;
static const void **chunks; /* scratch, one per rank */
static dt_exchange *queue;
static bool crowded;
static volatile sig_atomic_t interrupted;

static dt_status failure;
static char failure_text[1024];

dt_status dt_exchanges_open(bool ranks_outnumber_cores) {
    crowded = ranks_outnumber_cores;
    peers = calloc((size_t)dt_world.size, sizeof *peers);
    chunks = calloc((size_t)dt_world.size, sizeof *chunks);
    if (!peers || !chunks) {
        return dt_no_memory();
    }
    for (int rank = 0; rank < dt_world.size; rank++) {
        peers[rank].transport =
            dt_window_reaches(rank) ? &dt_window_transport : &dt_message_transport;
    }
    return DT_OK;
}

static void give_up(dt_status status) {
    failure = status;
    strncpy(failure_text, dt_last_error(), sizeof failure_text - 1);
    queue = NULL;
}

void dt_exchanges_close(void) {
    give_up(dt_fail(DT_ERROR_TRANSPORT, "this rank has left the job"));
}

void dt_interrupt(void) {
    interrupted = 1;
}

/* ---- Describing ---- */

dt_status dt_exchange_init(dt_exchange *exchange, int messages) {
    memset(exchange, 0, offsetof(dt_exchange, few_lanes));
    exchange->lanes = exchange->few_lanes;
    exchange->intakes = exchange->few_intakes;
    if (messages > DT_EXCHANGE_INLINE) {
        dt_lane *lanes = malloc((size_t)messages * (sizeof(dt_lane) + sizeof(dt_intake)));
        if (!lanes) {
            return dt_no_memory();
        }
        exchange->lanes = lanes;
        exchange->intakes = (dt_intake *)(lanes + messages);
    }
    return DT_OK;
}

void dt_exchange_destroy(dt_exchange *exchange) {
    if (exchange->lanes != exchange->few_lanes) {
        free(exchange->lanes);
    }
}

static dt_lane *lane_to(dt_exchange *exchange, int32_t rank) {
    int known = peers[rank].lane;
    if (known >= exchange->lane_count || exchange->lanes[known].rank != rank) {
        peers[rank].lane = exchange->lane_count++;
        exchange->lanes[peers[rank].lane] = (dt_lane){.rank = rank};
    }
    return &exchange->lanes[peers[rank].lane];
}

void dt_exchange_send(dt_exchange *exchange, int index, int32_t rank, size_t bytes) {
    dt_lane *lane = lane_to(exchange, rank);
    lane->send = index;
    lane->bytes = bytes;
}

void dt_exchange_receive(dt_exchange *exchange, int index, const int32_t *ranks, int count,
                         size_t bytes) {
    for (int i = 0; i < count; i++) {
        if (ranks[i] != dt_world.rank) {
            lane_to(exchange, ranks[i])->expected = true;
        }
    }
    exchange->intakes[exchange->intake_count++] =
        (dt_intake){.ranks = ranks, .count = count, .receive = index, .bytes = bytes};
}

void dt_exchange_greet(dt_exchange *exchange, int32_t rank) {
    if (rank != dt_world.rank) {
        lane_to(exchange, rank);
    }
}

void dt_exchange_post(dt_exchange *exchange) {
    for (dt_lane *lane = exchange->lanes; lane < exchange->lanes + exchange->lane_count; lane++) {
        lane->sequence = peers[lane->rank].posted++;
        if (!lane->expected) {
            exchange->intakes[exchange->intake_count++] =
                (dt_intake){.ranks = &lane->rank, .count = 1};
        }
    }
    exchange->unfinished = exchange->lane_count + exchange->intake_count + 1;
    if (failure == DT_OK) {
        dt_exchange **end = &queue;
        while (*end) {
            end = &(*end)->next;
        }
        *end = exchange;
    }
}

/* ---- Advancing ---- */

static size_t next_chunk(size_t bytes, size_t done) {
    return bytes - done < dt_frame_capacity ? bytes - done : dt_frame_capacity;
}

static dt_status send_frame(dt_exchange *exchange, dt_lane *lane, dt_frame *frame) {
    size_t bytes = next_chunk(lane->bytes, lane->sent);
    if (bytes > 0) {
        DT_TRY(exchange->fill(exchange->context, lane->send, lane->sent, bytes, frame->data));
    }
    if (!lane->started) {
        size_t length = strnlen(exchange->signature.text, sizeof frame->text - 1);
        memcpy(frame->text, exchange->signature.text, length);
        frame->text[length] = '\0';
    }
    frame->sequence = lane->sequence;
    frame->digest = exchange->signature.digest;
    frame->identity = exchange->signature.identity;
    lane->started = true;
    lane->sent += bytes;
    return peers[lane->rank].transport->send(lane->rank, bytes);
}

static dt_status advance_lane(dt_exchange *exchange, dt_lane *lane, bool *moved) {
    peer *to = &peers[lane->rank];
    if (lane->finished || to->sending != lane->sequence) {
        return DT_OK;
    }
    if (!lane->started || lane->sent < lane->bytes) {
        dt_frame *frame;
        DT_TRY(to->transport->reserve(lane->rank, &frame));
        if (!frame) {
            return DT_OK;
        }
        DT_TRY(send_frame(exchange, lane, frame));
        *moved = true;
    }
    if (lane->sent == lane->bytes) {
        DT_TRY(to->transport->flush(lane->rank, &lane->finished));
        to->sending += lane->finished;
        exchange->unfinished -= lane->finished;
        *moved = *moved || lane->finished;
    }
    return DT_OK;
}

/* Both ranks word it alike, so that the launcher can print it once. */
static dt_status check_signature(const dt_signature *mine, int rank, const dt_frame *theirs) {
    bool first = dt_world.rank < rank;
    int low = first ? dt_world.rank : rank;
    int high = first ? rank : dt_world.rank;
    if (theirs->digest != mine->digest || theirs->sequence != peers[rank].receiving) {
        int limit = sizeof theirs->text - 1;
        return dt_fail(
            DT_ERROR_MISMATCH,
            "ranks disagree about what comes next\n  rank %d: %.*s\n  rank %d: %.*s\n"
            "Every rank of a mesh must make the same calls that communicate, in the same "
            "order, also when only one needs the result.",
            low, limit, first ? mine->text : theirs->text, high, limit,
            first ? theirs->text : mine->text);
    }
    if (theirs->identity && mine->identity && theirs->identity != mine->identity) {
        return dt_fail(
            DT_ERROR_MISMATCH,
            "ranks %d and %d disagree: they gave different tensors to the same %s\n"
            "Every rank of a mesh must make, change and use its tensors in the same order, and "
            "with the same numbers. For values that differ by rank, use dt.from_local.",
            low, high, mine->text);
    }
    return DT_OK;
}

/* Sets peers[].lane for this exchange, which need not be the latest one described. */
static void index_lanes(const dt_exchange *exchange) {
    for (int i = 0; i < exchange->lane_count; i++) {
        peers[exchange->lanes[i].rank].lane = i;
    }
}

static dt_status collect_chunks(const dt_exchange *exchange, const dt_intake *intake, bool *ready) {
    *ready = true;
    for (int i = 0; i < intake->count; i++) {
        int rank = intake->ranks[i];
        const dt_frame *frame = NULL;
        chunks[i] = NULL;
        if (rank == dt_world.rank) {
            continue;
        }
        if (peers[rank].receiving == exchange->lanes[peers[rank].lane].sequence) {
            DT_TRY(peers[rank].transport->peek(rank, &frame));
        }
        if (frame) {
            DT_TRY(check_signature(&exchange->signature, rank, frame));
            chunks[i] = frame->data;
        } else {
            *ready = false;
        }
    }
    return DT_OK;
}

static dt_status advance_intake(dt_exchange *exchange, dt_intake *intake, bool *moved) {
    bool ready = false;
    if (!intake->finished) {
        DT_TRY(collect_chunks(exchange, intake, &ready));
    }
    if (!ready) {
        return DT_OK;
    }
    size_t bytes = next_chunk(intake->bytes, intake->received);
    if (bytes > 0) {
        DT_TRY(
            exchange->drain(exchange->context, intake->receive, intake->received, bytes, chunks));
    }
    intake->received += bytes;
    intake->finished = intake->received == intake->bytes;
    exchange->unfinished -= intake->finished;
    for (int i = 0; i < intake->count; i++) {
        int rank = intake->ranks[i];
        if (rank != dt_world.rank) {
            DT_TRY(peers[rank].transport->consume(rank));
            peers[rank].receiving += intake->finished;
        }
    }
    *moved = true;
    return DT_OK;
}

/* One frame per lane and intake, so that a chunk is read while it is still in the cache. */
static dt_status advance_all(bool *moved) {
    for (dt_exchange **link = &queue; *link;) {
        dt_exchange *exchange = *link;
        if (exchange->after && exchange->after->unfinished) {
            link = &exchange->next;
            continue;
        }
        index_lanes(exchange);
        for (int i = 0; i < exchange->lane_count; i++) {
            DT_TRY(advance_lane(exchange, &exchange->lanes[i], moved));
        }
        for (int i = 0; i < exchange->intake_count; i++) {
            DT_TRY(advance_intake(exchange, &exchange->intakes[i], moved));
        }
        if (exchange->unfinished > 1) {
            link = &exchange->next;
        } else {
            exchange->unfinished = 0;
            *link = exchange->next;
            *moved = true;
        }
    }
    return DT_OK;
}

void dt_exchanges_poll(void) {
    bool moved = false;
    dt_status status = advance_all(&moved);
    if (status != DT_OK) {
        give_up(status);
    }
}

/* ---- Waiting ---- */

bool dt_exchanges_attend(void) {
    dt_exchanges_poll();
    bool ended = interrupted;
    if (ended) {
        interrupted = 0;
    }
    return ended;
}

double dt_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static dt_status time_out(const dt_exchange *exchange) {
    while (exchange->after && exchange->after->unfinished) {
        exchange = exchange->after;
    }
    dt_text late = {""};
    int count = 0;
    for (const dt_lane *lane = exchange->lanes; lane < exchange->lanes + exchange->lane_count;
         lane++) {
        if (!lane->finished || peers[lane->rank].receiving <= lane->sequence) {
            dt_text_add(&late, "%s%d", count++ ? ", " : "", lane->rank);
        }
    }
    return dt_fail(DT_ERROR_TIMEOUT,
                   "rank %d waited %g s for rank%s %s in: %s\nEither they are waiting in another "
                   "call, or they are slow and --timeout must be raised.",
                   dt_world.rank, dt_config.timeout, count == 1 ? "" : "s", late.chars,
                   exchange->signature.text);
}

typedef struct patience {
    int spins;
    double since;
} patience;

/* Spins while the answer may be microseconds away, then yields the core, then sleeps. */
static dt_status idle(const dt_exchange *exchange, patience *wait) {
    enum {
        SPINS = 500
    };
    if (interrupted) {
        interrupted = 0;
        return dt_fail(DT_ERROR_INTERRUPTED, "interrupted in: %s", exchange->signature.text);
    }
    if (!crowded && wait->spins < SPINS) {
        wait->spins++;
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
        return DT_OK;
    }
    double now = dt_seconds();
    wait->since = wait->since > 0 ? wait->since : now;
    double waited = now - wait->since;
    if (waited > dt_config.timeout) {
        return time_out(exchange);
    }
    if (waited < 0.01) {
        sched_yield();
    } else {
        nanosleep(&(struct timespec){.tv_nsec = waited < 0.5 ? 50000 : 1000000}, NULL);
    }
    return DT_OK;
}

dt_status dt_exchange_wait(const dt_exchange *exchange) {
    patience wait = {0, 0};
    while (exchange->unfinished) {
        if (failure != DT_OK) {
            return dt_fail(failure, "cannot communicate after an earlier error: %s", failure_text);
        }
        bool moved = false;
        dt_status status = advance_all(&moved);
        if (moved) {
            wait = (patience){0, 0};
        } else if (status == DT_OK) {
            status = idle(exchange, &wait);
        }
        if (status != DT_OK) {
            give_up(status);
            return status;
        }
    }
    return DT_OK;
}
